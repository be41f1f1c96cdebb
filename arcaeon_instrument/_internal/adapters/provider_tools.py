"""The tools that a model's provider runs, such as web search. They show only in the model's reply.

`steps_in` reads a reply's blocks in the layouts of OpenAI, Anthropic, Bedrock, Google and LangChain.
`record_steps` pairs each request with its result, which may come in a later reply and in another process. A
request with no result stays `unfinished`.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from arcaeon_instrument._internal.adapters.hooks import parsed_arguments
from arcaeon_instrument._internal.adapters.invocations import ToolRequest, is_random
from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.recording.blocks import current_block
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.events import ABSENT, Outcome
from arcaeon_instrument._internal.recording.notes import (
    PausedCall,
    forget_pauses,
    load_pauses,
    save_pauses,
    scope_of,
)
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.recording.rows import row_label

Block = Mapping[str, Any]

MOST_WAITING_CALLS = 10_000  # A conversation may end before a result comes.

# OpenAI's other items whose type ends in `_call` are the provider's, including kinds that come later.
_RUN_BY_THE_APPLICATION = frozenset(
    {"function_call", "custom_tool_call", "computer_call", "local_shell_call", "apply_patch_call"}
    | {"tool_call", "invalid_tool_call"}
)
_NOT_ARGUMENTS = frozenset(
    {"type", "id", "call_id", "index", "status", "error", "name", "server_label", "approval_request_id"}
    | {"signature"}
)
_RESULT_FIELDS = ("output", "outputs", "results", "result", "tools")
# Google's grounding metadata shows that a tool has run by its queries, or else by the kind of its sources.
_GROUNDING_TOOLS = (
    ("google_search", "web_search_queries", None),
    ("google_maps", None, "maps"),
    ("retrieval", "retrieval_queries", "retrieved_context"),
)


class Step(NamedTuple):
    """A request, a result, or both at once."""

    id: object
    tool: str  # For a result alone, this is only a guess from its type.
    arguments: Any = ABSENT  # A result alone has none.
    outcome: Outcome | None = None
    server: object = None  # This is the MCP server's name.
    approval: object = None  # This is the id under which the provider asked a person about the request.


class _SavedCall(PausedCall, kw_only=True):
    """What another process needs to end a call that is waiting for its result."""

    tool: str
    began_ns: int


_waiting: BoundedDict[str, list[Call]] = BoundedDict(MOST_WAITING_CALLS)


def record_steps(recorder: Recorder, via: str, steps: Iterable[Step], **details: Any) -> None:
    """Record the steps of one reply. `details` are keywords of `ToolRequest`."""

    def describe(step: Step) -> list[Call]:
        request = ToolRequest(recorder, via, step.tool, step.arguments, step.id, **details)
        request.resumes = recorder.find_pause(f"{via}/{step.approval}") if step.approval else None
        return [request.new_call(**details_of(step))]

    record_with_each([recorder], steps, describe)


def record_with_each(
    recorders: Sequence[Recorder], steps: Iterable[Step], describe: Callable[[Step], list[Call]]
) -> None:
    """Do what `record_steps` does with several recorders. `describe` returns a step's call for each."""
    for step in _paired(steps):
        calls = describe(step)
        key = _key_of(step, calls[0])
        # A new request may have a short id that an earlier one had too.
        may_have_begun = step.id is not None and (step.arguments is ABSENT or is_random(step.id))
        begun = _waiting.pop(key, None) if may_have_begun else None
        if step.outcome is None:
            _wait(recorders, key, step, begun or calls)
        elif begun or (may_have_begun and step.arguments is ABSENT):
            _end_later(recorders, key, step.outcome, begun or calls)
        else:
            for call in calls:
                call.end(step.outcome)


def _paired(steps: Iterable[Step]) -> list[Step]:
    """Put each result into the step of its request, if that is in the same reply."""
    paired: list[Step] = []
    for step in steps:
        # Google may give no ids, and then a result belongs to the oldest request that has none yet.
        unanswered = (at for at, each in enumerate(paired) if each.id == step.id and not each.outcome)
        at = next(unanswered, None) if step.arguments is ABSENT else None
        if at is None:
            paired.append(step)
        else:
            paired[at] = paired[at]._replace(outcome=step.outcome)
    return paired


def _key_of(step: Step, call: Call) -> str:
    """Name a call so that its result finds it, and no result for another person does."""
    if is_random(step.id):
        return f"provider/{step.id}"
    request = call.request
    scope = request.scope.over((request.block or current_block()).scope)
    return f"provider/{step.id}/{scope.namespace}/{scope.subjects or scope.pseudonyms}/{request.conversation}"


def _wait(recorders: Sequence[Recorder], key: str, step: Step, calls: list[Call]) -> None:
    for recorder, call in zip(recorders, calls, strict=False):
        call.request.observed_after = True
        call.observe()
        if step.id is not None:
            fields = msgspec.structs.asdict(call.reference())
            saved = _SavedCall(**fields, tool=row_label(step.tool), began_ns=call.execution.began_ns)
            save_pauses(recorder.internal, key, [saved])
            _waiting[key] = calls


def _end_later(recorders: Sequence[Recorder], key: str, outcome: Outcome, calls: list[Call]) -> None:
    """End calls whose request was in an earlier reply. They have no id if another process has read that."""
    for recorder, call in zip(recorders, calls, strict=False):
        for saved in () if call.id else load_pauses(recorder.internal, key, _SavedCall)[:1]:
            call.request.tool, call.request.scope = saved.tool, scope_of(recorder.internal, saved)
            call.reopen(saved.call)
            outcome.duration_ns = max(1, time.time_ns() - saved.began_ns)
    for call in calls:
        call.end(outcome)
    for recorder in recorders:
        forget_pauses(recorder.internal, key)


