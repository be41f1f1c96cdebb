"""Recording one MCP session: pairing a client's calls with its server's replies.

The transport shows each frame to `McpSession` before forwarding it. A `tools/call` request starts a call. Its
reply ends the call, unless that only names a task, whose result comes later. A person's answer to the
server's question is recorded as a decision.
"""

import re
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import msgspec

from arcaeon_instrument._internal.adapters.mcp import messages
from arcaeon_instrument._internal.adapters.mcp.messages import AmbiguousFrame, Message, members
from arcaeon_instrument._internal.adapters.mcp.server import ERROR_FETCH_SECONDS, MOST_WAITING, ServerState
from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.events import ABSENT, Outcome
from arcaeon_instrument._internal.recording.notes import PausedCall, opaque_name
from arcaeon_instrument._internal.recording.scope import EMPTY
from arcaeon_instrument.errors import DeniedError, RecordingError

PARSE_ERROR = -32700
NOT_FORWARDED = -32603

_TRACEPARENT = re.compile("[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-.*")
_LONGEST_KEPT_FRAME = 64 << 10
_MAY_ASK_A_PERSON = ("tools/call", "prompts/get", "resources/read")


class Refused(Exception):
    """A client's frame must not be forwarded. The client gets `answer`, which is empty for a notification."""

    def __init__(self, answer: bytes, *, is_malformed: bool = False) -> None:
        self.answer = answer
        self.is_malformed = is_malformed


def refusal(request_id: Any, why: str, code: int = NOT_FORWARDED) -> Refused:
    """Return the refusal of a request that cannot be recorded."""
    message = f"This was not forwarded, as it cannot be recorded: {why}"
    return Refused(messages.error_frame([request_id], code, message), is_malformed=code == PARSE_ERROR)


class Waiting(msgspec.Struct, eq=False):
    """A request that has been forwarded."""

    key: Hashable
    method: str
    call: Call | None
    params: Message  # This is empty if the request was large.
    is_sessionless: bool
    is_answered: bool = False
    shares_its_id: bool = False  # Another call has the same id, so a reply could belong to either.


