"""Masking inside dicts and lists, where a key, a flag or a header says what its neighbour holds."""

import re
from collections.abc import Collection, Iterable
from itertools import compress
from typing import Any, Protocol, TypeVar

import msgspec

from arcaeon_instrument.forks import cached_property
from arcaeon_instrument.masking.columns import (
    COLUMN_KEYS,
    RuleFor,
    declared_columns,
    header_row,
    looks_random,
    may_be_a_pair,
)
from arcaeon_instrument.masking.marks import Marks
from arcaeon_instrument.masking.names import NameRule, labels_an_identifier
from arcaeon_instrument.masking.text import marker
from arcaeon_instrument.masking.values import CARD_SIZED, distinct

_LABELS = (
    "name",
    "key",
    "Name",
    "Key",
    "header",
    "field",
    "env",
    "env_var",
    "variable",
    "parameter",
    "setting",
)
_LONG_LIST, _MOST_CAUSES = 64, 1000
_VALUE_KEYS = ("value", "Value")
_SMALLEST_CARD = CARD_SIZED.start
_COMMAND = re.compile(r"(?:^|/)(?:curl|mysql[a-z]*|sshpass|redis-cli)$")
_MASK = re.compile(r"\[masked:\w+\]")
_FLAG = re.compile(r"--[\w-]{1,60}")

_encode = msgspec.json.Encoder().encode

_Container = TypeVar("_Container", dict[str, Any], list[Any])


class TextMasker(Protocol):
    declared: frozenset[str]

    def text(self, text: str, *, cards: bool = True) -> str: ...
    def binary(self, text: bytes) -> bytes: ...
    def remember(self, value: Any, kind: str) -> None: ...


def changes_its_neighbours(text: str, rule_for: RuleFor) -> bool:
    return bool(rule_for(text) or _COMMAND.search(text[-20:]))


