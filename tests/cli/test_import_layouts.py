"""`import` reads the layouts in which people save traces. Each sample is written from the layout's facts."""

import io
import json
from pathlib import Path

import pytest
from helpers import calls, cli, command, only_call
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from opentelemetry.trace import StatusCode
from traces import joined, made, run_records

from arcaeon_instrument._internal.adapters.receiver.files import TraceFile

START_NS = 1_790_000_001 * 10**9
AGENT = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "shop"}
TOOL = {
    "gen_ai.operation.name": "execute_tool",
    "gen_ai.tool.name": "refund",
    "gen_ai.tool.args": '{"cents": 5}',
}
FAILED = {"status": {"code": "STATUS_CODE_ERROR", "message": "no funds"}}
OTLP = [made(1, **AGENT), made(2, 1, more=FAILED, **TOOL)]


def tempo():
    spans = [each["scopeSpans"][0]["spans"][0] for each in joined(OTLP)["resourceSpans"]]
    return {"batches": [{"instrumentationLibrarySpans": [{"instrumentationLibrary": {}, "spans": spans}]}]}


def jaeger():
    def span(number, references, tags):
        return {
            "traceID": "1",  # Jaeger leaves out leading zeros.
            "spanID": str(number),
            "references": references,
            "startTime": START_NS // 1000,
            "duration": 10**6,
            "tags": [{"key": key, "value": value} for key, value in tags.items()],
            "processID": "p1",
        }

    failure = {"error": True, "otel.status_description": "no funds"}
    spans = [span(1, [], AGENT), span(2, [{"refType": "CHILD_OF", "spanID": "1"}], TOOL | failure)]
    return {"data": [{"traceID": "1", "spans": spans, "processes": {"p1": {"serviceName": "shop"}}}]}


def any_agent():
    def span(number, parent, attributes, status):
        return {
            "context": {"trace_id": 2**127 + 1, "span_id": number},
            "parent": {"span_id": parent},
            "start_time": START_NS,
            "end_time": START_NS + 10**9,
            "status": status,
            "attributes": attributes,
        }

    failure = {"status_code": "error", "description": "no funds"}
    return {
        "spans": [span(2, 1, TOOL, failure), span(1, None, AGENT, {"status_code": "ok"})],
        "final_output": "",
    }


def assert_the_failed_refund_is_recorded(store):
    for _ in range(2):
        assert command("import", "trace.json", "--namespace", "billing") == 0
    call = only_call(store)
    assert (call["tool"], call["arguments"], call["error"]) == ("refund", {"cents": 5}, "no funds")
    assert [(run["agent"], run["tool_calls"]) for run in run_records(store)] == [("shop", 1)]
    return call


@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.parametrize(
    "document",
    [
        OTLP,
        tempo(),
        {"trace": joined(OTLP)},
        {"result": joined(OTLP)},
        jaeger(),
        jaeger()["data"],
        any_agent(),
    ],
    ids=["array", "tempo", "tempo-v2", "jaeger-v3", "jaeger", "jaeger-traces", "any-agent"],
)
def test_each_layout_gives_the_same_call(store, document, indent):
    Path("trace.json").write_text(json.dumps(document, indent=indent))
    call = assert_the_failed_refund_is_recorded(store)
    assert (call["started"][:19], call["duration_us"]) == ("2026-09-21T14:13:21", 10**6)


def test_the_console_exporters_output_among_a_programs_own(store):
    with open("trace.json", "w") as output:
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=output)))
        tracer = provider.get_tracer("shop")
        print("[INFO] Starting with:", file=output)
        with tracer.start_as_current_span("agent", attributes=AGENT):
            with tracer.start_as_current_span("tool", attributes=TOOL) as span:
                span.set_status(StatusCode.ERROR, "no funds")
                print({"step": 1}, '{"level": "info"}', sep="\n", file=output)
                print("I will refund", end="", file=output)
            print('"Sorry", said the agent. Its template has a stray {', file=output)
    assert_the_failed_refund_is_recorded(store)

    # A span that other output has broken apart must not pass for the program's own text.
    whole = Path("trace.json").read_text()
    Path("broken.json").write_text(whole.replace('    "context"', 'Thinking\n    "context"', 1))
    assert command("import", "broken.json") == 1


@pytest.mark.parametrize(
    ("arguments", "result"),
    [("gen_ai.tool.args", "gen_ai.output"), ("gen_ai.tool.input", "gen_ai.tool.output")],
)
def test_values_under_names_outside_the_conventions(store, arguments, result):
    document = made(1, name="execute_tool add", **{arguments: '{"a": 1}', result: "two"})
    Path("trace.json").write_text(json.dumps(document))
    command("import", "trace.json")
    assert (only_call(store)["arguments"], only_call(store)["result"]) == ({"a": 1}, "two")


