"""Reading and writing MCP's JSON-RPC messages, on any transport.

A frame is the bytes of one message or one batch. The proxy forwards a frame unchanged, so it has to find
every call that any server could find in it. A client's frame is refused unless every parser reads it alike.
"""

import json
import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import msgspec

from arcaeon_instrument._internal.adapters.otel.values import unwrap_result
from arcaeon_instrument._internal.recording.events import ABSENT, Outcome

MAX_FRAME_BYTES = 256 << 20

Message = dict[str, Any]

_CARRIAGE_RETURN = ord("\r")  # `in` is faster with a number on its left than with bytes.
_ID_AT_THE_START = re.compile(
    rb'\A\s*\{(?:\s*"\w+"\s*:\s*"[\w./]*"\s*,)*\s*"id"\s*:\s*(-?\d{1,18}|"[^"\\]{0,200}")'
)
_ID_AT_THE_END = re.compile(
    rb'"id"\s*:\s*(-?\d{1,18}|"[^"\\]{0,200}")\s*(?:,\s*"jsonrpc"\s*:\s*"2.0"\s*)?\}\s*\Z'
)
_METHOD = re.compile(r"[!-~]+")
_NOT_A_LETTER = re.compile(r"[\W_]+")

# The proxy acts on these names, so no server may find one of them under another spelling.
_MESSAGE_KEYS = frozenset({"jsonrpc", "id", "method", "params", "result", "error"})
_PARAMS_KEYS = frozenset({"name", "arguments", "_meta", "taskId", "inputResponses", "requestState"})
_METHODS = frozenset({"tools/call", "tasks/update"})

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


class AmbiguousFrame(ValueError):
    """A server might find a call in this frame that differs from the one that would be recorded."""


# Frames


def requests_in(frame: bytes, *, is_a_line: bool) -> list[Message]:
    """Return the messages in a client's frame. Raise `AmbiguousFrame` unless all of it is understood."""
    try:
        value = _decode_if_plain(frame) or _decode_without_repeats(frame.decode("utf-8-sig"))
    except AmbiguousFrame:
        raise
    except (ValueError, RecursionError):
        raise AmbiguousFrame("it is not one JSON-RPC message in UTF-8") from None
    # Some servers end a line at a carriage return.
    if is_a_line and _CARRIAGE_RETURN in frame and _CARRIAGE_RETURN in frame.strip():
        raise AmbiguousFrame("it has a carriage return inside")
    received = value if type(value) is list and value else [value]
    for message in received:
        _check_message(message)
    return received


def _check_message(message: Any) -> None:
    if type(message) is not dict:
        raise AmbiguousFrame("it is not a JSON-RPC message")
    if not message.keys() <= _MESSAGE_KEYS:
        _check_spellings(message, _MESSAGE_KEYS)
    if "method" not in message:
        if "result" not in message and "error" not in message:
            raise AmbiguousFrame("it has no method, result or error")
        return
    method = message["method"]
    if type(method) is str and method in _METHODS:
        params = message.get("params")
        if type(params) is not dict:
            raise AmbiguousFrame("its params are not an object")
        if not params.keys() <= _PARAMS_KEYS:
            _check_spellings(params, _PARAMS_KEYS)
    elif type(method) is str and _METHOD.fullmatch(method):
        _check_spellings([method], _METHODS)
    else:
        raise AmbiguousFrame("its method is not a name")


def _check_spellings(given: Iterable[str], known: frozenset[str]) -> None:
    """Refuse a name that a lenient parser, such as Go's, takes for a known one."""
    meanings = _by_loose_spelling(known)
    for name in given:
        if name not in known and (meaning := meanings.get(_loosely(name))):
            raise AmbiguousFrame(f"it has another spelling of {meaning!r}")


@cache
def _by_loose_spelling(names: frozenset[str]) -> dict[str, str]:
    return {_loosely(name): name for name in names}


def _loosely(name: str) -> str:
    """Return a name without its case and punctuation, and only up to a NUL, where a C string ends."""
    return _NOT_A_LETTER.sub("", name.partition("\0")[0].upper().casefold())


def messages_in(frame: bytes) -> list[Message]:
    """Return the messages in a frame, or none if it cannot be parsed."""
    try:
        return _as_messages(_decode_forgivingly(frame))
    except (ValueError, RecursionError):
        return []


def id_in(start: bytes, end: bytes) -> Any:
    """Return the id of a frame that cannot be parsed, if it is at the start or the end, where SDKs put it."""
    found = _ID_AT_THE_START.search(start[:1000]) or _ID_AT_THE_END.search(end[-300:])
    try:
        return _decode_forgivingly(found[1]) if found else None
    except ValueError:
        return None


