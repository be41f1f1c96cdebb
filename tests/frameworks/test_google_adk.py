"""The adapter for Google's Agent Development Kit."""

import asyncio
from contextlib import aclosing
from typing import Any

import pytest
from google.adk import Agent, Workflow
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.adk.tools import AgentTool, FunctionTool, LongRunningFunctionTool, ToolContext
from google.genai import types
from helpers import (
    ALLOW_SMALL_REFUNDS,
    calls,
    check_a_cancellation,
    connected,
    fields_of_calls,
)

from arcaeon_instrument import context, find_runs, instrument
from arcaeon_instrument.testing import AdapterConformance


class ScriptedModel(BaseLlm):
    """Sends `parts` in its first reply, and a final text in each later one."""

    model: str = "scripted"
    parts: list[Any]
    grounding: Any = None

    async def generate_content_async(self, llm_request, stream=False):
        parts, self.parts = self.parts or [types.Part(text="Done.")], []
        yield LlmResponse(
            content=types.Content(role="model", parts=parts),
            model_version=self.model,
            grounding_metadata=self.grounding,
            usage_metadata={
                "prompt_token_count": 100,
                "candidates_token_count": 10,
                "total_token_count": 110,
            },
        )


def asks(*requests):
    return [types.Part.from_function_call(name=name, args=arguments) for name, arguments in requests]


def agent_that_sends(parts, tools, name="billing", **options):
    return Agent(name=name, model=ScriptedModel(parts=parts), tools=tools, **options)


def runner_of(agent):
    runner = InMemoryRunner(node=agent) if isinstance(agent, Workflow) else InMemoryRunner(agent)
    runner.auto_create_session = True
    return runner


def send(runner, *parts):
    message = types.Content(role="user", parts=list(parts) or [types.Part(text="Go.")])
    return list(runner.run(user_id="ann", session_id="chat-1", new_message=message))


def tool_named(name, function, **options):
    function.__name__ = name
    return FunctionTool(function, **options)


def refund(cents: int) -> str:
    """Refunds an amount."""
    return f"refunded {cents}"


class TestGoogleADK(AdapterConformance):
    via = "google-adk"
    is_async = True

    def run_tools(self, recorder, tools, requests):
        agent = agent_that_sends(asks(*requests), [tool_named(*each) for each in tools.items()])
        with connected(recorder):
            return [
                told.response for event in send(runner_of(agent)) for told in event.get_function_responses()
            ]

    def run_until_approval(self, recorder, tools, request):
        offered = [tool_named(*each, require_confirmation=True) for each in tools.items()]
        runner = runner_of(agent_that_sends(asks(request), offered))
        with connected(recorder):
            *_, question = (asked for event in send(runner) for asked in event.get_function_calls())

        def resume(approved):
            answer = types.FunctionResponse(
                id=question.id, name=question.name, response={"confirmed": approved}
            )
            with connected(recorder):
                send(runner, types.Part(function_response=answer))

        return resume


@pytest.fixture
def instrumented(store):
    instrument("billing", store=store)


def test_calls_that_fail_or_never_reach_the_tool(store, instrumented):
    def charge(tool_context: ToolContext) -> dict:
        """Reports a failure."""
        return {"error": "declined"}

    def answer_small_refunds(tool, args, tool_context):
        return {"result": "Too small."} if args.get("cents") == 1 else None

    requests = asks(("refund", {"cents": 1}), ("refund", {}), ("charge", {}))
    send(runner_of(agent_that_sends(requests, [refund, charge], before_tool_callback=answer_small_refunds)))
    assert sorted(fields_of_calls(store, "tool", "status", "reason", "conversation")) == [
        ("charge", "error", None, "chat-1"),
        ("refund", "not_run", "answered", "chat-1"),
        ("refund", "not_run", "invalid_arguments", "chat-1"),
    ]


def test_an_agent_that_is_a_tool_joins_the_run(store, instrumented):
    clerk = agent_that_sends(asks(("refund", {"cents": 5})), [refund], name="clerk")
    send(runner_of(agent_that_sends(asks(("clerk", {"request": "Refund."})), [AgentTool(clerk)])))
    (outer, _, _), (_, tool, parent) = fields_of_calls(store, "call", "tool", "parent")
    assert (tool, parent) == ("refund", outer)
    assert [(run["agent"], run["tokens"], run["tool_calls"]) for run in find_runs(store)] == [
        ("billing", 440, 2)
    ]


def test_a_caller_that_stops_reading_at_the_answer(store, instrumented):
    async def ask():
        runner = runner_of(agent_that_sends([], []))
        message = types.Content(role="user", parts=[types.Part(text="Go.")])
        async with aclosing(runner.run_async(user_id="ann", session_id="s", new_message=message)) as events:
            await anext(events)

    asyncio.run(ask())
    assert [(run["status"], run["tokens"]) for run in find_runs(store)] == [("ok", 110)]


def test_a_cached_reply_has_no_tokens(store, instrumented):
    def from_cache(callback_context, llm_request):
        usage = {"prompt_token_count": 100, "candidates_token_count": 10}
        return LlmResponse(content=types.Content(parts=[types.Part(text="Done.")]), usage_metadata=usage)

    send(runner_of(agent_that_sends([], [], before_model_callback=from_cache)))
    assert [run["tokens"] or 0 for run in find_runs(store)] == [0]


