"""Masking the values of one call. A secret found in one of them is then masked in all."""

import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Set
from typing import Any, TypeVar
from urllib.parse import quote

from arcaeon_instrument.recording.masking.assignments import find_assignments
from arcaeon_instrument.recording.masking.cards import find_cards
from arcaeon_instrument.recording.masking.keys import find_keys
from arcaeon_instrument.recording.masking.names import NameRule, labels_an_identifier
from arcaeon_instrument.recording.masking.rules import Rules
from arcaeon_instrument.recording.masking.shapes import find_shapes
from arcaeon_instrument.recording.masking.text import Found, marker, masked
from arcaeon_instrument.recording.texts import storable
from arcaeon_instrument.recording.values import CARD_SIZED, Copier, distinct

_SHORTEST_REMEMBERED = 6  # shorter ones turn up by chance
_MOST_REMEMBERED = 64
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
_SMALLEST_CARD = CARD_SIZED.start
_VALUE_KEYS = ("value", "Value")
_COMMAND = re.compile(r"(?:^|/)(?:curl|mysql[a-z]*|sshpass|redis-cli)$")
# A value that stands apart from its name, or ASCII spelled as an escape. As one pattern, it is slow.
_HIDDEN_FROM_A_SEARCH = (re.compile(r'alue\\{0,15}"'), re.compile(r"\\u00[2-7]"))
_JSON_START = re.compile(r"\s*+[{\[]")
_DEEPEST_JSON = 4
_WORTH_KEEPING = 4096
_MASK = re.compile(r"\[masked:\w+\]")
_FLAG = re.compile(r"--[\w-]{1,60}")

_Container = TypeVar("_Container", dict[str, Any], list[Any])

logger = logging.getLogger("arcaeon_instrument")


