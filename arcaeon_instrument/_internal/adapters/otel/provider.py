"""Showing the processor every span of the global tracer provider, for `instrument()`.

The provider may be set before `instrument()`, after it, or never, and its sampler may drop spans.
`GlobalProcessor` therefore patches the SDK in three places. It joins a provider that is set later. It
supplies a provider while none is set. And it gives each tracer a `KeepingSampler`, which has the SDK record
a span that the sampler drops, and a `Router`, which gives that span to our processor and no other.

Recording a span costs several times as much as dropping it. The spans of HTTP and database libraries are
many, and are almost never calls, so each of those stays a cheap `DeferredSpan` until it turns out to matter.
"""

import contextvars
import copy
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar, copy_context
from functools import wraps
from time import time_ns
from typing import Any, ClassVar

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, Tracer, TracerProvider
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision, Sampler, SamplingResult, StaticSampler
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, get_current_span

from arcaeon_instrument._internal.adapters.hooks import never_raises, report_blind_spot
from arcaeon_instrument._internal.adapters.otel.exporter import LedgerSpanExporter, from_sdk
from arcaeon_instrument._internal.adapters.otel.processor import LedgerSpanProcessor
from arcaeon_instrument._internal.adapters.otel.spans import tool_of
from arcaeon_instrument._internal.adapters.otel.vocabularies import GENAI, MCP, VOCABULARIES
from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.recording.dedup import announcement, live_spans, start_listeners
from arcaeon_instrument._internal.recording.execution import Execution, enclosing

_GAP_REASONS = {
    "sdk_disabled": "OTEL_SDK_DISABLED is true",
    "tracer_disabled": "a tracer is switched off",
    "foreign_provider": "the tracer provider is not the OpenTelemetry SDK's",
    "private_provider": "A tool's span came from a tracer provider that was not passed as tracer_provider=",
}


