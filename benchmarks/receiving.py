"""This measures how many calls a second `serve` makes durable, and compares that with arcaeon's appends."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from arcaeon.record.ledger import Ledger, authority, bind_artefact
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from timing import interleaved, report

_COMMAND = [sys.executable, "-m", "arcaeon_instrument", "serve"]
_SPANS_IN_A_REQUEST = 512  # The SDK's batches have this size.
_CALLS_IN_A_RUN = 7


def request_of_spans(*, in_runs: bool) -> tuple[bytes, int]:
    """Return a request and its number of calls. A run has an agent's span, and a model's span per call."""
    request = ExportTraceServiceRequest()
    spans = request.resource_spans.add().scope_spans.add().spans

    def add(trace: bytes, parent: bytes, operation: str, **attributes: str | int) -> bytes:
        now = time.time_ns()
        span = spans.add(trace_id=trace, span_id=os.urandom(8), parent_span_id=parent, name=operation)
        span.start_time_unix_nano, span.end_time_unix_nano = now, now + 1000
        for key, value in {"operation__name": operation, **attributes}.items():
            held = span.attributes.add(key=f"gen_ai.{key.replace('__', '.')}").value
            setattr(held, "int_value" if isinstance(value, int) else "string_value", value)
        return span.span_id

    calls = 0
    while len(spans) < _SPANS_IN_A_REQUEST:
        trace = os.urandom(16)
        root = add(trace, b"", "invoke_agent" if in_runs else "request", agent__name="billing")
        for _ in range(_CALLS_IN_A_RUN):
            if in_runs:
                add(trace, root, "chat", usage__input_tokens=900, usage__output_tokens=40)
            calls += 1
            arguments = json.dumps({"customer": f"customer-{calls}", "limit": 20})
            add(
                trace,
                root,
                "execute_tool",
                tool__name="orders",
                tool__call__arguments=arguments,
                tool__call__result="Order 1042 shipped on 25 August.",
            )
    return request.SerializeToString(), calls


def _megabytes(pid: int) -> float:
    """Return the peak memory of a process."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000


def _serve(store: Path, *, in_runs: bool) -> float:
    key = subprocess.check_output([*_COMMAND, "add-key", "bench", "--store", store], text=True).strip()
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/x-protobuf"}
    with subprocess.Popen(
        [*_COMMAND, "--store", store, "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as server:
        url = server.stdout.readline().split()[-1] + "/v1/traces"
        with (
            httpx.Client(headers=headers, trust_env=False, timeout=120) as client,
            ThreadPoolExecutor(2) as senders,
        ):
            total = 0
            for count in (40, 360, 800):
                bodies, calls = zip(*(request_of_spans(in_runs=in_runs) for _ in range(count)), strict=True)
                started = time.perf_counter()
                list(senders.map(lambda body: client.post(url, content=body).raise_for_status(), bodies))
                rate = sum(calls) / (time.perf_counter() - started)
                total += sum(calls)
                print(
                    f"    after {total:,} calls: {rate:,.0f} a second, {_megabytes(server.pid):.0f} MB",
                    flush=True,
                )
        server.terminate()
    return rate


def run(folder: Path) -> None:
    ledger = Ledger(folder / "theirs.jsonl")

    def their_call() -> None:
        for part in (
            {"customer": "customer-812", "limit": 20},
            {"result": "Order 1042 shipped on 25 August."},
        ):
            ledger.append({"tool": "orders", "artefact": bind_artefact(part)}, authority=authority("bench"))

    theirs = 1e6 / interleaved({"arcaeon": their_call}, 100)["arcaeon"]
    print(f"  arcaeon, two appends for a call: {theirs:,.0f} calls a second")
    for in_runs in (False, True):
        print("  serve,", "whole agent runs, with a model's span for each call" if in_runs else "tool spans")
        ratio = _serve(folder / f"ours-{in_runs}", in_runs=in_runs) / theirs
        report("serve / arcaeon", ratio, "at least 5", ratio >= 5)
