"""Small files that are written whole, and the locks that show which processes are alive."""

import os
import time
from contextlib import suppress
from pathlib import Path

from arcaeon_instrument.forks import reset_after_fork
from arcaeon_instrument.store import locks
from arcaeon_instrument.store.files import (
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    SHARED_FILE,
    SHARED_FOLDER,
    make_folder,
    write_whole,
)
from arcaeon_instrument.store.protocol import WouldBlock

_SECONDS_TO_TAKE_A_LOCK = 3600


class FolderShelf:
    def __init__(self, folder: Path, *, private: bool = False) -> None:
        self._folder, self._private = folder, private

    def names(self) -> list[str]:
        return sorted(os.listdir(self._folder)) if os.path.isdir(self._folder) else []

    def read(self, name: str) -> bytes | None:
        path = self._folder / name
        return path.read_bytes() if os.path.isfile(path) else None

    def write(self, name: str, data: bytes) -> None:
        make_folder(self._folder, PRIVATE_FOLDER if self._private else SHARED_FOLDER)
        write_whole(self._folder / name, data, PRIVATE_FILE if self._private else SHARED_FILE)


class Owners:
    """A process that starts runs holds one lock for as long as it lives."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: list[tuple[str, int]] = []
        reset_after_fork(self)

    def after_fork(self) -> None:
        """The parent's lock must go with the parent."""
        held, self._held = self._held, []
        for _, fd in held:
            os.close(fd)

    def own(self) -> tuple[str, int]:
        """This process's name, and the descriptor of its lock."""
        if not (self._held and (self._folder / self._held[-1][0]).exists()):
            make_folder(self._folder, PRIVATE_FOLDER)
            path = self._folder / os.urandom(16).hex()
            locks.acquire(fd := locks.open_lock(path), path)
            self._held.append((path.name, fd))
        return self._held[-1]

    def is_gone(self, owner: str) -> bool:
        if not owner.isalnum():
            return False
        try:
            with (self._folder / owner).open("rb") as file:
                locks.acquire(file.fileno(), self._folder, wait=False)
                locks.release(file.fileno())
        except WouldBlock:
            return False
        except FileNotFoundError:
            pass
        return True

    def tidy(self) -> None:
        for name in FolderShelf(self._folder).names():
            with suppress(OSError):
                path = self._folder / name
                if time.time() - path.stat().st_mtime > _SECONDS_TO_TAKE_A_LOCK and self.is_gone(name):
                    path.unlink()


_owners: dict[Path, Owners] = {}


def owners_in(folder: Path) -> Owners:
    return _owners.get(folder) or _owners.setdefault(folder, Owners(folder))
