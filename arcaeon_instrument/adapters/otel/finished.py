"""Recording spans that are seen only once they are over, innermost first and a few at a time."""

import threading
from collections.abc import Sequence

from opentelemetry.sdk.trace import ReadableSpan

from arcaeon_instrument.adapters.claims import claims
from arcaeon_instrument.adapters.otel.observing import record_finished
from arcaeon_instrument.adapters.otel.sdk_spans import view
from arcaeon_instrument.adapters.spans.notes import CALLS, MCP, Note
from arcaeon_instrument.adapters.spans.reading import read
from arcaeon_instrument.adapters.spans.tree import SpanCall, call_of, in_tree_order
from arcaeon_instrument.forks import reset_after_fork
from arcaeon_instrument.recording.background import stragglers
from arcaeon_instrument.recording.recorder import Recorder
from arcaeon_instrument.recording.scope import Scope, inherit


class FinishedSpans:
    """An MCP span waits briefly for its parent, which may describe the same call better."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._held: dict[int, tuple[Note, int, Scope]] = {}  # by span id, with its trace and its context
        self._has_seen_a_client = False

    def take(self, spans: Sequence[ReadableSpan], ambient: Scope) -> None:
        with self._lock:
            for span in map(view, spans):
                note = read(span, self.recorder.prices)
                self._has_seen_a_client |= "mcp.method.name" in span.attributes and not span.is_server
                note.is_top = not span.parent_id or (span.parent_is_remote and not self._has_seen_a_client)
                self._held[note.span_id] = (note, span.trace_id, ambient)
            self._record(may_wait=True)
            is_holding = bool(self._held)
        if is_holding:
            stragglers.run(self.release)

    def release(self) -> None:
        with self._lock:
            self._record(may_wait=False)

    def _record(self, *, may_wait: bool) -> None:
        held, self._held = self._held, {}
        calls = []
        for node in in_tree_order([note for note, _, _ in held.values()]):
            node.share_schemas()
            if node.note.role in CALLS and call_of(node).first is node:
                calls.append(node.call)
        for call in filter(None, calls):
            outermost = call.first.note
            if may_wait and outermost.role in MCP and call.first.parent is None and not outermost.is_top:
                self._held.update((node.note.span_id, held[node.note.span_id]) for node in call.nodes)
            else:
                self._record_call(call, *held[outermost.span_id][1:])

    def _record_call(self, call: SpanCall, trace_id: int, ambient: Scope) -> None:
        request, note = call.request(trace_id), call.first.note
        request.ambient = ambient
        request.scope = inherit(request.scope, (node.note.scope for node in call.first.ancestors()))
        known = (
            claims.described_by(node.note.span_id, node.note.name, node.note.start_ns) for node in call.nodes
        )
        seen = next(filter(None, known), None) or claims.around(
            request.span_id, request.tool, note.parent_id, note.start_ns, note.end_ns
        )
        outer = call.first.enclosing_call()
        if seen and not seen.ended_ns and seen.span_id != note.span_id and seen.via == "otel":
            return  # a processor has it as part of a call that is still running
        call.execution = record_finished(
            self.recorder, request, call.outcome(), seen, outer.execution if outer else None
        )
