"""A dictionary with a size limit, for tables whose entries may never be removed by their owner."""

from collections import OrderedDict
from contextlib import suppress
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedDict(OrderedDict[K, V]):
    """Holds at most `limit` entries. Setting a key makes it the newest, and may drop the oldest.

    Threads may share one without a lock, as they may share a plain dictionary.
    """

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def __setitem__(self, key: K, value: V) -> None:
        is_known = key in self
        OrderedDict.__setitem__(self, key, value)
        if is_known:
            with suppress(KeyError):  # Another thread has just removed it.
                self.move_to_end(key)
        elif len(self) > self.limit:
            with suppress(KeyError):
                self.popitem(last=False)
