"""A folder's inbox: spans that have been acknowledged, and that wait for the rest of their trace.

The inbox itself is a durable SQLite database. A second database, which is only a cache, says which calls and
runs the ledgers hold already. It is made from the ledgers, so no crash can make it claim a row that was not
written.
"""

import sqlite3
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import msgspec

from arcaeon_instrument._internal.forks import cached_property
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.store import locks
from arcaeon_instrument._internal.store.files import (
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    make_folder,
    sync_file,
    sync_folder,
    touch,
)
from arcaeon_instrument._internal.store.folder.index import BOOKMARKS, follow, remove_database, transaction
from arcaeon_instrument._internal.store.folder.layout import Layout
from arcaeon_instrument._internal.store.protocol import PendingSpans, RecordedState
from arcaeon_instrument._internal.store.queries import recorded_in
from arcaeon_instrument.errors import LedgerWriteError

_INBOX_SCHEMA = """
    CREATE TABLE IF NOT EXISTS parcels (trace TEXT, due REAL, is_rooted INTEGER, held INTEGER, notes BLOB);
    CREATE INDEX IF NOT EXISTS by_trace ON parcels (trace, is_rooted);
    CREATE INDEX IF NOT EXISTS by_due ON parcels (due);
    CREATE INDEX IF NOT EXISTS holding ON parcels (held) WHERE held > 0;
"""
_NAMED = "trace IN (SELECT value FROM json_each(?))"


# Ids are stored backward. The id of a received call ends with its time, so recent ones then share pages.
_RECORDED_SCHEMA = f"""{BOOKMARKS}
    CREATE TABLE IF NOT EXISTS receipts (
        id TEXT PRIMARY KEY, ledger INTEGER, run TEXT, tool TEXT, at TEXT, digest TEXT, status TEXT,
        has_subject INTEGER
    ) WITHOUT ROWID;
"""


class FolderInbox:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._path = layout, layout.spool / "inbox.sqlite"
        self._recorded = _RecordedCache(layout)
        self._lock = threading.Lock()

    @contextmanager
    def locked(self) -> Iterator[Self]:
        """Lock the inbox against other threads and processes, and start a transaction."""
        self._layout.make_folders()
        try:
            with self._lock, locks.locked(self._layout.private / "inbox.lock"), transaction(self._database):
                yield self
        except sqlite3.Error as error:
            raise LedgerWriteError(f"{self._path} cannot be used: {error}") from error

    def forget_removed(self) -> None:
        """Empty the database's log. Removed spans are overwritten in the database, but stay in its log."""
        if self._path.exists():
            with self._lock, locks.locked(self._layout.private / "inbox.lock"):
                if self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    raise LedgerWriteError(
                        f"another program has {self._path} open; close it, and erase again"
                    )

    @cached_property
    def _database(self) -> sqlite3.Connection:
        make_folder(self._path.parent, PRIVATE_FOLDER)
        database = _connect(self._path, _INBOX_SCHEMA, durable=True)
        sync_folder(self._path.parent)
        return database

    def add(self, spans: Sequence[PendingSpans]) -> None:
        self._database.executemany("INSERT INTO parcels VALUES (?, ?, ?, ?, ?)", spans)

    def rooted(self, traces: Collection[str]) -> set[str]:
        return set(
            self._column(f"SELECT trace FROM parcels WHERE {_NAMED} AND is_rooted = 1", _listed(traces))
        )

    def take(self, traces: Collection[str]) -> list[PendingSpans]:
        named = (_listed(traces),)
        found = self._database.execute(
            f"SELECT * FROM parcels WHERE {_NAMED} ORDER BY rowid", named
        ).fetchall()
        if found:
            self._database.execute(f"DELETE FROM parcels WHERE {_NAMED}", named)
        return list(map(PendingSpans._make, found))

    def due(self, now: float, most: int) -> list[str]:
        return self._column("SELECT trace FROM parcels WHERE due <= ? ORDER BY due LIMIT ?", now, most)

    def traces(self, prefix: str, after: str, most: int) -> list[str]:
        query = "SELECT DISTINCT trace FROM parcels WHERE trace > ? AND trace < ? ORDER BY trace LIMIT ?"
        return self._column(query, max(prefix, after), prefix + "\U0010ffff", most)

    def held(self) -> int:
        return int(self._database.execute("SELECT total(held) FROM parcels WHERE held > 0").fetchone()[0])

    def recorded(self, namespaces: Collection[str], ids: Collection[str]) -> dict[str, RecordedState]:
        return self._recorded.find(namespaces, ids)

    def _column(self, query: str, *values: object) -> list[str]:
        return [row[0] for row in self._database.execute(query, values)]


