"""The database's schema, and what the database remembers about itself.

The schema is built by the files `schema-1.sql`, `schema-2.sql` and so on, in order. A new database runs all
of them, and an older one runs those that it lacks, in one transaction. To change the schema:

- Edit the newest file if no release has it yet. Otherwise add a file, and raise `SCHEMA_VERSION`.
- Grant each new object in `roles.sql`, and also to the existing roles, as the end of `schema-2.sql` does.
- If older clients must stop, have the file raise `arcaeon.store.version`. They then ask to be upgraded.

Readers use any schema as it is. The first writer that acts as the schema's owner migrates it.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from importlib.resources import files
from typing import NamedTuple

from arcaeon_instrument._internal.ledger.entries import key_fingerprint
from arcaeon_instrument._internal.ledger.lines import Unterminated, split_lines
from arcaeon_instrument._internal.store.postgres.connection import (
    Connection,
    Database,
    NoSchema,
    NotPermitted,
)
from arcaeon_instrument._internal.store.protocol import Copy, Identity
from arcaeon_instrument._internal.store.queries import columns_in
from arcaeon_instrument._internal.store.rules import SUBJECT_KEY_VARIABLE, checked_collection, find_key
from arcaeon_instrument.errors import InvalidInputError

SCHEMA_VERSION = 2


_SCHEMA_LOCK_SECONDS = 10

_FILL_LOCK_SECONDS = 600
# Schema 1 has no column `schema_version`.
_VERSION = "coalesce((to_jsonb(store)->>'schema_version')::integer, 1)"

_OWN_TABLES = """
    SELECT substr(relname::text, 7) FROM pg_class
    WHERE relnamespace = 'arcaeon'::regnamespace AND relkind = 'r' AND starts_with(relname::text, 'shelf_')
"""
_STATE = f"SELECT version, {_VERSION}, id, subject_key, ARRAY({_OWN_TABLES}) FROM arcaeon.store"


def script(name: str) -> str:
    """Return the text of one of this package's SQL files."""
    return (files(__package__) / f"{name}.sql").read_text("utf-8")


def migrate(connection: Connection) -> None:
    """Create the schema, or bring it up to date. The connection's transaction must hold the lock "schema"."""
    owner = connection.execute(
        "SELECT tableowner FROM pg_tables WHERE schemaname = 'arcaeon' AND tablename = 'store'"
    ).fetchone()
    if owner is None:
        connection.execute(script("schema-1").encode())
        connection.execute("INSERT INTO arcaeon.store VALUES (1, %s, NULL)", [os.urandom(16).hex()])
    (version,) = connection.execute(f"SELECT {_VERSION} FROM arcaeon.store".encode()).fetchall()[0]
    if version >= SCHEMA_VERSION:
        return
    if owner:
        # The functions run with their owner's rights, so a superuser who migrates must not come to own them.
        connection.execute("SELECT set_config('role', %s, true)", owner)
    for number in range(version + 1, SCHEMA_VERSION + 1):
        connection.execute(script(f"schema-{number}").encode())
    connection.execute("UPDATE arcaeon.store SET schema_version = %s", [SCHEMA_VERSION])


class CollectionSql(NamedTuple):
    """The SQL for one collection of key-value data."""

    source: str  # This follows FROM, and ends in a WHERE clause.
    upsert: str  # This takes a name and a value.

    @staticmethod
    def of(collection: str, own_tables: Collection[str]) -> "CollectionSql":
        """Use the table `shelf_<collection>` if there is one, and otherwise the shared table."""
        if checked_collection(collection) in own_tables:
            table = f"arcaeon.shelf_{collection}"
            source, values, key = f"{table} WHERE true", "%s, %b", "name"
        else:
            table = "arcaeon.key_values"
            source = f"{table} WHERE collection = '{collection}'"
            values, key = f"'{collection}', %s, %b", "collection, name"
        return CollectionSql(
            source,
            f"INSERT INTO {table} VALUES ({values}) ON CONFLICT ({key}) DO UPDATE SET data = excluded.data",
        )


class _State(NamedTuple):
    version: int
    identity: Identity
    own_tables: frozenset[str]  # These collections of key-value data have a table of their own.


