"""`LedgerCallbackHandler`, and the run that it makes of each root invocation.

Several handlers may watch one invocation. The first to get a callback does the work for all of them.
"""

import inspect
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import FrameType
from typing import Any, Self, cast
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook

from arcaeon_instrument._internal.adapters.hooks import Adapter, never_raises, report_blind_spot
from arcaeon_instrument._internal.adapters.langchain import graphs, pauses, tools
from arcaeon_instrument._internal.adapters.langchain.graphs import Chain, Node, chains
from arcaeon_instrument._internal.adapters.langchain.tools import Description, RunningTool
from arcaeon_instrument._internal.recording.blocks import finders
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.events import Outcome, outcome_of
from arcaeon_instrument._internal.recording.execution import enclosing
from arcaeon_instrument._internal.recording.options import Price
from arcaeon_instrument._internal.recording.recorder import Recorder, checked_recorder
from arcaeon_instrument._internal.recording.runs import OwnRun, amount, host_runs, innermost_run

_Describe = Callable[[Any, Any, dict[str, Any]], tuple[FrameType | None, Description]]


class _StartCallback:
    """A start callback that waits for the disk in the way that suits its caller.

    An async callback cannot stop a sync tool, and a sync callback blocks the event loop. So this descriptor
    gives the async callback manager a coroutine function, and any other caller a plain function.
    """

    def __init__(self, describe: _Describe) -> None:
        def start(handler: "LedgerCallbackHandler", serialized: Any, text: Any, **details: Any) -> None:
            tool, call = _before_start(handler.recorder, describe(serialized, text, details), details)
            try:
                call.start(inline=True)
            except BaseException:
                _after_start(tool, call, is_refused=True)
                raise
            _after_start(tool, call)

        async def start_async(
            handler: "LedgerCallbackHandler", serialized: Any, text: Any, **details: Any
        ) -> None:
            tool, call = _before_start(handler.recorder, describe(serialized, text, details), details)
            try:
                await call.start_async(inline=True)
            except BaseException:
                _after_start(tool, call, is_refused=True)
                raise
            _after_start(tool, call, awaited=True)

        self._start = start
        self._start_async = start_async

    def __get__(self, handler: object, owner: type | None = None) -> Any:
        caller = sys._getframe(1).f_code
        awaits = caller.co_flags & inspect.CO_COROUTINE and caller.co_name == "_ahandle_event_for_handler"
        function = self._start_async if awaits else self._start
        return function.__get__(handler, owner)


def _before_start(
    recorder: Recorder, found: tuple[FrameType | None, Description], details: dict[str, Any]
) -> tuple[RunningTool, Call]:
    frame, description = found
    tool = tools.already_started(details["run_id"], frame)
    if tool is None:
        chain = chains.get(details.get("parent_run_id"))
        description["host_run_id"] = details["run_id"]
        if chain:
            chain.add_to(description)
        tool = RunningTool(details["run_id"], frame, description, chain)
        return tool, recorder.call(**description)
    return tool, recorder.call(**tool.description, same_as=tool.call)


def _after_start(tool: RunningTool, call: Call, *, awaited: bool = False, is_refused: bool = False) -> None:
    chain: Chain | None = tool.chain
    if chain and chain.node and call.id:
        chain.node.count(call.id, call.request)  # A refused call counts too, because it has been recorded.
    if is_refused:
        tool.forget()  # LangChain sends no further callback.
    elif tool.call is None:
        tool.has_started(call, awaited=awaited)
        if chain:
            chain.tools = [*(other for other in chain.tools if not other.is_over), tool]


def _report_moved_frames(recorder: Recorder, problem: str | None) -> None:
    if problem:
        message = (
            f"This release of LangChain or LangGraph has changed code that the ledger reads ({problem}). "
            "Some calls may be missing or have a wrong status. "
            "Install versions that work with arcaeon-instrument."
        )
        report_blind_spot(recorder, "hooks_moved", message, is_enforced=True)


