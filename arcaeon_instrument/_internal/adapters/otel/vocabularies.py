"""The names that frameworks use to describe their work in spans.

A vocabulary is one convention for span attributes, and a span may mix several. To read another
convention, add a `Vocabulary` to `VOCABULARIES`. The module `spans` applies these tables.
"""

from typing import Literal, NamedTuple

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
        **dict.fromkeys(("chat", "generate_content", "text_completion", "embeddings"), "model"),
        **dict.fromkeys(("invoke_agent", "invoke_workflow", "invoke_graph", "invoke_swarm"), "agent"),
    },
    {
        "tool": "gen_ai.tool.name",
        "tool_call_id": "gen_ai.tool.call.id",
        "arguments": "gen_ai.tool.call.arguments tool_arguments gcp.vertex.agent.tool_call_args",
        "result": "gen_ai.tool.call.result tool_response gcp.vertex.agent.tool_response",
        "status": "gen_ai.tool.status gen_ai.task.status",
        "schema": "gen_ai.tool.json_schema",
        "definitions": "gen_ai.tool.definitions",
        "agent": "gen_ai.agent.name gen_ai.workflow.name agent_name",
        "conversation": "gen_ai.conversation.id",
        "model": "gen_ai.response.model gen_ai.request.model",
        "input_tokens": "gen_ai.usage.input_tokens gen_ai.usage.prompt_tokens "
        "gen_ai.aggregated_usage.input_tokens",
        "output_tokens": "gen_ai.usage.output_tokens gen_ai.usage.completion_tokens "
        "gen_ai.aggregated_usage.output_tokens",
        "total_tokens": "gen_ai.usage.total_tokens",
        "cache_read": "gen_ai.usage.cache_read.input_tokens gen_ai.usage.cache_read_input_tokens",
        "cache_creation": "gen_ai.usage.cache_creation.input_tokens gen_ai.usage.cache_write_input_tokens",
        "cost": "gen_ai.usage.cost operation.cost",
    },
)
MCP = Vocabulary("mcp.method.name", {"tools/call": "mcp_client"}, {})
OPENINFERENCE = Vocabulary(
    "openinference.span.kind",
    {"TOOL": "tool", "LLM": "model", "EMBEDDING": "model", "AGENT": "agent", "CHAIN": "step"},
    {
        "tool": "tool.name",
        "tool_call_id": "tool.id tool_call.id",
        "arguments": "input.value",
        "result": "output.value",
        "schema": "tool.parameters",
        "agent": "agent.name",
        "conversation": "session.id",
        "model": "llm.model_name",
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
        "input_tokens": "ai.usage.inputTokens ai.usage.promptTokens",
        "output_tokens": "ai.usage.outputTokens ai.usage.completionTokens",
        "total_tokens": "ai.usage.totalTokens",
    },
)

VOCABULARIES = (GENAI, MCP, OPENINFERENCE, OPENLLMETRY, VERCEL)

# Strands puts a call's values in span events. Each event's name gives a field and the attribute that has it.
FIELDS_IN_EVENTS = {"gen_ai.tool.message": ("arguments", "content"), "gen_ai.choice": ("result", "message")}

# Frameworks write these texts in place of a value that they hide.
PLACEHOLDERS = frozenset(
    {"__REDACTED__", "<not specified>", "<not serializable>", "<elided>", "[REDACTED]", "<redacted>"}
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
