"""Reading the files in which people save traces.

A file holds one or more JSON documents, either one on each line or pretty-printed. A document is OTLP/JSON
(which Tempo also writes), Jaeger's JSON, a span as Python's console exporter prints it, or a list or a
wrapper of any of these.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import IO, Any

import msgspec

from arcaeon_instrument._internal.adapters.otel.spans import Span, parse_span
from arcaeon_instrument._internal.adapters.otel.values import member
from arcaeon_instrument._internal.adapters.otel.vocabularies import CALL_ROLES
from arcaeon_instrument._internal.adapters.receiver.otlp import Batch, decode_document
from arcaeon_instrument.errors import InvalidInputError

MAX_DOCUMENT_CHARACTERS = 256 << 20
MOST_FAULTS_NAMED = 20

_STARTS_A_DOCUMENT = re.compile(r"\s*(\{|\[\s*(\{|\]|$))")
_STARTS_AN_OTLP_LINE = re.compile(r'\{\s*"resourceSpans"')
_PART_OF_A_TRACE = re.compile(r'\A\{\n {4}"name": |^ {8}"span_id": "0x|"resourceSpans"', re.MULTILINE)
_BYTE_OFFSET = re.compile(r" \(byte (\d+)\)$")
_WRAPPERS = ("data", "traces", "trace", "result", "spans")
_OTHER_SIGNALS = {"resourceLogs", "resourceMetrics", "resource_metrics", "severity_number"}
_TOOL_IN_A_NAME = re.compile(r"(?i)(?<![a-z])(tool|tool_?call|function_?call)(?![a-z])")
_TOOL_IN_A_KEY = re.compile(r"(?i)(?<![a-z])tool(.?call)?.?(name|args|arguments|input)$")
_KEY_OF_A_KIND = re.compile(r"(?i)(type|kind)$")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ODD_SHAPE = (AttributeError, KeyError, TypeError, ValueError, OverflowError)


class _Faults:
    """This counts faults, and keeps the first few."""

    def __init__(self) -> None:
        self._named: list[str] = []
        self._count = 0

    def add(self, message: str) -> None:
        self._count += 1
        if self._count <= MOST_FAULTS_NAMED:
            self._named.append(message)

    def sentences(self) -> list[str]:
        more = self._count - len(self._named)
        return self._named + ([f"it has {more:,} more faults"] if more else [])


class TraceFile:
    """This reads one file. Once `batches` is exhausted, `faults` says what was wrong with it."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._faults = _Faults()
        self._faults_in_traces = _Faults()
        self._has_traces = False
        self._is_console_output = False
        self._has_calls = False
        self._lookalike: Span | None = None
        self._model_has_asked = False
        self._model_got_a_result = False
        self._is_empty = True

    def batches(self) -> Iterator[Batch]:
        """Yield the spans of each document. Reading goes on after a document that is not valid."""
        try:
            for line_number, text in self._documents():
                for document in _members_or_whole(text):
                    try:
                        for batch in self._batches_in(bytes(document)):
                            self._take_note_of(batch, line_number)
                            yield batch
                    except InvalidInputError as error:
                        self._add_unread(text, _with_line_number(str(error), text, line_number))
        except UnicodeDecodeError:
            self._add_fault("it is not UTF-8 text; save it as uncompressed JSON in UTF-8")

    def faults(self) -> list[str]:
        # The console exporter shares its output with whatever else the program prints.
        faults = (self._faults_in_traces if self._is_console_output else self._faults).sentences()
        if not self._has_traces:
            if self._is_empty and not faults:
                return ["it is empty"]
            layouts = "it has no traces from OTLP/JSON, Tempo, Jaeger or Python's console exporter"
            return [f"{layouts}: {faults[0]}" if faults else layouts]
        if self._lookalike and not self._has_calls:
            faults.append(
                f"spans such as {self._lookalike.name[:80]!r} look like tool calls, but none is understood; "
                "a tool's span needs the attribute gen_ai.tool.name, or another convention that is read here"
            )
        elif self._model_has_asked and self._model_got_a_result and not self._has_calls:
            faults.append(
                "its model's messages show that tools ran, but no tool has a span of its own; "
                "instrument the agent's framework as well as its model's client"
            )
        return faults

    def _add_fault(self, message: str) -> None:
        self._faults.add(message)
        self._faults_in_traces.add(message)

    def _add_unread(self, text: str, message: str) -> None:
        """Note some text that could not be read, and that may be the program's own output."""
        self._faults.add(message)
        if _PART_OF_A_TRACE.search(text):
            self._faults_in_traces.add(message)

    def _take_note_of(self, batch: Batch, line_number: int) -> None:
        self._has_traces = True
        if batch.rejected:
            self._add_fault(f"line {line_number}: spans without ids, or not readable: {batch.rejected:,}")
        for span in batch.spans:
            if self._has_calls:
                return
            with suppress(Exception):  # `Intake` reports a span that cannot be parsed.
                role = parse_span(span, {}).role
                self._has_calls = role in CALL_ROLES
                if role == "other" and not self._lookalike and _looks_like_a_tool_call(span):
                    self._lookalike = span
                elif role == "model":
                    # A request alone may only be structured output, and a result alone an earlier turn's.
                    self._model_has_asked |= '"tool_call"' in _messages_of(span, "output")
                    self._model_got_a_result |= '"tool_call_response"' in _messages_of(span, "input")

    def _documents(self) -> Iterator[tuple[int, str]]:
        """Yield each document, with the number of its first line.

        A line belongs to the document before it if JSON's punctuation joins the two.
        """
        lines: list[str] = []
        first_number = size = 0
        last_mark = ""
        for number, line in enumerate(iter(partial(self._file.readline, MAX_DOCUMENT_CHARACTERS + 1), ""), 1):
            stripped = line.strip()
            self._is_empty &= not stripped
            if lines and stripped and not _continues(lines, last_mark, line, stripped):
                yield first_number, "".join(lines)
                lines = []
            if not lines:
                size = 0
                first_number = number
            size += len(line)
            if size > MAX_DOCUMENT_CHARACTERS:
                limit = MAX_DOCUMENT_CHARACTERS >> 20
                self._add_fault(
                    f"line {first_number}: a document has at most {limit} MiB; save one on each line"
                )
                return
            if lines or _STARTS_A_DOCUMENT.match(line):
                lines.append(line)
                last_mark = stripped[-1:] or last_mark
            elif stripped:
                self._add_unread(line, f"line {number}: this is not JSON")
                if stripped.endswith(
                    "{"
                ):  # A span follows text without a line's end, such as a streamed reply.
                    lines = ["{\n"]
                    last_mark = "{"
        if lines:
            yield first_number, "".join(lines)

    def _batches_in(self, text: bytes) -> Iterator[Batch]:
        if text.lstrip().startswith(b"{") and (batch := decode_document(text)):
            yield batch
            return
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InvalidInputError(f"this is not JSON: {error}") from None
        yield from self._batches_of(value, depth=4)

    def _batches_of(self, value: Any, depth: int) -> Iterator[Batch]:
        keys = value.keys() if type(value) is dict else set()
        if type(value) is list and depth:
            for each in value:
                yield from self._batches_of(each, depth - 1)
        elif "resourceSpans" in keys or "batches" in keys:
            yield decode_document(json.dumps(value).encode()) or Batch()
        elif "spans" in keys and ("processes" in keys or "traceID" in keys):
            yield _batch_of(value["spans"], partial(_jaeger_span, value.get("processes")))
        elif member(member(value, "context"), "span_id") is not None:
            self._is_console_output = True
            yield _batch_of([value], _console_span)
        elif depth and (wrapper := next((name for name in _WRAPPERS if name in keys), None)):
            yield from self._batches_of(value[wrapper], depth - 1)
        elif _OTHER_SIGNALS.isdisjoint(keys):
            raise InvalidInputError("this JSON has no `resourceSpans`, and is no other kind of trace")


