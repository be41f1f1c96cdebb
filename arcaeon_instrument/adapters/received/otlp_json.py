"""OTLP/JSON."""

import base64
import json
from typing import Any

import msgspec

from arcaeon_instrument.adapters.received.otlp import ERROR, SERVER, Batch, parent_is_remote
from arcaeon_instrument.adapters.spans.notes import Span
from arcaeon_instrument.errors import InvalidInputError


class _Message(msgspec.Struct, rename="camel", gc=False):
    pass


class _Value(_Message):
    string_value: str | None = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    bytes_value: bytes | None = None
    array_value: "_Array | None" = None
    kvlist_value: "_Members | None" = None


class _Attribute(_Message):
    key: str = ""
    value: _Value | None = None


class _Array(_Message):
    values: list[_Value] | None = None


class _Members(_Message):
    values: list[_Attribute] | None = None


class _Named(_Message):
    """An event, a scope or a resource."""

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


_decode = msgspec.json.Decoder(_Request, strict=False).decode
_NOTHING, _UNSET = _Named(), _Status()


def spans_in_json(text: bytes | str, *, must_have_spans: bool = False) -> Batch:
    batch = Batch()
    try:
        request = _request(text)
        if request.resource_spans is None and must_have_spans:
            raise ValueError("it has no `resourceSpans`")
        for of_resource in request.resource_spans or ():
            resource = _members((of_resource.resource or _NOTHING).attributes)
            for of_scope in of_resource.scope_spans or ():
                emitter = (of_scope.scope or _NOTHING).name or ""
                batch.expect(len(of_scope.spans or ()))
                for span in of_scope.spans or ():
                    batch.add(_span(span, emitter, resource))
    except InvalidInputError:
        raise
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise InvalidInputError(f"this is not OTLP/JSON: {error}") from None
    return batch


def _request(text: bytes | str) -> _Request:
    try:
        return _decode(text)
    except msgspec.DecodeError as error:
        if "surrogate" not in str(error):
            raise
    # JavaScript cuts text between the halves of a character, and that must not cost the whole batch.
    whole = json.dumps(json.loads(text), ensure_ascii=False)
    return _decode(whole.encode(errors="replace"))


def _span(span: _Span, emitter: str, resource: dict[str, Any]) -> Span:
    status = span.status or _UNSET
    return Span(
        _id(span.trace_id, 16),
        _id(span.span_id, 8),
        _id(span.parent_span_id, 8),
        span.name or "",
        emitter,
        _members(span.attributes),
        span.start_time_unix_nano or 0,
        span.end_time_unix_nano or 0,
        status.code in (ERROR, "STATUS_CODE_ERROR"),
        status.message or "",
        [(event.name or "", _members(event.attributes)) for event in span.events or ()],
        span.kind in (SERVER, "SPAN_KIND_SERVER"),
        parent_is_remote(span.flags or 0),
        resource,
    )


def _id(text: str | None, size: int) -> int:
    """Hex, as OTLP has it, or base64, as protobuf's own JSON has it. 0 for anything else."""
    try:
        raw = bytes.fromhex(text) if text and len(text) == 2 * size else base64.b64decode(text or "")
    except ValueError:
        return 0
    return int.from_bytes(raw) if len(raw) == size else 0


def _members(attributes: list[_Attribute] | None) -> dict[str, Any]:
    return {
        each.key: each.value.string_value or _plain(each.value) for each in attributes or () if each.value
    }


def _plain(value: _Value) -> Any:
    if value.array_value:
        return list(map(_plain, value.array_value.values or ()))
    if value.kvlist_value:
        return _members(value.kvlist_value.values)
    return next((each for each in msgspec.structs.astuple(value) if each is not None), None)
