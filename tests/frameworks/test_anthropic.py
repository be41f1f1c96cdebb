"""The adapter for the tool runners of the `anthropic` package."""

import asyncio
import json

import anthropic
import httpx2
import pytest
from anthropic.lib.tools import ToolError, _beta_session_runner
from anthropic.lib.tools._toolsets._runnable import BetaRunnableToolset
from helpers import connected, fields_of_calls, outline_of_runs

from arcaeon_instrument.testing import AdapterConformance

DONE = [{"type": "text", "text": "Done."}]


class Scripted:
    """The Messages API. Each reply is a list of blocks."""

    def __init__(self, *replies):
        self.replies = list(replies)
        self.told = []

    def __call__(self, request):
        body = json.loads(request.content)
        if body["messages"] and isinstance(last := body["messages"][-1]["content"], list):
            self.told = [block.get("content") for block in last]
        blocks = self.replies.pop(0) if self.replies else DONE
        stop = {"tool_use": "tool_use", "server_tool_use": "pause_turn"}.get(blocks[-1]["type"], "end_turn")
        usage = {"input_tokens": 60, "cache_read_input_tokens": 40, "output_tokens": 10}
        message = {"id": "r", "type": "message", "role": "assistant", "model": "m", "usage": usage}
        if not body.get("stream"):
            return httpx2.Response(200, json={**message, "content": blocks, "stop_reason": stop})
        events = [{"type": "message_start", "message": {**message, "content": []}}]
        for at, block in enumerate(blocks):
            events.append({"type": "content_block_start", "index": at, "content_block": block})
            events.append({"type": "content_block_stop", "index": at})
        events.append({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage})
        events.append({"type": "message_stop"})
        text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        return httpx2.Response(200, text=text, headers={"Content-Type": "text/event-stream"})


def asks(*requests):
    return [
        {"type": "tool_use", "id": f"c{at}", "name": name, "input": arguments}
        for at, (name, arguments) in enumerate(requests)
    ]


def runner_of(model, tools, is_async=False, **options):
    kind, http = (
        (anthropic.AsyncAnthropic, httpx2.AsyncClient) if is_async else (anthropic.Anthropic, httpx2.Client)
    )
    http_client = http(transport=httpx2.MockTransport(model))
    client = kind(api_key="none", base_url="http://127.0.0.1", http_client=http_client)
    messages = [{"role": "user", "content": "Go."}]
    return client.beta.messages.tool_runner(
        model="m", max_tokens=99, messages=messages, tools=tools, **options
    )


class TestAnthropic(AdapterConformance):
    via = "anthropic"
    lacks = ("approvals", "parallel")

    def run_tools(self, recorder, tools, requests):
        model = Scripted(asks(*requests))
        decorate = anthropic.beta_async_tool if self.is_async else anthropic.beta_tool
        offered = [decorate(each, name=name) for name, each in tools.items()]
        with connected(recorder):
            done = runner_of(model, offered, self.is_async).until_done()
            if self.is_async:
                asyncio.run(done)
        return model.told


class TestAnthropicAsync(TestAnthropic):
    is_async = True


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"stream": True, "run_tools_eagerly": True}])
def test_a_run_has_its_tokens(store, recording, refund, refunded, options):
    model = Scripted(asks(("refund", {"cents": 5}), ("refund", {"cents": 500})))
    runner_of(model, [anthropic.beta_tool(refund)], **options).until_done()
    assert refunded == [5]
    assert fields_of_calls(store, "status", "provider") == [("ok", "anthropic"), ("denied", "anthropic")]
    assert outline_of_runs(store) == [("ok", 2, 220)]


def test_tools_that_the_application_runs_between_steps_are_in_the_run(store, recording, refund):
    runner = runner_of(Scripted(asks(("refund", {"cents": 5}))), [anthropic.beta_tool(refund)])
    for _ in runner:
        runner.generate_tool_call_response()
    assert fields_of_calls(store, "status", "model") == [("ok", "m")]
    assert outline_of_runs(store) == [("ok", 1, 220)]


def test_a_providers_tool_ends_with_its_result_in_a_later_reply(store, recording, refund):
    began = [
        {"type": "server_tool_use", "id": f"s{at}", "name": "web_search", "input": {"query": "x"}}
        for at in range(3)
    ]
    failure = {"type": "web_search_tool_result_error", "error_code": "unavailable"}
    ended = [
        {"type": "web_search_tool_result", "tool_use_id": "s0", "content": []},
        {"type": "web_search_tool_result", "tool_use_id": "s1", "content": failure},
    ]
    runner_of(Scripted(began, [*ended, *DONE]), [anthropic.beta_tool(refund)]).until_done()
    assert fields_of_calls(store, "tool", "status") == [
        ("web_search", status) for status in ("ok", "error", "unfinished")
    ]


def test_the_session_runners_tools_are_recorded_and_stopped(store, recording, refund, refunded):
    tool = anthropic.beta_tool(refund)
    asyncio.run(_beta_session_runner.run_runnable_tool(tool, {"cents": 5}))
    with pytest.raises(ToolError, match="`maximum` 100"):
        asyncio.run(_beta_session_runner.run_runnable_tool(tool, {"cents": 500}))
    assert refunded == [5]
    assert fields_of_calls(store, "status") == [("ok",), ("denied",)]


def test_a_toolsets_members_are_recorded_and_stopped(store, recording, refund, refunded):
    class Browser(BetaRunnableToolset):
        toolset_name = "browser"

        def to_dict(self):
            return {"type": "browser_toolset_20260801"}

        def call(self, context, name, input):
            return refund(**input)

    requests = asks(*[("click", {"cents": cents}) for cents in (5, 500, 6)])
    model = Scripted([{**block, "toolset_name": "browser"} for block in requests])
    runner_of(model, [Browser()]).until_done()
    assert refunded == [5]
    assert "`maximum` 100" in str(model.told[1])
    assert fields_of_calls(store, "tool", "status") == [
        ("click", each) for each in ("ok", "denied", "not_run")
    ]
