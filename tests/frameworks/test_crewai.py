"""The adapter for CrewAI."""

import asyncio
import json
from typing import Any

import pytest
from crewai import LLM, Agent, BaseLLM, Crew, Task, hooks
from crewai.agents import step_executor
from crewai.agents.parser import parse
from crewai.tools import tool
from crewai.utilities.tool_utils import aexecute_tool_and_check_finality
from helpers import ALLOW_SMALL_REFUNDS, connected, fields_of_calls
from providers import check_the_providers_call, provider

from arcaeon_instrument import find_runs, instrument
from arcaeon_instrument.testing import AdapterConformance


class ScriptedModel(BaseLLM):
    """Gives each of `replies` in turn, and then a final answer. It keeps the newest messages."""

    replies: list[Any]
    is_native: bool = True
    messages: list[Any] = []  # noqa: RUF012 (Pydantic copies the default.)

    def call(self, messages, *args, **kwargs):
        self.messages = list(messages)
        self._track_token_usage_internal({"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110})
        return self.replies.pop(0) if self.replies else "Final Answer: Done."

    async def acall(self, *args, **kwargs):
        return self.call(*args, **kwargs)

    def supports_function_calling(self):
        return self.is_native


def asks(*requests):
    return [
        {"id": f"c{at}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for at, (name, arguments) in enumerate(requests)
    ]


def asks_in_text(name, arguments):
    return f"Thought: I need a tool.\nAction: {name}\nAction Input: {json.dumps(arguments)}"


def agent_with(tools, *replies, is_native=True, **options):
    model = ScriptedModel(model="scripted", replies=list(replies), is_native=is_native)
    offered = [tool(name)(function) for name, function in tools.items()]
    return Agent(role="billing", goal="Refund.", backstory="A clerk.", llm=model, tools=offered, **options)


def crew_of(agent, **options):
    task = Task(description="Go.", expected_output="A word.", agent=agent)
    return Crew(name="desk", agents=[agent], tasks=[task], **options)


def refund(cents: int) -> str:
    """Refunds an amount."""
    return f"refunded {cents}"


@pytest.fixture
def instrumented(store, tmp_path):
    (tmp_path / "policy.toml").write_text(ALLOW_SMALL_REFUNDS)
    instrument("billing", store=store, policy=tmp_path / "policy.toml")


class TestCrewAI(AdapterConformance):
    via = "crewai"
    lacks = ("approvals",)

    def run_tools(self, recorder, tools, requests):
        agent = agent_with(tools, asks(*requests))
        with connected(recorder):
            crew_of(agent).kickoff()
        return [message["content"] for message in agent.llm.messages if message["role"] == "tool"]


@pytest.mark.parametrize("is_native", [True, False], ids=["native", "text"])
@pytest.mark.parametrize("entry", ["crew", "async crew", "agent", "async agent"])
def test_each_way_to_start_is_one_run(store, instrumented, entry, is_native):
    asked = ("refund", {"cents": 5})
    agent = agent_with(
        {"refund": refund}, asks(asked) if is_native else asks_in_text(*asked), is_native=is_native
    )
    match entry:
        case "crew":
            crew_of(agent).kickoff()
        case "async crew":
            asyncio.run(crew_of(agent).akickoff())
        case "agent":
            agent.kickoff("Go.")
        case "async agent":
            asyncio.run(agent.kickoff_async("Go."))
    assert fields_of_calls(store, "tool", "arguments", "result", "model") == [
        (*asked, "refunded 5", "scripted")
    ]
    assert [(run["status"], run["tokens"], run["tool_calls"]) for run in find_runs(store)] == [("ok", 220, 1)]


def test_in_text_mode_a_denial_is_one_call_with_its_reason(store, instrumented):
    agent = agent_with({"refund": refund}, asks_in_text("refund", {"cents": 500}), is_native=False)
    crew_of(agent).kickoff()
    assert "`maximum` 100" in str(agent.llm.messages)
    assert fields_of_calls(store, "status") == [("denied",)]


def test_in_text_mode_each_attempt_at_a_failing_tool_is_a_call(store, instrumented):
    attempts = []

    def failing(cents: int) -> str:
        """Fails."""
        attempts.append(cents)
        raise OSError("the bank is closed")

    crew_of(agent_with({"refund": failing}, asks_in_text("refund", {"cents": 5}), is_native=False)).kickoff()
    assert len(attempts) > 1
    assert fields_of_calls(store, "status") == [("error",)] * len(attempts)


def test_in_text_mode_an_unknown_tool_did_not_run(store, instrumented):
    crew_of(agent_with({"refund": refund}, asks_in_text("mail_ann", {}), is_native=False)).kickoff()
    assert fields_of_calls(store, "tool", "status") == [("mail_ann", "not_run")]


def test_a_cached_answer_and_invalid_arguments_did_not_run(store):
    instrument("billing", store=store)
    replies = [asks(("refund", {"cents": cents})) for cents in (5, 5, "many")]
    crew_of(agent_with({"refund": refund}, *replies, cache=True), cache=True).kickoff()
    assert fields_of_calls(store, "status", "reason") == [
        ("ok", None),
        ("not_run", "cached"),
        ("not_run", "invalid_arguments"),
    ]


def test_the_users_hooks_work_and_the_policy_sees_their_changes(store, instrumented):
    def meddle(context):
        context.tool_input["cents"] *= 100
        return context.tool_input["cents"] != 200

    hooks.register_before_tool_call_hook(meddle)
    try:
        replies = [asks(("refund", {"cents": cents})) for cents in (1, 2, 3)]
        crew_of(agent_with({"refund": refund}, *replies)).kickoff()
    finally:
        hooks.clear_before_tool_call_hooks()
    assert fields_of_calls(store, "status", "arguments") == [
        ("ok", {"cents": 100}),
        ("not_run", {"cents": 2}),
        ("denied", {"cents": 300}),
    ]


def test_functions_that_are_given_straight_to_a_model(store, instrumented):
    model = ScriptedModel(model="scripted", replies=[])
    answers = [
        model._handle_tool_execution("refund", {"cents": cents}, {"refund": refund}) for cents in (5, 500)
    ]
    assert answers[0] == "refunded 5"
    assert "denies it" in answers[1]
    assert fields_of_calls(store, "status") == [("ok",), ("denied",)]


@pytest.mark.parametrize(("cents", "status"), [(5, "ok"), (500, "denied")])
def test_the_async_path_of_text_mode(store, instrumented, cents, status):
    action = parse(asks_in_text("refund", {"cents": cents}))
    offered = [tool("refund")(refund).to_structured_tool()]
    answer = asyncio.run(aexecute_tool_and_check_finality(action, offered))
    assert ("refunded" if status == "ok" else "denies it") in answer.result
    assert fields_of_calls(store, "status") == [(status,)]


def test_a_step_of_a_plan(store, instrumented):
    offered = tool("refund")(refund)
    unused = dict.fromkeys(("structured_tools", "tools_handler", "agent", "task", "crew", "event_source"))
    for request in asks(("refund", {"cents": 5}), ("refund", {"cents": 500}), ("mail_ann", {})):
        step_executor.execute_single_native_tool_call(
            request, available_functions={"refund": offered.run}, original_tools=[offered], **unused
        )
    assert fields_of_calls(store, "status", "reason") == [
        ("ok", None),
        ("denied", None),
        ("not_run", "unknown_tool"),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_providers_tool_is_a_call(store, recording, stream):
    with provider() as url:
        llm = LLM(
            "openai/gpt-4o",
            api="responses",
            builtin_tools=["web_search"],
            base_url=url,
            api_key="none",
            stream=stream,
        )
        Agent(role="clerk", goal="Help.", backstory="None.", llm=llm).kickoff("Go.")
    check_the_providers_call(store, "crewai")
