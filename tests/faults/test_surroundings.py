"""The disk, the clock, the files and the process change under a writer that goes on."""

import json
import os
import random
import shutil
import time
from contextlib import closing

import pytest
from faults.machine import Agent, Power, assert_sound, recorded
from helpers import calls, ledger_of, reports, rows, run_python, verdict

from arcaeon_instrument._internal.proof.sealing import seal
from arcaeon_instrument._internal.store.folder.journal import SYNCS_BEFORE_A_JOURNAL
from arcaeon_instrument._internal.store.opening import open_store

BUSY = SYNCS_BEFORE_A_JOURNAL + 5

# The limit makes the kernel itself cut a write short and refuse the next, as on a full disk.
FILLING = """
    import json, random, resource, sys
    from pathlib import Path
    from arcaeon_instrument import Recorder, RecordingError, record_tool

    rng, effects, refused = random.Random(3), [], 0
    recorder = Recorder("billing", on_failure=sys.argv[1] or None)
    act = record_tool(lambda effect, padding: effects.append(effect), recorder=recorder)
    _, no_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    for turn in range(int(sys.argv[2])):
        act(f"roomy-{turn}", "")
        size = rng.choice([path.stat().st_size for path in sorted(Path().rglob("*.jsonl"))])
        resource.setrlimit(resource.RLIMIT_FSIZE, (size + rng.randrange(3000), no_limit))
        for number in range(10):
            try:
                act(f"tight-{turn}-{number}", "x " * rng.randrange(400))
            except RecordingError:
                refused += 1
        resource.setrlimit(resource.RLIMIT_FSIZE, (no_limit, no_limit))
    recorder.close()
    print(json.dumps([effects, refused]))
"""


def test_on_a_full_disk_a_tool_runs_only_if_it_is_recorded(store, scale):
    effects, refused = json.loads(run_python(FILLING, "", scale(8, 500)))
    assert refused and [call["arguments"]["effect"] for call in calls(store, status="ok")] == effects
    assert verdict(store, strict=True, require={"complete"})


def test_told_to_continue_on_a_full_disk_it_counts_each_call_that_it_missed(store, scale):
    effects, refused = json.loads(run_python(FILLING, "continue", scale(8, 500)))
    missed = sum(row["calls"] for row in rows(store) if row["op"] == "gap")
    assert not refused and 0 < missed == len(effects) - len(recorded(store))
    assert verdict(store, strict=True)


def test_a_clock_that_jumps_between_days_loses_nothing_even_with_a_power_cut(store, monkeypatch, scale):
    rng, real, shift, effects = random.Random(4), time.time_ns, [-3], []
    monkeypatch.setattr(time, "time_ns", lambda: real() + int(shift[0] * 86_400 * 10**9))
    with closing(Power(monkeypatch, store)) as power:
        agents = [Agent(store, effects), Agent(store, effects)]
        for turn in range(scale(5, 60)):
            agent = rng.choice(agents)
            with agent.recorder.run("nightly"):
                agent.act()
                shift[0] = rng.choice([0, -0.001, -1, -2, -3])
                agent.act(rng.choice([1, BUSY]))
            assert_sound(cut := power.cut("cut", rng), effects, may_have_a_hole=True)
            shutil.rmtree(cut)
            if turn % 3 == 2:
                seal(open_store(store))
        for agent in agents:
            agent.recorder.close()
    shift[0] = 0
    assert_sound(store, effects)


def replace_with_a_copy(path):
    shutil.copy(path, "copy")
    os.replace("copy", path)


@pytest.mark.parametrize("calls_before", [1, BUSY])
@pytest.mark.parametrize(
    "disturb",
    [
        lambda store: replace_with_a_copy(ledger_of(store)),
        lambda store: [replace_with_a_copy(path) for path in store.glob("private/content/*/*")],
        lambda store: [path.unlink() for path in list(store.rglob("*lock"))],
        lambda store: shutil.copytree(store.rename("old"), store),
    ],
    ids=["ledger replaced", "content replaced", "locks deleted", "store replaced"],
)
def test_housekeeping_that_keeps_the_bytes_is_no_break(store, disturb, calls_before):
    agent = Agent(store)
    with agent.recorder:
        agent.act()
        agent.recorder.flush()
        agent.act(calls_before)
        disturb(store)
        agent.act(BUSY)
    assert_sound(store, agent.effects)


@pytest.mark.parametrize("calls_before", [1, BUSY])
def test_a_store_that_is_moved_away_keeps_its_calls_and_a_new_one_takes_the_rest(store, calls_before):
    agent = Agent(store)
    with agent.recorder:
        agent.act(calls_before)
        moved = store.rename("moved")
        agent.act(3)
    assert (recorded(moved), recorded(store)) == (agent.effects[:-3], agent.effects[-3:])
    assert verdict(moved) and verdict(store)


@pytest.mark.parametrize("remove", [os.unlink, lambda path: path.rename("moved")], ids=["deleted", "moved"])
def test_two_busy_writers_agree_on_the_successor_of_a_lost_ledger(store, remove):
    first, second = Agent(store), Agent(store)
    with first.recorder, second.recorder:
        first.act(BUSY)
        second.act(BUSY)
        remove(ledger_of(store))
        for agent in (second, first, second):
            agent.act(2)
    old, new = reports(store)
    assert (old.verdict.ok, new.name, new.verdict.ok, new.findings.calls) == (False, "billing@2", True, 6)


def test_a_fork_at_each_system_call_of_another_threads_append(store, scale):
    code = """
        import os, sys, threading, warnings
        from arcaeon_instrument import Recorder, record_tool

        warnings.simplefilter("ignore", DeprecationWarning)  # forking among threads is the point
        recorder, write = Recorder("billing"), os.write
        act = record_tool(lambda effect: write(1, f"{effect} ".encode()), recorder=recorder)
        paused, resumed, children = threading.Semaphore(0), threading.Semaphore(0), []

        def pausing(real):
            def call(*arguments):
                result = real(*arguments)
                if threading.current_thread().name == "appender":
                    paused.release()
                    resumed.acquire()
                return result
            return call

        def append(first):
            for number in range(first, first + int(sys.argv[1])):
                act(f"parent-{number}")
            done.set()
            paused.release()

        for name in ("write", "pwrite", "fdatasync"):
            setattr(os, name, pausing(getattr(os, name)))
        for turn in range(2):  # first while the store is made, then with a journal
            done = threading.Event()
            threading.Thread(target=append, args=(turn * 1000,), name="appender").start()
            while paused.acquire() and not done.is_set():
                if not (child := os.fork()):
                    act(f"child-{os.getpid()}")
                    recorder.close()
                    os._exit(0)
                children.append(child)
                resumed.release()
            assert not any(os.waitpid(children.pop(), 0)[1] for _ in range(len(children)))
            for number in range(40):
                act(f"busy-{turn}-{number}")
    """
    effects = run_python(code, scale(1, 10)).split()
    assert sum(effect.startswith("child") for effect in effects) > 10
    assert sorted(recorded(store)) == sorted(effects)
    assert verdict(store, strict=True, require={"complete"})
