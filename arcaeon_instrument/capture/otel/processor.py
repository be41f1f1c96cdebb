"""The span processor: it writes a call's start when its span starts."""

import logging
import sys
from collections import OrderedDict
from typing import NamedTuple

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from arcaeon_instrument.capture.claims import claims
from arcaeon_instrument.capture.live_spans import MOST_LIVE_SPANS, LiveSpan, inherited, live_spans, note_start
from arcaeon_instrument.capture.otel import genai
from arcaeon_instrument.capture.otel.spans import (
    claimed_by_span,
    flushed,
    new_execution,
    parent_id,
    record_finished,
)
from arcaeon_instrument.recording.events import Request, outcome_of
from arcaeon_instrument.recording.execution import (
    Execution,
    by_span,
    current_execution,
    enclosing,
    still_running,
)
from arcaeon_instrument.recording.recorder import Recorder, checked_recorder
from arcaeon_instrument.recording.scope import EMPTY

logger = logging.getLogger("arcaeon_instrument")


class _Live(NamedTuple):
    """A span, and how things stood when it started."""

    span: LiveSpan
    inside: Execution | None
    handling: BaseException | None


class LedgerSpanProcessor(SpanProcessor):
    """Records `execute_tool` spans. A span cannot stop its tool, so a row that fails is held and retried."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = checked_recorder(recorder)
        self._live: OrderedDict[int, _Live] = OrderedDict()

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        try:
            self._start(span)
        except Exception:
            logger.exception("The start of a span could not be read")

    def on_end(self, span: ReadableSpan) -> None:
        try:
            self._end(span)
        except Exception:
            logger.exception("The end of a span could not be read")

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return flushed(self.recorder)

    def shutdown(self) -> None:
        flushed(self.recorder)

    def _start(self, span: ReadableSpan) -> None:
        claims.wanted = True
        span_id, parent = span.context.span_id, parent_id(span)
        inside = enclosing(parent)
        live = self._live[span_id] = _Live(note_start(span, parent), inside, sys.exception())
        if len(self._live) > MOST_LIVE_SPANS:
            by_span.pop(self._live.popitem(last=False)[0], None)
        if parent in by_span and inside:
            by_span.setdefault(span_id, inside)
        if not (genai.is_tool_span(span) and genai.tool_name(span)):
            return
        request = _request(span, live)
        execution = claims.described_by(span_id, request.tool) or claimed_by_span(request, inside)
        if execution is None and request.tool in claims.decorated:
            return  # the decorator is about to see it, with its arguments and the power to stop it
        by_span[span_id] = execution = execution or new_execution(request, inside)
        self.recorder.observe(execution, request)

    def _end(self, span: ReadableSpan) -> None:
        span_id = span.context.span_id
        live = self._live.pop(span_id, None)
        live_spans.pop(span_id, None)
        started = by_span.pop(span_id, None)
        started = started if started and started.span_id == span_id else None
        if not (started or genai.is_tool_span(span)):
            return
        request, outcome = _request(span, live), genai.outcome_in(span)
        # The SDK leaves a span's status unset when its tool is cancelled or interrupted.
        leaving = sys.exception()
        if live and leaving and leaving is not live.handling and not isinstance(leaving, Exception):
            outcome = outcome_of(leaving)
        inside = live.inside if live else None
        seen = (
            started
            or claims.described_by(span_id, request.tool)
            or claimed_by_span(request, inside)
            or claimed_by_span(request, _started_during(span))
        )
        record_finished(self.recorder, request, outcome, seen, inside)


def _started_during(span: ReadableSpan) -> Execution | None:
    """A call that began in this context after the span did, as when a span is never made current."""
    execution = still_running(current_execution.get())
    return execution if execution and execution.began_ns >= (span.start_time or 0) else None


def _request(span: ReadableSpan, live: _Live | None) -> Request:
    request = genai.request_in(span)
    request.ambient = live.span.ambient if live else EMPTY
    request.scope = request.scope.over(inherited(live.span.parent if live else None, request.ambient))
    return request
