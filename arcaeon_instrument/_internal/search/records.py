"""Calls and runs as `log` and `find_calls` give them, put together from their rows and envelopes."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from itertools import product
from typing import Annotated, Any, TypedDict

import msgspec

from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.entries import Envelope, pseudonyms_of
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.reading import ContentState


class Decision(TypedDict):
    """What a person decided about a paused call."""

    verdict: str
    at: str
    approver: str | None
    proposed: Any
    tool: str | None  # This is set only if an edit changed the tool.
    arguments: Any  # These are the arguments after an edit.
    response: Any


class RecordedCall(TypedDict):
    """One tool call, as `find_calls` gives it and `log --full` prints it."""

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
    subjects: list[str]
    on_behalf_of: Any
    attributes: dict[str, Any] | None
    # `log` prints the remaining keys only with `--full`.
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
    content: ContentState
    notes: dict[str, Any] | None
    provider: str | None
    agent_version: str | None
    host_run_id: str | None


class RecordedRun(TypedDict):
    """One run of an agent, as `find_runs` gives it and `runs --json` prints it."""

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
BRIEF_KEYS = _KEYS[: _KEYS.index("reason")]
# These values of an envelope have keys of their own in a call. Any other is one of its adapter's notes.
_NOT_NOTES = frozenset(
    {"arguments", "result", "error", "error_type", "output", "artifact", "attachments", "absent", "tool"}
    | {"tool_call_id", "model", "provider", "host_run_id", "conversation"}
    | {"approver", "on_behalf_of", "attributes"}
)
_WORST_FIRST: tuple[ContentState, ...] = ("altered", "missing", "erased", "not_given", "encrypted", "intact")
_WORSE_OF = {pair: min(pair, key=_WORST_FIRST.index) for pair in product(_WORST_FIRST, _WORST_FIRST)}


class LoadedRow(msgspec.Struct, gc=False):
    """A row that was read from its ledger, with its place there and its content."""

    row: Row
    name: LedgerName
    line: int
    state: ContentState
    envelope: Envelope
    content: bytes
    text: bytes


_NO_ROW = LoadedRow({}, LedgerName(""), 0, "intact", Envelope(), b"", b"")


class _Authority(msgspec.Struct, gc=False):
    principal: str | None = None
    tool_schema_hash: str | None = None


class _Fields(msgspec.Struct, gc=False):
    """The fields of a row that readers compute with, and the types that they need."""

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
    """Drops each field of the wrong type, so that a damaged or foreign row can still be shown."""
    try:
        msgspec.convert(row, _Fields)
    except (UnicodeEncodeError, msgspec.ValidationError):
        return {key: value for key, value in row.items() if len(row) > 1 and _well_typed({key: value})}
    return row


def _row_with(op: str, rows: list[LoadedRow]) -> LoadedRow:
    for each in rows:
        if each.row.get("op") == op:
            return each
    return _NO_ROW


def decision_in(rows: list[LoadedRow]) -> Decision | None:
    """Returns the last decision among a call's rows. There may be several, if a person was asked again."""
    decided = _row_with("decision", rows[::-1])
    if not decided.row:
        return None
    data, start = decided.envelope.data, _row_with("tool.start", rows)
    return {
        "verdict": _well_typed(decided.row).get("verdict", ""),
        "at": decided.row.get("ts", ""),
        "approver": data.get("approver"),
        "proposed": start.envelope.data.get("arguments"),
        "tool": data.get("tool") if data.get("tool") != start.row.get("tool") else None,
        "arguments": data.get("arguments"),
        "response": data.get("response"),
    }


