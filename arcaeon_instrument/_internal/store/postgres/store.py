"""The roles of a store, on PostgreSQL.

This module also has the small parts that need no module of their own: key-value data, checkpoints, and the
heartbeats of run owners.
"""

import os
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from arcaeon_instrument._internal.forks import reset_after_fork
from arcaeon_instrument._internal.ledger.encryption import ContentKey
from arcaeon_instrument._internal.ledger.entries import Place
from arcaeon_instrument._internal.ledger.lines import CheckpointRecord, newest_signed
from arcaeon_instrument._internal.ledger.names import LedgerName, with_predecessors
from arcaeon_instrument._internal.store.files import PRIVATE_FOLDER
from arcaeon_instrument._internal.store.keyring import (
    INBOX_KEY_VARIABLE,
    EncryptedInbox,
    expected_public_keys,
    find_content_keys,
    key_to_wrap_to,
)
from arcaeon_instrument._internal.store.postgres import reader
from arcaeon_instrument._internal.store.postgres.connection import (
    Database,
    NoSchema,
    NotPermitted,
)
from arcaeon_instrument._internal.store.postgres.inbox import inbox_of
from arcaeon_instrument._internal.store.postgres.keyring import TableKeyring
from arcaeon_instrument._internal.store.postgres.schema import (
    SCHEMA_VERSION,
    CollectionSql,
    Limits,
    Schema,
    fill,
    finish_indexes,
)
from arcaeon_instrument._internal.store.postgres.writer import PostgresWriter
from arcaeon_instrument._internal.store.protocol import (
    CheckpointLog,
    Content,
    Copy,
    Identity,
    Inbox,
    Index,
    Keyring,
    KeyValueStore,
    Overtaken,
    RunOwners,
    Snapshot,
    StoredLine,
)
from arcaeon_instrument._internal.store.rules import (
    DAY_ENDS,
    SIGNING_KEY_VARIABLE,
    SUBJECT_KEY_VARIABLE,
    checked_collection,
    find_key,
    is_collection,
    retired_content,
)
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError, StoreUnavailableError

# While days are sealed, the connection that holds the lock is silent.
_SLOW_WORK_SECONDS = 300

_HEARTBEAT_SECONDS = 60
_GONE_AFTER = "interval '1 hour'"

_ERASED_AT_ONCE = 2000


_BEAT = "INSERT INTO arcaeon.owners VALUES (%s, now()) ON CONFLICT (name) DO UPDATE SET seen = now()"

_ADD_CHECKPOINT = """
    INSERT INTO arcaeon.checkpoints VALUES (%s, %s, %s, %s) ON CONFLICT DO NOTHING;
    SELECT text FROM arcaeon.checkpoints WHERE namespace = %s AND generation = %s AND start = %s
"""

_BLANK = (
    "UPDATE arcaeon.content SET text = convert_to(repeat(' ', length(text)), 'UTF8') WHERE namespace = %s"
)

_NEWEST_SIZES = """
    SELECT wanted, last.* FROM unnest(%s::text[]) AS wanted, LATERAL (
        SELECT generation, start + length(text) + 1 FROM arcaeon.entries
        WHERE namespace = wanted ORDER BY generation DESC, start DESC LIMIT 1
    ) AS last
"""

_PROBE_SECONDS = 2
# The catalogue is read by name, because a user without rights cannot resolve our tables.
_SERVER_STATE = """
    SELECT extract(epoch FROM clock_timestamp())::float8,
        current_setting('transaction_read_only')::boolean,
        current_setting('fsync')::boolean,
        store.oid IS NOT NULL,
        coalesce(pg_has_role(store.relowner, 'MEMBER'), has_database_privilege(current_database(), 'CREATE')),
        EXISTS (
            SELECT FROM pg_proc WHERE pronamespace = ours.oid AND starts_with(proname::text, 'append')
            AND has_function_privilege(pg_proc.oid, 'EXECUTE')
        )
    FROM (SELECT) AS always
    LEFT JOIN pg_namespace AS ours ON nspname = 'arcaeon'
    LEFT JOIN pg_class AS store ON relnamespace = ours.oid AND relname = 'store'
"""


class ServerState(NamedTuple):
    time: float
    is_read_only: bool
    syncs: bool
    has_schema: bool
    is_owner: bool  # This user owns our schema, or would own it by creating it.
    may_append: bool


