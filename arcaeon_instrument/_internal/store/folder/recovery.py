"""What a writer does before its first append, and what a reader has to allow for until then.

1. `open_newest` finds the namespace's ledger, and starts a new generation if that one is unfit.
2. `replay` copies back from the journals whatever a power cut took from the ledger and the content.
3. `first_holed_row` finds rows that a power cut spoiled and no journal has. The writer sets them aside.

Rows that have been signed were synced first, so recovery never touches them. Any fault there is damage.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from arcaeon_instrument._internal.interrupts import reraise, suppress
from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.canonical import MAX_ROW_BYTES, plain_body
from arcaeon_instrument._internal.ledger.chain import GENESIS, seal
from arcaeon_instrument._internal.ledger.entries import FORMAT, key_fingerprint
from arcaeon_instrument._internal.ledger.lines import SECTOR, TAIL_BYTES, has_hole, row_in, tail_digest
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.store import locks
from arcaeon_instrument._internal.store.files import (
    SHARED_FILE,
    lines_backward,
    read_at,
    read_range,
    sync_file,
    sync_folder,
    touch,
    write_whole,
)
from arcaeon_instrument._internal.store.folder import keyring
from arcaeon_instrument._internal.store.folder.journal import JournalRecord, records_in
from arcaeon_instrument._internal.store.folder.layout import Keys, Layout
from arcaeon_instrument._internal.store.ledger_file import ChainFile, snapshot_of
from arcaeon_instrument._internal.store.protocol import Identity, Snapshot
from arcaeon_instrument._internal.store.queries import first_row
from arcaeon_instrument._internal.store.rules import LedgerState, next_opening
from arcaeon_instrument.errors import InvalidInputError


class OpenLedger(NamedTuple):
    name: LedgerName
    keys: Keys
    chain_file: ChainFile


class Damage(NamedTuple):
    """The damage that a writer saw in a ledger that it had open."""

    name: LedgerName
    store: str
    shortest: float = math.inf  # The ledger is sound only if it has at least this size.


def open_newest(layout: Layout, namespace: str, damage: Damage | None) -> OpenLedger:
    """Open the ledger that a namespace is to write to. Create the store and the ledger if need be."""
    layout.make_folders()
    with locks.locked(layout.lock):
        keys = layout.identity()
        keyring.prepare(layout)
        name = layout.newest(namespace) or LedgerName(namespace, 0)
        state = _examine(layout, name, keys.store, damage) if name.generation else LedgerState(name)
        if opening := next_opening(state, Identity(keys.store, key_fingerprint(keys.subject_key))):
            name = name.next()
            line, _ = seal(GENESIS, plain_body({**opening, "ts": clock.now()}))
            touch(layout.checkpoints(name), SHARED_FILE)
            write_whole(layout.ledger(name), line, SHARED_FILE)
        layout.mark(name)
        return OpenLedger(name, keys, ChainFile(layout.ledger(name), layout.keep_torn, closable=True))


def _examine(layout: Layout, name: LedgerName, store: str, damage: Damage | None) -> LedgerState:
    """Look at a ledger's first row, its last row and the end of its signed part."""
    signed = layout.newest_checkpoint(name)  # This is read first, because the ledger only grows past it.
    try:
        with snapshot_of(layout.ledger(name)) as ledger:
            first, size = first_row(ledger), ledger.size
            last_rows = map(row_in, islice(ledger.lines_backward(), 3))
            last = next(filter(None, last_rows), {})
            end = signed.length if signed else 0
            signed_tail = b"".join(ledger.chunks(max(0, end - TAIL_BYTES), end))
    except FileNotFoundError:
        return LedgerState(name, signed)
    if first is None or (signed and signed.tail != tail_digest(signed_tail)):
        return LedgerState(name, signed, size, is_sound=False)
    if (first.get("op"), first.get("store"), first.get("namespace")) != (
        "ledger.open",
        store,
        name.namespace,
    ):
        return LedgerState(name, signed, size, is_foreign=True)
    if isinstance(first.get("format"), int) and first["format"] > FORMAT:
        raise InvalidInputError(
            f"{layout.ledger(name)} is in format {first['format']}; upgrade to write to it"
        )
    # A closing row that comes after a hole is about to be set aside with it.
    is_closed = last.get("op") == "ledger.close" and not first_holed_row(layout, name)
    was_seen_damaged = (
        damage is not None and (damage.name, damage.store) == (name, store) and size < damage.shortest
    )
    is_abandoned = was_seen_damaged or not layout.checkpoints(name).exists()
    return LedgerState(name, signed, size, is_closed=is_closed, is_abandoned=is_abandoned)


