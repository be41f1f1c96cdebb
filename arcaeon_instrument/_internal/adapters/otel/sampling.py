"""Seeing the spans that the application's sampler drops, without showing them to its own processors.

`KeepingSampler` has the SDK record such a span, and `Router` gives it to our processor alone. That costs
several times as much as dropping it. The spans of HTTP and database libraries are many, and are almost never
calls, so each of those stays a cheap `DeferredSpan` until it turns out to matter.
"""

import copy
import threading
from collections.abc import Callable, Iterable, Mapping
from contextvars import Context, ContextVar
from typing import Any

from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision, Sampler, SamplingResult, StaticSampler
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, get_current_span

from arcaeon_instrument._internal.adapters.otel.vocabularies import GENAI, MCP, VOCABULARIES
from arcaeon_instrument._internal.recording.dedup import live_spans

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


postponed = _Postponed()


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
        postponed.raise_interrupt()

    def on_end(self, span: Any) -> None:
        self.processors.on_end(span)
        postponed.raise_interrupt()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.processors, name)


class DeferredSpan(NonRecordingSpan):
    """A dropped span that starts to be recorded if it gets an attribute of ours, or a recorded child.

    It is made from the SDK's own dropped span, by setting `__class__` and `begun`. A second object would
    cost a fifth as much as the whole span.
    """

    # These are the SDK's `start_span`, its first five arguments, the time, and the context.
    begun: tuple[Callable[..., Any], tuple[Any, ...], int, Context]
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
