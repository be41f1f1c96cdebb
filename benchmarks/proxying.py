"""The latency that the MCP proxy adds over stdio, beside arcaeon's and that of release 0.3.1."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

from timing import interleaved, report

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from databases import unpack_release

_SERVER = """
import json, sys
for line in sys.stdin:
    asked = json.loads(line)
    result = {"content": [{"type": "text", "text": asked["params"]["arguments"]["text"]}]}
    print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}), flush=True)
"""
_OURS = [sys.executable, "-m", "arcaeon_instrument"]


def run(folder: Path) -> None:
    server = [sys.executable, "-c", _SERVER]
    ours = [*_OURS, "proxy", "--store", str(folder / "ours"), "--namespace"]
    released = unpack_release(folder / "released")
    earlier = [*_OURS, "proxy", "--store", str(folder / "earlier"), "--namespace"]
    commands = {
        "nothing": (server, "disk"),
        "arcaeon": (
            [sys.executable, "-m", "arcaeon", "proxy", "--ledger", str(folder / "seam.jsonl"), "--", *server],
            "disk",
        ),
        "0.3.1, disk": ([*earlier, "disk", "--", *server], "disk"),
        "0.3.1, os": ([*earlier, "os", "--", *server], "os"),
        "ours, disk": ([*ours, "disk", "--", *server], "disk"),
        "ours, os": ([*ours, "os", "--", *server], "os"),
        "floor": ([sys.executable, str(Path(__file__).with_name("floor.py")), str(folder), *server], "os"),
    }
    ids = count()

    def call(process: subprocess.Popen[bytes], text: str) -> None:
        params = {"name": "orders", "arguments": {"text": text}}
        process.stdin.write(
            json.dumps({"jsonrpc": "2.0", "id": next(ids), "method": "tools/call", "params": params}).encode()
            + b"\n"
        )
        process.stdin.flush()
        process.stdout.readline()

    with ExitStack() as stack:
        processes = {
            name: stack.enter_context(
                subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    cwd=released if name.startswith("0.3.1") else None,
                    env=os.environ | {"ARCAEON_DURABILITY": durability},
                )
            )
            for name, (command, durability) in commands.items()
        }
        sentence = "Order 1042 shipped on 25 August. "
        for label, text, repeats in (("a sentence", sentence, 200), ("100 KB", sentence * 3000, 10)):
            times = interleaved(
                {name: partial(call, each, text) for name, each in processes.items()}, repeats
            )
            added = {name: time - times["nothing"] for name, time in times.items() if name != "nothing"}
            print(
                f"  Added microseconds, {label} each way: "
                + " | ".join(f"{n} {t:,.0f}" for n, t in added.items())
            )
            for durability in ("disk", "os"):
                ratio = added[f"ours, {durability}"] / added[f"0.3.1, {durability}"]
                report(f"ours / 0.3.1, {durability}", ratio, "at most 1", ratio <= 1)
