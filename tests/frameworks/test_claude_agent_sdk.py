"""The adapter for the Claude Agent SDK, with the Claude Code that it bundles and a scripted model."""

import asyncio
import json
import os
from contextlib import contextmanager
from functools import wraps
from pathlib import Path

import claude_agent_sdk as sdk
import pytest
from helpers import ALLOW_SMALL_REFUNDS, NO_TELEMETRY, connected, fields_of_calls, respond, rows, web_server

from arcaeon_instrument import context, find_runs, instrument
from arcaeon_instrument.testing import AdapterConformance

# With no server's name in front, the model calls the kit's tools by the names that the kit expects.
NO_PREFIX = {"CLAUDE_AGENT_SDK_MCP_NO_PREFIX": "1"}


def events_of_reply(body, requests):
    """Make `requests` after a prompt, and give a final text after the answers."""
    newest = json.dumps([message for message in body["messages"] if message["role"] == "user"][-1])
    asks = requests if "Go." in newest and "tool_result" not in newest else []
    turn = len(body["messages"])
    message = {"id": f"msg_{turn}", "type": "message", "role": "assistant", "model": body["model"]}
    usage = {"input_tokens": 100, "output_tokens": 10}
    yield {"type": "message_start", "message": {**message, "content": [], "usage": usage}}
    blocks = [
        (
            {"type": "tool_use", "id": f"toolu_{turn}_{at}", "name": name, "input": {}},
            {"type": "input_json_delta", "partial_json": json.dumps(arguments)},
        )
        for at, (name, arguments) in enumerate(asks)
    ]
    text = ({"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."})
    for index, (block, delta) in enumerate(blocks or [text]):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": "tool_use" if asks else "end_turn"},
        "usage": usage,
    }
    yield {"type": "message_stop"}


@contextmanager
def scripted(requests, environment=(), **options):
    """Yield options with which Claude Code talks only to a model on loopback that makes `requests`."""

    def model(request):
        if not request.path.startswith("/v1/messages"):
            return respond(request, b"", 404)
        body = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        events = (
            f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events_of_reply(body, requests)
        )
        return respond(request, "".join(events).encode(), headers={"Content-Type": "text/event-stream"})

    with web_server(model) as url:
        variables = {
            **NO_TELEMETRY,
            **dict(environment),
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "scripted",
            "CLAUDE_CODE_MAX_RETRIES": "0",  # It would outlive the kit's kill by minutes.
            "CLAUDE_CONFIG_DIR": os.path.abspath("claude"),
            "HTTPS_PROXY": url,  # That server refuses to be a proxy, so nothing leaves this machine.
            "NO_PROXY": "127.0.0.1",
        }
        yield sdk.ClaudeAgentOptions(env=variables, setting_sources=[], **{"tools": [], **options})


def server_of(tools):
    def offered(name, function):
        @wraps(function)
        async def handler(arguments):
            return {"content": [{"type": "text", "text": await function(**arguments)}]}

        schema = {"type": "object", "properties": {key: {} for key in function.__annotations__}}
        return sdk.tool(name, "A tool.", schema, sdk.ToolAnnotations(readOnlyHint=True))(handler)

    return {"shop": sdk.create_sdk_mcp_server("shop", tools=[offered(*each) for each in tools.items()])}


def messages_of(options, prompt="Go."):
    async def collect():
        async with sdk.ClaudeSDKClient(options) as client:
            await client.query(prompt)
            return [message async for message in client.receive_response()]

    return asyncio.run(collect())


def deciding(decision):
    async def decide(event, request_id, about):
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": decision}}

    return {"PreToolUse": [sdk.HookMatcher(hooks=[decide])]}


async def refund(cents: int) -> str:
    return f"refunded {cents}"