def needs_recovery(layout: Layout, name: LedgerName) -> bool:
    """Return whether the next writer has rows or content to put back, or a hole to set aside."""
    return _is_unreplayed(layout, name) or bool(first_holed_row(layout, name))


@contextmanager
def intact_part(layout: Layout, name: LedgerName) -> Iterator[Snapshot]:
    """Open a ledger up to the first row that recovery would change."""
    offsets = (_first_lacking_row(layout, name), first_holed_row(layout, name))
    with snapshot_of(layout.ledger(name)) as snapshot:
        for offset in filter(None, offsets):
            snapshot.end_at(offset)
        yield snapshot


def replay(layout: Layout, name: LedgerName) -> bool:
    """Copy back what the ledger and the content lack. The caller holds the ledger's lock.

    Return False if other rows have been written in the place of a record's rows. The journals then stay,
    because they are the only sign of that loss until a `gap` row names it.
    """
    if not (journals := layout.journal_files(name.namespace)):
        return True
    touched, fits = {layout.ledger(name)}, True
    for record in _unsigned_records(layout, name, journals):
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
            with suppress(FileNotFoundError):
                if not locks.is_held(path):
                    path.unlink()
        sync_folder(journals[0].parent)
    return fits


def discard_journals(layout: Layout, namespace: str) -> None:
    """Remove a namespace's journals, after a replay and under the same lock.

    A writer that is still using one notices, and syncs the files instead.
    """
    for path in layout.journal_files(namespace):
        path.unlink(missing_ok=True)
    if (folder := layout.journals(namespace)).is_dir():
        # The folder is synced even if it was empty, or a power cut could bring back a journal that its owner
        # removed.
        sync_folder(folder)


def _is_unreplayed(layout: Layout, name: LedgerName) -> bool:
    """Return whether a journal has something that the files lack, or cannot be read."""
    try:
        return any(
            _lacks(layout.ledger(name), record.offset, record.rows) is not False
            or _lacks(layout.day(name.namespace, record.day), record.content_offset, record.envelopes)
            for record in _unsigned_records(layout, name, layout.journal_files(name.namespace))
        )
    except OSError as error:
        reraise(error)
        return bool(layout.journal_files(name.namespace))


def _first_lacking_row(layout: Layout, name: LedgerName) -> int | None:
    """Return the offset of the first rows that a replay would put back."""
    with suppress(OSError):
        for record in _unsigned_records(layout, name, layout.journal_files(name.namespace)):
            if _lacks(layout.ledger(name), record.offset, record.rows):
                return record.offset
    return None


def _unsigned_records(layout: Layout, name: LedgerName, journals: list[Path]) -> list[JournalRecord]:
    """Return the journals' records for this ledger that come after its newest checkpoint, in order."""
    records = [each for path in journals for each in records_in(path) if each.generation == name.generation]
    signed = layout.newest_checkpoint(name) if records else None
    return sorted(each for each in records if each.offset >= (signed.length if signed else 0))


def _lacks(path: Path, offset: int, data: bytes) -> bool | None:
    """Return whether a file is short or has zeros where `data` belongs, as after a power cut.

    Return None if it has other bytes there.
    """
    try:
        with path.open("rb") as file:
            if offset > os.fstat(file.fileno()).st_size:
                return False  # The bytes before these were never synced, so no call was promised these.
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


def first_holed_row(layout: Layout, name: LedgerName) -> int | None:
    """Return the offset of the first unsigned row that has a hole, if there is one.

    A power cut can keep a later sector of unsynced rows and lose an earlier one, which then reads as zeros.
    """
    with suppress(OSError), layout.ledger(name).open("rb") as file:
        signed = layout.newest_checkpoint(name)
        fd, size = file.fileno(), file.seek(0, 2)
        at = max(signed.length if signed else 0, size - MAX_ROW_BYTES)
        for chunk in read_range(fd, at, size):
            if (zero := chunk.find(0)) >= 0:
                return _row_with_a_hole(fd, at + zero, size)
            at += len(chunk)
    return None


def _row_with_a_hole(fd: int, zero: int, size: int) -> int | None:
    """Return where the row with this zero byte starts, if the zeros are a hole.

    Zeros that do not fit a sector are damage. Zeros after the last LF are a torn tail.
    """
    lead = next(lines_backward(fd, zero))
    start = zero - len(lead)
    last_line_end = size - len(next(lines_backward(fd, size)))
    is_hole = has_hole(lead + read_at(fd, zero, SECTOR), start) and zero < last_line_end
    return start if is_hole and start > 0 else None  # The first row is synced before the file gets its name.
