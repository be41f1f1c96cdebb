"""The adapter for the Claude Agent SDK, whose tools are run by a Claude Code process.

Each connection gets the SDK's own hooks: `PreToolUse` starts a call, and a later event ends it. A call that
Claude Code refuses has no later event, so the adapter also reads the connection's messages. They give the
runs, the tokens and the tools that the provider runs too.

Claude Code gives the same input to all `PreToolUse` hooks at once, and the application's may change it. So
ours is the last in the list, and waits for their answers before it starts the call.
"""

import asyncio
import inspect
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import suppress
from contextvars import Context, copy_context
from functools import cache, partial
from typing import Any

import anyio
import anyio.to_thread
import wrapt
from claude_agent_sdk import PermissionResultAllow, PermissionResultDeny

from arcaeon_instrument._internal.adapters.claude_code import refusal_in
from arcaeon_instrument._internal.adapters.hooks import (
    Adapter,
    Intercepted,
    never_raises,
    report_blind_spot,
    require_in_code,
)
from arcaeon_instrument._internal.adapters.invocations import Invocation, ToolRequest, text_or_blocks
from arcaeon_instrument._internal.adapters.provider_tools import record_steps, steps_in
from arcaeon_instrument._internal.recording.background import in_asyncio
from arcaeon_instrument._internal.recording.events import ABSENT, Outcome, schema_from
from arcaeon_instrument._internal.recording.execution import current_execution
from arcaeon_instrument._internal.recording.recorder import Recorder

VIA = "claude-agent-sdk"

_QUERY = "claude_agent_sdk._internal.query:Query"
_HOOK_SECONDS = 7 * 24 * 3600  # Claude Code runs the tool if a hook times out, so ours must not.
_TOKEN_FIELDS = ("inputTokens", "outputTokens", "cacheReadInputTokens", "cacheCreationInputTokens", "costUSD")
_CONNECTED_EARLIER = (
    "A ClaudeSDKClient was connected before instrument() was called, so its tool calls are not recorded. "
    "Call instrument() first."
)
_ANSWERED = "The tool did not run, because its request has been answered already."
_CHANGED_UNSEEN = (
    "Claude Code ran a tool with another input than the policy had judged. A hook in a settings file or a "
    "PermissionRequest hook can cause that. Change the input in a PreToolUse hook of "
    "ClaudeAgentOptions, or in can_use_tool."
)

adapter = Adapter()
require_in_code(f"{_QUERY}.initialize", "hooks")
require_in_code(f"{_QUERY}._read_messages", "transport", "read_messages")
require_in_code(f"{_QUERY}._handle_control_request", "can_use_tool")


class _Request(ToolRequest):
    was_deferred = False  # An earlier connection has paused this request, and its answer is not known yet.
    is_over = False

    def note_decision(self, verdict: str) -> None:
        """Record what the application's hook has decided about a deferred request, once that shows."""
        if self.was_deferred:
            self.was_deferred = False
            self.recorder.decide(self.recorder.find_pause(self.pause_key), verdict)


