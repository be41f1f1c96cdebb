"""The LangChain tool calls that get callbacks: what each was asked, and how it really ended.

The callbacks do not say enough. They lack the tool's schema and its raw result, they report some failures as
an end and pauses as an error, and sometimes the last one never comes. But an inline handler runs a few frames
below `BaseTool.run`, so it can read the rest from that frame's variables. If a release has changed that
code, the handler warns, and records what it can.
"""

import asyncio
import gc
import inspect
import sys
from collections.abc import Container, Iterator, Mapping
from contextvars import ContextVar
from functools import cache
from traceback import walk_stack
from types import FrameType
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.callbacks.manager import BaseRunManager
from langchain_core.messages import ToolMessage
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import BaseTool

from arcaeon_instrument._internal.adapters.frameworks import LangChainTool
from arcaeon_instrument._internal.adapters.hooks import require_in_code
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.events import Outcome, Schema, outcome_of, schema_from

Variables = Mapping[str, Any]  # These are a frame's local variables. There are none if it was not found.
Description = dict[str, Any]  # These are keywords for `recorder.call`.
Found = tuple[FrameType | None, Variables]

_MOST_FRAMES = 10  # A callback runs at most this far below the frame that it looks for.
_RETRIEVER_SCHEMA = Schema(schema_from({"type": "object", "properties": {"query": {"type": "string"}}}).hash)
_CALLBACK_TYPES = (BaseCallbackManager, BaseRunManager, BaseCallbackHandler, type(None))


# Reading LangChain's frames


def _moved(needed: Mapping[str, tuple[str, ...]]) -> str | None:
    """Return what has moved, if one of these functions no longer has the variables that are read."""
    try:
        for function, names in needed.items():
            require_in_code(function, *names)
    except (ImportError, AttributeError) as error:
        return str(error)
    return None


_OF_A_TOOL = ("self", "tool_input", "tool_args", "run_manager", "content", "artifact", "status", "response")
MOVED_FRAMES = _moved(
    {
        **{
            f"langchain_core.tools:BaseTool.{name}": (*_OF_A_TOOL, "error_to_raise")
            for name in ("run", "arun")
        },
        **{f"langchain_core.retrievers:BaseRetriever.{name}": ("kwargs",) for name in ("invoke", "ainvoke")},
        "langchain_core.callbacks.manager:_ahandle_event_for_handler": (),
    }
)


@cache
def moved_graph_frames() -> str | None:
    """Check LangGraph's functions. Call this only from a running graph, so that it imports nothing."""
    return _moved(
        {f"langgraph.pregel.main:Pregel.{name}": ("self", "loop") for name in ("stream", "astream")}
    )


def _nearest_frame(functions: Container[str], module: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_MOST_FRAMES):
        if frame is None:
            break
        if frame.f_code.co_name in functions and frame.f_globals.get("__name__") == module:
            return frame
        frame = frame.f_back
    return None


def _if_starting(frame: FrameType | None) -> Found:
    variables = frame.f_locals if frame else {}
    # A frame with a run manager is past its own start callback. Code inside it has called ours by hand.
    return (frame, variables) if variables.get("run_manager") is None else (None, {})


def _starting_tool(*, input_is_enough: bool) -> Found:
    """Return the frame of `BaseTool.run` or `arun`, and variables that include `self` and `tool_input`."""
    frame = _nearest_frame(("run", "arun"), BaseTool.__module__)
    if frame and input_is_enough:
        # Its caller, `invoke`, has those two variables and few others, so it is much cheaper to read.
        caller = frame.f_back
        if caller and caller.f_globals is frame.f_globals:
            variables = caller.f_locals
            if "tool_input" in variables and "self" in variables:
                return frame, variables
    return _if_starting(frame)


def starting_graph() -> Found:
    """Return the frame of the compiled graph that is starting, if the starting chain is one."""
    return _if_starting(_nearest_frame(("stream", "astream"), "langgraph.pregel.main"))


