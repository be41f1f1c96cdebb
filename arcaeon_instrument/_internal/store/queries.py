"""Finding rows without reading every one.

The first part is the SQL that finds calls and runs. SQLite and PostgreSQL both run it, on a table `entries`
whose search columns repeat parts of each row. The second part scans a stretch of a ledger for a few rows, and
parses only those. Nothing here checks the chain: the caller checks the rows that it relies on.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.entries import UNKNOWN_TOOL
from arcaeon_instrument._internal.ledger.lines import row_in, split_lines
from arcaeon_instrument._internal.store.protocol import Query, Snapshot

COLUMNS = "op, id, run, at, tool, status, subject, principal"
# Each database also has a relation `calls`, with one row for each call. It has these columns, `at` and
# `duration_us`.
CALL_COLUMNS = (
    *("namespace", "tool", "status", "principal", "via", "rule"),
    *("model", "provider", "agent_version", "capability_version"),
)
# This says that a pseudonym is among a row's `subjects`. Each database puts its own SQL in its place.
HAS_LATER_SUBJECT = "has_later_subject(?)"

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
    # The column `subject` has only a row's first subject, so the others are looked up one by one.
    by_subject = [_any_of("subject", query.subjects)]
    by_subject += [(HAS_LATER_SUBJECT, [each]) for each in query.subjects]
    searches = [_starts(query, *each) for each in by_subject]
    # An end stands for its call if the start has been retired, or did not know the subject.
    if query.subjects or not (query.runs or query.principals):
        searches += [_ends(query, *each) for each in by_subject]
    # A call may have got its subject from a later row.
    for of_subject, subjects in by_subject if query.subjects else ():
        named_later = f"id IN (SELECT id FROM entries WHERE op = 'tool.context' AND {of_subject})"
        searches += [find(query, named_later, subjects) for find in (_starts, _ends)]
    union = " UNION ALL ".join(
        f"SELECT at, line, namespace, id FROM entries WHERE {each}" for each in searches
    )
    order = "GROUP BY namespace, id ORDER BY min(at), min(line)" if query.subjects else "ORDER BY at, line"
    values = [value for search in searches for value in search.values]
    return f"SELECT namespace, id FROM ({union}) AS found {order}", values


def _starts(query: Query, of_subject: str, subjects: Sequence[str]) -> "_Conditions":
    has_own_index = _has_own_index(of_subject) or bool(query.runs and not subjects)
    starts = _Conditions("tool.start", query, query.until, by_time=not has_own_index)
    starts.add(of_subject, subjects)
    starts.add(*_any_of("run", query.runs))
    starts.add(*_any_of("principal", query.principals))
    status, statuses = _any_of("other.status", query.statuses)
    ended_so = _has("tool.end", f"AND {status}")
    starts.add(f"({ended_so} OR NOT {_has('tool.end')})" if "unfinished" in statuses else ended_so, statuses)
    return starts


def _ends(query: Query, of_subject: str, subjects: Sequence[str]) -> "_Conditions":
    ends = _Conditions("tool.end", query, query.ends_until, by_time=not _has_own_index(of_subject))
    ends.add(of_subject, subjects)
    ends.add(*_any_of("status", query.statuses))
    ends.parts.append(f"NOT {_has('tool.start', 'AND other.subject = entries.subject' if subjects else '')}")
    return ends


def _has_own_index(of_subject: str) -> bool:
    """Say whether a condition is answered by an index that does not have the time."""
    return of_subject.startswith((HAS_LATER_SUBJECT, "id IN"))


def runs_matching(query: Query) -> Statement:
    """Return a statement for each run's namespace and id, oldest first."""
    runs = _Conditions("run.start", query._replace(tools=()), query.until, by_time=True)
    runs.add(*_any_of("id", query.runs))
    return f"SELECT namespace, id FROM entries WHERE {runs} ORDER BY at, line", runs.values


def calls_counted(columns: Sequence[str], digits: int, since: str, until: str) -> Statement:
    """Return a statement that groups calls by the first digits of their time, and by some `CALL_COLUMNS`.

    Each result has those values, the number of calls, and their total and longest duration.
    """
    keys = ", ".join([f"substr(at, 1, {digits})", *columns])
    measures = "count(*), sum(duration_us), max(duration_us)"
    statement = f"SELECT {keys}, {measures} FROM calls WHERE at >= ? AND at < ? GROUP BY {keys}"
    return statement, [since, until or "~"]


