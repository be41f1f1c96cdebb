"""The Arcaeon ledger API: one hash-chained file, outside any store."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from arcaeon_instrument.errors import InvalidTypeError, LedgerWriteError
from arcaeon_instrument.ledger import clock
from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.chain import GENESIS, body_of_record, seal
from arcaeon_instrument.ledger.chain import declaration_for
from arcaeon_instrument.ledger.verdict import Head, VerifyResult, unreadable
from arcaeon_instrument.ledger.walk import ChainWalk
from arcaeon_instrument.store.chainfile import ChainFile, Closed
from arcaeon_instrument.store.files import SHARED_FILE, make_folder, sync_folder, write_whole
from arcaeon_instrument.store.locks import holding, holding_ledger
from arcaeon_instrument.store.protocol import Snapshot
from arcaeon_instrument.store.snapshots import snapshot_of

StrPath = str | os.PathLike[str]


class Ledger:
    """An append-only JSON Lines file in which each row commits to all those before it.

    It keeps nothing open, so any number of threads and processes may use one path.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)

    def append(self, record: Mapping[str, Any], *, authority: Mapping[str, Any] | None = None) -> str:
        """Add a row, with `ts` if it has none. Returns its chain value once the row is on disk."""
        if not isinstance(record, Mapping):
            raise InvalidTypeError(f"a record is a JSON object, not {type(record).__name__}")
        row = {"ts": clock.now(), **record}
        if authority is not None:
            row["authority"] = authority
        body = body_of_record(row)
        try:
            while (chain := self._try_append(body)) is None:
                pass
        except Closed:
            raise LedgerWriteError(f"{self.path} has ended; append to its next generation") from None
        except LedgerWriteError:
            raise
        except OSError as error:
            raise LedgerWriteError(f"nothing was appended to {self.path}: {error}") from error
        return chain

    def verify(self, *, strict: bool = False) -> VerifyResult:
        return verify_file(self.path, strict=strict)

    def head(self) -> Head:
        """The newest chain value and the row count, with the verdict on those same rows."""
        try:
            with snapshot_of(self.path) as snapshot:
                return head_of(snapshot)
        except FileNotFoundError:
            return Head(GENESIS, 0, clock.now_to_the_second())
        except OSError as error:
            return Head(GENESIS, 0, clock.now_to_the_second(), False, unreadable(error).first_break)

    def __iter__(self) -> Iterator[Row]:
        """The rows, `chain` included, whether or not they verify."""
        if self.path.exists():
            with snapshot_of(self.path) as snapshot:
                yield from ChainWalk(snapshot.chunks)

    def _try_append(self, body: bytes) -> str | None:
        """None if the file was replaced while this waited for its lock."""
        make_folder(self.path.absolute().parent)
        is_signed = self.path.with_suffix(".checkpoints").exists()
        with (
            closing(
                ChainFile(self.path, self._keep_torn, create_mode=SHARED_FILE, closable=is_signed)
            ) as ledger,
            holding(ledger.lock_fd, self.path),
            holding_ledger(ledger.file.fd, self.path),
        ):
            return self._append_locked(ledger, body)

    def _append_locked(self, ledger: ChainFile, body: bytes) -> str | None:
        if (size := ledger.file.size_now()) is None or not ledger.is_in_place():
            return None
        if not size:
            sync_folder(self.path.resolve().parent)
        line, chain = seal(ledger.chain_at(size), body)
        before = ledger.file.size
        ledger.append(line, chain)
        try:
            ledger.file.sync()
        except OSError:
            ledger.file.roll_back(before)
            raise
        return chain

    def _keep_torn(self, digest: str, fragment: bytes) -> None:
        mode = self.path.stat().st_mode & SHARED_FILE
        write_whole(self.path.with_name(f"{self.path.name}.torn-{digest[:16]}"), fragment, mode)


def head_of(snapshot: Snapshot) -> Head:
    walk = ChainWalk(snapshot.chunks)
    walk.finish()
    return walk.head()


def verify_file(path: StrPath, *, strict: bool = False) -> VerifyResult:
    """Check a ledger's chain. `strict` counts unchained rows, declared breaks and a torn tail as breaks."""
    try:
        with snapshot_of(Path(path)) as snapshot:
            return ChainWalk(snapshot.chunks, strict=strict).finish()
    except OSError as error:
        return unreadable(error)


def declare_break(
    path: StrPath,
    orphan_line: int,
    why: str,
    *,
    resume_prev: str | None = None,
    authority: Mapping[str, Any] | None = None,
) -> Row:
    """Append a row that owns up to a broken line. The ledger then verifies within a scope, never in full."""
    with snapshot_of(Path(path)) as snapshot:
        record = declaration_for(snapshot.chunks, orphan_line, why, resume_prev).as_record()
    return {**record, "chain": Ledger(path).append(record, authority=authority)}
