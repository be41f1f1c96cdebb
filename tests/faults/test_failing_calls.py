"""Each file system call of an operation fails in turn: once with EIO, or from then on with a full disk."""

import errno
import itertools
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from days import earlier, record_runs
from faults.machine import Agent, Failing, assert_sound, keyless
from helpers import command, content_of, raw_bytes, stored_bytes, verdict

from arcaeon_instrument import ArcaeonError, RecordingError, context
from arcaeon_instrument._internal.proof.sealing import seal
from arcaeon_instrument._internal.recording import background, writer
from arcaeon_instrument._internal.retention.erase import Selection, carry_out, finish_erasures, plans_for
from arcaeon_instrument._internal.store.folder.journal import SYNCS_BEFORE_A_JOURNAL
from arcaeon_instrument._internal.store.opening import open_store

FAULTS = {
    "one I/O error": {},
    "a full disk": {
        "names": ("write", "pwrite", "fdatasync", "mkdir", "replace"),
        "code": errno.ENOSPC,
        "lasting": True,
    },
}


@pytest.fixture(params=FAULTS)
def each_call(request, monkeypatch, scale, tmp_path):
    """Return a generator of fresh stores, each with a later fault. It ends when no fault is met."""
    for name in ("fdatasync", "fsync"):
        monkeypatch.setattr(os, name, lambda fd: None)  # The power stays on, so syncs are not needed.
    # With no other thread at the files, the calls come in the same order each time.
    monkeypatch.setattr(background.syncs, "run", lambda job: None)
    monkeypatch.setattr(writer, "start_thread", lambda job, name: False)
    monkeypatch.setattr(writer, "last_writes", set())

    def cases(template=None, quick_step=3):
        options = FAULTS[request.param]
        for at in itertools.count(1, scale(quick_step // (3 if options else 1), 1)):
            store = tmp_path / f"store-{at}"
            fault = Failing(monkeypatch, at, **options)
            if template:
                shutil.copytree(template, store)
            yield store, fault
            if not fault.failed:
                assert at > 1
                return
            shutil.rmtree(store)

    return cases


@pytest.mark.parametrize(
    "calls_before", [0, 1, SYNCS_BEFORE_A_JOURNAL, SYNCS_BEFORE_A_JOURNAL + 3], ids="after {} calls".format
)
def test_an_append(each_call, monkeypatch, calls_before):
    monkeypatch.setattr("arcaeon_instrument._internal.store.folder.journal.JOURNAL_BYTES", 16 << 10)
    for store, fault in each_call(quick_step=3 if calls_before else 11):
        agent = Agent(store)
        agent.act(calls_before)
        try:
            with fault:
                agent.act()
        except RecordingError:
            assert len(agent.effects) == calls_before
        else:
            assert len(agent.effects) == calls_before + 1
        agent.act()
        agent.recorder.close()
        assert verdict(store, strict=True, require={"complete"}), fault.failed
        assert_sound(store, agent.effects)


@pytest.mark.parametrize("subjects_before", [1, 2], ids=["a new batch of keys", "a spare key"])
def test_an_append_for_a_new_subject(each_call, subjects_before):
    for store, fault in each_call():
        agent = Agent(store)
        for number in range(subjects_before):
            agent.act_for(f"customer-{number}")
        with suppress(RecordingError), fault:
            agent.act_for("customer-812")
        agent.act_for("customer-812")
        agent.recorder.close()
        assert not keyless(store), fault.failed
        assert verdict(store, strict=True, require={"complete"}), fault.failed
        assert_sound(store, agent.effects)


def test_a_rotation_of_the_content_key(each_call):
    agent = Agent("template")
    with agent.recorder:
        for number in range(3):
            agent.act_for(f"customer-{number}")
    old = Path("template/private/content.key").read_bytes().strip()
    for store, fault in each_call("template", quick_step=17):
        with suppress(OSError), fault:
            command("content-key", "rotate", "--store", store)
        assert verdict(store, strict=True, require={"complete"}), fault.failed
        assert command("content-key", "rotate", "--store", store) == 0
        assert old not in raw_bytes(store), fault.failed
        assert_sound(store, agent.effects)


def test_an_append_that_finds_a_torn_tail(each_call):
    agent = Agent("template")
    with agent.recorder:
        agent.act(2)
    for path in Path("template").rglob("*.jsonl"):
        path.write_bytes(path.read_bytes() + b'{"half": "a ro')
    for store, fault in each_call("template", quick_step=7):
        restarted = Agent(store, list(agent.effects))
        with suppress(RecordingError), fault:
            restarted.act()
        restarted.act()
        restarted.recorder.close()
        assert verdict(store, strict=True), fault.failed
        assert_sound(store, restarted.effects)
        assert b'{"half": "a ro' in stored_bytes(store / "private" / "torn"), fault.failed


@pytest.mark.parametrize("is_the_first", [True, False])
def test_a_checkpoint(each_call, is_the_first):
    for store, fault in each_call(quick_step=7):
        agent = Agent(store)
        if not is_the_first:
            agent.act()
            agent.recorder.flush()
        agent.act()
        with suppress(OSError, ArcaeonError), fault:
            agent.recorder.internal.writers[0].checkpoint()
        assert verdict(store).ok is not False, fault.failed
        agent.recorder.close()
        assert_sound(store, agent.effects)


def test_a_seal(each_call):
    runs = record_runs("template", 2, days_ago=2)
    with earlier(1):
        seal(open_store("template"))
    runs += record_runs("template", 2, days_ago=1)
    for store, fault in each_call("template", quick_step=23):
        with suppress(OSError, ArcaeonError), fault:
            seal(open_store(store))
        assert verdict(store).ok is not False, fault.failed
        seal(open_store(store))
        sealed = b"".join(path.read_bytes() for path in (store / "days").glob("2*.json"))
        assert [sealed.count(run.encode()) for run in runs] == [1] * 4, fault.failed
        assert_sound(store, [])


def test_an_erasure(each_call):
    agent = Agent("template")
    with agent.recorder:
        agent.act(SYNCS_BEFORE_A_JOURNAL + 2)
        with context(subject="customer-812"):
            agent.act()
        erased = agent.effects.pop().encode()
        assert erased in stored_bytes("template")
        key = json.loads(content_of("template").read_bytes().split()[-1])["key"].encode()
        shutil.copytree("template", "killed")  # The copy still has its journal.

    def erase(store):
        finish_erasures(store)
        carry_out(store, plans_for(store, Selection(["customer-812"])))
        store.erase_leftovers([b'"customer-812"'])

    for store, fault in each_call("killed", quick_step=37):
        try:
            with fault:
                erase(open_store(store))
        except (OSError, ArcaeonError):
            assert verdict(store).ok is not False, fault.failed
            erase(open_store(store))
        assert erased not in stored_bytes(store), fault.failed
        assert key not in raw_bytes(store / "private"), fault.failed
        assert_sound(store, agent.effects)


@pytest.mark.parametrize(
    "look",
    [
        lambda store: store.key_values("days").names(),
        lambda store: store.key_values("days").read("index.json"),
        lambda store: store.content_days("billing"),
        lambda store: store.ledgers(),
    ],
    ids=["a collection", "a value in it", "content", "ledgers"],
)
def test_an_io_error_is_not_taken_for_absence(store, monkeypatch, look):
    opened = open_store(store)
    with pytest.raises(OSError, match="Input/output"), Failing(monkeypatch, 1):
        look(opened)
