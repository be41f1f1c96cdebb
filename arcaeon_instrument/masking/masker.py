"""Masking the values of one call. A secret found in one of them is then masked in all."""

import json
import logging
import re
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import quote

import msgspec

from arcaeon_instrument.ledger.texts import storable
from arcaeon_instrument.masking.assignments import find_assignments
from arcaeon_instrument.masking.cards import find_cards
from arcaeon_instrument.masking.html_tables import CELL_MARK, find_html_cells
from arcaeon_instrument.masking.keys import find_keys
from arcaeon_instrument.masking.margins import ESCAPE_MARK, escaped_lines_in, listings_in
from arcaeon_instrument.masking.marks import Places, starts_of
from arcaeon_instrument.masking.printed_rows import find_printed_cells
from arcaeon_instrument.masking.rules import Rules
from arcaeon_instrument.masking.shapes import find_shapes
from arcaeon_instrument.masking.structures import Rewriter, changes_its_neighbours
from arcaeon_instrument.masking.tables import find_cells, headings
from arcaeon_instrument.masking.text import Found, marker, masked
from arcaeon_instrument.masking.values import Copier

_SHORTEST_REMEMBERED = 6  # shorter ones turn up by chance
_MOST_REMEMBERED = 64
# A value that stands apart from its name, or ASCII spelled as an escape. As one pattern, it is slow.
_HIDDEN_FROM_A_SEARCH = (re.compile(r'alue\\{0,15}"'), re.compile(r"\\u00[2-7]"))
_JSON_START = re.compile(r"\s*+[{\[]")
_JSON_SYNTAX = re.compile(rb'["\\]')
_DEEPEST_JSON = 4
_WORTH_KEEPING = 4096


logger = logging.getLogger("arcaeon_instrument")


class Masker:
    __slots__ = ("_depth", "_known", "_last_search", "_rules", "_saw_a_layout", "accepted", "declared")

    def __init__(self, rules: Rules, depth: int = 0) -> None:
        self._rules, self._depth = rules, depth
        self._last_search: tuple[tuple[bytes, bool, bool] | None, list[Found]] = (None, [])
        self.declared: frozenset[str] = frozenset()  # names that the tool itself calls secret
        self.accepted: frozenset[str] | None = None  # the arguments that the tool takes, if that is known
        self._saw_a_layout = False  # in text; if that is JSON, only parsing it shows the table or the lines
        self._known: dict[str, str] = {}  # each spelling of a secret, and its kind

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
            rule_for = self._rules.for_name
            cleaned = {text: new for text in suspects if (new := self.text(text)) != text}
            if not (
                cleaned or self.declared or any(changes_its_neighbours(each, rule_for) for each in suspects)
            ):
                return values
            rewriter = Rewriter(self, rule_for, texts, suspects, cleaned)
            result = {name: rewriter.value(value, "") for name, value in values.items()}
            if len(self._known) == known:
                break
        return result

    def finds(self, text: bytes, *, cards: bool = True, named: bool = True) -> list[Found]:
        if len(text) > _WORTH_KEEPING and self._last_search[0] == (text, cards, named):
            return self._last_search[1][:]  # a value is gone over again once it has shown a secret
        lowered, places = self._marked(text)
        found = [*find_keys(text, places), *find_shapes(text, lowered, places)] if places else []
        if cards:
            found += find_cards(text)
        if named and not places.keys().isdisjoint(self._rules.stems):
            found += self._in_any_layout(text, lowered, places)
            if ESCAPE_MARK in places and _is_json(text):
                self._saw_a_layout = True
            elif ESCAPE_MARK in places and (inner := escaped_lines_in(text, places)).text:
                found += inner.in_the_whole(self._in_any_layout(inner.text, *self._marked(inner.text)))
        if len(text) > _WORTH_KEEPING:
            self._last_search = ((text, cards, named), found[:])
        return found

    def _marked(self, text: bytes) -> tuple[bytes, Places]:
        return (lowered := text.lower()), self._rules.marks.places_in(lowered)

    def _in_any_layout(self, text: bytes, lowered: bytes, places: Places) -> Iterator[Found]:
        yield from self._named_in(text, lowered, places)
        for listing in listings_in(text, places):
            yield from listing.in_the_whole(self._named_in(listing.text, *self._marked(listing.text)))

    def _named_in(self, text: bytes, lowered: bytes, places: Places) -> Iterator[Found]:
        stems, rule_for = [stem for stem in self._rules.stems if stem in places], self._rules.for_name
        yield from find_assignments(text, lowered, places, stems, rule_for)
        cells = list(find_html_cells(text, lowered, rule_for)) if CELL_MARK in places else []
        if heads := headings(text, starts_of(stems, places), rule_for):
            yield from find_cells(text, heads, rule_for)
            cells += find_printed_cells(text, heads, rule_for)
        self._saw_a_layout |= bool(heads) or CELL_MARK in places
        if cells and _is_json(text):  # these would spoil it, and are found again once it is parsed
            cells = [cell for cell in cells if not _JSON_SYNTAX.search(text, cell.start, cell.end)]
        yield from cells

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
        may_hide_more = _JSON_START.match(text) and (
            self._saw_a_layout or any(each.search(text) for each in _HIDDEN_FROM_A_SEARCH)
        )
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


def _is_json(text: bytes) -> bool:
    try:
        return bytes(msgspec.json.decode(text, type=msgspec.Raw)).startswith((b"{", b"["))
    except (msgspec.DecodeError, RecursionError):
        return False


def texts_in(value: Any) -> Iterator[str]:
    if type(value) in (str, int):
        yield str(value)
    elif type(value) in (dict, list):
        for member in value.values() if type(value) is dict else value:
            yield from texts_in(member)
