"""No tool runs without a record, and no result is lost to bookkeeping.

The conformance kit tests these promises for any adapter. These tests go further down, to the system calls.
"""

import asyncio
import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import Disk, calls, eventually, only_call, outline, reports, rows, run_python, verdict
from langchain_core.tools import StructuredTool

from arcaeon_instrument import LedgerCallbackHandler, LedgerWriteError, Recorder, RecordingError, record_tool
from arcaeon_instrument._internal.recording import writer


@pytest.fixture
def disk(monkeypatch):
    return Disk(monkeypatch)


@pytest.fixture(params=["decorator", "async decorator", "handler", "async handler"])
def through(request):
    """Return a function that runs `body` as a tool, through one of the observers that can stop it."""

    def run(recorder, body):
        async def awaited():
            return body()

        tool = StructuredTool.from_function(lambda: body(), awaited, name="act", description="Acts.")
        config = {"callbacks": [LedgerCallbackHandler(recorder)]}
        match request.param:
            case "decorator":
                return record_tool(lambda: body(), recorder=recorder, name="act")()
            case "async decorator":
                return asyncio.run(record_tool(awaited, recorder=recorder, name="act")())
            case "handler":
                return tool.invoke({}, config)
        return asyncio.run(tool.ainvoke({}, config))

    return run


def test_content_then_row_are_synced_before_the_tool_and_its_end_soon_after(recorder, disk, through):
    before = through(recorder, lambda: list(disk.events))
    assert before == [("write", "content"), ("write", "ledger"), ("sync", "content"), ("sync", "ledger")]
    assert disk.events[4:6] == before[:2]
    eventually(lambda: disk.events == before * 2)


def test_os_durability_does_not_sync(store, disk, through):
    with Recorder("billing", store=store, durability="os") as recorder:
        through(recorder, lambda: None)
        assert {event for event, _ in disk.events} == {"write"}


@pytest.mark.parametrize("fault", ["full", "syncs_fail"])
def test_a_call_that_cannot_be_recorded_does_not_run(store, recorder, disk, through, fault):
    ran = []
    setattr(disk, fault, True)
    with pytest.raises(RecordingError, match="act did not run"):
        through(recorder, lambda: ran.append(1))
    setattr(disk, fault, False)
    through(recorder, lambda: None)
    assert not ran
    assert verdict(store, strict=True)
    assert outline(store) == [("act", "not_run")] * (fault == "syncs_fail") + [("act", "ok")]


def test_continue_runs_the_tool_and_writes_a_gap_by_itself(store, disk, through):
    with Recorder("billing", store=store, on_failure="continue") as recorder:
        disk.full = True
        assert [through(recorder, lambda: 7) for _ in range(3)] == [7] * 3
        disk.full = False
        eventually(lambda: reports(store)[0].findings.calls_in_gaps == 3)
    assert verdict(store)
    assert not calls(store)


def test_a_result_is_returned_and_its_row_retried(store, recorder, disk, through):
    def fill_the_disk():
        disk.full = True
        return "done"

    assert through(recorder, fill_the_disk) == "done"
    with pytest.raises(LedgerWriteError, match="No space"):
        recorder.flush()
    disk.full = False
    eventually(lambda: outline(store) == [("act", "ok")])
    assert only_call(store)["result"] == "done"
    assert verdict(store, strict=True)


def test_a_backlog_is_bounded_and_what_it_drops_is_a_gap(store, recorder, disk, monkeypatch):
    monkeypatch.setattr(writer, "MAX_HELD_BYTES", 100)
    record_tool(lambda: setattr(disk, "full", True), recorder=recorder)()
    disk.full = False
    recorder.flush()
    assert [row["reason"] for row in rows(store) if row["op"] == "gap"] == ["backlog_full"]


def test_a_store_that_is_a_file_stops_the_tool(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RecordingError, match="file"):
        record_tool(pytest.fail, recorder=Recorder("billing", store=tmp_path / "file"))()


def test_concurrent_calls_share_syncs(store, recorder, disk):
    tool = record_tool(lambda n: n, recorder=recorder)
    ledger = store / "ledgers" / "billing.jsonl"
    disk.on_sync = lambda: eventually(lambda: ledger.read_bytes().count(b'"tool.start"') >= 16)
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(tool, range(16))) == list(range(16))
    assert disk.events.count(("sync", "ledger")) <= 4


@pytest.mark.parametrize("observer", ["decorator", "handler"])
def test_the_event_loop_runs_during_a_sync_and_a_call_cancelled_there_does_not_run(
    store, recorder, disk, observer
):
    syncing, released = threading.Event(), threading.Event()

    def block_the_sync():
        syncing.set()
        released.wait(20)

    disk.on_sync = block_the_sync

    async def act():
        pytest.fail("it ran")

    async def main():
        tool = StructuredTool.from_function(coroutine=act, description="Acts.")
        config = {"callbacks": [LedgerCallbackHandler(recorder)]}
        call = tool.ainvoke({}, config) if observer == "handler" else record_tool(act, recorder=recorder)()
        task = asyncio.create_task(call)
        while not syncing.is_set():
            await asyncio.sleep(0.001)
        assert ("sync", "content") not in disk.events
        task.cancel()
        await asyncio.wait([task])
        released.set()

    asyncio.run(main())
    eventually(lambda: outline(store) == [("act", "not_run")])


def test_a_finalizer_that_ends_a_call_in_mid_append_does_not_deadlock(store, recorder, monkeypatch):
    @record_tool(recorder=recorder)
    def stream():
        yield 1

    abandoned = [stream()]
    next(abandoned[0])
    write = os.write

    def collect_and_write(fd, data):
        abandoned.clear()
        gc.collect()
        return write(fd, data)

    monkeypatch.setattr(os, "write", collect_and_write)
    record_tool(lambda: 1, recorder=recorder, name="other")()
    recorder.flush()
    assert outline(store) == [("other", "ok"), ("stream", "cancelled")]
    assert verdict(store)


def test_a_killed_tool_is_unfinished(store):
    code = """
        import os, signal
        from arcaeon_instrument import record_tool
        record_tool(lambda amount: os.kill(os.getpid(), signal.SIGKILL), name="refund")(50)
    """
    run_python(code, status=-signal.SIGKILL)
    call = only_call(store)
    assert (call["namespace"], call["status"], call["arguments"]) == ("default", "unfinished", {"amount": 50})
    assert verdict(store)


def test_calls_made_while_the_interpreter_exits_are_recorded(store):
    code = """
        import asyncio, atexit
        atexit.register(lambda: asyncio.run(goodbye()))
        from arcaeon_instrument import record_tool

        @record_tool
        async def goodbye(): ...
    """
    run_python(code)
    assert outline(store) == [("goodbye", "ok")]


def test_a_tool_that_forks_ends_once(store):
    run_python("import os; from arcaeon_instrument import record_tool; record_tool(os.fork)() and os.wait()")
    assert [row["op"] for row in rows(store, "default")].count("tool.end") == 1
