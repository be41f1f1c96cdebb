"""Small notes in the store that link a call to something that happens later, in another process.

A `PausedCall` links a pause to a person's decision and to the call that resumes it. A note holds no content.
Its name is a digest, and a subject appears only as a pseudonym. So the note says where the paused call's
envelope is, and a process that resumes the call reads its values from there.
"""

import logging
import re
from collections.abc import Sequence
from hashlib import sha256
from itertools import islice
from typing import Any, TypeVar

import msgspec

from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.interrupts import reraise, suppress
from arcaeon_instrument._internal.ledger.entries import (
    Place,
    Subject,
    by_pseudonym,
    parse_envelope,
    place_of_envelope,
    pseudonym,
)
from arcaeon_instrument._internal.reading import content_reader
from arcaeon_instrument._internal.recording.background import may_block
from arcaeon_instrument._internal.recording.blocks import Block
from arcaeon_instrument._internal.recording.core import RecorderCore
from arcaeon_instrument._internal.recording.events import Resumption
from arcaeon_instrument._internal.recording.rows import StartRow, row_label
from arcaeon_instrument._internal.recording.scope import METADATA_KEYS, Scope, scope_in
from arcaeon_instrument._internal.store.protocol import WouldBlock
from arcaeon_instrument.errors import ArcaeonError

# Any writer of the store can add a note, so one that cannot be read counts as absent, and stops no tool.
UNREADABLE = (OSError, ArcaeonError, TypeError, ValueError, RecursionError, msgspec.MsgspecError)

logger = logging.getLogger("arcaeon_instrument")


def opaque_name(*parts: object, length: int = 32) -> str:
    """Return a name that stands for `parts` and does not reveal them."""
    return sha256("\n".join(map(str, parts)).encode(errors="replace")).hexdigest()[:length]


