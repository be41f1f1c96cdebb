"""The `mcp` command with a client that needs no SDK, so that it can run with either major version."""

import json
import subprocess
import sys

from arcaeon_instrument import Ledger


def test_every_call_is_answered_and_noted():
    def send(**message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

    def ask(method, **params):
        send(id=1, method=method, params=params)
        return json.loads(server.stdout.readline())

    def fails(name, **arguments):
        answer = ask("tools/call", name=name, arguments=arguments)
        return "error" in answer or answer["result"].get("isError", False)

    command = [sys.executable, "-m", "arcaeon_instrument", "mcp", "--log", "a.jsonl"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        client = {"name": "test", "version": "1"}
        ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        send(method="notifications/initialized")
        assert len(ask("tools/list")["result"]["tools"]) == 5
        assert not fails("ledger_append", record={"did": "refund"})
        assert fails("ledger_append")
        assert fails("no_such_tool")
    assert [row["did"] for row in Ledger("a.jsonl")] == ["refund"]
    assert [row["ok"] for row in Ledger("a.jsonl.calls.jsonl")] == [True, False, False]
