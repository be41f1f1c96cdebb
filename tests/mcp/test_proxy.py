import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import API_KEY, calls, cli, only_call, outline, stored_bytes, verdict

from arcaeon_instrument import verify_file
from arcaeon_instrument._internal.adapters.mcp import stdio
from arcaeon_instrument._internal.adapters.mcp.messages import id_in

SERVER = ["--", sys.executable, Path(__file__).with_name("raw_server.py")]


def request(method, request_id=1, **params):
    return {
        "jsonrpc": "2.0",
        **({} if request_id is None else {"id": request_id}),
        "method": method,
        "params": params,
    }


def call(name, request_id=1, reply=None, **arguments):
    return request(
        "tools/call", request_id, name=name, arguments=arguments, **({"reply": reply} if reply else {})
    )


def lines(*messages):
    return b"".join(each if type(each) is bytes else json.dumps(each).encode() + b"\n" for each in messages)


def start(*options, **pipes):
    command = [sys.executable, "-m", "arcaeon_instrument", "proxy", *options, *SERVER]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **pipes)


def through(*messages, options=()):
    """Send all messages at once, and return the finished proxy with its output in `out` and `err`."""
    with start(*options, stderr=subprocess.PIPE) as proxy:
        proxy.out, proxy.err = proxy.communicate(lines(*messages), timeout=100)
    assert b"Traceback" not in proxy.err
    return proxy


def in_turn(*messages, options=()):
    """Send one message at a time, and yield each reply."""
    with start(*options) as proxy:
        for message in messages:
            proxy.stdin.write(lines(message))
            proxy.stdin.flush()
            yield json.loads(proxy.stdout.readline())


def test_bytes_pass_unchanged_in_both_directions(store):
    odd = b'{ "id":2,"method":"tools\\/call","params":{"name":"bad","arguments":{"a":"\\ud83d","n":NaN}}}\r\n'
    sent = lines(b"\n", call("echo", password="hunter22"), odd, json.dumps(call("fail", 3)).encode())
    direct = subprocess.run(SERVER[1:], input=sent, capture_output=True).stdout
    assert (through(sent).out, Path("received").read_bytes()) == (direct, sent)
    assert [(each["tool"], each["status"], each["via"]) for each in calls(store)] == [
        ("echo", "ok", "proxy"),
        ("bad", "ok", "proxy"),
        ("fail", "error", "proxy"),
    ]
    assert b"hunter22" not in stored_bytes(store)


@pytest.mark.extended
def test_two_thousand_calls_back_to_back(store):
    assert len(through(*(call("echo", n, n=n) for n in range(2000))).out.splitlines()) == 2000
    assert [(each["arguments"], each["result"]) for each in calls(store)] == [
        ({"n": n},) * 2 for n in range(2000)
    ]
    assert verdict(store, require=["complete"])


def test_replies_out_of_order_batches_and_awkward_ids(store):
    ping = request("ping", 1, reply={"result": {}})
    batch = [call("echo", "1", n=3), call("echo", 0, n=4)]
    through(call("hold", 1, n=1), call("hold", 2, n=2), ping, batch, call("echo", None, n=5))
    found = [(each["arguments"]["n"], each["result"], each["status"]) for each in calls(store)]
    assert found == [*((n, {"n": n}, "ok") for n in (1, 2, 3, 4)), (5, None, "unfinished")]


def test_calls_that_share_an_id_say_so(store):
    through(call("hold", 1, n=1), call("hold", 1, n=2), call("echo", 2))
    assert [each["reason"] for each in calls(store)] == ["shared_id", "shared_id", None]


def test_cancellation_and_protocol_errors(store):
    cancel = request("notifications/cancelled", None, requestId=1, reason="user left")
    through(call("hold"), cancel, call("x", 2, reply={"error": {"code": -32602, "message": "no such tool"}}))
    assert [(each["status"], each["error"]) for each in calls(store)] == [
        ("cancelled", "user left"),
        ("error", "no such tool"),
    ]


def test_a_changed_schema_shows(store):
    def listing(kind):
        return request(
            "tools/list", reply={"result": {"tools": [{"name": "echo", "inputSchema": {"type": kind}}]}}
        )

    list(
        in_turn(
            listing("object"), call("echo"), listing("object"), call("echo"), listing("array"), call("echo")
        )
    )
    first, second, third = (each["authority"]["tool_schema_hash"] for each in calls(store))
    assert first == second != third


def test_a_task_ends_with_its_result_and_a_question_pauses(store):
    again = call("ask", n=1)
    again["params"] |= {"requestState": "s", "inputResponses": {"q": "yes"}}
    messages = [
        call("slow", reply={"result": {"task": {"taskId": "t", "status": "working"}}}),
        request(
            "tasks/result", taskId="t", reply={"result": {"content": [{"type": "text", "text": "done"}]}}
        ),
        call("ask", reply={"result": {"resultType": "input_required", "requestState": "s"}}),
    ]
    list(in_turn(*messages, again))
    task, paused, resumed = calls(store)
    assert (task["result"], paused["status"], resumed["resumes"]) == ("done", "paused", paused["call"])


