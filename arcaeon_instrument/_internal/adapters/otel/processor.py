"""Recording spans while they run, so that a call's start is written before its tool runs.

`LedgerSpanProcessor` keeps a `LiveNode` for each open span, and the module `tree` decides which calls
those stand for. This module adds what only live spans need: frameworks describe many spans only after
starting them, another observer may see the same call, and an agent's run has to be opened and ended.
All processors in the process share the open spans, so that a call is recorded once in each ledger.
"""

import logging
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from itertools import islice
from traceback import walk_stack
from typing import TYPE_CHECKING, Any, cast

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor
from opentelemetry.trace import get_current_span

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.adapters.hooks import report_blind_spot
from arcaeon_instrument._internal.adapters.otel.exporter import (
    FinishedSpans,
    attributes_of,
    described_execution,
    execution_for,
    from_sdk,
    give_last_values,
    keep_attributes,
    record_finished,
)
from arcaeon_instrument._internal.adapters.otel.spans import parse_span
from arcaeon_instrument._internal.adapters.otel.tree import Node, SpanCall, assign_call, token_usage
from arcaeon_instrument._internal.adapters.otel.vocabularies import CALL_ROLES, MCP_ROLES
from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.interrupts import reraise
from arcaeon_instrument._internal.recording.blocks import ROOT, current_block
from arcaeon_instrument._internal.recording.dedup import (
    MOST_LIVE_SPANS,
    MOST_MATCHES,
    announcement,
    inherited,
    live_spans,
    note_start,
    span_matcher,
)
from arcaeon_instrument._internal.recording.events import ABSENT, VIA_SPANS, Request, outcome_of
from arcaeon_instrument._internal.recording.execution import (
    Execution,
    by_span,
    current_execution,
    enclosing,
    still_running,
)
from arcaeon_instrument._internal.recording.recorder import Recorder, checked_recorder
from arcaeon_instrument._internal.recording.runs import (
    OwnRun,
    Run,
    counting_listeners,
    host_runs,
    innermost_run,
    open_runs,
)
from arcaeon_instrument._internal.recording.scope import Scope

if TYPE_CHECKING:
    from arcaeon_instrument._internal.adapters.receiver.intake import ReplayedSpans

_LOCK_SECONDS = 5  # A finalizer may end a span while its thread holds another span's lock.
_CUT_SPAN = (
    "A span started with more attributes than OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT allows. "
    "If it was a tool's span, its call is not recorded. Raise that limit."
)

logger = logging.getLogger("arcaeon_instrument")

_Kind = tuple[str, int, str | None, str]

open_nodes: OrderedDict[int, "LiveNode"] = OrderedDict()  # The key is the span's id.
# An agent's span that is run again with the same id and start time must not open a second run.
_ended_agents: BoundedDict[tuple[int, int], None] = BoundedDict(MOST_MATCHES)


