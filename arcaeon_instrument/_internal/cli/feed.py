"""`feed`, which sends a store's events to a SIEM."""

import time

import click

from arcaeon_instrument._internal.cli.output import (
    FAILED,
    complain,
    counted,
    namespace_option,
    store_option,
    warn,
)
from arcaeon_instrument._internal.exporters.feed import Feed, Format, NotDelivered
from arcaeon_instrument._internal.reading import ledgers_of
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument.errors import StoreUnavailableError

_POLL_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 10.0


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
    to: str, format: Format, name: str | None, once: bool, namespaces: tuple[str, ...], store: str | None
) -> int:
    """Send an event for each row to a SIEM, from where this feed last stopped.

    Events hold no content, and no subject's id. Give HTTP headers in ARCAEON_FEED_HEADERS.
    """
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
