"""The adapter for Microsoft Agent Framework.

Its middleware belongs to one client or agent, and sees neither pauses nor unknown tools. So a call is
recorded at `FunctionTool.invoke`, which is inside the user's middleware and has the final arguments.
"""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from agent_framework import Content, Message, ResponseStream
from agent_framework._tools import _FunctionArgumentValidationError

from arcaeon_instrument._internal.adapters.hooks import (
    Adapter,
    Intercepted,
    never_raises,
    parsed_arguments,
    require,
)
from arcaeon_instrument._internal.adapters.invocations import Invocation, ToolRequest
from arcaeon_instrument._internal.adapters.provider_tools import Step, record_steps
from arcaeon_instrument._internal.adapters.wrapping import ToolHook, end_as_invalid
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.events import Outcome
from arcaeon_instrument._internal.recording.notes import PausedCall, save_pauses

VIA = "agent-framework"

adapter = Adapter()

require("agent_framework:ResponseStream", "with_pull_context_manager", "with_cleanup_hook")
require("agent_framework:FunctionTool", "parameters", "_arguments_as_mapping")

_TOOLS = "agent_framework._tools"
_PROVIDER_TOOLS = ("code_interpreter", "image_generation", "mcp_server", "search", "shell")


class _Request(ToolRequest):
    refusal: str | None = None


@adapter.wrap("agent_framework:Agent.run", "messages", "session")
def _around_run(hooked: Intercepted) -> Any:
    conversation = getattr(hooked["session"], "session_id", None)
    invocation = Invocation(
        hooked.recorder, VIA, hooked.instance, conversation=conversation, resumes=_answered_pause(hooked)
    )
    with invocation.step():
        output = hooked.proceed()
    if isinstance(output, ResponseStream):
        weakref.finalize(output, invocation.close).atexit = False
        return output.with_pull_context_manager(invocation.step).with_cleanup_hook(invocation.close)
    return invocation.end_with(output)


@never_raises
def _answered_pause(hooked: Intercepted) -> PausedCall | None:
    """Return a pause that the newest message answers. Earlier messages may be a history with old answers."""
    given = hooked["messages"]
    newest = given[-1] if given and isinstance(given, list | tuple) else given
    for content in newest.contents if isinstance(newest, Message) else [newest]:
        if isinstance(content, Content) and content.type == "function_approval_response":
            return hooked.recorder.find_pause(_request_of(hooked, content).pause_key)
    return None


# Calls


class _FunctionCall(ToolHook):
    via = VIA

    def describe(self) -> Call:
        tool = self.hooked.instance
        given = self.hooked["arguments"]
        if given is None and self.hooked["context"] is not None:
            given = self.hooked["context"].arguments
        if given is None:
            names = tool.parameters().get("properties", ())
            given = {name: value for name, value in self.hooked.given[1].items() if name in names}
        arguments = tool._arguments_as_mapping(given)
        request_id = self.hooked["tool_call_id"]
        return self.new_call(tool.name, arguments, request_id, function=tool.func, schema=tool.parameters())

    def refuse(self, refusal: Exception) -> Any:
        request = _Request.waiting(VIA)
        if request and request.call is self.call:
            request.refusal = str(refusal)
        raise refusal

    def finish(self, call: Call, value: Any) -> Any:
        call.succeed(_plain(value))
        return value

    def fail(self, call: Call, error: BaseException) -> None:
        if isinstance(error, _FunctionArgumentValidationError):
            end_as_invalid(call, error)
        else:
            call.fail(error)


adapter.wrap("agent_framework:FunctionTool.invoke", "arguments", "context", "tool_call_id")(
    _FunctionCall.run_async
)


def _plain(value: Any) -> Any:
    """Return the text of a list of contents, or their fields if they are not all text."""
    if not (isinstance(value, list) and all(isinstance(each, Content) for each in value)):
        return value
    if all(each.type == "text" for each in value):
        return "\n".join(each.text or "" for each in value)
    return [each.to_dict() for each in value]


def _request_of(hooked: Intercepted, content: Any) -> _Request:
    asked = content.function_call or content
    # The framework gives each request an id of its own, which is unique even if the model's id is not.
    key = f"{VIA}/{content.id}"
    arguments = parsed_arguments(asked.arguments)
    return _Request(hooked.recorder, VIA, asked.name, arguments, asked.call_id, pause_key=key)