class LedgerSpanProcessor(SpanProcessor):
    """Record tool spans as calls, and agents' spans as runs.

    A span cannot stop its tool, so a row that cannot be written is held and retried.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = checked_recorder(recorder)
        self._finished = FinishedSpans(recorder)
        self._replayed: ReplayedSpans | None = None
        # For each kind of span that has a decorated function's name: has it always called that function?
        self._calls_decorated: BoundedDict[_Kind, bool] = BoundedDict(MOST_MATCHES)
        span_matcher.wanted = True
        _span_locks.register(self)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        try:
            _span_locks.run(self._start_span, span)
        except Exception as error:
            reraise(error)
            logger.exception("The start of a span could not be read")

    def on_end(self, span: ReadableSpan) -> None:
        try:
            _span_locks.run(self._end_span, span)
        except Exception as error:
            reraise(error)
            logger.exception("The end of a span could not be read")

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._finished.flush()

    def shutdown(self) -> None:
        self.force_flush()

    def _start_span(self, sdk_span: Span) -> None:
        if sdk_span.end_time is not None:
            return  # The span is being replayed, and `on_end` will get it next.
        node = open_nodes.get(sdk_span.context.span_id)
        if node and node.live.span is sdk_span:  # Another processor has seen this span first.
            if node.call and node.call.execution:
                self.recorder.internal.observe(node.call.execution, node.call.request())
            return
        node = LiveNode(sdk_span, self.recorder)
        if node.parent and node.parent.inner_call:
            # The parent has a second child, so it does not just describe its first child's call.
            self._end_call(node.parent.inner_call)
            node.parent.inner_call = None
        if node.is_named_call:
            # A span around this one may have become a tool's span since it started.
            for outer in reversed(node.live_ancestors()):
                outer.refresh()
                if outer.call is None and outer.is_named_call and not outer.span.end_ns:
                    self._start_call(outer)
            self._start_call(node)
        elif node.span.parent_id in by_span and node.started_inside:
            by_span.setdefault(node.span.span_id, node.started_inside)

    def _start_call(self, node: "LiveNode") -> None:
        span = node.span
        call = assign_call(node)
        if call.first is not node:
            if call.execution:
                by_span[span.span_id] = _link(node, call.execution)
            return
        node.join_run()
        request = call.request()
        parent = node.enclosing_execution()
        seen = described_execution(node) or _adopt(request, parent)
        if not seen and node.is_announced:
            return
        if not seen and (decorated := span_matcher.decorated.get(span.name)):
            if self._calls_decorated.get(node.kind):
                return  # The decorator is about to write a better start: it has the arguments and the schema.
            if any(observer.hides_arguments for observer in list(decorated)):
                request.arguments = ABSENT  # They go into the end row, from the decorator if there is one.
        by_span[span.span_id] = call.execution = seen or execution_for(call, request, parent)
        self.recorder.internal.observe(call.execution, request)

    def _end_span(self, sdk_span: ReadableSpan) -> None:
        span_id = sdk_span.context.span_id
        if span_id in open_nodes:
            # This comes first, because another processor may look for the trace once the node is gone.
            span_matcher.ran_here(sdk_span.context.trace_id)
        node = open_nodes.pop(span_id, None)
        if node is None:
            self._end_unseen_span(sdk_span)
            return
        node.end(sdk_span)
        is_a_call = node.span.role in CALL_ROLES
        if node.may_hide_a_call:
            report_blind_spot(self.recorder, "attribute_limit", _CUT_SPAN)
        if node.inner_call and not (is_a_call and node.take_over_inner_call()):
            self._end_call(node.inner_call)
        if node.call or is_a_call:
            call = node.call or assign_call(node)
            if call.first is node:
                self._end_or_defer_call(node, call)
            elif call.execution:
                _link(node, call.execution)
        node.count_usage()
        node.end_own_run()
        node.pass_on_calls()
        node.call = node.inner_call = None  # The node's children may outlive it, but its calls need not.

    def _end_or_defer_call(self, node: "LiveNode", call: SpanCall) -> None:
        parent = node.parent
        if parent and parent.is_described_late and not (parent.span.end_ns or parent.inner_call):
            parent.inner_call = call
            if node.span.role in MCP_ROLES:
                return  # An MCP span has no values of its own, so it waits for those of its parent.
        self._end_call(call)

    def _end_call(self, call: SpanCall) -> None:
        node = cast(LiveNode, call.first)
        span = node.span
        if call.execution is None:
            node.join_run()
        request = call.request()
        parent = node.enclosing_execution()
        seen = (
            call.execution
            or described_execution(node)
            or _adopt(request, parent)
            or _adopt(request, _execution_started_since(span.start_ns))
        )
        if not seen and node.is_announced:
            return
        execution = record_finished(self.recorder, call, request, seen, parent)
        for each in reversed(cast("list[LiveNode]", call.nodes)):
            _link(each, execution)
            if each.span.end_ns:  # The call may have waited, and been written after this span's end.
                each.pass_on_calls()
        if span.name in span_matcher.decorated:
            if execution.via != VIA_SPANS or execution.observers:
                self._calls_decorated[node.kind] = self._calls_decorated.get(node.kind) is not False
            elif span.status == "ok":  # A call that failed or paused may just not have reached the function.
                self._calls_decorated[node.kind] = False

    def _end_unseen_span(self, sdk_span: ReadableSpan) -> None:
        """Record a span whose start this processor did not see, whether it ran here or is being replayed."""
        if sdk_span.context.trace_id in span_matcher.traces or _is_called_by_the_sdk():
            self._finished.add([sdk_span], ROOT)
            return
        if self._replayed is None:
            with forks.postponed():  # Few programs replay spans, so the others are spared this import.
                from arcaeon_instrument._internal.adapters.receiver.intake import ReplayedSpans

            self._replayed = ReplayedSpans(self.recorder)
        span = from_sdk(sdk_span)
        span.resource = sdk_span.resource.attributes
        self._replayed.add(span)


class LiveNode(Node):
    """This is an open span of this process, with the state of its context when it started."""

    parent: "LiveNode | None"

    def __init__(self, sdk_span: Span, recorder: Recorder) -> None:
        self._recorder = recorder
        self._value_limit = getattr(getattr(sdk_span, "_limits", None), "max_span_attribute_length", None)
        span = from_sdk(sdk_span, self._value_limit)
        super().__init__(parse_span(span, recorder.prices), span.trace_id)
        self.parent = open_nodes.get(span.parent_id)
        self.live = note_start(sdk_span, span.parent_id)
        self.ambient = self.live.ambient
        if self.parent and self.parent.ambient is not self.ambient and (agent := self.parent.agent()):
            # A step of an agent keeps the agent's values, in whichever thread or request it is run.
            self.ambient = current_block(agent.ambient, ambient=self.ambient)
        self.started_inside = enclosing(span.parent_id)
        self._announcement = announcement.get()
        self.is_described_late = span.is_described_late
        self.inner_call: SpanCall | None = None  # This span may yet turn out to describe that ended call.
        self.run = innermost_run(
            self.parent.run if self.parent else None, self.started_inside.run if self.started_inside else None
        )
        self._own_run: OwnRun | None = None
        has_counting_adapter = self.run is not None and self.started_inside in self.run.counted_inside
        self._handler_counts_tokens = has_counting_adapter or _handler_counts_tokens(self.run)
        self._attribute_count = len(span.attributes)
        self._first_schema_hash = self.span.schema_hash
        self._was_cut_at_start = span.has_dropped_attributes
        keep_attributes(sdk_span)
        self._exception_at_start = sys.exception()
        self.share_schemas()
        span_matcher.ran_here(span.trace_id)
        open_nodes[span.span_id] = self
        if len(open_nodes) > MOST_LIVE_SPANS:  # Some spans never end.
            oldest_id, _ = open_nodes.popitem(last=False)
            by_span.pop(oldest_id, None)

    @property
    def may_hide_a_call(self) -> bool:
        """Whether the span lost attributes before it was seen, and the rest do not say what it is."""
        return self._was_cut_at_start and self.span.role == "other"

    @property
    def is_named_call(self) -> bool:
        return self.span.role in CALL_ROLES and bool(self.span.name)

    @property
    def kind(self) -> _Kind:
        """What tells the spans of this tool from those of another tool with the same name."""
        agent = next((node.span.name for node in self.ancestors() if node.span.role == "agent"), "")
        return self.span.name, self.span.emitter_hash, self._first_schema_hash, agent

    @property
    def is_announced(self) -> bool:
        """Whether an adapter records the request that this span describes."""
        announced = self._announcement
        return bool(
            announced and announced.inside is self.started_inside and self.span.name in announced.span_names
        )

    def live_ancestors(self) -> list["LiveNode"]:
        return cast("list[LiveNode]", list(self.ancestors()))

    def inherited_scope(self) -> Scope:
        """Read the open spans' attributes as they are now. They give way to a `context()` inside them."""
        return inherited(self.live.parent, self.live.ambient.scope)

    def enclosing_execution(self) -> Execution | None:
        """Return the innermost call around this span, which may have been recorded after the span started."""
        outer = self.enclosing_call()
        now = outer.execution if outer else None
        if now and (self.started_inside is None or now.began_ns > self.started_inside.began_ns):
            return now
        return self.started_inside

    def refresh(self) -> None:
        """Read the span again if it has gained attributes."""
        if not self.span.end_ns and len(attributes_of(self.live.span)) != self._attribute_count:
            self._read(self.live.span)

    def end(self, sdk_span: ReadableSpan) -> None:
        """Read the span for the last time."""
        live_spans.pop(self.span.span_id, None)
        by_span.pop(self.span.span_id, None)
        self._read(sdk_span)
        # The SDK leaves a span's status unset when its code is cancelled or interrupted.
        error = sys.exception()
        if error and error is not self._exception_at_start and not isinstance(error, Exception):
            self.span.status = outcome_of(error).status
            if self.span.status in ("error", "cancelled"):
                self.span.values["error_type"] = type(error).__name__

    def _read(self, sdk_span: ReadableSpan) -> None:
        span = from_sdk(sdk_span, self._value_limit)
        parsed = parse_span(span, self._recorder.prices)
        parsed.emitter_hash = self.span.emitter_hash or parsed.emitter_hash  # The span may have been renamed.
        self.span = parsed
        self._attribute_count = len(span.attributes)
        self.share_schemas()

    def pass_on_calls(self) -> None:
        """Hand the calls inside this ended span to the nearest open one, by way of those in between."""
        node: LiveNode | None = self
        while node and node.span.end_ns:
            give_last_values(node, node.parent.span.span_id if node.parent else 0)
            node = node.parent

    def take_over_inner_call(self) -> bool:
        """Become the outermost span of `inner_call`. Return False if this span describes another call."""
        assert self.inner_call
        call = SpanCall(self)
        if not call.merge(self.inner_call.first):
            return False
        call.nodes += self.inner_call.nodes[1:]
        call.execution = self.inner_call.execution
        return True

    def join_run(self) -> Run | None:
        """Return the run that this span is part of.

        An agent's run is opened here, because only a call or a model inside a span shows that it is an agent.
        """
        ancestors = self.live_ancestors()
        for node in ancestors:
            node.refresh()
        self.run = innermost_run(self.run, *(node.run for node in ancestors))
        if agent := cast("LiveNode | None", self.agent()):
            span = agent.span
            is_open = agent is self or not span.end_ns
            if self.run is None and is_open and (span.span_id, span.start_ns) not in _ended_agents:
                ambient = agent.live.ambient.scope
                namespace = inherited(agent.live, ambient).over(ambient).namespace
                agent._own_run = self._recorder.internal.open_run(
                    span.name or "agent", VIA_SPANS, namespace, span.start_ns
                )
                self.run = agent._own_run
            agent.run = agent.run or self.run
        return self.run

    def count_usage(self) -> None:
        """Add the ended span's tokens to its run. An agent that did nothing still gets a run here."""
        if self.has_tokens_inside and (self.run is None or self.run.is_over):
            return  # An adapter inside this span has recorded the run.
        is_idle_agent = self.span.role == "agent" and self.run is None and self.agent() is self
        if not (self.span.usage or self.span.role == "model" or is_idle_agent):
            return
        run = self.join_run()
        if run is None:
            return
        if self._handler_counts_tokens or _handler_counts_tokens(run):
            for node in self.ancestors():
                node.has_tokens_inside = True
        elif usage := token_usage(self, run.models_at_work):
            run.count_usage(self._recorder.internal.writer_for(None), *usage)

    def end_own_run(self) -> None:
        if self._own_run:
            self._own_run.end(self.span.status, error_type=self.span.values.get("error_type"))
            _ended_agents[self.span.span_id, self.span.start_ns] = None


