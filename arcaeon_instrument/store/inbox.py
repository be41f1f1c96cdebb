"""A folder's inbox: spans that have been acknowledged, and wait for the rest of their trace."""

import sqlite3
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import msgspec

from arcaeon_instrument.errors import LedgerWriteError
from arcaeon_instrument.forks import cached_property
from arcaeon_instrument.store import locks
from arcaeon_instrument.store.files import PRIVATE_FOLDER, make_folder, sync_folder
from arcaeon_instrument.store.layout import Layout
from arcaeon_instrument.store.protocol import Parcel, Receipt
from arcaeon_instrument.store.receipts import Receipts
from arcaeon_instrument.store.sqlite import connect, transaction

_SCHEMA = """
    CREATE TABLE IF NOT EXISTS parcels (trace TEXT, due REAL, is_rooted INTEGER, held INTEGER, notes BLOB);
    CREATE INDEX IF NOT EXISTS by_trace ON parcels (trace, is_rooted);
    CREATE INDEX IF NOT EXISTS by_due ON parcels (due);
    CREATE INDEX IF NOT EXISTS holding ON parcels (held) WHERE held > 0;
"""
_NAMED = "trace IN (SELECT value FROM json_each(?))"


class FolderInbox:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._path = layout, layout.spool / "inbox.sqlite"
        self._receipts = Receipts(layout)
        self._lock = threading.Lock()

    @contextmanager
    def turn(self) -> Iterator[Self]:
        self._layout.make_folders()
        try:
            with self._lock, locks.locked(self._layout.private / "inbox.lock"), transaction(self._database):
                yield self
        except sqlite3.Error as error:
            raise LedgerWriteError(f"{self._path} cannot be used: {error}") from error

    def forget_removed(self) -> None:
        """Removed parcels are overwritten in the database, but stay in its log until that is emptied."""
        if self._path.exists():
            with self._lock, locks.locked(self._layout.private / "inbox.lock"):
                if self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    raise LedgerWriteError(
                        f"another program has {self._path} open; close it, and erase again"
                    )

    @cached_property
    def _database(self) -> sqlite3.Connection:
        make_folder(self._path.parent, PRIVATE_FOLDER)
        database = connect(self._path, _SCHEMA, durable=True)
        sync_folder(self._path.parent)
        return database

    def add(self, parcels: Sequence[Parcel]) -> None:
        self._database.executemany("INSERT INTO parcels VALUES (?, ?, ?, ?, ?)", parcels)

    def rooted(self, traces: Collection[str]) -> set[str]:
        return set(
            self._column(f"SELECT trace FROM parcels WHERE {_NAMED} AND is_rooted = 1", _listed(traces))
        )

    def take(self, traces: Collection[str]) -> list[Parcel]:
        named = (_listed(traces),)
        found = self._database.execute(
            f"SELECT * FROM parcels WHERE {_NAMED} ORDER BY rowid", named
        ).fetchall()
        if found:
            self._database.execute(f"DELETE FROM parcels WHERE {_NAMED}", named)
        return list(map(Parcel._make, found))

    def due(self, now: float, most: int) -> list[str]:
        return self._column("SELECT trace FROM parcels WHERE due <= ? ORDER BY due LIMIT ?", now, most)

    def traces(self, prefix: str, after: str, most: int) -> list[str]:
        query = "SELECT DISTINCT trace FROM parcels WHERE trace > ? AND trace < ? ORDER BY trace LIMIT ?"
        return self._column(query, max(prefix, after), prefix + "\U0010ffff", most)

    def held(self) -> int:
        return int(self._database.execute("SELECT total(held) FROM parcels WHERE held > 0").fetchone()[0])

    def receipts(self, namespaces: Collection[str], ids: Collection[str]) -> dict[str, Receipt]:
        return self._receipts.find(namespaces, ids)

    def _column(self, query: str, *values: object) -> list[str]:
        return [row[0] for row in self._database.execute(query, values)]


def _listed(traces: Collection[str]) -> str:
    return msgspec.json.encode(list(traces)).decode()
