"""A graph that stops for a person and goes on later, perhaps in another process.

A LangGraph task keeps its name when it is resumed. So the calls that a node leaves waiting are saved under
that name. When the node starts again, the person's answer is recorded as a decision on each of them.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from arcaeon_instrument._internal.adapters.invocations import VERDICT_KEYS, plain_verdict
from arcaeon_instrument._internal.adapters.langchain.graphs import Chain, ModelRequest, Node, describe_request
from arcaeon_instrument._internal.adapters.langchain.tools import describe
from arcaeon_instrument._internal.recording.blocks import Block
from arcaeon_instrument._internal.recording.dedup import are_equal
from arcaeon_instrument._internal.recording.events import ABSENT, Outcome
from arcaeon_instrument._internal.recording.notes import (
    PausedCall,
    load_pauses,
    paused_invocation,
    save_pauses,
    scope_of,
)
from arcaeon_instrument._internal.recording.scope import Scope

_EDIT_KEYS = ("edited_action", "args", "arguments", "data")
_INTERRUPT_ID = re.compile("[0-9a-f]{32}")


class _GraphPause(PausedCall, kw_only=True):
    link: str  # See `Chain.link_of`.
    interrupt: str | None  # The id of the open question. It is None if that was asked further in.
    position: int | None  # The call's place in a question that lists several.


def _in_graph(paused: PausedCall, link: str, interrupt: str | None, position: int | None) -> _GraphPause:
    fields = msgspec.structs.asdict(paused)
    fields["is_asked"] = False  # A graph runs a call again whether or not its question was answered.
    return _GraphPause(**fields, link=link, interrupt=interrupt, position=position)


def _task_name(chain: Chain) -> str:
    return f"{chain.metadata.get('thread_id')}\n{chain.metadata.get('langgraph_checkpoint_ns')}"


# The values of a whole invocation


def _invocation_name(chain: Chain) -> str | None:
    """Return a name that a graph's invocation keeps through its pauses, or None if it has no checkpoints.

    Two tenants may use the same thread id with different checkpointers. The version of the graph's input
    has a random part, and changes only with a new input.
    """
    loop = chain.loop
    if getattr(loop, "checkpointer", None) is None:
        return None
    version = getattr(loop, "checkpoint", {}).get("channel_versions", {}).get("__start__")
    return None if version is None else f"{chain.metadata.get('thread_id')}\n\n{version}"


def save_values(chain: Chain) -> None:
    """Save the values of a root graph that has stopped before its end."""
    if name := _invocation_name(chain):
        paused = chain.restored or paused_invocation(chain.block)
        # At a breakpoint before a step, a person is asked about that whole step.
        paused.is_asked = not chain.has_paused and getattr(chain.loop, "status", "") == "interrupt_before"
        for recorder in chain.recorders:
            save_pauses(recorder.internal, name, [paused])


def note_stop(chain: Chain) -> None:
    """Save the values of a root graph that is waiting, for an answer or at a breakpoint."""
    block = chain.block
    if not (chain.has_paused or chain.restored or block.example) and block.scope.is_private:
        # Only a call's content can keep the values, and this graph has stopped before its first call.
        waiting = describe("interrupt", {"breakpoint": True}, chain.metadata, None)
        chain.record(waiting, Outcome("paused"), is_a_tool=False)
    save_values(chain)


def restore_values(chain: Chain) -> None:
    """Give a root graph that goes on from a checkpoint the values that it started with."""
    core = chain.recorders[0].internal
    name = _invocation_name(chain)
    for paused in load_pauses(core, name, PausedCall) if name else ():
        chain.restored = paused
        chain.block.resume(scope_of(core, paused))


# Pausing


def note_pause(chain: Chain, node: Node, error: BaseException) -> None:
    """Save the calls that a node leaves waiting when it ends with the interrupt `error`."""
    raised = error.args[0] if error.args and isinstance(error.args[0], list | tuple) else ()
    interrupts = [each for each in raised if hasattr(each, "id")]
    # An interrupt passes through every enclosing node. Only the innermost one has asked the question.
    own = next((each for each in interrupts if each.id not in chain.recorded_interrupts), None)
    chain.recorded_interrupts.update(each.id for each in interrupts)
    pauses = [
        _in_graph(paused, link, own.id if own and its_error is error else None, None)
        for paused, link, its_error in node.paused
    ]
    if own and not any(pause.interrupt for pause in pauses):
        pauses += _record_proposals(chain, node, own)
    if pauses:
        for recorder in chain.recorders:
            save_pauses(recorder.internal, _task_name(chain), pauses)


def _record_proposals(chain: Chain, node: Node, interrupt: Any) -> Iterator[_GraphPause]:
    """Record what a question from outside any tool is about: the model's requests, or else the question."""
    proposals = [(describe_request(chain, each), at) for each, at in _requests_in(interrupt.value, node)]
    question = describe("interrupt", interrupt.value, chain.metadata, None)
    for description, position in proposals or [(question, None)]:
        call = chain.record(description, Outcome("paused"), is_a_tool=bool(proposals))
        assert call.paused
        yield _in_graph(call.paused, chain.link_of(description), interrupt.id, position)