class Schema:
    """Reads the table `arcaeon.store` once, and prepares the database for the first write."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._known: _State | None = None

    def state(self) -> _State:
        """Return what is known of the database. Raise `NoSchema` if nothing has been written to it."""
        self._known = state = self._known or self._read()
        return state

    def identity(self) -> Identity:
        state = self._known
        if state is None or not state.identity.subject_key:  # Another host may have set the key since.
            self._known = state = self._read()
        return state.identity

    def prepare(self) -> Identity:
        """Create or migrate the schema if need be, and offer this host's subject key to the store."""
        version = 0
        with suppress(NoSchema):
            version = self.state().version
        if version < SCHEMA_VERSION:
            self._migrate(version)
        state = self.state()
        key = None if state.identity.subject_key else find_key(SUBJECT_KEY_VARIABLE, None)
        if key:
            (claimed,) = self._database.rows("SELECT arcaeon.claim_subject_key(%s)", key_fingerprint(key))[0]
            state = self._known = state._replace(identity=state.identity._replace(subject_key=claimed))
        return state.identity

    def subject_key(self, identity: Identity) -> bytes | None:
        """Return this host's subject key. Refuse one that is not the store's."""
        key = find_key(SUBJECT_KEY_VARIABLE, None)
        if key and identity.subject_key not in (None, key_fingerprint(key)):
            raise InvalidInputError(
                f"{self._database.location} has another subject key; check {SUBJECT_KEY_VARIABLE}"
            )
        return key

    def _migrate(self, version: int) -> None:
        try:
            with self._database.locked("schema", _SCHEMA_LOCK_SECONDS) as connection:
                migrate(connection)
        except NotPermitted:
            has = f"has schema {version}" if version else "has no schema yet"
            raise NotPermitted(
                f"{self._database.location} {has}, and this release writes to schema {SCHEMA_VERSION}, which "
                "this user may not set up; run `arcaeon-instrument database create` as the database's owner"
            ) from None
        finally:
            self._known = None

    def _read(self) -> _State:
        location = self._database.location
        found = self._database.rows(_STATE, quickly=True)
        if len(found) != 1:
            raise InvalidInputError(f"the table arcaeon.store of {location} is damaged; restore it")
        oldest_client, version, store, subject_key, own_tables = found[0]
        if oldest_client > SCHEMA_VERSION:
            raise InvalidInputError(f"{location} has schema version {oldest_client}; upgrade to use it")
        return _State(version, Identity(store, subject_key), frozenset(own_tables))


def fill(database: Database, copy: Copy) -> None:
    """Fill an empty database from another store, in one transaction."""
    with database.locked("schema", _FILL_LOCK_SECONDS) as connection:
        migrate(connection)
        if connection.execute("SELECT FROM arcaeon.ledgers LIMIT 1").rowcount:
            raise InvalidInputError(f"{database.location} has ledgers already; a database holds one store")
        connection.execute("UPDATE arcaeon.store SET id = %s, subject_key = %s", copy.identity)
        own_tables = [name for (name,) in connection.execute(_OWN_TABLES)]
        for collection, name, data in copy.key_values:
            connection.execute(CollectionSql.of(collection, own_tables).upsert.encode(), [name, data])
        for ledger in copy.ledgers:
            connection.execute("INSERT INTO arcaeon.ledgers VALUES (%s, %s)", ledger)
        for ledger, chunks in copy.checkpoints:
            records = ((*ledger, start, line) for start, line in _with_offsets(chunks, None))
            _copy_into(connection, "checkpoints", records)
        for ledger, chunks in copy.rows:
            numbered = enumerate(_with_offsets(chunks, str(ledger)), 1)
            rows = ((*ledger, start, number, line, *columns_in(line)) for number, (start, line) in numbered)
            _copy_into(connection, "entries", rows)
        _copy_into(connection, "content", ((namespace, *line) for namespace, line in copy.content))
        connection.execute("ANALYZE arcaeon.entries, arcaeon.content")


def _copy_into(connection: Connection, table: str, rows: Iterable[tuple[object, ...]]) -> None:
    with connection.cursor().copy(f"COPY arcaeon.{table} FROM STDIN".encode()) as copy:
        for row in rows:
            copy.write_row(row)


def _with_offsets(chunks: Iterable[bytes], ledger: str | None) -> Iterator[tuple[int, bytes]]:
    """Yield each whole line with its offset. Refuse a ledger's torn last line, and drop any other."""
    start = 0
    for line in (line for lines in split_lines(chunks) for line in lines):
        if isinstance(line, Unterminated):
            if ledger:
                raise InvalidInputError(f"{ledger} ends in a torn line; record a call or run `rotate` first")
            return
        yield start, line
        start += len(line) + 1
