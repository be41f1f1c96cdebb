"""A request's values reach every call that is made for it, and no other call."""

import asyncio
import inspect
import pickle
import queue
import socket
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from contextvars import Context, copy_context
from multiprocessing.pool import ThreadPool
from operator import methodcaller
from pathlib import Path
from typing import Annotated

import anyio
import cloudpickle
import httpx
import pytest
import uvicorn
import uvloop
from fastapi import BackgroundTasks, Depends, FastAPI, Request
from fastapi.responses import StreamingResponse
from helpers import calls, cli, command, only_call, rows, stored_bytes

from arcaeon_instrument import ContextMiddleware, Recorder, RecordingError, context, find_runs, record_tool
from arcaeon_instrument._internal.recording import blocks


@pytest.fixture(autouse=True)
def no_block_is_left_open(monkeypatch):
    monkeypatch.setattr(blocks, "_warned", {})
    yield
    assert not blocks._by_frame


@pytest.fixture
def act(recorder):
    """Return a tool whose one argument says which subject its call should have."""
    return record_tool(lambda expected: None, recorder=recorder, name="act")


def assert_filed_as_expected(store, count):
    found = calls(store, tool="act")
    assert [call["subject"] for call in found] == [call["arguments"]["expected"] for call in found]
    assert len(found) == count


# Generators


def as_it_is(act, who):
    with context(subject=who):
        for _ in range(2):
            yield act(who)


def through_a_helper(act, who):
    @contextmanager
    def serving():
        with context(subject=who):
            yield

    with ExitStack() as stack:
        stack.enter_context(serving())
        for _ in range(2):
            yield act(who)


def nested(act, who):
    with context(subject=who):
        with context(subject="payee"):
            yield act("payee")
        yield act(who)


def decorated(act, who):
    @context(subject=who)
    def steps():
        for _ in range(2):
            yield act(who)

    return steps()


def with_a_pool(act, who):
    with context(subject=who), ThreadPoolExecutor(1) as pool:
        yield pool.submit(act, who).result()
        yield pool.submit(copy_context().run, act, who).result()


def step_in_another_thread(steps):
    thread = threading.Thread(target=next, args=(steps, None))
    thread.start()
    thread.join()


def step_for_another_request(steps):
    with context(subject="reader"):
        next(steps, None)


@pytest.mark.parametrize("stream", [as_it_is, through_a_helper, nested, decorated, with_a_pool])
@pytest.mark.parametrize(
    "step",
    [
        lambda steps: next(steps, None),
        lambda steps: copy_context().run(next, steps, None),
        step_in_another_thread,
        step_for_another_request,
    ],
)
def test_generators_that_take_turns_keep_their_values_to_themselves(store, act, stream, step):
    streams = [stream(act, "ann"), stream(act, "bob")]
    for steps in streams * 3:
        step(steps)
        act(None)
    assert_filed_as_expected(store, 10)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("people", [["ann"], ["ann", "bob"]])
def test_async_generators_give_their_values_to_their_own_tasks_and_threads(store, act, run, people):
    async def later(who):
        await asyncio.sleep(0)
        act(who)

    async def in_every_way(who):
        await asyncio.gather(later(who), asyncio.to_thread(act, who))
        await anyio.to_thread.run_sync(act, who)
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(later(who), asyncio.get_running_loop()))
        thread = threading.Thread(target=copy_context().run, args=(act, who), daemon=True)
        thread.start()
        thread.join()

    async def stream(who):
        with context(subject=who):
            for _ in range(2):
                background = asyncio.create_task(later(who))
                yield
                await background
                await in_every_way(who)

    async def main():
        for steps in [stream(who) for who in people] * 3:
            await anext(steps, None)
            await in_every_way(None)

    run(main())
    assert_filed_as_expected(store, 27 * len(people))


def test_work_that_could_belong_to_a_generator_or_to_its_reader_gets_no_values_and_a_warning(store, act):
    def stream():
        with context(subject="ann"):
            yield

    for _ in stream():
        copy = copy_context()
        thread = threading.Thread(target=lambda copy=copy: copy.run(act, None))
        with pytest.warns(UserWarning, match="generator"):
            thread.start()
            thread.join()
    assert_filed_as_expected(store, 1)


