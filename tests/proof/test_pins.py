"""The Arcaeon-compatible witness API, compared with Arcaeon itself."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest
import tampering
from arcaeon.record import ledger as theirs
from helpers import DATA

import arcaeon_instrument as ours
from arcaeon_instrument import Head, Ledger, WitnessStore, publish_head, verify_against_witness

FAULTS = DATA / "ledger-faults"


@pytest.fixture
def ledger():
    ledger = Ledger("log.jsonl")
    for _ in range(3):
        ledger.append({"status": "ok"})
    return ledger


@pytest.fixture
def pins():
    return WitnessStore("pins.jsonl")


CHANGES = {
    "consistent": lambda ledger, pins: ledger.append({}),
    "truncated": lambda ledger, pins: tampering.rewrite(ledger.path, lambda lines: lines[:1]),
    "rewritten": lambda ledger, pins: tampering.rewrite(
        ledger.path, lambda lines: tampering.reminted(tampering.edited(lines))
    ),
    "local_broken": lambda ledger, pins: tampering.rewrite(ledger.path, tampering.edited),
    "witness_broken": lambda ledger, pins: pins.path.write_text(
        pins.path.read_text().replace('"rows": 3', '"rows": 2')
    ),
    "no_record": lambda ledger, pins: tampering.rewrite(pins.path, lambda lines: lines[:1]),
}


@pytest.mark.parametrize("publisher", [ours, theirs])
@pytest.mark.parametrize("expected", CHANGES)
def test_all_six_verdicts_agree_with_arcaeon_on_either_ones_pins(ledger, pins, publisher, expected):
    for namespace in ("other", "n"):
        publisher.publish_head(publisher.WitnessStore(pins.path), namespace, publisher.Ledger(ledger.path))
    CHANGES[expected](ledger, pins)
    mine = verify_against_witness(pins, "n", ledger)
    other = theirs.verify_against_witness(theirs.WitnessStore(pins.path), "n", theirs.Ledger(ledger.path))
    assert (mine.verdict, bool(mine)) == (expected, expected == "consistent")
    assert {**asdict(mine), "detail": ""} == {**asdict(other), "detail": ""}


@pytest.mark.parametrize("name", ["edit_declare", "remint_repin"])
def test_arcaeons_false_greens_are_gone(name):
    pins = WitnessStore(shutil.copy(FAULTS / f"{name}.pins.jsonl", "."))
    ledger = Ledger(FAULTS / f"{name}.jsonl")
    assert verify_against_witness(pins, "n", ledger).verdict == "rewritten"
    with pytest.raises(ValueError, match="rewritten"):
        publish_head(pins, "n", ledger)


def test_a_pin_glued_to_a_torn_one_fails_the_stores_own_check():
    assert WitnessStore(FAULTS / "torn.pins.jsonl").verify()["first_break"] == "line 3: not a pin"


def test_a_torn_pin_is_replaced_by_the_next(ledger, pins):
    publish_head(pins, "n", ledger)
    pins.path.write_text(pins.path.read_text() + '{"namespace": "n", "ro')
    publish_head(pins, "n", ledger)
    assert theirs.WitnessStore(pins.path).verify()["ok"] is True and len(pins.history("n")) == 2


def test_what_is_refused(ledger, pins):
    with pytest.raises(ValueError, match="empty"):
        publish_head(pins, "n", Ledger("none.jsonl"))
    assert verify_against_witness(pins, "n", ledger).verdict == "no_record"
    publish_head(pins, "n", ledger)
    for head in (Head("a" * 32, 2, "t"), Head("a" * 32, 3, "t")):
        with pytest.raises(ours.WitnessRefusedError):
            pins.record("n", head)
    with pytest.raises(ValueError, match="does not end in a pin"):
        publish_head(WitnessStore(ledger.path), "n", ledger)
    tampering.rewrite(ledger.path, tampering.edited)
    with pytest.raises(ours.UnverifiedLedgerError):
        publish_head(pins, "n", ledger)
    assert len(pins.history("n")) == 1


def test_a_store_with_only_latest_is_unestablished(ledger, pins):
    publish_head(pins, "n", ledger)
    result = verify_against_witness(type("Client", (), {"latest": pins.latest})(), "n", ledger)
    assert (result.verdict, result.witness_self_integrity) == ("consistent", "unestablished")


def test_concurrent_publishers_make_one_chain_of_pins(ledger, pins):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: publish_head(pins, f"n{number % 3}", ledger), range(40)))
    assert (pins.verify()["ok"], pins.verify()["pins"]) == (True, 40)
