"""Recording Claude Code's hook events.

Each event is given to a new process. `PreToolUse` starts a call, and a later event ends it. The two processes
find the same call through `StartedCalls`.
"""

import json
from typing import Any

import msgspec

from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.events import ABSENT, Outcome
from arcaeon_instrument._internal.recording.notes import PausedCall, StartedCalls
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument.errors import InvalidInputError

MAX_EVENT_BYTES = 256 << 20

_END_EVENTS = ("PostToolUse", "PostToolUseFailure", "PermissionDenied")
_LONGEST_DURATION_MS = 1e10


class _Event(msgspec.Struct):
    hook_event_name: str
    session_id: str = ""
    tool_name: str = ""
    tool_use_id: str | None = None
    tool_input: Any = ABSENT
    tool_response: Any = ABSENT
    error: Any = ABSENT
    reason: Any = ABSENT
    is_interrupt: bool | None = None
    duration_ms: float | None = None
    agent_type: str | None = None


def take_event(recorder: Recorder, data: bytes) -> None:
    """Record one event, given as JSON. If this raises, the event's tool must not run."""
    event = _parse(data)
    started = StartedCalls(recorder.internal, event.session_id)
    if event.hook_event_name == "PreToolUse":
        _start(recorder, event, started)
    elif event.hook_event_name in _END_EVENTS:
        _end(recorder, event, started)
    elif event.hook_event_name == "SessionEnd":
        started.clear()


def _start(recorder: Recorder, event: _Event, started: StartedCalls) -> None:
    # If the same request has started before, then another hook deferred it, and this is its resumption.
    earlier = _describe(recorder, event)
    if event.tool_use_id and started.end(earlier, Outcome("paused", duration_ns=1)):
        started.remove(earlier)
    call = _describe(recorder, event, resumes=earlier.paused)
    call.start()
    started.add(call)


def _end(recorder: Recorder, event: _Event, started: StartedCalls) -> None:
    call = _describe(recorder, event)
    outcome = _outcome_of(event)
    if started.end(call, outcome):
        recorder.flush()
        started.remove(call)
    else:
        milliseconds = min(max(0, event.duration_ms or 0), _LONGEST_DURATION_MS)  # This turns NaN into 0.
        outcome.duration_ns = int(milliseconds * 1e6)
        call.end(outcome)
        recorder.flush()


def _describe(recorder: Recorder, event: _Event, resumes: PausedCall | None = None) -> Call:
    if not event.tool_name:
        raise InvalidInputError("the event has no tool_name")
    return recorder.call(
        event.tool_name,
        event.tool_input,
        via="hook",
        tool_call_id=event.tool_use_id,
        conversation=event.session_id or None,
        notes={"agent": event.agent_type} if event.agent_type else None,
        remote=True,
        resumes=resumes,
    )


def _outcome_of(event: _Event) -> Outcome:
    if event.hook_event_name == "PermissionDenied":
        return Outcome("not_run", error=event.reason, reason="refused")
    if event.hook_event_name == "PostToolUseFailure":
        return Outcome("cancelled" if event.is_interrupt else "error", error=event.error)
    return Outcome("ok", event.tool_response)


def _parse(data: bytes) -> _Event:
    if len(data) > MAX_EVENT_BYTES:
        raise InvalidInputError(f"the event is larger than {MAX_EVENT_BYTES >> 20} MiB")
    try:
        # JavaScript may cut text in the middle of a character, which only Python's parser accepts.
        return msgspec.convert(json.loads(data.decode("utf-8-sig", "replace")), _Event)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise InvalidInputError(f"standard input is not a hook event: {error}") from None
