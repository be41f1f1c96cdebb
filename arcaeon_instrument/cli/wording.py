"""A call's parts in words, for tables and trees."""

import json
from contextlib import suppress
from datetime import datetime, tzinfo
from itertools import islice
from typing import Any

from arcaeon_instrument.audit.records import Decision, RecordedCall

COLOURS = {"ok": "green", "error": "red", "denied": "red", "unfinished": "red", "killed": "red"}


def zone_label(zone: tzinfo | None) -> str:
    return "local" if zone is None else str(zone)


def moment(timestamp: object, zone: tzinfo | None) -> str:
    with suppress(ValueError, OverflowError):
        local = datetime.fromisoformat(str(timestamp)).astimezone(zone)
        return f"{local:%Y-%m-%d %H:%M:%S}" + (f" {local:%z}" if zone is None else "")
    return "-"


def duration(microseconds: object) -> str:
    if not isinstance(microseconds, int):
        return "-"
    seconds = microseconds / 1e6
    if seconds < 1:
        return f"{seconds * 1000:.1f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:,.1f} min"


def value(shown: Any, most: int = 400) -> str:
    if shown is None:
        return ""
    return (shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False))[:most]


def arguments(shown: Any, most: int = 400) -> str:
    if isinstance(shown, dict):
        return " ".join(f"{name}={value(each, most)}" for name, each in islice(shown.items(), 50))[:most]
    return value(shown, most)


def decided(decision: Decision) -> str:
    said = decision["verdict"] + (f" by {value(decision['approver'])}" if decision["approver"] else "")
    if decision["arguments"] is not None:
        edited = f"{decision['tool'] or ''} {arguments(decision['arguments'])}".strip()
        return f"{said}, from {arguments(decision['proposed'])} to {edited}"
    return f"{said}: {value(decision['response'])}" if decision["verdict"] == "answered" else said


def outcome(call: RecordedCall, most: int = 400) -> str:
    """What came of it, after whatever is needed to read that truly."""
    would_deny = call["status"] != "denied" and (call["policy"] or {}).get("verdict") == "denied"
    remarks = [
        decided(call["decision"]) if call["decision"] else call["reason"] or call["error_type"],
        "against the policy" if would_deny else None,
        f"ran with {arguments(notes['ran_with'])}" if "ran_with" in (notes := call["notes"] or {}) else None,
        None if call["content"] == "intact" else f"content {call['content'].replace('_', ' ')}",
    ]
    said = value(call["result"] if call["error"] is None else call["error"], most)
    return " ".join([*(f"({remark})" for remark in remarks if remark), said]).strip()
