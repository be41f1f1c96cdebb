"""The feed for a SIEM: one event for each row, delivered at least once.

The ledger is the queue. A feed reads on from a position that is kept in the store, and moves that position
only after the destination has taken the events. So an outage or a restart loses nothing, and no agent waits.
"""

import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from hashlib import sha256
from itertools import islice
from typing import Literal, get_args
from urllib.parse import unquote, urlsplit

import msgspec

from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.exporters.events import Event, as_ocsf, as_otlp, break_event, event_of
from arcaeon_instrument._internal.exporters.periodic import PeriodicExporter, positive
from arcaeon_instrument._internal.ledger.chain import GENESIS, ChainWalk
from arcaeon_instrument._internal.ledger.lines import Unterminated, json_line, split_lines
from arcaeon_instrument._internal.ledger.names import LedgerName, any_matches
from arcaeon_instrument._internal.proof.http import Connection
from arcaeon_instrument._internal.reading import MISSING_LEDGER
from arcaeon_instrument._internal.recording.options import from_environment
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.store.protocol import Snapshot, Store
from arcaeon_instrument._internal.store.queries import end_of_whole_rows, rows_with
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError

Format = Literal["json", "ocsf"]

MOST_EVENTS_AT_ONCE = 500
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+: [ -~]*", re.ASCII)
_TAIL_BYTES = 64  # These include the last row's chain value, which depends on every row before it.
# An end's event repeats what its start said. A feed remembers this many starts, and after a restart it looks
# for them in this many bytes before its position.
_MOST_STARTS, _RECALLED_BYTES = 20_000, 256 << 10

logger = logging.getLogger("arcaeon_instrument")


class NotDelivered(ArcaeonError):
    """The destination did not take some events. They will be sent again."""


