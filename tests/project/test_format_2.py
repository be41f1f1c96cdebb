"""What release 0.4.0 stored still opens, whole, and can be added to."""

import json
import shutil
import sqlite3
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import pytest
from helpers import DATA, calls, command, envelopes, record, rows

from arcaeon_instrument._internal.store.opening import open_store

STRICTEST = ("verify", "--trust", "trust.txt", "--strict", "--require", "signed,complete")


@pytest.fixture(autouse=True)
def sample(tmp_path, monkeypatch):
    shutil.copytree(DATA / "format-2", tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", "content.key")


def test_it_verifies_and_reads_as_it_did(store):
    then = [json.loads(line) for line in Path("calls.jsonl").read_text().splitlines()]
    assert command(*STRICTEST) == 0
    assert all(now.items() >= call.items() for now, call in zip(calls(store), then, strict=True))
    assert [call["result"]["refunded"] for call in calls(store, subject="customer-812")] == [500, 500, 501]
    assert [call["on_behalf_of"] for call in calls(store, subject="customer-555")] == ["clerk-31"]


def test_the_specification_is_enough_to_decrypt_it(store):
    bound = {row["artefact"]["digest"][-64:] for row in rows(store) if "artefact" in row}
    digests = {sha256(envelope).hexdigest() for envelope in envelopes(store)}
    assert len(digests) == 12
    assert digests <= bound


def test_it_can_be_added_to_erased_from_and_given_a_new_key(store, monkeypatch):
    record(store)
    assert command("erase", "--subject", "customer-904", "--reason", "asked") == 0
    assert command("content-key", "rotate", "--out", "next.key") == 0
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", "next.key")
    assert command(*STRICTEST) == 0
    assert [call["content"] for call in calls(store, subject="customer-812")] == [
        "intact",
        "intact",
        "erased",
    ]


def test_its_inbox_still_opens(store):
    with closing(sqlite3.connect(store / "private" / "spool" / "inbox.sqlite")) as database:
        database.executescript(Path("inbox.sql").read_text())
    with open_store(store).inbox() as inbox:
        (spans,) = inbox.take(inbox.traces("", "", 10))
    assert b"waiting in the inbox" in spans.notes
