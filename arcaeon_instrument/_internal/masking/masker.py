"""Masking the values of one call. This module runs the stages, and decides where a secret is repeated.

1. Search: one pass finds the marks, which are the few places where a secret may be (`text`).
2. Normalise: views undo colour codes, escapes, line numbers and diffs (`text`).
3. Find and bound: by shape (`shapes`), by label (`names` and `labels`), and by column (`tables`).
   A value ends where a shell would start a command (`shell`).
4. Replace: in texts (`text`), and in dicts and lists (`structures`).
5. Echo: a secret that was masked once is masked in the rest of the call.
"""

import json
import logging
import re
from bisect import bisect_right
from collections.abc import Iterator, Set
from functools import lru_cache
from itertools import accumulate
from typing import Any
from urllib.parse import quote

from msgspec import Raw
from msgspec.json import decode, encode

from arcaeon_instrument._internal.interrupts import reraise
from arcaeon_instrument._internal.ledger.canonical import storable
from arcaeon_instrument._internal.masking import labels, names, shapes, shell, tables
from arcaeon_instrument._internal.masking import text as views
from arcaeon_instrument._internal.masking import values as copying
from arcaeon_instrument._internal.masking.names import NameRule, Rules
from arcaeon_instrument._internal.masking.structures import Rewriter
from arcaeon_instrument._internal.masking.text import Budget, Found, Marks, Places, View, pattern, starts_of
from arcaeon_instrument._internal.masking.values import Copier, shortened, texts_in

logger = logging.getLogger("arcaeon_instrument")

_MOST_ECHOES, _DEEPEST_ESCAPING = 256, 4
# A mark costs 1. This much work takes a few seconds, and most text has a few thousand marks a megabyte.
_MOST_WORK, _COST_OF_A_FIND, _COST_OF_A_PIPE = 1_000_000, 4, 12
_HINTS = frozenset([*views.ESCAPE_MARKS, *shapes.CONTEXT_MARKS])
_MAY_BE_A_CARD = pattern(rb"[2-6][0-9 -]{12}")
_PATH_KEYS = frozenset({"path", "file", "file_path", "filePath", "filename", "file_name", "target_file"})
_SETTINGS_FILE = pattern(r"(?i)[^\n;&|]{0,500}\.(?:env(?:\.\w++)?|ini|cfg|co?nf|properties|ya?ml)")
_HEADER_PARTS = pattern(r"(?:\A(?i:bearer|basic|token) |(?:\A|; ?)[\w.-]{1,80}=)([^\s;]{8,}+)")
_INSIDE_A_WORD = pattern(rb"(?<=\w)(?<!\\[nrt])(?<!%[0-9A-F]{2})\w")
_BEFORE_A_NAME = pattern(rb"(?<=[\s\"'`]--)|(?<=\bimport )|(?<=\bclass )|(?<=\w::)")
_AFTER_A_NAME = pattern(rb" = |\.[a-z_]{2}|\(|_[A-Za-z]")
_NAME_WITH_A_DIGIT = pattern(rb"([A-Za-z_]++)[0-9]([A-Za-z_]*+)")
_CAPITALISED_WORDS = pattern(rb"(?:[A-Z][a-z]++)++")
_ONLY_MARKERS = pattern(rb"(?:\[masked:\w++\]|[\W_])*+")


@lru_cache(maxsize=64)
def _marks(stems: frozenset[bytes]) -> Marks:
    words = (*stems, *names.RECORD_MARKS, *views.COLOUR_MARKS, *views.ESCAPE_MARKS, tables.CELL_MARK)
    return Marks(words, exact=(*shapes.SHAPE_MARKS, *shapes.KEY_FORMS, views.HUNK_MARK))


