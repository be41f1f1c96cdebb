"""Power cuts at random syncs, each of which keeps a random part of what was not synced yet."""

import itertools
import json
import os
import random
import shutil
from contextlib import closing, suppress
from pathlib import Path

import pytest
from days import earlier
from faults.machine import Agent, Failing, Power, assert_sound, keyless, recorded
from helpers import (
    checkpoints_of,
    cli,
    command,
    content_of,
    ledger_of,
    raw_bytes,
    record,
    rows,
    stored_bytes,
    verdict,
)

from arcaeon_instrument import Ledger, RecordingError, context
from arcaeon_instrument._internal.proof.signing import sign_if_possible
from arcaeon_instrument._internal.retention.erase import Selection, carry_out, finish_erasures, plans_for
from arcaeon_instrument._internal.store import ledger_file
from arcaeon_instrument._internal.store.opening import open_store


@pytest.fixture
def power(monkeypatch, tmp_path):
    with closing(Power(monkeypatch, tmp_path / "disk")) as power:
        yield power


@pytest.mark.parametrize("seed", range(3))
def test_no_acknowledged_call_is_lost(power, scale, seed):
    rng = random.Random(seed)
    effects = []
    cuts = []
    agents = [Agent(power.root / "store", effects) for _ in range(seed + 1)]

    def sometimes_cut():
        if rng.random() < scale(0.06, 1):
            cuts.append((power.cut(f"cut-{len(cuts)}", rng), list(effects)))

    def sign_elsewhere():
        other = open_store(power.root / "store")
        sign_if_possible(other, other.ledgers())

    power.before_sync = sometimes_cut
    for _ in range(scale(10, 40)):
        agent = rng.choice(agents)
        agent.act(rng.choice([1, 2, 25]), padding=rng.choice([0, 0, 3000]))
        for _ in range(rng.choice([0, 1, 4])):
            agent.act_for(f"customer-{rng.randrange(30)}")
        rng.choice([agent.recorder.flush, agent.recorder.close, agent.act, agent.act, sign_elsewhere])()
    power.before_sync = lambda: None
    for agent in agents:
        agent.recorder.close()
    assert cuts
    for disk, acknowledged in cuts:
        assert not keyless(disk / "store"), disk
        if acknowledged or ledger_of(disk / "store").exists():
            assert verdict(disk / "store").ok is not False, disk
        assert_sound(disk / "store", acknowledged, may_have_a_hole=True)
        shutil.rmtree(disk)


def test_a_store_survives_a_cut_at_each_step_of_its_making(power, scale):
    rng = random.Random(1)
    cuts = []
    agent = Agent(power.root / "store")
    power.before_sync = lambda: cuts.extend(
        (power.cut(f"cut-{len(cuts)}", rng), list(agent.effects)) for _ in range(scale(1, 30))
    )
    with agent.recorder:
        agent.act()
    assert len(cuts) > 10
    for disk, acknowledged in cuts:
        assert not keyless(disk / "store"), disk
        assert_sound(disk / "store", acknowledged, may_have_a_hole=True)


def with_a_hole(store, *, signed, length=512, late=0):
    """Make "restarted", a copy with a hole. Return the earlier effects, and the rows from the hole on."""
    agent = Agent(store, durability="os")
    agent.act(3)
    agent.recorder.flush()
    safe = list(agent.effects)
    size = ledger_of(store).stat().st_size
    agent.act(5)
    if signed:
        agent.recorder.flush()
    copy = shutil.copytree(store, "restarted")
    whole = ledger_of(copy).read_bytes()
    agent.recorder.close()
    start = size + 512 - size % 512 + late
    holed = whole[:start] + bytes(length) + whole[start + length :]
    ledger_of(copy).write_bytes(holed)
    return safe, holed[whole.rindex(b"\n", 0, start) + 1 :]


def test_unsynced_rows_with_a_hole_are_set_aside(store):
    safe, torn = with_a_hole(store, signed=False)
    assert verdict("restarted").ok is None and verdict("restarted", strict=True).ok is False
    assert_sound(Path("restarted"), safe, may_have_a_hole=True)
    (kept,) = Path("restarted/private/torn").iterdir()
    named = [row["digest"][-64:] for row in rows("restarted") if row.get("reason") == "torn_tail"]
    assert (kept.read_bytes(), named) == (torn, [kept.name])
    assert cli("verify", "--store", "restarted", "--require", "complete").returncode == 1


