"""The chains and graph nodes that are under way, and the calls that only they reveal.

A model's request gets no tool callback if the tool is unknown, if middleware or a person refuses it, or if
the provider runs it. So each `Node` notes the requests that were open when it began, and counts the
executions that any observer sees inside it. A request that the node answered without an execution is recorded
when the node ends.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import LLMResult

from arcaeon_instrument._internal.adapters import provider_tools
from arcaeon_instrument._internal.adapters.frameworks import LangChainTool
from arcaeon_instrument._internal.adapters.langchain.tools import (
    Description,
    RunningTool,
    chain_of_tool,
    describe,
    outcome_of_message,
    parts_of,
    tool_messages,
)
from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.recording import workers
from arcaeon_instrument._internal.recording.blocks import Block, current_block, current_scope
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.dedup import are_equal, fix_invocation, start_listeners
from arcaeon_instrument._internal.recording.events import ABSENT, Outcome, Request
from arcaeon_instrument._internal.recording.execution import Execution, enclosing
from arcaeon_instrument._internal.recording.notes import PausedCall, opaque_name
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.recording.runs import OwnRun, Run, Step
from arcaeon_instrument._internal.recording.scope import METADATA_KEYS, Scope, scope_in

MOST_CHAINS = 100_000  # A model call that is cancelled never reports its end.

ModelRequest = Mapping[str, Any]  # It has the keys `id`, `name` and `args`.

_ENTRY_POINTS = frozenset({"invoke", "ainvoke", "run", "arun"})
_MIDDLEWARE_STEPS = (".before_agent", ".before_model", ".after_model", ".after_agent")


class Chain:
    """A chain, a graph, a graph's node or a model call, between its start and end callbacks."""

    def __init__(
        self, run_id: UUID, parent: "Chain | None", caller: "Chain | None", metadata: Mapping[str, Any] | None
    ) -> None:
        """`caller` is given instead of `parent` if a tool starts this chain. It is that tool's chain."""
        self.id = run_id
        self.metadata = metadata or {}
        declared = scope_in(self.metadata, METADATA_KEYS)
        if parent:
            self.block: Block = current_block(parent.block).fix(declared)
            self.block.is_strict = parent.block.is_strict
        else:
            self.block = fix_invocation(declared, caller.block if caller else None)
            self.block.is_invocation = True
        self.root: Chain = parent.root if parent else self
        self._opening_lock: threading.RLock | None = None
        self.has_paused = False
        self.restored: PausedCall | None = None  # A root that goes on from a checkpoint had these values.
        self.first_step: object = None
        self.is_outermost = not (parent or caller)
        self.opening: Callable[[], None] | None = None  # A resumed root opens its run with this, later.
        self.recorders: list[Recorder] = []  # There is one for each handler that saw the start.
        self.tools: list[RunningTool] = []
        self.graph: Any = parent.graph if parent else None
        self.frame: FrameType | None = None  # Only a chain that is a graph has this.
        self.run: Run | None = parent.run if parent else None
        self.own_run: OwnRun | None = None
        self.node: Node | None = parent.node if parent else None
        self.own_node: Node | None = None

        # A sub-agent's question passes through the tool that runs it, and so does the person's answer.
        outer = parent or caller
        self.resume_value: Any = outer.resume_value if outer else None
        self.recorded_interrupts: set[str] = outer.recorded_interrupts if outer else set()

        # All chains under one root share these. The key of `models` is a request's id.
        self.offered_tools: set[str] = parent.offered_tools if parent else set()
        self.models: dict[object, dict[str, object]] = parent.models if parent else {}
        self.resumable: dict[str, PausedCall] = parent.resumable if parent else {}  # The key is a link.

    @property
    def loop(self) -> Any:
        """LangGraph's object for a graph's progress, if this chain is a graph that has begun."""
        return self.frame.f_locals.get("loop") if self.frame else None

    def open_if_waiting(self) -> None:
        if self._opening_lock:
            with self._opening_lock:  # The graph's first nodes may start at once, in several threads.
                if self.opening:
                    try:
                        self.opening()
                    finally:
                        self.opening = None

    def open_later(self, opening: Callable[[], None]) -> None:
        self._opening_lock = threading.RLock()
        self.opening = opening

    def link_of(self, description: Description) -> str:
        """Return a name that a call in this chain shares with its resumption."""
        if description["tool_call_id"]:
            return opaque_name(description["tool_call_id"])
        return opaque_name(self.metadata.get("langgraph_checkpoint_ns"), description["tool"])

    def add_to(self, description: Description) -> None:
        """Add what this chain knows about a call in it: its run, its model and the pause that it resumes."""
        description["run"] = Step(self.run, self.block)
        for name, value in self.models.get(description["tool_call_id"], {}).items():
            description.setdefault(name, value)
        if self.resumable:
            description["resumes"] = self.resumable.pop(self.link_of(description), None)

    def record(self, description: Description, outcome: Outcome, *, is_a_tool: bool = True) -> Call:
        """Record a call that got no callback, with each recorder. Return the first recorder's call."""
        calls = self.describe_to_all(description)
        for call in calls:
            call.request.is_a_tool = is_a_tool
            call.end(outcome)
        return calls[0]

    def describe_to_all(self, description: Description) -> list[Call]:
        """Return each recorder's `Call` for one execution."""
        self.add_to(description)
        description["host_run_id"] = self.id
        calls: list[Call] = []
        for recorder in self.recorders:
            call = recorder.call(**description, same_as=calls[0] if calls else None)
            call.request.ambient = self.block
            calls.append(call)
        return calls