def test_claude_codes_spans_say_how_each_call_ended(store):
    def tool(number, *inner):
        spans = [made(number, 1, name="claude_code.tool", tool_name="Bash", full_command=f"job {number}")]
        for offset, (part, attributes) in enumerate(inner, 1):
            spans.append(made(number + offset, number, name=f"claude_code.tool.{part}", **attributes))
        return spans

    allowed = ("blocked_on_user", {"decision": "accept"})
    spans = [
        made(1, name="claude_code.interaction"),
        made(2, 1, name="claude_code.llm_request", input_tokens=1, cache_read_tokens=10, output_tokens=100),
        *tool(10, allowed, ("execution", {"success": "true"})),
        *tool(20, allowed, ("execution", {"success": "false"})),
        *tool(30, ("blocked_on_user", {"decision": "reject"})),
    ]
    Path("trace.json").write_text(json.dumps(joined(spans)))
    assert command("import", "trace.json", "--namespace", "billing") == 0
    assert sorted((call["arguments"]["command"], call["tool"], call["status"]) for call in calls(store)) == [
        ("job 10", "Bash", "ok"),
        ("job 20", "Bash", "error"),
        ("job 30", "Bash", "not_run"),
    ]
    assert [run["tokens"] for run in run_records(store)] == [111]


def test_tokens_that_are_written_to_a_cache_have_their_own_price(store, monkeypatch):
    Path("prices.toml").write_text("[m]\ninput = 1\noutput = 1\ncache_creation = 3")
    monkeypatch.setenv("ARCAEON_PRICES", "prices.toml")
    usage = {"gen_ai.usage.input_tokens": 2_000_000, "gen_ai.usage.cache_write.input_tokens": 1_000_000}
    model = made(2, 1, gen_ai__request__model="m", **usage)
    Path("trace.json").write_text(json.dumps(joined([made(1, **AGENT), model])))
    command("import", "trace.json", "--namespace", "billing")
    assert [run["cost"] for run in run_records(store)] == [4]


def faults_in(text):
    file = TraceFile(io.StringIO(text))
    spans = [span for batch in file.batches() for span in batch.spans]
    return len(spans), file.faults()


@pytest.mark.parametrize(
    "span", [made(1, name="agent.tool_call"), made(1, tool_name="refund"), made(1, mlflow__spanType='"TOOL"')]
)
def test_spans_that_only_look_like_tool_calls_are_a_fault(span):
    _, (fault,) = faults_in(json.dumps(span))
    assert "look like tool calls, but none is understood" in fault
    assert faults_in(json.dumps([span, made(2, name="execute_tool a")])) == (2, [])


def test_a_trace_without_tools_is_no_fault():
    assert faults_in(json.dumps(made(1, name="GET /toolbar"))) == (1, [])


@pytest.mark.parametrize("line", ["name,amount\n", '{"level": "info"}\n', "{broken\n", "[1, 2]\n"])
def test_a_file_of_another_kind_gets_one_message(line):
    _, (fault,) = faults_in(line * 500)
    assert "it has no traces" in fault


def test_a_bad_document_costs_no_other():
    good = json.dumps(made(1))
    cut_short = good[: good.index("[") + 1]
    assert faults_in(f"{cut_short}\n{good}\n")[0] == faults_in(f"[{{}}, {good}]")[0] == 1
    count, faults = faults_in("{broken\n" * 500 + good)
    assert (count, len(faults), faults[-1]) == (1, 21, "it has 480 more faults")


def test_the_command_fails_if_no_call_is_understood():
    done = cli("import", "-", stdin=json.dumps(made(1, name="run tool")).encode())
    assert (done.returncode, "none is understood" in done.stderr) == (1, True)


def chat(number, direction, part):
    messages = json.dumps([{"parts": [{"type": part, "name": "refund"}]}])
    return made(number, **{"gen_ai.operation.name": "chat", f"gen_ai.{direction}.messages": messages})


@pytest.mark.parametrize(
    ("spans", "fault"),
    [
        ([made(1, name="BaseTool.run", **{"span.type": "agentic.tool.invocation"})], "look like tool calls"),
        ([chat(1, "output", "tool_call"), chat(2, "input", "tool_call_response")], "show that tools ran"),
        ([chat(1, "output", "tool_call"), chat(2, "input", "tool_call_response"), made(3, **TOOL)], None),
        ([chat(1, "output", "tool_call")], None),
        ([chat(1, "input", "tool_call_response")], None),
    ],
)
def test_tools_that_ran_without_a_span_that_is_understood_are_reported(spans, fault):
    file = TraceFile(io.StringIO(json.dumps(spans)))
    list(file.batches())
    assert [fault in each for each in file.faults()] == ([True] if fault else [])