def test_runs_in_generators_that_take_turns_count_their_own_calls(store, recorder, act):
    def job(who, count):
        with context(subject=who), recorder.run(who):
            for _ in range(count):
                yield act(who)

    for steps in [job("ann", 2), job("bob", 3)] * 4:
        next(steps, None)
        act(None)
    assert_filed_as_expected(store, 13)
    assert {run["agent"]: run["tool_calls"] for run in find_runs(store)} == {"ann": 2, "bob": 3}


@pytest.fixture
def for_ann():
    with context(subject="ann"):
        yield


def test_a_fixture_passes_its_values_to_the_test(store, act, for_ann):
    act("ann")
    assert_filed_as_expected(store, 1)


def test_an_async_context_manager_passes_its_values_on(store, act):
    @asynccontextmanager
    async def serving(who):
        async with context(subject=who):
            yield

    async def main():
        async with serving("ann"):
            act("ann")
        act(None)

    asyncio.run(main())
    assert_filed_as_expected(store, 2)


def test_a_task_that_starts_its_own_successor_keeps_its_values_in_bounded_memory(store, act):
    async def tick(left):
        with context(attributes={"left": left}):
            if left:
                return await asyncio.create_task(tick(left - 1))
            act("ann")
            return blocks.current_block().depth

    with context(subject="ann"):
        assert asyncio.run(tick(1200)) <= 500
    assert_filed_as_expected(store, 1)


def test_tasks_may_share_one_context_object(store, act):
    for_ann = context(subject="ann")

    async def request():
        with for_ann:
            await asyncio.sleep(0)
            act("ann")
        act(None)

    async def main():
        await asyncio.gather(request(), request())

    asyncio.run(main())
    assert_filed_as_expected(store, 4)


# The decorator


def test_a_coroutine_that_is_closed_from_another_request_leaves_that_one_alone(store, act):
    @context(subject="ann")
    async def abandoned():
        await asyncio.sleep(0)

    coroutine = abandoned()
    copy_context().run(coroutine.send, None)
    with context(subject="bob"):
        coroutine.close()
        act("bob")
    assert_filed_as_expected(store, 1)


def test_context_decorates_every_kind_of_function(store, act):
    for_ann = context(subject="ann")

    @for_ann
    async def coroutine():
        await asyncio.sleep(0)
        act("ann")

    @for_ann
    def generator(first: int):
        try:
            sent = yield first
            yield sent
        except KeyError:
            act("ann")
        return "over"

    @for_ann
    async def async_generator():
        try:
            yield act("ann")
        finally:
            act("ann")

    @for_ann
    def returns_a_stream():
        return (act("ann") for _ in range(1))

    class Service:
        @for_ann
        @classmethod
        def method(cls):
            act("ann")

    async def main():
        await asyncio.gather(coroutine(), coroutine())
        steps = async_generator()
        await anext(steps)
        act(None)
        await steps.aclose()

    asyncio.run(main())
    steps = generator(1)
    assert (next(steps), steps.send(2)) == (1, 2)
    act(None)
    with pytest.raises(StopIteration, match="over"):
        steps.throw(KeyError())
    list(returns_a_stream())
    Service.method()
    assert_filed_as_expected(store, 9)
    assert inspect.iscoroutinefunction(coroutine)
    assert inspect.isgeneratorfunction(generator)
    assert inspect.isasyncgenfunction(async_generator)
    assert str(inspect.signature(generator)) == "(first: int)"
    with pytest.raises(TypeError, match="takes a function"):
        for_ann(Service)


# Runs and pauses, as any adapter reports them


def test_a_run_keeps_its_values_whoever_reports_its_calls(store, recorder):
    def report(expected):
        recorder.call("act", {"expected": expected}, via="toolkit", run=run).succeed()

    with context(subject="ann"):
        run = recorder.start_run("agent", via="toolkit")
        with context(subject="payee"):
            report("payee")
    report("ann")
    with context(subject="bob", on_behalf_of="bob's clerk"):
        report("ann")
    run.end()
    assert_filed_as_expected(store, 3)
    assert not any(call["on_behalf_of"] for call in calls(store))


VALUES = {
    "subject": ["customer-1", "customer-2"],
    "namespace": "tenant",
    "on_behalf_of": "clerk-3",
    "attributes": {"ticket": "T-9", "cents": 5},
}


