"""Reading one span, without looking at its neighbours.

A `Span` is a span as it arrives, from the SDK or in OTLP. `parse_span` reduces it to a `ParsedSpan`,
which holds only what a record needs and no longer depends on a vocabulary. The rest of this module is
the steps of `parse_span`: the span's role, its failure, a tool's values, and a model's usage.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any
from zlib import crc32

import msgspec

from arcaeon_instrument._internal.adapters.otel.values import (
    CUT,
    HIDDEN,
    Absent,
    WrapperInfo,
    decode,
    member,
    parameter_names,
    parse_if_json,
    unwrap_arguments,
    unwrap_result,
)
from arcaeon_instrument._internal.adapters.otel.vocabularies import (
    CALL_ROLES,
    COMMON_EXCEPTION_NAMES,
    CONTROL_FLOW,
    FIELDS_IN_EVENTS,
    GENAI,
    NOT_RUN,
    OPENINFERENCE,
    OPENLLMETRY,
    PLACEHOLDERS,
    VOCABULARIES,
    Role,
)
from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.ledger.entries import Status, schema_hash
from arcaeon_instrument._internal.recording.options import Price
from arcaeon_instrument._internal.recording.runs import amount
from arcaeon_instrument._internal.recording.scope import EMPTY, METADATA_KEYS, Scope, scope_in, scope_in_span

Fields = dict[str, Any]  # These are a span's attributes, under the field names of `vocabularies`.
TokensAndCost = tuple[int | None, float | None]

_MAX_TOKENS = 10**12
_MAX_CACHED_CHARACTERS = 128 << 10
_ROLE_PRECEDENCE: tuple[Role, ...] = ("mcp_client", "tool", "model", "agent", "step", "other")
_OPERATIONS_IN_NAMES = ("execute_tool", "invoke_agent", "invoke_workflow")
_SUMMARY_TOOLS = ("(merged tools)", "(merged)")  # Google ADK adds such a span after parallel calls.
_ALWAYS_JSON_EMITTERS = ("ai", "gen_ai")  # Vercel encodes every value, so its result "5" is a number.
# OpenLLMetry gives LangChain's metadata under these names.
_TRACELOOP_KEYS = tuple(f"traceloop.association.properties.{key}" for key in METADATA_KEYS)
_TOKEN_FIELDS = ("input_tokens", "output_tokens", "total_tokens")

_ROLES_BY_MARKER = {vocabulary.marker: vocabulary.roles for vocabulary in VOCABULARIES}
_FIELD_BY_ATTRIBUTE = {
    attribute: field
    for vocabulary in VOCABULARIES
    for field, attributes in vocabulary.fields.items()
    for attribute in attributes.split()
}
_ATTRIBUTE_RANK = {attribute: rank for rank, attribute in enumerate(_FIELD_BY_ATTRIBUTE)}
_READ_ATTRIBUTES = frozenset(
    {*_FIELD_BY_ATTRIBUTE, *_ROLES_BY_MARKER, "metadata", "error.type", "input.mime_type", "output.mime_type"}
)

# These are the names of single arguments that models asked for, by a hash of the trace id and the value.
_argument_names: BoundedDict[int, str] = BoundedDict(10_000)


class Span(msgspec.Struct, gc=False):
    """This is a span in the one form that every source is converted to."""

    trace_id: int
    span_id: int
    parent_id: int
    name: str
    emitter: str  # This is the name of the instrumentation scope.
    attributes: Mapping[str, Any]
    start_ns: int
    end_ns: int = 0
    failed: bool = False
    message: str = ""
    events: Sequence[tuple[str, Mapping[str, Any]]] = ()
    is_server: bool = False
    parent_is_remote: bool | None = None  # It is None if the sender does not say.
    resource: Mapping[str, Any] = {}
    value_limit: int | None = None  # The SDK cuts attributes at this length, where that is known.
    has_dropped_attributes: bool = False

    @property
    def is_described_late(self) -> bool:
        """Say whether the span may get its role only as it ends, as OpenInference's spans do."""
        is_open = not self.end_ns
        is_unmarked = OPENINFERENCE.marker not in self.attributes
        return is_open and is_unmarked and self.emitter.startswith("openinference.")