def _about_tool(servers: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the function and the schema of a tool in this process. Claude Code tells of no others."""
    for server_name, server in servers.items():
        tool = name.removeprefix(f"mcp__{server_name}__")
        if tool == name and name.startswith("mcp__"):
            continue
        with suppress(Exception):
            handler = server.get_request_handler("tools/call").handler
            run_tool = inspect.getclosurevars(handler).nonlocals["run_tool"]
            known = inspect.getclosurevars(run_tool).nonlocals
            schema = schema_from(known["schemas"][tool])
            return {"function": known["tools_by_name"][tool].handler, "schema": schema}
    return {}


class _Connection:
    """The calls and the runs of one Claude Code process. A run lasts from a prompt to its result."""

    def __init__(self, recorder: Recorder, query: Any) -> None:
        self._recorder = recorder
        self._about_tool = cache(partial(_about_tool, query.sdk_mcp_servers))
        self._ask = query.can_use_tool
        # The hooks run in the connection's own tasks, so they borrow the context of whoever sent the prompt.
        self._context = copy_context()
        self._queued: deque[Context] = deque()
        self._invocation: Invocation | None = None
        self._is_busy = False
        self._requests: dict[str, _Request] = {}
        self._running_hooks: dict[anyio.Event, str] = {}  # These are the application's, with their requests.
        self._changed_inputs: dict[str, Any] = {}
        self._counted: Counter[tuple[str, str]] = Counter()

    def note_prompt(self) -> None:
        if self._is_busy:
            self._queued.append(copy_context())
        else:
            self._context = copy_context()
            self._queued.clear()  # Claude Code has answered these together with an earlier prompt.
        self._is_busy = True

    def _in_context(self, function: Any, *arguments: Any) -> Any:
        return self._context.copy().run(function, *arguments)

    def _open_run(self, session: object, pause_key: str | None = None) -> Invocation:
        """Return the open run. `pause_key` is of the request that opens it, which may have been deferred."""
        if self._invocation is None:
            if self._queued and not self._is_busy:
                self._context = self._queued.popleft()
            self._is_busy = True
            self._recorder = adapter.recorder or self._recorder  # `instrument()` may have been called again.
            resumes = self._recorder.find_pause(pause_key) if pause_key else None
            self._invocation = self._in_context(
                lambda: Invocation(self._recorder, VIA, "claude", resumes=resumes)
            )
            self._invocation.conversation = session
        return self._invocation

    def _request(self, session: object, request_id: str, name: str, arguments: Any) -> _Request:
        if request_id not in self._requests:
            pause_key = f"{VIA}/{session}/{request_id}"
            self._requests[request_id] = _Request(
                self._recorder,
                VIA,
                name,
                arguments,
                request_id,
                invocation=self._open_run(session, pause_key),
                pause_key=pause_key,
                **self._about_tool(name),
            )
        return self._requests[request_id]

    async def _start(self, request: _Request, **changes: Any) -> str | None:
        """Start a call of `request`. Return why its tool must not run, if it must not."""
        try:
            call = self._in_context(partial(request.new_call, **changes))
            if in_asyncio():
                await asyncio.create_task(call.start_async(), context=self._context.copy())
            else:
                await anyio.to_thread.run_sync(self._in_context, call.start)
        except Exception as refusal:  # Claude Code would run the tool after any exception.
            request.is_over = True
            return str(refusal)
        return None

    # Hooks

    async def users_hook(self, hook: Any, event: Any, request_id: str, about: object) -> Any:
        """Run one of the application's `PreToolUse` hooks, and note the input that it gives the tool."""
        is_done = anyio.Event()
        self._running_hooks[is_done] = request_id
        try:
            answer = await hook(event, request_id, about)
            match answer:
                case {"hookSpecificOutput": {"updatedInput": dict(changed)}}:
                    self._changed_inputs[request_id] = changed
            return answer
        finally:
            del self._running_hooks[is_done]
            is_done.set()

    async def _input_after_users_hooks(self, event: Any, request_id: str) -> Any:
        await anyio.sleep(0)  # Trio starts the tasks of the hooks in any order.
        for is_done in [each for each, about in self._running_hooks.items() if about == request_id]:
            await is_done.wait()
        return self._changed_inputs.pop(request_id, event["tool_input"])

    async def before_tool(self, event: Any, request_id: str, _: object) -> dict[str, Any]:
        is_from_an_earlier_connection = request_id not in self._requests
        try:
            request = self._request(event["session_id"], request_id, event["tool_name"], event["tool_input"])
            if is_from_an_earlier_connection:
                request.find_pause()
                request.was_deferred = request.resumes is not None
            if agent := event.get("agent_type"):
                request.details["notes"] = {"agent": agent}
            arguments = await self._input_after_users_hooks(event, request_id)
            # If one of them timed out, Claude Code has refused the request without waiting for this hook.
            is_answered = request_id not in self._requests
            refusal = _ANSWERED if is_answered else await self._start(request, arguments=arguments)
        except Exception as error:
            refusal = f"The tool did not run, because the call could not be recorded: {error}"
        if refusal is None:
            return {}
        denial = {"permissionDecision": "deny", "permissionDecisionReason": refusal}
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **denial}}

    async def after_tool(self, event: Any, request_id: str, _: object) -> dict[str, Any]:
        self._end(event, request_id)
        return {}

    @never_raises
    def _end(self, event: Any, request_id: str) -> None:
        request = self._requests.get(request_id)
        if request is None or request.call is None:
            return
        if event["hook_event_name"] == "PostToolUse":
            result = event.get("tool_response", ABSENT)
            outcome = Outcome("ok", text_or_blocks(result))
        else:
            outcome = Outcome("cancelled" if event.get("is_interrupt") else "error", error=event.get("error"))
        if event["tool_input"] != request.call.request.arguments:
            outcome.notes = {"ran_with": event["tool_input"]}
            if self._recorder.internal.has_policy:
                never_raises(report_blind_spot)(self._recorder, "unsupported_host", _CHANGED_UNSEEN)
        self._in_context(request.note_decision, "approved")
        request.call.end(outcome)
        request.is_over = True

    async def can_use_tool(self, name: str, arguments: Any, about: Any) -> Any:
        """Record the application's permission callback as a pause, a decision and a resumption."""
        request = self._requests.get(about.tool_use_id)
        if request is None or request.call is None:
            return await self._ask(name, arguments, about)
        request.call.end(Outcome("paused", reason="proposed"))
        request.resumes, request.call = request.call.paused, None
        answer = await self._ask(name, arguments, about)
        if not isinstance(answer, PermissionResultAllow):
            told = getattr(answer, "message", ABSENT)
            self._in_context(lambda: request.decide("rejected", response=told))
            self._in_context(request.skip, "rejected", told)
            return answer
        if answer.updated_input in (None, arguments):
            self._in_context(request.decide, "approved")
        else:
            arguments = answer.updated_input
            self._in_context(lambda: request.decide("edited", arguments=arguments))
        refusal = await self._start(request, arguments=arguments)
        return answer if refusal is None else PermissionResultDeny(message=refusal)

    def enter_tool(self, message: Any) -> None:
        """Let the observers inside a tool of this process find its call."""
        asked = message.get("params") or {}
        request = self._requests.get((asked.get("_meta") or {}).get("claudecode/toolUseId", ""))
        if request and request.call:
            execution = request.call.execution
            execution.tool = asked["name"]  # They know the tool by its name without the server's.
            current_execution.set(execution)

    # Messages

    @never_raises
    def read(self, message: Any) -> None:
        kind = message["type"]
        content = None if kind == "result" else message["message"].get("content")
        blocks = content if isinstance(content, list) else []
        if kind == "assistant":
            self._read_reply(message["session_id"], message["message"].get("model"), blocks)
        elif kind == "result":
            self._read_result(message)
        for block in blocks:
            if block.get("type") == "tool_result":
                self._read_answer(block)

    def _read_reply(self, session: object, model: object, blocks: list[Any]) -> None:
        invocation = self._open_run(session)
        invocation.model, invocation.provider = model, "anthropic"
        for block in blocks:
            if block.get("type") == "tool_use":
                self._request(session, block["id"], block["name"], block.get("input"))
        if steps := list(steps_in(block for block in blocks if "_tool_" in block["type"])):
            self._in_context(lambda: record_steps(self._recorder, VIA, steps, invocation=invocation))

    def _read_answer(self, block: Any) -> None:
        """Record a request that got its answer without an end event, which means that it did not run."""
        request = self._requests.pop(block["tool_use_id"], None)
        self._changed_inputs.pop(block["tool_use_id"], None)
        if request is None or request.is_over:
            return
        told = block.get("content", ABSENT)
        reason = "rejected" if request.was_deferred else refusal_in(told) or "refused"
        self._in_context(request.note_decision, "rejected")
        if request.call is None:
            self._in_context(request.skip, reason, told)
        elif not block.get("is_error"):
            request.call.succeed(told)
        elif reason == "cancelled" or "interrupted" in str(told).lower():
            request.call.end(Outcome("cancelled", error=told))  # It may have begun.
        else:
            request.call.skip(reason, told)

    def _read_result(self, result: Any) -> None:
        invocation = self._open_run(result.get("session_id"))
        for model, totals in (result.get("modelUsage") or {}).items():
            self._count(invocation, model, totals)
        invocation.status = "error" if result.get("is_error") else "ok"
        if deferred := result.get("deferred_tool_use"):
            invocation.status = "paused"
            request = self._requests.pop(deferred["id"], None)
            if request and request.call:
                request.call.end(Outcome("paused", reason="proposed"))
        invocation.end(None)
        self._invocation = None
        self._is_busy = False

    def _count(self, invocation: Invocation, model: str, totals: Any) -> None:
        """Add what a model has used since the last result. The totals cover the whole connection."""
        added = []
        for field in _TOKEN_FIELDS:
            total, counted = totals.get(field, 0), self._counted[model, field]
            added.append(total - counted if total >= counted else total)  # `/clear` resets the totals.
            self._counted[model, field] = total
        uncached, output, read, written, cost = added
        invocation.run.add_usage(input_tokens=uncached + read + written, output_tokens=output, cost=cost)

    def close(self) -> None:
        """End what is still open. The process is gone, so nobody knows how far its tools got."""
        for request in self._requests.values():
            if request.call:
                request.call.cancel()
        self._requests = {}
        if self._invocation:
            self._invocation.run.end("cancelled")


