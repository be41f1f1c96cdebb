"""The conformance kit passes each real adapter, and fails adapters that are broken."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial

import pytest
from agents import agent, asks, drive
from helpers import PROJECT, calls, stored_bytes
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from arcaeon_instrument import ArcaeonError, InvalidInputError, LedgerCallbackHandler, record_tool
from arcaeon_instrument.testing import AdapterConformance

sys.path.append(str(PROJECT / "examples"))

import toy_framework as toy
from toy_adapter import LedgerHooks


class TestDecorator(AdapterConformance):
    via = "decorator"
    lacks = ("approvals", "call_ids", "denial_reasons", "runs", "unknown_tools")

    def run_tools(self, recorder, tools, requests):
        recorded = {name: record_tool(each, recorder=recorder, name=name) for name, each in tools.items()}
        jobs = [partial(recorded[name], **arguments) for name, arguments in requests]

        async def gather():
            return await asyncio.gather(*(job() for job in jobs))

        if self.is_async:
            return asyncio.run(gather())
        with ThreadPoolExecutor() as pool:
            futures = [pool.submit(copy_context().run, job) for job in jobs]
        return [future.result() for future in futures]


class TestDecoratorAsync(TestDecorator):
    is_async = True


class TestLangChain(AdapterConformance):
    via = "langchain"

    def start(self, recorder, tools, requests, **options):
        """Return the model's reply, and a function that invokes the agent."""
        reply = asks(*requests)
        done = AIMessage("Done.")
        for each in (reply, done):
            each.usage_metadata = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
        graph = agent([tool(name)(function) for name, function in tools.items()], reply, done, **options)
        config = {"callbacks": [LedgerCallbackHandler(recorder)], "configurable": {"thread_id": "1"}}
        return reply, partial(drive, graph, "ainvoke" if self.is_async else "invoke", config=config)

    def run_tools(self, recorder, tools, requests):
        reply, invoke = self.start(recorder, tools, requests)
        told = {each.tool_call_id: each.text for each in invoke()["messages"] if type(each) is ToolMessage}
        return [told[request["id"]] for request in reply.tool_calls]

    def run_until_approval(self, recorder, tools, request):
        review = HumanInTheLoopMiddleware(dict.fromkeys(tools, True))
        _, invoke = self.start(recorder, tools, [request], middleware=[review], checkpointer=InMemorySaver())
        invoke()
        return lambda approve: invoke(
            Command(resume={"decisions": [{"type": "approve" if approve else "reject"}]})
        )


class TestLangChainAsync(TestLangChain):
    is_async = True


class TestToy(AdapterConformance):
    via = "toy"
    lacks = ("tokens",)
    hooks = LedgerHooks

    def run_tools(self, recorder, tools, requests):
        return toy.Agent("billing", tools, self.hooks(recorder)).run(
            [toy.Request(*each) for each in requests]
        )

    def run_until_approval(self, recorder, tools, request):
        request = toy.Request(*request)

        def run(decisions):
            # Each run has a new agent and new hooks, as it would have in another process.
            toy.Agent("billing", tools, self.hooks(recorder), needs_approval=tools).run([request], decisions)

        run({})
        return lambda approve: run({request.id: approve})


class TestHooksInOtherThreads(AdapterConformance):
    """This host runs all before hooks in one thread, then the tools in others, then the after hooks."""

    via = "batches"
    lacks = ("approvals", "call_ids", "nesting", "runs", "schemas", "unknown_tools")

    def run_tools(self, recorder, tools, requests):
        replies = {}
        started = {}
        for at, (name, arguments) in enumerate(requests):
            try:
                started[at] = recorder.call(name, arguments, via=self.via, function=tools[name]).start()
            except ArcaeonError as error:
                replies[at] = str(error)
        with ThreadPoolExecutor() as pool:
            futures = {at: pool.submit(tools[requests[at][0]], **requests[at][1]) for at in started}
        with ThreadPoolExecutor(1) as after_hooks:
            for at, future in futures.items():
                error = future.exception()
                replies[at] = error or future.result()
                after_hooks.submit(started[at].fail if error else started[at].succeed, replies[at]).result()
        return [replies[at] for at in range(len(requests))]


def test_the_toy_adapter_is_under_60_lines():
    assert len((PROJECT / "examples" / "toy_adapter.py").read_text().splitlines()) < 60


def test_the_toy_adapters_declarations_are_applied(store, recorder):
    def pay(cents, session):
        raise toy.Stopped(f"logged out of {session.login}")

    billing = toy.Agent("billing", {"pay": pay}, LedgerHooks(recorder), session=toy.Session("vault-77-b"))
    billing.run([toy.Request("pay", {"cents": 5})])
    assert [(call["arguments"], call["status"]) for call in calls(store)] == [({"cents": 5}, "cancelled")]
    assert b"vault-77" not in stored_bytes(store)


BROKEN_ADAPTERS = """
import toy_framework as toy
from toy_adapter import LedgerHooks
from arcaeon_instrument.testing import AdapterConformance

class Toy(AdapterConformance):
    via = "toy"
    lacks = ("approvals", "tokens")

    def run_tools(self, recorder, tools, requests):
        agent = toy.Agent("billing", tools, self.Hooks(recorder))
        return agent.run([toy.Request(*each) for each in requests])

class TestRaisesInAHookThatSwallowsErrors(Toy):
    class Hooks(LedgerHooks):
        def before_tool(self, request):
            self.running[request.id] = self.describe(request).start(inline=True)

class TestRecordsOnlyAfterwards(Toy):
    class Hooks(LedgerHooks):
        def before_tool(self, request):
            self.running[request.id] = self.describe(request)

class TestReportsEveryEndAsSuccess(Toy):
    class Hooks(LedgerHooks):
        def after_tool(self, request, result, error):
            self.running.pop(request.id).succeed(result)

class TestDoesNotNameTheFunction(Toy):
    class Hooks(LedgerHooks):
        def describe(self, request, resumes=None):
            call = super().describe(request)
            call.request.function = None
            return call
"""


@pytest.mark.extended
def test_the_kit_fails_broken_adapters(tmp_path, monkeypatch):
    (tmp_path / "test_broken.py").write_text(BROKEN_ADAPTERS)
    monkeypatch.setenv("PYTHONPATH", str(PROJECT / "examples"))
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-rfE", "-p", "no:cacheprovider"]
    lines = subprocess.run(command, capture_output=True, text=True, timeout=300).stdout.splitlines()
    failed = {}
    for line in lines:
        if line.startswith(("FAILED", "ERROR")):
            _, adapter, test = line.split()[1].split("::")
            failed.setdefault(adapter, set()).add(test.removeprefix("test_"))
    does_not_stop_tools = {
        "no_tool_runs_if_the_store_fails[writes]",
        "no_tool_runs_if_the_store_fails[syncs]",
        "a_denied_tool_does_not_run",
        "the_model_is_told_why_a_call_was_denied",
    }
    assert failed["TestRaisesInAHookThatSwallowsErrors"] == does_not_stop_tools
    assert failed["TestRecordsOnlyAfterwards"] >= does_not_stop_tools | {
        "the_start_is_on_disk_before_the_tool_runs",
        "a_tool_that_is_killed_is_unfinished",
    }
    assert failed["TestReportsEveryEndAsSuccess"] == {"a_tool_that_raises_is_an_error"}
    assert failed["TestDoesNotNameTheFunction"] == {"record_tool_on_the_function_adds_no_call"}


def test_a_misspelt_feature_is_refused():
    with pytest.raises(InvalidInputError, match="'approval'"):
        type("TestTypo", (AdapterConformance,), {"lacks": ("approval",)})
