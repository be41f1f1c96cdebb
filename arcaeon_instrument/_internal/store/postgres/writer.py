"""Appending to a namespace's chain in the database, exactly once.

An append is one call of the procedure `append_rows`, which chains the rows and answers once they are durable.
Threads that arrive during one append share the next. A writer looks at the ledger's end only before its first
append, and when the database says that the ledger has been closed, damaged or replaced, or that the keys
have changed.

If the answer to an append is lost, that append is in doubt. Before the writer sends anything else, it
withdraws the append, so that it cannot arrive late, and then looks whether its rows are there.
"""

import logging
import os
import re
import struct
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple
from uuid import UUID

import msgspec
import psycopg

from arcaeon_instrument._internal.forks import cached_property, reset_after_fork
from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.encryption import DataKey, Encrypter, WrappedKey, new_data_key
from arcaeon_instrument._internal.ledger.entries import Entry, encode_entry, key_fingerprint, tell_written
from arcaeon_instrument._internal.ledger.lines import newest_signed, row_in
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.store.batching import Batcher
from arcaeon_instrument._internal.store.keyring import key_to_wrap_to
from arcaeon_instrument._internal.store.postgres.connection import (
    AWAIT_DURABLE,
    Connection,
    Database,
    Outage,
    in_one_message,
)
from arcaeon_instrument._internal.store.postgres.schema import Schema
from arcaeon_instrument._internal.store.protocol import Identity, Settled, WouldBlock
from arcaeon_instrument._internal.store.queries import columns_in
from arcaeon_instrument._internal.store.rules import LedgerState, next_opening
from arcaeon_instrument.errors import LedgerWriteError

_SECONDS_TO_SIGN_AN_END = 5
_MOST_BYTES_IN_A_COMMIT = 16 << 20
_MOST_ATTEMPTS = 20  # Each further attempt needs yet another new generation, erasure or public key.
_RECENT_CHECKPOINTS = 50

_APPEND = b"CALL arcaeon.append_rows($1, $2, $3, $4, $5, $6, $7, $8, $9, NULL, NULL)"
_BYTEA, _UUID = 17, 2950  # These are the numbers of PostgreSQL's types.
# This is one statement, so that the checkpoints are never newer than the rows.
_END = f"""
    SELECT newest, start + length(text) + 1, text, arcaeon.chain_at_end(text) IS NOT NULL, ARRAY(
        SELECT text FROM arcaeon.checkpoints
        WHERE (namespace, generation) = (wanted, newest) ORDER BY start DESC LIMIT %s
    ), (SELECT keys FROM arcaeon.public_keys), {AWAIT_DURABLE}
    FROM (VALUES (%s)) AS given (wanted), LATERAL (
        SELECT coalesce(max(generation), 0) FROM arcaeon.ledgers WHERE namespace = wanted
    ) AS ledger (newest) LEFT JOIN LATERAL (
        SELECT start, text FROM arcaeon.entries
        WHERE (namespace, generation) = (wanted, newest) ORDER BY start DESC LIMIT 1
    ) AS last ON true
"""
_ROWS_FROM = (
    "SELECT start, text FROM arcaeon.entries WHERE namespace = %s AND generation = %s AND start >= %s"
)

_OFFSET = re.compile(rb'^(\{"artefact": [^}]*"offset": )[0-9]+')

logger = logging.getLogger("arcaeon_instrument")

# These are the claims on traces that this thread has. Its appends succeed only while all of them exist.
claims: ContextVar[Sequence[UUID]] = ContextVar("arcaeon_claims", default=())


class _Submission(NamedTuple):
    entries: Sequence[Entry]
    claims: Sequence[UUID] = ()

    def size(self) -> int:
        return sum(len(entry.data or b"") for entry in self.entries)


class PostgresWriter:
    """The writer of one namespace.

    An append is durable when it returns, so there is nothing left to sync.
    """

    is_remote = True

    def __init__(self, database: Database, schema: Schema, namespace: str) -> None:
        self._pool = database.pool
        self._appender = _Appender(database, schema, namespace)
        self._batcher = Batcher(self._appender.append, limit=_MOST_BYTES_IN_A_COMMIT, weight=_Submission.size)

    def append(self, entries: Sequence[Entry], *, wait: bool = True) -> int:
        if not wait:
            raise WouldBlock
        self._pool.writers.add(self)
        self._batcher.submit(_Submission(entries, tuple(claims.get())))
        return 0

    def sync(self, mark: int | None = None) -> None: ...

    def close(self) -> None:
        self._pool.writers.discard(self)
        self._pool.close_if_unused()

    def settle(self) -> Settled:
        return self._batcher.run_alone(self._appender.settle)

    def abandon(self, damaged: Settled) -> None:
        self.skip_past(damaged.name)

    def skip_past(self, unfit: LedgerName) -> None:
        self._batcher.run_alone(self._appender.settle, unfit)

    def rotate(self, sign: Callable[[Settled], object]) -> Settled:
        return self._batcher.run_alone(self._appender.rotate, sign)


