"""The cost of witnessing.

The first part publishes and proves on a ledger of a million rows, beside `arcaeon`'s `publish_head`. The
second part runs `instrument()` with 2,000 idle tenants against a witness server, with the default intervals.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from arcaeon.record import ledger as theirs
from timing import report, whole_process
from verifying import ROWS, record_calls

from arcaeon_instrument import Recorder, WitnessExporter, context, instrument, record_tool, uninstrument
from arcaeon_instrument._internal.ledger.lines import row_in
from arcaeon_instrument._internal.packs.prove import prove_call

NEVER = 10**9
TENANTS = 2000
IDLE_SECONDS = 120
COMMAND = ("-m", "arcaeon_instrument")


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    if not work():
        raise RuntimeError("the work failed")
    return time.perf_counter() - started


def run(folder: Path) -> None:
    long_ledger(folder)
    idle_tenants(folder / "tenants")


def long_ledger(folder: Path) -> None:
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
    pin = whole_process(*COMMAND, "pin", "--store", str(store), "--witness", str(folder / "pins.jsonl"))[0]
    prove = whole_process(*COMMAND, "prove", "--store", str(store), "--call", ids[10])[0]
    print(f"  As whole processes: `pin` {pin:.2f} s, `prove` {prove:.2f} s")


@contextmanager
def _witness_server(folder: Path) -> Iterator[str]:
    """Run a witness server on loopback, with its bearer key in the environment, and give its URL."""
    witness = [sys.executable, *COMMAND, "witness"]
    key = subprocess.check_output([*witness, "add-key", "*", "--folder", folder], text=True).strip()
    serve = [*witness, "serve", "--port", "0", "--folder", folder]
    with (
        mock.patch.dict(os.environ, ARCAEON_WITNESS_KEY=key, NO_PROXY="127.0.0.1"),
        subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            server.stdout.readline()
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def _wait_until_witnessed(store: Path, namespace: str) -> float:
    """Wait until the newest checkpoint covers the whole ledger and is cosigned. Return the seconds."""
    started = time.monotonic()
    ledger = store / "ledgers" / f"{namespace}.jsonl"
    while time.monotonic() - started < 600:
        lines = ledger.with_suffix(".checkpoints").read_bytes().splitlines()
        record = (row_in(lines[-1]) if lines else None) or {}
        if record.get("cosigned") and record["length"] == ledger.stat().st_size:
            return time.monotonic() - started
        time.sleep(0.1)
    raise RuntimeError(f"{namespace} was never witnessed")


def _bytes_in(*folders: Path) -> int:
    return sum(path.stat().st_size for folder in folders for path in folder.iterdir())


def idle_tenants(folder: Path) -> None:
    store = folder / "store"
    tenants = [f"tenant-{number}" for number in range(TENANTS)]
    tool = record_tool(lambda: "refunded", name="refund")

    def call_here(tenant: str) -> None:
        with context(namespace=tenant):
            tool()

    def call_elsewhere(tenant: str) -> None:
        recorder = f"ai.Recorder({tenant!r}, store={str(store)!r})"
        whole_process("-c", f"import arcaeon_instrument as ai; ai.record_tool(id, recorder={recorder})(1)")

    with _witness_server(folder / "witness") as url:
        instrument("service", store=store, witness=url)
        try:
            for tenant in tenants:
                call_here(tenant)
            for tenant in tenants:
                _wait_until_witnessed(store, tenant)
            time.sleep(15)  # The last new rows are still being checked.

            size = _bytes_in(store / "ledgers", folder / "witness")
            cpu_seconds = time.process_time()
            time.sleep(IDLE_SECONDS)
            share = (time.process_time() - cpu_seconds) / IDLE_SECONDS * 100
            growth = _bytes_in(store / "ledgers", folder / "witness") - size
            print(f"\n`instrument()` with {TENANTS:,} tenants, idle for {IDLE_SECONDS} s")
            report("per cent of a core", share, "under 2", share < 2)
            report("bytes added to the ledgers and the witness", growth, "0", growth == 0)

            # The second call for a tenant is the worst case, since it comes just after a witnessing.
            for what, call, tenant in (
                ("a row from this process", call_here, tenants[0]),
                ("a row from another process", call_elsewhere, tenants[-1]),
                ("its next row", call_elsewhere, tenants[-1]),
            ):
                call(tenant)
                seconds = _wait_until_witnessed(store, tenant)
                report(f"seconds until {what} is witnessed", seconds, "under 60", seconds < 60)
        finally:
            uninstrument()
