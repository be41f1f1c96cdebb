"""Signing checkpoints, and what they let `verify` catch."""

import json
import os
import random
import shutil

import pytest
import tampering
from helpers import (
    calls,
    checkpoints_of,
    cli,
    eventually,
    ledger_of,
    record,
    reports,
    rows,
    run_python,
    start_python,
    stored_bytes,
    verdict,
)

from arcaeon_instrument import Recorder, record_tool
from arcaeon_instrument._internal.proof import merkle
from arcaeon_instrument._internal.proof.notes import Checkpoint
from arcaeon_instrument._internal.proof.trust import TrustFile
from arcaeon_instrument._internal.recording import background
from arcaeon_instrument._internal.store.ledger_file import FileSnapshot

SEED = "5eed" * 16


def signed(store):
    return [
        Checkpoint.in_note(json.loads(line)["checkpoint"])
        for line in checkpoints_of(store).read_bytes().splitlines()
    ]


def test_a_process_signs_all_its_rows_at_exit_with_no_set_up(store):
    run_python("from arcaeon_instrument import record_tool; record_tool(id)(1)")
    (report,) = reports(store)
    assert (report.verdict.ok, report.attestation.signed_through, report.attestation.key_is) == (
        True,
        4,
        "found",
    )


def test_a_running_recorder_signs_by_itself(store, monkeypatch):
    monkeypatch.setattr(
        "arcaeon_instrument._internal.recording.writer.checkpoints", background.DelayedJobs("test", 0.01)
    )
    record_tool(id, recorder=Recorder("billing", store=store))(1)
    eventually(lambda: reports(store)[0].attestation.signed_through == len(rows(store)) == 4)


def test_roots_are_those_of_the_lines_across_blocks_and_whatever_the_cache_holds(store):
    rng = random.Random(3)
    cache = store / "cache" / "billing.tree"
    spoilers = [
        lambda: None,
        lambda: cache.write_bytes(rng.randbytes(cache.stat().st_size)),
        lambda: cache.write_bytes(cache.read_bytes()[:-7]),
        lambda: cache.write_bytes(bytes(8) + cache.read_bytes()[8:] * 3),
        lambda: shutil.rmtree(store / "cache"),
        lambda: None,
    ]
    for count, spoil in zip((127, 130, 1, 300, 127, 2), spoilers, strict=True):
        record(store, count)
        spoil()
    leaves = [merkle.leaf_hash(line) for line in ledger_of(store).read_bytes().splitlines()]
    assert all(root == merkle.root_of(leaves[:size]) for _, size, root in signed(store))
    assert signed(store)[-1].size == len(leaves) and verdict(store, strict=True) and len(reports(store)) == 1


def test_signing_does_not_reread_the_ledger(store, monkeypatch):
    record(store, 1500)
    starts = []
    chunks = FileSnapshot.chunks

    def watched(self, start=0, end=None):
        if end is None or end - start > 1 << 14:
            starts.append(start)
        return chunks(self, start, end)

    monkeypatch.setattr(FileSnapshot, "chunks", watched)
    record(store)
    assert min(starts) > ledger_of(store).stat().st_size * 0.9


def test_several_processes_sign_one_history(store):
    code = """
        from arcaeon_instrument import Recorder, record_tool
        recorder = Recorder("billing")
        tool = record_tool(id, recorder=recorder)
        for n in range(40):
            tool(n)
            recorder.flush()
    """
    writers = [start_python(code) for _ in range(4)]
    assert [writer.communicate()[1] for writer in writers] == [""] * 4
    sizes = [checkpoint.size for checkpoint in signed(store)]
    assert sizes == sorted(set(sizes)) and sizes[-1] == len(rows(store)) and verdict(store, strict=True)


def delete_ledger_and_keys(store):
    ledger_of(store).unlink()
    shutil.rmtree(store / "private")