def details_of(step: Step) -> dict[str, Any]:
    """Return the keywords of `recorder.call` that are special to a provider's tool."""
    return {"remote": True, "notes": {"server": step.server} if step.server else None}


# The layouts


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
    if (
        kind.endswith("_result") and "call_id" in block and kind != "function_result"
    ):  # Google's Interactions.
        outcome = _outcome(block.get("result", ABSENT), has_failed=block.get("is_error"))
        return Step(block["call_id"], kind.removesuffix("_result"), outcome=outcome)
    if kind in ("server_tool_use", "mcp_tool_use") or kind.endswith("_tool_result"):
        return _anthropic_step(kind, block)
    if kind in ("shell_call_output", "tool_search_output"):
        tool = kind.removesuffix("_output")
        return Step(block.get("call_id"), tool, outcome=_openai_outcome({"status": "completed", **block}))
    if kind == "mcp_list_tools" or (kind.endswith("_call") and _is_run_by_openai(kind, block)):
        return _openai_step(kind, block)
    return _bedrock_step(block) or _google_step(block)


def _outcome(result: Any, *, has_failed: object) -> Outcome:
    return Outcome("error", error=result) if has_failed else Outcome("ok", result)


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
        arguments = parsed_arguments(block.get("input") or block.get("partial_json"))  # A stream has text.
        return Step(block.get("id"), str(block.get("name")), arguments, None, block.get("server_name"))
    content = block.get("content", ABSENT)
    has_error = isinstance(content, Mapping) and str(content.get("type")).endswith("_error")
    outcome = _outcome(content, has_failed=has_error or block.get("is_error"))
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
        return Step(item.get("call_id") or item.get("id"), tool, arguments)
    server = item.get("server_label") or item.get("server_name")
    return Step(
        item.get("id"), tool, arguments, _openai_outcome(item), server, item.get("approval_request_id")
    )


def _openai_outcome(item: Block) -> Outcome | None:
    result = next((item[name] for name in _RESULT_FIELDS if item.get(name) is not None), ABSENT)
    status = item.get("status")
    if item.get("error") or status == "failed":
        return Outcome("error", error=item.get("error") or result)
    if status == "incomplete":
        return Outcome("cancelled", result)
    # A call that is still running may have an empty list of results.
    has_result = result is not ABSENT and (result or status is None)
    return Outcome("ok", result) if status == "completed" or has_result else None


def _bedrock_step(block: Block) -> Step | None:
    match block:
        case {"toolUse": {"type": "server_tool_use", **use}}:
            return Step(use.get("toolUseId"), str(use.get("name")), parsed_arguments(use.get("input")))
        case {"toolResult": {"toolUseId": request_id, **result}}:  # In a reply, only the provider has these.
            outcome = _outcome(result.get("content", ABSENT), has_failed=result.get("status") == "error")
            return Step(request_id, str(result.get("type")).removesuffix("_result"), outcome=outcome)
    return None


def _field(values: Block | None, name: str) -> Any:
    """Return a field that Google's SDK has under `name`, and its API under that name in camel case."""
    first, *others = name.split("_")
    return values and (values.get(name) or values.get(first + "".join(map(str.title, others))))


def _google_step(part: Block) -> Step | None:
    if code := _field(part, "executable_code"):
        return Step(None, "code_execution", dict(code) if isinstance(code, Mapping) else {"code": code})
    if result := _field(part, "code_execution_result"):
        fields = result if isinstance(result, Mapping) else {**part, "output": result}
        has_failed = fields.get("outcome") not in ("OUTCOME_OK", 1, None)
        return Step(
            None, "code_execution", outcome=_outcome(fields.get("output", ABSENT), has_failed=has_failed)
        )
    asked, told = _field(part, "tool_call"), _field(part, "tool_response")
    if isinstance(given := asked or told, Mapping) and (kind := _field(given, "tool_type")):
        step = Step(given.get("id"), str(_field(given, "tool_name") or kind.lower()))
        if asked:
            return step._replace(arguments=asked.get("args") or {})
        return step._replace(outcome=Outcome("ok", told.get("response", ABSENT)))
    return None


def google_steps(candidate: Block) -> Iterator[Step]:
    """Yield the steps of one answer of Gemini. Unless its parts list them, searches show only beside it."""
    steps = list(steps_in((candidate.get("content") or {}).get("parts") or ()))
    yield from steps
    if all(step.tool == "code_execution" for step in steps):
        yield from grounding_steps(_field(candidate, "grounding_metadata"))
        for page in _field(_field(candidate, "url_context_metadata"), "url_metadata") or ():
            status = str(_field(page, "url_retrieval_status"))
            outcome = _outcome(status, has_failed=not status.endswith("SUCCESS"))
            yield Step(None, "url_context", {"url": _field(page, "retrieved_url")}, outcome)


def grounding_steps(grounding: Block | None) -> Iterator[Step]:
    sources = _field(grounding, "grounding_chunks") or []
    for tool, queries_field, source_field in _GROUNDING_TOOLS:
        queries = queries_field and _field(grounding, queries_field)
        if queries or (source_field and any(_field(source, source_field) for source in sources)):
            yield Step(None, tool, {"queries": queries} if queries else {}, Outcome("ok", sources))
