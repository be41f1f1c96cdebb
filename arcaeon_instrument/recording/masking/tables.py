"""Secrets in tables that are text: under a header, beside a name in their row, or in a SQL statement."""

import re
from collections.abc import Generator, Iterator

from arcaeon_instrument.recording.masking import grids
from arcaeon_instrument.recording.masking.assignments import is_secret
from arcaeon_instrument.recording.masking.columns import RuleFor, secret_columns
from arcaeon_instrument.recording.masking.grids import LONGEST_HEADER, PADDING, Span
from arcaeon_instrument.recording.masking.marks import matches_at
from arcaeon_instrument.recording.masking.names import NameRule
from arcaeon_instrument.recording.masking.text import Found

Columns = dict[int, NameRule]
Finds = Generator[Found, None, int]  # gives back how far it has read

_ENDS_A_CELL = re.compile(
    rb"(?<=  )\w{1,40}+ "
    rb"|[\w.-]{0,40}+(?: \w{1,12}+)??(?:\\{0,7}[\"'`*]){0,2}(?:  | ?(?:[,;|\t\r\n\]})]|\xe2\x94|\\[nrt]))"
)
_NAME = re.compile(rb"[\w .()#/\x80-\xff-]{0,60}")
_WORDS = re.compile(rb"[\w.-]{0,40}+(?: [\w.-]{1,40}+){0,2}")
_ALIGNED_CELL = re.compile(r"\S+(?: \S+)*")
_TOKEN = re.compile(r"\S+")
_COLUMN_LIST = re.compile(
    rb"""(?i)\(([\w\s,"`\[\].]{1,4096}+)\)\s*+(?:values?\s*+(?=\()|(from stdin;\r?\n))"""
)
_IN_VALUES = re.compile(rb"(?s)'((?:[^'\\]|''|\\.)*+)'|[(),]|[^'(),]++")
_TYPE = re.compile(
    rb"(?i)(?:n?(?:var)?(?:char|binary)2?|character varying|blob|bytea)(?:\(\w+\))?|text|str|string|---"
)
# Tables in documentation have words under `Auth` or `Token`.
_MORE_THAN_A_WORD = re.compile(rb"(?:Bearer |Basic )?(?:(?=\S*[0-9])\S{3,}|\S{16,})|[^\s=]++=.+")
_LOOKS_RANDOM = re.compile(rb"(?=[^0-9]*+[0-9])(?=[^A-Za-z]*+[A-Za-z])\S{6,}")


def headings(text: bytes, starts: list[int], rule_for: RuleFor) -> list[int]:
    """Those of these stems that are in a secret's name which ends a cell or a list's item."""
    return [
        at
        for at in map(re.Match.start, matches_at(starts, _ENDS_A_CELL, text))
        if _is_in_a_name(text, at, rule_for)
    ]


def _is_in_a_name(text: bytes, at: int, rule_for: RuleFor) -> bool:
    lead, rest = _WORDS.match(text[max(0, at - 40) : at][::-1]), _WORDS.match(text, at)
    name = (lead[0][::-1] if lead else b"").decode()
    first, _, second = (rest[0] if rest else b"").decode().partition(" ")
    return bool(rule_for(name + first) or (second and rule_for(f"{name}{first} {second}")))


def find_cells(text: bytes, starts: list[int], rule_for: RuleFor) -> Iterator[Found]:
    """`starts` are the `headings`."""
    read_to = line_end = 0
    for at in starts:
        if at < read_to:
            continue
        opening = text.rfind(b"(", max(read_to, at - 1024), at)
        if opening >= 0 and (listed := _COLUMN_LIST.match(text, opening)):
            read_to = yield from _in_statement(text, listed, rule_for)
        elif at >= line_end:
            start = text.rfind(b"\n", max(0, at - LONGEST_HEADER), at) + 1
            line_end = text.find(b"\n", at) + 1 or len(text)
            if line_end - start > LONGEST_HEADER:
                continue
            if delimiter := grids.delimiter_of(text[start:line_end]):
                read_to = yield from _in_grid(text, start, delimiter, rule_for)
            else:
                read_to = yield from _in_aligned(text, start, line_end, rule_for)