@adapter.wrap(f"{_TOOLS}:_execute_single_function_call", "function_call", "tool_map")
async def _around_request(hooked: Intercepted) -> Any:
    content = hooked["function_call"]
    with _request_of(hooked, content) as request:
        if content.type == "function_approval_response":
            request.find_pause()
        answers, should_stop = await hooked.proceed()
    answer = answers[0]
    if answer.type != "function_result":
        return answers, should_stop  # This is a pause.
    if request.refusal and answer.exception:
        # The framework would tell the model only that the function failed.
        answer.result = request.refusal
        answer.items = [Content.from_text(request.refusal)]
    elif request.details["tool"] not in hooked["tool_map"]:
        request.skip("unknown_tool", answer.result)
    else:
        request.skip("refused" if answer.exception else "answered", answer.result)
    return answers, should_stop


# Approvals


@adapter.wrap(f"{_TOOLS}:_try_execute_function_call_groups", "function_calls")
async def _around_turn(hooked: Intercepted) -> Any:
    groups, should_stop = await hooked.proceed()
    _record_pauses(hooked, [content for group in groups for content in group])
    return groups, should_stop


@never_raises
def _record_pauses(hooked: Intercepted, contents: Iterable[Any]) -> None:
    own = {(each.function_call or each).call_id for each in hooked["function_calls"]}
    for content in contents:
        if content.type not in ("function_approval_request", "function_call"):
            continue
        if (content.function_call or content).call_id in own:  # A sub-agent has recorded its own requests.
            _pause(hooked, content)


def _pause(hooked: Intercepted, content: Any) -> None:
    _request_of(hooked, content).new_call().pause()
    if invocation := Invocation.current(VIA):
        invocation.status = "paused"


@adapter.wrap(f"{_TOOLS}:_stage_approval_batch_responses", "approval_responses")
def _on_answers(hooked: Intercepted) -> Any:
    """Record each answer when it is given, since the rest of its batch may come from someone else."""
    staged = hooked.proceed()
    _record_answers(hooked)
    return staged


@never_raises
def _record_answers(hooked: Intercepted) -> None:
    recorder = hooked.recorder
    for answer in hooked["approval_responses"]:
        request = _request_of(hooked, answer)
        request.find_pause()
        answered = f"{request.pause_key}/answered"
        # The history repeats an answer in each run until its whole batch has been answered.
        if request.resumes is None or request.resumes == recorder.find_pause(answered):
            continue
        save_pauses(recorder.internal, answered, [request.resumes])
        request.decide("approved" if answer.approved is True else "rejected")
        if answer.approved is not True:
            request.skip("rejected")


# The model's replies


@adapter.wrap(f"{_TOOLS}:FunctionInvocationLayer._update_function_invocation_continuation_state", "response")
def _on_reply(hooked: Intercepted) -> Any:
    if invocation := Invocation.current(VIA):
        _read_reply(hooked, invocation)
    return hooked.proceed()


@never_raises
def _read_reply(hooked: Intercepted, invocation: Invocation) -> None:
    reply = hooked["response"]
    provider = getattr(hooked.instance, "OTEL_PROVIDER_NAME", "unknown")
    invocation.count_usage(reply.usage_details, reply.model, None if provider == "unknown" else provider)
    contents = [content for message in reply.messages for content in message.contents]
    record_steps(hooked.recorder, VIA, _provider_steps(contents))
    for content in contents:
        if content.type == "function_approval_request":
            _pause(hooked, content)  # The provider asks before it runs an MCP server's tool.


def _provider_steps(contents: Iterable[Any]) -> Iterator[Step]:
    for content in contents:
        kind, _, part = content.type.partition("_tool_")
        if kind not in _PROVIDER_TOOLS:
            continue
        step = Step(
            content.call_id or content.image_id, content.tool_name or kind, server=content.server_name
        )
        if part == "call":
            given = _plain(content.inputs) or content.commands or parsed_arguments(content.arguments)
            yield step._replace(arguments=given)
            continue
        output = _plain(content.output or content.outputs or content.result or content.items)
        has_failed = content.status in ("failed", "error", "incomplete")
        yield step._replace(outcome=Outcome("error", error=output) if has_failed else Outcome("ok", output))
