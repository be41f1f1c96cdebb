"""The attribute names in which frameworks describe their work. To add a vocabulary, add an entry."""

from typing import NamedTuple

from arcaeon_instrument.adapters.spans.notes import Role


class Vocabulary(NamedTuple):
    marker: str  # the attribute that says what a span is
    roles: dict[str, Role]
    fields: dict[str, str]  # for each field, its attributes, the best first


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
        "input": "gen_ai.usage.input_tokens gen_ai.usage.prompt_tokens gen_ai.aggregated_usage.input_tokens",
        "output": "gen_ai.usage.output_tokens gen_ai.usage.completion_tokens "
        "gen_ai.aggregated_usage.output_tokens",
        "total": "gen_ai.usage.total_tokens",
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
        "input": "llm.token_count.prompt",
        "output": "llm.token_count.completion",
        "total": "llm.token_count.total",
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
        "total": "llm.usage.total_tokens",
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
        "input": "ai.usage.inputTokens ai.usage.promptTokens",
        "output": "ai.usage.outputTokens ai.usage.completionTokens",
        "total": "ai.usage.totalTokens",
    },
)

VOCABULARIES = (GENAI, MCP, OPENINFERENCE, OPENLLMETRY, VERCEL)
