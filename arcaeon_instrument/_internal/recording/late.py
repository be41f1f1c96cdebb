"""Giving a call the values that a span around it gets only after the call was written.

A program may learn whom a request concerns half way through, and an exporter sees a span's parent only
after the span. A row cannot change, so such values go into a `tool.context` row of the call.

Each call waits at the span in which it was made. When that span ends, its calls take what they lack from
it, and then wait at its parent. So the nearest span wins, as it does for values that come in time.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec

from arcaeon_instrument._internal.recording.blocks import warn_once
from arcaeon_instrument._internal.recording.dedup import LiveSpan, live_spans
from arcaeon_instrument._internal.recording.execution import current_span
from arcaeon_instrument._internal.recording.scope import EMPTY, Scope, scope_in_span

MOST_CALLS_AT_A_SPAN = 100_000
MOST_WAITING = 200_000  # This counts all calls and their spans, because the end of some spans is never seen.
_LATE_NAMESPACE = (
    "A span gave arcaeon.namespace only after a call inside it was recorded, so that call is in the "
    "recorder's own namespace. Set it before the first call or, with an exporter, on the tool's own span."
)


class WrittenCall(msgspec.Struct, gc=False):
    """A call in one ledger, with the values that its rows have so far."""

    id: str
    namespace: str
    written_ns: int
    scope: Scope
    conversation: Any
    write_context: Callable[["WrittenCall"], None]

    def learn(self, scope: Scope, conversation: Any) -> bool:
        """Take the values that the call lacks, and say whether they are worth a row.

        A conversation alone is not, because many frameworks put one on every agent's span.
        """
        before = self._values()
        if scope is not EMPTY and not self.scope.values_from:
            self.scope = self.scope.over(scope)
        if self.conversation is None:
            self.conversation = conversation
        return self._values() != before

    def _values(self) -> tuple[object, ...]:
        return self.scope.subjects, self.scope.on_behalf_of, self.scope.attributes


class _WaitingCalls(deque[WrittenCall]):
    given = EMPTY  # The open span had this scope when it was last given to these calls.


class LateValues:
    """This knows the calls inside open spans. A span's key is its trace's id and its own."""

    def __init__(self) -> None:
        # Tools end in many threads at once, and `setdefault` is atomic here but not in a `BoundedDict`.
        self._waiting: OrderedDict[tuple[int, int], _WaitingCalls] = OrderedDict()
        self._added = count(1)
        self.has_seen_a_late_subject = False

    def add(self, trace_id: int, span_id: int, call: WrittenCall) -> None:
        span_id = _open_span_at(span_id)
        # A span may be reused for another person later, so the earlier calls get its first subject now.
        live = live_spans.get(span_id) if call.scope.subjects else None
        while live:
            self._give_from_open_span(trace_id, live)
            live = live.parent
        self._calls_at(trace_id, span_id).append(call)
        if next(self._added) % (MOST_WAITING // 20) == 0:
            self._forget_oldest()

    def note_end_row(self, call: WrittenCall, scope: Scope, conversation: Any) -> None:
        """Take note of the values that a running call has learnt, which its end row will have."""
        if scope.subjects and not call.scope.subjects:
            self.has_seen_a_late_subject = True
        call.learn(scope, conversation)

    def end_span(
        self, trace_id: int, span_id: int, parent_id: int, start_ns: int, scope: Scope, conversation: Any
    ) -> None:
        """Give a span's last values to its calls. `parent_id` is 0 for this process's outermost span."""
        if waiting := self._waiting.pop((trace_id, span_id), None):
            # A program that seeds `random` repeats its ids, so an older call may be another request's.
            calls = [call for call in list(waiting) if call.written_ns >= start_ns]
            is_misplaced = scope.namespace and any(
                not call.scope.namespace and call.namespace != scope.namespace for call in calls
            )
            self._give(calls, scope, conversation)
            if parent_id:
                self._calls_at(trace_id, parent_id).extend(calls)
            if is_misplaced:
                warn_once(_LATE_NAMESPACE)

    def _calls_at(self, trace_id: int, span_id: int) -> _WaitingCalls:
        calls = self._waiting.setdefault((trace_id, span_id), _WaitingCalls(maxlen=MOST_CALLS_AT_A_SPAN))
        with suppress(KeyError):
            self._waiting.move_to_end((trace_id, span_id))
        return calls

    def _forget_oldest(self) -> None:
        """Keep to the limit. The spans that are known to be open go last."""
        with suppress(RuntimeError):  # Another thread may change the spans while they are listed.
            spans = sorted(self._waiting.items(), key=lambda each: bool(live_spans.get(each[0][1])))
            excess = sum(len(calls) + 1 for _, calls in spans) - MOST_WAITING
            for key, calls in spans:
                if excess <= 0:
                    break
                self._waiting.pop(key, None)
                excess -= len(calls) + 1

    def _give_from_open_span(self, trace_id: int, live: LiveSpan) -> None:
        if waiting := self._waiting.get((trace_id, live.span.context.span_id)):
            scope = scope_in_span(live.span.attributes)
            if scope.subjects and scope.subjects != waiting.given.subjects:
                waiting.given = scope
                calls = [call for call in list(waiting) if not call.scope.subjects]
                self._give([call for call in calls if call.written_ns >= live.span.start_time], scope, None)

    def _give(self, calls: list[WrittenCall], scope: Scope, conversation: Any) -> None:
        for call in calls if scope is not EMPTY or conversation is not None else ():
            if scope.subjects and not call.scope.subjects:
                self.has_seen_a_late_subject = True
            if call.learn(scope, conversation):
                call.write_context(call)


def _open_span_at(span_id: int) -> int:
    """Return this span, or its open parent if a task has outlived the span that started it."""
    span = None if live_spans.get(span_id) else current_span()
    if getattr(span, "end_time", None) and span is not None and span.get_span_context().span_id == span_id:
        parent_id: int = getattr(getattr(span, "parent", None), "span_id", 0)
        if live_spans.get(parent_id):
            return parent_id
    return span_id


late_values = LateValues()
