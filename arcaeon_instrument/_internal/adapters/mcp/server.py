"""What the proxy knows of a server beyond one session: its tools, its tasks, and the calls that it paused."""

import re
import time
from collections.abc import Hashable
from functools import lru_cache

import msgspec

from arcaeon_instrument._internal.adapters.mcp.messages import (
    MAX_FRAME_BYTES,
    Message,
    members,
    outcome_of_task,
)
from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.events import Outcome, Schema, schema_from
from arcaeon_instrument._internal.recording.notes import PausedCall, forget_pauses, load_pauses, save_pauses
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.recording.rows import row_label
from arcaeon_instrument._internal.recording.scope import EMPTY, Scope

MOST_WAITING = 100_000
ERROR_FETCH_SECONDS = 60  # A client has this long to fetch the error of a task that it saw fail.

_LONGEST_TOOL_NAME = 128
_looks_like_a_tool_name = lru_cache(maxsize=256)(re.compile(r"[\w./:-]+", re.ASCII).fullmatch)


class RecordingOptions(msgspec.Struct, kw_only=True):
    """These say how the calls to one server are recorded."""

    address: str  # This is the server's command or URL. It tells servers' tasks apart, and is never stored.
    label: str | None = None
    conversation: str | None = None
    max_frame: int = MAX_FRAME_BYTES  # A call in a longer frame is recorded without its values.
    is_remote: bool = False  # Other proxies may stand before the same server.


class ServerState:
    """This is one server, as the clients with one namespace and principal see it."""

    def __init__(self, recorder: Recorder, options: RecordingOptions, scope: Scope = EMPTY) -> None:
        self.recorder = recorder
        self.options = options
        self.scope = scope
        self.tools = ToolList()
        self.tasks = Tasks(recorder, options, scope)
        self.pauses = Pauses()
        # These are the calls that wait for a person, by session and by the id of the server's question.
        self.questions: BoundedDict[Hashable, PausedCall] = BoundedDict(MOST_WAITING)


class ToolList:
    """This holds what replies to `tools/list` have said."""

    def __init__(self) -> None:
        self.schemas: BoundedDict[str, Schema] = BoundedDict(MOST_WAITING)
        self._is_whole = False
        self._next_cursor: object = None

    def has(self, name: object) -> bool:
        if type(name) is not str:
            return False
        if name in self.schemas:
            return True
        if self._is_whole:
            return False
        # The client may know tools that the proxy has not seen, and then only the name's form is left.
        return len(name) <= _LONGEST_TOOL_NAME and bool(_looks_like_a_tool_name(name))

    def add_page(self, cursor: object, result: Message) -> None:
        tools = result.get("tools")
        if type(tools) is not list:
            return
        for tool in map(members, tools):
            self.schemas[str(tool.get("name"))] = schema_from(tool.get("inputSchema"))
        if cursor is None or cursor == self._next_cursor:  # No page before this one was skipped.
            self._next_cursor = result.get("nextCursor")
            self._is_whole = self._next_cursor is None

    def note_change(self) -> None:
        self._is_whole = False
        self._next_cursor = None


class Pauses:
    """These are the calls that were answered with `input_required`, until their clients repeat them.

    A repeated call has the same tool and the state that the server gave. Servers may give many calls the same
    state or none, so the arguments and the subject decide between those.
    """

    def __init__(self) -> None:
        self._by_state: BoundedDict[int, BoundedDict[int, PausedCall]] = BoundedDict(MOST_WAITING)

    def add(self, tool: str, state: object, params: Message, paused: PausedCall) -> None:
        key = hash((tool, str(state)))  # The state may be large.
        alike = self._by_state.get(key) or BoundedDict(MOST_WAITING)
        alike[_fingerprint(params)] = paused
        self._by_state[key] = alike

    def take(self, tool: str, params: Message) -> PausedCall | None:
        state = params.get("requestState")
        key = hash((tool, str(state)))
        alike: dict[int, PausedCall] = self._by_state.get(key) or {}
        paused = alike.pop(_fingerprint(params), None)
        if paused is None and state is not None and len(alike) == 1:
            paused = alike.pop(next(iter(alike), 0), None)
        if not alike:
            self._by_state.pop(key, None)
        return paused


