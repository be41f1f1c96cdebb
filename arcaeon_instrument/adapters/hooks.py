"""Claude Code's hook events. Each comes to a new process, so a note in the store joins a call's two."""

import json
import time
from contextlib import suppress
from hashlib import sha256
from typing import Any

import msgspec

from arcaeon_instrument.errors import ArcaeonError, InvalidInputError
from arcaeon_instrument.recording.events import ABSENT, Outcome, Request
from arcaeon_instrument.recording.execution import Execution
from arcaeon_instrument.recording.recorder import Recorder
from arcaeon_instrument.recording.runs import innermost_run

MAX_EVENT_BYTES = 256 << 20

_ENDINGS = ("PostToolUse", "PostToolUseFailure", "PermissionDenied")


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


class _Started(msgspec.Struct):
    call: str
    at_ns: int
    arguments: str  # a salted digest of them, once masked


def take_event(recorder: Recorder, data: bytes) -> None:
    """Raises if the event's tool must not run."""
    event = _parsed(data)
    session = f"{_digest(recorder.namespace, event.session_id)}-"
    if event.hook_event_name == "SessionEnd":
        shelf = recorder.store.shelf("hooks")
        for name in shelf.names():
            if name.startswith(session):
                shelf.remove(name)
    elif event.hook_event_name in ("PreToolUse", *_ENDINGS):
        if not event.tool_name:
            raise InvalidInputError("the event has no tool_name")
        request = Request(event.tool_name, "hook", event.tool_input, tool_call_id=event.tool_use_id)
        request.conversation = event.session_id or None
        request.notes = {"agent": event.agent_type} if event.agent_type else None
        name = session + _digest(event.tool_name, event.tool_use_id or _arguments(recorder, "", event))
        (_start if event.hook_event_name == "PreToolUse" else _end)(recorder, event, request, name)


def _start(recorder: Recorder, event: _Event, request: Request, name: str) -> None:
    earlier = _started(recorder, name) if event.tool_use_id else None
    if earlier:  # another hook deferred it, and now it is asked for again
        _take_up(recorder, request, earlier).end(Outcome("paused", duration_ns=1))
        recorder.store.shelf("hooks").remove(name)
        request.resumes = earlier.call
    execution = _execution(request)
    if record := recorder.before(execution, request):
        record.admit()
        if not recorder.is_behind:
            started = _Started(execution.id, execution.began_ns, _arguments(recorder, execution.id, event))
            with suppress(OSError, ArcaeonError):  # its end is then recorded as a call of its own
                recorder.store.shelf("hooks").write(name, msgspec.json.encode(started))


def _end(recorder: Recorder, event: _Event, request: Request, name: str) -> None:
    if event.hook_event_name == "PermissionDenied":
        outcome = Outcome("not_run", error=event.reason, reason="refused")
    elif event.hook_event_name == "PostToolUseFailure":
        outcome = Outcome("cancelled" if event.is_interrupt else "error", error=event.error)
    else:
        outcome = Outcome("ok", event.tool_response)
    if started := _started(recorder, name):
        outcome.duration_ns = max(1, time.time_ns() - started.at_ns)
        if started.arguments != _arguments(recorder, started.call, event):
            outcome.notes = {"ran_with": event.tool_input}  # another hook, or the user, changed them
        _take_up(recorder, request, started).end(outcome)
        recorder.flush()
        recorder.store.shelf("hooks").remove(name)
    else:
        outcome.duration_ns = int(min(max(0, event.duration_ms or 0), 1e10) * 1e6)  # NaN gives 0
        request.observed_after, request.at_ns = True, time.time_ns() - outcome.duration_ns
        recorder.observe(_execution(request), request, outcome)
        recorder.flush()


def _execution(request: Request) -> Execution:
    execution = Execution(request.tool, "hook", None)
    execution.run = innermost_run()
    return execution


def _take_up(recorder: Recorder, request: Request, started: _Started) -> Execution:
    execution = _execution(request)
    execution.id = started.call
    recorder.carry_on(execution, request)
    return execution


def _started(recorder: Recorder, name: str) -> _Started | None:
    with suppress(OSError, ArcaeonError, ValueError, msgspec.MsgspecError):
        return msgspec.json.decode(recorder.store.shelf("hooks").read(name) or b"", type=_Started)
    return None


def _arguments(recorder: Recorder, salt: str, event: _Event) -> str:
    masked = msgspec.json.decode(
        recorder.encode({"arguments": None if event.tool_input is ABSENT else event.tool_input})
    )
    return _digest(salt, msgspec.json.encode(masked, order="sorted").decode())


def _digest(*parts: str) -> str:
    return sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:24]


def _parsed(data: bytes) -> _Event:
    if len(data) > MAX_EVENT_BYTES:
        raise InvalidInputError(f"an event has at most {MAX_EVENT_BYTES >> 20} MiB")
    try:
        # Python's reader, since JavaScript may cut text between the halves of a character.
        return msgspec.convert(json.loads(data.decode("utf-8-sig", "replace")), _Event)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise InvalidInputError(f"standard input is not a hook event: {error}") from None
