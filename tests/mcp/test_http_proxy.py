"""These tests run `proxy --upstream` as a real process, before the SDK's server or a scripted one."""

import asyncio
import gzip
import http.client
import json
import os
import random
import socket
import subprocess
import sys
import threading
import uuid
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from helpers import calls, cli, command, eventually, respond, stored_bytes, verdict, web_server
from mcp import Client
from mcp.types import ElicitResult

from arcaeon_instrument._internal.servers.exchange import EventParser
from arcaeon_instrument._internal.servers.keys import add_key
from arcaeon_instrument._internal.store.opening import open_store

ERAS = {"auto": "2026-07-28", "legacy": "2025-11-25"}
TOKEN = "upstream-7f3a9c1e5b"
ACCEPT = {"Accept": "application/json, text/event-stream"}


@contextmanager
def proxy_to(url, store, *options, flag="--upstream"):
    arguments = ["-m", "arcaeon_instrument", "proxy", flag, url, *options]
    arguments += [] if "--listen" in options else ["--port", "0", "--store", str(store)]
    environment = os.environ | ({"ARCAEON_UPSTREAM_TOKEN": TOKEN} if flag == "--upstream" else {})
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, env=environment) as process:
        try:
            base = process.stdout.readline().decode().split()[-1]
            yield SimpleNamespace(process=process, base=base, url=base + httpx.URL(url).path, store=store)
        finally:
            process.terminate()


def call(name, request_id=1, /, **arguments):
    params = {"name": name, "arguments": arguments}
    return {"jsonrpc": "2.0", "id": request_id, "method": "tools/call", "params": params}


def post(url, message=None, headers=None, **options):
    return httpx.post(
        url, json=message, headers=ACCEPT | (headers or {}), trust_env=False, timeout=60, **options
    )


def newest(store):
    return calls(store)[-1]


# The official SDK on both sides


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    (folder / "ran.jsonl").touch()
    script = Path(__file__).with_name("http_server.py")
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, cwd=folder, text=True) as server:

        def ran():
            return [json.loads(line) for line in (folder / "ran.jsonl").read_text().splitlines()]

        yield SimpleNamespace(url=server.stdout.readline().strip(), folder=folder, ran=ran)
        server.kill()


@pytest.fixture(scope="module")
def resumable(shop):
    with proxy_to(f"{shop.url}/resumable", shop.folder / "store") as proxy:
        yield proxy


def session(url, mode, work, **options):
    async def run():
        async with Client(url, mode=mode, **options) as client:
            assert client.protocol_version == ERAS[mode]
            return await work(client)

    return run()


def assert_each_call_is_recorded_once(shop, store, path, clients, calls_each):
    batch = uuid.uuid4().hex[:8]

    async def one_client(url, number):
        async def work(client):
            for step in range(calls_each):
                order = f"{batch}-{number}-{step}"
                answer = await client.call_tool("refund", {"order": order})
                assert answer.content[0].text == f"refunded {order}"

        await session(url, list(ERAS)[number % 2], work)

    async def all_clients(url):
        await asyncio.gather(*(one_client(url, number) for number in range(clients)))

    with proxy_to(shop.url + path, store) as proxy:
        asyncio.run(all_clients(proxy.url))
    ran = [entry for entry in shop.ran() if entry["order"].startswith(batch)]
    recorded = [(each["arguments"]["order"], each["result"], each["reason"]) for each in calls(store)]
    assert len(ran) == clients * calls_each
    assert sorted(recorded) == sorted((each["order"], f"refunded {each['order']}", None) for each in ran)
    assert {entry["authorization"] for entry in ran} == {f"Bearer {TOKEN}"}
    assert verdict(store, require=["complete"])


@pytest.mark.parametrize("path", ["/sse", "/json"])
def test_clients_of_both_eras_at_once(shop, store, path):
    assert_each_call_is_recorded_once(shop, store, path, clients=6, calls_each=5)


