"""Publishing and proving on a million-row ledger, beside `arcaeon`'s `publish_head`."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

from arcaeon.record import ledger as theirs
from timing import report, whole_process
from verifying import ROWS, record_calls

from arcaeon_instrument import Recorder, WitnessExporter, record_tool
from arcaeon_instrument.audit.call_proofs import prove_call
from arcaeon_instrument.ledger.lines import row_in

NEVER = 10**9


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    if not work():
        raise RuntimeError("the work failed")
    return time.perf_counter() - started


def run(folder: Path) -> None:
    store = folder / "store"
    ledger = record_calls(store, ROWS)
    recorder = Recorder("billing", store=store, durability="os")
    tool = record_tool(lambda invoice: "refunded", recorder=recorder, name="refund")
    exporter = WitnessExporter(recorder, folder / "pins.jsonl", every_seconds=NEVER, every_rows=NEVER)
    exporter.force_flush()
    times = []
    for _ in range(9):
        for number in range(500):
            tool(number)
        times.append(_seconds(exporter.force_flush))
    exporter.shutdown()
    ours = statistics.median(times)
    other = _seconds(
        lambda: theirs.publish_head(theirs.WitnessStore(folder / "theirs.jsonl"), "n", theirs.Ledger(ledger))
    )
    print(f"\nPublishing 1,000 new rows to a pin file: ours {ours * 1e3:.1f} ms, arcaeon {other:.1f} s")
    report("times as fast as arcaeon", other / ours, "at least 100", other / ours >= 100)

    ids = []
    with ledger.open("rb") as file:
        for twentieth in range(20):
            file.seek(ledger.stat().st_size * twentieth // 20)
            ids.append(next(row["call"] for line in file if "call" in (row := row_in(line) or {})))
    slowest = max(_seconds(lambda call=call: prove_call(recorder.store, call)) for call in ids) * 1e3
    report("milliseconds for the slowest of 20 proofs", slowest, "under 50", slowest < 50)
    command = ("-m", "arcaeon_instrument")
    pin = whole_process(*command, "pin", "--store", str(store), "--witness", str(folder / "pins.jsonl"))[0]
    prove = whole_process(*command, "prove", "--store", str(store), "--call", ids[10])[0]
    print(f"  As whole processes: `pin` {pin:.2f} s, `prove` {prove:.2f} s")
