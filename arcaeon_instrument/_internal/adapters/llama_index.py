"""The adapter for LlamaIndex: its agents, `predict_and_call`, and direct calls of a `FunctionTool`.

LlamaIndex has no hook that can stop a tool, since it ignores the errors of its span handlers.
"""

import os
import re
from asyncio import CancelledError, Task
from functools import partial
from typing import Any

from llama_index.core.tools import ToolOutput
from workflows import Context
from workflows.runtime.types.results import StepWorkerStateContextVar, WaitingForEvent

from arcaeon_instrument._internal.adapters import replies
from arcaeon_instrument._internal.adapters.hooks import Adapter, Intercepted, never_raises, require
from arcaeon_instrument._internal.adapters.invocations import Invocation, ToolRequest, plain_verdict
from arcaeon_instrument._internal.adapters.wrapping import ToolHook, named_arguments
from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.recording.blocks import current_scope
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.notes import PausedCall

VIA = "llama-index"

adapter = Adapter()
replies.watch(adapter, VIA, "llama_index")

require("llama_index.core.agent.workflow:ToolCall", "tool_name", "tool_kwargs", "tool_id")
require("llama_index.core.tools:ToolOutput", "is_error", "raw_output", "exception")
require("workflows.runtime.types.results:StepWorkerWaiter", "event", "resolved_event")
require("workflows.handler:WorkflowHandler", "_handle_result_task_done")

_PAUSE_KEY = "arcaeon_pause"
_STRUCTURED_OUTPUT = "llama_index.core.program.function_program"

# These are the events that were sent inside `context(approver=...)`, with that approver, by `id()`.
_senders: BoundedDict[int, tuple[object, str]] = BoundedDict(10_000)


class _WorkflowRun(Invocation):
    host_run_id: str | None = None


class _DirectCall(ToolHook):
    via = VIA

    def describe(self) -> Call | None:
        return self.call_of(self.hooked.instance, None)

    def call_of(self, tool: Any, arguments: dict[str, Any] | None) -> Call | None:
        function = getattr(tool, "_real_fn", None)
        if self.is_inner_layer_of(tool) or getattr(function, "__module__", None) == _STRUCTURED_OUTPUT:
            return None
        if arguments is None:
            arguments = named_arguments(
                getattr(tool.metadata.fn_schema, "model_fields", ()), *self.hooked.given
            )
        preset = getattr(tool, "partial_params", None) or {}
        return self.new_call(
            tool.metadata.name,
            arguments,
            function=function,
            schema=tool.metadata.fn_schema,
            injected={name: value for name, value in preset.items() if arguments.get(name, value) is value},
        )

    def finish(self, call: Call, value: Any) -> Any:
        if value.is_error:
            call.fail(value.exception or value.content)
        else:
            call.succeed(value.content if value.raw_output is None else value.raw_output)
        return value

    def fail(self, call: Call, error: BaseException) -> None:
        if isinstance(error, WaitingForEvent):
            question = error.add.waiter_event
            call.pause(None if question is None else question.model_dump())
        else:
            call.fail(error)


class _SelectedCall(_DirectCall):
    """A call that `predict_and_call` makes for the model."""

    def describe(self) -> Call | None:
        return self.call_of(self.hooked["tool"], self.hooked["arguments"])

    def refuse(self, refusal: Exception) -> Any:
        text = str(refusal)
        name = self.hooked["tool"].metadata.name
        return ToolOutput(content=text, tool_name=name, raw_input={}, raw_output=text, is_error=True)


class _AgentCall(_SelectedCall):
    def describe(self) -> Call | None:
        return self.call_of(self.hooked["tool"], self.hooked["tool_input"])


async def _around_request(hooked: Intercepted) -> Any:
    event = hooked["ev"]
    invocation = _WorkflowRun.current(VIA)
    details: dict[str, Any] = {
        "pause_key": os.urandom(16).hex(),
        "host_run_id": invocation and invocation.host_run_id,
    }
    with ToolRequest(
        hooked.recorder, VIA, event.tool_name, event.tool_kwargs, event.tool_id, **details
    ) as request:
        request.resumes = _resumed_call(hooked, event)
        try:
            answer = await hooked.proceed()
        except WaitingForEvent:
            # The step runs again with this event, which is also saved with a serialised context.
            event[_PAUSE_KEY] = request.pause_key
            raise
        request.skip("unknown_tool", answer.tool_output.content)
    return answer


