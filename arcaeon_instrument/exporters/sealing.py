"""Sealing days while an agent runs."""

import logging
import time
from collections.abc import Iterable, Sequence

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult

from arcaeon_instrument.audit.erasure import finish_erasures
from arcaeon_instrument.errors import ArcaeonError
from arcaeon_instrument.exporters.periodic import PeriodicExporter, positive
from arcaeon_instrument.ledger import clock
from arcaeon_instrument.proof.days.anchors import Anchors
from arcaeon_instrument.proof.days.sealing import first_open_day, seal
from arcaeon_instrument.recording.options import from_environment
from arcaeon_instrument.recording.recorder import Recorder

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
        self._start([self._work], positive("seal_every_seconds", every_seconds, 60))

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        """Never waits. It fails while the last attempt to seal or anchor has."""
        return SpanExportResult.FAILURE if self._failures else SpanExportResult.SUCCESS

    def _work(self, forced: bool) -> bool:
        store = self.recorder.store
        if not (store.makes_keys or store.signing_seed()):
            return True  # a host with the key seals
        try:
            finish_erasures(store)
            first = first_open_day(store)
            upkeep = (forced and not self._stopping) or time.monotonic() >= self._upkeep_due
            if first is None or not (upkeep or first < clock.now()[:10]):
                return not self._failures
            self._upkeep_due = time.monotonic() + _UPKEEP_SECONDS
            seal(store)
            failures = self._anchors.bring_up_to_date(store)[1]
        except (ArcaeonError, OSError) as error:
            failures = [str(error)]
        if failures and failures != self._failures:
            logger.error("Sealing %s: %s", store.location, "; ".join(failures))
        self._failures = failures
        return not failures
