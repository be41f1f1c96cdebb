"""These tests record live spans, through the real SDK, beside the other observers."""

import asyncio
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from helpers import API_KEY, Disk, calls, only_call, outline, rows, run_python, stored_bytes
from langchain_core.tools import tool
from opentelemetry.sdk.trace import ConcurrentMultiSpanProcessor, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.id_generator import IdGenerator
from pydantic import SecretStr

from arcaeon_instrument import (
    LedgerCallbackHandler,
    LedgerSpanExporter,
    LedgerSpanProcessor,
    attach,
    context,
    record_tool,
)

PIPELINES = {
    "processor": lambda recorder: [LedgerSpanProcessor(recorder)],
    "simple": lambda recorder: [SimpleSpanProcessor(LedgerSpanExporter(recorder))],
    "batch": lambda recorder: [BatchSpanProcessor(LedgerSpanExporter(recorder))],
    "both": lambda recorder: [
        BatchSpanProcessor(LedgerSpanExporter(recorder)),
        LedgerSpanProcessor(recorder),
    ],
}
every_pipeline = pytest.mark.parametrize("provider", PIPELINES, indirect=True)


@pytest.fixture
def provider(request, recorder):
    provider = TracerProvider(shutdown_on_exit=False)
    for processor in PIPELINES[getattr(request, "param", "processor")](recorder):
        provider.add_span_processor(processor)
    yield provider
    provider.shutdown()


def tool_span(provider, name, **more):
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name, **more}
    return provider.get_tracer("test").start_as_current_span(f"execute_tool {name}", attributes=attributes)


@every_pipeline
def test_a_tool_span_is_a_call_and_other_spans_are_not(store, provider):
    given = {
        "gen_ai.tool.call.id": "c1",
        "gen_ai.tool.call.arguments": '{"q": "vat", "api_key": "k"}',
        "arcaeon.subject": "c-1",
    }
    with (
        provider.get_tracer("test").start_as_current_span("chat"),
        tool_span(provider, "search", **given) as span,
    ):
        span.set_attribute("gen_ai.tool.call.result", f"found {API_KEY}")
    provider.force_flush()
    call = only_call(store)
    assert (call["tool"], call["via"]) == ("search", "otel")
    assert (call["tool_call_id"], call["subject"]) == ("c1", "c-1")
    assert call["arguments"] == {"q": "vat", "api_key": "[masked:secret]"}
    assert call["result"] == "found [masked:api_key]"
    assert rows(store)[1]["span_id"] == f"{span.get_span_context().span_id:016x}"


