"""Small named values, checkpoints, and the heartbeats that show which processes are alive."""

import os
import threading
import time
from contextlib import suppress

from arcaeon_instrument.errors import ArcaeonError
from arcaeon_instrument.forks import reset_after_fork
from arcaeon_instrument.ledger.checkpoint_records import CheckpointRecord, newest_signed
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.store.postgres.database import Connection, Database, NoSchema, NotPermitted
from arcaeon_instrument.store.postgres.lines import Lines
from arcaeon_instrument.store.postgres.setup import Schema
from arcaeon_instrument.store.protocol import ShelfName

_HEARTBEAT_SECONDS = 60
_BEAT = "INSERT INTO arcaeon.owners VALUES (%s, now()) ON CONFLICT (name) DO UPDATE SET seen = now()"
_GONE_AFTER = "interval '1 hour'"


class TableShelf:
    """A table each, so that a role can be given one without the others."""

    def __init__(self, database: Database, setup: Schema, which: ShelfName) -> None:
        self._database, self._setup, self._table = database, setup, f"arcaeon.shelf_{which}"
        # Verifying and sealing look for waiting erasures, which not every role may see.
        self._as_if_empty = (NoSchema, NotPermitted) if which == "erasures" else (NoSchema,)

    def names(self) -> list[str]:
        with suppress(*self._as_if_empty):
            return sorted(name for (name,) in self._database.rows(f"SELECT name FROM {self._table}"))
        return []

    def read(self, name: str) -> bytes | None:
        with suppress(NoSchema):
            found = self._database.rows(f"SELECT data FROM {self._table} WHERE name = %s", name, quickly=True)
            return found[0][0] if found else None
        return None

    def write(self, name: str, data: bytes) -> None:
        self._setup.prepare()
        query = (
            f"INSERT INTO {self._table} VALUES (%s, %b) ON CONFLICT (name) DO UPDATE SET data = excluded.data"
        )
        self._database.rows(query, name, data, quickly=len(data) < 1 << 20)

    def remove(self, name: str) -> None:
        self._database.rows(f"DELETE FROM {self._table} WHERE name = %s", name, quickly=True)


class CheckpointTable:
    """`connection` holds the ledger's signing lock, so a signer that has lost that adds nothing."""

    def __init__(self, database: Database, connection: Connection, name: LedgerName) -> None:
        self._connection, self._name = connection, name
        self._lines = Lines(database, "checkpoints", *name)
        self._size = self._lines.size

    def newest(self) -> CheckpointRecord | None:
        return newest_signed(self._lines.lines_backward())

    def append(self, record: CheckpointRecord) -> None:
        line = record.line()
        self._connection.execute(
            "INSERT INTO arcaeon.checkpoints VALUES (%s, %s, %s, %b)", [*self._name, self._size, line[:-1]]
        )
        self._size += len(line)


class Heartbeats:
    """A pooler keeps no lock for a client, so a process counts as gone after an hour of silence."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._name = os.urandom(16).hex()
        self._first = threading.Lock()

    def own(self) -> tuple[str, int | None]:
        if self._first.acquire(blocking=False):
            with suppress(RuntimeError):  # the interpreter is shutting down
                threading.Thread(target=self._beat, name="arcaeon-heartbeat", daemon=True).start()
        return self._name, None

    def gone(self) -> set[str]:
        last_chance = "greatest(seen, pg_postmaster_start_time())"  # nobody was heard while it was down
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
