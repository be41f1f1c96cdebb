"""A verdict does not depend on whether workers took part in it."""

import os
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
from days import earlier
from helpers import command, content_of, ledger_of
from tampering import MATRIX, require_a_break

from arcaeon_instrument import Recorder, WitnessStore, context
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.verify import ledger, rows
from arcaeon_instrument._internal.verify.results import combined
from arcaeon_instrument._internal.verify.store import Verifier


@pytest.fixture
def blocks(monkeypatch):
    """Makes a block of every few lines, and counts the blocks that workers have confirmed."""
    confirmed = []
    add = rows.RowCheck.add
    monkeypatch.setattr(ledger, "_SMALLEST_FOR_WORKERS", 0)
    monkeypatch.setattr(rows, "_BLOCK_BYTES", 2000)
    monkeypatch.setattr(rows, "_PROBE_BYTES", 300)
    monkeypatch.setattr(rows.RowCheck, "add", lambda self, block: confirmed.append(add(self, block)))
    return confirmed


def fill(store):
    chance, running = random.Random(1), []
    with Recorder("billing", store=store, durability="os") as recorder:
        for days_ago in (3, 2, 0):
            with earlier(days_ago):
                for number in range(12):
                    with recorder.run("shop"), context(subject=chance.choice("abc")):
                        running.append(recorder.call("pay", {"n": number}, via="test", remote=True).start())
                        if chance.random() < 0.8:
                            running.pop(chance.randrange(len(running))).succeed()
                    if number % 5 == 0:
                        assert command("pin", "--witness", "pins.jsonl") == 0
                if days_ago == 2:
                    assert command("seal") == command("rotate") == 0
        assert command("erase", "--subject", "a", "--reason", "asked") == 0
        assert command("erase", "--older-than", "2d", "--reason", "old") == 0
        recorder.call("pay", via="test").succeed()
    assert command("pin", "--witness", "pins.jsonl") == 0


def change_something(store, chance):
    path = chance.choice([ledger_of(store), ledger_of(store, "billing@2"), content_of(store)])
    lines = path.read_bytes().splitlines(keepends=True)
    at = chance.randrange(len(lines))
    middle = chance.randrange(len(lines[at]) - 1)
    lines[at] = chance.choice(
        [
            b"",
            lines[at] * 2,
            b"\n" + lines[at],
            b"\xef\xbb\xbf" + lines[at],
            lines[at][:middle] + b"7" + lines[at][middle + 1 :],
            b" " * (len(lines[at]) - 1) + b"\n",
            lines[at].replace(b"\n", b"\r\n"),
            chance.choice(lines),
        ]
    )
    path.write_bytes(b"".join(lines))


@pytest.mark.extended
def test_workers_give_the_same_reports_as_one_process(store, blocks):
    fill(store)
    verdicts = Counter()
    for seed in range(30):
        copy = Path(shutil.copytree(store, f"copy-{seed}"))
        if seed:
            change_something(copy, random.Random(seed))
        witnesses = [WitnessStore("pins.jsonl")]
        alone, shared = (
            Verifier(witnesses=witnesses, workers=each).store(open_store(copy)) for each in (1, 2)
        )
        assert [each.as_json() for each in shared] == [each.as_json() for each in alone], seed
        verdicts[combined(shared).ok] += 1
    assert verdicts[True] and verdicts[False] > 10 and len(blocks) > 300


@pytest.mark.extended
@pytest.mark.parametrize("tamper", MATRIX)
def test_tampering_is_a_break_with_workers(store, blocks, monkeypatch, tamper):
    monkeypatch.setattr("arcaeon_instrument._internal.cli.verify.usable_cores", lambda: 2)
    monkeypatch.setattr(rows, "_BLOCK_BYTES", 1)
    require_a_break(store, "billing", tamper, "pins.jsonl")
    assert blocks


def test_a_worker_that_dies_changes_nothing(store, blocks, monkeypatch):
    fill(store)
    monkeypatch.setattr(rows.BlockChecker, "__call__", lambda *_: os._exit(1))
    assert combined(Verifier(workers=2).store(open_store(store))).ok is True
    assert blocks == []
