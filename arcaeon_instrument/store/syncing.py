"""Making an appender's rows durable: through its journal where that covers them, and else in both files."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from arcaeon_instrument.store.journal import JOURNAL_BYTES, RECORD_OVERHEAD, Append, Journal

SYNCS_BEFORE_A_JOURNAL = 16  # so that a quiet namespace, or one that is shared, never pays for making one
_LARGEST_APPEND = 32 << 10  # writing more twice costs more than a sync saves


class _Stretch:
    """Appends that all go into the journal, with no other writer's between them."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.follows_synced_rows = False
        self.room = JOURNAL_BYTES
        self.waiting: list[Append] = []
        self._end, self._is_sound = 0, True

    def sync(self) -> bool:
        """False if the journal cannot be relied on."""
        if self._is_sound and (appends := self.waiting[:]):
            self._is_sound = False  # an interrupt in between has to leave it so
            del self.waiting[: len(appends)]
            if end := self.journal.keep(self._end, appends):
                self._end, self._is_sound = end, True
        return self._is_sound


class Syncer:
    """One thread at a time may append, and one may sync."""

    def __init__(self, sync_files: Callable[[], None], make_journal: Callable[[], Journal]) -> None:
        self._sync_files, self._make_journal = sync_files, make_journal
        self._lock = threading.RLock()  # never held during a sync
        self._journal: Journal | None = None
        self._stretch: _Stretch | None = None
        self._syncs_alone = 0

    def appended(self, offset: int, rows: bytes, content_offset: int, envelopes: bytes) -> None:
        if stretch := self._stretch:
            size = RECORD_OVERHEAD + len(rows) + len(envelopes)
            if size <= _LARGEST_APPEND and size <= stretch.room:
                stretch.room -= size
                stretch.waiting.append((offset, rows, content_offset, envelopes))
            else:
                self._stretch = None

    def interrupted(self, *, is_alone: bool = False) -> None:
        """The next sync is of the files themselves. A busy writer that is still alone keeps its journal."""
        with self._lock:
            self._stretch = None
            if not (is_alone and self._syncs_alone >= SYNCS_BEFORE_A_JOURNAL):
                self._syncs_alone = 0

    def sync(self) -> None:
        stretch = self._stretch
        if stretch and stretch.follows_synced_rows:
            if stretch.sync():
                return
            self.interrupted()
            stretch = None
        is_busy = self._syncs_alone >= SYNCS_BEFORE_A_JOURNAL
        self._sync_files()
        if stretch:
            stretch.follows_synced_rows = True
        elif is_busy:
            self._start_stretch()
        else:
            self._syncs_alone += 1
            if journal := self._journal:
                self._journal = None
                journal.remove()

    def finish(self) -> None:
        if self._journal:
            self.interrupted()
            self.sync()

    def close(self) -> None:
        if self._journal:
            self._journal.close()

    def _start_stretch(self) -> None:
        """Nothing depends on what the journal holds now. The next sync covers what came in the meantime."""
        with suppress(OSError):
            journal = self._journal or (self._make_journal() if hasattr(os, "pwrite") else None)
            with self._lock:
                self._journal = journal
                if journal and self._syncs_alone:
                    self._stretch = _Stretch(journal)
