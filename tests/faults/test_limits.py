"""Input past a limit is refused with the cause, by a process that could not hold it."""

import json
import os
import resource
from pathlib import Path

import pytest
from helpers import DATA, cli

RUN_PROOF = DATA / "format-1" / "run-proof.json"
POLICY = ("hook", "--policy", "input")
EVENT = {"hook_event_name": "PreToolUse", "session_id": "s", "tool_name": "Bash", "tool_use_id": "t"}


def capped(*arguments, memory=1 << 30):
    Path("event").write_text(json.dumps(EVENT))

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
        os.dup2(os.open("event" if arguments == POLICY else "input", os.O_RDONLY), 0)

    done = cli(*arguments, preexec_fn=cap)
    assert done.returncode == (2 if arguments[0] == "hook" else 1)
    return done.stdout + done.stderr


def sparse(size):
    with open("input", "wb") as file:
        file.write(b'{"a": "')
        file.truncate(size)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("verify-proof", "input"), "longer than 64 MiB"),
        (("import", "input"), "at most 256 MiB"),
        (("hook",), "larger than 256 MiB"),
        (POLICY, "larger than 1 MiB"),
        (("verify", "--trust", "input"), "longer than 16 MiB"),
        (("verify-proof", RUN_PROOF, "input"), "larger than 1 GiB"),
        (("verify-anchor", "input"), "larger than 1 GiB"),
    ],
)
def test_a_file_larger_than_memory(arguments, cause):
    sparse(2 << 30)
    assert cause in capped(*arguments)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("verify", "input"), "nested deeper than 256 levels"),
        (("verify-proof", "input"), "nested deeper than 256 levels"),
        (("verify-proof", RUN_PROOF, "input"), "not a day file"),
        (("import", "input"), "not OTLP/JSON"),
        (("hook",), "not a hook event"),
    ],
)
def test_json_a_million_levels_deep(arguments, cause):
    Path("input").write_text('{"a": ' + "[" * 10**6 + "\n")
    assert cause in capped(*arguments)


@pytest.mark.parametrize(
    ("start", "part", "cause"),
    [("a = ", "[", "recursion"), ("a", ".a", "dotted parts"), ("a = { a", ' . "a"', "dotted parts")],
)
def test_a_policy_that_is_all_nesting(start, part, cause):
    Path("input").write_text(start + part * 100_000 + " = 1")
    assert cause in capped(*POLICY)
