"""What a generator yielded, in bounded memory."""

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate
from typing import Any

from arcaeon_instrument.masking import BUILT_IN, Copier, Found, Masker, masked

MOST_VALUES = 100_000
_LONGEST_MEAN_TOKEN = 16


class Yielded:
    def __init__(self) -> None:
        self._copier = Copier(Masker(BUILT_IN).binary, most_values=MOST_VALUES)
        self._items: list[Any] = []
        self._left_out = 0

    def add(self, item: Any) -> None:
        """Copies it now, since a generator may yield one buffer again and again."""
        if self._copier.is_full:
            self._left_out += 1
        else:
            self._items.append(self._copier.copy(item))

    def result(self) -> list[Any]:
        items = self._items
        texts = [item.get("text") if type(item) is dict and "bytes" in item else item for item in items]
        if len(texts) > 1 and all(type(text) is str for text in texts):
            for at, text in _without_split_secrets([str(text).encode() for text in texts]).items():
                items[at] = {**items[at], "text": text} if type(items[at]) is dict else text
        return [*items, f"<{self._left_out} more not recorded>"] if self._left_out else items


def _without_split_secrets(pieces: list[bytes]) -> dict[int, str]:
    """The pieces that hold part of a secret which shows only in the whole."""
    whole, starts = b"".join(pieces), [0, *accumulate(map(len, pieces))]
    # Among lines or records, a name's value ends with its piece. Among a model's tokens it runs on.
    are_tokens = len(whole) < _LONGEST_MEAN_TOKEN * len(pieces)
    masker, parts = Masker(BUILT_IN), defaultdict(list)
    for start, end, kind, _ in masker.finds(whole, named=are_tokens):
        for at in range(bisect_right(starts, start) - 1, bisect_right(starts, end - 1)):
            parts[at].append(Found(max(0, start - starts[at]), min(len(pieces[at]), end - starts[at]), kind))
    return {
        at: masked(pieces[at], [*found, *masker.finds(pieces[at])]).decode("utf-8", "replace")
        for at, found in parts.items()
    }
