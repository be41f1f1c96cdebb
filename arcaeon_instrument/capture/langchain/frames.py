"""What LangChain knows but does not pass to a callback. An inline handler finds it a few frames up.

Everything here may come back empty. The call is then recorded from the callback's arguments alone.
"""

import asyncio
import inspect
import sys
from collections.abc import Container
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


def starting_tool() -> tuple[FrameType | None, dict[str, Any]]:
    """The frame of `BaseTool.run` or `arun`, and its variables."""
    return _starting(_nearest(("run", "arun"), BaseTool.__module__))


def starting_retriever() -> tuple[FrameType | None, dict[str, Any]]:
    return _starting(_nearest(("invoke", "ainvoke"), BaseRetriever.__module__))


def starting_graph() -> Any:
    """The compiled graph, if the chain that is starting is one."""
    frame = _nearest(("stream", "astream"), "langgraph.pregel.main")
    return _starting(frame)[1].get("self")


def has_returned(frame: FrameType, task: "asyncio.Task[Any] | None") -> bool:
    """False if unsure. If it has, its variables may be gone afterwards."""
    if frame.f_code.co_flags & inspect.CO_COROUTINE:
        return task is not None and _has_left(task, frame)
    try:
        frame.clear()
    except RuntimeError:
        return False
    return True


def _has_left(task: "asyncio.Task[Any]", frame: FrameType) -> bool:
    if task is current_task():
        return not is_on_this_stack(frame)
    awaited: Any = task.get_coro()
    while inspect.iscoroutine(awaited):
        if awaited.cr_frame is frame:
            return False
        awaited = awaited.cr_await
    return task.done() or type(awaited).__name__ == "FutureIter"  # else the trail is lost, not ended


def current_task() -> "asyncio.Task[Any] | None":
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


def is_on_this_stack(frame: FrameType) -> bool:
    running: FrameType | None = sys._getframe()
    while running and running is not frame:
        running = running.f_back
    return running is not None