class LedgerCallbackHandler(BaseCallbackHandler):
    """Records the tool calls of whatever it is passed to, as in `config={"callbacks": [handler]}`."""

    raise_error = True  # A call that cannot be recorded does not run. Only the start callbacks may raise.
    run_inline = True  # The callbacks run in the tool's own context, where other observers find the call.

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = checked_recorder(recorder)
        _report_moved_frames(recorder, tools.MOVED_FRAMES)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    on_tool_start = _StartCallback(tools.describe_tool)
    on_retriever_start = _StartCallback(tools.describe_retriever)

    @never_raises
    def on_tool_end(self, output: Any, *, run_id: UUID, **details: Any) -> None:
        if tool := tools.ending_tool(run_id):
            tool.returned(output)

    @never_raises
    def on_tool_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        if tool := tools.ending_tool(run_id):
            chain, description, call = tool.chain, tool.description, tool.call  # Ending clears these.
            tool.raised(error)
            if call and call.paused and chain and chain.node:
                chain.node.paused.append((call.paused, chain.link_of(description), error))

    @never_raises
    def on_retriever_end(self, documents: Any, *, run_id: UUID, **details: Any) -> None:
        if tool := tools.ending_tool(run_id):
            tool.end(Outcome("ok", documents))

    @never_raises
    def on_retriever_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        if tool := tools.ending_tool(run_id):
            tool.end(outcome_of(error))

    @never_raises
    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **details: Any) -> None:
        chain = graphs.start_chain(self.recorder, run_id, details)
        if chain is None:
            return
        if any(tag.startswith("graph:step:") for tag in details.get("tags") or ()):
            _report_moved_frames(self.recorder, tools.moved_graph_frames())
            requests = graphs.unanswered_requests(inputs)
            if chain.node:
                chain.node.left_to_subgraphs.update(requests)
            chain.node = chain.own_node = Node(details.get("name") or "", requests, chain.block.scope)
            pauses.note_resumption(chain)
        else:
            if tools.is_command(inputs):
                chain.resume_value = inputs.resume
            chain.frame, variables = tools.starting_graph()
            chain.graph = variables.get("self", chain.graph)
            chain.block.is_strict |= chain.frame is not None
        _join_run(chain)
        if chain.root is chain:
            agent = str(chain.metadata.get("lc_agent_name") or details.get("name") or "chain")
            opening = partial(self._open_run, chain, agent, time.time_ns())
            if chain.is_outermost and chain.frame and (inputs is None or tools.is_command(inputs)):
                chain.open_later(opening)  # The graph has yet to load the state that says whose run this is.
            else:
                opening()

    def _open_run(self, chain: Chain, agent: str, began_ns: int) -> None:
        if chain.opening:
            pauses.restore_values(chain)
        if chain.run is None:
            namespace = chain.block.scope.namespace
            chain.run = chain.own_run = self.recorder.internal.open_run(
                agent, "langchain", namespace, began_ns
            )

    @never_raises
    def on_chain_end(self, outputs: Any, *, run_id: UUID, **details: Any) -> None:
        chain = graphs.end_chain(run_id)
        if chain is None:
            return
        if chain.is_outermost and _is_waiting(chain):
            pauses.note_stop(chain)
        if chain.own_run:
            _end_run(chain, chain.own_run, outputs)
        node = chain.node
        if chain.own_node and chain.own_node.not_executed:
            graphs.record_answers_without_execution(chain, chain.own_node, outputs)
        elif node and node.requests and chain.frame:
            node.left_to_subgraphs.update(message.tool_call_id for message in tools.tool_messages(outputs))

    @never_raises
    def on_chain_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        chain = graphs.end_chain(run_id, error)
        if chain is None:
            return
        status = outcome_of(error).status
        if status == "paused" and chain.own_node:
            chain.root.has_paused = True
            pauses.note_pause(chain, chain.own_node, error)
        if status == "paused" and isinstance(chain.run, OwnRun):
            chain.run.paused = True  # The graph will swallow its node's interrupt, and return normally.
        if chain.is_outermost:
            pauses.save_values(chain)  # A graph that has failed can be continued too.
        if chain.own_run:
            chain.own_run.end(status, error_type=type(error).__name__)

    @never_raises
    def on_llm_start(self, serialized: Any, prompts: Any, *, run_id: UUID, **details: Any) -> None:
        self.on_chat_model_start(serialized, prompts, run_id=run_id, **details)

    @never_raises
    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **details: Any) -> None:
        if chain := graphs.start_chain(self.recorder, run_id, details):
            chain.offered_tools.update(graphs.offered_tools(details.get("invocation_params")))
            _join_run(chain)
            if chain.run:
                chain.run.models_at_work.add(chain)

    @never_raises
    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **details: Any) -> None:
        if chain := graphs.end_chain(run_id):
            _count_usage(chain, response)
            graphs.read_model_reply(chain, response)

    @never_raises
    def on_llm_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        if chain := graphs.end_chain(run_id, error):
            _count_usage(chain, None)


