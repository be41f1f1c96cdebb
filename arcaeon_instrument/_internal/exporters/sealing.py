"""Sealing days while an agent runs."""

import logging
import time
from collections.abc import Iterable, Sequence

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.exporters.periodic import PeriodicExporter, positive
from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.proof.anchors import Anchors
from arcaeon_instrument._internal.recording.options import from_environment
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument.errors import ArcaeonError

_UPKEEP_SECONDS = 3600

logger = logging.getLogger("arcaeon_instrument")


class SealExporter(PeriodicExporter):
    """Seals finished days, and finishes erasures. Each hour it writes off killed runs and retries anchors."""

    def __init__(
        self,
        recorder: Recorder,
        *,
        calendars: str | Iterable[str] | None = None,
        tsa: str | None = None,
        every_seconds: float | None = None,
    ) -> None:
        super().__init__(recorder)
        named = (from_environment("calendars") or "") if calendars is None else calendars
        self._anchors = Anchors(
            named.split() if isinstance(named, str) else named, tsa or from_environment("tsa")
        )
        self._upkeep_due = time.monotonic() + _UPKEEP_SECONDS
        self._failures: list[str] = []
        self._has_ledgers = False
        self._done_for = ""  # On this date, nothing is left to seal.
        self._start([self._work], positive("seal_every_seconds", every_seconds, 60))

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        """Returns at once, with a failure if the last attempt to seal or anchor failed."""
        return SpanExportResult.FAILURE if self._failures else SpanExportResult.SUCCESS

    def _work(self, forced: bool) -> bool:
        store = self.recorder.store
        if not (store.makes_keys or store.signing_seed()):
            return True  # Sealing is left to a host that has the key.
        try:
            self._has_ledgers = self._has_ledgers or bool(store.ledgers())
            if not self._has_ledgers:
                return True
            with forks.postponed():  # These imports are late so that `instrument()` does not wait for them.
                from arcaeon_instrument._internal.proof.sealing import first_open_day, seal
                from arcaeon_instrument._internal.retention.erase import finish_erasures

            finish_erasures(store)
            today = clock.now()[:10]
            is_upkeep = (forced and not self._stopping) or time.monotonic() >= self._upkeep_due
            if self._done_for == today and not is_upkeep:
                return not self._failures
            first = first_open_day(store)
            if first is None:
                return not self._failures
            # An open day after today means that some clock was wrong, and `seal` has work to do then too.
            if is_upkeep or first != today:
                self._upkeep_due = time.monotonic() + _UPKEEP_SECONDS
                seal(store)
                self._report(self._anchors.bring_up_to_date(store)[1])
            self._done_for = today
        except (ArcaeonError, OSError) as error:
            self._report([str(error)])
        return not self._failures

    def _report(self, failures: list[str]) -> None:
        if failures and failures != self._failures:
            logger.error("Sealing %s: %s", self.recorder.store.location, "; ".join(failures))
        self._failures = failures
