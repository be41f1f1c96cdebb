"""A folder's search index, and the SQLite helpers that the inbox shares with it.

The index is a cache that only says where to read. Every row that a search shows is read from the ledger and
compared with the digest that it had when its chain was checked. If anything else has touched the index, it is
built again. `follow` keeps such a derived table up to date as the ledgers grow.
"""

import hmac
import os
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from hashlib import sha256
from itertools import accumulate, count, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal, Protocol

import msgspec

from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.chain import GENESIS, ChainWalk
from arcaeon_instrument._internal.ledger.entries import pseudonyms_of
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.store import locks, queries
from arcaeon_instrument._internal.store.files import PRIVATE_FILE, touch
from arcaeon_instrument._internal.store.folder.layout import Layout
from arcaeon_instrument._internal.store.ledger_file import snapshot_of
from arcaeon_instrument._internal.store.protocol import FoundRow, Snapshot
from arcaeon_instrument._internal.store.queries import Statement, end_of_whole_rows
from arcaeon_instrument.errors import ArcaeonError

# A bookmark says how far a ledger has been read, and how it ended there.
BOOKMARKS = """
    CREATE TABLE IF NOT EXISTS bookmarks (
        id INTEGER PRIMARY KEY, ledger TEXT UNIQUE, length INTEGER, lines INTEGER, tail BLOB);
"""
_TAIL_BYTES = 64  # These include the last row's chain value, which depends on every row before it.

_SCHEMA = f"""
    PRAGMA cache_size = -32000; {BOOKMARKS}
    CREATE TABLE IF NOT EXISTS entries (ledger, namespace, line, start, length, digest, {queries.COLUMNS});
    CREATE TABLE IF NOT EXISTS later_subjects (
        subject, id, ledger, PRIMARY KEY (subject, id, ledger)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS calls (
        start_ledger, end_ledger, waiting_id, at, duration_us, {", ".join(queries.CALL_COLUMNS)});
    CREATE INDEX IF NOT EXISTS waiting ON calls (waiting_id) WHERE waiting_id IS NOT NULL;
    CREATE TABLE IF NOT EXISTS walks (ledger INTEGER PRIMARY KEY, chain, first_break);
"""

_INDEXES = {
    "by_id": "(id)",
    "by_time": "(op, at)",
    "by_subject": "(subject, op, at) WHERE subject IS NOT NULL",
    "by_run": "(run, at) WHERE run IS NOT NULL",
}

_HAS_LATER_SUBJECT = "id IN (SELECT id FROM later_subjects WHERE subject = ?)"
_NO_CALL: dict[str, Any] = dict.fromkeys(
    ("start_ledger", "end_ledger", "waiting_id", "at", "duration_us", *queries.CALL_COLUMNS)
) | {"status": "unfinished"}
# The id is kept, because the call is unfinished again if the ledger with its end is removed.
_END_OF_EARLIER_CALL = """
    UPDATE calls SET end_ledger = ?, status = ?, duration_us = ?, rule = coalesce(?, rule)
    WHERE waiting_id = ? AND namespace = ?
"""
_LONGEST_DURATION_US = 10**13  # A longer one is damage, and could make a sum overflow.
_LAYOUT = sha256(f"{_SCHEMA}{_INDEXES}".encode()).digest()
_PAGE = 500
_READ_AHEAD_BYTES = 1 << 15
_LONGEST_WAIT_SECONDS = 3600  # Another command may be building the index for the first time.


