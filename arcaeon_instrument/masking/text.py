"""Putting masks in the place of what was found."""

from collections.abc import Iterable
from typing import NamedTuple


class Found(NamedTuple):
    start: int
    end: int
    kind: str
    quote: bytes = b""  # goes around the mask where a bare one would spoil the JSON that holds it


def marker(kind: str) -> str:
    return f"[masked:{kind}]"


def masked(text: bytes, finds: Iterable[Found]) -> bytes:
    """Finds that overlap become one mask."""
    pieces: list[bytes] = []
    done = 0
    for start, end, kind, quote in sorted(finds, key=lambda found: (found.start, -found.end)):
        if start >= done:
            pieces += (text[done:start], quote, marker(kind).encode(), quote)
        done = max(done, end)
    return b"".join([*pieces, text[done:]])
