"""An MCP server with no SDK, which misbehaves as each tool's name says. It saves what it was sent."""

import json
import os
import subprocess
import sys
import time

held = []


def send(value):
    sys.stdout.buffer.write(json.dumps(value).encode().replace(b"BAD", b"\xff\xfe") + b"\n")
    sys.stdout.buffer.flush()


def answer(message):
    params = message.get("params", {})
    name, arguments = params.get("name"), params.get("arguments", {})
    reply = {"jsonrpc": "2.0", "id": message.get("id")}
    if "reply" in params:
        return reply | params["reply"]
    if name == "crash":
        os._exit(7)
    if name == "orphan":
        subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stderr=subprocess.DEVNULL)
        os._exit(0)
    if name == "hang":
        send({"method": "hanging"})
        time.sleep(20)
    if name == "fail":
        send({"level": "info", "id": message.get("id")})
    if name == "flood":
        sys.stderr.write("x" * 5_000_000)
    text = (
        " ".join(name for name in os.environ if "ARCAEON" in name) if name == "env" else json.dumps(arguments)
    )
    reply["result"] = {
        "content": [{"type": "text", "text": "BAD" if name == "bad" else text}],
        "isError": name == "fail",
    }
    if name == "hold":
        held.append(reply)
        return None
    return reply if "id" in message else None


with open("received", "wb", buffering=0) as received:
    for line in sys.stdin.buffer:
        received.write(line)
        try:
            value = json.loads(line.decode(errors="replace"))
        except ValueError:
            continue
        is_batch = type(value) is list
        reply = [answer(each) for each in value][::-1] if is_batch else answer(value)
        if reply:
            send(reply)
            while held:
                send(held.pop())
