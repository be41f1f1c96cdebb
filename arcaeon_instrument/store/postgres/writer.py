"""Appending to a namespace. Threads that arrive during one commit share the next."""

import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar

from arcaeon_instrument.forks import reset_after_fork
from arcaeon_instrument.ledger.entries import Entry
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.store.postgres.appender import Appender
from arcaeon_instrument.store.postgres.database import Database
from arcaeon_instrument.store.protocol import Settled, WouldBlock

_MOST_BYTES_IN_A_COMMIT = 16 << 20

# A transaction that has to be alive for an append to succeed.
fence: ContextVar[str | None] = ContextVar("arcaeon_fence", default=None)


class _Waiter:
    __slots__ = ("entries", "error", "fence", "is_done", "woken")

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries, self.fence = entries, fence.get()
        self.is_done = False
        self.error: Exception | None = None
        self.woken = threading.Lock()
        self.woken.acquire()


class PostgresWriter:
    """An append is committed when it returns, so there is nothing left to sync."""

    is_remote = True

    def __init__(self, appender: Appender, database: Database) -> None:
        self._appender, self._database = appender, database
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._turn = threading.RLock()
        self._waiting: list[_Waiter] = []
        self._has_leader = False
        self._inside: set[int] = set()
        self._appender.forget()

    def append(self, entries: Sequence[Entry], *, wait: bool = True) -> int:
        thread = threading.get_ident()
        if not wait or thread in self._inside:  # a signal handler or a finalizer would wait for itself
            raise WouldBlock
        own = _Waiter(entries)
        try:
            self._inside.add(thread)
            with self._lock:
                self._waiting.append(own)
                leads, self._has_leader = not self._has_leader, True
            if not leads:
                own.woken.acquire()
            if not own.is_done:
                self._lead()
        except BaseException:
            self._withdraw(own)
            raise
        finally:
            self._inside.discard(thread)
        if own.error:
            raise own.error
        return 0

    def _lead(self) -> None:
        with self._turn:
            with self._lock:
                group = self._next_group()
            error = None
            try:
                entries = [entry for each in group for entry in each.entries]
                self._appender.append(entries, [each.fence for each in group if each.fence])
            except Exception as failure:
                error = failure
        with self._lock:
            done = self._waiting[: len(group)]
            del self._waiting[: len(group)]
            self._pass_the_lead()
            for each in done:
                each.error, each.is_done = error, True
                if each.woken.locked():
                    each.woken.release()

    def _next_group(self) -> list[_Waiter]:
        size = 0
        for count, each in enumerate(self._waiting, 1):
            for entry in each.entries:
                size += len(entry.data or b"")
            if size > _MOST_BYTES_IN_A_COMMIT:
                return self._waiting[:count]
        return self._waiting[:]

    def _pass_the_lead(self) -> None:
        self._has_leader = bool(self._waiting)
        if self._waiting and self._waiting[0].woken.locked():
            self._waiting[0].woken.release()

    def _withdraw(self, own: _Waiter) -> None:
        """After an interrupt. The first in line is the leader. Anyone else may be in its commit already."""
        with self._lock:
            if self._waiting[:1] == [own]:
                del self._waiting[0]
                self._pass_the_lead()
            elif own in self._waiting:
                threading.Thread(target=self._stand_in, args=[own], daemon=True).start()

    def _stand_in(self, own: _Waiter) -> None:
        own.woken.acquire()
        if not own.is_done:
            self._lead()

    def sync(self, mark: int | None = None) -> None: ...

    def close(self) -> None:
        self._database.close_idle()

    def settle(self) -> Settled:
        with self._turn:
            return self._appender.settle()

    def abandon(self, damaged: Settled) -> None:
        with self._turn:
            self._appender.settle(unfit=damaged.name)

    def skip_past(self, lost: LedgerName) -> None:
        with self._turn:
            self._appender.settle(unfit=lost)

    def rotate(self, sign: Callable[[Settled], object]) -> Settled:
        with self._turn:
            closed = self._appender.end_generation()
            sign(closed)
            self._appender.settle(may_wait=False)
        return closed
