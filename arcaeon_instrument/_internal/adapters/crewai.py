"""The adapter for CrewAI.

CrewAI's own hooks have no call id, show a failure and a cached answer as ordinary results, and run the tool
if a hook raises. In text mode it also runs a failing tool several times between one pair of hooks. So this
wraps the functions that serve a request, and each execution of a tool.
"""

from collections.abc import Callable
from functools import partial
from inspect import iscoroutinefunction
from traceback import walk_tb
from typing import Any

from crewai.tools.tool_failure import ToolFailure
from crewai.types.usage_metrics import UsageMetrics
from crewai.utilities.agent_utils import extract_tool_call_info
from crewai.utilities.string_utils import sanitize_tool_name

from arcaeon_instrument._internal.adapters import replies
from arcaeon_instrument._internal.adapters.hooks import (
    Adapter,
    Intercepted,
    never_raises,
    parsed_arguments,
    require_in_code,
)
from arcaeon_instrument._internal.adapters.invocations import Invocation, ToolRequest
from arcaeon_instrument._internal.adapters.wrapping import ToolHook
from arcaeon_instrument._internal.recording.background import in_asyncio
from arcaeon_instrument._internal.recording.call import Call

VIA = "crewai"

_SERVE_NATIVELY = "crewai.agents.agent_executor:AgentExecutor._execute_single_native_tool_call"
_STRUCTURED = "crewai.tools.structured_tool:CrewStructuredTool"
_USAGE = "crewai.tools.tool_usage:ToolUsage"
_REASONS = {"unknown_tool": "unknown_tool", "invalid_input": "unparseable_arguments"}

adapter = Adapter()
replies.watch(adapter, VIA, "crewai")
require_in_code(_SERVE_NATIVELY, "_available_functions")
require_in_code(f"{_USAGE}._use", "invoke", "last_failure")
require_in_code(f"{_USAGE}._ause", "ainvoke")


class _Request(ToolRequest):
    refusal: Exception | None = None  # CrewAI tries again after any error, but one denial is enough.

    def __init__(self, hooked: Intercepted, tool: str, arguments: Any, request_id: object = None) -> None:
        super().__init__(hooked.recorder, VIA, tool, arguments, request_id)
        self.hooked = hooked

    def note_answer(self, told: Any, failure: Any, *, is_cached: bool = False) -> None:
        """Record the request, if CrewAI has answered it without the tool."""
        reason = _REASONS.get(failure.reason.value, "refused") if failure else "refused"
        self.skip("cached" if is_cached else reason, told)


class _Execution(ToolHook):
    """One execution for a request. The user's hooks may have changed the model's arguments."""

    via = VIA

    def __init__(self, request: _Request, tool: Any, arguments: Any, work: Callable[[], Any]) -> None:
        super().__init__(request.hooked, work)
        self._request = request
        self._tool = getattr(tool, "_original_tool", None) or tool
        self._arguments = parsed_arguments(arguments)

    def describe(self) -> Call:
        if self._request.refusal:
            raise self._request.refusal
        tool = self._tool
        functions = list(filter(None, [getattr(tool, "func", None), getattr(tool, "_run", tool)]))
        schema = getattr(tool, "args_schema", None)
        return self._request.new_call(arguments=self._arguments, schema=schema, function=functions)

    def refuse(self, refusal: Exception) -> Any:
        self._request.refusal = refusal
        raise refusal

    def finish(self, call: Call, value: Any) -> Any:
        if isinstance(value, ToolFailure):
            call.fail(value.message)
        return super().finish(call, value)

    def fail(self, call: Call, error: BaseException) -> None:
        if _is_about_arguments(error):
            call.skip("invalid_arguments", str(error))
        else:
            call.fail(error)


def _is_about_arguments(error: BaseException) -> bool:
    """Return whether CrewAI refused the arguments. It did not if the tool's code is in the traceback."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    is_before_the_tool = all(module.startswith(("crewai.", "arcaeon_instrument.")) for module in modules)
    return is_before_the_tool and "arguments validation failed" in str(error).lower()


# Runs and replies


def _invocation(hooked: Intercepted) -> Invocation:
    owner = hooked.instance
    return Invocation(hooked.recorder, VIA, getattr(owner, "role", None) or owner.name)


@adapter.wrap("crewai:Crew.kickoff")
@adapter.wrap("crewai:Agent.execute_task")
@adapter.wrap("crewai.lite_agent:LiteAgent.kickoff")
def _run(hooked: Intercepted) -> Any:
    if getattr(hooked.instance, "stream", False):
        return hooked.proceed()  # A crew that streams is started again, in a thread.
    with _invocation(hooked):
        return hooked.proceed()


@adapter.wrap("crewai:Agent.kickoff")
def _run_agent(hooked: Intercepted) -> Any:
    return hooked.proceed() if in_asyncio() else _run(hooked)  # In an event loop it returns `kickoff_async`.


@adapter.wrap("crewai:Crew.akickoff")
@adapter.wrap("crewai:Agent.kickoff_async")
@adapter.wrap("crewai:Agent.aexecute_task")
async def _run_async(hooked: Intercepted) -> Any:
    if getattr(hooked.instance, "stream", False):
        return await hooked.proceed()
    with _invocation(hooked):
        return await hooked.proceed()


@adapter.wrap("crewai.llms.base_llm:BaseLLM._track_token_usage_internal", "usage_data")
def _on_usage(hooked: Intercepted) -> None:
    hooked.proceed()
    _count_reply(hooked.instance, hooked["usage_data"])


@never_raises
def _count_reply(model: Any, reported: Any) -> None:
    invocation, usage = Invocation.current(VIA), UsageMetrics.from_provider_dict(reported)
    if invocation and usage:
        invocation.count_reply(
            model.model,
            model.provider,
            input_tokens=usage.prompt_tokens,
            output_tokens=usage.completion_tokens,
            cache_read_tokens=usage.cached_prompt_tokens,
            cache_write_tokens=usage.cache_creation_tokens,
        )


# Models that call tools natively


class _Guarded(dict[str, Any]):
    """CrewAI's table of functions. A function that is looked up to serve a request records its execution."""

    def __getitem__(self, name: str) -> Any:
        function, request = super().__getitem__(name), _Request.waiting(VIA)
        if request is None:
            return function
        tool = getattr(function, "__self__", function)
        return lambda **arguments: _Execution(
            request, tool, arguments, partial(function, **arguments)
        ).execute()


