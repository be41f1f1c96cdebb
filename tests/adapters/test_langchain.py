import asyncio
import copy
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated

import pytest
from agents import MODES, add, agent, asks, declining, drive
from helpers import calls, only_call, outline, stored_bytes, verdict
from langchain.tools import InjectedState, ToolRuntime
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import InjectedToolArg, StructuredTool, create_retriever_tool, tool
from pydantic import BaseModel, SecretStr

from arcaeon_instrument import (
    LedgerCallbackHandler,
    Recorder,
    RecordingError,
    attach,
    authority,
    context,
    instrument,
    uninstrument,
)


@pytest.mark.parametrize("mode", MODES)
def test_parallel_calls_are_recorded_with_their_true_status(store, instrumented, mode):
    reply = asks(("add", {"a": 1, "b": 2}), ("charge", {"cents": 5}))
    with context(subject="customer-812"):
        drive(agent([add, declining()], reply), mode, config={"configurable": {"thread_id": "t-1"}})
    added, charged = sorted(calls(store), key=lambda call: call["tool"])
    assert (added["status"], added["arguments"], added["result"]) == ("ok", {"a": 1, "b": 2}, 3)
    assert (charged["status"], charged["error"], charged["result"]) == ("error", "declined", None)
    assert (added["via"], added["model"], added["conversation"]) == ("langchain", "scripted", "t-1")
    assert (added["tool_call_id"], added["subject"]) == (reply.tool_calls[0]["id"], "customer-812")
    assert added["parent"] is charged["parent"] is None
    assert verdict(store)


def test_the_authority_block_hashes_the_schema_that_the_model_sees(store):
    instrument("billing", store=store, principal="agent://7", capability_version="v3")
    add.invoke({"a": 1, "b": 2})
    schema = add.tool_call_schema.model_json_schema()
    assert only_call(store)["authority"] == authority(
        "agent://7", capability_version="v3", tool_schema=schema
    )


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
def test_sub_agents_nest_and_inherit_their_subject(store, instrumented, mode):
    helper = agent([add], asks(("add", {"a": 1, "b": 1})))

    async def awaited():
        return (await helper.ainvoke({"messages": "go"}))["messages"][-1].text

    delegate = StructuredTool.from_function(lambda: drive(helper) and "done", awaited, "delegate", "Asks.")
    with context(subject="overridden"):
        drive(agent([delegate], asks(("delegate", {}))), mode, config={"metadata": {"arcaeon_subject": 812}})
    outer, inner = calls(store)
    assert (outer["tool"], inner["tool"], inner["parent"]) == ("delegate", "add", outer["call"])
    assert outer["subject"] == inner["subject"] == "812"


def test_a_context_inside_a_tool_overrides_inherited_metadata(store, instrumented):
    @tool
    def sweep() -> None:
        """Works for another customer."""
        with context(subject="inner"):
            add.invoke({"a": 1, "b": 1})

    sweep.invoke({}, {"metadata": {"arcaeon_subject": "outer"}})
    assert [call["subject"] for call in calls(store)] == ["outer", "inner"]


def test_instrument_reaches_existing_threads_once_and_can_be_undone(store):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        instrument("billing", store=store)
        instrument("billing", store=store)
        pool.submit(add.invoke, {"a": 1, "b": 2}, {"callbacks": []}).result()
    uninstrument()
    add.invoke({"a": 3, "b": 4})
    assert only_call(store)["result"] == 3


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
def test_each_ledger_gets_a_call_once_however_many_handlers_see_it(store, instrumented, mode):
    recorders = (instrumented, Recorder("billing", store=store), Recorder("mirror", store=store))
    config = {"callbacks": [copy.deepcopy(LedgerCallbackHandler(recorder)) for recorder in recorders]}
    drive(agent([add], asks(("add", {"a": 1, "b": 2}), ("nope", {}))), mode, config=config)
    first, second = (
        [(c["call"], c["status"]) for c in calls(store, namespace=n)] for n in ("billing", "mirror")
    )
    assert sorted(first) == sorted(second)
    assert sorted(status for _, status in first) == ["not_run", "ok"]


def test_calls_that_share_every_id_are_still_two(store, instrumented):
    both_running = threading.Barrier(2)

    @tool
    def echo(n: int) -> int:
        """Echoes."""
        both_running.wait(10)
        return n

    run_id = uuid.uuid4()

    def request(n):
        return echo.invoke(
            {"type": "tool_call", "id": "c", "name": "echo", "args": {"n": n}}, {"run_id": run_id}
        )

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(request, (1, 2)))
    assert sorted((call["arguments"]["n"], call["result"]) for call in calls(store)) == [(1, 1), (2, 2)]