class ParsedSpan(
    msgspec.Struct,
    omit_defaults=True,
    gc=False,
    rename={"emitter_hash": "voice", "received_at": "received", "pseudonyms": "pseudonym"},
):
    """This is what is kept of a span. The inbox stores it as JSON, so the stored names must not change."""

    span_id: int
    parent_id: int
    start_ns: int
    end_ns: int
    role: Role = "other"
    name: str = ""  # This names the tool or the agent.
    emitter_hash: int = 0  # Nested spans can describe the same call only if their emitters differ.
    status: Status = "ok"
    scope: Scope = EMPTY
    values: dict[str, Any] = {}  # All content is in here, so that it is masked and erased together.
    tool_call_id: str | None = None
    schema_hash: str | None = None
    schemas: dict[str, str] = {}  # These are the schema hashes of the tools that a model was offered.
    came_over_mcp: bool = False
    usage: TokensAndCost | None = None
    # The remaining fields are set only on spans that are seen after they have ended.
    is_top: bool | None = False  # A top span has no parent in its own process. None means unknown.
    service: str = ""
    pseudonyms: tuple[str, ...] = ()  # These replace subjects whose ids may not be stored.
    received_at: float = 0
    was_overdue: bool = False  # An overdue span has already waited the full time for its root.
    values_written: int | None = (
        None  # Its call was written when overdue, with this many of a request's values.
    )


def parse_span(span: Span, prices: Mapping[str, Price]) -> ParsedSpan:
    """Return what a span says, in whichever vocabularies it uses. The span need not have ended."""
    fields = _fields_of(span)
    role = _role_of(span, fields)
    parsed = ParsedSpan(span.span_id, span.parent_id, span.start_ns, span.end_ns, role)
    parsed.scope = _scope_of(span)
    for name in ("conversation", "host_run_id", "provider"):
        if name in fields and _is_given(fields[name]):
            parsed.values[name] = fields[name]
    if "agent_version" in fields and _is_given(fields["agent_version"]):
        parsed.scope = parsed.scope.over(Scope(agent_version=str(fields["agent_version"])))
    if span.failed or span.events or "error.type" in span.attributes:
        _read_failure(span, parsed)
    if role in CALL_ROLES:
        _read_call(span, fields, parsed)
    elif role != "other":
        _read_agent_or_model(span, fields, parsed, prices)
    return parsed


def is_read(attribute: object) -> bool:
    """Return whether an attribute can matter to a span's role, its values or its scope."""
    return attribute in _READ_ATTRIBUTES or "arcaeon" in str(attribute)


def tool_of(span: Span) -> str | None:
    """Return the name of the tool, if this is a tool's span."""
    fields = _fields_of(span)
    return _tool_name(span, fields) if _role_of(span, fields) == "tool" else None


def _fields_of(span: Span) -> Fields:
    attributes = span.attributes
    known = attributes.keys() & _ATTRIBUTE_RANK.keys()
    # The preferred attribute of a field comes last, so that it overwrites the others.
    ordered = sorted(known, key=_ATTRIBUTE_RANK.__getitem__, reverse=True)
    return {_FIELD_BY_ATTRIBUTE[key]: attributes[key] for key in ordered}