class McpSession:
    """One client's session with one server. Several threads may use it at once.

    Over HTTP, each reply comes on the stream of its own request. The transport then passes that stream's
    requests as `among`, and no other request is considered. `session_id` is the one that the server gave.
    """

    def __init__(self, server: ServerState, *, is_http: bool = False, session_id: str = "") -> None:
        self.server = server
        self._is_http = is_http
        self._id = session_id
        # Whoever knows a session's id can use the session, so only its digest is stored.
        self._conversation = server.options.conversation or (opaque_name(session_id) if session_id else None)
        self._lock = threading.Lock()
        self._waiting: BoundedDict[Hashable, list[Waiting]] = BoundedDict(MOST_WAITING)  # Ids may repeat.
        self._cancelled: BoundedDict[Hashable, None] = BoundedDict(MOST_WAITING)

    # From the client

    def from_client(self, frame: bytes, credentials: dict[str, str] | None = None) -> list[Waiting]:
        """Return the frame's requests once it may be forwarded. Raise `Refused` if it must not be.

        `credentials` are masked if a result quotes them.
        """
        try:
            received = messages.requests_in(frame, is_a_line=not self._is_http)
        except AmbiguousFrame as error:
            raise refusal(messages.id_in(frame, frame), str(error), PARSE_ERROR) from None
        if self.server.tasks.failed:
            self.server.tasks.end_failed(ERROR_FETCH_SECONDS)
        admitted: list[tuple[Message, Call | None]] = []
        try:
            for message in received:
                is_a_call = message.get("method") == "tools/call"
                admitted.append(
                    (message, self._start(message, len(frame), credentials) if is_a_call else None)
                )
        except (DeniedError, RecordingError) as error:
            for _, call in admitted:  # A batch is forwarded whole or not at all.
                if call:
                    call.skip("stopped")
            raise Refused(_answer_to_stopped(frame, received, error)) from None
        requests = []
        for message, call in admitted:
            if not call:
                self._take_note_of(message)
            if "id" in message and "method" in message:
                requests.append(self._await_reply(message, call, len(frame)))
        return requests

    def _start(self, message: Message, size: int, credentials: dict[str, str] | None) -> Call:
        server = self.server
        params = message["params"]
        name = params.get("name")
        arguments = params.get("arguments")
        if arguments is None:
            arguments = {}
        notes: dict[str, Any] = {"server": server.options.label} if server.options.label else {}
        if size > server.options.max_frame:
            arguments = ABSENT
            notes["absent"] = {"arguments": "too_large"}
        resumes = None
        if "inputResponses" in params or "requestState" in params:
            resumes = server.pauses.take(str(name), params)
            notes["responses"] = params.get("inputResponses")
            self._decide(resumes, params)
        meta = members(params.get("_meta"))
        call = server.recorder.call(
            str(name),
            arguments,
            via="proxy",
            schema=server.tools.schemas.get(name) if type(name) is str else None,
            tool_exists=server.tools.has(name),
            # The agent may say whom a call concerns. It may not choose its own principal or ledger.
            metadata={"arcaeon_subject": meta["arcaeon.subject"]} if "arcaeon.subject" in meta else None,
            conversation=self._conversation,
            notes=notes,
            remote=True,
            resumes=resumes,
        )
        request = call.request
        request.injected = credentials
        if server.scope is not EMPTY:
            request.scope = server.scope.over(request.scope)
        if meta and (traced := _TRACEPARENT.fullmatch(str(meta.get("traceparent")))):
            request.trace_id = int(traced[1], 16)
            request.span_id = int(traced[2], 16)
        call.start()
        request.arguments = ABSENT  # They are recorded, and need not stay in memory until the reply.
        if "inputResponses" in params and not resumes:  # The question went through another proxy.
            self._decide(call.reference(), params)
        return call

    def _take_note_of(self, message: Message) -> None:
        """Record what a message that is not a call says about one."""
        method = message.get("method")
        params = members(message.get("params"))
        if method is None:
            asked_about = self.server.questions.pop((self._id, _key(message.get("id"))), None)
            if verdict := messages.verdict_of([message.get("result")]):
                self.server.recorder.decide(asked_about, verdict, response=message["result"])
        elif method == "tasks/update":
            self._decide(self.server.tasks.reference(str(params.get("taskId"))), params)
        elif method == "notifications/cancelled":
            request_id = params.get("requestId")
            if waiting := self._take_request_of({"id": request_id}, None):
                self._cancelled[_key(request_id)] = None
                if waiting.call:
                    waiting.call.end(Outcome("cancelled", error=params.get("reason", ABSENT)))

    def _decide(self, call: PausedCall | None, params: Message) -> None:
        answers = members(params.get("inputResponses"))
        if verdict := messages.verdict_of(answers.values()):
            self.server.recorder.decide(call, verdict, response=answers)

    def _await_reply(self, message: Message, call: Call | None, size: int) -> Waiting:
        key = _key(message["id"])
        params = members(message.get("params"))
        kept = params if size <= _LONGEST_KEPT_FRAME or not call else {}
        is_sessionless = self._is_http and messages.is_sessionless(params)
        waiting = Waiting(key, message["method"], call, kept, is_sessionless)
        with self._lock:
            # A cancelled call may still be answered. Over HTTP, that answer has a stream of its own.
            waiting.shares_its_id = key in self._cancelled and not self._is_http
            if key in self._waiting:
                self._waiting[key].append(waiting)
            else:
                self._waiting[key] = [waiting]
        return waiting

    # From the server

    def from_server(self, frame: bytes, among: Sequence[Waiting] | None = None) -> None:
        received = messages.messages_in(frame)
        if not received and frame.startswith(b"{") and b'"jsonrpc"' in frame:
            self.unreadable_reply(messages.id_in(frame, frame), among)
        for message in received:
            if "method" in message:
                self._take_note_of_servers(message, among)
            elif ("result" in message or "error" in message) and (
                waiting := self._take_request_of(message, among)
            ):
                self._take_reply(waiting, message, len(frame))

    def unreadable_reply(self, request_id: Any, among: Sequence[Waiting] | None = None) -> None:
        """Stop waiting for a request. Nobody knows whether its call succeeded, so that stays unfinished."""
        if request_id is not None:
            self._take_request_of({"id": request_id}, among)

    def end_all(self, outcome: Outcome | None, among: Sequence[Waiting] | None = None) -> None:
        """Stop waiting for replies that cannot come. Without `outcome`, their calls stay unfinished."""
        with self._lock:
            unanswered = self._unanswered(among)
            for waiting in unanswered:
                self._remove(waiting)
        for waiting in unanswered:
            if waiting.call and outcome:
                waiting.call.end(outcome)

    def _take_note_of_servers(self, message: Message, among: Sequence[Waiting] | None) -> None:
        method = message["method"]
        params = members(message.get("params"))
        if method in ("notifications/tasks/status", "notifications/tasks"):
            self.server.tasks.update(params)
        elif method == "notifications/tools/list_changed":
            self.server.tools.note_change()
        elif method == "elicitation/create" and "id" in message:
            asked_about = self._call_behind(params, among) or self._record_question(params)
            self.server.questions[self._id, _key(message["id"])] = asked_about

    def _call_behind(self, question: Message, among: Sequence[Waiting] | None) -> PausedCall | None:
        """Return the call that a question is about, unless it could also be about something else."""
        tasks = self.server.tasks
        if task_id := messages.related_task(question):
            return tasks.reference(task_id)
        with self._lock:
            askers = [each for each in self._unanswered(among) if each.method in _MAY_ASK_A_PERSON]
        is_certain = len(askers) == 1 and (among is not None or not tasks)
        return askers[0].call.reference() if is_certain and askers[0].call else None

    def _record_question(self, question: Message) -> PausedCall:
        """Record a question as a call of its own, so that its answer is not put with the wrong call."""
        server = self.server
        call = server.recorder.call(
            "elicitation/create", question, via="proxy", conversation=self._conversation, remote=True
        )
        call.request.scope = server.scope
        call.request.is_a_tool = False
        call.pause()
        return call.reference()

    def _take_reply(self, waiting: Waiting, reply: Message, size: int) -> None:
        server = self.server
        if call := waiting.call:
            if task_id := messages.task_in(reply):
                server.tasks.add(task_id, call)
                return
            call.end(self._outcome_of(reply, size, waiting))
            if call.paused:
                state = members(reply.get("result")).get("requestState")
                server.pauses.add(call.request.tool, state, waiting.params, call.paused)
        elif waiting.method == "tools/list":
            server.tools.add_page(waiting.params.get("cursor"), members(reply.get("result")))
        elif waiting.method == "tasks/result":
            server.tasks.end(str(waiting.params.get("taskId")), self._outcome_of(reply, size, waiting))
        elif waiting.method.startswith("tasks/"):
            server.tasks.update({"taskId": waiting.params.get("taskId"), **members(reply.get("result"))})

    def _outcome_of(self, reply: Message, size: int, waiting: Waiting) -> Outcome:
        outcome = messages.outcome_of_reply(reply)
        if size > self.server.options.max_frame:
            outcome = Outcome(outcome.status, notes={"absent": {"result": "too_large"}})
        if waiting.shares_its_id:
            outcome.reason = "shared_id"
        return outcome

    def _take_request_of(self, reply: Message, among: Sequence[Waiting] | None) -> Waiting | None:
        """Remove and return the request that `reply` answers."""
        request_id = reply.get("id")
        with self._lock:
            # Some servers send the id "7" back as 7.
            same_id = self._waiting.get(_key(request_id)) or self._waiting.get(str(request_id))
            if same_id and among is not None:
                same_id = [each for each in same_id if each in among]
            if not same_id:
                return None
            waiting = same_id[0] if len(same_id) == 1 else _likeliest(same_id, reply)
            self._remove(waiting)
            return waiting

    def _unanswered(self, among: Sequence[Waiting] | None) -> list[Waiting]:
        if among is None:
            return [waiting for same_id in self._waiting.values() for waiting in same_id]
        return [waiting for waiting in among if waiting in self._waiting.get(waiting.key, ())]

    def _remove(self, waiting: Waiting) -> None:
        waiting.is_answered = True
        same_id = self._waiting[waiting.key]
        same_id.remove(waiting)
        if not same_id:
            del self._waiting[waiting.key]


def _likeliest(same_id: list[Waiting], reply: Message) -> Waiting:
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


def _answer_to_stopped(frame: bytes, received: list[Message], error: DeniedError | RecordingError) -> bytes:
    """Return the client's answer to a frame with a call that must not run."""
    ids = [each["id"] for each in received if "id" in each and "method" in each]
    is_batch = frame.lstrip().startswith(b"[")
    if isinstance(error, DeniedError) and ids and not is_batch:
        # The model gets to read a result, but not a protocol error.
        content = [{"type": "text", "text": str(error)}]
        result = {"content": content, "isError": True, "resultType": "complete"}
        return messages.frame_of({"jsonrpc": "2.0", "id": ids[0], "result": result})
    return messages.error_frame(ids, NOT_FORWARDED, str(error), as_batch=is_batch)
