"""The built-in rules, together with those that a user adds."""

import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable
from itertools import accumulate

from arcaeon_instrument.errors import InvalidInputError, InvalidTypeError
from arcaeon_instrument.masking import names, shapes
from arcaeon_instrument.masking.cards import CARD_SIGNS, find_cards
from arcaeon_instrument.masking.html_tables import CELL_MARK
from arcaeon_instrument.masking.keys import KEY_MARKS, find_keys
from arcaeon_instrument.masking.margins import ESCAPE_MARK, HUNK_MARK
from arcaeon_instrument.masking.marks import Marks, starts_of
from arcaeon_instrument.masking.names import NameRule
from arcaeon_instrument.masking.text import marker

Rule = str | re.Pattern[str] | Callable[[str], str]

_CUSTOM = NameRule("custom")
_FOLDED = bytes(range(256)).lower().translate(bytes.maketrans(b"123456789", b"000000000"))
_NAME = re.compile(r"\w[\w .-]*")
_WORD_BREAKS = re.compile(r"[ ._-]+|(?<=[a-z])(?=[A-Z])")


class Rules:
    """A string names a key, a compiled pattern matches text, and a function rewrites text."""

    def __init__(self, added: Rule | Iterable[Rule] = ()) -> None:
        self._names: set[tuple[str, ...]] = set()
        self.rewriters: list[Callable[[str], str]] = []
        for rule in added if isinstance(added, Iterable) and not isinstance(added, str) else [added]:
            self._add(rule)
        stems = {*names.STEMS, *(words[-1] for words in self._names)}
        self.stems = tuple(sorted(stem.encode() for stem in stems))
        self.marks = Marks((*self.stems, *shapes.MARKS, *KEY_MARKS, CELL_MARK, HUNK_MARK, ESCAPE_MARK))
        self._hints = frozenset((*self.stems, *shapes.HINTS))
        self._signs = Marks(sign.translate(_FOLDED) for sign in (*self._hints, *KEY_MARKS, *CARD_SIGNS))

    def for_name(self, name: str) -> NameRule | None:
        if self._names:
            words = _words(name[-200:])
            if "".join(words) in map("".join, self._names) or any(
                words[-len(own) :] == own for own in self._names
            ):
                return _CUSTOM
        return names.rule_for(name[-100:])

    def any_sign_in(self, text: bytes) -> bool:
        """For ASCII text. Quicker than `suspects`, and true whenever that finds any."""
        return bool(self.rewriters or self._signs.find(text.translate(_FOLDED)))

    def suspects(self, texts: Collection[str], known: Iterable[str]) -> Collection[str]:
        """Those that need a close look. Most values have none, and one search of them all shows it."""
        joined = "\n".join(listed := list(texts))
        # A few long texts are nearly always suspects, and looking twice would double the cost.
        if self.rewriters or len(joined) > 2048 * len(listed):
            return texts
        places = self.marks.places_in((encoded := joined.encode()).lower())
        signs = [found.start for found in find_cards(encoded)]
        if places:
            signs += (
                *starts_of(self._hints, places),
                *(key.start for key in find_keys(encoded, places)),
            )
        found = _holders(listed, signs, is_ascii=len(encoded) == len(joined)) if signs else set()
        if echoes := [secret for secret in known if secret in joined]:
            found.update(text for text in listed if _has_any(text, echoes))
        if self._names and not joined.isascii():  # bytes have no case beyond ASCII
            found.update(text for text in listed if not text.isascii() and self.for_name(text))
        return found

    def _add(self, rule: object) -> None:
        if isinstance(rule, str):
            if not _NAME.fullmatch(rule) or not _words(rule):
                raise InvalidInputError(
                    f"redact: {rule!r} is not a key name; to match text, pass re.compile({rule!r})"
                )
            self._names.add(_words(rule))
        elif isinstance(rule, re.Pattern) and isinstance(rule.pattern, str):
            self.rewriters.append(lambda text: rule.sub(lambda match: match[0] and marker("custom"), text))
        elif callable(rule):
            self.rewriters.append(rule)
        else:
            raise InvalidTypeError(
                f"redact takes key names, compiled text patterns and functions, not {rule!r}"
            )


def _holders(texts: list[str], offsets: list[int], *, is_ascii: bool) -> set[str]:
    """Those that have these offsets, once all are joined by line ends and encoded."""
    ends = list(accumulate(len(text if is_ascii else text.encode()) + 1 for text in texts))
    return {texts[bisect_right(ends, offset)] for offset in offsets}


def _has_any(text: str, parts: Iterable[str]) -> bool:
    for part in parts:  # noqa: SIM110 (twice as fast as any())
        if part in text:
            return True
    return False


def _words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORD_BREAKS.split(name) if word)


BUILT_IN = Rules()
