"""Decoding OTLP, the OpenTelemetry protocol, into `Span`s.

A request is either protobuf or JSON. Both are parsed into objects with the same fields, which one reader
turns into a `Batch`. The last part of this module splits a saved file into its JSON documents.
"""

import base64
import json
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import IO, Any

import msgspec

from arcaeon_instrument._internal.adapters.otel.spans import Span
from arcaeon_instrument.errors import InvalidInputError

MAX_SPANS = 100_000
MAX_DOCUMENT_CHARACTERS = 256 << 20

_FLAG_HAS_IS_REMOTE = 0x100
_FLAG_IS_REMOTE = 0x200
_DAY_NS = 86_400 * 10**9


class TooManySpans(InvalidInputError):
    """A request or a document has more than `MAX_SPANS` spans."""


class Batch:
    """This holds the usable spans of one request or document."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.rejected = 0  # This counts the spans that had no valid ids.
        self._latest_ns = time.time_ns() + _DAY_NS

    def add(self, span: Span) -> None:
        if not (span.trace_id and span.span_id):
            self.rejected += 1
            return
        # A sender's clock may be unset or far off, and a run that ends in the future could never be sealed.
        # The replacement does not use our own clock, so that it is the same when the span is sent again.
        if not 0 < span.start_ns < self._latest_ns:
            span.start_ns = span.end_ns if 0 < span.end_ns < self._latest_ns else 1
        if not span.start_ns <= span.end_ns < self._latest_ns:
            span.end_ns = span.start_ns
        self.spans.append(span)


def _read_request(request: Any, read_attributes: Callable[[Any], dict[str, Any]]) -> Batch:
    """Return the spans of a request in either encoding. In JSON, any field may be null."""
    batch = Batch()
    for resource_spans in request.resource_spans or ():
        resource = read_attributes((resource_spans.resource or _UNNAMED).attributes)
        for scope_spans in resource_spans.scope_spans or ():
            emitter = (scope_spans.scope or _UNNAMED).name or ""
            spans = scope_spans.spans or ()
            if len(batch.spans) + batch.rejected + len(spans) > MAX_SPANS:
                raise TooManySpans(f"one request or document has at most {MAX_SPANS:,} spans")
            for span in spans:
                batch.add(_read_span(span, emitter, resource, read_attributes))
    return batch


def _read_span(span: Any, emitter: str, resource: Any, read_attributes: Callable[[Any], Any]) -> Span:
    status = span.status or _NO_STATUS
    flags = span.flags or 0
    events = span.events
    return Span(
        trace_id=_read_id(span.trace_id, 16),
        span_id=_read_id(span.span_id, 8),
        parent_id=_read_id(span.parent_span_id, 8),
        name=span.name or "",
        emitter=emitter,
        attributes=read_attributes(span.attributes),
        start_ns=span.start_time_unix_nano or 0,
        end_ns=span.end_time_unix_nano or 0,
        failed=status.code in (2, "STATUS_CODE_ERROR"),
        message=status.message or "",
        events=[(event.name or "", read_attributes(event.attributes)) for event in events] if events else (),
        is_server=span.kind in (2, "SPAN_KIND_SERVER"),
        parent_is_remote=bool(flags & _FLAG_IS_REMOTE) if flags & _FLAG_HAS_IS_REMOTE else None,
        resource=resource,
    )


def _read_id(given: bytes | str | None, size: int) -> int:
    """Return an id of `size` bytes, or 0. In JSON it is hex, or base64 if protobuf's library wrote it."""
    if isinstance(given, str):
        try:
            given = bytes.fromhex(given) if len(given) == 2 * size else base64.b64decode(given)
        except ValueError:
            return 0
    return int.from_bytes(given) if given and len(given) == size else 0


# Protobuf


def decode_protobuf(body: bytes) -> Batch:
    # Only the `server` extra installs these, and reading JSON must work without it.
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    try:
        request = ExportTraceServiceRequest.FromString(body)
    except DecodeError as error:
        raise InvalidInputError(f"this is not an OTLP request in protobuf: {error}") from None
    return _read_request(request, _protobuf_attributes)


def _protobuf_attributes(attributes: Any) -> dict[str, Any]:
    return {each.key: each.value.string_value or _protobuf_value(each.value) for each in attributes}


