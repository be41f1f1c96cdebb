"""The adapter for Agno's agents and teams.

Agno's `tool_hooks` are not used, because those of an agent replace the ones that the user gave a tool.
"""

from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import aclosing, closing, contextmanager
from functools import partial
from inspect import isasyncgen, iscoroutinefunction, isgenerator
from typing import Any

import wrapt
from agno.models.response import ModelResponseEvent
from pydantic import ValidationError

from arcaeon_instrument._internal.adapters import replies
from arcaeon_instrument._internal.adapters.hooks import (
    Adapter,
    Intercepted,
    never_raises,
    parsed_arguments,
    require,
)
from arcaeon_instrument._internal.adapters.invocations import Invocation, ToolRequest, is_random
from arcaeon_instrument._internal.adapters.wrapping import ToolHook, end_as_invalid
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.notes import PausedCall, save_pauses

VIA = "agno"

adapter = Adapter()
replies.watch(adapter, VIA, "agno")

require("agno.tools.function:FunctionCall", "function", "arguments", "call_id", "error")
require("agno.tools.function:Function", "entrypoint", "parameters", "requires_confirmation", "_run_context")
require("agno.run:RunContext", "run_id", "messages")

_MODEL = "agno.models.base:Model"
_PAUSED = ModelResponseEvent.tool_call_paused.value
_ENDINGS = {"paused": "paused", "cancelled": "cancelled", "error": "error", "completed": "ok"}


class _AgnoRun(Invocation):
    def __init__(self, hooked: Intercepted, resumes: PausedCall | None = None) -> None:
        self.team = _AgnoRun.current(VIA)  # A member's pause is also a pause of its team.
        self.paused: PausedCall | None = None
        super().__init__(hooked.recorder, VIA, hooked.instance, metadata=hooked["metadata"], resumes=resumes)

    def look_at(self, output: Any) -> None:
        """Agno reports how a run ended as a status or as an event, and does not raise."""
        if getattr(output, "parent_run_id", None):
            return  # This is about a member of the team.
        event = str(getattr(output, "event", "")).removeprefix("Team").removeprefix("Run")
        ending = getattr(getattr(output, "status", None), "name", event.lower())
        self.status = _ENDINGS.get(ending, self.status)
        if ending == "paused" and self.paused:
            for key in _keys_of_run(output.run_id, output.requirements):
                save_pauses(self.recorder.internal, key, [self.paused])


def _keys_of_run(run_id: object, requirements: Any) -> list[str]:
    """Return the names of a paused run. Its id is no such name if the application has chosen it."""
    names = (run_id, *(getattr(each, "id", None) for each in requirements or ()))
    return [f"{VIA}/{name}" for name in names if is_random(name)]


def _around_run(hooked: Intercepted) -> Any:
    return _AgnoRun(hooked).around(hooked.proceed)


def _around_continued_run(hooked: Intercepted) -> Any:
    output = hooked["run_response"]
    run_id, requirements = (
        getattr(output, name, None) or hooked[name] for name in ("run_id", "requirements")
    )
    paused = next(filter(None, map(hooked.recorder.find_pause, _keys_of_run(run_id, requirements))), None)
    return _AgnoRun(hooked, paused).around(hooked.proceed)


for _owner in ("agno.agent:Agent", "agno.team:Team"):
    for _method in ("run", "arun"):
        adapter.wrap(f"{_owner}.{_method}")(_around_run)
    for _method in ("continue_run", "acontinue_run"):
        adapter.wrap(f"{_owner}.{_method}", "run_response", "run_id", "requirements")(_around_continued_run)


@adapter.wrap("agno.metrics:accumulate_model_metrics", "model_response", "model")
def _count_reply(hooked: Intercepted) -> Any:
    if invocation := Invocation.current(VIA):
        usage = hooked["model_response"].response_usage
        model = hooked["model"]
        invocation.count_usage(usage, model.id, model.provider, getattr(usage, "cost", None))
    return hooked.proceed()


# Calls


def _request_of(hooked: Intercepted, function: Any, arguments: Any, request_id: object) -> ToolRequest:
    run = function._run_context
    return ToolRequest(
        hooked.recorder,
        VIA,
        function.name,
        arguments or {},
        request_id,
        function=function.entrypoint,
        schema=function.parameters,
        conversation=run and run.session_id,
        host_run_id=run and run.run_id,
        pause_key=f"{VIA}/{run and _thread_of(run, request_id)}/{request_id}",
    )


def _thread_of(run: Any, request_id: object) -> object:
    """Return a random name for the place of a request. The application may have chosen the run's id."""
    if not is_random(run.run_id):
        for message in reversed(run.messages or ()):
            if any(asked.get("id") == request_id for asked in message.tool_calls or ()):
                return message.id
    return run.run_id


def _request_in(hooked: Intercepted, function_call: Any) -> ToolRequest:
    return _request_of(hooked, function_call.function, function_call.arguments, function_call.call_id)


