"""What an observer tells the recorder about a call."""

from typing import Any, Literal

import msgspec

from arcaeon_instrument.ledger.entries import Status
from arcaeon_instrument.ledger.texts import error_text
from arcaeon_instrument.recording.scope import EMPTY, Scope

Via = Literal["langchain", "otel", "decorator", "proxy", "hook"]

ABSENT: Any = object()  # None is a value that a tool can return

# By name, so that no framework has to be imported to recognise its control flow.
_CONTROL_FLOW: dict[str, Status] = {
    "CancelledError": "cancelled",
    "Cancelled": "cancelled",
    "GeneratorExit": "cancelled",
    "KeyboardInterrupt": "cancelled",
    "GraphInterrupt": "paused",
    "GraphDrained": "paused",
    "ParentCommand": "ok",
    "ApprovalRequired": "paused",
    "CallDeferred": "paused",
}


class Request(msgspec.Struct):
    tool: str
    via: Via
    arguments: Any = ABSENT
    schema_hash: str | None = None
    scope: Scope = EMPTY  # from the host's metadata or attributes
    ambient: Scope | None = None  # what `context()` said, for a call that is reported from elsewhere
    tool_call_id: object = None
    model: object = None
    conversation: object = None
    injected: dict[str, Any] | None = None  # passed in by the host: never stored, and masked if quoted
    secret_names: frozenset[str] = frozenset()  # arguments that the tool's schema declares as secret
    accepted_names: frozenset[str] | None = None  # None if the tool takes any argument, or has no schema
    run: Any = None  # the `Run` that the host says it is in
    tool_exists: bool = True  # if not, its name is whatever a model wrote, and so is content
    observed_after: bool = False
    at_ns: int | None = None
    trace_id: int = 0
    span_id: int = 0
    pseudonym: str | None = None  # of its subject, if the id is not at hand
    resumes: str | None = None  # the call that was paused
    notes: dict[str, Any] | None = None  # more for the envelope
    policy: dict[str, Any] | None = None  # the recorder's verdict, as a row has it


class Outcome(msgspec.Struct):
    status: Status
    result: Any = ABSENT
    error: Any = ABSENT
    artifact: Any = None
    reason: str | None = None  # a fixed code, for a call that did not run
    duration_ns: int | None = None
    notes: dict[str, Any] | None = None


def status_of(error_type_names: list[str]) -> Status:
    return next((_CONTROL_FLOW[name] for name in error_type_names if name in _CONTROL_FLOW), "error")


def outcome_of(error: BaseException) -> Outcome:
    status = status_of([base.__name__ for base in type(error).__mro__])
    if status in ("ok", "paused"):
        return Outcome(status, result=error.args[0] if error.args else None)
    return Outcome(status, error=error_text(error))
