"""A folder store reports whatever lies among its records that its listings pass over."""

import shutil

import pytest
from days import record_runs
from helpers import DATA, cli, ledger_of, record

from arcaeon_instrument._internal.store.opening import open_store


@pytest.mark.parametrize(
    "stray",
    [
        "ledgers/billing@1.jsonl",
        "ledgers/billing@02.jsonl",
        "ledgers/billing@1000000000.jsonl",
        "ledgers/billing@0.checkpoints",
        "ledgers/billing.JSONL",
        "ledgers/billing.jsonl.bak",
        "ledgers/.billing.jsonl",
        "ledgers/old/billing.jsonl",
        "ledgers/other.jsonl/inside",
        "ledgers/days/notes.txt",
        "days/2020-1-1.json",
        "private/content/other/2020-01-01.jsonl",
        "private/content/billing/yesterday.jsonl",
        "private/namespaces/other",
    ],
)
def test_a_stray_file_is_described(store, stray):
    record(store)
    (store / stray).parent.mkdir(exist_ok=True)
    shutil.copy(ledger_of(store), store / stray)
    (description,) = open_store(store).unrecognised()
    assert stray.startswith(description.split("'")[1])


def test_a_link_to_nowhere_is_described(store):
    record(store)
    ledger_of(store, "other").symlink_to("nowhere")
    (description,) = open_store(store).unrecognised()
    assert "other.jsonl" in description


def test_an_honest_store_has_nothing_unrecognised(store):
    assert open_store(store).unrecognised() == []
    record_runs(store, 2, days_ago=2)
    record(store, namespace="a.jsonl")
    for command in (["seal"], ["rotate", "billing"], ["retire", "billing", "--through", 1]):
        assert cli(*command, "--store", store).returncode == 0
    for folder in ("ledgers", "days", "private/content", "private/content/billing", "private/namespaces"):
        for litter in (".DS_Store", "._billing.jsonl", "Thumbs.db", ".0123456789abcdef.draft"):
            (store / folder / litter).write_bytes(b"\0")
    assert open_store(store).unrecognised() == []


@pytest.mark.parametrize("sample", ["format-1", "journal-1"])
def test_the_stored_samples_have_nothing_unrecognised(sample):
    assert open_store(DATA / sample / "agent-audit").unrecognised() == []
