import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tampering
from days import date, earlier, proof_of, records
from helpers import (
    calls,
    cli,
    eventually,
    ledger_of,
    respond,
    start_python,
    stored_bytes,
    verdict,
    web_server,
)

from arcaeon_instrument import digest_bytes
from arcaeon_instrument._internal.proof.sealing import seal
from arcaeon_instrument._internal.store.opening import open_store

RUN = [sys.executable, "-m", "arcaeon_instrument", "run", "job", "--"]


def only_record(store):
    (record,) = records(store, "default")
    return record


def test_input_output_and_exit_code_pass_through(store):
    done = cli(
        "run",
        "job",
        "--cost",
        0.5,
        "--",
        "sh",
        "-c",
        "cat; echo oops >&2; exit 7",
        "--token=hunter22",
        stdin=b"hello",
    )
    assert (done.stdout, done.stderr, done.returncode) == ("hello", "oops\n", 7)
    expected = {
        "agent": "job",
        "source": "cron",
        "status": "error",
        "exit": 7,
        "output_bytes": 10,
        "cost": 0.5,
    }
    assert only_record(store).items() >= expected.items() and b"hunter22" not in stored_bytes(store)
    assert cli("prove", only_record(store)["run_id"], "--verify").returncode == 0


def test_a_missing_command_and_an_unusable_store(store):
    assert cli("run", "job", "--", "./no-such-program").returncode == only_record(store)["exit"] == 127
    Path("file").touch()
    done = cli("run", "job", "--store", "file", "--", "touch", "ran")
    assert done.returncode == 1 and "did not run" in done.stderr and not Path("ran").exists()