def _listed(traces: Collection[str]) -> str:
    return msgspec.json.encode(list(traces)).decode()


class _RecordedCache:
    """Knows the state of each call and run that came from a span. A damaged cache is built again."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._path = layout, layout.cache / "receipts.sqlite"
        self._open: sqlite3.Connection | None = None

    def find(self, namespaces: Collection[str], ids: Collection[str]) -> dict[str, RecordedState]:
        try:
            return self._find(namespaces, ids)
        except sqlite3.DatabaseError:
            if self._open:
                self._open.close()
            self._open = None
            remove_database(self._path)
            return self._find(namespaces, ids)

    def _find(self, namespaces: Collection[str], ids: Collection[str]) -> dict[str, RecordedState]:
        database = self._database
        with transaction(database):
            for newest in filter(None, map(self._layout.newest, namespaces)):
                for generation in range(1, newest.generation + 1):
                    follow(database, self._layout, LedgerName(newest.namespace, generation), self)
                # A span that is found here is acknowledged at once, but its row's writer may have died before
                # syncing it.
                if (path := self._layout.ledger(newest)).exists():
                    for file_path in (*self._layout.days(newest.namespace)[-1:], path):
                        with file_path.open("r+b") as file:
                            sync_file(file.fileno())
        found = database.execute(
            "SELECT receipts.id, run, tool, at, digest, status, has_subject, "
            "(SELECT bookmarks.ledger FROM bookmarks WHERE bookmarks.id = receipts.ledger) "
            "FROM json_each(?) JOIN receipts ON receipts.id = value",
            (msgspec.json.encode([each[::-1] for each in ids]).decode(),),
        )
        return {row[0][::-1]: RecordedState._make((*row[1:-1], row[-1].partition("@")[0])) for row in found}

    @property
    def _database(self) -> sqlite3.Connection:
        if self._open is None:
            self._layout.make_cache()
            self._open = _connect(self._path, _RECORDED_SCHEMA, durable=False)
        return self._open

    def take(self, ledger: int, offset: int, line: int, lines: list[bytes]) -> None:
        starts, later = recorded_in(lines)
        new = ((key[::-1], ledger, *values) for key, values in starts.items())
        self._database.executemany("INSERT OR IGNORE INTO receipts VALUES (?, ?, ?, ?, ?, ?, ?, ?)", new)
        self._database.executemany(
            "UPDATE receipts SET status = coalesce(?, status), has_subject = has_subject OR ? WHERE id = ?",
            ((status, has_subject, key[::-1]) for key, status, has_subject in later),
        )

    def forget(self, ledger: int) -> None:
        self._database.execute("DELETE FROM receipts WHERE ledger = ?", (ledger,))


def _connect(path: Path, schema: str, *, durable: bool) -> sqlite3.Connection:
    if not path.exists():  # Closing a file that SQLite is using would drop this process's locks on it.
        touch(path, PRIVATE_FILE)
    connection = sqlite3.connect(
        path, timeout=locks.TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
    )
    try:
        connection.executescript(
            f"PRAGMA journal_mode = WAL; PRAGMA synchronous = {'FULL' if durable else 'NORMAL'};"
            f"PRAGMA secure_delete = {durable:d}; PRAGMA cache_size = -2000;"
            # New rows land on scattered pages. With a long log, many changes to a page share one write.
            f"PRAGMA wal_autocheckpoint = 10000; {schema}"
        )
    except BaseException:
        connection.close()
        raise
    return connection
