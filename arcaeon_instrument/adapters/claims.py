"""Which call a span describes. A span may reach its exporter long after that call has ended."""

import threading
from collections import OrderedDict, deque

from arcaeon_instrument.forks import reset_after_fork
from arcaeon_instrument.recording.execution import Execution

MOST_CLAIMS = 20_000  # ten times the default queue of a batch span processor

_Key = tuple[int, str]  # a span id, or 0 for no span, and a tool's name


class _Claims:
    def __init__(self) -> None:
        self.wanted = False  # nothing is kept until spans are being watched
        self.decorated: set[str] = set()  # the names of functions under `@record_tool`
        self._described: OrderedDict[_Key, Execution] = OrderedDict()
        self._started_under: OrderedDict[_Key, deque[Execution]] = OrderedDict()
        self._waiting = 0
        self.traces: OrderedDict[int, None] = OrderedDict()  # the newest of those that ran in this process
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def ran_here(self, trace_id: int) -> None:
        with self._lock:
            self.traces[trace_id] = None
            self.traces.move_to_end(trace_id)
            if len(self.traces) > MOST_CLAIMS:
                self.traces.popitem(last=False)

    def started_under(self, span_id: int, execution: Execution) -> None:
        """A handler or decorator saw a call start while this span was current."""
        with self._lock:
            self._started_under.setdefault((span_id, execution.tool), deque()).append(execution)
            self._waiting += 1
            if self._waiting > MOST_CLAIMS:
                oldest = next(iter(self._started_under))
                self._take(oldest, self._started_under[oldest][0])
            self._started_under.move_to_end((span_id, execution.tool))

    def describes(self, span_id: int, tool: str, start_ns: int | None, execution: Execution) -> Execution:
        with self._lock:
            execution.span_ns = max(execution.span_ns, start_ns or 0)
            execution.span_id = execution.span_id or span_id
            self._described[span_id, tool] = execution
            if len(self._described) > MOST_CLAIMS:
                self._described.popitem(last=False)
        return execution

    def described_by(self, span_id: int, tool: str, start_ns: int) -> Execution | None:
        """The call that was given this span, or else the first of that name to start directly inside it."""
        with self._lock:
            if (found := self._described.get((span_id, tool))) and not _was_over_by(start_ns, found):
                return found
            for execution in self._started_under.get((span_id, tool), ()):
                if not (execution.span_id or _was_over_by(start_ns, execution)):
                    return self.describes(span_id, tool, start_ns, self._take((span_id, tool), execution))
        return None

    def around(self, span_id: int, tool: str, parent_id: int, start_ns: int, end_ns: int) -> Execution | None:
        """A call of that name, under the same parent, that was running for all of the span's time."""
        with self._lock:
            for execution in reversed(self._started_under.get((parent_id, tool), ())):
                encloses = execution.began_ns <= start_ns and end_ns <= (execution.ended_ns or end_ns)
                if encloses and not execution.span_id:
                    return self.describes(span_id, tool, start_ns, self._take((parent_id, tool), execution))
        return None

    def _take(self, key: _Key, execution: Execution) -> Execution:
        waiting = self._started_under[key]
        waiting.remove(execution)
        self._waiting -= 1
        if not waiting:
            del self._started_under[key]
        return execution


def _was_over_by(start_ns: int, execution: Execution) -> bool:
    """Then the span only shares its id, as spans do in a program that seeds `random` again."""
    return 0 < execution.ended_ns < start_ns and execution.span_ns < start_ns


claims = _Claims()
