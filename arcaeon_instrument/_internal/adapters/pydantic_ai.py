"""The adapter for Pydantic AI.

A capability, which is added to each run, sees the run and the model's replies. Tools are followed in the
`ToolManager`, because other capabilities can still change a call's arguments or hide its error inside
`wrap_tool_execute`. The adapter does not listen to events, since that would make every model call stream.
"""

from collections.abc import Iterator
from contextlib import aclosing
from typing import Any

from pydantic_ai import (
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    ModelRetry,
    ToolApproved,
    ToolDenied,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, Instrumentation
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import NativeToolCallPart, NativeToolReturnPart, RetryPromptPart, ToolReturn

from arcaeon_instrument._internal.adapters.hooks import (
    REFUSALS,
    Adapter,
    Intercepted,
    never_raises,
    parsed_arguments,
    require,
)
from arcaeon_instrument._internal.adapters.invocations import Invocation, ToolRequest, is_random
from arcaeon_instrument._internal.adapters.provider_tools import Step, record_steps
from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.dedup import Announcement, are_equal
from arcaeon_instrument._internal.recording.events import Outcome
from arcaeon_instrument._internal.recording.notes import PausedCall, save_pauses
from arcaeon_instrument._internal.recording.recorder import Recorder

VIA = "pydantic-ai"

_MANAGER = "pydantic_ai.tool_manager:ToolManager"

adapter = Adapter()
require("pydantic_ai.capabilities:AbstractCapability", "wrap_run", "after_model_request")
require("pydantic_ai:RunContext", "run_id", "conversation_id", "tool_call_approved", "_answered_by")
require("pydantic_ai.tool_manager:ValidatedToolCall", "call", "tool", "ctx", "args_valid", "validated_args")

# These calls have paused inside their tool, by run and id. The run then lists them as deferred too.
_paused_inside: BoundedDict[tuple[object, str], Call] = BoundedDict(10_000)


class _Ledger(AbstractCapability):
    def __init__(self, recorder: Recorder, answers: Any) -> None:
        self._recorder = recorder
        self._answered = [*answers.approvals, *answers.calls] if answers else []

    def get_ordering(self) -> Any:
        return CapabilityOrdering(position="outermost", wraps=[Instrumentation])  # Its span joins our run.

    async def wrap_run(self, ctx: Any, *, handler: Any) -> Any:
        name = ctx.agent.name if ctx.agent else None
        resumes = _pause_of(self._recorder, ctx, self._answered[0]) if self._answered else None
        with Invocation(self._recorder, VIA, name, metadata=ctx.metadata, resumes=resumes) as invocation:
            result = await handler()
            if isinstance(result.output, DeferredToolRequests):
                invocation.status = "paused"
        return result

    async def after_model_request(self, ctx: Any, *, request_context: Any, response: Any) -> Any:
        self._read_reply(ctx, response)
        return response

    @never_raises
    def _read_reply(self, ctx: Any, reply: Any) -> None:
        if invocation := Invocation.current(VIA):
            invocation.count_reply(
                reply.model_name,
                reply.provider_name,
                input_tokens=reply.usage.input_tokens,
                output_tokens=reply.usage.output_tokens,
                cache_read_tokens=reply.usage.cache_read_tokens,
                cache_write_tokens=reply.usage.cache_write_tokens,
                cost=getattr(reply.usage, "cost", None),
            )
        record_steps(self._recorder, VIA, filter(None, map(_provider_step, reply.parts)), **_about(ctx))


def _provider_step(part: Any) -> Step | None:
    if isinstance(part, NativeToolCallPart):
        match parsed_arguments(part.args):
            # The provider calls an MCP server.
            case {"action": "call_tool", "tool_name": str(tool), **others}:
                server = part.tool_name.partition(":")[2]
                return Step(part.tool_call_id, tool, others.get("tool_args") or {}, None, server)
            case arguments:
                return Step(part.tool_call_id, part.tool_name, arguments)
    if isinstance(part, NativeToolReturnPart):
        content = part.content if isinstance(part.content, dict) else {}
        has_error = content.get("error") or content.get("is_error") or content.get("status") == "failed"
        failed = part.outcome != "success" or has_error or str(content.get("type")).endswith("_error")
        outcome = Outcome("error", error=part.content) if failed else Outcome("ok", part.content)
        return Step(part.tool_call_id, part.tool_name, outcome=outcome)
    return None


@adapter.wrap("pydantic_ai.agent:Agent.iter", "capabilities", "deferred_tool_results")
def _add_capability(hooked: Intercepted) -> Any:
    ledger = _Ledger(hooked.recorder, hooked["deferred_tool_results"])
    hooked["capabilities"] = [ledger, *(hooked["capabilities"] or ())]
    return hooked.proceed()


# Tools


def _about(ctx: Any) -> dict[str, Any]:
    return {"metadata": ctx.metadata, "conversation": ctx.conversation_id, "host_run_id": ctx.run_id}


class _Request(ToolRequest):
    validated: Any = None  # These are the arguments after validation, before any capability changed them.
    ctx: Any = None

    def find_pause(self) -> None:
        self.resumes = _pause_of(self.recorder, self.ctx, self.tool_call_id)


def _request(recorder: Recorder, manager: Any, part: Any) -> _Request:
    definition = manager.get_tool_def(part.tool_name)
    request = _Request(
        recorder,
        VIA,
        part.tool_name,
        parsed_arguments(part.args),
        part.tool_call_id,
        schema=definition.parameters_json_schema if definition else None,
        **_about(manager.ctx),
    )
    request.ctx = manager.ctx
    return request


@adapter.wrap(f"{_MANAGER}.validate_tool_call", "call")
async def _validate(hooked: Intercepted) -> Any:
    try:
        with Announcement([hooked["call"].tool_name]):  # A failed validation has a span.
            validated = await hooked.proceed()
    except Exception as error:  # The model has used up its retries.
        _record_invalid(hooked, error.__cause__ or error)
        raise
    if not validated.args_valid:
        _record_invalid(hooked, validated.validation_error)
    return validated


@never_raises
def _record_invalid(hooked: Intercepted, error: BaseException) -> None:
    request = _request(hooked.recorder, hooked.instance, hooked["call"])
    if request.details["schema"] is None:
        request.skip("unknown_tool", str(error))
    elif isinstance(request.details["arguments"], dict):
        request.skip("invalid_arguments", str(error))
    else:
        request.skip("unparseable_arguments", str(error))


@adapter.wrap(f"{_MANAGER}.execute_tool_call", "validated")
async def _serve_request(hooked: Intercepted) -> Any:
    validated = hooked["validated"]
    if not validated.args_valid or validated.deferral or validated.tool.tool_def.kind == "output":
        return await hooked.proceed()
    with _request(hooked.recorder, hooked.instance, validated.call) as request:
        request.validated = validated.validated_args
        if validated.ctx.tool_call_approved:
            _record_approval(request, validated)
        try:
            result = await hooked.proceed()
        except (ApprovalRequired, CallDeferred) as pause:
            call = request.call or request.new_call()
            call.fail(pause)
            _paused_inside[validated.ctx.run_id, validated.call.tool_call_id] = call
            raise
        request.skip("answered", result)  # A capability has answered in the tool's place.
    return result


@adapter.wrap(f"{_MANAGER}._raw_execute", "validated")
async def _run_tool(hooked: Intercepted) -> Any:
    request, validated = _Request.waiting(VIA), hooked["validated"]
    if request is None:
        return await hooked.proceed()
    is_changed = not are_equal(validated.validated_args, request.validated)
    changes = {"arguments": validated.validated_args} if is_changed else {}
    call = request.new_call(function=_function_of(validated.tool), **changes)
    try:
        await call.start_async()
    except REFUSALS as refusal:
        raise ToolFailed(str(refusal)) from refusal
    with call:
        result = call.result = await hooked.proceed()
        if isinstance(result, ToolReturn):
            call.result, call.artifact = result.return_value, result.metadata
    return result


def _function_of(tool: Any) -> Any:
    while hasattr(tool, "source_tool"):
        tool = tool.source_tool
    schema = getattr(getattr(tool, "call_func", None), "__self__", None)
    return getattr(schema, "function", None)


# Approvals, and tools that run outside the agent


@adapter.wrap(f"{_MANAGER}.resolve_deferred_tool_calls", "requests")
def _on_deferral(hooked: Intercepted) -> Any:
    _record_pauses(hooked.recorder, hooked.instance, hooked["requests"])
    return hooked.proceed()


@adapter.wrap("pydantic_ai._tool_execution:_ToolCallProcessor._finalize_deferred")
async def _on_end_of_step(hooked: Intercepted) -> Any:
    """See the pauses of `run_stream`, which has its result before this step, and so resolves nothing."""
    step = hooked.instance
    has_ended = step.final_result is not None
    async with aclosing(hooked.proceed()) as events:
        async for event in events:
            yield event
    if has_ended and isinstance(step.final_result.output, DeferredToolRequests):
        _record_pauses(hooked.recorder, step.tool_manager, step.final_result.output)


@never_raises
def _record_pauses(recorder: Recorder, manager: Any, requests: Any) -> None:
    for part in (*requests.approvals, *requests.calls):
        call = _paused_inside.pop((manager.ctx.run_id, part.tool_call_id), None)
        call = call or _request(recorder, manager, part).new_call()
        call.pause()
        for key in _pause_keys(manager.ctx, part.tool_call_id):
            save_pauses(recorder.internal, key, [call.paused or call.reference()])


def _asked_in(ctx: Any, request_id: object) -> tuple[Any, Any]:
    """Return the newest reply that has this request, and the request as the model made it."""
    replies = (message for message in reversed(ctx.messages) if message.kind == "response")
    found = (
        (reply, part) for reply in replies for part in reply.tool_calls if part.tool_call_id == request_id
    )
    return next(found, (None, None))


def _pause_keys(ctx: Any, request_id: object) -> Iterator[str]:
    """Yield the names of a request's pause. Two tenants may have the same conversation id and request id."""
    reply, part = _asked_in(ctx, request_id)
    if reply and reply.run_id:
        yield f"{VIA}/{reply.run_id}/{reply.timestamp.timestamp()}/{request_id}"
    # A history that has been through a browser has lost its runs and its times.
    if is_random(ctx.conversation_id) or (part and is_random(request_id, part.tool_name)):
        yield f"{VIA}/{ctx.conversation_id}/{request_id}"


@never_raises
def _pause_of(recorder: Recorder, ctx: Any, request_id: object) -> PausedCall | None:
    return next(filter(None, map(recorder.find_pause, _pause_keys(ctx, request_id))), None)


@never_raises
def _record_approval(request: ToolRequest, validated: Any) -> None:
    _, asked = _asked_in(validated.ctx, request.tool_call_id)
    arguments = request.details["arguments"]
    if parsed_arguments((asked or validated.call).args) == arguments:
        request.decide("approved", approver=validated.ctx._answered_by)
    else:
        request.decide("edited", arguments=arguments, approver=validated.ctx._answered_by)


@adapter.wrap("pydantic_ai._tool_execution:_ToolCallProcessor._call_tool", "tool_call", "tool_call_result")
def _on_answer(hooked: Intercepted) -> Any:
    if not isinstance(hooked["tool_call_result"], ToolApproved | None):
        _record_answer(hooked)
    return hooked.proceed()


@never_raises
def _record_answer(hooked: Intercepted) -> None:
    """Record a rejection, or the result that the application gives for a tool that it ran by itself."""
    step, answer = hooked.instance, hooked["tool_call_result"]
    request = _request(
        hooked.recorder, step.tool_manager, getattr(hooked["tool_call"], "call", hooked["tool_call"])
    )
    if isinstance(answer, ToolDenied):
        approver = step.tool_call_answered_by.get(request.tool_call_id)
        request.decide("rejected", response=answer.message, approver=approver)
        request.skip("rejected", answer.message)
        return
    request.find_pause()
    call = request.new_call(remote=True)
    if isinstance(answer, ToolFailed | ModelRetry):
        call.fail(answer)
    elif isinstance(answer, RetryPromptPart):
        call.fail(answer.content)
    else:
        call.succeed(answer.return_value if isinstance(answer, ToolReturn) else answer)
