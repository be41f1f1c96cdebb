"""Secrets in rows as Python prints them: tuples or lists, after one that has the columns' names."""

import re
from collections.abc import Iterator

from arcaeon_instrument.masking.columns import RuleFor, header_row, may_be_a_pair
from arcaeon_instrument.masking.grids import LONGEST_HEADER, Span
from arcaeon_instrument.masking.tables import under, unsure
from arcaeon_instrument.masking.text import Found

_TITLE = re.compile(rb"'([^'\n]{0,60}+)'")
_HEADER = re.compile(rb"[(\[]\s*+(?:'[^'\n]{0,60}+',?\s*+){1,500}+[)\]]")
_ROW_START = re.compile(rb"[\s,]*+(?:'\w{1,20}': (?:[\w.']{1,40}+,\s++)?){0,4}(?:[(\[]\s*+(?=[(\[]))?[(\[]")
_TOKEN = re.compile(
    rb"""\s*+(?:b?'((?:[^'\\\n]|\\.)*+)'?|b?"((?:[^"\\\n]|\\.)*+)"?|([0-9]++)|[^'"()\[\]{},]++|.)"""
)


def find_printed_cells(text: bytes, starts: list[int], rule_for: RuleFor) -> Iterator[Found]:
    """`starts` are the `headings`."""
    read_to = searched_to = 0
    for at in starts:
        since, searched_to = max(read_to, searched_to, at - LONGEST_HEADER), at
        opening = max(text.rfind(b"('", since, at), text.rfind(b"['", since, at))
        if opening < 0 or not (header := _HEADER.match(text, opening)):
            continue
        names = [name.decode(errors="replace") for name in _TITLE.findall(header[0])]
        rules = {n: rule for n, name in header_row(names, rule_for).items() if (rule := rule_for(name))}
        columns = {n: unsure(rule) if may_be_a_pair(names) else rule for n, rule in rules.items()}
        read_to = header.end()
        while columns and (start := _ROW_START.match(text, read_to)):
            cells, read_to = _row_at(text, start.end(), len(names))
            yield from under(text, [cells] if cells else [], columns)


def _row_at(text: bytes, at: int, width: int) -> tuple[list[Span] | None, int]:
    """The span of each cell's text or number, and where the row ends. None if it has another width."""
    cells, depth, limit = [(at, at)], 1, at + (1 << 16)
    while depth and at < limit and (token := _TOKEN.match(text, at)):
        at, sign = token.end(), token[0].lstrip()
        depth += (sign in (b"(", b"[", b"{")) - (sign in (b")", b"]", b"}"))
        if depth == 1 and sign == b",":
            cells.append((at, at))
        elif depth == 1 and token.lastindex:
            cells[-1] = token.span(token.lastindex)
    is_cut_off = depth > 0
    return cells if len(cells) == width or is_cut_off else None, at
