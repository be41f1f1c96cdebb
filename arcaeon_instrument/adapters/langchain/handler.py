"""The LangChain callback handler."""

import inspect
import logging
import sys
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any, ParamSpec, Self
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult

from arcaeon_instrument.adapters.langchain import frames, outcomes, pauses, runs, unseen
from arcaeon_instrument.adapters.langchain.chains import Chain, Node, chains, start_chain
from arcaeon_instrument.adapters.langchain.requests import retriever_request, tool_request
from arcaeon_instrument.adapters.langchain.running import RunningTool, ending_tool, start_tool
from arcaeon_instrument.recording.events import Outcome, Request, outcome_of
from arcaeon_instrument.recording.execution import Execution, enclosing
from arcaeon_instrument.recording.recorder import Recorder, checked_recorder
from arcaeon_instrument.recording.scope import METADATA_KEYS, scope_in

logger = logging.getLogger("arcaeon_instrument")

P = ParamSpec("P")
_Start = tuple[FrameType | None, object, Request]  # the running frame, the tool, and what it was asked


def _never_raises(callback: Callable[P, None]) -> Callable[P, None]:
    """`raise_error` covers every callback, but only a start may stop the agent."""

    @wraps(callback)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            callback(*args, **kwargs)
        except Exception:
            logger.exception("The ledger's handler failed in %s", callback.__name__)

    return guarded


class _Gate:
    """A start callback that waits for the disk in the way that suits its caller.

    An async callback cannot stop a sync tool, and a sync one holds the event loop. So the async callback
    manager is given a coroutine function, and anyone else a plain one.
    """

    def __init__(self, describe: Callable[[Any, Any, dict[str, Any]], _Start]) -> None:
        def start(handler: "LedgerCallbackHandler", serialized: Any, text: Any, **details: Any) -> None:
            tool, request = _begin(describe(serialized, text, details), details, awaited=False)
            try:
                if record := handler.recorder.before(tool.execution, request):
                    record.admit()
            except BaseException:
                tool.forget()
                raise

        async def start_async(
            handler: "LedgerCallbackHandler", serialized: Any, text: Any, **details: Any
        ) -> None:
            tool, request = _begin(describe(serialized, text, details), details, awaited=True)
            try:
                if record := handler.recorder.before(tool.execution, request):
                    await record.admit_async()
            except BaseException:
                tool.forget()
                raise

        self._start, self._start_async = start, start_async

    def __get__(self, handler: object, owner: type | None = None) -> Any:
        caller = sys._getframe(1).f_code
        awaits = caller.co_flags & inspect.CO_COROUTINE and caller.co_name == "_ahandle_event_for_handler"
        return (self._start_async if awaits else self._start).__get__(handler, owner)


def _describe_tool(serialized: Any, text: Any, details: dict[str, Any]) -> _Start:
    # Old releases pass no call id, and neither does code that calls a handler by hand.
    frame, variables = frames.starting_tool(input_is_enough="tool_call_id" in details)
    name = (serialized or {}).get("name") or details.get("name") or "tool"
    return frame, variables.get("self"), tool_request(name, text, details, variables)


def _describe_retriever(_: Any, query: Any, details: dict[str, Any]) -> _Start:
    frame, variables = frames.starting_retriever()
    return frame, variables.get("self"), retriever_request(query, details, variables)


def _begin(start: _Start, details: dict[str, Any], *, awaited: bool) -> tuple[RunningTool, Request]:
    frame, target, request = start
    chain = chains.get(details.get("parent_run_id"))
    request.run = chain and chain.run
    if chain and chain.resumed:
        pauses.link_up(chain, request)
    tool = start_tool(details["run_id"], frame, request, awaited=awaited)
    tool.execution.target = target
    if chain:
        tool.origin = (chain, request.tool_call_id)
        request.model = chain.models.get(request.tool_call_id)
        chain.tools = [*(other for other in chain.tools if other.frame), tool]
        if chain.node:
            chain.node.tally.count(tool.execution, request)
    return tool, request