@pytest.mark.extended
def test_fifty_clients_make_five_thousand_calls(shop, store):
    assert_each_call_is_recorded_once(shop, store, "/sse", clients=50, calls_each=100)


@pytest.mark.parametrize("mode", ERAS)
def test_a_persons_answer_is_a_decision(resumable, mode):
    async def person(context, question):
        return ElicitResult(action="accept", content={"confirm": True})

    work = session(
        resumable.url, mode, lambda client: client.call_tool("wipe", {}), elicitation_callback=person
    )
    assert asyncio.run(work).content[0].text == "confirmed: True"
    last = newest(resumable.store)
    assert (last["tool"], last["status"], last["decision"]["verdict"]) == ("wipe", "ok", "approved")


def test_a_result_that_comes_on_a_resumed_stream(resumable):
    answer = asyncio.run(session(resumable.url, "legacy", lambda client: client.call_tool("drop_stream", {})))
    assert answer.content[0].text == "after the drop"
    assert [each["result"] for each in calls(resumable.store, tool="drop_stream")] == ["after the drop"]


@pytest.mark.parametrize(("mode", "status"), [("auto", "cancelled"), ("legacy", "ok")])
def test_a_client_that_vanishes_in_mid_call(shop, resumable, mode, status):
    name = f"vanished-{mode}"
    message = call("wait_for", 7, name=name)
    headers = ACCEPT | {
        "MCP-Protocol-Version": ERAS[mode],
        "Mcp-Method": "tools/call",
        "Mcp-Name": "wait_for",
    }
    if mode == "auto":
        meta = {"protocolVersion": ERAS[mode], "clientCapabilities": {}}
        message["params"]["_meta"] = {f"io.modelcontextprotocol/{key}": value for key, value in meta.items()}
    else:
        hello = {
            "protocolVersion": ERAS[mode],
            "capabilities": {},
            "clientInfo": {"name": "a", "version": "1"},
        }
        opened = post(resumable.url, {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": hello})
        headers["Mcp-Session-Id"] = opened.headers["Mcp-Session-Id"]
        post(resumable.url, {"jsonrpc": "2.0", "method": "notifications/initialized"}, headers=headers)
    url = httpx.URL(resumable.url)
    connection = http.client.HTTPConnection(url.host, url.port)
    connection.request("POST", url.path, json.dumps(message), headers | {"Content-Type": "application/json"})
    eventually(lambda: {"order": name} in shop.ran())
    connection.close()
    if mode == "legacy":
        (shop.folder / name).touch()
    eventually(lambda: newest(resumable.store)["status"] != "unfinished")
    assert newest(resumable.store)["status"] == status


def test_killing_the_proxy_in_mid_call_leaves_the_call_unfinished(shop, store):
    async def kill_when_it_runs(proxy):
        work = session(proxy.url, "auto", lambda client: client.call_tool("wait_for", {"name": "killed"}))
        task = asyncio.create_task(work)
        await asyncio.to_thread(eventually, lambda: {"order": "killed"} in shop.ran())
        proxy.process.kill()
        await asyncio.gather(task, return_exceptions=True)

    with proxy_to(f"{shop.url}/sse", store) as proxy:
        asyncio.run(kill_when_it_runs(proxy))
    assert [(each["tool"], each["status"]) for each in calls(store)] == [("wait_for", "unfinished")]
    assert verdict(store)


# A scripted upstream, which does what each call's arguments say


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    received = []
    may_go_on = threading.Event()

    def answer(request):
        body = request.rfile.read(int(request.headers["Content-Length"] or 0))
        received.append(SimpleNamespace(headers=request.headers, body=body, path=request.path))
        asked = json.loads(body)["params"]["arguments"] if body else {"stream": [REPLAYED]}
        if "stream" not in asked:
            text = f"you are {request.headers['Authorization']}"
            reply = {"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": text}]}}
            reply = asked.get("body", json.dumps(reply)).encode()
            respond(request, reply, asked.get("status", 200), asked.get("headers"))
            return
        request.send_response(200)
        request.send_header("Content-Type", "text/event-stream")
        request.send_header("X-Accel-Buffering", "no")
        request.end_headers()
        for piece in asked["stream"]:
            if piece is None:
                may_go_on.wait(60)
            else:
                request.wfile.write(piece.encode())

    store = tmp_path_factory.mktemp("scripted") / "store"
    policy = store.with_name("policy.toml")
    policy.write_text('version = "1"\n[[allow]]\nprincipals = "*"\ntools = "echo"')
    with web_server(answer) as url, proxy_to(f"{url}/mcp?v=1", store, "--policy", policy) as proxy:
        yield SimpleNamespace(**vars(proxy), upstream=url, received=received, may_go_on=may_go_on)


