"""The roles of a store, on a folder.

`FolderStore` mostly passes each request on to the module that does the work. This module also has the small
parts that need no module of their own: key-value data, checkpoint files, run owners, and filling a new
folder.
"""

import errno
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.forks import cached_property, reset_after_fork
from arcaeon_instrument._internal.interrupts import suppress
from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.encryption import ContentKey
from arcaeon_instrument._internal.ledger.entries import Place
from arcaeon_instrument._internal.ledger.lines import (
    CheckpointRecord,
    is_holed_record,
    newest_signed,
    parse_record,
)
from arcaeon_instrument._internal.ledger.names import LedgerName, with_predecessors
from arcaeon_instrument._internal.store import locks
from arcaeon_instrument._internal.store.files import (
    CHUNK,
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    SHARED_FILE,
    AppendFile,
    is_file,
    lines_backward,
    make_folder,
    names_in,
    open_or_create,
    read_whole,
    sync_file,
    sync_folder,
    write_whole,
)
from arcaeon_instrument._internal.store.folder import content, keyring, recovery
from arcaeon_instrument._internal.store.folder.layout import Layout
from arcaeon_instrument._internal.store.folder.writer import FolderWriter
from arcaeon_instrument._internal.store.keyring import EncryptedInbox, expected_public_keys, find_content_keys
from arcaeon_instrument._internal.store.ledger_file import snapshot_of
from arcaeon_instrument._internal.store.protocol import (
    CheckpointLog,
    Content,
    Copy,
    Identity,
    Inbox,
    Index,
    Keyring,
    KeyValueStore,
    RunOwners,
    Snapshot,
    Store,
    StoredLine,
    Writer,
)
from arcaeon_instrument._internal.store.rules import (
    DATE,
    LOCAL_COLLECTIONS,
    SEAL_NAMES,
    SIGNING_KEY_VARIABLE,
    SUBJECT_KEY_VARIABLE,
    checked_collection,
    find_key,
    is_collection,
)
from arcaeon_instrument.errors import InvalidInputError

if TYPE_CHECKING:
    from arcaeon_instrument._internal.store.folder.inbox import FolderInbox


# A copy does not fill a larger gap in a day's content, which can only be a false offset.
_LARGEST_GAP = 64 << 30


def store_around(ledger: Path) -> tuple[Store, LedgerName] | None:
    """Return the store and the name of the ledger at this path, if the path has the form of one."""
    path = ledger.absolute()
    name = LedgerName.parse(path.stem)
    if name and path.suffix == ".jsonl" and path.parent.name == "ledgers":
        return FolderStore(path.parent.parent), name
    return None