class _Attempt(NamedTuple):
    """An append that has been sent."""

    id: bytes
    after: Settled  # The rows come somewhere after this end.
    first_body: bytes
    entries: Sequence[Entry]


class _DataKeys:
    """A writer's data keys. A new key is sent with its first envelope, and stored in the same transaction.

    They serve only one generation. An erasure destroys a key that no stored envelope needs, and it cannot see
    the envelopes of a generation that has been retired to an archive.
    """

    def __init__(self, ledger: LedgerName, public_keys: list[str], location: str) -> None:
        self.ledger = ledger
        self._public_keys = public_keys
        self._location = location
        self._new: list[WrappedKey] = []
        self.encrypter = Encrypter(self._make_key)

    @cached_property
    def public_key(self) -> str | None:
        return key_to_wrap_to(self._public_keys, self._location)

    def take_new(self) -> bytes | None:
        """Return the keys that have not been sent yet as JSON, or None if there are none."""
        new, self._new = self._new, []
        return msgspec.json.encode(new) if new else None

    def _make_key(self, day: str, subjects: list[str] | None) -> DataKey:
        assert self.public_key
        key = new_data_key(self.public_key, subjects)
        self._new.append(key.stored)
        return key


class _Appender:
    """Does the work of a writer. One thread at a time may use it."""

    def __init__(self, database: Database, schema: Schema, namespace: str) -> None:
        self._database = database
        self._schema = schema
        self._namespace = namespace
        self._store = ""
        self._key: bytes | None = None
        self._has_warned = False
        self._blockage = Outage(database.wait_seconds)
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._end: Settled | None = None  # The ledger was this long when this writer last saw it.
        self._in_doubt: _Attempt | None = None
        self._public_keys: list[str] = []
        self._keys: _DataKeys | None = None

    def append(self, batch: Sequence[_Submission]) -> None:
        entries = [entry for submission in batch for entry in submission.entries]
        needed_claims = [claim for submission in batch for claim in submission.claims]
        self._prepare()
        if not (self._key or self._has_warned):
            self._warn_about_subjects(entries)
        for _ in range(_MOST_ATTEMPTS):
            if self._send(self._end or self.settle(), entries, needed_claims):
                return
        raise LedgerWriteError(f"the database keeps refusing to continue {self._namespace}")

    def settle(self, unfit: LedgerName | None = None, *, may_wait: bool = True) -> Settled:
        """Return where the ledger ends. If it must not be written to, or is `unfit`, start the next first."""
        self._prepare()
        deadline = time.monotonic() + (_SECONDS_TO_SIGN_AN_END if may_wait else 0)
        identity = Identity(self._store, key_fingerprint(self._key) if self._key else None)
        for _ in range(_MOST_ATTEMPTS):
            state = self._examine(unfit)
            # Whoever closed the ledger is signing it, and the next one's first row should hold that
            # checkpoint.
            while _awaits_last_checkpoint(state) and time.monotonic() < deadline:
                time.sleep(0.02)
                state = self._examine(unfit)
            opening = next_opening(state, identity)
            if opening is None:
                self._end = end = Settled(state.name, self._store, state.size or 0)
                return end
            self._send(Settled(state.name.next(), self._store, 0), [Entry(opening)], [])
        raise LedgerWriteError(f"each new generation of {self._namespace} is damaged at once")

    def rotate(self, sign: Callable[[Settled], object]) -> Settled:
        self.append([_Submission([Entry({"op": "ledger.close"})])])
        closed = self._end
        assert closed
        self._end = None
        sign(closed)
        self.settle(may_wait=False)
        return closed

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

    def _examine(self, unfit: LedgerName | None) -> LedgerState:
        """Return the state of the newest ledger. All of the rows that it counts are durable."""
        known = None if unfit else self._end
        most_checkpoints = 0 if known else _RECENT_CHECKPOINTS
        found = self._database.rows(_END, most_checkpoints, self._namespace, quickly=True)
        generation, size, last_line, has_chain, checkpoints, public_keys, _ = found[0]
        self._public_keys = public_keys or []
        name = LedgerName(self._namespace, generation)
        if unfit and unfit > name:
            return LedgerState(unfit)
        last_row = row_in(last_line or b"") or {}
        state = LedgerState(
            name,
            newest_signed(checkpoints),
            size,
            is_sound=has_chain and "chain" in last_row,
            is_closed=last_row.get("op") == "ledger.close",
            is_abandoned=unfit == name,
        )
        # The checkpoints are needed only if something else has happened than that the ledger has grown.
        if known and not (
            name == known.name and state.is_sound and not state.is_closed and size >= known.length
        ):
            self._end = None
            return self._examine(unfit)
        return state

    def _send(self, after: Settled, entries: Sequence[Entry], needed_claims: list[UUID]) -> bool:
        """Append the entries somewhere after this end. Return False if that ledger cannot take them."""
        work = partial(self._try_to_send, after, entries, needed_claims)
        return self._database.retrying(work, blockage=self._blockage)

    def _try_to_send(
        self, after: Settled, entries: Sequence[Entry], needed_claims: list[UUID], connection: Connection
    ) -> bool:
        if self._in_doubt:
            self._resolve_doubt(self._in_doubt, connection)
        entries = [entry for entry in entries if not entry.is_stored]
        if not entries:
            return True
        # Unless the append succeeds, the writer looks at the ledger again, and starts with no data keys. The
        # old ones may have been erased, and the new ones may not have been stored.
        keys = self._keys
        if keys is None or keys.ledger != after.name:
            keys = _DataKeys(after.name, self._public_keys, self._database.location)
        self._keys = None
        self._end = None
        ts = clock.now()
        has_content = any(entry.data is not None for entry in entries)
        encrypter = keys.encrypter if has_content and keys.public_key else None
        encoded = [encode_entry(entry, ts, 0, self._key, self._store, encrypter) for entry in entries]
        bodies = [body for body, _ in encoded]
        envelopes = [envelope for _, envelope in encoded if envelope is not None]
        self._in_doubt = attempt = _Attempt(os.urandom(16), after, bodies[0], entries)
        values = [
            self._namespace.encode(),
            after.name.generation.to_bytes(4),
            after.length.to_bytes(8),
            ts[:10].encode(),
            _array(_BYTEA, bodies),
            _array(_BYTEA, envelopes),
            keys.take_new(),
            attempt.id,
            _array(_UUID, [claim.bytes for claim in needed_claims]) if needed_claims else None,
        ]
        try:
            size, lines = connection.call(_APPEND, values)
        except psycopg.Error as error:
            if "chain_rows" in (error.diag.context or ""):  # Nothing is committed until that function ends.
                self._in_doubt = None
            raise
        if size is not None:
            self._mark_stored(attempt, size, lines)
            self._keys = keys
        self._in_doubt = None
        return size is not None

    def _resolve_doubt(self, attempt: _Attempt, connection: Connection) -> None:
        """Find out whether an append was stored. Rows are unique, so finding its first row proves that."""
        in_one_message(connection, "SELECT arcaeon.withdraw(%s, %s)", self._namespace, attempt.id.hex())
        op, call, _, at, *_ = columns_in(attempt.first_body)
        similar = f"{_ROWS_FROM} AND op = %s AND at = %s AND id IS NOT DISTINCT FROM %s".encode()
        ledger = attempt.after.name
        for start, line in connection.execute(similar, [*ledger, attempt.after.length, op, at, call]):
            if _OFFSET.sub(rb"\g<1>0", line).startswith(attempt.first_body[:-1] + b', "chain": '):
                following = f"{_ROWS_FROM} ORDER BY start LIMIT %s".encode()
                found = connection.execute(following, [*ledger, start, len(attempt.entries)])
                lines = [text for _, text in found]
                self._mark_stored(attempt, start + sum(len(each) + 1 for each in lines), lines)
                break
        self._in_doubt = None

    def _mark_stored(self, attempt: _Attempt, size: int, lines: list[bytes]) -> None:
        self._end = Settled(attempt.after.name, self._store, size)
        for entry in attempt.entries:
            entry.is_stored = True
        tell_written(attempt.entries, b"\n".join(lines))


def _array(item_type: int, items: list[bytes]) -> bytes:
    """Return a PostgreSQL array in its binary format: one dimension, no NULL, and 1 as the first index."""
    parts = [struct.pack("!5i", 1, 0, item_type, len(items), 1)]
    for item in items:
        parts += (len(item).to_bytes(4), item)
    return b"".join(parts)


def _awaits_last_checkpoint(state: LedgerState) -> bool:
    is_signed = state.signed is not None and state.signed.length >= (state.size or 0)
    return state.is_closed and not is_signed
