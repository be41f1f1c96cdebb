"""The processor time that each framework's adapter adds to a call, beside the LangChain handler's.

The agents are those of the conformance tests, in the environments that `make test-all` uses.
"""

import contextlib
import gc
import io
import runpy
import statistics
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

from timing import report

PROJECT = Path(__file__).absolute().parent.parent
REQUESTS = [("refund", {"cents": cents}) for cents in range(40)]
SECONDS = 1  # Each agent runs for about this long, and for at least `LEAST_ROUNDS`.
LEAST_ROUNDS = 5


def run(folder: Path) -> None:
    baseline = {mode: _measure(f"langchain {mode}", folder)[0] for mode in ("sync", "async")}
    print("\nAdded microseconds for each call, with durability='os'")
    print(f"  LangChain: sync {baseline['sync']:,.0f} | async {baseline['async']:,.0f}")
    for path in sorted(PROJECT.glob("tests/frameworks/test_*.py")):
        name = path.stem.removeprefix("test_")
        added, mode = _measure(name, folder)
        ratio = added / baseline[mode]
        report(f"{name}, {added:,.0f} / LangChain {mode}", ratio, "at most 1", ratio <= 1)


def _measure(name: str, folder: Path) -> tuple[float, str]:
    environment = "older" if name in ("crewai", "mcp_1", "strands") else "main"
    python = PROJECT / "build" / "frameworks" / environment / "bin" / "python"
    command = [python, "-W", "ignore", __file__, name, folder / name]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stderr[-2000:]}")
    added, mode = done.stdout.split()[-2:]
    return float(added), mode


def _conformance_tests(name: str):
    """Return the adapter's conformance tests, changed so that they leave attaching the adapter to us."""
    from arcaeon_instrument.testing import AdapterConformance

    tests = PROJECT / "tests"
    sys.path[0] = str(tests)  # Our own folder has modules that are named like the frameworks' packages.
    if name.startswith("langchain"):
        from langchain_core.callbacks import BaseCallbackHandler

        sys.path.append(str(tests / "adapters"))
        module = import_module("test_conformance")
        module.LedgerCallbackHandler = lambda recorder: BaseCallbackHandler()
        return module.TestLangChainAsync() if name.endswith("async") else module.TestLangChain()
    runpy.run_path(str(tests / "frameworks" / "conftest.py"))  # This switches telemetry off.
    sys.path.append(str(tests / "frameworks"))
    module = import_module(f"test_{name}")
    module.connected = lambda recorder: contextlib.nullcontext()
    return AdapterConformance.__subclasses__()[0]()


def _measure_here(name: str, store: str) -> None:
    from arcaeon_instrument import Recorder, find_calls
    from arcaeon_instrument._internal.adapters.attaching import attach_adapters

    tests = _conformance_tests(name)
    recorder = Recorder("billing", store=store, durability="os")

    def refund(cents: int) -> str:
        """Refunds an amount."""
        return f"refunded {cents}"

    async def refund_async(cents: int) -> str:
        """Refunds an amount."""
        return f"refunded {cents}"

    def one_turn(attached: Recorder | None) -> float:
        attach_adapters(attached)
        gc.collect(1)
        started = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            tests.run_tools(recorder, {"refund": refund_async if tests.is_async else refund}, REQUESTS)
        seconds = time.process_time() - started
        recorder.flush()
        return seconds

    one_turn(recorder)  # This only warms up.
    gc.disable()  # One full collection takes longer than a whole turn.
    differences: list[float] = []
    started = time.process_time()
    while len(differences) < LEAST_ROUNDS or time.process_time() - started < SECONDS:
        differences.append(one_turn(recorder) - one_turn(None))
    recorded = sum(1 for _ in find_calls(store, status="ok"))
    if recorded != (len(differences) + 1) * len(REQUESTS):
        raise RuntimeError(f"{name} recorded {recorded} calls in {len(differences) + 1} turns")
    print(statistics.median(differences) / len(REQUESTS) * 1e6, "async" if tests.is_async else "sync")


if __name__ == "__main__":
    _measure_here(*sys.argv[1:])
