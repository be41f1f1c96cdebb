"""Lines as `cat -n`, `grep -n`, `git blame` and `diff` show them. A margin hides how they are laid out."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from arcaeon_instrument.masking.columns import looks_random
from arcaeon_instrument.masking.marks import Places
from arcaeon_instrument.masking.text import Found

HUNK_MARK, ESCAPE_MARK = b"@@ -", b"\\n"

_NUMBERED = re.compile(
    rb"""\n[ ]{0,8}+(?=[^\s0-9]{0,200}+[0-9])  # most lines fail here, which is quick
    (?: [0-9]{1,7}+(?: \t | \xe2\x86\x92 | [ ]{0,2}(?:\||\xe2\x94\x82)[ ]? | :(?![0-9]{2}:) | -(?![0-9]{2}-) )
      | (?=[\w@-]{0,80}+[./])
        (?: [\w@./-]{1,200}+:[0-9]{1,7}+: | (?:[\w@./-]{1,200}?\.\w++|[\w@./-]{1,200})-[0-9]{1,7}+- )
      | \^?[0-9a-f]{7,40}+[ ][^\n()]{0,200}+\([^\n()]{1,200}+(?<=[0-9])\)[ ]
    )""",
    re.VERBOSE,
)
_MAY_BE_AN_ID = re.compile(rb"\n[0-9]++([\t|])")
_CHANGED = re.compile(rb"\n([-+ \\])([^\n]*+)")
_LITERAL = re.compile(rb"""[(\[,:=] ?b?(?:'((?:[^'\\\n]++|\\.)*+)|"((?:[^"\\\n]++|\\.)*+))""")
_ESCAPE = re.compile(rb"(?:\\r)?\\(.)")
_NEXT, _APART = b"\n", b"\n\n"


class _Line(NamedTuple):
    start: int  # after its margin
    end: int
    lead: bytes  # what parts it from the one before
    may_be_a_row: bool = False  # of a table, whose id looks like a line number


class Listing:
    """Some lines of a text, without their margins."""

    def __init__(self, text: bytes, lines: Iterable[_Line]) -> None:
        self._lines = list(lines)
        self._starts: list[int] = []
        pieces: list[bytes] = []
        size = 0
        for line in self._lines:
            pieces += (line.lead, text[line.start : line.end])
            self._starts.append(size := size + len(pieces[-2]))
            size += line.end - line.start
        self.text = b"".join(pieces)

    def in_the_whole(self, finds: Iterable[Found]) -> Iterator[Found]:
        for found in finds:
            first, last = (max(0, bisect_right(self._starts, at) - 1) for at in (found.start, found.end))
            value = self.text[found.start : found.end]
            if not self._lines[first].may_be_a_row or looks_random(value.decode("latin-1")):
                yield found._replace(start=self._moved(found.start, first), end=self._moved(found.end, last))

    def _moved(self, at: int, number: int) -> int:
        return min(self._lines[number].start + at - self._starts[number], self._lines[number].end)


def listings_in(text: bytes, places: Places) -> Iterator[Listing]:
    """A diff shows two: the file before, and after."""
    ended = b"\n" + text  # which moves each offset on by one
    kinds = [_numbered(ended), *(_side(ended, sign) for sign in (b"-", b"+") if HUNK_MARK in places)]
    return (listing for lines in kinds if (listing := Listing(text, lines)).text)


def escaped_lines_in(text: bytes, places: Places) -> Listing:
    """Those inside string literals, as in a `repr` or in JSON that is cut off."""
    return Listing(text, _escaped(text, _literals_near(text, places[ESCAPE_MARK])))


def _literals_near(text: bytes, escapes: list[int]) -> Iterator[re.Match[bytes]]:
    end = 0
    for at in escapes:
        if at >= end:
            start, end = text.rfind(b"\n", end, at) + 1 or end, text.find(b"\n", at) + 1 or len(text)
            yield from _LITERAL.finditer(text, start, end)


def _escaped(text: bytes, literals: Iterable[re.Match[bytes]]) -> Iterator[_Line]:
    for literal in literals:
        (start, end), lead = literal.span(literal.lastindex or 0), _APART
        if text.find(b"\\n", start, end) >= 0:
            for escape in _ESCAPE.finditer(text, start, end):
                if escape[1] in b"nt":
                    yield _Line(start, escape.start(), lead)
                    start, lead = escape.end(), _NEXT if escape[1] == b"n" else b"\t"
            yield _Line(start, end, lead)


def _numbered(text: bytes) -> Iterator[_Line]:
    end, has_a_header = -1, False
    for margin in _NUMBERED.finditer(text):
        start, follows_another = margin.end(), margin.start() == end
        end = len(text) if (line_end := text.find(b"\n", start)) < 0 else line_end
        delimiter = as_id[1] if (as_id := _MAY_BE_AN_ID.match(margin[0])) else None
        if not follows_another:
            above = text[text.rfind(b"\n", 0, margin.start()) + 1 : margin.start()]
            has_a_header = delimiter is not None and delimiter in above
        may_be_a_row = has_a_header or (delimiter is not None and delimiter in text[start:end].lstrip())
        yield _Line(start - 1, end - 1, _NEXT if follows_another else _APART, may_be_a_row)


def _side(text: bytes, sign: bytes) -> Iterator[_Line]:
    end, follows_another = -1, False
    for line in _CHANGED.finditer(text):
        follows_another, end = follows_another and line.start() == end, line.end()
        if line[1] in (sign, b" "):
            yield _Line(line.start(2) - 1, end - 1, _NEXT if follows_another else _APART)
            follows_another = True
