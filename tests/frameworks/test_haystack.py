"""The adapter for Haystack."""

import asyncio

import pytest
from haystack import Pipeline, component
from haystack.components.agents import Agent
from haystack.components.generators.chat import OpenAIResponsesChatGenerator
from haystack.dataclasses import ChatMessage, ToolCall
from haystack.hooks.human_in_the_loop import (
    AlwaysAskPolicy,
    BlockingConfirmationStrategy,
    ConfirmationHook,
    ConfirmationUIResult,
    NeverAskPolicy,
)
from haystack.tools import create_tool_from_function
from haystack.utils import Secret
from helpers import calls, connected, fields_of_calls, outline_of_runs, stored_bytes
from providers import check_the_providers_call, provider

from arcaeon_instrument import context
from arcaeon_instrument.testing import AdapterConformance

GO = [ChatMessage.from_user("Go.")]


@component
class Scripted:
    def __init__(self, *requests):
        self.requests = requests

    @component.output_types(replies=list[ChatMessage])
    def run(self, messages: list[ChatMessage], tools=None, streaming_callback=None):
        about = {"model": "m", "usage": {"prompt_tokens": 100, "completion_tokens": 10}}
        if len(messages) > 1:
            return {"replies": [ChatMessage.from_assistant("Done.", meta=about)]}
        asked = [ToolCall(name, arguments, f"c{at}") for at, (name, arguments) in enumerate(self.requests)]
        return {"replies": [ChatMessage.from_assistant(tool_calls=asked, meta=about)]}

    @component.output_types(replies=list[ChatMessage])
    async def run_async(self, messages: list[ChatMessage], tools=None, streaming_callback=None):
        return self.run(messages)


def agent_of(function, *requests, **options):
    return Agent(chat_generator=Scripted(*requests), tools=[create_tool_from_function(function)], **options)


class TestHaystack(AdapterConformance):
    via = "haystack"
    lacks = ("approvals",)  # It asks without returning, so nobody can resume it in another `context()`.

    def run_tools(self, recorder, tools, requests):
        offered = [create_tool_from_function(each, name=name) for name, each in tools.items()]
        agent = Agent(chat_generator=Scripted(*requests), tools=offered)
        with connected(recorder):
            output = asyncio.run(agent.run_async(GO)) if self.is_async else agent.run(GO)
        return [told.result for message in output["messages"] for told in message.tool_call_results]


class TestHaystackAsync(TestHaystack):
    is_async = True


def test_an_agent_in_a_pipeline_is_a_run_with_its_tokens(store, recording, refund):
    pipeline = Pipeline()
    pipeline.add_component("agent", agent_of(refund, ("refund", {"cents": 5})))
    pipeline.run({"agent": {"messages": GO}})
    assert fields_of_calls(store, "status", "model") == [("ok", "m")]
    assert outline_of_runs(store) == [("ok", 1, 220)]


def test_a_sync_tool_is_one_call_however_it_is_invoked(store, recording, refund):
    tool = create_tool_from_function(refund)
    asyncio.run(agent_of(refund, ("refund", {"cents": 1})).run_async(GO))
    tool.invoke(cents=2)
    asyncio.run(tool.invoke_async(cents=3))
    assert fields_of_calls(store, "result") == [("refunded 1",), ("refunded 2",), ("refunded 3",)]


def test_values_from_the_agents_state_are_not_stored(store, recording):
    def pay(cents: int, login: str) -> str:
        """Pays."""
        raise ValueError(f"{login} may not pay")

    tool = create_tool_from_function(pay, inputs_from_state={"login": "login"})
    model = Scripted(("pay", {"cents": 5}))
    Agent(chat_generator=model, tools=[tool], state_schema={"login": {"type": str}}).run(
        GO, login="vault-77-b"
    )
    assert fields_of_calls(store, "arguments", "status") == [({"cents": 5}, "error")]
    assert b"vault-77" not in stored_bytes(store)


class Person:
    def __init__(self, action):
        self.action = action

    def get_user_confirmation(self, tool_name, tool_description, tool_params):
        return ConfirmationUIResult(self.action, new_tool_params={"cents": 3})


def run_with_confirmation(refund, policy, action):
    strategy = BlockingConfirmationStrategy(confirmation_policy=policy, confirmation_ui=Person(action))
    hooks = {"before_tool": [ConfirmationHook(confirmation_strategies={"refund": strategy})]}
    with context(approver="manager"):
        agent_of(refund, ("refund", {"cents": 5}), hooks=hooks).run(GO)


@pytest.mark.partly("approvals")
@pytest.mark.parametrize(
    ("action", "verdict", "sent"),
    [("confirm", "approved", [5]), ("modify", "edited", [3]), ("reject", "rejected", [])],
)
def test_a_confirmation_is_a_pause_and_a_decision(store, recording, refund, refunded, action, verdict, sent):
    run_with_confirmation(refund, AlwaysAskPolicy(), action)
    paused, resumed = calls(store)
    assert refunded == sent
    assert (paused["decision"]["verdict"], paused["decision"]["approver"]) == (verdict, "manager")
    assert (resumed["resumes"], resumed["status"]) == (paused["call"], "ok" if sent else "not_run")


def test_there_is_no_decision_if_nobody_was_asked(store, recording, refund):
    run_with_confirmation(refund, NeverAskPolicy(), "reject")
    assert fields_of_calls(store, "status", "decision") == [("ok", None)]


@pytest.mark.parametrize("is_in_an_agent", [True, False])
def test_a_providers_tool_is_a_call(store, recording, refund, is_in_an_agent):
    with provider() as url:
        model = OpenAIResponsesChatGenerator(model="m", api_base_url=url, api_key=Secret.from_token("none"))
        (
            Agent(chat_generator=model, tools=[create_tool_from_function(refund)])
            if is_in_an_agent
            else model
        ).run(GO)
    check_the_providers_call(store, "haystack", is_in_a_run=is_in_an_agent)
