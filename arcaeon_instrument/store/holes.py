"""Holes in a ledger. A power cut can keep a later sector of unsynced rows and lose an earlier one."""

from contextlib import suppress

from arcaeon_instrument.ledger.canonical import MAX_ROW_BYTES
from arcaeon_instrument.ledger.lines import SECTOR, has_hole
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.store.checkpoint_file import newest_checkpoint
from arcaeon_instrument.store.files import lines_backward, read_at, read_range
from arcaeon_instrument.store.layout import Layout


def first_holed_row(layout: Layout, name: LedgerName) -> int | None:
    """Where it starts. Nothing from there on was ever synced, and so nothing signed is looked at."""
    with suppress(OSError), layout.ledger(name).open("rb") as file:
        signed = newest_checkpoint(layout.checkpoints(name))
        fd, size = file.fileno(), file.seek(0, 2)
        at = max(signed.length if signed else 0, size - MAX_ROW_BYTES)
        for chunk in read_range(fd, at, size):
            if (zero := chunk.find(0)) >= 0:
                return _row_with_a_hole(fd, at + zero, size)
            at += len(chunk)
    return None


def _row_with_a_hole(fd: int, zero: int, size: int) -> int | None:
    """Zeros that stop inside a sector are damage, and those after the last line end are a torn tail."""
    if not has_hole(read_at(fd, zero, SECTOR), zero) or zero >= size - len(next(lines_backward(fd, size))):
        return None
    return zero - len(next(lines_backward(fd, zero))) or None