def _gc_tracks_finished_frames() -> bool:
    """Return whether this interpreter gives a frame to the garbage collector only when its code is over."""

    def suspended() -> Iterator[FrameType]:
        yield sys._getframe()

    steps = suspended()
    frame = next(steps)
    tracked_while_suspended = gc.is_tracked(frame)
    next(steps, None)
    return gc.is_tracked(frame) and not tracked_while_suspended


_GC_TRACKS_FINISHED_FRAMES = _gc_tracks_finished_frames()


def _has_returned(frame: FrameType) -> bool:
    """Return whether a function or coroutine in any thread is over. If that cannot be known, say no."""
    return _GC_TRACKS_FINISHED_FRAMES and gc.is_tracked(frame)


def _is_on_this_stack(frame: FrameType) -> bool:
    running: FrameType | None = sys._getframe()
    while running and running is not frame:
        running = running.f_back
    return running is not None


# What a call was asked


def describe(
    name: str, arguments: Any, metadata: Mapping[str, Any] | None, request_id: object
) -> Description:
    return {
        "tool": name,
        "arguments": arguments,
        "via": "langchain",
        "tool_call_id": request_id,
        "metadata": metadata,
        "conversation": metadata.get("thread_id") if metadata else None,
    }


def describe_tool(serialized: Any, text: str, details: Variables) -> tuple[FrameType | None, Description]:
    """Return the frame and the description of a starting tool. `details` are the callback's keywords."""
    # Old releases pass no call id to the callback, so it has to be read from the frame of `run`.
    frame, variables = _starting_tool(input_is_enough="tool_call_id" in details)
    name = (serialized or {}).get("name") or details.get("name") or "tool"
    inputs = details.get("inputs")
    request_id = details.get("tool_call_id") or variables.get("tool_call_id")
    description = describe(name, text if inputs is None else inputs, details.get("metadata"), request_id)
    found = variables["self"] if "self" in variables else _tool_on_the_stack(name)
    if found is None and MOVED_FRAMES and isinstance(inputs, dict):
        description["schema"] = Schema(secret_names=frozenset(inputs))  # Any of them could be a `SecretStr`.
    elif found is not None:
        tool = description["function"] = LangChainTool(found)
        schema = description["schema"] = tool.schema
        if inputs is None and schema.first_parameter:
            description["arguments"] = {schema.first_parameter: text}  # The name may show that it is secret.
    given = variables.get("tool_input")
    if isinstance(given, dict) and inputs is not None and len(given) > len(inputs):
        removed = {
            key: value for key, value in given.items() if key not in inputs and value is not request_id
        }
        # LangChain also removes ordinary arguments that happen to have the names of its own.
        ordinary = {
            key: removed.pop(key) for key in ("callbacks", "run_manager") if _is_data(removed.get(key))
        }
        description["arguments"] = {**inputs, **ordinary}
        description["injected"] = removed
    return frame, description


def _tool_on_the_stack(name: str) -> Any:
    """Find a tool whose frame is not where it is expected. Its schema says which arguments are secret."""
    owners: Iterator[Any] = (frame.f_locals.get("self") for frame, _ in walk_stack(sys._getframe()))
    return next((each for each in owners if issubclass(type(each), BaseTool) and each.name == name), None)


def describe_retriever(_: Any, query: Any, details: Variables) -> tuple[FrameType | None, Description]:
    frame, variables = _if_starting(_nearest_frame(("invoke", "ainvoke"), BaseRetriever.__module__))
    arguments = {**variables.get("kwargs", {}), "query": query}
    arguments.pop("verbose", None)
    description = describe(details.get("name") or "retriever", arguments, details.get("metadata"), None)
    description["schema"] = _RETRIEVER_SCHEMA
    return frame, description


def _is_data(value: object) -> bool:
    first = value[0] if type(value) is list and value else value
    return not isinstance(first, _CALLBACK_TYPES)


# The calls that are under way

