"""`verify-proof` on runs, and the standalone script held to its verdicts."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tampering
from days import date, day, proof_of, record_runs
from helpers import DATA, PROJECT, SHARED, cli, ledger_of

from arcaeon_instrument._internal.cli.output import exit_code
from arcaeon_instrument._internal.proof.day_files import chain_hash
from arcaeon_instrument._internal.verify.store import Verifier


def standalone(*files):
    script = shutil.copy(PROJECT / "arcaeon_instrument" / "verify_proof.py", ".")
    done = subprocess.run([sys.executable, "-I", "-S", script, *files], capture_output=True, text=True)
    assert not done.stderr and "Never checked here" in done.stdout
    return done


def test_a_run_is_provable_before_midnight(store):
    run = record_runs(store, 200)[7]
    Path("policy").write_text(cli("key").stdout)
    assert cli("prove", run[:8], "--verify", "--out", "proof.json").returncode == 0
    assert proof_of(run)["sealed"] is False and standalone("proof.json").returncode == 3
    assert [cli("verify-proof", "proof.json", *more).returncode for more in (["--trust", "policy"], [])] == [
        0,
        3,
    ]


def double_the_last_leaf(proof, sealed):
    sealed["leaves"].append({**sealed["leaves"][-1], "run_id": "g"})
    sealed["n_runs"] += 1


def move_to_another_day(proof, sealed):
    for each in (proof, sealed):
        each.update(date="2001-01-01", chain_hash=chain_hash(each["prev"], "2001-01-01", each["root"]))


CHANGES = {
    "nothing": lambda proof, sealed: None,
    "cost": lambda proof, sealed: proof["record"].update(cost=0.01),
    "run id": lambda proof, sealed: proof.update(run_id="0" * 32),
    "stored leaf": lambda proof, sealed: proof.update(stored_leaf_hash="0" * 64),
    "path": lambda proof, sealed: proof["merkle_path"].pop(),
    "proof's date": lambda proof, sealed: proof.update(date=date(0)),
    "proof's prev": lambda proof, sealed: proof.update(prev="1" * 64),
    "row": lambda proof, sealed: proof["inclusion"].update(
        row=proof["inclusion"]["row"].replace('"op"', ' "op"')
    ),
    "count": lambda proof, sealed: sealed.update(n_runs=2),
    "a leaf less": lambda proof, sealed: sealed["leaves"].pop(),
    "a leaf twice": double_the_last_leaf,
    "another day": move_to_another_day,
    "no record": lambda proof, sealed: proof.update(record=[]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_both_verifiers_catch_each_change(store, change):
    record_runs(store, days_ago=2)
    runs = record_runs(store, 3, days_ago=1)
    cli("seal")
    Path("policy").write_text(cli("key").stdout)
    proof, sealed, file = proof_of(min(runs)), day(store, 1), store / "days" / f"{date(1)}.json"
    CHANGES[change](proof, sealed)
    Path("proof.json").write_text(json.dumps(proof, indent=1), "utf-8-sig", newline="\r\n")
    file.write_text(json.dumps(sealed))
    ours = cli("verify-proof", "proof.json", file, "--trust", "policy")
    assert ours.returncode == standalone("proof.json", file).returncode == (change != "nothing"), ours.stdout


def test_the_chain_of_days_is_checked_as_far_as_it_is_given(store):
    record_runs(store, days_ago=3)
    (run,) = record_runs(store, days_ago=1)
    cli("seal")
    Path("policy").write_text(cli("key").stdout)
    cli("prove", run, "--out", "proof.json")
    first, middle, last = (store / "days" / f"{date(ago)}.json" for ago in (3, 2, 1))

    def status(*more):
        return cli("verify-proof", "proof.json", *more, "--trust", "policy").returncode

    assert (status(last), status(), status(shutil.copy(last, ".")), status(first)) == (0, 3, 3, 1)
    first.write_bytes(first.read_bytes().replace(b"odd", b"old"))
    assert status(last) == 1
    middle.unlink()
    assert status(last) == 3


LEDGER_CHANGES = {
    "nothing": list,
    "edit": tampering.edited,
    "cut": lambda lines: lines[:-2],
    "re-mint": lambda lines: tampering.reminted(tampering.edited(lines)),
    "windows": lambda lines: [b"\xef\xbb\xbf", *(line.replace(b"\n", b"\r\n") for line in lines)],
    "torn": lambda lines: [*lines, b'{"op'],
}


@pytest.mark.parametrize("change", LEDGER_CHANGES)
def test_the_script_gives_the_librarys_verdict_on_a_store_ledger(store, change):
    record_runs(store, 2)
    record_runs(store, 3)
    tampering.rewrite(ledger_of(store), LEDGER_CHANGES[change])
    expected = 0 if change in ("nothing", "windows") else 1
    assert (
        standalone(ledger_of(store)).returncode
        == cli("verify", "--strict", ledger_of(store)).returncode
        == expected
    )


def test_the_script_gives_the_librarys_verdict_on_known_faults():
    for path in (DATA / "ledger-faults").glob("*.jsonl"):
        assert standalone(path).returncode == exit_code(Verifier(strict=True).path(path)[0].verdict.ok), path


@pytest.mark.extended
def test_runvouchs_published_proof():
    published = SHARED / "data" / "vectors" / "runvouch" / "proof-2026-08-25.json"
    Path("edited.json").write_text(published.read_text().replace('"cost": 0.0,', '"cost": 0.01,'))
    for check in (lambda path: cli("verify-proof", path), standalone):
        sound, edited = check(published), check("edited.json")
        assert (sound.returncode, edited.returncode) == (3, 1) and "FAIL" not in sound.stdout
        assert "4178697a28c799a9ee597f81e5ab402d7fc26602072d15ffca12b6dcae2b5733" in edited.stdout
        assert "0848cd92f876625b6d8b5ae7fa22ad0c0111e1ee39d4d056c8df2b236584d928" in edited.stdout


@pytest.mark.extended
def test_opentimestamps_own_examples():
    folder = SHARED / "data" / "vectors" / "ots"
    block = json.loads((folder / "block-358391.json").read_text())
    done = cli("verify-anchor", folder / "hello-world.txt", "--block-header", block["header_hex"])
    assert done.returncode == 0 and f"block 358391 ({block['block_hash']})" in done.stdout
    assert cli("verify-anchor", folder / "empty", "--block-header", block["header_hex"]).returncode == 1
    for name in ("incomplete.txt", "two-calendars.txt", "unknown-notary.txt", "different-blockchains.txt"):
        assert cli("verify-anchor", folder / name).returncode == 3