@every_pipeline
def test_an_error_and_attributes_set_late(store, provider):
    with pytest.raises(KeyError), provider.get_tracer("test").start_as_current_span("work") as span:
        span.set_attributes({"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "late"})
        raise KeyError("k")
    provider.force_flush()
    call = only_call(store)
    assert (call["tool"], call["observed"]) == ("late", "after")
    assert (call["status"], call["error_type"], call["error"]) == ("error", "KeyError", "'k'")


def test_the_processor_writes_the_start_first_and_keeps_what_comes_later(store, provider):
    tracer = provider.get_tracer("test")
    with (
        context(principal="agent://7"),
        tracer.start_as_current_span("request", attributes={"arcaeon.subject": "c-1"}),
        tool_span(provider, "outer") as span,
    ):
        assert outline(store) == [("outer", "unfinished")]
        span.set_attribute("gen_ai.tool.call.arguments", '{"late": true}')
        with tracer.start_as_current_span("http"):
            attach(b"page")
            with tool_span(provider, "inner"):
                pass
    outer, inner = calls(store)
    assert outer["arguments"] == {"late": True}
    assert len(outer["attachments"]) == 1
    assert inner["parent"] == outer["call"]
    assert (inner["subject"], inner["authority"]["principal"]) == ("c-1", "agent://7")


def test_a_cancelled_span_is_not_ok(store, provider):
    with pytest.raises(asyncio.CancelledError), tool_span(provider, "slow"):
        raise asyncio.CancelledError
    assert outline(store) == [("slow", "cancelled")]


@pytest.mark.parametrize(("provider", "subject"), [("simple", "own"), ("batch", None)], indirect=["provider"])
def test_a_flush_never_lends_its_context_to_a_span(store, provider, subject):
    with context(subject="own"), tool_span(provider, "search"):
        pass
    with context(subject="someone else"):
        provider.force_flush()
    assert only_call(store)["subject"] == subject


@every_pipeline
def test_rows_of_spans_wait_for_a_full_disk(store, recorder, provider, monkeypatch):
    disk = Disk(monkeypatch)
    disk.full = True
    with tool_span(provider, "search"):
        pass
    provider.force_flush()
    disk.full = False
    recorder.flush()
    assert outline(store) == [("search", "ok")]


@every_pipeline
@pytest.mark.parametrize("order", ["sh", "hs", "sd", "ds", "hd", "shd", "hsd", "hds"], ids="".join)
def test_one_call_is_one_record_whoever_sees_it(store, recorder, provider, order):
    """In `order`, s is a span, h is the LangChain handler and d is the decorator, the outermost first."""

    def spanned(inner):
        def search(q: str) -> str:
            with tool_span(provider, "search"):
                return inner(q)

        return search

    def handled(inner):
        wrapped = tool("search", description="Searches.")(inner)
        return lambda q: wrapped.invoke({"q": q}, {"callbacks": [LedgerCallbackHandler(recorder)]})

    def search(q: str) -> str:
        return q.upper()

    layers = {"s": spanned, "h": handled, "d": record_tool(recorder=recorder, name="search")}
    for layer in reversed(order):
        search = layers[layer](search)
    with provider.get_tracer("test").start_as_current_span("agent"):
        assert [search("a"), search("b")] == ["A", "B"]
    provider.force_flush()
    assert [(call["arguments"], call["result"]) for call in calls(store)] == [
        ({"q": "a"}, "A"),
        ({"q": "b"}, "B"),
    ]


@every_pipeline
def test_a_span_beside_a_decorated_call_of_the_same_name_is_its_own_call(store, recorder, provider):
    record_tool(lambda: 1, recorder=recorder, name="twin")()
    with tool_span(provider, "twin"):
        pass
    provider.force_flush()
    assert [call["via"] for call in calls(store)] == ["decorator", "otel"]


@every_pipeline
def test_a_span_does_not_end_the_call_that_a_hook_started_in_another_thread(store, recorder, provider):
    call = recorder.call("search", {"q": "a"}, via="toolkit")
    with ThreadPoolExecutor(1) as hooks:
        hooks.submit(call.start).result()
    with tool_span(provider, "search", **{"gen_ai.tool.call.arguments": '{"q": "a"}'}):
        pass
    provider.force_flush()
    call.succeed("found")
    assert (only_call(store)["via"], only_call(store)["result"]) == ("toolkit", "found")


@every_pipeline
def test_a_span_is_not_taken_for_an_equal_call_that_a_hook_starts_later(store, recorder, provider):
    with tool_span(provider, "search", **{"gen_ai.tool.call.arguments": '{"q": "a"}'}):
        pass
    call = recorder.call("search", {"q": "a"}, via="toolkit").start()
    provider.force_flush()
    call.succeed("found")
    assert sorted(each["via"] for each in calls(store)) == ["otel", "toolkit"]


def test_a_span_with_the_name_of_a_decorated_function_gets_its_start(store, recorder, provider):
    twin = record_tool(lambda: 1, recorder=recorder, name="twin")
    for expected in range(1, 3):
        with tool_span(provider, "twin", **{"gen_ai.tool.call.arguments": '{"q": "a"}'}):
            assert [call["arguments"] for call in calls(store)] == [{"q": "a"}] * expected
    # If the span calls the function after all, that is still one call.
    with tool_span(provider, "twin"):
        twin()
    assert [(call["via"], call["observed"], call["result"]) for call in calls(store)] == [
        ("otel", None, None),
        ("otel", None, None),
        ("otel", None, 1),
    ]


def test_a_span_that_has_always_called_its_decorated_function_leaves_the_start_to_it(
    store, recorder, provider
):
    refund = record_tool(lambda: 1, recorder=recorder, name="refund")
    with pytest.raises(ValueError), tool_span(provider, "refund"):
        raise ValueError("the arguments are not valid")
    for _ in range(2):
        with tool_span(provider, "refund"):
            refund()
    assert [call["via"] for call in calls(store)] == ["otel", "otel", "decorator"]


def test_a_span_does_not_store_what_the_decorator_knows_to_be_secret(store, recorder, provider):
    @record_tool(recorder=recorder)
    def unlock(door: str, phrase: SecretStr) -> str:
        return "open"

    with tool_span(provider, "unlock", **{"gen_ai.tool.call.arguments": '{"door": "a", "phrase": "sesame"}'}):
        unlock("a", "sesame")
    assert only_call(store)["arguments"]["door"] == "a"
    assert b"sesame" not in stored_bytes(store)


def test_an_exception_with_a_frameworks_name_in_the_applications_span_is_an_error(store, provider):
    with tool_span(provider, "refund", **{"error.type": "ApprovalRequired"}):
        pass
    assert outline(store) == [("refund", "error")]


def test_the_attribute_limit_drops_nothing_that_a_record_needs(store, provider):
    with provider.get_tracer("test").start_as_current_span("lookup") as span:
        span.set_attribute("input.value", '{"id": 1}')
        span.set_attributes({f"document.{number}": number for number in range(200)})
        span.set_attributes({"openinference.span.kind": "TOOL", "tool.name": "lookup"})
        span.set_attribute("output.value", "found")
    assert len(span.attributes) == 128
    call = only_call(store)
    assert (call["tool"], call["arguments"], call["result"]) == ("lookup", {"id": 1}, "found")


def test_a_span_that_was_cut_before_it_started_leaves_a_gap(store, recorder):
    provider = TracerProvider(span_limits=SpanLimits(max_span_attributes=1), shutdown_on_exit=False)
    provider.add_span_processor(LedgerSpanProcessor(recorder))
    attributes = {"first": 1, "gen_ai.tool.name": "refund", "last": 3}
    with pytest.warns(UserWarning, match="ATTRIBUTE_COUNT_LIMIT"):
        provider.get_tracer("test").start_span("work", attributes=attributes).end()
    assert [row["reason"] for row in rows(store) if row["op"] == "gap"] == ["attribute_limit"]


def test_a_tool_span_of_a_provider_that_was_not_given_leaves_a_gap(store, instrumented, recwarn):
    private = TracerProvider(shutdown_on_exit=False)
    with private.get_tracer("test").start_as_current_span("a web request"), tool_span(private, "search"):
        record_tool(lambda: 1, name="search")()
    assert not recwarn.list
    for _ in range(2):
        with tool_span(private, "refund"):
            pass
    assert ["tracer_provider=" in str(warning.message) for warning in recwarn] == [True]
    assert [row["reason"] for row in rows(store) if row["op"] == "gap"] == ["private_provider"]


@every_pipeline
def test_a_provider_with_our_own_processor_or_exporter_is_no_gap(store, instrumented, provider, recwarn):
    with tool_span(provider, "refund"):
        pass
    provider.force_flush()
    assert not recwarn.list
    assert outline(store) == [("refund", "ok")]


@pytest.mark.parametrize("provider_first", [False, True])
def test_instrument_joins_the_global_provider_whenever_it_is_set(store, provider_first):
    code = """
        import os, signal, sys
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.trace import set_tracer_provider
        from arcaeon_instrument import instrument, uninstrument

        tracer = trace.get_tracer("early")
        steps = [lambda: instrument("billing"), lambda: set_tracer_provider(TracerProvider())]
        for step in steps[::-1] if sys.argv[1] == "True" else steps:
            step()
        with tracer.start_as_current_span("execute_tool first"):
            uninstrument()
        tracer.start_span("execute_tool unrecorded").end()
        instrument("billing")
        with tracer.start_as_current_span("execute_tool killed"):
            os.kill(os.getpid(), signal.SIGKILL)
    """
    run_python(code, provider_first, status=-signal.SIGKILL)
    assert outline(store) == [("first", "ok"), ("killed", "unfinished")]


def test_span_attributes_reach_decorated_calls_and_the_innermost_wins(store, recorder, provider):
    lookup = record_tool(lambda: 1, recorder=recorder, name="lookup")
    request = provider.get_tracer("test").start_as_current_span(
        "request", attributes={"arcaeon.namespace": "tenant"}
    )
    with context(subject="outer"), request, tool_span(provider, "lookup", **{"arcaeon.subject": "span"}):
        lookup()
        with context(subject="inner"):
            lookup()
    assert [(call["namespace"], call["subject"]) for call in calls(store)] == [
        ("tenant", "span"),
        ("tenant", "inner"),
    ]


class OnlyEnds(SpanProcessor):
    """This shows a processor the ends of spans, and hides their starts."""

    def __init__(self, inner):
        self.on_end = inner.on_end


@pytest.mark.parametrize("is_decorated", [True, False])
def test_live_spans_whose_starts_were_not_shown_are_recorded_once_and_at_once(store, recorder, is_decorated):
    processor = LedgerSpanProcessor(recorder)
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(OnlyEnds(processor))
    with provider.get_tracer("test").start_as_current_span("execute_tool lookup"):
        if is_decorated:
            record_tool(lambda: 1, recorder=recorder, name="lookup")()
    assert len(calls(store)) == 1
    assert processor.force_flush()
    assert len(calls(store)) == 1


def test_processors_that_run_side_by_side_record_each_call_once(store, recorder):
    provider = TracerProvider(active_span_processor=ConcurrentMultiSpanProcessor(), shutdown_on_exit=False)
    for _ in range(2):
        provider.add_span_processor(LedgerSpanProcessor(recorder))
    for _ in range(100):
        provider.get_tracer("test").start_span("execute_tool lookup").end()
    provider.shutdown()
    assert [call["status"] for call in calls(store)] == ["ok"] * 100


@pytest.mark.parametrize(
    "through", [LedgerSpanProcessor, lambda recorder: SimpleSpanProcessor(LedgerSpanExporter(recorder))]
)
def test_spans_that_repeat_their_ids_are_new_calls(store, recorder, through):
    class SameIds(IdGenerator):
        def generate_trace_id(self):
            self.spans = count(1)
            return 7

        def generate_span_id(self):
            return next(self.spans)

    provider = TracerProvider(id_generator=SameIds(), shutdown_on_exit=False)
    provider.add_span_processor(through(recorder))
    tracer = provider.get_tracer("test")
    for _ in range(3):
        with tracer.start_as_current_span("invoke_agent billing"):
            tracer.start_span("execute_tool lookup").end()
    assert len(calls(store)) == 3
    runs = {call["run"] for call in calls(store)} - {None}
    assert len(runs) == (3 if through is LedgerSpanProcessor else 0)


@every_pipeline
def test_a_span_from_a_clock_that_runs_ahead_is_one_call(store, provider):
    ahead = time.time_ns() + 10**10
    provider.get_tracer("test").start_span("execute_tool lookup", start_time=ahead).end(ahead + 1000)
    provider.force_flush()
    assert outline(store) == [("lookup", "ok")]