def frame_of(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def error_frame(ids: list[Any], code: int, message: str, *, as_batch: bool = False) -> bytes:
    """Return the error replies to these requests. A notification has no id, and gets no reply."""
    if not ids:
        return b""
    errors = [{"jsonrpc": "2.0", "id": each, "error": {"code": code, "message": message}} for each in ids]
    return frame_of(errors if as_batch else errors[0])


def members(value: Any) -> Message:
    """Return `value` if it is a JSON object, and otherwise an empty one."""
    return value if type(value) is dict else {}


def _decode_forgivingly(frame: bytes) -> Any:
    try:
        return _decode(frame)
    except (ValueError, msgspec.MsgspecError):
        return json.loads(frame.decode("utf-8-sig", "replace"), strict=False)


def _decode_if_plain(frame: bytes) -> Any:
    """Decode quickly, or return None if the frame needs the slower check for repeated keys.

    A repeated key drops a member, so the value would have fewer colons than the frame. An escaped colon could
    make up for that, so a frame that may have one is not plain.
    """
    try:
        value = _decode(frame)
        has_all_members = _encode(value).count(b":") == frame.count(b":")
    except (ValueError, msgspec.MsgspecError):
        return None
    # Searching backwards skips ahead by the backslash, which is rare, and is several times as fast.
    return value if has_all_members and frame.rfind(b"\\u003") < 0 else None


def _object_without_repeats(pairs: list[tuple[str, Any]]) -> Message:
    message = dict(pairs)
    if len(message) < len(pairs):
        raise AmbiguousFrame("a key is repeated")
    return message


_decode_without_repeats = json.JSONDecoder(object_pairs_hook=_object_without_repeats).decode


def _as_messages(value: Any) -> list[Message]:
    if type(value) is list:
        return [each for each in value if type(each) is dict]
    return [value] if type(value) is dict else []


# What a reply says about its call


def outcome_of_reply(reply: Message) -> Outcome:
    error = reply.get("error")
    if error is not None:
        details = members(error)
        notes = {"error_type": f"JSON-RPC {details.get('code')}"}
        return Outcome(
            "error", error=details.get("message", error), artifact=details.get("data"), notes=notes
        )
    value = reply.get("result")
    result = members(value)
    if result.get("resultType") == "input_required":
        return Outcome("paused", result.get("inputRequests", ABSENT))
    # A single block of text is recorded as the result itself, which is how an agent's own record has it.
    structured = result.get("structuredContent")
    if type(result.get("content")) is list:
        value = unwrap_result(result["content"])
    elif structured is not None:
        value = structured
    artifact = None if structured in (value, {"result": value}) else structured
    if result.get("isError"):
        return Outcome("error", error=value, artifact=artifact)
    return Outcome("ok", value, artifact=artifact)


def task_in(reply: Message) -> str | None:
    """Return the id of the task in which the call goes on, if the reply is only a handle for one."""
    result = members(reply.get("result"))
    task = result if result.get("resultType") == "task" else members(result.get("task"))
    task_id = task.get("taskId")
    return task_id if type(task_id) is str and "content" not in result else None


def outcome_of_task(task: Message) -> Outcome | None:
    """Return how a task ended, or None while it runs or its result has not been fetched."""
    if "result" in task or "error" in task:
        return outcome_of_reply(task)
    if task.get("status") == "failed":
        return Outcome("error", error=task.get("statusMessage", ABSENT))
    if task.get("status") == "cancelled":
        return Outcome("cancelled", error=task.get("statusMessage", ABSENT))
    return None


def related_task(params: Message) -> str | None:
    """Return the id of the task that a server's request is part of."""
    task_id = members(members(params.get("_meta")).get("io.modelcontextprotocol/related-task")).get("taskId")
    return task_id if type(task_id) is str else None


def is_sessionless(params: Message) -> bool:
    """Say whether a request is of revision 2026-07-28 or later, in which each names its own revision."""
    return "io.modelcontextprotocol/protocolVersion" in members(params.get("_meta"))


def verdict_of(answers: Iterable[Any]) -> str | None:
    """Return the verdict in a client's answers, or None if none of them is a person's.

    An accepted form is an approval only if it says nothing but yes. It may also hold `{"confirm": false}`.
    """
    given = [answer for answer in answers if "action" in members(answer)]
    if not given:
        return None
    if any(answer["action"] == "decline" for answer in given):
        return "rejected"
    all_accept = all(answer["action"] == "accept" for answer in given)
    values = [value for answer in given for value in members(answer.get("content")).values()]
    return "approved" if all_accept and all(value is True for value in values) else "answered"