_running: dict[UUID, list["RunningTool"]] = {}  # A caller may give several calls the same run id.
_innermost: ContextVar["RunningTool | None"] = ContextVar("arcaeon_langchain_tool", default=None)


class RunningTool:
    """A tool or retriever between its callbacks. All handlers share it, so that it is one call."""

    __slots__ = ("call", "chain", "description", "frame", "is_over", "outer", "run_id", "task")

    def __init__(self, run_id: UUID, frame: FrameType | None, description: Description, chain: Any) -> None:
        self.run_id = run_id
        self.frame = frame
        self.description = description
        self.chain = chain  # The `Chain` that the tool runs in, if any.
        self.call: Call | None = None  # The first handler's call. Ending it ends those of the others too.
        self.outer: RunningTool | None = None
        self.task: asyncio.Task[Any] | None = None
        self.is_over = False

    def has_started(self, call: Call, *, awaited: bool) -> None:
        """Wait for the end callback of `call`, which the first handler has started."""
        self.call = call
        self.outer = _innermost_running()
        _innermost.set(self)
        _running.setdefault(self.run_id, []).append(self)
        if awaited:
            self.task = _current_task()
            if self.task:
                self.task.add_done_callback(self._on_task_done)

    def returned(self, output: Any) -> None:
        holder = self.description.get("function")
        if not (holder and _output_says_all(output, holder.tool)):
            self.end(_outcome_of_output(output, self._variables()))
        elif type(output) in (str, dict):  # These hold no message, command or generator that says more.
            self.end(Outcome("ok", output))
        else:
            self.end(_outcome_of_output(output, {}))

    def raised(self, error: BaseException) -> None:
        self.end(_corrected(outcome_of(error), self._variables()))

    def end(self, outcome: Outcome) -> None:
        call = self.call
        self.forget()
        if call:
            call.end(outcome)

    def end_if_abandoned(self, cause: BaseException | None = None) -> None:
        """End the call if its frame has returned without a last callback.

        That happens when LangChain is cancelled between two handlers, or when another handler raises.
        """
        frame = self.frame
        if not (frame and _has_returned(frame)):
            return
        variables = frame.f_locals
        error = variables.get("error_to_raise")
        if isinstance(error, BaseException):
            outcome = _corrected(outcome_of(error), variables)
        elif "response" in variables or "result" in variables:
            outcome = _outcome_of_output(variables.get("content", variables.get("result")), variables)
        elif variables and "run_manager" not in variables:
            outcome = Outcome("not_run", reason="stopped")
        elif cause:
            outcome = outcome_of(cause)
        else:
            outcome = Outcome("cancelled" if self.task else "error")
        self.end(outcome)

    def forget(self) -> None:
        siblings = _running.get(self.run_id, [])
        if self in siblings:
            siblings.remove(self)
            if not siblings:
                _running.pop(self.run_id, None)
        if self.task and self.task is _current_task():  # Only the task's own thread may change its callbacks.
            self.task.remove_done_callback(self._on_task_done)
        self.is_over = True
        # A context variable may keep this object for long, so it lets go of the call's values.
        self.frame = self.task = self.chain = self.call = None
        self.description = {}

    def _variables(self) -> Variables:
        return self.frame.f_locals if self.frame else {}

    def _on_task_done(self, _: object) -> None:
        self.end_if_abandoned()


def already_started(run_id: UUID, frame: FrameType | None) -> RunningTool | None:
    """Return the tool that is starting, if another handler has already seen it start."""
    tool = _innermost_running()
    if tool is None:
        return None
    if tool.run_id is run_id and tool.frame is frame:
        return tool
    tool.end_if_abandoned()  # Otherwise the new call would be recorded as its child.
    return None


def chain_of_tool(run_id: UUID | None) -> Any:
    """Return the `Chain` in which a tool is running, through any tools that only call each other."""
    tool = next(reversed(_running.get(run_id, [])), None) if run_id else None
    while tool and tool.chain is None:
        tool = tool.outer
    return tool.chain if tool else None


