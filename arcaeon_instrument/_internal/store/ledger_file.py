"""One ledger file: reading it while others append, and appending to it safely.

`snapshot_of` reads, and `ChainFile` appends. A folder store uses both for its ledgers. The rest of this
module is the Arcaeon ledger API, which uses them on a single file outside any store.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from hashlib import sha256
from itertools import chain as concatenate
from itertools import pairwise
from pathlib import Path
from typing import Any

from arcaeon_instrument._internal.interrupts import is_interrupt, reraise, suppress, unwind
from arcaeon_instrument._internal.ledger import canonical, clock
from arcaeon_instrument._internal.ledger.canonical import MAX_ROW_BYTES, RAW_BYTES, Row
from arcaeon_instrument._internal.ledger.chain import (
    GENESIS,
    ChainWalk,
    Head,
    VerifyResult,
    body_of_record,
    declaration_for,
    seal,
    unreadable,
)
from arcaeon_instrument._internal.ledger.lines import (
    SECTOR,
    Unterminated,
    is_torn,
    is_wide_text,
    row_in,
    split_lines,
    without_bom,
)
from arcaeon_instrument._internal.store import locks
from arcaeon_instrument._internal.store.files import (
    SHARED_FILE,
    AppendFile,
    lines_backward,
    make_folder,
    read_at,
    read_range,
    sync_file,
    sync_folder,
    write_all,
    write_whole,
)
from arcaeon_instrument._internal.store.protocol import Snapshot
from arcaeon_instrument.errors import InvalidTypeError, LedgerWriteError

StrPath = str | os.PathLike[str]


class FileSnapshot:
    """A file of lines as it was when this was made."""

    def __init__(self, fd: int, path: Path) -> None:
        self._fd = fd
        self._tail = b""
        self.size = os.fstat(fd).st_size
        if self.size and read_at(fd, self.size - 1, 1) != b"\n":
            # A row is being written, or one was torn. The next writer replaces a torn row, so this keeps a
            # copy.
            with _between_appends(fd, path):
                self.size = os.fstat(fd).st_size
                tail = next(lines_backward(fd, self.size))
                self._tail = tail if len(tail) <= MAX_ROW_BYTES else b""

    def end_at(self, row_start: int) -> None:
        """Leave out everything from this offset on."""
        self.size, self._tail = min(self.size, row_start), b""

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        end = self.size if end is None else min(end, self.size)
        whole = self.size - len(self._tail)
        yield from read_range(self._fd, start, min(end, whole))
        if end > whole:
            yield self._tail[max(0, start - whole) : end - whole]

    def lines_backward(self) -> Iterator[bytes]:
        yield self._tail
        yield from lines_backward(self._fd, self.size - len(self._tail))


@contextmanager
def snapshot_of(path: Path) -> Iterator[FileSnapshot]:
    """Open a file or a pipe for reading. This creates nothing, so a read-only copy can be checked."""
    with ExitStack() as stack:
        file = stack.enter_context(open(path, "rb"))
        fd = file.fileno()
        mode = os.fstat(fd).st_mode
        if stat.S_ISFIFO(mode):
            import tempfile

            spool = stack.enter_context(tempfile.TemporaryFile())
            spool.writelines(iter(file.read1, b""))
            spool.flush()
            fd = spool.fileno()
        elif not stat.S_ISREG(mode):
            raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
        yield FileSnapshot(fd, path)


@contextmanager
def _between_appends(fd: int, path: Path) -> Iterator[None]:
    """Hold the writers' locks, as far as this reader is allowed to."""
    with ExitStack() as stack:
        # Without the lock, a half-written row reads as a torn tail. That limits the verdict, but does not
        # falsify it.
        with suppress(OSError):
            lock_file = stack.enter_context(open(locks.lock_path(path), "rb"))
            stack.enter_context(locks.holding(lock_file.fileno(), path, shared=True))
        with suppress(OSError):
            stack.enter_context(locks.holding_ledger(fd, path, shared=True))
        yield


def rows_backward(fd: int, size: int, start: int = 0) -> Iterator[Row]:
    """Yield the rows that begin at `start` or later, from the last."""
    for line in lines_backward(fd, size):
        if size - len(line) < start:
            return
        size -= len(line) + 1
        if (row := row_in(line)) is not None:
            yield row


