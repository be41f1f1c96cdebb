"""The time that recording adds to a tool call, beside the peers."""

import asyncio
import json
import os
import random
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peers
from floor import floor
from langchain_core.tools import tool
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from timing import interleaved, report

from arcaeon_instrument import (
    LedgerCallbackHandler,
    LedgerSpanExporter,
    LedgerSpanProcessor,
    Recorder,
    record_tool,
)


def _results() -> dict[str, tuple[Any, int]]:
    """Return each kind of result, with the number of calls in a block."""
    rng = random.Random(1)
    words = Path(json.__file__).read_text(encoding="utf-8").split()
    orders = [
        {
            "id": f"{rng.getrandbits(128):032x}",
            "cents": rng.randrange(10**6),
            "at": 1767225600000 + n,
            "state": "paid",
        }
        for n in range(11_000)
    ]
    return {
        "a sentence": ("Order 1042 shipped on 25 August.", 200),
        "20 records": (orders[:20], 100),
        "100 KB of text": (" ".join(rng.choices(words, k=15_000))[:100_000], 10),
        "1 MB of records": (orders, 1),
    }


def run(folder: Path) -> None:
    recorders = {name: Recorder(name, store=folder / "ours", durability=name) for name in ("disk", "os")}

    def settle() -> None:
        for recorder in recorders.values():
            recorder.flush()

    def theirs(make: Callable[[Path], Any]) -> Any:
        (folder / make.__name__).mkdir()
        return make(folder / make.__name__)

    handlers = {f"ours, {name}": LedgerCallbackHandler(recorder) for name, recorder in recorders.items()}
    handlers |= {
        peer.__name__: theirs(peer) for peer in (peers.arcaeon, peers.cendor, peers.forgesight, peers.halo)
    }
    handlers["floor"] = theirs(floor)
    halo_spans = theirs(peers.halo_span_processor)
    for label, (result, repeats) in _results().items():
        print(f"\nAdded microseconds for each call, when the tool returns {label}")
        added = _show("LangChain invoke", _invoking(result, handlers), repeats, settle)
        if label == "a sentence":
            ratio = added["ours, disk"] / added["arcaeon"]
            report("default / arcaeon", ratio, "at most 0.5", ratio <= 0.5)
            report("default / cendor", ratio := added["ours, disk"] / added["cendor"], "below 1", ratio < 1)
            ratio = added["ours, os"] / added["forgesight"]
            report("os / forgesight", ratio, "at most 1", ratio <= 1)
        if label == "100 KB of text":
            ratio = added["ours, disk"] / added["arcaeon"]
            report("default / arcaeon", ratio, "at most 1", ratio <= 1)
        with asyncio.Runner() as runner:
            _show("LangChain ainvoke", _awaiting(runner, result, handlers), repeats, settle)
        added = _show("spans", _spanning(result, recorders, halo_spans), repeats, settle)
        ratio = added["our processor, os"] / added["halo"]
        report("processor, os / halo", ratio, "at most 0.25", ratio <= 0.25)
        _show("decorator", _decorated(result, recorders), repeats, settle)
    _large_results(folder, recorders["disk"])


