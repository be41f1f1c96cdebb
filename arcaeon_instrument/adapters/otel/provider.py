"""Watching every span of the global tracer provider, whether that is set already, later or never."""

import os
import warnings
import weakref
from functools import wraps
from typing import Any

import wrapt
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, Tracer, TracerProvider

from arcaeon_instrument.adapters.otel.processor import LedgerSpanProcessor
from arcaeon_instrument.adapters.otel.sampling import KeepingSampler, Router

_BLIND = {
    "sdk_disabled": "OTEL_SDK_DISABLED is true",
    "tracer_disabled": "a tracer is switched off",
    "foreign_provider": "the tracer provider is not the OpenTelemetry SDK's",
}


class _Switch(SpanProcessor):
    """A provider cannot give a processor up, so this one stays and passes spans to the current one."""

    def __init__(self) -> None:
        self._current: LedgerSpanProcessor | None = None
        self._started_with: dict[int, SpanProcessor] = {}  # a span ends where it started
        self._joined: weakref.WeakSet[Any] = weakref.WeakSet()  # each provider's own group of processors
        self._said: set[str] = set()
        self._stand_in: TracerProvider | None = None
        self._is_hooked = False

    def use(self, processor: LedgerSpanProcessor | None, provider: object = None) -> None:
        self._current, self._said = processor, set()
        if processor:
            self._hook()
            self._join(trace.get_tracer_provider())
            self._join(provider)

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

    def _hook(self) -> None:
        """On the classes, since frameworks make their tracers as they are imported."""
        if self._is_hooked:
            return
        self._is_hooked = True
        wrapt.wrap_function_wrapper(trace, "_set_tracer_provider", self._after_setting)
        start_span, real_tracer = Tracer.start_span, vars(trace.ProxyTracer)["_tracer"].fget

        @wraps(start_span)
        def starting(tracer: Any, *args: Any, **kwargs: Any) -> Any:
            self._adjust(tracer)
            return start_span(tracer, *args, **kwargs)

        def tracer_behind(proxy: Any) -> Any:
            tracer = real_tracer(proxy)
            if self._current and tracer is proxy._noop_tracer:
                return self._stand_in_tracer(proxy._instrumenting_module_name)
            return tracer

        Tracer.start_span = starting  # type: ignore[assignment, method-assign]
        trace.ProxyTracer._tracer = property(tracer_behind)  # type: ignore[assignment, method-assign]

    def _adjust(self, tracer: Any) -> None:
        is_routed = isinstance(tracer.span_processor, Router)
        if self._current is None:
            if is_routed:
                tracer.sampler = getattr(tracer.sampler, "sampler", tracer.sampler)
                tracer.span_processor = tracer.span_processor.processors
        elif is_routed or tracer.span_processor in self._joined:
            if not is_routed:
                tracer.span_processor = Router(tracer.span_processor, self)
            if not isinstance(tracer.sampler, KeepingSampler):
                tracer.sampler = KeepingSampler(tracer.sampler)
            if not getattr(getattr(tracer, "_tracer_config", None), "is_enabled", True):
                self._cannot_see("tracer_disabled")

    def _stand_in_tracer(self, name: str) -> Any:
        """Until a provider is set, frameworks' spans would be nothing at all."""
        if self._stand_in is None:
            self._stand_in = TracerProvider(shutdown_on_exit=False)
            self._join(self._stand_in)
        return self._stand_in.get_tracer(name)

    def _after_setting(self, set_provider: Any, _: object, args: Any, kwargs: Any) -> None:
        set_provider(*args, **kwargs)
        if self._current:
            self._join(trace.get_tracer_provider())

    def _join(self, provider: Any) -> None:
        if getattr(provider, "_disabled", os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"):
            self._cannot_see("sdk_disabled")
        elif hasattr(provider, "add_span_processor"):
            if (processors := getattr(provider, "_active_span_processor", provider)) not in self._joined:
                self._joined.add(processors)
                provider.add_span_processor(self)
        elif provider is not None and not isinstance(provider, trace.ProxyTracerProvider):
            self._cannot_see("foreign_provider")

    def _cannot_see(self, reason: str) -> None:
        if self._current and reason not in self._said:
            self._said.add(reason)
            self._current.recorder.note_blind_spot(reason)
            warnings.warn(
                f"{_BLIND[reason]}, so tool calls that only spans would show are not recorded", stacklevel=2
            )


global_processor = _Switch()
