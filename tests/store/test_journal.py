"""A busy writer's journal: what it saves, what it brings back, and what it must not keep."""

import errno
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from decryption import decrypted
from faults.machine import Agent, Power, assert_sound, recorded
from helpers import API_KEY, DATA, calls, cli, content_of, ledger_of, record, rows, stored_bytes, verdict

from arcaeon_instrument import Ledger, RecordingError, context, record_tool
from arcaeon_instrument._internal.proof.signing import sign_if_possible
from arcaeon_instrument._internal.store.folder.journal import JOURNAL_BYTES, SYNCS_BEFORE_A_JOURNAL
from arcaeon_instrument._internal.store.opening import open_store

BUSY = SYNCS_BEFORE_A_JOURNAL + 2


@pytest.fixture
def power(monkeypatch, store):
    with closing(Power(monkeypatch, store)) as power:
        yield power


@pytest.fixture
def agent(store, power):
    """Return an agent that is busy enough for each further call to go through the journal."""
    agent = Agent(store)
    with agent.recorder:
        agent.act(BUSY)
        yield agent


@pytest.fixture
def after_a_cut(agent, power):
    agent.act(10)
    return power.cut("restarted")


def journals(store):
    return sorted((store / "private" / "journal").glob("*/*"))


def test_a_busy_writer_syncs_once_a_call_and_leaves_no_journal(store, agent, power):
    power.synced.clear()
    agent.act(10)
    assert power.synced == journals(store) * 10
    assert [path.stat().st_mode & 0o777 for path in journals(store)] == [0o600]
    agent.recorder.close()
    assert journals(store) == [] and verdict(power.cut("restarted"), strict=True)
    assert recorded("restarted") == agent.effects


def test_a_checkpoint_does_not_cost_a_busy_writer_its_journal(store, agent, power):
    before = journals(store)
    agent.recorder.flush()
    agent.act(2)
    power.synced.clear()
    agent.act(10)
    assert power.synced == before * 10
    assert_sound(power.cut("restarted"), agent.effects)


def test_calls_after_another_writers_checkpoint_are_brought_back(store, agent, power):
    agent.act(3)
    other = open_store(store)
    sign_if_possible(other, other.ledgers())
    agent.act(10)
    restarted = power.cut("restarted")
    assert verdict(restarted).ok is not False
    assert_sound(restarted, agent.effects)


def test_a_quiet_writer_makes_none(store, power):
    record(store, 5)
    assert not (store / "private" / "journal").exists()


def test_verify_is_bounded_until_the_journal_is_replayed(agent, power):
    agent.recorder.flush()  # A ledger that was never signed would be bounded for that reason too.
    agent.act(12)
    after_a_cut = power.cut("restarted")
    before = stored_bytes(after_a_cut)
    assert agent.effects[-1].encode() not in decrypted(content_of(after_a_cut))
    assert verdict(after_a_cut).verified_scope == "bounded_journal_unreplayed"
    assert verdict(after_a_cut, strict=True).ok is False
    assert cli("verify", ledger_of(after_a_cut)).returncode == 3
    assert cli("verify", "--store", after_a_cut).returncode == 3 and stored_bytes(after_a_cut) == before
    assert len(cli("log", "--json", "--store", after_a_cut).stdout.splitlines()) == len(agent.effects)
    assert cli("verify", "--store", after_a_cut).returncode == 0 and journals(after_a_cut) == []


@pytest.mark.parametrize("kept", [ledger_of, content_of])
def test_rows_or_content_alone_are_brought_back(store, agent, after_a_cut, kept):
    shutil.copy(kept(store), kept(after_a_cut))
    assert verdict(after_a_cut).ok is None
    assert_sound(after_a_cut, agent.effects)
    lost = {digest for row in rows(after_a_cut) for digest in row.get("lost", ())}
    assert lost <= {rows(store)[-1]["artefact"]["digest"]}  # Nothing has synced the last end row.


