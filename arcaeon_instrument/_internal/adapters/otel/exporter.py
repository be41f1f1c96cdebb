"""Recording spans of this process that are seen only after they have ended.

`LedgerSpanExporter` gives its spans to `FinishedSpans`. The processor does the same with a span whose
start it missed. Another observer may have recorded the call by then, so each call is looked up first.
The functions at the end are shared with the processor.
"""

import logging
import sys
import threading
from collections.abc import Sequence
from typing import Any

from opentelemetry.attributes import BoundedAttributes
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.trace import SpanKind, StatusCode

from arcaeon_instrument._internal.adapters.otel.spans import Span, is_read, parse_span
from arcaeon_instrument._internal.adapters.otel.tree import Node, SpanCall, build_tree, find_calls
from arcaeon_instrument._internal.adapters.otel.vocabularies import MCP, MCP_ROLES
from arcaeon_instrument._internal.forks import reset_after_fork
from arcaeon_instrument._internal.interrupts import reraise
from arcaeon_instrument._internal.recording.background import stragglers
from arcaeon_instrument._internal.recording.blocks import ROOT, Block, current_block
from arcaeon_instrument._internal.recording.dedup import new_execution, span_matcher, start_execution
from arcaeon_instrument._internal.recording.events import VIA_SPANS, Request
from arcaeon_instrument._internal.recording.execution import Execution
from arcaeon_instrument._internal.recording.late import late_values
from arcaeon_instrument._internal.recording.recorder import Recorder, checked_recorder
from arcaeon_instrument.errors import LedgerWriteError

logger = logging.getLogger("arcaeon_instrument")


class LedgerSpanExporter(SpanExporter):
    """Record the tool spans that reach this exporter.

    A span that a sampler or a full queue drops never reaches it. `instrument()` records those too.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = checked_recorder(recorder)
        self._finished = FinishedSpans(recorder)
        span_matcher.wanted = True

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        # Only a simple processor calls this from the span's own context. A batch may be flushed from
        # another request's context, whose values must not be given to these spans.
        is_own_context = sys._getframe(1).f_code.co_name == "on_end"
        try:
            self._finished.add(spans, current_block() if is_own_context else ROOT)
        except Exception as error:
            reraise(error)
            logger.exception("A span could not be read")
            return SpanExportResult.FAILURE
        return SpanExportResult.FAILURE if self.recorder.internal.is_behind else SpanExportResult.SUCCESS

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._finished.flush()

    def shutdown(self) -> None:
        self.force_flush()


class FinishedSpans:
    """This records the calls of spans as they end, which is innermost first.

    An MCP span waits briefly for its parent, which may describe the same call more fully.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._waiting: list[Node] = []
        self._has_mcp_client = False

    def add(self, sdk_spans: Sequence[ReadableSpan], ambient: Block) -> None:
        with self._lock:
            for span in map(from_sdk, sdk_spans):
                parsed = parse_span(span, self._recorder.prices)
                # If this process has an MCP client, a server span's remote parent may be local after all.
                self._has_mcp_client |= MCP.marker in span.attributes and not span.is_server
                parsed.is_top = not span.parent_id or (span.parent_is_remote and not self._has_mcp_client)
                self._waiting.append(Node(parsed, span.trace_id, ambient))
            self._record_calls(may_wait=True)
            is_waiting = bool(self._waiting)
        if is_waiting:
            stragglers.run(self._stop_waiting)

    def flush(self) -> bool:
        """Record the spans that are waiting, and say whether all of the recorder's rows are on disk."""
        self._stop_waiting()
        try:
            self._recorder.flush()
        except LedgerWriteError:
            return False
        return True

    def _stop_waiting(self) -> None:
        with self._lock:
            self._record_calls(may_wait=False)

    def _record_calls(self, *, may_wait: bool) -> None:
        nodes, self._waiting = self._waiting, []
        tree = build_tree(nodes)
        for call in find_calls(tree):
            first = call.first
            if may_wait and first.span.role in MCP_ROLES and first.parent is None and not first.span.is_top:
                self._waiting += (Node(node.span, node.trace_id, node.ambient) for node in call.nodes)
            else:
                self._record(call)
        for node in reversed(tree):
            give_last_values(node, 0 if node.span.is_top else node.span.parent_id)

    def _record(self, call: SpanCall) -> None:
        span = call.first.span
        request = call.request()
        seen = next(filter(None, map(described_execution, call.nodes)), None)
        seen = seen or span_matcher.around(
            request.span_id, request.tool, span.parent_id, span.start_ns, span.end_ns
        )
        if seen and not seen.ended_ns and seen.span_id != span.span_id and seen.via == VIA_SPANS:
            return  # A processor has this span as part of a call that is still running.
        outer = call.first.enclosing_call()
        record_finished(self._recorder, call, request, seen, outer.execution if outer else None)