def _large_results(folder: Path, recorder: Recorder) -> None:
    rng = random.Random(2)
    manual = "\n\n".join(topics.values()).split("\n\n")
    prose = "\n\n".join(rng.choices(manual, k=10_000)).encode()[:1_000_000].decode(errors="ignore")
    code = " ".join(rng.choices(Path(os.__file__).read_text("utf-8").split(), k=150_000))[:1_000_000]
    payments = [
        {"id": n, "sum": rng.randrange(10**5) / 100, "account": str(rng.getrandbits(50)), "lines": [n, n + 1]}
        for n in range(12_500)
    ]
    records = _results()["1 MB of records"][0]
    print("\nMilliseconds for a 1 MB result. The floor is hashing, writing and syncing it.")
    with open(folder / "large", "ab", buffering=0) as file:
        for label, result in (
            ("prose", prose),
            ("digit-heavy JSON", records),
            ("the same, as text", json.dumps(records)),
            ("words of source code, with dozens of secrets", code),
            ("nested records, with dozens of card numbers", payments),
        ):
            data = (result if isinstance(result, str) else json.dumps(result)).encode()
            tool = record_tool(lambda result=result: result, recorder=recorder, name="large")
            contenders = {
                "floor": lambda data=data: (sha256(data).digest(), file.write(data), os.fsync(file.fileno())),
                "ours": lambda tool=tool: (tool(), recorder.internal.writers[0].flush()),
            }
            times = interleaved(contenders, 2)
            print(f"  {label}: floor {times['floor'] / 1000:.1f} | ours {times['ours'] / 1000:.1f}")
            report("ours / that", ratio := times["ours"] / times["floor"], "at most 10", ratio <= 10)


def _show(
    title: str, contenders: dict[str, Any], repeats: int, settle: Callable[[], None]
) -> dict[str, float]:
    times = interleaved(contenders, repeats, settle)
    base = times.pop("nothing")
    added = {name: time - base for name, time in times.items()}
    print(f"  {title}: " + " | ".join(f"{name} {time:,.0f}" for name, time in added.items()), flush=True)
    return added


_ARGUMENTS = {"customer": "customer-812", "limit": 20}


def _configs(handlers: dict[str, Any]) -> dict[str, Any]:
    return {"nothing": {}} | {name: {"callbacks": [handler]} for name, handler in handlers.items()}


def _invoking(result: Any, handlers: dict[str, Any]) -> dict[str, Any]:
    @tool
    def orders(customer: str, limit: int) -> Any:
        """Lists a customer's orders."""
        return result

    return {name: partial(orders.invoke, _ARGUMENTS, config) for name, config in _configs(handlers).items()}


def _awaiting(runner: asyncio.Runner, result: Any, handlers: dict[str, Any]) -> dict[str, Any]:
    @tool
    async def orders(customer: str, limit: int) -> Any:
        """Lists a customer's orders."""
        return result

    def call(config: Any) -> None:
        runner.get_loop().run_until_complete(orders.ainvoke(_ARGUMENTS, config))

    # forgesight's handler raises in every awaited call.
    return {
        name: partial(call, config)
        for name, config in _configs(handlers).items()
        if name not in ("forgesight", "floor")
    }


def _spanning(result: Any, recorders: dict[str, Recorder], halo: Any) -> dict[str, Any]:
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "orders_by_span",
        "gen_ai.tool.call.arguments": json.dumps(_ARGUMENTS),
    }
    text = result if isinstance(result, str) else json.dumps(result)

    def through(processor: Any) -> Callable[[], None]:
        provider = TracerProvider(shutdown_on_exit=False)
        if processor:
            provider.add_span_processor(processor)
        tracer = provider.get_tracer("benchmark")

        def call() -> None:
            with tracer.start_as_current_span("execute_tool orders_by_span", attributes=attributes) as span:
                span.set_attribute("gen_ai.tool.call.result", text)

        return call

    processors = {
        "nothing": None,
        "our processor": LedgerSpanProcessor(recorders["disk"]),
        "our processor, os": LedgerSpanProcessor(recorders["os"]),
        "our exporter": SimpleSpanProcessor(LedgerSpanExporter(recorders["disk"])),
        "halo": halo,
    }
    return {name: through(processor) for name, processor in processors.items()}


def _decorated(result: Any, recorders: dict[str, Recorder]) -> dict[str, Any]:
    def orders(customer: str, limit: int) -> Any:
        return result

    functions = {"nothing": orders} | {
        f"ours, {name}": record_tool(orders, recorder=each) for name, each in recorders.items()
    }
    return {name: partial(function, **_ARGUMENTS) for name, function in functions.items()}
