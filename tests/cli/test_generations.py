import json
import shutil
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
import tampering
from helpers import (
    calls,
    checkpoints_of,
    cli,
    envelopes,
    ledger_of,
    record,
    reports,
    rows,
    start_python,
    stored_bytes,
    verdict,
)

from arcaeon_instrument import Ledger, record_tool


def test_a_call_may_span_a_rotation(store, recorder):
    record_tool(lambda: cli("rotate").stdout, recorder=recorder)()
    recorder.flush()
    (call,) = calls(store)
    assert call["result"] == "billing has ended; new rows go to billing@2.\n"
    assert rows(store)[-1]["op"] == "ledger.close" and rows(store, "billing@2")[0]["reason"] == "rotated"
    assert verdict(store, strict=True, require={"complete"})
    assert cli("prove", "--call", call["call"]).stdout.count('"row"') == 2


def test_writers_lose_nothing_to_rotations_and_add_nothing_to_a_closed_generation(store):
    record(store)
    code = """
        from arcaeon_instrument import Recorder, record_tool
        list(map(record_tool(id, recorder=Recorder("billing")), range(900)))
    """
    writers = [start_python(code) for _ in range(2)]
    assert [cli("rotate").returncode for _ in range(4)] == [0] * 4
    assert [writer.communicate()[1] for writer in writers] == ["", ""]
    assert verdict(store, strict=True, require={"complete"}) and len(calls(store)) == 1801
    assert all(rows(store, report.name)[-1]["op"] == "ledger.close" for report in reports(store)[:-1])


def test_the_next_generation_shows_a_cut_of_the_one_before(store):
    record(store, 2)
    record(store, 2)
    cli("rotate")
    tampering.cut_both(store, "billing")
    assert verdict(store).first_break == "billing: truncated: it has 6 rows, but billing@2 holds 11"


def test_a_crash_between_closing_and_opening_is_finished_by_the_next_writer(store):
    record(store)
    Ledger(ledger_of(store)).append({"op": "ledger.close"})
    record(store)
    assert verdict(store, strict=True) and rows(store, "billing@2")[0]["reason"] == "rotated"


def test_retiring_removes_rows_and_content_and_is_never_silent(store, recorder, monkeypatch):
    tool, now = record_tool(lambda word: None, recorder=recorder), time.time_ns()
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time_ns", lambda: now - 3 * 86_400 * 10**9)
        tool("ancient")
    tool("dated")
    cli("rotate")
    since = datetime.now(UTC).isoformat()
    tool("current")
    recorder.flush()
    assert "in use" in cli("retire", "billing", "--through", 2).stderr
    assert "would be retired" in cli("retire", "billing", "--through", 1, "--dry-run").stdout and verdict(
        store
    )
    assert cli("retire", "billing", "--through", 1).stdout == "billing is retired.\n"
    assert "already" in cli("retire", "billing", "--through", 1).stdout
    assert (
        not any(word in stored_bytes(store) for word in (b"ancient", b"dated"))
        and not ledger_of(store).exists()
    )
    assert [
        cli("verify", *more).returncode for more in ([], ["--since", "2001-01-01"], ["--since", since])
    ] == [3, 3, 0]
    assert [call["arguments"] for call in calls(store)] == [{"word": "current"}]
    assert cli("head").returncode == cli("pin", "--witness", "pins.jsonl").returncode == 0


def test_after_damage_an_operator_can_verify_what_followed_and_retire_the_rest(store):
    record(store)
    tampering.remint(store, "billing")
    record(store)
    since = datetime.now(UTC).isoformat()
    assert (cli("verify").returncode, cli("verify", "--since", since).returncode) == (1, 0)
    assert "It was broken" in cli("retire", "billing", "--through", 1).stdout
    done = cli("verify")
    assert done.returncode == 3 and "Generation 1 was broken when it was retired" in done.stdout


def forge(store, name, row):
    lines = [*ledger_of(store, name).read_bytes().splitlines(), json.dumps(row)]
    ledger_of(store, name).write_bytes(b"".join(tampering.reminted(lines)))


