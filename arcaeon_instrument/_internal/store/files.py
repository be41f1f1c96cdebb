"""File operations that hold through a crash, and that never take an I/O error for absence.

The functions write and read whole files and parts of files. `AppendFile` is a file that a writer keeps open.
"""

import errno
import os
import stat
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from arcaeon_instrument._internal.interrupts import suppress
from arcaeon_instrument._internal.ledger.canonical import MAX_ROW_BYTES
from arcaeon_instrument.errors import InvalidInputError

BINARY = getattr(os, "O_BINARY", 0)
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
SHARED_FILE, SHARED_FOLDER = 0o666, 0o777  # The umask narrows these.
CHUNK = 1 << 16  # Larger chunks are slower, because the allocator takes fresh pages for each one.
MAX_WHOLE_BYTES = 1 << 30  # This allows for a day seal of some eight million runs.
# A reader may have no access to private/.
_NOT_THERE = (FileNotFoundError, NotADirectoryError, PermissionError)


# Once a file's times have been read, Linux gives the next write to it a finer timestamp. That advances the
# timestamps of other files too, so each sync of the journal would also write an inode. Unlike `stat`, `statx`
# can leave the times out. It saves about a sixth of a durable call.
statx: Callable[..., int] | None = None
if sys.platform == "linux":
    with suppress(ImportError, OSError, AttributeError):
        import ctypes

        statx = ctypes.CDLL(None).statx

_private_folders: dict[Path, Path] = {}  # The key is the folder of a store that root has opened.

_AT_FDCWD = -100
_AT_EMPTY_PATH = 0x1000
_STATX_WANTED = 0x304  # This is STATX_NLINK | STATX_INO | STATX_SIZE.
_STATX_BYTES = 256
# This reads the mask, links, inode, size and device of a `struct statx`, which is the same on every
# processor.
_statx_fields = struct.Struct("=I12xI12xQQ88xII").unpack_from


def sync_file(fd: int) -> None:
    """Return once a file's data is on disk."""
    if sys.platform == "linux":
        os.fdatasync(fd)
    elif sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # On macOS, fsync leaves the data in the drive's cache.
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                raise
            os.fsync(fd)  # Some network volumes offer nothing stronger.
    else:
        os.fsync(fd)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder durable. Windows neither needs nor allows this."""
    if sys.platform != "win32":
        fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def is_file(path: Path) -> bool:
    """Return whether this is a regular file. Unlike `os.path.isfile`, raise on an I/O error."""
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except _NOT_THERE:
        return False


def read_whole(path: Path) -> bytes:
    """Return a file's bytes. Refuse a file that is too large to hold in memory."""
    if path.stat().st_size > MAX_WHOLE_BYTES:
        raise InvalidInputError(f"{path} is larger than {MAX_WHOLE_BYTES >> 30} GiB")
    return path.read_bytes()


def names_in(folder: Path) -> list[str]:
    """Return the sorted names in a folder, or none if it is absent. Unlike `glob`, raise on an I/O error."""
    try:
        return sorted(os.listdir(folder))
    except _NOT_THERE:
        return []


def most_descriptors() -> int:
    """Return how many files this process may have open."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return limit if limit > 0 else sys.maxsize


def keep_owner(store: Path, private: Path) -> None:
    """Have whatever root creates in this store belong to the store's owner, who could not use it otherwise.

    The owner is that of the folder `private` or, until there is one, that of the store's own folder.
    """
    if _is_root():
        _private_folders[store] = private


def give_to_owner(path: Path) -> None:
    """If root has just created this file or folder in another user's store, give it to that user."""
    if not (_private_folders and _is_root()):
        return
    store = next((each for each in path.parents if each in _private_folders), None)
    if store is None:
        return
    private = _private_folders[store]
    owner = os.stat(private if path != private and private.exists() else store)
    if owner.st_uid == 0:
        return
    # The owner can put links in the store. These checks keep root from giving away what a link leads to.
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        if path.parent == store or os.fstat(folder).st_uid == owner.st_uid:
            _give_entry(folder, path.name, owner)
    finally:
        os.close(folder)


def _give_entry(folder: int, name: str, owner: os.stat_result) -> None:
    found = os.stat(name, dir_fd=folder, follow_symlinks=False)
    is_plain = stat.S_ISDIR(found.st_mode) or (stat.S_ISREG(found.st_mode) and found.st_nlink == 1)
    if found.st_uid == 0 and is_plain:
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        try:
            if os.path.samestat(os.fstat(fd), found):
                with suppress(PermissionError):  # A container may have taken this right away from root.
                    os.fchown(fd, owner.st_uid, owner.st_gid)
        finally:
            os.close(fd)


def _is_root() -> bool:
    return hasattr(os, "geteuid") and os.geteuid() == 0


