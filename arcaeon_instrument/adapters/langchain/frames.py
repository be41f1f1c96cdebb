"""What LangChain knows but does not pass to a callback. An inline handler finds it a few frames up.

Everything here may come back empty. The call is then recorded from the callback's arguments alone.
"""

import gc
import sys
from collections.abc import Container, Iterator
from types import FrameType
from typing import Any

from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import BaseTool

_DEPTH = 9


def _nearest(functions: Container[str], module: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe(3)
    for _ in range(_DEPTH):
        if frame is None:
            break
        if frame.f_code.co_name in functions and frame.f_globals.get("__name__") == module:
            return frame
        frame = frame.f_back
    return None


def _starting(frame: FrameType | None) -> tuple[FrameType | None, dict[str, Any]]:
    variables = frame.f_locals if frame else {}
    # With a run manager it is past its own callback: someone called ours by hand from inside it.
    return (frame, variables) if variables.get("run_manager") is None else (None, {})


def starting_tool(*, input_is_enough: bool) -> tuple[FrameType | None, dict[str, Any]]:
    """The frame of `BaseTool.run` or `arun`, and its variables, or at least its `self` and `tool_input`."""
    frame = _nearest(("run", "arun"), BaseTool.__module__)
    # Its caller, `invoke`, has those two and few others, so it is much cheaper to read.
    caller = frame.f_back if frame and input_is_enough else None
    if (
        frame
        and caller
        and caller.f_globals is frame.f_globals
        and "tool_input" in (variables := caller.f_locals)
    ):
        return frame, variables
    return _starting(frame)


def starting_retriever() -> tuple[FrameType | None, dict[str, Any]]:
    return _starting(_nearest(("invoke", "ainvoke"), BaseRetriever.__module__))


def starting_graph() -> tuple[FrameType | None, dict[str, Any]]:
    """If the chain that is starting is a compiled graph."""
    return _starting(_nearest(("stream", "astream"), "langgraph.pregel.main"))


def has_returned(frame: FrameType) -> bool:
    """For a function or a coroutine, in any thread. False if this interpreter gives no way to tell."""
    return _TRACKED_ONCE_OVER and gc.is_tracked(frame)


def _is_tracked_once_over() -> bool:
    """CPython hands a frame to its garbage collector only when the code in it is over."""

    def suspended() -> Iterator[FrameType]:
        yield sys._getframe()

    steps = suspended()
    frame = next(steps)
    while_suspended = gc.is_tracked(frame)
    next(steps, None)
    return gc.is_tracked(frame) and not while_suspended


_TRACKED_ONCE_OVER = _is_tracked_once_over()


def is_on_this_stack(frame: FrameType) -> bool:
    running: FrameType | None = sys._getframe()
    while running and running is not frame:
        running = running.f_back
    return running is not None
