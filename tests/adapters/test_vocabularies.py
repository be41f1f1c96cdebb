"""These tests check what is read from each framework's spans, by every way that spans can come in."""

import errno
import json
import random
import subprocess
import sys
from unittest.mock import Mock

import pytest
from helpers import calls, cli, only_call, stored_bytes, verdict
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from traces import EXPECTED, SPANS, assert_as_expected, joined, made, replay, run_records, single_spans

from arcaeon_instrument import LedgerSpanExporter, LedgerSpanProcessor, Recorder
from arcaeon_instrument._internal.adapters.otel import processor as processor_module
from arcaeon_instrument._internal.adapters.receiver.intake import Intake, Sender
from arcaeon_instrument._internal.adapters.receiver.otlp import decode_json
from arcaeon_instrument._internal.recording.background import stragglers
from arcaeon_instrument._internal.recording.dedup import span_matcher

every_trace = pytest.mark.parametrize("name", EXPECTED)


@pytest.fixture(autouse=True)
def saved_span_ids_are_new():
    """Many tests use the same saved ids, so the process must forget the spans of earlier tests."""
    for recent in (span_matcher._described, span_matcher.traces, processor_module._ended_agents):
        recent.clear()


def take_in(store, *documents, **options):
    with Recorder("billing", store=store, **options) as recorder:
        intake = Intake(recorder)
        spans = decode_json(json.dumps(joined(documents))).spans
        intake.finish(intake.save(Sender("billing"), spans))


@every_trace
def test_through_the_processor(store, recorder, name):
    for _ in range(2):
        replay(name, LedgerSpanProcessor(recorder))
        assert_as_expected(store, name)


def finished_spans(name):
    kept = InMemorySpanExporter()
    replay(name, SimpleSpanProcessor(kept))
    return list(kept.get_finished_spans())


@every_trace
@pytest.mark.parametrize("seed", range(4))
def test_through_the_processor_shuffled_and_twice(store, recorder, name, seed):
    spans = finished_spans(name) * 2
    for _ in range(2):  # The second round has a new processor, as there would be after a restart.
        random.Random(seed).shuffle(spans)
        processor = LedgerSpanProcessor(recorder)
        for span in spans:
            if seed % 2:
                processor.on_start(span)
            processor.on_end(span)
        assert processor.force_flush()
        assert_as_expected(store, name)
    assert verdict(store)


