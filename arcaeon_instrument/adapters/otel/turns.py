"""The SDK can show one span to several processors at once. They share its state, so they take turns."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from arcaeon_instrument.forks import reset_after_fork

_LOCKS = 64
_MOST_SECONDS = 5  # a finalizer may end a span inside another's turn, and must not wait for ever
_NO_TURN = nullcontext()


class _Turns:
    def __init__(self) -> None:
        self._processors: weakref.WeakSet[object] = weakref.WeakSet()
        self._are_several = False
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._locks = [threading.RLock() for _ in range(_LOCKS)]

    def add(self, processor: object) -> None:
        self._processors.add(processor)
        self._are_several = len(self._processors) > 1

    def at(self, span_id: int) -> AbstractContextManager[None]:
        return self._turn(span_id) if self._are_several else _NO_TURN

    @contextmanager
    def _turn(self, span_id: int) -> Iterator[None]:
        lock = self._locks[span_id % _LOCKS]
        is_held = lock.acquire(timeout=_MOST_SECONDS)
        try:
            yield
        finally:
            if is_held:
                lock.release()


turns = _Turns()