class GlobalProcessor(SpanProcessor):
    """This passes spans on to the current processor, since a processor cannot be removed from a provider."""

    def __init__(self) -> None:
        self._current: LedgerSpanProcessor | None = None
        self._started_with: dict[int, SpanProcessor] = {}  # A span ends in the processor where it started.
        # This has each provider's processor group, by its `id`, since not all can be hashed.
        self._joined: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._wrappers: list[Any] = []  # Each can replace the SDK's provider that is inside it.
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
            try:
                processor.on_start(span, parent_context)
            except Exception as interrupt:  # The processor raises nothing else.
                _postponed.interrupt = interrupt

    def on_end(self, span: ReadableSpan) -> None:
        if processor := self._started_with.pop(span.context.span_id, self._current):
            try:
                processor.on_end(span)
            except Exception as interrupt:
                _postponed.interrupt = interrupt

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
        original_set_provider = trace._set_tracer_provider
        original_start_span = Tracer.start_span
        original_tracer = vars(trace.ProxyTracer)["_tracer"].fget

        @wraps(original_set_provider)
        def set_provider(*args: Any, **kwargs: Any) -> None:
            original_set_provider(*args, **kwargs)
            if self._current:
                self._join(trace.get_tracer_provider())

        @wraps(original_start_span)
        def start_span(
            tracer: Any,
            name: str,
            context: Context | None = None,
            kind: SpanKind = SpanKind.INTERNAL,
            attributes: Any = None,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            is_watched = (self._current and type(tracer.sampler) is KeepingSampler) or self._watch(tracer)
            span: Any = original_start_span(tracer, name, context, kind, attributes, *args, **kwargs)
            if is_watched and type(span) is NonRecordingSpan:
                config = getattr(tracer, "_tracer_config", None)
                if config and not config.is_enabled:
                    self._report_gap("tracer_disabled")
                    return span
                span.__class__ = DeferredSpan
                arguments = (tracer, name, context, kind, attributes)
                span.begun = (original_start_span, arguments, time_ns(), copy_context())  # type: ignore[attr-defined]
                return span
            is_private = self._current and not is_watched and isinstance(span, Span)
            if is_private and not _leads_to_a_ledger(tracer.span_processor):
                span._span_processor = _Lookout(span._span_processor, self._report_gap)
            return span

        def tracer_behind(proxy: Any) -> Any:
            tracer = original_tracer(proxy)
            if self._current and tracer is proxy._noop_tracer:
                name = proxy._instrumenting_module_name
                return tracer if name in CLIENT_LIBRARIES else self._fallback_tracer(name)
            return tracer

        trace._set_tracer_provider = set_provider
        Tracer.start_span = start_span  # type: ignore[assignment, method-assign]
        trace.ProxyTracer._tracer = property(tracer_behind)  # type: ignore[assignment, method-assign]

    def _watch(self, tracer: Any) -> bool:
        """Make a tracer of a joined provider keep its spans while we record, and undo that afterwards.

        Return whether we see this tracer's spans.
        """
        is_routed = type(tracer.span_processor) is Router
        if self._current is None:
            if is_routed:
                tracer.sampler = getattr(tracer.sampler, "sampler", tracer.sampler)
                tracer.span_processor = tracer.span_processor.processors
            return False
        if not is_routed:
            for wrapper in self._wrappers:
                self._join(wrapper)
            if not self._has_joined(tracer.span_processor):
                return False
            tracer.span_processor = Router(tracer.span_processor, self)
        if type(tracer.sampler) is not KeepingSampler:
            tracer.sampler = KeepingSampler(tracer.sampler, tracer._instrumentation_scope.name)
        return True

    def _fallback_tracer(self, name: str) -> Any:
        """Return a real tracer while no provider is set. Frameworks would otherwise make no spans at all."""
        if self._fallback_provider is None:
            self._fallback_provider = TracerProvider(shutdown_on_exit=False)
            self._join(self._fallback_provider)
        return self._fallback_provider.get_tracer(name)

    def _join(self, provider: Any) -> None:
        # Logfire's provider wraps one of the SDK's, and gets a new one from each `logfire.configure()`.
        if isinstance(inner := getattr(provider, "provider", None), trace.TracerProvider):
            if not any(provider is each for each in self._wrappers):
                self._wrappers.append(provider)
            if not isinstance(inner, trace.NoOpTracerProvider):
                self._join(inner)
            return
        disabled_by_variable = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
        if getattr(provider, "_disabled", disabled_by_variable):
            self._report_gap("sdk_disabled")
        elif hasattr(provider, "add_span_processor"):
            processors = getattr(provider, "_active_span_processor", provider)
            if not self._has_joined(processors):
                self._joined[id(processors)] = processors
                provider.add_span_processor(self)
        elif provider is not None and not isinstance(provider, trace.ProxyTracerProvider):
            self._report_gap("foreign_provider")

    def _has_joined(self, processors: object) -> bool:
        return self._joined.get(id(processors)) is processors

    def _report_gap(self, reason: str) -> None:
        """Write a `gap` row and warn, once for each reason."""
        if self._current:
            message = f"{_GAP_REASONS[reason]}, so tool calls that only spans would show are not recorded."
            report_blind_spot(self._current.recorder, reason, message)


def _leads_to_a_ledger(processors: Any) -> bool:
    """Return whether the application has added one of our processors or exporters to this pipeline."""
    return any(
        isinstance(each, LedgerSpanProcessor)
        or isinstance(getattr(each, "span_exporter", 0), LedgerSpanExporter)
        for each in getattr(processors, "_span_processors", ())
    )


class _Lookout:
    """This stands in for the processors of a private provider's span, to see if a call goes unrecorded."""

    newest: ClassVar[BoundedDict[str, Execution]] = BoundedDict(1000)  # The newest call of each tool.

    def __init__(self, processors: Any, report_gap: Callable[[str], None]) -> None:
        self._processors = processors
        self._report_gap = report_gap
        self._around = enclosing()
        self._announced = announcement.get()
        if self._remember not in start_listeners:
            start_listeners.append(self._remember)

    @staticmethod
    def _remember(execution: Execution, _: object) -> None:
        _Lookout.newest[execution.tool] = execution

    def on_end(self, span: ReadableSpan) -> None:
        self._processors.on_end(span)
        if self._is_an_unrecorded_call(span):
            self._report_gap("private_provider")

    @never_raises
    def _is_an_unrecorded_call(self, span: ReadableSpan) -> bool:
        tool = tool_of(from_sdk(span))
        if tool is None or (self._announced and tool in self._announced.span_names):
            return False
        # An adapter or a decorator has recorded the call if one of this name was running during the span.
        seen = (each for each in (self._around, self.newest.get(tool)) if each and each.tool == tool)
        return not any(each.ended_ns == 0 or each.ended_ns >= (span.start_time or 0) for each in seen)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._processors, name)


