"""The span exporter: it sees a call only once that is over."""

import logging
import sys
from collections.abc import Sequence

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from arcaeon_instrument.adapters.claims import claims
from arcaeon_instrument.adapters.otel.finished import FinishedSpans
from arcaeon_instrument.adapters.otel.observing import flushed
from arcaeon_instrument.recording.recorder import Recorder, checked_recorder
from arcaeon_instrument.recording.scope import EMPTY, current_scope

logger = logging.getLogger("arcaeon_instrument")


class LedgerSpanExporter(SpanExporter):
    """Records the tool spans that reach it. Those that a sampler or a full queue drops do not.

    `instrument()` records every call, whatever the sampler does.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = checked_recorder(recorder)
        self._finished = FinishedSpans(recorder)
        claims.wanted = True

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        # Only a simple processor calls from the span's own context. A batch may be flushed from anyone's.
        ambient = current_scope() if sys._getframe(1).f_code.co_name == "on_end" else EMPTY
        try:
            self._finished.take(spans, ambient)
        except Exception:
            logger.exception("A span could not be read")
            return SpanExportResult.FAILURE
        return SpanExportResult.FAILURE if self.recorder.is_behind else SpanExportResult.SUCCESS

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        self._finished.release()
        return flushed(self.recorder)

    def shutdown(self) -> None:
        self.force_flush()