def test_a_failure_while_a_hole_is_mended_never_hides_the_loss(store, monkeypatch):
    with_a_hole(store, signed=False)
    for at in itertools.count(1):
        copy = shutil.copytree("restarted", f"try-{at}")
        agent = Agent(copy)
        with (
            suppress(RecordingError),
            Failing(monkeypatch, at, names=["write", "ftruncate", "fdatasync"]) as fault,
        ):
            agent.act()
        agent.recorder.close()
        record(copy)
        assert verdict(copy).ok is False or any(row["op"] == "gap" for row in rows(copy)), fault.failed
        if not fault.failed:
            break
    assert at > 4


@pytest.mark.parametrize("calls_before", range(1, 5))
@pytest.mark.parametrize("sector", ["the one that the signed rows end in", "the next"])
def test_a_second_cut_while_a_hole_is_mended(store, monkeypatch, calls_before, sector):
    agent = Agent(store, durability="os")
    agent.act(calls_before)
    agent.recorder.flush()
    safe = list(agent.effects)
    size = ledger_of(store).stat().st_size
    agent.act(5)
    whole = ledger_of(shutil.copytree(store, "restarted")).read_bytes()
    agent.recorder.close()
    edge = (size | 511) + 1
    start, end = (edge, edge + 512) if sector == "the next" else (size, edge)
    states = [whole[:start] + bytes(end - start) + whole[end:]]
    ledger_of("restarted").write_bytes(states[0])
    shutil.copytree("restarted", "template")
    with monkeypatch.context() as patch:
        patch.setattr(ledger_file, "sync_file", lambda _: states.append(ledger_of("restarted").read_bytes()))
        record("restarted")
    assert len(states) > 2
    for before, after in itertools.pairwise(states):
        for at in range(size - size % 512, len(after), 512):  # Any one sector may reach the disk first.
            if before[at : at + 512] != after[at : at + 512]:
                cut = shutil.copytree("template", f"cut-{len(os.listdir())}")
                ledger_of(cut).write_bytes(before[:at] + after[at : at + 512] + before[at + 512 :])
                assert_sound(Path(cut), safe, may_have_a_hole=True)
                assert any(row["op"] == "gap" for row in rows(cut))


def test_a_hole_before_the_closing_row_undoes_the_rotation(store):
    agent = Agent(store, durability="os")
    agent.act()
    agent.recorder.flush()
    safe = list(agent.effects)
    start = (ledger_of(store).stat().st_size | 511) + 1
    agent.act(5)
    with closing(open_store(store).writer("billing")) as writer:
        writer.rotate(lambda _: shutil.copytree(store, "restarted"))
    agent.recorder.close()
    whole = ledger_of("restarted").read_bytes()
    ledger_of("restarted").write_bytes(whole[:start] + bytes(512) + whole[start + 512 :])
    assert_sound(Path("restarted"), safe, may_have_a_hole=True)


@pytest.mark.parametrize("zeroed", ["its start", "one byte", "many records"])
def test_only_the_last_checkpoint_can_have_a_hole(store, zeroed):
    for _ in range(8):
        record(store)
    path = checkpoints_of(store)
    whole = bytearray(path.read_bytes())
    whole[-1:] = b" " * 512 + b"\n"  # This makes the last record cross a sector's end.
    last = whole.rindex(b"\n", 0, -1) + 1
    start = {"its start": last, "one byte": last + 1 | 511, "many records": whole.index(b"\n") + 1}[zeroed]
    end = (max(start, last) | 511) + 1
    path.write_bytes(whole[:start] + bytes(end - start) + whole[end:])
    assert verdict(store).ok is (zeroed == "its start")
    record(store)
    assert verdict(store).ok is (zeroed == "its start")


@pytest.mark.parametrize(("signed", "length", "late"), [(True, 512, 0), (False, 20, 0), (False, 1, 511)])
def test_zeros_that_no_power_cut_leaves_are_a_break(store, signed, length, late):
    with_a_hole(store, signed=signed, length=length, late=late)
    before = ledger_of("restarted").read_bytes()
    assert verdict("restarted").ok is False
    record("restarted")
    assert verdict("restarted").ok is False and ledger_of("restarted").read_bytes().startswith(before)


def test_a_torn_draft_of_a_marker_names_no_ledger(store):
    record(store)
    (store / "private" / "namespaces" / ".0123456789abcdef.draft").write_text("billin")
    assert verdict(store, strict=True)


