"""The adapter for the OpenAI Agents SDK.

The SDK's own hooks belong to one run or one tool, cannot give the model a reason, and see neither failures
nor rejections. So this wraps the functions that run a turn, a request and a tool.
"""

import copy
import dataclasses
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from agents import ModelBehaviorError, RunState, ToolApprovalItem, ToolCallOutputItem
from agents._tool_identity import get_tool_call_qualified_name
from agents.models import get_default_model
from agents.run_internal.items import apply_patch_rejection_item, shell_rejection_item
from agents.tool import _FunctionToolInvocationResult

from arcaeon_instrument._internal.adapters.hooks import (
    REFUSALS,
    Adapter,
    Intercepted,
    never_raises,
    parsed_arguments,
    require,
    require_in_code,
)
from arcaeon_instrument._internal.adapters.invocations import Invocation, ToolRequest
from arcaeon_instrument._internal.adapters.provider_tools import record_steps, steps_in
from arcaeon_instrument._internal.recording.blocks import current_scope
from arcaeon_instrument._internal.recording.events import ABSENT
from arcaeon_instrument._internal.recording.notes import save_pauses
from arcaeon_instrument._internal.recording.recorder import Recorder

VIA = "openai-agents"

_EXECUTION = "agents.run_internal.tool_execution"
_EXECUTOR = f"{_EXECUTION}:_FunctionToolBatchExecutor"
_ACTIONS = "agents.run_internal.tool_actions"
_TURNS = "agents.run_internal.turn_resolution"

# The SDK has no name for a run that lasts through a pause, and a request's id can be the same in two
# customers' runs. So each run gets a random name, which its result and its saved state keep under this key.
_THREAD = "arcaeon_thread"
_thread: ContextVar[str | None] = ContextVar(_THREAD, default=None)

adapter = Adapter()
require("agents:FunctionTool", "params_json_schema", "_is_agent_tool")
require_in_code(f"{_EXECUTOR}._invoke_tool_and_run_post_invoke", "_invoke_function_tool_with_metadata")
require("agents:Handoff", "on_invoke_handoff", "failure_error_function", "input_json_schema")


class _Request(ToolRequest):
    is_waiting_inside = False  # An agent that is used as this tool has paused.

    def __init__(self, recorder: Recorder, item: Any, tool: str | None = None, **details: Any) -> None:
        """Describe an item of a model's reply. `tool` is for the kinds of item that have no name."""
        fields = item if isinstance(item, dict) else vars(item)
        if "arguments" in fields:
            arguments = parsed_arguments(fields["arguments"])
        else:
            names = ("input", "action", "actions", "operation", "operations")
            plain = item if isinstance(item, dict) else item.model_dump(exclude_none=True)
            arguments = {name: plain[name] for name in names if plain.get(name) is not None}
            arguments = arguments.get("action") or arguments.get("operation") or arguments
        name = get_tool_call_qualified_name(item) or tool or "tool"
        super().__init__(recorder, VIA, name, arguments, fields.get("call_id") or fields.get("id"), **details)
        self.is_hosted = fields.get("type") == "mcp_approval_request"
        if self.is_hosted:  # The call that resumes it gives only this id.
            self.details["pause_key"] = f"{VIA}/{fields['id']}"
        else:
            self.set_pause_key(_thread.get())

    def note_answer(self, verdict: str, response: Any = ABSENT) -> bool:
        """Link the request to its pause, and record the decision once. Return whether it is new.

        The decision is seen when it is made, and again when the run resumes, perhaps in another process.
        """
        self.find_pause()
        decided = self.recorder.find_pause(f"{self.pause_key}/{verdict}")
        if self.resumes is None or (decided and decided.call == self.resumes.call):
            return False
        self.decide(verdict, response=response)
        save_pauses(self.recorder.internal, f"{self.pause_key}/{verdict}", [self.resumes])
        return True


# Runs and replies


def _invocation(hooked: Intercepted, config: Any, given: Any) -> Invocation:
    options = config if isinstance(config, dict) else vars(config) if config else {}
    session_id = getattr(hooked["session"], "session_id", None)
    waiting = given.get_interruptions() if isinstance(given, RunState) else None
    first = _Request(hooked.recorder, waiting[0].raw_item, waiting[0].tool_name) if waiting else None
    invocation = Invocation(
        hooked.recorder,
        VIA,
        hooked["starting_agent"].name,
        metadata=options.get("trace_metadata"),
        conversation=hooked["conversation_id"] or session_id or options.get("group_id"),
        resumes=hooked.recorder.find_pause(first.pause_key) if first else None,
    )
    if isinstance(given, RunState):  # No model replies before the calls that this resumes.
        invocation.model, invocation.provider = _model_of(hooked["starting_agent"], options.get("model"))
    return invocation


