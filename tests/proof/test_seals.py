import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import pytest
import tampering
from days import authority, calendar, date, day, earlier, proof_of, record_runs
from helpers import cli, eventually, ledger_of, reports, verdict
from hypothesis import given
from hypothesis import strategies as st

from arcaeon_instrument import SealExporter, instrument, uninstrument
from arcaeon_instrument._internal.proof import day_files
from arcaeon_instrument._internal.proof.sealing import seal
from arcaeon_instrument._internal.store.folder.store import FolderKeyValues
from arcaeon_instrument._internal.store.opening import open_store


def published(store):
    return {path.name: path.read_bytes() for path in (store / "days").iterdir()}


def anchor(store, kind, at=-1):
    return json.loads(published(store)["index.json"])["days"][at][kind]


@given(st.integers(1, 20))
def test_every_path_leads_to_the_root(count):
    leaves = [day_files.hashed(str(number)) for number in range(count)]
    root = day_files.root_of(leaves)
    assert all(
        day_files.climb(leaf, day_files.prove_leaf(at, leaves)) == root for at, leaf in enumerate(leaves)
    )


def test_missed_and_empty_days_are_sealed_once_also_from_several_processes(store):
    old = record_runs(store, 3, days_ago=3) + record_runs(store, 2, days_ago=3, namespace="support")
    record_runs(store, 1, days_ago=1)
    record_runs(store)
    with ThreadPoolExecutor(3) as pool:
        results = [
            json.loads(done.stdout)["sealed"] for done in pool.map(lambda _: cli("seal", "--json"), range(3))
        ]
    assert sorted(results) == [[], [], [date(3), date(2), date(1)]]
    files, (first, empty, last) = published(store), (day(store, ago) for ago in (3, 2, 1))
    assert [leaf["run_id"] for leaf in first["leaves"]] == sorted(old) and first["prev"] == "0" * 64
    assert (empty["root"], empty["prev"], last["n_runs"]) == (sha256().hexdigest(), first["chain_hash"], 1)
    assert empty["prev_file"] == sha256(files[f"{date(3)}.json"]).hexdigest()
    assert not any(word in b"".join(files.values()) for word in (b"billing", b"support", b"nightly"))
    shutil.rmtree(store / "private" / "spool")
    assert cli("seal").returncode == 0 and published(store) == files and verdict(store, strict=True)
    with earlier(-1):
        assert [each.n_runs for each in seal(open_store(store)).days] == [1]


@pytest.mark.parametrize("writes", range(5))
def test_a_crash_at_any_write_loses_and_doubles_no_run(store, monkeypatch, writes):
    runs = record_runs(store, 2, days_ago=2) + record_runs(store, 1, days_ago=1)
    write, left = FolderKeyValues.write, iter(range(writes))

    def write_until_the_crash(*given):
        next(left)
        write(*given)

    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(FolderKeyValues, "write", write_until_the_crash)
        seal(open_store(store))
    assert verdict(store)
    with earlier(-1):
        seal(open_store(store))
    assert sorted(leaf["run_id"] for ago in range(3) for leaf in day(store, ago)["leaves"]) == sorted(runs)


def test_a_late_run_goes_to_the_next_open_day_visibly(store):
    record_runs(store, days_ago=2)
    with earlier(1):
        seal(open_store(store))
    before = day(store, 2)
    (late,) = record_runs(store, days_ago=2)
    assert "with 1 run (1 late)" in cli("seal").stdout and day(store, 2) == before
    done = cli("prove", late, "--verify")
    assert done.returncode == 0 and "LATE" in done.stderr and proof_of(late)["date"] == date(1)


def test_a_removed_day_is_not_sealed_again(store):
    record_runs(store, days_ago=2)
    cli("seal")
    (store / "days" / f"{date(1)}.json").unlink()
    shutil.rmtree(store / "private" / "spool")
    assert "restore it" in cli("seal").stderr and verdict(store).ok is False
    shutil.rmtree(store / "days")
    assert verdict(store).verified_scope == "bounded_days_missing"