class Rewriter:
    """Makes masked copies of plain JSON. `cleaned` has each of its `texts` that changes by itself."""

    def __init__(
        self,
        masker: TextMasker,
        rule_for: RuleFor,
        texts: Collection[str],
        suspects: Collection[str],
        cleaned: dict[str, str],
    ) -> None:
        self._masker, self._rule_for, self._cleaned = masker, rule_for, cleaned
        self._causes = {
            *cleaned,
            *masker.declared,
            *(each for each in suspects if changes_its_neighbours(each, rule_for)),
        }
        value_keys = (text for text in texts if text.endswith(_VALUE_KEYS))
        self._telling = {*suspects, *masker.declared, *COLUMN_KEYS, *value_keys}  # no other key has a say

    def value(self, value: Any, label: str) -> Any:
        kind = type(value)
        if kind is str:
            return self._text(value, label) if value in self._cleaned else value
        if kind is dict:
            return self._members(value)
        if kind is list:
            return self._items(value, label)
        if kind is int and value in CARD_SIZED and str(value) in self._cleaned:
            cleaned = self._text(str(value), label)
            return value if cleaned == str(value) else cleaned
        return value

    def _values_in(
        self, copy: _Container, entries: Iterable[tuple[Any, Any]], label: str | None
    ) -> _Container:
        """Where no name has a say. Most values are passed over without a call."""
        cleaned = self._cleaned
        for key, value in entries:
            kind = type(value)
            if (
                value in cleaned
                if kind is str
                else kind is not float and (kind is not int or value >= _SMALLEST_CARD)
            ):
                copy[key] = self.value(value, key if label is None else label)
        return copy

    def _text(self, text: str, label: str) -> str:
        is_identifier = len(text) < 24 and labels_an_identifier(label)
        return self._masker.text(text, cards=False) if is_identifier else self._cleaned[text]

    def _named(self, name: str, value: Any) -> Any:
        rule = NameRule("secret") if name in self._masker.declared else self._rule_for(name)
        if (
            rule is None
            or (rule.spares and rule.spares(value))
            or type(value) is bool
            or value in (None, "", [], {})
        ):
            return self.value(value, name)
        if rule.fits and not (type(value) in (str, int) and rule.fits(str(value))):
            return self.value(value, name)
        if type(value) is str and _MASK.fullmatch(value):
            return value
        self._masker.remember(value, rule.kind)
        return marker(rule.kind)

    def _members(self, members: dict[str, Any]) -> dict[str, Any]:
        if self._telling.isdisjoint(members):
            return self._values_in(members.copy(), members.items(), None)
        cleaned: dict[str, Any] = {}
        for key, value in members.items():
            name = key
            if key.endswith(_VALUE_KEYS):  # as in {"name": "DB_PASSWORD", "value": ...}
                labels = (members.get(key[:-5] + label) for label in _LABELS)
                name = next((each for each in labels if type(each) is str and self._rule_for(each)), key)
            cleaned[distinct(self._cleaned.get(key, key), cleaned)] = self._named(name, value)
        for key in members.keys() & COLUMN_KEYS:
            if columns := declared_columns(members[key], self._rule_for):
                for each in cleaned.keys() - {key, "index"}:
                    cleaned[each] = self._rows(columns, len(members[key]), cleaned[each])
        if "columns" in members and type(rows := cleaned.get("data")) is list:  # a data frame on its side
            for n, name in declared_columns(members.get("index"), self._rule_for).items():
                rows[n : n + 1] = [self._named(name, row) for row in rows[n : n + 1]]
        return cleaned

    def _rows(self, columns: dict[int, str], width: int, rows: Any, *, is_sure: bool = True) -> Any:
        """With only these columns masked."""

        def masked(row: list[Any]) -> list[Any]:
            secret = (n for n in columns if is_sure or looks_random(str(row[n])))
            changed = {n: self._named(columns[n], row[n]) for n in secret}
            return [changed.get(n, cell) for n, cell in enumerate(row)]

        if type(rows) is not list:
            return rows
        return [masked(row) if type(row) is list and len(row) == width else row for row in rows]

    def _items(self, items: list[Any], label: str) -> list[Any]:
        if not items:
            return items
        cleaned, first = self._each_item(items, label), items[0]
        if type(first) is list:
            if columns := header_row(first, self._rule_for):
                cleaned[1:] = self._rows(columns, len(first), cleaned[1:], is_sure=not may_be_a_pair(first))
            if len(items) == 2 and (columns := declared_columns(first, self._rule_for)):  # labels, and rows
                cleaned[1] = self._rows(columns, len(first), cleaned[1])
        return cleaned

    def _worth_a_look(self, items: list[Any]) -> Iterable[tuple[int, Any]]:
        """In a long list, searching an item's JSON is much quicker than walking it."""
        if len(items) < _LONG_LIST or len(self._causes) > _MOST_CAUSES:
            return enumerate(items)
        return compress(enumerate(items), map(self._signs.find, map(_encode, items)))

    @cached_property
    def _signs(self) -> Marks:
        return Marks(_encode(text[-16:])[1:-1] or b'""' for text in self._causes)

    def _each_item(self, items: list[Any], label: str) -> list[Any]:
        if type(items[0]) is list and all(type(item) is list and len(item) == 2 for item in items):  # headers
            return [[self.value(name, ""), self._named(_as_name(name), value)] for name, value in items]
        if str not in map(type, items):
            return self._values_in(items.copy(), self._worth_a_look(items), label)
        if (
            type(items[0]) is str
            and _COMMAND.search(items[0][-20:])
            and all(type(item) is str for item in items)
        ):
            # A command line shows, and so remembers, what its words do not.
            self._masker.binary(" ".join(items).encode())
        cleaned = []
        previous: Any = None
        for item in items:
            follows_flag = (
                type(previous) is str and _FLAG.fullmatch(previous) and not str(item).startswith("--")
            )
            cleaned.append(self._named(str(previous), item) if follows_flag else self.value(item, label))
            previous = item
        return cleaned


def _as_name(value: Any) -> str:
    name = value.get("text") if type(value) is dict else value  # bytes are copied as {"text": ...}
    return name if type(name) is str and len(name) < 64 and " " not in name else ""
