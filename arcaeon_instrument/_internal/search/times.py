"""Reading days, moments, ages and time zones in the spellings that people type.

A spelling that could mean two different times is refused, because a guess could erase or hand over the wrong
calls.
"""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo

from arcaeon_instrument._internal.ledger.clock import seconds_in
from arcaeon_instrument.errors import InvalidInputError

_CLOCK = re.compile(r"(?:^|[ t]| at )(\d{1,2})(?::(\d\d)(?::(\d\d))? ?(am|pm)?| ?(am|pm))$")
_DAYS = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y", "%d-%b-%Y")
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")

When = str | date | datetime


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