@pytest.mark.parametrize(
    ("trap", "status", "recorded"),
    [("", -signal.SIGTERM, ("killed", 143)), ("trap 'exit 0' TERM;", 0, ("ok", 0))],
)
def test_signals_pass_through(store, trap, status, recorded):
    script = f"{trap} echo ready; while :; do sleep 0.02; done"
    with subprocess.Popen(
        [*RUN, "sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True
    ) as wrapper:
        wrapper.stdout.readline()
        wrapper.terminate()
    assert (
        wrapper.returncode == status
        and (only_record(store)["status"], only_record(store)["exit"]) == recorded
    )


def test_evidence_is_checked_and_its_paths_stay_private(store):
    Path("stale.txt").write_text("old")
    with web_server(lambda request: respond(request, b"page", 200 if request.path == "/up" else 404)) as url:
        files = [part for name in ("fresh", "stale", "absent") for part in ("--evidence-file", f"{name}.txt")]
        urls = ["--evidence-url", f"{url}/up", "--evidence-url", f"{url}/down?token=hunter22"]
        done = cli(
            "run", "job", *files, *urls, "--", "sh", "-c", "printf new >fresh.txt; chmod 600 stale.txt"
        )
    record = only_record(store)
    checks = list(record["evidence"].values())
    assert [check["ok"] for check in checks] == [True, False, False, True, False] and record[
        "evidence_ok"
    ] == 0
    assert (checks[0]["digest"], checks[3]["digest"], done.returncode) == (
        digest_bytes(b"new"),
        digest_bytes(b"page"),
        0,
    )
    assert "fresh" not in ledger_of(store, "default").read_text() and b"hunter22" not in stored_bytes(store)


def test_instrumented_children_join_the_run(store):
    code = """if True:
        from langchain_core.messages import AIMessage
        from langchain_core.runnables import RunnableLambda
        from arcaeon_instrument import instrument, record_tool
        from arcaeon_instrument.demo.script import ScriptedModel
        import os
        os.chdir("/")
        instrument("another")
        usage = {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3}
        model = ScriptedModel(replies=[AIMessage("", usage_metadata=usage)])
        (RunnableLambda(lambda text: record_tool(id)(1) and text) | model).invoke("hi")
    """
    assert cli("run", "job", "--", sys.executable, "-c", code).returncode == 0
    record = only_record(store)
    assert (record["tool_calls"], record["tokens"], calls(store)[0]["run"]) == (1, 3, record["run_id"])
    assert not records(store, "another")


SLOW = """
    import sys
    from arcaeon_instrument import Recorder, record_tool
    recorder = Recorder("default")
    with recorder.run("slow") as run:
        @record_tool(recorder=recorder)
        def wait():
            print(run.id, flush=True)
            sys.stdin.readline()

        wait()
"""


def sealed(*options):
    return json.loads(cli("seal", "--json", *options).stdout)


def test_a_run_is_killed_only_once_its_owner_is_gone_and_then_has_a_leaf(store):
    owner = start_python(SLOW, stdin=subprocess.PIPE)
    run = owner.stdout.readline().strip()
    assert sealed()["open_runs"] == [run] and "ends the run" in cli("prove", run).stderr
    owner.kill()
    owner.communicate()
    assert [sealed()["written_off"] for _ in range(2)] == [{run: "killed"}, {}]
    assert (
        only_record(store).items()
        >= {"status": "killed", "tool_calls": 1, "cost": None, "tokens": None}.items()
    )
    with earlier(-1):
        seal(open_store(store))
    assert (proof_of(run)["sealed"], proof_of(run)["date"]) == (True, date(0)) and verdict(store)


def test_an_abandoned_run_that_ends_after_all_has_one_leaf(store):
    owner = start_python(SLOW, stdin=subprocess.PIPE)
    run = owner.stdout.readline().strip()
    assert "no open run" in cli("seal", "--abandon", "0" * 32).stderr
    assert sealed("--abandon", run)["written_off"] == {run: "abandoned"}
    with earlier(-1):
        assert seal(open_store(store)).days[0].n_runs == 1
    owner.communicate("go on\n")
    with earlier(-2):
        assert seal(open_store(store)).days[0].n_runs == 0
    assert proof_of(run)["record"]["status"] == "abandoned" and cli("prove", run, "--verify").returncode == 0


def test_a_command_that_outlives_its_wrapper_keeps_the_run_open(store):
    with subprocess.Popen(
        [*RUN, "sh", "-c", "echo ready; read line"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as wrapper:
        wrapper.stdout.readline()
        wrapper.kill()
        wrapper.wait()
        assert len(sealed()["open_runs"]) == 1
    eventually(lambda: sealed()["written_off"])


@pytest.mark.parametrize(
    "script",
    [
        "{} /bin/echo hi >/dev/full 2>/dev/null; echo $?",
        "{} touch made >&-; echo $?",
        "{} sh -c '(sleep 0.5; echo late) & echo early' | cat",
        "{} sh -c 'echo a; echo b >&2; echo c' 2>&1 | cat",
        "{} yes | head -n 1",
        "env -i {} /usr/bin/env | grep -v ARCAEON",
        "echo 'echo bare' >script; chmod +x script; {} ./script",
    ],
)
def test_a_command_behaves_as_it_does_by_itself(script):
    alone, wrapped = (
        subprocess.run(
            script.format(prefix), shell=True, capture_output=True, timeout=60, env={"PATH": os.defpath}
        )
        for prefix in ("", shlex.join(RUN))
    )
    assert (wrapped.stdout, wrapped.stderr) == (alone.stdout, alone.stderr)


def test_output_to_a_file_is_counted(store):
    subprocess.run(f"echo old >log; {shlex.join(RUN)} echo four >>log 2>&1", shell=True, check=True)
    assert only_record(store)["output_bytes"] == 5


def test_a_run_is_not_written_off_while_its_lock_or_its_ledger_cannot_be_read(store):
    owner = start_python(SLOW, stdin=subprocess.PIPE)
    run = owner.stdout.readline().strip()
    shutil.move(store / "private" / "spool" / "owners", "owners")
    assert sealed()["open_runs"] == [run]
    shutil.move("owners", store / "private" / "spool" / "owners")
    owner.communicate("go on\n")
    original = ledger_of(store, "default").read_bytes()
    tampering.rewrite(ledger_of(store, "default"), tampering.edited)
    assert [sealed()["written_off"] for _ in range(2)] == [{}, {}]
    ledger_of(store, "default").write_bytes(original)
    with earlier(-1):
        assert seal(open_store(store)).days[0].n_runs == 1
    assert proof_of(run)["record"]["status"] == "ok" and cli("prove", run, "--verify").returncode == 0
