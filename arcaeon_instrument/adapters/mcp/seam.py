"""Pairing a client's calls with its server's replies, and recording both."""

import re
import threading
from collections import OrderedDict
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import msgspec

from arcaeon_instrument.adapters.mcp import frames, results
from arcaeon_instrument.adapters.mcp.frames import Ambiguous, Message
from arcaeon_instrument.adapters.mcp.results import members
from arcaeon_instrument.adapters.schemas import Schema, schema_from
from arcaeon_instrument.errors import DeniedError, RecordingError
from arcaeon_instrument.recording.events import ABSENT, Outcome, Request
from arcaeon_instrument.recording.execution import Execution
from arcaeon_instrument.recording.recorder import Recorder
from arcaeon_instrument.recording.runs import innermost_run
from arcaeon_instrument.recording.scope import ATTRIBUTE_KEYS, Scope, scope_in

MOST_WAITING = 100_000
PARSE_ERROR, NOT_FORWARDED = -32700, -32603

_TRACEPARENT = re.compile("[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-.*")
_LONGEST_TOOL_NAME = 128
_looks_like_a_tool = lru_cache(maxsize=256)(re.compile(r"[\w./:-]+", re.ASCII).fullmatch)


class _Asked(msgspec.Struct, eq=False):
    method: str
    execution: Execution | None
    task: str = ""
    shares_its_id: bool = False  # with another call, so a reply could be either's


class Seam:
    """One thread shows it the client's frames, and another the server's."""

    def __init__(
        self, recorder: Recorder, *, server: str | None, session: str | None, max_frame: int
    ) -> None:
        self._recorder, self._session, self._max_frame = recorder, session, max_frame
        self._notes = {"server": server} if server else {}
        self._lock = threading.Lock()
        self._waiting: OrderedDict[Hashable, list[_Asked]] = OrderedDict()  # clients may repeat an id
        self._tasks: OrderedDict[Any, Execution] = OrderedDict()
        self._paused: OrderedDict[Any, str] = OrderedDict()
        self._cancelled: OrderedDict[Hashable, None] = OrderedDict()
        self._schemas: dict[Any, Schema] = {}

    def from_client(self, frame: bytes) -> bytes | None:
        """None once the frame may go on. Otherwise it must not, and this is the client's answer."""
        try:
            messages = frames.requests_in(frame)
        except Ambiguous as error:
            return self.refuse(frames.id_in(frame, frame), str(error), PARSE_ERROR)
        taken: list[tuple[Message, Execution | None]] = []
        try:
            for message in messages:
                if message.get("method") == "tools/call":
                    taken.append((message, self._start(message, len(frame))))
                elif "method" in message:
                    taken.append((message, None))
        except (DeniedError, RecordingError) as error:
            for _, execution in taken:
                if execution:
                    execution.end(Outcome("not_run", reason="stopped"))
            return _stopped(frame, messages, error)
        for message, execution in taken:
            if execution:
                self._expect(message, _Asked("tools/call", execution))
            else:
                self._follow(message)
        return None

    def refuse(self, request_id: Any, why: str, code: int = NOT_FORWARDED) -> bytes:
        return frames.error_frame(
            [request_id], code, f"This was not forwarded, as it cannot be recorded: {why}"
        )

    def from_server(self, frame: bytes) -> None:
        if not (self._waiting or self._tasks):
            return
        if not (replies := frames.replies_in(frame)) and frame.startswith(b"{") and b'"jsonrpc"' in frame:
            self.unreadable_reply(frames.id_in(frame, frame))
        for reply in replies:
            if "method" in reply:
                if reply["method"] in ("notifications/tasks/status", "notifications/tasks"):
                    self._task_news(members(reply.get("params")))
            elif ("result" in reply or "error" in reply) and (asked := self._answered(reply)):
                self._take(asked, reply, len(frame))

    def unreadable_reply(self, request_id: Any) -> None:
        """Whether the call succeeded is not known, so it stays unfinished."""
        if request_id is not None:
            self._answered({"id": request_id})

    def end_all(self, outcome: Outcome) -> None:
        """The server has gone. A task may outlive it, so those stay unfinished."""
        with self._lock:
            waiting, self._waiting = self._waiting, OrderedDict()
        for asked in (asked for each in waiting.values() for asked in each):
            if asked.execution:
                asked.execution.end(outcome)

    def _start(self, message: Message, size: int) -> Execution:
        params = members(message.get("params"))
        name, arguments = params.get("name"), params.get("arguments")
        request = Request(str(name), "proxy", {} if arguments is None else arguments)
        request.conversation, request.notes = self._session, self._notes
        if type(name) is not str:
            request.tool_exists = False
        elif schema := self._schemas.get(name):
            request.schema_hash, request.secret_names = schema.hash, schema.secret_names
        # A client may have cached the list of tools, so without one a name is judged by its looks.
        elif self._schemas or len(name) > _LONGEST_TOOL_NAME or not _looks_like_a_tool(name):
            request.tool_exists = False
        if type(meta := params.get("_meta")) is dict:
            request.scope = Scope(scope_in(meta, ATTRIBUTE_KEYS).subject)  # the agent does not say who it is
            if traced := _TRACEPARENT.fullmatch(str(meta.get("traceparent"))):
                request.trace_id, request.span_id = int(traced[1], 16), int(traced[2], 16)
        if size > self._max_frame:
            request.arguments, request.notes = ABSENT, {**self._notes, "absent": {"arguments": "too_large"}}
        if "inputResponses" in params or "requestState" in params:
            request.resumes = self._paused.pop(hash((request.tool, str(params.get("requestState")))), None)
            request.notes = {**(request.notes or {}), "responses": params.get("inputResponses")}
        execution = Execution(request.tool, "proxy", None)
        execution.run = innermost_run()
        if record := self._recorder.before(execution, request):
            record.admit()
        return execution

    def _follow(self, message: Message) -> None:
        """Any request or notification but a call."""
        method, params = str(message["method"]), members(message.get("params"))
        if method == "notifications/cancelled":
            asked = self._answered({"id": params.get("requestId")})
            if asked:
                self._cancelled[_key(params.get("requestId"))] = None
                _trim(self._cancelled)
            if asked and asked.execution:
                asked.execution.end(Outcome("cancelled", error=params.get("reason", ABSENT)))
        else:
            self._expect(message, _Asked(method, None, str(params.get("taskId"))))

    def _expect(self, message: Message, asked: _Asked) -> None:
        if "id" in message:
            with self._lock:
                key = _key(message["id"])
                asked.shares_its_id = key in self._cancelled  # a cancelled call may still be answered
                self._waiting.setdefault(key, []).append(asked)
                _trim(self._waiting)

    def _answered(self, reply: Message) -> _Asked | None:
        with self._lock:
            key = _key(request_id := reply.get("id"))
            if key not in self._waiting:  # some servers send "7" back as 7
                key = _key(str(request_id))
            if not (waiting := self._waiting.get(key)):
                return None
            if len(waiting) > 1:
                waiting.remove(asked := _likeliest(waiting, reply))
                return asked
            del self._waiting[key]
            return waiting[0]

    def _take(self, asked: _Asked, reply: Message, size: int) -> None:
        result = members(reply.get("result"))
        if (execution := asked.execution or self._learn(asked, result)) is None:
            return
        if task := results.task_in(reply):
            self._tasks[task] = execution
            _trim(self._tasks)
            return
        outcome = results.outcome_of_reply(reply)
        if outcome.status == "paused":
            self._paused[hash((execution.tool, str(result.get("requestState"))))] = execution.id
            _trim(self._paused)
        if size > self._max_frame:
            outcome = Outcome(outcome.status, notes={"absent": {"result": "too_large"}})
        if asked.shares_its_id:
            outcome.reason = "shared_id"
        execution.end(outcome)

    def _learn(self, asked: _Asked, result: Message) -> Execution | None:
        """From the reply to anything but a call. Gives the call whose result it fetches, if any."""
        if asked.method == "tools/list":
            for tool in map(members, tools if type(tools := result.get("tools")) is list else ()):
                self._schemas[str(tool.get("name"))] = schema_from(tool.get("inputSchema"))
        elif asked.method == "tasks/result":
            return self._tasks.pop(asked.task, None)
        elif asked.method.startswith("tasks/"):
            self._task_news({"taskId": asked.task, **result})
        return None

    def _task_news(self, task: Message) -> None:
        if (outcome := results.outcome_of_task(task)) and (
            execution := self._tasks.pop(str(task.get("taskId")), None)
        ):
            execution.end(outcome)