class FolderStore:
    """A store in a folder. Its methods are described in `store.protocol`, and grouped here by role."""

    makes_keys = True

    def __init__(self, root: Path, *, is_only_a_keyring: bool = False) -> None:
        root = Path(os.path.realpath(root))  # The process may change its directory later.
        self._layout = Layout(root, keyring=root if is_only_a_keyring else None)
        self.location = self.address = os.fspath(self._layout.root)
        self._keyring = keyring.FolderKeyring(self._layout)

    # StoreReader

    def ledgers(self) -> list[LedgerName]:
        # Markers are read first. Each is written after its ledger, so a new ledger is never seen as missing.
        marked = self._layout.marked()
        listed = self._layout.listed()
        return with_predecessors(marked + listed)

    def newest(self, namespace: str) -> LedgerName | None:
        return self._layout.newest(namespace)

    def snapshot(self, name: LedgerName) -> AbstractContextManager[Snapshot]:
        return snapshot_of(self._layout.ledger(name))

    def checkpoints(self, name: LedgerName) -> AbstractContextManager[Snapshot]:
        return snapshot_of(self._layout.checkpoints(name))

    def content(self, namespace: str) -> AbstractContextManager[Content | None]:
        if os.access(self._layout.private, os.R_OK):
            return closing(content.DayFiles(self._layout, namespace))
        return nullcontext()

    def content_days(self, namespace: str) -> list[str]:
        return [path.stem for path in self._layout.days(namespace)]

    def keyring(self) -> Keyring:
        return self._keyring

    def content_keys(self) -> list[ContentKey]:
        return find_content_keys(self._layout.content_key)

    def subject_key(self) -> bytes | None:
        return self._layout.subject_key()

    def unrecognised(self) -> list[str]:
        return self._layout.unrecognised()

    def index_fault(self, name: LedgerName) -> str | None:
        return None  # A folder's index is a cache, which is built again if anything has touched it.

    def needs_recovery(self, name: LedgerName) -> bool:
        return recovery.needs_recovery(self._layout, name)

    def intact_part(self, name: LedgerName) -> AbstractContextManager[Snapshot]:
        return recovery.intact_part(self._layout, name)

    # StoreWriter

    def check_spelling(self, namespace: str) -> None:
        with suppress(OSError):  # The first write reports a folder that cannot be used.
            self._layout.newest(namespace)

    def check_writable(self, namespace: str, *, try_a_write: bool) -> None:
        layout = self._layout
        needed = [layout.ledgers, layout.private, layout.lock, layout.day(namespace, clock.now()[:10])]
        for path in needed:
            _require_access(path)
        name = layout.newest(namespace) or LedgerName(namespace)
        for path in (layout.ledger(name), locks.lock_path(layout.ledger(LedgerName(namespace)))):
            _require_access(path)
        layout.check_subject_key()
        _require_access(layout.keys_of_day(namespace, clock.now()[:10]))
        keyring.check_public_key(layout)
        folder = _require_access(layout.private)
        with forks.postponed():
            import shutil
            import tempfile
        if not shutil.disk_usage(folder).free and not try_a_write:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), os.fspath(folder))
        if try_a_write:
            with tempfile.TemporaryFile(buffering=0, dir=folder, prefix=".") as file:
                file.write(os.urandom(4096))
                sync_file(file.fileno())

    def require_original(self) -> None:
        if not self._layout.has_identity():
            raise InvalidInputError(
                f"{self.location} has no private/store.json; run this where the agent writes"
            )

    def writer(self, namespace: str) -> Writer:
        return FolderWriter(self._layout, namespace)

    def newest_sizes(self, namespaces: Collection[str]) -> dict[LedgerName, int]:
        return self._layout.newest_sizes(namespaces)

    @contextmanager
    def signing(self, name: LedgerName) -> Iterator[CheckpointLog]:
        path = self._layout.checkpoints(name)
        with locks.locked(path.with_name(f"{path.name}.lock")), closing(AppendFile(path)) as file:
            yield CheckpointFile(file)

    def sealing(self) -> AbstractContextManager[None]:
        if not (self._layout.private.is_dir() or self.ledgers()):
            self._layout.make_folders()  # A store may get its content key before its first call.
        return locks.locked(self._layout.private / "seal.lock")

    @contextmanager
    def inbox(self) -> Iterator[Inbox]:
        with self._inbox.locked() as inbox:
            yield EncryptedInbox(inbox, self._layout.inbox_keys)

    def owners(self) -> RunOwners:
        if not self._layout.private.is_dir():
            self._layout.make_folders()
        folder = self._layout.owners
        return _owners.get(folder) or _owners.setdefault(folder, OwnerLocks(folder))

    @cached_property
    def _inbox(self) -> "FolderInbox":
        with forks.postponed():  # The import is late because most programs never need SQLite.
            from arcaeon_instrument._internal.store.folder.inbox import FolderInbox

        return FolderInbox(self._layout)

    # StoreKeys

    def check_keys(self) -> None:
        expected_public_keys()
        for variable in (SIGNING_KEY_VARIABLE, SUBJECT_KEY_VARIABLE):
            find_key(variable, None)

    def signing_seed(self, *, create: bool = False) -> bytes | None:
        return self._layout.signing_seed(create=create)

    # StoreKeyValues

    def key_values(self, collection: str) -> KeyValueStore:
        return FolderKeyValues(self._layout.collection(checked_collection(collection)), self._layout.private)

    # StoreSearch

    def index(self, names: list[LedgerName]) -> AbstractContextManager[Index]:
        with forks.postponed():
            from arcaeon_instrument._internal.store.folder.index import index_of

        return index_of(self._layout, names)

    def tree_cache(self, name: LedgerName, *, create: bool = False) -> Path:
        if create:
            self._layout.make_cache()
        return self._layout.tree_cache(name)

    # StoreAdmin

    def identity(self) -> Identity:
        return self._layout.saved_identity()

    def stored_lines(self, namespace: str, days: Collection[str] | None = None) -> Iterator[StoredLine]:
        return content.stored_lines(self._layout, namespace, days)

    def erase(self, namespace: str, places: Sequence[Place], days: Collection[str]) -> None:
        content.erase(self._layout, namespace, places, days)
        self._inbox.forget_removed()

    def erase_leftovers(self, marks: Collection[bytes]) -> None:
        content.erase_journals(self._layout)
        content.erase_fragments(self._layout, [mark.strip(b'"') for mark in marks])
        self._inbox.forget_removed()

    def remove_through(self, last: LedgerName, *, unsure_from: str | None) -> None:
        keyring.name_subjects(self._layout, last.namespace, partial(self.stored_lines, last.namespace))
        content.remove_through(self._layout, last, unsure_from)

    def skip_past(self, lost: LedgerName) -> None:
        with locks.locked(self._layout.lock):
            newest = self._layout.newest(lost.namespace) or lost
            self._layout.mark(max(lost, newest))

    def collections(self) -> list[str]:
        others = filter(is_collection, names_in(self._layout.spool))
        return [*SEAL_NAMES, *LOCAL_COLLECTIONS, *others]

    def fill_from(self, copy: Copy) -> None:
        """Fill a folder beside this one, and then rename it, so that the copy appears whole or not at all."""
        root = self._layout.root
        if root.exists() and any(root.iterdir()):
            raise InvalidInputError(f"{root} is not empty")
        draft = root.with_name(f".{root.name}.{os.urandom(4).hex()}")
        try:
            _fill(Layout(draft), copy)
            draft.replace(root)
            sync_folder(root.parent)
        finally:
            with forks.postponed():
                import shutil
            shutil.rmtree(draft, ignore_errors=True)