@pytest.mark.parametrize(
    "tamper",
    [
        lambda store: tampering.remint_and_resign(store, "billing"),
        lambda store: tampering.cut_both(store, "billing"),
        lambda store: tampering.drop(store, "billing"),
        lambda store: (store / "days" / f"{date(2)}.json").unlink(),
        lambda store: tampering.rewrite(
            store / "days" / f"{date(3)}.json", lambda lines: [lines[0].replace(b"odd", b"old")]
        ),
        lambda store: (store / "ledgers" / "days" / f"{date(1)}.json").write_text("[]"),
    ],
)
def test_seals_cover_every_row_and_each_other(store, tamper):
    for namespace in ("billing", "billing", "support"):
        record_runs(store, days_ago=3, namespace=namespace)
    cli("seal")
    assert verdict(store) and "days/: verified" in cli("verify").stdout
    tamper(store)
    assert verdict(store).ok is False


@pytest.mark.parametrize("tamper", [tampering.remint_and_resign, tampering.cut_both])
def test_a_ledger_that_is_named_by_its_file_is_held_against_the_seals(store, tamper):
    for _ in range(2):
        record_runs(store, days_ago=3)
    cli("seal")
    assert cli("verify", ledger_of(store)).returncode == 0
    tamper(store, "billing")
    done = cli("verify", ledger_of(store))
    assert done.returncode == 1 and "the seal of" in done.stdout
    ledger_of(store).with_suffix(".checkpoints").unlink()
    os.symlink(ledger_of(store), "link.jsonl")
    assert [cli("verify", path).returncode for path in (ledger_of(store), "link.jsonl")] == [1, 1]
    for openings in (store / "ledgers" / "days").iterdir():
        openings.write_text("[]")
    assert cli("verify", ledger_of(store)).returncode == 1


def test_the_exporter_seals_on_its_clock_and_instrument_at_shutdown(store, recorder):
    record_runs(store, days_ago=2)
    with earlier(1):
        exporter = SealExporter(recorder, every_seconds=0.01)
        eventually((store / "days" / "index.json").exists)
        exporter.shutdown()
    instrument("billing", store=store)
    uninstrument()
    assert f"through {date(1)}" in reports(store)[-1].notes[0]


def test_a_stamp_is_missing_then_pending_then_attested_and_never_verified_by_itself(store):
    record_runs(store, days_ago=3)
    (run,) = record_runs(store, days_ago=1)
    file = store / "days" / f"{date(1)}.json"
    with calendar() as service, calendar() as unnamed:
        service.up = False
        done = cli("seal", "--calendar", service.url)
        assert (done.returncode, service.asked, proof_of(run)["ots_status"]) == (1, 1, "missing")
        service.up = True
        assert [cli("seal", "--calendar", service.url).returncode for _ in range(2)] == [0, 0]
        assert [(anchor(store, "ots", at)["status"], anchor(store, "ots", at)["late"]) for at in (0, -1)] == [
            ("pending", True),
            ("pending", False),
        ]
        for done in (cli("verify-anchor", file), cli("prove", run, "--verify")):
            assert (
                done.returncode == 3
                and "pending" in done.stdout + done.stderr
                and "anchored" not in done.stdout + done.stderr
            )
        service.height, asked = 800_000, service.asked
        cli("seal", "--calendar", unnamed.url)
        assert service.asked == asked
        cli("seal", "--calendar", service.url)
    assert (
        anchor(store, "ots")["status"] == "attested" and "block 800000" in cli("verify-anchor", file).stdout
    )

    official = Path(sys.executable).with_name("ots")
    info = subprocess.run(
        [official, "--no-cache", "info", file.with_suffix(".ots")], capture_output=True, text=True
    ).stdout
    assert sha256(file.read_bytes()).hexdigest() in info and "BitcoinBlockHeaderAttestation(800000)" in info
    merkle_root = bytes.fromhex(info.partition("merkle root ")[2][:64])[::-1]
    no_work = bytes(36) + merkle_root + bytes(4) + b"\xff\xff\x7f\x21" + bytes(4)
    assert [
        cli("verify-anchor", file, *more).returncode for more in ([], ["--block-header", no_work.hex()])
    ] == [3, 1]


