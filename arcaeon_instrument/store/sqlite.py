"""Opening the SQLite files that a folder keeps beside its ledgers."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from arcaeon_instrument.store.files import PRIVATE_FILE
from arcaeon_instrument.store.locks import TIMEOUT_SECONDS


def connect(path: Path, schema: str, *, durable: bool) -> sqlite3.Connection:
    if not path.exists():  # closing a file that is in use would drop this process's locks on it
        os.close(os.open(path, os.O_RDONLY | os.O_CREAT, PRIVATE_FILE))
    connection = sqlite3.connect(path, timeout=TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        connection.executescript(
            f"PRAGMA journal_mode = WAL; PRAGMA synchronous = {'FULL' if durable else 'NORMAL'};"
            f"PRAGMA secure_delete = {durable:d}; PRAGMA cache_size = -2000;"
            # New rows land on scattered pages, and a long log lets many visits share one write-back.
            f"PRAGMA wal_autocheckpoint = 10000; {schema}"
        )
    except BaseException:
        connection.close()
        raise
    return connection


def discard(path: Path) -> None:
    for suffix in ("", "-wal", "-shm", "-journal"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    try:
        yield
        connection.execute("COMMIT")
    except BaseException:
        with suppress(sqlite3.Error):  # a full disk has rolled it back already
            connection.execute("ROLLBACK")
        raise