class FolderKeyValues:
    """A collection with one file for each value. If it lies under `private`, only its owner can read it."""

    def __init__(self, folder: Path, private: Path | None = None) -> None:
        self._folder = folder
        self._private = private

    def names(self) -> list[str]:
        return names_in(self._folder)

    def read(self, name: str) -> bytes | None:
        path = self._folder / name
        return read_whole(path) if is_file(path) else None

    def write(self, name: str, data: bytes) -> None:
        if self._private and self._folder.is_relative_to(self._private):
            for folder in (self._private, self._folder.parent, self._folder):
                make_folder(folder, PRIVATE_FOLDER)
            write_whole(self._folder / name, data, PRIVATE_FILE)
        else:
            make_folder(self._folder)
            write_whole(self._folder / name, data, SHARED_FILE)

    def remove(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)
        sync_folder(self._folder)


class CheckpointFile:
    """A ledger's `.checkpoints` file, open and locked."""

    def __init__(self, file: AppendFile) -> None:
        self._file = file

    def newest(self) -> CheckpointRecord | None:
        return newest_signed(lines_backward(self._file.fd, self._file.size))

    def append(self, record: CheckpointRecord) -> None:
        """Remove whatever a crash left of the last record, and add this one.

        If the sync fails, the record stays. It has been signed, so later checkpoints must extend it.
        """
        file = self._file
        lines = lines_backward(file.fd, file.size)
        fragment = next(lines)
        if parse_record(fragment):
            file.append(b"\n")
        elif fragment:
            file.resize(file.size - len(fragment))
        else:
            last = next(lines, b"")
            start = file.size - len(last) - 1
            if is_holed_record(last, start):
                file.resize(start)
        file.append(record.line())
        file.sync()


