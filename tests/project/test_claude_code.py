"""The real Claude Code, with our settings and a scripted model on loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import API_KEY, PROJECT, calls, respond, stored_bytes, verdict, web_server

pytestmark = pytest.mark.extended


def reply_to(request, script):
    """Makes the events of a streamed message, with the script's next tool call or else a final text."""
    done = sum(message["role"] == "assistant" for message in request["messages"])
    if request.get("tools") and done < len(script):
        name, arguments = script[done]
        block = {"type": "tool_use", "id": f"toolu_{done}", "name": name, "input": {}}
        delta, reason = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}, "tool_use"
    else:
        block, delta, reason = (
            {"type": "text", "text": ""},
            {"type": "text_delta", "text": "Done."},
            "end_turn",
        )
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{done}", "type": "message", "role": "assistant", "model": request["model"]}
    return [
        {"type": "message_start", "message": {**message, "content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage},
        {"type": "message_stop"},
    ]


def claude_code(script, local_settings=None, **environment):
    def model(request):
        if not request.path.startswith("/v1/messages"):
            return respond(request, b"", 404)
        events = reply_to(json.loads(request.rfile.read(int(request.headers["Content-Length"]))), script)
        stream = "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events)
        return respond(request, stream.encode(), headers={"Content-Type": "text/event-stream"})

    program = min(PROJECT.glob("build/claude-code/node_modules/@anthropic-ai/claude-code-*/claude"))
    for folder in (".claude", "home"):
        Path(folder).mkdir()
    shutil.copy(PROJECT / "integrations/claude-code/settings.json", ".claude")
    Path(".claude/settings.local.json").write_text(json.dumps(local_settings or {}))
    with web_server(model) as url:
        environment |= {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}",
            "HOME": os.path.abspath("home"),
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "scripted",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "HTTPS_PROXY": url,  # That server refuses to be a proxy, so nothing leaves this machine.
            "NO_PROXY": "127.0.0.1",
        }
        command = [
            program,
            "--print",
            "Go on.",
            "--permission-mode",
            "default",
            "--allowedTools",
            "Bash,Read",
        ]
        subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, check=True, timeout=120)


def test_each_call_is_recorded_with_its_status(store):
    Path("notes.txt").write_text(f"The key is {API_KEY}.\n")
    claude_code(
        [
            ("Bash", {"command": "echo shipped"}),
            ("Bash", {"command": "ls no-such-file"}),
            ("Read", {"file_path": os.path.abspath("notes.txt")}),
        ]
    )
    echoed, failed, read = found = calls(store)
    assert [(call["tool"], call["status"], call["tool_call_id"]) for call in found] == [
        ("Bash", "ok", "toolu_0"),
        ("Bash", "error", "toolu_1"),
        ("Read", "ok", "toolu_2"),
    ]
    assert echoed["arguments"] == {"command": "echo shipped"} and echoed["result"]["stdout"] == "shipped"
    assert "no-such-file" in failed["error"] and "[masked:api_key]" in json.dumps(read["result"])
    assert API_KEY.encode() not in stored_bytes(store) and verdict(store, strict=True)


def test_refused_calls_are_recorded_once_with_the_hook_set_up_twice(store):
    shipped = (PROJECT / "integrations/claude-code/settings.json").read_text()
    # Claude Code runs two identical commands only once.
    again = json.loads(shipped.replace("instrument hook", "instrument hook --namespace claude-code"))
    notes = os.path.abspath("notes.txt")
    Path(notes).write_text("hello")
    Path("secret.txt").touch()
    claude_code(
        [
            ("Read", {"file_path": os.path.abspath("secret.txt")}),
            ("Nope", {}),
            ("Edit", {"file_path": notes, "old_string": "absent", "new_string": "new"}),
            ("Bash", {"command": "rm notes.txt"}),
            ("Write", {"file_path": os.path.abspath("new.txt"), "content": "new"}),
            ("Bash", {"command": "echo ran"}),
        ],
        again | {"permissions": {"deny": ["Read(./secret.txt)", "Bash(rm *)"]}},
    )
    assert [(call["status"], call["reason"]) for call in calls(store)] == [
        ("not_run", "refused"),
        ("not_run", "unknown_tool"),
        ("not_run", "invalid_arguments"),
        ("not_run", "refused"),
        ("not_run", "refused"),
        ("ok", None),
    ]


def test_a_call_that_cannot_be_recorded_does_not_run():
    Path("a-file").touch()
    claude_code([("Bash", {"command": "touch ran"})], ARCAEON_STORE=os.path.abspath("a-file/store"))
    assert not Path("ran").exists()
    assert "could not be recorded" in "".join(path.read_text() for path in Path("home").rglob("*.jsonl"))