# Spans that the application's sampler drops

# These are the names of the libraries' tracers.
_PREFIX = "opentelemetry.instrumentation."
CLIENT_LIBRARIES = frozenset(
    _PREFIX + name
    for name in (
        *("aiohttp_client", "httpx", "requests", "urllib", "urllib3"),
        *("aiopg", "asyncpg", "cassandra", "dbapi", "elasticsearch", "mysql", "mysqlclient", "psycopg"),
        *("psycopg2", "pymemcache", "pymongo", "pymssql", "pymysql", "redis", "sqlalchemy", "sqlite3"),
    )
)
_SERVER_LIBRARIES = frozenset(
    _PREFIX + name
    for name in ("aiohttp_server", "asgi", "django", "falcon", "fastapi", "flask", "starlette", "wsgi")
)
# Any other library's client or server span is known by one of these attributes.
_PROTOCOL_KEYS = frozenset({"http.method", "http.request.method", "db.system", "db.system.name"})
# A span with one of these attributes, or whose name starts with one of these words, may be a call or a run.
_OUR_KEYS = frozenset({*(each.marker for each in VOCABULARIES), "gen_ai.tool.name", "ai.toolCall.name"})
_OUR_NAMES = (*GENAI.roles, *MCP.roles)
_CLIENT, _DROP = SpanKind.CLIENT, Decision.DROP  # Looking up a member of an enum is slow.
_REMOTE_KINDS = (SpanKind.CLIENT, SpanKind.SERVER)

# The sampler sets this for the router, which the SDK calls next.
_was_dropped: ContextVar[bool] = ContextVar("arcaeon_was_dropped", default=False)


class _Postponed(threading.local):
    """Takes a signal handler's exception past the SDK, which logs and drops whatever a processor raises."""

    interrupt: Exception | None = None

    def raise_interrupt(self) -> None:
        if interrupt := self.interrupt:
            self.interrupt = None
            raise interrupt


_postponed = _Postponed()


class KeepingSampler(Sampler):
    """This records the spans that `sampler` would drop. Their sampled flag, which is sent on, stays off."""

    def __init__(self, sampler: Sampler, tracer_name: str) -> None:
        self.sampler = sampler
        self._is_a_library = tracer_name in CLIENT_LIBRARIES or tracer_name in _SERVER_LIBRARIES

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
        is_dropped = result.decision is _DROP
        if is_dropped and self._can_wait(parent_context, name, kind, attributes or ()):
            return result
        _record_if_deferred(get_current_span(parent_context))
        _was_dropped.set(is_dropped)
        return SamplingResult(Decision.RECORD_ONLY, attributes, result.trace_state) if is_dropped else result

    def get_description(self) -> str:
        return self.sampler.get_description()

    def _can_wait(self, parent_context: Any, name: str, kind: Any, attributes: Any) -> bool:
        """Return whether this is a span of an HTTP or database library, which says nothing to us so far."""
        if not (self._is_a_library or (kind in _REMOTE_KINDS and not _PROTOCOL_KEYS.isdisjoint(attributes))):
            return False
        if _matter(attributes) or type(name) is not str or name.startswith(_OUR_NAMES):
            return False
        if kind is _CLIENT or not live_spans:
            return True
        # A tool may run inside this span, and then has to find the spans around it.
        return get_current_span(parent_context).get_span_context().span_id not in live_spans


