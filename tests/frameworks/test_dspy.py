"""The adapter for DSPy."""

import asyncio
import json
from contextlib import contextmanager
from itertools import cycle

import dspy
import pytest
from helpers import connected, fields_of_calls, outline_of_runs, respond, web_server
from openinference.instrumentation.dspy import DSPyInstrumentor
from providers import check_the_providers_call, provider

from arcaeon_instrument import DeniedError
from arcaeon_instrument.testing import AdapterConformance


@contextmanager
def scripted_model(*requests, cache=False):
    """Serve a model on loopback, because DSPy's own dummy model reports no tokens."""
    turns = cycle([requests, [("submit", {"answer": "Done."})]])

    def answer(request):
        request.rfile.read(int(request.headers["Content-Length"]))
        asked = [
            {"id": f"c{at}", "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
            for at, (name, given) in enumerate(next(turns))
        ]
        message = {"role": "assistant", "content": "I will.", "tool_calls": asked}
        choice = {"index": 0, "finish_reason": "tool_calls", "message": message}
        usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
        whole = {"id": "r", "created": 1, "model": "m", "choices": [choice], "usage": usage}
        respond(request, json.dumps(whole).encode(), headers={"Content-Type": "application/json"})

    with web_server(answer) as url:
        model = dspy.LM("openai/m", api_base=url, api_key="none", model_type="chat", cache=cache)
        with dspy.context(lm=model):
            yield


class TestDspy(AdapterConformance):
    via = "dspy"
    lacks = ("approvals", "parallel")

    def run_tools(self, recorder, tools, requests):
        agent = dspy.ReAct("task -> answer", [dspy.Tool(each, name=name) for name, each in tools.items()])
        with connected(recorder), scripted_model(*requests):
            turn = agent(task="Go.").history.messages[0]
        return [each.value for each in turn["tool_calls"].tool_call_results.tool_call_results]


def test_a_cached_reply_has_no_tokens(store, recording, refund, refunded):
    agent = dspy.ReAct("task -> answer", [refund])
    with scripted_model(("refund", {"cents": 5}), cache=True):
        asyncio.run(agent.acall(task="Go."))
        asyncio.run(agent.acall(task="Go."))
    assert refunded == [5, 5]
    assert fields_of_calls(store, "status", "model", "provider") == [("ok", "m", "openai")] * 2
    assert outline_of_runs(store) == [("ok", 1, 220), ("ok", 1, 0)]


@pytest.mark.parametrize("offered", ["by its variable", "as a function", "as a tool", "in a list"])
def test_a_request_that_the_application_executes_is_one_call(store, recording, refund, refunded, offered):
    functions = {
        "as a function": {"refund": refund},
        "as a tool": {"refund": dspy.Tool(refund)},
        "in a list": [dspy.Tool(refund)],
    }.get(offered)
    assert dspy.ToolCalls.ToolCall(name="refund", args={"cents": 5}).execute(functions) == "refunded 5"
    with pytest.raises(DeniedError):
        dspy.ToolCalls.ToolCall(name="refund", args={"cents": 500}).execute(functions)
    assert refunded == [5]
    assert fields_of_calls(store, "status") == [("ok",), ("denied",)]


def test_openinference_adds_no_call_and_no_run(store, recording_and_tracing, refund):
    recording_and_tracing(DSPyInstrumentor())
    with scripted_model(("refund", {"cents": 5})):
        dspy.ReAct("task -> answer", [refund])(task="Go.")
    assert fields_of_calls(store, "via", "result") == [("dspy", "refunded 5")]
    assert outline_of_runs(store) == [("ok", 1, 220)]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("model", "tool"),
    [("anthropic/m", "web_search"), ("openai/m", "web_search"), ("gemini/m", "code_execution")],
)
def test_a_providers_tool_is_a_call_and_a_cached_reply_is_none(store, recording, model, tool, is_async):
    with provider() as url:
        kind = "responses" if model == "openai/m" else "chat"
        lm = dspy.LM(model, model_type=kind, api_base=url, api_key="none")
        for _ in range(2):
            assert "Done." in str(asyncio.run(lm.acall(url)) if is_async else lm(url))
    check_the_providers_call(store, "dspy", tool, is_in_a_run=False)
