"""An open file's size, and whether it is still the one to write to. Every append asks this."""

import os
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

# It can only say yes. Any other answer, as from a sandbox that forbids it, is left to `stat`.
statx: Callable[..., int] | None = None
if sys.platform == "linux":
    with suppress(ImportError, OSError, AttributeError):
        import ctypes

        statx = ctypes.CDLL(None).statx

_CURRENT_FOLDER, _EMPTY_PATH = -100, 0x1000  # AT_FDCWD and AT_EMPTY_PATH
_WANTED = 0x304  # STATX_NLINK | STATX_INO | STATX_SIZE
# Of `struct statx`, which is the same on every processor: mask, links, inode, size, and the device in two.
_FIELDS = struct.Struct("=I12xI12xQQ88xII").unpack_from
_STATX_BYTES = 256


class OpenFile:
    """One thread at a time may ask.

    Once a file's times have been read, Linux gives its next write a fresh one. That moves the time of other
    files on as well, so a journal's sync would also write an inode. `statx` can leave the times out.
    """

    def __init__(self, path: Path, fd: int) -> None:
        self.path, self.fd = path, fd
        self._name = os.fsencode(path)
        self.opened = opened = os.fstat(fd)
        self._statx = statx
        if statx:
            self._found = ctypes.create_string_buffer(_STATX_BYTES)
            self._identity = (opened.st_ino, os.major(opened.st_dev), os.minor(opened.st_dev))

    def size_now(self) -> int | None:
        """None if the path no longer leads to this file."""
        if self._statx and not self._statx(_CURRENT_FOLDER, self._name, 0, _WANTED, self._found):
            given, _, inode, size, major, minor = _FIELDS(self._found)
            if given & _WANTED == _WANTED and (inode, major, minor) == self._identity:
                return size  # type: ignore[no-any-return]
        try:
            found = os.stat(self._name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return found.st_size if os.path.samestat(found, self.opened) else None

    def size_if_kept(self) -> int | None:
        """None if the file was deleted or replaced. Cheaper than `size_now`, but blind to a move."""
        if self._statx and not self._statx(self.fd, b"", _EMPTY_PATH, _WANTED, self._found):
            given, links, _, size, _, _ = _FIELDS(self._found)
            if given & _WANTED == _WANTED and links:
                return size  # type: ignore[no-any-return]
        found = os.fstat(self.fd)
        return found.st_size if found.st_nlink else None
