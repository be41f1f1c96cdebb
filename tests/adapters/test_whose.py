"""Each call is filed under the right person, through LangChain and through spans."""

import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tenants
from agents import HELLO, add, agent, asks, drive
from helpers import calls, cli, command, only_call, stored_bytes, verdict
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import set_span_in_context

from arcaeon_instrument import LedgerSpanExporter, LedgerSpanProcessor, context, find_runs, instrument
from arcaeon_instrument._internal.adapters.otel.exporter import from_sdk
from arcaeon_instrument._internal.adapters.receiver.intake import Intake, Sender, traces_in_inbox
from arcaeon_instrument.demo.script import ScriptedModel

THREAD = {"configurable": {"thread_id": "t"}}
VALUES = {"subject": ["ann", "bob"], "on_behalf_of": "clerk", "attributes": {"ticket": "T-9", "cents": 5}}


def whose(call):
    return call["namespace"], call["subjects"], call["on_behalf_of"], call["attributes"]


def filed_under(values):
    subjects = values.get("subject", [])
    return values.get("namespace", "billing"), subjects, values.get("on_behalf_of"), values.get("attributes")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("seed", "count"), [(1, 12), pytest.param(2, 48, marks=pytest.mark.extended)])
def test_the_ledger_of_many_tenants_equals_the_log_of_their_service(store, seed, count):
    chance = random.Random(seed)
    requests = [tenants.new_request(chance, number) for number in range(count)]
    recorder = instrument("billing", store=store, durability="os")
    tenants.start(chance, requests)
    recorder.flush()
    assert "refund" not in tenants.LOG.read_text()
    subprocess.run([sys.executable, tenants.__file__], check=True)

    def number_in(key):
        return int(key.partition(".")[0])

    expected = []
    for name, key in map(json.loads, tenants.LOG.read_text().splitlines()):
        approver = f"manager-{number_in(key)}" if name == "refund" else None
        expected.append((key, name, approver, filed_under(requests[number_in(key)].values)))
    assert sum(name == "refund" for _, name, *_ in expected) == count * 3 // 4
    done = calls(store, status="ok")
    recorded = [(call["arguments"]["key"], call["tool"], call["approver"], whose(call)) for call in done]
    assert sorted(recorded) == sorted(expected)

    namespace_of_run = {run["run"]: run["namespace"] for run in find_runs(store)}
    for call in calls(store):
        number = number_in(call["arguments"]["key"])
        assert whose(call) == filed_under(requests[number].values)
        assert namespace_of_run[call["run"]] == call["namespace"]
        decided_by = call["decision"] and call["decision"]["approver"]
        assert decided_by == (f"manager-{number}" if call["tool"] == "refund" else None)
    assert verdict(store)


# LangChain


def test_metadata_gives_every_value_and_langchain_gives_its_own_ids(store, instrumented):
    class Served(ScriptedModel):
        def _get_ls_params(self, *_, **__):
            return {"ls_provider": "acme"}

    class RunIds(BaseCallbackHandler):
        def on_tool_start(self, *_, run_id, **__):
            self.of_tool = str(run_id)

    model = Served(replies=[asks(("add", {"a": 1, "b": 2})), asks()])
    metadata = {f"arcaeon_{name}": value for name, value in {**VALUES, "agent_version": "1.4"}.items()}
    ids = RunIds()
    create_agent(model, [add]).invoke(HELLO, {"metadata": metadata, "callbacks": [ids]})
    call = only_call(store)
    assert whose(call) == filed_under(VALUES)
    assert (call["provider"], call["host_run_id"]) == ("acme", ids.of_tool)
    assert call["authority"]["agent_version"] == "1.4"


def test_a_context_inside_a_run_changes_its_values_and_that_of_a_reader_does_not(store, instrumented):
    @tool
    def transfer() -> int:
        """Works for someone else."""
        with context(subject="payee"):
            return add.invoke({"a": 1, "b": 1})

    graph = agent([transfer, add], asks(("transfer", {})), asks(("add", {"a": 2, "b": 2})))
    with context(on_behalf_of="clerk"):
        steps = graph.stream(HELLO, {"metadata": {"arcaeon_subject": "ann"}})
        next(steps)
        with context(subject="reader", attributes={"reads": 1}):
            list(steps)
    assert [whose(call) for call in calls(store)] == [
        ("billing", [subject], "clerk", None) for subject in ("ann", "payee", "ann")
    ]


def test_metadata_reaches_a_pool_that_a_chain_starts(store, instrumented):
    def fan_out(_):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(add.invoke, {"a": 1, "b": 2}).result()

    RunnableLambda(fan_out).invoke(None, {"metadata": {"arcaeon_subject": "ann"}})
    (run,) = find_runs(store)
    assert (only_call(store)["subject"], run["tool_calls"]) == ("ann", 1)


@pytest.mark.parametrize("mode", ["invoke", "astream"])
def test_a_breakpoint_keeps_the_values_and_approves_only_the_step_that_waited(store, instrumented, mode):
    replies = [asks(("add", {"a": number, "b": 0})) for number in (1, 2)]
    graph = agent([add], *replies, checkpointer=InMemorySaver())
    values = {**VALUES, "namespace": "tenant"}
    with context(**values):
        graph.invoke(HELLO, THREAD, interrupt_before=["tools"])
    graph.update_state(THREAD, {"messages": []})
    with context(approver="manager"):
        drive(graph, mode, None, THREAD)
    assert [(call["tool"], call["approver"]) for call in calls(store)] == [
        ("interrupt", None),
        ("add", "manager"),
        ("add", None),
    ]
    assert all(whose(call) == filed_under(values) for call in calls(store))