@contextmanager
def _in_thread_of(state: Any) -> Iterator[str]:
    """Take up the name of a run. An agent that is used as a tool has that of the run around it."""
    outer = _thread.get()
    name = getattr(state, _THREAD, None) or outer or os.urandom(16).hex()
    _thread.set(name)
    try:
        yield name
    finally:
        _thread.set(outer)


def _note_end(invocation: Invocation, around: _Request | None, result: Any) -> None:
    if result.interruptions:
        invocation.status = "paused"
    if around:
        around.is_waiting_inside = bool(result.interruptions)


@adapter.wrap("agents.run:AgentRunner.run", "starting_agent", "input")
async def _run(hooked: Intercepted) -> Any:
    around = _Request.current(VIA)
    given = hooked["input"]
    with _in_thread_of(given) as thread, _invocation(hooked, hooked["run_config"], given) as invocation:
        result = await hooked.proceed()
        setattr(result, _THREAD, thread)
        _note_end(invocation, around, result)
    return result


@adapter.wrap("agents.run:start_streaming", "starting_agent", "streamed_result", "run_config", "run_state")
async def _run_streamed(hooked: Intercepted) -> None:
    around = _Request.current(VIA)
    given = hooked["run_state"]
    with _in_thread_of(given) as thread, _invocation(hooked, hooked["run_config"], given) as invocation:
        setattr(hooked["streamed_result"], _THREAD, thread)
        await hooked.proceed()
        _note_end(invocation, around, hooked["streamed_result"])


def _model_of(agent: Any, override: Any) -> tuple[object, object]:
    """Return the name and the provider of an agent's model, as far as they are known."""
    model = override or agent.model or get_default_model()
    name = model if isinstance(model, str) else getattr(model, "model", None)
    if not isinstance(name, str):
        return None, None
    is_openai = (isinstance(model, str) and "/" not in name) or type(model).__name__.startswith("OpenAI")
    return name, "openai" if is_openai else name.rpartition("/")[0] or None


@adapter.wrap(
    "agents.run_internal.run_loop:get_single_step_result_from_response",
    *("bindings", "new_response", "all_tools", "handoffs", "run_config"),
)
async def _take_reply(hooked: Intercepted) -> Any:
    _read_reply(hooked)
    return await hooked.proceed()


@never_raises
def _read_reply(hooked: Intercepted) -> None:
    recorder, reply = hooked.recorder, hooked["new_response"]
    if invocation := Invocation.current(VIA):
        usage = reply.usage
        invocation.count_reply(
            *_model_of(hooked["bindings"].public_agent, hooked["run_config"].model),
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.input_tokens_details.cached_tokens,
        )
    offered = {getattr(tool, "qualified_name", tool.name) for tool in hooked["all_tools"]}
    offered.update(tool.name for tool in hooked["all_tools"])
    offered.update(handoff.tool_name for handoff in hooked["handoffs"])
    hosted = []
    for item in reply.output:
        kind = item.get("type") if isinstance(item, dict) else item.type
        if kind in ("function_call", "custom_tool_call"):
            name = item["name"] if isinstance(item, dict) else item.name
            if name not in offered and name != "json_tool_call" and not name.startswith("apply_patch"):
                _Request(recorder, item).skip("unknown_tool")
        elif kind == "mcp_approval_request":
            _Request(recorder, item, remote=True).new_call().pause()
        elif kind not in ("message", "reasoning"):
            hosted.append(item if isinstance(item, dict) else item.model_dump(exclude_none=True))
    record_steps(recorder, VIA, steps_in(hosted))


# Function tools, which include the tools of local MCP servers, and agents that are used as tools


@adapter.wrap(f"{_EXECUTOR}._run_single_tool", "func_tool", "tool_call")
async def _serve_request(hooked: Intercepted) -> Any:
    tool = hooked["func_tool"]
    with _Request(hooked.recorder, hooked["tool_call"], schema=tool.params_json_schema) as request:
        if tool._is_agent_tool:
            request.find_pause()  # The agent inside may be resuming, and nobody approves the outer call.
        result = await hooked.proceed()
        if isinstance(getattr(result, "run_item", None), ToolApprovalItem):
            request.new_call().pause()
        request.skip("refused", getattr(result, "output", result))  # The user's guardrail has answered.
    return result