class Router:
    """This stands in for a tracer's processors, and gives a span that the sampler dropped to ours alone."""

    def __init__(self, processors: Any, ours: SpanProcessor) -> None:
        self.processors = processors
        self.for_dropped = self if processors is ours else Router(ours, ours)

    def on_start(self, span: Any, parent_context: Any = None) -> None:
        # A span reports its end to its `_span_processor`, so this choice covers the end too.
        router = span._span_processor = self.for_dropped if _was_dropped.get() else self
        router.processors.on_start(span, parent_context=parent_context)
        _postponed.raise_interrupt()

    def on_end(self, span: Any) -> None:
        self.processors.on_end(span)
        _postponed.raise_interrupt()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.processors, name)


class DeferredSpan(NonRecordingSpan):
    """A dropped span that starts to be recorded if it gets an attribute of ours, or a recorded child.

    It is made from the SDK's own dropped span, by setting `__class__` and `begun`. A second object would
    cost a fifth as much as the whole span.
    """

    # These are the SDK's `start_span`, its first five arguments, the time, and the context.
    begun: tuple[Callable[..., Any], tuple[Any, ...], int, contextvars.Context]
    _added: Mapping[str, Any] = {}
    _recorded: Any = None
    _has_ended = False

    def record(self) -> None:
        """Start a real span with this one's ids, time and context, for our processor alone."""
        if self._recorded or self._has_ended:
            return
        start_span, (tracer, name, parent_context, kind, attributes), start_ns, context = self.begun
        context = context.copy()
        _record_if_deferred(context.run(get_current_span, parent_context))
        ours = copy.copy(tracer)
        ours.sampler = StaticSampler(Decision.RECORD_ONLY)
        ours.id_generator = _SameIds(self._context)
        ours.span_processor = getattr(tracer.span_processor, "for_dropped", SpanProcessor())
        attributes = {**(attributes or {}), **self._added}
        self._recorded = context.run(
            start_span, ours, name, parent_context, kind, attributes, start_time=start_ns
        )

    def is_recording(self) -> bool:
        """Say yes for a request's span, because an application asks this before it sets `arcaeon.subject`."""
        _, (_, _, _, kind, _), _, _ = self.begun
        return not self._has_ended and (kind is SpanKind.SERVER or self._recorded is not None)

    def set_attribute(self, key: str, value: Any) -> None:
        self.set_attributes({key: value})

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        if self._recorded:
            self._recorded.set_attributes(attributes)
            return
        self._added = {**self._added, **attributes}
        if _matter(attributes):
            self.record()

    def set_status(self, *args: Any, **kwargs: Any) -> None:
        if self._recorded:
            self._recorded.set_status(*args, **kwargs)

    def add_event(self, *args: Any, **kwargs: Any) -> None:
        if self._recorded:
            self._recorded.add_event(*args, **kwargs)

    def record_exception(self, *args: Any, **kwargs: Any) -> None:
        if self._recorded:
            self._recorded.record_exception(*args, **kwargs)

    def end(self, end_time: int | None = None) -> None:
        self._has_ended = True
        if self._recorded:
            self._recorded.end(end_time)


class _SameIds(RandomIdGenerator):
    def __init__(self, ids: SpanContext) -> None:
        self._ids = ids

    def generate_span_id(self) -> int:
        return self._ids.span_id

    def generate_trace_id(self) -> int:
        return self._ids.trace_id


def _matter(attributes: Iterable[str]) -> bool:
    """Return whether these attributes describe a call, or give a value such as `arcaeon.subject`."""
    for key in attributes:  # noqa: SIM110 (A generator would be slower, and this runs for every span.)
        if key in _OUR_KEYS or (type(key) is str and "arcaeon." in key):
            return True
    return False


def _record_if_deferred(span: Any) -> None:
    span = getattr(span, "__dict__", {}).get("span", span)  # Logfire wraps each span.
    if type(span) is DeferredSpan:
        span.record()


global_processor = GlobalProcessor()
