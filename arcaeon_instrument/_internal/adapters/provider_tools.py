"""The tools that a model's provider runs, such as web search. They show only in the model's reply.

`steps_in` reads a reply's blocks in the layouts of OpenAI, Anthropic, Google and LangChain. `record_steps`
pairs each request with its result, which may come in a later reply. A request with no result stays
`unfinished`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from arcaeon_instrument._internal.adapters.hooks import parsed_arguments
from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.events import ABSENT, Outcome

Block = Mapping[str, Any]

MOST_WAITING_CALLS = 10_000  # A conversation may end before a result comes.

# OpenAI's other items whose type ends in `_call` are the provider's, including kinds that come later.
_RUN_BY_THE_APPLICATION = frozenset(
    {"function_call", "custom_tool_call", "computer_call", "local_shell_call", "apply_patch_call"}
    | {"tool_call", "invalid_tool_call"}
)
_NOT_ARGUMENTS = frozenset(
    {"type", "id", "call_id", "index", "status", "error", "name", "server_label", "approval_request_id"}
)
_RESULT_FIELDS = ("output", "outputs", "results", "result", "tools")


class Step(NamedTuple):
    """A request, a result, or both at once."""

    id: object
    tool: str  # For a result alone, this is only a guess from its type.
    arguments: Any = ABSENT  # A result alone has none.
    outcome: Outcome | None = None
    server: object = None  # This is the MCP server's name.


_waiting: BoundedDict[object, list[Call]] = BoundedDict(MOST_WAITING_CALLS)


def record_steps(steps: Iterable[Step], describe: Callable[[Step], list[Call]]) -> None:
    """Record the steps of one reply. `describe` returns a step's new call, once for each recorder."""
    asked: list[Step] = []
    for step in steps:
        if step.arguments is not ABSENT:
            asked.append(step)
            continue
        # Google gives no ids, so there a result belongs to the oldest request that has none yet.
        at = next((at for at, each in enumerate(asked) if each.id == step.id and not each.outcome), None)
        if at is not None:
            asked[at] = asked[at]._replace(outcome=step.outcome)
        else:
            asked.append(step)
    for step in asked:
        calls = _waiting.pop(step.id, None) or describe(step)
        for call in calls:
            if step.outcome:
                call.end(step.outcome)
            else:
                call.request.observed_after = True
                call.observe()
        if step.outcome is None and step.id is not None:
            _waiting[step.id] = calls


def details_of(step: Step) -> dict[str, Any]:
    """Return the keywords of `recorder.call` that are special to a provider's tool."""
    return {"remote": True, "notes": {"server": step.server} if step.server else None}


def steps_in(blocks: Iterable[object]) -> Iterator[Step]:
    for block in blocks:
        if isinstance(block, Mapping) and (step := _step_of(block)):
            yield step


def _step_of(block: Block) -> Step | None:
    kind = str(block.get("type"))
    if kind == "non_standard":  # LangChain wraps the blocks that it does not know.
        return next(steps_in([block.get("value")]), None)
    if kind == "image" and str(block.get("id")).startswith("ig_"):  # LangChain's form of OpenAI's image tool.
        return Step(block["id"], "image_generation", {}, Outcome("ok", block.get("base64", ABSENT)))
    if kind in ("server_tool_call", "server_tool_result"):
        return _langchain_step(kind, block)
    if kind in ("server_tool_use", "mcp_tool_use") or kind.endswith("_tool_result"):
        return _anthropic_step(kind, block)
    if kind in ("shell_call_output", "tool_search_output"):
        tool = kind.removesuffix("_output")
        return Step(block.get("call_id"), tool, outcome=_openai_outcome({"status": "completed", **block}))
    if kind == "mcp_list_tools" or (kind.endswith("_call") and _is_run_by_openai(kind, block)):
        return _openai_step(kind, block)
    return _google_step(block)


