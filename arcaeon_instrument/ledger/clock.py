"""Times as rows spell them: UTC, with microseconds."""

import time
from functools import lru_cache


@lru_cache(maxsize=16)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def timestamp(unix_ns: int) -> str:
    return f"{_second(unix_ns // 1_000_000_000)}.{str(unix_ns + 10**9)[-9:-3]}Z"


def now() -> str:
    return timestamp(time.time_ns())


def now_to_the_second() -> str:
    """The spelling of Arcaeon's pins and artefacts."""
    return _second(time.time_ns() // 1_000_000_000) + "Z"