def pause_and_resume(recorder, between=lambda: None):
    with context(**VALUES), recorder.start_run("agent", via="toolkit") as run:
        recorder.call("refund", {}, via="toolkit", pause_key="key").pause()
        run.end("paused")
    between()
    answering = context(namespace="office", subject="manager", on_behalf_of="manager", approver="manager")
    with answering, recorder.start_run("agent", via="toolkit"):
        paused = recorder.find_pause("key")
        recorder.decide(paused, "approved")
        with recorder.call("refund", {}, via="toolkit", resumes=paused):
            recorder.call("inner", {}, via="toolkit").succeed()
        recorder.call("later", {}, via="toolkit").succeed()


def assert_resumed_truly(store):
    found = calls(store, namespace="tenant")
    assert [(call["tool"], call["approver"]) for call in found] == [
        ("refund", None),
        ("refund", "manager"),
        ("inner", None),
        ("later", None),
    ]
    for call in found:
        assert call["subjects"] == VALUES["subject"]
        assert (call["on_behalf_of"], call["attributes"]) == (VALUES["on_behalf_of"], VALUES["attributes"])


def test_a_resumed_run_has_its_earlier_values_and_one_approved_call(store, recorder):
    pause_and_resume(recorder)
    assert_resumed_truly(store)
    assert not any("values_from" in row for row in rows(store, "tenant"))
    (note,) = map(recorder.store.key_values("pauses").read, recorder.store.key_values("pauses").names())
    assert not any(word in note for word in (b"customer-", b"clerk-", b"T-9"))


def test_an_agent_that_may_not_read_content_links_to_the_paused_call(store, monkeypatch):
    command("content-key", "new", "--out", "content.key")
    with Recorder("billing", store=store, require=["subject", "namespace", "on_behalf_of"]) as recorder:
        pause_and_resume(recorder)
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", "content.key")
    assert_resumed_truly(store)
    paused, *others = (row for row in rows(store, "tenant") if row["op"] == "tool.start")
    assert [row["values_from"] for row in others] == [paused["call"]] * 3


def test_a_resumption_does_not_bring_back_what_was_erased(store, recorder):
    pause_and_resume(recorder, lambda: cli("erase", "--subject", "customer-1", "--reason", "asked"))
    found = calls(store, subject="customer-1")
    assert len(found) == 4
    assert not any(word in str(found) for word in ("customer-", "clerk-", "T-9"))


def test_a_value_that_only_the_paused_call_had_does_not_spread_to_its_run(store, recorder):
    with context(subject="ann", namespace="tenant"), recorder.start_run("agent", via="toolkit"):
        recorder.call("act", {"expected": "ann"}, via="toolkit").succeed()
        with context(subject="payee"):
            recorder.call("act", {"expected": "payee"}, via="toolkit", pause_key="key").pause()
    paused = recorder.find_pause("key")
    with recorder.start_run("agent", via="toolkit", resumes=paused):
        recorder.call("act", {"expected": "payee"}, via="toolkit", resumes=paused).succeed()
        recorder.call("act", {"expected": "ann"}, via="toolkit").succeed()
    assert_filed_as_expected(store, 4)
    assert [run["namespace"] for run in find_runs(store)] == ["tenant"] * 2


@pytest.mark.parametrize("inner", [{"attributes": {"step": 1}}, {"subject": "payee"}])
def test_a_run_gets_its_values_back_even_if_every_call_had_more(store, recorder, inner):
    with context(**VALUES), recorder.start_run("agent", via="toolkit"), context(**inner):
        recorder.call("refund", {}, via="toolkit", pause_key="key").pause()
    with recorder.start_run("agent", via="toolkit", resumes=recorder.find_pause("key")):
        recorder.call("later", {}, via="toolkit").succeed()
    (later,) = calls(store, tool="later", subject="customer-2")
    assert (later["on_behalf_of"], later["attributes"]) == (VALUES["on_behalf_of"], VALUES["attributes"])
    assert (later["subjects"] == VALUES["subject"]) == ("subject" not in inner)


def test_a_batch_does_not_take_on_the_values_of_a_call_that_it_resumes(store, recorder, act):
    with context(subject="ann"):
        recorder.call("act", {"expected": "ann"}, via="toolkit", pause_key="key").pause()
    with recorder.run("batch"):
        recorder.call("act", {"expected": "ann"}, via="toolkit", resumes=recorder.find_pause("key")).succeed()
        act(None)
    assert_filed_as_expected(store, 3)


# Threads and processes


