"""Decoding OTLP, the OpenTelemetry protocol, into `Span`s.

A request is either protobuf or JSON. In both, each span is parsed by itself, into an object with the same
fields, which `_Reader` turns into a `Span`. So a span that cannot be read does not cost the others, and a
request of millions of empty parts is refused before it has filled the memory.
"""

import base64
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from arcaeon_instrument._internal.adapters.otel.spans import Span
from arcaeon_instrument._internal.adapters.otel.values import has_more_parts
from arcaeon_instrument._internal.adapters.otel.vocabularies import CLAUDE_CODE_PREFIX, from_claude_code
from arcaeon_instrument.errors import InvalidInputError

MAX_SPANS = 100_000
MAX_VALUES = 2_000_000  # This counts attributes and the members of lists, and each event as four.
MAX_JSON_PARTS = 5_000_000

_MAX_SHARED_CHARACTERS = 16 << 10  # Every span of a resource or a scope looks at their values again.
_LARGE_MESSAGE_BYTES = 256 << 10
_FLAG_HAS_IS_REMOTE = 0x100
_FLAG_IS_REMOTE = 0x200
_DAY_NS = 86_400 * 10**9
_BARE_NUMBER = re.compile(rb'Value"\s*:\s*(NaN|-?Infinity)')
_HIGH, _LOW = rb"\\u[dD][89abAB]..", rb"\\u[dD][c-fC-F].."
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_UNREADABLE = (ValueError, RecursionError, msgspec.MsgspecError)

T = TypeVar("T")


class TooLarge(InvalidInputError):
    """A request or a document has too many spans or values."""


class Batch:
    """This holds the usable spans of one request or document."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.rejected = 0  # This counts the spans that had no valid ids, or could not be read.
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
        if span.name.startswith(CLAUDE_CODE_PREFIX):
            span.attributes = from_claude_code(span.name, span.attributes, span.events)
        self.spans.append(span)


class _Reader:
    """This collects the spans of one request in either encoding. In JSON, any field may be null."""

    def __init__(self, read_value: "Callable[[_Reader, Any], Any]", most_values: float) -> None:
        self.batch = Batch()
        self._read_value = read_value
        self._values_left = most_values

    def count(self, values: int) -> None:
        self._values_left -= values
        if self._values_left < 0:
            raise TooLarge(f"one request has at most {MAX_VALUES:,} values")

    def add(self, parse: Callable[[T], Any], encoded: T, emitter: str, resource: dict[str, Any]) -> None:
        batch = self.batch
        if len(batch.spans) + batch.rejected >= MAX_SPANS:
            raise TooLarge(f"one request or document has at most {MAX_SPANS:,} spans")
        try:
            batch.add(self._span(parse(encoded), emitter[:256], resource))
        except TooLarge:
            raise
        except _UNREADABLE:
            batch.rejected += 1

    def resource(self, parse: Callable[[T], Any], encoded_attributes: Iterable[T]) -> dict[str, Any]:
        """Return a resource's attributes. One that cannot be read is left out, since many spans share it."""
        attributes: dict[str, Any] = {}
        for encoded in encoded_attributes:
            try:
                attributes |= self.attributes([parse(encoded)])
            except TooLarge:
                raise
            except _UNREADABLE:
                self.count(1)
        return {key: value for key, value in attributes.items() if len(str(value)) <= _MAX_SHARED_CHARACTERS}

    def attributes(self, attributes: Any) -> dict[str, Any]:
        if not attributes:
            return {}
        self.count(len(attributes))
        read = self._read_value
        return {
            each.key: each.value.string_value or read(self, each.value) for each in attributes if each.value
        }

    def values(self, values: Any) -> list[Any]:
        self.count(len(values))
        return [value and self._read_value(self, value) for value in values]

    def _span(self, span: Any, emitter: str, resource: dict[str, Any]) -> Span:
        status = span.status or _NO_STATUS
        flags = span.flags or 0
        events = span.events
        if events:
            self.count(4 * len(events))
        return Span(
            trace_id=_read_id(span.trace_id, 16),
            span_id=_read_id(span.span_id, 8),
            parent_id=_read_id(span.parent_span_id, 8),
            name=span.name or "",
            emitter=emitter,
            attributes=self.attributes(span.attributes),
            start_ns=_read_time(span.start_time_unix_nano),
            end_ns=_read_time(span.end_time_unix_nano),
            failed=status.code in (2, "STATUS_CODE_ERROR"),
            message=status.message or "",
            events=[(event.name or "", self.attributes(event.attributes)) for event in events]
            if events
            else (),
            is_server=span.kind in (2, "SPAN_KIND_SERVER"),
            parent_is_remote=bool(flags & _FLAG_IS_REMOTE) if flags & _FLAG_HAS_IS_REMOTE else None,
            resource=resource,
            has_dropped_attributes=bool(span.dropped_attributes_count),
        )


