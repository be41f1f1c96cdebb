"""Small files that are written whole, and the locks that show which processes are alive."""

import os
from contextlib import suppress
from pathlib import Path

from arcaeon_instrument.forks import reset_after_fork
from arcaeon_instrument.store import locks
from arcaeon_instrument.store.files import (
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    SHARED_FILE,
    SHARED_FOLDER,
    is_file,
    make_folder,
    names_in,
    read_whole,
    sync_file,
    sync_folder,
    write_whole,
)
from arcaeon_instrument.store.layout import Layout
from arcaeon_instrument.store.protocol import ShelfName, WouldBlock


class FolderShelf:
    def __init__(self, folder: Path, *, private: bool = False) -> None:
        self._folder, self._private = folder, private

    def names(self) -> list[str]:
        return names_in(self._folder)

    def read(self, name: str) -> bytes | None:
        path = self._folder / name
        return read_whole(path) if is_file(path) else None

    def write(self, name: str, data: bytes) -> None:
        if self._private:
            for folder in reversed(
                self._folder.parents[:2] if self._folder.parent.name == "spool" else self._folder.parents[:1]
            ):
                make_folder(folder, PRIVATE_FOLDER)
        make_folder(self._folder, PRIVATE_FOLDER if self._private else SHARED_FOLDER)
        write_whole(self._folder / name, data, PRIVATE_FILE if self._private else SHARED_FILE)

    def remove(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)
        sync_folder(self._folder)


def shelf_in(layout: Layout, which: ShelfName) -> FolderShelf:
    if shared := {"days": layout.root / "days", "openings": layout.ledgers / "days"}.get(which):
        return FolderShelf(shared)
    return FolderShelf(
        (layout.private if which in ("spool", "access") else layout.spool) / which, private=True
    )


class Owners:
    """A process that starts runs holds one lock for as long as it lives."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: tuple[str, int] | None = None
        reset_after_fork(self)

    def after_fork(self) -> None:
        """A child gets a name of its own. It keeps the parent's lock, as it may carry a run on."""
        self._held = None

    def own(self) -> tuple[str, int]:
        """This process's name, and the descriptor of its lock."""
        if not (self._held and (self._folder / self._held[0]).exists()):
            make_folder(self._folder, PRIVATE_FOLDER)
            path = self._folder / os.urandom(16).hex()
            fd = os.open(path, os.O_RDWR | os.O_CREAT, PRIVATE_FILE)
            locks.acquire(fd, path)
            os.write(fd, b"\n")  # only now does a free lock mean that its owner is gone
            sync_file(fd)
            sync_folder(self._folder)
            self._held = (path.name, fd)
        return self._held

    def gone(self) -> set[str]:
        """An owner whose file is missing is not known to be gone."""
        free = set()
        for name in FolderShelf(self._folder).names():
            with suppress(OSError, WouldBlock), (self._folder / name).open("rb") as file:
                if os.fstat(file.fileno()).st_size:
                    locks.acquire(file.fileno(), self._folder, wait=False)
                    locks.release(file.fileno())
                    free.add(name)
        return free

    def forget(self, owners: set[str]) -> None:
        for name in owners:
            (self._folder / name).unlink(missing_ok=True)


_owners: dict[Path, Owners] = {}


def owners_in(folder: Path) -> Owners:
    return _owners.get(folder) or _owners.setdefault(folder, Owners(folder))
