"""Small notes in the store that link a call to something that happens later, in another process.

A `PausedCall` links a pause to a person's decision and to the call that resumes it. A note holds no content.
Its name is a digest, and a subject appears only as a pseudonym.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import TypeVar

import msgspec

from arcaeon_instrument._internal.ledger.entries import pseudonym
from arcaeon_instrument._internal.recording.core import RecorderCore
from arcaeon_instrument.errors import ArcaeonError

# Any writer of the store can add a note, so one that cannot be read counts as absent, and stops no tool.
UNREADABLE = (OSError, ArcaeonError, TypeError, ValueError, RecursionError, msgspec.MsgspecError)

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
    except UNREADABLE as error:
        logger.error("A resumption cannot be linked to its pause: %s", error)
        return []


def forget_pauses(core: RecorderCore, key: str) -> None:
    with suppress(OSError, ArcaeonError):
        core.store.key_values("pauses").remove(opaque_name(key))


def _without_subject_ids(pause: PausedCall, subject_key: bytes | None) -> PausedCall:
    if not pause.subject_ids:
        return pause
    pseudonyms = tuple(pseudonym(subject_key, each) for each in pause.subject_ids) if subject_key else ()
    return msgspec.structs.replace(pause, subject=pseudonyms, subject_ids=None)