def _read_id(given: bytes | str | None, size: int) -> int:
    """Return an id of `size` bytes, or 0. In JSON it is hex, or base64 if protobuf's library wrote it."""
    if isinstance(given, str):
        try:
            given = bytes.fromhex(given) if len(given) == 2 * size else base64.b64decode(given)
        except ValueError:
            return 0
    return int.from_bytes(given) if given and len(given) == size else 0


def _read_time(given: Any) -> int:
    """Return a time in nanoseconds, or 0. JavaScript may write one as a float, or in two halves."""
    if type(given) is int:
        return given
    try:
        if type(given) is dict:
            return int(given["high"]) << 32 | int(given["low"]) & 0xFFFFFFFF
        return int(_number(given))
    except (TypeError, KeyError, ValueError, OverflowError):
        return 0


def _number(given: Any) -> Any:
    """Return the number that a text spells. Anything else is returned as it is."""
    if type(given) is str:
        with suppress(ValueError):
            return int(given)
        with suppress(ValueError):
            return float(given)
    return given


# Protobuf


def decode_protobuf(body: bytes) -> Batch:
    # Only the `server` extra installs these, and reading JSON must work without it.
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.common.v1.common_pb2 import KeyValue
    from opentelemetry.proto.trace.v1.trace_pb2 import Span as SpanMessage

    reader = _Reader(_protobuf_value, MAX_VALUES)
    fields_left = MAX_VALUES

    def fields(message: memoryview) -> Iterator[tuple[int, memoryview | None]]:
        nonlocal fields_left
        for field in _fields_in(message):
            fields_left -= 1
            if fields_left < 0:
                raise TooLarge(f"one request has at most {MAX_VALUES:,} values")
            yield field

    def parts(message: memoryview, number: int) -> Iterator[memoryview]:
        return (part for found, part in fields(message) if found == number and part is not None)

    def count_inner_fields(message: memoryview, descriptor: Any) -> None:
        for number, part in fields(message):
            field = descriptor.fields_by_number.get(number)
            if part and field and field.message_type:
                count_inner_fields(part, field.message_type)

    def parser(kind: Any) -> Callable[[memoryview], Any]:
        def parse(message: memoryview) -> Any:
            if len(message) > _LARGE_MESSAGE_BYTES:  # Once parsed, it could take fifty times its size.
                count_inner_fields(message, kind.DESCRIPTOR)
            try:
                return kind.FromString(message)
            except DecodeError as error:
                raise ValueError(str(error)) from None

        return parse

    parse_span, parse_attribute = parser(SpanMessage), parser(KeyValue)
    try:
        # The numbers are those of the fields in OTLP's trace.proto.
        for resource_spans in parts(memoryview(body), 1):
            attributes = (each for resource in parts(resource_spans, 1) for each in parts(resource, 1))
            resource = reader.resource(parse_attribute, attributes)
            for scope_spans in parts(resource_spans, 2):
                names = (name for scope in parts(scope_spans, 1) for name in parts(scope, 1))
                emitter = str(next(names, b""), "utf-8", "replace")
                for span in parts(scope_spans, 2):
                    reader.add(parse_span, span, emitter, resource)
    except TooLarge:
        raise
    except ValueError as error:
        raise InvalidInputError(f"this is not an OTLP request in protobuf: {error}") from None
    return reader.batch


def _fields_in(message: memoryview) -> Iterator[tuple[int, memoryview | None]]:
    """Yield each field's number, and its bytes if it has a length. The library parses all or nothing."""
    at = 0
    while at < len(message):
        tag, at = _read_varint(message, at)
        wire_type = tag & 7
        part = None
        if wire_type == 2:
            size, at = _read_varint(message, at)
            part = message[at : at + size]
            at += size
        elif wire_type == 0:
            _, at = _read_varint(message, at)
        elif wire_type in (1, 5):
            at += 8 if wire_type == 1 else 4
        if at > len(message) or tag < 8 or wire_type not in (0, 1, 2, 5):
            raise ValueError("a field is not valid, or is cut short")
        yield tag >> 3, part