chains: BoundedDict[UUID | None, Chain] = BoundedDict(MOST_CHAINS)


def start_chain(recorder: Recorder, run_id: UUID, details: Mapping[str, Any]) -> Chain | None:
    """Return the new chain, or None if another handler has already seen it start."""
    if chain := chains.get(run_id):
        chain.recorders.append(recorder)
        return None
    parent_id = details.get("parent_run_id")
    parent = chains.get(parent_id)
    if parent:
        parent.root.open_if_waiting()
    chain = Chain(run_id, parent, None if parent else chain_of_tool(parent_id), details.get("metadata"))
    chain.recorders.append(recorder)
    chains[run_id] = chain
    return chain


def end_chain(run_id: UUID, error: BaseException | None = None) -> Chain | None:
    """Return the chain that is ending, or None if another handler has already ended it."""
    chain = chains.pop(run_id, None)
    if chain:
        chain.open_if_waiting()
        for tool in chain.tools:
            tool.end_if_abandoned(error)
        if chain.own_node:
            chain.own_node.close()
            _remember_executions(chain, chain.own_node)
    return chain


# Matching a model's requests to executions


class _Seen(NamedTuple):
    """An execution that some observer saw."""

    tool: str
    tool_call_id: object
    arguments: Any


class Node:
    """One step of a graph. `requests` holds the model's requests that had no answer when it began, by id."""

    def __init__(self, name: str, requests: dict[str, ModelRequest], scope: Scope) -> None:
        self.name = name
        self.requests = requests
        self.scope = scope
        self.not_executed: list[ModelRequest] = []  # `close` sets this.
        self.left_to_subgraphs: set[str] = set()  # A subgraph's own nodes account for these requests.
        self.paused: list[tuple[PausedCall, str, BaseException]] = []  # Each has its link and its interrupt.
        self.seen: dict[str, _Seen] = {}
        self.inside = enclosing()
        self.outer = _innermost_node()
        self.is_open = True
        _current_node.set(self)
        if requests:
            _nodes_with_requests[self] = None

    def count(self, call_id: str, request: Request) -> None:
        if self in _nodes_with_requests:
            self.seen.setdefault(call_id, _Seen(request.tool, request.tool_call_id, request.arguments))

    def close(self) -> None:
        """Work out which requests no execution accounts for."""
        _nodes_with_requests.pop(self, None)
        seen = list(self.seen.values())
        self.seen = {}
        self.inside = None
        self.is_open = False
        seen_ids = [each.tool_call_id for each in seen]
        left = [request for request in self.requests.values() if request["id"] not in seen_ids]
        spare = [each for each in seen if not any(each.tool_call_id == known for known in self.requests)]
        # A hand-written node may not pass the id on, and may serve a request with a tool of another name.
        for matches in (_same_name_and_arguments, _same_name, _same_arguments):
            unmatched = []
            for request in left:
                at = next((at for at, each in enumerate(spare) if matches(each, request)), None)
                if at is None:
                    unmatched.append(request)
                else:
                    del spare[at]
            left = unmatched
        self.not_executed = left


_current_node: ContextVar[Node | None] = ContextVar("arcaeon_langchain_node", default=None)
_nodes_with_requests: dict[Node, None] = {}
workers.carried.append(_current_node)


def _innermost_node() -> Node | None:
    node = _current_node.get()
    while node and not node.is_open:
        node = node.outer
    return node


