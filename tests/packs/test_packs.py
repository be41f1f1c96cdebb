import json
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import msgspec
import pytest
from evidence import fill
from helpers import PROJECT, alter_envelope, cli, content_of, record, start_python
from hypothesis import given
from hypothesis import strategies as st

from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.packs.build import proofs_for
from arcaeon_instrument._internal.packs.excerpt import Excerpt, rendered
from arcaeon_instrument._internal.proof import merkle
from arcaeon_instrument._internal.proof.signing import newest_record
from arcaeon_instrument._internal.store.opening import open_store


@pytest.fixture
def filled(store, monkeypatch):
    fill(store, monkeypatch)


def packed(*options):
    assert (done := cli("pack", "--subject", "x", "--out", "x.zip", *options)).returncode == 0, done.stderr
    with ZipFile("x.zip") as pack:
        return {name: pack.read(name) for name in pack.namelist()}


def checked(*options):
    """Returns the exit codes of `verify-proof` and the standalone script, and what the first printed."""
    ours = cli("verify-proof", "x.zip", "--trust", "keys", *options)
    with ZipFile("x.zip") as pack:
        alone = subprocess.run(
            [sys.executable, "-I", "-S", pack.extract("verify_proof.py"), "x.zip"], capture_output=True
        )
    return ours.returncode, alone.returncode, ours.stdout


def forge(files, change):
    """Changes a pack as someone who knows the format would, and makes its report again to match."""
    excerpt = msgspec.json.decode(files["evidence.json"], type=Excerpt)
    change(excerpt, files)
    with ZipFile("x.zip", "w") as pack:
        for name, data in (
            files | {"evidence.json": msgspec.json.encode(excerpt), "report.html": rendered(excerpt)}
        ).items():
            pack.writestr(name, data)


@pytest.mark.parametrize("complete", [[], ["--complete"]])
def test_a_pack_verifies_and_holds_nothing_of_anyone_else(store, filled, complete):
    record(store, namespace="tenant-b")
    everything = b"".join(packed("--namespace", "billing", *complete).values())
    assert b"first" in everything and not any(
        word in everything for word in (b"other-customer", b'"private\\"', b"tenant-b")
    )
    ours, alone, said = checked(*complete)
    assert (ours, alone, "holds that seal" in said) == (0, 0, True)
    assert ("billing recorded for x, as of" in said and "anyone's: 2." in said) == bool(complete)
    assert cli("verify-proof", "x.zip").returncode == 3 and checked("--complete")[0] == (0 if complete else 1)


def test_a_pack_with_one_call_removed_fails_only_when_complete(store, filled):
    def remove(excerpt, files):
        ledger = excerpt.ledgers[0]
        call = next(json.loads(each.row)["call"] for each in ledger.rows if '"wipe"' in each.row)
        ledger.rows = [each for each in ledger.rows if call not in each.row]
        opened, name = open_store(store), LedgerName("billing")
        ledger.proofs = proofs_for(opened, name, newest_record(opened, name), ledger.rows)

    forge(packed(), remove)
    assert checked()[:2] == (0, 0)
    forge(packed("--complete"), remove)
    assert checked("--complete")[:2] == (1, 1) and "which concerns x, is in the pack" in checked()[2]


def row_with(excerpt, text):
    return next(each for each in excerpt.ledgers[0].rows if text in f"{each.row}{each.envelope}")


def edit(holder, field, old, new):
    setattr(holder, field, getattr(holder, field).replace(old, new))