def _role_of(span: Span, fields: Fields) -> Role:
    attributes = span.attributes
    markers = attributes.keys() & _ROLES_BY_MARKER.keys()
    roles = [_ROLES_BY_MARKER[marker].get(str(attributes[marker]), "other") for marker in markers]
    if GENAI.marker not in attributes:
        operation = span.name.partition(" ")[0]
        if operation in _OPERATIONS_IN_NAMES:
            roles.append(GENAI.roles[operation])
        elif not roles:
            roles.append(_role_without_marker(span, fields))
    role = roles[0] if len(roles) == 1 else min(roles, key=_ROLE_PRECEDENCE.index)
    if role == "tool" and _tool_name(span, fields) in _SUMMARY_TOOLS:
        return "other"
    return "mcp_server" if role == "mcp_client" and span.is_server else role


def _role_without_marker(span: Span, fields: Fields) -> Role:
    if "gen_ai.tool.name" in span.attributes or "ai.toolCall.name" in span.attributes:
        return "tool"
    if "agent_name" in span.attributes and span.name == "agent run":
        return "agent"
    if "input_tokens" in fields or "output_tokens" in fields:
        return "model"
    return "step" if span.is_described_late else "other"


def _scope_of(span: Span) -> Scope:
    scope = scope_in_span(span.attributes)
    if OPENLLMETRY.marker in span.attributes:
        scope = scope.over(scope_in(span.attributes, _TRACELOOP_KEYS))
    metadata = span.attributes.get("metadata", "")  # OpenInference puts LangChain's metadata here.
    if "arcaeon_" in str(metadata):
        metadata = decode(metadata)
        if type(metadata) is dict:
            return scope.over(scope_in(metadata, METADATA_KEYS))
    return scope


def _is_given(value: Any) -> bool:
    return type(value) in (str, int) and value != "" and value not in PLACEHOLDERS


def _read_failure(span: Span, parsed: ParsedSpan) -> None:
    exception = next((attributes for name, attributes in span.events[::-1] if name == "exception"), {})
    declared_type = span.attributes.get("error.type")
    module, _, error_type = str(exception.get("exception.type") or declared_type or "").rpartition(".")
    status, packages = CONTROL_FLOW.get(error_type, ("error", ()))
    # A common name without its module is taken to belong to whichever library made the span.
    origin = module or (span.emitter.replace("-", "_") if error_type in COMMON_EXCEPTION_NAMES else "")
    if origin and origin.partition(".")[0] not in packages:
        status = "error"  # This is the application's own exception, which only has the same name.
    escaped = str(exception.get("exception.escaped")).lower() == "true"
    if not (span.failed or declared_type or escaped or status == "paused"):
        return  # The exception was handled inside the span.
    parsed.status = status
    if status in ("error", "cancelled"):
        message = exception.get("exception.message") or span.message
        if parsed.role in CALL_ROLES and _is_given(message):  # A run keeps only the error's type.
            parsed.values["error"] = str(message)
        if _is_given(error_type):
            parsed.values["error_type"] = error_type


# The spans of tools


def _read_call(span: Span, fields: Fields, parsed: ParsedSpan) -> None:
    parsed.name = _tool_name(span, fields)
    parsed.emitter_hash = crc32(f"{span.emitter}\n{span.name}\n{span.is_server}".encode(errors="replace"))
    for event, attributes in span.events:
        if event in FIELDS_IN_EVENTS:
            field, key = FIELDS_IN_EVENTS[event]
            if key in attributes:
                fields.setdefault(field, attributes[key])
    schema = None
    if type(fields.get("schema")) is str:
        schema, parsed.schema_hash = _cached_if_short(_schema_and_hash, fields["schema"])

    is_retriever = _is_retriever(span)
    if is_retriever and "result" not in fields and (documents := _documents_of(span)):
        fields["result"] = documents
    values = _decode_values(span, fields)
    info = WrapperInfo()
    if "arguments" in values:
        arguments = unwrap_arguments(values["arguments"], schema, info)
        if type(arguments) is str and is_retriever:
            arguments = {"query": arguments}
        elif type(arguments) is str and OPENINFERENCE.marker in span.attributes:
            arguments = _name_single_argument(arguments, schema, span.trace_id)
        values["arguments"] = arguments
    if "result" in values:
        is_strands = span.emitter.startswith("strands") or "gen_ai.tool.status" in span.attributes
        values["result"] = unwrap_result(values["result"], info, bare_blocks=is_strands)
    if "model" in fields:
        values["model"] = fields["model"]
    parsed.values.update(values)

    parsed.tool_call_id = _tool_call_id(span, fields, info)
    parsed.came_over_mcp = info.came_over_mcp
    if parsed.status == "ok" and (info.failed or fields.get("status") in ("error", "failure")):
        parsed.status = "error"
    elif fields.get("status") == NOT_RUN:
        parsed.status = "not_run"