class _Search:
    """Runs the first three stages on one text."""

    def __init__(self, text: bytes, masker: "Masker", *, named: bool = True) -> None:
        self._masker, self._stems = masker, masker.rules.stems if named else ()
        self.has_labels = False  # If so, the text may label its neighbours in a dict or a list.
        self.has_loose_labels = False  # If so, and the text is JSON, parsing it may show more secrets.
        budget, places = masker.budget, masker.places_in(text)
        is_coloured = not places.keys().isdisjoint(views.COLOUR_MARKS)
        self.view = View(text, budget.take(views.colour_codes(text)) if is_coloured else [])
        plain = self.view.text
        places = masker.places_in(plain) if self.view.edits else places
        self.finds = shapes.find_cards(plain, budget)
        self.finds += budget.take(self._in(plain, places, _DEEPEST_ESCAPING), _COST_OF_A_FIND)
        for query in masker.queries if masker.queries and not _is_json(plain) else ():
            self.finds += budget.take(tables.find_in_result(plain, query), _COST_OF_A_FIND)

    def _in(self, text: bytes, places: Places, depth: int) -> Iterator[Found]:
        """Find the secrets in a text as it stands, and then in each view that applies to it."""
        masker, rule_for = self._masker, self._masker.rule_for
        masker.budget.spend(_COST_OF_A_PIPE * sum(len(places.get(mark, ())) for mark in shell.READER_MARKS))
        yield from shapes.find_shapes(text, places)
        stems = starts_of(self._stems, places)
        found = labels.find_labels(text, stems, rule_for, has_own_names=bool(masker.rules.names))
        masker.budget.spend(_COST_OF_A_FIND * len(found))
        starts = [start for start, _, _ in found] + starts_of(names.RECORD_MARKS, places)
        hints = starts_of(_HINTS, places)
        if not starts and not hints:
            return
        self.has_labels = True
        self.has_loose_labels |= len(starts + hints) > sum(text.startswith(b'":', each[1]) for each in found)
        yield from labels.find_labelled(text, found)
        yield from labels.find_in_records(text, starts, rule_for)
        if (headings := tables.headings(text, found)) and not _is_json(text):
            yield from tables.find_in_tables(text, headings, rule_for)
        if found and b"CREATE TABLE " in text:
            yield from tables.find_in_dump(text, rule_for)
        if found and tables.CELL_MARK in places and (cells := list(tables.find_in_html(text, rule_for))):
            is_json = _is_json(text)  # A mask over a quote or an escape would spoil JSON.
            yield from (
                each for each in cells if not (is_json and {*b'"\\'} & {*text[each.start : each.end]})
            )
        if not depth:
            return
        take, marks = masker.budget.take, sorted(starts + hints)
        if edits := take(views.escaped_literals(text, marks)):
            view = View(text, edits)
            yield from view.in_original(self._in(view.text, masker.places_in(view.text), depth - 1))
        for edits in filter(
            None, map(take, views.without_margins(text, marks, is_a_diff=views.HUNK_MARK in places))
        ):
            view = View(text, edits)
            more = take(self._in(view.text, masker.places_in(view.text), 0))
            if more and views.ROW_WITH_AN_ID.search(text):
                more = [each for each in more if names.looks_random(view.text[each.start : each.end])]
            yield from view.in_original(more)


