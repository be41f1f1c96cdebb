"""Writers that are killed at random moments, while they append, sign and publish."""

import pytest
from helpers import cli, record, reports, start_python

from arcaeon_instrument import WitnessStore, find_calls

# Writers are forked from a process that has only imported, since importing takes longer than their lives.
KILLER = """
    import itertools, os, random, signal, sys, time
    from pathlib import Path
    from arcaeon_instrument import Recorder, WitnessExporter, record_tool
    from arcaeon_instrument._internal.verify.store import Verifier

    def write(ready):
        recorder = Recorder("billing")
        WitnessExporter(recorder, "pins.jsonl", every_seconds=pin_every)
        act = record_tool(lambda effect, padding: os.write(1, f"{effect}\\n".encode()), recorder=recorder)
        for number in itertools.count():
            act(f"{kills}-{os.getpid()}-{number}", "x " * (number % 7 * 500))
            if number == warm_up:
                os.write(ready, b".")

    def start():
        waiting, ready = os.pipe()
        if not (pid := os.fork()):
            write(ready)
        os.close(ready)
        return pid, waiting

    rng, (all_kills, at_once) = random.Random(7), map(int, sys.argv[1:])
    for kills in range(0, all_kills, at_once):
        # Only a writer that is left alone for a while uses its journal.
        pin_every, warm_up = rng.choice([(0.005, 0), (60, 20 // at_once)])
        writers, statuses = [start() for _ in range(at_once)], set()
        if rng.random() < 0.8:  # else they die while they open and recover
            for _, waiting in writers:
                os.read(waiting, 1)
        for pid, waiting in writers:
            time.sleep(rng.random() * 0.02 / at_once)
            os.kill(pid, signal.SIGKILL)
            statuses.add(os.waitpid(pid, 0)[1])
            os.close(waiting)
        assert statuses == {signal.SIGKILL}
        if rng.random() < 4 * at_once / all_kills and Path("agent-audit/ledgers/billing.jsonl").exists():
            assert all(report.verdict.ok is not False for report in Verifier().path(Path("agent-audit")))
"""


@pytest.mark.parametrize(("at_once", "full_size"), [(1, 200), (4, 800)])
def test_no_effect_lacks_its_record_and_the_store_stays_sound(store, scale, at_once, full_size):
    kills = scale(4 + 2 * at_once, full_size)
    killer = start_python(KILLER, kills, at_once)
    out, err = killer.communicate(timeout=scale(120, 3600))
    assert (killer.returncode, err) == (0, "") and out
    record(store)
    assert cli("pin", "--witness", "pins.jsonl").returncode == 0
    assert not set(out.split()) - {call["arguments"].get("effect") for call in find_calls(store)}
    (report,) = reports(store, strict=True, witnesses=[WitnessStore("pins.jsonl")], require={"witnessed"})
    assert report.verdict.ok and len(report.findings.unfinished) <= kills