def _fingerprint(params: Message) -> int:
    return hash((str(params.get("arguments")), str(members(params.get("_meta")).get("arcaeon.subject"))))


class _SavedTask(PausedCall, kw_only=True):
    tool: str | None  # This is None if the name is made up, since a note holds no content.
    began_ns: int


class Tasks:
    """These are the calls that the server runs as tasks.

    A task may outlive the proxy. So each also has a note in the store, with which a later proxy can end it.
    """

    def __init__(self, recorder: Recorder, options: RecordingOptions, scope: Scope) -> None:
        self._recorder = recorder
        self._scope = scope
        self._is_remote = options.is_remote
        self._prefix = (
            f"task\n{scope.namespace or recorder.namespace}\n{scope.principal}\n{options.address}\n"
        )
        self._running: BoundedDict[str, tuple[Call, bool]] = BoundedDict(MOST_WAITING)  # True means saved.
        self.failed: dict[str, tuple[Call, Outcome, float]] = {}  # The number is the time of the failure.

    def __bool__(self) -> bool:
        return bool(self._running)

    def add(self, task_id: str, call: Call) -> None:
        request = call.request
        saved = _SavedTask(
            **msgspec.structs.asdict(call.reference()),
            tool=row_label(request.tool) if request.tool_exists else None,
            began_ns=call.execution.began_ns,
        )
        save_pauses(self._recorder.internal, self._prefix + task_id, [saved])
        self._running[task_id] = (call, self._load(task_id) is not None)

    def reference(self, task_id: str) -> PausedCall | None:
        """Return a running task's call, in the form that a decision needs."""
        if running := self._running.get(task_id):
            return running[0].reference()
        return self._load(task_id)

    def update(self, task: Message) -> None:
        """Take note of a task's state, as a reply or a notification gives it."""
        task_id = str(task.get("taskId"))
        outcome = outcome_of_task(task)
        if outcome is None:
            return
        if outcome.status != "error" or "result" in task or "error" in task:
            self.end(task_id, outcome)
        elif task_id not in self.failed and (call := self._take(task_id, outcome)):
            # In revision 2025-11-25, only `tasks/result` gives the error itself.
            self.failed[task_id] = (call, outcome, time.monotonic())

    def end(self, task_id: str, outcome: Outcome) -> None:
        if failed := self.failed.pop(task_id, None):
            call, first_outcome, _ = failed
            outcome.duration_ns = first_outcome.duration_ns
        elif running := self._take(task_id, outcome):
            call = running
        else:
            return
        call.end(outcome)
        forget_pauses(self._recorder.internal, self._prefix + task_id)

    def end_failed(self, older_than_seconds: float = 0) -> None:
        """End the failed tasks whose error has not been fetched, with what their status said."""
        for task_id, (_, outcome, since) in list(self.failed.items()):
            if time.monotonic() - since < older_than_seconds:
                return
            self.end(task_id, outcome)

    def _take(self, task_id: str, outcome: Outcome) -> Call | None:
        """Return the call of a task that is over, unless it has been ended. Give `outcome` its duration."""
        if running := self._running.pop(task_id, None):
            call, was_saved = running
            if self._is_remote and was_saved and not self._load(task_id):
                return None  # Another proxy has ended it.
            began_ns = call.execution.began_ns
        elif saved := self._load(task_id):
            call = self._recorder.call(
                saved.tool or "", via="proxy", tool_exists=bool(saved.tool), remote=True, resumes=saved
            )
            call.request.scope = self._scope
            call.reopen(saved.call)
            began_ns = saved.began_ns
        else:
            return None
        outcome.duration_ns = max(1, time.time_ns() - began_ns)
        return call

    def _load(self, task_id: str) -> _SavedTask | None:
        return next(iter(load_pauses(self._recorder.internal, self._prefix + task_id, _SavedTask)), None)
