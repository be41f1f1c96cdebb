"""Which calls or runs are asked for: the filters as users give them, and as a search applies them.

Days, moments, ages and time zones are read in the spellings that people type. A spelling that could mean two
different times is refused, because a guess could erase or hand over the wrong calls.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from operator import itemgetter
from typing import Any, TypedDict, get_args
from uuid import UUID

from arcaeon_instrument._internal.ledger.canonical import storable
from arcaeon_instrument._internal.ledger.clock import seconds_in
from arcaeon_instrument._internal.ledger.entries import Status
from arcaeon_instrument._internal.ledger.names import any_matches
from arcaeon_instrument._internal.search.records import RecordedCall
from arcaeon_instrument._internal.store.protocol import Query
from arcaeon_instrument.errors import InvalidInputError

_CLOCK = re.compile(r"(?:^|[ t]| at )(\d{1,2})(?::(\d\d)(?::(\d\d))? ?(am|pm)?| ?(am|pm))$")
_DAYS = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y", "%d-%b-%Y")
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")

STATUSES = (*get_args(Status), "unfinished")

# Times are compared as text. These two sort before and after every time.
_ALWAYS, _NEVER = "", "~"
# Later times are cut to this one, so that adding a day to a time cannot overflow.
_LATEST = datetime(9995, 1, 1, tzinfo=UTC)
_TIME_OPTIONS = ("on", "since", "until", "tz")
_SEARCHED_FOR_TEXT = ("tool", "arguments", "result", "error", "output", "decision")

When = str | date | datetime
Given = str | int | UUID | Sequence[str | int | UUID] | None
Patterns = tuple[str, ...]  # `*` is the only wildcard, as in a policy.


def zone_named(name: str | tzinfo | None) -> tzinfo | None:
    """Returns the zone of that name, UTC if there is no name, and None for this machine's own zone."""
    if isinstance(name, tzinfo):
        return name
    if not name or name.upper() in ("UTC", "Z"):
        return UTC
    if name.lower() == "local":
        return None
    if offset := re.fullmatch(r"(?:UTC|GMT)?([+-])([01]?\d):?([0-5]\d)?", name.upper()):
        distance = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(distance if offset[1] == "+" else -distance)
    from zoneinfo import ZoneInfo  # This module is slow to import, and few commands need it.

    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise InvalidInputError(
            f"{name!r} is not a time zone; use UTC, local, +02:00 or Europe/Berlin"
        ) from None


def span_of(when: When, zone: tzinfo | None) -> tuple[datetime, datetime]:
    """Returns the start and the end of a day, in UTC. For a moment, both are that moment."""
    try:
        read = _read(when.strip(), datetime.now(UTC).astimezone(zone)) if isinstance(when, str) else when
        if isinstance(read, datetime):
            moment = _placed(read, zone)
            return moment, moment
        start = datetime.combine(min(read, date(9990, 1, 1)), time())
        return _placed(start, zone), _placed(start + timedelta(days=1), zone)
    except InvalidInputError:
        raise
    except (ValueError, OverflowError):
        examples = "2026-08-25, 25 Aug 2026, yesterday 14:00, 2026-08-25T14:00Z or 3h"
        raise InvalidInputError(f"{when!r} is not a time; write it as {examples}") from None


def _placed(moment: datetime, zone: tzinfo | None) -> datetime:
    return (moment if moment.tzinfo else moment.replace(tzinfo=zone)).astimezone(UTC)


def _read(text: str, now: datetime) -> date:
    """Returns a `datetime` if the text names a moment, and a `date` if it names a day."""
    with suppress(ValueError):
        return date.fromisoformat(text)
    with suppress(ValueError):
        return datetime.fromisoformat(re.sub(r" ?UTC$", "Z", text.upper()))
    text = " ".join(re.sub(r"(?<=\d)(st|nd|rd|th)\b|,|\b(the|of)\b", " ", text.lower()).split())
    if text == "now":
        return now
    with suppress(InvalidInputError):
        age = seconds_in(text.removeprefix("last "), m_is_minutes=True)
        return now.astimezone(UTC) - timedelta(seconds=age)
    if clock := _CLOCK.search(text):
        hour, half = int(clock[1]), clock[4] or clock[5]
        if half and hour <= 12:
            hour = hour % 12 + (12 if half == "pm" else 0)
        day = _day(text[: clock.start()].removesuffix(" at") or "today", now.date())
        return datetime.combine(day, time(hour, int(clock[2] or 0), int(clock[3] or 0)))
    return _day(text, now.date())


