"""What was not checked is never reported as verified, and neither is what an unchecked row excuses."""

import json
import shutil
from pathlib import Path
from zipfile import ZipFile

import pytest
import tampering
from days import date, earlier, record_runs
from helpers import checkpoints_of, command, content_of, ledger_of, record, rows

from arcaeon_instrument import Ledger, context, record_tool

TRUST, WITNESS = ("--trust", "trust"), ("--witness", "pins.jsonl")


def scope_of(*options):
    return json.loads(command("verify", "--json", *options, output=True))["verified_scope"]


def pin_and_write_the_trust_file():
    assert command("pin", *WITNESS) == 0
    Path("trust").write_text(command("key", output=True))


def blank_first_call(store, name="billing"):
    """Overwrites the content of the ledger's first call, and returns that content's digest."""
    bound = next(row["artefact"] for row in rows(store, name) if row["op"] == "tool.start")
    with content_of(store).open("r+b") as file:
        file.seek(bound["source_meta"]["offset"])
        file.write(b" " * bound["source_meta"]["content_length"])
    return bound["digest"]


def test_an_erasure_in_an_earlier_generation_excuses_nothing(store):
    record(store)
    command("rotate")
    record(store)
    pin_and_write_the_trust_file()
    digest = blank_first_call(store, "billing@2")
    with ledger_of(store).open("a") as file:
        file.write(json.dumps({"op": "erased", "digests": [digest]}) + "\n")
    assert scope_of(*TRUST, "--since", "2999-01-01") == "bounded_content_missing"
    assert scope_of(*TRUST, ledger_of(store, "billing@2")) == "bounded_content_missing"


def test_one_file_is_excused_by_a_later_generation_only_if_that_verifies(store):
    with context(subject="x"):
        record(store)
    command("rotate")
    command("erase", "--subject", "x", "--reason", "asked")
    pin_and_write_the_trust_file()
    assert command("verify", ledger_of(store), *TRUST, *WITNESS, "--strict") == 0
    checkpoints_of(store, "billing@2").unlink()
    assert scope_of(ledger_of(store)) == "bounded_erasure_in_doubt"
    assert scope_of(ledger_of(store), *TRUST) == "bounded_erasure_unsigned"
    tampering.rewrite(ledger_of(store, "billing@2"), lambda lines: [lines[0], *lines[2:]])
    assert scope_of(ledger_of(store)) == "bounded_content_missing"


def test_an_erasure_has_to_be_witnessed_if_a_witness_is_asked(store):
    with context(subject="x"):
        record(store)
    pin_and_write_the_trust_file()
    command("erase", "--subject", "x", "--reason", "asked")
    assert (scope_of(*TRUST), scope_of(*WITNESS)) == ("full", "bounded_erasure_unwitnessed")
    command("pin", *WITNESS)
    assert scope_of(*TRUST, *WITNESS) == "full"


def test_erasing_a_day_does_not_excuse_rows_that_came_later(store):
    with earlier(5):
        record(store)
    command("erase", "--older-than", "2d", "--reason", "retention")
    with earlier(5):
        record(store)
    (store / "private" / "content" / "billing" / f"{date(5)}.jsonl").unlink()
    assert scope_of() == "bounded_content_missing"


def test_a_crash_is_no_excuse_for_content_that_a_witness_saw_or_if_nobody_signed_the_excuse(store):
    record(store)
    first_checkpoint = checkpoints_of(store).read_bytes()
    record(store)
    pin_and_write_the_trust_file()
    bound = rows(store)[-1]["artefact"]
    with content_of(store).open("r+b") as file:
        file.truncate(bound["source_meta"]["offset"])
    checkpoints_of(store).write_bytes(first_checkpoint)
    Ledger(ledger_of(store)).append({"op": "recovered", "reason": "content_lost", "lost": [bound["digest"]]})
    assert (scope_of(*TRUST), scope_of(*WITNESS)) == ("bounded_recovery_unsigned", "bounded_content_missing")


def test_a_ledger_that_nobody_has_signed_verifies_only_in_part(store, recorder):
    record_tool(id, recorder=recorder)(1)
    assert scope_of() == "bounded_unsigned"
    assert [command("verify"), command("verify", "--strict")] == [3, 1]
    assert command("verify", shutil.copy(ledger_of(store), "copy.jsonl"), "--strict") == 0
    recorder.flush()
    assert command("verify", "--strict") == 0


def test_require_signed_fails_on_any_row_that_the_right_key_has_not_signed(store, recorder):
    tool = record_tool(id, recorder=recorder)
    tool(1)
    recorder.flush()
    assert command("verify", "--require", "signed", "--require", "complete") == 0
    record("other", namespace="support")
    Path("trust").write_text(command("key", "--store", "other", output=True))
    assert [command("verify", *TRUST, *more) for more in ([], ["--require", "signed"])] == [3, 1]
    tool(2)
    assert [command("verify"), command("verify", "--require", "signed")] == [0, 1]


