"""Adding a processor to the global tracer provider, whether that is set already or later."""

import weakref
from typing import Any

import wrapt
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor


class _Switch(SpanProcessor):
    """A provider cannot give a processor up, so this one stays and passes spans to the current one."""

    def __init__(self) -> None:
        self._current: SpanProcessor | None = None
        self._started_with: dict[int, SpanProcessor] = {}  # a span ends where it started
        self._providers: weakref.WeakSet[Any] = weakref.WeakSet()
        wrapt.wrap_function_wrapper(trace, "_set_tracer_provider", self._after_setting)

    def use(self, processor: SpanProcessor | None) -> None:
        self._current = processor
        if processor:
            self._join(trace.get_tracer_provider())

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if processor := self._current:
            self._started_with[span.context.span_id] = processor
            weakref.finalize(span, self._started_with.pop, span.context.span_id, None).atexit = False
            processor.on_start(span, parent_context)

    def on_end(self, span: ReadableSpan) -> None:
        if processor := self._started_with.pop(span.context.span_id, self._current):
            processor.on_end(span)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._current.force_flush(timeout_millis) if self._current else True

    def shutdown(self) -> None:
        if self._current:
            self._current.shutdown()

    def _after_setting(self, set_provider: Any, _: object, args: Any, kwargs: Any) -> None:
        set_provider(*args, **kwargs)
        self.use(self._current)

    def _join(self, provider: Any) -> None:
        if hasattr(provider, "add_span_processor") and provider not in self._providers:
            self._providers.add(provider)
            provider.add_span_processor(self)


global_processor = _Switch()
