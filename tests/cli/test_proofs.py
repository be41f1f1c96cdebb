import json
import shutil
from pathlib import Path

import pytest
import tampering
from helpers import calls, cli, ledger_of, record, run_python

from arcaeon_instrument._internal.packs.prove import prove_call
from arcaeon_instrument._internal.proof.trust import TrustFile
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.verify.proofs import check_call_proof


def check(proof, *options):
    return cli("verify-proof", "-", *options, stdin=json.dumps(proof).encode())


@pytest.fixture
def proof(store):
    record(store, 3)
    Path("policy").write_text(cli("key").stdout)
    return json.loads(cli("prove", "--call", calls(store)[1]["call"][:8], "--content").stdout)


def test_a_proof_is_checked_without_the_store_and_needs_a_trusted_key(store, proof):
    shutil.rmtree(store)
    assert (check(proof, "--trust", "policy").returncode, check(proof).returncode) == (0, 3)
    assert "NOT CHECKED whose key" in check(proof).stdout
    assert check({**proof, "rows": proof["rows"][:1]}, "--trust", "policy").returncode == 3
    record(store)
    Path("policy").write_text(cli("key").stdout)
    assert check(proof, "--trust", "policy").returncode == 1


@pytest.mark.parametrize(
    ("field", "old", "new"),
    [
        ("row", '"ok"', '"error"'),
        ("proof", "index 4", "index 5"),
        ("proof", "\n8\n", "\n7\n"),
        ("envelope", ":1}", ":2}"),
    ],
)
def test_any_change_fails(proof, field, old, new):
    assert old in proof["rows"][1][field]
    proof["rows"][1][field] = proof["rows"][1][field].replace(old, new)
    done = check(proof, "--trust", "policy")
    assert done.returncode == 1 and "FAIL" in done.stdout


def test_what_is_no_proof_of_the_call_fails(proof):
    for wrong in ({**proof, "call": "0" * 32}, {**proof, "rows": []}, {"rows": 1}, []):
        assert check(wrong, "--trust", "policy").returncode == 1
    assert (
        "no signed row" in cli("prove", "--call", "0" * 32).stderr
        and "hex" in cli("prove", "--call", "x").stderr
    )


def test_content_is_disclosed_only_on_request(store, proof):
    assert "envelope" in proof["rows"][0] and '"salt' not in cli("prove", "--call", proof["call"]).stdout


def test_every_call_is_provable_across_blocks_with_or_without_the_cache(store):
    record(store, 700)
    trust, ids = TrustFile.parse(cli("key").stdout), [call["call"] for call in calls(store)]
    for number, call in enumerate(ids[::9] + ids[126:130] + ids[-2:]):
        if number == 40:
            shutil.rmtree(store / "cache")
        assert {check.ok for check in check_call_proof(prove_call(open_store(store), call), trust)} == {True}
    tampering.rewrite(ledger_of(store), tampering.edited)
    assert "does not match its checkpoint" in cli("prove", "--call", ids[0]).stderr


def test_a_killed_agents_call_is_signed_for_its_proof(store):
    run_python("import os, arcaeon_instrument as a; a.record_tool(os._exit)(0)")
    cli("prove", "--call", calls(store)[0]["call"], "--out", "proof.json")
    Path("policy").write_text(cli("key").stdout)
    done = cli("verify-proof", "proof.json", "--trust", "policy")
    assert done.returncode == 3 and "unfinished" in done.stdout and "FAIL" not in done.stdout


def test_a_proof_carries_its_cosignatures(store, witness, namespace):
    record(store, 1, namespace)
    cli("pin", "--witness", witness.url)
    record(store, 1, namespace)
    Path("policy").write_text(cli("key", "--witness", witness.url).stdout)
    proofs = [json.loads(cli("prove", "--call", call["call"]).stdout) for call in calls(store)]
    assert [check(proof, "--trust", "policy").returncode for proof in proofs] == [0, 1]


def test_a_proof_that_is_not_json_is_refused_with_the_place():
    assert "line 1 column" in cli("verify-proof", "-", stdin=b'{"a": 1,}').stderr


def test_a_proof_with_content_is_written_for_its_owner_alone(store):
    record(store)
    assert cli("prove", "--call", calls(store)[0]["call"], "--content", "--out", "proof.json").returncode == 0
    assert Path("proof.json").stat().st_mode & 0o777 == 0o600
