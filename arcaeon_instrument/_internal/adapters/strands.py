"""The adapter for Strands Agents.

Strands' hooks and middleware belong to one agent, show no sign of a pause, and can be followed by others
that change the call. So this wraps the executor's stream of a request, and the last link of its middleware.
"""

import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from strands.types._events import ToolCancelEvent, ToolInterruptEvent, ToolResultEvent

from arcaeon_instrument._internal.adapters import replies
from arcaeon_instrument._internal.adapters.hooks import (
    REFUSALS,
    Adapter,
    Intercepted,
    never_raises,
    require,
    require_in_code,
)
from arcaeon_instrument._internal.adapters.invocations import (
    Invocation,
    ToolRequest,
    Values,
    set_variables,
    text_or_blocks,
)
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.dedup import announcement
from arcaeon_instrument._internal.recording.execution import current_execution
from arcaeon_instrument._internal.recording.recorder import Recorder

VIA = "strands"

_EXECUTOR = "strands.tools.executors._executor"

adapter = Adapter()
replies.watch(adapter, VIA, "strands")
require(f"{_EXECUTOR}:ExecuteToolContext", "agent", "tool", "tool_use")
require_in_code(f"{_EXECUTOR}:ToolExecutor._stream", "_make_execute_tool_terminal", "_interrupt_state")
require("strands.interrupt:_InterruptState", "interrupts", "activated", "pending_tool_execution")
require("strands.types.content:Message", "tracking_id")
require("strands:Agent", "session_id")


# Runs and replies


class _StrandsRun(Invocation):
    def __init__(self, hooked: Intercepted) -> None:
        agent = self._agent = hooked.instance
        is_resuming = agent._interrupt_state.activated
        resumes = hooked.recorder.find_pause(f"{VIA}/{_reply_id(agent)}") if is_resuming else None
        about = {"metadata": hooked["invocation_state"], "conversation": agent.session_id}
        super().__init__(hooked.recorder, VIA, agent, resumes=resumes, **about)
        self.model, self.provider = _model_of(agent) or (None, None)

    def look_at(self, output: Any) -> None:
        if stop_reason := getattr(output.get("result"), "stop_reason", None):
            self.status = {"interrupt": "paused", "cancelled": "cancelled"}.get(stop_reason, "ok")
            self.save_pause(f"{VIA}/{_reply_id(self._agent)}")


@adapter.wrap("strands:Agent.stream_async", "invocation_state")
async def _run(hooked: Intercepted) -> Any:
    async with aclosing(_StrandsRun(hooked).around(hooked.proceed)) as events:
        async for event in events:
            yield event


@never_raises
def _model_of(agent: Any) -> tuple[object, object]:
    config = agent.model.get_config()
    package, _, provider = type(agent.model).__module__.rpartition(".")
    return config.get("model_id") if isinstance(config, dict) else None, (
        provider if package == "strands.models" else None
    )


def _reply_id(agent: Any) -> object:
    """Name the reply that is being served. Unlike a session's id, this is unique and survives a snapshot."""
    pending = agent._interrupt_state.pending_tool_execution
    messages = [pending.assistant_message] if pending and agent._interrupt_state.activated else agent.messages
    reply: Any = next((each for each in reversed(messages) if each.get("role") == "assistant"), {})
    return reply.get("tracking_id") or os.urandom(16).hex()  # A pause is better lost than another tenant's.


@adapter.wrap("strands.telemetry.metrics:EventLoopMetrics.update_usage", "usage")
def _on_usage(hooked: Intercepted) -> None:
    hooked.proceed()
    usage = hooked["usage"]
    if invocation := Invocation.current(VIA):
        # Some providers leave cached tokens out of the input, but the total always has them.
        input_tokens = max(usage["inputTokens"], usage.get("totalTokens", 0) - usage["outputTokens"])
        invocation.count_reply(
            invocation.model,
            invocation.provider,
            input_tokens=input_tokens,
            output_tokens=usage["outputTokens"],
            cache_read_tokens=usage.get("cacheReadInputTokens"),
            cache_write_tokens=usage.get("cacheWriteInputTokens"),
        )


# Tools