def test_injected_arguments_are_never_stored(store, instrumented):
    @dataclass
    class Tenant:
        vault: str

    @tool
    def lookup(order: str, runtime: ToolRuntime[Tenant], state: Annotated[dict, InjectedState]) -> str:
        """Looks an order up."""
        raise LookupError(f"{order} is not in {runtime.context.vault}")

    @tool
    def fetch(count: int, handle: Annotated[str, InjectedToolArg]) -> str:
        """Fetches."""
        return f"fetched with {handle}"

    with pytest.raises(LookupError):
        agent([lookup], asks(("lookup", {"order": "ORD-1001"}))).invoke(
            {"messages": "my diary"}, context=Tenant("vault-77-b")
        )
    with pytest.raises(ValueError, match="count"):
        fetch.invoke({"handle": "h4ndle-" + "z" * 60})
    fetch.invoke({"count": 1, "handle": "h4ndle-1"})
    assert [call["arguments"] for call in calls(store)] == [{"order": "ORD-1001"}, {}, {"count": 1}]
    assert calls(store)[0]["error"] == "LookupError: ORD-1001 is not in [masked:injected]"
    assert not any(word in stored_bytes(store) for word in (b"vault-77", b"diary", b"h4ndle", b"zzzz"))


def test_an_ordinary_argument_named_callbacks_is_kept(store, instrumented):
    schema = {"type": "object", "properties": {"callbacks": {"type": "array"}}}
    hook = StructuredTool(name="hook", description="d", args_schema=schema, func=lambda **given: None)
    hook.invoke({"callbacks": ["https://example.com"]})
    assert only_call(store)["arguments"] == {"callbacks": ["https://example.com"]}


def test_text_input_artifacts_and_attachments(store, instrumented):
    @tool(response_format="content_and_artifact")
    async def search(query: str) -> tuple:
        """Searches."""
        attach(b"page")
        return "one hit", {"hits": [1]}

    asyncio.run(search.ainvoke("taxes"))
    call = only_call(store)
    assert (call["arguments"], call["result"], call["artifact"]) == (
        {"query": "taxes"},
        "one hit",
        {"hits": [1]},
    )
    assert len(call["attachments"]) == 1


class Library(BaseRetriever):
    def _get_relevant_documents(self, query):
        return [Document(f"about {query}")]


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
def test_retrievers_are_calls(store, instrumented, mode):
    drive(Library(), mode, "tax")
    drive(create_retriever_tool(Library(), "library", "Finds."), mode, {"query": "vat"})
    alone, wrapper, wrapped = calls(store)
    assert (alone["tool"], alone["arguments"], alone["result"][0]["page_content"]) == (
        "Library",
        {"query": "tax"},
        "about tax",
    )
    assert (wrapper["tool"], wrapper["status"], wrapped["parent"]) == ("library", "ok", wrapper["call"])


def test_a_namespace_in_metadata_routes_the_call_and_a_path_stops_it(store, instrumented):
    add.invoke({"a": 1, "b": 2}, {"metadata": {"arcaeon_namespace": "tenant-a"}})
    with pytest.raises(RecordingError, match="not a namespace"):
        add.invoke({"a": 1, "b": 2}, {"metadata": {"arcaeon_namespace": "../out"}})
    assert only_call(store)["namespace"] == "tenant-a"


def test_a_handler_that_is_called_by_hand_still_records(store, recorder):
    handler, run_id = LedgerCallbackHandler(recorder), uuid.uuid4()
    handler.on_tool_start({"name": "manual"}, "text", run_id=run_id)
    handler.on_tool_end("result", run_id=run_id)
    assert outline(store) == [("manual", "ok")]
    assert only_call(store)["result"] == "result"


def test_what_a_tool_declares_as_secret_is_masked_however_it_is_passed(store, instrumented):
    class Login(BaseModel):
        answer: SecretStr | None

    @tool
    def log_in(password: str) -> None:
        """Logs in."""

    @tool
    def unlock(word: SecretStr, login: Login) -> None:
        """Unlocks."""
        raise PermissionError(f"{word.get_secret_value()} is wrong")

    log_in.invoke("Zq7hunterX1")
    with pytest.raises(PermissionError):
        unlock.invoke({"word": "Zq7hunterX2", "login": {"answer": "Zq7hunterX3"}})
    assert len(calls(store)) == 2
    assert b"Zq7hunter" not in stored_bytes(store)
