"""The witness's folder: its key, and a SQLite database in which every commit is synced."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.proof.notes import COSIGNER, Signer
from arcaeon_instrument.store import locks
from arcaeon_instrument.store.files import PRIVATE_FILE, PRIVATE_FOLDER, make_folder, write_whole

VERSION = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE keys (id TEXT PRIMARY KEY, digest BLOB NOT NULL UNIQUE, scopes TEXT NOT NULL,
                   writes INTEGER NOT NULL);
CREATE TABLE logs (origin TEXT PRIMARY KEY, namespace TEXT NOT NULL, store TEXT, vkey TEXT NOT NULL,
                   origin_hash TEXT NOT NULL UNIQUE, size INTEGER NOT NULL, root BLOB NOT NULL, note TEXT);
CREATE INDEX logs_of_store ON logs (store, namespace);
CREATE TABLE sightings (seq INTEGER PRIMARY KEY, namespace TEXT NOT NULL, origin TEXT NOT NULL,
                        size INTEGER NOT NULL, root BLOB NOT NULL, time INTEGER NOT NULL);
CREATE INDEX sightings_of_namespace ON sightings (namespace);
CREATE TABLE pins (seq INTEGER PRIMARY KEY, namespace TEXT NOT NULL, ledger TEXT NOT NULL, pin TEXT NOT NULL);
CREATE INDEX pins_of_namespace ON pins (namespace);
CREATE INDEX pins_of_ledger ON pins (ledger);
PRAGMA user_version = {VERSION};
COMMIT;
"""


class Database:
    def __init__(self, folder: Path, *, create: bool = False, name: str | None = None) -> None:
        key_file, path = folder / "witness.key", folder / "witness.db"
        if create:
            make_folder(folder.absolute(), PRIVATE_FOLDER)
            with locks.locked(folder / "lock"):
                if not key_file.exists() and not path.exists():
                    _make(key_file, path, name or f"arcaeon-witness/{os.urandom(4).hex()}")
        # Starting afresh beside an old key would cosign a second history of every log.
        if not (key_file.exists() and path.exists()):
            hint = (
                "restore what is missing"
                if key_file.exists() or path.exists()
                else "run `witness add-key` first"
            )
            raise InvalidInputError(f"{folder} needs both witness.key and witness.db; {hint}")
        try:
            own_name, secret = key_file.read_text("utf-8").split()
            self.signer = Signer(own_name, COSIGNER, bytes.fromhex(secret))
            self._connection = _connect(path)
            (version,) = self._connection.execute("PRAGMA user_version").fetchone()
        except (ValueError, sqlite3.Error) as error:
            raise InvalidInputError(f"the witness in {folder} is damaged: {error}") from None
        if version != VERSION:
            raise InvalidInputError(f"{path} is damaged, or from a later release (version {version})")
        if name not in (None, own_name):
            raise InvalidInputError(f"this witness is named {own_name}, and a key cannot be renamed")
        self._lock = threading.Lock()

    @contextmanager
    def transaction(self, *, writes: bool = False) -> Iterator[sqlite3.Connection]:
        """What is compared inside one that writes cannot change before it is stored."""
        with self._lock, self._connection as connection:
            connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield connection

    def close(self) -> None:
        self._connection.close()


def _make(key_file: Path, path: Path, name: str) -> None:
    secret = os.urandom(32)
    Signer(name, COSIGNER, secret)  # refuses a bad name before anything is written
    path.touch(PRIVATE_FILE)
    connection = _connect(path)
    connection.executescript(_SCHEMA)
    connection.close()
    write_whole(key_file, f"{name} {secret.hex()}\n".encode(), PRIVATE_FILE)


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;")
    return connection
