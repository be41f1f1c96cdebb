"""Finding rows without reading every one.

The first part is the SQL that finds calls and runs. SQLite and PostgreSQL both run it, on a table `entries`
whose search columns repeat parts of each row. The second part scans a stretch of a ledger for a few rows, and
parses only those. Nothing here checks the chain: the caller checks the rows that it relies on.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.entries import UNKNOWN_TOOL
from arcaeon_instrument._internal.ledger.lines import row_in, split_lines
from arcaeon_instrument._internal.store.protocol import Query, Snapshot

COLUMNS = "op, id, run, at, tool, status, subject, principal"


Statement = tuple[str, list[Any]]


_decode = msgspec.json.Decoder(dict).decode


def columns_of(row: Row) -> list[str | None]:
    """Return a row's values for `COLUMNS`. The function `append` in PostgreSQL does the same for new rows."""
    get = row.get
    op, authority = get("op"), get("authority")
    values = (
        op,
        get("call") or get("run"),
        get("run") if op == "tool.start" else None,
        get("at") or get("ts"),
        get("tool"),
        get("status"),
        get("subject"),
        authority.get("principal") if type(authority) is dict else None,
    )
    return [value if type(value) is str else None for value in values]


def storable(text: str) -> str:
    """Return text that a database can hold, which has no NUL and no lone surrogate."""
    return text.replace("\0", "\ufffd").encode(errors="replace").decode()


def storable_columns(row: Row) -> list[str | None]:
    return [text and storable(text) for text in columns_of(row)]


def columns_in(line: bytes) -> list[str | None]:
    """Return the search columns of a stored line, which may be damaged."""
    try:
        row = _decode(line)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        row = row_in(line) or {}
    return storable_columns(row) if b"\\u" in line else columns_of(row)


def calls_matching(query: Query) -> Statement:
    """Return a statement for each call's namespace and id, oldest first.

    It may find too many, never too few.
    """
    # Without statistics, SQLite prefers the time index to the narrower one for runs. An expression prevents
    # that.
    at = "(at || '')" if query.run and not query.subject else "at"
    starts = _Conditions("tool.start", query)
    starts.add(f"{at} >= ?", query.since)
    starts.add(f"{at} < ?", query.until)
    starts.add("run = ?", query.run)
    starts.add("principal = ?", query.principal)
    if query.status == "unfinished":
        starts.parts.append(f"NOT {_has('tool.end')}")
    else:
        starts.add(_has("tool.end", "AND other.status = ?"), query.status)
    searches = [starts]

    # An end stands for its call if the start has been retired, or did not know the subject.
    if query.subject or not (query.run or query.principal):
        ends = _Conditions("tool.end", query)
        ends.add("at >= ?", query.since)
        ends.add("at < ?", query.ends_until)
        ends.add("status = ?", query.status)
        same_subject = "AND other.subject = entries.subject" if query.subject else ""
        ends.parts.append(f"NOT {_has('tool.start', same_subject)}")
        searches.append(ends)
    union = " UNION ALL ".join(
        f"SELECT at, line, namespace, id FROM entries WHERE {each}" for each in searches
    )
    values = [value for search in searches for value in search.values]
    return f"SELECT namespace, id FROM ({union}) AS found ORDER BY at, line", values


def runs_matching(query: Query) -> Statement:
    """Return a statement for each run's namespace and id, oldest first."""
    runs = _Conditions("run.start", Query(query.namespace))
    runs.add("at >= ?", query.since)
    runs.add("at < ?", query.until)
    runs.add("id = ?", query.run)
    return f"SELECT namespace, id FROM entries WHERE {runs} ORDER BY at, line", runs.values


def ids_starting(prefix: str) -> Statement:
    """Return a statement for a few of the ids that start with `prefix`."""
    return "SELECT DISTINCT id FROM entries WHERE id >= ? AND id < ? LIMIT 10", [prefix, f"{prefix}~"]


def _has(op: str, more: str = "") -> str:
    """Return the condition that the same call also has a row with this op."""
    same = f"other.id = entries.id AND other.namespace = entries.namespace AND other.op || '' = '{op}'"
    return f"EXISTS (SELECT 1 FROM entries AS other WHERE {same} {more})"


class _Conditions:
    """A WHERE clause and its values."""

    def __init__(self, op: str, query: Query) -> None:
        column = "op || ''" if query.run and not query.subject else "op"  # This also avoids the time index.
        self.parts = [f"{column} = '{op}'"]
        self.values: list[str] = []
        self.add("namespace = ?", query.namespace)
        self.add("subject = ?", query.subject)
        self.add(f"tool IN (?, '{UNKNOWN_TOOL}')", query.tool)

    def add(self, condition: str, value: str | None) -> None:
        """Add a condition, unless its value is None."""
        if value is not None:
            self.parts.append(condition)
            self.values.append(storable(value))

    def __str__(self) -> str:
        return " AND ".join(self.parts)


def first_row(snapshot: Snapshot) -> Row | None:
    """Return a ledger's first row, if it is short, as `ledger.open` is."""
    return row_in(b"".join(snapshot.chunks(0, 1 << 14)).partition(b"\n")[0])


def end_of_whole_rows(snapshot: Snapshot) -> int:
    """Return the offset just after the last LF."""
    return snapshot.size - len(next(snapshot.lines_backward()))


def rows_with(mark: bytes, snapshot: Snapshot, start: int, end: int | None) -> Iterator[Row]:
    """Yield the rows between two offsets whose text contains `mark`."""
    for lines in split_lines(snapshot.chunks(start, end)):
        for line in lines:
            if line.find(mark) >= 0:
                try:
                    yield _decode(line)
                except (ValueError, RecursionError, msgspec.MsgspecError):
                    continue


def run_rows(snapshot: Snapshot, start: int, end: int | None = None, run: str = "") -> Iterator[Row]:
    """Yield the rows, between two offsets, of the runs whose ids start with `run`."""
    marked = rows_with(f'"run": "{run}'.encode(), snapshot, start, end)
    return (row for row in marked if type(row.get("run")) is str and row["run"].startswith(run))


class _Artefact(msgspec.Struct, gc=False):
    digest: str


class _SpanRow(msgspec.Struct, gc=False):
    op: str = ""
    call: str = ""
    run: str | None = None
    tool: str | None = None
    agent: str | None = None
    at: str = ""
    via: str = ""
    source: str = ""
    status: str = "ended"
    artefact: _Artefact | None = None


_decode_span_row = msgspec.json.Decoder(_SpanRow).decode


def recorded_in(lines: list[bytes]) -> tuple[dict[str, list[Any]], list[tuple[str, str]]]:
    """Return what these lines say about the calls and runs that came from spans.

    The first result has the fields of a `RecordedState` for each start, by id. The second has the id and
    status of each end whose start is not among these lines.
    """
    starts: dict[str, list[Any]] = {}
    ends = []
    for text in lines:
        try:
            row = _decode_span_row(text)
        except (ValueError, RecursionError, msgspec.MsgspecError):
            continue
        key = row.call or row.run or ""
        if row.op in ("tool.end", "run.end"):
            if key in starts:
                starts[key][-1] = row.status
            else:
                ends.append((key, row.status))
        elif row.via == "otel" or row.source == "otel":
            starts[key] = [row.run, row.tool or row.agent, row.at, row.artefact and row.artefact.digest, None]
    return starts, ends