class LedgerCallbackHandler(BaseCallbackHandler):
    """Records the tool calls of whatever it is passed to, as in `config={"callbacks": [handler]}`."""

    raise_error = True  # a call that cannot be recorded does not run
    run_inline = True  # in the tool's own context, where its body and other observers find the call

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = checked_recorder(recorder)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    on_tool_start = _Gate(_describe_tool)
    on_retriever_start = _Gate(_describe_retriever)

    @_never_raises
    def on_tool_end(self, output: Any, *, run_id: UUID, **details: Any) -> None:
        if tool := ending_tool(run_id):
            is_bare = outcomes.is_bare(output, tool.execution.target)
            tool.end(outcomes.returned(output, {} if is_bare else tool.variables))

    @_never_raises
    def on_tool_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        if tool := ending_tool(run_id):
            outcome, (chain, tool_call_id) = (
                outcomes.raised(error, tool.variables),
                tool.origin or (None, None),
            )
            if outcome.status == "paused" and chain and chain.node:
                link = pauses.link_of(chain, tool.execution.tool, tool_call_id)
                chain.node.paused.append((tool.execution, link, error))
            tool.end(outcome)

    @_never_raises
    def on_retriever_end(self, documents: Any, *, run_id: UUID, **details: Any) -> None:
        if tool := ending_tool(run_id):
            tool.end(Outcome("ok", result=documents))

    @_never_raises
    def on_retriever_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        if tool := ending_tool(run_id):
            tool.end(outcome_of(error))

    @_never_raises
    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **details: Any) -> None:
        if not (chain := start_chain(self.recorder, run_id, details)):
            return
        if any(tag.startswith("graph:step:") for tag in details.get("tags") or ()):
            requests = unseen.unanswered_requests(inputs)
            if chain.node:
                chain.node.left_to_subgraphs.update(requests)
            scope = scope_in(chain.metadata, METADATA_KEYS)
            chain.node = chain.own_node = Node(details.get("name") or "", requests, scope)
            if chain.resume is not None:
                pauses.note_resumption(chain)
        else:
            if outcomes.is_command(inputs):
                chain.resume = inputs.resume
            chain.frame, variables = frames.starting_graph()
            chain.graph = variables.get("self", chain.graph)
        is_root = details.get("parent_run_id") not in chains
        runs.join_or_open(chain, details.get("name") or "chain", may_open=is_root)

    @_never_raises
    def on_chain_end(self, outputs: Any, *, run_id: UUID, **details: Any) -> None:
        if not (chain := _end_chain(run_id)):
            return
        runs.close(chain, outputs, None)
        if not (node := chain.node):
            return
        if chain.own_node and node.unserved:
            _record_unseen(chain, unseen.answered_without_running(chain, node, outputs))
        elif chain.frame and node.tally.requests:
            node.left_to_subgraphs.update(message.tool_call_id for message in outcomes.tool_messages(outputs))

    @_never_raises
    def on_chain_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        if chain := _end_chain(run_id, error):
            if chain.own_node and outcome_of(error).status == "paused":
                pauses.note_pause(chain, chain.own_node, error)
            runs.close(chain, None, error)

    @_never_raises
    def on_llm_start(self, serialized: Any, prompts: Any, *, run_id: UUID, **details: Any) -> None:
        self.on_chat_model_start(serialized, prompts, run_id=run_id, **details)

    @_never_raises
    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **details: Any) -> None:
        if chain := start_chain(self.recorder, run_id, details):
            chain.offered.update(unseen.offered_names(details.get("invocation_params")))
            runs.model_starts(chain)

    @_never_raises
    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **details: Any) -> None:
        if chain := _end_chain(run_id):
            runs.count_usage(chain, response)
            _record_unseen(chain, unseen.in_model_reply(chain, response))

    @_never_raises
    def on_llm_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        if chain := _end_chain(run_id, error):
            runs.count_usage(chain, None)


def _end_chain(run_id: UUID, error: BaseException | None = None) -> Chain | None:
    """None if another handler has ended it."""
    chain = chains.pop(run_id, None)
    if chain:
        for tool in chain.tools:
            tool.end_if_abandoned(error)
        if chain.own_node:
            chain.own_node.unserved = chain.own_node.tally.close()
    return chain


def _record_unseen(chain: Chain, calls: unseen.Unseen) -> None:
    for request, outcome in calls:
        execution = Execution(request.tool, "langchain", enclosing())
        execution.run = chain.run
        pauses.link_up(chain, request)
        for recorder in chain.recorders:
            recorder.observe(execution, request, outcome)
