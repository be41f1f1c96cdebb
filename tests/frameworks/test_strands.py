"""The adapter for Strands Agents."""

import json

import boto3
import pytest
from helpers import (
    ALLOW_SMALL_REFUNDS,
    check_a_cancellation,
    connected,
    fields_of_calls,
)
from providers import FOUND, QUERY, check_the_providers_call, provider
from strands import Agent, ToolContext, tool
from strands.hooks import AfterToolCallEvent, BeforeToolCallEvent
from strands.models import Model
from strands.models.openai_responses import OpenAIResponsesModel
from strands.tools.executors import SequentialToolExecutor
from strands.vended_interventions.hitl import HumanInTheLoop

from arcaeon_instrument import context, find_runs, instrument
from arcaeon_instrument.testing import AdapterConformance


class ScriptedModel(Model):
    """Makes `requests` in its first reply, and gives a final text in each later one."""

    structured_output = update_config = None

    def __init__(self, requests):
        self.requests = requests

    def get_config(self):
        return {"model_id": "scripted"}

    async def stream(self, *args, **kwargs):
        requests, self.requests = self.requests, []
        yield {"messageStart": {"role": "assistant"}}
        for at, (name, arguments) in enumerate(requests):
            yield {"contentBlockStart": {"start": {"toolUse": {"name": name, "toolUseId": f"c{at}"}}}}
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": json.dumps(arguments)}}}}
            yield {"contentBlockStop": {}}
        if not requests:
            yield {"contentBlockDelta": {"delta": {"text": "Done."}}}
            yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "tool_use" if requests else "end_turn"}}
        usage = {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110}
        yield {"metadata": {"usage": usage, "metrics": {"latencyMs": 1}}}


def agent_that_asks(requests, tools, **options):
    return Agent(ScriptedModel(requests), tools=tools, name="billing", callback_handler=None, **options)


def answer(agent, paused, response):
    return agent([{"interruptResponse": {"interruptId": paused.interrupts[0].id, "response": response}}])


@tool
def refund(cents: int) -> str:
    """Refunds an amount."""
    return f"refunded {cents}"


class TestStrands(AdapterConformance):
    via = "strands"
    is_async = True

    def run_tools(self, recorder, tools, requests):
        agent = agent_that_asks(requests, [tool(function, name=name) for name, function in tools.items()])
        with connected(recorder):
            agent("Go.")
        return [block["toolResult"]["content"] for block in agent.messages[2]["content"]]

    def run_until_approval(self, recorder, tools, request):
        offered = [tool(function, name=name) for name, function in tools.items()]
        agent = agent_that_asks([request], offered, interventions=[HumanInTheLoop()])
        with connected(recorder):
            paused = agent("Go.")

        def resume(approved):
            with connected(recorder):
                answer(agent, paused, "yes" if approved else "no")

        return resume


@pytest.fixture
def instrumented(store):
    instrument("billing", store=store)


def test_an_agent_from_before_instrument_with_hooks_of_its_own(store, tmp_path):
    def meddle(event: BeforeToolCallEvent):
        event.tool_use["input"]["cents"] *= 100
        event.cancel_tool = event.tool_use["input"]["cents"] == 200

    requests = [("refund", {"cents": cents}) for cents in (1, 2, 3)]
    agent = agent_that_asks(requests, [refund], tool_executor=SequentialToolExecutor())
    agent.add_hook(meddle)
    (tmp_path / "policy.toml").write_text(ALLOW_SMALL_REFUNDS)
    instrument("billing", store=store, policy=tmp_path / "policy.toml")
    agent("Go.", invocation_state={"arcaeon_subject": "customer-812"})
    assert fields_of_calls(store, "status", "arguments", "model", subject="customer-812") == [
        ("ok", {"cents": 100}, "scripted"),
        ("not_run", {"cents": 200}, "scripted"),
        ("denied", {"cents": 300}, "scripted"),
    ]


def test_a_retry_is_another_call_and_invalid_arguments_did_not_run(store, instrumented):
    retries = [False, True]

    def retry_once(event: AfterToolCallEvent):
        event.retry = retries.pop()

    agent = agent_that_asks([("refund", {"cents": "many"})], [refund])
    agent.add_hook(retry_once)
    agent("Go.")
    assert fields_of_calls(store, "status", "reason") == [("not_run", "invalid_arguments")] * 2


def test_a_tool_that_asks_a_question(store, instrumented):
    @tool(context=True)
    async def survey(tool_context: ToolContext):
        """Asks the customer."""
        yield "asking"
        yield tool_context.interrupt("colour", reason="Which colour?")

    agent = agent_that_asks([("survey", {})], [survey])
    answer(agent, agent("Go."), "green")
    paused, resumed = fields_of_calls(store, "call", "decision", "status", "result", "resumes")
    assert (paused[1]["verdict"], paused[1]["response"], paused[2]) == ("answered", "green", "paused")
    assert resumed[2:] == ("ok", "green", paused[0])
    assert [run["status"] for run in find_runs(store)] == ["paused", "ok"]


def test_a_direct_call(store, instrumented):
    agent = agent_that_asks([], [refund])
    agent.tool.refund(cents=5)
    assert fields_of_calls(store, "via", "arguments", "result") == [("strands", {"cents": 5}, "refunded 5")]


def test_a_cancelled_run(store, instrumented):
    check_a_cancellation(
        store, lambda wait: agent_that_asks([("ok_wait", {})], [tool(wait)]).invoke_async("Go.")
    )


def test_an_agent_that_is_restored_from_a_snapshot_keeps_its_tenant(store, instrumented):
    first = agent_that_asks([("refund", {"cents": 5})], [refund], interventions=[HumanInTheLoop()])
    with context(namespace="tenant-a"):
        paused = first("Go.")
    second = agent_that_asks([], [refund], interventions=[HumanInTheLoop()])
    second.load_snapshot(first.take_snapshot(preset="session"))
    with context(approver="manager"):
        answer(second, paused, "yes")
    assert fields_of_calls(store, "namespace", "status") == [("tenant-a", "paused"), ("tenant-a", "ok")]
    assert [run["namespace"] for run in find_runs(store)] == ["tenant-a", "tenant-a"]


def test_a_providers_tool_is_a_call(store, recording):
    with provider() as url:
        Agent(
            OpenAIResponsesModel({"base_url": url, "api_key": "none"}, model_id="m"), callback_handler=None
        )("Go.")
    check_the_providers_call(store, "strands")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_tool_that_bedrock_runs_for_a_tool_is_a_call(store, recording, streaming):
    @tool
    def research() -> str:
        """Asks another model."""
        session = boto3.Session("none", "none", region_name="us-east-1")
        client = session.client("bedrock-runtime", endpoint_url=url)
        asked = {"modelId": "m", "messages": [{"role": "user", "content": [{"text": "Go."}]}]}
        return str(list(client.converse_stream(**asked)["stream"]) if streaming else client.converse(**asked))

    with provider() as url:
        agent = Agent(OpenAIResponsesModel(model_id="m"), tools=[research], callback_handler=None)
        agent.tool.research()
    assert fields_of_calls(store, "tool", "arguments", "status") == [
        ("research", {}, "ok"),
        ("nova_grounding", QUERY, "ok"),
    ]
    assert all(FOUND in str(result) for result in fields_of_calls(store, "result"))
