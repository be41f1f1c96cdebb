import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import API_KEY, PROJECT, calls, cli, only_call, outline, rows, stored_bytes, verdict

from arcaeon_instrument import DeniedError, InvalidInputError, Recorder
from arcaeon_instrument._internal.adapters.claude_code import take_event
from arcaeon_instrument._internal.store.opening import open_store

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


def take(store, name, policy=None, **fields):
    """Handle one event in this process, which is quick."""
    given = {"hook_event_name": name, "session_id": str(store), **fields}
    with Recorder("claude-code", store=store, policy=policy) as recorder:
        take_event(json.dumps(given).encode(), "claude-code", str(store), lambda: recorder)


def use(tool="Bash", use_id="toolu_1", **fields):
    return {"tool_name": tool, "tool_use_id": use_id, "tool_input": {"command": "ls"}, **fields}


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
    assert len(open_store(store).key_values("hooks").names()) == 1  # The open call may be resumed.


def test_a_deferred_call_is_paused_and_then_resumed(store, monkeypatch):
    monkeypatch.setenv("CLAUDE_PID", "100")
    event("PreToolUse")
    event("SessionEnd")
    monkeypatch.setenv("CLAUDE_PID", "200")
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


def test_each_event_arrives_three_times_at_once(store):
    listed = [
        use(tool_response="a.txt"),
        use("Nope", "toolu_2", tool_response="<tool_use_error>No such tool"),
    ]
    events = {
        "PreToolUse": use(),
        "PostToolUse": use(tool_response={"stdout": "a.txt"}),
        "PostToolBatch": {"tool_calls": listed},
    }
    for name, fields in events.items():
        with ThreadPoolExecutor() as hooks:
            copies = [hooks.submit(take, store, name, **fields) for _ in range(3)]
        assert [copy.exception() for copy in copies] == [None] * 3
    assert [call["status"] for call in calls(store)] == ["ok", "not_run"]


def test_an_id_that_the_model_uses_again_is_a_new_call(store):
    for _ in range(2):
        take(store, "PreToolUse", **use())
        take(store, "PostToolUse", **use(tool_response=""))
        take(store, "PostToolBatch", tool_calls=[use(tool_response="")])
    assert outline(store) == [("Bash", "ok")] * 2


def test_a_denial_is_recorded_once_and_stops_each_copy_of_its_event(store):
    Path("p.toml").write_text('version = "1"\n[[allow]]\nprincipals = "*"\ntools = "Read"')
    for _ in range(2):
        with pytest.raises(DeniedError):
            take(store, "PreToolUse", "p.toml", **use())
    take(store, "PostToolBatch", tool_calls=[use(tool_response="PreToolUse:Bash hook error: denied")])
    assert outline(store) == [("Bash", "denied")]


def test_a_policy_still_stops_a_call_that_a_hook_without_one_has_started(store):
    Path("p.toml").write_text('version = "1"\n[[allow]]\nprincipals = "*"\ntools = "Read"')
    take(store, "PreToolUse", **use())
    with pytest.raises(DeniedError):
        take(store, "PreToolUse", "p.toml", **use())


@pytest.mark.parametrize("was_started", [True, False])
@pytest.mark.parametrize(
    ("response", "status", "reason"),
    [
        ("Permission to use Bash with command ls has been denied.", "not_run", "refused"),
        ("The user doesn't want to proceed with this tool use.", "not_run", "rejected"),
        ("<tool_use_error>InputValidationError: no command</tool_use_error>", "not_run", "invalid_arguments"),
        (
            "Claude requested permissions to write to a.txt, but you haven't granted it yet.",
            "not_run",
            "refused",
        ),
        ("PreToolUse:Bash hook error: [check.sh]: not today", "not_run", "refused"),
        ("a.txt", "unfinished", None),
        ("approval.md\nblocked.txt\npermissions.py", "unfinished", None),
        ("1\tEach deployment requires approval.", "unfinished", None),
        ("# Notes\nThe request has been denied.", "unfinished", None),
        ("Exit code 2\nls: Permission denied", "unfinished", None),
    ],
)
def test_a_call_without_an_end_event_is_not_run_only_if_it_was_refused(
    store, was_started, response, status, reason
):
    if was_started:
        take(store, "PreToolUse", **use())
    take(store, "PostToolBatch", tool_calls=[use(tool_response=response)])
    call = only_call(store)
    assert (call["status"], call["reason"], call["arguments"]) == (status, reason, {"command": "ls"})


@pytest.mark.parametrize("was_started", [True, False])
@pytest.mark.parametrize("end", ["PostToolUse", "PostToolUseFailure"])
@pytest.mark.parametrize("fault", ["no recorder", "too deep"])
def test_a_tool_that_prints_a_refusal_is_not_refused_when_its_end_is_lost(store, was_started, end, fault):
    printed = "Permission to use Bash has been denied."
    if was_started:
        take(store, "PreToolUse", **use())
    lost = json.dumps({"session_id": str(store), "hook_event_name": end, **use(tool_response="DEEP")})
    if fault == "too deep":
        lost = lost.replace('"DEEP"', "[" * 100_000 + "]" * 100_000)
    with pytest.raises(InvalidInputError):
        take_event(lost.encode(), "claude-code", str(store), lambda: Recorder("claude-code", policy="absent"))
    for _ in range(2):
        take(store, "PostToolBatch", tool_calls=[use(tool_response=printed)])
    assert outline(store) == [("Bash", "unfinished")]


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def test_a_session_keeps_its_files_from_other_users_and_removes_them_even_without_a_store(store, temporary):
    take(store, "PostToolUse", **use(tool_response=""))
    (folder,) = temporary.iterdir()
    assert folder.is_dir() and folder.stat().st_mode & 0o077 == 0
    end = json.dumps({"session_id": str(store), "hook_event_name": "SessionEnd"}).encode()
    with pytest.raises(InvalidInputError):
        take_event(end, "claude-code", str(store), lambda: Recorder("claude-code", policy="absent"))
    assert not list(temporary.iterdir())


def test_a_link_in_the_place_of_a_sessions_folder_is_not_followed(store, temporary, tmp_path):
    take(store, "PreToolUse", **use())
    (folder,) = temporary.iterdir()
    folder.symlink_to(elsewhere := folder.rename(tmp_path / "elsewhere"))
    take(store, "PostToolBatch", tool_calls=[use(tool_response="Permission to use Bash has been denied.")])
    take(store, "PostToolUse", **use(use_id="toolu_2", tool_response=""))
    take(store, "SessionEnd")
    assert outline(store) == [("Bash", "ok"), ("Bash", "unfinished")]
    assert [each.name for each in elsewhere.iterdir()] == ["lock"]


def test_sub_agents_of_one_type_are_told_apart(store):
    for agent in ("a1", "a2"):
        take(store, "PreToolUse", **use(use_id=agent), agent_type="Explore", agent_id=agent)
    assert [call["notes"]["agent_id"] for call in calls(store)] == ["a1", "a2"]


def test_a_hook_that_is_stuck_stops_the_tool():
    command = [sys.executable, "-m", "arcaeon_instrument", "hook", "--timeout", "0.1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as hook:
        assert hook.wait(60) == 2
        assert b"could not be recorded within 0.1 s" in hook.stderr.read()
