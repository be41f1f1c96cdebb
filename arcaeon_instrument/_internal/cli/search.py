"""`log`, `runs`, `stats`, `show` and `feed`, with their filters and their formats."""

import csv
import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any, Literal, Unpack

import click

from arcaeon_instrument._internal.cli import tables
from arcaeon_instrument._internal.cli.output import (
    FAILED,
    Command,
    complain,
    complain_of_breaks,
    counted,
    json_option,
    namespace_option,
    print_json,
    printable,
    store_option,
    usable_cores,
    warn,
)
from arcaeon_instrument._internal.ledger.lines import json_line
from arcaeon_instrument._internal.reading import NO_CONTENT_KEY, ledgers_of
from arcaeon_instrument._internal.search import counts
from arcaeon_instrument._internal.search.filters import STATUSES, Filter, FilterOptions, filter_of, zone_named
from arcaeon_instrument._internal.search.finder import Key, Search, follow_calls, searching
from arcaeon_instrument._internal.search.records import BRIEF_KEYS, RecordedCall, RecordedRun
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument.errors import StoreUnavailableError

# A spreadsheet runs a cell that starts with one of these signs. Some also split cells at semicolons.
_FORMULA = re.compile('(^|;)(?=[ "]*[-=+@\uff1d\uff0b\uff0d\uff20])')
# A spreadsheet spills a longer cell into the next row.
_LONGEST_CELL = 32_000
_PAGES_BEFORE_WORKERS = 4  # A shorter list is over before workers would have started.
_POLL_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 10.0

_csv_option = click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for spreadsheets.")
_tz_option = click.option(
    "--tz", metavar="ZONE", envvar="ARCAEON_TZ", help="UTC (the default), local, Europe/Berlin."
)


def filter_options(statuses: tuple[str, ...] = STATUSES) -> Callable[[Command], Command]:
    """Returns a decorator that gives a command one option for each of `FilterOptions`."""

    def any_of(name: str, metavar: str | None, text: str, **more: Any) -> Callable[[Command], Command]:
        return click.option(
            name,
            multiple=True,
            metavar=metavar,
            help=text,
            callback=lambda _, __, given: given or None,
            **more,
        )

    options = [
        any_of("--namespace", "NAME", "Only this namespace. Repeat a filter for any of several, or use *."),
        any_of("--subject", "ID", "Only what concerns this subject."),
        any_of("--run", "ID", "Only this run."),
        any_of("--tool", "NAME", "Only this tool."),
        any_of("--status", None, "Only this status.", type=click.Choice(statuses)),
        any_of("--principal", "NAME", "Only this principal."),
        any_of("--conversation", "ID", "Only this conversation."),
        any_of("--on-behalf-of", "ID", "Only what was done for this person."),
        any_of("--attribute", "NAME=VALUE", "Only with this attribute."),
        any_of("--approver", "NAME", "Only what this person approved or decided on."),
        any_of("--agent-version", "VERSION", "Only this version of the agent."),
        any_of("--capability-version", "VERSION", "Only this version of its permissions or its policy."),
        any_of("--schema-hash", "HASH", "Only this version of a tool's schema."),
        any_of("--model", "NAME", "Only what this model asked for."),
        any_of("--provider", "NAME", "Only what this provider's models asked for."),
        any_of("--host-run-id", "ID", "Only what the framework's own tracing shows under this id."),
        any_of("--text", "TEXT", "Only with this text in its values, in any case."),
        any_of("--on", "DAY", "Only this day: 2026-08-25, 25 Aug, yesterday."),
        click.option("--since", metavar="TIME", help="From then: a day, 2026-08-25 14:00, 3h."),
        click.option("--until", metavar="TIME", help="Before then, or through that day."),
        _tz_option,
    ]

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


