"""Counting calls and their durations, in groups. The index answers whenever it has all that is asked for."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from itertools import product
from operator import itemgetter
from typing import Any

from arcaeon_instrument._internal.search.filters import VALUES_OF, Filter, allows
from arcaeon_instrument._internal.search.finder import Search
from arcaeon_instrument._internal.search.records import RecordedCall
from arcaeon_instrument._internal.store.queries import CALL_COLUMNS
from arcaeon_instrument.errors import InvalidInputError

# For each period, this has the length of its name, which is the start of a time such as 2026-08-25T14:30.
_PERIODS = {"month": 7, "day": 10, "hour": 13}
_MINUTE = 16
# This gives a call's values for each key but the periods. A call with two subjects counts for both.
_VALUES: dict[str, Callable[[RecordedCall], Any]] = {
    **{name: VALUES_OF.get(name) or itemgetter(name) for name in CALL_COLUMNS},
    "rule": lambda call: (call["policy"] or {}).get("rule"),
    "subject": lambda call: call["subjects"],
    "on_behalf_of": VALUES_OF["on_behalf_of"],
    "run": VALUES_OF["run"],
}
KEYS = (*_VALUES, *_PERIODS)
COUNTS = ("calls", "failed", "denied", "unfinished", "mean_us", "max_us", "total_us")
_STATUSES_OF_TOOLS_THAT_RAN = ("ok", "error", "cancelled")

# This is some calls that agree on their keys and their status: those values, the number of calls, and their
# total and longest duration.
_Group = tuple[dict[str, Any], int, int | None, int | None]


@dataclass
class _Totals:
    calls: int = 0
    failed: int = 0
    denied: int = 0
    unfinished: int = 0
    timed: int = 0
    total_us: int = 0
    max_us: int | None = None

    def add(self, status: str, calls: int, total_us: int | None, max_us: int | None) -> None:
        self.calls += calls
        self.failed += calls * (status == "error")
        self.denied += calls * (status == "denied")
        self.unfinished += calls * (status == "unfinished")
        if status in _STATUSES_OF_TOOLS_THAT_RAN and total_us is not None and max_us is not None:
            self.timed += calls
            self.total_us += int(total_us)
            self.max_us = max(self.max_us or 0, max_us)

    def counts(self) -> dict[str, int | None]:
        known = {**vars(self), "mean_us": round(self.total_us / self.timed) if self.timed else None}
        return {name: known[name] for name in COUNTS}


def checked_keys(given: Sequence[str]) -> list[str]:
    """Returns the keys in texts such as "tool,day"."""
    keys = [each.strip().replace("-", "_") for text in given for each in text.split(",") if each.strip()]
    if unknown := [each for each in keys if each not in KEYS]:
        raise InvalidInputError(f"calls cannot be counted by {unknown[0]!r}; use: {', '.join(KEYS)}")
    return list(dict.fromkeys(keys))


def is_in_the_index(wanted: Filter, keys: Sequence[str]) -> bool:
    return {*wanted.given(), *keys} <= {*CALL_COLUMNS, *_PERIODS, "since", "until", "on"}


def count_calls(
    search: Search, wanted: Filter, keys: Sequence[str], zone: tzinfo | None
) -> list[dict[str, Any]]:
    """Returns one dictionary for each group, with its keys and its counts, in the order of the keys."""
    groups = _in_the_index if is_in_the_index(wanted, keys) else _in_the_rows
    totals: dict[tuple[str | None, ...], _Totals] = defaultdict(_Totals, {} if keys else {(): _Totals()})
    for values, calls, total_us, max_us in groups(search, wanted, keys, zone):
        for each in product(*(_labels(key, values, zone) for key in keys)):
            totals[each].add(values["status"], calls, total_us, max_us)
    in_order = sorted(totals, key=lambda labels: [(each is None, each or "") for each in labels])
    return [{**dict(zip(keys, labels, strict=True)), **totals[labels].counts()} for labels in in_order]


def _in_the_index(
    search: Search, wanted: Filter, keys: Sequence[str], zone: tzinfo | None
) -> Iterator[_Group]:
    # The database groups by the filtered columns too, so that patterns are matched here, as for `log`.
    filtered = [name for name in CALL_COLUMNS if name in wanted.given()]
    columns = [name for name in CALL_COLUMNS if name in (*keys, *filtered, "status")]
    digits = max((_PERIODS.get(key, 0) for key in keys), default=0)
    if digits and zone is not UTC:
        digits = _MINUTE  # A zone's day need not begin at a whole hour of UTC.
    for day in wanted.on or [f"{wanted.since or ''}/{wanted.until or ''}"]:
        since, _, until = day.partition("/")
        for at, *labels, calls, total_us, max_us in search.counted(columns, digits, since, until):
            values = dict(zip(columns, labels, strict=True), at=at)
            if all(
                values[name] is not None and allows(getattr(wanted, name), values[name]) for name in filtered
            ):
                yield values, calls, total_us, max_us


def _in_the_rows(search: Search, wanted: Filter, keys: Sequence[str], _: object) -> Iterator[_Group]:
    for call in search.calls(wanted):
        values = {key: _VALUES[key](call) for key in (*keys, "status") if key in _VALUES}
        yield values | {"at": call["started"] or call["ended"]}, 1, call["duration_us"], call["duration_us"]


def _labels(key: str, values: dict[str, Any], zone: tzinfo | None) -> list[str | None]:
    if key in _PERIODS:
        time = str(values["at"])
        if zone is not UTC:
            with suppress(ValueError, OverflowError):
                time = datetime.fromisoformat(f"{time[:_MINUTE]}Z").astimezone(zone).isoformat()
        return [time[: _PERIODS[key]]]
    several = values[key] if type(values[key]) is list else [values[key]]
    return [None if each is None else str(each) for each in several] or [None]