class PostgresStore:
    """A store in a database. Its methods are described in `store.protocol`, and grouped here by role."""

    makes_keys = False

    def __init__(self, url: str) -> None:
        self._database = Database(url)
        self._schema = Schema(self._database)
        self._heartbeats = Heartbeats(self._database)
        self._may_read_content: bool | None = None
        self.location = self._database.location
        self.address = url

    def create(self) -> None:
        """Create or migrate the schema now, rather than at the first write."""
        self._schema.prepare()
        finish_indexes(self._database)

    def limits(self) -> Limits:
        self._schema.prepare()
        return Limits(self._database)

    # StoreReader

    def ledgers(self) -> list[LedgerName]:
        with suppress(NoSchema):
            self._schema.state()  # This refuses a schema that is too new.
            found = self._database.rows("SELECT namespace, generation FROM arcaeon.ledgers")
            return with_predecessors([name for name in map(LedgerName._make, found) if name.is_valid()])
        return []

    def newest(self, namespace: str) -> LedgerName | None:
        with suppress(NoSchema):
            query = "SELECT max(generation) FROM arcaeon.ledgers WHERE namespace = %s"
            if generation := self._database.rows(query, namespace, quickly=True)[0][0]:
                return LedgerName(namespace, generation)
        return None

    def snapshot(self, name: LedgerName) -> AbstractContextManager[Snapshot]:
        lines = reader.Lines(self._database, "entries", *name)
        if lines.size <= 0:
            raise FileNotFoundError(f"{self.location} has no ledger {name}")
        return nullcontext(lines)

    def checkpoints(self, name: LedgerName) -> AbstractContextManager[Snapshot]:
        return nullcontext(reader.Lines(self._database, "checkpoints", *name))

    def content(self, namespace: str) -> AbstractContextManager[Content | None]:
        if self._may_read_content is None:
            self._may_read_content = self._may_read("content")
        if not self._may_read_content:
            return nullcontext()
        return nullcontext(reader.ContentTable(self._database, namespace, self.ledgers))

    def content_days(self, namespace: str) -> list[str]:
        query = "SELECT min(day) FROM arcaeon.content WHERE namespace = %s AND day > %s"
        return self._database.distinct(query, namespace)

    def keyring(self) -> Keyring:
        return TableKeyring(self._database)

    def content_keys(self) -> list[ContentKey]:
        return find_content_keys(None)

    def subject_key(self) -> bytes | None:
        if find_key(SUBJECT_KEY_VARIABLE, None) is None:
            return None
        with suppress(NoSchema):
            return self._schema.subject_key(self.identity())
        return find_key(SUBJECT_KEY_VARIABLE, None)

    def unrecognised(self) -> list[str]:
        try:
            self._schema.state()
        except NoSchema:
            return []
        return reader.unrecognised(self._database)

    def index_fault(self, name: LedgerName) -> str | None:
        return reader.index_fault(self._database, name)

    def needs_recovery(self, name: LedgerName) -> bool:
        return False  # The server recovers from a crash by itself.

    def intact_part(self, name: LedgerName) -> AbstractContextManager[Snapshot]:
        return self.snapshot(name)

    def _may_read(self, table: str) -> bool:
        return bool(self._database.rows("SELECT has_table_privilege(%s, 'SELECT')", f"arcaeon.{table}")[0][0])

    # StoreWriter

    def check_spelling(self, namespace: str) -> None:
        """Leave the check to the first write, because making a recorder must not wait for the network."""

    def check_writable(self, namespace: str, *, try_a_write: bool) -> None:
        server = self.server_state()
        if server.is_read_only:
            raise InvalidInputError("the database is read-only, as a standby is; connect to the primary")
        version = self._schema.state().version if server.has_schema else 0
        if version < SCHEMA_VERSION and not server.is_owner:
            raise NotPermitted("run `arcaeon-instrument database create` as the database's owner first")
        if version >= SCHEMA_VERSION and not server.may_append:
            raise NotPermitted("this database user may not append; grant it the role arcaeon_agent")
        is_allowed = "SELECT %s LIKE ANY (arcaeon.allowed_namespaces())"
        if version >= SCHEMA_VERSION and not self._database.rows(is_allowed, namespace, quickly=True)[0][0]:
            raise NotPermitted(
                f"this database user may not use {namespace}; `database limit` sets its namespaces"
            )
        self.subject_key()
        key_to_wrap_to(self.keyring().public_keys(), self.location)

    def server_state(self) -> ServerState:
        """Ask the server about itself and this user, without waiting out an outage."""

        def ask() -> ServerState:
            with self._database.connection(_PROBE_SECONDS) as connection:
                return ServerState._make(connection.execute(_SERVER_STATE).fetchall()[0])

        try:
            return ask()
        except StoreUnavailableError:
            return ask()  # The first connection may have been from before a restart of the server.

    def require_original(self) -> None:
        self.identity()

    def writer(self, namespace: str) -> PostgresWriter:
        return PostgresWriter(self._database, self._schema, namespace)

    def newest_sizes(self, namespaces: Collection[str]) -> dict[LedgerName, int]:
        with suppress(NoSchema):
            found = self._database.rows(_NEWEST_SIZES, list(namespaces))
            return {LedgerName(namespace, generation): size for namespace, generation, size in found}
        return {}

    def signing(self, name: LedgerName) -> AbstractContextManager[CheckpointLog]:
        return nullcontext(CheckpointTable(self._database, name))

    @contextmanager
    def sealing(self) -> Iterator[None]:
        self._schema.prepare()
        with self._database.transaction("SELECT arcaeon.lock_sealing()", _SLOW_WORK_SECONDS):
            yield

    @contextmanager
    def inbox(self) -> Iterator[Inbox]:
        self._schema.prepare()
        with inbox_of(self._database) as inbox:
            yield EncryptedInbox(inbox, self._inbox_keys)

    def owners(self) -> RunOwners:
        return self._heartbeats

    # StoreKeys

    def _inbox_keys(self, create: bool) -> list[bytes]:
        """A database makes no keys. The subject key stands in, since receivers and erasers both have it."""
        keys = [key for name in (INBOX_KEY_VARIABLE, SUBJECT_KEY_VARIABLE) if (key := find_key(name, None))]
        if create and not keys and self.keyring().public_keys():
            raise InvalidInputError(f"{self.location} encrypts its content, so set {INBOX_KEY_VARIABLE}")
        return keys

    def check_keys(self) -> None:
        expected_public_keys()
        for variable in (SIGNING_KEY_VARIABLE, SUBJECT_KEY_VARIABLE):
            find_key(variable, None)

    def signing_seed(self, *, create: bool = False) -> bytes | None:
        return find_key(SIGNING_KEY_VARIABLE, None)

    # StoreKeyValues

    def key_values(self, collection: str) -> KeyValueStore:
        return TableKeyValues(self._database, self._schema, checked_collection(collection))

    # StoreSearch

    def index(self, names: list[LedgerName]) -> AbstractContextManager[Index]:
        return nullcontext(reader.PostgresIndex(self._database, names))

    def tree_cache(self, name: LedgerName, *, create: bool = False) -> Path:
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        # The id comes from the database, so it is encoded before it becomes part of a path.
        store = self._schema.state().identity.store
        folder = Path(caches, "arcaeon-instrument", store.encode().hex()[:64])
        if create:
            folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        return folder / f"{name}.tree"

    # StoreAdmin

    def identity(self) -> Identity:
        return self._schema.identity()

    def stored_lines(self, namespace: str, days: Collection[str] | None = None) -> Iterator[StoredLine]:
        for day in self.content_days(namespace) if days is None else sorted(days):
            for offset, line in reader.Lines(self._database, "content", namespace, day).records("text"):
                yield StoredLine(day, offset, line)

    def erase(self, namespace: str, places: Sequence[Place], days: Collection[str]) -> None:
        query = f"{_BLANK} AND (day, start) IN (SELECT * FROM unnest(%s::text[], %s::bigint[]))"
        for at in range(0, len(places), _ERASED_AT_ONCE):
            some = places[at : at + _ERASED_AT_ONCE]
            self._database.rows(query, namespace, [each.day for each in some], [each.offset for each in some])
        for day in days:
            if size := reader.Lines(self._database, "content", namespace, day).size:
                self.key_values(DAY_ENDS).write(f"{namespace}.{day}", b"%d" % size)
            self._database.rows(
                "DELETE FROM arcaeon.content WHERE namespace = %s AND day = %s", namespace, day
            )

    def erase_leftovers(self, marks: Collection[bytes]) -> None:
        """Do nothing. A database has no torn pieces, and only the server can remove old row versions."""

    def remove_through(self, last: LedgerName, *, unsure_from: str | None) -> None:
        namespace = last.namespace
        sizes = {
            day: reader.Lines(self._database, "content", namespace, day).size
            for day in self.content_days(namespace)
        }
        names = [name for name in self.ledgers() if name.namespace == namespace]
        blank_to, days = retired_content(self.snapshot, names, last, sizes, unsure_from)
        with self._database.transaction("SELECT arcaeon.lock('retiring')", _SLOW_WORK_SECONDS) as connection:
            for table in ("entries", "checkpoints", "ledgers"):
                connection.execute(
                    f"DELETE FROM arcaeon.{table} WHERE namespace = %s AND generation <= %s".encode(), last
                )
            for day, end in blank_to.items():
                connection.execute(f"{_BLANK} AND day = %s AND start < %s".encode(), [namespace, day, end])
            connection.execute(
                "DELETE FROM arcaeon.content WHERE namespace = %s AND day = ANY(%s)", [namespace, days]
            )

    def skip_past(self, lost: LedgerName) -> None:
        self.writer(lost.namespace).skip_past(lost)

    def collections(self) -> list[str]:
        found = [name for name in self._schema.state().own_tables if self._may_read(f"shelf_{name}")]
        with suppress(NoSchema):  # Schema 1 has no shared table.
            found += [
                name for (name,) in self._database.rows("SELECT DISTINCT collection FROM arcaeon.key_values")
            ]
        return list(filter(is_collection, found))

    def fill_from(self, copy: Copy) -> None:
        fill(self._database, copy)