def test_tools_that_google_runs(store, instrumented):
    parts = [
        types.Part.from_executable_code(code="1 / 0", language="PYTHON"),
        types.Part.from_code_execution_result(outcome="OUTCOME_FAILED", output="division by zero"),
        types.Part(text="Done."),
    ]
    model = ScriptedModel(parts=parts, grounding=types.GroundingMetadata(web_search_queries=["fees"]))
    send(runner_of(Agent(name="billing", model=model)))
    assert fields_of_calls(store, "tool", "arguments", "status") == [
        ("code_execution", {"code": "1 / 0", "language": "PYTHON"}, "error"),
        ("google_search", {"queries": ["fees"]}, "ok"),
    ]


@pytest.mark.parametrize(("cents", "status"), [(5, "ok"), (500, "denied")])
def test_a_tool_that_is_a_node_of_a_workflow(store, tmp_path, cents, status):
    def choose() -> dict:
        return {"cents": cents}

    (tmp_path / "policy.toml").write_text(ALLOW_SMALL_REFUNDS)
    instrument("billing", store=store, policy=tmp_path / "policy.toml")
    events = send(runner_of(Workflow(name="desk", edges=[("START", choose, FunctionTool(refund))])))
    assert ("refunded" in str(events[-1].output)) == (status == "ok")
    assert fields_of_calls(store, "tool", "via", "status") == [("refund", "google-adk", status)]


def test_a_cancelled_run(store, instrumented):
    check_a_cancellation(
        store,
        lambda wait: runner_of(agent_that_sends(asks(("ok_wait", {})), [wait])).run_debug("Go.", quiet=True),
    )


def test_the_run_that_answers_a_long_running_tool_keeps_its_tenant(store, instrumented):
    def ask_manager() -> dict:
        """Opens a ticket."""
        return {"status": "pending"}

    agent = agent_that_sends(asks(("ask_manager", {})), [LongRunningFunctionTool(ask_manager), refund])
    runner = runner_of(agent)
    with context(namespace="tenant-a", subject="customer-812"):
        (asked,) = (asked for event in send(runner) for asked in event.get_function_calls())
    agent.model.parts = asks(("refund", {"cents": 5}))
    answer = types.FunctionResponse(id=asked.id, name=asked.name, response={"status": "approved"})
    with context(approver="manager"):
        send(runner, types.Part(function_response=answer))
    assert fields_of_calls(store, "tool", "namespace", "subject") == [
        ("ask_manager", "tenant-a", "customer-812"),
        ("refund", "tenant-a", "customer-812"),
    ]


@pytest.mark.parametrize("is_confirmed", [True, False], ids=["confirmed", "long-running"])
def test_two_tenants_may_have_the_same_session_and_request_id(store, instrumented, is_confirmed):
    def ask_manager() -> None:
        """Opens a ticket."""

    tools = [FunctionTool(refund, require_confirmation=is_confirmed), LongRunningFunctionTool(ask_manager)]
    waiting = {}
    for tenant in ("tenant-a", "tenant-b"):
        (part,) = asks(("refund", {"cents": 5}) if is_confirmed else ("ask_manager", {}))
        part.function_call.id = "call_0"
        runner = runner_of(agent_that_sends([part], tools))
        with context(namespace=tenant):
            waiting[tenant] = (
                runner,
                [asked for event in send(runner) for asked in event.get_function_calls()][-1],
            )
    runner, question = waiting["tenant-a"]
    runner.agent.model.parts = [] if is_confirmed else asks(("refund", {"cents": 5}))
    answer = types.FunctionResponse(id=question.id, name=question.name, response={"confirmed": True})
    send(runner, types.Part(function_response=answer))
    assert fields_of_calls(store, "namespace", "status") == [
        ("tenant-a", "paused"),
        ("tenant-b", "paused"),
        ("tenant-a", "ok"),
    ]
    assert [run["namespace"] for run in find_runs(store)] == ["tenant-a", "tenant-b", "tenant-a"]


@pytest.mark.parametrize(("at_once", "status"), [(None, "paused"), ({"status": "pending"}, "ok")])
def test_the_later_answers_of_long_running_tools_are_recorded(store, instrumented, at_once, status):
    def ask_manager(ticket: int) -> dict | None:
        """Opens a ticket."""
        return at_once

    requests = asks(("ask_manager", {"ticket": 1}), ("ask_manager", {"ticket": 2}))
    agent = agent_that_sends(requests, [LongRunningFunctionTool(ask_manager), refund])
    runner = runner_of(agent)
    with context(namespace="tenant-a"):
        asked = [each for event in send(runner) for each in event.get_function_calls()]
    for progress, approver in (("begun", None), ("done", "manager")):
        agent.model.parts = asks(("refund", {"cents": 5})) if approver else []
        answers = [
            types.FunctionResponse(id=each.id, name=each.name, response={progress: each.args["ticket"]})
            for each in asked
        ]
        with context(approver=approver):
            send(runner, *(types.Part(function_response=each) for each in answers))
    *tickets, later = calls(store)
    assert [(each["status"], each["decision"]["approver"]) for each in tickets] == [(status, "manager")] * 2
    assert all(each["decision"]["response"] == {"done": each["arguments"]["ticket"]} for each in tickets)
    assert (later["tool"], later["approver"], later["decision"]) == ("refund", None, None)
