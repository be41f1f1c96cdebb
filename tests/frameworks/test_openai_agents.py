"""The adapter for the OpenAI Agents SDK."""

import asyncio
import sys
from types import SimpleNamespace
from unittest.mock import create_autospec

import agents
import pytest
from agents import Agent, RunConfig, Runner, RunState, Usage, function_tool
from agents.mcp import MCPServerStdio
from agents.testing import ScriptedModel, assistant_message, function_call
from agents.tool import invoke_function_tool
from agents.tool_context import ToolContext
from helpers import (
    ALLOW_SMALL_REFUNDS,
    check_a_cancellation,
    connected,
    fields_of_calls,
)
from openai.types import responses
from openai.types.responses.response_output_item import McpApprovalRequest, McpCall
from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

from arcaeon_instrument import DeniedError, context, find_runs, instrument
from arcaeon_instrument.testing import AdapterConformance

FAILING_SERVER = """
from mcp.server import MCPServer
server = MCPServer("shop")

@server.tool()
def charge() -> str:
    raise ValueError("declined")

server.run()
"""


def agent_that_sends(items, tools, **options):
    usage = Usage(requests=1, input_tokens=100, output_tokens=10, total_tokens=110)
    model = ScriptedModel([items, [assistant_message("Done.")]], default_usage=usage, emit_traces=True)
    return Agent(options.pop("name", "billing"), model=model, tools=tools, **options)


def asks(*requests):
    return [function_call(name, arguments, call_id=f"c{at}") for at, (name, arguments) in enumerate(requests)]


def run(agent, given="Go.", **options):
    return asyncio.run(Runner.run(agent, given, **options))


def told(result):
    return [item.output for item in result.new_items if item.type == "tool_call_output_item"]


def refund(cents: int) -> str:
    """Refunds an amount."""
    return f"refunded {cents}"


@pytest.fixture
def traced():
    """Switch the SDK's tracing on, with OpenInference's spans in place of the upload to OpenAI."""
    agents.set_trace_processors([])
    agents.set_tracing_disabled(False)
    OpenAIAgentsInstrumentor().instrument()
    yield
    OpenAIAgentsInstrumentor().uninstrument()
    agents.set_tracing_disabled(True)