def test_a_journal_that_an_earlier_release_left_is_replayed():
    sample = shutil.copytree(DATA / "journal-1" / "agent-audit", Path("sample"))
    assert verdict(sample).ok is None
    assert len(recorded(sample)) == 28 and verdict(sample, strict=True)


def test_holes_are_filled(store, agent, after_a_cut):
    for file in (ledger_of, content_of):
        whole = file(store).read_bytes()
        synced = file(after_a_cut).stat().st_size
        file(after_a_cut).write_bytes(whole[: synced + 100] + bytes(512) + whole[synced + 612 :])
    assert verdict(after_a_cut).verified_scope == "bounded_journal_unreplayed"
    assert_sound(after_a_cut, agent.effects)


def test_a_power_cut_during_the_replay_loses_nothing(agent, after_a_cut, monkeypatch):
    with closing(Power(monkeypatch, after_a_cut.absolute())) as power:
        for path in [after_a_cut, *after_a_cut.rglob("*")]:
            fd = os.open(path, os.O_RDONLY)
            os.fsync(fd)
            os.close(fd)
        cuts = []
        power.before_sync = lambda: cuts.append(power.cut(f"cut-{len(cuts)}", random.Random(len(cuts))))
        record(after_a_cut)
    assert len(cuts) > 3
    for cut in cuts:
        assert_sound(cut, agent.effects, may_have_a_hole=True)


def test_the_journal_wraps_around_and_large_calls_pass_it_by(store, agent, power):
    (journal,) = journals(store)
    written = 0
    for number, padding in enumerate([20_000] * 55 + [100, 50_000, 100, 100, 100, 7000, 100]):
        agent.act(padding=padding)
        written += padding
        if number in (23, 24, 25, 26, 27) or number > 54:
            assert_sound(power.cut(f"cut-{number}"), agent.effects)
    assert written > 2 * JOURNAL_BYTES and journal.stat().st_size == JOURNAL_BYTES
    assert power.synced[-1] == journal


def test_writers_that_take_turns_each_have_their_calls_back(store, agent, power):
    other = Agent(store, agent.effects)
    with other.recorder:
        for turn, (writer, times) in enumerate(
            [(agent, 3), (other, 25), (agent, 1), (other, 1), (agent, 25)]
        ):
            writer.act(times)
            assert_sound(power.cut(f"cut-{turn}"), agent.effects)
            assert turn != 1 or len(journals(store)) == 2


def test_threads_share_a_journal(store, agent, power):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: agent.act(40, padding=4000), range(4)))
    assert_sound(power.cut("restarted"), agent.effects)


def test_what_is_signed_is_in_the_files_themselves(agent, power):
    agent.act(5)
    agent.recorder.internal.writers[0].checkpoint()
    restarted = power.cut("restarted")
    shutil.rmtree(restarted / "private" / "journal")
    assert verdict(restarted, strict=True) and recorded(restarted) == agent.effects


@pytest.mark.parametrize("seed", range(8))
def test_damaged_bytes_cost_only_the_calls_from_there_on(store, agent, after_a_cut, seed):
    rng = random.Random(seed)
    (journal,) = journals(after_a_cut)
    whole = journal.read_bytes()
    spared = rng.randrange(BUSY + 1, len(agent.effects) - 1)
    call = next(each["call"] for each in calls(store) if each["arguments"]["effect"] == agent.effects[spared])
    at = whole.index(call.encode())
    rest = [b"", rng.randbytes(5000), b"\xff" * JOURNAL_BYTES, b"?" + whole[at + 1 :]][seed % 4]
    journal.write_bytes(whole[:at] + rest)
    assert verdict(after_a_cut).ok is None
    assert_sound(after_a_cut, agent.effects[:spared])
    assert recorded(after_a_cut)[:-1] == agent.effects[:spared]


@pytest.mark.parametrize(
    "litter",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(random.Random(1).randbytes(2 * JOURNAL_BYTES)),
        lambda path: path.mkdir(),
        lambda path: (path.parent.rmdir(), path.parent.touch()),
    ],
)
def test_litter_among_the_journals_stops_nothing(store, power, litter):
    record(store)
    folder = store / "private" / "journal" / "billing"
    folder.mkdir(parents=True)
    litter(folder / "litter")
    assert verdict(store)
    agent = Agent(store)
    with agent.recorder:
        agent.act(BUSY + 2)
    assert_sound(store, agent.effects)


