"""Reading the database: tables of lines as the files that they stand for, envelopes, and searches.

The last two functions look for what an edit to the tables could hide from those readers.
"""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, Literal

from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.chain import GENESIS, ChainWalk
from arcaeon_instrument._internal.ledger.entries import Place
from arcaeon_instrument._internal.ledger.lines import row_in
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.store.postgres.connection import AWAIT_DURABLE, Database, NotPermitted
from arcaeon_instrument._internal.store.postgres.schema import HAS_SUBJECTS, SUBJECTS
from arcaeon_instrument._internal.store.protocol import FoundRow
from arcaeon_instrument._internal.store.queries import COLUMNS, HAS_LATER_SUBJECT, Statement, columns_in
from arcaeon_instrument._internal.store.rules import DATE, SEAL_NAMES

_PAGE_BYTES = 1 << 20
_FEWEST_READ_AHEAD = 1 << 14
_JOINED = "min(start), max(start + length(text) + 1), string_agg(text || '\\x0a'::bytea, '' ORDER BY start)"

# Each row comes with the chain value of the row before it, which is the last string in that row's text.
_ROWS = """
    SELECT namespace, generation, line, text, (
        SELECT substring(text FROM length(text) - 33 FOR 32) FROM arcaeon.entries AS before
        WHERE (before.namespace, before.generation) = (own.namespace, own.generation)
            AND before.start < own.start
        ORDER BY start DESC LIMIT 1
    ) FROM arcaeon.entries AS own WHERE {} = ANY(%s)
"""


class Lines:
    """A ledger, its checkpoints or a day's content, as it was when this was made."""

    def __init__(
        self,
        database: Database,
        table: Literal["entries", "checkpoints", "content"],
        namespace: str,
        part: int | str,
    ) -> None:
        self._database, self._key = database, (namespace, part)
        part_column = "day" if table == "content" else "generation"
        self._source = f"arcaeon.{table} WHERE namespace = %s AND {part_column} = %s"
        size = f"SELECT start + length(text) + 1 FROM {self._source} ORDER BY start DESC LIMIT 1"
        # Whoever reads rows may sign, publish or copy them, so they must not be lost in a crash afterwards.
        wait = AWAIT_DURABLE if table == "entries" else "NULL"
        self.size: int = database.rows(f"SELECT ({size}), {wait}", *self._key)[0][0] or 0

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """Yield the bytes from `start` to `end`.

        When the whole is asked for, every stored line is included whole, so that none can hide behind a false
        offset.
        """
        end = self.size if end is None else min(end, self.size)
        if start:
            before = self._select("start", "AND start <= %s ORDER BY start DESC LIMIT 1", start)
        else:
            before = self._select("start", "ORDER BY start LIMIT 1")
        at = before[0][0] if before else 0
        while at < end and start < end:
            stop = min(at + _PAGE_BYTES, end)
            first, last_end, data = self._select(_JOINED, "AND start >= %s AND start < %s", at, stop)[0]
            if data:
                early = max(0, start - first) if start else 0
                late = max(0, last_end - end) if end < self.size else 0
                yield data[early : len(data) - late]
                at = stop
            else:
                following = self._select("start", "AND start >= %s ORDER BY start LIMIT 1", stop)
                at = following[0][0] if following else end

    def lines_backward(self) -> Iterator[bytes]:
        yield b""
        before, most = self.size, 4
        while page := self._select("start, text", f"AND start < %s ORDER BY start DESC LIMIT {most}", before):
            for _, text in page:
                yield from reversed(text.split(b"\n"))  # An edit may have put several lines into one row.
            before, most = page[-1][0], min(most * 4, 1024)

    def records(self, columns: str) -> Iterator[tuple[Any, ...]]:
        """Yield each line's offset and these columns, in order. About a megabyte is read at a time."""
        at = -(1 << 63)
        while following := self._select(
            "start", "AND start >= %s AND start < %s ORDER BY start LIMIT 1", at, self.size
        ):
            first = following[0][0]
            at = min(first + _PAGE_BYTES, self.size)
            yield from self._select(
                f"start, {columns}", "AND start >= %s AND start < %s ORDER BY start", first, at
            )

    def _select(self, columns: str, rest: str, *values: object) -> list[tuple[Any, ...]]:
        return self._database.rows(f"SELECT {columns} FROM {self._source} {rest}", *self._key, *values)