def ids_starting(prefix: str) -> Statement:
    """Return a statement for a few of the ids that start with `prefix`."""
    return "SELECT DISTINCT id FROM entries WHERE id >= ? AND id < ? LIMIT 10", [prefix, f"{prefix}~"]


def _has(op: str, more: str = "") -> str:
    """Return the condition that the same call also has a row with this op."""
    same = f"other.id = entries.id AND other.namespace = entries.namespace AND other.op || '' = '{op}'"
    return f"EXISTS (SELECT 1 FROM entries AS other WHERE {same} {more})"


def _any_of(column: str, patterns: Sequence[str]) -> tuple[str, Sequence[str]]:
    """Return the condition that a column matches one of these patterns, and its values."""
    if not any("*" in each for each in patterns):
        return f"{column} IN ({', '.join('?' * len(patterns))})", patterns
    # The signs that are special to LIKE may act as wildcards, because finding too many is allowed.
    likes = [each.replace("*", "%").replace("\\", "_") for each in patterns]
    return f"({' OR '.join([f'{column} LIKE ?'] * len(likes))})", likes


class _Conditions:
    """A WHERE clause and its values."""

    def __init__(self, op: str, query: Query, until: str | None, *, by_time: bool) -> None:
        # Without statistics, SQLite prefers the time index to a narrower one. An expression prevents that.
        hidden = "" if by_time else " || ''"
        self.parts = [f"op{hidden} = '{op}'"]
        self.values: list[str] = []
        self.add(f"(at{hidden}) >= ?", [query.since] if query.since else [])
        self.add(f"(at{hidden}) < ?", [until] if until else [])
        self.add(*_any_of("namespace", query.namespaces))
        self.add(*_any_of("tool", [*query.tools, UNKNOWN_TOOL] if query.tools else []))

    def add(self, condition: str, values: Sequence[str]) -> None:
        """Add a condition, unless it has no values."""
        if values:
            self.parts.append(condition)
            self.values += map(storable, values)

    def __str__(self) -> str:
        return " AND ".join(self.parts)


def first_row(snapshot: Snapshot) -> Row | None:
    """Return a ledger's first row, if it is short, as `ledger.open` is."""
    return row_in(b"".join(snapshot.chunks(0, 1 << 14)).partition(b"\n")[0])


def end_of_whole_rows(snapshot: Snapshot) -> int:
    """Return the offset just after the last LF."""
    return snapshot.size - len(next(snapshot.lines_backward()))


def rows_with(
    mark: bytes, snapshot: Snapshot, start: int, end: int | None, *, unless: bytes | None = None
) -> Iterator[Row]:
    """Yield the rows between two offsets whose text contains `mark`, and does not contain `unless`."""
    for lines in split_lines(_thinned(chunk, mark) for chunk in snapshot.chunks(start, end)):
        for line in lines:
            if line.find(mark) >= 0 and (unless is None or line.find(unless) < 0):
                try:
                    yield _decode(line)
                except (ValueError, RecursionError, msgspec.MsgspecError):
                    continue


def _thinned(chunk: bytes, mark: bytes) -> bytes:
    """If a chunk lacks the mark, drop its whole lines. Its two ends may belong to lines that have it."""
    return chunk if mark in chunk else chunk[: chunk.find(b"\n") + 1] + chunk[chunk.rfind(b"\n") + 1 :]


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
    subject: str | None = None
    artefact: _Artefact | None = None


_decode_span_row = msgspec.json.Decoder(_SpanRow).decode


def recorded_in(lines: list[bytes]) -> tuple[dict[str, list[Any]], list[tuple[str, str | None, bool]]]:
    """Return what these lines say about the calls and runs that came from spans.

    The first result has the fields of a `RecordedState` for each start, by id, except the namespace. The
    second has the id, `status` and `has_subject` of each later row whose start is not among these lines.
    """
    starts: dict[str, list[Any]] = {}
    later = []
    for text in lines:
        try:
            row = _decode_span_row(text)
        except (ValueError, RecursionError, msgspec.MsgspecError):
            continue
        key = row.call or row.run or ""
        if row.op in ("tool.end", "run.end", "tool.context"):
            status = None if row.op == "tool.context" else row.status
            if start := starts.get(key):
                start[-2:] = status or start[-2], bool(row.subject) or start[-1]
            else:
                later.append((key, status, bool(row.subject)))
        elif row.via == "otel" or row.source == "otel":
            digest = row.artefact and row.artefact.digest
            starts[key] = [row.run, row.tool or row.agent, row.at, digest, None, bool(row.subject)]
    return starts, later
