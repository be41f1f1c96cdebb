"""Verifying a recorder's ledgers while it runs."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from opentelemetry.metrics import MeterProvider
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult

from arcaeon_instrument.audit.custody import seconds_at
from arcaeon_instrument.audit.evidence import Evidence
from arcaeon_instrument.audit.ledger_check import LedgerCheck, Source
from arcaeon_instrument.audit.report import MISSING
from arcaeon_instrument.audit.succession import exists, hear_successor, opening_of
from arcaeon_instrument.errors import DamagedLedgerError, StoreUnavailableError
from arcaeon_instrument.exporters.following import Follower
from arcaeon_instrument.exporters.metrics import about, metrics_for
from arcaeon_instrument.exporters.periodic import PeriodicExporter, positive
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.proof.notes import BadNote
from arcaeon_instrument.recording.channel import Channel
from arcaeon_instrument.recording.recorder import Recorder

logger = logging.getLogger("arcaeon_instrument")


class Break(NamedTuple):
    """What `on_break` is told, once for each ledger."""

    ledger: str
    reason: str


class VerificationExporter(PeriodicExporter):
    """Checks new rows on each export and each round. A round also rechecks `budget_bytes` of old ones.

    On a break it logs, calls `on_break`, fails every export, and has the recorder go on in a new generation.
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
        self._followers: dict[str, Follower] = {}
        self._sweep: Iterator[int] | None = None
        self._began = time.time()
        super().after_fork()

    @property
    def breaks(self) -> list[Break]:
        return list(self._broken.values())

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        try:
            self._check_new_rows()
        except (OSError, StoreUnavailableError) as error:
            logger.warning("New rows could not be checked: %s", error)
            return SpanExportResult.FAILURE
        return SpanExportResult.FAILURE if self._broken else SpanExportResult.SUCCESS

    def _work(self, forced: bool) -> bool:
        is_well = self.export(()) is SpanExportResult.SUCCESS
        if not self._stopping and (is_well or self._broken):
            sweep, left = self._sweep or self._recheck_everything(), self._budget
            self._sweep = None  # one that ends or raises is begun again in the next round
            for work in sweep:
                if (left := left - work) <= 0:
                    self._sweep = sweep
                    break
        return is_well and not self._broken

    def _check_new_rows(self) -> None:
        with self._following:
            for channel in self.recorder.channels:
                follower = self._followers.get(channel.namespace)
                newest = self.recorder.store.newest(channel.namespace)
                if follower:
                    self._catch_up(channel, follower.name, follower)
                if newest and not (follower and follower.name == newest):
                    self._catch_up(channel, newest, None)

    def _catch_up(self, channel: Channel, name: LedgerName, follower: Follower | None) -> None:
        if name in self._broken:
            return
        try:
            if follower is None:
                opened = seconds_at(opening_of(self.recorder.store, name).get("ts"))
                follower = Follower(self.recorder.store, name, from_start=(opened or 0) >= self._began)
                self._followers[channel.namespace] = follower
            rows, unrecorded = follower.catch_up()
        except FileNotFoundError:
            self._report_missing(channel, name)
        except (DamagedLedgerError, BadNote) as damage:
            self._report(channel, name, str(damage))
        else:
            self._metrics.rows.add(rows, about(name.namespace))
            self._metrics.gaps.add(unrecorded, about(name.namespace))

    def _recheck_everything(self) -> Iterator[int]:
        store = self.recorder.store
        channels = {channel.namespace: channel for channel in self.recorder.channels}
        for name in store.ledgers():
            if name.namespace in channels and name not in self._broken:
                evidence = Evidence()
                hear_successor(evidence, name, opening_of(store, name.next()))
                check = LedgerCheck(Source.in_store(store, name), evidence)
                for work in check.steps():
                    if check.first_fault:
                        break
                    yield work
                if check.report.is_missing or (check.first_fault and not exists(store, name)):
                    self._report_missing(channels[name.namespace], name)
                elif check.first_fault and not check.first_fault.startswith("unreadable"):
                    self._report(channels[name.namespace], name, check.first_fault)

    def _report_missing(self, channel: Channel, name: LedgerName) -> None:
        """A generation that ended in good order may have been retired since. `verify` can tell."""
        store = self.recorder.store
        if name == store.newest(name.namespace) or opening_of(store, name.next()).get("reason") == "missing":
            self._report(channel, name, MISSING)

    def _report(self, channel: Channel, name: LedgerName, reason: str) -> None:
        found = Break(str(name), reason)
        if self._broken.setdefault(name, found) is not found:
            return
        logger.error("The ledger %s is broken: %s", name, reason)
        self._metrics.breaks.add(1, about(name.namespace))
        try:
            channel.abandon(name)
        except Exception as error:
            logger.error("No new generation of %r could be started: %s", name.namespace, error)
        try:
            if self._on_break:
                self._on_break(found)
        except Exception as error:
            logger.error("on_break raised %r", error)