def _members_or_whole(text: str) -> Sequence[bytes | msgspec.Raw]:
    """Split a JSON list, so that its members are parsed one at a time, and a bad one costs no other."""
    with suppress(msgspec.MsgspecError, RecursionError):
        return msgspec.json.decode(text, type=list[msgspec.Raw])
    return [text.encode()]


def _continues(lines: list[str], last_mark: str, line: str, stripped: str) -> bool:
    if lines == ["{\n"]:
        return stripped[0] in '"}'  # Otherwise that brace was the end of the program's own text.
    if last_mark in "{[,:":
        # In a file with a document on each line, one that is cut short must not swallow the next.
        is_cut_short = len(lines) == 1 and _STARTS_AN_OTLP_LINE.match(lines[0])
        return not (is_cut_short and _STARTS_AN_OTLP_LINE.match(line))
    return stripped[0] in "}],"


def _with_line_number(message: str, document: str, first_line: int) -> str:
    """Put the line of an error before its message. In a long document, the line replaces the byte offset."""
    offset = _BYTE_OFFSET.search(message)
    lines_down = document.encode().count(b"\n", 0, int(offset[1])) if offset else 0
    if offset and lines_down:
        message = message[: offset.start()]
    return f"line {first_line + lines_down}: {message}"


def _messages_of(model: Span, direction: str) -> str:
    """Return a model's messages as text with JSON's quotes. A span may have them as text or as a list."""
    return str(model.attributes.get(f"gen_ai.{direction}.messages")).replace("'", '"')