def _protobuf_value(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return list(map(_protobuf_value, value.array_value.values))
    if kind == "kvlist_value":
        return _protobuf_attributes(value.kvlist_value.values)
    return getattr(value, kind) if kind else None


# JSON. Protobuf's own JSON parser cannot be used, because it reads OTLP's hex ids as base64.


class _Message(msgspec.Struct, rename="camel", gc=False):
    pass


class _Value(_Message):
    string_value: str | None = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    bytes_value: bytes | None = None
    array_value: "_Array | None" = None
    kvlist_value: "_KeyValueList | None" = None


class _Attribute(_Message):
    key: str = ""
    value: _Value | None = None


class _Array(_Message):
    values: list[_Value] | None = None


class _KeyValueList(_Message):
    values: list[_Attribute] | None = None


class _Named(_Message):
    """This is an event, a scope or a resource."""

    name: str | None = None
    attributes: list[_Attribute] | None = None


class _Status(_Message):
    code: int | str | None = None
    message: str | None = None


class _Span(_Named):
    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    flags: int | None = None
    kind: int | str | None = None
    start_time_unix_nano: int | None = None
    end_time_unix_nano: int | None = None
    events: list[_Named] | None = None
    status: _Status | None = None


class _ScopeSpans(_Message):
    scope: _Named | None = None
    spans: list[_Span] | None = None


class _ResourceSpans(_Message):
    resource: _Named | None = None
    scope_spans: list[_ScopeSpans] | None = None


class _Request(_Message):
    resource_spans: list[_ResourceSpans] | None = None


_decode_request = msgspec.json.Decoder(_Request, strict=False).decode
_UNNAMED = _Named()
_NO_STATUS = _Status()


def decode_json(text: bytes | str, *, must_have_spans: bool = False) -> Batch:
    try:
        request = _json_request(text)
        if request.resource_spans is None and must_have_spans:
            raise ValueError("it has no `resourceSpans`")
        return _read_request(request, _json_attributes)
    except TooManySpans:
        raise
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise InvalidInputError(f"this is not OTLP/JSON: {error}") from None


def _json_request(text: bytes | str) -> _Request:
    try:
        return _decode_request(text)
    except msgspec.DecodeError as error:
        if "surrogate" not in str(error):
            raise
    # JavaScript can cut a text in the middle of a surrogate pair. That must not cost the whole batch.
    rewritten = json.dumps(json.loads(text), ensure_ascii=False)
    return _decode_request(rewritten.encode(errors="replace"))


def _json_attributes(attributes: list[_Attribute] | None) -> dict[str, Any]:
    return {
        each.key: each.value.string_value or _json_value(each.value)
        for each in attributes or ()
        if each.value
    }


def _json_value(value: _Value) -> Any:
    if value.array_value:
        return list(map(_json_value, value.array_value.values or ()))
    if value.kvlist_value:
        return _json_attributes(value.kvlist_value.values)
    return next((each for each in msgspec.structs.astuple(value) if each is not None), None)


# Saved files

_BETWEEN_DOCUMENTS = re.compile(r"(?<=\}\n)(?=\s*+\{)")  # Inside a document, a comma would come between.
_BYTE_OFFSET = re.compile(r" \(byte (\d+)\)$")


def decode_file(file: IO[str]) -> Iterator[Batch | str]:
    """Yield each document's spans, or a message about what is wrong with it. Reading goes on after that."""
    is_empty = True
    for line_number, text in _documents_in(file):
        is_empty = False
        if len(text) > MAX_DOCUMENT_CHARACTERS:
            limit = MAX_DOCUMENT_CHARACTERS >> 20
            yield f"line {line_number}: a document has at most {limit} MiB; save one on each line"
            return
        try:
            yield decode_json(text, must_have_spans=True)
        except InvalidInputError as error:
            yield _with_line_number(str(error), text, line_number)
    if is_empty:
        yield "it is empty"


def _documents_in(file: IO[str]) -> Iterator[tuple[int, str]]:
    """Yield each document, with the number of its first line.

    A file has either one document on each line, or pretty-printed documents. The first line that looks
    like JSON, together with the line after it, shows which.
    """
    all_lines = enumerate(iter(partial(file.readline, MAX_DOCUMENT_CHARACTERS + 1), ""), 1)
    lines = ((number, line) for number, line in all_lines if line.strip())
    for number, line in lines:
        if line.lstrip().startswith(("{", "[")) and len(line) <= MAX_DOCUMENT_CHARACTERS:
            break
        yield number, line
    else:
        return
    next_number, next_line = next(lines, (0, ""))
    is_unfinished = line.rstrip().endswith(("{", "[", ","))
    if not next_line:
        yield number, line
    elif not is_unfinished or re.match(r'\s*{\s*"resourceSpans"', next_line):
        yield from chain([(number, line), (next_number, next_line)], lines)
    else:
        blank_lines = "\n" * (next_number - number - 1)
        text = line + blank_lines + next_line + file.read(MAX_DOCUMENT_CHARACTERS)
        for document in _BETWEEN_DOCUMENTS.split(text) if len(text) <= MAX_DOCUMENT_CHARACTERS else [text]:
            yield number, document
            number += document.count("\n")


def _with_line_number(message: str, document: str, first_line: int) -> str:
    """Put the line of an error before its message. In a long document, the line replaces the byte offset."""
    offset = _BYTE_OFFSET.search(message)
    lines_down = document.encode().count(b"\n", 0, int(offset[1])) if offset else 0
    if offset and lines_down:
        message = message[: offset.start()]
    return f"line {first_line + lines_down}: {message}"