def test_a_shared_pool_works_for_whoever_submitted_the_work(store, recorder, act):
    @record_tool(recorder=recorder)
    def fan_out(who):
        executor.submit(act, who).result()
        pool.map(act, [who])
        thread = threading.Thread(target=act, args=(who,))
        thread.start()
        thread.join()

    with ThreadPoolExecutor(1) as executor, ThreadPool(1) as pool:
        for who in ("ann", None, "bob"):
            with context(subject=who), recorder.run("agent"):
                fan_out(who)
    assert_filed_as_expected(store, 9)
    parents = {call["call"]: call["subject"] for call in calls(store, tool="fan_out")}
    assert all(parents[call["parent"]] == call["subject"] for call in calls(store, tool="act"))
    assert [run["tool_calls"] for run in find_runs(store)] == [4] * 3


def test_a_tool_in_a_daemon_thread_gives_its_values_to_the_threads_that_it_would_elsewhere(
    store, recorder, act
):
    @context(subject="ann")
    @record_tool(recorder=recorder)
    def fan_out():
        plain = threading.Thread(target=act, args=("ann",))
        made_as_daemon = threading.Thread(target=act, args=(None,), daemon=True)
        set_as_daemon = threading.Thread(target=act, args=(None,))
        set_as_daemon.daemon = True
        for thread in (plain, made_as_daemon, set_as_daemon):
            thread.start()
            thread.join()

    anyio.run(anyio.to_thread.run_sync, fan_out)  # FastAPI runs a `def` handler in this way.
    assert_filed_as_expected(store, 3)


@pytest.mark.parametrize("daemon", [True, False])
def test_a_thread_that_outlives_its_tool_does_not_keep_its_values(store, recorder, act, daemon):
    next_request = threading.Event()
    worker = threading.Thread(target=lambda: next_request.wait() and act(None), daemon=daemon)
    with context(subject="ann"):
        record_tool(worker.start, recorder=recorder, name="start_worker")()
    next_request.set()
    worker.join()
    assert_filed_as_expected(store, 1)


async def get_in_a_helper(jobs):
    return await jobs.get()


async def get_in_another_task(jobs):
    (done,), _ = await asyncio.wait([asyncio.create_task(jobs.get())])
    return done.result()


async def get_from_a_generator(jobs):
    async def each():
        yield await jobs.get()

    (job,) = [job async for job in each()]
    return job


WAYS_TO_GET = {
    "directly": methodcaller("get"),  # A lambda would count as a helper.
    "with a timeout": lambda jobs: asyncio.wait_for(jobs.get(), 60),
    "in a helper": get_in_a_helper,
    "in another task": get_in_another_task,
    "from a generator": get_from_a_generator,
}


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("way", WAYS_TO_GET)
@pytest.mark.parametrize("is_started_by_a_tool", [False, True])
def test_a_task_that_serves_a_queue_keeps_only_what_its_requests_share(
    store, recorder, act, run, is_started_by_a_tool, way
):
    jobs = asyncio.Queue()

    async def worker():
        with context(principal="agent://worker"):
            while True:
                act(await WAYS_TO_GET[way](jobs))
                jobs.task_done()

    async def first_request():
        task = asyncio.create_task(worker())
        await jobs.put("ann")
        await jobs.join()
        # The first request is still under way while the other one is served.
        await asyncio.create_task(serve_another(), context=Context())
        task.cancel()

    async def serve_another():
        with context(subject="bob", namespace="tenant"):
            await jobs.put(None)
        await jobs.join()

    async def main():
        with context(subject="ann", namespace="tenant", on_behalf_of="ann's clerk"):
            await (record_tool(first_request, recorder=recorder) if is_started_by_a_tool else first_request)()

    with pytest.warns(UserWarning, match="several requests"):
        run(main())
    assert_filed_as_expected(store, 2)
    _, last = calls(store, tool="act", namespace="tenant", principal="agent://worker")
    assert (last["on_behalf_of"], last["parent"]) == (None, None)


@pytest.mark.parametrize("has_a_helper", [False, True])
@pytest.mark.parametrize("in_a_pool", [False, True])
def test_a_thread_that_serves_a_queue_does_not_give_its_values_to_other_requests(
    store, recorder, act, in_a_pool, has_a_helper
):
    jobs = queue.Queue()

    def worker():
        for expected in iter((lambda: jobs.get()) if has_a_helper else jobs.get, "stop"):
            act(expected)
            jobs.task_done()

    @record_tool(recorder=recorder)
    def first_request():
        pool.submit(worker) if in_a_pool else threading.Thread(target=worker).start()
        jobs.put("ann")
        jobs.join()
        Context().run(context(subject="bob")(jobs.put), None)
        jobs.join()
        jobs.put("stop")

    with pytest.warns(UserWarning, match="several requests"), ThreadPoolExecutor(1) as pool:
        context(subject="ann")(first_request)()
    assert_filed_as_expected(store, 2)


