"""The client's side of c2sp.org/tlog-witness, for one witness."""

import re
from functools import partial

from arcaeon_instrument.errors import WitnessError, WitnessRefusedError
from arcaeon_instrument.proof.checkpoints import Checkpoint, Consistency
from arcaeon_instrument.proof.ledger_tree import LedgerTree
from arcaeon_instrument.proof.notes import BadNote, Key, Note, Signature, parse_signatures, time_of
from arcaeon_instrument.proof.witnesses.connection import Answer, Connection
from arcaeon_instrument.proof.witnesses.protocol import Ahead, Held, Offer, Statement

_ATTEMPTS = 8


class UnknownOrigin(WitnessError):
    pass


class Cosigner:
    def __init__(self, connection: Connection, key: Key) -> None:
        self._connection = connection
        self._key = key
        self._sizes: dict[str, int] = {}  # what it was last known to hold of each origin

    def cosign(self, offer: Offer) -> Signature:
        origin, size, _ = offer.checkpoint
        for _ in range(_ATTEMPTS):
            old = self._sizes.get(origin, 0)
            if old > size:
                self._sizes.pop(origin, None)  # it is asked afresh next time
                raise Ahead(old)
            proof = offer.with_tree(partial(LedgerTree.consistency, old=old)) if 0 < old < size else []
            answer = self._add(Consistency(old, proof, offer.note))
            held = _size_in(answer)
            if answer.status == 200:
                self._sizes[origin] = size
                return self._cosignature(offer.note, answer)
            if held is not None and held != old:
                self._sizes[origin] = held
            elif answer.status == 404:
                raise UnknownOrigin(f"it does not know {origin}; give its operator the line from `key`")
            elif answer.status in (403, 409, 422):
                cause = (
                    "is signed by a key that it does not know"
                    if answer.status == 403
                    else "contradicts what it saw"
                )
                raise WitnessRefusedError(f"the checkpoint of {offer.name} {cause}")
            else:
                raise answer.unexpected()
        raise WitnessError("other publishers keep overtaking this one")

    def statement(self, by: str, ledger: str, held: Held) -> Statement | None:
        """What it holds of a ledger now. Asking never moves it to another checkpoint."""
        if (note := held(ledger, None)) is None:
            return None
        for _ in range(_ATTEMPTS):
            # A checkpoint offered as its own successor is cosigned only if the witness holds exactly that.
            checkpoint = Checkpoint.in_note(note)
            answer = self._add(Consistency(checkpoint.size, [], note))
            size = _size_in(answer)
            if answer.status == 200:
                seconds = time_of(self._cosignature(note, answer))
                return Statement(by, ledger, checkpoint.size, checkpoint.root, time=seconds)
            if answer.status == 404 or size == 0:
                return None
            if answer.status not in (403, 409, 422):
                raise answer.unexpected()
            if size is None or size == checkpoint.size:
                objection = "knows it by another key" if answer.status == 403 else "saw other rows"
                return Statement(by, ledger, checkpoint.size, objection=objection)
            if (note := held(ledger, size)) is None:
                return Statement(
                    by, ledger, size, objection=f"saw a checkpoint of {size:,} rows, which is gone"
                )
        raise WitnessError("it keeps moving on while it is asked")

    def _add(self, request: Consistency) -> Answer:
        return self._connection.request("POST", "/add-checkpoint", content=str(request).encode())

    def _cosignature(self, note: Note, answer: Answer) -> Signature:
        try:
            if signature := self._key.signature_on(Note(note.text, parse_signatures(answer.text))):
                return signature
        except BadNote as error:
            raise WitnessError(f"its answer is no cosignature: {error}") from None
        raise WitnessError(f"it did not sign with the key {self._key}")


def _size_in(answer: Answer) -> int | None:
    return int(answer.body) if answer.status == 409 and re.fullmatch(rb"[0-9]{1,18}\n", answer.body) else None
