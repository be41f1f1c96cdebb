"""Calls and runs, put together again from their rows and envelopes."""

from datetime import datetime, timedelta
from typing import Annotated, Any, NamedTuple, TypedDict

import msgspec

from arcaeon_instrument.audit.envelopes import Envelope, State
from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.names import LedgerName


class Decision(TypedDict):
    verdict: str
    at: str
    approver: str | None
    proposed: Any
    tool: str | None  # after an edit that changed it
    arguments: Any  # after an edit
    response: Any


class RecordedCall(TypedDict):
    namespace: str
    run: str | None
    call: str
    parent: str | None
    tool: str
    tool_call_id: str | None
    via: str | None
    status: str
    started: str | None
    ended: str | None
    subject: str | None
    authority: dict[str, str] | None
    decision: Decision | None
    arguments: Any
    result: Any
    error: Any
    # Only with `log --full`:
    reason: str | None
    observed: str | None
    duration_us: int | None
    model: str | None
    conversation: Any
    approver: str | None
    artifact: Any
    attachments: list[dict[str, Any]] | None
    error_type: str | None
    output: Any
    absent: dict[str, str] | None
    trace_id: str | None
    span_id: str | None
    resumes: str | None
    policy: dict[str, Any] | None
    content: State
    notes: dict[str, Any] | None


class RecordedRun(TypedDict):
    namespace: str
    run: str
    agent: str | None
    source: str | None
    status: str
    started: str | None
    duration_us: int | None
    tool_calls: int | None
    tokens: int | None
    cost: float | None


_KEYS = list(RecordedCall.__annotations__)
BRIEF = _KEYS[: _KEYS.index("reason")]
_NOTES = ("server", "agent", "responses", "ran_with")
_WORST_FIRST: tuple[State, ...] = ("altered", "missing", "erased", "not_given", "intact")


class Part(NamedTuple):
    """A row, where it is, and its content."""

    row: Row
    name: LedgerName
    line: int
    state: State
    envelope: Envelope
    content: bytes
    text: bytes


ABSENT_PART = Part({}, LedgerName(""), 0, "intact", Envelope(), b"", b"")


class _Authority(msgspec.Struct, gc=False):
    principal: str | None = None
    tool_schema_hash: str | None = None


class _Fields(msgspec.Struct, gc=False):
    """Those that readers do more with than print."""

    call: str = ""
    status: str = ""
    verdict: str = ""
    run: str | None = None
    parent: str | None = None
    resumes: str | None = None
    subject: str | None = None
    at: str | None = None
    duration_us: Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)] | None = None
    authority: _Authority | None = None
    policy: dict[Any, Any] | None = None


def _well_typed(row: Row) -> Row:
    """A damaged or foreign row is still shown. A field of the wrong type reads as absent."""
    return row if _fits(row) else {key: value for key, value in row.items() if _fits({key: value})}


def _fits(fields: Row) -> bool:
    try:
        msgspec.convert(fields, _Fields)
    except (UnicodeEncodeError, msgspec.ValidationError):
        return False
    return True


def part_with(op: str, parts: list[Part]) -> Part:
    return next((part for part in parts if part.row.get("op") == op), ABSENT_PART)


def decision_in(parts: list[Part]) -> Decision | None:
    """The last, since a person may be asked again."""
    decided = part_with("decision", parts[::-1])
    if not decided.row:
        return None
    data, start = decided.envelope.data, part_with("tool.start", parts)
    return {
        "verdict": _well_typed(decided.row).get("verdict", ""),
        "at": decided.row.get("ts", ""),
        "approver": data.get("approver"),
        "proposed": start.envelope.data.get("arguments"),
        "tool": data.get("tool") if data.get("tool") != start.row.get("tool") else None,
        "arguments": data.get("arguments"),
        "response": data.get("response"),
    }


def call_in(parts: list[Part]) -> RecordedCall:
    first, last = part_with("tool.start", parts), part_with("tool.end", parts)
    start, end, asked, answered = _well_typed(first.row), _well_typed(last.row), first.envelope, last.envelope
    either, known = start or end, {**answered.data, **asked.data}  # some come to light only at the end
    return {
        "namespace": parts[0].name.namespace,
        "run": either.get("run"),
        "call": either.get("call", ""),
        "parent": start.get("parent"),
        "tool": str(known.get("tool", either.get("tool"))),
        "tool_call_id": start.get("tool_call_id", known.get("tool_call_id")),
        "via": start.get("via"),
        "status": end.get("status", "unfinished"),
        "started": start.get("at"),
        "ended": _ended(start, end),
        "subject": asked.subject or answered.subject or start.get("subject") or end.get("subject"),
        "authority": start.get("authority"),
        "decision": decision_in(parts) if len(parts) > 2 else None,
        "arguments": known.get("arguments"),
        "result": known.get("result"),
        "error": known.get("error"),
        "reason": end.get("reason"),
        "observed": start.get("observed"),
        "duration_us": end.get("duration_us"),
        "model": start.get("model", known.get("model")),
        "conversation": known.get("conversation"),
        "approver": known.get("approver"),
        "artifact": known.get("artifact"),
        "attachments": known.get("attachments"),
        "error_type": known.get("error_type"),
        "output": known.get("output"),
        "absent": {**asked.data.get("absent", {}), **answered.data.get("absent", {})}
        if "absent" in known
        else None,
        "trace_id": start.get("trace_id"),
        "span_id": start.get("span_id"),
        "resumes": start.get("resumes"),
        "policy": end.get("policy") or start.get("policy"),
        "content": min(first.state, last.state, key=_WORST_FIRST.index),
        "notes": {name: known[name] for name in _NOTES if name in known} or None,
    }


def run_in(parts: list[Part]) -> RecordedRun:
    start, end = (_well_typed(part_with(op, parts).row) for op in ("run.start", "run.end"))
    record = found if type(found := end.get("record")) is dict else {}
    try:
        duration = round((record["ended"] - record["started"]) * 1e6)
    except (KeyError, TypeError, ValueError, OverflowError):
        duration = None
    return {
        "namespace": parts[0].name.namespace,
        "run": (start or end).get("run") or "",
        "agent": start.get("agent", record.get("agent")),
        "source": start.get("source", record.get("source")),
        "status": str(record.get("status", "unfinished")),
        "started": start.get("at"),
        "duration_us": duration,
        "tool_calls": record.get("tool_calls"),
        "tokens": record.get("tokens"),
        "cost": record.get("cost"),
    }


def _ended(start: Row, end: Row) -> Any:
    """An end row may have been written late, so its own time is only the fallback."""
    try:
        ended = datetime.fromisoformat(start["at"]) + timedelta(microseconds=end["duration_us"])
    except (KeyError, TypeError, ValueError, OverflowError):
        return end.get("ts")
    return ended.isoformat(timespec="microseconds").replace("+00:00", "Z")
