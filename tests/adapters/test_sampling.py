"""These tests run `instrument()` in a process of its own, since it changes the global tracer provider."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import calls, outline, rows, run_python, start_python
from traces import run_records


@pytest.mark.parametrize("sampler", ["TraceIdRatioBased(0.01)", "ParentBased(ALWAYS_ON)"])
def test_every_call_is_recorded_and_other_processors_keep_their_sample(store, sampler):
    code = f"""
        from opentelemetry import propagate, trace
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
        from opentelemetry.sdk.trace.sampling import *
        from arcaeon_instrument import instrument, uninstrument

        class Theirs(SpanProcessor):
            seen = []
            def on_start(self, span, parent_context=None): self.seen.append(span.context.trace_flags.sampled)
            def on_end(self, span): self.seen.append(span.context.trace_flags.sampled)

        provider = TracerProvider(sampler={sampler})
        trace.set_tracer_provider(provider)
        provider.add_span_processor(Theirs())
        early = trace.get_tracer("early")
        instrument("billing", durability="os")
        sampled = 0
        for n in range(1, 301):
            header = f"00-{{n * 0x9E3779B97F4A7C15 % 2**64:032x}}-{{n:016x}}-0{{int(n == 1)}}"
            parent = propagate.extract({{"traceparent": header}})
            with early.start_span("execute_tool t", parent, attributes={{"tool.id": "c"}}) as span:
                sampled += span.get_span_context().trace_flags.sampled
        assert 0 < sampled < 20 and Theirs.seen == [True] * 2 * sampled
        uninstrument()
        assert sum(early.start_span("x", parent).is_recording() for _ in range(9)) == 0
    """
    run_python(code)
    assert [(call["status"], call["tool_call_id"]) for call in calls(store)] == [("ok", "c")] * 300


def test_spans_are_recorded_without_a_provider_and_one_can_still_be_set(store):
    code = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
        from arcaeon_instrument import instrument

        tracer = trace.get_tracer("early")
        own = TracerProvider(ALWAYS_OFF)
        instrument("billing", tracer_provider=own)
        tracer.start_span("execute_tool a").end()
        provider = TracerProvider()
        trace.set_tracer_provider(provider)
        with tracer.start_span("execute_tool b") as span:
            assert span.resource is provider.resource
        own.get_tracer("own").start_span("execute_tool c").end()
    """
    run_python(code)
    assert outline(store) == [("a", "ok"), ("b", "ok"), ("c", "ok")]


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        ("os.environ['OTEL_SDK_DISABLED'] = 'true'", "sdk_disabled"),
        ("trace.set_tracer_provider(trace.NoOpTracerProvider())", "foreign_provider"),
    ],
)
def test_spans_that_cannot_be_seen_are_a_gap(store, before, reason):
    code = f"""
        import os
        import arcaeon_instrument
        from opentelemetry import trace

        {before}
        arcaeon_instrument.instrument("billing")
    """
    assert "are not recorded" in start_python(code).communicate()[1]
    assert [(row["reason"], row["calls"]) for row in rows(store) if row["op"] == "gap"] == [(reason, None)]


