"""Picking the rows for a pack or a report."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict

from arcaeon_instrument.audit.erasure import pseudonym_in
from arcaeon_instrument.audit.filters import Filter
from arcaeon_instrument.audit.packs.excerpt import Excerpt, ExcerptRow, LedgerExcerpt
from arcaeon_instrument.audit.packs.proving import proofs_for
from arcaeon_instrument.audit.records import Part
from arcaeon_instrument.audit.search import Search, searching
from arcaeon_instrument.errors import DamagedLedgerError, InvalidInputError
from arcaeon_instrument.ledger import clock
from arcaeon_instrument.ledger.entries import erased_by, place_of_envelope
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.proof.checkpoints import Checkpoint
from arcaeon_instrument.proof.notary import newest_record, sign_if_possible
from arcaeon_instrument.store.protocol import Store
from arcaeon_instrument.store.run_rows import end_of_whole_rows

MAX_EXCERPT_BYTES = 256 << 20


class _Picked:
    def __init__(self, ends: dict[LedgerName, int]) -> None:
        self._ends = ends
        self.rows: dict[LedgerName, dict[int, ExcerptRow]] = defaultdict(dict)
        self.times: dict[LedgerName, dict[int, str]] = defaultdict(dict)
        self._size = 0

    def add(self, part: Part, *, with_content: bool) -> None:
        if part.line > self._ends.get(part.name, part.line):
            return
        content = part.content.decode() if with_content and part.state == "intact" else None
        self.rows[part.name][part.line - 1] = ExcerptRow(
            part.line - 1, part.text.decode().rstrip("\r"), content
        )
        self.times[part.name][part.line - 1] = str(part.row.get("ts"))
        self._size += len(part.text) + len(content or "")
        if self._size > MAX_EXCERPT_BYTES:
            raise InvalidInputError(
                f"those calls come to over {MAX_EXCERPT_BYTES >> 20} MiB; narrow the filters"
            )


def gather(store: Store, wanted: Filter, *, every_ledger: bool = False) -> Excerpt:
    """As of one checkpoint of each ledger, which is made now if it can be. Agents may go on writing."""
    with searching(store, wanted.namespace) as search:
        sizes = {name: _size_of(store, name) for name in search.names}
        if not search.breaks:  # nothing is signed over one
            sign_if_possible(store, search.names)
    records = {name: record for name in sizes if (record := newest_record(store, name))}
    ends = {
        name: Checkpoint.in_note(record.checkpoint).size
        for name, record in records.items()
        if record.length >= sizes[name]
    }
    with searching(store, wanted.namespace) as search:
        picked = _pick(store, search, wanted, _Picked(ends), every_ledger)
    ledgers, breaks = [], search.breaks[:]
    for name, by_position in sorted(picked.rows.items()):
        rows = [by_position[position] for position in sorted(by_position)]
        try:
            proofs = (
                proofs_for(store, name, records[name], rows, picked.times[name]) if name in records else []
            )
        except DamagedLedgerError as error:
            proofs = []
            breaks.append(str(error))
        ledgers.append(LedgerExcerpt(str(name), rows, proofs))
    filters = {name: value for name, value in asdict(wanted).items() if value is not None}
    return Excerpt("arcaeon-pack/1", clock.now(), filters, ledgers, breaks=breaks)


def _size_of(store: Store, name: LedgerName) -> int:
    with suppress(FileNotFoundError), store.snapshot(name) as snapshot:
        return end_of_whole_rows(snapshot)
    return 0


def _pick(store: Store, search: Search, wanted: Filter, picked: _Picked, every_ledger: bool) -> _Picked:
    alias = None if wanted.subject is None else pseudonym_in(store, wanted.subject)
    runs, policies, erased = set[str](), set[object](), set[str]()
    for call, parts in search.calls_with_parts(wanted):
        if call["run"]:
            runs.add(call["run"])
        policies.add((call["policy"] or {}).get("digest"))
        for part in parts:
            picked.add(part, with_content=alias is None or part.row.get("subject") in (None, alias))
            if part.state == "erased" and (place := place_of_envelope(part.row)):
                erased.update((place.digest, place.day))
    for _, parts in search.runs_with_parts(Filter(), runs):
        for part in parts:
            if part.row.get("op") != "run.usage":
                picked.add(part, with_content=False)  # a run's evidence may concern anyone
    # Only ledgers with something to show are named, since a namespace may be another customer's.
    namespaces = {name.namespace for name in (search.names if every_ledger else picked.rows)}
    for part in search.rows_with_op(
        "ledger.open", "gap", "erased", "policy", "retired", "chain_break_declared"
    ):
        row, op = part.row, part.row["op"]
        if part.name.namespace not in namespaces:
            continue
        if op == "erased":
            if not erased.isdisjoint(erased_by(row)):
                picked.add(part, with_content=False)
        elif op == "policy":
            if row.get("digest") in policies:
                policies.remove(row["digest"])
                picked.add(part, with_content=alias is None)  # its rules may name other subjects
        elif op != "gap" or wanted.overlaps(row):
            picked.add(part, with_content=False)
    return picked
