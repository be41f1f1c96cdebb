"""Writing one namespace's rows, so that a failing store loses as little as possible.

A start row is written with `write`, which raises if the store refuses it. A row that must not disturb the
caller is written with `write_or_hold`: it waits in memory, in order, while a thread retries. What does not
fit in memory is counted in a `gap` row. The writer also has its rows synced and signed in the background.
"""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import islice, takewhile
from typing import Any, cast

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.forks import reset_after_fork
from arcaeon_instrument._internal.interrupts import is_interrupt, reraise, suppress, unwind
from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.entries import Entry
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.proof.signing import CheckpointSigner
from arcaeon_instrument._internal.recording.background import (
    checkpoints,
    in_asyncio,
    may_block,
    start_thread,
    syncs,
    waiters,
)
from arcaeon_instrument._internal.recording.stopping import last_writes, stopper
from arcaeon_instrument._internal.store.batching import Batcher
from arcaeon_instrument._internal.store.protocol import Settled, Store, WouldBlock

MAX_HELD_BYTES = 64 << 20

_ROW_BYTES = 1024  # A held row takes about this much memory, without its content.
_MOST_GROUPS_PER_APPEND = 200

logger = logging.getLogger("arcaeon_instrument")


class _CallCounts:
    """Counts the calls whose end this process has written, by namespace, tool and status, for the metrics."""

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self.ended: dict[tuple[str, str, str], int] = defaultdict(int)


call_counts = _CallCounts()


