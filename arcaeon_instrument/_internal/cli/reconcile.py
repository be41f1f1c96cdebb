"""The `reconcile` command, which compares two records of the same calls."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC
from pathlib import Path

import click

from arcaeon_instrument._internal.adapters.mcp.reconcile import Call, Comparison, calls_in_rows, compare
from arcaeon_instrument._internal.cli import tables
from arcaeon_instrument._internal.cli.output import (
    complain_of_breaks,
    counted,
    exit_code,
    json_option,
    print_json,
    say,
    store_option,
    warn,
)
from arcaeon_instrument._internal.ledger.chain import ChainWalk
from arcaeon_instrument._internal.search.filters import Filter, as_patterns, window
from arcaeon_instrument._internal.search.finder import searching
from arcaeon_instrument._internal.store.folder import store_around
from arcaeon_instrument._internal.store.ledger_file import snapshot_of
from arcaeon_instrument._internal.store.opening import is_url, open_store
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument._internal.store.queries import first_row


@click.command()
@click.argument("one", metavar="A")
@click.argument("other", metavar="B")
@click.option("--tool", "tools", multiple=True, metavar="PATTERN", help="Only these tools; * is a wildcard.")
@click.option("--since", metavar="TIME")
@click.option("--until", metavar="TIME")
@store_option
@json_option
def reconcile(
    one: str,
    other: str,
    tools: tuple[str, ...],
    since: str | None,
    until: str | None,
    store: str | None,
    as_json: bool,
) -> int:
    """Compare two accounts of the same calls. A and B are each a namespace, a store or a ledger file."""
    if is_url(one) or is_url(other):
        raise click.UsageError("give a database as --store, and its namespaces as A and B")
    reader = _Reader(store, Filter(**window(None, since, until, None)))
    found = compare(reader.calls_of(one), reader.calls_of(other), tools)
    breaks = reader.breaks
    differs = bool(breaks or found.differing or any(found.only_in))
    ok: bool | None = not differs
    if ok and (found.in_part or not found.matched):
        ok = None
    if as_json:
        differing = [{"a": a, "b": b, "differences": what} for a, b, what in found.differing]
        sides = {"only_in_a": found.only_in[0], "only_in_b": found.only_in[1], "differing": differing}
        print_json(
            {
                "ok": ok,
                "matched": found.matched,
                "in_part": found.in_part,
                **sides,
                "breaks": breaks,
            }
        )
    else:
        _print(found, one, other)
    complain_of_breaks(breaks)
    return exit_code(ok)


class _Reader:
    """Reads the two sides, and collects the breaks in their ledgers."""

    def __init__(self, location: str | None, wanted: Filter) -> None:
        self.breaks: list[str] = []
        self._location = location
        self._wanted = wanted
        self._read: set[tuple[str, str]] = set()

    def calls_of(self, side: str) -> Iterator[Call]:
        """Return the calls of a namespace, a store or a ledger file. A namespace is tried first."""
        store = open_store(self._location)
        path = Path(side)
        if any(name.namespace == side for name in store.ledgers()):
            return self._calls_in_store(store, side)
        if path.is_dir():
            return self._calls_in_store(open_store(path), None)
        if path.is_file():
            return self._calls_in_file(side)
        warn(f"{side} is no namespace and no file, so it counts as having recorded nothing.")
        return iter(())

    def _calls_in_file(self, side: str) -> Iterator[Call]:
        path = Path(side).resolve()
        with snapshot_of(path) as snapshot:
            is_ours = (first_row(snapshot) or {}).get("op") == "ledger.open"
            around = store_around(path) if is_ours else None
            if not around:
                self._read_once({(str(path), "")})
                walk = ChainWalk(snapshot.chunks)
                for call in calls_in_rows(walk):
                    if self._wanted.covers(call["started"] or self._wanted.since or ""):
                        yield call
                if walk.first_break:
                    self.breaks.append(f"{side}: {walk.first_break}")
                return
        store, name = around
        yield from self._calls_in_store(store, name.namespace)

    def _calls_in_store(self, store: Store, namespace: str | None) -> Iterator[Call]:
        with searching(store, namespace) as search:
            self._read_once({(store.location, name.namespace) for name in search.names})
            for call in search.calls(replace(self._wanted, namespace=as_patterns(namespace))):
                if call["reason"] != "proposed":
                    yield dict(call)
            self.breaks += search.breaks

    def _read_once(self, ledgers: set[tuple[str, str]]) -> None:
        if ledgers & self._read:
            raise click.UsageError("A and B have a ledger in common, which would only match itself")
        self._read |= ledgers


def _print(found: Comparison, one: str, other: str) -> None:
    for calls, lacking in zip(found.only_in, (other, one), strict=True):
        for call in calls:
            say(f"Missing from {lacking}: {_described(call)}", "red")
    for a, b, what in found.differing:
        say(f"Differs in {' and '.join(what)}:", "red")
        say(f"  {one}: {_described(a)}")
        say(f"  {other}: {_described(b)}")
    missing = f"{len(found.only_in[1]):,} missing from {one}, {len(found.only_in[0]):,} missing from {other}"
    say(f"{counted(found.matched, 'call')} matched, {len(found.differing):,} differing, {missing}.")
    if found.in_part:
        say(f"Matched only in part, for want of arguments or a status: {counted(found.in_part, 'call')}.")


def _described(call: Call) -> str:
    about = f"{call['status'] or 'no status'}, {tables.moment(call['started'], UTC)} UTC"
    return f"{call['tool']} {tables.arguments(call['arguments'], 200)} ({about})"
