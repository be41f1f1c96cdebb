"""The database's schema, and what the database remembers about itself.

The schema is built by `schema-1.sql`, then the files in `schema-2/`, and so on. A new database runs all of
them, and an older one runs those that it lacks, in one transaction. To change the schema:

- Edit the newest folder if no release has it yet. Otherwise add a folder, and raise `SCHEMA_VERSION`.
- Give each new table a primary key, and the trigger `commit_durably`.
- Grant each new object in `roles.sql`, and also to the existing roles, as the end of schema 2 does.
- If older clients must stop, raise `arcaeon.store.version`. They then ask to be upgraded.

Readers use any schema as it is. The first writer that acts as the schema's owner migrates it.
"""

import os
import re
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import NamedTuple

from arcaeon_instrument._internal.ledger.entries import key_fingerprint
from arcaeon_instrument._internal.ledger.lines import Unterminated, split_lines
from arcaeon_instrument._internal.store.postgres.connection import (
    Blocked,
    Connection,
    Database,
    NoSchema,
    NotPermitted,
)
from arcaeon_instrument._internal.store.postgres.keyring import fill_keyring
from arcaeon_instrument._internal.store.protocol import Copy, Identity
from arcaeon_instrument._internal.store.queries import columns_in
from arcaeon_instrument._internal.store.rules import SUBJECT_KEY_VARIABLE, checked_collection, find_key
from arcaeon_instrument.errors import InvalidInputError

SCHEMA_VERSION = 2


# This lock is an advisory one, because it is needed before there is any table.
_LOCK_SCHEMA = "SELECT pg_advisory_xact_lock(hashtextextended('arcaeon schema', 0))"
_SCHEMA_LOCK_SECONDS = 10
_MIGRATION_ATTEMPTS = 5

_FILL_LOCK_SECONDS = 600
# Schema 1 has no column `schema_version`.
_VERSION = "coalesce((to_jsonb(store)->>'schema_version')::integer, 1)"

# The column `subject` has only a row's first subject. These two expressions find a row by the others.
HAS_SUBJECTS = """position('"subjects": ['::bytea IN text) > 0"""
SUBJECTS = """string_to_array(substring(encode(text, 'escape') FROM '"subjects": [[]"([^]]*)"]'), '", "')"""

# Searches give the same results without these indexes. Building one reads the whole table, so on a large
# table that is done after the migration, while agents write. Each has the name of the index that it replaces.
_NEW_INDEXES = {
    "by_later_subject": (f"USING gin ({SUBJECTS}) WHERE {HAS_SUBJECTS}", None),
    "by_first_subject": ("(subject) WHERE subject IS NOT NULL", "by_subject"),
    "by_its_run": ("(run) WHERE run IS NOT NULL", "by_run"),
}
_MOST_BYTES_TO_INDEX_AT_ONCE = 64 << 20
_LONGEST_INDEXING_SECONDS = 24 * 3600

_OWN_TABLES = """
    SELECT substr(relname::text, 7) FROM pg_class
    WHERE relnamespace = 'arcaeon'::regnamespace AND relkind = 'r' AND starts_with(relname::text, 'shelf_')
"""
_STATE = f"SELECT version, {_VERSION}, id, subject_key, ARRAY({_OWN_TABLES}) FROM arcaeon.store"


def script(name: str) -> str:
    """Return the text of one of this package's SQL files."""
    return (files(__package__) / f"{name}.sql").read_text("utf-8")


def migrate(connection: Connection) -> None:
    """Create the schema, or bring it up to date. The connection's transaction must hold its lock."""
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
    # Agents queue up behind a migration that waits for a table, as it does during a backup.
    connection.execute("SET LOCAL lock_timeout = '2s'")
    for number in range(version + 1, SCHEMA_VERSION + 1):
        for part in sorted((files(__package__) / f"schema-{number}").iterdir(), key=lambda part: part.name):
            connection.execute(part.read_bytes())
    connection.execute("UPDATE arcaeon.store SET schema_version = %s", [SCHEMA_VERSION])
    (size,) = connection.execute("SELECT pg_relation_size('arcaeon.entries')").fetchall()[0]
    if size <= _MOST_BYTES_TO_INDEX_AT_ONCE:
        _build_indexes(connection, "")


def finish_indexes(database: Database) -> None:
    """Build the indexes that a migration has left out, without holding up any writer."""
    with database.connection(_LONGEST_INDEXING_SECONDS) as connection:
        _build_indexes(connection, "CONCURRENTLY")