class Destination:
    """Standard output, an HTTP endpoint that takes JSON lines, or an OTLP logs endpoint."""

    def __init__(self, to: str, format: Format, headers: Mapping[str, str] | None) -> None:
        if format not in get_args(Format):
            raise InvalidInputError(f"format is {format!r}; use json or ocsf")
        self._spelled: Callable[[Event], Event] = as_ocsf if format == "ocsf" else dict
        self._connection = None
        self.label = "standard output"
        if to != "-":
            try:
                parts = urlsplit(to)
                self._connection = Connection(f"{parts.scheme}://{parts.netloc}")
            except ValueError:
                raise InvalidInputError(
                    "a feed goes to -, or to an http(s):// URL with no password"
                ) from None
            self.label = self._connection.url  # The rest of the URL may hold a token.
            self._target = f"{parts.path}?{parts.query}" if parts.query else parts.path
            self._is_otlp = parts.path.rstrip("/").endswith("/v1/logs")
            self._headers = _checked_headers(headers)

    def send(self, events: list[Event]) -> None:
        """Returns once the destination has taken all of the events. Raises `NotDelivered` otherwise."""
        bodies = list(map(self._spelled, events))
        if self._connection is None:
            sys.stdout.writelines(json_line(body, spaced=False) for body in bodies)
            sys.stdout.flush()
            return
        content = as_otlp(events, bodies) if self._is_otlp else msgspec.json.Encoder().encode_lines(bodies)
        headers = {"content-type": "application/json" if self._is_otlp else "application/x-ndjson"}
        try:
            answer = self._connection.request(
                "POST", self._target, content=content, headers=headers | self._headers
            )
        except ArcaeonError as error:
            raise NotDelivered(f"events were not delivered to {self.label}: {error}") from None
        if answer.status == 413 and len(events) > 1:
            self.send(events[: len(events) // 2])
            self.send(events[len(events) // 2 :])
        elif not 200 <= answer.status < 300:
            advice = "; give its credential in ARCAEON_FEED_HEADERS" if answer.status in (401, 403) else ""
            raise NotDelivered(
                f"events were not delivered to {self.label}: it answered {answer.status}{advice}"
            )
        elif rejected := re.search(r'"rejectedLogRecords":\s*"?([1-9]\d*)', answer.text):
            # OTLP forbids sending these again, and does not say which they were.
            logger.error("%s took a batch of events, but rejected %s of them", self.label, rejected[1])


def _checked_headers(given: Mapping[str, str] | None) -> dict[str, str]:
    if given is None:
        pairs = (each.partition("=") for each in (from_environment("feed_headers") or "").split(",") if each)
        given = {name.strip(): unquote(value).strip() for name, _, value in pairs}
    if not all(value and _HEADER.fullmatch(f"{name}: {value}") for name, value in given.items()):
        raise InvalidInputError("a feed's headers are NAME=VALUE pairs of plain ASCII, with commas between")
    return {name.lower(): value for name, value in given.items()}


class Position(msgspec.Struct, frozen=True, omit_defaults=True):
    """How much of one ledger has been delivered."""

    length: int = 0
    rows: int = 0
    chain: str = GENESIS
    tail: bytes = b""  # These are the last bytes that were read, by which a rewritten ledger is noticed.
    is_finished: bool = False  # The ledger has a successor, so nothing more will be added to it.
    is_missing: bool = False


class Feed:
    """Delivers the new rows of a store. Several may share a name, and then some events may come twice."""

    def __init__(
        self,
        store: Store,
        to: str,
        *,
        format: Format = "json",
        name: str | None = None,
        namespaces: Sequence[str] = (),
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if name is not None and not _NAME.fullmatch(name):
            raise InvalidInputError("a feed's name is 1 to 64 lower-case letters, digits, '.', '_' or '-'")
        self._store = store
        self._destination = Destination(to, format, headers)
        # With one default name for all, a second destination would take events away from the first.
        self._name = name or sha256(f"{format} {to}".encode(errors="replace")).hexdigest()[:16]
        self._namespaces = namespaces or ["*"]
        self._starts: BoundedDict[tuple[str, str], Event] = BoundedDict(_MOST_STARTS)
        self._read_to: dict[LedgerName, Position] = {}
        self.breaks = 0

    def deliver(self) -> int:
        """Delivers every row that is there now, and returns how many events that was."""
        if not self._store.ledgers() and not self._read_to:
            return 0
        self._store.require_original()
        positions, delivered = self._stored_positions(), 0
        news = self._news(dict(positions))
        while batch := list(islice(news, MOST_EVENTS_AT_ONCE)):
            if events := [event for _, _, event in batch if event]:
                self._destination.send(events)
            positions.update((str(name), position) for name, position, _ in batch)
            self._store.key_values("feeds").write(self._name, msgspec.json.encode(positions))
            delivered += len(events)
            self.breaks += sum(event["type"] == "break" for event in events)
        return delivered

    def _stored_positions(self) -> dict[str, Position]:
        stored = self._store.key_values("feeds").read(self._name)
        try:
            return msgspec.json.decode(stored or b"{}", type=dict[str, Position])
        except (ValueError, msgspec.MsgspecError):
            logger.error("The position of the feed %r cannot be read, so it starts again", self._name)
            return {}

    def _news(self, positions: dict[str, Position]) -> Iterator[tuple[LedgerName, Position, Event | None]]:
        """Yields each new event, with the position that its delivery leads to."""
        store = self._store
        known = filter(None, map(LedgerName.parse, positions))
        names = sorted(
            name for name in {*store.ledgers(), *known} if any_matches(self._namespaces, name.namespace)
        )
        newest = {name.namespace: name for name in names}
        sizes = store.newest_sizes(newest)
        for name in names:
            position = positions.get(str(name), Position())
            if position.is_finished or (sizes.get(name) == position.length and not position.is_missing):
                continue
            has_successor = name != newest[name.namespace]
            try:
                yield from self._news_of(name, position, is_written_to=name in sizes)
                position = self._read_to[name]
            except FileNotFoundError:
                if not (position.is_missing or self._was_retired(name, names)):
                    position = msgspec.structs.replace(position, is_missing=True)
                    yield name, position, break_event(name, position.rows, position.tail, MISSING_LEDGER)
            if has_successor:
                yield name, msgspec.structs.replace(position, is_finished=True), None

    def _news_of(
        self, name: LedgerName, position: Position, *, is_written_to: bool
    ) -> Iterator[tuple[LedgerName, Position, Event | None]]:
        durable = self._durable_length(name, position) if is_written_to else None
        with self._store.snapshot(name) as snapshot:
            if _tail_at(snapshot, position.length) != position.tail:
                reason = "rows that the feed had sent were cut or changed, so it sends this ledger again"
                yield name, Position(), break_event(name, position.rows, position.tail, reason)
                position = Position()
            if self._read_to.get(name) != position:
                self._recall_starts(name, snapshot, position.length)
            end = end_of_whole_rows(snapshot) if durable is None else durable
        self._read_to[name] = position
        walk = ChainWalk(tuple, strict=True)
        walk.line, walk.chain = position.rows, position.chain
        while lines := self._next_lines(name, position.length, end):
            for text in lines:
                event = self._event_for(name, walk, text)
                tail = (position.tail + text[-_TAIL_BYTES:] + b"\n")[-_TAIL_BYTES:]
                position = Position(position.length + len(text) + 1, walk.line, walk.chain, tail)
                self._read_to[name] = position
                yield name, position, event

    def _durable_length(self, name: LedgerName, position: Position) -> int | None:
        """Returns how much of the ledger is on disk, so that no power cut can take back an event."""
        with self._store.snapshot(name) as snapshot:
            if end_of_whole_rows(snapshot) == position.length:
                return position.length
        with closing(self._store.writer(name.namespace)) as writer:
            settled = writer.settle()
        return settled.length if settled.name == name else None

    def _next_lines(self, name: LedgerName, start: int, end: int) -> list[bytes]:
        """Returns some whole lines. Nothing stays open while they are sent, which can take long."""
        with self._store.snapshot(name) as snapshot:
            lines = next(filter(None, split_lines(snapshot.chunks(start, end))), [])
        return [line for line in lines if not isinstance(line, Unterminated)]

    def _event_for(self, name: LedgerName, walk: ChainWalk, text: bytes) -> Event | None:
        rows = list(walk.over([text]))
        if walk.last_break == walk.line:
            return break_event(name, walk.line, text, "this line does not continue the hash chain")
        if not rows:
            return None  # It is a blank line.
        key = (name.namespace, str(rows[0].get("call")))
        event = event_of(name, walk.line, text, rows[0], self._starts.get(key))
        if event["type"] == "start":
            self._starts[key] = event
        return event

    def _recall_starts(self, name: LedgerName, snapshot: Snapshot, length: int) -> None:
        for row in rows_with(b'"op": "tool.start"', snapshot, max(0, length - _RECALLED_BYTES), length):
            self._starts[name.namespace, str(row.get("call"))] = event_of(name, 0, b"", row, None)

    def _was_retired(self, name: LedgerName, names: list[LedgerName]) -> bool:
        for later in (each for each in names if each.namespace == name.namespace and each > name):
            with suppress(FileNotFoundError), self._store.snapshot(later) as snapshot:
                through = (row.get("generation") for row in rows_with(b'"op": "retired"', snapshot, 0, None))
                if any(type(each) is int and each >= name.generation for each in through):
                    return True
        return False


def _tail_at(snapshot: Snapshot, length: int) -> bytes:
    return b"".join(snapshot.chunks(max(0, length - _TAIL_BYTES), length))


class FeedExporter(PeriodicExporter):
    """Delivers the new rows of the recorder's whole store, every `every_seconds` and at shutdown."""

    _stops_last = True

    def __init__(
        self,
        recorder: Recorder,
        to: str,
        *,
        format: Format = "json",
        name: str | None = None,
        headers: Mapping[str, str] | None = None,
        every_seconds: float | None = None,
    ) -> None:
        seconds = positive("feed_every_seconds", every_seconds, 5)
        super().__init__(recorder)
        self._feed = Feed(recorder.store, to, format=format, name=name, headers=headers)
        self._start([self._do_round], seconds)

    def _do_round(self, forced: bool) -> bool:
        failures = []
        try:
            self._feed.deliver()
        except (ArcaeonError, OSError) as error:
            failures = [str(error)]
        return self._note_failures("The feed will try again", failures, logging.WARNING)