def _requests_in(question: Any, node: Node) -> Iterator[tuple[ModelRequest, int | None]]:
    """Yield the requests that `question` asks about, each with its position if the question lists them."""
    waiting = list(node.not_executed)
    fields = question if isinstance(question, dict) else {}
    actions = fields.get("action_requests")
    if isinstance(actions, list):
        for position, action in enumerate(actions):
            name = action.get("name")
            arguments = action.get("args", action.get("arguments"))
            equal = (each for each in waiting if each["name"] == name and are_equal(each["args"], arguments))
            found = next(equal, None)
            waiting = [each for each in waiting if each is not found]
            yield found or {"name": name, "args": arguments}, position
        return
    named = [each for each in waiting if fields and each["id"] == fields.get("tool_call_id")]
    # One answer to a free-form question cannot be taken as a decision on each of several requests.
    if not named and len(waiting) == 1 and _mentions(question, waiting[0]):
        named = waiting
    for request in named:
        yield request, None


def _mentions(question: Any, request: ModelRequest) -> bool:
    """Return whether `question` holds all words of the tool's name, or of one of its arguments."""
    question_words = set(re.findall(r"\w+", str(question)))
    values = request["args"].values() if isinstance(request["args"], dict) else ()
    word_lists = (re.findall(r"\w+", str(each)) for each in (request["name"], *values))
    return any(words and question_words.issuperset(words) for words in word_lists)


# Resuming


def note_resumption(chain: Chain) -> None:
    """Record the decisions on a node's paused calls. This runs as the node starts, before any of them."""
    if chain.resume_value is None:
        _note_breakpoint(chain)
        return
    for recorder in chain.recorders:
        pauses = load_pauses(recorder.internal, _task_name(chain), _GraphPause)
        if pauses and not chain.root.block.is_resumed:
            chain.root.block.resume(scope_of(recorder.internal, pauses[0].run or pauses[0]))
        chain.resumable.update((pause.link, pause) for pause in pauses)
        waiting = [pause for pause in pauses if pause.interrupt]
        for pause in waiting:
            answer = _answer_to(pause, chain.resume_value, len(waiting))
            if answer is not ABSENT:
                verdict = plain_verdict(answer)
                edit = _edit_in(answer) if verdict == "edited" else {}
                recorder.decide(pause, verdict, response=answer, approver=chain.block.take_approver(), **edit)
                pause.interrupt = None  # A graph keeps a task's first answer, whatever it is given later.
        if any(pause.interrupt is None for pause in waiting):
            save_pauses(recorder.internal, _task_name(chain), pauses)


def _note_breakpoint(chain: Chain) -> None:
    """Give the approver to the calls of the step that had waited at a breakpoint."""
    root = chain.root
    if root.restored and root.restored.is_asked and (approver := root.block.scope.approver):
        step = chain.metadata.get("langgraph_step")
        root.first_step = step if root.first_step is None else root.first_step
        is_in_subgraph = "|" in str(chain.metadata.get("langgraph_checkpoint_ns"))
        if step == root.first_step and not is_in_subgraph:
            chain.block = Block(Scope(approver=approver), chain.block).fix()
            chain.block.is_strict = True


def _answer_to(pause: _GraphPause, resume_value: Any, waiting: int) -> Any:
    """Return the part of the graph's resume value that answers one of `waiting` pauses, or `ABSENT`."""
    answer = resume_value
    if isinstance(answer, dict) and answer and all(_INTERRUPT_ID.fullmatch(str(key)) for key in answer):
        answer = answer.get(pause.interrupt, ABSENT)
    decisions = answer.get("decisions") if isinstance(answer, dict) else answer
    if isinstance(decisions, list) and (pause.position is not None or len(decisions) == 1):
        return decisions[pause.position or 0] if len(decisions) == waiting else ABSENT
    return answer


def _edit_in(answer: Any) -> dict[str, Any]:
    """Return the `arguments`, and perhaps the `tool`, that an edit asks for."""
    if not isinstance(answer, dict):
        return {}
    other_fields = {key: value for key, value in answer.items() if key not in VERDICT_KEYS}
    edited = next((answer[key] for key in _EDIT_KEYS if key in answer), other_fields)
    if isinstance(edited, dict) and "args" in edited:
        return {"arguments": edited["args"], "tool": edited.get("name", edited.get("action"))}
    return {"arguments": edited}
