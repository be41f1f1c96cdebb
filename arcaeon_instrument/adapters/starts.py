"""Starting an execution so that every other observer can tell that it is already seen."""

from opentelemetry.trace import INVALID_SPAN, get_current_span

from arcaeon_instrument.adapters import tallies
from arcaeon_instrument.adapters.claims import claims
from arcaeon_instrument.adapters.live_spans import scope_of_spans
from arcaeon_instrument.recording.events import Request
from arcaeon_instrument.recording.execution import Execution
from arcaeon_instrument.recording.runs import innermost_run


def start_execution(request: Request, parent: Execution | None) -> Execution:
    execution = Execution(request.tool, request.via, parent)
    execution.arguments = request.arguments
    execution.run = innermost_run(request.run, parent.run if parent else None)
    tallies.count(execution, request)
    if request.via != "otel":
        if (span := get_current_span()) is not INVALID_SPAN:
            ids = span.get_span_context()
            request.trace_id, request.span_id = ids.trace_id, ids.span_id
            request.scope = request.scope.over(scope_of_spans(span))
        if claims.wanted:
            claims.ran_here(request.trace_id)
            claims.started_under(request.span_id, execution)
    return execution