def test_replayed_spans_need_no_flush(store):
    code = f"""
import sys
sys.path[:0] = {sys.path!r}
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from traces import replay
from arcaeon_instrument import LedgerSpanProcessor, Recorder

kept = InMemorySpanExporter()
replay("strands.json", SimpleSpanProcessor(kept))
processor = LedgerSpanProcessor(Recorder("billing"))
for span in kept.get_finished_spans():
    processor.on_end(span)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert_as_expected(store, "strands.json")


def test_the_recorders_flush_takes_in_replayed_spans(store, recorder):
    processor = LedgerSpanProcessor(recorder)
    for span in finished_spans("strands.json"):
        processor.on_end(span)
    recorder.flush()
    assert_as_expected(store, "strands.json")


def test_replayed_spans_wait_for_a_store_that_refuses_them(store, recorder, monkeypatch):
    processor = LedgerSpanProcessor(recorder)
    for span in finished_spans("strands.json"):
        processor.on_end(span)
    with monkeypatch.context() as patch:
        patch.setattr("os.write", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
        assert not processor.force_flush()
        stragglers._run_due()  # The timer's own try fails too.
    stragglers._run_due()
    assert_as_expected(store, "strands.json")


def test_a_span_that_was_under_way_before_the_processor_is_recorded_as_it_ends(store, recorder):
    provider = TracerProvider(shutdown_on_exit=False)
    with provider.get_tracer("test").start_as_current_span("execute_tool lookup"):
        provider.add_span_processor(LedgerSpanProcessor(recorder))
    assert only_call(store)["tool"] == "lookup"


@every_trace
@pytest.mark.parametrize("pipeline", [SimpleSpanProcessor, BatchSpanProcessor])
def test_through_the_exporter(store, recorder, name, pipeline):
    replay(name, pipeline(LedgerSpanExporter(recorder)))
    assert_as_expected(store, name, whole_traces=False)


@every_trace
def test_imported_shuffled_and_twice(store, tmp_path, name):
    documents = single_spans(name) * 2
    random.Random(name).shuffle(documents)
    lines = tmp_path / "lines.jsonl"
    lines.write_text("".join(json.dumps(each) + "\n" for each in documents))
    for file in (lines, SPANS / name):
        assert cli("import", file, "--namespace", "billing").returncode == 0
        assert_as_expected(store, name)
    assert verdict(store)


def tool(span_id=1, parent=0, tool="t", **attributes):
    return made(span_id, parent, name=f"execute_tool {tool}", **attributes)


def openinference_tool(**attributes):
    return made(1, openinference__span__kind="TOOL", tool__name="t", **attributes)


LLAMA = {"blocks": [{"text": "{'a': 1}"}], "tool_name": "t", "raw_input": {}, "raw_output": {"a": 1}}
MCP_FAILURE = {"content": [{"type": "text", "text": "no"}], "isError": True}


@pytest.mark.parametrize(
    ("span", "expected"),
    [
        (openinference_tool(input__value='{"kwargs": {"q": 1}}'), {"arguments": {"q": 1}}),
        (
            openinference_tool(
                input__value='{"args": [1], "kwargs": {"b": 2}}', tool__parameters='{"a": {}, "b": {}}'
            ),
            {"arguments": {"a": 1, "b": 2}},
        ),
        (
            openinference_tool(
                input__value='{"kwargs": {"q": 1}}', tool__parameters='{"properties": {"kwargs": {}}}'
            ),
            {"arguments": {"kwargs": {"q": 1}}},
        ),
        (
            openinference_tool(input__value="hunter22", tool__parameters='{"properties": {"password": {}}}'),
            {"arguments": {"password": "[masked:password]"}},
        ),
        (
            openinference_tool(input__value='{"args": [1]}', tool__parameters='{"properties": {"a": {}}}'),
            {"arguments": {"a": 1}},
        ),
        (tool(gen_ai__tool__call__result="[1, 2"), {"result": "[1, 2"}),
        (openinference_tool(output__value=json.dumps(LLAMA)), {"result": {"a": 1}}),
        (openinference_tool(output__value=json.dumps({**LLAMA, "is_error": True})), {"status": "error"}),
        (openinference_tool(output__value="{'a': True}"), {"result": {"a": True}}),
        (openinference_tool(output__value="__REDACTED__"), {"result": None, "absent": {"result": "hidden"}}),
        (openinference_tool(output__value='{"a": 1', output__mime_type="text/plain"), {"result": '{"a": 1'}),
        (tool(gen_ai__tool__call__result=json.dumps(MCP_FAILURE)), {"status": "error", "error": "no"}),
        (tool(gen_ai__tool__call__result="[1] Smith, 2020"), {"result": "[1] Smith, 2020"}),
        (tool(gen_ai__tool__call__result='[{"text": "a"}]'), {"result": [{"text": "a"}]}),
        (tool(gen_ai__tool__call__arguments="{}"), {"arguments": {}}),
        (
            tool(gen_ai__tool__call__arguments='{"q": "ab', gen_ai__tool__call__result="123456789"),
            {"arguments": None, "result": None, "absent": {"arguments": "cut", "result": "cut"}},
        ),
        (tool(error__type="pydantic_ai.ApprovalRequired"), {"status": "paused"}),
        (tool(more={"droppedAttributesCount": 3}), {"absent": {"arguments": "cut", "result": "cut"}}),
        (
            made(
                1,
                name="Policies",
                openinference__span__kind="RETRIEVER",
                input__value="refunds",
                retrieval__documents__0__document__content="30 days",
            ),
            {"tool": "Policies", "arguments": {"query": "refunds"}, "result": [{"content": "30 days"}]},
        ),
        (
            made(
                1,
                gen_ai__operation__name="retrieval",
                gen_ai__data_source__id="handbook",
                gen_ai__retrieval__query__text="refunds",
                gen_ai__retrieval__documents='[{"id": "d1"}]',
            ),
            {"tool": "handbook", "arguments": {"query": "refunds"}, "result": [{"id": "d1"}]},
        ),
        (tool(error__type="ApprovalRequired"), {"status": "paused"}),
        (tool(error__type="asyncio.exceptions.CancelledError"), {"status": "cancelled"}),
        (tool(error__type="shop.ApprovalRequired"), {"status": "error", "error_type": "ApprovalRequired"}),
        (made(1, name="running tool", gen_ai__tool__name="t", tool_response="5"), {"result": "5"}),
        (
            made(
                1,
                traceloop__span__kind="tool",
                traceloop__entity__name="t",
                traceloop__entity__input='{"args": [], "kwargs": {"a": 1}}',
            ),
            {"arguments": {"a": 1}},
        ),
    ],
)
def test_each_kind_of_wrapper_and_what_only_looks_like_one(store, span, expected):
    take_in(store, span)
    call = only_call(store)
    assert {key: call[key] for key in ("tool", *expected)} == {"tool": "t", **expected}


def test_a_value_at_the_attribute_limit_is_absent(store, recorder):
    provider = TracerProvider(span_limits=SpanLimits(max_attribute_length=20), shutdown_on_exit=False)
    provider.add_span_processor(LedgerSpanProcessor(recorder))
    with provider.get_tracer("t").start_as_current_span("execute_tool a_tool_with_a_long_name") as span:
        span.set_attribute("gen_ai.tool.name", "a_tool_with_a_long_name")
        span.set_attribute("gen_ai.tool.call.result", "use sk-proj-Zx81kQ7mPw3Lr9Tb5Vn2Yc6H")
    call = only_call(store)
    assert call["tool"] == "a_tool_with_a_long_name"
    assert (call["result"], call["absent"]) == (None, {"result": "cut"})
    assert b"Zx81" not in stored_bytes(store)


def mcp(span_id, parent, tool, **more):
    return made(span_id, parent, name=f"tools/call {tool}", mcp__method__name="tools/call", **more)


def test_recursion_and_retries_are_calls_of_their_own(store):
    failed = {"status": {"code": 2}}
    take_in(
        store,
        tool(1),
        tool(2, 1),
        tool(3, tool="srv_pay"),
        mcp(4, 3, "pay", more=failed),
        mcp(5, 3, "pay", start=2),
    )
    found = [(call["tool"], call["status"], bool(call["parent"])) for call in calls(store)]
    assert sorted(found) == [
        ("pay", "ok", True),
        ("srv_pay", "ok", False),
        ("t", "ok", False),
        ("t", "ok", True),
    ]


def test_a_span_that_is_described_late_takes_in_its_mcp_call(store, recorder):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(LedgerSpanProcessor(recorder))
    with provider.get_tracer("openinference.llama_index").start_as_current_span("FunctionTool.acall") as span:
        with provider.get_tracer("mcp").start_span(
            "tools/call pay", attributes={"mcp.method.name": "tools/call"}
        ):
            assert only_call(store)["status"] == "unfinished"
        span.set_attributes(
            {"openinference.span.kind": "TOOL", "tool.name": "pay", "input.value": '{"a": 1}'}
        )
    assert (only_call(store)["status"], only_call(store)["arguments"]) == ("ok", {"a": 1})


def test_two_spans_that_are_described_late_are_one_call(store, recorder):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(LedgerSpanProcessor(recorder))
    start = provider.get_tracer("openinference.llama_index").start_as_current_span
    with start("FunctionTool.__call__") as outer, start("FunctionTool.call") as inner:
        for span in (inner, outer):
            span.set_attributes({"openinference.span.kind": "TOOL", "tool.name": "pay"})
    assert only_call(store)["tool"] == "pay"


@pytest.mark.parametrize("server_first", [False, True])
def test_a_client_and_a_server_of_one_library_are_one_call(store, server_first):
    server = mcp(2, 1, "pay", more={"kind": 2})
    if server_first:
        take_in(store, server)
    take_in(store, mcp(1, 0, "pay"), server)
    assert only_call(store)["tool"] == "pay"


def test_a_name_that_only_ends_alike_is_another_call(store):
    inner = mcp(2, 1, "delete", gen_ai__tool__call__arguments='{"path": "/"}')
    take_in(store, tool(1, tool="safe_delete", gen_ai__tool__call__arguments='{"id": 1}'), inner)
    assert len(calls(store)) == 2


def model(span_id, parent, tokens=None, **more):
    usage = {"gen_ai__usage__input_tokens": tokens} if tokens else {}
    return made(span_id, parent, gen_ai__operation__name="chat", **usage, **more)


@pytest.mark.parametrize(
    ("inside", "own", "tokens"),
    [
        ([model(2, 1, 10), tool(3, 2), model(4, 3, 5)], 10, 15),
        ([model(2, 1)], 70, 70),
        ([model(2, 1, 10), model(3, 1)], 10, None),
        ([model(2, 1), model(3, 2, 10)], 10, 10),
    ],
    ids=["a sub-agent under a model", "only a total", "one silent model", "a silent wrapper"],
)
def test_tokens_count_once_and_unknown_is_not_zero(store, inside, own, tokens):
    take_in(store, made(1, name="invoke_agent a", gen_ai__usage__input_tokens=own), *inside)
    assert [record["tokens"] for record in run_records(store)] == [tokens]


def test_two_agents_in_one_trace_are_two_priced_runs(store):
    agents = [made(number, 1, name=f"invoke_agent a{number}") for number in (2, 3)]
    models = [model(number + 2, number, 10**6, gen_ai__request__model="m") for number in (2, 3)]
    take_in(store, made(1), *agents, *models, prices={"m": {"input": 2, "output": 1}})
    assert [(each["agent"], each["cost"]) for each in run_records(store)] == [("a2", 2.0), ("a3", 2.0)]


def test_spans_that_are_their_own_ancestors_are_still_recorded(store):
    take_in(store, tool(1, 2, "a"), tool(2, 1, "b"), tool(3, 3, "c"))
    assert sorted(call["tool"] for call in calls(store)) == ["a", "b", "c"]
