"""A server of the official SDK, on a free port. It keeps its own log of what ran, and with which headers."""

import asyncio
import json
import socket
from pathlib import Path
from typing import Annotated

import uvicorn
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.server.streamable_http import EventMessage, EventStore
from pydantic import BaseModel


class Events(EventStore):
    def __init__(self):
        self.events = []

    async def store_event(self, stream_id, message):
        self.events.append((stream_id, message))
        return str(len(self.events) - 1)

    async def replay_events_after(self, last_event_id, send_callback):
        stream, _ = self.events[int(last_event_id)]
        for number in range(int(last_event_id) + 1, len(self.events)):
            stream_id, message = self.events[number]
            if stream_id == stream and message:
                await send_callback(EventMessage(message, str(number)))
        return stream


class Confirmation(BaseModel):
    confirm: bool


def log(**entry):
    with open("ran.jsonl", "a") as file:
        print(json.dumps(entry), file=file)


def shop():
    server = MCPServer("shop", log_level="CRITICAL")

    def ask():
        return Elicit("Really?", Confirmation)

    @server.tool()
    async def refund(order: str, ctx: Context) -> str:
        log(order=order, authorization=ctx.headers.get("authorization"))
        return f"refunded {order}"

    @server.tool()
    async def wipe(answer: Annotated[Confirmation, Resolve(ask)]) -> str:
        return f"confirmed: {answer.confirm}"

    @server.tool()
    async def drop_stream(ctx: Context) -> str:
        await ctx.close_sse_stream()
        return "after the drop"

    @server.tool()
    async def wait_for(name: str) -> str:
        log(order=name)
        while not Path(name).exists():
            await asyncio.sleep(0.01)
        return "waited"

    return server


APPS = {
    "/sse": shop().streamable_http_app(streamable_http_path="/sse"),
    "/json": shop().streamable_http_app(streamable_http_path="/json", json_response=True),
    "/resumable": shop().streamable_http_app(
        streamable_http_path="/resumable", event_store=Events(), retry_interval=10
    ),
}


async def main():
    async def app(scope, receive, send):
        await APPS[scope["path"]](scope, receive, send)

    sse, plain, resumable = (each.router.lifespan_context(each) for each in APPS.values())
    async with sse, plain, resumable:
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        await uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="critical")).serve([listener])


asyncio.run(main())
