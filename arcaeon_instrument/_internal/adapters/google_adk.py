"""The adapter for Google's Agent Development Kit.

A plugin's callbacks come before the agent's own, which can still change a call or answer it, and they do not
show whether the tool ran. So this wraps the function that serves a request, and replaces its tool runner.
"""

import copy
import os
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from typing import Any

from google.adk.events import RequestInput

from arcaeon_instrument._internal.adapters.hooks import REFUSALS, Adapter, Intercepted, never_raises, require
from arcaeon_instrument._internal.adapters.invocations import Invocation, ToolRequest, is_random
from arcaeon_instrument._internal.adapters.provider_tools import google_steps, record_steps
from arcaeon_instrument._internal.recording.events import ABSENT, NO_SCHEMA, Schema, schema_from
from arcaeon_instrument._internal.recording.notes import PausedCall, save_pauses
from arcaeon_instrument._internal.recording.recorder import Recorder

VIA = "google-adk"

_TOOLS = "google.adk.flows.llm_flows.tools"

adapter = Adapter()
require(
    f"{_TOOLS}._caller:_PreparedFunctionCall", "tool", "tool_context", "function_args", "tool_lookup_error"
)
require("google.adk.tools:BaseTool", "_get_declaration")
require("google.adk.events:EventActions", "requested_tool_confirmations", "requested_auth_configs")

# ADK copies a tool's whole declaration each time that it is asked for.
_schemas: weakref.WeakKeyDictionary[Any, Schema] = weakref.WeakKeyDictionary()


# Runs and replies


def _pause_key(request_id: object, events: Sequence[Any]) -> str:
    """Name a request. Two tenants' session services may have the same users and sessions, but not events."""
    if not is_random(request_id):
        for event in reversed(events):
            if any(asked.id == request_id for asked in event.get_function_calls()):
                return f"{VIA}/{event.id}/{request_id}"
        return os.urandom(16).hex()  # A pause is better lost than another tenant's.
    return f"{VIA}/{request_id}"


class _RunnerRun(Invocation):
    def look_at(self, output: Any) -> None:
        if output.long_running_tool_ids:
            self.status = "paused"
            # ADK asks a person in a request with an id of its own, and the answer has only that id.
            for question in output.long_running_tool_ids:
                self.save_pause(_pause_key(question, [output]))
        elif output.error_code:
            self.status = "error"
        elif output.is_final_response() and not output.get_function_responses():
            self.status = "ok"


@adapter.wrap("google.adk.runners:Runner.run_async", "user_id", "session_id", "new_message", "run_config")
@adapter.wrap("google.adk.runners:Runner.run_live", "session_id", "run_config")
async def _run(hooked: Intercepted) -> Any:
    answers = await _answers_in_message(hooked)
    invocation = _RunnerRun(
        hooked.recorder,
        VIA,
        hooked.instance.agent,
        metadata=getattr(hooked["run_config"], "custom_metadata", None),
        conversation=hooked["session_id"],
        resumes=next((call for call, _ in answers), None),
    )
    with invocation.step():
        for call, answer in answers:
            # ADK's own questions are recorded where it acts on them, and one of them is for credentials.
            if not str(answer.name).startswith("adk_"):
                hooked.recorder.decide(call, "answered", response=answer.response)
    async with aclosing(invocation.around(hooked.proceed)) as events:
        async for event in events:
            yield event


async def _answers_in_message(hooked: Intercepted) -> list[tuple[PausedCall, Any]]:
    """Return each call that the application's message answers, with its `FunctionResponse`."""
    runner, parts = hooked.instance, getattr(hooked["new_message"], "parts", None) or ()
    answers = [part.function_response for part in parts if part.function_response]
    session = None
    if not all(is_random(answer.id) for answer in answers):
        with suppress(Exception):  # The runner is about to load the session too, and reports any failure.
            names = {name: hooked[name] for name in ("user_id", "session_id")}
            session = await runner.session_service.get_session(app_name=runner.app_name, **names)
    events = session.events if session else ()
    return [
        (call, each) for each in answers if (call := hooked.recorder.find_pause(_pause_key(each.id, events)))
    ]


@adapter.wrap(
    "google.adk.plugins.plugin_manager:PluginManager.run_after_model_callback",
    "callback_context",
    "llm_response",
)
def _on_reply(hooked: Intercepted) -> Any:
    if not hooked["llm_response"].partial:
        _read_reply(hooked.recorder, hooked["callback_context"], hooked["llm_response"])
    return hooked.proceed()


@never_raises
def _read_reply(recorder: Recorder, context: Any, reply: Any) -> None:
    if invocation := Invocation.current(VIA):
        usage = reply.usage_metadata
        counts = {}
        if usage:
            counts = {
                "input_tokens": (usage.prompt_token_count or 0) + (usage.tool_use_prompt_token_count or 0),
                "output_tokens": (usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0),
                "cache_read_tokens": usage.cached_content_token_count,
            }
        is_gemini = str(reply.model_version).startswith("gemini")
        invocation.count_reply(reply.model_version, "google" if is_gemini else None, **counts)
    parts = (reply.content.parts if reply.content else None) or ()
    answer = reply.model_dump(mode="json", include={"grounding_metadata"}, exclude_none=True)
    answer["content"] = {"parts": [_plain(part) for part in parts if not (part.text or part.function_call)]}
    record_steps(recorder, VIA, google_steps(answer), host_run_id=context.invocation_id)