def _is_retriever(span: Span) -> bool:
    attributes = span.attributes
    return attributes.get(OPENINFERENCE.marker) == "RETRIEVER" or attributes.get(GENAI.marker) == "retrieval"


def _documents_of(span: Span) -> list[dict[str, Any]]:
    """Return the documents that OpenInference spreads over attributes such as `retrieval.documents.0.id`."""
    documents: dict[str, dict[str, Any]] = {}
    for key, value in span.attributes.items():
        if key.startswith("retrieval.documents."):
            position, _, field = key.removeprefix("retrieval.documents.").partition(".document.")
            documents.setdefault(position, {})[field] = value
    return list(documents.values())


def _tool_name(span: Span, fields: Fields) -> str:
    """Return the tool's name, or an empty string if the span does not give it yet."""
    declared = str(fields.get("tool") or "")
    if declared and len(declared) != span.value_limit:
        return declared
    in_span_name = span.name.partition("execute_tool ")[2] or span.name.partition("tools/call ")[2]
    if in_span_name or declared:
        return in_span_name or declared
    if _is_retriever(span):
        return str(span.attributes.get("gen_ai.data_source.id") or span.name)
    # The OpenAI Agents SDK names a tool's span after the tool from the start. It also marks a handoff as
    # a tool, but names that only at its end.
    is_named_early = span.emitter.endswith(".openai_agents") and not span.name.startswith("handoff")
    return span.name if span.end_ns or is_named_early else ""


def _tool_call_id(span: Span, fields: Fields, info: WrapperInfo) -> str | None:
    given = fields.get("tool_call_id") or info.tool_call_id
    given = given or member(decode(span.attributes.get("metadata")), "lc_tool_call_id")
    if not given or str(given) in PLACEHOLDERS or len(str(given)) == span.value_limit:
        return None
    return str(given)


def _decode_values(span: Span, fields: Fields) -> dict[str, Any]:
    """Return the arguments and the result. One that is hidden or cut is listed under "absent" instead."""
    attributes = span.attributes
    limit = span.value_limit
    values: dict[str, Any] = {}
    for name, mime_key in (("arguments", "input.mime_type"), ("result", "output.mime_type")):
        if name not in fields:
            if span.has_dropped_attributes and span.end_ns:
                values.setdefault("absent", {})[name] = CUT.reason
            continue
        text = fields[name]
        mime_type = attributes.get(mime_key)
        always_json = mime_type == "application/json" or span.emitter in _ALWAYS_JSON_EMITTERS
        value = decode(text, always_json=always_json, may_be_repr=OPENINFERENCE.marker in attributes)
        if value is CUT and name == "result" and len(text) != limit and _may_be_prose(text, mime_type):
            value = text
        if value is CUT:
            limit = len(text)  # This reveals the limit, so a result of the same length was cut too.
        elif type(value) is str and value == text and len(text) == limit:
            value = CUT
        elif text == "{}" and attributes.get("gcp.vertex.agent.tool_response") == "{}":
            value = HIDDEN  # Google ADK hides both values as `{}`. Its real results are never empty.
        if isinstance(value, Absent):
            values.setdefault("absent", {})[name] = value.reason
        elif name == "arguments" and type(value) is str:
            values[name] = parse_if_json(value)  # Some frameworks encode the arguments twice.
        else:
            values[name] = value
    return values


