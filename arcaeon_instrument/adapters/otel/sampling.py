"""Seeing the spans that a sampler drops, while the provider's other processors still do not."""

from contextvars import ContextVar
from typing import Any

from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.sampling import Decision, Sampler, SamplingResult

_was_dropped: ContextVar[bool] = ContextVar("arcaeon_was_dropped", default=False)


class KeepingSampler(Sampler):
    """Records what `sampler` would drop. The sampled flag, which travels downstream, stays as it was."""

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
        _was_dropped.set(dropped := result.decision is Decision.DROP)
        return SamplingResult(Decision.RECORD_ONLY, attributes, result.trace_state) if dropped else result

    def get_description(self) -> str:
        return self.sampler.get_description()


class Router:
    """Stands in for a tracer's processors, and gives a span that was kept to ours alone."""

    def __init__(self, processors: Any, ours: SpanProcessor) -> None:
        self.processors, self._ours = processors, ours

    def on_start(self, span: Any, parent_context: Any = None) -> None:
        # The span tells this one of its end.
        span._span_processor = self._ours if _was_dropped.get() else self.processors
        span._span_processor.on_start(span, parent_context=parent_context)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.processors, name)
