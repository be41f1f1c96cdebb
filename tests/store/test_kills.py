"""Writers that are killed at random moments, while they append, sign and publish."""

import random
import time

from helpers import calls, cli, record, reports, start_python, verdict

from arcaeon_instrument import WitnessStore

WRITER = """
    import itertools, os
    from arcaeon_instrument import Recorder, WitnessExporter, record_tool

    recorder = Recorder("billing")
    WitnessExporter(recorder, "pins.jsonl", every_seconds=0.005)
    act = record_tool(lambda effect, padding: os.write(1, f"{effect}\\n".encode()), recorder=recorder)
    for number in itertools.count():
        act(f"{os.getpid()}-{number}", "x " * (number % 7 * 3000))
"""


def test_no_effect_lacks_its_record_and_the_store_stays_sound(store):
    rng, effects = random.Random(7), set()
    for _ in range(4):
        writers = [start_python(WRITER) for _ in range(3)]
        effects |= {writer.stdout.readline().strip() for writer in writers}
        for writer in writers:
            time.sleep(rng.random() * 0.05)
            writer.kill()
            effects |= set(writer.stdout.read().split())
            assert writer.communicate()[1] == ""
        assert verdict(store).ok is not False
    record(store)
    assert cli("pin", "--witness", "pins.jsonl").returncode == 0
    assert effects <= {call["arguments"].get("effect") for call in calls(store)}
    (report,) = reports(store, strict=True, witnesses=[WitnessStore("pins.jsonl")], require={"witnessed"})
    assert report.verdict.ok and len(report.findings.unfinished) <= 12