def _langchain_step(kind: str, block: Block) -> Step | None:
    extras = block.get("extras") or {}
    if kind == "server_tool_result":
        output = block.get("output", ABSENT)
        if extras.get("status") in ("in_progress", "searching", "interpreting", "generating", "calling"):
            return None  # LangChain makes up a successful result for a call that is still running.
        failed = block.get("status") == "error" or extras.get("error") or extras.get("is_error")
        outcome = Outcome("error", error=extras.get("error") or output) if failed else Outcome("ok", output)
        return Step(block.get("tool_call_id"), "server_tool", outcome=outcome)
    arguments = parsed_arguments(block.get("args") or extras.get("arguments"))
    server = extras.get("server_label") or extras.get("server_name")
    return Step(block.get("id"), str(extras.get("tool_name") or block.get("name")), arguments, None, server)


def _anthropic_step(kind: str, block: Block) -> Step:
    if kind.endswith("_use"):
        arguments = parsed_arguments(
            block.get("input") or block.get("partial_json")
        )  # A stream has the text.
        return Step(block.get("id"), str(block.get("name")), arguments, None, block.get("server_name"))
    content = block.get("content", ABSENT)
    has_error = isinstance(content, Mapping) and str(content.get("type")).endswith("_error")
    failed = has_error or block.get("is_error")
    outcome = Outcome("error", error=content) if failed else Outcome("ok", content)
    return Step(block.get("tool_use_id"), kind.removesuffix("_tool_result"), outcome=outcome)


def _is_run_by_openai(kind: str, item: Block) -> bool:
    if kind == "shell_call":
        return str((item.get("environment") or {}).get("type")).startswith("container")
    return kind not in _RUN_BY_THE_APPLICATION and item.get("execution") != "client"


def _openai_step(kind: str, item: Block) -> Step:
    if "arguments" in item:
        arguments = parsed_arguments(item["arguments"])
    else:
        ignored = _NOT_ARGUMENTS.union(_RESULT_FIELDS)
        arguments = {name: value for name, value in item.items() if name not in ignored and value is not None}
    if isinstance(item.get("action"), Mapping):  # A web search has its arguments there.
        arguments = dict(item["action"])
    tool = str(item.get("name") or kind.removesuffix("_call"))
    if kind in ("shell_call", "tool_search_call"):  # The result is an item of its own.
        return Step(item.get("call_id"), tool, arguments)
    return Step(item.get("id"), tool, arguments, _openai_outcome(item), item.get("server_label"))


def _openai_outcome(item: Block) -> Outcome | None:
    result = next((item[name] for name in _RESULT_FIELDS if item.get(name) is not None), ABSENT)
    status = item.get("status")
    if item.get("error") or status == "failed":
        return Outcome("error", error=item.get("error") or result)
    if status == "incomplete":
        return Outcome("cancelled", result)
    return Outcome("ok", result) if status == "completed" or result is not ABSENT else None


def _google_step(part: Block) -> Step | None:
    if code := part.get("executable_code"):
        return Step(None, "code_execution", dict(code) if isinstance(code, Mapping) else {"code": code})
    if result := part.get("code_execution_result"):
        fields = result if isinstance(result, Mapping) else {**part, "output": result}
        output = fields.get("output", ABSENT)
        failed = fields.get("outcome") not in ("OUTCOME_OK", 1, None)
        return Step(
            None,
            "code_execution",
            outcome=Outcome("error", error=output) if failed else Outcome("ok", output),
        )
    return None


def grounding_steps(grounding: Block | None) -> Iterator[Step]:
    """Yield the search that Google reports beside a reply, in its grounding metadata."""
    for tool, field in (("google_search", "web_search_queries"), ("retrieval", "retrieval_queries")):
        if grounding and (queries := grounding.get(field)):
            yield Step(
                None, tool, {"queries": queries}, Outcome("ok", grounding.get("grounding_chunks") or [])
            )
