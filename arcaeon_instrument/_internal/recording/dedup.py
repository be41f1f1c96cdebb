"""Recording one execution once, however many observers see it.

A framework's adapter, `@record_tool` and several spans may all report the same execution. The first of them
creates the `Execution`, and the others have to find it. There are three ways:

1. The later observer runs inside the call, and finds it through the context (`is_same_execution`).
2. The call was started from a hook in another thread or task. It waits in a table (`detached`).
3. The later observer is a span, which may be exported long after the call ended (`span_matcher`).

When in doubt, these rules say "a new execution". A call that is recorded twice is better than a lost one.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Self
from weakref import WeakSet

from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.forks import reset_after_fork
from arcaeon_instrument._internal.interrupts import reraise
from arcaeon_instrument._internal.recording.blocks import Block, current_block
from arcaeon_instrument._internal.recording.events import ABSENT, VIA_SPANS, Request
from arcaeon_instrument._internal.recording.execution import Execution, current_span, enclosing
from arcaeon_instrument._internal.recording.runs import innermost_run
from arcaeon_instrument._internal.recording.scope import EMPTY, Scope, scope_in_span

MOST_DETACHED_CALLS = 10_000  # A host may never send the after hook, as when a call is cancelled.
MOST_MATCHES = 20_000  # This is ten times the default queue of a batch span processor.
MOST_LIVE_SPANS = 100_000  # Some spans never end.

# An adapter that has to know of every new execution, whoever sees it, adds a function here.
start_listeners: list[Callable[[Execution, Request], None]] = []


def find_or_start(request: Request, parent: Execution | None) -> Execution:
    """Return the execution that `request` describes. `parent` is the running call around the observer."""
    if parent and is_same_execution(parent, request):
        execution = parent
        if not execution.observers:
            execution.arguments = request.arguments  # A span may not have shown them.
    else:
        execution = start_execution(request, parent)
    execution.observers += (request.wrapper or request.via,)
    if request.function is not None:
        execution.functions += (request.function,)
    if request.wrapper:
        execution.is_in_function = True
    return execution


def find_or_start_finished(request: Request, parent: Execution | None) -> Execution:
    """Do what `find_or_start` does, for a call that is reported only when it is over.

    Only a span around the report can still be describing the same execution.
    """
    if parent and not parent.observers and parent.via == VIA_SPANS and parent.tool == request.tool:
        return parent
    execution = new_execution(request, parent)
    _link_to_current_span(execution, request)
    return execution


def start_execution(request: Request, parent: Execution | None) -> Execution:
    """Return a new execution inside `parent`, unless `request` describes a detached call."""
    if detached and (found := _find_detached(request, parent)):
        return found
    execution = new_execution(request, parent)
    for listener in start_listeners:
        listener(execution, request)
    if request.via != VIA_SPANS:
        _link_to_current_span(execution, request)
    return execution


def new_execution(request: Request, parent: Execution | None) -> Execution:
    """Return a new execution, without telling other observers of it."""
    execution = Execution(request.tool, request.via, parent)
    execution.arguments = request.arguments
    execution.tool_call_id = request.tool_call_id
    execution.run = innermost_run(request.run, parent.run if parent else None)
    return execution


def _link_to_current_span(execution: Execution, request: Request) -> None:
    """Give `request` the ids and the scope of the current span, and let spans find the execution later."""
    if (span := current_span()) is not None:
        ids = span.get_span_context()
        request.trace_id, request.span_id = ids.trace_id, ids.span_id
        request.scope = request.scope.over(_scope_of_span(span))
    if span_matcher.wanted:
        span_matcher.ran_here(request.trace_id)
        span_matcher.started_under(request.span_id, execution)


# 1. Observers inside the call


def is_same_execution(running: Execution, request: Request) -> bool:
    """Return whether `request`, which was made inside `running`, describes that same execution."""
    if (request.wrapper or request.via) in running.observers:
        return False  # Each observer sees an execution once, so this is a retry or recursion.
    if running.is_in_function:
        # The tool's own code has started. Only a second decorator on that code can still be the same call.
        return bool(request.wrapper) and _share_a_function(running, request)
    if _share_a_function(running, request):
        return True
    if running.tool != request.tool:
        return False
    if running.via == VIA_SPANS and not running.observers:
        return True  # Only a span has seen it. A span may show nothing but the name.
    if type(running.arguments) is not dict:
        return True  # Its arguments cannot be compared, so the name has to be enough.
    return are_equal(running.arguments, request.arguments)


def _share_a_function(execution: Execution, request: Request) -> bool:
    if request.function is None or not execution.functions:
        return False
    own = list(_functions_in(request.function))
    known = (function for given in execution.functions for function in _functions_in(given))
    return any(function is other for function in known for other in own)


def _functions_in(given: Any) -> Iterator[Any]:
    is_several = not callable(given) and hasattr(type(given), "__iter__")
    return map(innermost_function, given if is_several else (given,))


def innermost_function(function: Any) -> Any:
    """Return `function` without its decorators, its bound instance and its partial arguments."""
    for _ in range(50):  # Some objects, such as mocks, have every attribute.
        if isinstance(function, partial):
            function = function.func
            continue
        inner = getattr(function, "__wrapped__", None) or getattr(function, "__func__", None)
        if inner is None:
            break
        function = inner
    return function


def are_equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except Exception as error:  # Arrays, for example, refuse to be compared.
        reraise(error)
        return False


# 2. Calls that were started outside their tool's context

# These are the running calls that no context variable leads to, by `via` and then by id. An observer skips
# its own calls, so that its cost does not grow with their number.
detached: dict[str, BoundedDict[str, Execution]] = {}


def add_detached(via: str, execution: Execution) -> None:
    execution.taken_by = {}
    calls = detached.get(via)
    if calls is None:
        calls = detached.setdefault(via, BoundedDict(MOST_DETACHED_CALLS))
    calls[execution.id] = execution


def remove_detached(via: str, execution: Execution) -> None:
    if calls := detached.get(via):
        calls.pop(execution.id, None)


def _find_detached(request: Request, parent: Execution | None) -> Execution | None:
    for via, calls in list(detached.items()):
        if via == request.via or not calls:
            continue
        for execution in list(calls.values()):
            if _is_detached_match(execution, request, parent) and _reserve(execution, request):
                return execution
    return None


def _is_detached_match(execution: Execution, request: Request, parent: Execution | None) -> bool:
    """Return whether `request` describes `execution`. No context ties them together, so this is strict."""
    if execution.ended_ns or execution.is_in_function or parent not in (None, execution.parent):
        return False
    if request.via == VIA_SPANS and execution.span_id:
        return False
    if execution.tool != request.tool and not _share_a_function(execution, request):
        return False
    if (request.ambient or current_block()).scope not in (EMPTY, execution.ambient, execution.scope):
        return False  # The observer is working for another request.
    if execution.tool_call_id is not None and request.tool_call_id is not None:
        return are_equal(execution.tool_call_id, request.tool_call_id)
    return request.arguments is not ABSENT and are_equal(execution.arguments, request.arguments)


def _reserve(execution: Execution, request: Request) -> bool:
    """Let only one observer of each kind take a detached call, even if equal calls run in parallel."""
    token = object()
    return execution.taken_by.setdefault(request.via, token) is token  # `setdefault` is atomic.


# 3. Spans

_SpanKey = tuple[int, str]  # This is a span's id, or 0 for no span, and a tool's name.


class SpanMatcher:
    """Finds the call that a span describes, even if the span arrives long after that call ended."""

    def __init__(self) -> None:
        self.wanted = False  # Nothing is remembered until a span processor or exporter exists.
        self.decorated: dict[str, WeakSet[Any]] = {}  # The observers of `@record_tool`, by tool name.
        self.traces: BoundedDict[int, None] = BoundedDict(MOST_MATCHES)  # These ran in this process.
        self._described: BoundedDict[_SpanKey, Execution] = BoundedDict(MOST_MATCHES)
        self._unmatched: BoundedDict[_SpanKey, deque[Execution]] = BoundedDict(MOST_MATCHES + 1)
        self._unmatched_count = 0
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def ran_here(self, trace_id: int) -> None:
        self.traces[trace_id] = None

    def started_under(self, span_id: int, execution: Execution) -> None:
        """Remember that an adapter or a decorator saw `execution` start while this span was current."""
        key = (span_id, execution.tool)
        with self._lock:
            executions = self._unmatched.get(key) or deque()
            executions.append(execution)
            self._unmatched[key] = executions
            self._unmatched_count += 1
            if self._unmatched_count > MOST_MATCHES:
                oldest = next(iter(self._unmatched))
                self._forget(oldest, self._unmatched[oldest][0])

    def describes(self, span_id: int, tool: str, start_ns: int | None, execution: Execution) -> Execution:
        """Remember that the span describes `execution`, and return that."""
        with self._lock:
            execution.span_ns = max(execution.span_ns, start_ns or 0)
            execution.span_id = execution.span_id or span_id
            self._described[span_id, tool] = execution
        return execution

    def described_by(self, span_id: int, tool: str, start_ns: int) -> Execution | None:
        """Return the call that the span is known to describe, or else the first of its name inside it."""
        key = (span_id, tool)
        with self._lock:
            known = self._described.get(key)
            if known and not _ended_before(start_ns, known):
                return known
            for execution in self._unmatched.get(key, ()):
                if not (execution.span_id or _ended_before(start_ns, execution)):
                    self._forget(key, execution)
                    return self.describes(span_id, tool, start_ns, execution)
        return None

    def around(self, span_id: int, tool: str, parent_id: int, start_ns: int, end_ns: int) -> Execution | None:
        """Return a call with the span's name and parent that was running for all of the span's time."""
        key = (parent_id, tool)
        with self._lock:
            for execution in reversed(self._unmatched.get(key, ())):
                encloses = execution.began_ns <= start_ns and end_ns <= (execution.ended_ns or end_ns)
                if encloses and not execution.span_id:
                    self._forget(key, execution)
                    return self.describes(span_id, tool, start_ns, execution)
        return None

    def _forget(self, key: _SpanKey, execution: Execution) -> None:
        executions = self._unmatched[key]
        executions.remove(execution)
        self._unmatched_count -= 1
        if not executions:
            del self._unmatched[key]


def _ended_before(start_ns: int, execution: Execution) -> bool:
    """Return whether the call ended before a span started, which means that they only share a span id.

    Span ids repeat in a program that seeds `random` again.
    """
    return 0 < execution.ended_ns < start_ns and execution.span_ns < start_ns


span_matcher = SpanMatcher()


class Announcement:
    """An adapter's word that it will record a request, for which the framework starts a span first.

    The span knows less than the adapter, and ends as `ok` even if the tool never runs. So a span with one of
    `span_names` that starts directly `inside` the same call as the request records nothing by itself.
    """

    def __init__(self, span_names: list[str]) -> None:
        self.span_names = span_names
        self.inside = enclosing()

    def __enter__(self) -> Self:
        self._outer = announcement.get()
        announcement.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        announcement.set(self._outer)


announcement: ContextVar[Announcement | None] = ContextVar("arcaeon_announcement", default=None)


class LiveSpan(NamedTuple):
    """A span that has started and not ended. Its attributes give a scope to the calls inside it."""

    span: Any
    parent: "LiveSpan | None"
    ambient: Block  # The span started in this block.


live_spans: BoundedDict[int, LiveSpan] = BoundedDict(MOST_LIVE_SPANS)


def note_start(span: Any, parent_id: int) -> LiveSpan:
    live = LiveSpan(span, live_spans.get(parent_id), current_block())
    live_spans[span.context.span_id] = live
    return live


def inherited(live: LiveSpan | None, ambient: Scope) -> Scope:
    """Return the scope that `live` and the spans around it give to code whose `context()` is `ambient`.

    The innermost value wins, so an attribute gives way to a `context()` that was entered inside its span.
    """
    scope = EMPTY
    while live:
        own = scope_in_span(getattr(live.span, "attributes", None))
        if own is not EMPTY:
            set_inside = ambient.without(live.ambient.scope)
            kept = (None if later else value for value, later in zip(own, set_inside, strict=True))
            scope = scope.over(Scope._make(kept))
        live = live.parent
    return scope


def _scope_of_span(span: Any) -> Scope:
    """Return the scope that the current span gives. Its ancestors are known only with a span processor."""
    ambient = current_block()
    live = live_spans.get(span.get_span_context().span_id) or LiveSpan(span, None, ambient)
    return inherited(live, ambient.scope)


def fix_invocation(declared: Scope, *known: Block | None) -> Block:
    """Return the block of an agent's invocation that starts here. `declared` is from its metadata."""
    execution = enclosing()
    if (span := current_span()) is not None:
        declared = declared.over(_scope_of_span(span))
    return current_block(execution.block if execution else None, *known).fix(declared)
