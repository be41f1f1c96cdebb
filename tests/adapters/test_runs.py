import asyncio
import json
from datetime import datetime
from hashlib import sha256
from uuid import uuid4

import pytest
from agents import HELLO, MODES, add, agent, asks, declining, drive
from arcaeon.record.ledger import verify_file as their_verify
from days import records
from helpers import Disk, calls, ledger_of, rows, verdict
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from arcaeon_instrument import LedgerCallbackHandler, Recorder, context, instrument, record_tool
from arcaeon_instrument.demo.script import ScriptedModel

KEYS = """run_id agent account_id started ended status cost tokens tool_calls output_bytes evidence
    evidence_ok source tool_events_hash"""
SUM = ("add", {"a": 1, "b": 2})


def used(message, tokens, **more):
    message.usage_metadata = {
        "input_tokens": tokens,
        "output_tokens": 10,
        "total_tokens": tokens + 10,
        **more,
    }
    return message


def canonical_hash(value):
    return sha256(
        json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
    ).hexdigest()


@pytest.mark.parametrize("mode", MODES)
def test_an_invocation_is_a_run_with_its_true_record(store, instrumented, mode):
    replies = [used(asks(SUM, ("charge", {"cents": 5}), ("nope", {})), 100), used(AIMessage("Zebedee"), 200)]
    drive(create_agent(ScriptedModel(replies=replies), [add, declining()], name="billing-bot"), mode)
    (record,) = records(store)
    assert sorted(record) == sorted(KEYS.split())
    assert "Zebedee" not in ledger_of(store).read_text()
    expected = {
        "agent": "billing-bot",
        "status": "ok",
        "tokens": 320,
        "cost": None,
        "tool_calls": 3,
        "output_bytes": 7,
    }
    assert record.items() >= {**expected, "account_id": rows(store)[0]["store"]}.items()
    assert {call["run"] for call in calls(store)} == {record["run_id"]}

    ok = {row["call"]: row["status"] == "ok" for row in rows(store) if row["op"] == "tool.end"}
    starts = sorted(
        (row for row in rows(store) if row["op"] == "tool.start"), key=lambda row: (row["at"], row["call"])
    )
    events = [
        [r["tool"], r["artefact"]["digest"][-64:], ok[r["call"]], datetime.fromisoformat(r["at"]).timestamp()]
        for r in starts
    ]
    assert record["tool_events_hash"] == canonical_hash(events)
    assert [row["leaf"] for row in rows(store) if "leaf" in row] == [canonical_hash(record)]


def test_sub_agents_and_decorated_functions_join_and_interleaved_streams_do_not_mix(store, instrumented):
    @tool
    def delegate() -> None:
        """Asks another agent."""
        drive(agent([add], asks(SUM)))

    chain = RunnableLambda(lambda value: record_tool(id)(value) and value) | agent(
        [delegate], asks(("delegate", {}))
    )
    streams = [chain.stream(HELLO), chain.stream(HELLO)]
    for _ in zip(*streams, strict=True):
        record_tool(id, name="outside")(1)
    assert [record["tool_calls"] for record in records(store)] == [3, 3]
    assert {call["run"] for call in calls(store, tool="outside")} == {None}


def test_concurrent_runs_count_only_their_own_calls(store, instrumented):
    async def main():
        await asyncio.gather(*(agent([add], asks(*[SUM] * count)).ainvoke(HELLO) for count in range(1, 6)))

    asyncio.run(main())
    assert sorted(record["tool_calls"] for record in records(store)) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
def test_pauses_and_errors(store, instrumented, mode):
    @tool
    def confirm() -> float:
        """Asks, then fails."""
        return 1 / interrupt("sure?")

    thread = {"configurable": {"thread_id": "1"}}
    asking = agent([confirm], asks(("confirm", {})), checkpointer=InMemorySaver())
    drive(asking, mode, config=thread)
    with pytest.raises(ZeroDivisionError):
        drive(asking, mode, Command(resume=0), thread)
    drive(
        agent([add], asks(SUM), checkpointer=InMemorySaver(), interrupt_before=["tools"]), mode, config=thread
    )
    assert [record["status"] for record in records(store)] == ["paused", "error", "paused"]


def test_cost_comes_from_the_provider_a_table_or_the_caller_and_unknown_is_not_free(store, tmp_path):
    (tmp_path / "prices.toml").write_text(
        "[scripted]\r\ninput = 2\r\noutput = 10\r\ncache_read = 1\r\n", "utf-8-sig"
    )
    recorder = instrument("billing", store=store, prices=tmp_path / "prices.toml")

    def ask(reply):
        return create_agent(ScriptedModel(replies=[reply]), []).invoke(HELLO)

    ask(used(AIMessage(""), 4, input_token_details={"cache_read": 3}))
    ask(used(AIMessage(""), 4, total_cost=0.00002))
    ask(AIMessage(""))
    with recorder.run("mixed") as run:
        ask(used(AIMessage(""), 0))
        run.add_usage(tokens=5, cost=1)
    with recorder.run("partly unknown") as run:
        ask(used(AIMessage(""), 0))
        run.add_usage(tokens=5)
    with recorder.run("stated") as run:
        run.cost = 0
    with recorder.run("silent"):
        pass
    assert [(record["cost"], record["tokens"]) for record in records(store)] == [
        *[(0.000105, 14), (0.00002, 14), (None, None)],
        *[(1.0001, 15), (None, 15), (0, None), (None, None)],
    ]
    assert verdict(store)
    assert their_verify(ledger_of(store)).ok is True


@pytest.mark.parametrize("prices", ["absent.toml", {"m": {"input": 1}}, {"m": {"input": -1, "output": 1}}])
def test_a_faulty_price_table_is_refused(prices):
    with pytest.raises(ValueError, match="price table"):
        Recorder("billing", prices=prices)


def test_a_block_is_a_run_across_namespaces_and_through_a_full_disk(store, recorder, monkeypatch):
    disk = Disk(monkeypatch)
    with pytest.raises(KeyError), recorder.run("nightly") as run:
        with context(namespace="tenant"):
            record_tool(id, recorder=recorder)(1)
        assert run.add_evidence(b"report")
        assert not run.add_evidence(store / "secret-plan.pdf")
        record_tool(lambda: setattr(disk, "full", True), recorder=recorder)()
        raise KeyError
    disk.full = False
    recorder.flush()
    (record,) = records(store)
    assert (record["status"], record["tool_calls"], record["evidence_ok"]) == ("error", 2, 0)
    assert record["evidence"]["check-1"]["ok"]
    assert "secret-plan" not in ledger_of(store).read_text()
    assert verdict(store)


def test_a_sum_with_an_unknown_part_is_unknown_and_nested_runs_add_up(store, instrumented):
    with instrumented.run("outer") as outer:
        outer.add_usage(tokens=1, cost=1)
        with instrumented.run("inner") as inner:
            inner.add_usage(tokens=2, cost=2)
    with instrumented.run("partly") as run:
        run.add_usage(tokens=1, cost=1)
        run.add_usage()
    with instrumented.run("cut short") as run:
        run.add_usage(tokens=1, cost=1)
        handler, model_call = LedgerCallbackHandler(instrumented), uuid4()
        handler.on_chat_model_start({}, [], run_id=model_call)
        with pytest.raises(ValueError, match="cost"):
            run.add_usage(cost=1e308)
    handler.on_llm_error(TimeoutError(), run_id=model_call)
    assert [(each["tokens"], each["cost"]) for each in records(store)] == [
        (2, 2),
        (3, 3),
        (None, None),
        (None, None),
    ]
