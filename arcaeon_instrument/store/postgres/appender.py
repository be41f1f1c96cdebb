"""Putting rows at the end of a namespace's chain, exactly once.

A writer that was the last to append sends one statement, which holds no lock while the client is silent. One
that has been overtaken takes the namespace's turn in a transaction, which the server ends if it stalls.
"""

import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import msgspec

from arcaeon_instrument.errors import LedgerWriteError
from arcaeon_instrument.ledger import clock
from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.chain import GENESIS
from arcaeon_instrument.ledger.checkpoint_records import CheckpointRecord, newest_signed
from arcaeon_instrument.ledger.entries import Entry, encode_entries, opening_row, tell_written
from arcaeon_instrument.ledger.lines import row_in
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.ledger.subjects import key_fingerprint
from arcaeon_instrument.store.postgres.database import Connection, Database, begin, in_one_message
from arcaeon_instrument.store.postgres.setup import Schema
from arcaeon_instrument.store.protocol import Settled

IDLE_SECONDS = 2  # the longest that a paused client holds a namespace
_SECONDS_TO_SIGN_AN_END = 5

# At a stricter level, which may be the database's default, it would not see what came before its lock.
_APPEND = (
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
    "SELECT arcaeon.append(%s, %s, %s, %s, %s, %s, %s, %s::jsonb)"
)
_TIP = "SELECT * FROM arcaeon.tip(%s, %s)"
_OF_LEDGER = "WHERE namespace = %s AND generation = %s"

_encode = msgspec.json.Encoder().encode

logger = logging.getLogger("arcaeon_instrument")


class _Tip(NamedTuple):
    generation: int
    size: int
    chain: str
    ts: str
    content_size: int  # of that day


class _Sent(NamedTuple):
    """An append whose answer has not come."""

    at: _Tip
    after: _Tip
    rows: bytes
    entries: Sequence[Entry]


