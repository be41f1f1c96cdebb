"""Calls whose callbacks are missing or misleading get their true status."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated

import pytest
from agents import HELLO, add, agent, asks, declining, drive
from helpers import calls, ledger_of, only_call, outline
from langchain.agents import middleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool, InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from arcaeon_instrument import context, record_tool

pytestmark = pytest.mark.usefixtures("instrumented")
both_modes = pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
THREAD = {"configurable": {"thread_id": "1"}}
SUM = ("add", {"a": 1, "b": 2})


def reasons(store):
    return sorted((call["tool"], call["status"], call["reason"]) for call in calls(store))


def in_a_plain_thread(function, argument):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, argument).result()


def graph_of(node):
    return StateGraph(MessagesState).add_node("step", node).add_edge(START, "step").compile()


@both_modes
def test_an_unknown_tool_did_not_run_and_its_name_is_content(store, mode):
    drive(agent([add], asks(("email_zebedee", {"to": "x"}), SUM)), mode)
    assert reasons(store) == [("add", "ok", None), ("email_zebedee", "not_run", "unknown_tool")]
    assert "zebedee" not in ledger_of(store).read_text()


@both_modes
def test_invalid_and_unparseable_arguments_did_not_run(store, mode):
    reply = asks(("add", {"a": "one", "b": 2}))
    reply.invalid_tool_calls = [
        {"name": "add", "args": '{"a": ', "id": "bad", "error": None, "type": "invalid_tool_call"}
    ]
    drive(agent([add], reply), mode)
    assert reasons(store) == [
        ("add", "not_run", "invalid_arguments"),
        ("add", "not_run", "unparseable_arguments"),
    ]


def test_a_handled_error_with_no_call_id_is_an_error(store):
    assert declining().invoke({"cents": 1}) == "declined"
    assert outline(store) == [("charge", "error")]


@both_modes
@pytest.mark.parametrize("interrupt_mode", [{}, {"interrupt_mode": "per_call"}], ids=["batch", "per_call"])
@pytest.mark.parametrize(
    ("decision", "expected"),
    [
        ({"type": "reject"}, ("not_run", "rejected", {"a": 1, "b": 2})),
        ({"type": "approve"}, ("ok", None, {"a": 1, "b": 2})),
        (
            {"type": "edit", "edited_action": {"name": "add", "args": {"a": 5, "b": 5}}},
            ("ok", None, {"a": 5, "b": 5}),
        ),
    ],
)
def test_human_decisions(store, mode, interrupt_mode, decision, expected):
    review = middleware.HumanInTheLoopMiddleware({"add": True}, **interrupt_mode)
    reviewed = agent([add], asks(SUM), middleware=[review], checkpointer=InMemorySaver())
    (pause,) = drive(reviewed, mode, config=THREAD)["__interrupt__"]
    drive(
        reviewed,
        mode,
        Command(resume={pause.id: decision if interrupt_mode else {"decisions": [decision]}}),
        THREAD,
    )
    call = calls(store)[1]
    assert (call["status"], call["reason"], call["arguments"]) == expected


@both_modes
def test_an_interrupt_is_a_pause_and_its_resumption_a_new_call(store, mode):
    @tool
    def confirm() -> str:
        """Asks."""
        return interrupt("sure?")

    asking = agent([confirm, add], asks(("confirm", {}), SUM), checkpointer=InMemorySaver())
    drive(asking, mode, config=THREAD)
    drive(asking, mode, Command(resume="yes"), THREAD)
    assert outline(store) == [("add", "ok"), ("confirm", "ok"), ("confirm", "paused")]


def test_a_call_limit_and_a_short_circuit_did_not_run(store):
    @middleware.wrap_tool_call
    def cached(request, handler):
        return ToolMessage("3", tool_call_id=request.tool_call["id"])

    drive(agent([add], asks(SUM), asks(SUM), middleware=[middleware.ToolCallLimitMiddleware(run_limit=1)]))
    drive(agent([add], asks(SUM), middleware=[cached]))
    assert reasons(store) == [
        ("add", "not_run", "answered"),
        ("add", "not_run", "refused"),
        ("add", "ok", None),
    ]


def test_each_retry_is_a_call(store):
    attempts = iter([0, 0, 1])

    @tool
    def flaky() -> float:
        """Fails twice."""
        return 1 / next(attempts)

    drive(
        agent(
            [flaky],
            asks(("flaky", {})),
            middleware=[middleware.ToolRetryMiddleware(initial_delay=0, jitter=False)],
        )
    )
    assert [call["status"] for call in calls(store)] == ["error", "error", "ok"]


def test_structured_output_is_not_a_call(store):
    class Answer(BaseModel):
        total: int

    replies = asks(SUM), asks(("Answer", {"total": "?"})), asks(("Answer", {"total": 3}))
    state = drive(agent([add], *replies, response_format=ToolStrategy(Answer)))
    assert state["structured_response"].total == 3
    assert outline(store) == [("add", "ok")]


def test_a_provider_side_tool_is_observed_after(store):
    blocks = [
        {"type": "server_tool_call", "id": "s1", "name": "web_search", "args": {"q": "vat"}},
        {"type": "server_tool_result", "tool_call_id": "s1", "status": "success", "output": ["hit"]},
    ]
    drive(agent([], AIMessage(blocks)))
    call = only_call(store)
    assert (call["tool"], call["observed"], call["arguments"], call["result"]) == (
        "web_search",
        "after",
        {"q": "vat"},
        ["hit"],
    )


def test_a_tool_that_overrides_invoke_is_observed_after(store):
    class Direct(BaseTool):
        name: str = "direct"
        description: str = "Skips callbacks."

        def _run(self): ...

        def invoke(self, call, config=None):
            return ToolMessage("did it", tool_call_id=call["id"])

    drive(agent([Direct()], asks(("direct", {}))))
    assert (only_call(store)["status"], only_call(store)["observed"]) == ("ok", "after")


@both_modes
@pytest.mark.parametrize(
    ("execute", "via", "observed"),
    [
        (lambda args: add.invoke(args), "langchain", None),
        (lambda args: add.func(**args), "langchain", "after"),
        (lambda args: record_tool(add.func)(**args), "decorator", None),
        (lambda args: record_tool(add.func, name="do_add")(**args), "decorator", None),
        (lambda args: in_a_plain_thread(add.invoke, args), "langchain", None),
        (lambda args: (graph_of(lambda _: {}).invoke(HELLO), add.func(**args)), "langchain", "after"),
    ],
)
def test_a_hand_written_tool_node_records_each_call_once(store, mode, execute, via, observed):
    def step(state):
        requests = state["messages"][-1].tool_calls
        return {
            "messages": [
                ToolMessage(str(execute(call["args"])), tool_call_id=call["id"]) for call in requests
            ]
        }

    drive(graph_of(step), mode, {"messages": [asks(SUM, SUM)]})
    assert [(call["status"], call["via"], call["observed"]) for call in calls(store)] == [
        ("ok", via, observed)
    ] * 2


def test_a_subgraph_and_old_history_add_no_calls(store):
    old = asks(SUM)
    history = [old, ToolMessage("3", tool_call_id=old.tool_calls[0]["id"]), asks(SUM)]
    drive(graph_of(graph_of(ToolNode([add]))), value={"messages": history})
    assert outline(store) == [("add", "ok")]


@pytest.mark.parametrize(("status", "recorded"), [("success", "ok"), ("error", "error")])
def test_a_command_has_the_status_of_its_message(store, status, recorded):
    @tool
    def update(call_id: Annotated[str, InjectedToolCallId]) -> Command:
        """Updates the state."""
        return Command(update={"messages": [ToolMessage("note", tool_call_id=call_id, status=status)]})

    drive(agent([update], asks(("update", {}))))
    assert outline(store) == [("update", recorded)]


def test_a_generator_that_an_agent_never_iterates_did_not_run(store):
    @tool
    def lazy():
        """Yields."""
        yield 1

    drive(agent([lazy], asks(("lazy", {}))))
    assert reasons(store) == [("lazy", "not_run", "never_iterated")]


def test_timeouts_are_cancellations_and_later_calls_are_not_their_children(store):
    started = asyncio.Event()

    @tool
    async def slow() -> None:
        """Waits."""
        started.set()
        await asyncio.Event().wait()

    class Slow(BaseRetriever):
        def _get_relevant_documents(self, query): ...

        async def _aget_relevant_documents(self, query):
            await slow.coroutine()

    async def main():
        for runnable, value in ((slow, {}), (Slow(), "q")):
            started.clear()
            task = asyncio.current_task()
            asyncio.ensure_future(started.wait()).add_done_callback(lambda _, task=task: task.cancel())
            with suppress(asyncio.CancelledError):
                await runnable.ainvoke(value)
            task.uncancel()
        await add.ainvoke(SUM[1])

    asyncio.run(main())
    assert [(call["status"], call["parent"]) for call in calls(store)] == [("cancelled", None)] * 2 + [
        ("ok", None)
    ]


def test_an_interrupted_tool_is_cancelled(store):
    @tool
    def stop() -> None:
        """Is interrupted."""
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stop.invoke({})
    assert outline(store) == [("stop", "cancelled")]


@both_modes
def test_calls_that_get_no_last_callback_are_closed(store, instrumented, mode):
    class Veto(BaseCallbackHandler):
        raise_error = True

        def on_tool_start(self, *_, **__):
            raise PermissionError

    @tool
    def fragile() -> None:
        """Its error handler fails too."""
        declining().func(1)

    fragile.handle_tool_error = lambda error: 1 / 0
    vetoed = add.model_copy(update={"callbacks": [Veto()]})
    # The chain makes ours an inherited handler, which comes before the tool's own.
    for runnable in (RunnableLambda(lambda _: SUM[1]) | vetoed, agent([fragile], asks(("fragile", {})))):
        with pytest.raises((PermissionError, ZeroDivisionError)):
            drive(runnable, mode, HELLO)
    assert [(call["tool"], call["status"]) for call in calls(store)] == [
        ("add", "not_run"),
        ("fragile", "error"),
    ]


def test_a_call_cancelled_while_another_handler_is_awaited_did_not_run(store):
    class Cancelling(AsyncCallbackHandler):
        async def on_tool_start(self, *_, **__):
            self.task.cancel()
            await asyncio.sleep(10)

    @tool
    async def act() -> None:
        """Acts."""

    async def main():
        handler = Cancelling()
        handler.task = asyncio.create_task(act.ainvoke({}, {"callbacks": [handler]}))
        await asyncio.wait([handler.task])

    asyncio.run(main())
    assert outline(store) == [("act", "not_run")]


def test_a_request_that_runs_in_a_nodes_own_thread_keeps_its_subject(store):
    def step(state):
        return {"messages": [in_a_plain_thread(add.invoke, state["messages"][-1].tool_calls[0])]}

    with context(subject="customer-812"):
        drive(graph_of(step), value={"messages": [asks(SUM)]})
    assert (only_call(store)["subject"], only_call(store)["observed"]) == ("customer-812", None)
