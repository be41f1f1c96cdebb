"""Masking in dicts and lists, where a key, a flag, a header or another field says what a value holds."""

import re
from collections.abc import Callable, Set
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from msgspec.json import encode as _encode

from arcaeon_instrument._internal.masking import names
from arcaeon_instrument._internal.masking.names import SECRET, NameRule, RuleFor
from arcaeon_instrument._internal.masking.shapes import IDENTIFIER_LABEL
from arcaeon_instrument._internal.masking.tables import Columns, Query, first_row_columns
from arcaeon_instrument._internal.masking.text import Budget, Found, Marks, marker, masked, pattern
from arcaeon_instrument._internal.masking.values import CARD_SIZED, distinct, texts_in

_COLUMN_KEYS = pattern(r"cols|columns|column_?[nN]ames|description|fields|headers?|keys")
_JSON_TYPES = ("string", "integer", "number", "boolean", "object", "array")
# Terraform says which values are sensitive in a second object of the same shape.
_MIRRORS = {"values": "sensitive_values", "before": "before_sensitive", "after": "after_sensitive"}
_TYPED_WORD = pattern(r"(?i)\w*(?:value|text|input|old|new)=(?![0-9.,]{5,}\Z|[/~]|\w+://)\S+")


@dataclass
class Rewriter:
    """Makes masked copies of plain JSON."""

    cleaned: dict[str, str]  # This has each text that changes by itself, and what it becomes.
    causes: Set[str]  # Only these texts change, or say anything about their neighbours.
    rule_for: RuleFor
    find_shapes: Callable[[bytes], list[Found]]
    on_secret: Callable[[Any, str], None]
    queries: list[Query]
    is_from_text = False  # If so, the JSON may as well be a schema or a package's manifest.
    open_arguments: object = None  # If a model may have added any field to the arguments, this is their dict.

    def value(self, value: Any, label: str = "") -> Any:
        kind = type(value)
        if kind is dict:
            return self._members(value)
        if kind is list:
            return self._items(value, label) if value else value
        if (kind is str or (kind is int and value in CARD_SIZED)) and (text := str(value)) in self.cleaned:
            is_an_id = self.cleaned[text] == marker("card") and IDENTIFIER_LABEL.search(label[-30:].encode())
            return value if is_an_id else self.cleaned[text]
        return value

    def _under(self, rule: NameRule | None, value: Any, label: str = "") -> Any:
        """Return what is kept of a value whose name has this rule."""
        if rule is None or type(value) is bool or value in (None, "", [], {}):
            return self.value(value, label)
        text, is_doubtful = str(value)[:4096].encode(), self.is_from_text or rule.is_unsure
        if type(value) in (dict, list):
            is_schema = type(value) is dict and (value.get("type") in _JSON_TYPES or "$ref" in value)
            is_secret = not (is_schema or is_doubtful) and rule.allows(b"{}") and rule.allows(text)
        elif is_doubtful:
            is_secret = names.is_secret(text, rule if b"=" in text else rule.in_text())
        else:
            is_prose = rule.is_common and names.is_prose(text.lower().removeprefix(b"token"))
            is_secret = rule.allows(text) and not is_prose and not names.REFERENCE.fullmatch(text)
        if is_secret:
            self.on_secret(value, rule.kind)
        return marker(rule.kind) if is_secret else self.value(value, label)

    def _members(self, members: dict[str, Any]) -> dict[str, Any]:
        causes, is_open = self.causes, members is self.open_arguments
        labels = [(key, value) for key, value in members.items() if type(value) is str and value in causes]
        labels += [(key, "true") for key in members.keys() & causes if members[key] is True]
        has_a_key = any(self.cleaned.get(label) == marker("api_key") for _, label in labels)
        texts = [value for value in members.values() if type(value) is str] if has_a_key else []
        halves = {old for old, new in zip(texts, self._joined(texts), strict=True) if new == marker("secret")}
        kept: dict[str, Any] = {}
        for key, value in members.items():
            rule = self.rule_for(key) if key in causes else None
            # A label that the model may have made up must not hide a command or a sum.
            if labels and not rule and (not is_open or _TYPED_WORD.fullmatch(f"{key}={value}")):
                rules = (names.rule_for_field(*each, key, self.rule_for) for each in labels[:16])
                rule = SECRET if type(value) is str and value in halves else next(filter(None, rules), None)
            kept[distinct(self.cleaned.get(key, key), kept)] = self._under(rule, value, key)
        mirror = {key: members[other] for key, other in _MIRRORS.items() if other in members and not is_open}
        if members.get("kind") in ("Secret", "SecretList"):
            mirror |= {"data": ..., "stringData": ..., "items": {"data": ...}}
        if members.get("type") == "random_password":
            hidden = {"result": True, "bcrypt_hash": True}
            mirror |= {"values": hidden, "instances": {"attributes": hidden}}
        for key in () if is_open else filter(_COLUMN_KEYS.fullmatch, members):
            if columns := self._declared_columns(members[key]):
                for other in kept.keys() - {key, "index"}:
                    kept[other] = self._rows(columns, len(members[key]), kept[other])
        if "columns" in members and type(rows := kept.get("data")) is list:  # A frame may lie on its side.
            for n, rule in self._declared_columns(members.get("index")).items():
                rows[n : n + 1] = [self._under(rule, row) for row in rows[n : n + 1]]
        return self._mirrored(kept, mirror) if mirror else kept

    def _mirrored(self, value: Any, mirror: Any) -> Any:
        """Mask the values for which `mirror` has True. Ellipsis stands for every member of a dict."""
        if mirror is True:
            return self._under(SECRET, value)
        if type(value) is dict and (mirror is ... or type(mirror) is dict):
            return {key: self._mirrored(value[key], mirror is ... or mirror.get(key)) for key in value}
        if type(value) is list and type(mirror) in (list, dict):
            mirrors = chain(mirror, repeat(None)) if type(mirror) is list else repeat(mirror)
            return list(map(self._mirrored, value, mirrors))
        return value

    def _declared_columns(self, titles: Any) -> Columns:
        """Judge a list of titles, of columns that have names, or of the levels of a data frame's titles."""
        columns = {}
        for n, title in enumerate(titles if type(titles) is list else ()):
            for name in texts_in(title.get("name") if type(title) is dict else title):
                if rule := self.rule_for(name):
                    columns[n] = rule
        return columns

    def _rows(self, columns: Columns, width: int, rows: Any) -> Any:
        if type(rows) is not list or not columns:
            return rows
        rules = [columns.get(n) or columns.get(n - width) for n in range(width)]

        def masked_row(row: list[Any]) -> list[Any]:
            return [self._under(rule, cell) if rule else cell for rule, cell in zip(rules, row, strict=True)]

        return [masked_row(row) if type(row) is list and len(row) == width else row for row in rows]

    def _items(self, items: list[Any], label: str) -> list[Any]:
        first, kinds = items[0], set(map(type, items))
        kept: list[Any]
        if kinds == {dict} and len(items) > 500 + 20 * len(self.causes) and not self.queries:
            # Searching a row's JSON is much quicker than walking it.
            causes = Marks(exact=(_encode(text[-16:])[1:-1] or b'""' for text in self.causes))
            budget = Budget()
            kept = [
                self._members(item) if causes.places_in(_encode(item), budget) else item for item in items
            ]
        else:
            kept = [self.value(item, label) for item in items]
        if kinds == {list} and set(map(len, items)) == {2}:  # These may also be headers and their values.
            for (name, each), pair in zip(items, kept, strict=True):
                if rule := self.rule_for(_name(name)):
                    pair[1] = self._under(rule, each)
        if str in kinds and any(type(item) is str and item in self.causes for item in items):
            if kinds == {str} and len(items) < 200:  # This may be a command line, or a key pair.
                kept = list(map(self.cleaned.get, items, self._joined(items)))
            for n, flag in enumerate(items[:-1], 1):
                if re.fullmatch(r"--[\w-]+", str(flag)[:80]) and not str(items[n]).startswith("--"):
                    kept[n] = self._under(self.rule_for(flag), items[n]) if self.rule_for(flag) else kept[n]
        if type(first) is list and set(map(type, first)) == {str}:
            kept[1:] = self._rows(first_row_columns(first, self.rule_for), len(first), kept[1:])
        if type(first) is list and len(items) == 2:  # These may be the titles and then the list of rows.
            kept[1] = self._rows(self._declared_columns(first), len(first), kept[1])
        for query in self.queries if not kinds <= {list, dict} and not _COLUMN_KEYS.fullmatch(label) else ():
            if query.fits(len(items)) and items != query.titles:
                kept = self._rows(query.columns, len(kept), [kept])[0]
        return kept

    def _joined(self, words: list[str]) -> list[str]:
        """Return the words with the secrets masked whose shape shows only when they are joined."""
        pieces = [word.encode() for word in words]
        finds, kept, at = self.find_shapes(b" ".join(pieces))[:64] if pieces else [], [], 0
        for piece in pieces:
            own = [Found(a - at, b - at, kind) for a, b, kind, _ in finds if 0 <= a - at < len(piece)]
            for found in own:
                self.on_secret(piece[found.start : found.end].decode("utf-8", "replace"), found.kind)
            kept.append(masked(piece, own).decode("utf-8", "replace"))
            at += len(piece) + 1
        return kept


def _name(value: Any) -> str:
    name = value.get("text") if type(value) is dict else value  # Bytes are copied as {"text": ...}.
    return name if type(name) is str and len(name) < 64 and " " not in name else ""
