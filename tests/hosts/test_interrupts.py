"""An exception from a signal handler, raised in turn wherever Python could run one in our code."""

import asyncio
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import API_KEY, calls, eventually, rows, verdict
from interrupting import interrupt_everywhere
from opentelemetry.sdk.trace import TracerProvider
from traces import run_records

from arcaeon_instrument import LedgerSpanProcessor, Recorder, context, record_tool
from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.adapters.otel.processor import open_nodes
from arcaeon_instrument._internal.interrupts import is_interrupt, unwind
from arcaeon_instrument._internal.recording.dedup import live_spans
from arcaeon_instrument._internal.recording.execution import by_span
from arcaeon_instrument._internal.store import locks


def assert_no_file_is_locked(store):
    lock_files = [*Path(store).rglob("*.lock"), *Path(store).glob("private/lock")]
    assert not [path for path in lock_files if locks.is_held(path)]


def assert_each_row_is_there_once(store):
    counts = Counter((row["op"], row["call"]) for row in rows(store) if "call" in row)
    assert set(counts.values()) == {1}
    assert verdict(store)


@pytest.fixture
def other_thread(monkeypatch):
    monkeypatch.setattr(locks, "TIMEOUT_SECONDS", 5)
    pool = ThreadPoolExecutor(1)
    yield lambda *job: pool.submit(*job).result(60)
    pool.shutdown(wait=False)


@pytest.mark.parametrize("kind", ["plain", "async", "in a run"])
def test_a_call(store, recorder, other_thread, kind):
    ran = set()

    @record_tool(recorder=recorder)
    def refund(number, key=""):
        ran.add(number)
        return {"refunded": number}

    @record_tool(recorder=recorder, name="refund")
    async def refund_async(number, key):
        ran.add(number)

    def action(number):
        if kind == "async":
            loop.run_until_complete(refund_async(number, API_KEY))
        else:
            refund(number, API_KEY)

    def afterwards(number):
        other_thread(refund, f"other {number}")
        assert_no_file_is_locked(store)
        refund(f"same {number}")

    loop = asyncio.new_event_loop()
    action("first")
    with context(subject="c1"), recorder.run("agent") if kind == "in a run" else context():
        places = interrupt_everywhere(action, afterwards)
    assert len(places) > 100
    loop.close()
    recorder.flush()
    assert_each_row_is_there_once(store)
    recorded = calls(store)
    assert {call["arguments"]["number"] for call in recorded if call["status"] == "ok"} == ran
    assert not any(call["parent"] for call in recorded)
    assert [places[call["arguments"]["number"]] for call in recorded if call["status"] == "unfinished"] == []
    if kind == "in a run":
        (run,) = run_records(store)
        assert run["tool_calls"] == sum(bool(call["run"]) for call in recorded)


@pytest.mark.extended
def test_opening_signing_and_closing(store, other_thread):
    recorder = Recorder("billing", store=store, durability="os")
    refund = record_tool(lambda number: number, recorder=recorder, name="refund")

    def action(number):
        refund(number)
        recorder.close()

    def afterwards(number):
        other_thread(action, number)
        assert_no_file_is_locked(store)

    action("first")
    assert len(interrupt_everywhere(action, afterwards)) > 300
    assert_each_row_is_there_once(store)


def test_a_span(store, recorder, other_thread):
    processors = [LedgerSpanProcessor(recorder), LedgerSpanProcessor(recorder)]
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("test")

    def action(number):
        # The processors are called from here, because the SDK would catch and log their exceptions.
        span = tracer.start_span("execute_tool refund")
        for processor in processors:
            processor.on_start(span)
        span.end()
        for processor in processors:
            processor.on_end(span)

    action("first")
    assert len(interrupt_everywhere(action, lambda number: other_thread(action, number))) > 100
    for table in (open_nodes, by_span, live_spans):  # The interrupted spans never end.
        table.clear()
    recorder.flush()
    assert_each_row_is_there_once(store)


def handler_that_removes_itself(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    raise TimeoutError


def handler_that_deletes_its_arguments(number, frame):
    del number, frame
    raise TimeoutError


@pytest.mark.parametrize("handler", [handler_that_removes_itself, handler_that_deletes_its_arguments])
def test_a_real_handlers_exception_is_told_from_a_failure(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    with pytest.raises(TimeoutError) as interrupt:
        signal.raise_signal(signal.SIGUSR1)
    assert is_interrupt(interrupt.value)
    signal.signal(signal.SIGUSR1, before)
    with pytest.raises(OSError) as failure:
        Path("absent").read_text()
    assert not is_interrupt(failure.value)


def test_an_interrupted_import_does_not_hold_up_later_forks():
    def action(number):
        try:
            with forks.postponed(), forks.postponed():
                pass
        except TimeoutError as error:
            unwind(error)
            raise

    def afterwards(number):
        eventually(lambda: not forks._importing)  # A background thread may be importing just now.

    assert len(interrupt_everywhere(action, afterwards)) > 5