def _may_be_prose(text: str, mime_type: Any) -> bool:
    """Say whether a text that looks like cut JSON may be plain text that begins with a bracket."""
    if mime_type:
        return bool(mime_type == "text/plain")
    return not text[:20].lstrip("[{ \n").startswith('"')


def _cached_if_short(read: Any, text: str) -> Any:
    """Call a cached function, but keep a sender's huge text out of its cache."""
    return read(text) if len(text) <= _MAX_CACHED_CHARACTERS else read.__wrapped__(text)


@lru_cache(maxsize=256)
def _schema_and_hash(text: str) -> tuple[Any, str | None]:
    schema = decode(text)
    return (schema, schema_hash(schema)) if type(schema) is dict else (None, None)


def _name_single_argument(value: str, schema: Any, trace_id: int) -> Any:
    """Restore the name that OpenInference drops from a tool's only argument, since masking goes by names."""
    names = parameter_names(schema)
    name = names[0] if len(names) == 1 else _argument_names.get(hash((trace_id, value)))
    return {name: value} if name else value


# The spans of agents and models


def _read_agent_or_model(span: Span, fields: Fields, parsed: ParsedSpan, prices: Mapping[str, Price]) -> None:
    if parsed.role != "model":
        in_span_name = span.name.partition(" ")[2] if span.name.startswith("invoke_") else ""
        parsed.name = str(fields.get("agent") or in_span_name or span.name)
    elif OPENINFERENCE.marker in span.attributes:
        _remember_argument_names(span)
    parsed.usage = _usage(fields, prices)
    if type(fields.get("definitions")) is str:
        parsed.schemas = _cached_if_short(_schema_hashes, fields["definitions"])


def _remember_argument_names(model: Span) -> None:
    """Keep the name of each single argument that a model asked for, for `_name_single_argument`."""
    for key, text in model.attributes.items():
        if key.endswith("tool_call.function.arguments") and key.startswith("llm.output_messages."):
            arguments = decode(text)
            if type(arguments) is dict and len(arguments) == 1:
                name, value = arguments.popitem()
                _argument_names[hash((model.trace_id, str(value)))] = name


def _usage(fields: Fields, prices: Mapping[str, Price]) -> TokensAndCost | None:
    """Return the tokens and the cost that a span reports, or None if it has no valid token count."""
    counts = {}
    for field in (*_TOKEN_FIELDS, "cache_read", "cache_creation"):
        try:
            if field in fields and 0 <= int(fields[field]) <= _MAX_TOKENS:
                counts[field] = int(fields[field])
        except (TypeError, ValueError, OverflowError):
            continue
    if counts.keys().isdisjoint(_TOKEN_FIELDS):
        return None
    tokens_in = counts.get("input_tokens", 0)
    tokens_out = counts.get("output_tokens", 0)
    cost = amount(fields["cost"]) if "cost" in fields else None
    if cost is None and "input_tokens" in counts and (price := prices.get(str(fields.get("model")))):
        usage = {"input_tokens": tokens_in, "output_tokens": tokens_out, "input_token_details": counts}
        cost = amount(price.of(usage))
    return max(counts.get("total_tokens", 0), tokens_in + tokens_out), cost


@lru_cache(maxsize=32)
def _schema_hashes(definitions: str) -> dict[str, str]:
    """Return the schema hash of each tool in the JSON list of tools that a model was offered."""
    tools = decode(definitions)
    hashes = {}
    for entry in tools if type(tools) is list else ():
        tool = entry.get("function", entry) if type(entry) is dict else None
        schema = member(tool, "parameters") or member(tool, "inputSchema") or member(tool, "input_schema")
        if type(schema) is dict:
            hashes[str(member(tool, "name"))] = schema_hash(schema)
    return hashes
