"""The journal, which makes a call durable with one sync in place of two.

A row and its envelope are in different files, and both files grow. A busy writer therefore also copies each
append into a journal, and syncs only that. The journal has a fixed size, so its sync changes no metadata. The
ledger and the content are synced later. After a power cut, `recovery` copies back whatever they lack.

`Journal` is the file, `Syncer` decides whether it can be used, and `records_in` reads it back.
"""

import os
import struct
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from arcaeon_instrument._internal.interrupts import reraise, suppress
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.store import locks
from arcaeon_instrument._internal.store.files import (
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    make_folder,
    open_or_create,
    sync_file,
    sync_folder,
    write_all,
)
from arcaeon_instrument._internal.store.folder.layout import Layout

JOURNAL_BYTES = 512 << 10

SYNCS_BEFORE_A_JOURNAL = 16  # A quiet or shared namespace never pays for making a journal.
_LARGEST_APPEND = 32 << 10  # Writing more than this twice costs more than the sync that it saves.


# A record is a CRC-32, a header, the rows and the envelopes.
_CHECK = struct.Struct("<I")
# The header has the generation, the day, and the offset and length of both the rows and the envelopes.
_HEADER = struct.Struct("<I10sQIQI")
_RECORD_OVERHEAD = _CHECK.size + _HEADER.size


# These are the rows' offset, the rows, the envelopes' offset, and the envelopes.
Append = tuple[int, bytes, int, bytes]


class JournalRecord(NamedTuple):
    """One append, as it was read back from a journal."""

    generation: int
    day: str
    offset: int
    rows: bytes
    content_offset: int
    envelopes: bytes


class Journal:
    """A journal file. Its writer keeps it locked, so that others can recognise one that was left behind."""

    def __init__(self, layout: Layout, name: LedgerName, day: str) -> None:
        self._generation, self._day = name.generation, day.encode()
        self._path = layout.journals(name.namespace) / os.urandom(8).hex()
        self._name = os.fspath(self._path)
        make_folder(self._path.parent.parent, PRIVATE_FOLDER)
        make_folder(self._path.parent, PRIVATE_FOLDER)
        self._fd = open_or_create(self._path, os.O_RDWR | os.O_EXCL, PRIVATE_FILE)
        try:
            locks.acquire(self._fd, self._path)
            # The file is filled a page at a time. Otherwise the page cache would keep, and later sync, larger
            # pieces.
            for _ in range(JOURNAL_BYTES >> 12):
                write_all(self._fd, bytes(1 << 12))
            sync_file(self._fd)
            sync_folder(self._path.parent)
        except BaseException:
            self.remove()
            raise

    def keep(self, at: int, appends: list[Append]) -> int | None:
        """Write these appends at offset `at`, and sync them.

        Return where they end. Return None if that failed, or if an erasure has removed the file.
        """
        # Each append gets its own record, because another process may sign up to the end of any of them.
        records = b"".join([self._record(*each) for each in appends])
        try:
            if os.pwrite(self._fd, records, at) < len(records):
                return None
            sync_file(self._fd)
            # This avoids `stat`, for the reason that is given at `files.statx`.
            return at + len(records) if os.access(self._name, os.F_OK) else None
        except OSError as error:
            reraise(error)
            return None

    def _record(self, offset: int, rows: bytes, content_offset: int, envelopes: bytes) -> bytes:
        head = _HEADER.pack(self._generation, self._day, offset, len(rows), content_offset, len(envelopes))
        body = head + rows + envelopes
        return _CHECK.pack(crc32(body)) + body

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()
        self.close()

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


def records_in(path: Path) -> Iterator[JournalRecord]:
    """Yield a journal's records, up to the first that is torn or is left over from an earlier pass."""
    try:
        with path.open("rb") as file:
            data = file.read(JOURNAL_BYTES)
    except FileNotFoundError:  # Any other error may be temporary, so it must not read as an empty journal.
        return
    at, expected = 0, None
    while (start := at + _RECORD_OVERHEAD) <= len(data):
        generation, day, offset, length, content_offset, content_length = _HEADER.unpack_from(
            data, at + _CHECK.size
        )
        end = start + length + content_length
        if not length or expected not in (None, offset):
            return
        (checksum,) = _CHECK.unpack_from(data, at)
        if checksum != crc32(data[at + _CHECK.size : end]) or not day.replace(b"-", b"").isdigit():
            return
        yield JournalRecord(
            generation,
            day.decode(),
            offset,
            data[start : start + length],
            content_offset,
            data[start + length : end],
        )
        at, expected = end, offset + length


class _Stretch:
    """One pass over the journal: a series of appends with no other writer's rows between them."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.follows_synced_rows = False  # The journal can be replayed only onto rows that are on disk.
        self.room = JOURNAL_BYTES
        self.waiting: list[Append] = []
        self._end, self._is_sound = 0, True

    def sync(self) -> bool:
        """Make the waiting appends durable. Return False if the journal cannot be relied on."""
        if self._is_sound and (appends := self.waiting[:]):
            self._is_sound = False  # If an interrupt comes before the sync ends, this stays False.
            del self.waiting[: len(appends)]
            if end := self.journal.keep(self._end, appends):
                self._end, self._is_sound = end, True
        return self._is_sound


class Syncer:
    """Makes one writer's appends durable.

    It syncs the journal if that covers them, and otherwise both files. One thread at a time may append, and
    one thread at a time may sync.
    """

    def __init__(self, sync_files: Callable[[], None], make_journal: Callable[[], Journal]) -> None:
        self._sync_files, self._make_journal = sync_files, make_journal
        self._lock = threading.RLock()  # This is never held during a sync.
        self._journal: Journal | None = None
        self._stretch: _Stretch | None = None
        self._syncs_alone = 0

    def appended(self, offset: int, rows: bytes, content_offset: int, envelopes: bytes) -> None:
        """Note an append that has been written to both files."""
        if stretch := self._stretch:
            size = _RECORD_OVERHEAD + len(rows) + len(envelopes)
            if size <= _LARGEST_APPEND and size <= stretch.room:
                stretch.room -= size
                stretch.waiting.append((offset, rows, content_offset, envelopes))
            else:
                self._stretch = None

    def interrupted(self, *, is_alone: bool = False) -> None:
        """End the stretch, so that the next sync is of the files themselves.

        A busy writer that is still the only one keeps its journal for the next stretch.
        """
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
        """Sync the files, so that nothing depends on the journal any more, and remove it."""
        if self._journal:
            self.interrupted()
            self.sync()

    def close(self) -> None:
        if self._journal:
            self._journal.close()

    def _start_stretch(self) -> None:
        """Start writing the journal from its beginning.

        The files have just been synced, so nothing depends on its old records. The next sync is of the files
        too, and covers any append that came in between.
        """
        with suppress(OSError):
            journal = self._journal or (self._make_journal() if hasattr(os, "pwrite") else None)
            with self._lock:
                self._journal = journal
                if journal and self._syncs_alone:
                    self._stretch = _Stretch(journal)