class Masker:
    """Masks one call. It must see the arguments first, under the key "arguments", and then the rest."""

    declared: frozenset[str] = frozenset()  # These are the names that the tool itself calls secret.
    accepted: frozenset[str] | None = None  # These are the names of the tool's arguments, if they are known.
    shown = b""  # This is the JSON of the arguments as they were recorded.
    _held: dict[str, str] | None = None  # While the arguments are masked, their secrets wait here.
    _searches: dict[str, _Search] | None = None  # A second pass over a text need not search it again.
    _run_variables: Set[str] = frozenset()  # The arguments run the values of these, so they are commands.
    _writes_settings = False  # If so, an argument names a file of settings, and the others are its text.
    _depth = 0  # This counts the levels of JSON inside text.

    def __init__(self, rules: Rules) -> None:
        self.rules, self.budget = rules, Budget()
        self._echoes: dict[str, str] = {}  # This has each spelling of a known secret, with its kind.
        self.queries: list[tables.Query] = []

    def places_in(self, text: bytes) -> Places:
        return _marks(self.rules.stems).places_in(text, self.budget)

    def can_pass(self, encoded: bytes) -> bool:
        """Return whether a value's JSON, which must be ASCII, shows no sign of a secret at all."""
        if self._echoes or self.declared or self.queries or self.rules.rewriters:
            return False
        return not (self.places_in(encoded) or _MAY_BE_A_CARD.search(encoded) or b'"stdin":' in encoded)

    def mask(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return a masked JSON copy of each value."""
        kept, self._searches = dict(values), {}
        try:
            if "arguments" in values:
                kept["arguments"] = self._mask_arguments(values["arguments"])
            if others := {name: value for name, value in values.items() if name != "arguments"}:
                copies, known = self._copy(others), len(self._echoes)
                kept |= self._rewrite(*copies)
                if len(self._echoes) > known:  # A secret may come up before the place that gives it away.
                    kept |= self._rewrite(*copies)
        finally:
            self._searches = self._held = None
        return kept

    def _mask_arguments(self, arguments: Any) -> Any:
        """The model chooses the arguments, so they must not be able to hide each other or the result."""
        held: dict[str, str] = {}
        self._held, self.queries, trusted = held, [], dict(self._echoes)
        copies, texts = self._copy({"arguments": arguments})
        # 1. An argument that the tool does not accept is set aside, so that it has no effect on the others.
        given = copies["arguments"] if type(copies["arguments"]) is dict else {}
        extra = {key: given[key] for key in given if self.accepted is not None and key not in self.accepted}
        if extra:
            copies, texts = self._copy({"arguments": {key: given[key] for key in given if key not in extra}})
        paths = (given[key] for key in _PATH_KEYS.intersection(given) if key not in extra)
        self._writes_settings = any(_SETTINGS_FILE.fullmatch(str(path)) for path in paths)
        self._run_variables = shell.variables_run_by(texts)
        if type(typed := given.get("stdin")) is str and "stdin" not in extra:
            typed = copies["arguments"]["stdin"] = self._masked_input(typed, given.get("command"))
            texts.add(typed)
        kept = self._rewrite(copies, texts)["arguments"]
        # 2. Only a strong secret is masked in other arguments, and `_masked` never takes the whole of one.
        if strong := [secret for secret in held if names.is_strong(secret.encode())]:
            for secret in strong:
                self.remember(secret, held[secret])
            kept = self._rewrite(copies, texts)["arguments"]
        if extra:
            kept |= self._rewrite(*self._copy({"arguments": extra}))["arguments"]
            kept = {name: kept[name] for name in given if name in kept} | kept
        # 3. What the record of the arguments still shows is not masked in the result.
        self.shown, self._echoes, self._held = encode(kept), trusted, None
        self._run_variables = frozenset()
        for secret, kind in held.items():
            self._note(secret, kind)
        for text in sorted(filter(self._has_labels, texts))[:16]:
            self.queries += tables.queries_in(text, self.rules.for_name)
        return kept

    def _masked_input(self, typed: str, command: Any) -> str:
        """Return a command's input without the passwords that the command reads from it."""
        encoded, most = typed.encode(), 2 * copying.MAX_VALUE_BYTES  # This is more than the record keeps.
        finds = shell.find_typed(encoded[:most], " ".join(texts_in(command))[:most].encode())
        for found in finds[:_MOST_ECHOES]:
            self._note(encoded[found.start : found.end].decode("utf-8", "ignore"), found.kind)
        return views.masked(encoded, finds).decode("utf-8", "replace") if finds else typed

    def _copy(self, values: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
        copier = Copier(self.binary)
        copies = copier.copy_each(values)
        self._note(copier.secrets, "secret")
        return copies, copier.texts

    def rule_for(self, name: str) -> NameRule | None:
        """Return the rule of a name in this call."""
        if name in self.declared:
            return names.SECRET
        for query in self.queries:
            if name in query.aliases:
                return query.aliases[name]
        rule = self.rules.for_name(name)
        return rule.unsure(rule.kind != "custom") if rule and name in self._run_variables else rule

    def _has_labels(self, text: str) -> bool:
        return bool(self._searches and text in self._searches and self._searches[text].has_labels)

    def _rewrite(self, values: dict[str, Any], texts: set[str]) -> dict[str, Any]:
        """Return a masked copy of plain JSON. `texts` is all the text in it.

        Only the start of a value over the size limit is kept, so the rest is masked only for its digest. If
        that is too much work, the value is shortened first, in place.
        """
        self.budget = Budget(_MOST_WORK)
        try:
            return self._rewritten(values, texts)
        except views.TooMuchWork:
            pass
        finally:
            self.budget = Budget()
        values.update({name: shortened(value, self.text) for name, value in values.items()})
        texts.clear()
        texts |= self._copy(values)[1]
        return self._rewritten(values, texts)

    def _rewritten(self, values: dict[str, Any], texts: Set[str]) -> dict[str, Any]:
        suspects = sorted(self._suspects(texts))
        cleaned = {text: new for text in suspects if (new := self.text(text)) != text}
        causes = {*cleaned, *(text for text in suspects if self._has_labels(text) or self.rule_for(text))}
        if not causes and not self.queries:
            return values
        rewriter = Rewriter(cleaned, causes, self.rule_for, self._shapes_in, self._note, self.queries)
        rewriter.is_from_text = self._depth > 0
        rewriter.open_arguments = values.get("arguments") if self.accepted is None else None
        return {name: rewriter.value(value) for name, value in values.items()}

    def _suspects(self, texts: Set[str]) -> Set[str]:
        """Return the texts that need a close look. Most values have none, and one search shows that."""
        joined = "\n".join(listed := list(texts))
        if self.rules.rewriters or self.queries or len(joined) > 2048 * len(listed):
            return texts  # A few long texts are nearly always suspects, and need not be searched twice.
        places = self.places_in(encoded := joined.encode())
        signs = starts_of(places.keys() - shapes.KEY_FORMS.keys(), places) if places else []
        signs += (each.start for each in shapes.find_keys(encoded, places))
        signs += (each.start for each in shapes.find_cards(encoded, self.budget))
        found = set(self.declared.intersection(texts) if self.declared else ())
        if signs:
            sizes = map(len, listed if joined.isascii() else map(str.encode, listed))
            ends = list(accumulate(size + 1 for size in sizes))
            found.update(listed[bisect_right(ends, offset)] for offset in signs)
        if echoes := [re.escape(secret) for secret in self._echoes if secret in joined]:
            found.update(filter(re.compile("|".join(echoes)).search, listed))
        if self.rules.names and not joined.isascii():  # The search knows the cases of ASCII letters only.
            found.update(text for text in listed if not text.isascii() and self.rules.for_name(text))
        return found

    def is_clean(self, text: str) -> bool:
        return not self._suspects({text}) or self.text(text) == text

    def finds(self, text: bytes, *, named: bool = True) -> list[Found]:
        """Return the secrets in a text. Without `named`, only shapes count."""
        search = _Search(text, self, named=named)
        return list(search.view.in_original(search.finds))

    def _shapes_in(self, text: bytes) -> list[Found]:
        return list(shapes.find_shapes(text, self.places_in(text)))

    def binary(self, text: bytes) -> bytes:
        budget, self.budget = (
            self.budget,
            Budget(_MOST_WORK) if len(text) > copying.MAX_VALUE_BYTES else Budget(),
        )
        try:
            return self._masked(text, _Search(text, self))
        except views.TooMuchWork:
            # Half of a secret may not be recognised, so more is masked than is kept.
            return self.binary(text[: 192 << 10])[: -64 << 10] + copying.TOO_LARGE.encode()
        finally:
            self.budget = budget

    def text(self, text: str) -> str:
        """Return the text with its secrets masked, after the user's own rules have rewritten it."""
        given, searches = text, {} if self._searches is None else self._searches
        for rewrite in self.rules.rewriters:
            try:
                text = storable(rewrite(text))
            except Exception as error:
                reraise(error)
                logger.warning("A redact rule raised %s, so the text is masked whole", type(error).__name__)
                return views.marker("custom")
        encoded, search = text.encode(), searches.get(given)
        if search is None or self.rules.rewriters:
            search = searches[given] = _Search(encoded, self)
        if (cleaned := self._masked(encoded, search)) is not encoded:
            text = cleaned.decode("utf-8", "replace")
        may_hide_more = (search.has_loose_labels or self.queries) and self._depth < _DEEPEST_ESCAPING
        return self._masked_json(text) if may_hide_more and _is_json(cleaned) else text

    def _masked_json(self, text: str) -> str:
        """A text that is JSON is written anew only if reading it as JSON shows more secrets."""
        self.budget.spend(len(text) >> 5)
        self._depth += 1
        try:
            values, texts = self._copy({"json": json.loads(text)})
            cleaned = self._rewritten(values, texts)
        except (ValueError, RecursionError):
            return text
        finally:
            self._depth -= 1
        indent = 2 if "\n" in text.strip() else None
        return text if cleaned == values else json.dumps(cleaned["json"], ensure_ascii=False, indent=indent)

    def _masked(self, text: bytes, search: _Search) -> bytes:
        plain, finds = search.view.text, list(search.finds)
        for value, kind in dict.fromkeys((plain[f.start : f.end], f.kind) for f in finds[: 4 * _MOST_ECHOES]):
            # If a name in code was taken for a secret, its echoes would multiply the damage.
            if kind in ("password", "secret", "token", "custom") and not self._is_a_name(value, kind, plain):
                self._note(value.decode("utf-8", "replace"), kind)
        for known, kind in self._echoes.items():
            self.budget.spend(len(plain) >> 14)
            for start in self.budget.take(views.occurrences(plain, secret := known.encode())):
                end = start + len(secret)
                is_apart = not (_INSIDE_A_WORD.match(plain, start) or _INSIDE_A_WORD.match(plain, end))
                if is_apart or (self._held is None and (kind == "injected" or names.looks_random(secret))):
                    finds.append(Found(start, end, kind))
        if self._held is not None and self._echoes and _ONLY_MARKERS.fullmatch(views.masked(plain, finds)):
            finds = search.finds
        if self._held is not None:
            finds = list(shell.around_commands(plain, finds, is_a_file=self._writes_settings))
        return views.masked(text, search.view.in_original(finds)) if finds else text

    def _is_a_name(self, value: bytes, kind: str, text: bytes) -> bool:
        """Return whether a value is spelled like a name, or the text uses it as one."""
        is_how_people_choose = value.islower() or (kind == "password" and _CAPITALISED_WORDS.fullmatch(value))
        if (is_words := names.WORDLIKE.fullmatch(value)) and not is_how_people_choose:
            return True
        parts = _NAME_WITH_A_DIGIT.fullmatch(value)
        if len(value) < 6 or not (is_words or parts):
            return False
        # A random password may well be followed by `.log` or `(`, so only what precedes it counts.
        is_readable = not parts or names.WORDLIKE.fullmatch(b"_".join(parts.groups()))
        self.budget.spend(len(text) >> 14)
        return any(
            _BEFORE_A_NAME.match(text, at) or (is_readable and _AFTER_A_NAME.match(text, at + len(value)))
            for at in self.budget.take(views.occurrences(text, value))
        )

    def _note(self, value: Any, kind: str) -> None:
        """Take note of a value that was masked, so that it is masked elsewhere if that hides nothing else."""
        self.budget.spend(1)
        for whole in texts_in(value):
            for secret in (whole, *_HEADER_PARTS.findall(whole[:4096])):
                if len(self._held or self._echoes) >= _MOST_ECHOES:
                    return
                # Credentials also hold the names of users and hosts, and cookies hold settings.
                if (type(value) is dict or secret is not whole) and not names.looks_random(secret.encode()):
                    continue
                words = [] if names.is_strong(secret.encode()) else re.findall(r"\w{4,}", secret[:200])
                if self._held is not None:
                    self._held[secret] = kind
                elif not any(encode(each)[1:-1] in self.shown for each in (secret, *words)):
                    self.remember(secret, kind)

    def remember(self, value: Any, kind: str) -> None:
        """Mask the text in `value` wherever it turns up later, as in an error that quotes it."""
        for secret in texts_in(value):
            # A short value, or a plain word such as "postgres", would mask much that is no secret.
            is_a_word = len(secret) < 10 and secret.isalpha() and secret.islower()
            is_usable = 6 <= len(secret) <= 4096 and not is_a_word and "[masked:" not in secret
            if is_usable and len(self._echoes) < 2 * _MOST_ECHOES:
                spellings = (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(secret, safe=""))
                self._echoes = dict.fromkeys(spellings, kind) | self._echoes


def envelope_data(values: dict[str, Any], masker: Masker, *, content: bool) -> bytes:
    """Return the JSON of an envelope's `data`. Without `content`, each value is replaced by its digest."""
    if content and copying.is_small_and_plain(values) and masker.can_pass(encoded := encode(values)):
        if "arguments" in values:
            masker.shown = encoded
        return encoded
    data = masker.mask(values)
    if not content:
        return encode({name: copying.fingerprint(value)[1] for name, value in data.items()})
    if len(encoded := encode(data)) > copying.MAX_VALUE_BYTES:
        return encode({name: copying.within_limit(value) for name, value in data.items()})
    return encoded


def _is_json(text: bytes) -> bool:
    try:
        return bytes(decode(text, type=Raw)).startswith((b"{", b"["))
    except (ValueError, RecursionError):
        return False