class ContentTable:
    """Reads a namespace's envelopes. While they are asked for in order, it reads ahead."""

    def __init__(self, database: Database, namespace: str, ledgers: Callable[[], list[LedgerName]]) -> None:
        self._database, self._namespace, self._ledgers = database, namespace, ledgers
        self._day, self._end, self._ahead = "", 0, 0
        self._held: dict[int, bytes] = {}
        self._erasures: set[tuple[int, int]] = set()

    def read(self, place: Place) -> bytes | None:
        if place.day != self._day or place.offset not in self._held:
            if place.offset >> 62:  # The database could not even compare such an offset.
                return None
            follows = place.day == self._day and 0 <= place.offset - self._end < _FEWEST_READ_AHEAD
            self._ahead = min(max(self._ahead * 4, _FEWEST_READ_AHEAD), _PAGE_BYTES) if follows else 0
            found = self._database.rows(
                "SELECT start, text FROM arcaeon.content WHERE namespace = %s AND day = %s "
                "AND start BETWEEN %s AND %s",
                self._namespace,
                place.day,
                place.offset,
                place.offset + self._ahead,
            )
            self._day, self._held = place.day, dict(found)
        self._end = place.offset + place.length
        text = self._held.get(place.offset)
        return None if text is None or 0 in text else text

    def new_erasures(self) -> Iterator[Row]:
        where = "FROM arcaeon.entries WHERE op = 'erased' AND namespace = %s"
        new = set(self._database.rows(f"SELECT generation, start {where}", self._namespace)) - self._erasures
        self._erasures |= new
        verified = set(self._ledgers()) if new else set()  # A row outside these ledgers is never verified.
        for place in (each for each in new if (self._namespace, each[0]) in verified):
            query = f"SELECT text {where} AND generation = %s AND start = %s"
            yield from (row_in(text) or {} for (text,) in self._database.rows(query, self._namespace, *place))


# This has the condition and the expression of the index `by_later_subject`, so that it is used.
_HAS_LATER_SUBJECT = f"({HAS_SUBJECTS} AND {SUBJECTS} @> ARRAY[?::text])"


_FIELDS_OF_A_START = ("via", "model", "provider", "agent_version", "capability_version")


def _field(row: str, name: str) -> str:
    """Return SQL for a text field that has no column. It is cut out, because parsing the row is slow."""
    quoted = f"""substring(convert_from({row}.text, 'UTF8') FROM '"{name}": ("([^"\\\\]|\\\\.)*")')"""
    return f"({quoted}::json #>> '{{}}')"


# PostgreSQL computes only those of these columns that a statement uses.
_CALLS = f"""
    SELECT coalesce(s.namespace, e.namespace) AS namespace, coalesce(s.at, e.at) AS at,
        coalesce(s.tool, e.tool) AS tool, coalesce(e.status, 'unfinished') AS status, s.principal,
        coalesce({_field("e", "rule")}, {_field("s", "rule")}) AS rule,
        {", ".join(f"{_field('s', name)} AS {name}" for name in _FIELDS_OF_A_START)},
        substring(
            encode(substr(e.text, position('"duration_us": '::bytea IN e.text) + 15, 13), 'escape')
            FROM '^[0-9]+'
        )::bigint AS duration_us
    FROM (SELECT * FROM entries WHERE op = 'tool.start') AS s
    FULL JOIN (SELECT * FROM entries WHERE op = 'tool.end') AS e USING (namespace, id)
"""