class _SpanLocks:
    """The SDK can show one span to several processors at once. These locks let one work on it at a time."""

    def __init__(self) -> None:
        self._processors: weakref.WeakSet[LedgerSpanProcessor] = weakref.WeakSet()
        self._are_needed = False
        self.after_fork()
        forks.reset_after_fork(self)

    def after_fork(self) -> None:
        self._locks = [threading.RLock() for _ in range(64)]

    def register(self, processor: LedgerSpanProcessor) -> None:
        self._processors.add(processor)
        self._are_needed = len(self._processors) > 1

    def run(self, action: Callable[[Any], None], span: ReadableSpan) -> None:
        if not self._are_needed:
            action(span)
            return
        lock = self._locks[span.context.span_id % len(self._locks)]
        try:
            lock.acquire(timeout=_LOCK_SECONDS)
            action(span)
        finally:
            try:  # noqa: SIM105 (An interrupt could arrive inside `suppress`, before the release.)
                lock.release()
            except RuntimeError:
                pass  # This thread did not get the lock.


def _link(node: Node, execution: Execution) -> Execution:
    """Note that a span describes an execution, so that an exporter does not record it again."""
    return span_matcher.describes(node.span.span_id, node.span.name, node.span.start_ns, execution)


def _adopt(request: Request, nearby: Execution | None) -> Execution | None:
    """Return `nearby` as the span's own execution, if it has the same tool and no span describes it yet."""
    if nearby and nearby.tool == request.tool and not nearby.span_id:
        return span_matcher.describes(request.span_id, request.tool, request.at_ns, nearby)
    return None


