"""Recording one MCP session: pairing a client's calls with its server's replies.

The transport shows each frame to `McpSession` before forwarding it. A `tools/call` request starts a call. Its
reply ends the call, unless that only names a task, whose result comes later. Replies to `tools/list` teach
the session each tool's schema.
"""

import re
import threading
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import msgspec

from arcaeon_instrument._internal.adapters.mcp import messages
from arcaeon_instrument._internal.adapters.mcp.messages import AmbiguousFrame, Message, members
from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.events import ABSENT, Outcome, Schema, schema_from
from arcaeon_instrument._internal.recording.notes import PausedCall
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument.errors import DeniedError, RecordingError

MOST_WAITING = 100_000
PARSE_ERROR = -32700
NOT_FORWARDED = -32603

_TRACEPARENT = re.compile("[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-.*")
_LONGEST_TOOL_NAME = 128
_looks_like_a_tool_name = lru_cache(maxsize=256)(re.compile(r"[\w./:-]+", re.ASCII).fullmatch)


class _Waiting(msgspec.Struct, eq=False):
    """A request that has been forwarded and not answered."""

    method: str
    call: Call | None
    task: str = ""
    shares_its_id: bool = False  # Another call has the same id, so a reply could belong to either.


class McpSession:
    """One client's session with one server. The two directions may be served by two threads.

    A call in a frame that is longer than `max_frame` is recorded without its values.
    """

    def __init__(
        self, recorder: Recorder, *, server: str | None, session: str | None, max_frame: int
    ) -> None:
        self._recorder = recorder
        self._server = server
        self._session = session
        self._max_frame = max_frame
        self._lock = threading.Lock()
        self._waiting: BoundedDict[Hashable, list[_Waiting]] = BoundedDict(MOST_WAITING)  # Ids may repeat.
        self._cancelled: BoundedDict[Hashable, None] = BoundedDict(MOST_WAITING)
        self._tasks: BoundedDict[str, Call] = BoundedDict(MOST_WAITING)
        self._paused: BoundedDict[int, PausedCall | None] = BoundedDict(MOST_WAITING)
        self._schemas: dict[str, Schema] = {}

    # From the client

    def from_client(self, frame: bytes) -> bytes | None:
        """Return None once the frame may be forwarded. If it must not be, return the client's answer."""
        try:
            received = messages.requests_in(frame)
        except AmbiguousFrame as error:
            return self.refuse(messages.id_in(frame, frame), str(error), PARSE_ERROR)
        admitted: list[tuple[Message, Call | None]] = []
        try:
            for message in received:
                if message.get("method") == "tools/call":
                    admitted.append((message, self._describe(message, len(frame)).start()))
                elif "method" in message:
                    admitted.append((message, None))
        except (DeniedError, RecordingError) as error:
            for _, call in admitted:  # A batch is forwarded whole or not at all.
                if call:
                    call.skip("stopped")
            return _refusal(frame, received, error)
        for message, call in admitted:
            self._await_reply(message, call)
        return None

    def refuse(self, request_id: Any, why: str, code: int = NOT_FORWARDED) -> bytes:
        """Return the answer to a request that cannot be recorded."""
        message = f"This was not forwarded, as it cannot be recorded: {why}"
        return messages.error_frame([request_id], code, message)

    def _describe(self, message: Message, size: int) -> Call:
        params = members(message.get("params"))
        name = params.get("name")
        arguments = params.get("arguments")
        if arguments is None:
            arguments = {}
        notes: dict[str, Any] = {"server": self._server} if self._server else {}
        if size > self._max_frame:
            arguments = ABSENT
            notes["absent"] = {"arguments": "too_large"}
        resumes = None
        if "inputResponses" in params or "requestState" in params:
            resumes = self._paused.pop(_pause_key(str(name), params), None)
            notes["responses"] = params.get("inputResponses")
        meta = members(params.get("_meta"))
        call = self._recorder.call(
            str(name),
            arguments,
            via="proxy",
            schema=self._schemas.get(name) if type(name) is str else None,
            tool_exists=self._is_a_tool(name),
            # The agent may say whom a call concerns. It may not choose its own principal or ledger.
            metadata={"arcaeon_subject": meta["arcaeon.subject"]} if "arcaeon.subject" in meta else None,
            conversation=self._session,
            notes=notes,
            remote=True,
            resumes=resumes,
        )
        if meta and (traced := _TRACEPARENT.fullmatch(str(meta.get("traceparent")))):
            call.request.trace_id = int(traced[1], 16)
            call.request.span_id = int(traced[2], 16)
        return call

    def _is_a_tool(self, name: object) -> bool:
        if type(name) is not str:
            return False
        if self._schemas:
            return name in self._schemas
        # The client may have cached the list of tools, and then only the name's form is left to go by.
        return len(name) <= _LONGEST_TOOL_NAME and bool(_looks_like_a_tool_name(name))

    def _await_reply(self, message: Message, call: Call | None) -> None:
        if call:
            call.request.arguments = ABSENT  # They are recorded, and need not stay in memory until the reply.
            waiting = _Waiting("tools/call", call)
        elif message["method"] == "notifications/cancelled":
            self._cancel(members(message.get("params")))
            return
        else:
            waiting = _Waiting(
                str(message["method"]), None, str(members(message.get("params")).get("taskId"))
            )
        if "id" in message:
            key = _key(message["id"])
            with self._lock:
                waiting.shares_its_id = key in self._cancelled  # A cancelled call may still be answered.
                if key in self._waiting:
                    self._waiting[key].append(waiting)
                else:
                    self._waiting[key] = [waiting]

    def _cancel(self, params: Message) -> None:
        request_id = params.get("requestId")
        if waiting := self._take_request_of({"id": request_id}):
            self._cancelled[_key(request_id)] = None
            if waiting.call:
                waiting.call.end(Outcome("cancelled", error=params.get("reason", ABSENT)))

    # From the server

    def from_server(self, frame: bytes) -> None:
        if not (self._waiting or self._tasks):
            return
        received = messages.messages_in(frame)
        if not received and frame.startswith(b"{") and b'"jsonrpc"' in frame:
            self.unreadable_reply(messages.id_in(frame, frame))
        for message in received:
            if "method" in message:
                if message["method"] in ("notifications/tasks/status", "notifications/tasks"):
                    self._update_task(members(message.get("params")))
            elif ("result" in message or "error" in message) and (waiting := self._take_request_of(message)):
                call = waiting.call or self._learn_from(waiting, members(message.get("result")))
                if call:
                    self._end(call, message, len(frame), waiting.shares_its_id)

    def unreadable_reply(self, request_id: Any) -> None:
        """Stop waiting for a request. Nobody knows whether its call succeeded, so that stays unfinished."""
        if request_id is not None:
            self._take_request_of({"id": request_id})

    def end_all(self, outcome: Outcome) -> None:
        """End the calls of a server that has gone. A task may outlive its server, so it stays unfinished."""
        with self._lock:
            unanswered = [waiting for same_id in self._waiting.values() for waiting in same_id]
            self._waiting.clear()
        for waiting in unanswered:
            if waiting.call:
                waiting.call.end(outcome)

    def _take_request_of(self, reply: Message) -> _Waiting | None:
        """Remove and return the request that `reply` answers."""
        request_id = reply.get("id")
        key = _key(request_id)
        with self._lock:
            if key not in self._waiting:  # Some servers send the id "7" back as 7.
                key = _key(str(request_id))
            same_id = self._waiting.get(key)
            if not same_id:
                return None
            if len(same_id) == 1:
                del self._waiting[key]
                return same_id[0]
            waiting = _likeliest(same_id, reply)
            same_id.remove(waiting)
            return waiting

    def _end(self, call: Call, reply: Message, size: int, shares_its_id: bool) -> None:
        if task := messages.task_in(reply):
            self._tasks[task] = call
            return
        outcome = messages.outcome_of_reply(reply)
        if size > self._max_frame:
            outcome = Outcome(outcome.status, notes={"absent": {"result": "too_large"}})
        if shares_its_id:
            outcome.reason = "shared_id"
        call.end(outcome)
        if call.paused:
            self._paused[_pause_key(call.request.tool, members(reply.get("result")))] = call.paused

    def _learn_from(self, waiting: _Waiting, result: Message) -> Call | None:
        """Read the reply to a request that is not a call. Return the call whose result it is, if any."""
        if waiting.method == "tools/list":
            tools = result.get("tools")
            for tool in map(members, tools if type(tools) is list else ()):
                self._schemas[str(tool.get("name"))] = schema_from(tool.get("inputSchema"))
        elif waiting.method == "tasks/result":
            return self._tasks.pop(waiting.task, None)
        elif waiting.method.startswith("tasks/"):
            self._update_task({"taskId": waiting.task, **result})
        return None

    def _update_task(self, task: Message) -> None:
        outcome = messages.outcome_of_task(task)
        if outcome and (call := self._tasks.pop(str(task.get("taskId")), None)):
            call.end(outcome)