class Appender:
    """One thread at a time may use it."""

    def __init__(self, database: Database, setup: Schema, namespace: str) -> None:
        self._database, self._setup, self._namespace = database, setup, namespace
        self._store, self._has_warned = "", False
        self._key: bytes | None = None
        self.forget()

    def forget(self) -> None:
        self._tip: _Tip | None = None  # where this writer left off
        self._is_alone = False
        self._in_doubt: list[_Sent] = []

    def append(self, entries: Sequence[Entry], fences: list[str]) -> None:
        self._prepare()
        if not (self._key or self._has_warned) and any(
            each.subject and not each.subject.is_pseudonym for each in entries
        ):
            self._has_warned = True
            logger.warning(
                "Calls in %r cannot be found by their subject, since ARCAEON_SUBJECT_KEY is not set",
                self._namespace,
            )
        self._database.retrying(partial(self._append, entries, fences))

    def settle(self, *, unfit: LedgerName | None = None, may_wait: bool = True) -> Settled:
        """With `unfit`, the namespace goes on after that generation."""
        self._prepare()

        def settled(connection: Connection) -> Settled:
            tip = self._take_turn(connection, unfit, may_wait)
            connection.execute("COMMIT")
            return Settled(LedgerName(self._namespace, tip.generation), self._store, tip.size)

        return self._database.retrying(settled)

    def end_generation(self) -> Settled:
        self.append([Entry({"op": "ledger.close"})], [])
        tip, self._tip = self._tip, None
        assert tip
        return Settled(LedgerName(self._namespace, tip.generation), self._store, tip.size)

    def _prepare(self) -> None:
        if not self._store:
            self._key = self._setup.subject_key(identity := self._setup.prepare())
            self._store = identity.store

    def _append(self, entries: Sequence[Entry], fences: list[str], connection: Connection) -> None:
        if not (entries := [entry for entry in entries if not entry.is_stored]):
            return
        if (
            self._tip
            and self._is_alone
            and not self._in_doubt
            and (ts := clock.now())[:10] == self._tip.ts[:10]
        ):
            if self._send(connection, self._tip._replace(ts=ts), entries, fences):
                self._committed()
                return
            self._in_doubt.pop()
        tip = self._take_turn(connection, None, True)
        self._is_alone = self._tip is None or tip[:2] == self._tip[:2]
        entries = [entry for entry in entries if not entry.is_stored]
        if entries and not self._send(connection, tip, entries, fences):
            raise LedgerWriteError(f"{self._namespace} changed while it was locked")
        connection.execute("COMMIT")
        if entries:
            self._committed()

    def _send(self, connection: Connection, tip: _Tip, entries: Sequence[Entry], fences: list[str]) -> bool:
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
        values = (self._namespace, tip.generation, tip.size, tip.ts[:10], tip.content_size)
        lines = (rows, envelopes)
        return bool(in_one_message(connection, _APPEND, *values, *lines, _encode(fences).decode())[0][0])

    def _committed(self) -> None:
        self._mark_stored(self._in_doubt[-1])
        self._in_doubt = []  # any earlier attempt's place is taken now

    def _take_turn(self, connection: Connection, unfit: LedgerName | None, may_wait: bool) -> _Tip:
        deadline = time.monotonic() + (_SECONDS_TO_SIGN_AN_END if may_wait else 0)
        while True:
            day = clock.now()[:10]
            generation, size, _, last_line, content_size = begin(
                connection, IDLE_SECONDS, self._database.wait_seconds, _TIP, self._namespace, day
            )
            # The place of the content is in that day, whatever the clock has done since.
            ts = min(max(clock.now(), f"{day}T00:00:00.000000Z"), f"{day}T23:59:59.999999Z")
            self._settle_doubts(connection)
            last = row_in(last_line or b"") or {}
            tip = _Tip(generation, size, str(last.get("chain")), ts, content_size)
            is_as_left = self._tip and tip.generation == self._tip.generation and size >= self._tip.size
            if is_as_left and not unfit and "chain" in last and last.get("op") != "ledger.close":
                return tip
            signed = self._newest_checkpoint(connection, generation)
            if unfit and unfit.generation >= generation:
                reason = "damaged" if unfit.generation == generation else "missing"
                tip = tip._replace(generation=unfit.generation)
            elif not size:
                reason = "missing"
            elif "chain" not in last or size < (signed.length if signed else 0):
                reason = "damaged"
            elif last.get("op") != "ledger.close":
                return tip
            elif (signed and signed.length == size) or time.monotonic() >= deadline:
                reason = "rotated"
            else:  # whoever ended it is signing it, and the next one's first row should hold that
                connection.execute("COMMIT")
                time.sleep(0.02)
                continue
            previous = signed.checkpoint if signed and tip.generation == generation else None
            self._open(connection, tip, {"previous": previous, "reason": reason} if tip.generation else {})
            connection.execute("COMMIT")
            unfit = None

    def _open(self, connection: Connection, after: _Tip, succession: Row) -> None:
        name = LedgerName(self._namespace, after.generation + 1)
        row = opening_row(name, self._store, key_fingerprint(self._key) if self._key else None, succession)
        doubts = self._in_doubt[:]  # a first row that is in doubt is found by looking at the tip again
        try:
            self._send(
                connection,
                after._replace(generation=name.generation, size=0, chain=GENESIS),
                [Entry(row)],
                [],
            )
        finally:
            self._in_doubt = doubts

    def _settle_doubts(self, connection: Connection) -> None:
        """With the turn held, every earlier statement has ended. A row's bytes are like no other's."""
        for sent in self._in_doubt:
            query = f"SELECT text FROM arcaeon.entries {_OF_LEDGER} AND start = %s"
            found = in_one_message(connection, query, self._namespace, *sent.at[:2])
            if found and sent.rows.startswith(found[0][0] + b"\n") and not sent.entries[0].is_stored:
                self._mark_stored(sent)

    def _newest_checkpoint(self, connection: Connection, generation: int) -> CheckpointRecord | None:
        query = f"SELECT text FROM arcaeon.checkpoints {_OF_LEDGER} ORDER BY start DESC LIMIT 50"
        return newest_signed(
            text for (text,) in in_one_message(connection, query, self._namespace, generation)
        )

    def _mark_stored(self, sent: _Sent) -> None:
        self._tip = sent.after
        for entry in sent.entries:
            entry.is_stored = True
        tell_written(sent.entries, sent.rows)
