"""Finding calls and runs, once or as they come.

An index only says where to look. Everything that a search gives is read from the rows and their envelopes,
and is checked against the chain and the digests on the way.
"""

import os
import re
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import groupby, islice
from operator import attrgetter
from typing import Any, Literal, TypeVar, Unpack

import msgspec

from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.entries import Envelope, parse_envelope, pseudonyms_of
from arcaeon_instrument._internal.ledger.lines import row_in, split_lines
from arcaeon_instrument._internal.ledger.names import LedgerName, any_matches
from arcaeon_instrument._internal.proof.ledger_tree import with_tree
from arcaeon_instrument._internal.proof.notes import BadNote, Checkpoint
from arcaeon_instrument._internal.proof.signing import newest_record
from arcaeon_instrument._internal.reading import (
    MISSING_LEDGER,
    ContentReader,
    Erasures,
    Namespaces,
    is_left_out_of_restore,
    pseudonym_in,
    recovered_ledgers,
)
from arcaeon_instrument._internal.search.filters import STATUSES, Filter, FilterOptions, allows, filter_of
from arcaeon_instrument._internal.search.records import (
    LoadedRow,
    RecordedCall,
    RecordedRun,
    call_in,
    decision_in,
    inherit_values,
    run_in,
    values_from,
)
from arcaeon_instrument._internal.store import queries
from arcaeon_instrument._internal.store.keyring import Ciphers
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.store.protocol import Index, Store
from arcaeon_instrument._internal.store.queries import end_of_whole_rows
from arcaeon_instrument.errors import DamagedLedgerError, InvalidInputError

_MOST_BREAKS = 100
_NAMESPACES_WITH_KEYS_KEPT = 16
_CALL_OPS = ("tool.start", "tool.end")
_POLL_SECONDS = 0.25
_MOST_FOLLOWED_AT_ONCE = 500
# A call that has no end after this long is shown as unfinished, because its process may have died.
UNFINISHED_SECONDS = 5.0
_ROW_OF_A_CALL = re.compile(
    rb'"call": "([0-9a-f]{32})".*"op": "(tool\.start|tool\.end|tool\.context|decision)"'
)

T = TypeVar("T")
Location = str | os.PathLike[str] | None
# The key of a call or a run is its namespace and its id.
Key = tuple[str, ...]

_decode = msgspec.json.Decoder(dict).decode


def find_calls(store: Location = None, **filters: Unpack[FilterOptions]) -> Iterator[RecordedCall]:
    """Yields the calls that `log` would list, oldest first. Raises `DamagedLedgerError` at a break."""
    wanted = filter_of(filters)
    if not set(wanted.status) <= set(STATUSES):
        raise InvalidInputError(f"status is one of: {', '.join(STATUSES)}")
    return _until_a_break(store, wanted, Search.calls)


def find_runs(store: Location = None, **filters: Unpack[FilterOptions]) -> Iterator[RecordedRun]:
    """Yields the runs that `runs` would list, oldest first. Raises `DamagedLedgerError` at a break."""
    return _until_a_break(store, filter_of(filters), Search.runs)


def _until_a_break(
    store: Location, wanted: Filter, find: Callable[["Search", Filter], Iterator[T]]
) -> Iterator[T]:
    with searching(open_store(store), wanted.namespace) as search:
        for found in find(search, wanted):
            if search.breaks:
                break
            yield found
        if search.breaks:
            raise DamagedLedgerError(f"this record is broken: {search.breaks[0]}")


@contextmanager
def searching(store: Store, namespaces: Namespaces = None) -> Iterator["Search"]:
    names = recovered_ledgers(store, namespaces)
    with store.index(names) as index:
        yield Search(store, index, names)