@adapter.wrap(f"{_EXECUTION}:_invoke_function_tool_with_metadata", "function_tool", "context", "arguments")
@adapter.wrap("agents.tool:_invoke_function_tool_with_metadata", "function_tool", "context", "arguments")
async def _run_function_tool(hooked: Intercepted) -> Any:
    tool, context = hooked["function_tool"], hooked["context"]
    request = _Request.waiting(VIA)
    if request is None:  # A realtime session runs tools without a runner.
        item = {"name": tool.name, "arguments": hooked["arguments"], "call_id": context.tool_call_id}
        with _Request(hooked.recorder, item, schema=tool.params_json_schema):
            return await _run_function_tool(hooked)
    call = request.new_call(function=getattr(tool, "__wrapped__", None))
    try:
        await call.start_async()
    except REFUSALS as refusal:
        return _FunctionToolInvocationResult(str(refusal), is_sdk_generated_error=True)
    with call:
        answer = await hooked.proceed()
        if tool._is_agent_tool and request.is_waiting_inside:
            call.pause()
        call.result = answer.output
    return answer


@adapter.wrap("agents.tool:maybe_invoke_function_tool_failure_error_function", "error")
def _on_tool_error(hooked: Intercepted) -> Any:
    """See the exception, which the SDK is about to turn into an ordinary result."""
    error, request = hooked["error"], ToolRequest.current(VIA)
    if request and request.call:
        if isinstance(error, ModelBehaviorError) and _is_about_arguments(error, request):
            is_json = isinstance(request.details["arguments"], dict)
            request.call.skip("invalid_arguments" if is_json else "unparseable_arguments", str(error))
        else:
            request.call.fail(error)
    return hooked.proceed()


def _is_about_arguments(error: Exception, request: ToolRequest) -> bool:
    """Return whether the SDK refused this tool's arguments, and not those of a tool further in."""
    refused = re.match(r"Invalid JSON input for tool ([^:\s]+)", str(error))
    return refused is not None and request.details["tool"].endswith(refused[1])


@adapter.wrap("agents.exceptions:ToolTimeoutError.__init__")
def _on_timeout(hooked: Intercepted) -> None:
    hooked.proceed()
    _fail_current_call(hooked.instance)


@adapter.wrap("agents.mcp.util:MCPUtil._extract_custom_data", "result")
def _on_mcp_result(hooked: Intercepted) -> Any:
    """See that an MCP server has reported a failure, which the SDK passes on as an ordinary result."""
    result = hooked["result"]
    if getattr(result, "is_error", None) or getattr(result, "isError", None):  # `mcp` 2 renamed it.
        _fail_current_call(result.content)
    return hooked.proceed()


def _fail_current_call(error: Any) -> None:
    request = ToolRequest.current(VIA)
    if request and request.call:
        request.call.fail(error)


@adapter.wrap(f"{_TURNS}:execute_handoffs", "run_handoffs")
async def _hand_off(hooked: Intercepted) -> Any:
    chosen, *ignored = hooked["run_handoffs"]
    handoff = chosen.handoff
    request = _Request(hooked.recorder, chosen.tool_call, schema=handoff.input_json_schema)
    request.span_names += ["handoff", f"handoff to {handoff.agent_name}"]

    async def invoke(*arguments: Any) -> Any:
        async with request.new_call() as call:
            agent = await handoff.on_invoke_handoff(*arguments)
            call.result = {"assistant": agent.name}
        return agent

    def explain(context: Any, error: Exception) -> Any:
        if isinstance(error, REFUSALS):
            return str(error)
        if handoff.failure_error_function is None:
            raise error
        return handoff.failure_error_function(context, error)

    guarded = copy.copy(handoff)
    guarded.on_invoke_handoff, guarded.failure_error_function = invoke, explain
    hooked["run_handoffs"] = [dataclasses.replace(chosen, handoff=guarded), *ignored]
    with request:
        return await hooked.proceed()


# The shell, patch, computer and custom tools


@adapter.wrap(f"{_ACTIONS}:ShellAction.execute", "agent", "call", "tool_output_committer")
@adapter.wrap(f"{_ACTIONS}:LocalShellAction.execute", "agent", "call", "tool_output_committer")
@adapter.wrap(f"{_ACTIONS}:ApplyPatchAction.execute", "agent", "call", "tool_output_committer")
@adapter.wrap(f"{_ACTIONS}:CustomToolAction.execute", "agent", "call", "tool_output_committer")
@adapter.wrap(f"{_ACTIONS}:ComputerAction.execute", "agent", "action", "tool_output_committer")
async def _serve_action(hooked: Intercepted) -> Any:
    asked = hooked["call"] or hooked["action"]
    tool = next(value for name, value in vars(asked).items() if name.endswith("_tool"))
    with _Request(hooked.recorder, asked.tool_call, tool.name) as request:
        request.span_names.append(getattr(tool, "trace_name", tool.name))
        try:
            item = await hooked.proceed()
        except REFUSALS as refusal:
            item = _refusal_item(hooked["agent"], asked.tool_call, request.tool_call_id, refusal)
            if commit := hooked["tool_output_committer"]:
                commit(item)
        if isinstance(item, ToolApprovalItem):
            request.new_call().pause()
        elif request.call and item.raw_item.get("status") == "failed":
            request.call.fail(item.output)
        elif request.call:
            request.call.succeed(item.output)
    return item