async def _steps_inside(values: Values, stream: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    """Yield the items of `stream`, with the context variables set only while it works on one."""
    async with aclosing(stream):
        while True:
            earlier = set_variables(values)
            try:
                item = await anext(stream)
            except StopAsyncIteration:
                return
            finally:
                values = set_variables(earlier)
            yield item


class _Request(ToolRequest):
    def __init__(self, recorder: Recorder, agent: Any, use: Any) -> None:
        super().__init__(recorder, VIA, use["name"], use.get("input"), use.get("toolUseId"))
        self.set_pause_key(_reply_id(agent))
        # The id of an interrupt has that of its request in it. A hook's comes before the tool's own.
        self._answered = [
            each
            for each in agent._interrupt_state.interrupts.values()
            if each.response is not None and f":{self.tool_call_id}:" in each.id
        ]
        if self._answered:
            self.find_pause()

    def note_decision(self, verdict: str) -> None:
        """Record the answer that has resumed this request. Only what happens next shows what it meant."""
        answered, self._answered = self._answered, []
        if answered:
            is_from_the_tool = ":tool_call:" in answered[-1].id
            self.decide("answered" if is_from_the_tool else verdict, response=answered[-1].response)

    def note_event(self, event: Any) -> None:
        """Record the request, if `event` ends it and it has not reached the tool."""
        if self.call or not isinstance(event, ToolInterruptEvent | ToolCancelEvent | ToolResultEvent):
            return
        if isinstance(event, ToolInterruptEvent):
            self.note_decision("answered")
            self.new_call().pause([each.reason for each in event.interrupts])
        elif isinstance(event, ToolCancelEvent):
            reason = "rejected" if self._answered else "refused"
            self.note_decision("rejected")
            self.skip(reason, event.message)
        elif not getattr(event, "backgrounded", False):  # A tool in the background is recorded when it runs.
            self.note_decision("answered")
            self.skip("answered", text_or_blocks(event.tool_result["content"]))
        else:
            self.note_decision("approved")


@adapter.wrap(f"{_EXECUTOR}:ToolExecutor._stream", "agent", "tool_use")
async def _serve_request(hooked: Intercepted) -> Any:
    request = _Request(hooked.recorder, hooked["agent"], hooked["tool_use"])
    try:
        async with aclosing(_steps_inside({announcement: request}, hooked.proceed())) as events:
            async for event in events:
                request.note_event(event)
                yield event
    except BaseException as error:
        request.stopped_by(error)
        raise


@adapter.wrap(f"{_EXECUTOR}:_make_execute_tool_terminal", "preset_result")
def _guard_terminal(hooked: Intercepted) -> Any:
    terminal = hooked.proceed()
    if hooked["preset_result"] is not None:
        return terminal
    return lambda context: _run_tool(hooked.recorder, context, terminal(context))


async def _run_tool(recorder: Recorder, context: Any, work: AsyncGenerator[Any, None]) -> Any:
    use, tool = context.tool_use, context.tool
    request = _Request.waiting(VIA)
    if request is None or request.tool_call_id != use.get("toolUseId"):
        request = _Request(recorder, context.agent, use)
    request.note_decision("approved")
    call = request.new_call(
        tool=use["name"],
        arguments=use.get("input"),
        tool_exists=tool is not None,
        function=getattr(tool, "_tool_func", None),
        schema=tool.tool_spec["inputSchema"].get("json") if tool else None,
    )
    if tool is None:
        call.skip("unknown_tool")
        values = {}
    else:
        outer = current_execution.get()
        try:
            await call.start_async(inline=True)
        except REFUSALS as refusal:
            told = {"toolUseId": use["toolUseId"], "status": "error", "content": [{"text": str(refusal)}]}
            yield ToolResultEvent(told, exception=refusal)
            return
        values = {current_execution: call.execution}
        current_execution.set(outer)
    try:
        async with aclosing(_steps_inside(values, work)) as events:
            async for event in events:
                _end_with(call, event)
                yield event
    except BaseException as error:
        call.fail(error)
        raise


def _end_with(call: Call, event: Any) -> None:
    if isinstance(event, ToolInterruptEvent):
        call.pause([each.reason for each in event.interrupts])
    elif isinstance(event, ToolResultEvent):
        result = event.tool_result if isinstance(event.tool_result, dict) else {}
        content = text_or_blocks(result["content"]) if "content" in result else event.tool_result
        if result.get("status") != "error":
            call.succeed(content)
        elif str(event.exception).startswith("Validation failed for input parameters"):
            call.skip("invalid_arguments", content)
        else:
            call.fail(event.exception or content)