def _native_request(hooked: Intercepted, tool_call: Any) -> _Request:
    request_id, name, arguments = extract_tool_call_info(tool_call) or (None, "unknown", None)
    return _Request(hooked, name, parsed_arguments(arguments), request_id)


@adapter.wrap(_SERVE_NATIVELY, "tool_call")
def _serve_request(hooked: Intercepted) -> Any:
    executor = hooked.instance
    if not isinstance(executor._available_functions, _Guarded):
        executor._available_functions = _Guarded(executor._available_functions)
    with _native_request(hooked, hooked["tool_call"]) as request:
        answer = hooked.proceed()
        request.note_answer(answer["result"], answer.get("tool_failure"), is_cached=answer["from_cache"])
    return answer


@adapter.wrap(
    "crewai.agents.step_executor:execute_single_native_tool_call", "tool_call", "available_functions"
)
def _serve_request_of_a_plan(hooked: Intercepted) -> Any:
    functions = hooked["available_functions"] = _Guarded(hooked["available_functions"])
    with _native_request(hooked, hooked["tool_call"]) as request:
        answer = hooked.proceed()
        if answer.func_name not in functions:
            request.skip("unknown_tool", answer.result)
        request.note_answer(answer.result, None, is_cached=answer.from_cache)
    return answer


@adapter.wrap(
    "crewai.llms.base_llm:BaseLLM._handle_tool_execution",
    *("function_name", "function_args", "available_functions"),
)
def _serve_request_inside_the_model(hooked: Intercepted) -> Any:
    hooked["available_functions"] = _Guarded(hooked["available_functions"])
    with _Request(hooked, hooked["function_name"], hooked["function_args"]) as request:
        answer = hooked.proceed()
        request.skip("unknown_tool")
    return str(request.refusal) if request.refusal else answer


@adapter.wrap("crewai.llm:LLM._handle_tool_call", "tool_calls", "available_functions")
def _serve_request_inside_litellm(hooked: Intercepted) -> Any:
    if not (hooked["tool_calls"] and hooked["available_functions"]):
        return hooked.proceed()
    hooked["available_functions"] = _Guarded(hooked["available_functions"])
    with _native_request(hooked, hooked["tool_calls"][0]) as request:
        answer = hooked.proceed()
    return str(request.refusal) if request.refusal else answer


# Models that ask for tools in text


def _text_request(hooked: Intercepted) -> _Request | None:
    """Return a new request, or None if CrewAI is trying the same one again."""
    asked = hooked["calling"]
    if _Request.waiting(VIA) or not hasattr(asked, "tool_name"):
        return None
    return _Request(hooked, sanitize_tool_name(asked.tool_name), asked.arguments or {})


def _text_answer(hooked: Intercepted, request: _Request, told: Any) -> Any:
    failure = hooked.instance.last_failure
    is_cached = failure is None and bool(getattr(hooked.instance.tools_handler, "cache", None))
    request.note_answer(told, failure, is_cached=is_cached)
    return str(request.refusal) if request.refusal else told


@adapter.wrap(f"{_USAGE}.use", "calling")
def _serve_text(hooked: Intercepted) -> Any:
    if (request := _text_request(hooked)) is None:
        return hooked.proceed()
    with request:
        return _text_answer(hooked, request, hooked.proceed())


@adapter.wrap(f"{_USAGE}.ause", "calling")
async def _serve_text_async(hooked: Intercepted) -> Any:
    if (request := _text_request(hooked)) is None:
        return await hooked.proceed()
    with request:
        return _text_answer(hooked, request, await hooked.proceed())


@adapter.wrap(f"{_STRUCTURED}.invoke", "input")
@adapter.wrap(f"{_STRUCTURED}.ainvoke", "input")
def _run_tool(hooked: Intercepted) -> Any:
    if (request := _Request.waiting(VIA)) is None:
        return hooked.proceed()
    execution = _Execution(request, hooked.instance, hooked["input"], hooked.proceed)
    return execution.execute_async() if iscoroutinefunction(hooked.original) else execution.execute()


@adapter.wrap("crewai.utilities.tool_utils:handle_tool_failure", "failure", "tool_name", "tool_args", "tool")
def _on_unusable_text(hooked: Intercepted) -> Any:
    if hooked["tool"] is None:  # The request has not got as far as a tool.
        request = _Request(hooked, hooked["tool_name"], hooked["tool_args"])
        request.new_call(tool_exists=False).skip(
            _REASONS.get(hooked["failure"].reason.value, "refused"), hooked["failure"].message
        )
    return hooked.proceed()
