"""Calls that a model asked for but that got no tool callback: refused, unknown, or run elsewhere."""

from collections.abc import Iterator, Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import LLMResult

from arcaeon_instrument.adapters.langchain.chains import Chain, Node
from arcaeon_instrument.adapters.langchain.outcomes import of_message, parts_of, tool_messages
from arcaeon_instrument.adapters.langchain.requests import request_for
from arcaeon_instrument.adapters.schemas import schema_of
from arcaeon_instrument.recording.events import ABSENT, Outcome, Request

Unseen = Iterator[tuple[Request, Outcome]]

_ENTRY_POINTS = frozenset({"invoke", "ainvoke", "run", "arun"})
_MIDDLEWARE_STEPS = (".before_agent", ".before_model", ".after_model", ".after_agent")


def unanswered_requests(state: Any) -> dict[str, Mapping[str, Any]]:
    """The model's newest requests in a node's input, by id, less those that have an answer."""
    if isinstance(state, dict) and isinstance(state.get("tool_call"), dict):
        state = state["tool_call"]
    requests: dict[str, Mapping[str, Any]] = {}
    for part in [state] if isinstance(state, list) else [[state], *parts_of(state)]:
        for call in _newest_requests(part) if isinstance(part, list) else ():
            requests[call["id"]] = call
    return requests


def _newest_requests(messages: list[Any]) -> list[Mapping[str, Any]]:
    if messages and isinstance(messages[-1], dict) and messages[-1].get("type") == "tool_call":
        return messages
    answered = set()
    for message in reversed(messages):
        if isinstance(message, AIMessage):
            return [call for call in message.tool_calls if call["id"] not in answered]
        if isinstance(message, ToolMessage):
            answered.add(message.tool_call_id)
        elif not isinstance(message, BaseMessage):
            break
    return []


def answered_without_running(chain: Chain, node: Node, output: Any) -> Unseen:
    """Requests that this node answered, though no observer saw them run."""
    # The last answer is the new one, if the node returns the whole history and ids repeat.
    answers = {message.tool_call_id: message for message in tool_messages(output)}
    for asked in node.unserved:
        if asked["id"] in answers and asked["id"] not in node.left_to_subgraphs:
            request = request_of(chain, asked)
            yield request, _true_outcome(chain.graph, node, request, answers[asked["id"]])


def _true_outcome(graph: Any, node: Node, request: Request, answer: ToolMessage) -> Outcome:
    tools_by_node = _tools_by_node(graph)
    tool = _tool_named(graph, request.tool)
    is_tool_node = node.name in tools_by_node
    if answer.additional_kwargs.get("lc_source") == "hitl_interrupt_decision":
        reason = "rejected" if answer.status == "error" else "answered"
    elif tool is None and (is_tool_node or node.name.endswith(_MIDDLEWARE_STEPS)):
        reason = "unknown_tool" if answer.status == "error" else "answered"
    elif tool is None or (is_tool_node and _bypasses_callbacks(tool)):
        request.observed_after = True
        request.tool_exists = request.tool_exists or answer.status != "error"
        return of_message(answer)
    else:
        reason = "refused" if answer.status == "error" else "answered"
    told = of_message(answer)
    return Outcome("not_run", told.result, told.error, reason=reason)


def in_model_reply(chain: Chain, reply: LLMResult) -> Unseen:
    """Notes which model asked for what. Gives the requests that no tool node will ever see."""
    for generation in (generation for batch in reply.generations for generation in batch):
        if isinstance(message := getattr(generation, "message", None), AIMessage):
            about = message.response_metadata
            model = about.get("model_name") or about.get("model") or chain.metadata.get("ls_model_name")
            chain.models.update(
                {call["id"]: model for call in (*message.tool_calls, *message.invalid_tool_calls)}
            )
            for invalid in message.invalid_tool_calls:
                error = invalid.get("error") or ABSENT
                yield (
                    request_of(chain, invalid),
                    Outcome("not_run", error=error, reason="unparseable_arguments"),
                )
            if isinstance(message.content, list):
                yield from _run_by_provider(chain, message, model)


def _run_by_provider(chain: Chain, message: AIMessage, model: object) -> Unseen:
    blocks: list[Any] = message.content_blocks
    results = {block.get("tool_call_id"): block for block in blocks if block["type"] == "server_tool_result"}
    for block in blocks:
        if block["type"] == "server_tool_call":
            request = request_of(chain, block)
            request.model, request.observed_after, request.tool_exists = model, True, True
            result = results.get(block.get("id"), {})
            output = result.get("output", ABSENT)
            failed = result.get("status") == "error"
            yield request, Outcome("error", error=output) if failed else Outcome("ok", result=output)


def offered_names(invocation: Mapping[str, Any] | None) -> Iterator[str]:
    """The tools that a model call was told of, in either of the providers' two layouts."""
    for tool in (invocation or {}).get("tools") or ():
        if isinstance(tool, dict) and isinstance(name := tool.get("function", tool).get("name"), str):
            yield name


def request_of(chain: Chain, asked: Mapping[str, Any]) -> Request:
    name = str(asked.get("name") or "")
    request = request_for(name, asked.get("args"), chain.metadata, asked.get("id"))
    request.model, request.ambient = chain.models.get(asked.get("id")), chain.ambient
    tool = _tool_named(chain.graph, name)
    request.tool_exists = tool is not None or name in chain.offered
    if tool is not None:
        request.schema_hash, _, request.secret_names, request.accepted_names = schema_of(tool)
    return request


def _tools_by_node(graph: Any) -> dict[str, Mapping[str, Any]]:
    bodies = ((name, getattr(node, "bound", None)) for name, node in getattr(graph, "nodes", {}).items())
    return {name: body.tools_by_name for name, body in bodies if body and hasattr(body, "tools_by_name")}


def _tool_named(graph: Any, name: str) -> Any:
    return next((tools[name] for tools in _tools_by_node(graph).values() if name in tools), None)


def _bypasses_callbacks(tool: Any) -> bool:
    own_classes = (base for base in type(tool).__mro__ if not base.__module__.startswith("langchain_core."))
    return any(not _ENTRY_POINTS.isdisjoint(vars(base)) for base in own_classes)