@never_raises
def _resumed_call(hooked: Intercepted, event: Any) -> PausedCall | None:
    """Record the answer that a tool was waiting for."""
    key = event.get(_PAUSE_KEY)
    if key is None:
        return None
    paused = hooked.recorder.find_pause(key)
    for waiter in StepWorkerStateContextVar.get().state.collected_waiters:
        answer = waiter.resolved_event
        if answer is not None and waiter.event.get(_PAUSE_KEY) == key:
            _, approver = _senders.get(id(answer)) or (None, None)
            response = answer.model_dump()
            verdict = plain_verdict(answer.get("response", response))
            hooked.recorder.decide(paused, verdict, response=response, approver=approver)
    return paused


@adapter.wrap("workflows.context.context:Context.send_event", "message")
def _note_sender(hooked: Intercepted) -> Any:
    if approver := current_scope().approver:
        _senders[id(hooked["message"])] = (hooked["message"], approver)
    return hooked.proceed()


async def _count_reply(hooked: Intercepted) -> Any:
    output = await hooked.proceed()
    _count(hooked.instance, output)
    return output


@never_raises
def _count(workflow: Any, output: Any) -> None:
    if invocation := Invocation.current(VIA):
        agent = workflow.agents[output.current_agent_name] if hasattr(workflow, "agents") else workflow
        raw = output.raw if isinstance(output.raw, dict) else {}
        usage = raw.get("usage") or raw.get("usage_metadata")
        invocation.count_usage(usage, getattr(agent.llm, "model", None), agent.llm.class_name())


@never_raises
def _restored_pause(hooked: Intercepted) -> PausedCall | None:
    """Return a call that was waiting for a person when the run's context was saved."""
    args, keywords = hooked.given
    for given in (*args, *keywords.values()):
        saved = getattr(given._face, "_init_snapshot", None) if isinstance(given, Context) else None
        if saved is None or not saved.is_running:
            continue
        for waiter in (each for step in saved.workers.values() for each in step.collected_waiters):
            if key := re.search(rf'"{_PAUSE_KEY}": ?"([0-9a-f]+)"', waiter.event):
                return hooked.recorder.find_pause(key[1])
    return None


def _around_run(hooked: Intercepted) -> Any:
    invocation = _WorkflowRun(hooked.recorder, VIA, hooked.instance, resumes=_restored_pause(hooked))
    with invocation.step():  # The workflow's tasks are made here, and copy the context.
        handler = hooked.proceed()
    invocation.host_run_id = handler.run_id
    handler._result_task.add_done_callback(partial(_end_run, invocation))
    return handler


def _end_run(invocation: Invocation, task: Task[Any]) -> None:
    invocation.end(CancelledError() if task.cancelled() else task.exception())


for _agent in ("BaseWorkflowAgent", "AgentWorkflow"):
    _owner = f"llama_index.core.agent.workflow:{_agent}"
    adapter.wrap(f"{_owner}.run")(_around_run)
    adapter.wrap(f"{_owner}.run_agent_step")(_count_reply)
    adapter.wrap(f"{_owner}.call_tool", "ev")(_around_request)
    adapter.wrap(f"{_owner}._call_tool", "tool", "tool_input")(_AgentCall.run_async)
adapter.wrap("llama_index.core.tools.calling:call_tool", "tool", "arguments")(_SelectedCall.run)
adapter.wrap("llama_index.core.tools.calling:acall_tool", "tool", "arguments")(_SelectedCall.run_async)
adapter.wrap("llama_index.core.tools:FunctionTool.call")(_DirectCall.run)
adapter.wrap("llama_index.core.tools:FunctionTool.acall")(_DirectCall.run_async)
