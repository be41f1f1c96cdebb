"""Measuring: contenders take turns in short blocks, so that a noisy machine slows them all alike."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from unittest import mock

BLOCKS = 15


def interleaved(
    contenders: dict[str, Callable[[], object]],
    repeats: int,
    settle: Callable[[], object] = lambda: None,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Returns each one's median time for a call, in microseconds. `settle` runs between blocks, untimed."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for block in range(BLOCKS + 1):
        for name, call in contenders.items():
            started = clock()
            for _ in range(repeats):
                call()
            if block:  # The first block only warms up.
                times[name].append((clock() - started) / repeats * 1e6)
            settle()
    return {name: statistics.median(samples) for name, samples in times.items()}


def sync_time(folder: Path) -> float:
    """Returns the time to append 1 KB and sync it, in microseconds."""
    with open(folder / "sync-probe", "ab", buffering=0) as file:

        def append_and_sync() -> None:
            file.write(b"x" * 1000)
            os.fsync(file.fileno())

        return interleaved({"sync": append_and_sync}, 50)["sync"]


def whole_process(*arguments: str, cores: int = 1) -> tuple[float, float]:
    """Runs Python, which has to succeed. Returns the seconds, and the largest process's peak megabytes."""
    confine = getattr(os, "sched_setaffinity", None)
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=(lambda: confine(0, sorted(os.sched_getaffinity(0))[:cores])) if confine else None,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed with status {status}")
    return time.perf_counter() - started, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def earlier(days: int) -> AbstractContextManager[object]:
    real = time.time_ns
    return mock.patch("time.time_ns", lambda: real() - days * 86_400 * 10**9)


def report(what: str, measured: float, target: str, met: bool) -> None:
    print(f"  {what}: {measured:.2f} (target: {target}) {'met' if met else 'MISSED'}")
