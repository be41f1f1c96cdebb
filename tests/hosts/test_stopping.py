"""However a process is asked to stop, its rows end up signed and published, and it stops as it would have."""

import signal
from pathlib import Path

import pytest
from helpers import calls, eventually, run_python
from hosting import assert_signed_and_published, free_port, get, running, stop, wait_for_port, write_module

SET_UP = """
import asyncio, os, signal, sys, threading, time
from arcaeon_instrument import instrument, record_tool

instrument("billing", witness="pins.jsonl")

@record_tool
def refund(cents):
    return "refunded"

def work_for_ever():
    for _ in range(20):
        refund(5)
    open("ready", "w").close()
    while True:
        refund(5)
"""


@pytest.mark.parametrize(
    "program",
    [
        "refund(5); open('ready', 'w').close(); time.sleep(600)",
        "work_for_ever()",
        "[threading.Thread(target=work_for_ever).start() for _ in range(4)]",
    ],
    ids=["idle", "busy", "threads"],
)
def test_a_plain_sigterm(store, program):
    with running("-c", SET_UP + program) as process:
        eventually(Path("ready").exists, 60)
        assert stop(process) == -signal.SIGTERM
    assert_signed_and_published()
    assert calls(store)


def test_nothing_of_the_application_runs_after_the_signal(store):
    program = """
import atexit
atexit.register(print, "at exit", flush=True)
try:
    refund(5)
    signal.raise_signal(signal.SIGTERM)
finally:
    print("finally", flush=True)
"""
    assert run_python(SET_UP + program, status=-signal.SIGTERM) == ""
    assert_signed_and_published()


def test_the_application_sees_and_keeps_its_own_handlers(store):
    program = """
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
received = []
own = lambda number, frame: received.append(number)
assert signal.signal(signal.SIGTERM, own) is signal.SIG_DFL
instrument("billing", witness="pins.jsonl")
refund(5)
signal.raise_signal(signal.SIGTERM)
assert received == [signal.SIGTERM] and signal.getsignal(signal.SIGTERM) is own
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.raise_signal(signal.SIGTERM)
refund(6)
"""
    run_python(SET_UP + program)
    assert len(calls(store)) == 2
    assert_signed_and_published()


def test_a_handler_that_python_does_not_know_of_is_kept(store):
    before = "import faulthandler, signal; faulthandler.register(signal.SIGTERM)"
    program = "refund(5); signal.raise_signal(signal.SIGTERM); print('alive')"
    assert run_python(before + SET_UP + program) == "alive\n"


def test_a_witness_that_hangs_does_not_keep_the_process_alive(store):
    program = """
from arcaeon_instrument._internal.exporters import periodic, witnessing
from arcaeon_instrument._internal.recording import stopping
stopping.LONGEST_STOP_SECONDS = 0.2
periodic.SHUTDOWN_SECONDS = 600
witnessing.publish = lambda *_: time.sleep(600)
refund(5)
signal.raise_signal(signal.SIGTERM)
"""
    run_python(SET_UP + program, status=-signal.SIGTERM)


def test_a_forked_worker_that_is_terminated(store):
    program = """
import multiprocessing
worker = multiprocessing.get_context("fork").Process(target=work_for_ever)
worker.start()
while not os.path.exists("ready"):
    time.sleep(0.01)
worker.terminate()
worker.join()
assert worker.exitcode == -signal.SIGTERM
os._exit(0)  # The parent must not do the worker's signing.
"""
    run_python(SET_UP + program)
    assert_signed_and_published()


def test_a_graceful_stop_of_uvicorn(store):
    program = """
async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": refund(5).encode()})
"""
    write_module("web", SET_UP + program)
    port = free_port()
    with running("-m", "uvicorn", "web:app", "--port", port, "--lifespan", "off") as server:
        wait_for_port(server, port)
        assert [get(port) for _ in range(5)] == ["refunded"] * 5
        assert stop(server) == -signal.SIGTERM
    assert_signed_and_published()
    assert len(calls(store)) == 5