def _likeliest(waiting: list[_Asked], reply: Message) -> _Asked:
    """Of those with the reply's id."""
    is_for_a_call = not members(reply.get("result")).keys().isdisjoint(("content", "isError"))
    fitting = [each for each in waiting if "result" not in reply or bool(each.execution) == is_for_a_call]
    for each in fitting if len(fitting) > 1 else ():
        each.shares_its_id = True
    return (fitting or waiting)[0]


def _key(request_id: Any) -> Hashable:
    """7.0 is 7, but `true` is not 1."""
    kind = type(request_id)
    is_usual = kind is int or kind is str or (kind is float and request_id.is_integer())
    return request_id if is_usual else (repr(request_id),)


def _trim(table: OrderedDict[Any, Any]) -> None:
    if len(table) > MOST_WAITING:
        table.popitem(last=False)


def _stopped(frame: bytes, messages: list[Message], error: DeniedError | RecordingError) -> bytes:
    """A batch goes on whole or not at all."""
    ids, as_batch = (
        [each["id"] for each in messages if "id" in each and "method" in each],
        frame.lstrip().startswith(b"["),
    )
    if isinstance(error, DeniedError) and ids and not as_batch:  # as a result, which the model gets to read
        result = {
            "content": [{"type": "text", "text": str(error)}],
            "isError": True,
            "resultType": "complete",
        }
        return frames.frame_of({"jsonrpc": "2.0", "id": ids[0], "result": result})
    return frames.error_frame(ids, NOT_FORWARDED, str(error), as_batch=as_batch)
