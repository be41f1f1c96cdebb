"""Verifying a recorder's ledgers while it runs.

`VerificationExporter` does two things. It follows each ledger that has grown, with a `_Follower` that
checks only the new rows. It also rechecks old rows in a slow sweep, which does a bounded amount of work in
each round and starts again when it is through.

The verifier is imported when there is a ledger to check, so that `instrument()` does not wait for it.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from opentelemetry.metrics import MeterProvider
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.exporters.periodic import (
    PeriodicExporter,
    metric_attributes,
    metrics_for,
    positive,
)
from arcaeon_instrument._internal.ledger.chain import ChainWalk
from arcaeon_instrument._internal.ledger.lines import Unterminated, split_lines
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.proof.ledger_tree import LedgerTree, with_tree
from arcaeon_instrument._internal.proof.notes import BadNote, Checkpoint
from arcaeon_instrument._internal.proof.signing import newest_record
from arcaeon_instrument._internal.reading import MISSING_LEDGER, content_reader, exists, opening_of
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.recording.writer import RetryingWriter
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument.errors import DamagedLedgerError, StoreUnavailableError

# Opening a ledger and its checkpoints takes about as long as checking this many bytes of rows.
_COST_OF_A_LEDGER = 50_000

logger = logging.getLogger("arcaeon_instrument")


class Break(NamedTuple):
    """A broken ledger and the reason. `on_break` gets one of these, once for each ledger."""

    ledger: str
    reason: str


class _Follower:
    """Checks one ledger's new rows as they come, and raises `DamagedLedgerError` at a break.

    Without `from_start`, it begins after the newest checkpoint and leaves the rows before that to the sweep.
    """

    def __init__(self, store: Store, name: LedgerName, *, from_start: bool) -> None:
        self._store = store
        self.name = name
        self._walk = ChainWalk(tuple, strict=True)
        self._offset = 0
        if not from_start and (record := newest_record(store, name)):
            with_tree(store, name, Checkpoint.in_note(record.checkpoint), self._skip_signed_rows)

    def _skip_signed_rows(self, tree: LedgerTree) -> None:
        self._offset = tree.length
        self._walk.line = tree.size
        self._walk.chain = tree.chain

    def catch_up(self) -> tuple[int, int]:
        """Check the new rows. Return how many there were, and how many calls they say went unrecorded."""
        with forks.postponed():
            from arcaeon_instrument._internal.verify.rows import RowCheck

        walk = self._walk
        rows_before = walk.line
        rows = RowCheck()
        with (
            self._store.snapshot(self.name) as snapshot,
            content_reader(self._store, self.name.namespace) as content,
        ):
            if snapshot.size < self._offset - 1:  # The last line end is no part of the record.
                raise DamagedLedgerError(f"truncated: it had {rows_before:,} rows")
            for lines in split_lines(snapshot.chunks(self._offset)):
                if isinstance(lines[-1], Unterminated):
                    break
                for row in walk.over(lines):
                    rows.take(row, walk.line, content)
                self._offset += sum(map(len, lines)) + len(lines)
                if fault := walk.first_break or rows.alteration:
                    raise DamagedLedgerError(fault)
        return walk.line - rows_before, rows.findings.calls_in_gaps


class VerificationExporter(PeriodicExporter):
    """Checks new rows on each export and each round. A round also rechecks `budget_bytes` of old ones.

    When it finds a break, it logs an error, calls `on_break`, and makes the recorder go on in a new
    generation. Every export fails from then on.
    """

    def __init__(
        self,
        recorder: Recorder,
        *,
        on_break: Callable[[Break], object] | None = None,
        every_seconds: float | None = None,
        budget_bytes: int | None = None,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        super().__init__(recorder)
        self._budget = positive("verify_budget_bytes", budget_bytes, 1 << 20)
        self._on_break = on_break
        self._metrics = metrics_for(meter_provider)
        self._broken: dict[LedgerName, Break] = {}
        self._start([self._work], positive("verify_every_seconds", every_seconds, 5))

    def after_fork(self) -> None:
        self._following = threading.RLock()
        self._followers: dict[str, _Follower] = {}
        self._sizes_checked: dict[str, tuple[LedgerName, int] | None] = {}
        self._listed: list[LedgerName] = []
        self._listed_for: set[LedgerName] | None = None
        self._sweep: Iterator[int] | None = None
        self._began = time.time()
        super().after_fork()

    @property
    def breaks(self) -> list[Break]:
        return list(self._broken.values())

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        """Check the rows that are new. The spans are not used."""
        try:
            self._check_new_rows()
        except (OSError, StoreUnavailableError) as error:
            logger.warning("New rows could not be checked: %s", error)
            return SpanExportResult.FAILURE
        return SpanExportResult.FAILURE if self._broken else SpanExportResult.SUCCESS

    def _work(self, forced: bool) -> bool:
        is_well = self.export(()) is SpanExportResult.SUCCESS
        if not self._stopping and (is_well or self._broken):
            self._continue_sweep()
        return is_well and not self._broken

    def _check_new_rows(self) -> None:
        with self._following:
            writers = self.recorder.internal.writers
            sizes = self.recorder.store.newest_sizes([writer.namespace for writer in writers])
            current = {name.namespace: (name, size) for name, size in sizes.items()}
            for writer in writers:
                namespace = writer.namespace
                size = current.get(namespace)
                if namespace not in self._sizes_checked or self._sizes_checked[namespace] != size:
                    self._check_namespace(writer)
                    self._sizes_checked[namespace] = size

    def _check_namespace(self, writer: RetryingWriter) -> None:
        """Finish the generation that is being followed, and then start on a newer one if there is one."""
        follower = self._followers.get(writer.namespace)
        newest = self.recorder.store.newest(writer.namespace)
        if follower:
            self._catch_up(writer, follower.name, follower)
        if newest and not (follower and follower.name == newest):
            self._catch_up(writer, newest, None)

    def _catch_up(self, writer: RetryingWriter, name: LedgerName, follower: _Follower | None) -> None:
        with forks.postponed():
            from arcaeon_instrument._internal.verify.witnesses import seconds_at

        if name in self._broken:
            return
        try:
            if follower is None:
                opened = seconds_at(opening_of(self.recorder.store, name).get("ts"))
                follower = _Follower(self.recorder.store, name, from_start=(opened or 0) >= self._began)
                self._followers[writer.namespace] = follower
            rows, unrecorded = follower.catch_up()
        except FileNotFoundError:
            self._report_missing(writer, name)
        except (DamagedLedgerError, BadNote) as damage:
            self._report(writer, name, str(damage))
        else:
            self._metrics.rows.add(rows, metric_attributes(name.namespace))
            self._metrics.gaps.add(unrecorded, metric_attributes(name.namespace))

    def _continue_sweep(self) -> None:
        """Recheck old rows until this round's budget is spent."""
        sweep = self._sweep or self._recheck_everything()
        self._sweep = None  # If this sweep ends or raises, the next round begins a new one.
        spent = 0
        for work in sweep:
            spent += work
            if spent >= self._budget:
                self._sweep = sweep
                return

    def _recheck_everything(self) -> Iterator[int]:
        """Recheck every generation of the recorder's namespaces, and yield the work done, in bytes."""
        writers = {writer.namespace: writer for writer in self.recorder.internal.writers}
        # Listing a store with many tenants is slow, so it is repeated only when there is a new ledger.
        with self._following:
            newest = {size[0] for size in self._sizes_checked.values() if size}
        if newest != self._listed_for:
            self._listed = self.recorder.store.ledgers()
            self._listed_for = newest
        for name in self._listed:
            if name.namespace in writers and name not in self._broken:
                yield from self._recheck(writers[name.namespace], name)
                yield _COST_OF_A_LEDGER

    def _recheck(self, writer: RetryingWriter, name: LedgerName) -> Iterator[int]:
        with forks.postponed():
            from arcaeon_instrument._internal.verify.ledger import LedgerCheck, Source
            from arcaeon_instrument._internal.verify.signatures import Evidence

        store = self.recorder.store
        evidence = Evidence()
        evidence.add_successor(name, opening_of(store, name.next()))
        check = LedgerCheck(Source.in_store(store, name), evidence)
        for work in check.steps():
            if check.first_fault:
                break
            yield work
        if check.report.is_missing or (check.first_fault and not exists(store, name)):
            self._report_missing(writer, name)
        elif check.first_fault and not check.first_fault.startswith("unreadable"):
            self._report(writer, name, check.first_fault)

    def _report_missing(self, writer: RetryingWriter, name: LedgerName) -> None:
        """Report a missing ledger, unless it may have been retired. Only `verify` can tell whether it was."""
        store = self.recorder.store
        if name == store.newest(name.namespace) or opening_of(store, name.next()).get("reason") == "missing":
            self._report(writer, name, MISSING_LEDGER)

    def _report(self, writer: RetryingWriter, name: LedgerName, reason: str) -> None:
        found = Break(str(name), reason)
        if self._broken.setdefault(name, found) is not found:
            return  # This ledger has been reported already.
        logger.error("The ledger %s is broken: %s", name, reason)
        self._metrics.breaks.add(1, metric_attributes(name.namespace))
        try:
            writer.abandon(name)
        except Exception as error:
            logger.error("No new generation of %r could be started: %s", name.namespace, error)
        try:
            if self._on_break:
                self._on_break(found)
        except Exception as error:
            logger.error("on_break raised %r", error)