def record_finished(
    recorder: Recorder, call: SpanCall, request: Request, seen: Execution | None, parent: Execution | None
) -> Execution:
    """Record a call whose spans have ended. `seen` is its execution, if some observer saw that start."""
    outcome = call.outcome()
    execution = call.execution = seen or execution_for(call, request, parent)
    if execution.owner is not None:  # The observer that owns the call will report how it ended.
        recorder.internal.observe(execution, request)
    elif seen and not seen.ended_ns:
        recorder.internal.observe(execution, request)
        execution.end(outcome)
    else:
        request.observed_after = True
        recorder.internal.observe(execution, request, outcome)
        execution.end(outcome)
    return execution


def give_last_values(node: Node, parent_id: int) -> None:
    """Give an ended span's values to the calls that were written inside it, and leave those to its parent."""
    span = node.span
    conversation = span.values.get("conversation")
    late_values.end_span(node.trace_id, span.span_id, parent_id, span.start_ns, span.scope, conversation)


def execution_for(call: SpanCall, request: Request, parent: Execution | None) -> Execution:
    """Return a new execution, or else the equal one that an adapter's hook started in another thread."""
    execution = start_execution(request, parent)
    if execution.owner is not None and 0 < call.first.span.end_ns < execution.began_ns:
        execution = new_execution(request, parent)  # The span had ended before that call began.
    return span_matcher.describes(request.span_id, request.tool, request.at_ns, execution)


def described_execution(node: Node) -> Execution | None:
    """Return the execution that a span describes, if some observer has started one."""
    return span_matcher.described_by(node.span.span_id, node.span.name, node.span.start_ns)


def from_sdk(span: ReadableSpan, value_limit: int | None = None) -> Span:
    """Convert one of the SDK's spans, which need not have ended."""
    parent = span.parent
    scope = span.instrumentation_scope
    return Span(
        trace_id=span.context.trace_id,
        span_id=span.context.span_id,
        parent_id=parent.span_id if parent else 0,
        name=span.name,
        emitter=scope.name if scope else "",
        attributes=attributes_of(span),
        start_ns=span.start_time or 0,
        end_ns=span.end_time or 0,
        failed=span.status.status_code is StatusCode.ERROR,
        message=span.status.description or "",
        events=[(event.name, event.attributes or {}) for event in span.events],
        is_server=span.kind is SpanKind.SERVER,
        parent_is_remote=parent.is_remote if parent else False,
        value_limit=value_limit,
        has_dropped_attributes=span.dropped_attributes > 0,
    )


def attributes_of(span: Any) -> dict[str, Any]:
    """Return a copy of a span's attributes. The SDK's public mapping costs a Python call for each key."""
    bounded = getattr(span, "_attributes", None)
    private = getattr(bounded, "_dict", None)
    if private is None:
        return dict(span.attributes or {})
    return {**getattr(bounded, "spare", {}), **private}


class _KeptAttributes(BoundedAttributes):
    """A span's attributes, with a spare copy of those that a record needs, once the limit is near.

    At its limit the SDK drops the oldest attribute or, in newer releases, the newest. Either can be the one
    that says that the span is a tool's. The span's other readers do not see the spare copy.
    """

    def __setitem__(self, key: str, value: Any) -> None:
        if self.maxlen is not None and len(self._dict) >= self.maxlen:
            self._keep({key: value})
        super().__setitem__(key, value)

    def _set_items(self, attributes: Any) -> None:
        if self.maxlen is not None and len(self._dict) + len(attributes) > self.maxlen:
            self._keep(attributes)
        super()._set_items(attributes)

    def _keep(self, added: Any) -> None:
        if "spare" not in vars(self):
            added = {**self._dict, **added}
        vars(self).setdefault("spare", {}).update(item for item in added.items() if is_read(item[0]))


def keep_attributes(span: Any) -> None:
    """Make sure that the attribute limit drops nothing that is needed from this open span."""
    if type(getattr(span, "_attributes", None)) is BoundedAttributes:
        span._attributes.__class__ = _KeptAttributes