class TestClaudeAgentSDK(AdapterConformance):
    via = "claude-agent-sdk"
    is_async = True

    def run_tools(self, recorder, tools, requests):
        offer = {"mcp_servers": server_of(tools), "hooks": deciding("allow")}
        with connected(recorder), scripted(requests, NO_PREFIX, **offer) as options:
            answers = [each.content[0] for each in messages_of(options) if isinstance(each, sdk.UserMessage)]
        return [answer.content for answer in sorted(answers, key=lambda answer: answer.tool_use_id)]

    def run_until_approval(self, recorder, tools, request):
        def run(decision, **more):
            offer = {"mcp_servers": server_of(tools), "hooks": deciding(decision)}
            with connected(recorder), scripted([request], NO_PREFIX, **offer, **more) as options:
                return messages_of(options, "Carry on." if more else "Go.")[-1].session_id

        session = run("defer")
        return lambda approved: run("allow" if approved else "deny", resume=session)


def test_the_permission_callback_is_a_pause_and_a_decision(store, tmp_path):
    async def review(name, arguments, about):
        if arguments["cents"] == 1:
            return sdk.PermissionResultDeny(message="Too small.")
        return sdk.PermissionResultAllow(updated_input={"cents": {2: 2, 3: 30, 4: 400}[arguments["cents"]]})

    (tmp_path / "policy.toml").write_text(ALLOW_SMALL_REFUNDS.replace('"refund"', '"mcp__shop__refund"'))
    instrument("billing", store=store, policy=tmp_path / "policy.toml")
    requests = [("mcp__shop__refund", {"cents": cents}) for cents in (1, 2, 3, 4)]
    with scripted(requests, mcp_servers=server_of({"refund": refund}), can_use_tool=review) as options:
        messages_of(options)
    found = fields_of_calls(store, "arguments", "status", "decision")
    assert sorted((cents["cents"], status, decision["verdict"]) for cents, status, decision in found) == [
        (1, "not_run", "rejected"),
        (1, "paused", "rejected"),
        (2, "ok", "approved"),
        (2, "paused", "approved"),
        (3, "paused", "edited"),
        (4, "paused", "edited"),
        (30, "ok", "edited"),
        (400, "denied", "edited"),
    ]


def test_built_in_tools_through_query(store):
    async def ask(options):
        return [message async for message in sdk.query(prompt="Go.", options=options)]

    instrument("billing", store=store)
    requests = [("Bash", {"command": "echo shipped"}), ("Write", {"file_path": "made", "content": "text"})]
    with scripted(
        requests, tools=["Bash", "Write"], allowed_tools=["Bash"], permission_mode="default"
    ) as options:
        asyncio.run(ask(options))
    assert not Path("made").exists()
    assert fields_of_calls(store, "tool", "status", "reason") == [
        ("Bash", "ok", None),
        ("Write", "not_run", "refused"),
    ]


def test_each_prompt_of_a_connection_has_its_own_subject_and_tokens(store):
    async def serve(options):
        with context(subject="whoever-connected"):
            client = sdk.ClaudeSDKClient(options)
            await client.connect()
        for subject in ("customer-812", None):
            with context(subject=subject):
                await client.query("Go.")
            async for _ in client.receive_response():
                pass
        await client.disconnect()

    instrument("billing", store=store)
    offer = {"mcp_servers": server_of({"refund": refund}), "allowed_tools": ["mcp__shop__refund"]}
    with scripted([("mcp__shop__refund", {"cents": 5})], **offer) as options:
        asyncio.run(serve(options))
    assert fields_of_calls(store, "tool", "subject", "result") == [
        ("mcp__shop__refund", "customer-812", "refunded 5"),
        ("mcp__shop__refund", None, "refunded 5"),
    ]
    assert [(run["tokens"], run["tool_calls"]) for run in find_runs(store)] == [(220, 1), (220, 1)]


@pytest.fixture
def recorder_that_allows_all(store, tmp_path):
    (tmp_path / "policy.toml").write_text('version = "1"\n[[allow]]\nprincipals = "*"\ntools = "*"\n')
    instrument("billing", store=store, policy=tmp_path / "policy.toml")


