"""What release 0.1.0 stored still opens, whole, and can be added to."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from helpers import DATA, PROJECT, calls, cli, command, raw_bytes, record, reports, stored_bytes
from witnesses import WitnessProcess

from arcaeon_instrument import Recorder, WitnessStore, context, record_tool, verify_file
from arcaeon_instrument._internal.proof.trust import TrustFile


@pytest.fixture(autouse=True)
def sample(tmp_path):
    shutil.copytree(DATA / "format-1", tmp_path, dirs_exist_ok=True)


def standing(store):
    found = reports(store, trust=TrustFile.read("policy.txt"), witnesses=[WitnessStore("pins.jsonl")])
    return [
        (report.name, report.verdict.verified_scope, report.attestation.witnessed_through)
        for report in found[:3]
    ]


def test_it_verifies_and_reads_as_it_did(store):
    assert standing(store) == [
        ("billing", "bounded_retired", 0),
        ("billing@2", "full", 14),
        ("billing@3", "full", 5),
    ]
    then = [json.loads(line) for line in Path("calls.jsonl").read_text().splitlines()]
    assert all(now.items() >= call.items() for now, call in zip(calls(store), then, strict=True))
    assert len(calls(store, subject="customer-812")) == 4
    assert cli("verify-proof", "proof.json", "--trust", "policy.txt").returncode == 0


def test_a_recorder_and_its_witness_carry_on_from_it(store, monkeypatch):
    with closing(sqlite3.connect("witness/witness.db")) as database:
        database.executescript(Path("witness/witness.sql").read_text("utf-8"))
    monkeypatch.setenv("ARCAEON_WITNESS_KEY", Path("witness-bearer-key.txt").read_text())
    record(store)
    with WitnessProcess(Path("witness")) as witness:
        assert cli("pin", "--witness", witness.url).returncode == 0
    assert standing(store)[-1] == ("billing@3", "full", 7)


def test_its_plain_content_is_searched_and_erased_beside_encrypted_content(store):
    with Recorder("billing", store=store) as recorder, context(subject="customer-812"):
        record_tool(lambda: "MARKER", recorder=recorder)()
    assert b"MARKER" not in raw_bytes(store)
    assert b"customer-812" in raw_bytes(store)
    assert [call["content"] for call in calls(store, subject="customer-812")] == ["intact"] * 5
    said = command("erase", "--subject", "customer-812", "--reason", "asked", output=True)
    assert "stay readable, because that content was stored without encryption" in said
    assert [call["content"] for call in calls(store, subject="customer-812")] == ["erased"] * 5
    assert b"MARKER" not in stored_bytes(store)
    assert b"customer-812" not in stored_bytes(store)
    assert [report.verdict.ok for report in reports(store)[1:3]] == [True, True]


def test_its_day_is_still_anchored_and_sealing_carries_on(store):
    (day,) = (store / "days").glob("2*.json")
    said = cli(
        "verify-proof", "run-proof.json", day, "--trust", "policy.txt", "--tsa-root", "tsa-root.pem"
    ).stdout
    assert "PASS anchored by the timestamp authority" in said and "pending" in said and "FAIL" not in said
    assert list(json.loads(cli("seal", "--json").stdout)["written_off"].values()) == ["killed"]
    assert reports(store)[-1].verdict.ok is True


def test_the_specifications_example_verifies():
    example = (
        (PROJECT / "docs" / "format.md").read_text("utf-8").partition("```jsonl\n")[2].partition("```")[0]
    )
    Path("example.jsonl").write_text(example, "utf-8")
    assert verify_file("example.jsonl", strict=True).ok
