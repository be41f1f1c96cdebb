"""Calls and runs for a terminal: as tables, and as a tree.

A table is printed row by row as the calls come, so a ledger of any length can be paged.
"""

import json
import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime, tzinfo
from itertools import chain, islice
from typing import Any

import click

from arcaeon_instrument._internal.cli.output import counted, printable, say
from arcaeon_instrument._internal.search.records import Decision, RecordedCall, RecordedRun

_COLOURS = {"ok": "green", "error": "red", "denied": "red", "unfinished": "red", "killed": "red"}
# The widths of a table's columns come from this many of its first rows.
_ROWS_MEASURED = 500
_WIDEST_LABEL, _NARROWEST_VALUE, _PIPED_WIDTH = 28, 24, 200
# With `--follow` there are no first rows to measure, so the widths come from this made-up row.
_USUAL_CALL = ("x" * 19, "x" * 10, "x" * 14, "x" * 18, "x" * 10, "x" * 200, "x" * 200)
# A tree cuts each value at this many characters.
_LONGEST_VALUE = 2000
_PSEUDONYM = re.compile("[0-9a-f]{64}")

_Cells = tuple[str, ...]


def print_calls(calls: Iterable[RecordedCall], zone: tzinfo | None, *, as_they_come: bool = False) -> None:
    headings = (
        f"Started ({zone_label(zone)})",
        "Namespace",
        "Subject",
        "Tool",
        "Status",
        "Arguments",
        "Result",
    )
    rows = (
        _printable(
            moment(call["started"], zone),
            call["namespace"],
            ", ".join(map(_short_subject, call["subjects"])) or "-",
            call["tool"],
            call["status"],
            arguments(call["arguments"]),
            outcome(call),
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
    for_arguments = min(needed[5], max(room // 2, room - needed[6]))
    # Only arguments and results are cut to fit, so that two tools or two subjects never look alike.
    fitted = (
        (
            *cells[:5],
            _fitted(cells[5], for_arguments),
            _fitted(cells[6], max(room - for_arguments, _width_of_caveats(cells[6]))),
        )
        for cells in chain([headings], first, rows)
    )
    _print(fitted, [*labels, for_arguments, 0])


def _short_subject(subject: str) -> str:
    """A subject whose id is gone is known by its pseudonym. Like a run's id, that is shown by its start."""
    return subject[:12] if _PSEUDONYM.fullmatch(subject) else subject


def print_runs(runs: Iterable[RecordedRun], zone: tzinfo | None) -> None:
    headings = (
        "Run",
        f"Started ({zone_label(zone)})",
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
            moment(run["started"], zone),
            run["namespace"],
            run["agent"],
            run["status"],
            duration(run["duration_us"]),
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


def print_counts(groups: list[dict[str, Any]], keys: list[str]) -> None:
    if not groups:
        say("No calls match.")
        return
    counted_ones = ("calls", "failed", "denied", "unfinished")
    headings = (*(each.replace("_", " ").capitalize() for each in (*keys, *counted_ones)), "Mean", "Longest")
    rows = [
        _printable(
            *("-" if group[key] is None else group[key] for key in keys),
            *(f"{group[name]:,}" for name in counted_ones),
            duration(group["mean_us"]),
            duration(group["max_us"]),
        )
        for group in groups
    ]
    widths = _needed([headings, *rows])
    for cells in (headings, *rows):
        gaps = [" " * (width - _width(cell)) for cell, width in zip(cells, widths, strict=True)]
        padded = (cell + gaps[at] if at < len(keys) else gaps[at] + cell for at, cell in enumerate(cells))
        sys.stdout.write("  ".join(padded) + "\n")


def _print(rows: Iterator[_Cells], widths: list[int]) -> None:
    """Prints a table whose first row holds the headings, and whose fifth column holds a status."""
    on_terminal = sys.stdout.isatty()
    for number, cells in enumerate(rows):
        padded = [cell + " " * (width - _width(cell)) for cell, width in zip(cells, widths, strict=True)]
        if on_terminal and number:
            padded[4] = click.style(padded[4], fg=_COLOURS.get(cells[4], "yellow"))
        sys.stdout.write("  ".join(padded).rstrip() + "\n")


def _printable(*cells: object) -> _Cells:
    return tuple(printable(str(cell)) for cell in cells)


def _needed(rows: list[_Cells]) -> list[int]:
    return [max(map(_width, column)) for column in zip(*rows, strict=True)]


def _width_of_caveats(outcome: str) -> int:
    """Returns the width of the caveats at the start of an outcome. Without them, the rest would mislead."""
    return min(outcome.find(")") + 4, 120) if outcome.startswith("(") else 0


def _fitted(text: str, width: int) -> str:
    if _width(text) <= width:
        return text
    from rich.cells import set_cell_size

    return set_cell_size(text, width - 3) + "..."


def _width(text: str) -> int:
    """Returns how many columns of a terminal the text takes."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # `rich` is slow to import, and `log --json` never needs it.

    return cell_len(text)


def print_tree(run: RecordedRun | None, calls: list[RecordedCall], zone: tzinfo | None) -> None:
    """Prints each call under the call that made it. It uses a stack, because calls may nest deeply."""
    if run:
        used = [counted(run["tokens"], "token")] if isinstance(run["tokens"], int) else []
        used += [] if run["cost"] is None else [f"cost {run['cost']}"]
        started = f"{moment(run['started'], zone)} {zone_label(zone)}"
        about = [
            run["status"],
            started,
            duration(run["duration_us"]),
            counted(len(calls), "call"),
            *used,
        ]
        say(f"{run['agent']} (run {run['run']}): {', '.join(about)}")
    ids = {call["call"] for call in calls}
    inside: dict[str | None, list[RecordedCall]] = defaultdict(list)
    for call in calls:
        inside[call["parent"] if call["parent"] in ids else None].append(call)
    stack = [(call, "", call is inside[None][-1]) for call in reversed(inside[None])]
    while stack:
        call, indent, is_last = stack.pop()
        children = inside.pop(call["call"], [])
        below = indent + ("   " if is_last else "│  ")
        about = [call["status"], moment(call["started"], zone), duration(call["duration_us"])]
        branch = "└─" if is_last else "├─"
        say(
            f"{indent}{branch} {call['tool']} (call {call['call'][:12]}): {', '.join(about)}",
            _COLOURS.get(call["status"]),
        )
        details = {
            "subject": ", ".join(call["subjects"]),
            "on behalf of": call["on_behalf_of"] and value(call["on_behalf_of"], _LONGEST_VALUE + 1),
            "attributes": call["attributes"] and arguments(call["attributes"], _LONGEST_VALUE + 1),
            "principal": (call["authority"] or {}).get("principal"),
            "resumes": call["resumes"] and call["resumes"][:12],
            "arguments": arguments(call["arguments"], _LONGEST_VALUE + 1),
            "result" if call["error"] is None else "error": outcome(call, _LONGEST_VALUE + 1),
        }
        for label, text in details.items():
            if text:
                cut = "... (--json has the rest)" if len(text) > _LONGEST_VALUE else ""
                say(f"{below}{'│' if children else ' '}  {label}: {text[:_LONGEST_VALUE]}{cut}")
        stack += ((child, below, child is children[-1]) for child in reversed(children))


def zone_label(zone: tzinfo | None) -> str:
    return "local" if zone is None else str(zone)


def moment(timestamp: object, zone: tzinfo | None) -> str:
    with suppress(ValueError, OverflowError):
        local = datetime.fromisoformat(str(timestamp)).astimezone(zone)
        return f"{local:%Y-%m-%d %H:%M:%S}" + (f" {local:%z}" if zone is None else "")
    return "-"


def duration(microseconds: object) -> str:
    if not isinstance(microseconds, int):
        return "-"
    seconds = microseconds / 1e6
    if seconds < 1:
        return f"{seconds * 1000:.1f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:,.1f} min"


def value(shown: Any, most: int = 400) -> str:
    if shown is None:
        return ""
    return (shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False))[:most]


def arguments(shown: Any, most: int = 400) -> str:
    if isinstance(shown, dict):
        return " ".join(f"{name}={value(each, most)}" for name, each in islice(shown.items(), 50))[:most]
    return value(shown, most)


def decided(decision: Decision) -> str:
    said = decision["verdict"] + (f" by {value(decision['approver'])}" if decision["approver"] else "")
    if decision["arguments"] is not None:
        edited = f"{decision['tool'] or ''} {arguments(decision['arguments'])}".strip()
        return f"{said}, from {arguments(decision['proposed'])} to {edited}"
    return f"{said}: {value(decision['response'])}" if decision["verdict"] == "answered" else said


def outcome(call: RecordedCall, most: int = 400) -> str:
    """Returns the call's result or error, with any caveats in brackets before it."""
    would_deny = call["status"] != "denied" and (call["policy"] or {}).get("verdict") == "denied"
    notes = call["notes"] or {}
    remarks = [
        decided(call["decision"]) if call["decision"] else call["reason"] or call["error_type"],
        "against the policy" if would_deny else None,
        f"ran with {arguments(notes['ran_with'])}" if "ran_with" in notes else None,
        None if call["content"] == "intact" else f"content {call['content'].replace('_', ' ')}",
    ]
    said = value(call["result"] if call["error"] is None else call["error"], most)
    return " ".join([*(f"({remark})" for remark in remarks if remark), said]).strip()