def call_in(rows: list[LoadedRow]) -> RecordedCall:
    first, last = _row_with("tool.start", rows), _row_with("tool.end", rows)
    start, end = _well_typed(first.row), _well_typed(last.row)
    asked, answered = first.envelope, last.envelope
    either = start or end
    added = _row_with("tool.context", rows[::-1]) if len(rows) > 2 or not (start and end) else _NO_ROW
    # Some values, even the arguments, may be known only at the end, or later still.
    known = {**added.envelope.data, **answered.data, **asked.data}
    absent = (
        {**asked.data.get("absent", {}), **answered.data.get("absent", {})} if "absent" in known else None
    )
    subjects = asked.subjects or answered.subjects or pseudonyms_of(start) or pseudonyms_of(end)
    attributes = answered.data.get("attributes") or known.get("attributes")  # The end may have added some.
    if added.row:
        naming = (each for each in rows if each.row.get("op") == "tool.context")
        named = (each.envelope.subjects or pseudonyms_of(each.row) for each in naming)
        subjects = subjects or next(filter(None, named), [])  # A later row cannot take a call from anyone.
        attributes = added.envelope.data.get("attributes") or attributes
    return {
        "namespace": rows[0].name.namespace,
        "run": either.get("run"),
        "call": either.get("call", ""),
        "parent": start.get("parent"),
        "tool": str(known.get("tool", either.get("tool"))),
        "tool_call_id": start.get("tool_call_id", known.get("tool_call_id")),
        "via": start.get("via"),
        "status": end.get("status", "unfinished"),
        "started": start.get("at"),
        "ended": _ended(start, end),
        "subject": subjects[0] if subjects else None,
        "authority": start.get("authority"),
        "decision": decision_in(rows) if len(rows) > 2 else None,
        "arguments": known.get("arguments"),
        "result": known.get("result"),
        "error": known.get("error"),
        "subjects": subjects,
        "on_behalf_of": known.get("on_behalf_of"),
        "attributes": attributes if type(attributes) is dict else None,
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
        "absent": absent,
        "trace_id": start.get("trace_id"),
        "span_id": start.get("span_id"),
        "resumes": start.get("resumes"),
        "policy": end.get("policy") or start.get("policy"),
        "content": _WORSE_OF[_WORSE_OF[first.state, last.state], added.state],
        "notes": None if _NOT_NOTES.issuperset(known) else _notes_in(known),
        "provider": start.get("provider", known.get("provider")),
        "agent_version": (start.get("authority") or {}).get("agent_version"),
        "host_run_id": start.get("host_run_id", known.get("host_run_id")),
    }


def _notes_in(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in _NOT_NOTES}


def values_from(rows: list[LoadedRow]) -> str | None:
    """Returns the id of the call that has this call's private values, if its agent could not read them."""
    linked = _row_with("tool.start", rows).row.get("values_from")
    return linked if type(linked) is str else None


def inherit_values(call: RecordedCall, rows: list[LoadedRow], source: list[LoadedRow]) -> None:
    """Fills in a call from the rows of the call that its `values_from` names."""
    own, earlier = _row_with("tool.start", rows), _row_with("tool.start", source)
    if own.state != "intact":
        return  # An erased call must not get its values back.
    ids = dict(zip(pseudonyms_of(earlier.row), earlier.envelope.subjects, strict=False))
    call["subjects"] = [ids.get(each, each) for each in call["subjects"]]
    call["subject"] = call["subjects"][0] if call["subjects"] else None
    data = earlier.envelope.data
    call["on_behalf_of"] = call["on_behalf_of"] or data.get("on_behalf_of")
    if type(data.get("attributes")) is dict:
        call["attributes"] = data["attributes"] | (call["attributes"] or {})


def earlier_calls(row: Row) -> set[str]:
    """Returns the ids of the calls that a start row needs, for a person's decision or for its own values."""
    return {link for link in map(row.get, ("resumes", "values_from")) if type(link) is str}


def links_of(row: Row) -> set[str]:
    """Returns the ids that tie a call to other calls: its own, and those of its run, parent and pause."""
    return {link for link in map(row.get, ("call", "run", "parent", "resumes")) if type(link) is str}


def related_without_subject(rows: Iterable[Row], links: set[str]) -> list[Row]:
    """Returns the start of each call that has no subject, and has one of these links.

    Such a call has probably lost its subject, so it may concern the same person as the calls around it.
    """
    found: dict[str, Row] = {}
    for row in rows:
        op = row.get("op")
        if op == "tool.start" and not pseudonyms_of(row) and not links.isdisjoint(links_of(row)):
            found[str(row.get("call"))] = row
        elif op in ("tool.end", "tool.context") and pseudonyms_of(row):
            found.pop(str(row.get("call")), None)
    return list(found.values())


def run_in(rows: list[LoadedRow]) -> RecordedRun:
    start, end = (_well_typed(_row_with(op, rows).row) for op in ("run.start", "run.end"))
    record = end["record"] if type(end.get("record")) is dict else {}
    try:
        duration = round((record["ended"] - record["started"]) * 1e6)
    except (KeyError, TypeError, ValueError, OverflowError):
        duration = None
    return {
        "namespace": rows[0].name.namespace,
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
    """Returns when a call ended. Its end row may have been written late, so that time is only a fallback."""
    try:
        ended = datetime.fromisoformat(start["at"]) + timedelta(0, 0, end["duration_us"])
    except (KeyError, TypeError, ValueError, OverflowError):
        return end.get("ts")
    return ended.isoformat("T", "microseconds").replace("+00:00", "Z")