class Masker:
    __slots__ = ("_cleaned", "_depth", "_known", "_last_search", "_rules", "_telling", "declared")

    def __init__(self, rules: Rules, depth: int = 0) -> None:
        self._rules, self._depth = rules, depth
        self._last_search: tuple[tuple[bytes, bool, bool] | None, list[Found]] = (None, [])
        self.declared: frozenset[str] = frozenset()  # names that the tool itself calls secret
        self._known: dict[str, str] = {}  # each spelling of a secret, and its kind
        self._cleaned: dict[str, str] = {}  # for the value in hand: each text that changes
        self._telling: Set[str] = frozenset()  # and each that, as a key, could change anything

    def can_pass(self, encoded: bytes) -> bool:
        """Whether a value's JSON shows no sign of a secret at all."""
        return not (self._known or self.declared or self._rules.any_sign_in(encoded))

    def mask(self, values: dict[str, Any], texts: Collection[str]) -> dict[str, Any]:
        """`values` are plain JSON, and stay as they are. `texts` is all the text in them."""
        for _ in range(2):  # a secret may come up before the place that gives it away
            known = len(self._known)
            suspects = self._rules.suspects(texts, self._known)
            if not (suspects or self.declared):
                return values
            self._cleaned = {text: cleaned for text in suspects if (cleaned := self.text(text)) != text}
            if not (self._cleaned or self.declared or any(map(self._changes_its_neighbours, suspects))):
                return values
            self._telling = {
                *suspects,
                *self.declared,
                *(text for text in texts if text.endswith(_VALUE_KEYS)),
            }
            result = {name: self._value(value, "") for name, value in values.items()}
            if len(self._known) == known:
                break
        self._cleaned, self._telling = {}, frozenset()
        return result

    def finds(self, text: bytes, *, cards: bool = True, named: bool = True) -> list[Found]:
        if len(text) > _WORTH_KEEPING and self._last_search[0] == (text, cards, named):
            return self._last_search[1][:]  # a value is gone over again once it has shown a secret
        places = self._rules.marks.places_in(lowered := text.lower())
        found = [*find_keys(text, places), *find_shapes(text, lowered, places)] if places else []
        if cards:
            found += find_cards(text)
        if named and places and (stems := [stem for stem in self._rules.stems if stem in places]):
            found += find_assignments(text, lowered, places, stems, self._rules.for_name)
        if len(text) > _WORTH_KEEPING:
            self._last_search = ((text, cards, named), found[:])
        return found

    def binary(self, text: bytes, *, cards: bool = True) -> bytes:
        finds = self.finds(text, cards=cards)
        for found in finds[:_MOST_REMEMBERED]:
            if found.kind in ("password", "secret", "token", "custom"):
                self.remember(text[found.start : found.end].decode("utf-8", "replace"), found.kind)
        for known, kind in self._known.items():
            secret, end = known.encode(), 0
            while (start := text.find(secret, end)) >= 0:
                end = start + len(secret)
                finds.append(Found(start, end, kind))
        return masked(text, finds) if finds else text

    def is_clean(self, text: str) -> bool:
        return not self._rules.suspects([text], self._known) or self.text(text) == text

    def text(self, text: str, *, cards: bool = True) -> str:
        for rewrite in self._rules.rewriters:
            try:
                text = storable(rewrite(text))
            except Exception as error:
                logger.warning("A redact rule raised %s, so the text is masked whole", type(error).__name__)
                return marker("custom")
        encoded = text.encode()
        cleaned = self.binary(encoded, cards=cards)
        text = text if cleaned is encoded else cleaned.decode("utf-8", "replace")
        may_hide_more = _JSON_START.match(text) and any(each.search(text) for each in _HIDDEN_FROM_A_SEARCH)
        return self._json_in(text) if may_hide_more and self._depth < _DEEPEST_JSON else text

    def _json_in(self, text: str) -> str:
        """Text that is JSON is written anew only if reading it as JSON shows a secret."""
        try:
            parsed = json.loads(text)
        except (ValueError, RecursionError):
            return text
        copier, inner = Copier(self.binary), Masker(self._rules, self._depth + 1)
        values = copier.copy_each({"json": parsed})
        cleaned = inner.mask(values, copier.texts)
        for secret, kind in inner._known.items():
            self.remember(secret, kind)
        return text if cleaned == values else json.dumps(cleaned["json"], ensure_ascii=False)

    def remember(self, value: Any, kind: str) -> None:
        """Mask the text in `value` wherever it turns up later, as in an error that quotes an argument."""
        for secret in texts_in(value):
            if len(self._known) >= _MOST_REMEMBERED:
                return
            # A plain short word, such as "postgres", would mask much that is no secret.
            is_word = len(secret) < 10 and secret.isalpha() and secret.islower()
            if _SHORTEST_REMEMBERED <= len(secret) <= 4096 and not is_word and "[masked:" not in secret:
                token = secret.removeprefix("Bearer ")
                for spelling in (token, repr(token)[1:-1], json.dumps(token)[1:-1], quote(token, safe="")):
                    if len(spelling) >= _SHORTEST_REMEMBERED:
                        self._known.setdefault(spelling, kind)

    def _changes_its_neighbours(self, text: str) -> bool:
        return bool(self._rules.for_name(text) or _COMMAND.search(text[-20:]))

    def _value(self, value: Any, label: str) -> Any:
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
                copy[key] = self._value(value, key if label is None else label)
        return copy

    def _text(self, text: str, label: str) -> str:
        is_identifier = len(text) < 24 and labels_an_identifier(label)
        return self.text(text, cards=False) if is_identifier else self._cleaned[text]

    def _named(self, name: str, value: Any) -> Any:
        rule = NameRule("secret") if name in self.declared else self._rules.for_name(name)
        if (
            rule is None
            or (rule.spares and rule.spares(value))
            or type(value) is bool
            or value in (None, "", [], {})
        ):
            return self._value(value, name)
        if rule.fits and not (type(value) in (str, int) and rule.fits(str(value))):
            return self._value(value, name)
        if type(value) is str and _MASK.fullmatch(value):
            return value
        self.remember(value, rule.kind)
        return marker(rule.kind)

    def _members(self, members: dict[str, Any]) -> dict[str, Any]:
        if self._telling.isdisjoint(members):
            return self._values_in(members.copy(), members.items(), None)
        cleaned: dict[str, Any] = {}
        for key, value in members.items():
            name = key
            if key.endswith(_VALUE_KEYS):  # as in {"name": "DB_PASSWORD", "value": ...}
                labels = (members.get(key[:-5] + label) for label in _LABELS)
                name = next(
                    (each for each in labels if type(each) is str and self._rules.for_name(each)), key
                )
            cleaned[distinct(self._cleaned.get(key, key), cleaned)] = self._named(name, value)
        return cleaned

    def _items(self, items: list[Any], label: str) -> list[Any]:
        if not items:
            return items
        if type(items[0]) is list and all(type(item) is list and len(item) == 2 for item in items):  # headers
            return [[self._value(name, ""), self._named(_as_name(name), value)] for name, value in items]
        if str not in map(type, items):
            return self._values_in(items.copy(), enumerate(items), label)
        if (
            type(items[0]) is str
            and _COMMAND.search(items[0][-20:])
            and all(type(item) is str for item in items)
        ):
            self.binary(
                " ".join(items).encode()
            )  # a command line shows, and so remembers, what its words do not
        cleaned = []
        previous: Any = None
        for item in items:
            follows_flag = (
                type(previous) is str and _FLAG.fullmatch(previous) and not str(item).startswith("--")
            )
            cleaned.append(self._named(str(previous), item) if follows_flag else self._value(item, label))
            previous = item
        return cleaned


def _as_name(value: Any) -> str:
    name = value.get("text") if type(value) is dict else value  # bytes are copied as {"text": ...}
    return name if type(name) is str and len(name) < 64 and " " not in name else ""


def texts_in(value: Any) -> Iterator[str]:
    if type(value) in (str, int):
        yield str(value)
    elif type(value) in (dict, list):
        for member in value.values() if type(value) is dict else value:
            yield from texts_in(member)