class PausedCall(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A call that is waiting for a person. Pass it to `recorder.decide`, and to `recorder.call(resumes=)`.

    `call` is its id in the ledger. The other fields are internal.
    """

    call: str
    namespace: str | None = None
    principal: str | None = None
    subject: tuple[str, ...] | str | None = None  # A note in stored format 1 has one pseudonym, not a list.
    envelope: Place | None = None  # The call's private values can be read back from here.
    values_from: str | None = None  # Readers find them in this call, if they cannot be read back.
    # If that envelope is of a call with other values, this says whether its `on_behalf_of` applies, and how
    # many of its first attributes do.
    shares: tuple[bool, int] | None = None
    is_asked: bool = True  # This is false if the question is about a call inside this one.
    model: str | None = None  # No model asks again for the call that resumes, so it takes these two.
    provider: str | None = None
    run: "PausedCall | None" = None  # The values of the call's run are here, if they are not the same.
    # The last two are never saved.
    scope: Any = None  # This is the `Scope`, in the process that paused the call or has read it back.
    start: Any = None  # This is the call's `StartRow`.

    @property
    def subjects(self) -> list[Subject]:
        """The subjects for a row about this call, without their ids."""
        if self.scope and self.scope.subjects:
            return [Subject(each, keep_id=False) for each in self.scope.subjects]
        return by_pseudonym((self.subject,) if isinstance(self.subject, str) else self.subject or ())


Pause = TypeVar("Pause", bound=PausedCall)

approvers: BoundedDict[str, str | None] = BoundedDict(10_000)  # Who decided here, by the paused call's id.


def paused_with(scope: Scope, start: StartRow | None, call: str = "") -> PausedCall:
    """Return what a resumption needs of a call or a run. `start` is of a call that has these values."""
    return PausedCall(
        call=call,
        namespace=scope.namespace,
        principal=scope.principal and row_label(scope.principal),
        subject=scope.pseudonyms,
        values_from=start.call if start and scope.is_private else scope.values_from,
        scope=scope._replace(approver=None, agent_version=None),
        start=start,
    )


def paused_invocation(block: Block) -> PausedCall:
    """Return what a resumption needs of an invocation. Its values can be read back only from its calls."""
    scope = block.scope
    paused = paused_with(scope, block.example)
    if block.example is None and block.first_call:
        of_call, paused.start = block.first_call
        own, inner = (list((each.attributes or {}).items()) for each in (scope, of_call))
        paused.shares = (
            of_call.on_behalf_of == scope.on_behalf_of,
            len(own) if inner[: len(own)] == own else 0,
        )
        if of_call.namespace != scope.namespace:
            paused.start = None
    return paused


def resumption_of(core: RecorderCore, paused: PausedCall) -> Resumption:
    is_decided = paused.call in approvers
    approver = approvers.get(paused.call)
    return Resumption(paused.call, scope_of(core, paused), is_decided or paused.is_asked, approver)


def scope_of(core: RecorderCore, paused: PausedCall) -> Scope:
    """Return the values that a call or a run had when it paused, as far as this process can know them."""
    if paused.scope is None:
        pseudonyms = tuple(each.id for each in paused.subjects) or None
        known = Scope(None, paused.namespace, paused.principal, pseudonyms=pseudonyms)
        paused.scope = known._replace(values_from=paused.values_from or (pseudonyms and paused.call) or None)
        try:
            paused.scope = _read_back(core, paused, known) or paused.scope
        except UNREADABLE as error:
            reraise(error)
            logger.debug("The values of a paused call cannot be read here: %s", error)
    scope: Scope = paused.scope
    return scope


@may_block
def _read_back(core: RecorderCore, paused: PausedCall, known: Scope) -> Scope | None:
    """Read the private values from the paused call's envelope. An erasure therefore reaches them too."""
    if paused.envelope is None or not core.keeps_content:
        return None
    # A note is not trusted, and the place in it becomes a path.
    if not re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", paused.envelope.day):
        return None
    with content_reader(core.store, core.writer_for(paused.namespace).namespace) as reader:
        state, stored = reader.read(paused.envelope)
    envelope = parse_envelope(stored) if state == "intact" else None
    if envelope is None:
        return None
    values = {f"arcaeon_{name}": envelope.data.get(name) for name in ("on_behalf_of", "attributes")}
    found = scope_in(values, METADATA_KEYS)
    if paused.shares:
        has_person, count = paused.shares
        attributes = dict(islice((found.attributes or {}).items(), count)) or None
        found = Scope(on_behalf_of=found.on_behalf_of if has_person else None, attributes=attributes)
    # An id that looks like a secret is not kept, and the envelope then has its pseudonym.
    key = core.store.subject_key()
    ids = {pseudonym(key, each): each for each in envelope.subjects} if key else {}
    if known.pseudonyms and ids.keys() >= set(known.pseudonyms):
        return found._replace(subjects=tuple(ids[each] for each in known.pseudonyms)).over(known)
    return found.over(known._replace(values_from=paused.values_from) if known.pseudonyms else known)


@may_block
def save_pauses(core: RecorderCore, key: str, pauses: Sequence[PausedCall]) -> None:
    """Save `pauses` under `key`, in place of any that were there. A failure is only logged."""
    try:
        saved = [_without_content(core, pause) for pause in pauses]
        core.store.key_values("pauses").write(opaque_name(key), msgspec.json.encode(saved))
    except (OSError, ArcaeonError) as error:
        reraise(error)
        logger.error("A pause cannot be linked to its resumption: %s", error)


@may_block
def load_pauses(core: RecorderCore, key: str, kind: type[Pause]) -> list[Pause]:
    """Return the pauses that were saved under `key`. A failure is only logged."""
    try:
        saved = msgspec.json.decode(core.store.key_values("pauses").read(opaque_name(key)) or b"[]")
        return [_as_saved(msgspec.convert(pause, kind)) for pause in saved]
    except UNREADABLE as error:
        reraise(error)
        logger.error("A resumption cannot be linked to its pause: %s", error)
        return []


def _as_saved(pause: Pause) -> Pause:
    run = pause.run and _as_saved(pause.run)
    return msgspec.structs.replace(pause, run=run, scope=None, start=None)


@may_block
def forget_pauses(core: RecorderCore, key: str) -> None:
    with suppress(OSError, ArcaeonError):
        core.store.key_values("pauses").remove(opaque_name(key))


def _without_content(core: RecorderCore, pause: PausedCall) -> PausedCall:
    run = pause.run and _without_content(core, pause.run)
    saved = msgspec.structs.replace(pause, run=run, scope=None, start=None)
    if pause.start and pause.scope.is_private:
        if not pause.start.line:
            with suppress(OSError, ArcaeonError, WouldBlock):
                core.writer_for(pause.namespace).flush()  # An event loop leaves its rows to another thread.
        # An envelope that lacks some of the values is of no use, except to readers who follow its link.
        if pause.start.line and core.keeps_content and not pause.scope.values_from:
            saved.envelope = place_of_envelope(msgspec.json.decode(pause.start.line))
    if pause.scope and pause.scope.subjects and (subject_key := core.store.subject_key()):
        saved.subject = tuple(pseudonym(subject_key, each) for each in pause.scope.subjects)
    return saved
