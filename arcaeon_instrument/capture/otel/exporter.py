"""The span exporter: it sees a call only once that is over."""

import logging
import sys
from collections.abc import Sequence

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from arcaeon_instrument.capture.claims import claims
from arcaeon_instrument.capture.otel import genai
from arcaeon_instrument.capture.otel.spans import flushed, parent_id, record_finished
from arcaeon_instrument.recording.execution import Execution
from arcaeon_instrument.recording.recorder import Recorder, checked_recorder
from arcaeon_instrument.recording.scope import EMPTY, Scope, current_scope

logger = logging.getLogger("arcaeon_instrument")


class LedgerSpanExporter(SpanExporter):
    """Records the `execute_tool` spans that reach it. Those that a sampler or a full queue drops do not."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = checked_recorder(recorder)
        claims.wanted = True

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        # Only a simple processor calls from the span's own context. A batch may be flushed from anyone's.
        ambient = current_scope() if sys._getframe(1).f_code.co_name == "on_end" else EMPTY
        inside: dict[int, Execution | None] = {}
        result = SpanExportResult.SUCCESS
        for span in sorted(spans, key=lambda span: span.start_time or 0):
            try:
                parent = inside.get(parent_id(span))
                inside[span.context.span_id] = self._record(span, parent, ambient) or parent
            except Exception:
                logger.exception("A span could not be read")
                result = SpanExportResult.FAILURE
        return SpanExportResult.FAILURE if self.recorder.is_behind else result

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return flushed(self.recorder)

    def shutdown(self) -> None:
        flushed(self.recorder)

    def _record(self, span: ReadableSpan, parent: Execution | None, ambient: Scope) -> Execution | None:
        if not genai.is_tool_span(span):
            return None
        request = genai.request_in(span)
        request.ambient = ambient
        seen = claims.described_by(request.span_id, request.tool) or claims.around(
            request.span_id, request.tool, parent_id(span), span.start_time or 0, span.end_time or 0
        )
        return record_finished(self.recorder, request, genai.outcome_in(span), seen, parent)
