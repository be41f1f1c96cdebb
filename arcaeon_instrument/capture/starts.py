"""Starting an execution so that every other observer can tell that it is already seen."""

from contextvars import ContextVar

from opentelemetry.trace import INVALID_SPAN, get_current_span

from arcaeon_instrument.capture.claims import claims
from arcaeon_instrument.recording.events import Request
from arcaeon_instrument.recording.execution import Execution, enclosing


class Tally:
    """The calls that ran directly inside a stretch of work, such as a graph's node."""

    __slots__ = ("calls", "inside", "is_open")

    def __init__(self) -> None:
        self.calls: dict[str, tuple[str, object]] = {}  # by execution: the tool, and the model's id for it
        self.inside = enclosing()
        self.is_open = True

    def count(self, execution: Execution, request: Request) -> None:
        if self.is_open:
            self.calls.setdefault(execution.id, (request.tool, request.tool_call_id))


current_tally: ContextVar[Tally | None] = ContextVar("arcaeon_tally", default=None)


def start_execution(request: Request, parent: Execution | None) -> Execution:
    execution = Execution(request.tool, request.via, parent)
    if (tally := current_tally.get()) and tally.inside is parent:
        tally.count(execution, request)
    if request.via != "otel":
        if (span := get_current_span()) is not INVALID_SPAN:
            ids = span.get_span_context()
            request.trace_id, request.span_id = ids.trace_id, ids.span_id
        if claims.wanted:
            claims.started_under(request.span_id, execution)
    return execution