@pytest.fixture(params=["untraced", "traced"])
def instrumented(request, store, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text(
        ALLOW_SMALL_REFUNDS + '[[allow]]\nprincipals = "*"\ntools = ["ok_*", "transfer_to_ok*"]'
    )
    instrument("billing", store=store, policy=policy)
    if request.param == "traced":
        request.getfixturevalue("traced")


class TestOpenAIAgents(AdapterConformance):
    via = "openai-agents"
    is_async = True

    def run_tools(self, recorder, tools, requests):
        offered = [function_tool(function, name_override=name) for name, function in tools.items()]
        with connected(recorder):
            return told(run(agent_that_sends(asks(*requests), offered)))

    def run_until_approval(self, recorder, tools, request):
        offered = [
            function_tool(tool, name_override=name, needs_approval=True) for name, tool in tools.items()
        ]
        agent = agent_that_sends(asks(request), offered)
        with connected(recorder):
            saved = run(agent).to_state().to_string()

        def resume(approved):
            with connected(recorder):
                state = asyncio.run(RunState.from_string(agent, saved))
                decide = state.approve if approved else state.reject
                decide(state.get_interruptions()[0])
                run(agent, state)

        return resume


def test_a_streamed_run_with_the_users_own_hooks(store, instrumented):
    seen = []

    class Hooks(agents.RunHooks):
        async def on_tool_end(self, context, agent, tool, result):
            seen.append(result)

    async def stream():
        agent = agent_that_sends(asks(("refund", {"cents": 5})), [function_tool(refund)])
        config = RunConfig(group_id="chat-1", trace_metadata={"arcaeon_subject": "customer-812"})
        async for _ in Runner.run_streamed(agent, "Go.", hooks=Hooks(), run_config=config).stream_events():
            pass

    asyncio.run(stream())
    assert seen == ["refunded 5"]
    assert fields_of_calls(store, "via", "status", "subject", "conversation") == [
        ("openai-agents", "ok", "customer-812", "chat-1")
    ]
    assert [(each["agent"], each["tokens"], each["tool_calls"]) for each in find_runs(store)] == [
        ("billing", 220, 1)
    ]


def test_calls_that_never_reach_the_tool_are_not_ok(store, instrumented):
    @agents.tool_input_guardrail
    def refuse(data):
        return agents.ToolGuardrailFunctionOutput.reject_content("Not today.")

    tools = [
        function_tool(refund, name_override="ok_a"),
        function_tool(refund, tool_input_guardrails=[refuse]),
    ]
    run(
        agent_that_sends(
            asks(("ok_a", {"cents": "many"}), ("ok_a", '{"cen'), ("refund", {"cents": 1})), tools
        )
    )
    assert sorted(fields_of_calls(store, "status", "reason")) == [
        ("not_run", "invalid_arguments"),
        ("not_run", "refused"),
        ("not_run", "unparseable_arguments"),
    ]


def test_a_timeout_is_an_error(store, instrumented):
    @function_tool(timeout=0.01, timeout_error_function=lambda *_: "Try later.")
    async def ok_wait() -> str:
        await asyncio.Event().wait()

    assert told(run(agent_that_sends(asks(("ok_wait", {})), [ok_wait]))) == ["Try later."]
    ((status, error),) = fields_of_calls(store, "status", "error")
    assert status == "error"
    assert "timed out" in error


@pytest.mark.parametrize("approver_is_named", ["when deciding", "when resuming"])
def test_an_approval_inside_an_agent_that_is_a_tool(store, instrumented, approver_is_named):
    inner = agent_that_sends(asks(("refund", {"cents": 5})), [function_tool(refund, needs_approval=True)])
    outer = agent_that_sends(
        asks(("ok_clerk", {"input": "Refund."})), [inner.as_tool("ok_clerk", "A clerk.")]
    )
    with context(subject="customer-812"):
        state = run(outer).to_state()
    with context(approver="manager" if approver_is_named == "when deciding" else None):
        state.approve(state.get_interruptions()[0])
    with context(approver="manager" if approver_is_named == "when resuming" else None):
        run(outer, state)
    assert fields_of_calls(store, "tool", "status", subject="customer-812") == [
        ("ok_clerk", "paused"),
        ("refund", "paused"),
        ("ok_clerk", "ok"),
        ("refund", "ok"),
    ]
    ((decision,),) = fields_of_calls(store, "decision", tool="refund", status="paused")
    assert (decision["verdict"], decision["approver"]) == ("approved", "manager")
    assert (store / "ledgers" / "billing.jsonl").read_text().count('"decision"') == 1
    assert [each["status"] for each in find_runs(store)] == ["paused", "ok"]


@pytest.mark.parametrize(("target", "status"), [("ok_desk", "ok"), ("vault", "denied")])
def test_a_handoff_is_a_call(store, instrumented, target, status):
    other = Agent(target, model=ScriptedModel([[assistant_message("Hello.")]]))
    result = run(agent_that_sends(asks((f"transfer_to_{target}", {})), [], handoffs=[other]))
    assert result.final_output == ("Hello." if status == "ok" else "Done.")
    assert fields_of_calls(store, "tool", "status") == [(f"transfer_to_{target}", status)]


@pytest.mark.parametrize(("name", "status"), [("ok_shell", "ok"), ("shell", "denied")])
def test_the_shell_tool(store, instrumented, name, status):
    ran = []
    tool = agents.ShellTool(executor=lambda request: ran.append(request) or "listed", name=name)
    asked = {"type": "shell_call", "id": "s", "call_id": "c", "status": "completed"}
    item = responses.ResponseFunctionShellToolCall(**asked, action={"commands": ["ls"]})
    (reply,) = told(run(agent_that_sends([item], [tool])))
    assert ("listed" if status == "ok" else "denies it") in reply
    assert len(ran) == (status == "ok")
    assert fields_of_calls(store, "tool", "arguments", "status") == [(name, {"commands": ["ls"]}, status)]


@pytest.mark.parametrize(("approve", "status"), [(True, "error"), (False, "not_run")])
def test_a_custom_tool_that_asks_without_pausing(store, instrumented, approve, status):
    def fail(context, text):
        raise ValueError("bad query")

    tool = agents.CustomTool(
        "ok_sql", "Runs SQL.", fail, needs_approval=True, on_approval=lambda *_: {"approve": approve}
    )
    item = responses.ResponseCustomToolCall(
        type="custom_tool_call", call_id="c", name="ok_sql", input="SELECT"
    )
    run(agent_that_sends([item], [tool]))
    (paused, _, decision, _), resumed = fields_of_calls(store, "call", "status", "decision", "resumes")
    assert decision["verdict"] == ("approved" if approve else "rejected")
    assert (resumed[1], resumed[3]) == (status, paused)


def test_tools_that_the_provider_runs(store):
    instrument("billing", store=store)
    search = responses.ResponseFunctionWebSearch(
        id="w", type="web_search_call", status="completed", action={"type": "search", "query": "fees"}
    )
    about = {"server_label": "shop", "arguments": '{"id": 7}'}
    error = {"type": "mcp_tool_execution_error", "content": "declined"}
    failed = McpCall(id="m", type="mcp_call", name="charge", error=error, **about)
    asking = McpApprovalRequest(id="a", type="mcp_approval_request", name="delete", **about)
    server = agents.HostedMCPTool({"type": "mcp", "server_label": "shop", "server_url": "http://127.0.0.1"})
    agent = agent_that_sends([search, failed, asking], [agents.WebSearchTool(), server])
    state = run(agent).to_state()
    state.reject(state.get_interruptions()[0])
    run(agent, state)
    assert sorted(fields_of_calls(store, "tool", "status", "error", "arguments"), key=str) == [
        ("charge", "error", error, {"id": 7}),
        ("delete", "not_run", None, {"id": 7}),
        ("delete", "paused", None, {"id": 7}),
        ("web_search", "ok", None, {"type": "search", "query": "fees"}),
    ]


def test_a_failure_on_a_local_mcp_server_is_an_error(store):
    async def charge():
        parameters = {"command": sys.executable, "args": ["-c", FAILING_SERVER]}
        async with MCPServerStdio(parameters, client_session_timeout_seconds=120) as server:
            await Runner.run(agent_that_sends(asks(("charge", {})), [], mcp_servers=[server]), "Go.")

    instrument("billing", store=store)
    asyncio.run(charge())
    assert fields_of_calls(store, "tool", "via", "status") == [("charge", "openai-agents", "error")]


@pytest.mark.parametrize(("prefix", "status"), [("ok_", "ok"), ("", "denied")])
def test_the_patch_tool(store, instrumented, prefix, status):
    deleted = []
    editor = SimpleNamespace(delete_file=lambda operation: deleted.append(operation.path))
    operation = {"type": "delete_file", "path": "notes.txt"}
    item = responses.ResponseApplyPatchToolCall(
        type="apply_patch_call", id="p", call_id="c", status="completed", operation=operation
    )
    result = run(agent_that_sends([item], [agents.ApplyPatchTool(editor, name=f"{prefix}patch")]))
    assert result.final_output == "Done."
    assert deleted == (["notes.txt"] if status == "ok" else [])
    assert fields_of_calls(store, "arguments", "status") == [(operation, status)]


def test_a_denied_computer_action_ends_the_run(store, instrumented):
    computer = create_autospec(agents.Computer, instance=True)
    asked = {"type": "computer_call", "id": "p", "call_id": "c", "status": "completed"}
    item = responses.ResponseComputerToolCall(
        **asked, pending_safety_checks=[], action={"type": "type", "text": "hello"}
    )
    with pytest.raises(DeniedError):
        run(agent_that_sends([item], [agents.ComputerTool(computer)]))
    computer.type.assert_not_called()
    assert fields_of_calls(store, "arguments", "status") == [({"type": "type", "text": "hello"}, "denied")]


def test_a_tool_that_runs_without_a_runner_as_in_a_realtime_session(store, instrumented):
    async def invoke(cents):
        arguments = f'{{"cents": {cents}}}'
        about = ToolContext(None, tool_name="refund", tool_call_id="c", tool_arguments=arguments)
        return await invoke_function_tool(
            function_tool=function_tool(refund), context=about, arguments=arguments
        )

    assert asyncio.run(invoke(5)) == "refunded 5"
    assert "denies it" in asyncio.run(invoke(500))
    assert fields_of_calls(store, "status") == [("ok",), ("denied",)]


def test_a_cancelled_run(store, instrumented):
    check_a_cancellation(
        store, lambda wait: Runner.run(agent_that_sends(asks(("ok_wait", {})), [function_tool(wait)]), "Go.")
    )


def test_equal_requests_with_long_numbered_ids_stay_with_their_tenants(store, instrumented):
    def new_agent():
        asked = function_call("ok_cancel_the_plan", {"cents": 5}, call_id="functions.ok_cancel_the_plan:0")
        tool = function_tool(refund, name_override="ok_cancel_the_plan", needs_approval=True)
        return agent_that_sends([asked], [tool])

    async def stream(agent, given):
        result = Runner.run_streamed(agent, given)
        async for _ in result.stream_events():
            pass
        return result

    waiting = []
    for tenant in ("tenant-a", "tenant-b"):
        agent = new_agent()
        with context(namespace=tenant):
            waiting.append((agent, asyncio.run(stream(agent, "Go.")).to_state().to_string()))
    agent, saved = waiting[0]
    state = asyncio.run(RunState.from_string(agent, saved))
    with context(approver="manager"):
        state.approve(state.get_interruptions()[0])
    asyncio.run(stream(agent, asyncio.run(RunState.from_string(agent, state.to_string()))))
    found = fields_of_calls(store, "namespace", "status", "decision")
    assert [(tenant, status, decision and decision["approver"]) for tenant, status, decision in found] == [
        ("tenant-a", "paused", "manager"),
        ("tenant-b", "paused", None),
        ("tenant-a", "ok", "manager"),
    ]
