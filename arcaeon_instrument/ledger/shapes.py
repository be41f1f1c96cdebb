"""Telling that a line is in canonical form without parsing it, because one of the same shape was.

Two lines have one shape if they differ only in their strings and whole numbers. With no escape and only
printable ASCII in them, such values have one spelling, and the keys and their order are the same.
"""

import re
from collections.abc import Callable

from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.chain import unsealed

_PLAIN = bytes(set(range(0x20, 0x7F)) - set(b"\\"))
_TOKEN = re.compile(rb'"[^"]*"(: )?|-?[0-9][0-9.e+-]*|.')
_LONGEST_LINE = 2048
_MOST_SHAPES = 24

SEAL_BYTES = len(', "chain": ""}') + 32


class Shape:
    __slots__ = ("fits", "next")

    def __init__(self, fits: Callable[[bytes], object]) -> None:
        self.fits = fits
        self.next = self  # rows come in a rhythm, such as start and end


def is_plain(text: bytes) -> bool:
    return not text.translate(None, _PLAIN)


class Shapes:
    def __init__(self) -> None:
        self._known: list[Shape] = []
        self._lessons = 0
        self.last = Shape(lambda _: False)

    def other_after(self, last: Shape, line: bytes) -> Shape | None:
        """For a plain line that does not fit the one that was expected."""
        if found := next((each for each in self._known if each.fits(line)), None):
            last.next = found
        return found

    def learn(self, line: bytes, row: Row) -> None:
        """From a plain line that is sound. Compiling is slow, so few rows do not earn it."""
        self._lessons += 1
        is_due = self._lessons % 101 == 0 and len(self._known) < _MOST_SHAPES and len(line) <= _LONGEST_LINE
        if is_due and line[:-SEAL_BYTES] + b"}" == unsealed(row):
            pattern = _TOKEN.sub(_any_of_its_kind, line[:-SEAL_BYTES]) + rb', "chain": "[^"]{32}"\}'
            self._known.append(Shape(re.compile(pattern).fullmatch))


def _any_of_its_kind(token: re.Match[bytes]) -> bytes:
    if token[0].startswith(b'"') and not token[1]:
        return rb'"[^"]*+"'
    return rb"(?:0|[1-9][0-9]{0,17})" if token[0].isdigit() else re.escape(token[0])
