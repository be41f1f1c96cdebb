"""The spans that have started and not ended, for the scope that they give to the calls inside them."""

from collections import OrderedDict
from typing import Any, NamedTuple

from arcaeon_instrument.recording.scope import ATTRIBUTE_KEYS, EMPTY, Scope, current_scope, scope_in

MOST_LIVE_SPANS = 100_000  # some spans never end


class LiveSpan(NamedTuple):
    span: Any
    parent: "LiveSpan | None"
    ambient: Scope  # what `context()` said when it started


live_spans: OrderedDict[int, LiveSpan] = OrderedDict()


def note_start(span: Any, parent_id: int) -> LiveSpan:
    live = live_spans[span.context.span_id] = LiveSpan(span, live_spans.get(parent_id), current_scope())
    if len(live_spans) > MOST_LIVE_SPANS:
        live_spans.popitem(last=False)
    return live


def scope_of_spans(span: Any) -> Scope:
    """Of the current span and those around it. Without a span processor, only the current one is known."""
    ambient = current_scope()
    return inherited(
        live_spans.get(span.get_span_context().span_id) or LiveSpan(span, None, ambient), ambient
    )


def inherited(live: LiveSpan | None, ambient: Scope) -> Scope:
    """The innermost wins: a span's attribute gives way to a `context()` that was entered inside it."""
    scope = EMPTY
    while live:
        if (own := scope_in(getattr(live.span, "attributes", None), ATTRIBUTE_KEYS)) is not EMPTY:
            inner = ambient.without(live.ambient)
            scope = scope.over(
                Scope(*(None if later else value for value, later in zip(own, inner, strict=True)))
            )
        live = live.parent
    return scope
