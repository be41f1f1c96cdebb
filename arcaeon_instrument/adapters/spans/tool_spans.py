"""What a tool's span says of its call: the real values, and the true status."""

from collections import OrderedDict
from functools import lru_cache
from typing import Any

from arcaeon_instrument.adapters.spans.fields import Fields
from arcaeon_instrument.adapters.spans.notes import Note, Span
from arcaeon_instrument.adapters.spans.values import CUT, HIDDEN, PLACEHOLDERS, Absent, decoded, json_in
from arcaeon_instrument.adapters.spans.wrappers import Found, arguments_in, parameter_names, result_in
from arcaeon_instrument.ledger.authority import schema_hash

_IN_EVENTS = {"gen_ai.tool.message": ("arguments", "content"), "gen_ai.choice": ("result", "message")}
_STRINGIFY_ALL = ("ai", "gen_ai")  # Vercel's emitters, for which a result of "5" is a number
_MOST_LONE_NAMES = 10_000

_lone_names: OrderedDict[int, str] = OrderedDict()  # by a hash of the trace and the value


def note_lone_arguments(model: Span) -> None:
    """OpenInference drops the name of a tool's only argument. The model's request for the call has it."""
    for key, text in model.attributes.items():
        if key.endswith("tool_call.function.arguments") and key.startswith("llm.output_messages."):
            arguments = decoded(text)
            if type(arguments) is dict and len(arguments) == 1:
                ((name, value),) = arguments.items()
                _lone_names[hash((model.trace_id, str(value)))] = name
                if len(_lone_names) > _MOST_LONE_NAMES:
                    _lone_names.popitem(last=False)


def read_call(span: Span, fields: Fields, note: Note) -> None:
    for name, attributes in span.events:
        if name in _IN_EVENTS and _IN_EVENTS[name][1] in attributes:
            fields.setdefault(_IN_EVENTS[name][0], attributes[_IN_EVENTS[name][1]])
    schema, note.schema_hash = _schema(text) if type(text := fields.get("schema")) is str else (None, None)
    values, found = _decoded_values(span, fields), Found()
    if "arguments" in values:
        arguments = arguments_in(values["arguments"], schema, found)
        if type(arguments) is str and "openinference.span.kind" in span.attributes:
            names = parameter_names(schema)
            lone = names[0] if len(names) == 1 else _lone_names.get(hash((span.trace_id, arguments)))
            arguments = {lone: arguments} if lone else arguments  # named, so that a password is known for one
        note.values["arguments"] = arguments
    if "result" in values:
        is_strands = span.emitter.startswith("strands") or "gen_ai.tool.status" in span.attributes
        note.values["result"] = result_in(values["result"], found, bare_blocks=is_strands)
    if "absent" in values:
        note.values["absent"] = values["absent"]
    if "model" in fields:
        note.values["model"] = fields["model"]
    given = fields.get("tool_call_id") or found.tool_call_id or _id_in_metadata(span)
    if given and str(given) not in PLACEHOLDERS and len(str(given)) != span.longest_value:
        note.tool_call_id = str(given)
    note.came_over_mcp = found.came_over_mcp
    if note.status == "ok" and (found.failed or fields.get("status") in ("error", "failure")):
        note.status = "error"


def _decoded_values(span: Span, fields: Fields) -> dict[str, Any]:
    attributes, limit = span.attributes, span.longest_value
    values: dict[str, Any] = {}
    for name, side in (("arguments", "input.mime_type"), ("result", "output.mime_type")):
        if name not in fields:
            continue
        text, mime_type = fields[name], attributes.get(side)
        value = decoded(
            text,
            always_json=mime_type == "application/json" or span.emitter in _STRINGIFY_ALL,
            may_be_repr="openinference.span.kind" in attributes,
        )
        if value is CUT and name == "result" and len(text) != limit and _may_be_prose(text, mime_type):
            value = text
        if value is CUT:
            limit = len(text)  # whatever else is just as long was cut too
        elif type(value) is str and value == text and len(text) == limit:
            value = CUT
        elif text == "{}" and _hides_content(span):
            value = HIDDEN
        if isinstance(value, Absent):
            values.setdefault("absent", {})[name] = value.reason
        else:
            values[name] = json_in(value) if name == "arguments" and type(value) is str else value
    return values


def _may_be_prose(text: str, mime_type: Any) -> bool:
    return mime_type == "text/plain" or not (mime_type or text[:20].lstrip("[{ \n").startswith('"'))


def _hides_content(span: Span) -> bool:
    """Google ADK writes `{}` for both values. With content on, a result is never empty."""
    return span.attributes.get("gcp.vertex.agent.tool_response") == "{}"


def _id_in_metadata(span: Span) -> Any:
    metadata = decoded(span.attributes.get("metadata"))
    return metadata.get("lc_tool_call_id") if type(metadata) is dict else None


@lru_cache(maxsize=256)
def _schema(text: str) -> tuple[Any, str | None]:
    schema = decoded(text)
    return (schema, schema_hash(schema)) if type(schema) is dict else (None, None)