class _WatchedTransport(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, transport: Any, connection: _Connection) -> None:
        super().__init__(transport)
        self._self_connection = connection

    async def read_messages(self) -> AsyncIterator[Any]:
        async for message in self.__wrapped__.read_messages():
            if message.get("type") in ("assistant", "user", "result"):
                self._self_connection.read(message)
            yield message

    async def close(self) -> None:
        try:
            await self.__wrapped__.close()
        finally:
            self._self_connection.close()


def _connection_of(query: Any) -> _Connection | None:
    return getattr(getattr(query, "transport", None), "_self_connection", None)


def _watched(connection: _Connection, matcher: dict[str, Any]) -> dict[str, Any]:
    return matcher | {"hooks": [partial(connection.users_hook, hook) for hook in matcher.get("hooks", ())]}


@adapter.wrap(f"{_QUERY}.start")
def _connect(hooked: Intercepted) -> Any:
    query = hooked.instance
    if _connection_of(query) is None:
        connection = _Connection(hooked.recorder, query)
        query.transport = _WatchedTransport(query.transport, connection)
        query.can_use_tool = query.can_use_tool and connection.can_use_tool
        ours = {
            "PreToolUse": connection.before_tool,
            "PostToolUse": connection.after_tool,
            "PostToolUseFailure": connection.after_tool,
        }
        query.hooks = dict(query.hooks)
        for event, hook in ours.items():
            entry, theirs = {"hooks": [hook], "timeout": _HOOK_SECONDS}, query.hooks.get(event, ())
            if event == "PreToolUse":
                query.hooks[event] = [*(_watched(connection, each) for each in theirs), entry]
            else:
                query.hooks[event] = [entry, *theirs]
    return hooked.proceed()


@adapter.wrap("claude_agent_sdk:ClaudeSDKClient.query")
async def _send_prompt(hooked: Intercepted) -> None:
    query = hooked.instance._query
    if connection := _connection_of(query):
        connection.note_prompt()
    elif query:
        report_blind_spot(hooked.recorder, "attached_late", _CONNECTED_EARLIER)
    await hooked.proceed()


@adapter.wrap(f"{_QUERY}._handle_sdk_mcp_request", "message")
def _serve_tool(hooked: Intercepted) -> Any:
    if connection := _connection_of(hooked.instance):
        connection.enter_tool(hooked["message"])  # Each request has a task, and so a context, of its own.
    return hooked.proceed()
