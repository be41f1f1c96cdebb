"""The keyring in a database. Writers add their keys through the append, which also checks them."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from arcaeon_instrument._internal.ledger.encryption import WrappedKey
from arcaeon_instrument._internal.store.keyring import changed_meanwhile
from arcaeon_instrument._internal.store.postgres.connection import Connection, Database, NoSchema
from arcaeon_instrument._internal.store.protocol import KeyringCopy

_COLUMNS = "id, subjects, wrapped_to, wrapped"
_OF_DAY = "namespace = %s AND day = %s"
_CHANGED_AT_ONCE = 2000

_UPDATE = f"""
    UPDATE arcaeon.keyring SET wrapped_to = new.wrapped_to, wrapped = new.wrapped
    FROM unnest(%s::text[], %s::text[], %s::bytea[]) AS new (id, wrapped_to, wrapped)
    WHERE {_OF_DAY} AND keyring.id = new.id
"""

# The lock on the public key makes a rotation wait. If the answer is lost, the statement can be sent again.
_ADD = f"""
    WITH accepted AS (
        SELECT new.* FROM json_to_recordset(%s::json)
            AS new (id text, subjects text[], wrapped_to text, wrapped text)
        WHERE wrapped_to = (SELECT keys[1] FROM arcaeon.public_keys FOR SHARE)
    ), added AS (
        INSERT INTO arcaeon.keyring (namespace, day, {_COLUMNS})
        SELECT %s, %s, id, subjects, wrapped_to, decode(wrapped, 'base64') FROM accepted
        ON CONFLICT DO NOTHING
    ) SELECT count(*) FROM accepted
"""


class TableKeyring:
    """The methods of this class are described at `protocol.Keyring`. Schema 1 reads as an empty keyring."""

    private_key_file: Path | None = None

    def __init__(self, database: Database) -> None:
        self._database = database

    def public_keys(self) -> list[str]:
        return [key for (keys,) in self._select("SELECT keys FROM arcaeon.public_keys") for key in keys]

    def namespaces(self) -> list[str]:
        return self._distinct("SELECT min(namespace) FROM arcaeon.keyring WHERE namespace > %s")

    def days(self, namespace: str) -> list[str]:
        query = "SELECT min(day) FROM arcaeon.keyring WHERE namespace = %s AND day > %s"
        return self._distinct(query, namespace)

    def keys(self, namespace: str, day: str) -> list[WrappedKey]:
        found = self._select(f"SELECT {_COLUMNS} FROM arcaeon.keyring WHERE {_OF_DAY}", namespace, day)
        return [WrappedKey(*row) for row in found]

    def find(self, namespace: str, day: str, key_id: str) -> WrappedKey | None:
        query = f"SELECT {_COLUMNS} FROM arcaeon.keyring WHERE {_OF_DAY} AND id = %s"
        found = self._select(query, namespace, day, key_id)
        return WrappedKey(*found[0]) if found else None

    def set_public_keys(self, public_keys: Sequence[str], *, replacing: Sequence[str] = ()) -> None:
        # An append that adds a key holds a lock on this row, so the update waits for it.
        # If its answer is lost, the statement is sent again, and then it finds the new keys.
        query = "UPDATE arcaeon.public_keys SET keys = %s WHERE keys IN (%s, %s) RETURNING true"
        if not self._database.rows(query, list(public_keys), list(replacing), list(public_keys)):
            raise changed_meanwhile(self._database.location)

    def give_up_private_key(self) -> None:
        """Do nothing, because a database never holds a private key."""

    def add(self, namespace: str, day: str, keys: Sequence[WrappedKey]) -> None:
        for at in range(0, len(keys), _CHANGED_AT_ONCE):
            some = keys[at : at + _CHANGED_AT_ONCE]
            added = msgspec.json.encode(some).decode()
            if self._database.rows(_ADD, added, namespace, day)[0][0] != len(some):
                raise changed_meanwhile(self._database.location)

    def close(self, namespace: str, day: str, ids: Collection[str]) -> None:
        query = f"UPDATE arcaeon.keyring SET is_closed = true WHERE {_OF_DAY} AND id = ANY(%s)"
        self._database.rows(query, namespace, day, list(ids))
        # An append checks its keys under the namespace's lock, so taking it waits for those that have passed.
        self._database.locking("SELECT arcaeon.lock_namespace(%s)", namespace)

    def destroy(self, namespace: str, day: str, ids: Collection[str] | None) -> None:
        query = f"DELETE FROM arcaeon.keyring WHERE {_OF_DAY}"
        if ids is not None:
            self._database.rows(f"{query} AND id = ANY(%s)", namespace, day, list(ids))
            return
        with suppress(NoSchema):
            self._database.rows(query, namespace, day)

    def update(self, namespace: str, day: str, keys: Sequence[WrappedKey]) -> None:
        for at in range(0, len(keys), _CHANGED_AT_ONCE):
            columns = [(key.id, key.wrapped_to, key.wrapped) for key in keys[at : at + _CHANGED_AT_ONCE]]
            self._database.rows(_UPDATE, *map(list, zip(*columns, strict=True)), namespace, day)

    def _distinct(self, following: str, *values: object) -> list[str]:
        with suppress(NoSchema):
            return self._database.distinct(following, *values)
        return []

    def _select(self, query: str, *values: object) -> list[tuple[Any, ...]]:
        with suppress(NoSchema):
            return self._database.rows(query, *values)
        return []


def fill_keyring(connection: Connection, copy: KeyringCopy) -> None:
    """Give an empty database the keyring of another store. It keeps its own public key if that has none."""
    with connection.cursor().copy(f"COPY arcaeon.keyring (namespace, day, {_COLUMNS}) FROM STDIN") as rows:
        for namespace, day, key in copy.keys:
            rows.write_row((namespace, day, key.id, key.subjects, key.wrapped_to, key.wrapped))
    if copy.public_keys:
        connection.execute("UPDATE arcaeon.public_keys SET keys = %s", [copy.public_keys])