def _day(text: str, today: date) -> date:
    """Reads a day. If the text has no year or no month, it means the latest such day that has begun."""
    if text in ("today", "yesterday"):
        return today - timedelta(days=text == "yesterday")
    latest_possible = today - timedelta(days=1) if text.startswith("last ") else today
    text = text.removeprefix("last ")
    if text in _WEEKDAYS:
        return latest_possible - timedelta(days=(latest_possible.weekday() - _WEEKDAYS.index(text)) % 7)
    if slashed := re.fullmatch(r"(\d\d?)[/-](\d\d?)[/-](\d{4})", text):
        first, second, in_year = map(int, slashed.groups())
        if first != second and max(first, second) <= 12:
            raise InvalidInputError(f"{text!r} could be day or month first; write it as {in_year}-MM-DD")
        return date(in_year, min(first, second), max(first, second))
    if re.fullmatch(r"\d\d?", text):
        days = (today - timedelta(days=back) for back in range(62))
        if latest := next((day for day in days if day.day == int(text)), None):
            return latest
        raise ValueError(text)
    for year in ("", *(f" {today.year - back}" for back in range(5))):
        for spelling in _DAYS:
            with suppress(ValueError):
                day = datetime.strptime(text + year, spelling).date()  # noqa: DTZ007
                if not year or day <= today:
                    return day
    raise ValueError(text)


class FilterOptions(TypedDict, total=False):
    """The keywords of `find_calls` and `find_runs`, which are also the options of `log`."""

    namespace: Given
    subject: Given
    run: Given
    tool: Given
    status: Given
    principal: Given
    conversation: Given
    on_behalf_of: Given
    attribute: Given
    approver: Given
    agent_version: Given
    capability_version: Given
    schema_hash: Given
    model: Given
    provider: Given
    host_run_id: Given
    text: Given
    on: When | Sequence[When] | None
    since: When | None
    until: When | None
    tz: str | tzinfo | None


# For each filter that is compared with a recorded call, this gives what the call has.
VALUES_OF: dict[str, Callable[[RecordedCall], Any]] = {
    **{name: itemgetter(name) for name in ("run", "tool", "status", "conversation", "on_behalf_of")},
    **{name: itemgetter(name) for name in ("agent_version", "model", "provider", "host_run_id")},
    "principal": lambda call: (call["authority"] or {}).get("principal"),
    "capability_version": lambda call: (call["authority"] or {}).get("capability_version"),
    "schema_hash": lambda call: (call["authority"] or {}).get("tool_schema_hash"),
    "approver": lambda call: [call["approver"], call["decision"] and call["decision"]["approver"]],
    "attribute": lambda call: [
        f"{key}={_as_typed(each)}" for key, each in (call["attributes"] or {}).items()
    ],
}