REPLAYED = 'id: e2\ndata: {"jsonrpc": "2.0", "id": 1,\ndata: "result": {"structuredContent": 5}}\n\n'


def test_a_key_decides_namespace_and_principal_and_no_credential_is_stored(scripted):
    key = add_key(open_store(scripted.store), "billing", "agent://7")
    headers = {"Authorization": f"Bearer {key}", "Cookie": "a=b", "Mcp-Param-Pin": "pin-31337"}
    answer = post(scripted.url, call("echo", note=f"see {key}"), headers)
    sent = scripted.received[-1]
    assert TOKEN in answer.text
    assert (sent.path, sent.headers["Cookie"], sent.headers["Mcp-Param-Pin"]) == (
        "/mcp?v=1",
        None,
        "pin-31337",
    )
    (recorded,) = calls(scripted.store, namespace="billing")
    assert recorded["authority"]["principal"] == "agent://7"
    assert recorded["result"].startswith("you are Bearer [masked")
    for secret in (TOKEN, key, "pin-31337"):
        assert secret.encode() not in stored_bytes(scripted.store)


def test_the_body_is_judged_and_not_the_headers(scripted):
    before = len(scripted.received)
    answer = post(scripted.url, call("wipe"), {"Mcp-Method": "ping", "Mcp-Name": "echo"})
    assert (answer.status_code, answer.json()["result"]["isError"]) == (200, True)
    assert (newest(scripted.store)["tool"], newest(scripted.store)["status"]) == ("wipe", "denied")
    assert len(scripted.received) == before


PLAIN = json.dumps(call("echo"))


@pytest.mark.parametrize(
    ("status", "body", "headers"),
    [
        (400, PLAIN.encode("utf-16"), {}),
        (400, PLAIN.replace("method", "Method").encode(), {}),
        (400, b"", {}),
        (401, PLAIN.encode(), {"Authorization": "Bearer ark_00000000_" + "0" * 48}),
        (403, PLAIN.encode(), {"Origin": "https://pages.example"}),
        (403, PLAIN.encode(), {"Origin": "null"}),
        (415, gzip.compress(PLAIN.encode()), {"Content-Encoding": "gzip"}),
        (415, PLAIN.encode(), {"Content-Type": "text/plain"}),
        (421, PLAIN.encode(), {"Host": "localhost.pages.example"}),
    ],
    ids=lambda value: value if type(value) is int else "",
)
def test_a_refused_request_does_not_reach_the_upstream(scripted, status, body, headers):
    before = len(scripted.received)
    answer = post(scripted.url, content=body, headers={"Content-Type": "application/json", **headers})
    assert (answer.status_code, len(scripted.received)) == (status, before)
    assert answer.json()["error"]["message"]


def test_the_upstream_gets_the_bytes_but_not_the_clients_charset_or_path(scripted):
    body = json.dumps(call("echo"), indent=1).replace("\n", "\r\n").encode()
    post(f"{scripted.url}?admin=1", content=body, headers={"Content-Type": "application/json; charset=utf-7"})
    sent = scripted.received[-1]
    assert (sent.body, sent.headers["Content-Type"], sent.path) == (body, "application/json", "/mcp?v=1")
    assert post(f"{scripted.base}/admin", call("echo")).status_code == 404


