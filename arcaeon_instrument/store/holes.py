"""Holes in a ledger. A power cut can keep a later sector of unsynced rows and lose an earlier one."""

from contextlib import suppress

from arcaeon_instrument.ledger.canonical import MAX_ROW_BYTES
from arcaeon_instrument.ledger.lines import SECTOR, has_hole
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.store.checkpoint_file import newest_checkpoint
from arcaeon_instrument.store.files import lines_backward, read_at, read_range
from arcaeon_instrument.store.layout import Layout


def first_holed_row(layout: Layout, name: LedgerName) -> int | None:
    """Where it starts. Signed rows were synced, so zeros in those are damage."""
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
    """Zeros that fit no sector are damage, and those after the last line end are a torn tail."""
    lead = next(lines_backward(fd, zero))
    start, last_line_end = zero - len(lead), size - len(next(lines_backward(fd, size)))
    is_hole = has_hole(lead + read_at(fd, zero, SECTOR), start) and zero < last_line_end
    return start if is_hole and start > 0 else None  # the first row is synced before the file has its name
