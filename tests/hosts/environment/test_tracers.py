"""`instrument()` beside the tracers of Logfire, Sentry and Datadog. Nothing leaves this machine."""

import pytest
from helpers import outline, respond, rows, run_python, web_server

INSTRUMENT = 'from arcaeon_instrument import instrument, record_tool; instrument("billing")\n'
CALLS = """
from opentelemetry import trace
with trace.get_tracer("agent").start_as_current_span("execute_tool refund"):
    record_tool(id, name="inner")(1)
"""
BOTH = [("inner", "ok"), ("refund", "ok")]


@pytest.fixture(params=["ours first", "theirs first"])
def together(request):
    return lambda theirs: INSTRUMENT + theirs if request.param == "ours first" else theirs + INSTRUMENT


@pytest.fixture
def vendor():
    """Stand in for a vendor's server. Yield its address, and the bodies that it has received."""
    bodies = []

    def answer(request):
        bodies.append(request.rfile.read(int(request.headers.get("Content-Length", 0))))
        respond(request, b"{}")

    with web_server(answer) as url:
        yield url.removeprefix("http://"), bodies


@pytest.mark.parametrize("rate", [1, 0])
def test_logfire_keeps_its_own_sample_also_when_it_is_configured_again(store, together, rate):
    theirs = f"""
import logfire
from logfire.testing import TestExporter
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

def configure():
    global exporter
    exporter = TestExporter()
    logfire.configure(
        send_to_logfire=False,
        console=False,
        inspect_arguments=False,
        sampling=logfire.SamplingOptions(head={rate}),
        additional_span_processors=[SimpleSpanProcessor(exporter)],
    )

configure()
"""
    again = """
seen = [span["name"] for span in exporter.exported_spans_as_dict()]
configure()
with logfire.span("execute_tool again"):
    logfire.info("working")
print(seen + [span["name"] for span in exporter.exported_spans_as_dict()])
"""
    exported = ["execute_tool refund", "working", "execute_tool again"] * rate
    assert run_python(together(theirs) + CALLS + again) == f"{exported}\n"
    assert outline(store) == [("again", "ok"), *BOTH]
    assert not [row for row in rows(store) if row["op"] == "gap"]


def test_sentry_gets_its_spans(store, together, vendor):
    address, bodies = vendor
    theirs = f"""
import sentry_sdk
from sentry_sdk.integrations.otlp import OTLPIntegration

sentry_sdk.init("http://key@{address}/1", integrations=[OTLPIntegration()], auto_enabling_integrations=False)
"""
    run_python(together(theirs) + CALLS)
    assert outline(store) == BOTH
    assert any(b"execute_tool refund" in body for body in bodies)


def test_datadog_gets_its_spans_and_the_ledger_says_that_it_cannot_see_them(
    store, together, vendor, monkeypatch
):
    address, bodies = vendor
    monkeypatch.setenv("DD_TRACE_AGENT_URL", f"http://{address}")
    monkeypatch.setenv("DD_DOGSTATSD_URL", f"udp://{address}")
    monkeypatch.setenv("DD_TRACE_OTEL_ENABLED", "true")
    theirs = """
from ddtrace.opentelemetry import TracerProvider
from opentelemetry import trace

trace.set_tracer_provider(TracerProvider())
"""
    run_python(together(theirs) + CALLS)
    assert outline(store) == [("inner", "ok")]
    assert [row["reason"] for row in rows(store) if row["op"] == "gap"] == ["foreign_provider"]
    assert any(b"execute_tool refund" in body for body in bodies)
