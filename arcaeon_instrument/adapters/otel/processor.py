"""The span processor: it writes a call's start when its span starts."""

import logging
import sys
from itertools import islice
from traceback import walk_stack
from typing import TYPE_CHECKING

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from arcaeon_instrument import forks
from arcaeon_instrument.adapters.claims import claims
from arcaeon_instrument.adapters.live_spans import inherited, live_spans
from arcaeon_instrument.adapters.otel.finished import FinishedSpans
from arcaeon_instrument.adapters.otel.live import LiveNode, nodes
from arcaeon_instrument.adapters.otel.observing import (
    claimed_by_span,
    flushed,
    new_execution,
    record_finished,
)
from arcaeon_instrument.adapters.otel.turns import turns
from arcaeon_instrument.adapters.spans.notes import CALLS, MCP
from arcaeon_instrument.adapters.spans.tree import SpanCall, call_of
from arcaeon_instrument.recording.events import Request, outcome_of
from arcaeon_instrument.recording.execution import Execution, by_span, current_execution, still_running
from arcaeon_instrument.recording.recorder import Recorder, checked_recorder
from arcaeon_instrument.recording.scope import EMPTY

if TYPE_CHECKING:
    from arcaeon_instrument.adapters.otel.replayed import ReplayedSpans

logger = logging.getLogger("arcaeon_instrument")


