"""Real servers and workers: every call runs and is recorded, and a graceful stop signs and publishes it."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import Request, urlopen

import pytest
from databases import Server
from helpers import PROJECT, calls, eventually, outline, run_python, verdict
from hosting import assert_signed_and_published, free_port, get, running, stop, wait_for_port, write_module
from traces import run_records

SET_UP = """
from arcaeon_instrument import instrument, record_tool

instrument("billing", witness="pins.jsonl")

@record_tool
def refund(cents):
    return "refunded"
"""
WEB = """
def wsgi(environ, start_response):
    start_response("200 OK", [])
    return [refund(5).encode()]

async def asgi(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": refund(5).encode()})
"""


@pytest.mark.parametrize(
    "options",
    [
        "--preload -k gevent web:wsgi",
        "-k gevent web:wsgi",
        "--preload --threads 4 web:wsgi",
        "--preload -k uvicorn_worker.UvicornWorker web:asgi",
    ],
)
def test_gunicorn(store, options):
    write_module("web", SET_UP + WEB)
    port = free_port()
    with running("-m", "gunicorn", "-w", 2, "-b", f"127.0.0.1:{port}", *options.split()) as server:
        wait_for_port(server, port)
        with ThreadPoolExecutor(20) as pool:
            assert set(pool.map(get, [port] * 200)) == {"refunded"}
        assert stop(server) == 0
    assert "Traceback" not in Path("log").read_text()
    assert_signed_and_published()
    assert outline(store) == [("refund", "ok")] * 200


@pytest.mark.parametrize("order", ["patched first", "patched later"])
def test_greenlets_wait_for_a_busy_ledger_and_are_stopped_by_sigterm(store, order):
    patch = "from gevent import monkey; monkey.patch_all()\n"
    set_up = SET_UP + "refund(0)\n"
    program = """
import fcntl, gevent, os, signal

with open("agent-audit/ledgers/billing.jsonl.lock") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
    greenlets = [gevent.spawn(refund, cents) for cents in range(20)]
    gevent.sleep(0.05)
gevent.joinall(greenlets, raise_error=True)
monkey.get_original("signal", "signal")(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
signal.setitimer(signal.ITIMER_REAL, 0.05)
gevent.sleep(600)
"""
    before = patch + set_up if order == "patched first" else set_up + patch
    with running("-W", "ignore", "-c", before + program) as process:
        assert process.wait(60) == -signal.SIGTERM
    assert Path("log").read_text() == ""
    assert_signed_and_published()
    assert outline(store) == [("refund", "ok")] * 21


@pytest.mark.parametrize("options", [["--preload"], []])
def test_gevent_workers_on_postgres(options, monkeypatch):
    monkeypatch.setenv("ARCAEON_SIGNING_KEY", "a" * 64)
    monkeypatch.setenv("ARCAEON_SUBJECT_KEY", "b" * 64)
    write_module("web", SET_UP + WEB)
    port = free_port()
    with Server() as database:
        url = database.new_database()
        monkeypatch.setenv("ARCAEON_STORE", url)
        arguments = ["-w", 2, "-b", f"127.0.0.1:{port}", "-k", "gevent", *options, "web:wsgi"]
        with running("-m", "gunicorn", *arguments) as server:
            wait_for_port(server, port)
            with ThreadPoolExecutor(20) as pool:
                assert set(pool.map(get, [port] * 100)) == {"refunded"}
            assert stop(server) == 0
        assert "Traceback" not in Path("log").read_text()
        assert_signed_and_published()
        assert outline(url) == [("refund", "ok")] * 100


def test_celery(store):
    tasks = """
import pathlib
from celery import Celery

app = Celery(broker="filesystem://")
app.conf.broker_transport_options = {"data_folder_in": "queue", "data_folder_out": "queue"}

@app.task
def work(number):
    pathlib.Path(f"done-{number}").write_text(refund(number))
"""
    write_module("tasks", SET_UP + tasks)
    Path("queue").mkdir()
    run_python("import tasks; [tasks.work.delay(number) for number in range(4)]")
    # The main process leaves without its exit hooks, so that it cannot do the signing for its workers.
    program = "import os, tasks; tasks.app.worker_main(['worker', '-c', '2']); os._exit(0)"
    with running("-c", program, C_FORCE_ROOT="true") as worker:
        eventually(lambda: len(list(Path().glob("done-*"))) == 4, 120)
        assert stop(worker) == 0
    assert_signed_and_published()
    assert outline(store) == [("refund", "ok")] * 4


def test_langgraph_dev(store):
    graph = f"""
        import sys
        sys.path.insert(0, {str(PROJECT / "tests")!r})
        from agents import AIMessage, ScriptedModel, asks, create_agent
        from langchain.agents.middleware import HumanInTheLoopMiddleware
        from langchain_core.tools import tool
        from arcaeon_instrument import instrument

        instrument("billing", witness="pins.jsonl")

        @tool
        async def refund(cents: int) -> str:
            "Refund an amount."
            return "refunded"

        model = ScriptedModel(replies=[asks(("refund", {{"cents": 5}})), AIMessage("done")])
        graph = create_agent(model, [refund], middleware=[HumanInTheLoopMiddleware({{"refund": True}})])
    """
    write_module("shop", graph)
    Path("langgraph.json").write_text('{"dependencies": ["."], "graphs": {"shop": "./shop.py:graph"}}')
    port = free_port()

    def post(path, **body):
        headers = {"Content-Type": "application/json"}
        with urlopen(Request(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode(), headers)) as answer:
            return json.load(answer)

    langgraph = Path(sys.executable).with_name("langgraph")
    with running(langgraph, "dev", "--no-browser", "--no-reload", "--port", port) as server:
        wait_for_port(server, port)
        runs = f"/threads/{post('/threads')['thread_id']}/runs/wait"
        assert "__interrupt__" in post(runs, assistant_id="shop", input={"messages": [["user", "go"]]})
        state = post(runs, assistant_id="shop", command={"resume": {"decisions": [{"type": "approve"}]}})
        assert [message["content"] for message in state["messages"][-2:]] == ["refunded", "done"]
        stop(server)
    assert "Blocking call" not in Path("log").read_text()
    assert_signed_and_published()
    assert [call["status"] for call in calls(store)] == ["paused", "ok"]
    assert len(run_records(store)) == 2
    assert verdict(store)
