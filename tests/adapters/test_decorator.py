from __future__ import annotations

import asyncio
import copy
import inspect
import pickle
import weakref
from typing import Annotated

import pytest
from agents import agent, asks, drive
from helpers import API_KEY, calls, only_call, outline, stored_bytes
from langchain.tools import ToolRuntime
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg, tool
from pydantic import SecretStr

from arcaeon_instrument import Recorder, attach, instrument, record_tool


@record_tool
def refund(invoice: str, /, cents: int = 100, *notes: str, **extra: int) -> str:
    """Refunds."""
    return invoice


def test_a_function_keeps_its_signature_and_can_be_copied_and_pickled(store):
    assert refund("A", 5, "x", "y", fee=1) == "A"
    assert only_call(store)["arguments"] == {"invoice": "A", "cents": 5, "notes": ["x", "y"], "fee": 1}
    assert list(inspect.signature(refund).parameters) == ["invoice", "cents", "notes", "extra"]
    assert (refund.__name__, refund.__doc__, inspect.isfunction(refund)) == ("refund", "Refunds.", True)
    assert copy.deepcopy(refund) is refund
    assert pickle.loads(pickle.dumps(refund)) is refund


def test_the_schema_hash_follows_the_parameters(store):
    def one(a: int): ...
    def same(a: int): ...
    def other(a: str): ...

    for function in (one, same, other):
        record_tool(name="tool")(function)(1)
    first, second, third = (call["authority"]["tool_schema_hash"] for call in calls(store))
    assert first == second != third


def test_methods_of_every_kind(store):
    class Till:
        drawer = "private cash"

        @record_tool
        def plain(self, n): ...

        @record_tool
        @classmethod
        def of_class(cls, n): ...

        @staticmethod
        @record_tool
        def static(n): ...

        def undecorated(self, n): ...

        async def __call__(self, n): ...

    till = Till()
    till.plain(1)
    Till.plain(till, 1)
    till.of_class(1)
    till.static(1)
    record_tool(till.undecorated)(1)
    asyncio.run(record_tool(till)(1))
    assert [(call["arguments"], call["status"]) for call in calls(store)] == [({"n": 1}, "ok")] * 6


def test_errors_pass_through_unchanged(store):
    error = KeyError("k")

    @record_tool
    async def fail():
        raise error

    assert inspect.iscoroutinefunction(fail)
    with pytest.raises(KeyError) as caught:
        asyncio.run(fail())
    assert caught.value is error
    assert only_call(store)["error"] == "KeyError: 'k'"


def test_a_function_that_returns_a_coroutine_ends_with_it(store):
    later = record_tool(lambda: asyncio.sleep(0, "late"))()
    assert only_call(store)["status"] == "unfinished"
    assert asyncio.run(later) == only_call(store)["result"] == "late"


def test_a_generator_keeps_its_protocol_and_its_consumer_is_outside_the_call(store):
    @record_tool
    def talk():
        heard = yield "first"
        attach(b"source")
        try:
            yield heard
        except KeyError:
            yield "caught"
        return "returned"

    assert inspect.isgeneratorfunction(talk)
    talking = talk()
    assert [next(talking), talking.send("echo"), refund("A"), talking.throw(KeyError())] == [
        "first",
        "echo",
        "A",
        "caught",
    ]
    with pytest.raises(StopIteration, match="returned"):
        next(talking)
    stream, between = calls(store)
    assert (stream["status"], stream["result"], between["parent"]) == (
        "ok",
        ["first", "echo", "caught"],
        None,
    )
    assert stream["attachments"]


def test_async_generators_finish_fail_and_are_closed(store):
    @record_tool
    async def count(limit):
        for number in range(limit):
            yield 1 // (2 - number)

    async def main():
        assert [number async for number in count(2)] == [0, 1]
        with pytest.raises(ZeroDivisionError):
            [number async for number in count(3)]
        unfinished = count(2)
        await anext(unfinished)
        await unfinished.aclose()

    assert inspect.isasyncgenfunction(count)
    asyncio.run(main())
    assert [(call["status"], call["result"]) for call in calls(store)] == [
        ("ok", [0, 1]),
        ("error", [0, 1]),
        ("cancelled", [0]),
    ]


def test_a_secret_that_is_streamed_in_pieces_is_masked(store):
    @record_tool
    def stream():
        yield from ("key ", API_KEY[:12], API_KEY[12:])

    list(stream())
    assert only_call(store)["result"] == ["key ", "[masked:api_key]", "[masked:api_key]"]


def test_recursion_is_separate_calls_and_decorating_twice_is_not(store):
    @record_tool
    @record_tool
    def down(n):
        return n and down(n - 1)

    down(2)
    found = calls(store)
    assert [call["parent"] for call in found] == [None, found[0]["call"], found[1]["call"]]


def lookup(order: str, runtime: ToolRuntime, config: RunnableConfig) -> str:
    """Looks an order up."""
    return "found"


