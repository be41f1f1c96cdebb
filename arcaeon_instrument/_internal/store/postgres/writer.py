"""Appending to a namespace's chain in the database, exactly once.

Threads that arrive during one commit share the next. A writer that was the last to append sends a single
statement, so it holds no lock while the client is silent. If another writer has appended since, the database
refuses that statement. The writer then locks the namespace in a transaction, reads where it ends, and
appends.

If the answer to a commit is lost, the append is in doubt. Before the writer sends anything else, it locks the
namespace and looks whether those rows are there.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import msgspec

from arcaeon_instrument._internal.forks import reset_after_fork
from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.chain import GENESIS
from arcaeon_instrument._internal.ledger.entries import Entry, encode_entries, key_fingerprint, tell_written
from arcaeon_instrument._internal.ledger.lines import newest_signed, row_in
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.store.batching import Batcher
from arcaeon_instrument._internal.store.postgres.connection import Connection, Database, begin, in_one_message
from arcaeon_instrument._internal.store.postgres.schema import Schema
from arcaeon_instrument._internal.store.protocol import Identity, Settled, WouldBlock
from arcaeon_instrument._internal.store.rules import LedgerState, next_opening
from arcaeon_instrument.errors import LedgerWriteError

_IDLE_SECONDS = 2  # A client that has stalled holds its namespace for this long at most.
_SECONDS_TO_SIGN_AN_END = 5

_MOST_BYTES_IN_A_COMMIT = 16 << 20


# The database's default level may be stricter, and then the append would miss rows that came before its lock.
_APPEND = (
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
    "SELECT arcaeon.append(%s, %s, %s, %s, %s, %s, %s, %s::jsonb)"
)
_TIP = "SELECT * FROM arcaeon.tip(%s, %s)"
_OF_LEDGER = "WHERE namespace = %s AND generation = %s"


_encode = msgspec.json.Encoder().encode


logger = logging.getLogger("arcaeon_instrument")


# While this names a transaction, appends succeed only if that transaction is still running.
fence: ContextVar[str | None] = ContextVar("arcaeon_fence", default=None)


class _Submission(NamedTuple):
    entries: Sequence[Entry]
    fence: str | None

    def size(self) -> int:
        return sum(len(entry.data or b"") for entry in self.entries)


class PostgresWriter:
    """The writer of one namespace.

    An append is committed when it returns, so there is nothing left to sync.
    """

    is_remote = True

    def __init__(self, database: Database, schema: Schema, namespace: str) -> None:
        self._database = database
        self._appender = _Appender(database, schema, namespace)
        self._batcher = Batcher(self._appender.append, limit=_MOST_BYTES_IN_A_COMMIT, weight=_Submission.size)

    def append(self, entries: Sequence[Entry], *, wait: bool = True) -> int:
        if not wait:
            raise WouldBlock
        self._batcher.submit(_Submission(entries, fence.get()))
        return 0

    def sync(self, mark: int | None = None) -> None: ...

    def close(self) -> None:
        self._database.close_idle()

    def settle(self) -> Settled:
        return self._batcher.run_alone(self._appender.settle)

    def abandon(self, damaged: Settled) -> None:
        self.skip_past(damaged.name)

    def skip_past(self, unfit: LedgerName) -> None:
        self._batcher.run_alone(self._appender.settle, unfit)

    def rotate(self, sign: Callable[[Settled], object]) -> Settled:
        return self._batcher.run_alone(self._appender.rotate, sign)


class _Tip(NamedTuple):
    """The end of a ledger, and the time for the rows that are to follow."""

    generation: int
    size: int
    chain: str
    ts: str
    content_size: int  # This is the size of the content on the day of `ts`.


class _Sent(NamedTuple):
    """An append that has been sent, and is not yet known to be committed."""

    at: _Tip
    after: _Tip
    rows: bytes
    entries: Sequence[Entry]


class _Appender:
    """Does the work of a writer. One thread at a time may use it."""

    def __init__(self, database: Database, schema: Schema, namespace: str) -> None:
        self._database = database
        self._schema = schema
        self._namespace = namespace
        self._store = ""
        self._key: bytes | None = None
        self._has_warned = False
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._tip: _Tip | None = None  # This is where this writer left off.
        self._is_alone = False  # This is true if nobody else had appended when this writer last looked.
        self._in_doubt: list[_Sent] = []

    def append(self, batch: Sequence[_Submission]) -> None:
        entries = [entry for submission in batch for entry in submission.entries]
        fences = [submission.fence for submission in batch if submission.fence]
        self._prepare()
        if not (self._key or self._has_warned):
            self._warn_about_subjects(entries)
        self._database.retrying(partial(self._append, entries, fences))

    def settle(self, unfit: LedgerName | None = None, *, may_wait: bool = True) -> Settled:
        """Return where the ledger ends. With `unfit`, first make sure that a later generation is in use."""
        self._prepare()

        def settled(connection: Connection) -> Settled:
            tip = self._lock_namespace(connection, unfit, may_wait)
            connection.execute("COMMIT")
            return self._settled(tip)

        return self._database.retrying(settled)

    def rotate(self, sign: Callable[[Settled], object]) -> Settled:
        self.append([_Submission([Entry({"op": "ledger.close"})], None)])
        assert self._tip
        closed = self._settled(self._tip)
        self._tip = None
        sign(closed)
        self.settle(may_wait=False)
        return closed

    def _settled(self, tip: _Tip) -> Settled:
        return Settled(LedgerName(self._namespace, tip.generation), self._store, tip.size)

    def _prepare(self) -> None:
        if not self._store:
            identity = self._schema.prepare()
            self._key = self._schema.subject_key(identity)
            self._store = identity.store

    def _warn_about_subjects(self, entries: Sequence[Entry]) -> None:
        if any(not subject.is_pseudonym for entry in entries for subject in entry.subjects):
            self._has_warned = True
            logger.warning(
                "Calls in %r cannot be found by their subject, since ARCAEON_SUBJECT_KEY is not set",
                self._namespace,
            )

    def _append(self, entries: Sequence[Entry], fences: list[str], connection: Connection) -> None:
        entries = [entry for entry in entries if not entry.is_stored]
        if not entries or self._append_unlocked(connection, entries, fences):
            return
        tip = self._lock_namespace(connection, None, may_wait=True)
        self._is_alone = self._tip is None or (tip.generation, tip.size) == (
            self._tip.generation,
            self._tip.size,
        )
        # An append in doubt may have been found.
        entries = [entry for entry in entries if not entry.is_stored]
        if entries and not self._send(connection, tip, entries, fences):
            raise LedgerWriteError(f"{self._namespace} changed while it was locked")
        connection.execute("COMMIT")
        if entries:
            self._committed()

    def _append_unlocked(self, connection: Connection, entries: Sequence[Entry], fences: list[str]) -> bool:
        """Try to append where this writer left off, in one statement. Return whether that succeeded."""
        if self._tip is None or not self._is_alone or self._in_doubt:
            return False
        ts = clock.now()
        if ts[:10] != self._tip.ts[:10]:  # The known size of the content is that of another day.
            return False
        if self._send(connection, self._tip._replace(ts=ts), entries, fences):
            self._committed()
            return True
        self._in_doubt.pop()
        return False

    def _send(self, connection: Connection, tip: _Tip, entries: Sequence[Entry], fences: list[str]) -> bool:
        """Send rows that follow `tip`, and note them as in doubt.

        Return False if the ledger ends elsewhere.
        """
        rows, envelopes, chain = encode_entries(
            entries,
            chain=tip.chain,
            ts=tip.ts,
            offset=tip.content_size,
            subject_key=self._key,
            store=self._store,
        )
        after = _Tip(tip.generation, tip.size + len(rows), chain, tip.ts, tip.content_size + len(envelopes))
        self._in_doubt.append(_Sent(tip, after, rows, entries))
        where = (self._namespace, tip.generation, tip.size, tip.ts[:10], tip.content_size)
        answer = in_one_message(connection, _APPEND, *where, rows, envelopes, _encode(fences).decode())
        return bool(answer[0][0])

    def _committed(self) -> None:
        self._mark_stored(self._in_doubt[-1])
        self._in_doubt = []  # No earlier attempt can succeed now, because its place is taken.

    def _lock_namespace(self, connection: Connection, unfit: LedgerName | None, may_wait: bool) -> _Tip:
        """Start a transaction that holds the namespace's lock, and return where the next row goes.

        If the newest ledger must not be written to, this starts the next generation first.
        """
        deadline = time.monotonic() + (_SECONDS_TO_SIGN_AN_END if may_wait else 0)
        while True:
            tip, last_row = self._begin(connection)
            self._resolve_doubts(connection)
            is_open = "chain" in last_row and last_row.get("op") != "ledger.close"
            has_only_grown = (
                self._tip and tip.generation == self._tip.generation and tip.size >= self._tip.size
            )
            if is_open and has_only_grown and not unfit:
                return tip
            state = self._examine(connection, tip, last_row, unfit)
            fingerprint = key_fingerprint(self._key) if self._key else None
            opening = next_opening(state, Identity(self._store, fingerprint))
            if opening is None:
                return tip
            is_signed = state.signed and state.signed.length == state.size
            if opening.get("reason") == "rotated" and not is_signed and time.monotonic() < deadline:
                # Whoever closed the ledger is signing it, and the next one's first row should hold that
                # checkpoint.
                connection.execute("COMMIT")
                time.sleep(0.02)
            else:
                self._open(
                    connection, tip._replace(generation=opening["generation"], size=0, chain=GENESIS), opening
                )
                connection.execute("COMMIT")

    def _begin(self, connection: Connection) -> tuple[_Tip, Row]:
        """Take the lock.

        Return the ledger's end, and its last row, which is empty if it is missing or damaged.
        """
        day = clock.now()[:10]
        generation, size, _, last_line, content_size = begin(
            connection, _IDLE_SECONDS, self._database.wait_seconds, _TIP, self._namespace, day
        )
        # The content's size is that of `day`, so the time has to stay in that day whatever the clock has done
        # since.
        ts = min(max(clock.now(), f"{day}T00:00:00.000000Z"), f"{day}T23:59:59.999999Z")
        last_row = row_in(last_line or b"") or {}
        return _Tip(generation, size, str(last_row.get("chain")), ts, content_size), last_row

    def _examine(
        self, connection: Connection, tip: _Tip, last_row: Row, unfit: LedgerName | None
    ) -> LedgerState:
        name = LedgerName(self._namespace, tip.generation)
        if unfit and unfit > name:
            return LedgerState(unfit)
        query = f"SELECT text FROM arcaeon.checkpoints {_OF_LEDGER} ORDER BY start DESC LIMIT 50"
        signed = newest_signed(text for (text,) in in_one_message(connection, query, *name))
        return LedgerState(
            name,
            signed,
            tip.size or None,
            is_sound="chain" in last_row,
            is_closed=last_row.get("op") == "ledger.close",
            is_abandoned=unfit == name,
        )

    def _open(self, connection: Connection, start: _Tip, opening: Row) -> None:
        """Send a first row. It is never left in doubt, because the next look at the ledger's end finds it."""
        doubts = self._in_doubt[:]
        try:
            if not self._send(connection, start, [Entry(opening)], []):
                raise LedgerWriteError(f"{self._namespace} changed while it was locked")
        finally:
            self._in_doubt = doubts

    def _resolve_doubts(self, connection: Connection) -> None:
        """Look for the appends that are in doubt. The lock is held, so their statements have ended.

        Rows are unique, so finding the first row of an append proves that its commit succeeded.
        """
        for sent in self._in_doubt:
            query = f"SELECT text FROM arcaeon.entries {_OF_LEDGER} AND start = %s"
            found = in_one_message(connection, query, self._namespace, sent.at.generation, sent.at.size)
            is_there = found and sent.rows.startswith(found[0][0] + b"\n")
            if is_there and not all(entry.is_stored for entry in sent.entries):
                self._mark_stored(sent)

    def _mark_stored(self, sent: _Sent) -> None:
        self._tip = sent.after
        for entry in sent.entries:
            entry.is_stored = True
        tell_written(sent.entries, sent.rows)
