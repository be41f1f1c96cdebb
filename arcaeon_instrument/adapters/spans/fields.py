"""What a span is, and its fields, in whichever vocabularies it mixes."""

from typing import Any

from arcaeon_instrument.adapters.spans.notes import Role, Span
from arcaeon_instrument.adapters.spans.vocabularies import GENAI, VOCABULARIES

Fields = dict[str, Any]

_PRECEDENCE: tuple[Role, ...] = ("mcp_client", "tool", "model", "agent", "step", "other")
_SYNTHETIC = ("(merged tools)", "(merged)")  # a summary of parallel calls
_KNOWN_BY_NAME = ("execute_tool", "invoke_agent", "invoke_workflow")
_ROLES = {vocabulary.marker: vocabulary.roles for vocabulary in VOCABULARIES}
_FIELD_OF = {
    key: field for each in VOCABULARIES for field, keys in each.fields.items() for key in keys.split()
}
_RANK = {key: rank for rank, key in enumerate(_FIELD_OF)}


def fields_of(span: Span) -> Fields:
    attributes = span.attributes
    worst_first = sorted(attributes.keys() & _RANK.keys(), key=_RANK.__getitem__, reverse=True)
    return {_FIELD_OF[key]: attributes[key] for key in worst_first}


def role_of(span: Span, fields: Fields) -> Role:
    attributes = span.attributes
    roles = [_ROLES[key].get(str(attributes[key]), "other") for key in attributes.keys() & _ROLES.keys()]
    if GENAI.marker not in attributes:
        if (operation := span.name.partition(" ")[0]) in _KNOWN_BY_NAME:
            roles.append(GENAI.roles[operation])
        elif not roles:
            roles.append(_unmarked(span, fields))
    role = roles[0] if len(roles) == 1 else min(roles, key=_PRECEDENCE.index)
    if role == "tool" and tool_name(span, fields) in _SYNTHETIC:
        return "other"
    return "mcp_server" if role == "mcp_client" and span.is_server else role


def _unmarked(span: Span, fields: Fields) -> Role:
    if "gen_ai.tool.name" in span.attributes or "ai.toolCall.name" in span.attributes:
        return "tool"
    if "agent_name" in span.attributes and span.name == "agent run":
        return "agent"
    if "input" in fields or "output" in fields:
        return "model"
    # OpenInference sets even its marker only as a span ends.
    return "step" if is_undecided(span) else "other"


def is_undecided(span: Span) -> bool:
    return not span.end_ns and span.emitter.startswith("openinference.")


def tool_name(span: Span, fields: Fields) -> str:
    """Empty if the span does not say yet."""
    given, in_name = str(fields.get("tool") or ""), ""
    for operation in ("execute_tool ", "tools/call "):
        in_name = in_name or span.name.partition(operation)[2]
    if given and len(given) != span.longest_value:
        return given
    # The OpenAI Agents SDK marks a handoff as a tool, and names it only at its end.
    is_named = span.end_ns or (
        span.emitter.endswith(".openai_agents") and not span.name.startswith("handoff")
    )
    return in_name or given or (span.name if is_named else "")
