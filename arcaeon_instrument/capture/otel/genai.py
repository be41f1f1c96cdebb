"""Reading a tool call from a span in OpenTelemetry's GenAI conventions."""

from typing import Any

import msgspec
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import StatusCode

from arcaeon_instrument.ledger.authority import schema_hash
from arcaeon_instrument.recording.events import ABSENT, Outcome, Request, status_of
from arcaeon_instrument.recording.scope import ATTRIBUTE_KEYS, scope_in

OPERATION = "execute_tool"


def is_tool_span(span: ReadableSpan) -> bool:
    operation = (span.attributes or {}).get("gen_ai.operation.name")
    return operation == OPERATION if operation else span.name.partition(" ")[0] == OPERATION


def tool_name(span: ReadableSpan) -> str | None:
    """None if the span does not say yet."""
    operation, _, in_name = span.name.partition(" ")
    name = (span.attributes or {}).get("gen_ai.tool.name") or (in_name if operation == OPERATION else None)
    return str(name) if name else None


def request_in(span: ReadableSpan) -> Request:
    attributes = span.attributes or {}
    schema = _decoded(attributes.get("gen_ai.tool.json_schema"))
    return Request(
        tool_name(span) or span.name,
        "otel",
        _decoded(attributes.get("gen_ai.tool.call.arguments", ABSENT)),
        schema_hash(schema) if isinstance(schema, dict) else None,
        scope_in(attributes, ATTRIBUTE_KEYS),
        tool_call_id=attributes.get("gen_ai.tool.call.id"),
        model=attributes.get("gen_ai.request.model"),
        conversation=attributes.get("gen_ai.conversation.id"),
        at_ns=span.start_time,
        trace_id=span.context.trace_id,
        span_id=span.context.span_id,
    )


def outcome_in(span: ReadableSpan) -> Outcome:
    attributes = span.attributes or {}
    result = _decoded(attributes.get("gen_ai.tool.call.result", ABSENT))
    outcome = Outcome("ok", result, duration_ns=max(1, (span.end_time or 0) - (span.start_time or 0)))
    if span.status.status_code is StatusCode.ERROR or attributes.get("error.type"):
        raised = next(
            (event.attributes or {} for event in span.events[::-1] if event.name == "exception"), {}
        )
        kind = str(raised.get("exception.type") or attributes.get("error.type") or "")
        message = str(raised.get("exception.message") or span.status.description or "")
        short_kind = kind.rpartition(".")[2]
        outcome.status = status_of([short_kind])
        if outcome.status in ("error", "cancelled"):
            outcome.error = (
                message if message.startswith(short_kind) else f"{short_kind}: {message}".rstrip(": ")
            )
    return outcome


def _decoded(value: Any) -> Any:
    """Attributes cannot hold objects, so conventions put them in as JSON."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            return msgspec.json.decode(value)
        except (ValueError, RecursionError, msgspec.MsgspecError):
            pass
    return value
