"""MCP's stdio framing: one JSON-RPC message, or one batch, on each line."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

MAX_FRAME_BYTES = 256 << 20
Message = dict[str, Any]

_CHUNK = 1 << 16
_CR = ord("\r")  # `in` is slow with bytes on its left, which it first tries as a number
_ID_AT_THE_START = re.compile(
    rb'\A\s*\{(?:\s*"\w+"\s*:\s*"[\w./]*"\s*,)*\s*"id"\s*:\s*(-?\d{1,18}|"[^"\\]{0,200}")'
)
_ID_AT_THE_END = re.compile(
    rb'"id"\s*:\s*(-?\d{1,18}|"[^"\\]{0,200}")\s*(?:,\s*"jsonrpc"\s*:\s*"2.0"\s*)?\}\s*\Z'
)
_MAY_BE_A_CALL = re.compile(rb"tools\\?/call|\\u00[267]", re.IGNORECASE)

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


class Piece(NamedTuple):
    """Part of a frame that is too long to hold."""

    data: bytes
    is_last: bool


class Ambiguous(ValueError):
    """A server might find a call in it that is not the one that would be recorded."""


def frames_from(fd: int, read: Any = os.read) -> Iterator[bytes | Piece]:
    """Each with its line end, if it has one."""
    held: list[bytes] = []
    size, is_long = 0, False
    while chunk := read(fd, _CHUNK):
        start = 0
        while end := chunk.find(b"\n", start) + 1:
            frame = b"".join([*held, chunk[start:end]]) if held else chunk[start:end]
            held, size, start = [], 0, end
            yield Piece(frame, True) if is_long else frame
            is_long = False
        if start < len(chunk):
            held.append(chunk[start:])
            if (size := size + len(held[-1])) > (_CHUNK if is_long else MAX_FRAME_BYTES):
                yield Piece(b"".join(held[:-1]), False)
                held, size, is_long = held[-1:], len(held[-1]), True  # so that the last piece has the id
    if held:
        yield Piece(b"".join(held), True) if is_long else b"".join(held)


def requests_in(frame: bytes) -> list[Message]:
    """From a client, read as the most forgiving server would."""
    if frame.find(b'"tools/call"') < 0 and not _MAY_BE_A_CALL.search(frame):
        return replies_in(frame)
    try:
        value = _plainly_unrepeated(frame) or _decode_unrepeated(_text_of(frame))
    except Ambiguous:
        raise
    except (ValueError, RecursionError):
        value = None
    if type(value) not in (dict, list):
        raise Ambiguous("it is not one JSON-RPC message on one line")
    if _CR in frame and _CR in frame.strip():  # some servers end a line at a carriage return
        raise Ambiguous("it has a carriage return inside")
    return _messages(value)


def replies_in(frame: bytes) -> list[Message]:
    try:
        return _messages(_any(frame))
    except (ValueError, RecursionError):
        return []


def id_in(start: bytes, end: bytes) -> Any:
    """The id of a frame that cannot be parsed, if it stands where SDKs put it."""
    found = _ID_AT_THE_START.search(start[:1000]) or _ID_AT_THE_END.search(end[-300:])
    try:
        return _any(found[1]) if found else None
    except ValueError:
        return None


def error_frame(ids: list[Any], code: int, message: str, *, as_batch: bool = False) -> bytes:
    errors = [{"jsonrpc": "2.0", "id": each, "error": {"code": code, "message": message}} for each in ids]
    return frame_of(errors if as_batch else errors[0]) if errors else b""


def frame_of(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def _any(frame: bytes) -> Any:
    try:
        return _decode(frame)
    except (ValueError, msgspec.MsgspecError):
        return json.loads(_text_of(frame), strict=False)


def _text_of(frame: bytes) -> str:
    return frame.decode(errors="replace").removeprefix("\ufeff")


def _plainly_unrepeated(frame: bytes) -> Any:
    """The short way, which can only accept: a repeated key would take a colon out of the value."""
    try:
        is_whole = _encode(value := _decode(frame)).count(b":") == frame.count(b":")
    except (ValueError, msgspec.MsgspecError):
        return None
    return value if is_whole and frame.find(b"\\u003") < 0 else None


def _unrepeated(pairs: list[tuple[str, Any]]) -> Message:
    if len(members := dict(pairs)) < len(pairs):
        raise Ambiguous("a key is repeated")
    return members


_decode_unrepeated = json.JSONDecoder(object_pairs_hook=_unrepeated, strict=False).decode


def _messages(value: Any) -> list[Message]:
    if type(value) is list:
        return [each for each in value if type(each) is dict]
    return [value] if type(value) is dict else []
