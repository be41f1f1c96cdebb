"""No tampering gives a false green against a witness, and no live writer a false red."""

import shutil
from collections import Counter

import pytest
import tampering
from helpers import cli, command, eventually, ledger_of, record, reports, start_python, verdict
from tampering import MATRIX, require_a_break

from arcaeon_instrument._internal.proof.witnesses.publishing import witnesses_named


@pytest.mark.parametrize("kind", ["server", "pin file"])
@pytest.mark.parametrize("tamper", MATRIX)
def test_tampering_is_a_break(store, witness, namespace, tamper, kind):
    where = witness.url if kind == "server" else "pins.jsonl"
    require_a_break(store, namespace, tamper, where)


@pytest.mark.parametrize("tamper", ["re-mint and re-sign", "cut ledger and checkpoints", "remake the store"])
def test_without_a_witness_these_pass_and_verify_says_that_they_could(store, namespace, tamper):
    record(store, 2, namespace)
    record(store, 2, namespace)
    MATRIX[tamper](store, namespace, "pins.jsonl")
    done = cli("verify")
    assert done.returncode == 0 and "Truncation is not ruled out" in done.stdout


def test_a_namespace_that_was_removed_whole_shows(store, witness, namespace):
    for name in (namespace, f"{namespace}-other"):
        record(store, 1, name)
    assert command("pin", "--witness", witness.url, "--witness", "pins.jsonl") == 0
    tampering.drop(store, f"{namespace}-other")
    shutil.rmtree(store / "private" / "content" / f"{namespace}-other")
    assert [command("verify", "--witness", where) for where in (witness.url, "pins.jsonl")] == [1, 3]
    assert command("verify", "--witness", witness.url, "--namespace", namespace) == 0


WRITER = """
    import select, sys
    from arcaeon_instrument import Recorder, WitnessExporter, record_tool
    from arcaeon_instrument._internal.cli.main import commands

    store, namespace, url, rotates = sys.argv[1:]
    recorder = Recorder(namespace, store=store)
    exporter = WitnessExporter(recorder, url, every_seconds=0.3)
    tool = record_tool(id, recorder=recorder)
    count = 0
    while not select.select([sys.stdin], [], [], 0.04)[0]:
        tool(count := count + 1)
        if rotates and count == 30:
            commands.main(["rotate", "--store", store], standalone_mode=False)
"""


def check_during_writes(store, namespace, url, checks):
    """Two processes write, sign and publish, and one rotates. Every tenth check asks the witness."""
    writers = [start_python(WRITER, store, namespace, url, rotates, stdin=-1) for rotates in ("", "yes")]
    asked = witnesses_named(url)
    try:
        eventually(
            lambda: ledger_of(store, namespace).exists() and reports(store, witnesses=asked)[0].verdict
        )
        results = [verdict(store, witnesses=() if number % 10 else asked) for number in range(checks)]
    finally:
        complaints = [writer.communicate("stop")[1] for writer in writers]
    assert complaints == ["", ""] and results[-1].rows > results[0].rows
    assert verdict(store, witnesses=asked, require={"witnessed", "complete"})
    return Counter(result.first_break or result.verified_scope for result in results)


@pytest.mark.parametrize("batches", [1, pytest.param(40, marks=pytest.mark.extended)])
def test_checks_during_live_writes_are_never_red(tmp_path, witness, namespace, batches):
    seen = Counter()
    for batch in range(batches):
        seen += check_during_writes(tmp_path / str(batch), f"{namespace}-{batch}", witness.url, 250)
    # A generation that has just begun is not witnessed yet, and `verify` says so.
    assert seen["full"] + seen["bounded_unwitnessed"] == 250 * batches, seen