class LedgerSpanProcessor(SpanProcessor):
    """Records tool spans and agents' runs. A span cannot stop its tool, so a row that fails is retried."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = checked_recorder(recorder)
        self._finished = FinishedSpans(recorder)
        self._replayed: ReplayedSpans | None = None
        claims.wanted = True
        turns.add(self)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        try:
            with turns.at(span.context.span_id):
                self._start(span)
        except Exception:
            logger.exception("The start of a span could not be read")

    def on_end(self, span: ReadableSpan) -> None:
        try:
            with turns.at(span.context.span_id):
                self._end(span)
        except Exception:
            logger.exception("The end of a span could not be read")

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        self._finished.release()
        return flushed(self.recorder)

    def shutdown(self) -> None:
        self.force_flush()

    def _start(self, span: Span) -> None:
        if span.end_time is not None:
            return  # it is being replayed
        if (node := nodes.get(span.context.span_id)) and node.live.span is span:
            if node.call and node.call.execution:  # another processor came first
                self.recorder.observe(node.call.execution, _request(node.call))
            return
        node = LiveNode(span, self.recorder)
        note, parent = node.note, node.parent
        if isinstance(parent, LiveNode) and parent.waiting:
            self._end_call(parent.waiting)
            parent.waiting = None
        if note.role in CALLS and note.name:
            for outer in reversed(node.outer()):
                outer.catch_up()
                if (
                    outer.call is None
                    and outer.note.role in CALLS
                    and outer.note.name
                    and not outer.note.end_ns
                ):
                    self._start_call(outer)
            self._start_call(node)
        elif note.parent_id in by_span and node.inside:
            by_span.setdefault(note.span_id, node.inside)

    def _start_call(self, node: LiveNode) -> None:
        call, note = call_of(node), node.note
        if call.first is not node:
            if call.execution:
                by_span[note.span_id] = claims.describes(
                    note.span_id, note.name, note.start_ns, call.execution
                )
            return
        node.join_run()
        request, inside = _request(call), _inside(node)
        execution = claims.described_by(note.span_id, note.name, note.start_ns) or claimed_by_span(
            request, inside
        )
        if execution is None and note.name in claims.decorated:
            return  # the decorator is about to see it, with its arguments and the power to stop it
        by_span[note.span_id] = call.execution = execution or new_execution(request, inside)
        self.recorder.observe(call.execution, request)

    def _end(self, span: ReadableSpan) -> None:
        span_id = span.context.span_id
        if span_id in nodes:
            claims.ran_here(span.context.trace_id)  # first, for another processor that finds the node gone
        if (node := nodes.pop(span_id, None)) is None:
            self._end_unseen(span)
            return
        live_spans.pop(span_id, None)
        by_span.pop(span_id, None)
        node.reread(span)
        note, parent = node.note, node.parent
        # The SDK leaves a span's status unset when its code is cancelled or interrupted.
        leaving = sys.exception()
        if leaving and leaving is not node.handling and not isinstance(leaving, Exception):
            note.status = outcome_of(leaving).status
            if note.status in ("error", "cancelled"):
                note.values["error_type"] = type(leaving).__name__
        if node.waiting and not (note.role in CALLS and _absorbs(node, node.waiting)):
            self._end_call(node.waiting)
        if node.call or note.role in CALLS:
            call = node.call or call_of(node)
            if call.first is node:
                may_be_inner = isinstance(parent, LiveNode) and _may_describe_it(parent)
                if may_be_inner and isinstance(parent, LiveNode):
                    parent.waiting = call
                if not (may_be_inner and note.role in MCP):  # only that one has no values of its own
                    self._end_call(call)
            elif call.execution:
                claims.describes(span_id, note.name, note.start_ns, call.execution)
        node.end_run()
        node.call = node.waiting = None  # its values can go, though its children may outlive it

    def _end_unseen(self, span: ReadableSpan) -> None:
        if span.context.trace_id in claims.traces or _is_ending_now():
            self._finished.take([span], EMPTY)
            return
        if self._replayed is None:
            with forks.postponed():
                from arcaeon_instrument.adapters.otel.replayed import ReplayedSpans

            self._replayed = ReplayedSpans(self.recorder)
        self._replayed.take(span)

    def _end_call(self, call: SpanCall) -> None:
        node = _first(call)
        if call.execution is None:
            node.join_run()
        request, inside = _request(call), _inside(node)
        seen = (
            call.execution
            or claims.described_by(request.span_id, request.tool, node.note.start_ns)
            or claimed_by_span(request, inside)
            or claimed_by_span(request, _started_during(node.note.start_ns))
        )
        call.execution = execution = record_finished(self.recorder, request, call.outcome(), seen, inside)
        for each in call.nodes:
            claims.describes(each.note.span_id, each.note.name, each.note.start_ns, execution)


def _is_ending_now() -> bool:
    """Whether the SDK is the caller, as it is for a span that started before this processor was added."""
    return any(frame.f_code is Span.end.__code__ for frame, _ in islice(walk_stack(sys._getframe()), 16))


def _first(call: SpanCall) -> LiveNode:
    assert isinstance(call.first, LiveNode)
    return call.first


def _may_describe_it(parent: LiveNode) -> bool:
    return parent.is_undecided and not (parent.note.end_ns or parent.waiting)


def _absorbs(node: LiveNode, inner: SpanCall) -> bool:
    """A span that said nothing until its end may be the outer description of a call inside it."""
    call = SpanCall(node)
    if not call.takes(inner.first):
        return False
    call.nodes += inner.nodes[1:]
    call.execution = inner.execution
    return True


def _inside(node: LiveNode) -> Execution | None:
    """The call around a span, which may have been recorded only since that started."""
    outer = node.enclosing_call()
    late: Execution | None = outer.execution if outer else None
    return late if late and (node.inside is None or late.began_ns > node.inside.began_ns) else node.inside


def _started_during(start_ns: int) -> Execution | None:
    """A call that began in this context after the span did, as when a span is never made current."""
    execution = still_running(current_execution.get())
    return execution if execution and execution.began_ns >= start_ns else None


def _request(call: SpanCall) -> Request:
    node = _first(call)
    request = call.request(node.trace_id)
    request.ambient, request.run = node.live.ambient, node.run
    if node.live.parent:
        request.scope = request.scope.over(inherited(node.live.parent, request.ambient))
    return request