def test_an_error_keeps_its_body_and_a_redirect_is_not_passed_on(scripted):
    answer = post(scripted.url, call("echo", status=400, body="Bad Request: no session"))
    assert (answer.status_code, answer.text) == (400, "Bad Request: no session")
    assert (newest(scripted.store)["status"], newest(scripted.store)["reason"]) == ("error", "unanswered")
    answer = post(scripted.url, call("echo", status=307, headers={"Location": f"{scripted.upstream}/other"}))
    assert (answer.status_code, answer.headers.get("Location")) == (502, None)


def test_events_pass_at_once_and_a_replayed_result_is_recorded_once(scripted):
    first = ": ping\r\n\r\nid: e1\r\nretry: 5\r\ndata:\r\n\r\n"
    message = call("echo", stream=[first, None])
    with httpx.stream("POST", scripted.url, json=message, trust_env=False, timeout=60) as answer:
        chunks = answer.iter_text()
        assert (next(chunks), answer.headers["X-Accel-Buffering"]) == (first, "no")
        scripted.may_go_on.set()
        assert list(chunks) == []
    assert newest(scripted.store)["status"] == "unfinished"
    count = len(calls(scripted.store))
    for _ in range(2):
        assert httpx.get(scripted.url, headers={"Last-Event-ID": "e1"}, trust_env=False).text == REPLAYED
    assert (newest(scripted.store)["result"], len(calls(scripted.store))) == (5, count)
    assert verdict(scripted.store)


def test_one_senders_session_is_not_open_to_another(scripted):
    keys = [add_key(open_store(scripted.store), name, None) for name in ("one", "two")]
    own, other = ({"Authorization": f"Bearer {key}", "Mcp-Session-Id": "s-1"} for key in keys)
    post(
        scripted.url, call("echo", headers={"Mcp-Session-Id": "s-1"}), {"Authorization": own["Authorization"]}
    )
    assert post(scripted.url, call("echo"), own).status_code == 200
    assert post(scripted.url, call("echo"), other).status_code == 404


def test_a_required_key_and_an_upstream_that_is_down(store):
    assert command("proxy", "--upstream", "http://127.0.0.1/mcp", "--require-key") == 1
    key = add_key(open_store(store), "billing", None)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with proxy_to(f"http://127.0.0.1:{closed.getsockname()[1]}/mcp", store, "--require-key") as proxy:
            assert post(proxy.url, call("echo")).status_code == 401
            assert post(proxy.url, call("echo"), {"Authorization": f"Bearer {key}"}).status_code == 502
    assert [(each["status"], each["reason"]) for each in calls(store)] == [("not_run", "unreachable")]


def test_another_address_than_loopback_needs_a_key():
    assert "serve add-key" in cli("proxy", "--upstream", "http://127.0.0.1/mcp", "--host", "0.0.0.0").stderr


def test_the_arcaeon_adapters_flags(scripted, store):
    flags = ["--listen", "127.0.0.1:0", "--ledger", "seam.jsonl"]
    with proxy_to(f"{scripted.upstream}/mcp", store, *flags, flag="--http-forward") as proxy:
        answer = post(f"{proxy.base}/", call("echo"), {"Authorization": "Bearer the-clients-own"})
    assert "the-clients-own" in answer.text
    assert [each["status"] for each in calls(store, namespace="seam")] == ["ok"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_events_are_found_wherever_the_stream_is_cut(line_end):
    text = "\ufeffid: 1\ndata: a\ndata:b\n\n: note\n\n"
    text += "event: other\ndata: c\n\nevent: message\ndata: d\n\ndata: cut"
    stream = text.replace("\n", line_end).encode()
    for seed in range(50):
        cuts = [0, *sorted(random.Random(seed).sample(range(1, len(stream)), 12)), len(stream)]
        parser = EventParser()
        events = [event for start, end in pairwise(cuts) for event in parser.feed(stream[start:end])]
        assert [event for event in events if any(event)] == [("1", b"a\nb"), ("", b"d")]