def ending_tool(run_id: UUID) -> RunningTool | None:
    """Return the tool whose last callback this is, or None if another handler has already ended it."""
    candidates = _running.get(run_id)
    if not candidates:
        return None
    here = _innermost.get()
    if len(candidates) == 1 and not (here and here.is_over):
        return candidates[0]
    for candidate in candidates[::-1]:
        if candidate is here or (candidate.frame and _is_on_this_stack(candidate.frame)):
            return candidate
    return next((candidate for candidate in candidates if candidate.frame is None), None)


def _innermost_running() -> RunningTool | None:
    tool = _innermost.get()
    while tool and tool.is_over:
        tool = tool.outer
    return tool


def _current_task() -> "asyncio.Task[Any] | None":
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


# How a call ended


def _output_says_all(output: Any, tool: Any) -> bool:
    """Return whether the output is the tool's own result, so that the frame need not be read."""
    return not (
        type(output) is ToolMessage
        or tool.handle_tool_error
        or tool.handle_validation_error
        or tool.response_format != "content"
    )


def _outcome_of_output(output: Any, variables: Variables) -> Outcome:
    content = variables.get("content", output)  # This is the result before LangChain turned it into text.
    if variables.get("status") == "error":
        return _corrected(Outcome("error", error=content), variables)
    if isinstance(content, ToolMessage):
        return outcome_of_message(content)
    if output is not content and (inspect.isgenerator(content) or inspect.isasyncgen(content)):
        return Outcome("not_run", reason="never_iterated")  # The model got only the generator's repr.
    first = content[0] if type(content) is list and content else content
    if is_command(first) or type(first) is ToolMessage:
        for message in tool_messages(content):
            if message.status == "error":
                return Outcome("error", result=content, error=message.content)
    return Outcome("ok", result=content, artifact=variables.get("artifact"))


def _corrected(outcome: Outcome, variables: Variables) -> Outcome:
    """Turn an error into `not_run` if it came from validation, which sets `tool_args` when it succeeds."""
    is_invalid = "tool_input" in variables and "tool_args" not in variables and not MOVED_FRAMES
    if outcome.status == "error" and is_invalid:
        return Outcome("not_run", error=outcome.error, reason="invalid_arguments")
    return outcome


def outcome_of_message(message: ToolMessage) -> Outcome:
    if message.status == "error":
        return Outcome("error", error=message.content, artifact=message.artifact)
    return Outcome("ok", result=message.content, artifact=message.artifact)


def is_command(value: object) -> bool:
    """Return whether `value` is a LangGraph `Command`. LangGraph need not be installed."""
    return type(value).__name__ == "Command" and hasattr(value, "update")


def tool_messages(value: Any, depth: int = 4) -> Iterator[ToolMessage]:
    """Yield the tool messages in a state update, in a `Command`, or in a list of either."""
    if isinstance(value, ToolMessage):
        yield value
    elif isinstance(value, dict) and value.get("role") == "tool" and "tool_call_id" in value:
        status = "error" if value.get("status") == "error" else "success"
        yield ToolMessage(value.get("content", ""), tool_call_id=value["tool_call_id"], status=status)
    elif is_command(value):
        yield from tool_messages(value.update, depth)
    elif depth:
        for part in parts_of(value):
            yield from tool_messages(part, depth - 1)


def parts_of(state: Any) -> list[Any]:
    """Return the members of a graph's state, which may be a mapping, a sequence, a dataclass or a model."""
    if isinstance(state, dict):
        return list(state.values())
    if isinstance(state, list | tuple):
        return list(state)
    has_fields = hasattr(type(state), "__dataclass_fields__") or hasattr(type(state), "model_fields")
    if has_fields and not hasattr(state, "content"):  # A message is a model too, but it is not a state.
        return list(getattr(state, "__dict__", {}).values())
    return []
