"""The adapter for LlamaIndex."""

import asyncio
from contextlib import suppress

import pytest
from helpers import calls, connected, fields_of_calls, outline_of_runs, stored_bytes
from llama_index.core.agent.workflow import AgentWorkflow, FunctionAgent, ToolCallResult
from llama_index.core.base.llms.types import ChatMessage, ChatResponse, ToolCallBlock
from llama_index.core.llms.mock import MockFunctionCallingLLM
from llama_index.core.memory import ChatMemoryBuffer
from llama_index.core.program.function_program import FunctionCallingProgram
from llama_index.core.query_engine import CustomQueryEngine
from llama_index.core.tools import (
    AsyncBaseTool,
    BaseTool,
    FunctionTool,
    QueryEngineTool,
    ToolMetadata,
    ToolOutput,
    adapt_to_async_tool,
    calling,
)
from llama_index.core.workflow import Context, HumanResponseEvent, InputRequiredEvent
from providers import check_the_providers_call, provider
from pydantic import BaseModel

from arcaeon_instrument import DeniedError, context, find_runs, record_tool
from arcaeon_instrument.testing import AdapterConformance


def model(requests):
    class Scripted(MockFunctionCallingLLM):
        def chat(self, messages, **options):
            blocks = [
                ToolCallBlock(tool_call_id=f"c{at}", tool_name=name, tool_kwargs=arguments)
                for at, (name, arguments) in enumerate(requests)
            ]
            is_done = messages[-1].role == "tool"
            reply = ChatMessage("Done." if is_done else blocks, role="assistant")
            return ChatResponse(message=reply, raw={"usage": {"prompt_tokens": 100, "completion_tokens": 10}})

    return Scripted()


def agent_of(tools, requests, **options):
    return FunctionAgent(tools=tools, llm=model(requests), streaming=False, **options)


def run(workflow):
    """Return what the model was told, in the order of its requests."""

    async def main():
        handler = workflow.run("Go.")
        events = [event async for event in handler.stream_events() if isinstance(event, ToolCallResult)]
        await handler
        return [each.tool_output.content for each in sorted(events, key=lambda each: each.tool_id)]

    return asyncio.run(main())


class TestLlamaIndex(AdapterConformance):
    via = "llama-index"
    is_async = True
    lacks = ("approvals",)  # Only a tool can ask a person, so it also runs after a "no".

    def run_tools(self, recorder, tools, requests):
        offered = [FunctionTool.from_defaults(async_fn=each, name=name) for name, each in tools.items()]
        with connected(recorder):
            return run(agent_of(offered, requests))


@pytest.mark.parametrize("is_workflow", [False, True])
def test_a_run_has_its_tokens(store, recording, refund, refunded, is_workflow):
    agent = agent_of([refund], [("refund", {"cents": 5}), ("refund", {"cents": 500})])
    run(AgentWorkflow([agent]) if is_workflow else agent)
    assert refunded == [5]
    assert sorted(fields_of_calls(store, "tool_call_id", "status")) == [("c0", "ok"), ("c1", "denied")]
    assert all(call["host_run_id"] for call in calls(store))
    assert outline_of_runs(store) == [("ok", 2, 220)]


@pytest.mark.partly("approvals")
@pytest.mark.parametrize("is_restored", [False, True])
def test_waiting_for_a_person_is_a_pause_and_an_answer(store, recording, is_restored, recwarn):
    async def refund(ctx: Context, cents: int) -> str:
        answer = await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(prefix="Refund?"))
        return f"they said {answer.response}"

    agent = agent_of([refund], [("refund", {"cents": 5})])

    async def main():
        with context(subject="customer-812", namespace="tenant-a"):
            handler = agent.run("Go.")
        async for event in handler.stream_events():
            if isinstance(event, InputRequiredEvent):
                break
        if is_restored:
            saved = handler.ctx.to_dict()
            await handler.cancel_run()
            handler = agent.run(ctx=Context.from_dict(agent, saved))
            await handler.ctx.store.set("memory", ChatMemoryBuffer.from_defaults())  # It was not saved.
        with context(approver="manager"):
            handler.ctx.send_event(HumanResponseEvent(response="yes"))
        await handler

    asyncio.run(main())
    assert not [each for each in recwarn if "queue" in str(each.message)]
    assert outline_of_runs(store)[-1] == (("ok", 1, 110) if is_restored else ("ok", 2, 220))
    paused, resumed = calls(store, subject="customer-812")
    assert (paused["status"], paused["arguments"]) == ("paused", {"cents": 5})
    assert "Refund?" in str(paused["result"])
    assert (paused["decision"]["verdict"], paused["decision"]["approver"]) == ("approved", "manager")
    assert "yes" in str(paused["decision"]["response"])
    assert (resumed["status"], resumed["resumes"], resumed["result"]) == (
        "ok",
        paused["call"],
        "they said yes",
    )
    assert {run["namespace"] for run in find_runs(store)} == {"tenant-a"}


