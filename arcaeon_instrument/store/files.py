"""File operations that hold through a crash."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.canonical import MAX_ROW_BYTES
from arcaeon_instrument.store.sizes import OpenFile

BINARY = getattr(os, "O_BINARY", 0)
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
SHARED_FILE, SHARED_FOLDER = 0o666, 0o777  # before the umask
CHUNK = 1 << 16  # the allocator gives larger ones back to the system, and takes fresh pages each time
MAX_WHOLE_BYTES = 1 << 30  # a day file of some eight million runs
_NOT_THERE = (FileNotFoundError, NotADirectoryError, PermissionError)  # a reader may be shut out of private/


def sync_file(fd: int) -> None:
    if sys.platform == "linux":
        os.fdatasync(fd)
    elif sys.platform == "darwin":
        import fcntl

        fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # there, fsync leaves the data in the drive's cache
    else:
        os.fsync(fd)


def sync_folder(folder: Path) -> None:
    """Make a new name in `folder` last. Windows neither needs nor allows it."""
    if sys.platform != "win32":
        fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def is_file(path: Path) -> bool:
    """Unlike `os.path.isfile`, this does not take an I/O error for absence."""
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except _NOT_THERE:
        return False


def read_whole(path: Path) -> bytes:
    if path.stat().st_size > MAX_WHOLE_BYTES:
        raise InvalidInputError(f"{path} is larger than {MAX_WHOLE_BYTES >> 30} GiB")
    return path.read_bytes()


def names_in(folder: Path) -> list[str]:
    """Unlike `glob`, this does not take an I/O error for an empty folder."""
    try:
        return sorted(os.listdir(folder))
    except _NOT_THERE:
        return []


def make_folder(folder: Path, mode: int = SHARED_FOLDER) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(mode, exist_ok=True)
        sync_folder(folder.parent)


def write_all(fd: int, data: bytes) -> None:
    written = os.write(fd, data)
    while written < len(data):
        written += os.write(fd, memoryview(data)[written:])


def write_whole(path: Path, data: bytes, mode: int) -> None:
    """Afterwards `path` holds all of `data`, or is as it was."""
    draft = path.with_name(f".{os.urandom(8).hex()}.draft")
    try:
        fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL | BINARY, mode)
        try:
            write_all(fd, data)
            sync_file(fd)
        finally:
            os.close(fd)
        os.replace(draft, path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    sync_folder(path.parent)


def read_at(fd: int, offset: int, length: int) -> bytes:
    if sys.platform == "win32":
        os.lseek(fd, offset, os.SEEK_SET)
        return os.read(fd, length)
    return os.pread(fd, length, offset)


def read_range(fd: int, start: int, end: int, *, step: int = CHUNK) -> Iterator[bytes]:
    while start < end and (chunk := read_at(fd, start, min(step, end - start))):
        start += len(chunk)
        yield chunk


def lines_backward(fd: int, end: int) -> Iterator[bytes]:
    """First what follows the last LF, then each line before. An overlong one is cut, but stays overlong."""
    pieces: list[bytes] = []
    held, step = 0, 2048
    while end:
        start = max(0, end - step)
        *earlier, last = read_at(fd, start, end - start).split(b"\n")
        if held <= MAX_ROW_BYTES:
            pieces.append(last)
            held += len(last)
        if earlier:
            yield b"".join(reversed(pieces))
            yield from reversed(earlier[1:])
            pieces, held = [earlier[0]], len(earlier[0])
        end, step = start, min(step * 4, CHUNK)
    yield b"".join(reversed(pieces))


class AppendFile(OpenFile):
    """An open file that only grows. Whoever changes it holds the ledger's lock."""

    def __init__(self, path: Path, *, create_mode: int | None = None) -> None:
        flags = os.O_RDWR | os.O_APPEND | BINARY | (0 if create_mode is None else os.O_CREAT)
        super().__init__(path, os.open(path, flags, create_mode or 0))
        self.size = self._synced = self.opened.st_size
        self._sync_failed = False

    def append(self, data: bytes) -> None:
        size = self.size
        try:
            if (written := os.write(self.fd, data)) < len(data):
                write_all(self.fd, data[written:])
        except BaseException:
            self.roll_back(size)
            raise
        self.size = size + len(data)

    def roll_back(self, size: int) -> None:
        """If this fails too, the next writer finds a torn tail and sets it aside."""
        with suppress(OSError):
            self.resize(size)

    def resize(self, size: int) -> None:
        os.ftruncate(self.fd, size)
        self.size = size
        self._synced = min(self._synced, size)

    def start_sync(self) -> None:
        """Have Linux start on the unsynced bytes now, so that they travel while another file is synced."""
        if sys.platform == "linux" and (unsynced := self.size - self._synced) > 0 and not self._sync_failed:
            os.posix_fadvise(self.fd, self._synced, unsynced, os.POSIX_FADV_DONTNEED)

    def sync(self) -> None:
        size = self.size
        try:
            if self._sync_failed:
                self._write_again(self._synced, size)
            sync_file(self.fd)
        except OSError:
            self._sync_failed = True
            raise
        self._synced, self._sync_failed = size, False

    def _write_again(self, start: int, end: int) -> None:
        """A failed sync marks its pages clean, so the next one would succeed without writing them."""
        with suppress(FileNotFoundError), open(self.path, "r+b") as again:
            if os.path.samestat(os.fstat(again.fileno()), self.opened):
                again.seek(start)
                again.writelines(read_range(self.fd, start, end))

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)
