"""Calls and runs as tables. They are printed as they come, so a ledger of any length can be paged."""

import shutil
import sys
from collections.abc import Iterable, Iterator
from datetime import tzinfo
from itertools import chain, islice

import click
from rich.cells import cell_len, set_cell_size

from arcaeon_instrument.audit.records import RecordedCall, RecordedRun
from arcaeon_instrument.cli import wording
from arcaeon_instrument.cli.output import printable, say

_ROWS_MEASURED = 500
_WIDEST_LABEL, _NARROWEST_VALUE, _PIPED_WIDTH = 28, 24, 200
_USUAL_CALL = ("x" * 19, "x" * 10, "x" * 14, "x" * 18, "x" * 10, "x" * 200, "x" * 200)

_Cells = tuple[str, ...]


def print_calls(calls: Iterable[RecordedCall], zone: tzinfo | None, *, as_they_come: bool = False) -> None:
    headings = (
        f"Started ({wording.zone_label(zone)})",
        "Namespace",
        "Subject",
        "Tool",
        "Status",
        "Arguments",
        "Result",
    )
    rows = (
        _printable(
            wording.moment(call["started"], zone),
            call["namespace"],
            call["subject"] or "-",
            call["tool"],
            call["status"],
            wording.arguments(call["arguments"]),
            wording.outcome(call),
        )
        for call in calls
    )
    first = [] if as_they_come else list(islice(rows, _ROWS_MEASURED))
    if not (first or as_they_come):
        say("No calls match.")
        return
    needed = _needed([headings, *(first or [_USUAL_CALL])])
    labels = [min(width, _WIDEST_LABEL) for width in needed[:5]]
    screen = shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPED_WIDTH
    room = max(screen - sum(labels) - 2 * (len(headings) - 1), 2 * _NARROWEST_VALUE)
    arguments = min(needed[5], max(room // 2, room - needed[6]))
    # Only values are ever cut: two tools or subjects must not look alike.
    fitted = (
        (
            *cells[:5],
            _fitted(cells[5], arguments),
            _fitted(cells[6], max(room - arguments, _remarks(cells[6]))),
        )
        for cells in chain([headings], first, rows)
    )
    _print(fitted, [*labels, arguments, 0])


def print_runs(runs: Iterable[RecordedRun], zone: tzinfo | None) -> None:
    headings = (
        "Run",
        f"Started ({wording.zone_label(zone)})",
        "Namespace",
        "Agent",
        "Status",
        "Duration",
        "Calls",
        "Tokens",
        "Cost",
    )
    rows = (
        _printable(
            run["run"][:12],
            wording.moment(run["started"], zone),
            run["namespace"],
            run["agent"],
            run["status"],
            wording.duration(run["duration_us"]),
            *(
                "-" if number is None else number
                for number in (run["tool_calls"], run["tokens"], run["cost"])
            ),
        )
        for run in runs
    )
    if first := list(islice(rows, _ROWS_MEASURED)):
        _print(
            chain([headings], first, rows), [min(each, _WIDEST_LABEL) for each in _needed([headings, *first])]
        )
    else:
        say("No runs match.")


def _print(rows: Iterator[_Cells], widths: list[int]) -> None:
    """The first row is the headings, and the fifth column a status."""
    on_terminal = sys.stdout.isatty()
    for number, cells in enumerate(rows):
        padded = [cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)]
        if on_terminal and number:
            padded[4] = click.style(padded[4], fg=wording.COLOURS.get(cells[4], "yellow"))
        sys.stdout.write("  ".join(padded).rstrip() + "\n")


def _printable(*cells: object) -> _Cells:
    return tuple(printable(str(cell)) for cell in cells)


def _needed(rows: list[_Cells]) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(*rows, strict=True)]


def _remarks(outcome: str) -> int:
    """The width of what must not be cut for the rest to read truly."""
    return min(outcome.find(")") + 4, 120) if outcome.startswith("(") else 0


def _fitted(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 3) + "..."
