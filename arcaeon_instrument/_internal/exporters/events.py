"""The events of the feed: made from rows, and spelled as our own JSON, as OCSF, or as OTLP logs.

An erasure cannot reach a SIEM, so an event has no content and no subject's id. It is made from a row alone,
and only from the fields that are listed here, because another program may have appended a row of its own.
"""

from datetime import datetime
from hashlib import sha256
from typing import Any

import msgspec

from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.canonical import Row, storable
from arcaeon_instrument._internal.ledger.entries import pseudonyms_of
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.proof.merkle import leaf_hash

Event = dict[str, Any]

OCSF_VERSION = "1.8.0"
_PRODUCT = "arcaeon-instrument"

_CALL_FIELDS = ("call", "run", "parent", "resumes", "tool", "via", "model", "provider")
_ID_FIELDS = ("tool_call_id", "host_run_id", "trace_id", "span_id")
_AUTHORITY_FIELDS = ("principal", "agent_version", "capability_version", "tool_schema_hash")
_FIELDS_FROM_THE_START = (*_CALL_FIELDS, *_ID_FIELDS, *_AUTHORITY_FIELDS, "policy_verdict", "policy_rule")
_PLAIN_TYPES = (str, int, float, bool)
# For each `op` that we write, this has the event's type, and the fields that it takes from the row.
_KINDS: dict[str, tuple[str, tuple[str, ...]]] = {
    "tool.start": ("start", (*_CALL_FIELDS, *_ID_FIELDS, "at", "observed")),
    "tool.end": ("end", (*_CALL_FIELDS, "status", "reason", "duration_us")),
    "tool.context": ("context", ("call",)),
    "decision": ("decision", ("call", "verdict")),
    "gap": ("gap", ("calls", "since", "until", "reason")),
    "erased": ("erasure", ("by",)),
    "hold": ("hold", ("hold", "by")),
    "hold.release": ("hold_release", ("hold", "by")),
    "retention": ("retention", ("days", "by")),
    "retired": ("retirement", ("generation", "broken", "by")),
    "recovered": ("recovery", ("reason",)),
    "run.start": ("run_start", ("run", "parent", "agent", "source", "at")),
    "run.usage": ("run_usage", ("run", "tokens", "cost")),
    "run.end": ("run_end", ("run",)),
    "policy": ("policy", ("digest",)),
    "sealed": ("seal", ("date",)),
    "key": ("key", ("vkey",)),
    "ledger.open": ("ledger_open", ("store", "reason")),
    "ledger.close": ("ledger_close", ()),
    "chain_break_declared": ("break", ()),
}


def event_of(name: LedgerName, line: int, text: bytes, row: Row, start: Event | None) -> Event:
    """Returns the event for a sound row. `start` is the event of the same call's start, if that is known."""
    kind, fields = _KINDS.get(str(row.get("op")), ("other", ()))
    event = _plain(start, _FIELDS_FROM_THE_START)
    event |= _plain(row, fields)
    if kind in ("start", "end"):
        event |= _plain(row.get("authority"), _AUTHORITY_FIELDS)
        for key, each in _plain(row.get("policy"), ("verdict", "rule")).items():
            event[f"policy_{key}"] = each
    if kind != "other" and (pseudonyms := pseudonyms_of(row)):
        event["pseudonyms"] = list(map(storable, pseudonyms))

    if event.get("status") == "denied":
        kind = "denial"
    elif kind == "run_end":
        event |= _plain(row.get("record"), ("agent", "status", "tool_calls", "tokens", "cost"))
    elif kind == "erasure":
        event["envelopes"] = len(row["digests"]) if type(row.get("digests")) is list else 0
        event["days"] = len(row["days"]) if type(row.get("days")) is list else 0
    elif kind == "break":
        event["reason"] = "a break in the hash chain was declared"
    elif kind == "ledger_open" and event.get("reason") not in (None, "rotated"):
        kind = "break"
        event["reason"] = f"this ledger was started because the one before it was {event['reason']}"
    return _placed(kind, name, line, text, str(row.get("ts"))) | event


def break_event(name: LedgerName, line: int, text: bytes, reason: str) -> Event:
    """Returns the event for a break that the feed found. Nothing in a broken line is believed."""
    return _placed("break", name, line, text, clock.now()) | {"reason": reason}


def _placed(kind: str, name: LedgerName, line: int, text: bytes, time: str) -> Event:
    leaf = leaf_hash(text).hex()
    return {
        "id": sha256(f"{kind} {name} {line} {leaf}".encode()).hexdigest()[:32],
        "type": kind,
        "time": storable(time),
        "namespace": name.namespace,
        "ledger": str(name),
        "row": line,
        "leaf_hash": leaf,
    }


