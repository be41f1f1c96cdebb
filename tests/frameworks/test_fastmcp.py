"""The adapter for FastMCP servers."""

import asyncio

import pytest
from fastmcp import Client, FastMCP
from fastmcp.exceptions import ToolError
from fastmcp.server.middleware import Middleware
from helpers import connected, fields_of_calls

from arcaeon_instrument import context as ledger_context
from arcaeon_instrument import record_tool
from arcaeon_instrument.testing import AdapterConformance


def ask(server, *requests):
    async def main():
        async with Client(server) as client:
            asked = (client.call_tool(*request, raise_on_error=False) for request in requests)
            return [result.content[0].text for result in await asyncio.gather(*asked)]

    return asyncio.run(main())


class TestFastMcp(AdapterConformance):
    via = "mcp-server"
    is_async = True
    lacks = ("approvals", "context", "runs")  # A client's `context()` stays in the client's process.

    def run_tools(self, recorder, tools, requests):
        server = FastMCP("billing")
        for name, function in tools.items():
            server.tool(function, name=name)
        with connected(recorder):
            return ask(server, *requests)


@pytest.mark.partly("context")
def test_the_servers_middleware_runs_first(store, recording, refund, refunded):
    class Identify(Middleware):
        async def on_call_tool(self, context, call_next):
            if context.message.arguments["cents"] == 7:
                raise ToolError("not today")
            with ledger_context(subject="customer-812"):
                return await call_next(context)

    server = FastMCP("billing", tools=[refund], middleware=[Identify()])
    for cents in (5, 7, 5.5):
        ask(server, ("refund", {"cents": cents}))
    assert refunded == [5]
    assert fields_of_calls(store, "tool", "subject", "status", "reason") == [
        ("refund", "customer-812", "ok", None),
        ("refund", None, "not_run", "refused"),
        ("refund", "customer-812", "not_run", "invalid_arguments"),
    ]


def test_a_mounted_tool_is_one_call_under_the_clients_name(store, recording, refund):
    middle = FastMCP("middle")
    middle.mount(FastMCP("inner", tools=[record_tool(refund)]), namespace="billing")
    server = FastMCP("outer")
    server.mount(middle, namespace="eu")
    assert ask(server, ("eu_billing_refund", {"cents": 5})) == ["refunded 5"]
    assert fields_of_calls(store, "tool", "status") == [("eu_billing_refund", "ok")]


def test_a_direct_call_is_recorded(store, recording, refund):
    asyncio.run(FastMCP("billing", tools=[refund]).call_tool("refund", {"cents": 5}))
    assert fields_of_calls(store, "status", "result") == [("ok", "refunded 5")]


def test_an_agents_call_of_a_server_in_its_own_process_is_one_call(store, recording, refund):
    async def main():
        call = recording.call("refund", {"cents": 5}, via="agent")
        async with Client(FastMCP("billing", tools=[refund])) as client, call:
            call.result = (await client.call_tool("refund", {"cents": 5})).data

    asyncio.run(main())
    assert fields_of_calls(store, "via", "status") == [("agent", "ok")]


@pytest.mark.parametrize("is_mounted", [False, True])
def test_a_tools_auth_check_runs_as_often_as_without_the_adapter(recorder, refund, is_mounted):
    checks = []
    server = FastMCP("billing")
    server.tool(refund, auth=lambda asking: checks.append(asking) or True)
    if is_mounted:
        server, inner = FastMCP("outer"), server
        server.mount(inner)
    ask(server, ("refund", {"cents": 5}))
    without = len(checks)
    with connected(recorder):
        assert ask(server, ("refund", {"cents": 5})) == ["refunded 5"]
    assert len(checks) == 2 * without > 0