class Search:
    """Searches some ledgers of a store. `breaks` collects whatever does not verify on the way."""

    def __init__(self, store: Store, index: Index, names: list[LedgerName]) -> None:
        self._store, self._index, self.names = store, index, names
        self.breaks: list[str] = []
        self.missing_content = 0
        self.encrypted_content = 0  # This host has no content key for these envelopes.
        # Unwrapping a data key takes longer than reading a call, and finding the erasures takes a pass over
        # the ledgers. So both are kept from page to page.
        self._kept: BoundedDict[str, tuple[Ciphers, Erasures]] = BoundedDict(_NAMESPACES_WITH_KEYS_KEPT)
        self._check_ledgers()

    def calls(self, wanted: Filter) -> Iterator[RecordedCall]:
        return (call for call, _ in self.calls_with_rows(wanted))

    def calls_with_rows(
        self, wanted: Filter, among: Collection[Key] | None = None
    ) -> Iterator[tuple[RecordedCall, list[LoadedRow]]]:
        """Yields calls, oldest first. A resumed call gets its pause's decision, but not its pause's rows."""
        aliases = [pseudonym_in(self._store, each) for each in wanted.subject]
        wanted = self._with_whole_run_ids(wanted)
        matches, patterns = wanted.matcher(), wanted.subject_patterns
        for page in self.pages(wanted) if among is None else [list(among)]:
            by_key = self._rows_of(page)
            calls = [(call_in(rows), rows) for key in page if _is_a_call(rows := by_key.get(key, []))]
            self._follow_links(calls)
            for call, rows in calls:
                if matches(call) and (not aliases or _concerns(call, rows, aliases, patterns)):
                    yield call, rows

    def pages(self, wanted: Filter) -> Iterator[list[Key]]:
        """Yields the keys of the calls that may match, oldest first, a few hundred at a time."""
        aliases = [pseudonym_in(self._store, each) for each in wanted.subject]
        return self._index.select(queries.calls_matching(self._with_whole_run_ids(wanted).query(aliases)))

    def _follow_links(self, calls: list[tuple[RecordedCall, list[LoadedRow]]]) -> None:
        """Gives each resumed call the decision on its pause, and the values that its agent could not read."""
        linked = [
            (call, rows, source) for call, rows in calls if (source := values_from(rows)) or call["resumes"]
        ]
        ids = {each for call, _, source in linked for each in (call["resumes"], source) if each}
        earlier = self._grouped("id", ids) if ids else {}
        for call, rows, source in linked:
            namespace = call["namespace"]
            if call["resumes"] and not call["decision"]:
                call["decision"] = decision_in(earlier.get((namespace, call["resumes"]), []))
            followed = set()
            while source and source not in followed:  # That call may have been resumed without a key too.
                followed.add(source)
                if (namespace, source) not in earlier:
                    earlier |= self._grouped("id", [source])
                of_source = earlier.get((namespace, source), [])
                inherit_values(call, rows, of_source)
                source = values_from(of_source)

    def calls_with_id(self, whole_id: str) -> list[RecordedCall]:
        keys = [(namespace, whole_id) for namespace in dict.fromkeys(name.namespace for name in self.names)]
        return [call for call, _ in self.calls_with_rows(Filter(), keys)]

    def runs(self, wanted: Filter) -> Iterator[RecordedRun]:
        return (run for run, _ in self.runs_with_rows(wanted))

    def runs_with_rows(
        self, wanted: Filter, ids: Collection[str] | None = None
    ) -> Iterator[tuple[RecordedRun, list[LoadedRow]]]:
        """Yields runs. The time, status and namespace apply to the run, and other filters to its calls."""
        wanted = self._with_whole_run_ids(wanted)
        of_calls = replace(wanted, namespace=(), run=(), status=(), since=None, until=None, on=())
        if ids is None and of_calls != Filter():
            ids = {str(call["run"]) for call in self.calls(replace(of_calls, since=wanted.since))}
        for rows in self._rows_of_runs(wanted, ids):
            if rows[0].row.get("op") in ("run.start", "run.end"):
                run = run_in(rows)
                is_wanted = allows(wanted.status, run["status"]) and allows(wanted.run, run["run"])
                if is_wanted and (run["started"] is None or wanted.covers(run["started"])):
                    yield run, rows

    def counted(
        self, columns: Sequence[str], digits: int, since: str, until: str
    ) -> Iterator[tuple[Any, ...]]:
        """Yields the index's counts of calls, as `queries.calls_counted` describes them. No row is read."""
        for page in self._index.select(queries.calls_counted(columns, digits, since, until)):
            yield from page

    def rows_with_op(self, *ops: str) -> list[LoadedRow]:
        return [each for rows in self._grouped("op", ops).values() for each in rows]

    def whole_id(self, start: str) -> str:
        """Returns the id of the one call or run that starts with these digits."""
        start = start.strip().lower()
        if not re.fullmatch("[0-9a-f]{6,32}", start):
            raise InvalidInputError("an id is 6 to 32 hex digits, as `log --json` and `runs` show it")
        found = [each[0] for page in self._index.select(queries.ids_starting(start)) for each in page]
        if len(found) > 1:
            raise InvalidInputError(f"several ids start with {start}: {', '.join(sorted(found))}")
        if not found:
            raise InvalidInputError(f"no call or run has the id {start}")
        return str(found[0])

    def _with_whole_run_ids(self, wanted: Filter) -> Filter:
        return replace(wanted, run=tuple(each if "*" in each else self.whole_id(each) for each in wanted.run))

    def _rows_of_runs(self, wanted: Filter, ids: Collection[str] | None) -> Iterator[list[LoadedRow]]:
        if ids is not None:
            yield from sorted(self._grouped("id", ids).values(), key=lambda rows: str(rows[0].row.get("at")))
            return
        for page in self._index.select(queries.runs_matching(wanted.query(()))):
            by_key = self._rows_of(page)
            yield from (by_key[key] for key in page if key in by_key)

    def _rows_of(self, keys: list[Key]) -> dict[Key, list[LoadedRow]]:
        return self._grouped("id", {key[1] for key in keys}) if keys else {}

    def _grouped(self, column: Literal["id", "op"], values: Collection[str]) -> dict[Key, list[LoadedRow]]:
        """Loads the rows that have one of these values, and groups them by their call or run."""
        groups: dict[Key, list[LoadedRow]] = defaultdict(list)
        values = [queries.storable(each) for each in values if each]  # A damaged row may have no id.
        in_order = sorted(self._index.rows(column, values), key=attrgetter("name", "line"))
        for namespace, of_namespace in groupby(in_order, attrgetter("name.namespace")):
            with self._store.content(namespace) as content:
                kept = self._kept.get(namespace) or (Ciphers(self._store, namespace), Erasures(content))
                self._kept[namespace] = kept
                reader = ContentReader(content, *kept)
                for name, line, text, is_sound in of_namespace:
                    if is_sound and (row := _parsed(text)):
                        key = (namespace, str(row.get("call") or row.get("run")))
                        groups[key].append(self._load(row, name, line, text, reader))
                    else:
                        self._add_break(f"{name}: line {line} has been altered, and is not shown")
        return groups

    def _load(self, row: Row, name: LedgerName, line: int, text: bytes, reader: ContentReader) -> LoadedRow:
        state, content = reader.read_bound_by(row)
        envelope = parse_envelope(content) if content else Envelope()
        if envelope is None or state == "altered":
            state, envelope = "altered", Envelope()
            self._add_break(f"{name}: the content of line {line} has been altered, and is not shown")
        self.missing_content += state == "missing"
        self.encrypted_content += state == "encrypted"
        return LoadedRow(row, name, line, state, envelope, content, text)

    def _check_ledgers(self) -> None:
        """Looks for signs that rows were cut or changed, since a search would not find those rows."""
        retired_through: dict[str, int] = defaultdict(int)
        for each in self.rows_with_op("retired"):
            generation, namespace = each.row.get("generation"), each.name.namespace
            # `retire` signs its rows before it removes anything, so an unsigned one excuses nothing.
            if type(generation) is int and each.line <= self._rows_signed_in(each.name):
                retired_through[namespace] = max(generation, retired_through[namespace])
        broken = self._index.breaks()
        for closing in self.rows_with_op("ledger.close"):
            with self._store.snapshot(closing.name) as snapshot:
                last_line = next(filter(None, snapshot.lines_backward()))
            if _parsed(last_line) != closing.row:
                broken.setdefault(closing.name, f"line {closing.line + 1} was added after it had ended")
        for name in self.names:
            try:
                if fault := broken.get(name) or self._fault_against_checkpoint(name):
                    self._add_break(f"{name}: {fault}")
            except FileNotFoundError:
                is_retired = name.generation <= retired_through[name.namespace]
                if not (is_retired or is_left_out_of_restore(self._store, name)):
                    self._add_break(f"{name}: {MISSING_LEDGER}")

    def _rows_signed_in(self, name: LedgerName) -> int:
        record = newest_record(self._store, name)
        with suppress(BadNote):
            return Checkpoint.in_note(record.checkpoint).size if record else 0
        return 0

    def _fault_against_checkpoint(self, name: LedgerName) -> str | None:
        """Compares a ledger with its newest checkpoint. Only `verify` checks who signed that."""
        try:
            if record := newest_record(self._store, name):
                with_tree(self._store, name, Checkpoint.in_note(record.checkpoint), lambda _: None)
                return None
        except DamagedLedgerError:
            return "it has been cut or rewritten, and no longer matches its checkpoint"
        except BadNote as error:
            return f"unreadable: {error}"
        with self._store.snapshot(name) as snapshot:
            return None if snapshot.size else "it is empty"

    def _add_break(self, what: str) -> None:
        if len(self.breaks) < _MOST_BREAKS and what not in self.breaks:
            self.breaks.append(what)


