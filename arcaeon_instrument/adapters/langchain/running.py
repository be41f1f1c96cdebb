"""The LangChain tool calls that are under way. Every handler shares them, so that each is one call."""

import asyncio
from types import FrameType
from typing import Any
from uuid import UUID

from arcaeon_instrument.adapters.langchain import frames, outcomes
from arcaeon_instrument.adapters.starts import start_execution
from arcaeon_instrument.recording.events import Outcome, Request, outcome_of
from arcaeon_instrument.recording.execution import Execution, current_execution, enclosing

_running: dict[UUID, list["RunningTool"]] = {}  # callers may give several calls one run id


class RunningTool:
    __slots__ = ("execution", "frame", "origin", "run_id", "task")

    def __init__(self, run_id: UUID, frame: FrameType | None, execution: Execution, *, awaited: bool) -> None:
        self.run_id = run_id
        self.frame = frame
        self.origin: Any = None  # its chain, and the id of the model's request
        self.execution = execution
        self.task = _current_task() if awaited else None
        if self.task:
            self.task.add_done_callback(self._task_done)
        execution.owner = self
        _running.setdefault(run_id, []).append(self)

    @property
    def variables(self) -> dict[str, Any]:
        return self.frame.f_locals if self.frame else {}

    def end(self, outcome: Outcome) -> None:
        self.forget()
        if self.execution.owner is self:  # else a decorated generator has taken it over
            self.execution.end(outcome)

    def forget(self) -> None:
        siblings = _running.get(self.run_id, [])
        if self in siblings:
            siblings.remove(self)
            if not siblings:
                _running.pop(self.run_id, None)
        if self.task and self.task is _current_task():  # from elsewhere it is not safe to
            self.task.remove_done_callback(self._task_done)
        self.frame = self.task = self.origin = None

    def end_if_abandoned(self, cause: BaseException | None = None) -> None:
        """LangChain sends no last callback if it is cancelled between handlers, or another handler raises."""
        if (frame := self.frame) and frames.has_returned(frame):
            likely = outcome_of(cause) if cause else Outcome("cancelled" if self.task else "error")
            self.end(outcomes.vanished(frame.f_locals, likely))

    def _task_done(self, _: object) -> None:
        self.end_if_abandoned()


def start_tool(run_id: UUID, frame: FrameType | None, request: Request, *, awaited: bool) -> RunningTool:
    """The call that is starting, which another handler or a span may have seen first."""
    parent = enclosing()
    if parent and isinstance(outer := parent.owner, RunningTool):
        if outer.run_id is run_id and outer.frame is frame:
            return outer
        outer.end_if_abandoned()
        parent = enclosing()
    if parent and parent.via == "otel" and parent.owner is None and parent.tool == request.tool:
        execution = parent
        execution.arguments = request.arguments
    else:
        execution = start_execution(request, parent)
    current_execution.set(execution)
    return RunningTool(run_id, frame, execution, awaited=awaited)


def ending_tool(run_id: UUID) -> RunningTool | None:
    """None if another handler has ended it."""
    candidates = _running.get(run_id)
    if not candidates:
        return None
    here = current_execution.get()
    if len(candidates) == 1 and (here is candidates[0].execution or not (here and here.ended_ns)):
        return candidates[0]
    for candidate in candidates[::-1]:
        if candidate.execution is here or (candidate.frame and frames.is_on_this_stack(candidate.frame)):
            return candidate
    return next((candidate for candidate in candidates if candidate.frame is None), None)


def _current_task() -> "asyncio.Task[Any] | None":
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None