@tool
def asking(amount: int) -> str:
    """Asks first."""
    return str(interrupt({"amount": amount}))


def test_tenants_that_use_the_same_thread_id_are_resumed_apart(store, instrumented):
    replies = asks(("asking", {"amount": 1})), asks(("add", {"a": 1, "b": 2}))
    graphs = {name: agent([asking, add], *replies, checkpointer=InMemorySaver()) for name in ("one", "two")}
    for name, graph in graphs.items():
        with context(namespace=name, subject=name):
            drive(graph, config=THREAD)
    for graph in graphs.values():
        drive(graph, value=Command(resume=True), config=THREAD)
    assert sorted((call["namespace"], call["subject"]) for call in calls(store)) == (
        [("one", "one")] * 3 + [("two", "two")] * 3
    )


def test_a_new_message_in_a_paused_thread_has_its_own_values(store, instrumented):
    replies = asks(("asking", {"amount": 1})), asks(("add", {"a": 1, "b": 2}))
    graph = agent([asking, add], *replies, checkpointer=InMemorySaver())
    for subject in ("ann", "bob"):
        with context(subject=subject):
            drive(graph, config=THREAD)
    assert [(call["tool"], call["subject"]) for call in calls(store)] == [("asking", "ann"), ("add", "bob")]


def test_each_question_has_its_own_approver_and_one_without_an_answer_has_none(store, instrumented):
    requests = asks(("asking", {"amount": 1}), ("asking", {"amount": 2}))
    graph = agent([asking], requests, checkpointer=InMemorySaver())
    with context(subject="ann"):
        questions = drive(graph, config=THREAD)["__interrupt__"]
    for question in sorted(questions, key=lambda each: each.value["amount"]):
        with context(approver=f"manager-{question.value['amount']}"):
            drive(graph, value=Command(resume={question.id: True}), config=THREAD)
    approved = [(call["result"], call["approver"]) for call in calls(store) if call["approver"]]
    assert approved == [("True", "manager-1"), ("True", "manager-2")]
    assert [call["subject"] for call in calls(store)] == ["ann"] * 5


# Spans

ON_A_SPAN = {
    "arcaeon.subject": ["ann", "bob"],
    "arcaeon.on_behalf_of": "clerk",
    "arcaeon.attributes": '{"ticket": "T-9"}',
    "arcaeon.attributes.cents": 5,
}
AN_AGENT = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.version": "1.4"}
A_TOOL = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "refund"}


def run_traced_agent(processor, place, providers=("acme",)):
    """Run an agent whose values are on its own span, on its tool's, or set while the tool runs."""
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(processor)
    tracer = provider.get_tracer("test")
    of_agent = {**AN_AGENT, "gen_ai.agent.call.id": "run-7", **(ON_A_SPAN if place == "agent" else {})}
    with tracer.start_as_current_span("invoke_agent billing", attributes=of_agent):
        for name in providers:
            of_model = {"gen_ai.operation.name": "chat", "gen_ai.provider.name": name}
            tracer.start_span("chat", attributes=of_model).end()
        span = tracer.start_span("refund", attributes={**A_TOOL, **(ON_A_SPAN if place == "tool" else {})})
        span.set_attributes(ON_A_SPAN if place == "late" else {})
        span.end()
    provider.shutdown()


@pytest.mark.parametrize("place", ["agent", "tool", "late"])
@pytest.mark.parametrize("path", ["processor", "exporter", "import", "receiver"])
def test_span_attributes_give_every_value(store, recorder, tmp_path, path, place):
    if path == "processor":
        run_traced_agent(LedgerSpanProcessor(recorder), place)
    elif path == "exporter":
        run_traced_agent(BatchSpanProcessor(LedgerSpanExporter(recorder), schedule_delay_millis=6e5), place)
    else:
        finished = InMemorySpanExporter()
        run_traced_agent(SimpleSpanProcessor(finished), place)
        if path == "import":
            (tmp_path / "trace.json").write_text(
                "\n".join(span.to_json() for span in finished.get_finished_spans())
            )
            command("import", "trace.json", "--namespace", "billing")
        else:
            intake = Intake(recorder)
            for span in finished.get_finished_spans():  # Each waits in the inbox until the root has come.
                intake.receive(intake.parse(Sender("billing", "agent://sender"), [from_sdk(span)]))
            intake.finish(traces_in_inbox(recorder.store, ""))
    call = only_call(store)
    assert whose(call) == filed_under(VALUES)
    assert (call["provider"], call["host_run_id"]) == ("acme", "run-7")
    assert call["authority"]["agent_version"] == "1.4"
    if place == "late":
        cli("erase", "--subject", "bob", "--reason", "asked")
        assert not any(word in stored_bytes(store) for word in (b"clerk", b"T-9"))


def test_no_provider_is_named_if_an_agent_has_several(store, recorder):
    run_traced_agent(LedgerSpanProcessor(recorder), "tool", providers=("acme", "other"))
    assert only_call(store)["provider"] is None


def test_the_spans_of_an_agent_keep_its_values_whoever_runs_them(store, recorder):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(LedgerSpanProcessor(recorder))
    tracer = provider.get_tracer("test")
    with context(**VALUES):
        of_agent = tracer.start_span("invoke_agent billing", attributes=AN_AGENT)
    for reader in (None, "reader"):
        with context(subject=reader):
            tracer.start_span("refund", set_span_in_context(of_agent), attributes=A_TOOL).end()
    of_agent.end()
    assert [whose(call) for call in calls(store)] == [filed_under(VALUES)] * 2
