"""Tables of lines, read as the files that they stand for."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.entries import Place
from arcaeon_instrument.ledger.lines import row_in
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.store.postgres.database import Database

_PAGE_BYTES = 1 << 20
_FEWEST_READ_AHEAD = 1 << 14
_JOINED = "min(start), max(start + length(text) + 1), string_agg(text || '\\x0a'::bytea, '' ORDER BY start)"


class Lines:
    """One ledger, its checkpoints, or a day's content, as it was when this was made."""

    def __init__(
        self,
        database: Database,
        table: Literal["entries", "checkpoints", "content"],
        namespace: str,
        part: int | str,
    ) -> None:
        self._database, self._key = database, (namespace, part)
        self._source = (
            f"arcaeon.{table} WHERE namespace = %s AND {'day' if table == 'content' else 'generation'} = %s"
        )
        last = self._select("start + length(text) + 1", "ORDER BY start DESC LIMIT 1")
        self.size: int = last[0][0] if last else 0

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """Nothing is cut from either end of the whole, so no line can hide behind a false `start`."""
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
            yield from (text for _, text in page)
            before, most = page[-1][0], min(most * 4, 1024)

    def placed(self) -> Iterator[tuple[int, bytes]]:
        at = 0
        while at < self.size and (
            page := self._select("start, text", "AND start >= %s ORDER BY start LIMIT 200", at)
        ):
            yield from page
            at = page[-1][0] + 1

    def _select(self, columns: str, rest: str, *values: object) -> list[tuple[Any, ...]]:
        return self._database.rows(f"SELECT {columns} FROM {self._source} {rest}", *self._key, *values)


class ContentTable:
    """Reads ahead while envelopes are asked for in order."""

    def __init__(self, database: Database, namespace: str, ledgers: Callable[[], list[LedgerName]]) -> None:
        self._database, self._namespace, self._ledgers = database, namespace, ledgers
        self._day, self._end, self._ahead = "", 0, 0
        self._held: dict[int, bytes] = {}
        self._erasures: set[tuple[int, int]] = set()

    def read(self, place: Place) -> bytes | None:
        if place.day != self._day or place.offset not in self._held:
            if place.offset >> 62:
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
        verified = set(self._ledgers()) if new else set()  # nothing checks a row outside these
        for place in (each for each in new if (self._namespace, each[0]) in verified):
            query = f"SELECT text {where} AND generation = %s AND start = %s"
            yield from (row_in(text) or {} for (text,) in self._database.rows(query, self._namespace, *place))