class TableKeyValues:
    """One collection of key-value data."""

    def __init__(self, database: Database, schema: Schema, collection: str) -> None:
        self._database = database
        self._schema = schema
        self._collection = collection

    def names(self) -> list[str]:
        try:
            return sorted(name for (name,) in self._database.rows(f"SELECT name FROM {self._sql().source}"))
        except NoSchema:
            return []
        except NotPermitted:
            if self._collection != "erasures":
                raise
            return []  # Verifying and sealing look for waiting erasures, which not every role may see.

    def read(self, name: str) -> bytes | None:
        with suppress(NoSchema):
            found = self._database.rows(
                f"SELECT data FROM {self._sql().source} AND name = %s", name, quickly=True
            )
            return found[0][0] if found else None
        return None

    def write(self, name: str, data: bytes) -> None:
        self._schema.prepare()
        self._database.rows(self._sql().upsert, name, data, quickly=len(data) < 1 << 20)

    def remove(self, name: str) -> None:
        self._schema.prepare()
        self._database.rows("SELECT arcaeon.remove_value(%s, %s)", self._collection, name, quickly=True)

    def _sql(self) -> CollectionSql:
        return CollectionSql.of(self._collection, self._schema.state().own_tables)


class CheckpointTable:
    """A ledger's checkpoints.

    A signer holds no lock, so one that freezes holds up no other. Only one record can have each offset, and
    the signer that comes second has to start again.
    """

    def __init__(self, database: Database, name: LedgerName) -> None:
        self._database, self._name = database, name
        self._lines = reader.Lines(database, "checkpoints", *name)
        self._size = self._lines.size

    def newest(self) -> CheckpointRecord | None:
        return newest_signed(self._lines.lines_backward())

    def append(self, record: CheckpointRecord) -> None:
        line = record.line()
        place = (*self._name, self._size)
        ((stored,),) = self._database.locking(_ADD_CHECKPOINT, *place, line[:-1], *place)
        if stored != line[:-1]:
            raise Overtaken
        self._size += len(line)


class Heartbeats:
    """Knows which processes are alive.

    Behind a pooler, a client cannot keep a lock. Each process therefore writes a heartbeat, and counts as
    gone after an hour without one.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._name = os.urandom(16).hex()
        self._first = threading.Lock()

    def own(self) -> tuple[str, int | None]:
        if self._first.acquire(blocking=False):
            with suppress(RuntimeError):  # No thread can start while the interpreter shuts down.
                threading.Thread(target=self._beat, name="arcaeon-heartbeat", daemon=True).start()
        return self._name, None

    def gone(self) -> set[str]:
        # No process could write a heartbeat while the server was down.
        last_chance = "greatest(seen, pg_postmaster_start_time())"
        query = f"SELECT name FROM arcaeon.owners WHERE {last_chance} < now() - {_GONE_AFTER}"
        return {name for (name,) in self._database.rows(query)}

    def forget(self, owners: set[str]) -> None:
        self._database.rows("DELETE FROM arcaeon.owners WHERE name = ANY(%s)", list(owners))

    def _beat(self) -> None:
        while True:
            pause = 1
            with suppress(ArcaeonError):
                self._database.rows(_BEAT, self._name)
                pause = _HEARTBEAT_SECONDS
            time.sleep(pause)
