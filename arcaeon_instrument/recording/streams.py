"""What a generator yielded, in bounded memory."""

from typing import Any

from arcaeon_instrument.recording.masking.masker import Masker
from arcaeon_instrument.recording.masking.rules import BUILT_IN
from arcaeon_instrument.recording.values import Copier

MOST_VALUES = 100_000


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

    def result(self) -> Any:
        items = [*self._items, f"<{self._left_out} more not recorded>"] if self._left_out else self._items
        pieces = [item.get("text") if type(item) is dict and "bytes" in item else item for item in items]
        if len(pieces) > 1 and all(type(piece) is str for piece in pieces):
            text = "".join(map(str, pieces))
            if not Masker(BUILT_IN).is_clean(text):
                return text  # a secret may be spread over several pieces, and is found only in the whole
        return items
