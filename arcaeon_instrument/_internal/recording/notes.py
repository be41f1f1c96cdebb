"""Small notes in the store that link a call to something that happens later, in another process.

A `PausedCall` links a pause to a person's decision and to the call that resumes it. `StartedCalls` links a
start to its end, for hosts that run each hook as a new process. A note holds no content. Its name is a
digest, and a subject appears only as a pseudonym.
"""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import TYPE_CHECKING, TypeVar

import msgspec

from arcaeon_instrument._internal.ledger.entries import pseudonym
from arcaeon_instrument._internal.recording.core import RecorderCore
from arcaeon_instrument._internal.recording.events import ABSENT, Outcome
from arcaeon_instrument.errors import ArcaeonError

if TYPE_CHECKING:
    from arcaeon_instrument._internal.recording.call import Call

# Any writer of the store can add a note, so one that cannot be read counts as absent, and stops no tool.
_UNREADABLE = (OSError, ArcaeonError, TypeError, ValueError, RecursionError, msgspec.MsgspecError)

logger = logging.getLogger("arcaeon_instrument")


def opaque_name(*parts: object, length: int = 32) -> str:
    """Return a name that stands for `parts` and does not reveal them."""
    return sha256("\n".join(map(str, parts)).encode(errors="replace")).hexdigest()[:length]


class PausedCall(msgspec.Struct, kw_only=True):
    """A call that is waiting for a person. Pass it to `recorder.decide`, and to `recorder.call(resumes=)`.

    `call` is its id in the ledger. The other fields are internal.
    """

    call: str
    namespace: str | None = None
    subject: tuple[str, ...] | str | None = None  # A note in stored format 1 has one pseudonym, not a list.
    subject_ids: tuple[str, ...] | None = None  # These are known only in the process that paused the call.

    @property
    def pseudonyms(self) -> tuple[str, ...]:
        return (self.subject,) if isinstance(self.subject, str) else self.subject or ()


Pause = TypeVar("Pause", bound=PausedCall)


def save_pauses(core: RecorderCore, key: str, pauses: Sequence[PausedCall]) -> None:
    """Save `pauses` under `key`, in place of any that were there. A failure is only logged."""
    try:
        subject_key = core.store.subject_key()
        saved = [_without_subject_ids(pause, subject_key) for pause in pauses]
        core.store.key_values("pauses").write(opaque_name(key), msgspec.json.encode(saved))
    except (OSError, ArcaeonError) as error:
        logger.error("A pause cannot be linked to its resumption: %s", error)


def load_pauses(core: RecorderCore, key: str, kind: type[Pause]) -> list[Pause]:
    """Return the pauses that were saved under `key`. A failure is only logged."""
    try:
        saved = msgspec.json.decode(core.store.key_values("pauses").read(opaque_name(key)) or b"[]")
        return [msgspec.convert(pause, kind) for pause in saved]
    except _UNREADABLE as error:
        logger.error("A resumption cannot be linked to its pause: %s", error)
        return []


def _without_subject_ids(pause: PausedCall, subject_key: bytes | None) -> PausedCall:
    if not pause.subject_ids:
        return pause
    pseudonyms = tuple(pseudonym(subject_key, each) for each in pause.subject_ids) if subject_key else ()
    return msgspec.structs.replace(pause, subject=pseudonyms, subject_ids=None)


class _Start(msgspec.Struct):
    call: str
    at_ns: int
    arguments: str  # This is a salted digest of the masked arguments.


class StartedCalls:
    """The calls of one session that have started and not ended, as every process can see them.

    A call is found by its tool and its `tool_call_id`. If it has no id, its arguments take that place.
    """

    def __init__(self, core: RecorderCore, session: str) -> None:
        self._core = core
        self._notes = core.store.key_values("hooks")
        self._prefix = f"{opaque_name(core.namespace, session, length=24)}-"

    def add(self, call: "Call") -> None:
        """Remember a started call. If that fails, its end will be recorded as a call of its own."""
        if self._core.is_behind:
            return  # The start row is not in the ledger, and this process is about to exit.
        execution = call.execution
        start = _Start(execution.id, execution.began_ns, self._digest_of_arguments(call, execution.id))
        with suppress(OSError, ArcaeonError):
            self._notes.write(self._name_of(call), msgspec.json.encode(start))

    def end(self, call: "Call", outcome: Outcome) -> bool:
        """Give `outcome` to the started call that `call` describes again. Return False if there is none."""
        try:
            start = msgspec.json.decode(self._notes.read(self._name_of(call)) or b"", type=_Start)
        except _UNREADABLE:
            return False
        if outcome.status != "paused":
            outcome.duration_ns = max(1, time.time_ns() - start.at_ns)
            if start.arguments != self._digest_of_arguments(call, start.call):
                outcome.notes = {"ran_with": call.request.arguments}  # Someone changed them after the start.
        call.reopen(start.call)
        call.end(outcome)
        return True

    def remove(self, call: "Call") -> None:
        self._notes.remove(self._name_of(call))

    def clear(self) -> None:
        for name in self._notes.names():
            if name.startswith(self._prefix):
                self._notes.remove(name)

    def _name_of(self, call: "Call") -> str:
        identity = call.request.tool_call_id or self._digest_of_arguments(call, "")
        return self._prefix + opaque_name(call.request.tool, identity, length=24)

    def _digest_of_arguments(self, call: "Call", salt: str) -> str:
        arguments = None if call.request.arguments is ABSENT else call.request.arguments
        masked = msgspec.json.decode(self._core.encode({"arguments": arguments}))
        return opaque_name(salt, msgspec.json.encode(masked, order="sorted").decode(), length=24)
