"""The adapter for Haystack. Its own hooks fire once for a whole turn, and belong to one agent."""

import copy
from contextvars import copy_context
from functools import partial
from typing import Any

from haystack.hooks.human_in_the_loop.strategies import BlockingConfirmationStrategy
from haystack.tools.errors import ToolInvocationError

from arcaeon_instrument._internal.adapters import replies
from arcaeon_instrument._internal.adapters.hooks import Adapter, Intercepted, never_raises, require
from arcaeon_instrument._internal.adapters.invocations import Invocation, ToolRequest
from arcaeon_instrument._internal.adapters.wrapping import ToolHook
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.notes import PausedCall

VIA = "haystack"

adapter = Adapter()
replies.watch(adapter, VIA, "haystack")

require("haystack.tools:Tool", "name", "parameters", "function", "async_function")
require("haystack.dataclasses:ToolCall", "tool_name", "arguments", "id")

_TOOL_CALLING = "haystack.components.agents.tool_calling"
_CONFIRMATION = "haystack.hooks.human_in_the_loop.strategies"


class _HaystackRun(Invocation):
    def __init__(self, hooked: Intercepted) -> None:
        super().__init__(hooked.recorder, VIA, hooked.instance)
        self.decided: dict[tuple[str, object], PausedCall | None] = {}  # The key is a tool and a request id.


def _request_of(hooked: Intercepted, asked: Any) -> ToolRequest:
    request = ToolRequest(hooked.recorder, VIA, asked.tool_name, asked.arguments, asked.id)
    if invocation := _HaystackRun.current(VIA):
        request.resumes = invocation.decided.pop((asked.tool_name, asked.id), None)
    return request


@adapter.wrap("haystack.components.agents:Agent.run")
@adapter.wrap("haystack.components.agents:Agent.run_async")
def _around_run(hooked: Intercepted) -> Any:
    return _HaystackRun(hooked).around(hooked.proceed)


@adapter.wrap("haystack.components.agents.agent:_record_llm_usage", "llm_messages")
def _count_reply(hooked: Intercepted) -> Any:
    invocation = Invocation.current(VIA)
    if invocation and hooked["llm_messages"]:
        about = hooked["llm_messages"][0].meta  # Each choice of one reply repeats its usage.
        invocation.count_usage(about.get("usage"), about.get("model"))
    return hooked.proceed()


# Calls


def _details_of(tool: Any) -> dict[str, Any]:
    functions = [each for each in (tool.function, tool.async_function) if each]
    return {"function": functions, "schema": tool.parameters}


class _DirectCall(ToolHook):
    via = VIA

    def describe(self) -> Call | None:
        tool = self.hooked.instance
        if self.is_inner_layer_of(tool):
            return None
        return self.new_call(tool.name, self.hooked.given[1], **_details_of(tool))

    def fail(self, call: Call, error: BaseException) -> None:
        # Haystack's own message repeats the arguments, and also the values from the agent's state.
        call.fail((isinstance(error, ToolInvocationError) and error.__cause__) or error)


class _RequestedCall(_DirectCall):
    """A call of an agent. The wrapped function makes a job, which returns an error instead of raising it."""

    def __init__(self, hooked: Intercepted) -> None:
        # The job copies the context, so it has to be made inside the call.
        super().__init__(hooked, lambda: hooked.proceed()())

    def describe(self) -> Call:
        tool = self.inner = self.hooked["tool"]
        asked = self.hooked["tool_call"]
        injected = {name: value for name, value in self.hooked["args"].items() if name not in asked.arguments}
        return _request_of(self.hooked, asked).new_call(injected=injected, **_details_of(tool))

    def refuse(self, refusal: Exception) -> Any:
        return ToolInvocationError(str(refusal), tool_name=self.hooked["tool"].name)

    def finish(self, call: Call, value: Any) -> Any:
        if isinstance(value, ToolInvocationError):
            self.fail(call, value)
        else:
            call.succeed(value)
        return value


@adapter.wrap(f"{_TOOL_CALLING}:_make_context_bound_invoke", "tool", "args", "tool_call")
def _make_job(hooked: Intercepted) -> Any:
    return partial(copy_context().run, _RequestedCall.run, hooked)


@adapter.wrap(f"{_TOOL_CALLING}:_make_bounded_invoke_async", "tool", "args", "tool_call")
def _make_async_job(hooked: Intercepted) -> Any:
    return partial(_RequestedCall.run_async, hooked)


@adapter.wrap("haystack.tools:Tool.invoke_async")
def _invoke_async(hooked: Intercepted) -> Any:
    if hooked.instance.async_function is None:
        return hooked.proceed()  # This calls `invoke` in a thread.
    return _DirectCall.run_async(hooked)


adapter.wrap("haystack.tools:Tool.invoke")(_DirectCall.run)


@adapter.wrap(f"{_TOOL_CALLING}:_resolve_tool_calls", "messages_with_tool_calls", "tools_with_names")
def _on_requests(hooked: Intercepted) -> Any:
    for message in hooked["messages_with_tool_calls"]:
        for asked in message.tool_calls:
            if asked.tool_name not in hooked["tools_with_names"]:
                _request_of(hooked, asked).skip("unknown_tool")
    return hooked.proceed()


# Approvals


class _RecordedInterface:
    """Stands in for the interface that asks a person. A strategy uses it only if its policy says so."""

    def __init__(self, hooked: Intercepted) -> None:
        self._hooked = hooked

    def get_user_confirmation(self, tool_name: str, description: str, arguments: dict[str, Any]) -> Any:
        recorder = self._hooked.recorder
        request_id = self._hooked["tool_call_id"]
        call = ToolRequest(recorder, VIA, tool_name, arguments, request_id).new_call()
        call.pause()
        answer = self._hooked.instance.confirmation_ui.get_user_confirmation(
            tool_name, description, arguments
        )
        if answer.action == "modify" and answer.new_tool_params:
            recorder.decide(call.paused, "edited", response=answer.feedback, arguments=answer.new_tool_params)
        else:
            verdict = {"confirm": "approved", "reject": "rejected"}.get(answer.action, "answered")
            recorder.decide(call.paused, verdict, response=answer.feedback)
        if invocation := _HaystackRun.current(VIA):
            invocation.decided[tool_name, request_id] = call.paused
        return answer


@adapter.wrap(f"{_CONFIRMATION}:BlockingConfirmationStrategy.run", "tool_call_id")
def _around_question(hooked: Intercepted) -> Any:
    if isinstance(hooked.instance.confirmation_ui, _RecordedInterface):
        return hooked.proceed()
    strategy = copy.copy(hooked.instance)  # Other runs are using the same strategy.
    strategy.confirmation_ui = _RecordedInterface(hooked)
    return BlockingConfirmationStrategy.run(strategy, **hooked.given[1])


@adapter.wrap(f"{_CONFIRMATION}:_apply_tool_execution_decisions")
def _on_decisions(hooked: Intercepted) -> Any:
    rejections, others = hooked.proceed()
    _record_rejections(hooked, rejections)
    return rejections, others


@never_raises
def _record_rejections(hooked: Intercepted, messages: list[Any]) -> None:
    for message in messages:
        for told in message.tool_call_results:
            _request_of(hooked, told.origin).skip("rejected", told.result)