@pytest.mark.extended
def test_a_70_mib_frame_each_way(store):
    proxy = through(call("echo", text="ab " * (70 * 2**20 // 3)))
    assert len(proxy.out) > 70 << 20
    assert (only_call(store)["status"], only_call(store)["arguments"]["text"]["truncated"]) == ("ok", True)


def test_a_frame_past_the_limit_comes_in_pieces_that_keep_its_id(monkeypatch):
    monkeypatch.setattr(stdio, "MAX_FRAME_BYTES", 100_000)
    data = lines({"result": "x" * 400_000, "id": 9}, b"{}\n")
    chunks = iter([data[at : at + 65536] for at in range(0, len(data), 65536)] + [b""])
    *pieces, last = stdio.frames_from(0, lambda *_: next(chunks))
    assert b"".join(piece.data for piece in pieces) + last == data
    assert id_in(pieces[0].data, pieces[-1].data) == 9


def test_a_frame_that_a_server_could_read_differently_is_not_forwarded(store):
    plain = json.dumps(call("a"))
    frames = [
        b'{"id":1,"method":"tools/call","params":{"name":"a","name":"b"}}',
        b'{"id":1,"method":"tools/call","method":"ping","params":{"name":"a"}}',
        b'{"id":1,"method":"ping","a":\r{"id":2,"method":"tools/call","params":{"name":"a"}}\r}',
        b'{"id":1,"method":"tools/call",',
        b'{"id":1,"method":"tools/\xffcall","params":{"name":"a"}}',
        b'{"id":1,"method":"ping","METHOD":"tools/call","params":{"name":"a"}}',
        b'{"id":1,"method":"tools/call","params":{"name":"a"},"param\\u017f":{"name":"b"}}',
        b'{"id":1,"method":"tools/call","params":{"name":"a","Name":"b"}}',
        b'{"id":1,"method":"tools/call","params":["a",{}]}',
        b'{"id":1,"method":["tools/call"],"params":{"name":"a"}}',
        b"not json",
        f"[[{plain}]]".encode(),
        f"{plain}{plain}".encode(),
        json.dumps(plain).encode(),
        plain.encode("utf-16-be"),
        plain.encode("utf-32"),
        plain.replace('"method"', '"Method"').encode(),
        plain.replace("tools/call", "Tools/Call").encode(),
        plain.replace("tools/call", "tools/call\\u0000").encode(),
    ]
    answers = through(*(frame + b"\n" for frame in frames)).out.splitlines()
    assert [json.loads(answer)["error"]["code"] for answer in answers] == [-32700] * len(frames)
    assert Path("received").read_bytes() == b""


def test_a_call_that_cannot_be_recorded_is_not_forwarded(tmp_path):
    (tmp_path / "file").touch()
    proxy = through(call("echo", 5), [call("echo", 6)], options=["--store", "file/store"])
    single, (in_batch,) = map(json.loads, proxy.out.splitlines())
    assert [(each["id"], "not be recorded" in each["error"]["message"]) for each in (single, in_batch)] == [
        (5, True),
        (6, True),
    ]
    assert Path("received").read_bytes() == b""


def test_a_denied_call_is_an_error_that_the_model_can_read(store):
    Path("p.toml").write_text('version = "1"\n[[allow]]\nprincipals = "*"\ntools = "echo"')
    denied, allowed = in_turn(call("wipe"), call("echo"), options=["--policy", "p.toml"])
    assert (denied["result"]["isError"], allowed["result"]["isError"]) == (True, False)
    assert outline(store) == [("echo", "ok"), ("wipe", "denied")]
    assert b"wipe" not in Path("received").read_bytes()


def test_a_server_that_floods_stderr_and_then_crashes(store):
    proxy = through(call("flood"), call("crash", 2))
    assert (proxy.returncode, len(proxy.err)) == (7, 5_000_000)
    assert outline(store) == [("crash", "error"), ("flood", "ok")]


def test_it_ends_with_its_server_though_a_grandchild_holds_the_pipe():
    with start() as proxy:
        proxy.stdin.write(lines(call("orphan")))
        proxy.stdin.flush()
        assert proxy.wait(30) == 0


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, "cancelled"), (signal.SIGKILL, "unfinished")]
)
def test_a_signal_in_mid_call(store, number, status):
    with start(stderr=subprocess.DEVNULL) as proxy:
        proxy.stdin.write(lines(call("hang")))
        proxy.stdin.flush()
        proxy.stdout.readline()
        proxy.send_signal(number)
        assert proxy.wait(15) == -number
    assert outline(store) == [("hang", status)]
    assert verdict(store)


def test_a_slow_reader_gets_everything_after_the_server_has_gone(store):
    with start() as proxy:
        proxy.stdin.write(lines(*(call("echo", n, text="x" * 30_000) for n in range(4))))
        proxy.stdin.close()
        with pytest.raises(subprocess.TimeoutExpired):
            proxy.wait(2)
        assert len(proxy.stdout.readlines()) == 4
    assert outline(store) == [("echo", "ok")] * 4


@pytest.mark.parametrize("raw", [[], ["--raw"]])
def test_the_arcaeon_adapters_flags(store, raw, monkeypatch):
    monkeypatch.setenv("ARCAEON_SIGNING_KEY", "k" * 32)
    monkeypatch.setenv("ARCAEON_UPSTREAM_TOKEN", "t" * 32)
    flags = ["--ledger", "seam.log.jsonl", "--server", "shop", "--session", "s1", "--max-frame", "300", *raw]
    through(
        call("echo", note="plain words", key=API_KEY),
        call("echo", 2, text="x" * 400),
        call("env", 3),
        options=flags,
    )
    assert verify_file("seam.log.jsonl")
    assert (b"plain words" in stored_bytes(store)) == bool(raw)
    if raw:
        _, large, env = calls(store, namespace="seam.log", conversation="s1")
        assert (large["absent"], env["result"]) == ({"arguments": "too_large", "result": "too_large"}, "")


def test_a_missing_server_is_named_without_its_arguments():
    done = cli("proxy", "--", "no-such-program", API_KEY)
    assert done.returncode == 127
    assert API_KEY not in done.stderr
