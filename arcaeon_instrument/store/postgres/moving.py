"""Filling an empty database from another store, in one transaction."""

from collections.abc import Iterable, Iterator

from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.lines import Unterminated, row_in, split_lines
from arcaeon_instrument.store.postgres.database import Connection, Database
from arcaeon_instrument.store.postgres.setup import migrate
from arcaeon_instrument.store.protocol import Copy
from arcaeon_instrument.store.queries import storable_columns


def fill(database: Database, copy: Copy) -> None:
    with database.locked("schema", 600) as connection:
        migrate(connection)
        if connection.execute("SELECT FROM arcaeon.ledgers LIMIT 1").rowcount:
            raise InvalidInputError(f"{database.location} has ledgers already; a database holds one store")
        connection.execute("UPDATE arcaeon.store SET id = %s, subject_key = %s", copy.identity)
        for which, name, data in copy.shelved:
            connection.execute(f"INSERT INTO arcaeon.shelf_{which} VALUES (%s, %b)".encode(), [name, data])
        for ledger in copy.ledgers:
            connection.execute("INSERT INTO arcaeon.ledgers VALUES (%s, %s)", ledger)
        for ledger, chunks in copy.checkpoints:
            _copy(
                connection, "checkpoints", ((*ledger, start, line) for start, line in _placed(chunks, None))
            )
        for ledger, chunks in copy.rows:
            numbered = enumerate(_placed(chunks, str(ledger)), 1)
            _copy(
                connection,
                "entries",
                ((*ledger, at, n, line, *storable_columns(row_in(line) or {})) for n, (at, line) in numbered),
            )
        _copy(connection, "content", ((namespace, *line) for namespace, line in copy.content))
        connection.execute("ANALYZE arcaeon.entries, arcaeon.content")


def _copy(connection: Connection, table: str, rows: Iterable[tuple[object, ...]]) -> None:
    with connection.cursor().copy(f"COPY arcaeon.{table} FROM STDIN".encode()) as copy:
        for row in rows:
            copy.write_row(row)


def _placed(chunks: Iterable[bytes], ledger: str | None) -> Iterator[tuple[int, bytes]]:
    start = 0
    for line in (line for lines in split_lines(chunks) for line in lines):
        if isinstance(line, Unterminated):
            if ledger:
                raise InvalidInputError(f"{ledger} ends in a torn line; record a call or run `rotate` first")
            return
        yield start, line
        start += len(line) + 1
