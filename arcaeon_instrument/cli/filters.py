"""The options that say which calls a command is about."""

from collections.abc import Callable

import click

from arcaeon_instrument.audit.filters import STATUSES
from arcaeon_instrument.audit.search import Search
from arcaeon_instrument.cli.output import (
    Command,
    complain_of_breaks,
    counted,
    namespace_option,
    warn,
)

tz_option = click.option(
    "--tz", metavar="ZONE", envvar="ARCAEON_TZ", help="UTC (the default), local, Europe/Berlin."
)


def filter_options(statuses: tuple[str, ...] = STATUSES) -> Callable[[Command], Command]:
    options = [
        namespace_option,
        click.option("--subject", metavar="ID", help="Only what concerns this subject."),
        click.option("--run", metavar="ID", help="Only this run."),
        click.option("--tool", help="Only this tool."),
        click.option("--status", type=click.Choice(statuses), help="Only this status."),
        click.option("--principal", help="Only this principal."),
        click.option("--conversation", metavar="ID", help="Only this conversation."),
        click.option("--text", help="Only with this text in its values, in any case."),
        click.option("--on", metavar="DAY", help="Only this day: 2026-08-25, 25 Aug, yesterday."),
        click.option("--since", metavar="TIME", help="From then: a day, 2026-08-25 14:00, 3h."),
        click.option("--until", metavar="TIME", help="Before then, or through that day."),
        tz_option,
    ]

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def report_breaks(search: Search) -> int:
    """Gives the exit code."""
    if search.missing_content:
        warn(f"{counted(search.missing_content, 'envelope')} missing, so some values show as absent.")
    return complain_of_breaks(search.breaks)
