"""Lines as `cat -n`, `grep -n` and `diff` show them. What stands before each hides how they are laid out."""

import re
from bisect import bisect_right
from collections.abc import Iterator

from arcaeon_instrument.recording.masking.marks import Places
from arcaeon_instrument.recording.masking.text import Found

_NUMBER = (
    rb" {0,8}+(?=[^\s0-9]{0,200}+[0-9])"  # most lines fail here, which is quick
    rb"(?:[0-9]{1,7}+(?:\t|\xe2\x86\x92|[ ]{0,2}(?:\||\xe2\x94\x82) ?|:(?![0-9]{2}:)|-(?![0-9]{2}-))"
    rb"|(?=[\w-]{0,80}+[./]\w)[\w./-]{1,200}?([:-])[0-9]{1,7}+\1)"
)
_NUMBERED = re.compile(rb"\n" + _NUMBER)
_NUMBERED_OR_CHANGED = re.compile(rb"\n(?:" + _NUMBER + rb"|[-+ ])")
HUNK_MARK = b"@@ -"


class Listing:
    """The lines of a text that have a margin, without it."""

    def __init__(self, text: bytes, places: Places) -> None:
        pieces: list[bytes] = []
        self._starts: list[int] = []
        self._shifts: list[int] = []
        size = last_end = 0
        for line_start, start, end in _lines(b"\n" + text, places):
            if pieces and line_start > last_end:
                pieces.append(b"")  # other lines lay between
                size += 1
            self._starts.append(size)
            self._shifts.append(start - 1 - size)
            pieces.append(text[start - 1 : end - 1])
            size, last_end = size + end - start + 1, end
        self.text = b"\n".join(pieces)

    def in_the_whole(self, found: Found) -> Found:
        start, end = (at + self._shifts[bisect_right(self._starts, at) - 1] for at in found[:2])
        return found._replace(start=start, end=end)


def _lines(text: bytes, places: Places) -> Iterator[tuple[int, int, int]]:
    """For each: where the line end before it is, where its margin ends, and where it ends."""
    end, is_a_table = -1, False
    for margin in (_NUMBERED_OR_CHANGED if HUNK_MARK in places else _NUMBERED).finditer(text):
        if margin.start() != end:  # under a header with the same delimiter, the numbers are ids
            above = text[text.rfind(b"\n", 0, margin.start()) + 1 : margin.start()]
            is_a_table = any(each in margin[0] and each in above for each in b"\t|")
        end = len(text) if (line_end := text.find(b"\n", margin.end())) < 0 else line_end
        if not is_a_table:
            yield margin.start(), margin.end(), end