def test_a_journal_that_cannot_be_read_is_neither_passed_nor_dropped(agent, after_a_cut, monkeypatch):
    (journal,) = journals(after_a_cut)
    real = Path.open
    failures = []

    def failing(path, *arguments, **options):
        if path.name == journal.name and failures:
            raise failures.pop()
        return real(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", failing)
    failures.append(OSError(errno.EIO, "Input/output error"))
    assert verdict(after_a_cut).ok is None
    failures.append(OSError(errno.EIO, "Input/output error"))
    with pytest.raises(RecordingError):
        record(after_a_cut)
    assert_sound(after_a_cut, agent.effects)


def test_calls_whose_place_was_taken_become_a_gap_even_if_the_first_try_fails(
    store, after_a_cut, monkeypatch
):
    shutil.copy(content_of(store), content_of(after_a_cut))
    Ledger(ledger_of(after_a_cut)).append({"op": "note"})
    assert verdict(after_a_cut).verified_scope == "bounded_journal_unreplayed"

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    restarted = Agent(after_a_cut)
    with monkeypatch.context() as patch, pytest.raises(RecordingError):
        patch.setattr(os, "write", full)
        restarted.act()
    restarted.act()
    restarted.recorder.close()
    assert [row["reason"] for row in rows(after_a_cut) if row["op"] == "gap"] == ["journal_overwritten"]
    assert verdict(after_a_cut) and not verdict(after_a_cut, require={"complete"})


@pytest.mark.parametrize("call", ["pwrite", "fdatasync"])
def test_a_failing_journal_falls_back_on_the_files(agent, power, monkeypatch, call):
    real = getattr(os, call)

    def failing(fd, *arguments):
        if "/journal/" in os.readlink(f"/proc/self/fd/{fd}"):
            raise OSError(errno.EIO, "Input/output error")
        return real(fd, *arguments)

    agent.act(3)
    monkeypatch.setattr(os, call, failing)
    agent.act(BUSY + 3)
    assert_sound(power.cut("restarted"), agent.effects)


def test_a_deleted_journal_is_not_relied_on(store, agent, power):
    agent.act(3)
    shutil.rmtree(store / "private" / "journal")
    agent.act()
    restarted = power.cut("restarted")
    shutil.rmtree(restarted / "private" / "journal")
    assert_sound(restarted, agent.effects)


def test_a_secret_is_masked_before_it_reaches_the_journal(store, agent):
    record_tool(lambda text: text, recorder=agent.recorder)(f"marker {API_KEY}")
    assert b"marker" in decrypted(journals(store)[0]) and API_KEY.encode() not in stored_bytes(store)


def erase(store):
    assert cli("erase", "--subject", "customer-812", "--reason", "asked", "--store", store).returncode == 0


@pytest.mark.parametrize("when", ["live", "after a cut"])
def test_erased_content_is_in_no_byte_of_a_journal(store, agent, power, when):
    with context(subject="customer-812"):
        agent.act(3)
    erased = [b"customer-812", *(agent.effects.pop().encode() for _ in range(3))]
    agent.act(2)
    assert all(each in decrypted(journals(store)[0]) for each in erased)
    target = store if when == "live" else power.cut("restarted")
    erase(target)
    if when == "live":
        agent.act(BUSY + 3)
    assert_sound(target, agent.effects)
    assert not any(each in stored_bytes(target) for each in erased)


def test_erasure_finds_content_that_only_a_torn_journal_has(agent, power):
    with context(subject="customer-812"):
        agent.act()
    restarted = power.cut("restarted")
    (journal,) = journals(restarted)
    journal.write_bytes(bytes(16) + journal.read_bytes()[16:])
    assert b"customer-812" in stored_bytes(restarted)
    erase(restarted)
    assert b"customer-812" not in stored_bytes(restarted) and verdict(restarted)