def remove_database(path: Path) -> None:
    for suffix in ("", "-wal", "-shm", "-journal"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    try:
        yield
        connection.execute("COMMIT")
    except BaseException:
        with suppress(sqlite3.Error):  # If the disk is full, SQLite has rolled back already.
            connection.execute("ROLLBACK")
        raise


class DerivedTable(Protocol):
    """A table that is made from the rows of ledgers. It knows each ledger by its bookmark's number."""

    def take(self, ledger: int, offset: int, line: int, lines: list[bytes]) -> None:
        """Add these lines. `offset` and `line` count the bytes and the lines before them."""

    def forget(self, ledger: int) -> None:
        """Remove everything that came from this ledger."""


def follow(database: sqlite3.Connection, layout: Layout, name: LedgerName, derived: DerivedTable) -> None:
    """Give `derived` the rows that a ledger has gained. The caller has started a transaction.

    If the ledger no longer matches its bookmark, it is read again from its start.
    """
    database.execute("INSERT OR IGNORE INTO bookmarks VALUES (NULL, ?, 0, 0, x'')", (str(name),))
    number, length, count, tail = database.execute(
        "SELECT id, length, lines, tail FROM bookmarks WHERE ledger = ?", (str(name),)
    ).fetchone()
    before = (length, count, tail)
    try:
        with snapshot_of(layout.ledger(name)) as snapshot:
            if _tail(snapshot, length) != tail:
                derived.forget(number)
                length = count = 0
            for lines in _whole_lines(snapshot, length):
                derived.take(number, length, count, lines)
                length += sum(map(len, lines)) + len(lines)
                count += len(lines)
            tail = _tail(snapshot, length)
    except FileNotFoundError:
        if length:
            derived.forget(number)
        length, count, tail = 0, 0, b""
    if (length, count, tail) != before:
        database.execute(
            "UPDATE bookmarks SET length = ?, lines = ?, tail = ? WHERE id = ?", (length, count, tail, number)
        )


def _tail(snapshot: Snapshot, length: int) -> bytes:
    return b"".join(snapshot.chunks(max(0, length - _TAIL_BYTES), length))


def _whole_lines(snapshot: Snapshot, start: int) -> Iterator[list[bytes]]:
    pieces: list[bytes] = []
    for chunk in snapshot.chunks(start, end_of_whole_rows(snapshot)):
        pieces.append(chunk)
        if b"\n" in chunk:
            *lines, rest = b"".join(pieces).split(b"\n")
            pieces = [rest]
            yield lines


@contextmanager
def index_of(layout: Layout, names: list[LedgerName]) -> Iterator["FolderIndex"]:
    """Open the index, up to date with these ledgers."""
    try:
        database = _updated_in_cache(layout, names)
    except (OSError, sqlite3.Error):  # The store is read-only or its disk is full, so use a temporary index.
        database = _updated("", layout, names)
    with closing(database):
        yield FolderIndex(database, layout, names)


def _updated_in_cache(layout: Layout, names: list[LedgerName]) -> sqlite3.Connection:
    layout.make_cache()
    path, stamp = layout.cache / "index.sqlite", layout.cache / "index.stamp"
    with locks.locked(layout.cache / "index.lock", seconds=_LONGEST_WAIT_SECONDS):
        is_alone = list(layout.cache.glob(f"{path.name}*")) == [path]  # A log beside it could change it too.
        before = stamp.read_bytes() if is_alone and stamp.exists() else b""
        if not before or before != _stamp(layout, path):
            remove_database(path)
            touch(path, PRIVATE_FILE)
            before = b""
        database = _updated(path, layout, names)
        if (after := _stamp(layout, path)) != before:
            touch(stamp, PRIVATE_FILE)
            stamp.write_bytes(after)
        return database


def _stamp(layout: Layout, path: Path) -> bytes:
    """Return a value that changes whenever the file is written, because every write moves its change time.

    The value is keyed, so that someone who lacks the subject key cannot stamp an index of their own.
    """
    found, key = path.stat(), b""
    with suppress(OSError, ArcaeonError):
        key = layout.subject_key() or b""
    state = f"{found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
    return hmac.digest(key, b"index stamp\n" + _LAYOUT + state.encode(), "sha256")


def _updated(path: Path | str, layout: Layout, names: list[LedgerName]) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=locks.TIMEOUT_SECONDS, isolation_level=None)
    try:
        database.executescript(_SCHEMA)
        with transaction(database):
            for name in names:
                follow(database, layout, name, _Indexer(database, layout, name))
            # Indexes are created after the rows are in, which is much faster the first time.
            for index, columns in _INDEXES.items():
                database.execute(f"CREATE INDEX IF NOT EXISTS {index} ON entries {columns}")
    except BaseException:
        database.close()
        raise
    return database


