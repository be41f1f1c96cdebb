"""A namespace's writer in a folder: shared by threads, safe across forks, and frugal with descriptors."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from arcaeon_instrument.errors import LedgerWriteError
from arcaeon_instrument.forks import reset_after_fork
from arcaeon_instrument.ledger.entries import Entry
from arcaeon_instrument.store.appender import Appender, Outdated
from arcaeon_instrument.store.generations import Damage
from arcaeon_instrument.store.layout import Layout
from arcaeon_instrument.store.protocol import Settled, WouldBlock

MOST_OPEN_WRITERS = 48  # up to four descriptors each, and macOS allows a process 256
_ATTEMPTS = 5
_MOST_AT_ONCE = 32

T = TypeVar("T")

_open_writers: dict["FolderWriter", None] = {}  # oldest first


class FolderWriter:
    is_remote = False

    def __init__(self, layout: Layout, namespace: str) -> None:
        self._layout = layout
        self._namespace = namespace
        self._appender: Appender | None = None
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        # Re-entrant, since a signal handler or a finalizer may record while its thread holds one.
        self._append_lock = threading.RLock()
        self._sync_lock = threading.RLock()
        self._appending = False
        self._in_line: dict[int, Sequence[Entry]] = {}
        self._appended = self._synced = 0
        self._drop_files()

    def append(self, entries: Sequence[Entry], *, wait: bool = True) -> int:
        if self._append_lock.acquire(False):  # without blocking; the keyword is slow to parse
            try:
                self._with_files(Appender.append, (entries, wait), wait)
                return self._appended
            finally:
                self._append_lock.release()
        if not wait:
            raise WouldBlock
        return self._append_in_line(entries)

    def _append_in_line(self, entries: Sequence[Entry]) -> int:
        """Whoever is next writes for all who wait, since each system call lets the others crowd in."""
        key = id(entries)
        try:
            self._in_line[key] = entries
            with self._append_lock:
                if key in self._in_line:
                    some = {key: entries, **dict(list(self._in_line.items())[:_MOST_AT_ONCE])}
                    # Each of the others tries for itself if this fails, which may be after the write.
                    if together := [entry for each in some.values() for entry in each if not entry.is_stored]:
                        self._with_files(Appender.append, (together, True))
                    else:
                        self._appended += 1
                    for each in some:
                        self._in_line.pop(each, None)
                return self._appended
        finally:
            self._in_line.pop(key, None)

    def settle(self) -> Settled:
        with self._append_lock:
            settled, mark = self._with_files(Appender.settle), self._appended
        self.sync(mark)
        return settled

    def abandon(self, damaged: Settled) -> None:
        with self._append_lock:
            self.close()
            self._with_files(Appender.settle, damage=Damage(damaged.name, damaged.store))

    def rotate(self, sign: Callable[[Settled], object]) -> Settled:
        with self._append_lock:
            closed = self._with_files(Appender.end_generation, (sign,))
        self.settle()
        return closed

    def sync(self, mark: int | None = None) -> None:
        needed = self._appended if mark is None else mark
        if self._synced < needed:
            with self._sync_lock:
                if self._synced < needed:
                    self._sync_files()

    def close(self) -> None:
        with self._append_lock:
            if not self._appending:
                self._close_files()

    def _with_files(
        self,
        action: Callable[..., T],
        arguments: tuple[object, ...] = (),
        wait: bool = True,
        damage: Damage | None = None,
    ) -> T:
        """Call a method of the appender, and count it as an append. Hold the append lock."""
        if self._appending:
            raise WouldBlock
        try:
            self._appending = True
            for _ in range(_ATTEMPTS):
                try:
                    result = action(self._appender or self._open(damage, wait), *arguments)
                except Outdated as outdated:
                    if not wait:
                        raise WouldBlock from None
                    damage = outdated.damage
                    self._close_files()
                else:
                    self._appended += 1
                    return result
            raise LedgerWriteError(f"the files of {self._namespace!r} in {self._layout.root} keep changing")
        finally:
            self._appending = False

    def _open(self, damage: Damage | None, wait: bool) -> Appender:
        if not wait:
            raise WouldBlock
        _make_room()
        self._appender = Appender(self._layout, self._namespace, damage)
        _open_writers[self] = None
        return self._appender

    def _sync_files(self) -> None:
        appended = self._appended
        if self._appender:
            self._appender.sync()
        self._synced = appended

    def _close_files(self) -> None:
        with self._sync_lock:
            if self._synced < self._appended:
                self._sync_files()
            if self._appender:
                self._appender.finish()
            self._drop_files()

    def _drop_files(self) -> None:
        appender, self._appender = self._appender, None
        _open_writers.pop(self, None)
        if appender:
            appender.close()

    def close_if_idle(self) -> None:
        if self._append_lock.acquire(blocking=False):
            try:
                self.close()
            finally:
                self._append_lock.release()


def _make_room() -> None:
    for writer in list(_open_writers):
        if len(_open_writers) < MOST_OPEN_WRITERS:
            return
        with suppress(OSError):  # it stays open, and its own next sync reports the fault
            writer.close_if_idle()
