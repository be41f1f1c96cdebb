"""What an MCP server's reply says of a call."""

from typing import Any

from arcaeon_instrument.adapters.mcp.frames import Message
from arcaeon_instrument.adapters.spans.wrappers import Found, result_in
from arcaeon_instrument.recording.events import ABSENT, Outcome


def outcome_of_reply(reply: Message) -> Outcome:
    if (error := reply.get("error")) is not None:
        details = members(error)
        notes = {"error_type": f"JSON-RPC {details.get('code')}"}
        return Outcome(
            "error", error=details.get("message", error), artifact=details.get("data"), notes=notes
        )
    result = reply.get("result")
    if members(result).get("resultType") == "input_required":
        return Outcome("paused", result.get("inputRequests", ABSENT))  # type: ignore[union-attr]
    return outcome_of_result(result)


def outcome_of_result(result: Any) -> Outcome:
    """One block of text is the result itself, as an agent's own record has it."""
    given = members(result)
    value, structured = result, given.get("structuredContent")
    if type(given.get("content")) is list:
        value = result_in(given["content"], Found(), bare_blocks=False)
    elif structured is not None:
        value = structured
    artifact = None if structured in (value, {"result": value}) else structured
    if given.get("isError"):
        return Outcome("error", error=value, artifact=artifact)
    return Outcome("ok", value, artifact=artifact)


def task_in(reply: Message) -> str | None:
    """The task that the call goes on in, if the reply is only a handle for one."""
    result = members(reply.get("result"))
    task = result if result.get("resultType") == "task" else members(result.get("task"))
    return task["taskId"] if "content" not in result and type(task.get("taskId")) is str else None


def outcome_of_task(task: Message) -> Outcome | None:
    """None while it runs, or while its result has still to be fetched."""
    status = task.get("status")
    if "result" in task or "error" in task:
        return outcome_of_reply(task)
    if status in ("failed", "cancelled"):
        return Outcome(
            "error" if status == "failed" else "cancelled", error=task.get("statusMessage", ABSENT)
        )
    return None


def members(value: Any) -> Message:
    return value if type(value) is dict else {}