@dataclass(frozen=True)
class Filter:
    """Checked filters. A call has to match every filter that is given, and any one of each filter's patterns.

    The times are spelled as in rows, and `until` itself is not included.
    """

    namespace: Patterns = ()
    subject: Patterns = ()
    run: Patterns = ()
    tool: Patterns = ()
    status: Patterns = ()
    principal: Patterns = ()
    conversation: Patterns = ()
    on_behalf_of: Patterns = ()
    attribute: Patterns = ()
    approver: Patterns = ()
    agent_version: Patterns = ()
    capability_version: Patterns = ()
    schema_hash: Patterns = ()
    model: Patterns = ()
    provider: Patterns = ()
    host_run_id: Patterns = ()
    text: Patterns = ()
    since: str | None = None
    until: str | None = None
    on: tuple[str, ...] = ()  # For several days, this has each as "start/end". `since` and `until` span them.
    has_exact_subjects: bool = False  # If true, a `*` in a subject is part of the id.

    def given(self) -> dict[str, str | list[str]]:
        """Returns the filters as a pack states them: one value as text, and several as a list."""
        stated: dict[str, str | list[str]] = {}
        for name, value in vars(self).items():
            if value and name in FilterOptions.__annotations__:
                values = as_patterns(value)
                stated[name] = values[0] if len(values) == 1 else list(values)
        return stated

    @property
    def subject_patterns(self) -> list[str]:
        """The subjects with a wildcard. They have no pseudonym, so they are looked for in the content."""
        return [] if self.has_exact_subjects else [each for each in self.subject if "*" in each]

    def query(self, pseudonyms: Sequence[str]) -> Query:
        """Returns the part of the filter that an index can answer."""
        a_day_later = self.until and _spelled(datetime.fromisoformat(self.until) + timedelta(days=1))
        subjects = () if self.subject_patterns else pseudonyms
        about = (self.namespace, subjects, self.run, self.tool, self.status, self.principal)
        return Query(*about, self.since, self.until, a_day_later)

    def has_namespace(self, namespace: str) -> bool:
        return allows(self.namespace, namespace)

    def is_before_end(self, moment: object) -> bool:
        return str(moment) < (self.until or _NEVER)

    def covers(self, moment: object) -> bool:
        if self.on:
            return any(start <= str(moment) < end for start, end in (day.split("/") for day in self.on))
        return (self.since or _ALWAYS) <= str(moment) and self.is_before_end(moment)

    def overlaps(self, gap: dict[str, Any]) -> bool:
        """Says whether a `gap` row may touch the time that was asked for. A gap's ends may be unknown."""
        began, ended = gap.get("since") or _ALWAYS, gap.get("until") or _NEVER
        return self.is_before_end(began) and str(ended) >= (self.since or _ALWAYS)

    def matcher(self) -> Callable[[RecordedCall], bool]:
        """Returns a test of every filter except the subject, which is compared with the rows' pseudonyms."""
        compared = [
            (values_of, given) for name, values_of in VALUES_OF.items() if (given := vars(self)[name])
        ]
        texts = [each.casefold() for each in self.text]

        def matches(call: RecordedCall) -> bool:
            for values_of, patterns in compared:
                if not any(any_matches(patterns, each) for each in _texts(values_of(call))):
                    return False
            return self.covers(call["started"] or call["ended"]) and (not texts or _has_text(call, texts))

        return matches


def allows(patterns: Patterns, value: str) -> bool:
    """Says whether one filter lets a value through. A filter that was not given lets every value through."""
    return not patterns or any_matches(patterns, value)


def as_patterns(given: Any) -> Patterns:
    """Returns one value, several or none as a tuple of texts."""
    several = given if isinstance(given, list | tuple | set | frozenset) else [given]
    return tuple(dict.fromkeys(storable(str(each)) for each in several if each is not None))


def filter_of(options: FilterOptions) -> Filter:
    if unknown := options.keys() - FilterOptions.__annotations__.keys():
        raise InvalidInputError(f"there is no filter {min(unknown)!r}")
    # An empty list must not quietly mean "everyone". A command's absent option arrives as None.
    if empty := [
        name for name, given in options.items() if isinstance(given, Sized) and given != "" and not given
    ]:
        raise InvalidInputError(f"the filter {empty[0]!r} is empty; give a value, or leave it out")
    fields: dict[str, Any] = {
        name: as_patterns(given) for name, given in options.items() if name not in _TIME_OPTIONS
    }
    if unnamed := [each for each in fields.get("attribute", ()) if "=" not in each]:
        raise InvalidInputError(f"give an attribute as NAME=VALUE, or as {unnamed[0]}=* for any value")
    on = options.get("on")
    days: Sequence[Any] = on if isinstance(on, list | tuple) else [on]
    windows = [window(day, options.get("since"), options.get("until"), options.get("tz")) for day in days]
    if len(windows) == 1:
        return Filter(**fields, **windows[0])
    return Filter(
        **fields,
        since=min(each["since"] for each in windows),
        until=max(each["until"] for each in windows),
        on=tuple(dict.fromkeys("{since}/{until}".format(**each) for each in windows)),
    )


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


def _has_text(call: RecordedCall, wanted: list[str]) -> bool:
    texts = (text.casefold() for text in _texts([call.get(key) for key in _SEARCHED_FOR_TEXT]))
    return any(
        any_matches([f"*{each}*"], text) if "*" in each else each in text for text in texts for each in wanted
    )


def _as_typed(value: object) -> str:
    """Spells an attribute's value as `log --json` shows it, so that True is `true`."""
    return value if type(value) is str else json.dumps(value)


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
