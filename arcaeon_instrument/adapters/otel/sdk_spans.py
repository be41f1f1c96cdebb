"""The SDK's spans, in the form that all spans are read in."""

from typing import Any

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanKind, StatusCode

from arcaeon_instrument.adapters.spans.notes import Span


def view(span: ReadableSpan, longest_value: int | None = None) -> Span:
    context, parent, status, scope = span.context, span.parent, span.status, span.instrumentation_scope
    return Span(
        context.trace_id,
        context.span_id,
        parent.span_id if parent else 0,
        span.name,
        scope.name if scope else "",
        attributes_of(span),
        span.start_time or 0,
        span.end_time or 0,
        status.status_code is StatusCode.ERROR,
        status.description or "",
        [(event.name, event.attributes or {}) for event in span.events],
        span.kind is SpanKind.SERVER,
        parent.is_remote if parent else False,
        longest_value=longest_value,
    )


def attributes_of(span: Any) -> dict[str, Any]:
    """A copy. The public mapping costs a Python call for each lookup."""
    inner = getattr(getattr(span, "_attributes", None), "_dict", None)
    return dict(inner if inner is not None else span.attributes or {})


def value_limit(span: Any) -> int | None:
    return getattr(getattr(span, "_limits", None), "max_span_attribute_length", None)