def _count_in_its_node(execution: Execution, request: Request) -> None:
    """Count a new execution, which any observer may have seen, in the node that started it."""
    if not _nodes_with_requests:
        return
    if node := _innermost_node():
        if node.inside is execution.parent:
            node.count(execution.id, request)
    elif execution.parent is None:
        _count_without_context(execution, request)


start_listeners.append(_count_in_its_node)


def _count_without_context(execution: Execution, request: Request) -> None:
    """Find an execution's node by its name and arguments. A node's own thread passes no context on."""
    seen = _Seen(request.tool, request.tool_call_id, request.arguments)
    candidates = [
        node
        for node in list(_nodes_with_requests)
        if any(
            _same_name_and_arguments(seen, asked) and seen.tool_call_id in (None, asked["id"])
            for asked in node.requests.values()
        )
    ]
    if candidates:
        least_served = min(candidates, key=lambda node: len(node.seen))
        least_served.count(execution.id, request)
    if len(candidates) == 1 and seen.tool_call_id is not None:  # Only then is it certain whose call this is.
        request.scope = request.scope.over(current_scope()).over(candidates[0].scope)


def _same_name(seen: _Seen, request: ModelRequest) -> bool:
    return bool(seen.tool == request["name"])


def _same_arguments(seen: _Seen, request: ModelRequest) -> bool:
    return bool(request["args"]) and are_equal(seen.arguments, request["args"])


def _same_name_and_arguments(seen: _Seen, request: ModelRequest) -> bool:
    return _same_name(seen, request) and (not request["args"] or _same_arguments(seen, request))


def unanswered_requests(state: Any) -> dict[str, ModelRequest]:
    """Return the model's newest requests in a node's input that have no answer yet, by id."""
    if isinstance(state, dict) and isinstance(state.get("tool_call"), dict):
        state = state["tool_call"]
    parts = [state] if isinstance(state, list) else [[state], *parts_of(state)]
    lists = (part for part in parts if isinstance(part, list))
    return {request["id"]: request for messages in lists for request in _newest_requests(messages)}


def _newest_requests(messages: list[Any]) -> list[ModelRequest]:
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


# Recording the calls that got no callback


def describe_request(chain: Chain, request: ModelRequest) -> Description:
    name = str(request.get("name") or "")
    description = describe(name, request.get("args"), chain.metadata, request.get("id"))
    tool = _tool_named(chain.graph, name)
    description["tool_exists"] = tool is not None or name in chain.offered_tools
    if tool is not None:
        description["schema"] = LangChainTool(tool).schema
    return description


def record_answers_without_execution(chain: Chain, node: Node, output: Any) -> None:
    """Record the requests that the node answered, although no observer saw them run."""
    # A node may return the whole history, in which ids can repeat. The last answer is then the new one.
    answers = {message.tool_call_id: message for message in tool_messages(output)}
    for request in node.not_executed:
        answer = answers.get(request["id"])
        if answer is None or request["id"] in node.left_to_subgraphs:
            continue
        description = describe_request(chain, request)
        outcome = outcome_of_message(answer)
        reason = _why_it_did_not_run(chain.graph, node, description["tool"], answer)
        if _is_a_later_answer(chain, node, request, reason):
            continue
        if reason:
            outcome = Outcome("not_run", outcome.result, outcome.error, reason=reason)
        elif outcome.status == "ok":
            description["tool_exists"] = True
        chain.record(description, outcome)


# These requests have reached their tool. That may have raised, and so have left them without an answer.
_executed: BoundedDict[tuple[object, object], None] = BoundedDict(10_000)


def _key_of(chain: Chain, request: ModelRequest) -> tuple[object, object]:
    thread = chain.metadata.get("thread_id") or chain.root.id  # Two tenants may use the same thread id.
    return f"{chain.root.block.scope.namespace}/{thread}", request["id"]


def _remember_executions(chain: Chain, node: Node) -> None:
    waiting = {request["id"] for request in node.not_executed}
    is_paused = bool(node.paused)  # A paused call is still to be approved or rejected.
    for request in node.requests.values():
        if request["id"] not in waiting and not is_paused:
            _executed[_key_of(chain, request)] = None


def _is_a_later_answer(chain: Chain, node: Node, request: ModelRequest, reason: str | None) -> bool:
    """Return whether the node only fills in the answer to a request that is over, as after a failure."""
    if node.name in _tools_by_node(chain.graph):
        return False
    if _key_of(chain, request) in _executed and reason != "rejected":
        return True
    # A request from an earlier invocation may have run in another process, so `not_run` could be false.
    is_old = request["id"] not in chain.models and chain.resume_value is None
    return bool(reason) and is_old


