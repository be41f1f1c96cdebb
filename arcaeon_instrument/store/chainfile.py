"""A ledger file that is open for appending: its lock, its newest chain value, and its torn tail."""

import os
from collections.abc import Callable, Iterator
from hashlib import sha256
from itertools import chain as concatenate
from itertools import pairwise
from pathlib import Path

from arcaeon_instrument.errors import LedgerWriteError
from arcaeon_instrument.ledger import canonical, clock
from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.chain import GENESIS, seal
from arcaeon_instrument.ledger.digests import RAW_BYTES
from arcaeon_instrument.ledger.lines import (
    SECTOR,
    Unterminated,
    is_torn,
    is_wide_text,
    row_in,
    split_lines,
    without_bom,
)
from arcaeon_instrument.store import locks
from arcaeon_instrument.store.files import (
    AppendFile,
    lines_backward,
    read_at,
    read_range,
    sync_file,
    write_all,
)


class NotUTF8(LedgerWriteError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is not UTF-8, so nothing was appended; convert it to UTF-8 first")


class Closed(Exception):
    """The generation has ended."""


class ChainFile:
    """`keep_torn(digest, fragment)` stores torn bytes durably before they are cut off."""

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
        except BaseException:
            self.file.close()
            raise
        self._keep_torn = keep_torn
        self._closable = closable
        # How far this writer has seen whole rows, and their chain: one value, which no interrupt can part.
        self.tip = (0, GENESIS)

    def is_in_place(self) -> bool:
        """Whether the paths still lead to the open ledger and its lock."""
        try:
            has_lock = os.path.samestat(os.fstat(self.lock_fd), os.stat(self._lock_path))
        except OSError:
            return False
        return has_lock and self.file.size_now() is not None

    def chain_at(self, size: int) -> str:
        """The value that the next row links from, given the file's size under the lock."""
        self.file.size = size
        if size != self.tip[0]:
            self._read_tail(size)
        return self.tip[1]

    def append(self, lines: bytes, chain: str) -> None:
        self.file.append(lines)
        self.tip = (self.file.size, chain)

    def set_aside_from(self, row_start: int, size: int) -> None:
        """Treat all from there on as a torn tail. Whole calls may be in it, which makes it a gap too."""
        fd = self.file.fd
        gap = {"op": "gap", "calls": None, "since": None, "until": clock.now(), "reason": "rows_torn"}
        chain = self._last_chain(lines_backward(fd, row_start))
        torn = b"".join(read_range(fd, row_start, size))
        lines, chain = self._kept_aside(torn, chain, gap)
        # Over the old rows, and only then cut: a crash in between must not leave a sound, shorter ledger.
        # A sector at a time, and the hole's last, so that it shows until the new rows are whole.
        padded, first = lines.ljust(len(torn), b"\0"), SECTOR - row_start % SECTOR
        edges = [0, *range(first, len(lines) + SECTOR + 1, SECTOR)]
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
        return isinstance(line, Unterminated) or _is_utf8(line)  # a torn row may end inside a character

    def _read_tail(self, size: int) -> None:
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
        """Gives the rows that take its place, and their chain."""
        digest = sha256(fragment).hexdigest()
        named = {"digest": f"{RAW_BYTES}:{digest}", "length": len(fragment)}
        lines = b""
        for row in ({"op": "recovered", "reason": "torn_tail", **named}, *more):
            line, chain = seal(chain, canonical.plain_body({**row, "ts": clock.now()}))
            lines += line
        self._keep_torn(digest, fragment)
        return lines, chain


def rows_backward(fd: int, size: int, start: int = 0) -> Iterator[Row]:
    """Those that begin at `start` or later."""
    for line in lines_backward(fd, size):
        if size - len(line) < start:
            return
        size -= len(line) + 1
        if (row := row_in(line)) is not None:
            yield row


def _is_utf8(line: bytes) -> bool:
    try:
        line.decode()
    except UnicodeDecodeError:
        return False
    return True
