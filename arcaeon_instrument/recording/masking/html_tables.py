"""Secrets in HTML tables: under a header, or beside their name in a row of two."""

import re
from collections.abc import Iterator

from arcaeon_instrument.recording.masking.columns import RuleFor, secret_columns
from arcaeon_instrument.recording.masking.grids import Span
from arcaeon_instrument.recording.masking.tables import Columns, secret_in, under, unsure
from arcaeon_instrument.recording.masking.text import Found

CELL_MARK = b"<td"

# A cell's text comes after any tags such as <b> or <code>.
_TAG = re.compile(
    rb"<(table|tr|td|th)\b[^<>]{0,2000}+>(?:(?:\s|\\n)*+<(?!/?t[abdfhr])[^<>]{0,2000}+>)*+(?:\s|\\n)*+([^<]*+)"
)
_LONGEST_TITLE = 100


def find_html_cells(text: bytes, lowered: bytes, rule_for: RuleFor) -> Iterator[Found]:
    columns: Columns = {}
    for number, row, is_all_titles in _rows(lowered):
        named: Columns = {}
        if is_all_titles or number == 0 or len(row) == 2:
            titles = [text[start:end].strip()[:_LONGEST_TITLE].decode(errors="replace") for start, end in row]
            named = secret_columns([title.rstrip(":") for title in titles], rule_for)
        if len(row) == 2 and 0 in named and not is_all_titles:
            rule = named[0] if b" " not in text[slice(*row[1])] else unsure(named[0])
            if found := secret_in(text, row[1], rule):
                yield found
            named = {}
        if number == 0 or (is_all_titles and named):
            columns = named if is_all_titles or len(row) > 2 else {n: unsure(named[n]) for n in named}
        elif not is_all_titles:
            yield from under(text, [row], columns)


def _rows(lowered: bytes) -> Iterator[tuple[int, list[Span], bool]]:
    """Each with its number in its table, and whether every cell is a `th`."""
    row: list[Span] = []
    number, is_all_titles = 0, True
    for tag in _TAG.finditer(lowered):
        if tag[1] in (b"td", b"th"):
            row.append((tag.start(2), tag.start(2) + len(tag[2].rstrip())))
            is_all_titles &= tag[1] == b"th"
            continue
        if row:
            yield number, row, is_all_titles
        number = 0 if tag[1] == b"table" else number + bool(row)
        row, is_all_titles = [], True
    if row:
        yield number, row, is_all_titles