def _looks_like_a_tool_call(span: Span) -> bool:
    return bool(_TOOL_IN_A_NAME.search(span.name)) or any(
        _TOOL_IN_A_KEY.search(key) or (_KEY_OF_A_KIND.search(key) and _TOOL_IN_A_NAME.search(str(value)))
        for key, value in span.attributes.items()
    )


# Layouts other than OTLP


def _batch_of(spans: Any, convert: Any) -> Batch:
    batch = Batch()
    for span in spans if type(spans) is list else ():
        try:
            # This also replaces half a character, which no later step could store.
            batch.add(convert(msgspec.json.decode(_storable_json(span))))
        except (*_ODD_SHAPE, RecursionError, msgspec.MsgspecError):
            batch.rejected += 1
    return batch


def _storable_json(value: Any) -> bytes:
    value = json.loads(json.dumps(value), parse_constant=str)
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def _jaeger_span(processes: Any, span: dict[str, Any]) -> Span:
    """Convert a span of Jaeger's query API, which keeps OpenTelemetry's own fields among its tags."""
    tags = _jaeger_tags(span.get("tags"))
    process = span.get("process") or member(processes, span.get("processID", "")) or {}
    references = [each for each in span.get("references") or () if each.get("refType") != "FOLLOWS_FROM"]
    events = [_jaeger_tags(log.get("fields")) for log in span.get("logs") or ()]
    start_ns = int(span["startTime"]) * 1000
    return Span(
        trace_id=_read_id(span["traceID"], 128),
        span_id=_read_id(span["spanID"], 64),
        parent_id=_read_id(references[0]["spanID"] if references else span.get("parentSpanID"), 64),
        name=str(span.get("operationName") or ""),
        emitter=str(tags.get("otel.scope.name") or tags.get("otel.library.name") or ""),
        attributes=tags,
        start_ns=start_ns,
        end_ns=start_ns + int(span.get("duration") or 0) * 1000,
        failed=tags.get("otel.status_code") == "ERROR" or tags.get("error") in (True, "true"),
        message=str(tags.get("otel.status_description") or ""),
        events=[(str(fields.get("event", "")), fields) for fields in events],
        is_server=tags.get("span.kind") == "server",
        resource={"service.name": process.get("serviceName") or "", **_jaeger_tags(process.get("tags"))},
    )


def _jaeger_tags(tags: Any) -> dict[str, Any]:
    return {str(tag["key"]): tag.get("value") for tag in tags or ()}


def _console_span(span: dict[str, Any]) -> Span:
    """Convert a span as the Python SDK's `to_json` writes it. any-agent and Phoenix save nearly the same."""
    status = span.get("status") or span
    resource = span.get("resource") or {}
    return Span(
        trace_id=_read_id(span["context"]["trace_id"], 128),
        span_id=_read_id(span["context"]["span_id"], 64),
        parent_id=_read_id(span.get("parent_id") or member(span.get("parent"), "span_id"), 64),
        name=str(span.get("name") or ""),
        emitter=str(member(span.get("instrumentation_scope"), "name") or ""),
        attributes=dict(span.get("attributes") or {}),
        start_ns=_read_time(span.get("start_time")),
        end_ns=_read_time(span.get("end_time")),
        failed=str(member(status, "status_code")).upper().endswith("ERROR"),
        message=str(member(status, "description") or span.get("status_message") or ""),
        events=[(str(each["name"]), dict(each.get("attributes") or {})) for each in span.get("events") or ()],
        is_server=str(span.get("kind")).upper().endswith("SERVER"),
        resource=dict(resource.get("attributes", resource) or {}) if type(resource) is dict else {},
    )


def _read_id(given: Any, bits: int) -> int:
    """Return an id that is given as a number or in hex, or 0 if there is none."""
    number = given if type(given) is int else int(given or "0", 16)
    if not 0 <= number < 1 << bits:
        raise ValueError("the id is too long")
    return number


def _read_time(given: Any) -> int:
    """Return nanoseconds, from nanoseconds or from ISO 8601."""
    if type(given) is not str:
        return int(given or 0)
    moment = datetime.fromisoformat(given)
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000
