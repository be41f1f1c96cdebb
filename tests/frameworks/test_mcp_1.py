"""The adapter for servers on release 1 of the `mcp` SDK, which some agent frameworks still require."""

import asyncio

import pytest
from helpers import connected, rows
from mcp.server import FastMCP, Server
from mcp.shared.memory import create_connected_server_and_client_session
from mcp.types import TextContent

from arcaeon_instrument.testing import AdapterConformance


def ask(server, *requests):
    async def main():
        async with create_connected_server_and_client_session(server) as client:
            results = await asyncio.gather(*(client.call_tool(*request) for request in requests))
        return [result.content[0].text for result in results]

    return asyncio.run(main())


class TestMcpServer(AdapterConformance):
    via = "mcp-server"
    is_async = True
    lacks = ("approvals", "context", "runs")

    def run_tools(self, recorder, tools, requests):
        server = FastMCP("billing")
        for name, function in tools.items():
            server.add_tool(function, name=name)
        with connected(recorder):
            return ask(server, *requests)


def test_a_low_level_server_leaves_a_gap_and_a_warning(store, recording):
    server = Server("billing")

    @server.list_tools()
    async def list_tools():
        return []

    @server.call_tool()
    async def call_tool(name, arguments):
        return [TextContent(type="text", text="done")]

    with pytest.warns(UserWarning, match="low-level server.*policy is not being enforced"):
        assert ask(server, ("refund", {})) == ["done"]
    assert [row["op"] for row in rows(store)] == ["ledger.open", "gap"]
