"""Recording a finished span, unless its call is in the ledger already."""

from arcaeon_instrument.adapters.claims import claims
from arcaeon_instrument.adapters.starts import start_execution
from arcaeon_instrument.errors import LedgerWriteError
from arcaeon_instrument.recording.events import Outcome, Request
from arcaeon_instrument.recording.execution import Execution
from arcaeon_instrument.recording.recorder import Recorder


def claimed_by_span(request: Request, nearby: Execution | None) -> Execution | None:
    """`nearby`, if this span is the first to describe it."""
    if nearby and nearby.tool == request.tool and not nearby.span_id:
        return claims.describes(request.span_id, request.tool, request.at_ns, nearby)
    return None


def new_execution(request: Request, parent: Execution | None) -> Execution:
    return claims.describes(request.span_id, request.tool, request.at_ns, start_execution(request, parent))


def record_finished(
    recorder: Recorder, request: Request, outcome: Outcome, seen: Execution | None, parent: Execution | None
) -> Execution:
    """`seen` is the call that the span describes, if some observer saw that start."""
    if seen and not seen.ended_ns:
        recorder.observe(seen, request)
        if seen.owner is None:
            seen.end(outcome)
        return seen
    execution = seen or new_execution(request, parent)
    request.observed_after = True
    recorder.observe(execution, request, outcome)
    execution.end(outcome)
    return execution


def flushed(recorder: Recorder) -> bool:
    try:
        recorder.flush()
    except LedgerWriteError:
        return False
    return True