def test_predict_and_call_is_recorded_and_stopped(store, recording, refund, refunded):
    llm = model([("refund", {"cents": 5}), ("refund", {"cents": 500})])
    reply = llm.predict_and_call([FunctionTool.from_defaults(refund)], "Go.", allow_parallel_tool_calls=True)
    assert refunded == [5]
    assert "`maximum` 100" in str(reply)
    assert fields_of_calls(store, "status") == [("ok",), ("denied",)]


def test_a_direct_call_has_named_arguments_and_no_preset_ones(store, recording):
    def pay(cents: int, login: str) -> str:
        return f"paid as {login}"

    tool = FunctionTool.from_defaults(pay, partial_params={"login": "vault-77-b"})
    tool(5)
    with pytest.raises(DeniedError):
        tool(500)
    assert fields_of_calls(store, "arguments", "status") == [({"cents": 5}, "ok"), ({"cents": 500}, "denied")]
    assert b"vault-77" not in stored_bytes(store)


def test_structured_output_is_no_call(store, recording):
    class Invoice(BaseModel):
        cents: int

    llm = model([("Invoice", {"cents": 500})])
    program = FunctionCallingProgram.from_defaults(Invoice, prompt_template_str="Go.", llm=llm)
    assert program() == Invoice(cents=500)
    assert b"Invoice" not in stored_bytes(store)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_providers_tool_is_a_call(store, recording, refund, streaming):
    from llama_index.llms.openai import OpenAIResponses  # The other tests are spared this slow import.

    with provider() as url:
        llm = OpenAIResponses("gpt-4o", api_base=url, api_key="none", built_in_tools=[{"type": "web_search"}])
        run(FunctionAgent(tools=[refund], llm=llm, streaming=streaming))
    check_the_providers_call(store, "llama-index")


def own_tools(sent):
    """Return a tool of each kind that an application may define."""

    class Plain(BaseTool):
        metadata = ToolMetadata("Refunds.", "refund", Amount)

        def __call__(self, cents):
            sent.append(cents)
            return ToolOutput(content="sent", tool_name="refund", raw_input={}, raw_output="sent")

    class Sending:
        @record_tool
        def call(self, cents):
            sent.append(cents)
            return ToolOutput(content="sent", tool_name="refund", raw_input={}, raw_output="sent")

    class Mixed(Sending, AsyncBaseTool):
        metadata = Plain.metadata

        async def acall(self, cents):
            return await asyncio.get_running_loop().run_in_executor(None, self.call, cents)

    class Derived(Mixed):
        def call(self, cents):
            return super().call(cents)

    return {"plain": Plain(), "mixed": Mixed(), "derived": Derived()}


class Amount(BaseModel):
    cents: int


@pytest.mark.parametrize("kind", ["plain", "mixed", "derived"])
@pytest.mark.parametrize("how", ["directly", "async", "selected"])
def test_any_kind_of_tool_is_one_call_and_can_be_stopped(store, recording, kind, how):
    sent = []
    tool = own_tools(sent)[kind]
    use = {
        "directly": tool,
        "async": lambda cents: asyncio.run(adapt_to_async_tool(tool).acall(cents)),
        "selected": lambda cents: asyncio.run(calling.acall_tool(tool, {"cents": cents})),
    }[how]
    use(5)
    with suppress(DeniedError):
        use(500)
    assert sent == [5]
    assert fields_of_calls(store, "tool", "arguments", "status") == [
        ("refund", {"cents": 5}, "ok"),
        ("refund", {"cents": 500}, "denied"),
    ]


def test_a_class_from_before_instrument_is_recorded_until_uninstrument(store, recorder):
    class Engine(CustomQueryEngine):
        def custom_query(self, query_str):
            return "30 days"

    tool = QueryEngineTool.from_defaults(Engine(), name="rules")
    plain = own_tools([])["plain"]
    original = vars(type(plain))["__call__"]
    with connected(recorder):
        tool("refunds")
        plain(5)
        run(agent_of([tool], [("rules", {"input": "returns"})]))
    tool("unrecorded")
    assert vars(type(plain))["__call__"] is original
    assert fields_of_calls(store, "arguments") == [
        ({"input": "refunds"},),
        ({"cents": 5},),
        ({"input": "returns"},),
    ]


def test_a_tool_that_calls_itself_makes_a_new_call(store, recording):
    def halve(cents: int) -> str:
        return str(tool(cents // 2)) if cents > 1 else "done"

    class Halving(BaseTool):
        metadata = ToolMetadata("Halves.", "halve", Amount)

        def __call__(self, cents):
            return self(cents // 2) if cents > 1 else "done"

    tool = FunctionTool.from_defaults(halve)
    run(agent_of([tool], [("halve", {"cents": 2})]))
    Halving()(2)
    assert fields_of_calls(store, "arguments", "status") == [({"cents": 2}, "ok"), ({"cents": 1}, "ok")] * 2
