"""Times as rows spell them: in UTC, with microseconds, as in `2026-08-25T14:02:11.000000Z`."""

import time
from functools import lru_cache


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