def _in_grid(text: bytes, start: int, delimiter: bytes, rule_for: RuleFor) -> Finds:
    cells, end = grids.row_at(text, start, delimiter)
    if grids.is_prose(text[start:end], delimiter):
        return start
    values = [text[slice(*cell)].strip(PADDING) for cell in cells]
    names = [value.decode("utf-8-sig", "replace") for value in values]
    columns = secret_columns(names, rule_for)
    filled = [n for n, value in enumerate(values) if value]
    is_in_the_body = grids.has_a_row_above(text, start, delimiter)
    if len(filled) > 1 and (rule := columns.get(filled[0])):  # as in a table of settings
        value = values[filled[1]]
        if _LOOKS_RANDOM.fullmatch(value) or (is_in_the_body and len(filled) == 2 and b" " not in value):
            is_header = not is_in_the_body and (len(filled) > 2 or grids.RULER.match(text, end))
            if not is_header:
                yield from _secret_in(text, cells[filled[1]], rule)
                return end
    if is_in_the_body or not (columns and all(map(_NAME.fullmatch, values))):
        return start
    if len(filled) == 1 and not grids.RULER.match(text, end):
        return start  # a line of code, or of JSON
    return (yield from _under(text, end, delimiter, columns, len(cells)))


def _under(text: bytes, at: int, delimiter: bytes, columns: Columns, width: int) -> Finds:
    rows, end = grids.body_at(text, at, delimiter, width)
    for row in rows:
        for n, rule in columns.items():
            if n < len(row):
                yield from _secret_in(text, row[n], rule)
    return end


def _in_aligned(text: bytes, start: int, end: int, rule_for: RuleFor) -> Finds:
    """Spaces alone could be anything, so here a value has to look like a secret."""
    header = text[start:end].decode("utf-8", "surrogateescape")
    cells = list(_ALIGNED_CELL.finditer(header))
    if (
        len(cells) == 2
        and (rule := rule_for(cells[0][0]))
        and (found := _random_in(start, header, cells[1], rule))
    ):
        yield found
        return end
    if not all(
        _NAME.fullmatch(name := _bytes(cell[0])) and not (b"(" in name and _TYPE.fullmatch(name))
        for cell in cells
    ):
        return start
    titles = [*cells, *(_TOKEN.finditer(header) if len(cells) > 1 else ())]  # one space may part two of them
    columns = secret_columns([title[0] for title in titles], rule_for)
    while columns and end < len(text):
        start, end = end, text.find(b"\n", end) + 1 or len(text)
        line = text[start : min(end, start + LONGEST_HEADER)].decode("utf-8", "surrogateescape")
        tokens = list(_TOKEN.finditer(line))
        if not grids.RULER.match(text, start) and not (tokens and (len(tokens) > 1) == (len(cells) > 1)):
            return start
        for token in tokens:
            above = (
                rule
                for n, rule in columns.items()
                if titles[n].start() < token.end() and token.start() < titles[n].end()
            )
            if (rule := next(above, None)) and (found := _random_in(start, line, token, rule)):
                yield found
    return end


def _random_in(line_start: int, line: str, cell: re.Match[str], rule: NameRule) -> Found | None:
    value = _bytes(cell[0])
    if not (_LOOKS_RANDOM.fullmatch(value) and is_secret(value, rule)) or _TYPE.fullmatch(value):
        return None
    start = line_start + len(_bytes(line[: cell.start()]))
    return Found(start, start + len(value), rule.kind)


def _in_statement(text: bytes, listed: re.Match[bytes], rule_for: RuleFor) -> Finds:
    """INSERT and COPY."""
    names = [name.strip(b' \t\r\n"`[]').decode() for name in listed[1].split(b",")]
    columns, at = secret_columns(names, rule_for), listed.end()
    if listed[2]:
        return (yield from _under(text, at, b"\t", columns, len(names)))
    depth = column = 0
    while (token := _IN_VALUES.match(text, at)) and (depth or token[0].strip() in (b"", b"(", b",")):
        at = token.end()
        if token[1] and column in columns:
            yield from _secret_in(text, token.span(1), columns[column])
        depth += (token[0] == b"(") - (token[0] == b")")
        column = column + (token[0] == b"," and depth == 1) if depth else 0
    return at


def _secret_in(text: bytes, cell: Span, rule: NameRule) -> Iterator[Found]:
    value = text[slice(*cell)].strip(PADDING)
    is_likely = rule.kind in ("password", "custom") or rule.fits or _MORE_THAN_A_WORD.fullmatch(value)
    if is_likely and is_secret(value, rule) and not _TYPE.fullmatch(value):
        yield Found(start := text.index(value, cell[0]), start + len(value), rule.kind)


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
