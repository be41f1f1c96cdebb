"""A graph that stops for a person, and goes on later, perhaps in another process.

A task keeps its name when it is resumed, so a note under that name in the store links the two.
"""

import logging
import re
from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import msgspec

from arcaeon_instrument.adapters.langchain import unseen
from arcaeon_instrument.adapters.langchain.chains import Chain, Node
from arcaeon_instrument.adapters.langchain.decisions import answer_to, meaning_of
from arcaeon_instrument.adapters.tallies import Asked, are_equal
from arcaeon_instrument.errors import ArcaeonError
from arcaeon_instrument.ledger.subjects import pseudonym
from arcaeon_instrument.recording.events import ABSENT, Outcome, Request
from arcaeon_instrument.recording.execution import Execution, enclosing
from arcaeon_instrument.recording.recorder import Recorder
from arcaeon_instrument.recording.scope import METADATA_KEYS, scope_in

logger = logging.getLogger("arcaeon_instrument")


class _Pause(msgspec.Struct):
    call: str
    link: str
    namespace: str | None
    interrupt: str | None  # None if the question was asked further in
    position: int | None
    subject_id: str | None  # never saved
    subject: str | None = None  # its pseudonym


def link_of(chain: Chain, tool: str, tool_call_id: object) -> str:
    """What a call has in common with its resumption."""
    return (
        _digest(tool_call_id)
        if tool_call_id
        else _digest(chain.metadata.get("langgraph_checkpoint_ns"), tool)
    )


def note_pause(chain: Chain, node: Node, error: BaseException) -> None:
    """As a node ends with a graph's interrupt."""
    interrupts = error.args[0] if error.args and isinstance(error.args[0], list | tuple) else ()
    asked = next((each for each in interrupts if hasattr(each, "id") and each.id not in chain.asked), None)
    chain.asked.update(each.id for each in interrupts if hasattr(each, "id"))
    pauses = [
        _Pause(
            execution.id,
            link,
            execution.scope.namespace,
            asked.id if asked and raised is error else None,
            None,
            execution.scope.subject,
        )
        for execution, link, raised in node.paused
    ]
    if asked and not any(pause.interrupt for pause in pauses):
        pauses += _record_proposals(chain, node, asked)
    for recorder in chain.recorders if pauses else ():
        _save(recorder, chain, pauses)


def note_resumption(chain: Chain) -> None:
    """As a node starts in a graph that was resumed: before anything that was decided on runs."""
    scope = scope_in(chain.metadata, METADATA_KEYS).over(chain.ambient)
    for recorder in chain.recorders:
        pauses = msgspec.json.decode(
            recorder.store.shelf("pauses").read(_task(chain)) or b"[]", type=list[_Pause]
        )
        waiting = [pause for pause in pauses if pause.interrupt]
        chain.resumed.update((pause.link, (pause.call, pause.subject)) for pause in pauses)
        for pause in waiting:
            answer = answer_to(chain.resume, str(pause.interrupt), pause.position, len(waiting))
            if answer is not ABSENT:
                verdict, edit = meaning_of(answer)
                where = scope._replace(namespace=pause.namespace)
                recorder.decide(pause.call, verdict, {"response": answer, **edit}, where, pause.subject)
                pause.interrupt = None  # a graph keeps a task's first answer, whatever it is given later
        if any(pause.interrupt is None for pause in waiting):
            _save(recorder, chain, pauses)


def link_up(chain: Chain, request: Request) -> None:
    """If this is a paused call's resumption, it concerns whom that did, whoever resumed it."""
    link = link_of(chain, request.tool, request.tool_call_id)
    request.resumes, request.pseudonym = chain.resumed.pop(link, (None, None))


def _save(recorder: Recorder, chain: Chain, pauses: list[_Pause]) -> None:
    try:
        key = recorder.store.subject_key()
        saved = [
            msgspec.structs.replace(
                each, subject=pseudonym(key, each.subject_id) if key else None, subject_id=None
            )
            if each.subject_id
            else each
            for each in pauses
        ]
        recorder.store.shelf("pauses").write(_task(chain), msgspec.json.encode(saved))
    except (OSError, ArcaeonError) as failure:
        logger.error("A pause cannot be linked to its resumption: %s", failure)


def _record_proposals(chain: Chain, node: Node, interrupt: Any) -> Iterator[_Pause]:
    """What is waiting for an answer: the model's requests, or else the question itself."""
    proposals = [(unseen.request_of(chain, asked), at) for asked, at in _proposed(node, interrupt.value)]
    question = Request("interrupt", "langchain", interrupt.value, ambient=chain.ambient)
    question.scope, question.conversation = (
        scope_in(chain.metadata, METADATA_KEYS),
        chain.metadata.get("thread_id"),
    )
    for request, position in proposals or [(question, None)]:
        link = link_of(chain, request.tool, request.tool_call_id)
        link_up(chain, request)
        execution = Execution(request.tool, "langchain", enclosing())
        execution.run = chain.run
        for recorder in chain.recorders:
            recorder.observe(
                execution, request, Outcome("paused", reason="proposed"), is_a_tool=bool(proposals)
            )
        yield _Pause(
            execution.id,
            link,
            execution.scope.namespace,
            interrupt.id,
            position,
            execution.scope.subject,
            request.pseudonym,
        )


def _proposed(node: Node, value: Any) -> Iterator[tuple[Asked, int | None]]:
    left = list(node.unserved)
    actions = value.get("action_requests") if isinstance(value, dict) else None
    if not isinstance(actions, list):
        named = [each for each in left if isinstance(value, dict) and each["id"] == value.get("tool_call_id")]
        # One answer cannot be said to be about each of several requests.
        yield from (
            (each, None)
            for each in named or [each for each in left if len(left) == 1 and _is_about(value, each)]
        )
        return
    for position, action in enumerate(actions):
        name, arguments = action.get("name"), action.get("args", action.get("arguments"))
        found = next(
            (each for each in left if each["name"] == name and are_equal(each["args"], arguments)), None
        )
        left = [each for each in left if each is not found]
        yield found or {"name": name, "args": arguments}, position


def _is_about(question: Any, asked: Asked) -> bool:
    words = set(re.findall(r"\w+", str(question)))
    values = asked["args"].values() if isinstance(asked["args"], dict) else ()
    return any(
        (own := re.findall(r"\w+", str(each))) and words.issuperset(own) for each in (asked["name"], *values)
    )


def _task(chain: Chain) -> str:
    return _digest(chain.metadata.get("thread_id"), chain.metadata.get("langgraph_checkpoint_ns"))


def _digest(*parts: object) -> str:
    return sha256("\n".join(map(str, parts)).encode(errors="replace")).hexdigest()[:32]
