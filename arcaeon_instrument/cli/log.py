"""`log`."""

from datetime import datetime
from typing import get_args

import click

from arcaeon_instrument.audit.calls import DETAILS, CallLog, Filter
from arcaeon_instrument.cli.output import (
    FAILED,
    complain,
    counted,
    json_option,
    print_json,
    store_option,
    warn,
)
from arcaeon_instrument.ledger.entries import Status
from arcaeon_instrument.store.folder import open_store


@click.command()
@store_option
@click.option("--namespace", help="Only this namespace.")
@click.option("--subject", metavar="ID", help="Only calls that concern this subject.")
@click.option(
    "--on", "day", type=click.DateTime(["%Y-%m-%d"]), metavar="YYYY-MM-DD", help="Only this UTC day."
)
@click.option("--tool", help="Only this tool.")
@click.option("--status", type=click.Choice([*get_args(Status), "unfinished"]), help="Only this status.")
@json_option
@click.option("--full", is_flag=True, help="Print JSON with every detail, attachments included.")
def log(
    store: str | None,
    namespace: str | None,
    subject: str | None,
    day: datetime | None,
    tool: str | None,
    status: str | None,
    as_json: bool,
    full: bool,
) -> int:
    """List calls, oldest first. What is shown is checked against the chain and its digests."""
    calls = CallLog(
        open_store(store), Filter(namespace, subject, day.date().isoformat() if day else None, tool, status)
    )
    if as_json or full:
        for call in calls:
            print_json(call if full else {key: value for key, value in call.items() if key not in DETAILS})
    else:
        from arcaeon_instrument.cli.table import print_calls  # rich is slow to import

        print_calls(calls)
    if calls.missing_content:
        warn(f"{counted(calls.missing_content, 'envelope')} missing, so some values show as absent.")
    for broken in calls.breaks:
        complain(f"this record is broken: {broken}")
    return FAILED if calls.breaks else 0