@pytest.mark.extended
def test_openssl_accepts_our_token_and_so_does_verify_proof(store, tmp_path):
    runs = record_runs(store, days_ago=3) + record_runs(store, days_ago=1)
    with authority(tmp_path / "ours") as url, authority(tmp_path / "other"):
        assert cli("seal", "--tsa", url).returncode == 0
        (store / "days" / f"{date(1)}.tsr").unlink()
        assert cli("seal", "--tsa", url).returncode == 0
    assert cli("prove", runs[0], "--verify", "--tsa-root", "ours/root.pem").returncode == 0
    for run, ago in zip(runs, (3, 1), strict=True):
        file = store / "days" / f"{date(ago)}.json"
        theirs = [
            "openssl",
            "ts",
            "-verify",
            "-data",
            file,
            "-in",
            file.with_suffix(".tsr"),
            "-CAfile",
            "ours/root.pem",
        ]
        assert b"Verification: OK" in subprocess.run(theirs, capture_output=True).stdout
        cli("prove", run, "--out", "proof.json")
        results = [
            cli("verify-proof", "proof.json", file, *more)
            for more in ([], ["--tsa-root", "ours/root.pem"], ["--tsa-root", "other/root.pem"])
        ]
        assert [done.returncode for done in results] == [3, 0, 1] and ("LATE" in results[1].stdout) == (
            ago == 3
        )
    file.write_bytes(file.read_bytes().replace(b"odd", b"old"))
    assert cli("verify-anchor", file, "--tsa-root", "ours/root.pem").returncode == 1


def test_retiring_takes_no_runs_leaf(store):
    record_runs(store, 2, days_ago=1)
    record_runs(store, 3)
    cli("rotate")
    cli("retire", "billing", "--through", 1)
    with earlier(-1):
        seal(open_store(store))
    assert [day(store, ago)["n_runs"] for ago in (1, 0)] == [2, 3] and verdict(
        store
    ).verified_scope == "bounded_retired"


def agent_runs(store, days_ahead):
    """Runs a brief agent, which seals as it stops, with its clock that far ahead. Returns the run's id."""
    with earlier(-days_ahead):
        with instrument("billing", store=store).run("job") as run:
            pass
        uninstrument()
    return run.id


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("wrong_by", [9, 400, 1095, -20_000])
def test_a_wrong_clock_does_not_stop_later_days_from_being_sealed(store, wrong_by, is_first):
    for days_ahead in (wrong_by, 0) if is_first else (0, wrong_by, wrong_by):
        agent_runs(store, days_ahead)
    run = agent_runs(store, 1)
    with earlier(-2):
        seal(open_store(store))
    assert (proof_of(run)["sealed"], proof_of(run)["date"]) == (True, date(-1))
    assert len(published(store)) <= 3 and verdict(store, strict=True)


def test_a_first_process_with_a_clock_in_1970_does_not_cause_decades_of_day_files(store):
    (ancient,) = record_runs(store, days_ago=20_000)
    record_runs(store, days_ago=1)
    assert [each.date for each in seal(open_store(store)).days] == [date(1)]
    assert "LATE" in cli("prove", ancient, "--verify").stderr


def test_runs_are_sealed_while_the_days_are_ahead_and_the_calendar_catches_up(store):
    for days_ahead in (0, 4, 5):
        agent_runs(store, days_ahead)
    assert "some machine's clock was wrong" in cli("verify").stdout
    runs = {today: agent_runs(store, today) for today in range(1, 12)}
    agent_runs(store, 12)
    sealed_on = {today: proof_of(run)["date"] for today, run in runs.items()}
    assert sealed_on[1] == date(-5) and sealed_on[11] == date(-11)
    assert verdict(store, strict=True)


def test_a_long_idle_time_is_sealed_with_the_next_active_day(store):
    record_runs(store, days_ago=30)
    assert [each.date for each in seal(open_store(store)).days] == [date(30)]
    record_runs(store, days_ago=2)
    assert [each.date for each in seal(open_store(store)).days] == [date(ago) for ago in range(29, 0, -1)]