@pytest.mark.parametrize("name", ["billing@1.jsonl", "billing copy.jsonl", "billing@1000000000.jsonl"])
def test_a_file_that_belongs_to_no_ledger_is_reported_everywhere(store, name):
    record(store)
    Path("trust").write_text(command("key", output=True))
    shutil.copy(ledger_of(store), store / "ledgers" / name)
    assert name in command("verify", output=True)
    assert [command("verify"), command("verify", "--namespace", "billing", "--strict")] == [3, 1]
    assert command("report", "--out", "report.html") == 3
    assert command("pack", "--out", "pack.zip") == 0
    assert command("verify-proof", "pack.zip", *TRUST) == 3


def test_another_subject_key_is_reported_because_searches_would_find_nothing(store):
    record(store)
    record("other")
    for name in ("subject.key", "store.json"):
        shutil.copy(Path("other", "private", name), store / "private")
    assert scope_of() == "bounded_subject_key_changed"


@pytest.mark.parametrize("days_ago", [1, 5])
def test_removing_every_trace_of_the_seals_is_noticed(store, days_ago):
    record_runs(store, days_ago=days_ago)
    command("seal")
    for folder in ("days", "ledgers/days", "private/spool"):
        shutil.rmtree(store / folder)
    assert scope_of() == scope_of(ledger_of(store)) == "bounded_days_missing"
    command("seal")
    assert "is not the day file that a ledger records as sealed" in command("verify", output=True)


def test_sealing_stops_adding_rows_to_an_idle_ledger_and_needs_no_witness(store):
    record_runs(store, days_ago=1)
    record_runs(store)
    pin_and_write_the_trust_file()
    for days_ahead in range(5):
        with earlier(-days_ahead):
            assert command("seal") == command("seal") == 0
    assert [row["date"] for row in rows(store) if row["op"] == "sealed"] == [date(1), date(0)]
    assert command("verify", *TRUST, *WITNESS, "--strict", "--require", "signed,witnessed,complete") == 0


def test_no_pack_is_made_with_the_trust_file_of_another_store(store):
    record(store)
    record("other")
    Path("trust").write_text(command("key", "--store", "other", output=True))
    assert command("report", *TRUST, "--out", "report.html") == 1
    assert command("pack", *TRUST, "--out", "pack.zip") == 1
    assert not Path("pack.zip").exists()


def test_a_pack_with_no_seals_does_not_pass_a_check_of_anchors(store):
    record(store)
    Path("trust").write_text(command("key", output=True))
    command("pack", "--out", "pack.zip")
    anchors = ("--block-header", "00" * 80)
    assert [command("verify-proof", "pack.zip", *TRUST, *more) for more in ((), anchors)] == [0, 3]


def test_a_pack_with_a_file_of_someone_elses_fails(store):
    record(store)
    Path("trust").write_text(command("key", output=True))
    command("pack", "--out", "pack.zip")
    with ZipFile("pack.zip", "a") as pack:
        pack.writestr("summary.html", "Nothing happened.")
    assert command("verify-proof", "pack.zip", *TRUST) == 1


def test_require_signed_applies_to_an_erasure_in_a_generation_that_was_not_asked_for(store):
    record(store)
    command("rotate")
    Ledger(ledger_of(store, "billing@2")).append({"op": "erased", "digests": [blank_first_call(store)]})
    assert scope_of(ledger_of(store), "--require", "signed") == "bounded_erasure_unsigned"


def test_a_search_and_a_report_do_not_believe_an_unsigned_retirement(store):
    record(store)
    command("rotate")
    tampering.drop(store, "billing")
    Ledger(ledger_of(store, "billing@2")).append({"op": "retired", "generation": 1})
    assert command("log") == command("report", "--out", "report.html") == 1


def test_a_report_fails_if_a_namespace_in_the_trust_file_is_gone(store):
    record(store)
    record(store, namespace="support")
    Path("trust").write_text(command("key", output=True))
    tampering.drop(store, "support")
    shutil.rmtree(store / "private" / "content" / "support")
    assert command("report", *TRUST, "--out", "report.html") == 1
    assert command("report", *TRUST, "--namespace", "billing", "--out", "report.html") == 0


def test_a_ledger_from_another_trusted_store_does_not_pass_as_this_stores(store, monkeypatch):
    monkeypatch.setenv("ARCAEON_SUBJECT_KEY", "b" * 64)
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", f"x25519-private:{'c' * 64}")
    record(store)
    record("staging", namespace="support")
    for path in Path("staging", "ledgers").iterdir():
        shutil.copy(path, store / "ledgers")
    for part in ("private/content/support", "private/keyring/keys/support"):
        shutil.copytree(f"staging/{part}", store / part)
    assert scope_of() == "bounded_several_stores"