def test_work_that_borrows_from_a_shared_queue_keeps_its_values(store, act):
    connections = queue.Queue()
    connections.put("connection")

    def job(who):
        connection = connections.get()
        act(who)
        connections.put(connection)

    with ThreadPoolExecutor(1) as pool:
        for who in ("ann", "bob", "eve"):
            with context(subject=who):
                job(who)
                pool.submit(job, who).result()
    assert_filed_as_expected(store, 6)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("way", WAYS_TO_GET)
def test_a_task_that_borrows_from_a_pool_that_a_request_filled_keeps_its_values(store, act, run, way):
    connections = asyncio.Queue()

    async def use_a_connection(who):
        connection = await WAYS_TO_GET[way](connections)
        act(who)
        connections.put_nowait(connection)

    async def job(who):
        await use_a_connection(who)

    async def main():
        for who in ("ann", "bob", "eve"):
            with context(subject=who):
                connections.put_nowait(f"one more connection for {who}")
                await asyncio.create_task(job(who))

    run(main())
    assert_filed_as_expected(store, 3)


@pytest.mark.parametrize("way", WAYS_TO_GET)
def test_jobs_that_borrow_in_their_own_function_keep_their_values(store, act, way):
    connections = asyncio.Queue()

    async def job(who):
        for _ in range(2):
            connection = await WAYS_TO_GET[way](connections)
            act(who)
            connections.put_nowait(connection)

    async def main():
        for who in ("ann", "bob", "eve"):
            with context(subject=who):
                if connections.empty():
                    connections.put_nowait("the only connection")
                await asyncio.create_task(job(who))

    asyncio.run(main())
    assert_filed_as_expected(store, 6)


@pytest.mark.parametrize("way", WAYS_TO_GET)
def test_a_worker_that_puts_a_job_back_is_still_shared(store, act, way):
    jobs, tried = asyncio.Queue(), set()

    async def worker():
        for _ in range(4):
            job = await WAYS_TO_GET[way](jobs)
            act(job)
            if job not in tried:
                tried.add(job)
                jobs.put_nowait(job)
            jobs.task_done()

    async def main():
        for starter, other in (("ann", "bob"), ("eve", "joe")):  # The second worker replaces the first.
            with context(subject=starter):
                task = asyncio.create_task(worker())
            for who in (starter, other):
                with context(subject=who):
                    jobs.put_nowait(who)
                await jobs.join()
            await task

    with pytest.warns(UserWarning, match="takes work from a queue"):
        asyncio.run(main())
    found = [(call["arguments"]["expected"], call["subject"]) for call in calls(store)]
    assert len(found) == 8 and all(subject in (expected, None) for expected, subject in found)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("has_a_context", [False, True])
def test_a_task_that_waits_for_its_jobs_in_a_thread_is_shared(store, act, run, has_a_context):
    jobs = queue.Queue()

    async def worker():
        loop = asyncio.get_running_loop()
        for _ in range(2):
            act(
                await (asyncio.to_thread(jobs.get) if has_a_context else loop.run_in_executor(None, jobs.get))
            )
            jobs.task_done()

    async def main():
        with context(subject="ann"):
            task = asyncio.create_task(worker())
            jobs.put("ann")
        await asyncio.to_thread(jobs.join)
        with context(subject="bob"):
            jobs.put(None)
        await task

    with pytest.warns(UserWarning, match="takes work from a queue"):
        run(main())
    assert_filed_as_expected(store, 2)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_a_job_that_waits_for_a_persons_answer_keeps_its_values(store, act, run):
    answers = asyncio.Queue()

    async def job():
        await get_in_a_helper(answers)
        act("ann")

    async def main():
        with context(subject="ann"):
            task = asyncio.create_task(job())
        with context(on_behalf_of="manager"):
            answers.put_nowait("yes")
        await task

    run(main())
    assert_filed_as_expected(store, 1)
    assert inspect.iscoroutinefunction(answers.get)


