import json
import shlex
from pathlib import Path

import pytest
from helpers import API_KEY, PROJECT, calls, cli, only_call, outline, rows, stored_bytes, verdict

SETTINGS = json.loads((PROJECT / "integrations/claude-code/settings.json").read_text())["hooks"]


def event(name, *options, use="toolu_1", **fields):
    """Send one event to the command that the shipped settings give for it."""
    given = {"hook_event_name": name, "session_id": "s1", "tool_name": "Bash", "tool_use_id": use}
    given |= {"tool_input": {"command": "ls"}, "cwd": ".", **fields}
    command = shlex.split(SETTINGS[name][0]["hooks"][0]["command"])
    if "||" in command:
        command = command[: command.index("||")]
    done = cli(*command[1:], *options, stdin=json.dumps(given).encode())
    assert done.stdout == ""
    return done


def test_a_call_is_recorded_before_and_after(store):
    given = {"tool_input": {"command": "login", "password": "hunter22"}}
    assert event("PreToolUse", **given).returncode == 0
    assert outline(store) == [("Bash", "unfinished")]
    event("PostToolUse", **given, tool_response={"stdout": f"hunter22 {API_KEY} \ud83d"})
    call = only_call(store)
    assert (call["status"], call["via"], call["conversation"], call["notes"]) == ("ok", "hook", "s1", None)
    assert b"hunter22" not in stored_bytes(store)
    assert verdict(store, require=["complete"])


def test_each_ending_of_calls_that_overlap(store):
    for use in "abcd":
        event("PreToolUse", use=use)
    event("PostToolUseFailure", use="b", error="stopped", is_interrupt=True)
    event("PostToolUseFailure", use="a", error="exit 1")
    event("PermissionDenied", use="c", reason="blocked")
    event("PostToolUse", use="e", tool_response="", duration_ms=5)
    event("SessionEnd")
    assert [call["status"] for call in calls(store)] == ["error", "cancelled", "not_run", "unfinished", "ok"]
    assert not list((store / "private/spool/hooks").iterdir())


def test_a_deferred_call_is_paused_and_then_resumed(store):
    event("PreToolUse")
    event("PreToolUse")
    event("PostToolUse", tool_response="")
    paused, resumed = calls(store)
    assert (paused["status"], resumed["status"], resumed["resumes"]) == ("paused", "ok", paused["call"])


def test_arguments_that_changed_before_it_ran(store):
    event("PreToolUse")
    event("PostToolUse", tool_input={"command": "rm"}, tool_response="")
    assert only_call(store)["notes"] == {"ran_with": {"command": "rm"}}


@pytest.mark.parametrize("options", [["--store", "file/store"], ["--no-such-option"], ["--policy", "absent"]])
def test_any_failure_stops_the_tool(options):
    Path("file").touch()
    assert event("PreToolUse", *options).returncode == cli("hook", stdin=b"{").returncode == 2


def test_a_policy_is_enforced_and_written_once(store):
    Path("p.toml").write_text('version = "1"\n[[allow]]\nprincipals = "*"\ntools = "Read"')
    assert event("PreToolUse", "--policy", "p.toml", tool_name="Read").returncode == 0
    denied = event("PreToolUse", "--policy", "p.toml", use="2")
    assert (denied.returncode, "no rule allows" in denied.stderr) == (2, True)
    assert [row["op"] for row in rows(store, "claude-code")].count("policy") == 1
    assert outline(store) == [("Bash", "denied"), ("Read", "unfinished")]
