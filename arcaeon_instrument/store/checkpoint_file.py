"""Appending to a ledger's `.checkpoints`. Its lock is not the ledger's, so signing never holds up a call."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from arcaeon_instrument.ledger.checkpoint_records import (
    CheckpointRecord,
    is_holed_record,
    newest_signed,
    parse_record,
)
from arcaeon_instrument.store import locks
from arcaeon_instrument.store.files import AppendFile, lines_backward
from arcaeon_instrument.store.snapshots import snapshot_of


class CheckpointFile:
    def __init__(self, file: AppendFile) -> None:
        self._file = file

    def newest(self) -> CheckpointRecord | None:
        return newest_signed(lines_backward(self._file.fd, self._file.size))

    def append(self, record: CheckpointRecord) -> None:
        """A record that cannot be synced stays: it has been signed, and later ones must extend it."""
        file = self._file
        lines = lines_backward(file.fd, file.size)
        if parse_record(fragment := next(lines)):
            file.append(b"\n")
        elif fragment:
            file.resize(file.size - len(fragment))
        elif is_holed_record(last := next(lines, b""), start := file.size - len(last) - 1):
            file.resize(start)
        file.append(record.line())
        file.sync()


@contextmanager
def locked_checkpoints(path: Path) -> Iterator[CheckpointFile]:
    with locks.locked(path.with_name(f"{path.name}.lock")), closing(AppendFile(path)) as file:
        yield CheckpointFile(file)


def newest_checkpoint(path: Path) -> CheckpointRecord | None:
    try:
        with snapshot_of(path) as snapshot:
            return newest_signed(snapshot.lines_backward())
    except FileNotFoundError:
        return None