def test_a_job_that_uses_a_queue_as_a_semaphore_keeps_its_values(store, act):
    slots = asyncio.Queue(2)

    async def job(who):
        for _ in range(2):
            await slots.put(None)
            await asyncio.sleep(0)
            await slots.get()
            act(who)

    async def main():
        await asyncio.gather(*(context(subject=who)(start)(who) for who in ("ann", "bob", "eve")))

    async def start(who):
        await asyncio.create_task(job(who))

    asyncio.run(main())
    assert_filed_as_expected(store, 6)


def test_a_tool_that_waits_for_another_request_keeps_its_values(store, recorder, act):
    answers = queue.Queue()
    with context(subject="manager"):
        answers.put("yes")

    @record_tool(recorder=recorder)
    def ask():
        answers.get()
        act("ann")

    with context(subject="ann"), ThreadPoolExecutor(1) as pool:
        pool.submit(ask).result()
    assert_filed_as_expected(store, 1)


def test_a_task_that_outlives_its_request_and_serves_nobody_else_keeps_its_values(store, act):
    messages = asyncio.Queue()

    async def conversation():
        for _ in range(2):
            act(await messages.get())

    async def main():
        with context(subject="ann"):
            task = asyncio.create_task(conversation())
        messages.put_nowait("ann")
        with context(subject="ann", on_behalf_of="clerk"):
            messages.put_nowait("ann")
        await task

    asyncio.run(main())
    assert_filed_as_expected(store, 2)


WORKERS = """
import multiprocessing, os, re, sys
from concurrent.futures import ProcessPoolExecutor
from arcaeon_instrument import DeniedError, context, instrument, record_tool

@record_tool
def act(expected, note="ticket-123"): pass

@record_tool
def wire(): open("wired", "w")

def try_to_wire():
    try:
        wire()
    except DeniedError:
        pass

def serve(jobs):
    act("eve")
    act(jobs.get())

if __name__ == "__main__":
    def hide(text): return text.replace("ticket-123", "")
    method, rule = sys.argv[1:]
    open("policy.toml", "w").write('version = "1"\\n[[allow]]\\nprincipals = "*"\\ntools = "act"\\n')
    redact = {"pattern": re.compile(r"ticket-\\d+"), "lambda": lambda text: hide(text), "hidden": hide}[rule]
    instrument("billing", store="elsewhere", policy="policy.toml", redact=redact)
    os.remove("policy.toml")
    start = multiprocessing.get_context(method)
    with context(subject="ann"):
        pool = start.Pool(1)
        pool.apply(act, ("ann", "ticket-123"))
    pool.map(act, [None])
    pool.apply(try_to_wire)
    pool.close()
    pool.join()
    if rule == "pattern":
        with ProcessPoolExecutor(1, mp_context=start) as executor:
            with context(subject="bob"):
                executor.submit(act, "bob").result()
            executor.submit(act, None).result()
        with context(subject="eve"):
            jobs = start.Queue()
            process = start.Process(target=serve, args=(jobs,))
            process.start()
            daemon = start.Process(target=act, args=(None,), daemon=True)
            daemon.start()
        jobs.put(None)
        process.join()
        daemon.join()
"""


def run_workers(*arguments):
    Path("program.py").write_text(WORKERS)
    program = [sys.executable, "program.py", *arguments]
    return subprocess.run(program, check=True, capture_output=True, timeout=120).stderr


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_process_has_the_store_the_policy_and_the_values_of_each_job(method):
    run_workers(method, "pattern")
    assert_filed_as_expected("elsewhere", 7)
    assert calls("elsewhere")[0]["arguments"]["note"] == "[masked:custom]"
    assert [call["status"] for call in calls("elsewhere", tool="wire")] == ["denied"]
    assert not Path("wired").exists()


@pytest.mark.parametrize("rule", [pytest.param("lambda", marks=pytest.mark.extended), "hidden"])
def test_a_worker_that_cannot_be_given_a_masking_rule_keeps_no_content(rule):
    assert b"will record no arguments" in run_workers("spawn", rule)
    assert len(calls("elsewhere", subject="ann")) == 1
    assert b"ticket-123" not in stored_bytes("elsewhere")


AFTERWARDS = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