def _execution_started_since(start_ns: int) -> Execution | None:
    """Return the current call if it began after a span did. This finds it if the span was never current."""
    execution = still_running(current_execution.get())
    return execution if execution and execution.began_ns >= start_ns else None


def _is_called_by_the_sdk() -> bool:
    """Say whether a span is ending right now. It then started before this processor was added."""
    frames = islice(walk_stack(sys._getframe()), 16)
    return any(frame.f_code is Span.end.__code__ for frame, _ in frames)


def _handler_counts_tokens(run: Run | None) -> bool:
    """Say whether another observer is watching one of the run's model calls, and so will count its tokens."""
    return bool(run and any(not isinstance(model, Node) for model in list(run.models_at_work)))


def _run_of_current_span() -> Run | None:
    if not (open_nodes and open_runs):
        return None
    node = open_nodes.get(get_current_span().get_span_context().span_id)
    if node is None:
        return None
    return next((each.run for each in (node, *node.ancestors()) if each.run), None)


def _leave_tokens_to_adapter() -> None:
    """Keep the spans around an adapter's invocation from counting its tokens again."""
    if open_nodes and (node := open_nodes.get(get_current_span().get_span_context().span_id)):
        for each in (node, *node.ancestors()):
            each.has_tokens_inside = True


_span_locks = _SpanLocks()
counting_listeners.append(_leave_tokens_to_adapter)
host_runs.append(_run_of_current_span)
