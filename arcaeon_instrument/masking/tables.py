"""Secrets in tables that are text: under a header, beside a name in their row, or in a SQL statement."""

import re
from collections.abc import Generator, Iterator

from arcaeon_instrument.masking import grids
from arcaeon_instrument.masking.assignments import is_secret
from arcaeon_instrument.masking.columns import RuleFor, looks_random, secret_columns
from arcaeon_instrument.masking.grids import LONGEST_HEADER, PADDING, Span
from arcaeon_instrument.masking.marks import matches_at
from arcaeon_instrument.masking.names import NameRule
from arcaeon_instrument.masking.text import Found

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
_IN_VALUES = re.compile(rb"""(?s)'((?:[^'\\]|''|\\.)*+)'|"((?:[^"\\]|""|\\.)*+)"|[(),]|[^'"(),]++""")
_TYPE = re.compile(
    rb"(?i)(?:n?(?:var)?(?:char|binary)2?|character varying|blob|bytea)(?:\(\w+\))?|text|str|string|---"
)
# Tables in documentation have words under `Auth` or `Token`.
_MORE_THAN_A_WORD = re.compile(rb"(?:Bearer |Basic )?(?:(?=\S*[0-9])\S{3,}|\S{16,})|[^\s=]++=.+")
# A directive, JSON, or an indented list: CSV is not indented.
_SOURCE_LINE = re.compile(rb'#[a-z]++[ \t]|\s*+[{\[]"|[ \t][^|\xe2,;]*+[,;][^|\xe2]*+\Z')
_CODE = re.compile(r"\A\s*+(?:#|//|pass\b)|\w\(")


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
            if line_end - start > LONGEST_HEADER or _SOURCE_LINE.match(text, start, line_end):
                continue
            if delimiter := grids.delimiter_of(text[start:line_end]):
                read_to = yield from _in_grid(text, start, delimiter, starts, rule_for)
            else:
                read_to = yield from _in_aligned(text, start, line_end, rule_for)


def _in_grid(text: bytes, start: int, delimiter: bytes, starts: list[int], rule_for: RuleFor) -> Finds:
    cells, end = grids.row_at(text, start, delimiter)
    values = [text[slice(*cell)].strip(PADDING) for cell in cells]
    if not (columns := secret_columns([value.decode("utf-8-sig", "replace") for value in values], rule_for)):
        return start
    filled = [n for n, value in enumerate(values) if value]
    is_prose, is_ruled = grids.is_prose(text[start:end], delimiter), grids.RULER.match(text, end)
    is_in_the_body = grids.has_a_row_above(text, start, delimiter)
    odd_titles = sum(not _NAME.fullmatch(value) for value in values)
    is_sure = not (is_prose or is_in_the_body or odd_titles)
    may_be_a_setting = is_in_the_body or not (len(filled) > 2 or is_ruled)
    if len(filled) > 1 and filled[0] in columns and may_be_a_setting and not is_prose:
        is_plainly_one = is_in_the_body and len(filled) == 2 and b" " not in values[filled[1]]
        rule = columns[filled[0]] if is_plainly_one else unsure(columns[filled[0]])
        if found := secret_in(text, cells[filled[1]], rule):
            yield found
            if is_in_the_body:
                return end
            is_sure = False
    is_code = (len(filled) == 1 and not is_ruled) or (delimiter in (b",", b";") and not values[-1])
    is_a_body_row = is_in_the_body and (
        (len(filled) == 2 and filled[0] in columns) or any(map(_TYPE.fullmatch, values))
    )
    if is_code or is_a_body_row or 2 * odd_titles > len(filled):
        return start
    rows, end = grids.body_at(text, end, delimiter, len(cells), starts)
    if not is_sure:
        rows, columns = (
            [row for row in rows if len(row) == len(cells)],
            {n: unsure(columns[n]) for n in columns},
        )
    yield from under(text, rows, columns)
    return end


def unsure(rule: NameRule) -> NameRule:
    """Where the layout may be chance, a value has to look like a secret."""
    return rule._replace(fits=lambda value: looks_random(value) and (not rule.fits or rule.fits(value)))


def under(text: bytes, rows: list[list[Span]], columns: Columns) -> Iterator[Found]:
    cells = ((cell, columns[n]) for row in rows for n, cell in enumerate(row) if n in columns)
    return filter(None, (secret_in(text, cell, rule) for cell, rule in cells))


def _in_aligned(text: bytes, start: int, end: int, rule_for: RuleFor) -> Finds:
    header = text[start:end].decode("utf-8", "surrogateescape")
    cells = list(_ALIGNED_CELL.finditer(header))
    if (
        len(cells) == 2
        and (rule := rule_for(cells[0][0]))
        and (found := _aligned_secret(text, start, cells[1], rule))
    ):
        yield found
        return end
    if _CODE.search(header) or not all(_NAME.fullmatch(_bytes(cell[0])) for cell in cells):
        return start
    titles = [*cells, *(_TOKEN.finditer(header) if len(cells) > 1 else ())]  # one space may part two of them
    columns = secret_columns([title[0] for title in titles], rule_for)
    rule_at = {at: rule for n, rule in columns.items() for at in range(*titles[n].span())}
    while rule_at and end < len(text):
        start, end = end, text.find(b"\n", end) + 1 or len(text)
        if grids.RULER.match(text, start):
            continue
        tokens = list(
            _TOKEN.finditer(text[start : min(end, start + LONGEST_HEADER)].decode("utf-8", "surrogateescape"))
        )
        if not tokens or (len(tokens) > 1) != (len(cells) > 1):
            return start
        above = (
            (token, next(filter(None, map(rule_at.get, range(*token.span()))), None)) for token in tokens
        )
        finds = [
            found for token, rule in above if rule and (found := _aligned_secret(text, start, token, rule))
        ]
        if len(cells) == 1 and not finds:
            return start  # a list of words
        yield from finds
    return end


def _aligned_secret(text: bytes, line_start: int, cell: re.Match[str], rule: NameRule) -> Found | None:
    line = cell.string
    start = line_start + (cell.start() if line.isascii() else len(_bytes(line[: cell.start()])))
    return secret_in(text, (start, start + len(_bytes(cell[0]))), unsure(rule))


def _in_statement(text: bytes, listed: re.Match[bytes], rule_for: RuleFor) -> Finds:
    """INSERT and COPY."""
    names = [name.strip(b' \t\r\n"`[]').decode() for name in listed[1].split(b",")]
    columns, at = secret_columns(names, rule_for), listed.end()
    if listed[2]:
        rows = []
        while at < len(text) and not text.startswith(b"\\.", at):
            row, at = grids.row_at(text, at, b"\t")
            if len(row) != len(names):
                break
            rows.append(row)
        yield from under(text, rows, columns)
        return at
    depth = column = 0
    while (token := _IN_VALUES.match(text, at)) and (depth or token[0].strip() in (b"", b"(", b",")):
        at = token.end()
        if (
            token.lastindex
            and column in columns
            and (found := secret_in(text, token.span(token.lastindex), columns[column]))
        ):
            yield found
        depth += (token[0] == b"(") - (token[0] == b")")
        column = column + (token[0] == b"," and depth == 1) if depth else 0
    return at


def secret_in(text: bytes, cell: Span, rule: NameRule) -> Found | None:
    value = text[slice(*cell)].strip(PADDING)
    is_likely = rule.kind in ("password", "custom") or rule.fits or _MORE_THAN_A_WORD.fullmatch(value)
    if is_likely and is_secret(value, rule) and not _TYPE.fullmatch(value):
        return Found(start := text.index(value, cell[0]), start + len(value), rule.kind)
    return None


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
