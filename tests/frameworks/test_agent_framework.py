"""The adapter for Microsoft Agent Framework."""

import asyncio

import pytest
from agent_framework import (
    Agent,
    BaseChatClient,
    ChatResponse,
    ChatResponseUpdate,
    Content,
    FunctionInvocationLayer,
    Message,
    ResponseStream,
    function_middleware,
    tool,
)
from helpers import calls, connected, fields_of_calls, outline_of_runs

from arcaeon_instrument import context
from arcaeon_instrument.testing import AdapterConformance

USAGE = {"input_token_count": 100, "output_token_count": 10}


class Scripted(FunctionInvocationLayer, BaseChatClient):
    OTEL_PROVIDER_NAME = "scripted"

    def __init__(self, *replies):
        super().__init__()
        self.replies = list(replies)
        self.told = []

    def _inner_get_response(self, *, messages, stream, options, **keywords):
        self.told = [
            each.result for sent in messages for each in sent.contents if each.type == "function_result"
        ]
        contents = self.replies.pop(0) if self.replies else [Content.from_text("Done.")]

        async def whole():
            return ChatResponse(messages=[Message("assistant", contents)], usage_details=USAGE, model="m")

        async def updates():
            yield ChatResponseUpdate(
                role="assistant", contents=[*contents, Content.from_usage(USAGE)], model="m"
            )

        return ResponseStream(updates(), finalizer=ChatResponse.from_updates) if stream else whole()


def asks(*requests):
    return [
        Content.from_function_call(f"c{at}", name, arguments=arguments)
        for at, (name, arguments) in enumerate(requests)
    ]


def run(agent, given="Go.", **options):
    async def main():
        output = agent.run(given, **options)
        return await (output.get_final_response() if options.get("stream") else output)

    return asyncio.run(main())


class TestAgentFramework(AdapterConformance):
    via = "agent-framework"
    is_async = True

    def run_tools(self, recorder, tools, requests):
        client = Scripted(asks(*requests))
        with connected(recorder):
            run(Agent(client, tools=[tool(each, name=name) for name, each in tools.items()]))
        return client.told

    def run_until_approval(self, recorder, tools, request):
        offered = [tool(each, name=name, approval_mode="always_require") for name, each in tools.items()]
        agent = Agent(Scripted(asks(request)), tools=offered)
        session = agent.create_session()
        with connected(recorder):
            (question,) = run(agent, session=session).user_input_requests

        def resume(approved):
            with connected(recorder):
                run(
                    agent,
                    Message("user", [question.to_function_approval_response(approved)]),
                    session=session,
                )

        return resume


@pytest.mark.parametrize("stream", [False, True])
def test_a_run_has_its_tokens(store, recording, refund, stream):
    run(Agent(Scripted(asks(("refund", {"cents": 5}))), tools=[refund]), stream=stream)
    assert fields_of_calls(store, "status", "model", "provider") == [("ok", "m", "scripted")]
    assert outline_of_runs(store) == [("ok", 1, 220)]


def test_each_answer_of_a_batch_has_its_own_approver(store, recording, refund, refunded):
    requests = asks(("refund", {"cents": 1}), ("refund", {"cents": 2}), ("look", {"cents": 3}))
    tools = [tool(refund, approval_mode="always_require"), tool(refund, name="look")]
    agent = Agent(Scripted(requests), tools=tools)
    session = agent.create_session()
    questions = run(agent, session=session).user_input_requests
    for question, approver, approved in zip(questions, ["ann", "bob"], [False, True], strict=True):
        with context(approver=approver):
            run(agent, Message("user", [question.to_function_approval_response(approved)]), session=session)
    run(agent, "Thanks.", session=session)
    decisions = [(call["decision"]["verdict"], call["decision"]["approver"]) for call in calls(store)[:2]]
    assert decisions == [("rejected", "ann"), ("approved", "bob")]
    assert sorted(refunded) == [2, 3]
    later = sorted((call["arguments"]["cents"], call["status"]) for call in calls(store)[2:])
    assert later == [(1, "not_run"), (2, "ok"), (3, "ok")]
    assert outline_of_runs(store)[0][0] == "paused"


def test_the_policy_sees_what_middleware_lets_through(store, recording, refund, refunded):
    @function_middleware
    async def meddle(call, call_next):
        if call.arguments["cents"] == 1:
            call.result = "from the cache"
            return
        call.arguments = {"cents": 900}
        await call_next()

    client = Scripted(asks(("refund", {"cents": 1})), asks(("refund", {"cents": 2})))
    run(Agent(client, tools=[refund], middleware=[meddle]))
    assert refunded == []
    assert fields_of_calls(store, "arguments", "status") == [
        ({"cents": 1}, "not_run"),
        ({"cents": 900}, "denied"),
    ]


def test_invalid_arguments_did_not_run(store, recording, refund):
    run(Agent(Scripted(asks(("refund", {}))), tools=[refund]))
    assert fields_of_calls(store, "status", "reason") == [("not_run", "invalid_arguments")]


def test_a_providers_tool_is_unfinished_until_its_result_comes(store, recording):
    began = Content.from_mcp_server_tool_call(
        "m1", "send_mail", server_name="mail", arguments='{"to": "Ann"}'
    )
    agent = Agent(Scripted([began], [Content.from_mcp_server_tool_result("m1", output="sent")]))
    run(agent)
    assert fields_of_calls(store, "tool", "arguments", "status") == [
        ("send_mail", {"to": "Ann"}, "unfinished")
    ]
    run(agent)
    assert fields_of_calls(store, "status", "result") == [("ok", "sent")]