def test_an_erasure_that_is_cut_short_can_be_finished_and_a_finished_one_lasts(power, scale):
    rng = random.Random(2)
    cuts = []
    agent = Agent(power.root / "store")

    def erase(path):
        store = open_store(path)
        finish_erasures(store)
        carry_out(store, plans_for(store, Selection(["customer-812"])))
        store.erase_leftovers([b'"customer-812"'])

    with agent.recorder:
        agent.act(20)
        with context(subject="customer-812"):
            agent.act()
        erased = agent.effects.pop().encode()
        assert erased in stored_bytes(power.root)
        (key,) = {
            json.loads(line)["key"] for line in content_of(power.root / "store").read_bytes().split()[-2:]
        }
        # The key's id stays, in the `erased` row. The key itself has to go.
        (file,) = power.root.glob("store/private/keyring/keys/billing/*")
        (wrapped,) = {json.loads(line)["wrapped"] for line in file.read_text().split() if key in line}
        power.before_sync = lambda: cuts.extend(
            power.cut(f"cut-{len(cuts)}", rng) for _ in range(scale(1, 30))
        )
        erase(power.root / "store")
        power.before_sync = lambda: None
        assert erased not in stored_bytes(power.cut("finished"))
        assert wrapped.encode() not in raw_bytes("finished")
    assert len(cuts) > 5
    for disk in cuts:
        assert verdict(disk / "store").ok is not False, disk
        erase(disk / "store")
        assert erased not in stored_bytes(disk), disk
        assert wrapped.encode() not in raw_bytes(disk), disk
        assert not raw_bytes(disk / "store" / "private" / "spool" / "erasures"), disk
        assert_sound(disk / "store", agent.effects, may_have_a_hole=True)


@pytest.mark.parametrize("generation", [1, 2])
def test_a_name_whose_sync_failed_is_synced_before_a_call_relies_on_it(power, monkeypatch, generation):
    for at in itertools.count(1):
        store = power.root / f"store-{at}"
        agent = Agent(store)
        if generation == 2:
            record(store)
            Ledger(ledger_of(store)).append({"op": "ledger.close"})
        with suppress(RecordingError), Failing(monkeypatch, at, names=["fsync"]) as fault:
            agent.act()
        agent.act()
        restarted = power.cut(f"cut-{at}") / store.name
        agent.recorder.close()
        shutil.rmtree(store)
        assert recorded(restarted) == agent.effects and verdict(restarted).ok is not False, fault.failed
        if not fault.failed:
            break
    assert at > 2


def test_a_key_is_on_disk_before_its_first_envelope_is_written(power, monkeypatch):
    """The disk may write an envelope at any time, so each cut keeps all content but no unsynced key."""

    def write(fd, data):
        written = real(fd, data)
        if "/content/" in os.readlink(f"/proc/self/fd/{fd}"):
            cuts.append(power.cut(f"cut-{len(cuts)}") / "store")
            shutil.copytree(
                store / "private" / "content", cuts[-1] / "private" / "content", dirs_exist_ok=True
            )
        return written

    store, cuts, real = power.root / "store", [], os.write
    agent = Agent(store, durability="os")
    monkeypatch.setattr(os, "write", write)
    with agent.recorder:
        for number in range(9):
            agent.act_for(f"customer-{number}")
    assert len(cuts) >= 18
    assert not any(map(keyless, cuts))


@pytest.mark.parametrize("change", ["rotate its own key", "take the key out", "rotate a key outside"])
def test_a_change_of_the_content_key_loses_nothing_wherever_it_is_cut(power, monkeypatch, scale, change):
    def change_key(disk):
        out = [] if change == "rotate its own key" else ["--out", disk / "next.key"]
        name = "new" if change == "take the key out" else "rotate"
        return command("content-key", name, *out, "--store", disk / "store")

    def use_newest_key(disk):
        files = [file for file in (disk / "next.key", disk / "first.key") if file.exists()]
        monkeypatch.setenv("ARCAEON_CONTENT_KEY", str(files[0]) if files else "")

    rng, cuts = random.Random(3), []
    if change == "rotate a key outside":
        command("content-key", "new", "--out", power.root / "first.key", "--store", power.root / "store")
    agent = Agent(power.root / "store")
    with agent.recorder:
        for number in range(4):
            with earlier(1 if number < 2 else 0):
                agent.act_for(f"customer-{number}")
    old = next(power.root.glob("first.key"), power.root / "store/private/content.key").read_bytes().strip()
    use_newest_key(power.root)
    power.before_sync = lambda: cuts.extend(power.cut(f"cut-{len(cuts)}", rng) for _ in range(scale(1, 10)))
    assert change_key(power.root) == 0
    power.before_sync = lambda: None
    assert len(cuts) > 10
    for disk in map(Path.absolute, cuts[:: scale(3, 1)]):
        use_newest_key(disk)
        restarted = Agent(disk / "store", list(agent.effects))
        with restarted.recorder:
            restarted.act_for("customer-0")
        assert recorded(disk / "store") == restarted.effects, disk
        change_key(disk)  # This refuses if the change had been finished, which the lines below show too.
        (disk / "first.key").unlink(missing_ok=True)
        use_newest_key(disk)
        assert old not in raw_bytes(disk), disk
        assert_sound(disk / "store", restarted.effects)