class _Indexer:
    """Adds a ledger's rows to the index. It checks their chain, so that an edit cannot hide a row unseen."""

    def __init__(self, database: sqlite3.Connection, layout: Layout, name: LedgerName) -> None:
        self._database, self._path, self._namespace = database, layout.ledger(name), name.namespace
        self._walk: ChainWalk | None = None

    def take(self, ledger: int, offset: int, line: int, lines: list[bytes]) -> None:
        walk = self._walk = self._walk or self._resumed(ledger, line)
        starts = list(accumulate((len(text) + 1 for text in lines), initial=offset))
        entries = []
        later_subjects = []
        calls = _NewCalls(self._database, ledger, self._namespace)
        for row in walk.over(lines):
            at = walk.line - line - 1
            text = lines[at]
            place = (ledger, self._namespace, walk.line, starts[at], len(text), _digest(text))
            has_escapes = b"\\u" in text
            columns = queries.storable_columns(row) if has_escapes else queries.columns_of(row)
            calls.take(row, columns, has_escapes)
            entries.append((*place, *columns))
            if "subjects" in row:
                call = queries.storable(str(row.get("call")))
                later_subjects += [(queries.storable(each), call, ledger) for each in pseudonyms_of(row)[1:]]
        calls.save()
        self._database.executemany("INSERT OR IGNORE INTO later_subjects VALUES (?, ?, ?)", later_subjects)
        self._database.executemany(f"INSERT INTO entries VALUES ({', '.join('?' * 14)})", entries)
        self._database.execute(
            "INSERT INTO walks VALUES (?1, ?2, ?3) "
            "ON CONFLICT DO UPDATE SET chain = ?2, first_break = coalesce(first_break, ?3)",
            (ledger, queries.storable(walk.chain), walk.first_break and queries.storable(walk.first_break)),
        )

    def forget(self, ledger: int) -> None:
        for table in ("entries", "later_subjects", "walks"):
            self._database.execute(f"DELETE FROM {table} WHERE ledger = ?", (ledger,))
        _NewCalls(self._database, ledger, self._namespace).forget_ledger()

    def _resumed(self, ledger: int, line: int) -> ChainWalk:
        """Return a walk that continues where the last indexing stopped."""
        walk = ChainWalk(self._chunks)
        saved = self._database.execute("SELECT chain FROM walks WHERE ledger = ?", (ledger,)).fetchone()
        walk.line, walk.chain = line, saved[0] if saved else GENESIS
        return walk

    def _chunks(self) -> Iterator[bytes]:
        with snapshot_of(self._path) as snapshot:
            yield from snapshot.chunks()


class _NewCalls:
    """Adds some rows of one ledger to the table `calls`, where a call's start and end share one row.

    Most calls end soon after they start. Those are joined here, and only the others keep their id, by
    which an index finds them when their end comes.
    """

    def __init__(self, database: sqlite3.Connection, ledger: int, namespace: str) -> None:
        self._database, self._ledger, self._namespace = database, ledger, namespace
        self._rows: list[dict[str, Any]] = []
        self._unfinished: dict[str | None, dict[str, Any]] = {}

    def take(self, row: Row, columns: list[str | None], has_escapes: bool) -> None:
        op, call, _, at, tool, status, _, principal = columns
        if op not in ("tool.start", "tool.end"):
            return
        policy, authority = row.get("policy"), row.get("authority")
        rule = _text(policy, "rule", has_escapes)
        if op == "tool.start":
            started = self._unfinished[call] = self._add(at, tool)
            started.update(start_ledger=self._ledger, waiting_id=call, principal=principal, rule=rule)
            for name in ("via", "model", "provider"):
                started[name] = _text(row, name, has_escapes)
            for name in ("agent_version", "capability_version"):
                started[name] = _text(authority, name, has_escapes)
            return
        duration = row.get("duration_us")
        if type(duration) is not int or not 0 <= duration < _LONGEST_DURATION_US:
            duration = None
        if ended := self._unfinished.pop(call, None):
            rule = rule if policy else ended["rule"]
        elif self._database.execute(
            _END_OF_EARLIER_CALL, (self._ledger, status, duration, rule, call, self._namespace)
        ).rowcount:
            return
        else:
            ended = self._add(at, tool)  # Its start is in a generation that has been retired.
        ended.update(end_ledger=self._ledger, waiting_id=None, status=status, duration_us=duration, rule=rule)

    def save(self) -> None:
        places = ", ".join("?" * len(_NO_CALL))
        self._database.executemany(
            f"INSERT INTO calls VALUES ({places})", [tuple(each.values()) for each in self._rows]
        )

    def forget_ledger(self) -> None:
        """Remove the ledger's calls, but keep the half of each that lies in another generation."""
        for statement in (
            "DELETE FROM calls WHERE coalesce(start_ledger, ?1) = ?1 AND coalesce(end_ledger, ?1) = ?1",
            "UPDATE calls SET start_ledger = NULL WHERE start_ledger = ?1",
            "UPDATE calls SET end_ledger = NULL, status = 'unfinished' WHERE end_ledger = ?1",
        ):
            self._database.execute(statement, (self._ledger,))

    def _add(self, at: str | None, tool: str | None) -> dict[str, Any]:
        self._rows.append(_NO_CALL | {"namespace": self._namespace, "at": at, "tool": tool})
        return self._rows[-1]


