"""OTLP in protobuf."""

from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from arcaeon_instrument.adapters.received.otlp import ERROR, SERVER, Batch, parent_is_remote
from arcaeon_instrument.adapters.spans.notes import Span
from arcaeon_instrument.errors import InvalidInputError


def spans_in_protobuf(body: bytes) -> Batch:
    try:
        request = ExportTraceServiceRequest.FromString(body)
    except DecodeError as error:
        raise InvalidInputError(f"this is not an OTLP request in protobuf: {error}") from None
    batch = Batch()
    for of_resource in request.resource_spans:
        resource = _members(of_resource.resource.attributes)
        for of_scope in of_resource.scope_spans:
            emitter = of_scope.scope.name
            batch.expect(len(of_scope.spans))
            for span in of_scope.spans:
                batch.add(_span(span, emitter, resource))
    return batch


def _span(span: Any, emitter: str, resource: dict[str, Any]) -> Span:
    status, trace_id, span_id = span.status, span.trace_id, span.span_id
    return Span(
        int.from_bytes(trace_id) if len(trace_id) == 16 else 0,
        int.from_bytes(span_id) if len(span_id) == 8 else 0,
        int.from_bytes(span.parent_span_id[:8]),
        span.name,
        emitter,
        _members(span.attributes),
        span.start_time_unix_nano,
        span.end_time_unix_nano,
        status.code == ERROR,
        status.message,
        [(event.name, _members(event.attributes)) for event in events] if (events := span.events) else (),
        span.kind == SERVER,
        parent_is_remote(span.flags),
        resource,
    )


def _members(attributes: Any) -> dict[str, Any]:
    return {each.key: each.value.string_value or _plain(each.value) for each in attributes}


def _plain(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return list(map(_plain, value.array_value.values))
    if kind == "kvlist_value":
        return _members(value.kvlist_value.values)
    return getattr(value, kind) if kind else None