@click.command()
@store_option
@filter_options()
@json_option
@_csv_option
@click.option("--full", is_flag=True, help="Print every detail, as JSON unless --csv is given.")
@click.option("--follow", "-f", is_flag=True, help="Go on printing calls as they end or stay unfinished.")
def log(
    store: str | None, as_json: bool, as_csv: bool, full: bool, follow: bool, **filters: Unpack[FilterOptions]
) -> int:
    """List calls, oldest first. What is shown is read from the ledger and checked against its digests."""
    opened, wanted = open_store(store), filter_of(filters)
    keys = list(RecordedCall.__annotations__) if full else BRIEF_KEYS

    def print_each(calls: Iterable[RecordedCall]) -> None:
        if as_csv:
            _print_csv(calls, keys)
        elif as_json or full:
            _print_json_lines(calls, keys)
        else:
            tables.print_calls(calls, zone_named(filters.get("tz")), as_they_come=follow)

    if follow:
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        print_each(follow_calls(opened, wanted, _report_breaks))
    with searching(opened, wanted.namespace) as search:
        if (as_json or full) and not as_csv:
            sys.stdout.writelines(_as_json(opened, search, wanted, keys))
        else:
            print_each(search.calls(wanted))
        return _report_breaks(search)


@click.command()
@store_option
@filter_options((*STATUSES, "killed", "abandoned"))
@json_option
@_csv_option
def runs(store: str | None, as_json: bool, as_csv: bool, **filters: Unpack[FilterOptions]) -> int:
    """List runs, oldest first.

    --namespace, --status and the times apply to the run. The other filters ask for a call in it.
    """
    wanted = filter_of(filters)
    with searching(open_store(store), wanted.namespace) as search:
        keys = list(RecordedRun.__annotations__)
        if as_csv:
            _print_csv(search.runs(wanted), keys)
        elif as_json:
            _print_json_lines(search.runs(wanted), keys)
        else:
            tables.print_runs(search.runs(wanted), zone_named(filters.get("tz")))
        return _report_breaks(search)


@click.command()
@click.option(
    "--by",
    multiple=True,
    default=["tool"],
    metavar="KEY,...",
    help=f"Default: tool. The keys are: {', '.join(counts.KEYS)}.",
)
@store_option
@filter_options()
@json_option
@_csv_option
def stats(
    by: tuple[str, ...], store: str | None, as_json: bool, as_csv: bool, **filters: Unpack[FilterOptions]
) -> int:
    """Count calls, failures and denials, with their durations."""
    wanted, keys = filter_of(filters), counts.checked_keys(by)
    with searching(open_store(store), wanted.namespace) as search:
        groups = counts.count_calls(search, wanted, keys, zone_named(filters.get("tz")))
        if as_csv:
            _print_csv(groups, [*keys, *counts.COUNTS])
        elif as_json:
            _print_json_lines(groups, [*keys, *counts.COUNTS])
        else:
            tables.print_counts(groups, keys)
        source = (
            "the search index" if counts.is_in_the_index(wanted, keys) else "the rows that the index found"
        )
        click.echo(
            f"These counts come from {source}. Only `verify` checks the whole record.", err=as_csv or as_json
        )
        return _report_breaks(search)


@click.command()
@click.argument("run_or_call", metavar="ID")
@store_option
@_tz_option
@json_option
def show(run_or_call: str, store: str | None, tz: str | None, as_json: bool) -> int:
    """Draw a run as a tree of its calls, or show one call. The start of an ID is enough."""
    with searching(open_store(store)) as search:
        whole = search.whole_id(run_or_call)
        run = next((each for each, _ in search.runs_with_rows(Filter(), [whole])), None)
        calls = list(search.calls(Filter(run=(whole,)))) if run else search.calls_with_id(whole)
        if as_json:
            print_json({"run": run, "calls": calls})
        else:
            tables.print_tree(run, calls, zone_named(tz))
        return _report_breaks(search)


