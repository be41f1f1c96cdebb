"""The adapter for LlamaIndex: its agents, `predict_and_call`, and direct calls of any tool.

LlamaIndex has no hook that can stop a tool, since it ignores the errors of its span handlers.
"""

import os
import re
import weakref
from asyncio import CancelledError, Task
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from inspect import getattr_static, iscoroutinefunction, isfunction
from typing import Any, NamedTuple

from llama_index.core.tools import AsyncBaseTool, BaseTool, FunctionTool, ToolOutput
from llama_index.core.tools.types import BaseToolAsyncAdapter
from workflows import Context
from workflows.runtime.types.results import StepWorkerStateContextVar, WaitingForEvent

from arcaeon_instrument._internal.adapters import replies
from arcaeon_instrument._internal.adapters.hooks import Adapter, Intercepted, never_raises, require
from arcaeon_instrument._internal.adapters.invocations import (
    Invocation,
    ToolRequest,
    plain_verdict,
    set_variables,
)
from arcaeon_instrument._internal.adapters.wrapping import ToolHook, named_arguments
from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.recording.blocks import ROOT, current_scope, reset_block, set_block
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.execution import enclosing
from arcaeon_instrument._internal.recording.notes import PausedCall
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.recording.workers import carried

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


class _Layers(NamedTuple):
    """The functions through which one execution of a tool has passed so far.

    An agent calls `acall`, which may call `call`, which may call that of its base class. All of this is one
    call. If a function is reached again, then the tool has called itself, and that is a new call.
    """

    tool: object
    call: Call
    functions: tuple[object, ...]


_layers: ContextVar[_Layers | None] = ContextVar("arcaeon_llama_index_layers", default=None)
carried.append(_layers)
_wrapped_classes: weakref.WeakSet[type] = weakref.WeakSet()


class _DirectCall(ToolHook):
    via = VIA
    _passed: _Layers | None = None

    @classmethod
    def run(cls, hooked: Intercepted) -> Any:
        def work() -> Any:
            with hook._passing():
                return hooked.proceed()

        hook = cls(hooked, work)
        return hook.execute()

    @classmethod
    async def run_async(cls, hooked: Intercepted) -> Any:
        async def work() -> Any:
            with hook._passing():
                return await hooked.proceed()

        hook = cls(hooked, work)
        return await hook.execute_async()

    @contextmanager
    def _passing(self) -> Iterator[None]:
        # Below the methods of `FunctionTool` is the user's function, so any call from there is a new one.
        is_last = self.hooked.original.__module__ == FunctionTool.__module__
        earlier = set_variables({_layers: None if is_last else self._passed})
        try:
            yield
        finally:
            set_variables(earlier)

    def describe(self) -> Call | None:
        return self.call_of(self.hooked.instance, None)

    def call_of(self, tool: Any, arguments: dict[str, Any] | None) -> Call | None:
        tool = tool.base_tool if isinstance(tool, BaseToolAsyncAdapter) else tool
        method = getattr(self.hooked.original, "__func__", self.hooked.original)
        outer = _layers.get()
        is_inside = outer and outer.tool is tool and outer.call.execution is enclosing()
        if outer and is_inside and arguments is None and method not in outer.functions:
            outer.call.execution.functions += (method,)  # It may have `@record_tool`.
            self._passed = outer._replace(functions=(*outer.functions, method))
            return None
        function = getattr(tool, "_real_fn", method)
        if getattr(function, "__module__", None) == _STRUCTURED_OUTPUT:
            return None
        if arguments is None:
            arguments = named_arguments(
                getattr(tool.metadata.fn_schema, "model_fields", ()), *self.hooked.given
            )
        preset = getattr(tool, "partial_params", None) or {}
        call = self.new_call(
            tool.metadata.name or type(tool).__name__,
            arguments,
            function=function,
            schema=tool.metadata.fn_schema,
            injected={name: value for name, value in preset.items() if arguments.get(name, value) is value},
        )
        self._passed = _Layers(tool, call, (method,))
        return call

    def finish(self, call: Call, value: Any) -> Any:
        if not isinstance(value, ToolOutput):
            call.succeed(value)
        elif value.is_error:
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
    scope = current_scope()
    if scope.approver:
        _senders[id(hooked["message"])] = (hooked["message"], scope.approver)
    if not scope.approver or any(scope._replace(approver=None)):
        return hooked.proceed()
    # The event goes into the workflow's queue. It is an answer, and must not count as another request's work.
    token = set_block(ROOT)
    try:
        return hooked.proceed()
    finally:
        reset_block(token)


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


# Each class of tool has its own methods, so each is wrapped, whether it exists already or is defined later.


def _wrap_class(kind: type) -> None:
    if kind in _wrapped_classes:
        return
    _wrapped_classes.add(kind)
    for name in ("__call__", "call", "acall"):
        owner = next((base for base in kind.__mro__ if name in vars(base)), BaseTool)
        # These only pass a call on, and `FunctionTool.__call__` adds the preset arguments as it does.
        if owner in (BaseTool, AsyncBaseTool, BaseToolAsyncAdapter) or (owner, name) == (
            FunctionTool,
            "__call__",
        ):
            continue
        is_wrapped_in_base = owner is not kind and issubclass(owner, BaseTool)
        if not is_wrapped_in_base and isfunction(method := getattr_static(kind, name)):
            is_async = name == "acall" or iscoroutinefunction(method)
            adapter.wrap_attribute(kind, name, _DirectCall.run_async if is_async else _DirectCall.run)


@adapter.wrap("llama_index.core.tools:BaseTool.__init_subclass__")
def _on_new_class(hooked: Intercepted) -> None:
    hooked.proceed()
    never_raises(_wrap_class)(hooked.instance)


@adapter.on_switch
def _wrap_existing_classes(recorder: Recorder | None) -> None:
    kinds: list[type] = [BaseTool] if recorder else []
    for kind in kinds:
        never_raises(_wrap_class)(kind)
        kinds += kind.__subclasses__()
