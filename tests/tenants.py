"""A service with many tenants, whose tools keep their own log of what ran, and for which request.

A request's message is its plan: a list of steps, each a list of tool calls. Run as a program, this module
approves the waiting refunds of the requests that another process has saved.
"""

import asyncio
import json
import pickle
import random
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from typing import NamedTuple

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from arcaeon_instrument import context, instrument, record_tool
from arcaeon_instrument.demo.script import ScriptedModel

MODES = ("sync", "async", "stream", "stream in copies", "async stream", "read by another")
LOG = Path("ran.jsonl")
SAVED = Path("saved.pickle")

shared_pool = ThreadPoolExecutor(2)


class Request(NamedTuple):
    number: int
    values: dict
    plan: list
    in_metadata: bool


def ran(tool, key):
    with LOG.open("a") as log:
        log.write(json.dumps([tool, key]) + "\n")


@record_tool
def look_up(key: str) -> None:
    """Looks something up. A key starts with the number of its request."""
    ran("look_up", key)


def fan_out(key: str) -> None:
    """Looks up two things, in a pool that all requests share."""
    list(shared_pool.map(look_up, [f"{key}a", f"{key}b"]))
    ran("fan_out", key)


def refund(key: str) -> None:
    """Refunds, once a person has approved."""
    ran("refund", key)


def delegate(key: str, plan: list) -> None:
    """Runs a sub-agent."""
    new_agent().invoke(message_of(plan))
    ran("delegate", key)


class PlanFollower(ScriptedModel):
    def _generate(self, messages, *_, **__):
        turn = sum(isinstance(message, AIMessage) for message in messages)
        step = [*json.loads(messages[0].text), []][turn]
        # The ids repeat in every request, as those of some real models do.
        asked = [{"name": name, "args": given, "id": f"c{turn}{at}"} for at, (name, given) in enumerate(step)]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=asked))])


def new_agent(checkpointer=None):
    review = HumanInTheLoopMiddleware({"refund": True})
    tools = [look_up, fan_out, refund, delegate]
    return create_agent(PlanFollower(replies=[]), tools, middleware=[review], checkpointer=checkpointer)


def message_of(plan):
    return {"messages": [("user", json.dumps(plan))]}


def new_plan(chance, key, refund_depth):
    """Return a plan. Its one refund is `refund_depth` sub-agents down, and None means no refund."""

    def plain(name):
        return [chance.choice(["look_up", "fan_out"]), {"key": f"{key}.{name}"}]

    if refund_depth is None:
        return [[plain("1"), plain("2")]]
    if refund_depth == 0:
        middle = ["refund", {"key": f"{key}.r"}]
    else:
        middle = ["delegate", {"key": f"{key}.d", "plan": new_plan(chance, f"{key}.d", refund_depth - 1)}]
    before = [[plain("before")]] if chance.random() < 0.5 else []
    return [*before, [middle, plain("beside")], [plain("after")]]


def new_request(chance, number):
    possible = {
        "subject": [f"customer-{number}", f"payee-{number}"][: chance.randint(1, 2)],
        "namespace": f"tenant-{number % 3}",
        "on_behalf_of": f"clerk-{number}",
        "attributes": {"request": number},
    }
    values = {name: value for name, value in possible.items() if chance.random() < 0.75}
    plan = new_plan(chance, number, [None, 0, 1, 2][number % 4])
    return Request(number, values, plan, in_metadata=chance.random() < 0.3)


def serve(chance, agent, jobs):
    """Run all jobs at once, each in some mode. A job is a thread's id, an input, and its values."""
    by_mode = defaultdict(list)
    for at, (thread, given, values, in_metadata) in enumerate(chance.sample(jobs, len(jobs))):
        config = {"configurable": {"thread_id": thread}}
        if in_metadata:
            config["metadata"] = {f"arcaeon_{name}": value for name, value in values.items()}
        by_mode[MODES[at % len(MODES)]].append((given, config, {} if in_metadata else values))

    def invoke(given, config, values):
        with context(**values):
            agent.invoke(given, config)

    async def invoke_async(given, config, values):
        with context(**values):
            await agent.ainvoke(given, config)

    def stream(given, config, values):
        with context(**values):
            yield from agent.stream(given, config)

    async def stream_async(given, config, values):
        with context(**values):
            async for item in agent.astream(given, config):
                yield item

    def begun(given, config, values):
        with context(**values):
            steps = agent.stream(given, config, stream_mode="debug")
            next(steps)
        return steps

    async def take_turns_async():
        waiting = [stream_async(*job) for job in by_mode["async stream"]]
        while waiting:
            waiting = [steps for steps in waiting if await anext(steps, None) is not None]

    async def run_async():
        await asyncio.gather(take_turns_async(), *(invoke_async(*job) for job in by_mode["async"]))

    with ThreadPoolExecutor(4) as server:
        running = [server.submit(asyncio.run, run_async())]
        running += [server.submit(invoke, *job) for job in by_mode["sync"]]
        waiting = [(stream(*job), next) for job in by_mode["stream"]]
        waiting += [(stream(*job), next_in_a_copy) for job in by_mode["stream in copies"]]
        waiting += [(begun(*job), next_for_another) for job in by_mode["read by another"]]
        while waiting:
            steps, step = turn = chance.choice(waiting)
            if step(steps, None) is None:
                waiting.remove(turn)
        for each in running:
            each.result()


def next_in_a_copy(steps, default):
    return copy_context().run(next, steps, default)


@context(subject="reader", namespace="readers", on_behalf_of="reader", attributes={"reads": 1})
def next_for_another(steps, default):
    return next(steps, default)


def start(chance, requests):
    saver = InMemorySaver()
    jobs = [(each.number, message_of(each.plan), each.values, each.in_metadata) for each in requests]
    serve(chance, new_agent(saver), jobs)
    storage = {thread: dict(checkpoints) for thread, checkpoints in saver.storage.items()}
    waiting = [each.number for each in requests if "refund" in str(each.plan)]
    SAVED.write_bytes(
        pickle.dumps((chance.random(), waiting, storage, dict(saver.writes), dict(saver.blobs)))
    )


def approve_all():
    seed, waiting, storage, writes, blobs = pickle.loads(SAVED.read_bytes())
    chance = random.Random(seed)
    saver = InMemorySaver()
    for thread, checkpoints in storage.items():
        saver.storage[thread].update(checkpoints)
    saver.writes.update(writes)
    saver.blobs.update(blobs)
    jobs = []
    for number in waiting:
        values = {"approver": f"manager-{number}"}
        if chance.random() < 0.5:  # The manager's own request has values too.
            values |= {"namespace": "office", "on_behalf_of": "manager", "attributes": {"queue": "refunds"}}
        answer = Command(resume={"decisions": [{"type": "approve"}]})
        jobs.append((number, answer, values, chance.random() < 0.3))
    serve(chance, new_agent(saver), jobs)


if __name__ == "__main__":
    instrument("billing", durability="os")
    approve_all()
