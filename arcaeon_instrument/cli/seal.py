"""`seal`."""

import click
import msgspec

from arcaeon_instrument.audit.ledgers import ledgers_of
from arcaeon_instrument.cli.output import (
    FAILED,
    complain,
    counted,
    json_option,
    print_json,
    say,
    store_option,
)
from arcaeon_instrument.proof.days import sealing
from arcaeon_instrument.proof.days.anchors import Anchors
from arcaeon_instrument.proof.days.index import Listed
from arcaeon_instrument.store.opening import open_store


@click.command()
@click.option(
    "--calendar",
    "calendars",
    multiple=True,
    envvar="ARCAEON_CALENDARS",
    metavar="URL",
    help="An OpenTimestamps calendar.",
)
@click.option("--tsa", envvar="ARCAEON_TSA", metavar="URL", help="An RFC 3161 timestamp authority.")
@click.option(
    "--abandon", multiple=True, metavar="RUN", help="Write off an open run whose owner may be alive."
)
@store_option
@json_option
def seal(
    calendars: tuple[str, ...], tsa: str | None, abandon: tuple[str, ...], store: str | None, as_json: bool
) -> int:
    """Seal every finished UTC day, write off killed runs, and stamp or upgrade anchors."""
    opened, anchors = open_store(store), Anchors(calendars, tsa)
    ledgers_of(opened)  # refuses a store that has none
    sealed = sealing.seal(opened, abandon)
    index, failures = anchors.bring_up_to_date(opened)
    if as_json:
        print_json(
            {
                "sealed": [day.date for day in sealed.days],
                "written_off": sealed.written_off,
                "open_runs": [each.run for each in sealed.still_open],
                "days": msgspec.to_builtins(list(index.values())),
            }
        )
    else:
        for run_id, status in sealed.written_off.items():
            say(f"The run {run_id} is recorded as {status}.")
        for each in sealed.still_open:
            say(f"The run {each.run} of {each.agent} is still open.")
        for date in [day.date for day in sealed.days] or list(index)[-1:]:
            say(_described(index[date]))
        if not index:
            say("No day has finished since the store was made.")
    for failure in failures:
        complain(failure)
    return FAILED if failures else 0


def _described(day: Listed) -> str:
    text = f"{day.date} is sealed, with {counted(day.n_runs, 'run')}"
    text += f" ({day.late_runs:,} late)." if day.late_runs else "."
    for name, anchor in (("OpenTimestamps", day.ots), ("RFC 3161", day.tsr)):
        text += f" {name}: {anchor.status}{', late' if anchor.late else ''}." if anchor else ""
    return text if day.ots or day.tsr else f"{text} No anchor was asked for."
