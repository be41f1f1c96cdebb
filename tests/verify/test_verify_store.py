"""`verify_store()` gives the verdicts of the `verify` command."""

import json
import shutil
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

import pytest
from helpers import command, ledger_of, record

from arcaeon_instrument import InvalidInputError, verify_store


def test_it_says_what_the_command_says(store):
    record(store, 2)
    record(store, namespace="support")
    verdict = verify_store(store)
    assert verdict
    assert asdict(verdict) == json.loads(command("verify", "--json", output=True))
    assert [each["calls"] for each in verdict.ledgers] == [2, 1]
    assert len(verify_store(namespace="support", since=datetime(2020, 1, 1, tzinfo=UTC)).ledgers) == 1


def test_an_edit_is_a_break(store):
    record(store)
    ledger_of(store).write_text(ledger_of(store).read_text().replace('"count"', '"mount"'))
    verdict = verify_store(store)
    assert not verdict
    assert verdict.ok is False
    assert verdict.first_break.startswith("line ")


def test_a_store_that_was_made_again_fails_against_the_trust_file(store):
    record(store)
    Path("trust").write_text(command("key", output=True))
    assert verify_store(store, trust="trust", require="signed")
    shutil.rmtree(store)
    record(store)
    assert verify_store(store)
    assert not verify_store(store, trust="trust")


def test_only_the_witness_shows_that_an_old_copy_was_restored(store):
    record(store)
    shutil.copytree(store, "old")
    record(store)
    command("pin", "--witness", "pins.jsonl")
    assert verify_store(store, witness="pins.jsonl", require=["witnessed"])
    assert verify_store("old")
    assert verify_store("old", witness=[Path("pins.jsonl")]).ok is False


@pytest.mark.parametrize(
    "options", [{"require": "singed"}, {"namespace": "biling"}, {"trust": ""}, {"witness": ""}]
)
def test_a_mistake_is_refused_rather_than_verified(store, options):
    record(store)
    with pytest.raises((InvalidInputError, OSError)):
        verify_store(store, **options)


def test_an_absent_store_is_not_verified(store):
    with pytest.raises(InvalidInputError, match="no ledgers"):
        verify_store(store)
