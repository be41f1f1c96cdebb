"""Tools that the model's provider runs, cached replies, later answers, and a LangChain that has changed."""

from contextlib import suppress

import pytest
from agents import HELLO, ScriptedModel, add, agent, asks, create_agent, drive
from helpers import fields_of_calls, only_call, rows, stored_bytes
from langchain.agents.middleware import before_agent
from langchain_core.caches import InMemoryCache
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic import SecretStr

from arcaeon_instrument import LedgerCallbackHandler, find_runs, uninstrument
from arcaeon_instrument._internal.adapters.langchain import graphs, tools

pytestmark = pytest.mark.usefixtures("instrumented")

SEARCH = {"type": "web_search_call", "id": "w", "status": "completed", "action": {"query": "vat"}}
MCP = {"type": "mcp_call", "id": "m", "server_label": "shop", "name": "charge", "arguments": '{"id": 7}'}
CODE = {"type": "code_interpreter_call", "id": "c", "code": "1/0", "status": "failed"}
IMAGE = {"type": "image_generation_call", "id": "ig_1", "status": "completed", "result": "aGk="}
USE = {"type": "mcp_tool_use", "id": "u", "server_name": "shop", "name": "get_order", "input": {"id": 7}}
RESULT = {"type": "mcp_tool_result", "tool_use_id": "u", "is_error": True, "content": "no such order"}
BASH = {"type": "server_tool_use", "id": "b", "name": "bash_code_execution", "input": {"command": "ls"}}
BASH_RESULT = {"type": "bash_code_execution_tool_result", "tool_use_id": "b", "content": {"stdout": "a"}}


@pytest.mark.parametrize("layout", ["the provider's", "LangChain's"])
@pytest.mark.parametrize(
    ("provider", "blocks", "expected"),
    [
        ("openai", [SEARCH], ("web_search", "ok")),
        ("openai", [{**SEARCH, "id": "w2", "status": "searching"}], ("web_search", "unfinished")),
        ("openai", [{**MCP, "output": "done"}], ("charge", "ok")),
        ("openai", [{**MCP, "error": "declined"}], ("charge", "error")),
        ("openai", [CODE], ("code_interpreter", "error")),
        ("openai", [IMAGE], ("image_generation", "ok")),
        ("anthropic", [USE, RESULT], ("get_order", "error")),
        ("anthropic", [BASH, BASH_RESULT], ("bash_code_execution", "ok")),
    ],
)
def test_a_providers_tool_has_its_own_name_and_status(store, layout, provider, blocks, expected):
    blocks = [
        {**block, "id": layout + block["id"]} if block.get("status") == "searching" else block
        for block in blocks
    ]
    reply = AIMessage(blocks, response_metadata={"model_provider": provider})
    if layout == "LangChain's":
        reply = AIMessage(reply.content_blocks, response_metadata={"output_version": "v1"})
    drive(agent([], reply))
    assert fields_of_calls(store, "tool", "status", "observed") == [(*expected, "after")]


def test_a_result_in_a_later_reply_ends_the_same_call(store):
    first = asks(("add", {"a": 1, "b": 2}))
    first.content = [USE]
    drive(agent([add], first, AIMessage([RESULT])))
    assert fields_of_calls(store, "tool", "arguments", "error") == [
        ("get_order", {"id": 7}, "no such order"),
        ("add", {"a": 1, "b": 2}, None),
    ]


def test_a_cached_reply_is_no_new_call_and_no_new_tokens(store):
    usage = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}
    model = ScriptedModel(replies=[AIMessage([SEARCH], usage_metadata=usage)], cache=InMemoryCache())
    for _ in range(2):
        drive(create_agent(model, []))
    assert only_call(store)["tool"] == "web_search"
    assert [run["tokens"] for run in find_runs(store)] == [10, 0]


@tool
def pay(cents: int) -> str:
    """Pays, and then fails."""
    raise OSError("the connection broke")


def fill_in(state):
    asked = [request for each in state["messages"] for request in getattr(each, "tool_calls", ())]
    return {"messages": [ToolMessage("No answer came.", tool_call_id=each["id"]) for each in asked]}


@pytest.mark.parametrize("process", ["same", "other"])
def test_an_answer_that_is_filled_in_later_is_no_second_call(store, process):
    repair = before_agent(lambda state, runtime: fill_in(state))
    paying = agent([pay], asks(("pay", {"cents": 5})), middleware=[repair], checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": process}}
    with suppress(OSError):
        paying.invoke(HELLO, config)
    if process == "other":
        graphs._executed.clear()
    paying.invoke({"messages": []}, config)
    assert fields_of_calls(store, "tool", "status") == [("pay", "error")]


def test_a_node_that_answers_for_a_failed_one_makes_no_second_call(store):
    def try_tools(state):
        with suppress(OSError):
            ToolNode([pay]).invoke(state)

    graph = StateGraph(MessagesState).add_sequence([try_tools, fill_in]).add_edge(START, "try_tools")
    graph.compile().invoke({"messages": [asks(("pay", {"cents": 5}))]})
    assert fields_of_calls(store, "tool", "status") == [("pay", "error")]


def test_the_installed_release_has_what_is_read_from_its_frames():
    assert (tools.MOVED_FRAMES, tools.moved_graph_frames()) == (None, None)
    assert "no longer uses 'gone'" in tools._moved({"langchain_core.tools:BaseTool.run": ("self", "gone")})


@pytest.mark.parametrize("is_tool_found", [True, False])
def test_moved_frames_give_a_warning_and_leak_no_secret(store, recorder, monkeypatch, is_tool_found):
    @tool
    def unlock(door: str, phrase: SecretStr) -> str:
        """Unlocks."""
        return "open"

    uninstrument()
    monkeypatch.setattr(tools, "MOVED_FRAMES", "BaseTool.run has moved")
    monkeypatch.setattr(tools, "_nearest_frame", lambda *_: None)
    if not is_tool_found:
        monkeypatch.setattr(tools, "_tool_on_the_stack", lambda _: None)
    with pytest.warns(UserWarning, match="run has moved"):
        handler = LedgerCallbackHandler(recorder)
    unlock.invoke({"door": "front", "phrase": "sesame"}, {"callbacks": [handler]})
    assert (only_call(store)["arguments"]["door"] == "front") == is_tool_found
    assert b"sesame" not in stored_bytes(store)
    assert [row["reason"] for row in rows(store) if row["op"] == "gap"] == ["hooks_moved"]