class RetryingWriter:
    """Appends to one namespace of a store, and holds the rows that the store cannot take now."""

    @may_block
    def __init__(self, store: Store, namespace: str, *, durable: bool) -> None:
        self.store = store
        self.namespace = namespace
        self.destination = (store.location, namespace)
        self.durable = durable
        self.rows_written = 0  # This has no lock, so several threads may undercount slightly.
        self.signs = store.makes_keys or bool(store.signing_seed())
        self._writer = writer = store.writer(namespace)
        self._notary = CheckpointSigner(store, writer, may_change_key=True)
        self._async_syncs: Batcher[None] = Batcher(lambda _: writer.sync(), run_in_thread=waiters.submit)
        self._signing_failure = ""
        self.after_fork()
        reset_after_fork(self)
        stopper.watch()

    def after_fork(self) -> None:
        """Start with no held rows, because the parent process writes its own."""
        self._held: deque[Sequence[Entry]] = deque()
        self._held_bytes = 0
        self._gap: Entry | None = None
        self._held_lock = threading.RLock()  # Nobody waits for the store while holding this lock.
        self._drain_lock = threading.RLock()
        self._signing_lock = threading.RLock()
        self._is_draining = False
        self._is_retrying = False
        self._has_unsigned_rows = False

    @property
    def is_behind(self) -> bool:
        """Whether rows are waiting for a store that refused them."""
        return bool(self._held or self._gap)

    # Writing

    def write(self, entries: Sequence[Entry], *, wait: bool = True) -> int:
        """Append `entries` after any held rows, or raise. Return a mark to pass to `sync`.

        Without `wait`, raise `WouldBlock` if the append would have to wait.
        """
        if threading.get_ident is not forks.get_ident:
            forks.renew_locks()
        if stopper.is_dying:
            stopper.wait_for_death()
        if self._held or self._gap:
            if not wait:
                raise WouldBlock
            self._write_held()
        return self._append(entries, wait)

    def write_or_hold(self, entries: Sequence[Entry]) -> bool:
        """Append `entries` now or later, and raise only an interrupt. Return False if they became a gap."""
        try:
            if self._held:
                return self._hold(entries, None)
            # An event loop must not wait for the network, so the retry thread sends its rows.
            self.write(entries, wait=not (self._writer.is_remote and in_asyncio()))
        except BaseException as error:
            if not is_interrupt(error):
                return self._hold(entries, cast(Exception, error))
            self._hold(entries, None)  # The store skips those that it already has.
            raise
        self.sync_soon()
        return True

    def note_gap(self, reason: str, error: Exception | None) -> None:
        """Count a call that was not recorded. One `gap` row covers all such calls until it is written."""
        with self._held_lock:
            now = clock.now()
            gap: dict[str, Any] = {"op": "gap", "calls": 0, "since": now, "reason": reason}
            if self._gap:
                gap = self._gap.row
            self._gap = Entry({**gap, "calls": gap["calls"] + 1, "until": now})
        self._start_retrying(error)

    @may_block
    def _append(self, entries: Sequence[Entry], wait: bool) -> int:
        if not stopper.is_ready:
            stopper.watch_before_a_row()
        try:
            mark = self._writer.append(entries, wait=wait)
            self._note_rows(len(entries))
        except BaseException as error:
            if is_interrupt(error):
                self._note_rows(0)  # They may have been written.
            raise
        for entry in entries:
            if entry.row["op"] == "tool.end":
                call_counts.ended[self.namespace, entry.row["tool"], entry.row["status"]] += 1
        return mark

    def _note_rows(self, count: int) -> None:
        self.rows_written += count
        if self.signs:
            self._has_unsigned_rows = True
            checkpoints.run(self._sign_quietly)

    # Syncing and signing

    @may_block
    def sync(self, mark: int) -> None:
        """Return once the rows up to `mark` are on disk."""
        self._writer.sync(mark)

    async def sync_async(self) -> None:
        """Return once all rows so far are on disk. Waiting tasks share one trip to another thread."""
        await self._async_syncs.submit_async(None)

    def sync_soon(self) -> None:
        if self.durable:
            syncs.run(self._sync_quietly)

    @may_block
    def flush(self) -> None:
        """Write the held rows and sync everything, or raise."""
        self._write_held()
        self._writer.sync()

    def settle(self) -> None:
        """Open and lock the ledger as an append would, and sync it, or raise."""
        self._writer.settle()

    def flush_and_sign(self) -> None:
        self.flush()
        self._sign_quietly()

    @may_block
    def close(self) -> None:
        self.flush_and_sign()
        self._writer.close()

    @may_block
    def checkpoint(self) -> Settled:
        """Sign a checkpoint over all rows so far, or raise."""
        # A ledger's first checkpoint takes two steps, and no other thread may publish between them.
        with self._signing_lock:
            try:
                return self._notary.checkpoint()
            except BaseException as error:
                unwind(error)
                raise

    def abandon(self, damaged: LedgerName) -> None:
        """Start a new generation of the ledger, if the `damaged` one is still in use."""
        settled = self._writer.settle()
        if settled.name == damaged:
            self._writer.abandon(settled)
        if self.signs:
            self.checkpoint()

    def _sync_quietly(self) -> None:
        try:
            self._writer.sync()
        except Exception as error:
            reraise(error)
            self._start_retrying(error)

    def _sign_quietly(self) -> None:
        # The lock makes a caller who needs these rows signed wait for a thread that is signing them.
        with self._signing_lock:
            if not (self._has_unsigned_rows or self._signing_failure):
                return
            try:
                checkpoints.cancel(self._sign_quietly)
                self._has_unsigned_rows = False
                self.checkpoint()
                self._signing_failure = ""
            except BaseException as error:
                if is_interrupt(error):
                    self._note_rows(0)
                    raise
                if str(error) != self._signing_failure:
                    logger.error("The newest rows of %r are not signed: %s", self.namespace, error)
                self._signing_failure = str(error)

    # Holding and retrying

    def _hold(self, entries: Sequence[Entry], error: Exception | None) -> bool:
        size = _size(entries)
        with self._held_lock:
            fits = self._held_bytes + size <= MAX_HELD_BYTES
            if fits:
                self._held.append(entries)
                self._held_bytes += size
        if fits:
            self._start_retrying(error)
        else:
            self.note_gap("backlog_full", error)
        return fits

    def _write_held(self) -> None:
        with self._drain_lock:
            if self._is_draining:  # A signal handler or a finalizer has interrupted this thread.
                raise WouldBlock
            try:
                self._is_draining = True
                while self._held or self._hold_gap_row():
                    groups = self._oldest_held()
                    # After an interrupt, an entry may have been held twice.
                    distinct = {id(entry): entry for entries in groups for entry in entries}
                    self._append(list(distinct.values()), True)
                    with self._held_lock:
                        for _ in groups:
                            self._held_bytes -= _size(self._held.popleft())
            finally:
                self._is_draining = False

    def _oldest_held(self) -> list[Sequence[Entry]]:
        """Return the held rows that can go into the next append.

        A run's end row (a `late` entry) is computed from the rows before it, so those are written first.
        """
        with self._held_lock:
            following = islice(self._held, 1, _MOST_GROUPS_PER_APPEND)
            return [self._held[0], *takewhile(lambda entries: not entries[0].late, following)]

    def _hold_gap_row(self) -> bool:
        """Move the `gap` row to the held rows. Return False if there is none."""
        with self._held_lock:
            gap, self._gap = self._gap, None
            if gap:
                self._held.append([gap])
                self._held_bytes += _ROW_BYTES
        return gap is not None

    def _start_retrying(self, error: Exception | None) -> None:
        with self._held_lock:
            if self._is_retrying:
                return
            self._is_retrying = True
            last_writes.add(self._last_try)
        if error and not isinstance(error, WouldBlock):
            logger.error("Cannot write to the ledger %r, and will keep trying: %s", self.namespace, error)
        # Each namespace gets its own thread, so that one which is stuck delays no other.
        if not start_thread(self._retry, "arcaeon-retry"):
            self._is_retrying = False

    def _retry(self) -> None:
        pause = 0.0 if self._writer.is_remote else 0.01
        while True:
            time.sleep(pause)
            pause = min(pause * 2 or 0.001, 0.5)
            with suppress(Exception):
                self.flush()
                with self._held_lock:
                    if not self.is_behind:
                        self._is_retrying = False
                        last_writes.discard(self._last_try)
                        return

    def _last_try(self) -> None:
        try:
            self.flush()
        except Exception as error:
            reraise(error)
            waiting = sum(map(len, self._held)) + bool(self._gap)
            logger.critical("Exiting with %d rows not written to %r: %s", waiting, self.namespace, error)


def _size(entries: Sequence[Entry]) -> int:
    return sum(_ROW_BYTES + len(entry.data or b"") for entry in entries)
