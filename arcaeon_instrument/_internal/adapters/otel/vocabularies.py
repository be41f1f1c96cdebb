"""The names that frameworks use to describe their work in spans.

A vocabulary is one convention for span attributes, and a span may mix several. To read another
convention, add a `Vocabulary` to `VOCABULARIES`. The module `spans` applies these tables.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from arcaeon_instrument._internal.ledger.entries import Status

# A role says what a span stands for. A "step" is a part of an agent, or the agent itself if no other
# step or agent encloses it.
Role = Literal["tool", "mcp_client", "mcp_server", "model", "agent", "step", "other"]
CALL_ROLES: frozenset[Role] = frozenset({"tool", "mcp_client", "mcp_server"})
MCP_ROLES: frozenset[Role] = frozenset({"mcp_client", "mcp_server"})
AGENT_ROLES: frozenset[Role] = frozenset({"agent", "step"})


class Vocabulary(NamedTuple):
    marker: str  # This attribute says what kind of span it is.
    roles: dict[str, Role]  # This gives the role for each value of the marker.
    fields: dict[str, str]  # This lists each field's attributes, the preferred one first.


GENAI = Vocabulary(
    "gen_ai.operation.name",
    {
        "execute_tool": "tool",
        "retrieval": "tool",
        **dict.fromkeys(("chat", "generate_content", "text_completion", "embeddings", "call_llm"), "model"),
        **dict.fromkeys(("invoke_agent", "invoke_workflow", "invoke_graph", "invoke_swarm"), "agent"),
    },
    {
        "tool": "gen_ai.tool.name",
        "tool_call_id": "gen_ai.tool.call.id",
        "arguments": "gen_ai.tool.call.arguments tool_arguments gcp.vertex.agent.tool_call_args "
        "gen_ai.retrieval.query.text",
        "result": "gen_ai.tool.call.result tool_response gcp.vertex.agent.tool_response "
        "gen_ai.retrieval.documents",
        "status": "gen_ai.tool.status gen_ai.task.status",
        "schema": "gen_ai.tool.json_schema",
        "definitions": "gen_ai.tool.definitions",
        "agent": "gen_ai.agent.name gen_ai.workflow.name agent_name",
        "conversation": "gen_ai.conversation.id",
        "model": "gen_ai.response.model gen_ai.request.model",
        "provider": "arcaeon.provider gen_ai.provider.name gen_ai.system",
        "agent_version": "gen_ai.agent.version",
        "host_run_id": "arcaeon.host_run_id gen_ai.task.id gen_ai.agent.call.id "
        "gcp.vertex.agent.invocation_id",
        "input_tokens": "gen_ai.usage.input_tokens gen_ai.usage.prompt_tokens "
        "gen_ai.aggregated_usage.input_tokens",
        "output_tokens": "gen_ai.usage.output_tokens gen_ai.usage.completion_tokens "
        "gen_ai.aggregated_usage.output_tokens",
        "total_tokens": "gen_ai.usage.total_tokens",
        "cache_read": "gen_ai.usage.cache_read.input_tokens gen_ai.usage.cache_read_input_tokens",
        "cache_creation": "gen_ai.usage.cache_write.input_tokens gen_ai.usage.cache_creation.input_tokens "
        "gen_ai.usage.cache_write_input_tokens",
        "cost": "gen_ai.usage.cost operation.cost",
    },
)
MCP = Vocabulary("mcp.method.name", {"tools/call": "mcp_client"}, {})
OPENINFERENCE = Vocabulary(
    "openinference.span.kind",
    {
        "TOOL": "tool",
        "RETRIEVER": "tool",
        "LLM": "model",
        "EMBEDDING": "model",
        "AGENT": "agent",
        "CHAIN": "step",
    },
    {
        "tool": "tool.name",
        "tool_call_id": "tool.id tool_call.id",
        "arguments": "input.value",
        "result": "output.value",
        "schema": "tool.parameters",
        "agent": "agent.name",
        "conversation": "session.id",
        "model": "llm.model_name",
        "provider": "llm.provider llm.system",
        "input_tokens": "llm.token_count.prompt",
        "output_tokens": "llm.token_count.completion",
        "total_tokens": "llm.token_count.total",
        "cache_read": "llm.token_count.prompt_details.cache_read",
        "cache_creation": "llm.token_count.prompt_details.cache_write",
        "cost": "llm.cost.total",
    },
)
OPENLLMETRY = Vocabulary(
    "traceloop.span.kind",
    {"tool": "tool", "agent": "agent", "workflow": "agent", "task": "step"},
    {
        "tool": "traceloop.entity.name",
        "arguments": "traceloop.entity.input",
        "result": "traceloop.entity.output",
        "agent": "traceloop.workflow.name",
        "conversation": "traceloop.association.properties.thread_id",
        "total_tokens": "llm.usage.total_tokens",
    },
)
_VERCEL_CALLS = ("generateText", "streamText", "generateObject", "streamObject")
VERCEL = Vocabulary(
    "ai.operationId",
    {
        "ai.toolCall": "tool",
        **{f"ai.{call}": "agent" for call in _VERCEL_CALLS},
        **{f"ai.{call}.{step}": "model" for call in _VERCEL_CALLS for step in ("doGenerate", "doStream")},
    },
    {
        "tool": "ai.toolCall.name",
        "tool_call_id": "ai.toolCall.id",
        "arguments": "ai.toolCall.args ai.toolCall.input",
        "result": "ai.toolCall.result ai.toolCall.output",
        "agent": "ai.telemetry.functionId",
        "model": "ai.model.id",
        "provider": "ai.model.provider",
        "input_tokens": "ai.usage.inputTokens ai.usage.promptTokens",
        "output_tokens": "ai.usage.outputTokens ai.usage.completionTokens",
        "total_tokens": "ai.usage.totalTokens",
    },
)

# These names are common, though no convention has them. any-agent and Sentry use the first two of each field.
OUTSIDE_THE_CONVENTIONS = Vocabulary(
    "",
    {},
    {
        "arguments": "gen_ai.tool.args gen_ai.tool.input gen_ai.tool.arguments gen_ai.tool.call.input "
        "gen_ai.tool.call.args tool.arguments tool.args tool.input tool_args tool_input",
        "result": "gen_ai.output gen_ai.tool.output gen_ai.tool.result gen_ai.tool.call.output genai.output "
        "tool.result tool.output tool_result tool_output",
    },
)

VOCABULARIES = (GENAI, MCP, OPENINFERENCE, OPENLLMETRY, VERCEL, OUTSIDE_THE_CONVENTIONS)

# Strands puts a call's values in span events. Each event's name gives a field and the attribute that has it.
FIELDS_IN_EVENTS = {"gen_ai.tool.message": ("arguments", "content"), "gen_ai.choice": ("result", "message")}

# Frameworks write these texts in place of a value that they hide.
PLACEHOLDERS = frozenset(
    {
        "__REDACTED__",
        "<not specified>",
        "<not serializable>",
        "<elided>",
        "[REDACTED]",
        "<redacted>",
        "<REDACTED>",
    }
)

# These exceptions steer an agent and are not failures. A span gives an exception only as text, so each
# is listed by its name, with the status that it stands for and the packages that define it.
CONTROL_FLOW: dict[str, tuple[Status, tuple[str, ...]]] = {
    "CancelledError": ("cancelled", ("asyncio", "concurrent")),
    "Cancelled": ("cancelled", ("trio",)),
    "GeneratorExit": ("cancelled", ("builtins",)),
    "KeyboardInterrupt": ("cancelled", ("builtins",)),
    "GraphInterrupt": ("paused", ("langgraph",)),
    "GraphDrained": ("paused", ("langgraph",)),
    "ParentCommand": ("ok", ("langgraph",)),
    "ApprovalRequired": ("paused", ("pydantic_ai",)),
    "CallDeferred": ("paused", ("pydantic_ai",)),
}
COMMON_EXCEPTION_NAMES = frozenset({"Cancelled", "ApprovalRequired", "CallDeferred"})


# Claude Code. The span of a tool never says how it ended. The two spans inside it do.

CLAUDE_CODE_PREFIX = "claude_code."
PARTS_OF_A_CALL = ("claude_code.tool.blocked_on_user", "claude_code.tool.execution")
NOT_RUN = "rejected"  # As the field "status", this says that the tool was not allowed to run.

_CLAUDE_CODE_OPERATIONS = {"claude_code.interaction": "invoke_agent", "claude_code.llm_request": "chat"}
_CLAUDE_CODE_ARGUMENTS = {
    "full_command": "command",
    "file_path": "file_path",
    "skill_name": "skill",
    "subagent_type": "subagent_type",
}


def from_claude_code(
    name: str, attributes: Mapping[str, Any], events: Sequence[tuple[str, Mapping[str, Any]]]
) -> dict[str, Any]:
    """Return the attributes of a span of Claude Code, with what they say added in the GenAI convention."""
    if name in _CLAUDE_CODE_OPERATIONS:
        return {GENAI.marker: _CLAUDE_CODE_OPERATIONS[name], **_claude_code_usage(attributes), **attributes}
    added: dict[str, Any] = {}
    if name == "claude_code.tool":
        # Only a few arguments are given, and only with OTEL_LOG_TOOL_DETAILS.
        given = {own: attributes[key] for key, own in _CLAUDE_CODE_ARGUMENTS.items() if key in attributes}
        if given and "tool_input" not in attributes:
            added["gen_ai.tool.call.arguments"] = given
        for output in (values for event, values in events if event == "tool.output"):
            for key in output.keys() & {"output", "content"}:
                added["gen_ai.tool.call.result"] = output[key]
    elif name in PARTS_OF_A_CALL and attributes.get("decision") == "reject":
        added["gen_ai.tool.status"] = NOT_RUN
    elif name in PARTS_OF_A_CALL and str(attributes.get("success")).lower() == "false":
        added["error.type"] = attributes.get("error_class") or "tool_error"
    else:
        return dict(attributes)
    added |= {GENAI.marker: "execute_tool", "gen_ai.tool.name": attributes.get("tool_name") or name}
    return {**added, "gen_ai.tool.call.id": attributes.get("tool_use_id"), **attributes}


def _claude_code_usage(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model call's usage. Claude Code's own `input_tokens` leaves out the cached tokens."""
    inputs = [attributes.get(f"{kind}_tokens", 0) for kind in ("input", "cache_read", "cache_creation")]
    if "input_tokens" not in attributes or any(type(count) is not int for count in inputs):
        return {}
    usage = {
        "input_tokens": sum(inputs),
        "output_tokens": attributes.get("output_tokens"),
        "cache_read.input_tokens": inputs[1],
        "cache_write.input_tokens": inputs[2],
        "cost": attributes.get("cost_usd"),
    }
    return {f"gen_ai.usage.{name}": value for name, value in usage.items() if value is not None}