def test_nothing_can_be_added_to_an_ended_generation(store):
    record(store)
    cli("rotate")
    assert "has ended" in cli("append", ledger_of(store), "{}").stderr and verdict(store)
    forge(store, "billing", {"op": "tool.start", "call": "1", "tool": "forged"})
    assert "after the ledger had ended" in verdict(store).first_break and cli("log").returncode == 1


def test_an_ended_generation_shows_that_the_next_was_dropped(store):
    record(store)
    cli("rotate")
    tampering.drop(store, "billing@2")
    assert verdict(store).verified_scope == "bounded_successor_missing"
    assert cli("verify", ledger_of(store)).returncode == 3


def test_only_a_signed_row_retires_a_generation(store):
    record(store)
    cli("rotate")
    tampering.drop(store, "billing")
    forge(store, "billing@2", {"op": "retired", "generation": 1})
    assert verdict(store).first_break == "billing: the ledger's file is missing"


def test_a_witness_overrules_a_backdated_generation(store, monkeypatch):
    record(store)
    cli("pin", "--witness", "pins.jsonl")
    ledger_of(store).unlink()
    checkpoints_of(store).unlink()
    monkeypatch.setattr(time, "time_ns", lambda: 10**18)
    record(store)
    cli("pin", "--witness", "pins.jsonl")
    assert cli("verify", "--since", "2020-01-01").returncode == 0
    assert cli("verify", "--since", "2020-01-01", "--witness", "pins.jsonl").returncode == 1


def test_retiring_keeps_the_content_of_a_later_generation_that_is_damaged(store):
    record(store)
    cli("rotate")
    record(store, 3)
    backup = ledger_of(store, "billing@2").read_bytes()
    tampering.rewrite(ledger_of(store, "billing@2"), lambda lines: lines[:1])
    record(store)
    assert cli("retire", "billing", "--through", 1).returncode == 0
    ledger_of(store, "billing@2").write_bytes(backup)
    assert [+report.findings.content for report in reports(store)] == [{}, {"intact": 6}, {"intact": 2}]
    assert len(envelopes(store)) == 8


def test_a_generation_that_is_retired_while_it_is_checked_is_no_break(store):
    record(store, 400)
    cli("rotate")
    once = [("retire", "billing", "--through", 1)]
    result = verdict(store, progress=lambda _, done, __: done and once and cli(*once.pop()))
    assert not once and result.verified_scope == "bounded_retired"


@pytest.mark.parametrize("command", [["pin", "--witness", "pins.jsonl"], ["rotate"]])
def test_an_auditors_copy_is_not_made_into_another_store(store, command):
    record(store)
    shutil.rmtree(store / "private")
    before = stored_bytes(store)
    assert "where the agent writes" in cli(*command).stderr and stored_bytes(store) == before


def test_after_a_lost_seed(store, witness, namespace):
    record(store, 1, namespace)
    cli("pin", "--witness", witness.url)
    (store / "private" / "signing.key").unlink()
    assert (cli("rotate").returncode, cli("rotate", "--new-key").returncode) == (1, 0)
    assert cli("pin", "--witness", witness.url).returncode == 0
    Path("policy").write_text(cli("key").stdout)
    assert [
        cli("verify", "--witness", witness.url, *more).returncode for more in ([], ["--trust", "policy"])
    ] == [3, 0]


def test_after_restoring_an_older_backup(store, witness, namespace):
    record(store, 1, namespace)
    shutil.copytree(store, "backup")
    for command in (["rotate"], ["rotate"], ["pin", "--witness", witness.url]):
        cli(*command)
    shutil.rmtree(store)
    shutil.copytree("backup", store)
    assert cli("rotate", "--witness", witness.url).stdout.endswith(f"go to {namespace}@4.\n")
    record(store, 1, namespace)
    assert cli("pin", "--witness", witness.url).returncode == 0
    since = ["--since", datetime.now(UTC).isoformat()]
    assert [cli("verify", "--witness", witness.url, *more).returncode for more in ([], since)] == [1, 0]