def _refusal_item(agent: Any, asked: Any, call_id: object, refusal: Exception) -> Any:
    kind = asked["type"] if isinstance(asked, dict) else asked.type
    told = {"tool_call": asked, "rejection_message": str(refusal)}
    if kind == "computer_call":
        raise refusal  # Its only possible answer is a screenshot, so the run ends here.
    if kind == "shell_call":
        return shell_rejection_item(agent, call_id, **told)
    if kind == "apply_patch_call":
        return apply_patch_rejection_item(agent, call_id, output_type="apply_patch_call_output", **told)
    raw_item = {"type": f"{kind}_output", "call_id": call_id, "output": str(refusal)}
    return ToolCallOutputItem(agent=agent, output=str(refusal), raw_item=raw_item)


@adapter.wrap(f"{_ACTIONS}:run_tool_start_hooks")
async def _start_action(hooked: Intercepted) -> None:
    await hooked.proceed()
    if request := ToolRequest.current(VIA):
        await request.new_call().start_async(inline=True)


@adapter.wrap(f"{_ACTIONS}:log_tool_action_error")
def _on_action_error(hooked: Intercepted) -> None:
    _fail_current_call(hooked.given[0][1])
    hooked.proceed()


# Approvals


@adapter.wrap("agents:RunResult.to_state")
@adapter.wrap("agents:RunResultStreaming.to_state")
def _make_state(hooked: Intercepted) -> Any:
    state = hooked.proceed()
    if hooked.instance.interruptions:
        setattr(state, _THREAD, getattr(hooked.instance, _THREAD, None))
    return state


@adapter.wrap("agents:RunState.to_json")
def _save_state(hooked: Intercepted) -> Any:
    saved = hooked.proceed()
    if thread := getattr(hooked.instance, _THREAD, None):
        saved[_THREAD] = thread
    return saved


@adapter.wrap("agents:RunState.from_json", "state_json")
async def _load_state(hooked: Intercepted) -> Any:
    state = await hooked.proceed()
    setattr(state, _THREAD, hooked["state_json"].get(_THREAD))
    return state


@adapter.wrap("agents:RunState.approve")
@adapter.wrap("agents:RunState.reject")
def _answer_in_state(hooked: Intercepted) -> Any:
    with _in_thread_of(hooked.instance):
        return hooked.proceed()


@adapter.wrap(
    "agents:RunContextWrapper._apply_approval_decision", "approval_item", "approve", "rejection_message"
)
def _decide(hooked: Intercepted) -> None:
    hooked.proceed()
    verdict = "approved" if hooked["approve"] else "rejected"
    _on_decision(hooked.recorder, hooked["approval_item"], verdict, hooked["rejection_message"] or ABSENT)


@never_raises
def _on_decision(recorder: Recorder, item: Any, verdict: str, response: Any) -> None:
    """Record a decision as it is made, if its approver is known. Otherwise the resumption may know them."""
    request = _Request(recorder, item.raw_item, item.tool_name)
    serving = _Request.waiting(VIA)
    if serving and serving.tool_call_id == request.tool_call_id:
        serving.new_call().pause()  # A tool's `on_approval` decides without stopping the run.
        serving.call = None
    if request.is_hosted:  # The provider runs this tool, so no later hook sees the decision.
        if request.note_answer(verdict, response) and verdict == "rejected":
            request.skip("rejected", response)  # The provider never mentions this request again.
    elif current_scope().approver:
        request.note_answer(verdict, response)


@adapter.wrap("agents:RunContextWrapper.get_approval_status", "call_id")
def _on_approval_check(hooked: Intercepted) -> Any:
    is_approved = hooked.proceed()
    request = _Request.waiting(VIA)
    if is_approved and request and request.tool_call_id == hooked["call_id"]:
        request.note_answer("approved")
    return is_approved


@adapter.wrap(f"{_TURNS}:resolve_approval_rejection_message", "tool_call", "tool_name", "existing_pending")
@adapter.wrap(
    f"{_EXECUTION}:resolve_approval_rejection_message", "tool_call", "tool_name", "existing_pending"
)
@adapter.wrap(f"{_ACTIONS}:resolve_approval_rejection_message", "tool_call", "tool_name", "existing_pending")
async def _on_rejection(hooked: Intercepted) -> Any:
    told = await hooked.proceed()
    request = _Request.waiting(VIA)
    if request is None:
        item = hooked["tool_call"] or hooked["existing_pending"].raw_item
        request = _Request(hooked.recorder, item, hooked["tool_name"])
    request.note_answer("rejected", told)
    request.skip("rejected", told)
    return told
