"""Secrets in a table, whose name stands once, at the top of their column."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from arcaeon_instrument.recording.masking.assignments import is_secret
from arcaeon_instrument.recording.masking.marks import matches_at
from arcaeon_instrument.recording.masking.names import NameRule
from arcaeon_instrument.recording.masking.text import Found

RuleFor = Callable[[str], NameRule | None]

COLUMN_KEYS = ("columns", "column_names", "columnNames", "cols", "fields", "header", "headers", "keys")

_LONGEST_HEADER = 4096
_ENDS_A_CELL = re.compile(
    rb"""[\w.-]{0,40}+(?: \w{1,12}+)?(?:\\{0,7}["'`*]){0,2} {0,80}+(?:[,;|\t\r\n\]}]|\\[nrt])"""
)
_NAME = re.compile(rb"[\w .()#/\x80-\xff-]{0,60}")
_TITLE = re.compile(r"(?i)(?!.*\b(?:a|the|my|your|our) )[\w.-]+(?: [\w.-]+){0,2}")  # no sentence
_PADDING = b" \"'`*\r"
_RULER = re.compile(rb"[-+|:= ]*-[-+|:= ]*+\r?\n")
# Tables in documentation have words under `Auth` or `Token`.
_LOOKS_RANDOM = re.compile(rb"(?:Bearer |Basic )?(?:(?=\S*[0-9])\S{3,}|\S{16,})|\S+=.+")


def headings(text: bytes, starts: list[int], rule_for: RuleFor) -> list[int]:
    """Those of these stems that are in a secret's name which ends a cell or a list's item."""
    return [
        match.start()
        for match in matches_at(starts, _ENDS_A_CELL, text)
        if rule_for(_name_in(text, match).decode("utf-8", "replace"))
    ]


def _name_in(text: bytes, match: re.Match[bytes]) -> bytes:
    lead = _NAME.match(text[max(0, match.start() - 30) : match.start()][::-1])
    name = _NAME.match(text, match.start() - (lead.end() if lead else 0))
    return name[0] if name else b""


def find_cells(text: bytes, starts: list[int], rule_for: RuleFor) -> Iterator[Found]:
    """Under these headings, in CSV, Markdown or what a SQL client prints."""
    done = 0
    for at in starts:
        if at < done:
            continue
        start = text.rfind(b"\n", max(0, at - _LONGEST_HEADER), at) + 1
        done = text.find(b"\n", at) + 1 or len(text)
        if done - start > _LONGEST_HEADER:
            continue
        delimiter = max((b"|", b"\t", b";", b","), key=text[start:done].count)
        cells, _ = _row(text, start, delimiter)
        names = [text[slice(*cell)].strip(_PADDING) for cell in cells]
        is_prose = delimiter in b",;" and delimiter + b" " in text[start:done]
        if sum(map(bool, names)) < 2 or is_prose or not all(map(_NAME.fullmatch, names)):
            continue
        rules = {
            n: rule for n, name in enumerate(names) if (rule := rule_for(name.decode("utf-8", "replace")))
        }
        while rules and done < len(text):
            if ruler := _RULER.match(text, done):
                done = ruler.end()
                continue
            cells, end = _row(text, done, delimiter)
            if len(cells) <= max(1, *rules):
                break
            done = end
            yield from filter(None, (_secret_in(text, *cells[n], rule) for n, rule in rules.items()))


@cache
def _cell(delimiter: bytes) -> re.Pattern[bytes]:
    if delimiter == b"|":
        return re.compile(rb"((?:\\\||[^|\n])*+)(\|?)")
    return re.compile(rb'("(?:[^"]|""){0,4096}+"\r?(?![^%b\n])|[^%b\n]*+)(%b?)' % ((delimiter,) * 3))


def _row(text: bytes, at: int, delimiter: bytes) -> tuple[list[tuple[int, int]], int]:
    """The spans of its cells, and where the next row starts."""
    cells = []
    while cell := _cell(delimiter).match(text, at):
        cells.append(cell.span(1))
        at = cell.end()
        if not cell[2]:
            break
    return cells, at + 1


def _secret_in(text: bytes, start: int, end: int, rule: NameRule) -> Found | None:
    value = text[start:end].strip(_PADDING)
    if is_secret(value, rule) and (
        rule.kind in ("password", "custom") or rule.fits or _LOOKS_RANDOM.fullmatch(value)
    ):
        return Found(start := text.index(value, start), start + len(value), rule.kind)
    return None


def column_names(header: Any, rule_for: RuleFor) -> list[str] | None:
    """If this is a list of names, or of columns that have names, and one of them is a secret's."""
    if type(header) is not list:
        return None
    names: list[Any] = [each.get("name") if type(each) is dict else each for each in header]
    are_names = all(type(name) is str and len(name) < 64 for name in names)
    return names if are_names and any(rule_for(name) and _TITLE.fullmatch(name) for name in names) else None