class _EntrypointCall(ToolHook):
    """Agno turns an exception from here into an error for the model, so a refusal can simply be raised."""

    via = VIA

    def __init__(self, hooked: Intercepted, request: ToolRequest, enter: Callable[[], Any]) -> None:
        super().__init__(hooked, enter)
        self._request = request

    def describe(self) -> Call:
        arguments = self.hooked.instance.arguments or {}  # A hook may have changed them.
        return self._request.new_call(arguments=arguments)

    def finish(self, call: Call, value: Any) -> Any:
        if isgenerator(value) or isasyncgen(value):
            return call.follow(value)
        return super().finish(call, value)

    def fail(self, call: Call, error: BaseException) -> None:
        if isinstance(error, ValidationError):
            end_as_invalid(call, error)
        else:
            call.fail(error)


class _WithEntrypoint(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A tool with another entrypoint, for one call. Other calls are using the tool at the same time."""

    def __init__(self, function: Any, entrypoint: Any) -> None:
        super().__init__(function)
        self._self_entrypoint = entrypoint

    @property
    def entrypoint(self) -> Any:
        return self._self_entrypoint


@contextmanager
def _recording(hooked: Intercepted) -> Iterator[None]:
    """Record the call at the tool's own function, since a hook or the cache may answer in its place."""
    function_call = hooked.instance
    function = function_call.function
    request = _request_in(hooked, function_call)
    if function.requires_confirmation or function.requires_user_input:
        request.decide("approved" if function.requires_confirmation else "answered")

    def enter(original: Any, instance: Any, args: Any, keywords: Any) -> Any:
        hook = _EntrypointCall(hooked, request, partial(original, *args, **keywords))
        return hook.execute_async() if iscoroutinefunction(original) else hook.execute()

    if function.entrypoint is not None:
        function_call.function = _WithEntrypoint(function, wrapt.FunctionWrapper(function.entrypoint, enter))
    try:
        with request:
            yield
    finally:
        function_call.function = function
    request.skip(
        "refused" if function_call.error else "answered", function_call.error or function_call.result
    )


@adapter.wrap("agno.tools.function:FunctionCall.execute")
def _execute(hooked: Intercepted) -> Any:
    with _recording(hooked):
        return hooked.proceed()


@adapter.wrap("agno.tools.function:FunctionCall.aexecute")
async def _execute_async(hooked: Intercepted) -> Any:
    with _recording(hooked):
        return await hooked.proceed()


@adapter.wrap("agno.models.base:get_function_call_for_tool_call", "tool_call")
def _on_request(hooked: Intercepted) -> Any:
    found = hooked.proceed()
    if found is None or found.error:
        asked = hooked["tool_call"].get("function", {})
        arguments = parsed_arguments(asked.get("arguments"))
        request = ToolRequest(
            hooked.recorder, VIA, asked.get("name"), arguments, hooked["tool_call"].get("id")
        )
        request.skip("unknown_tool" if found is None else "invalid_arguments")
    return found


@adapter.wrap(f"{_MODEL}.create_tool_call_limit_error_result", "function_call")
def _on_call_limit(hooked: Intercepted) -> Any:
    told = hooked.proceed()
    _request_in(hooked, hooked["function_call"]).skip("refused", told.content)
    return told


# Approvals


@adapter.wrap(f"{_MODEL}.run_function_calls", "function_calls")
def _watch_turn(hooked: Intercepted) -> Generator[Any, None, None]:
    with closing(hooked.proceed()) as events:
        for event in events:
            _record_pause(hooked, event)
            yield event


@adapter.wrap(f"{_MODEL}.arun_function_calls", "function_calls")
async def _watch_turn_async(hooked: Intercepted) -> AsyncGenerator[Any, None]:
    async with aclosing(hooked.proceed()) as events:
        async for event in events:
            _record_pause(hooked, event)
            yield event


@never_raises
def _record_pause(hooked: Intercepted, event: Any) -> None:
    if getattr(event, "event", None) != _PAUSED:
        return
    waiting = event.tool_executions[0].tool_call_id
    function_call = next(each for each in hooked["function_calls"] if each.call_id == waiting)
    call = _request_in(hooked, function_call).new_call()
    call.pause()
    invocation = _AgnoRun.current(VIA)
    while invocation:
        invocation.paused = call.paused
        invocation = invocation.team


@adapter.wrap("agno.agent._tools:reject_tool_call", "tool", "functions")
def _on_rejection(hooked: Intercepted) -> Any:
    _record_rejection(hooked, hooked["tool"])
    return hooked.proceed()


@never_raises
def _record_rejection(hooked: Intercepted, tool: Any) -> None:
    request = _request_of(hooked, hooked["functions"][tool.tool_name], tool.tool_args, tool.tool_call_id)
    request.find_pause()
    if tool.confirmed is False:  # Agno also rejects a request that nobody has answered.
        request.decide("rejected", response=tool.confirmation_note)
    request.skip("rejected")
