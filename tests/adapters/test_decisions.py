import subprocess
import sys
from typing import TypedDict

import pytest
from agents import agent, asks, drive
from helpers import PROJECT, calls, cli, run_python, stored_bytes, verdict
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from arcaeon_instrument import context

THREAD = {"configurable": {"thread_id": "t"}}


def story(store):
    return [(c["arguments"], c["status"], c["decision"] and c["decision"]["verdict"]) for c in calls(store)]


def test_the_example_reads_truly_and_survives_erasure(store):
    subprocess.run([sys.executable, PROJECT / "examples/spending_limit.py"], check=True, capture_output=True)
    assert story(store) == [
        ({"amount": 50_000}, "denied", None),
        ({"amount": 9999}, "paused", "rejected"),
        ({"amount": 9999}, "not_run", "rejected"),
        ({"amount": 500}, "paused", "edited"),
        ({"amount": 50}, "ok", "edited"),
    ]
    table = cli("log").stdout
    assert "(rejected by duty-manager)" in table
    assert "(edited by duty-manager, from amount=500 to amount=50)" in table
    assert "1 allowed, 0 violations, 0 cannot tell, 4 never ran" in cli("verify", "--replay").stdout
    cli("erase", "--subject", "customer-7", "--reason", "request")
    assert story(store)[1:3] == [(None, "paused", "rejected"), (None, "not_run", "rejected")]
    assert verdict(store)
    assert b"chat-9999" not in stored_bytes(store)


@tool
def refund(amount: int) -> str:
    """Refunds."""
    return "done"


@pytest.mark.parametrize("mode", ["invoke", "astream"])
def test_each_of_several_requests_gets_its_own_decision(store, instrumented, mode):
    requests = asks(*(("refund", {"amount": amount}) for amount in (1, 1, 3)))
    graph = agent(
        [refund],
        requests,
        middleware=[HumanInTheLoopMiddleware({"refund": True})],
        checkpointer=InMemorySaver(),
    )
    drive(graph, mode, config=THREAD)
    drive(
        graph,
        mode,
        Command(resume={"decisions": [{"type": each} for each in ("reject", "approve", "reject")]}),
        THREAD,
    )
    paused = {call["call"]: call for call in calls(store, status="paused")}
    assert [call["decision"]["verdict"] for call in paused.values()] == ["rejected", "approved", "rejected"]
    for call in calls(store)[3:]:
        assert paused.pop(call["resumes"])["tool_call_id"] == call["tool_call_id"]
        assert (call["status"] == "ok") == (call["decision"]["verdict"] == "approved")
        assert call["model"] == "scripted"
    assert not paused


@tool
def asking(amount: int) -> str:
    """Asks first."""
    return str(interrupt({"amount": amount}))


@pytest.mark.parametrize(
    ("answer", "verdict", "edited"),
    [
        (True, "approved", None),
        ("No", "rejected", None),
        ({"approved": False}, "rejected", None),
        ([{"type": "accept"}], "approved", None),
        ({"action": "edit", "amount": 50}, "edited", {"amount": 50}),
        ({"type": "confirm", "approved": False}, "answered", None),
        ("yes, but not today", "answered", None),
    ],
)
def test_an_interrupt_inside_a_tool(store, instrumented, answer, verdict, edited):
    graph = agent([asking], asks(("asking", {"amount": 500})), checkpointer=InMemorySaver())
    drive(graph, config=THREAD)
    with context(approver="manager"):
        drive(graph, value=Command(resume=answer), config=THREAD)
    paused, resumed = calls(store)
    decision = resumed["decision"]
    assert (resumed["resumes"], decision) == (paused["call"], paused["decision"])
    assert [decision[key] for key in ("verdict", "arguments", "approver")] == [verdict, edited, "manager"]


def test_only_the_pause_that_was_answered_gets_a_decision(store, instrumented):
    graph = agent(
        [asking], asks(("asking", {"amount": 1}), ("asking", {"amount": 2})), checkpointer=InMemorySaver()
    )
    second = next(each for each in drive(graph, config=THREAD)["__interrupt__"] if each.value["amount"] == 2)
    drive(graph, value=Command(resume={second.id: True}), config=THREAD)
    assert (
        sorted((c["arguments"]["amount"], bool(c["decision"])) for c in calls(store))
        == [(1, False)] * 2 + [(2, True)] * 2
    )


def test_a_question_from_a_node_of_a_subgraph_is_recorded_once(store, instrumented):
    class State(TypedDict):
        answer: bool

    inner = (
        StateGraph(State).add_node("ask", lambda _: {"answer": interrupt("Pay 9?")}).add_edge(START, "ask")
    )
    graph = (
        StateGraph(State).add_node("inner", inner.compile()).add_edge(START, "inner").compile(InMemorySaver())
    )
    graph.invoke({}, THREAD)
    graph.invoke(Command(resume="reject"), THREAD)
    assert story(store) == [("Pay 9?", "paused", "rejected")]


def test_a_resumption_keeps_its_subject_and_a_second_answer_changes_nothing(store, instrumented):
    failures = [RuntimeError()]

    @tool
    def pay(note: str) -> str:
        """Fails once."""
        answer = interrupt("Pay?")
        if failures:
            raise failures.pop()
        return answer

    graph = agent([pay], asks(("pay", {"note": "MARKER"})), checkpointer=InMemorySaver())
    with context(subject="s1"):
        drive(graph, config=THREAD)
    with pytest.raises(RuntimeError):
        drive(graph, value=Command(resume="yes"), config=THREAD)
    drive(graph, value=Command(resume="no"), config=THREAD)
    assert [call["decision"]["verdict"] for call in calls(store, subject="s1")] == ["approved"] * 3
    assert calls(store)[-1]["result"] == "yes"
    cli("erase", "--subject", "s1", "--reason", "asked")
    assert b"MARKER" not in stored_bytes(store)


def test_another_process_resumes(store):
    code = """
        import pickle, sys
        sys.path.insert(0, sys.argv[1])
        from agents import HELLO, add, agent, asks
        from langchain.agents.middleware import HumanInTheLoopMiddleware
        from langgraph.checkpoint.memory import InMemorySaver
        from langgraph.types import Command
        from arcaeon_instrument import instrument

        instrument("billing")
        saver, is_first = InMemorySaver(), sys.argv[2] == "first"
        if not is_first:
            saved, writes, blobs = pickle.load(open("saved", "rb"))
            saver.storage["t"][""], saver.blobs = saved, blobs
            saver.writes.update(writes)
        review = HumanInTheLoopMiddleware({"add": True})
        graph = agent([add], asks(("add", {"a": 1, "b": 2})), middleware=[review], checkpointer=saver)
        resume = Command(resume={"decisions": [{"type": "approve"}]})
        graph.invoke(HELLO if is_first else resume, {"configurable": {"thread_id": "t"}})
        pickle.dump((saver.storage["t"][""], dict(saver.writes), dict(saver.blobs)), open("saved", "wb"))
    """
    for turn in ("first", "second"):
        run_python(code, PROJECT / "tests", turn)
    paused, resumed = calls(store)
    assert (resumed["resumes"], resumed["result"], resumed["decision"]["verdict"]) == (
        paused["call"],
        3,
        "approved",
    )
