"""One sync for a call in place of two.

A busy writer also puts its appends into one file of a fixed size, whose sync changes no metadata. The ledger
and the content are synced later. After a power cut, the next writer copies back what they lack.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.store import locks
from arcaeon_instrument.store.checkpoint_file import newest_checkpoint
from arcaeon_instrument.store.files import (
    BINARY,
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    make_folder,
    read_at,
    sync_file,
    sync_folder,
    write_all,
)
from arcaeon_instrument.store.layout import Layout
from arcaeon_instrument.store.protocol import WouldBlock

JOURNAL_BYTES = 512 << 10
_CHECK = struct.Struct("<I")
# The generation, the day, and the offset and length of rows and of content.
_HEAD = struct.Struct("<I10sQIQI")
RECORD_OVERHEAD = _CHECK.size + _HEAD.size

Append = tuple[int, bytes, int, bytes]  # rows and envelopes, each after its offset


class Record(NamedTuple):
    generation: int
    day: str
    offset: int
    rows: bytes
    content_offset: int
    envelopes: bytes


class Journal:
    """Its owner holds a lock on it, so that others can tell one that was left behind."""

    def __init__(self, layout: Layout, name: LedgerName, day: str) -> None:
        self._generation, self._day = name.generation, day.encode()
        self._path = layout.journals(name.namespace) / os.urandom(8).hex()
        self._name = os.fspath(self._path)
        make_folder(self._path.parent.parent, PRIVATE_FOLDER)
        make_folder(self._path.parent, PRIVATE_FOLDER)
        self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL | BINARY, PRIVATE_FILE)
        try:
            locks.acquire(self._fd, self._path)
            # By pages, or the cache would write larger pieces back whole.
            for _ in range(JOURNAL_BYTES >> 12):
                write_all(self._fd, bytes(1 << 12))
            sync_file(self._fd)
            sync_folder(self._path.parent)
        except BaseException:
            self.remove()
            raise

    def keep(self, at: int, appends: list[Append]) -> int | None:
        """Write and sync. Gives where they end, or None if that failed or an erasure removed the file."""
        # A record for each, since another process may sign up to any of their ends.
        records = b"".join([self._record(*each) for each in appends])
        try:
            if os.pwrite(self._fd, records, at) < len(records):
                return None
            sync_file(self._fd)
            # No `stat`, for the reason that `OpenFile` gives.
            return at + len(records) if os.access(self._name, os.F_OK) else None
        except OSError:
            return None

    def _record(self, offset: int, rows: bytes, content_offset: int, envelopes: bytes) -> bytes:
        head = _HEAD.pack(self._generation, self._day, offset, len(rows), content_offset, len(envelopes))
        return _CHECK.pack(crc32(body := head + rows + envelopes)) + body

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()
        self.close()

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


def is_unreplayed(layout: Layout, name: LedgerName) -> bool:
    """Also if a journal cannot be read, or other rows have taken the place of its own."""
    try:
        return any(
            _lacks(layout.ledger(name), record.offset, record.rows) is not False
            or _lacks(layout.day(name.namespace, record.day), record.content_offset, record.envelopes)
            for record in _unsigned(layout, name, layout.journal_files(name.namespace))
        )
    except OSError:
        return bool(layout.journal_files(name.namespace))


def first_hole(layout: Layout, name: LedgerName) -> int | None:
    """Where the first rows start that a replay would put back."""
    with suppress(OSError):
        for record in _unsigned(layout, name, layout.journal_files(name.namespace)):
            if _lacks(layout.ledger(name), record.offset, record.rows):
                return record.offset
    return None


def replay(layout: Layout, name: LedgerName) -> bool:
    """Hold the ledger's lock. False if something else was written in the place of a record's rows.

    The journals then stay, as the only sign of that loss until a `gap` row names it.
    """
    if not (journals := layout.journal_files(name.namespace)):
        return True
    touched, fits = {layout.ledger(name)}, True
    for record in _unsigned(layout, name, journals):
        content = layout.day(name.namespace, record.day)
        touched.add(content)
        if (lacks := _lacks(layout.ledger(name), record.offset, record.rows)) is None:
            fits = False
            continue
        if _lacks(content, record.content_offset, record.envelopes):
            _write(content, record.content_offset, record.envelopes)
        if lacks:
            _write(layout.ledger(name), record.offset, record.rows)
    for path in touched:
        with suppress(FileNotFoundError), path.open("r+b") as file:
            sync_file(file.fileno())
    if fits:
        for path in journals:
            with suppress(FileNotFoundError, WouldBlock), path.open("rb") as file:
                locks.acquire(file.fileno(), path, wait=False)
                path.unlink()
        sync_folder(journals[0].parent)
    return fits


def discard(layout: Layout, namespace: str) -> None:
    """After a replay, under the same lock. A live writer notices, and syncs the files instead."""
    for path in layout.journal_files(namespace):
        path.unlink(missing_ok=True)
    if (folder := layout.journals(namespace)).is_dir():
        sync_folder(folder)  # even if it is empty: a power cut could bring back one that its owner removed


def _unsigned(layout: Layout, name: LedgerName, journals: list[Path]) -> list[Record]:
    """What is signed is on disk, and is never touched."""
    records = [each for path in journals for each in _records_in(path) if each.generation == name.generation]
    signed = newest_checkpoint(layout.checkpoints(name)) if records else None
    return sorted(each for each in records if each.offset >= (signed.length if signed else 0))


def _records_in(path: Path) -> Iterator[Record]:
    """Up to one that is torn, or is left from before a restart."""
    try:
        with path.open("rb") as file:
            data = file.read(JOURNAL_BYTES)
    except FileNotFoundError:  # any other error may pass, and must not cost the calls that it holds
        return
    at, expected = 0, None
    while (start := at + RECORD_OVERHEAD) <= len(data):
        generation, day, offset, length, content_offset, content_length = _HEAD.unpack_from(
            data, at + _CHECK.size
        )
        end = start + length + content_length
        if (
            not length
            or expected not in (None, offset)
            or _CHECK.unpack_from(data, at)[0] != crc32(data[at + _CHECK.size : end])
        ):
            return
        if not day.replace(b"-", b"").isdigit():
            return
        yield Record(
            generation,
            day.decode(),
            offset,
            data[start : start + length],
            content_offset,
            data[start + length : end],
        )
        at, expected = end, offset + length


def _lacks(path: Path, offset: int, data: bytes) -> bool | None:
    """A power cut leaves a file short, or with zeros. None if it has other bytes there."""
    try:
        with path.open("rb") as file:
            if offset > os.fstat(file.fileno()).st_size:
                return False  # what came before was never synced either, so nobody was promised this
            found = read_at(file.fileno(), offset, len(data))
    except FileNotFoundError:
        return False
    if found == data:
        return False
    return True if all(byte in (0, own) for byte, own in zip(found, data, strict=False)) else None


def _write(path: Path, offset: int, data: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
