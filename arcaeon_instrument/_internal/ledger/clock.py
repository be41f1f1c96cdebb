"""Times as rows spell them: in UTC, with microseconds, as in `2026-08-25T14:02:11.000000Z`. Also ages."""

import re
import time
from functools import lru_cache

from arcaeon_instrument.errors import InvalidInputError

_UNITS = {
    **dict.fromkeys(("s", "sec", "second"), 1),
    **dict.fromkeys(("m", "min", "minute"), 60),
    **dict.fromkeys(("h", "hr", "hour"), 3600),
    **dict.fromkeys(("d", "day"), 86_400),
    **dict.fromkeys(("w", "week"), 7 * 86_400),
    # A month and a year are as long as they can be, so that nothing is erased early.
    "month": 31 * 86_400,
    **dict.fromkeys(("y", "year"), 366 * 86_400),
}
# A unit of one letter has no plural, so "500ms" is not read as minutes.
_UNITS |= {f"{unit}s": seconds for unit, seconds in _UNITS.items() if len(unit) > 1}
_AGE = re.compile(r"(\d{1,6}(?:\.\d+)?) ?([a-z]+)(?: ago)?")


@lru_cache(maxsize=16)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def timestamp(unix_ns: int) -> str:
    """Return the spelling of a time that is given in nanoseconds since 1970."""
    # The last nine digits are the fraction. Adding a second makes sure that there are nine.
    return f"{_second(unix_ns // 1_000_000_000)}.{str(unix_ns + 10**9)[-9:-3]}Z"


def now() -> str:
    return timestamp(time.time_ns())


def now_to_the_second() -> str:
    """Return the time without microseconds, as Arcaeon's pins and artefacts spell it."""
    return _second(time.time_ns() // 1_000_000_000) + "Z"


def seconds_in(age: str, *, m_is_minutes: bool = False) -> float:
    """Return the length of an age such as "180d". It refuses "6m", which could be minutes or months."""
    found = _AGE.fullmatch(age.strip().lower())
    if not found or found[2] not in _UNITS or (found[2] == "m" and not m_is_minutes):
        raise InvalidInputError(f"{age!r} is not an age; write it as 180d, 6 months or 2y")
    return float(found[1]) * _UNITS[found[2]]
