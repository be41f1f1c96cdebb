import asyncio
import json
import sys
from pathlib import Path

import pytest
from helpers import API_KEY, PROJECT, calls, cli, verdict
from mcp import Client, StdioServerParameters

from arcaeon_instrument import Ledger, Recorder, record_tool

SHOP = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("shop", log_level="CRITICAL")

@server.tool()
def refund(cents: int) -> dict:
    return {"refunded": 100 // cents}

server.run()
"""
PROXY = ["proxy", "--", sys.executable, "-c", SHOP]


def session(arguments, work, mode="auto"):
    async def run():
        server = StdioServerParameters(command=sys.executable, args=["-m", "arcaeon_instrument", *arguments])
        async with Client(server, mode=mode) as client:
            await client.list_tools()
            return await work(client)

    return asyncio.run(run())


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_real_client_and_server_through_the_proxy(store, mode):
    async def work(client):
        answers = [await client.call_tool("refund", {"cents": cents}) for cents in (4, 0)]
        return client.protocol_version, [answer.is_error for answer in answers]

    assert session(PROXY, work, mode) == ("2026-07-28" if mode == "auto" else "2025-11-25", [False, True])
    ok, failed = calls(store)
    assert (ok["arguments"], ok["result"], failed["status"]) == ({"cents": 4}, {"refunded": 25}, "error")
    assert ok["authority"]["tool_schema_hash"]
    assert verdict(store)


def test_reconcile_shows_up_a_server_that_logs_none_of_its_five_calls(store):
    async def work(client):
        for cents in range(1, 6):
            await client.call_tool("refund", {"cents": cents})

    session(PROXY, work)
    Ledger("own.jsonl").append({"op": "started"})
    done = cli("reconcile", "own.jsonl", "mcp")
    assert (done.returncode, done.stdout.count("Missing from own.jsonl: refund")) == (1, 5)
    for cents in range(1, 6):
        Ledger("own.jsonl").append({"tool": "refund", "args": {"cents": float(cents)}, "ok": True})
    assert cli("reconcile", "own.jsonl", store / "ledgers" / "mcp.jsonl").returncode == 0


@pytest.mark.parametrize("content", [True, False])
def test_reconcile_pairs_calls_in_any_order_and_lists_the_rest(store, content):
    for namespace, name, amounts in (
        ("agent", "mcp__shop__pay", [2, 1, 5]),
        ("proxy", "pay", [1, 2, 500, 7]),
    ):
        with Recorder(namespace, store=store, content=content or namespace == "agent") as recorder:
            for cents in amounts:
                record_tool(lambda cents: "paid", recorder=recorder, name=name)(cents)
    found = json.loads(cli("reconcile", "agent", "proxy", "--json").stdout)
    assert (found["matched"], len(found["only_in_a"]), len(found["only_in_b"])) == (2, 0, 1)
    assert [(each["a"]["arguments"], each["differences"]) for each in found["differing"]] == [
        ({"cents": 5}, ["arguments"])
    ]
    assert cli("reconcile", "nothing", "nowhere").returncode == 3


@pytest.mark.parametrize(
    ("theirs", "code"),
    [
        ({"tool": "mcp__shop__pay"}, 0),
        ({"tool": "preview_pay"}, 1),
        ({"args": {"env": "prod", "size": 1, "digest": "sha256:ab"}}, 1),
        ({"result": "other"}, 1),
        ({"ok": None}, 3),
    ],
)
def test_reconcile_matches_only_what_it_compared(theirs, code):
    ours = {
        "tool": "pay",
        "args": {"env": "test", "size": 1, "digest": "sha256:ab"},
        "ok": True,
        "result": "paid",
    }
    Ledger("a.jsonl").append(ours)
    Ledger("b.jsonl").append(ours | theirs)
    assert cli("reconcile", "a.jsonl", "b.jsonl", "--tool", "*pay").returncode == code
    assert "in common" in cli("reconcile", "a.jsonl", "./a.jsonl").stderr


def test_the_five_tools():
    async def work(client):
        async def call(name, **arguments):
            answer = await client.call_tool(name, arguments)
            return answer.content[0].text if answer.is_error else json.loads(answer.content[0].text)

        assert (await call("ledger_append", record={"key": API_KEY}))["chain"] == Ledger(
            "a.jsonl"
        ).head().chain
        proved = await call("prove_my_conduct", namespace="n", events=["read", "wrote"])
        assert (proved["rows"], proved["chain_verified"], proved["head_hash"]) == (
            2,
            True,
            Ledger(own).head().chain,
        )
        assert "no break" in await call("declare_break", namespace="n", reason="x")
        own.write_text(own.read_text().replace("wrote", "slept"))
        assert (await call("verify_peer_ledger", jsonl_text=own.read_text()))["first_break"] == 2
        assert (await call("verify_peer_ledger", jsonl_text=""))["ok"] is None
        assert (await call("prove_my_conduct", namespace="n", events=[]))["chain_verified"] is False
        declared = await call("declare_break", namespace="n", reason="edited")
        assert (declared["declared_line"], declared["declared_breaks"], declared["chain_verified"]) == (
            2,
            1,
            None,
        )
        for path in ("../n", "/n", "N", "a.jsonl.calls"):
            assert type(await call("prove_my_conduct", namespace=path, events=["x"])) is str
        await call("no_such_tool")
        return await call("ledger_verify")

    own = Path("n.jsonl")
    verified = session(["mcp", "--log", "a.jsonl", "--ns-dir", "."], work)
    noted = list(Ledger("a.jsonl.calls.jsonl"))
    assert (verified["ok"], verified["calls_record"]["rows"], sum(row["ok"] for row in noted)) == (
        True,
        12,
        7,
    )
    assert API_KEY not in Path("a.jsonl").read_text() + str(noted)


def test_the_client_configuration_starts_both():
    servers = json.loads((PROJECT / "integrations/mcp/mcp.json").read_text().replace("/var/lib/", ""))[
        "mcpServers"
    ]
    Path("shop_server.py").write_text(SHOP)

    async def names(client):
        return len((await client.list_tools()).tools)

    for name, tools in (("shop", 1), ("ledger", 5)):
        assert (
            session([sys.executable if each == "python" else each for each in servers[name]["args"]], names)
            == tools
        )