@click.command()
@click.option(
    "--to",
    required=True,
    metavar="URL",
    help="An OTLP endpoint that ends in /v1/logs, an HTTP endpoint that takes JSON lines, or - to print.",
)
@click.option("--format", type=click.Choice(["json", "ocsf"]), default="json", help="Default: json.")
@click.option("--name", help="The name of its stored position. Default: one for each URL and format.")
@click.option("--once", is_flag=True, help="Stop when every row so far has been delivered.")
@namespace_option
@store_option
def feed(
    to: str,
    format: Literal["json", "ocsf"],
    name: str | None,
    once: bool,
    namespaces: tuple[str, ...],
    store: str | None,
) -> int:
    """Send an event for each row to a SIEM, from where this feed last stopped.

    Events hold no content, and no subject's id. Give HTTP headers in ARCAEON_FEED_HEADERS.
    """
    from arcaeon_instrument._internal.exporters.feed import Feed, NotDelivered  # It is slow to import.

    opened = open_store(store)
    events = Feed(opened, to, format=format, name=name, namespaces=namespaces)
    if once:
        ledgers_of(opened, namespaces)  # This refuses a misspelt store or namespace.
        events.deliver()
        if events.breaks:
            complain(f"the feed has reported {counted(events.breaks, 'break')}; run `verify`")
        return FAILED if events.breaks else 0
    if not opened.ledgers():
        warn(f"there are no ledgers in {opened.location} yet.")
    pause, failure = _POLL_SECONDS, ""
    while True:
        try:
            events.deliver()
            pause, failure = _POLL_SECONDS, ""
        except (NotDelivered, StoreUnavailableError) as error:
            if str(error) != failure:
                warn(f"{error}. The feed will keep trying.")
            pause, failure = min(1.5 * pause, _LONGEST_PAUSE_SECONDS), str(error)
        time.sleep(pause)


def _report_breaks(search: Search) -> int:
    """Prints what the search found wrong, and returns the command's exit code."""
    if search.missing_content:
        warn(f"{counted(search.missing_content, 'envelope')} missing, so some values show as absent.")
    if search.encrypted_content:
        warn(f"No arguments or results can be shown or searched, since {NO_CONTENT_KEY}.")
    return complain_of_breaks(search.breaks)


def _print_json_lines(records: Iterable[Mapping[str, Any]], keys: Sequence[str]) -> None:
    sys.stdout.writelines(_json_lines(records, keys))


def _json_lines(records: Iterable[Mapping[str, Any]], keys: Sequence[str]) -> Iterator[str]:
    return (json_line({key: record[key] for key in keys}) for record in records)


def _page_as_json(search: Search, wanted: Filter, keys: Sequence[str], page: list[Key]) -> Iterator[str]:
    return _json_lines((call for call, _ in search.calls_with_rows(wanted, page)), keys)


def _as_json(store: Store, search: Search, wanted: Filter, keys: Sequence[str]) -> Iterator[str]:
    """Yields the calls as JSON lines. For a long list, worker processes read and spell the later pages."""
    pages, workers = search.pages(wanted), usable_cores()
    for page in islice(pages, _PAGES_BEFORE_WORKERS if workers > 1 else None):
        yield from _page_as_json(search, wanted, keys, page)
    if (following := next(pages, None)) is None:
        return
    from arcaeon_instrument._internal.parallel import in_workers  # It is slow to import.

    for page, done in in_workers(_PageReader(store, wanted, keys), chain([following], pages), workers):
        if done is None:
            yield from _page_as_json(search, wanted, keys, page)
        else:
            text, missing, encrypted = done
            search.missing_content += missing
            search.encrypted_content += encrypted
            yield text


class _PageReader:
    """Reads pages in a worker, which has a search of its own. It leaves any break for the command to meet."""

    def __init__(self, store: Store, wanted: Filter, keys: Sequence[str]) -> None:
        self._store, self._wanted, self._keys = store, wanted, keys
        self._stack = ExitStack()
        self._search: Search | None = None

    def __call__(self, page: list[Key]) -> tuple[str, int, int] | None:
        """Returns the lines, and the numbers of envelopes that are missing and that are encrypted."""
        search = self._search or self._stack.enter_context(searching(self._store, self._wanted.namespace))
        self._search = search
        search.missing_content = search.encrypted_content = 0
        text = "".join(_page_as_json(search, self._wanted, self._keys, page))
        return None if search.breaks else (text, search.missing_content, search.encrypted_content)


def _print_csv(records: Iterable[Mapping[str, Any]], keys: Sequence[str]) -> None:
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow(keys)
    writer.writerows([_cell(record[key]) for key in keys] for record in records)


def _cell(value: Any) -> str:
    """Returns a value as the text of a cell that no spreadsheet runs as a formula."""
    if value is None:
        return ""
    if type(value) in (int, float):
        return str(value)
    text = printable(value if type(value) is str else json.dumps(value, ensure_ascii=False))
    text = text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}..."
    return _FORMULA.sub(r"\1'", text)