def launched(**variables):
    """Run a program that makes one tool span under `opentelemetry-instrument`."""
    code = "from opentelemetry import trace; trace.get_tracer('a').start_span('execute_tool t').end()"
    code += "; print('ran')"
    silent = {f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")}
    return subprocess.run(
        [Path(sys.executable).with_name("opentelemetry-instrument"), sys.executable, "-c", code],
        env={**os.environ, **silent, "ARCAEON_NAMESPACE": "billing", **variables},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    "variables",
    [
        {"OTEL_TRACES_SAMPLER": "always_off"},
        {"OTEL_TRACES_EXPORTER": "arcaeon"},
        {"OTEL_TRACES_EXPORTER": "arcaeon", "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": "arcaeon"},
    ],
)
def test_the_launcher_needs_no_code(store, variables):
    assert launched(**variables).stdout == "ran\n"
    assert outline(store) == [("t", "ok")]


def test_the_launcher_does_not_start_an_agent_that_it_cannot_record():
    done = launched(ARCAEON_NAMESPACE="not/one")
    assert done.stdout == ""
    assert done.returncode != 0
    assert "not a namespace" in done.stderr


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
def test_the_handler_and_openinference_together_count_everything_once(store, mode):
    code = """
        import sys
        sys.path.insert(0, sys.argv[2])
        from agents import AIMessage, ScriptedModel, add, asks, create_agent, drive
        from openinference.instrumentation.langchain import LangChainInstrumentor
        from arcaeon_instrument import instrument

        LangChainInstrumentor().instrument()
        instrument("billing")
        replies = [asks(("add", {"a": 1, "b": 2})), AIMessage("done")]
        for reply in replies:
            reply.usage_metadata = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}
        drive(create_agent(ScriptedModel(replies=replies), [add]), sys.argv[1])

        from langchain_core.retrievers import BaseRetriever

        class Policies(BaseRetriever):
            def _get_relevant_documents(self, query):
                return []

        drive(Policies(), sys.argv[1], "refunds")
    """
    run_python(code, mode, Path(__file__).parent.parent)
    assert outline(store) == [("Policies", "ok"), ("add", "ok")]
    assert [(each["tokens"], each["tool_calls"]) for each in run_records(store)] == [(20, 1)]


UNSAMPLED_LIBRARIES = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
        from opentelemetry.trace import SpanKind
        from arcaeon_instrument import context, instrument, record_tool
        from arcaeon_instrument._internal.adapters.otel.processor import open_nodes

        trace.set_tracer_provider(TracerProvider(ALWAYS_OFF))
        instrument("billing")
        server = trace.get_tracer("opentelemetry.instrumentation.fastapi")
        client = trace.get_tracer("opentelemetry.instrumentation.httpx")
        own = trace.get_tracer("own")
"""


def test_the_dropped_spans_of_http_and_database_libraries_are_not_recorded():
    code = """
        with server.start_as_current_span("GET /", kind=SpanKind.SERVER) as request:
            request.set_attribute("http.route", "/")
            with client.start_as_current_span("GET", kind=SpanKind.CLIENT) as outgoing:
                query = own.start_span("SELECT", kind=SpanKind.CLIENT, attributes={"db.system": "sqlite"})
                assert not (outgoing.is_recording() or query.is_recording() or open_nodes)
    """
    run_python(UNSAMPLED_LIBRARIES + code)


def test_a_dropped_request_still_gives_its_subject_and_can_still_be_a_call(store):
    code = """
        with server.start_as_current_span("GET /", kind=SpanKind.SERVER) as request:
            with context(subject="inner"):
                assert request.is_recording()
                request.set_attribute("arcaeon.subject", "outer")
                record_tool(id, name="in a context")(1)
            record_tool(id, name="decorated")(1)
        with server.start_as_current_span("GET /", kind=SpanKind.SERVER) as request:
            with own.start_as_current_span("handler"):
                request.set_attribute("arcaeon.subject", "late")
                with client.start_as_current_span("GET", kind=SpanKind.CLIENT):
                    own.start_span("execute_tool nested").end()
        with server.start_as_current_span("POST /refund", kind=SpanKind.SERVER) as request:
            request.set_attribute("gen_ai.tool.call.arguments", '{"cents": 5}')
            request.set_attribute("gen_ai.tool.name", "refund")
            request.set_status(trace.StatusCode.ERROR)
        assert not open_nodes
    """
    run_python(UNSAMPLED_LIBRARIES + code)
    assert [(call["tool"], call["subject"], call["status"]) for call in calls(store)] == [
        ("in a context", "inner", "ok"),
        ("decorated", "outer", "ok"),
        ("nested", "late", "ok"),
        ("refund", None, "error"),
    ]
    assert calls(store)[-1]["arguments"] == {"cents": 5}


@pytest.mark.parametrize("step", ["_start_span", "_end_span"])
def test_a_timeout_inside_our_processor_is_not_swallowed_by_the_sdk(step):
    code = """
        import signal, sys
        from opentelemetry import trace
        from arcaeon_instrument import LedgerSpanProcessor, instrument

        def time_is_up(*_):
            raise TimeoutError

        signal.signal(signal.SIGALRM, time_is_up)
        setattr(LedgerSpanProcessor, sys.argv[1], lambda *_: signal.raise_signal(signal.SIGALRM))
        instrument("billing")
        try:
            trace.get_tracer("agent").start_span("execute_tool refund").end()
        except TimeoutError:
            print("timed out")
    """
    assert run_python(code, step) == "timed out\n"