class PostgresIndex:
    """Searches with the database's own indexes."""

    def __init__(self, database: Database, names: list[LedgerName]) -> None:
        self._database, self._names = database, set(names)

    def breaks(self) -> dict[LedgerName, str]:
        return {}

    def select(self, statement: Statement) -> Iterator[list[tuple[str, ...]]]:
        query = statement[0].replace(HAS_LATER_SUBJECT, _HAS_LATER_SUBJECT)
        query = query.replace("FROM calls", f"FROM ({_CALLS}) AS calls")
        query = query.replace("?", "%s").replace("FROM entries", "FROM arcaeon.entries")
        return self._database.pages(query, *statement[1])

    def rows(self, column: Literal["id", "op"], values: Collection[str]) -> list[FoundRow]:
        return [
            FoundRow(LedgerName(namespace, generation), line, text, _links(chain_before, text))
            for namespace, generation, line, text, chain_before in self._database.rows(
                _ROWS.format(column), list(values)
            )
            if (namespace, generation) in self._names
        ]


def _links(chain_before: bytes | None, text: bytes) -> bool:
    """Return whether a row is sound and links from this chain value."""
    walk = ChainWalk(tuple, strict=True)
    walk.chain = GENESIS if chain_before is None else chain_before.decode(errors="replace")
    return bool(list(walk.over([text]))) and not walk.last_break


def index_fault(database: Database, name: LedgerName) -> str | None:
    """Describe the first row whose position or search columns disagree with its text."""
    records = Lines(database, "entries", *name).records(f"line, text, {COLUMNS}")
    offset = 0
    for count, (start, number, text, *columns) in enumerate(records, 1):
        if (start, number) != (offset, count) or columns != columns_in(text):
            return f"line {count}: the columns by which a search finds it disagree with its text"
        if b"\n" in text:
            return f"line {count}: it is stored together with the next line, which a search cannot find"
        offset += len(text) + 1
    return None


def unrecognised(database: Database) -> list[str]:
    """Describe the rows that belong to no ledger and to no day seal."""
    found = []
    for name in map(LedgerName._make, database.rows("SELECT namespace, generation FROM arcaeon.ledgers")):
        if not name.is_valid():
            found.append(f"arcaeon.ledgers lists {_described(*name)}, which is not a valid name")
    for table in ("entries", "checkpoints"):
        for namespace, generation, is_listed in database.rows(_parts_of(table, "generation")):
            if not (is_listed and LedgerName(namespace, generation).is_valid()):
                where = _described(namespace, generation)
                found.append(f"arcaeon.{table} has rows under {where}, which is not a ledger")
    with suppress(NotPermitted):  # The verifier says so itself when it is not given the content.
        for namespace, day, is_listed in database.rows(_parts_of("content", "day")):
            if not (is_listed and LedgerName(namespace).is_valid() and re.fullmatch(DATE, day)):
                where = f"namespace {namespace!a:.80}, day {day!a:.80}"
                found.append(f"arcaeon.content has rows under {where}, which belong to no ledger")
    for collection, pattern in SEAL_NAMES.items():
        for (key,) in database.rows(f"SELECT name FROM arcaeon.shelf_{collection}"):
            if not re.fullmatch(pattern, key):
                found.append(f"arcaeon.shelf_{collection} has {key!a:.80}, which is not part of a day seal")
    return found


def _parts_of(table: str, part: str) -> str:
    """Return a query for a table's distinct namespaces and parts, and whether each has a ledger.

    It jumps from one part to the next through the primary key, so its cost does not grow with the number of
    rows.
    """
    same_part = "AND ledgers.generation = parts.generation" if part == "generation" else ""
    return f"""
        WITH RECURSIVE parts AS (
            (SELECT namespace, {part} FROM arcaeon.{table} ORDER BY 1, 2 LIMIT 1)
            UNION ALL
            SELECT following.* FROM parts, LATERAL (
                SELECT namespace, {part} FROM arcaeon.{table}
                WHERE (namespace, {part}) > (parts.namespace, parts.{part}) ORDER BY 1, 2 LIMIT 1
            ) AS following
        )
        SELECT *, EXISTS (
            SELECT FROM arcaeon.ledgers
            WHERE ledgers.namespace = parts.namespace COLLATE "default" {same_part}
        ) FROM parts
    """


def _described(namespace: str, generation: int) -> str:
    return f"namespace {namespace!a:.80}, generation {generation}"
