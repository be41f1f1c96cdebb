"""Many callers at once: durable calls a second, and how long an event loop is kept waiting."""

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from arcaeon.record.ledger import Ledger, authority, bind_artefact
from timing import interleaved, report

from arcaeon_instrument import Recorder, record_tool

_RESULT = "Order 1042 shipped on 25 August."
_SLOW_SYNC_SECONDS = 0.01


def _in_threads(call: Callable[[], object], each: int) -> None:
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(lambda _: [call() for _ in range(each)], range(32)))


async def _agents(tool: Callable[..., object], each: int) -> None:
    async def agent() -> None:
        for _ in range(each):
            await tool("customer-812", 20)

    await asyncio.gather(*(agent() for _ in range(100)))


async def _longest_stall(tool: Callable[..., object]) -> float:
    """Runs only one agent, so that what is measured is waiting and not other agents' work."""

    async def agent() -> None:
        for _ in range(700):  # This takes long enough for a checkpoint to fall due.
            await tool("customer-812", 20)

    working, longest = asyncio.create_task(agent()), 0.0
    while not working.done():
        before = time.perf_counter()
        await asyncio.sleep(0.0005)
        longest = max(longest, time.perf_counter() - before)
    return longest


def run(folder: Path) -> None:
    ledger, recorder = Ledger(folder / "theirs.jsonl"), Recorder("billing", store=folder / "ours")

    def theirs() -> None:
        for part in ({"customer": "customer-812", "limit": 20}, {"result": _RESULT}):
            ledger.append({"tool": "orders", "artefact": bind_artefact(part)}, authority=authority("bench"))

    @record_tool(recorder=recorder)
    def orders(customer: str, limit: int) -> str:
        return _RESULT

    @record_tool(recorder=recorder)
    async def awaited(customer: str, limit: int) -> str:
        return _RESULT

    crowds = {
        "arcaeon, 32 threads": (lambda: _in_threads(theirs, 10), 320),
        "arcaeon, one thread": (lambda: [theirs() for _ in range(320)], 320),
        "ours, 32 threads": (lambda: _in_threads(lambda: orders("customer-812", 20), 100), 3200),
        "ours, 100 async agents": (lambda: asyncio.run(_agents(awaited, 32)), 3200),
    }
    times = interleaved({name: work for name, (work, _) in crowds.items()}, 1)
    rates = {name: calls / times[name] * 1e6 for name, (_, calls) in crowds.items()}
    print("  Durable calls a second: " + " | ".join(f"{name} {rate:,.0f}" for name, rate in rates.items()))
    best = max(rate for name, rate in rates.items() if name.startswith("arcaeon"))
    for name in ("ours, 32 threads", "ours, 100 async agents"):
        report(f"{name} / arcaeon's best", rates[name] / best, "at least 2", rates[name] / best >= 2)

    recorder.flush()  # Those rows are signed now, so that signing is not timed later.

    def slowly(real: Callable[[int], None]) -> Callable[[int], object]:
        def slow_sync(fd: int) -> None:
            time.sleep(_SLOW_SYNC_SECONDS)
            real(fd)

        return slow_sync

    with mock.patch("os.fdatasync", slowly(os.fdatasync)), mock.patch("os.fsync", slowly(os.fsync)):
        stall = asyncio.run(_longest_stall(awaited)) * 1000
    report("longest event-loop stall in ms, with 10 ms syncs", stall, "below 10", stall < 10)