class NotUTF8(LedgerWriteError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is not UTF-8, so nothing was appended; convert it to UTF-8 first")


class Closed(Exception):
    """The ledger's last row says that its generation has ended."""


class ChainFile:
    """A ledger file that is open for appending, with its lock and its newest chain value.

    Bytes that a crash tore are replaced by a `recovered` row. Before that, `keep_torn(digest, fragment)` has
    to store them durably. With `closable`, a `ledger.close` row ends the file.
    """

    def __init__(
        self,
        path: Path,
        keep_torn: Callable[[str, bytes], None],
        *,
        create_mode: int | None = None,
        closable: bool = False,
    ) -> None:
        self.file = AppendFile(path, create_mode=create_mode)
        try:
            self._lock_path = locks.lock_path(path)
            self.lock_fd = locks.open_lock(self._lock_path)
            self.unlock = locks.unlocker(self.lock_fd)
        except BaseException:
            self.file.close()
            raise
        self._keep_torn = keep_torn
        self._closable = closable
        # This writer has seen whole rows up to this offset, with this chain value. They are one tuple, so
        # that an interrupt cannot change one without the other.
        self.tip = (0, GENESIS)

    def is_in_place(self) -> bool:
        """Return whether the paths still lead to the open ledger and to its lock."""
        try:
            has_lock = os.path.samestat(os.fstat(self.lock_fd), os.stat(self._lock_path))
        except OSError as error:
            reraise(error)
            return False
        return has_lock and self.file.size_now() is not None

    def chain_at(self, size: int) -> str:
        """Return the value that the next row links from. `size` is the file's size under the lock."""
        self.file.size = size
        if size != self.tip[0]:
            self._read_tail(size)
        return self.tip[1]

    def append(self, lines: bytes, chain: str) -> None:
        self.file.append(lines)
        self.tip = (self.file.size, chain)

    def set_aside_from(self, row_start: int, size: int) -> None:
        """Treat everything from `row_start` on as torn. Whole calls may be in it, so record a gap too."""
        fd = self.file.fd
        gap = {"op": "gap", "calls": None, "since": None, "until": clock.now(), "reason": "rows_torn"}
        chain = self._last_chain(lines_backward(fd, row_start))
        torn = b"".join(read_range(fd, row_start, size))
        lines, chain = self._kept_aside(torn, chain, gap)
        # The new rows overwrite the old ones before the file is cut, so that a crash in between cannot leave
        # a ledger that is sound but shorter. Each sector is synced on its own, and those of the hole come
        # last, so that the hole shows until the new rows are whole.
        padded = lines.ljust(len(torn), b"\0")
        first_edge = SECTOR - row_start % SECTOR
        edges = [0, *range(first_edge, len(lines) + SECTOR + 1, SECTOR)]
        steps = sorted(pairwise(edges), key=lambda step: 0 in torn[slice(*step)])
        with self.file.path.open("r+b", buffering=0) as file:
            for start, end in (*steps, (edges[-1], len(padded))):
                file.seek(row_start + start)
                write_all(file.fileno(), padded[start:end])
                sync_file(file.fileno())
        self.file.resize(row_start + len(lines))
        self.tip = (self.file.size, chain)

    def close(self) -> None:
        fd, self.lock_fd = self.lock_fd, -1
        if fd >= 0:
            os.close(fd)
        self.file.close()

    def _first_line(self) -> bytes:
        return next(split_lines(read_range(self.file.fd, 0, self.file.size, step=2048)), [b""])[0]

    def _starts_as_utf8(self) -> bool:
        line = self._first_line()
        return isinstance(line, Unterminated) or _is_utf8(line)  # A torn row may end inside a character.

    def _read_tail(self, size: int) -> None:
        """Find the newest chain value, and repair a last line that has no LF."""
        fd = self.file.fd
        if is_wide_text(read_at(fd, 0, 4)) or not (self.tip[0] or self._starts_as_utf8()):
            raise NotUTF8(self.file.path)
        lines = lines_backward(fd, size)
        fragment = next(lines)
        bare = without_bom(fragment)
        torn = is_torn(bare)
        whole = lines if torn else concatenate([fragment], lines)
        chain = self._last_chain(whole)
        if torn:
            naming, chain = self._kept_aside(bare, chain)
            self.file.resize(size - len(bare))
            self.append(naming, chain)
        elif bare:
            self.append(b"\n", chain)
        else:
            self.tip = (size, chain)

    def _last_chain(self, lines: Iterator[bytes]) -> str:
        """Return the chain value of the first of these lines that has one. They run backward."""
        for line in lines:
            if b'"chain"' in line or b"\\u" in line:
                row = row_in(line) or {}
                if isinstance(chain := row.get("chain"), str):
                    if self._closable and row.get("op") == "ledger.close":
                        raise Closed
                    return chain
            if line.rstrip().endswith(b"}") and not _is_utf8(line):
                raise NotUTF8(self.file.path)
        return GENESIS

    def _kept_aside(self, fragment: bytes, chain: str, *more: Row) -> tuple[bytes, str]:
        """Store a torn fragment. Return the rows that take its place, and their chain value."""
        digest = sha256(fragment).hexdigest()
        named = {"digest": f"{RAW_BYTES}:{digest}", "length": len(fragment)}
        lines = b""
        for row in ({"op": "recovered", "reason": "torn_tail", **named}, *more):
            line, chain = seal(chain, canonical.plain_body({**row, "ts": clock.now()}))
            lines += line
        self._keep_torn(digest, fragment)
        return lines, chain


def _is_utf8(line: bytes) -> bool:
    try:
        line.decode()
    except UnicodeDecodeError:
        return False
    return True


class Ledger:
    """An append-only JSON Lines file in which each row commits to all those before it.

    It keeps nothing open, so any number of threads and processes may use one path.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)

    def append(self, record: Mapping[str, Any], *, authority: Mapping[str, Any] | None = None) -> str:
        """Add a row, with `ts` if it has none. Return its chain value once the row is on disk."""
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
        except BaseException as error:
            unwind(error)
            if isinstance(error, OSError) and not is_interrupt(error):
                raise LedgerWriteError(f"nothing was appended to {self.path}: {error}") from error
            raise
        return chain

    def verify(self, *, strict: bool = False) -> VerifyResult:
        """Check the chain, as `verify_file` does."""
        return verify_file(self.path, strict=strict)

    def head(self) -> Head:
        """Return the newest chain value and the number of rows, with the verdict on those same rows."""
        try:
            with snapshot_of(self.path) as snapshot:
                return head_of(snapshot)
        except FileNotFoundError:
            return Head(GENESIS, 0, clock.now_to_the_second())
        except OSError as error:
            reraise(error)
            return Head(GENESIS, 0, clock.now_to_the_second(), False, unreadable(error).first_break)

    def __iter__(self) -> Iterator[Row]:
        """Yield the rows, each with its `chain`, whether or not they verify."""
        if self.path.exists():
            with snapshot_of(self.path) as snapshot:
                yield from ChainWalk(snapshot.chunks)

    def _try_append(self, body: bytes) -> str | None:
        """Return the new chain value, or None if the file was replaced while this waited for its lock."""
        make_folder(self.path.absolute().parent)
        is_signed = self.path.with_suffix(".checkpoints").exists()
        with (
            closing(
                ChainFile(self.path, self._keep_torn, create_mode=SHARED_FILE, closable=is_signed)
            ) as ledger,
            locks.holding(ledger.lock_fd, self.path),
            locks.holding_ledger(ledger.file.fd, self.path),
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
    """Walk through a ledger, and return its head."""
    walk = ChainWalk(snapshot.chunks)
    walk.finish()
    return walk.head()


def verify_file(path: StrPath, *, strict: bool = False) -> VerifyResult:
    """Check a ledger's chain. `strict` counts unchained rows, declared breaks and a torn tail as breaks."""
    try:
        with snapshot_of(Path(path)) as snapshot:
            return ChainWalk(snapshot.chunks, strict=strict).finish()
    except OSError as error:
        reraise(error)
        return unreadable(error)


def declare_break(
    path: StrPath,
    orphan_line: int,
    why: str,
    *,
    resume_prev: str | None = None,
    authority: Mapping[str, Any] | None = None,
) -> Row:
    """Append a row that explains a broken line. The ledger then verifies within a scope, never in full."""
    with snapshot_of(Path(path)) as snapshot:
        record = declaration_for(snapshot.chunks, orphan_line, why, resume_prev).as_record()
    return {**record, "chain": Ledger(path).append(record, authority=authority)}
