"""Reading one span, without its neighbours."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any
from zlib import crc32

from arcaeon_instrument.adapters.spans.fields import Fields, fields_of, role_of, tool_name
from arcaeon_instrument.adapters.spans.notes import CALLS, Note, Span
from arcaeon_instrument.adapters.spans.tool_spans import note_lone_arguments, read_call
from arcaeon_instrument.adapters.spans.values import PLACEHOLDERS, decoded
from arcaeon_instrument.ledger.authority import schema_hash
from arcaeon_instrument.recording.events import status_of
from arcaeon_instrument.recording.prices import Price
from arcaeon_instrument.recording.runs import amount
from arcaeon_instrument.recording.scope import ATTRIBUTE_KEYS, METADATA_KEYS, scope_in

_MOST_TOKENS = 10**12


def read(span: Span, prices: Mapping[str, Price]) -> Note:
    fields = fields_of(span)
    role = role_of(span, fields)
    note = Note(span.span_id, span.parent_id, span.start_ns, span.end_ns, role)
    note.scope = scope_in(span.attributes, ATTRIBUTE_KEYS)
    if "arcaeon_" in str(metadata := span.attributes.get("metadata", "")):  # LangChain's, in OpenInference
        note.scope = note.scope.over(
            scope_in(found if type(found := decoded(metadata)) is dict else None, METADATA_KEYS)
        )
    if "conversation" in fields and _is_given(fields["conversation"]):
        note.values["conversation"] = fields["conversation"]
    if span.failed or span.events or "error.type" in span.attributes:
        _read_failure(span, note)
    if role in CALLS:
        note.name = tool_name(span, fields)
        note.voice = crc32(f"{span.emitter}\n{span.name}\n{span.is_server}".encode(errors="replace"))
        read_call(span, fields, note)
    elif role != "other":
        in_name = span.name.partition(" ")[2] if span.name.startswith("invoke_") else span.name
        note.name = "" if role == "model" else str(fields.get("agent") or in_name or span.name)
        note.usage = _usage(fields, prices)
        if role == "model" and "openinference.span.kind" in span.attributes:
            note_lone_arguments(span)
        note.values.pop("error", None)  # a run keeps only an error's type
        if type(definitions := fields.get("definitions")) is str:
            note.schemas = _schemas_in(definitions)
    else:
        note.values.pop("error", None)
    return note


def _is_given(value: Any) -> bool:
    return type(value) in (str, int) and value != "" and value not in PLACEHOLDERS


def _read_failure(span: Span, note: Note) -> None:
    raised = next((attributes for name, attributes in span.events[::-1] if name == "exception"), {})
    kind = str(raised.get("exception.type") or span.attributes.get("error.type") or "").rpartition(".")[2]
    status = status_of([kind])
    escaped = str(raised.get("exception.escaped")).lower() == "true"
    if span.failed or span.attributes.get("error.type") or escaped or status == "paused":
        note.status = status
        if status in ("error", "cancelled"):
            named = {"error": raised.get("exception.message") or span.message, "error_type": kind}
            note.values.update({name: str(text) for name, text in named.items() if _is_given(text)})


def _usage(fields: Fields, prices: Mapping[str, Price]) -> tuple[int | None, float | None] | None:
    counts = {
        kind: count
        for kind in ("input", "output", "total", "cache_read", "cache_creation")
        if kind in fields and (count := _count(fields[kind])) is not None
    }
    if counts.keys().isdisjoint(("input", "output", "total")):
        return None
    asked, answered = counts.get("input", 0), counts.get("output", 0)
    cost = amount(fields["cost"]) if "cost" in fields else None
    if cost is None and "input" in counts and (price := prices.get(str(fields.get("model")))):
        cost = amount(
            price.of({"input_tokens": asked, "output_tokens": answered, "input_token_details": counts})
        )
    return max(counts.get("total", 0), asked + answered), cost


def _count(value: Any) -> int | None:
    try:
        return int(value) if 0 <= int(value) <= _MOST_TOKENS else None
    except (TypeError, ValueError, OverflowError):
        return None


@lru_cache(maxsize=32)
def _schemas_in(definitions: str) -> dict[str, str]:
    schemas = {}
    for each in tools if type(tools := decoded(definitions)) is list else ():
        tool = each.get("function", each) if type(each) is dict else None
        if type(tool) is dict:
            schema = tool.get("parameters") or tool.get("inputSchema") or tool.get("input_schema")
            if type(schema) is dict:
                schemas[str(tool.get("name"))] = schema_hash(schema)
    return schemas
