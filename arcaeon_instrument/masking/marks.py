"""Finding where any of many words stands in a text, in one pass."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ahocorasick_rs import BytesAhoCorasick, Implementation

Places = dict[bytes, list[int]]

_STEP = 1 << 20  # a text of nothing but marks has several for each byte


class Marks:
    def __init__(self, words: Iterable[bytes]) -> None:
        self._words = list(dict.fromkeys(words))
        self.find = BytesAhoCorasick(self._words, implementation=Implementation.DFA).find_matches_as_indexes

    def places_in(self, text: bytes) -> Places:
        places: Places = defaultdict(list)
        for offset in range(0, len(text), _STEP):
            for word, start, _ in self.find(text[offset : offset + _STEP + 4096], overlapping=True):
                if start < _STEP:
                    places[self._words[word]].append(offset + start)
        return places


def starts_of(words: Iterable[bytes], places: Places) -> list[int]:
    return sorted(at for word in places.keys() & words for at in places[word])


def matches_at(starts: Iterable[int], pattern: re.Pattern[bytes], text: bytes) -> Iterator[re.Match[bytes]]:
    """`finditer`, for a pattern that can start nowhere else."""
    end = 0
    for start in starts:
        if start >= end and (match := pattern.match(text, start)):
            end = match.end()
            yield match