DAMAGE = {
    "cut": lambda store: tampering.rewrite(ledger_of(store), lambda lines: lines[:3]),
    "cut in mid-row": lambda store: os.truncate(ledger_of(store), ledger_of(store).stat().st_size - 30),
    "re-minted": lambda store: tampering.remint(store, "billing"),
    "deleted": delete_ledger_and_keys,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_plain_verify_catches_it_also_after_the_agent_has_started_again(store, damage):
    record(store, 3)
    DAMAGE[damage](store)
    assert verdict(store).ok is False
    evidence = {
        path: path.exists() and path.read_bytes() for path in (ledger_of(store), checkpoints_of(store))
    }
    record(store, 9)
    old, new = reports(store)
    assert (old.verdict.ok, new.verdict.ok) == (False, True)
    assert (new.findings.calls, new.attestation.signed_through) == (9, 20)
    assert evidence == {path: path.exists() and path.read_bytes() for path in evidence}


def test_rows_that_were_edited_before_they_were_signed_are_never_signed(store, recorder):
    record_tool(id, recorder=recorder)(1)
    tampering.rewrite(ledger_of(store), tampering.edited)
    recorder.flush()
    assert not signed(store) and [report.verdict.ok for report in reports(store)] == [False, True]


def test_a_cut_of_unsigned_rows_that_a_writer_saw_is_not_verified(store, recorder):
    tool = record_tool(id, recorder=recorder)
    tool(1)
    recorder.flush()
    tool(2)
    tampering.rewrite(ledger_of(store), lambda lines: lines[:-2])
    tool(3)
    assert verdict(store).verified_scope == "bounded_damage_seen" and verdict(store, strict=True).ok is False


@pytest.mark.parametrize(
    ("lose", "later_scope"),
    [
        (os.unlink, "bounded_checkpoints_missing+damage_seen"),
        (lambda path: path.write_bytes(b""), "bounded_checkpoints_missing"),
    ],
)
def test_missing_checkpoints_stay_a_bound(store, lose, later_scope):
    record(store)
    lose(checkpoints_of(store))
    assert verdict(store).verified_scope == "bounded_checkpoints_missing"
    record(store)
    assert verdict(store).verified_scope == later_scope and len(calls(store)) == 2


def test_a_torn_checkpoint_is_no_break_but_a_false_one_is(store):
    record(store)
    with checkpoints_of(store).open("ab") as file:
        file.write(b'{"ts":"20')
    assert verdict(store)
    record(store)
    assert verdict(store, strict=True) and len(signed(store)) == 3
    checkpoints_of(store).write_bytes(checkpoints_of(store).read_bytes().replace(b"\\n3\\n", b"\\n2\\n"))
    assert "signature" in verdict(store).first_break


@pytest.mark.parametrize(
    "save",
    [lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"), bytes.rstrip, lambda data: data + b"\n"],
)
def test_files_as_an_editor_saves_them_still_verify(store, save):
    record(store, 2)
    for path in (ledger_of(store), checkpoints_of(store)):
        path.write_bytes(save(path.read_bytes()))
    assert verdict(store, strict=True) and reports(store)[0].attestation.signed_through == 6


def test_respelling_a_row_keeps_its_chain_but_not_its_checkpoint(store):
    record(store)
    ledger_of(store).write_bytes(ledger_of(store).read_bytes().replace(b'"op": ', b'"op":'))
    assert verdict(store).first_break.startswith("rewritten")


@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_supplied_seed_is_not_stored_and_gives_the_trust_file(store, tmp_path, monkeypatch, in_a_file):
    (tmp_path / "seed").write_text(f"\ufeff{SEED}\r\n")
    monkeypatch.setenv("ARCAEON_SIGNING_KEY", str(tmp_path / "seed") if in_a_file else SEED)
    record(store)
    monkeypatch.setenv("ARCAEON_SIGNING_KEY", SEED)
    (tmp_path / "trust.txt").write_text(cli("key").stdout)
    monkeypatch.delenv("ARCAEON_SIGNING_KEY")
    assert "is in the trust file" in cli("verify", "--trust", "trust.txt").stdout
    assert "found beside the ledger" in cli("verify").stdout and SEED.encode() not in stored_bytes(store)
    before = ledger_of(store).read_bytes()
    assert all("ARCAEON_SIGNING_KEY" in cli(command).stderr for command in ("key", "rotate"))
    assert ledger_of(store).read_bytes() == before and not (store / "private" / "signing.key").exists()


@pytest.mark.parametrize("value", ["short", "/run/secrets/no-such-file-with-a-long-enough-name"])
def test_an_unusable_seed_is_refused_at_once(monkeypatch, value):
    monkeypatch.setenv("ARCAEON_SIGNING_KEY", value)
    with pytest.raises(ValueError, match="ARCAEON_SIGNING_KEY"):
        Recorder("billing")


def test_a_changed_key_needs_someone_to_vouch_for_it(store):
    record(store)
    old = TrustFile.parse(cli("key").stdout)
    (store / "private" / "signing.key").unlink()
    record(store)
    assert verdict(store).verified_scope == verdict(store, trust=old).verified_scope == "bounded_key_changed"
    assert verdict(store, trust=TrustFile.parse(cli("key").stdout))


def test_a_trust_file_catches_a_store_that_was_signed_again_or_made_again(store):
    record(store)
    record(store, namespace="support")
    trust = TrustFile.parse(cli("key").stdout)
    tampering.drop(store, "support")
    shutil.rmtree(store / "private" / "content" / "support", ignore_errors=True)
    assert verdict(store)
    assert verdict(store, trust=trust).first_break == "support: the ledger's file is missing"
    (store / "private" / "signing.key").unlink()
    tampering.remint_and_resign(store, "billing")
    assert verdict(store) and "another key" in verdict(store, trust=trust).first_break
    shutil.rmtree(store)
    record(store)
    assert verdict(store, trust=trust).ok is False
    record(store, namespace="newer")
    assert verdict(store, trust=trust, namespaces=["newer"]).verified_scope == "bounded_key_not_in_policy"