def _read_varint(message: memoryview, at: int) -> tuple[int, int]:
    """Return the number that starts at `at`, and the position after it."""
    value = shift = 0
    while at < len(message) and shift < 70:
        byte = message[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
        shift += 7
    raise ValueError("a number is not valid, or is cut short")


def _protobuf_value(reader: _Reader, value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return reader.values(value.array_value.values)
    if kind == "kvlist_value":
        return reader.attributes(value.kvlist_value.values)
    return getattr(value, kind) if kind else None


# JSON. Protobuf's own JSON parser cannot be used, because it reads OTLP's hex ids as base64.


class _Message(msgspec.Struct, rename="camel", gc=False):
    pass


class _Value(_Message):
    """Senders put odd things in these, such as 1e+21 for an integer. They are kept as they are."""

    string_value: Any = None
    int_value: Any = None
    double_value: Any = None
    bool_value: Any = None
    bytes_value: Any = None
    array_value: "_Array | None" = None
    kvlist_value: "_KeyValueList | None" = None


class _Attribute(_Message):
    key: str = ""
    value: _Value | None = None


class _Array(_Message):
    values: list[_Value | None] | None = None


class _KeyValueList(_Message):
    values: list[_Attribute] | None = None


class _Event(_Message):
    name: str | None = None
    attributes: list[_Attribute] | None = None


class _Status(_Message):
    code: int | str | None = None
    message: str | None = None


class _Span(_Event):
    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    flags: int | None = None
    kind: int | str | None = None
    start_time_unix_nano: Any = None
    end_time_unix_nano: Any = None
    dropped_attributes_count: Any = None
    events: list[_Event] | None = None
    status: _Status | None = None


class _Scope(_Message):
    name: Any = None


class _ScopeSpans(_Message):
    scope: _Scope | None = None
    instrumentation_library: _Scope | None = None  # This is the older name, which Tempo still writes.
    spans: list[msgspec.Raw] | None = None


class _Resource(_Message):
    attributes: list[msgspec.Raw] | None = None


class _ResourceSpans(_Message):
    resource: _Resource | None = None
    scope_spans: list[_ScopeSpans] | None = None
    instrumentation_library_spans: list[_ScopeSpans] | None = None


class _Request(_Message):
    resource_spans: list[_ResourceSpans] | None = None
    batches: list[_ResourceSpans] | None = None  # This is Tempo's name for them.


def _repaired(text: bytes | msgspec.Raw) -> bytes:
    """Return JSON without what senders write and no strict parser takes: NaN, and half of a character."""
    whole = str(text, "utf-8-sig", "replace").encode()
    whole = _BARE_NUMBER.sub(rb'Value":"\1"', whole)
    # An escaped backslash is respelled first, so that it cannot be taken for the start of an escape.
    return _LONE_SURROGATE.sub(b"?", whole.replace(rb"\\", rb"\u005c"))


def _json_parser(kind: type[T]) -> Callable[[bytes | msgspec.Raw], T]:
    decode = msgspec.json.Decoder(kind, strict=False).decode

    def parse(text: bytes | msgspec.Raw) -> T:
        try:
            return decode(text)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeError) as error:
            first_error = error
        try:
            return decode(_repaired(text))
        except msgspec.DecodeError:
            raise first_error from None  # Its position is that of the text as it was given.

    return parse


_parse_request = _json_parser(_Request)
_parse_span = _json_parser(_Span)
_parse_attribute = _json_parser(_Attribute)
_NO_STATUS = _Status()


def decode_json(body: bytes | str) -> Batch:
    """Return the spans of a request."""
    body = body.encode() if isinstance(body, str) else body
    if has_more_parts(body, MAX_JSON_PARTS):
        raise TooLarge(f"one request has at most {MAX_JSON_PARTS:,} JSON objects, lists and commas")
    return decode_document(body, most_values=MAX_VALUES) or Batch()


def decode_document(text: bytes, *, most_values: float = float("inf")) -> Batch | None:
    """Return the spans of an OTLP/JSON document, or None if it is a JSON object of another kind."""
    try:
        request = _parse_request(text)
    except _UNREADABLE as error:
        raise InvalidInputError(f"this is not OTLP/JSON: {error}") from None
    resources = request.batches if request.resource_spans is None else request.resource_spans
    if resources is None:
        return None
    reader = _Reader(_json_value, most_values)
    for resource_spans in resources:
        attributes = resource_spans.resource.attributes if resource_spans.resource else None
        resource = reader.resource(_parse_attribute, attributes or ())
        for scope_spans in resource_spans.scope_spans or resource_spans.instrumentation_library_spans or ():
            scope = scope_spans.scope or scope_spans.instrumentation_library
            emitter = str(scope.name or "") if scope else ""
            for span in scope_spans.spans or ():
                reader.add(_parse_span, span, emitter, resource)
    return reader.batch


def _json_value(reader: _Reader, value: _Value) -> Any:
    if value.int_value is not None:
        return _number(value.int_value)
    if value.double_value is not None:
        number = _number(value.double_value)
        return float(number) if type(number) is int and number.bit_length() < 1024 else number
    if value.array_value:
        return reader.values(value.array_value.values or ())
    if value.kvlist_value:
        return reader.attributes(value.kvlist_value.values)
    if value.bytes_value is not None:
        with suppress(TypeError, ValueError):
            return base64.b64decode(value.bytes_value, validate=True)
        return value.bytes_value
    return value.string_value if value.bool_value is None else value.bool_value