def _plain(value: Any) -> Any:
    return value.model_dump(mode="json", exclude_none=True)


# Tools


def _request(recorder: Recorder, tool: Any, arguments: Any, context: Any) -> ToolRequest:
    request_id = context.function_call_id
    return ToolRequest(
        recorder,
        VIA,
        tool.name,
        arguments,
        request_id,
        function=getattr(tool, "func", None),
        schema=_schema_of(tool),
        host_run_id=context.invocation_id,
        pause_key=_pause_key(request_id, context.session.events),
    )


def _schema_of(tool: Any) -> Schema:
    with suppress(KeyError, TypeError):  # A tool may be unhashable.
        return _schemas[tool]
    schema = NO_SCHEMA
    with suppress(Exception):
        declared = tool._get_declaration()
        parameters = declared.parameters_json_schema or (declared.parameters and _plain(declared.parameters))
        schema = _schemas[tool] = schema_from(parameters or {})
    return schema


def _note_confirmation(request: ToolRequest, context: Any) -> None:
    if answer := context.tool_confirmation:
        response = ABSENT if answer.payload is None else answer.payload
        request.decide("approved" if answer.confirmed else "rejected", response=response)


def _question_of(context: Any) -> Any:
    """Return what the tool or ADK is asking a person, or None if the call is not waiting for one."""
    asked = context.actions.requested_tool_confirmations.get(context.function_call_id)
    if asked:
        return asked.hint
    return "authentication" if context.function_call_id in context.actions.requested_auth_configs else None


async def _execute(request: ToolRequest, tool: Any, context: Any, work: Callable[[], Awaitable[Any]]) -> Any:
    call = request.new_call()
    try:
        await call.start_async()
    except REFUSALS as refusal:
        return {"error": str(refusal)}
    with call:
        result = call.result = await work()
        if (question := _question_of(context)) is not None:
            call.pause(question)
        elif tool.is_long_running and not result:
            call.pause()  # The application answers in a later message.
        elif _is_failure(tool, result):
            error = result.get("error", result) if isinstance(result, dict) else result
            if str(error).startswith(f"Invoking `{tool.name}()` failed"):
                call.skip("invalid_arguments", error)
            else:
                call.fail(error)
    if tool.is_long_running and not call.paused:  # The run that brings its answer needs this call's values.
        save_pauses(request.recorder.internal, request.pause_key, [call.reference()])
    return result


def _is_failure(tool: Any, result: Any) -> bool:
    """Ask the tool whether its result reports a failure, as ADK's own telemetry does."""
    with suppress(Exception):
        return bool(tool._detect_error_in_response(result))
    return False


def _note_answer(request: ToolRequest, context: Any, told: Any) -> None:
    """Record the request, if ADK or a callback has answered it without the tool."""
    if request.call is None and (question := _question_of(context)) is not None:
        request.new_call().pause(question)
    elif context.tool_confirmation and not context.tool_confirmation.confirmed:
        request.skip("rejected", told)
    else:
        request.skip("answered", told)


@adapter.wrap(f"{_TOOLS}._caller:_execute_single_prepared_call", "prepared_call", "tool_runner")
@adapter.wrap(f"{_TOOLS}._live_caller:_execute_single_prepared_call", "prepared_call", "tool_runner")
async def _serve_request(hooked: Intercepted) -> Any:
    asked, run_tool = hooked["prepared_call"], hooked["tool_runner"]
    context = asked.tool_context
    with _request(hooked.recorder, asked.tool, asked.function_args, context) as request:
        _note_confirmation(request, context)
        hooked["tool_runner"] = lambda: _execute(request, asked.tool, context, run_tool)
        event = await hooked.proceed()
        if request.call is None:
            told = (
                next((each.response for each in event.get_function_responses()), ABSENT) if event else ABSENT
            )
            if asked.tool_lookup_error:
                request.skip("unknown_tool", told)
            _note_answer(request, context, told)
    return event


@adapter.wrap("google.adk.workflow._tool_node:_ToolNode._run_tool_with_plugin_callbacks", "ctx", "args")
async def _serve_workflow_node(hooked: Intercepted) -> Any:
    """Record a tool that is a node of a workflow. The node has no runner, so a copy gets a guarded tool."""
    node, context = hooked.instance, hooked["ctx"]
    with _request(hooked.recorder, node.tool, hooked["args"], context) as request:
        _note_confirmation(request, context)
        guarded = copy.copy(node.tool)
        guarded.run_async = lambda **given: _execute(
            request, node.tool, context, lambda: node.tool.run_async(**given)
        )
        serve = hooked.original.__func__
        answer = await serve(node.model_copy(update={"tool": guarded}), ctx=context, args=hooked["args"])
        if request.call is None and isinstance(answer, RequestInput):
            request.new_call().pause(answer.message)
        _note_answer(request, context, answer)
    return answer
