"""The store protocol, on PostgreSQL."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from arcaeon_instrument.ledger.entries import Place
from arcaeon_instrument.ledger.lines import row_in
from arcaeon_instrument.ledger.names import LedgerName, with_predecessors
from arcaeon_instrument.store.files import PRIVATE_FOLDER
from arcaeon_instrument.store.keys import SIGNING_KEY_VARIABLE, SUBJECT_KEY_VARIABLE, find_key
from arcaeon_instrument.store.postgres import moving
from arcaeon_instrument.store.postgres.appender import Appender
from arcaeon_instrument.store.postgres.database import Database, NoSchema, NotPermitted
from arcaeon_instrument.store.postgres.inbox import turn_at_the_inbox
from arcaeon_instrument.store.postgres.index import PostgresIndex
from arcaeon_instrument.store.postgres.lines import ContentTable, Lines
from arcaeon_instrument.store.postgres.setup import Schema
from arcaeon_instrument.store.postgres.shelves import CheckpointTable, Heartbeats, TableShelf
from arcaeon_instrument.store.postgres.writer import PostgresWriter
from arcaeon_instrument.store.protocol import (
    CheckpointLog,
    Content,
    Copy,
    Identity,
    Inbox,
    Index,
    RunOwners,
    Shelf,
    ShelfName,
    Snapshot,
    StoredLine,
)
from arcaeon_instrument.store.queries import COLUMNS, storable_columns
from arcaeon_instrument.store.removal import retired_content

_SLOW_WORK_SECONDS = 300  # hashing a long ledger, or reading its runs, sends the lock's connection nothing
_BLANK = (
    "UPDATE arcaeon.content SET text = convert_to(repeat(' ', length(text)), 'UTF8') WHERE namespace = %s"
)
_ERASED_AT_ONCE = 2000
_DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"


def _parts_of(table: str, part: str) -> str:
    """Return a query for a table's distinct namespaces and parts, and whether each has a ledger."""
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
            SELECT FROM arcaeon.ledgers WHERE ledgers.namespace = parts.namespace COLLATE "default" {same_part}
        ) FROM parts
    """


def _described(namespace: str, generation: int) -> str:
    return f"namespace {namespace!a:.80}, generation {generation}"


class PostgresStore:
    makes_keys = False

    def __init__(self, url: str) -> None:
        self._database = Database(url)
        self._setup = Schema(self._database)
        self._heartbeats = Heartbeats(self._database)
        self._may_read: bool | None = None
        self.location, self.address = self._database.location, url

    def identity(self) -> Identity:
        return self._setup.identity()

    def check_spelling(self, namespace: str) -> None:
        """The first write refuses it, since making a recorder must not wait for the network."""

    def check_keys(self) -> None:
        for variable in (SIGNING_KEY_VARIABLE, SUBJECT_KEY_VARIABLE):
            find_key(variable, None)

    def writer(self, namespace: str) -> PostgresWriter:
        return PostgresWriter(Appender(self._database, self._setup, namespace), self._database)

    def ledgers(self) -> list[LedgerName]:
        with suppress(NoSchema):
            self.identity()
            query = "SELECT * FROM arcaeon.ledgers"
            found = map(LedgerName._make, self._database.rows(query))
            return with_predecessors([name for name in found if name.is_valid()])
        return []

    def unrecognised(self) -> list[str]:
        try:
            self.identity()
        except NoSchema:
            return []
        found = []
        for name in map(LedgerName._make, self._database.rows("SELECT * FROM arcaeon.ledgers")):
            if not name.is_valid():
                found.append(f"arcaeon.ledgers lists {_described(*name)}, which is not a valid name")
        for table in ("entries", "checkpoints"):
            for namespace, generation, is_listed in self._database.rows(_parts_of(table, "generation")):
                if not (is_listed and LedgerName(namespace, generation).is_valid()):
                    where = _described(namespace, generation)
                    found.append(f"arcaeon.{table} has rows under {where}, which is not a ledger")
        with suppress(NotPermitted):  # the verifier says so when it is not given the content
            for namespace, day, is_listed in self._database.rows(_parts_of("content", "day")):
                if not (is_listed and LedgerName(namespace).is_valid() and re.fullmatch(_DATE, day)):
                    where = f"namespace {namespace!a:.80}, day {day!a:.80}"
                    found.append(f"arcaeon.content has rows under {where}, which belong to no ledger")
        for which, pattern in (
            ("days", rf"index\.json|{_DATE}\.(json|ots|tsr)"),
            ("openings", rf"{_DATE}\.json"),
        ):
            for (key,) in self._database.rows(f"SELECT name FROM arcaeon.shelf_{which}"):
                if not re.fullmatch(pattern, key):
                    found.append(f"arcaeon.shelf_{which} has {key!a:.80}, which is not part of a day seal")
        return found

    def index_fault(self, name: LedgerName) -> str | None:
        size = Lines(self._database, "entries", *name).size
        query = (
            f"SELECT start, line, text, {COLUMNS} FROM arcaeon.entries "
            "WHERE namespace = %s AND generation = %s AND start >= %s AND start < %s ORDER BY start LIMIT 1000"
        )
        count, offset, after = 0, 0, -(1 << 63)
        while page := self._database.rows(query, *name, after, size):
            for start, line, text, *columns in page:
                count += 1
                if (start, line) != (offset, count) or columns != storable_columns(row_in(text) or {}):
                    return f"line {count}: the columns by which a search finds it disagree with its text"
                offset += len(text) + 1
            after = page[-1][0] + 1
        return None

    def newest_sizes(self, namespaces: Collection[str]) -> dict[LedgerName, int]:
        query = """
            SELECT wanted, last.* FROM unnest(%s::text[]) AS wanted, LATERAL (
                SELECT generation, start + length(text) + 1 FROM arcaeon.entries
                WHERE namespace = wanted ORDER BY generation DESC, start DESC LIMIT 1
            ) AS last
        """
        with suppress(NoSchema):
            found = self._database.rows(query, list(namespaces))
            return {LedgerName(namespace, generation): size for namespace, generation, size in found}
        return {}

    def newest(self, namespace: str) -> LedgerName | None:
        with suppress(NoSchema):
            query = "SELECT max(generation) FROM arcaeon.ledgers WHERE namespace = %s"
            if generation := self._database.rows(query, namespace, quickly=True)[0][0]:
                return LedgerName(namespace, generation)
        return None

    def snapshot(self, name: LedgerName) -> AbstractContextManager[Snapshot]:
        if (lines := Lines(self._database, "entries", *name)).size <= 0:
            raise FileNotFoundError(f"{self.location} has no ledger {name}")
        return nullcontext(lines)

    def checkpoints(self, name: LedgerName) -> AbstractContextManager[Snapshot]:
        return nullcontext(Lines(self._database, "checkpoints", *name))

    @contextmanager
    def signing(self, name: LedgerName) -> Iterator[CheckpointLog]:
        with self._database.locked(f"signing {name}", _SLOW_WORK_SECONDS) as connection:
            yield CheckpointTable(self._database, connection, name)

    def tree_cache(self, name: LedgerName, *, create: bool = False) -> Path:
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = Path(caches, "arcaeon-instrument", self.identity().store.encode().hex()[:64])
        if create:
            folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        return folder / f"{name}.tree"

    def remove_through(self, last: LedgerName, *, unsure_from: str | None) -> None:
        namespace = last.namespace
        sizes = {
            day: Lines(self._database, "content", namespace, day).size for day in self.content_days(namespace)
        }
        names = [name for name in self.ledgers() if name.namespace == namespace]
        blank_to, days = retired_content(self.snapshot, names, last, sizes, unsure_from)
        with self._database.locked(f"retiring {namespace}", _SLOW_WORK_SECONDS) as connection:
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

    def is_unreplayed(self, name: LedgerName) -> bool:
        return False

    replayed_part = snapshot

    def require_original(self) -> None:
        self.identity()

    def content(self, namespace: str) -> AbstractContextManager[Content | None]:
        if self._may_read is None:
            query = "SELECT has_table_privilege('arcaeon.content', 'SELECT')"
            self._may_read = self._database.rows(query)[0][0]
        return nullcontext(ContentTable(self._database, namespace, self.ledgers) if self._may_read else None)

    def content_days(self, namespace: str) -> list[str]:
        days, query = [""], "SELECT min(day) FROM arcaeon.content WHERE namespace = %s AND day > %s"
        while day := self._database.rows(query, namespace, days[-1])[0][0]:
            days.append(day)
        return days[1:]

    def stored_lines(self, namespace: str) -> Iterator[StoredLine]:
        for day in self.content_days(namespace):
            yield from (
                StoredLine(day, *each) for each in Lines(self._database, "content", namespace, day).placed()
            )

    def erase(self, namespace: str, places: Sequence[Place], days: Collection[str]) -> None:
        for at in range(0, len(places), _ERASED_AT_ONCE):
            some = places[at : at + _ERASED_AT_ONCE]
            query = f"{_BLANK} AND (day, start) IN (SELECT * FROM unnest(%s::text[], %s::bigint[]))"
            self._database.rows(query, namespace, [each.day for each in some], [each.offset for each in some])
        for day in days:
            self._database.rows(
                "DELETE FROM arcaeon.content WHERE namespace = %s AND day = %s", namespace, day
            )

    def erase_leftovers(self, marks: Collection[bytes]) -> None:
        """Nothing is ever torn here. Old row versions are the server's to remove."""

    def index(self, names: list[LedgerName]) -> AbstractContextManager[Index]:
        return nullcontext(PostgresIndex(self._database, names))

    def shelf(self, which: ShelfName) -> Shelf:
        return TableShelf(self._database, self._setup, which)

    def inbox(self) -> AbstractContextManager[Inbox]:
        return turn_at_the_inbox(self._database)

    @contextmanager
    def sealing(self) -> Iterator[None]:
        with self._database.locked("sealing", _SLOW_WORK_SECONDS):
            yield

    def owners(self) -> RunOwners:
        return self._heartbeats

    def subject_key(self) -> bytes | None:
        with suppress(NoSchema):
            return self._setup.subject_key(self.identity())
        return find_key(SUBJECT_KEY_VARIABLE, None)

    def signing_seed(self, *, create: bool = False) -> bytes | None:
        return find_key(SIGNING_KEY_VARIABLE, None)

    def fill_from(self, copy: Copy) -> None:
        moving.fill(self._database, copy)

    def create(self) -> None:
        self._setup.prepare()