def _likeliest(same_id: list[_Waiting], reply: Message) -> _Waiting:
    """Return the request that `reply` most likely answers, among several with its id."""
    is_for_a_call = not members(reply.get("result")).keys().isdisjoint(("content", "isError"))
    fitting = [each for each in same_id if "result" not in reply or bool(each.call) == is_for_a_call]
    if len(fitting) > 1:
        for each in fitting:
            each.shares_its_id = True
    return (fitting or same_id)[0]


def _key(request_id: Any) -> Hashable:
    """Return a dictionary key for a JSON-RPC id. The id 7.0 is the id 7, but `true` is not 1."""
    kind = type(request_id)
    is_usual = kind is int or kind is str or (kind is float and request_id.is_integer())
    return request_id if is_usual else (repr(request_id),)


def _pause_key(tool: str, fields: Message) -> int:
    """Return what a request for input and the repeated call have in common. The state may be large."""
    return hash((tool, str(fields.get("requestState"))))


def _refusal(frame: bytes, received: list[Message], error: DeniedError | RecordingError) -> bytes:
    """Return the client's answer to a frame with a call that must not run."""
    ids = [each["id"] for each in received if "id" in each and "method" in each]
    is_batch = frame.lstrip().startswith(b"[")
    if isinstance(error, DeniedError) and ids and not is_batch:
        # The model gets to read a result, but not a protocol error.
        content = [{"type": "text", "text": str(error)}]
        result = {"content": content, "isError": True, "resultType": "complete"}
        return messages.frame_of({"jsonrpc": "2.0", "id": ids[0], "result": result})
    return messages.error_frame(ids, NOT_FORWARDED, str(error), as_batch=is_batch)