def _build_indexes(connection: Connection, how: str) -> None:
    is_valid = "SELECT FROM pg_index WHERE indexrelid = to_regclass(%s) AND indisvalid"
    for name, (definition, replaced) in _NEW_INDEXES.items():
        if not connection.execute(is_valid, [f"arcaeon.{name}"]).rowcount:
            # A build that was interrupted has left an index that is never used.
            connection.execute(f"DROP INDEX {how} IF EXISTS arcaeon.{name}".encode())
            connection.execute(f"CREATE INDEX {how} {name} ON arcaeon.entries {definition}".encode())
        if replaced:
            connection.execute(f"DROP INDEX {how} IF EXISTS arcaeon.{replaced}".encode())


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
            for _ in range(_MIGRATION_ATTEMPTS):
                with suppress(Blocked):
                    with self._database.transaction(_LOCK_SCHEMA, _SCHEMA_LOCK_SECONDS) as connection:
                        migrate(connection)
                    return
                time.sleep(1)
            raise Blocked(
                f"{self._database.location} cannot be set up now, because it is read-only, or a backup or "
                "another long transaction is using its tables"
            )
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
    with database.transaction(_LOCK_SCHEMA, _FILL_LOCK_SECONDS) as connection:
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
        fill_keyring(connection, copy.keyring)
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


# Limiting an agent's user to some namespaces. The database enforces the limits by itself.

_PATTERN = re.compile(r"[A-Za-z0-9*][A-Za-z0-9._*-]{0,63}")

# A user can take any role of which it is a member, even one whose rights it does not inherit.
_RIGHTS = """
    SELECT bool_or(own.rolcanlogin), bool_or(
        role.rolbypassrls OR role.rolcreaterole OR has_table_privilege(role.oid, 'arcaeon.content', 'SELECT')
        OR has_table_privilege(role.oid, 'arcaeon.checkpoints', 'INSERT')
    ), bool_or(has_table_privilege(role.oid, 'arcaeon.shelf_pauses', 'UPDATE, DELETE'))
    FROM pg_roles AS own JOIN pg_roles AS role ON pg_has_role(own.oid, role.oid, 'MEMBER')
    WHERE own.rolname = %s
"""
_UNPROTECTED_TABLES = """
    SELECT relname::text FROM pg_class JOIN pg_policy ON polrelid = pg_class.oid
    WHERE relnamespace = 'arcaeon'::regnamespace AND polname = 'limits' AND NOT relrowsecurity
"""
_OTHER_ROLES = """
    SELECT string_agg(rolname, ', ') FROM pg_roles
    WHERE rolname IN ('arcaeon_signer', 'arcaeon_auditor', 'arcaeon_eraser')
"""
_SET = """
    INSERT INTO arcaeon.limits VALUES (%s, %s) ON CONFLICT (agent) DO UPDATE SET patterns = excluded.patterns
"""


class Limits:
    """The limits of one database. Only its owner can use this."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> dict[str, list[str]]:
        """Return the patterns of each user who is limited."""
        found = self._database.rows("SELECT agent::text, patterns FROM arcaeon.limits ORDER BY 1")
        return {user: [like.replace("%", "*").replace("\\_", "_") for like in likes] for user, likes in found}

    def set(self, user: str, patterns: Sequence[str]) -> None:
        """Let the user append to and read only the namespaces that match. The pattern `*` lifts its limit."""
        for pattern in patterns:
            if not _PATTERN.fullmatch(pattern):
                raise InvalidInputError(
                    f"{pattern!r:.80} is not a namespace, or a pattern such as 'tenant-a*'"
                )
        if "*" in patterns:
            self._database.rows("DELETE FROM arcaeon.limits WHERE agent = %s", user)
            return
        self._require_agent(user)
        self._switch_on_policies()
        likes = {pattern.replace("_", "\\_").replace("*", "%") for pattern in patterns}
        self._database.rows(_SET, user, sorted(likes))

    def _require_agent(self, user: str) -> None:
        """Refuse a user whom a limit would not hold."""
        can_log_in, has_other_rights, can_lock_tables = self._database.rows(_RIGHTS, user)[0]
        if not can_log_in:
            raise InvalidInputError(f"{user!r:.80} is not a database user that can log in")
        if has_other_rights:
            raise InvalidInputError(
                f"{user!r:.80} cannot be limited, because it has more than an agent's rights"
            )
        if can_lock_tables:
            raise InvalidInputError(
                "the role arcaeon_agent still has the rights that release 0.3.1 needed; once no agent runs "
                "that release, apply `database roles` again"
            )

    def _switch_on_policies(self) -> None:
        for (table,) in self._database.rows(_UNPROTECTED_TABLES):
            change = f"SET LOCAL lock_timeout = '2s'; ALTER TABLE arcaeon.{table} ENABLE ROW LEVEL SECURITY"
            # A policy keeps searches from using some indexes, unless another one plainly allows everything.
            if table == "entries" and (roles := self._database.rows(_OTHER_ROLES)[0][0]):
                change += "; DROP POLICY IF EXISTS no_limits ON arcaeon.entries"
                change += f"; CREATE POLICY no_limits ON arcaeon.entries TO {roles} USING (true)"
            self._database.locking(change)