def _text(values: object, name: str, has_escapes: bool) -> str | None:
    value = values.get(name) if type(values) is dict else None
    if type(value) is not str:
        return None
    return queries.storable(value) if has_escapes else value


class FolderIndex:
    """Searches the index, and reads the rows that it finds from the ledgers."""

    def __init__(self, database: sqlite3.Connection, layout: Layout, names: list[LedgerName]) -> None:
        self._database, self._layout = database, layout
        wanted = {str(name): name for name in names}
        numbered = database.execute("SELECT id, ledger FROM bookmarks").fetchall()
        self._names: dict[int, LedgerName] = {
            number: wanted[text] for number, text in numbered if text in wanted
        }

    def breaks(self) -> dict[LedgerName, str]:
        found = self._database.execute("SELECT ledger, first_break FROM walks WHERE first_break IS NOT NULL")
        broken = {self._names[number]: text for number, text in found.fetchall() if number in self._names}
        declaring = self._database.execute("SELECT ledger FROM entries WHERE op = 'chain_break_declared'")
        declared = {self._names.get(number) for (number,) in declaring.fetchall()}
        for name in [name for name in broken if name in declared]:
            # Its declaration may have come after the break was indexed.
            with snapshot_of(self._layout.ledger(name)) as snapshot:
                broken[name] = ChainWalk(snapshot.chunks).finish().first_break
        return {name: text for name, text in broken.items() if text}

    def select(self, statement: Statement) -> Iterator[list[tuple[str, ...]]]:
        """Copy the results to a temporary table first, so that a slow reader holds no lock on the index."""
        table = f"found_{os.urandom(8).hex()}"
        query = statement[0].replace(queries.HAS_LATER_SUBJECT, _HAS_LATER_SUBJECT)
        self._database.execute(f"CREATE TEMP TABLE {table} AS {query}", statement[1])
        for first in count(1, _PAGE):
            page = self._database.execute(f"SELECT * FROM {table} WHERE rowid >= ? LIMIT {_PAGE}", (first,))
            if not (found := page.fetchall()):
                break
            yield found
        self._database.execute(f"DROP TABLE {table}")

    def rows(self, column: Literal["id", "op"], values: Collection[str]) -> list[FoundRow]:
        places = self._database.execute(
            f"SELECT ledger, line, start, length, digest FROM entries "
            f"WHERE {column} IN (SELECT value FROM json_each(?)) ORDER BY ledger, line",
            (msgspec.json.encode(list(values)).decode(),),
        )
        found = []
        for ledger, of_ledger in groupby(places.fetchall(), itemgetter(0)):
            if name := self._names.get(ledger):
                with self._layout.ledger(name).open("rb", _READ_AHEAD_BYTES) as file:
                    for _, line, start, length, digest in of_ledger:
                        file.seek(start)
                        text = file.read(length)
                        found.append(FoundRow(name, line, text, _digest(text) == digest))
        return found


def _digest(line: bytes) -> bytes:
    return sha256(line).digest()[:12]