class _GlobalHandler:
    """Stands in for the context variable that LangChain expects. A real one would miss existing threads."""

    handler: BaseCallbackHandler | None = None
    is_registered = False

    def get(self) -> BaseCallbackHandler | None:
        return self.handler


_global = _GlobalHandler()
adapter = Adapter()
adapter.shortcoming = tools.MOVED_FRAMES


@adapter.on_switch
def _record_every_invocation(recorder: Recorder | None) -> None:
    """Add a handler for `recorder` to every LangChain invocation in this process. None removes it."""
    _global.handler = LedgerCallbackHandler(recorder) if recorder else None
    if not _global.is_registered:
        _global.is_registered = True
        register_configure_hook(cast(Any, _global), inheritable=True)  # LangChain has no way to undo this.


# Runs


def _current_chain() -> Chain | None:
    """Return the chain that LangChain's own context leads to. That also works between a stream's steps."""
    config = var_child_runnable_config.get()
    return chains.get(getattr(config.get("callbacks"), "parent_run_id", None)) if config else None


host_runs.append(lambda: chain.run if (chain := _current_chain()) else None)
finders.append(lambda: chain.block if (chain := _current_chain()) else None)


def _join_run(chain: Chain) -> None:
    execution = enclosing()
    chain.run = innermost_run(chain.run, execution.run if execution else None)


def _is_waiting(chain: Chain) -> bool:
    return chain.has_paused or str(getattr(chain.loop, "status", "")).startswith("interrupt")


def _end_run(chain: Chain, run: OwnRun, output: Any) -> None:
    """End the run of a root chain that has returned. A graph also returns when it waits for a person."""
    run.output_bytes = _size_of_answer(output)
    run.end("paused" if run.paused or _is_waiting(chain) else "ok")


def _size_of_answer(output: Any) -> int | None:
    messages = output.get("messages") if isinstance(output, dict) else None
    if isinstance(messages, list) and messages:
        output = messages[-1]
    text = output.text if isinstance(output, AIMessage) else output
    return len(text.encode("utf-8", "replace")) if isinstance(text, str) else None


def _count_usage(chain: Chain, reply: LLMResult | None) -> None:
    """Add a model call to its run. One that failed may have been charged for, so its cost is unknown."""
    if chain.run is None:
        return
    chain.run.models_at_work.discard(chain)
    recorder = chain.recorders[0]
    usage = _usage_in(reply, chain.metadata, recorder.prices) if reply else [(None, None)]
    for tokens, cost in usage:
        chain.run.count_usage(recorder.internal.writer_for(None), tokens, cost)


def _usage_in(
    reply: LLMResult, metadata: Mapping[str, Any], prices: dict[str, Price]
) -> Iterator[tuple[int | None, float | None]]:
    """Yield the tokens and the cost of each prompt in a model call."""
    for choices in reply.generations:
        message = getattr(choices[0], "message", None) if choices else None  # Each choice repeats the total.
        if graphs.is_cached(message):
            yield 0, 0.0
            continue
        usage: Mapping[str, Any] = (message.usage_metadata if isinstance(message, AIMessage) else None) or {}
        about = {**(reply.llm_output or {}), **getattr(message, "response_metadata", {})}
        reports = (about.get("token_usage"), about.get("usage"))
        from_provider = next((each for each in reports if isinstance(each, dict)), {})
        tokens = usage.get("total_tokens", from_provider.get("total_tokens"))
        costs = map(amount, (usage.get("total_cost"), from_provider.get("cost"), about.get("cost")))
        cost = next((each for each in costs if each is not None), None)
        if cost is None and usage:
            names = map(str, (about.get("model_name"), about.get("model"), metadata.get("ls_model_name")))
            price = next((prices[name] for name in names if name in prices), None)
            cost = amount(price.of(usage)) if price else None
        yield tokens if type(tokens) is int else None, cost
