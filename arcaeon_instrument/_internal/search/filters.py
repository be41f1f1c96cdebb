"""Which calls or runs are asked for: the filters as users give them, and as a search applies them."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, TypedDict, get_args

from arcaeon_instrument._internal.ledger.canonical import storable
from arcaeon_instrument._internal.ledger.entries import Status
from arcaeon_instrument._internal.search.records import RecordedCall
from arcaeon_instrument._internal.search.times import When, span_of, zone_named
from arcaeon_instrument._internal.store.protocol import Query
from arcaeon_instrument.errors import InvalidInputError

STATUSES = (*get_args(Status), "unfinished")

# Times are compared as text. These two sort before and after every time.
_ALWAYS, _NEVER = "", "~"
# Later times are cut to this one, so that adding a day to a time cannot overflow.
_LATEST = datetime(9995, 1, 1, tzinfo=UTC)
_TIME_OPTIONS = ("on", "since", "until", "tz")
_SEARCHED_FOR_TEXT = ("tool", "arguments", "result", "error", "output", "decision")


class FilterOptions(TypedDict, total=False):
    """The keywords of `find_calls` and `find_runs`, which are also the options of `log`."""

    namespace: str | None
    subject: str | None
    run: str | None
    tool: str | None
    status: str | None
    principal: str | None
    conversation: str | None
    text: str | None
    on: When | None
    since: When | None
    until: When | None
    tz: str | tzinfo | None


@dataclass(frozen=True)
class Filter:
    """Checked filters. The times are spelled as in rows, and `until` itself is not included."""

    namespace: str | None = None
    subject: str | None = None
    run: str | None = None
    tool: str | None = None
    status: str | None = None
    principal: str | None = None
    conversation: str | None = None
    text: str | None = None
    since: str | None = None
    until: str | None = None

    def given(self) -> dict[str, str]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def query(self, pseudonym: str | None) -> Query:
        """Returns the part of the filter that an index can answer."""
        a_day_later = self.until and _spelled(datetime.fromisoformat(self.until) + timedelta(days=1))
        about = (self.namespace, pseudonym, self.run, self.tool, self.status, self.principal)
        return Query(*about, self.since, self.until, a_day_later)

    def is_before_end(self, moment: object) -> bool:
        return str(moment) < (self.until or _NEVER)

    def covers(self, moment: object) -> bool:
        return (self.since or _ALWAYS) <= str(moment) and self.is_before_end(moment)

    def overlaps(self, gap: dict[str, Any]) -> bool:
        """Says whether a `gap` row may touch the time that was asked for. A gap's ends may be unknown."""
        began, ended = gap.get("since") or _ALWAYS, gap.get("until") or _NEVER
        return self.is_before_end(began) and str(ended) >= (self.since or _ALWAYS)

    def matches(self, call: RecordedCall) -> bool:
        """Applies every filter except the subject, which has to be compared with the rows' pseudonyms."""
        authority = call["authority"]
        return (
            self.run in (None, call["run"])
            and self.tool in (None, call["tool"])
            and self.status in (None, call["status"])
            and self.principal in (None, authority.get("principal") if type(authority) is dict else None)
            and (self.conversation is None or self.conversation in _texts(call["conversation"]))
            and self.covers(call["started"] or call["ended"])
            and (self.text is None or _has_text(call, self.text.casefold()))
        )


def filter_of(options: FilterOptions) -> Filter:
    if unknown := options.keys() - FilterOptions.__annotations__.keys():
        raise InvalidInputError(f"there is no filter {min(unknown)!r}")
    times = window(options.get("on"), options.get("since"), options.get("until"), options.get("tz"))
    texts = {
        name: storable(str(value))
        for name, value in options.items()
        if value is not None and name not in _TIME_OPTIONS
    }
    return Filter(**texts, **times)


def window(
    on: When | None, since: When | None, until: When | None, tz: str | tzinfo | None
) -> dict[str, Any]:
    """Returns `since` and `until` for a `Filter`. If `until` names a day, that whole day is included."""
    zone = zone_named(tz)
    if on is not None:
        if since is not None or until is not None:
            raise InvalidInputError("give either one day, or a start and an end")
        start, end = span_of(on, zone)
        if start == end:  # A moment stands for its whole day here.
            start, end = span_of(start.astimezone(zone).date(), zone)
        return {"since": _spelled(start), "until": _spelled(end)}
    first = None if since is None else _spelled(span_of(since, zone)[0])
    last = None if until is None else _spelled(span_of(until, zone)[1])
    if first and last and first > last:
        raise InvalidInputError(f"the start, {first}, is after the end, {last}")
    return {"since": first, "until": last}


def is_spelled_as_in_rows(time: str) -> bool:
    """Comparing times as text gives the right order only if they all have this one spelling."""
    return bool(re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z", time, re.ASCII))


def _spelled(moment: datetime) -> str:
    return min(moment, _LATEST).isoformat(timespec="microseconds").replace("+00:00", "Z")


def _has_text(call: RecordedCall, wanted: str) -> bool:
    values = [call.get(key) for key in _SEARCHED_FOR_TEXT]
    return any(wanted in text.casefold() for text in _texts(values))


def _texts(value: Any) -> Iterator[str]:
    """Yields every key and every plain value inside a JSON value, as text."""
    if type(value) is dict:
        yield from value
        value = list(value.values())
    if type(value) is list:
        for member in value:
            yield from _texts(member)
    elif value is not None:
        yield str(value)
