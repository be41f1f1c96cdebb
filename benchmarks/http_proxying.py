"""The latency that the MCP proxy adds over HTTP, beside arcaeon's, and its memory with 200 open streams."""

import asyncio
import http.client
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

import aiohttp
from timing import interleaved, report

STREAMS = 200
HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}

_SERVER = """
import asyncio, json, socket
from aiohttp import web

async def answer(request):
    asked = await request.json()
    arguments = asked["params"]["arguments"]
    result = {"content": [{"type": "text", "text": arguments["text"]}]}
    reply = {"jsonrpc": "2.0", "id": asked["id"], "result": result}
    if "events" not in arguments:
        return web.json_response(reply)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    progress = {"jsonrpc": "2.0", "method": "notifications/progress", "params": {"message": "x" * 2000}}
    for _ in range(arguments["events"]):
        await response.write(f"data: {json.dumps(progress)}\\n\\n".encode())
        await asyncio.sleep(0.01)
    await response.write(f"data: {json.dumps(reply)}\\n\\n".encode())
    return response

app = web.Application()
app.router.add_post("/mcp", answer)
listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
web.run_app(app, sock=listener, print=None, backlog=1024)
"""
_ids = count()


def run(folder: Path) -> None:
    with ExitStack() as stack:

        def start(*arguments: str, durability: str = "disk") -> tuple[int, int]:
            """Start a server, and return its process id and its port."""
            process = subprocess.Popen(
                [sys.executable, *arguments],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | {"ARCAEON_DURABILITY": durability},
            )
            stack.enter_context(process)
            stack.callback(process.terminate)
            found = (re.search(rb"http://127.0.0.1:(\d+)", line) for line in process.stdout)
            return process.pid, int(next(filter(None, found))[1])

        upstream = start("-c", _SERVER)
        url = f"http://127.0.0.1:{upstream[1]}/mcp"
        ours = ["-m", "arcaeon_instrument", "proxy", "--upstream", url, "--port", "0", "--store"]
        servers = {
            "nothing": upstream,
            "arcaeon": start(
                "-m", "arcaeon", "proxy", "--ledger", str(folder / "seam"), "--http-forward", url
            ),
            "ours, disk": start(*ours, str(folder / "disk")),
            "ours, os": start(*ours, str(folder / "os"), durability="os"),
        }
        compare_latency({name: port for name, (_, port) in servers.items()})
        if sys.platform == "linux":
            asyncio.run(hold_streams(*servers["ours, disk"]))


def request(**arguments: object) -> bytes:
    params = {"name": "orders", "arguments": arguments}
    return json.dumps({"jsonrpc": "2.0", "id": next(_ids), "method": "tools/call", "params": params}).encode()


def compare_latency(ports: dict[str, int]) -> None:
    connections = {name: http.client.HTTPConnection("127.0.0.1", port) for name, port in ports.items()}

    def call(connection: http.client.HTTPConnection, arguments: dict[str, object], reuses: bool) -> None:
        connection.request("POST", "/mcp", request(**arguments), HEADERS)
        assert b"shipped" in connection.getresponse().read()
        if not reuses:
            connection.close()

    def disconnect() -> None:
        for connection in connections.values():  # A server may close one that waits long for its turn.
            connection.close()

    sentence = "Order 1042 shipped on 25 August. "
    # On a connection that is used again, arcaeon's short answers wait 40 ms for an acknowledgement.
    for label, arguments, reuses, repeats in (
        ("a sentence in JSON", {"text": sentence}, True, 8),
        ("a sentence in a stream", {"text": sentence, "events": 0}, True, 8),
        ("100 KB in JSON", {"text": sentence * 3000}, True, 5),
        ("a sentence, on a new connection", {"text": sentence}, False, 20),
    ):
        calls = {
            name: partial(call, connection, arguments, reuses) for name, connection in connections.items()
        }
        times = interleaved(calls, repeats, disconnect)
        added = {name: time - times["nothing"] for name, time in times.items() if name != "nothing"}
        print(f"  Added microseconds, {label}: " + " | ".join(f"{n} {t:,.0f}" for n, t in added.items()))
        ratio = added["ours, disk"] / added["arcaeon"]
        report("ours, disk / arcaeon", ratio, "at most 1", ratio <= 1)


async def hold_streams(process_id: int, port: int) -> None:
    """Keep the streams busy, and read the proxy's memory after a fifth of their events and near their end."""
    events = 250
    lines_read = 0
    megabytes: dict[str, float] = {}

    def memory() -> float:
        return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process_id}/status").read_text())[1]) / 1e3

    async def read_stream(client: aiohttp.ClientSession) -> None:
        nonlocal lines_read
        body = request(text="done", events=events)
        async with client.post(f"http://127.0.0.1:{port}/mcp", data=body, headers=HEADERS) as answer:
            async for chunk in answer.content.iter_any():
                lines_read += chunk.count(b"\n")
                share = lines_read / (2 * events * STREAMS)
                for moment in ("early", "late")[: (share > 0.2) + (share > 0.9)]:
                    megabytes[moment] = megabytes.get(moment) or memory()

    before = memory()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:
        await asyncio.gather(*(read_stream(client) for _ in range(STREAMS)))
    early, late = megabytes["early"], megabytes["late"]
    print(f"  Megabytes with {STREAMS} streams: before {before:.0f} | early {early:.0f} | late {late:.0f}")
    report("late / early", late / early, "at most 1.1", late / early <= 1.1)
