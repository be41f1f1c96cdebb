"""Searching a million rows beside a thousand, and packs and reports of 20,000 calls."""

from collections import deque
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from stores import fill
from timing import interleaved, report, whole_process

from arcaeon_instrument import find_calls

_DAYS, _OF_ONE_SUBJECT_IN_A_DAY = 25, 10
_COMMAND = ("-m", "arcaeon_instrument")


def _fill(store: Path, rows: int) -> None:
    per_day = rows // 2 // _DAYS
    subjects = per_day // _OF_ONE_SUBJECT_IN_A_DAY
    fill(store, per_day, lambda number: f"customer-{number % subjects}", _DAYS)


def _timed(label: str, *arguments: object) -> float:
    seconds, megabytes = whole_process(*_COMMAND, *map(str, arguments))
    print(f"  {label}: {seconds:.2f} s, {megabytes:.0f} MB", flush=True)
    return seconds


def run(folder: Path) -> None:
    stores = {rows: folder / f"rows-{rows}" for rows in (1000, 1_000_000)}
    for rows, store in stores.items():
        _fill(store, rows)
    day, large = str((datetime.now(UTC) - timedelta(days=7)).date()), stores[1_000_000]
    asked = ("--subject", "customer-1", "--on", day)
    verifying = _timed("verify, a million rows", "verify", large)
    ratio = _timed("the first search", "log", "--store", large, *asked) / verifying
    report("first indexing / verification", ratio, "at most 3", ratio <= 3)

    for keys in ("tool", "tool,status,day"):
        ratio = _timed(f"stats --by {keys}", "stats", "--store", large, "--by", keys) / verifying
        report("stats / verification", ratio, "at most 0.2", ratio <= 0.2)
    _timed("feed --once, a million events", "feed", "--store", large, "--to", "-", "--once")

    def from_python(store: Path) -> None:
        deque(find_calls(store, subject="customer-1", on=day))

    def as_a_command(store: Path) -> None:
        whole_process(*_COMMAND, "log", "--json", "--store", str(store), *asked)

    for query in (from_python, as_a_command):
        times = interleaved({str(rows): partial(query, store) for rows, store in stores.items()}, 1)
        print(
            f"  a subject's day, {query.__name__}: "
            + " | ".join(f"{n} rows {t / 1000:.1f} ms" for n, t in times.items())
        )
        report(
            "a million rows / a thousand", ratio := times["1000000"] / times["1000"], "at most 2", ratio <= 2
        )
    _timed("log --json, all 500,000 calls", "log", "--json", "--store", large)
    _timed("report, 20,000 calls", "report", "--store", large, "--on", day, "--out", folder / "report.html")
    _timed(
        "pack --complete, 10 calls",
        "pack",
        "--store",
        large,
        *asked,
        "--complete",
        "--out",
        folder / "pack.zip",
    )
    _timed("erase --subject, 250 calls", "erase", "--store", large, *asked[:2], "--reason", "benchmark")
