"""The rows and cells of a table in text: CSV, Markdown, or what a SQL client draws."""

import re
from bisect import bisect_left
from functools import cache

Span = tuple[int, int]

LONGEST_HEADER = 4096
PADDING = b" \"'`*\r"
RULER = re.compile(
    rb"(?:[+|: ]|\xe2\x94[\x82\x83\x86])*+(?:[-=]|\xe2[\x94\x95][\x80-\xbf])"
    rb"(?:[-=+|: ]|\xe2[\x94\x95][\x80-\xbf])*+\r?\n"
)

_DELIMITERS = tuple(each.encode() for each in "┆│┃|\t;,")
_QUOTED = re.compile(rb'"[^"]*+"')
_MOST_ODD_ROWS = 3


def delimiter_of(line: bytes) -> bytes | None:
    """Polars draws its edges with one bar and parts its cells with another."""
    best = _DELIMITERS[0] if _DELIMITERS[0] in line else max(_DELIMITERS, key=line.count)
    return best if best in line else None


def row_at(text: bytes, at: int, delimiter: bytes) -> tuple[list[Span], int]:
    """The spans of its cells, and where the next row starts."""
    cells, pattern = [], _cell(delimiter)
    while cell := pattern.match(text, at):
        cells.append(cell.span(1))
        at = cell.end()
        if not cell[2]:
            break
    return cells, at + 1


def is_prose(line: bytes, delimiter: bytes) -> bool:
    return delimiter in (b",", b";") and delimiter + b" " in _QUOTED.sub(b"", line)


def has_a_row_above(text: bytes, start: int, delimiter: bytes) -> bool:
    *_, before, last, _ = [b"", b"", *text[max(0, start - LONGEST_HEADER) : start].rsplit(b"\n", 3)]
    above = before if RULER.match(last + b"\n") else last
    own = text[start : start + LONGEST_HEADER].partition(b"\n")[0]
    is_as_wide = above.count(delimiter) >= _QUOTED.sub(b"", own).count(delimiter)
    return is_as_wide and not is_prose(above, delimiter)


def body_at(
    text: bytes, at: int, delimiter: bytes, width: int, headings: list[int]
) -> tuple[list[list[Span]], int]:
    """Its rows, and where they end. After a blank or a note, only a row of the full width carries it on."""
    rows, end, odd = [], at, 0
    while at < len(text) and odd <= _MOST_ODD_ROWS:
        if ruler := RULER.match(text, at):
            if odd:
                break  # another table's
            at = end = ruler.end()
            continue
        cells, after = row_at(text, at, delimiter)
        if odd and (RULER.match(text, after) or bisect_left(headings, at) < bisect_left(headings, after)):
            break
        if len(cells) < 2 or (odd and (len(cells) != width or is_prose(text[at:after], delimiter))):
            odd += 1
        else:
            rows.append(cells)
            end, odd = after, 0
        at = after
    return rows, end


@cache
def _cell(delimiter: bytes) -> re.Pattern[bytes]:
    if delimiter == b"|":
        return re.compile(rb"((?:\\\||[^|\n])*+)(\|?)")
    if len(delimiter) > 1:
        return re.compile(rb"((?:(?!\xe2\x94[\x82\x83\x86])[^\n])*+)(\xe2\x94[\x82\x83\x86])?")
    return re.compile(rb'("(?:[^"]|""){0,4096}+"\r?(?![^%b\n])|[^%b\n]*+)(%b?)' % ((delimiter,) * 3))