def _why_it_did_not_run(graph: Any, node: Node, name: str, answer: ToolMessage) -> str | None:
    """Return the reason for `not_run`, or None if the tool must have run without callbacks."""
    tool = _tool_named(graph, name)
    is_tool_node = node.name in _tools_by_node(graph)
    is_marked = answer.additional_kwargs.get("lc_source") == "hitl_interrupt_decision"
    if is_marked or node.name.startswith("HumanInTheLoopMiddleware."):  # Older releases set no mark.
        refusal = "rejected"
    elif tool is None and (is_tool_node or node.name.endswith(_MIDDLEWARE_STEPS)):
        refusal = "unknown_tool"
    elif tool is None or (is_tool_node and _bypasses_callbacks(tool)):
        return None
    else:
        refusal = "refused"
    return refusal if answer.status == "error" else "answered"


def read_model_reply(chain: Chain, reply: LLMResult) -> None:
    """Note which model made each request, and record the requests that no tool node will ever see."""
    messages = (getattr(choice, "message", None) for choices in reply.generations for choice in choices)
    for message in messages:
        if not isinstance(message, AIMessage):
            continue
        about = message.response_metadata
        model = {
            "model": about.get("model_name") or about.get("model") or chain.metadata.get("ls_model_name"),
            "provider": about.get("model_provider") or chain.metadata.get("ls_provider"),
        }
        for request in (*message.tool_calls, *message.invalid_tool_calls):
            chain.models[request["id"]] = model
            _executed.pop(_key_of(chain, request), None)  # Some models use the same ids again.
        for invalid in message.invalid_tool_calls:
            outcome = Outcome("not_run", error=invalid.get("error") or ABSENT, reason="unparseable_arguments")
            chain.record(describe_request(chain, invalid), outcome)
        if not is_cached(message):
            _record_provider_tools(chain, message, model)


def is_cached(message: object) -> bool:
    """Return whether a reply is from LangChain's cache, which marks it by setting its cost to 0."""
    usage: Mapping[str, Any] = (message.usage_metadata if isinstance(message, AIMessage) else None) or {}
    return type(usage.get("total_cost")) is int and usage["total_cost"] == 0


def _record_provider_tools(chain: Chain, message: AIMessage, model: dict[str, object]) -> None:
    def describe_step(step: provider_tools.Step) -> list[Call]:
        description = describe(step.tool, step.arguments, chain.metadata, step.id)
        return chain.describe_to_all({**description, **model, **provider_tools.details_of(step)})

    # LangChain's standard blocks lose names and errors, so they come second. Groq's tools are only there.
    blocks = [*message.additional_kwargs.get("tool_outputs", ())]
    steps = list(
        provider_tools.steps_in(blocks + message.content if type(message.content) is list else blocks)
    )
    if not steps and (message.additional_kwargs or type(message.content) is list):
        steps += provider_tools.steps_in(message.content_blocks)
    if not any(step.tool == "web_search" for step in steps):
        steps += provider_tools.grounding_steps(message.response_metadata.get("grounding_metadata"))
    provider_tools.record_with_each(chain.recorders, steps, describe_step)


def offered_tools(invocation: Mapping[str, Any] | None) -> Iterator[str]:
    """Yield the names of the tools that a model call offers, in either of the providers' two layouts."""
    for tool in (invocation or {}).get("tools") or ():
        name = tool.get("function", tool).get("name") if isinstance(tool, dict) else None
        if isinstance(name, str):
            yield name


def _tools_by_node(graph: Any) -> dict[str, Mapping[str, Any]]:
    bodies = ((name, getattr(node, "bound", None)) for name, node in getattr(graph, "nodes", {}).items())
    return {name: body.tools_by_name for name, body in bodies if body and hasattr(body, "tools_by_name")}


def _tool_named(graph: Any, name: str) -> Any:
    return next((tools[name] for tools in _tools_by_node(graph).values() if name in tools), None)


def _bypasses_callbacks(tool: Any) -> bool:
    """Return whether the tool's class overrides a method through which LangChain sends the callbacks."""
    own_classes = (base for base in type(tool).__mro__ if not base.__module__.startswith("langchain_core."))
    return any(not _ENTRY_POINTS.isdisjoint(vars(base)) for base in own_classes)
