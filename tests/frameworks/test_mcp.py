"""The adapter for servers on the `mcp` SDK."""

import asyncio
from typing import Annotated

import pytest
from helpers import calls, connected, fields_of_calls
from mcp import Client
from mcp.server import MCPServer, Server
from mcp.server.mcpserver import Elicit, Resolve
from mcp.types import CallToolResult, ElicitResult, InputRequiredResult, ListToolsResult, TextContent
from pydantic import BaseModel

from arcaeon_instrument import context
from arcaeon_instrument.testing import AdapterConformance


def ask(server, *requests):
    async def main():
        async with Client(server) as client:
            results = await asyncio.gather(*(client.call_tool(*request) for request in requests))
        return [result.content[0].text for result in results]

    return asyncio.run(main())


class TestMcpServer(AdapterConformance):
    via = "mcp-server"
    is_async = True
    lacks = ("approvals", "context", "runs")  # A client's `context()` stays in the client's process.

    def run_tools(self, recorder, tools, requests):
        server = MCPServer("billing")
        for name, function in tools.items():
            server.add_tool(function, name=name)
        with connected(recorder):
            return ask(server, *requests)


def low_level_server(call_tool):
    async def list_tools(request, params):
        return ListToolsResult(tools=[])

    return Server("billing", on_call_tool=call_tool, on_list_tools=list_tools)


def test_a_low_level_server_is_recorded_and_stopped(store, recording, refund, refunded):
    async def call_tool(request, params):
        return CallToolResult(content=[TextContent(text=refund(**params.arguments))])

    server = low_level_server(call_tool)
    assert ask(server, ("refund", {"cents": 5})) == ["refunded 5"]
    assert "`maximum` 100" in ask(server, ("refund", {"cents": 500}))[0]
    assert refunded == [5]
    assert fields_of_calls(store, "tool", "status", "result") == [
        ("refund", "ok", "refunded 5"),
        ("refund", "denied", None),
    ]


def test_a_handler_that_passes_the_request_on_adds_no_call(store, recording, refund):
    inner = MCPServer("inner")
    inner.add_tool(refund)

    async def call_tool(request, params):
        return await inner.call_tool(params.name, params.arguments)

    ask(low_level_server(call_tool), ("refund", {"cents": 5}))
    assert fields_of_calls(store, "status", "result") == [("ok", "refunded 5")]


@pytest.mark.partly("approvals")
def test_a_question_for_the_client_is_a_pause(store, recording):
    async def call_tool(request, params):
        if params.request_state is None:
            return InputRequiredResult(request_state="asked")
        return CallToolResult(content=[TextContent(text="done")])

    assert ask(low_level_server(call_tool), ("refund", {})) == ["done"]
    # Another client's request could have the same state, so nothing links these two.
    assert fields_of_calls(store, "status", "resumes") == [("paused", None), ("ok", None)]


class Confirmation(BaseModel):
    approve: bool


def confirm() -> Elicit[Confirmation]:
    return Elicit("Refund?", Confirmation)


@pytest.mark.partly("approvals")
@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize(
    ("action", "approve", "verdict"),
    [("accept", True, "approved"), ("accept", False, "rejected"), ("decline", None, "rejected")],
)
def test_the_clients_answer_is_a_decision(store, recording, mode, action, approve, verdict):
    def refund(answer: Annotated[Confirmation, Resolve(confirm)]) -> str:
        return "done"

    async def identify(request, call_next):
        with context(approver="manager"):
            return await call_next(request)

    async def person(request, question):
        return ElicitResult(action=action, content=None if approve is None else {"approve": approve})

    async def main():
        server = MCPServer("billing", middleware=[identify])
        server.add_tool(refund)
        async with Client(server, elicitation_callback=person, mode=mode) as client:
            await client.call_tool("refund", {})

    # In the older protocol, a client in this process has a span, which sees the call before the server does.
    with context(approver="manager" if mode == "legacy" else None):
        asyncio.run(main())
    asked, *resumed = calls(store)
    assert (asked["decision"]["verdict"], asked["decision"]["approver"]) == (verdict, "manager")
    assert [call["resumes"] for call in resumed] == ([] if mode == "legacy" else [asked["call"]])


@pytest.mark.partly("context")
@pytest.mark.parametrize(("cents", "status"), [(5, "ok"), (5.5, "not_run")])
def test_the_servers_middleware_runs_first(store, recording, refund, cents, status):
    async def identify(request, call_next):
        with context(subject="customer-812"):
            return await call_next(request)

    server = MCPServer("billing", middleware=[identify])
    server.add_tool(refund)
    ask(server, ("refund", {"cents": cents}))
    assert fields_of_calls(store, "subject", "status") == [("customer-812", status)]