def open_or_create(path: Path, flags: int, mode: int) -> int:
    """Open a file, and create it if it is missing. Every file of a store is created here."""
    fd = os.open(path, flags | os.O_CREAT | BINARY, mode)
    try:
        give_to_owner(path)
    except BaseException:
        os.close(fd)
        raise
    return fd


def touch(path: Path, mode: int) -> None:
    """Create an empty file if there is none."""
    os.close(open_or_create(path, os.O_RDONLY, mode))


def make_folder(folder: Path, mode: int = SHARED_FOLDER) -> None:
    """Create a folder and its missing parents, durably. Only the folder itself gets `mode`."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(mode, exist_ok=True)
        give_to_owner(folder)
        sync_folder(folder.parent)


def write_all(fd: int, data: bytes) -> None:
    written = os.write(fd, data)
    while written < len(data):
        written += os.write(fd, memoryview(data)[written:])


def write_whole(path: Path, data: bytes, mode: int) -> None:
    """Replace a file durably. After a failure or a crash, it holds all of `data` or is as it was."""
    draft = path.with_name(f".{os.urandom(8).hex()}.draft")
    try:
        fd = open_or_create(draft, os.O_WRONLY | os.O_EXCL, mode)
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
    """Yield the bytes from `start` to `end` in chunks, or fewer if the file is shorter."""
    while start < end and (chunk := read_at(fd, start, min(step, end - start))):
        start += len(chunk)
        yield chunk


def lines_backward(fd: int, end: int) -> Iterator[bytes]:
    """Yield whatever follows the last LF before `end`, and then each line from the last.

    To bound memory, a line that is longer than a row may be is cut. What is left of it is still too long.
    """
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


class AppendFile:
    """An open file that only grows. Whoever changes it must hold the ledger's lock.

    `size` is the size that this writer last saw. One thread at a time may append or ask for the current size.
    """

    def __init__(self, path: Path, *, create_mode: int | None = None) -> None:
        flags = os.O_RDWR | os.O_APPEND | BINARY
        self.path = path
        self.fd = os.open(path, flags) if create_mode is None else open_or_create(path, flags, create_mode)
        self._name = os.fsencode(path)
        self._opened = opened = os.fstat(self.fd)
        self.size = self._synced = opened.st_size
        self._sync_failed = False
        self._statx = statx
        if statx:
            self._found = ctypes.create_string_buffer(_STATX_BYTES)
            self._identity = (opened.st_ino, os.major(opened.st_dev), os.minor(opened.st_dev))

    def size_now(self) -> int | None:
        """Return the file's current size, or None if its path no longer leads to it."""
        # `statx` is trusted only if it confirms the same file. A sandbox may forbid it, and then `stat`
        # decides.
        if self._statx and not self._statx(_AT_FDCWD, self._name, 0, _STATX_WANTED, self._found):
            given, _, inode, size, major, minor = _statx_fields(self._found)
            if given & _STATX_WANTED == _STATX_WANTED and (inode, major, minor) == self._identity:
                return size  # type: ignore[no-any-return]
        try:
            found = os.stat(self._name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return found.st_size if os.path.samestat(found, self._opened) else None

    def size_if_kept(self) -> int | None:
        """Return the file's current size, or None if it was deleted or replaced.

        This is faster than `size_now`, but it does not notice that the file was moved.
        """
        if self._statx and not self._statx(self.fd, b"", _AT_EMPTY_PATH, _STATX_WANTED, self._found):
            given, links, _, size, _, _ = _statx_fields(self._found)
            if given & _STATX_WANTED == _STATX_WANTED and links:
                return size  # type: ignore[no-any-return]
        found = os.fstat(self.fd)
        return found.st_size if found.st_nlink else None

    def append(self, data: bytes) -> None:
        """Write all of `data` at the end, or none of it."""
        size = self.size
        try:
            if (written := os.write(self.fd, data)) < len(data):
                write_all(self.fd, data[written:])
        except BaseException:
            self.roll_back(size)
            raise
        self.size = size + len(data)

    def roll_back(self, size: int) -> None:
        """Cut the file back to `size`. If that fails, the next writer finds a torn tail and sets it aside."""
        with suppress(OSError):
            self.resize(size)

    def resize(self, size: int) -> None:
        os.ftruncate(self.fd, size)
        self.size = size
        self._synced = min(self._synced, size)

    def start_sync(self) -> None:
        """Have Linux start writing the unsynced bytes, so that this overlaps with another file's sync."""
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
        """Write these bytes again after a failed sync.

        The failure marked their pages as clean, so the next sync would succeed without writing them.
        """
        with suppress(FileNotFoundError), open(self.path, "r+b") as again:
            if os.path.samestat(os.fstat(again.fileno()), self._opened):
                again.seek(start)
                again.writelines(read_range(self.fd, start, end))

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)
