"""The store as a folder."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from arcaeon_instrument import forks
from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.forks import cached_property
from arcaeon_instrument.ledger.entries import Place
from arcaeon_instrument.ledger.names import LedgerName, with_predecessors
from arcaeon_instrument.store import erasing, journal, locks
from arcaeon_instrument.store.checkpoint_file import locked_checkpoints
from arcaeon_instrument.store.content import DayFiles
from arcaeon_instrument.store.holes import first_holed_row
from arcaeon_instrument.store.keys import SIGNING_KEY_VARIABLE
from arcaeon_instrument.store.layout import Layout
from arcaeon_instrument.store.protocol import (
    CheckpointLog,
    Content,
    Copy,
    Identity,
    Inbox,
    Index,
    RunOwners,
    Shelf,
    ShelfName,
    Snapshot,
    Store,
    StoredLine,
    Writer,
)
from arcaeon_instrument.store.removal import remove_through
from arcaeon_instrument.store.shelves import owners_in, shelf_in
from arcaeon_instrument.store.snapshots import snapshot_of
from arcaeon_instrument.store.writer import FolderWriter

if TYPE_CHECKING:
    from arcaeon_instrument.store.inbox import FolderInbox


def store_around(ledger: Path) -> tuple[Store, LedgerName] | None:
    """The store that a ledger file is part of, if it is."""
    path = ledger.absolute()
    name = LedgerName.parse(path.stem)
    if name and path.suffix == ".jsonl" and path.parent.name == "ledgers":
        return FolderStore(path.parent.parent), name
    return None


class FolderStore:
    makes_keys = True

    def __init__(self, root: Path) -> None:
        self._layout = Layout(Path(os.path.realpath(root)))  # the process may change directory later
        self.location = self.address = os.fspath(self._layout.root)

    def identity(self) -> Identity:
        return self._layout.saved_identity()

    def fill_from(self, copy: Copy) -> None:
        from arcaeon_instrument.store.copying import fill_folder

        fill_folder(self._layout.root, copy)

    def check_spelling(self, namespace: str) -> None:
        with suppress(OSError):  # the first write reports a folder that cannot be used
            self._layout.newest(namespace)

    def check_keys(self) -> None:
        if os.environ.get(SIGNING_KEY_VARIABLE):
            self.signing_seed()

    def writer(self, namespace: str) -> Writer:
        return FolderWriter(self._layout, namespace)

    def ledgers(self) -> list[LedgerName]:
        # Markers first: each is written after its ledger, so a new one is never seen as missing.
        marked = self._layout.marked()
        listed = self._layout.listed()
        return with_predecessors(marked + listed)

    def unrecognised(self) -> list[str]:
        return self._layout.unrecognised()

    def index_fault(self, name: LedgerName) -> str | None:
        return None

    def newest_sizes(self, namespaces: Collection[str]) -> dict[LedgerName, int]:
        return self._layout.newest_sizes(namespaces)

    def newest(self, namespace: str) -> LedgerName | None:
        return self._layout.newest(namespace)

    def checkpoints(self, name: LedgerName) -> AbstractContextManager[Snapshot]:
        return snapshot_of(self._layout.checkpoints(name))

    def signing(self, name: LedgerName) -> AbstractContextManager[CheckpointLog]:
        return locked_checkpoints(self._layout.checkpoints(name))

    def tree_cache(self, name: LedgerName, *, create: bool = False) -> Path:
        if create:
            self._layout.make_cache()
        return self._layout.tree_cache(name)

    def remove_through(self, last: LedgerName, *, unsure_from: str | None) -> None:
        remove_through(self._layout, last, unsure_from)

    def skip_past(self, lost: LedgerName) -> None:
        with locks.locked(self._layout.lock):
            self._layout.mark(max(lost, self._layout.newest(lost.namespace) or lost))

    def is_unreplayed(self, name: LedgerName) -> bool:
        return journal.is_unreplayed(self._layout, name) or bool(first_holed_row(self._layout, name))

    @contextmanager
    def replayed_part(self, name: LedgerName) -> Iterator[Snapshot]:
        holes = (journal.first_hole(self._layout, name), first_holed_row(self._layout, name))
        with snapshot_of(self._layout.ledger(name)) as snapshot:
            for hole in filter(None, holes):
                snapshot.end_at(hole)
            yield snapshot

    def require_original(self) -> None:
        if not self._layout.has_identity():
            raise InvalidInputError(
                f"{self.location} has no private/store.json; run this where the agent writes"
            )

    def signing_seed(self, *, create: bool = False) -> bytes | None:
        return self._layout.signing_seed(create=create)

    def snapshot(self, name: LedgerName) -> AbstractContextManager[Snapshot]:
        return snapshot_of(self._layout.ledger(name))

    @contextmanager
    def content(self, namespace: str) -> Iterator[Content | None]:
        if os.access(self._layout.private, os.R_OK):
            with closing(DayFiles(self._layout, namespace)) as files:
                yield files
        else:
            yield None

    def content_days(self, namespace: str) -> list[str]:
        return [path.stem for path in self._layout.days(namespace)]

    def stored_lines(self, namespace: str) -> Iterator[StoredLine]:
        return erasing.stored_lines(self._layout, namespace)

    def erase(self, namespace: str, places: Sequence[Place], days: Collection[str]) -> None:
        erasing.erase(self._layout, namespace, places, days)
        self._inbox.forget_removed()

    def erase_leftovers(self, marks: Collection[bytes]) -> None:
        erasing.erase_journals(self._layout)
        erasing.erase_fragments(self._layout, [mark.strip(b'"') for mark in marks])
        self._inbox.forget_removed()

    def index(self, names: list[LedgerName]) -> AbstractContextManager[Index]:
        with forks.postponed():
            from arcaeon_instrument.store.index import index_of

        return index_of(self._layout, names)

    def shelf(self, which: ShelfName) -> Shelf:
        return shelf_in(self._layout, which)

    def inbox(self) -> AbstractContextManager[Inbox]:
        return self._inbox.turn()

    @cached_property
    def _inbox(self) -> "FolderInbox":
        with forks.postponed():
            from arcaeon_instrument.store.inbox import FolderInbox  # most programs never need SQLite

        return FolderInbox(self._layout)

    def sealing(self) -> AbstractContextManager[None]:
        return locks.locked(self._layout.private / "seal.lock")

    def owners(self) -> RunOwners:
        if not self._layout.private.is_dir():
            self._layout.make_folders()
        return owners_in(self._layout.spool / "owners")

    def subject_key(self) -> bytes | None:
        return self._layout.subject_key()