async def async_lookup(order: str, runtime: ToolRuntime, config: RunnableConfig) -> str:
    """Looks an order up."""
    return "found"


class Lookup(BaseTool):
    name: str = "lookup"
    description: str = "Looks an order up."

    def _run(self, order: str, run_manager=None) -> str:
        return "found"


STACKINGS = {
    "under": lambda: tool("lookup")(record_tool(lookup, name="lookup")),
    "under, async": lambda: tool("lookup")(record_tool(async_lookup, name="lookup")),
    "over": lambda: record_tool(tool(lookup)),
    "over, async": lambda: record_tool(tool("lookup")(async_lookup)),
    "both": lambda: record_tool(tool(record_tool(lookup))),
    "instance": lambda: record_tool(Lookup()),
    "class": lambda: record_tool(type("Recorded", (Lookup,), {"__module__": __name__}))(),
}


@pytest.mark.parametrize("with_handler", [False, True])
@pytest.mark.parametrize("stacking", STACKINGS)
def test_under_or_over_tool_one_call_is_one_record(store, stacking, with_handler):
    if with_handler:
        instrument("default", store=store)
    stacked = copy.deepcopy(STACKINGS[stacking]())
    assert list(stacked.tool_call_schema.model_fields) == ["order"]
    drive(agent([stacked], asks(("lookup", {"order": "A"}))), "ainvoke" if "async" in stacking else "invoke")
    call = only_call(store)
    assert (call["tool"], call["arguments"], call["result"]) == ("lookup", {"order": "A"}, "found")
    assert call["via"] == ("langchain" if with_handler else "decorator")
    assert b"hello" not in stored_bytes(store)


def test_a_renamed_tool_is_recognised_and_calling_its_function_directly_is_recorded(store, instrumented):
    @tool("public_name")
    @record_tool
    def inner_name(n: int, handle: Annotated[str, InjectedToolArg]) -> int:
        """Echoes."""
        return n

    inner_name.invoke({"n": 1, "handle": "h4ndle"})
    inner_name.func(2, "h4ndle")
    assert [(call["tool"], call["arguments"]) for call in calls(store)] == [
        ("public_name", {"n": 1}),
        ("inner_name", {"n": 2}),
    ]


def test_a_decorated_generator_takes_its_call_over_from_the_handler(store, instrumented):
    @tool
    @record_tool
    def pages():
        """Yields."""
        yield 1

    assert list(pages.invoke({})) == [1] == only_call(store)["result"]
    pages.invoke({})
    assert outline(store) == [("pages", "not_run"), ("pages", "ok")]


@pytest.mark.parametrize("wrong", ["name", dict])
def test_what_is_not_a_function_is_refused(wrong):
    with pytest.raises(TypeError, match="takes a function"):
        record_tool(wrong)


def test_a_namesake_that_a_tool_calls_is_a_call_of_its_own(store, instrumented):
    @tool("refund")
    def refund_all() -> None:
        """Refunds two invoices."""
        refund("A")
        refund("B")

    refund_all.invoke({})
    assert [call["arguments"] for call in calls(store)] == [{}, {"invoice": "A"}, {"invoice": "B"}]


def test_yielded_lines_are_masked_each_and_stay_a_list(store):
    lines = ["login ok password=Zq7hunterX9 user=bob", API_KEY, "4242424242424242", "Cookie: a=b", "all done"]
    list(record_tool(lambda: (yield from lines))())
    kept = only_call(store)["result"]
    assert kept[0] == "login ok password=[masked:password] user=bob"
    assert kept[-1] == "all done"
    assert kept[1:3] == ["[masked:api_key]", "[masked:card]"]


def test_a_result_that_cannot_even_be_inspected_is_returned(store):
    dead = weakref.proxy(set())
    assert record_tool(lambda value: value)(dead) is dead
    assert only_call(store)["status"] == "ok"


def test_a_secret_type_is_masked_where_an_error_quotes_it(store):
    with pytest.raises(ValueError, match="Zq7"):
        record_tool(lambda word: int(word.get_secret_value()))(SecretStr("Zq7hunterX9"))
    assert b"Zq7" not in stored_bytes(store)


def test_an_argument_that_is_named_like_a_receiver_is_recorded(store):
    with Recorder("billing", store=store) as recorder:

        class Airline:
            @record_tool(recorder=recorder)
            def upgrade(self, cls): ...

            @classmethod
            @record_tool(recorder=recorder)
            def quote(cls, flight): ...

        record_tool(lambda flight, cls: None, recorder=recorder)("LH1", cls="first")
        record_tool(lambda cls: None, recorder=recorder)("economy")
        Airline().upgrade("first")
        Airline.quote("LH1")
    expected = [{"flight": "LH1", "cls": "first"}, {"cls": "economy"}, {"cls": "first"}, {"flight": "LH1"}]
    assert [call["arguments"] for call in calls(store)] == expected
