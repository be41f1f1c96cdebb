"""Showing the processor every span of the global tracer provider, for `instrument()`.

The provider may be set before `instrument()`, after it, or never, and its sampler may drop spans.
`GlobalProcessor` therefore patches the SDK in three places. It joins a provider that is set later. It
supplies a provider while none is set. And it gives each tracer a `_KeepingSampler` and a `_Router`, so
that a span which the sampler drops reaches our processor and no other.
"""

import os
import weakref
from contextvars import ContextVar
from functools import wraps
from typing import Any

import wrapt
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, Tracer, TracerProvider
from opentelemetry.sdk.trace.sampling import Decision, Sampler, SamplingResult

from arcaeon_instrument._internal.adapters.hooks import report_blind_spot
from arcaeon_instrument._internal.adapters.otel.processor import LedgerSpanProcessor

_GAP_REASONS = {
    "sdk_disabled": "OTEL_SDK_DISABLED is true",
    "tracer_disabled": "a tracer is switched off",
    "foreign_provider": "the tracer provider is not the OpenTelemetry SDK's",
}

# The sampler sets this for the router, which the SDK calls next.
_was_dropped: ContextVar[bool] = ContextVar("arcaeon_was_dropped", default=False)


class GlobalProcessor(SpanProcessor):
    """This passes spans on to the current processor, since a processor cannot be removed from a provider."""

    def __init__(self) -> None:
        self._current: LedgerSpanProcessor | None = None
        self._started_with: dict[int, SpanProcessor] = {}  # A span ends in the processor where it started.
        self._joined: weakref.WeakSet[Any] = weakref.WeakSet()  # This has each provider's processor group.
        self._fallback_provider: TracerProvider | None = None
        self._is_patched = False

    def use(self, processor: LedgerSpanProcessor | None, provider: object = None) -> None:
        """Send new spans to `processor`, from the global provider and from `provider`. None stops that."""
        self._current = processor
        if processor:
            self._patch_sdk()
            self._join(trace.get_tracer_provider())
            self._join(provider)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if processor := self._current:
            self._started_with[span.context.span_id] = processor
            # Some spans never end, so the entry also goes when its span is collected.
            cleanup = weakref.finalize(span, self._started_with.pop, span.context.span_id, None)
            cleanup.atexit = False
            processor.on_start(span, parent_context)

    def on_end(self, span: ReadableSpan) -> None:
        if processor := self._started_with.pop(span.context.span_id, self._current):
            processor.on_end(span)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._current.force_flush(timeout_millis) if self._current else True

    def shutdown(self) -> None:
        if self._current:
            self._current.shutdown()

    def _patch_sdk(self) -> None:
        """Patch the SDK's classes, because frameworks may have made their tracers already."""
        if self._is_patched:
            return
        self._is_patched = True
        original_start_span = Tracer.start_span
        original_tracer = vars(trace.ProxyTracer)["_tracer"].fget

        def set_provider(original: Any, _: object, args: Any, kwargs: Any) -> None:
            original(*args, **kwargs)
            if self._current:
                self._join(trace.get_tracer_provider())

        @wraps(original_start_span)
        def start_span(tracer: Any, *args: Any, **kwargs: Any) -> Any:
            self._adjust_sampling(tracer)
            return original_start_span(tracer, *args, **kwargs)

        def tracer_behind(proxy: Any) -> Any:
            tracer = original_tracer(proxy)
            if self._current and tracer is proxy._noop_tracer:
                return self._fallback_tracer(proxy._instrumenting_module_name)
            return tracer

        wrapt.wrap_function_wrapper(trace, "_set_tracer_provider", set_provider)
        Tracer.start_span = start_span  # type: ignore[assignment, method-assign]
        trace.ProxyTracer._tracer = property(tracer_behind)  # type: ignore[assignment, method-assign]

    def _adjust_sampling(self, tracer: Any) -> None:
        """Make a tracer of a joined provider keep every span while we record, and undo that afterwards."""
        is_routed = isinstance(tracer.span_processor, _Router)
        if self._current is None:
            if is_routed:
                tracer.sampler = getattr(tracer.sampler, "sampler", tracer.sampler)
                tracer.span_processor = tracer.span_processor.processors
        elif is_routed or tracer.span_processor in self._joined:
            if not is_routed:
                tracer.span_processor = _Router(tracer.span_processor, self)
            if not isinstance(tracer.sampler, _KeepingSampler):
                tracer.sampler = _KeepingSampler(tracer.sampler)
            if not getattr(getattr(tracer, "_tracer_config", None), "is_enabled", True):
                self._report_gap("tracer_disabled")

    def _fallback_tracer(self, name: str) -> Any:
        """Return a real tracer while no provider is set. Frameworks would otherwise make no spans at all."""
        if self._fallback_provider is None:
            self._fallback_provider = TracerProvider(shutdown_on_exit=False)
            self._join(self._fallback_provider)
        return self._fallback_provider.get_tracer(name)

    def _join(self, provider: Any) -> None:
        disabled_by_variable = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
        if getattr(provider, "_disabled", disabled_by_variable):
            self._report_gap("sdk_disabled")
        elif hasattr(provider, "add_span_processor"):
            processors = getattr(provider, "_active_span_processor", provider)
            if processors not in self._joined:
                self._joined.add(processors)
                provider.add_span_processor(self)
        elif provider is not None and not isinstance(provider, trace.ProxyTracerProvider):
            self._report_gap("foreign_provider")

    def _report_gap(self, reason: str) -> None:
        """Write a `gap` row and warn, once for each reason."""
        if self._current:
            message = f"{_GAP_REASONS[reason]}, so tool calls that only spans would show are not recorded."
            report_blind_spot(self._current.recorder, reason, message)


class _KeepingSampler(Sampler):
    """This records the spans that `sampler` would drop. Their sampled flag, which is sent on, stays off."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler

    def should_sample(
        self,
        parent_context: Any,
        trace_id: int,
        name: str,
        kind: Any = None,
        attributes: Any = None,
        *more: Any,
    ) -> SamplingResult:
        result = self.sampler.should_sample(parent_context, trace_id, name, kind, attributes, *more)
        is_dropped = result.decision is Decision.DROP
        _was_dropped.set(is_dropped)
        return SamplingResult(Decision.RECORD_ONLY, attributes, result.trace_state) if is_dropped else result

    def get_description(self) -> str:
        return self.sampler.get_description()


class _Router:
    """This stands in for a tracer's processors, and gives a span that the sampler dropped to ours alone."""

    def __init__(self, processors: Any, ours: SpanProcessor) -> None:
        self.processors = processors
        self._ours = ours

    def on_start(self, span: Any, parent_context: Any = None) -> None:
        # A span reports its end to its `_span_processor`, so this choice covers the end too.
        span._span_processor = self._ours if _was_dropped.get() else self.processors
        span._span_processor.on_start(span, parent_context=parent_context)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.processors, name)


global_processor = GlobalProcessor()