FORGERIES = {
    "a row": (lambda e, _: edit(row_with(e, '"denied", "sub'), "row", "denied", "ok"), 1),
    "an envelope": (lambda e, _: edit(row_with(e, "first"), "envelope", "first", "other"), 1),
    "content withheld": (lambda e, _: setattr(row_with(e, "first"), "envelope", None), 3),
    "a row with no proof": (
        lambda e, _: e.ledgers[0].rows.append(type(e.ledgers[0].rows[0])(999, '{"op": "x"}', None)),
        3,
    ),
    "a time that sorts wrongly": (lambda e, _: e.filters.update(until="2999-01-01 00:00:00Z"), 1),
    "another opening": (lambda e, _: setattr(e, "opening", "00" * 32), 3),
    "a cut ledger": (
        lambda _, f: f.update(
            {"ledgers/billing.jsonl": b"".join(f["ledgers/billing.jsonl"].splitlines(True)[:-4])}
        ),
        1,
    ),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_no_forgery_passes_either_verifier(filled, forgery):
    change, code = FORGERIES[forgery]
    forge(packed("--complete"), change)
    assert checked()[:2] == (code, code)


def test_a_changed_report_or_day_or_a_cut_file_fails(filled):
    files = packed()
    for name in ("report.html", "verify_proof.py", next(name for name in files if name.startswith("days/"))):
        with ZipFile("x.zip", "w") as pack:
            for each, data in files.items():
                pack.writestr(
                    each,
                    data.replace(b"first", b"other").replace(b'root":"', b'root":"0')
                    if each == name
                    else data,
                )
        assert checked()[0] == 1
    Path("x.zip").write_bytes(Path("x.zip").read_bytes()[:900])
    assert cli("verify-proof", "x.zip").returncode == 1


def test_a_ledger_that_the_keys_name_cannot_be_left_out(store, filled):
    packed("--complete")
    record(store, namespace="second")
    Path("keys").write_text(cli("key").stdout)
    assert checked()[0] == 3 and "second, which the trust file names" in checked()[2]


def test_erased_content_and_a_rotation_are_no_faults(store, filled):
    cli("rotate", "billing")
    cli("erase", "--subject", "x", "--reason", "asked")
    Path("keys").write_text(cli("key").stdout)
    packed("--complete")
    assert checked()[:2] == (0, 0) and "were erased, as the ledger records: 12" in checked()[2]


def test_rows_are_witnessed_only_as_far_as_the_cosignature(store, filled, witness, namespace):
    record(store, namespace=namespace)
    cli("pin", "--namespace", namespace, "--witness", witness.url)
    Path("keys").write_text(cli("key", "--witness", witness.url).stdout)
    for code in (0, 3):
        cli("pack", "--namespace", namespace, "--out", "x.zip")
        assert checked()[0] == code
        record(store, namespace=namespace)


def test_a_pack_of_a_ledger_that_is_being_written(filled):
    code = """
        import time
        from arcaeon_instrument import Recorder, context, record_tool
        tool = record_tool(time.sleep, recorder=Recorder("billing"))
        with context(subject="x"):
            tool(0)
            print(flush=True)
            while True:
                tool(0.002)
    """
    with start_python(code) as agent:
        try:
            agent.stdout.readline()
            packed("--complete")
        finally:
            agent.kill()
    assert checked("--complete")[:2] == (0, 0) and ", as of 20" in checked()[2]


def test_no_pack_is_made_of_a_broken_record(store, filled):
    alter_envelope(store, b"first", b"other")
    assert cli("pack", "--subject", "x", "--out", "x.zip").returncode == 1 and not Path("x.zip").exists()


def test_the_gate_passes_only_on_exit_0(store, filled):
    def gate():
        command = ["sh", PROJECT / "integrations/ci-gate/gate.sh", store, "keys"]
        return subprocess.run(
            command, env={"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}, capture_output=True
        ).returncode

    assert gate() == 0
    content_of(store).unlink()
    assert gate() != 0


@given(st.integers(1, 70), st.sets(st.integers(0, 69)))
def test_a_proof_of_many_leads_to_the_root_with_its_own_leaves_only(size, chosen):
    hashes = [merkle.leaf_hash(bytes([n])) for n in range(size)]
    leaves = {at: hashes[at] for at in sorted(chosen) if at < size}
    proof = merkle.prove_many(
        list(leaves), size, lambda level, at: merkle.root_of(hashes[at << level : at + 1 << level])
    )
    assert merkle.root_of_many(leaves, size, proof) == merkle.root_of(hashes)
    for at in leaves:
        assert merkle.root_of_many(leaves | {at: bytes(32)}, size, proof) != merkle.root_of(hashes)