class OwnerLocks:
    """Knows which processes are alive.

    A process that starts runs keeps one file locked for as long as it lives.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: tuple[str, int] | None = None
        reset_after_fork(self)

    def after_fork(self) -> None:
        """Give a child a name of its own. It also keeps its parent's lock, since it may continue a run."""
        self._held = None

    def own(self) -> tuple[str, int]:
        """Return this process's name, and the descriptor of its lock."""
        if not (self._held and (self._folder / self._held[0]).exists()):
            make_folder(self._folder, PRIVATE_FOLDER)
            path = self._folder / os.urandom(16).hex()
            fd = open_or_create(path, os.O_RDWR, PRIVATE_FILE)
            locks.acquire(fd, path)
            # Only once the file is not empty does a free lock mean that its owner is gone.
            os.write(fd, b"\n")
            sync_file(fd)
            sync_folder(self._folder)
            self._held = (path.name, fd)
        return self._held

    def gone(self) -> set[str]:
        """Return the owners whose locks are free. An owner whose file is missing is not known to be gone."""
        free = set()
        for name in names_in(self._folder):
            with suppress(OSError):
                if (self._folder / name).stat().st_size and not locks.is_held(self._folder / name):
                    free.add(name)
        return free

    def forget(self, owners: set[str]) -> None:
        for name in owners:
            (self._folder / name).unlink(missing_ok=True)


_owners: dict[Path, OwnerLocks] = {}


def _require_access(path: Path) -> Path:
    """Raise unless this user can write to `path`, or can make it. Return the part of it that exists."""
    found = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if found != path and not found.is_dir():
        raise NotADirectoryError(f"{found} is not a folder")
    if not os.access(found, os.W_OK | (os.X_OK if found.is_dir() else os.R_OK)):
        raise PermissionError(f"this user may not write to {found}, or its disk is read-only")
    return found


def _fill(layout: Layout, copy: Copy) -> None:
    layout.make_folders()
    layout.become(copy.identity)
    for collection, name, data in copy.key_values:
        FolderKeyValues(layout.collection(collection), layout.private).write(name, data)
    for ledger, chunks in copy.checkpoints:
        _write_new(layout.checkpoints(ledger), chunks, SHARED_FILE)
    for ledger, chunks in copy.rows:
        _write_new(layout.ledger(ledger), chunks, SHARED_FILE)
    for ledger in copy.ledgers:
        layout.mark(ledger)
    for (namespace, day), lines in groupby(copy.content, lambda each: (each[0], each[1].day)):
        if not re.fullmatch(DATE, day):
            raise InvalidInputError(f"the content of {namespace} has a day that is not a date")
        make_folder(layout.content / namespace, PRIVATE_FOLDER)
        _write_new(layout.day(namespace, day), _in_place(line for _, line in lines), PRIVATE_FILE)
    keyring.fill(layout, copy.keyring)


def _in_place(lines: Iterable[StoredLine]) -> Iterator[bytes]:
    """Yield a day's content, with spaces for each missing envelope, so that the others keep their offsets."""
    size = 0
    for _, offset, line in lines:
        if offset - size <= _LARGEST_GAP:
            for start in range(size, offset, CHUNK):
                yield b" " * (min(CHUNK, offset - start) - 1) + b"\n"
        yield line + b"\n"
        size = offset + len(line) + 1


def _write_new(path: Path, chunks: Iterable[bytes], mode: int) -> None:
    with open(path, "xb", opener=lambda _, flags: open_or_create(path, flags, mode)) as file:
        file.writelines(chunks)
        file.flush()
        sync_file(file.fileno())
    sync_folder(path.parent)
