"""The adapter for smolagents."""

import inspect

import pytest
from anthropic import Anthropic
from helpers import calls, connected, fields_of_calls, outline_of_runs, rows
from openinference.instrumentation.smolagents import SmolagentsInstrumentor
from providers import check_the_providers_call, provider
from smolagents import ChatMessage, CodeAgent, Model, Tool, ToolCallingAgent, tool
from smolagents.local_python_executor import CodeOutput, PythonExecutor
from smolagents.memory import ActionStep
from smolagents.models import ChatMessageToolCall, ChatMessageToolCallFunction
from smolagents.monitoring import LogLevel, TokenUsage

from arcaeon_instrument import context
from arcaeon_instrument.testing import AdapterConformance

QUIET = {"verbosity_level": LogLevel.OFF}


class Scripted(Model):
    """Each reply is a list of requests, or code."""

    def __init__(self, *replies):
        super().__init__(model_id="m")
        self.replies = list(replies)

    def generate(self, messages, **options):
        reply = self.replies.pop(0) if self.replies else [("final_answer", {"answer": "Done."})]
        usage = TokenUsage(100, 10)
        if isinstance(reply, str):
            return ChatMessage("assistant", f"<code>{reply}</code>", token_usage=usage)
        requests = [
            ChatMessageToolCall(ChatMessageToolCallFunction(arguments, name), f"c{at}", "function")
            for at, (name, arguments) in enumerate(reply)
        ]
        return ChatMessage("assistant", tool_calls=requests, token_usage=usage)


def tool_of(name, function):
    """`@tool` needs a description of each argument, which the kit's functions do not have."""
    inputs = {
        each.name: {"type": "integer" if each.annotation is int else "string", "description": "A value."}
        | ({} if each.default is each.empty else {"nullable": True})
        for each in inspect.signature(function).parameters.values()
    }
    members = {"name": name, "description": "A tool.", "inputs": inputs, "output_type": "string"}
    return type("Offered", (Tool,), {**members, "forward": staticmethod(function)})()


class TestSmolagents(AdapterConformance):
    via = "smolagents"
    lacks = ("approvals",)

    def run_tools(self, recorder, tools, requests):
        offered = [tool_of(name, each) for name, each in tools.items()]
        agent = ToolCallingAgent(offered, Scripted(requests), **QUIET)
        with connected(recorder):
            agent.run("Go.")
        step = next(step for step in agent.memory.steps if isinstance(step, ActionStep))
        return [str(step.error)] if step.error else step.observations.splitlines()


def test_a_streamed_run_has_its_tokens(store, recording, refund):
    agent = ToolCallingAgent([tool(refund)], Scripted([("refund", {"cents": 5})]), **QUIET)
    list(agent.run("Go.", stream=True))
    assert fields_of_calls(store, "tool_call_id", "model") == [("c0", "m")]
    assert outline_of_runs(store) == [("ok", 1, 220)]


def test_a_code_agents_calls_keep_their_subject_and_run(store, recording, refund, refunded):
    agent = CodeAgent([tool(refund)], Scripted("refund(5)\nrefund(cents=500)", "final_answer(1)"), **QUIET)
    with context(subject="customer-812"):
        assert agent.run("Go.") == 1
    assert refunded == [5]
    assert "`maximum` 100" in str(agent.memory.steps[1].error)
    assert fields_of_calls(store, "arguments", "status", "subject") == [
        ({"cents": 5}, "ok", "customer-812"),
        ({"cents": 500}, "denied", "customer-812"),
    ]
    assert fields_of_calls(store, "model") == [("m",), ("m",)]
    assert outline_of_runs(store) == [("ok", 2, 220)]


def test_the_policy_sees_the_value_of_a_variable(store, recording, refund, refunded):
    agent = ToolCallingAgent([tool(refund)], Scripted([("refund", {"cents": "amount"})]), **QUIET)
    agent.run("Go.", additional_args={"amount": 500})
    assert refunded == []
    assert fields_of_calls(store, "arguments", "status") == [({"cents": 500}, "denied")]


def test_invalid_arguments_did_not_run(store, recording, refund):
    ToolCallingAgent([tool(refund)], Scripted([("refund", {})]), **QUIET).run("Go.")
    assert fields_of_calls(store, "status", "reason") == [("not_run", "invalid_arguments")]


def test_a_managed_agent_is_a_call_with_its_calls_inside(store, recording, refund):
    model = Scripted([("refund", {"cents": 5})])
    clerk = ToolCallingAgent([tool(refund)], model, name="clerk", description="Refunds.", **QUIET)
    ToolCallingAgent([], Scripted([("clerk", {"task": "Refund."})]), managed_agents=[clerk], **QUIET).run(
        "Go."
    )
    assert fields_of_calls(store, "tool", "parent") == [("clerk", None), ("refund", calls(store)[0]["call"])]
    assert outline_of_runs(store) == [("ok", 2, 440)]


def test_a_remote_executor_leaves_a_gap_and_a_warning(store, recording):
    class Elsewhere(PythonExecutor):
        def send_tools(self, tools):
            pass

        def send_variables(self, variables):
            pass

        def __call__(self, code):
            return CodeOutput(1, "", is_final_answer=True)

    with pytest.warns(UserWarning, match="policy is not being enforced"):
        CodeAgent([], Scripted("final_answer(1)"), executor=Elsewhere(), **QUIET).run("Go.")
    assert "gap" in [row["op"] for row in rows(store)]


def test_openinference_adds_no_call_and_no_run(store, recording_and_tracing, refund):
    recording_and_tracing(SmolagentsInstrumentor())
    ToolCallingAgent([tool(refund)], Scripted([("refund", {"cents": 5})]), **QUIET).run("Go.")
    CodeAgent([tool(refund)], Scripted("refund(6)", "final_answer(1)"), **QUIET).run("Go.")
    assert fields_of_calls(store, "via", "result") == [
        ("smolagents", "refunded 5"),
        ("smolagents", "refunded 6"),
    ]
    assert outline_of_runs(store) == [("ok", 1, 220)] * 2


def test_a_providers_tool_is_a_call(store, recording):
    class Claude(Model):
        def generate(self, messages, **options):
            asked = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Go."}]}
            reply = Anthropic(base_url=url, api_key="none").messages.create(**asked)
            return ChatMessage("assistant", reply.content[-1].text)

    with provider("<code>final_answer(1)</code>") as url:
        CodeAgent([], Claude(), verbosity_level=LogLevel.OFF).run("Go.")
    check_the_providers_call(store, "smolagents")