def _is_a_call(rows: list[LoadedRow]) -> bool:
    return any(each.row.get("op") in _CALL_OPS for each in rows)


def _concerns(call: RecordedCall, rows: list[LoadedRow], aliases: list[str], patterns: list[str]) -> bool:
    naming = (each.row for each in rows if each.row.get("op") in (*_CALL_OPS, "tool.context"))
    named = {alias for row in naming for alias in pseudonyms_of(row)}
    return not named.isdisjoint(aliases) or any(any_matches(patterns, each) for each in call["subjects"])


def _parsed(line: bytes) -> Row | None:
    try:
        return _decode(line)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return row_in(line)  # This is slower, but also reads a line with a byte order mark or a NaN.


def follow_calls(
    store: Store, wanted: Filter, after_each: Callable[[Search], object]
) -> Iterator[RecordedCall]:
    """Yields the calls so far, and then, for ever, each that ends, is decided on, or stays unfinished."""
    read_to: dict[LedgerName, int] = {}
    for name in store.ledgers():
        with suppress(FileNotFoundError), store.snapshot(name) as snapshot:
            read_to[name] = end_of_whole_rows(snapshot)
    # A call may end while the first ones are being listed. It must not be shown twice in the same state.
    newest_shown: deque[object] = deque(maxlen=10_000)
    if any(wanted.has_namespace(name.namespace) for name in read_to):
        with searching(store, _namespaces_in_use(wanted, read_to)) as search:
            for call in search.calls(wanted):
                newest_shown.append(_state_of(call))
                yield call
            after_each(search)
    shown = set(newest_shown)
    running: dict[Key, float] = {}  # This has the time at which each start was seen.
    while True:
        keys: dict[Key, None] = {}
        now = time.monotonic()
        for key, op in _new_rows_of_calls(store, wanted, read_to):
            if op == b"tool.start":
                running[key] = now
            elif op == b"tool.context":
                if wanted.subject and key not in running:  # Without that filter, it has been shown already.
                    keys[key] = None
            else:
                running.pop(key, None)
                keys[key] = None
        for key in [key for key, seen in running.items() if seen < now - UNFINISHED_SECONDS]:
            del running[key]
            keys[key] = None
        if not keys:
            time.sleep(_POLL_SECONDS)
            continue
        with searching(store, _namespaces_in_use(wanted, read_to)) as search:
            waiting = iter(keys)
            while page := list(islice(waiting, _MOST_FOLLOWED_AT_ONCE)):
                yield from (
                    call for call, _ in search.calls_with_rows(wanted, page) if _state_of(call) not in shown
                )
            after_each(search)


def _namespaces_in_use(wanted: Filter, names: Collection[LedgerName]) -> list[str]:
    """Leaves out the wanted namespaces that have no ledger yet, since they may get one later."""
    return [each for each in wanted.namespace if any(any_matches([each], name.namespace) for name in names)]


def _state_of(call: RecordedCall) -> object:
    return call["namespace"], call["call"], call["status"], call["decision"] and call["decision"]["at"]


def _new_rows_of_calls(
    store: Store, wanted: Filter, read_to: dict[LedgerName, int]
) -> Iterator[tuple[Key, bytes]]:
    """Yields the key and the `op` of each new row of a call, and moves `read_to` past them."""
    for name in store.ledgers():
        if not wanted.has_namespace(name.namespace):
            continue
        with suppress(FileNotFoundError), store.snapshot(name) as snapshot:
            start = read_to.get(name, 0)
            read_to[name] = end_of_whole_rows(snapshot)
            for lines in split_lines(snapshot.chunks(start, read_to[name])):
                for found in filter(None, map(_ROW_OF_A_CALL.search, lines)):
                    yield (name.namespace, found[1].decode()), found[2]