def changing(amounts, seconds=0.0, **more):
    async def change(event, request_id, about):
        await asyncio.sleep(seconds)
        changed = {"cents": amounts[event["tool_input"]["cents"]]}
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", "updatedInput": changed, **more}}

    return change


def refunds_with(matchers, amounts):
    """Return the amounts that were really refunded."""
    sent = []

    async def refund(cents: int) -> str:
        sent.append(cents)
        return "refunded"

    offer = {"mcp_servers": server_of({"refund": refund}), "allowed_tools": ["mcp__shop__refund"]}
    requests = [("mcp__shop__refund", {"cents": cents}) for cents in amounts]
    with scripted(requests, hooks={"PreToolUse": matchers}, **offer) as options:
        messages_of(options)
    return sorted(sent)


@pytest.mark.parametrize("decision", [{}, {"permissionDecision": "allow"}])
def test_the_policy_judges_the_input_that_the_users_hook_gives(store, recording, decision):
    matchers = [
        sdk.HookMatcher("mcp__shop__refund", [changing({5: 500, 900: 100}, 0.05, **decision)]),
        sdk.HookMatcher("Bash", [changing({5: 1, 900: 1})]),
    ]
    assert refunds_with(matchers, [5, 900]) == [100]
    found = fields_of_calls(store, "status", "arguments", "notes")
    assert sorted(found) == [("denied", {"cents": 500}, None), ("ok", {"cents": 100}, None)]


@pytest.mark.parametrize("slow", [{}, {"permissionDecision": "allow"}])
@pytest.mark.parametrize("quick", [{}, {"permissionDecision": "allow"}])
def test_of_several_changes_the_one_that_counts_is_judged(store, recording, slow, quick):
    hooks = [changing({5: 6}, 0.1, **slow), changing({5: 7}, **quick)]
    (sent,) = refunds_with([sdk.HookMatcher(hooks=hooks)], [5])
    assert fields_of_calls(store, "arguments", "notes") == [({"cents": sent}, None)]


def test_a_hook_that_times_out_does_not_hold_the_call_up(store, recording):
    assert refunds_with([sdk.HookMatcher(hooks=[changing({5: 6}, 30)], timeout=0.2)], [5]) == []
    assert fields_of_calls(store, "arguments", "status") == [({"cents": 5}, "not_run")]


def test_a_change_that_cannot_be_seen_in_time_leaves_a_gap(store, recorder_that_allows_all):
    change = {"hookSpecificOutput": {"hookEventName": "PreToolUse", "updatedInput": {"command": "echo b"}}}
    hook = {"type": "command", "command": f"echo '{json.dumps(change)}'"}
    settings = json.dumps({"hooks": {"PreToolUse": [{"hooks": [hook]}]}})
    offer = {"tools": ["Bash"], "allowed_tools": ["Bash"], "settings": settings}
    with scripted([("Bash", {"command": "echo a"})], **offer) as options, pytest.warns(match="another input"):
        messages_of(options)
    assert fields_of_calls(store, "notes") == [({"ran_with": {"command": "echo b"}},)]
    assert [row["reason"] for row in rows(store) if row["op"] == "gap"] == ["unsupported_host"]


def test_claude_codes_own_tidying_of_an_input_is_no_gap(store, recorder_that_allows_all):
    requests = [
        ("Write", {"file_path": "made.py", "content": "text  \n"}),
        ("Read", {"file_path": "./made.py"}),
        ("Edit", {"file_path": "made.py", "old_string": "text", "new_string": "word "}),
        ("Bash", {"command": f"cd {Path.cwd()} && echo a", "timeout": "5000"}),
    ]
    names = [name for name, _ in requests]
    with scripted(requests, tools=names, allowed_tools=names) as options:
        messages_of(options)
    assert fields_of_calls(store, "status", "notes") == [("ok", None)] * 4
    assert not [row for row in rows(store) if row["op"] == "gap"]
