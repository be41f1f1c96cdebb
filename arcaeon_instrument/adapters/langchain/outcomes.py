"""How a tool call really ended. LangChain says "end" for some failures, and "error" for pauses."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from langchain_core.messages import ToolMessage

from arcaeon_instrument.recording.events import ABSENT, Outcome, outcome_of

Variables = Mapping[str, Any]  # of the tool's `run` frame; empty if that was not found


def is_bare(output: Any, tool: Any) -> bool:
    """Whether the output says all that there is to know, which saves reading the frame."""
    return not (
        tool is None
        or type(output) is ToolMessage
        or tool.handle_tool_error
        or tool.handle_validation_error
        or tool.response_format != "content"
    )


def returned(output: Any, variables: Variables) -> Outcome:
    content = variables.get("content", output)  # as the tool gave it, before it was made into text
    artifact = variables.get("artifact")
    if variables.get("status") == "error":
        return _failed(Outcome("error", error=content), variables)
    if isinstance(content, ToolMessage):
        return of_message(content)
    if output is not content and (inspect.isgenerator(content) or inspect.isasyncgen(content)):
        return Outcome("not_run", reason="never_iterated")  # the model got its repr
    first = content[0] if type(content) is list and content else content
    if is_command(first) or type(first) is ToolMessage:
        for message in tool_messages(content):
            if message.status == "error":
                return Outcome("error", result=content, error=message.content)
    return Outcome("ok", result=content, artifact=artifact)


def raised(error: BaseException, variables: Variables) -> Outcome:
    return _failed(outcome_of(error), variables)


def vanished(variables: Variables, likely: Outcome) -> Outcome:
    """For a call that got neither callback, as when another handler raised. `likely` is the fallback."""
    if isinstance(error := variables.get("error_to_raise"), BaseException):
        return raised(error, variables)
    if "response" in variables or "result" in variables:
        return returned(variables.get("content", variables.get("result")), variables)
    if variables and "run_manager" not in variables:
        return Outcome("not_run", reason="stopped")
    return likely


def of_message(message: ToolMessage) -> Outcome:
    if message.status == "error":
        return Outcome("error", error=message.content, artifact=message.artifact)
    return Outcome("ok", result=message.content, artifact=message.artifact)


def is_command(value: object) -> bool:
    return type(value).__name__ == "Command" and hasattr(value, "update")


def tool_messages(value: Any, depth: int = 4) -> Iterator[ToolMessage]:
    """Those in a state update, in a `Command`, or in a list of either."""
    if isinstance(value, ToolMessage):
        yield value
    elif isinstance(value, dict) and value.get("role") == "tool" and "tool_call_id" in value:
        status = "error" if value.get("status") == "error" else "success"
        yield ToolMessage(value.get("content", ""), tool_call_id=value["tool_call_id"], status=status)
    elif is_command(value):
        yield from tool_messages(value.update, depth)
    elif depth:
        for part in parts_of(value):
            yield from tool_messages(part, depth - 1)


def parts_of(state: Any) -> list[Any]:
    if isinstance(state, dict):
        return list(state.values())
    if isinstance(state, list | tuple):
        return list(state)
    is_state = hasattr(type(state), "__dataclass_fields__") or hasattr(type(state), "model_fields")
    return list(getattr(state, "__dict__", {}).values()) if is_state and not hasattr(state, "content") else []


def _failed(outcome: Outcome, variables: Variables) -> Outcome:
    """`tool_args` exists once the input has passed validation, which comes before the tool's body."""
    if outcome.status == "error" and "tool_input" in variables and "tool_args" not in variables:
        return Outcome("not_run", ABSENT, outcome.error, reason="invalid_arguments")
    return outcome