if __name__ == "__main__":
    import arcaeon_instrument
    arcaeon_instrument.instrument()
    arcaeon_instrument.uninstrument()
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        print(pool.submit(eval, "'arcaeon_instrument' in __import__('sys').modules").result())
"""


def test_after_uninstrument_a_spawned_worker_does_not_load_this_package():
    Path("program.py").write_text(AFTERWARDS)
    assert subprocess.check_output([sys.executable, "program.py"], text=True) == "False\n"


def test_a_recorded_function_is_never_pickled_without_its_decorator(act):
    for dumps in (pickle.dumps, cloudpickle.dumps):
        with pytest.raises((pickle.PicklingError, AttributeError)):
            dumps(act)
    with pytest.raises(pickle.PicklingError, match="by value"):
        cloudpickle.dumps(lambda: act(None))


# Web services


def fetch(app, *requests):
    async def main():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as client:
            return await asyncio.gather(*(client.get(path) for path in requests))

    return asyncio.run(main())


def test_the_middleware_covers_a_whole_response(store, act):
    async def resolve(scope):
        who = scope["query_string"].decode().removeprefix("who=")
        return {"subject": who} if who else None

    app = FastAPI()
    app.add_middleware(ContextMiddleware, resolve=resolve)

    @app.get("/")
    def stream(tasks: BackgroundTasks, who: str | None = None):
        act(who)
        tasks.add_task(act, who)
        return StreamingResponse(str(act(who)) for _ in range(2))

    assert [each.status_code for each in fetch(app, "/?who=ann", "/", "/?who=bob")] == [200] * 3
    assert_filed_as_expected(store, 12)


def test_a_request_that_starts_in_the_context_of_another_takes_nothing_from_it(store, act):
    async def app(scope, receive, send):
        act(scope["who"])
        if scope["who"]:  # A server does this with the next request on a connection.
            await asyncio.create_task(wrapped({"type": "http", "who": None}, receive, send))

    wrapped = ContextMiddleware(app, lambda scope: {"subject": scope["who"]})
    with context(principal="agent://service"):
        asyncio.run(wrapped({"type": "http", "who": "ann"}, None, None))
    assert_filed_as_expected(store, 2)
    assert len(calls(store, principal="agent://service")) == 2


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_a_large_request_leaves_no_values_on_its_connection(store, act, run):
    app = FastAPI()

    @app.post("/")
    async def upload(request: Request, who: str | None = None):
        with context(subject=who):
            await request.body()
            act(who)

    async def main(listener):
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_keep_alive=60))
        serving = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
            await client.post(url, params={"who": "ann"}, content=bytes(2_000_000))
            await client.post(url)
        server.should_exit = True
        await serving

    with socket.create_server(("127.0.0.1", 0)) as listener:
        run(main(listener))
    assert_filed_as_expected(store, 2)


def test_a_dependency_that_cannot_pass_its_values_on_gets_one_warning(store, act):
    def in_a_thread():
        with context(subject="ann"):
            yield

    async def in_the_task():
        with context(subject="ann"):
            yield

    app = FastAPI()

    @app.get("/lost")
    def lost(_: Annotated[None, Depends(in_a_thread)]):
        act(None)

    @app.get("/kept")
    def kept(_: Annotated[None, Depends(in_the_task)]):
        act("ann")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fetch(app, "/kept")
        assert not caught
        fetch(app, "/lost", "/lost")
    assert ["ContextMiddleware" in str(each.message) for each in caught] == [True]
    assert_filed_as_expected(store, 3)


# Required values


@pytest.mark.parametrize("missing", ["subject", "namespace", "on_behalf_of"])
def test_a_call_without_a_required_value_is_refused(store, missing):
    ran = []
    required = ["subject", "namespace", "on_behalf_of"]
    with Recorder("billing", store=store, require=required, on_failure="continue") as recorder:
        tool = record_tool(ran.append, recorder=recorder)
        with context(**{**VALUES, missing: None}), pytest.raises(RecordingError, match=f"no {missing}"):
            tool("refused")
        refused = only_call(store)
        with context(**VALUES):
            tool("allowed")
    assert (refused["status"], refused["reason"], ran) == ("not_run", f"no_{missing}", ["allowed"])


def test_only_known_values_can_be_required(monkeypatch):
    with pytest.raises(ValueError, match="require is 'tenant'"):
        Recorder("billing", require="tenant")
    monkeypatch.setenv("ARCAEON_REQUIRE", "subject, namespace")
    with context(subject="ann"), pytest.raises(RecordingError, match="no namespace"):
        record_tool(lambda: None)()