def _plain(values: object, names: tuple[str, ...]) -> Event:
    """Returns those of these fields that hold text, a number or a truth value."""
    if type(values) is not dict:
        return {}
    return {
        name: storable(value) if kind is str and not value.isascii() else value
        for name in names
        if name in values and (kind := type(value := values[name])) in _PLAIN_TYPES
    }


def _severity(event: Event) -> str:
    if event["type"] in ("break", "gap"):
        return "high"
    if event["type"] == "denial" or event.get("policy_verdict") == "denied":
        return "medium"
    needs_a_look = event["type"] in ("erasure", "hold", "hold_release", "retention", "retirement", "recovery")
    return "low" if needs_a_look or event.get("status") in ("error", "killed", "abandoned") else "info"


def _microseconds(event: Event) -> int:
    try:
        return round(datetime.fromisoformat(event["time"]).timestamp() * 1e6)
    except (ValueError, OverflowError):
        return 0


_OCSF_SEVERITIES = {"info": 1, "low": 2, "medium": 3, "high": 4}
_OTLP_SEVERITIES = {"info": (9, "INFO"), "low": (10, "INFO2"), "medium": (13, "WARN"), "high": (17, "ERROR")}


def as_ocsf(event: Event) -> Event:
    """Returns an OCSF API Activity. What OCSF has no place for, such as the proving row, is in `unmapped`."""
    namespace, kind = event["namespace"], event["type"]
    metadata = {
        "uid": event["id"],
        "version": OCSF_VERSION,
        "product": {"name": _PRODUCT},
        "profiles": ["ai_operation", "security_control", "trace"],
        "tenant_uid": namespace,
        "log_name": event["ledger"],
        "sequence": event["row"],
    }
    activity: Event = {
        "category_uid": 6,
        "class_uid": 6003,
        "activity_id": 99,  # This is "Other". The remaining activities are create, read, update and delete.
        "activity_name": kind,
        "type_uid": 600399,
        "time": _microseconds(event) // 1000,
        "severity_id": _OCSF_SEVERITIES[_severity(event)],
        "metadata": metadata,
        "actor": {"app_name": str(event.get("principal", _PRODUCT))},
        "api": {"operation": str(event.get("tool", kind))},
        "src_endpoint": {"svc_name": namespace},
        "unmapped": event,
    }
    if correlated := event.get("call") or event.get("run"):
        metadata["correlation_uid"] = str(correlated)
    if status := event.get("status"):
        activity["status_id"] = {"ok": 1, "paused": 99}.get(status, 2)
        activity["status_code"] = str(status)
    if "reason" in event:
        activity["status_detail"] = str(event["reason"])
    if type(event.get("duration_us")) is int:
        activity["duration"] = event["duration_us"] // 1000
    if kind == "denial" or event.get("verdict") == "rejected":
        activity["action_id"] = 2
    elif event.get("policy_verdict") == "allowed" or event.get("verdict") == "approved":
        activity["action_id"] = 1
    if "policy_rule" in event:
        activity["policy"] = {"name": str(event["policy_rule"])}
    if "model" in event and "provider" in event:
        activity["ai_model"] = {"name": str(event["model"]), "ai_provider": str(event["provider"])}
    if "trace_id" in event:
        activity["trace"] = {"uid": str(event["trace_id"])}
    return activity


def as_otlp(events: list[Event], bodies: list[Event]) -> bytes:
    """Returns an OTLP/JSON request with a log record for each event. Each body is sent as JSON text."""
    records = []
    for event, body in zip(events, bodies, strict=True):
        number, text = _OTLP_SEVERITIES[_severity(event)]
        attributes = {
            "log.record.uid": event["id"],
            **{f"arcaeon.{key}": each for key, each in event.items()},
        }
        records.append(
            {
                "timeUnixNano": str(max(0, _microseconds(event)) * 1000),
                "severityNumber": number,
                "severityText": text,
                "eventName": f"arcaeon.{event['type']}",
                "body": _any_value(msgspec.json.encode(body).decode()),
                "attributes": [{"key": key, "value": _any_value(each)} for key, each in attributes.items()],
            }
        )
    resource = {"attributes": [{"key": "service.name", "value": _any_value(_PRODUCT)}]}
    scope = {"scope": {"name": "arcaeon_instrument"}, "logRecords": records}
    return msgspec.json.encode({"resourceLogs": [{"resource": resource, "scopeLogs": [scope]}]})


def _any_value(value: object) -> Event:
    match value:
        case bool():
            return {"boolValue": value}
        case int() if abs(value) < 2**63:
            return {"intValue": str(value)}
        case float():
            return {"doubleValue": value}
        case list():
            return {"arrayValue": {"values": list(map(_any_value, value))}}
    return {"stringValue": str(value)}
