"""`log`, `runs` and `show`."""

import sys
from collections.abc import Iterable
from itertools import chain
from typing import Any

import click

from arcaeon_instrument.audit.filters import STATUSES, Filter
from arcaeon_instrument.audit.following import follow_calls
from arcaeon_instrument.audit.lookup import filter_of
from arcaeon_instrument.audit.records import BRIEF, RecordedCall, RecordedRun
from arcaeon_instrument.audit.search import searching
from arcaeon_instrument.audit.times import zone_named
from arcaeon_instrument.cli.filters import filter_options, report_breaks, tz_option
from arcaeon_instrument.cli.formats import print_csv, print_json_lines
from arcaeon_instrument.cli.output import json_option, print_json, store_option
from arcaeon_instrument.store.opening import open_store

_csv_option = click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for spreadsheets.")


@click.command()
@store_option
@filter_options()
@json_option
@_csv_option
@click.option("--full", is_flag=True, help="Print every detail, as JSON unless --csv is given.")
@click.option("--follow", "-f", is_flag=True, help="Go on printing calls as they end.")
def log(store: str | None, as_json: bool, as_csv: bool, full: bool, follow: bool, **filters: Any) -> int:
    """List calls, oldest first. What is shown is read from the ledger and checked against its digests."""
    opened, wanted = open_store(store), filter_of(filters)  # type: ignore[arg-type]
    keys = list(RecordedCall.__annotations__) if full else BRIEF

    def print_each(calls: Iterable[RecordedCall]) -> None:
        if as_csv:
            print_csv(calls, keys)
        elif as_json or full:
            print_json_lines(calls, keys)
        else:
            from arcaeon_instrument.cli.table import print_calls  # rich is slow to import

            print_calls(calls, zone_named(filters["tz"]), as_they_come=follow)

    if follow:
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        print_each(chain.from_iterable(follow_calls(opened, wanted, report_breaks)))
    with searching(opened, wanted.namespace) as search:
        print_each(search.calls(wanted))
        return report_breaks(search)


@click.command()
@store_option
@filter_options((*STATUSES, "killed", "abandoned"))
@json_option
@_csv_option
def runs(store: str | None, as_json: bool, as_csv: bool, **filters: Any) -> int:
    """List runs, oldest first. Namespace, status and times are the run's; other filters, a call's."""
    wanted = filter_of(filters)  # type: ignore[arg-type]
    with searching(open_store(store), wanted.namespace) as search:
        keys = list(RecordedRun.__annotations__)
        if as_csv:
            print_csv(search.runs(wanted), keys)
        elif as_json:
            print_json_lines(search.runs(wanted), keys)
        else:
            from arcaeon_instrument.cli.table import print_runs

            print_runs(search.runs(wanted), zone_named(filters["tz"]))
        return report_breaks(search)


@click.command()
@click.argument("run_or_call", metavar="ID")
@store_option
@tz_option
@json_option
def show(run_or_call: str, store: str | None, tz: str | None, as_json: bool) -> int:
    """Draw a run as a tree of its calls, or show one call. The start of an ID is enough."""
    from arcaeon_instrument.cli.tree import print_tree

    with searching(open_store(store)) as search:
        whole = search.whole_id(run_or_call)
        run = next((each for each, _ in search.runs_with_parts(Filter(), [whole])), None)
        keys = [(namespace, whole) for namespace in dict.fromkeys(name.namespace for name in search.names)]
        found = search.calls_with_parts(Filter(run=whole)) if run else search.calls_with_parts(Filter(), keys)
        calls = [call for call, _ in found]
        if as_json:
            print_json({"run": run, "calls": calls})
        else:
            print_tree(run, calls, zone_named(tz))
        return report_breaks(search)
