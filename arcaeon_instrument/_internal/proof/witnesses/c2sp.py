"""The client's side of the C2SP witness protocol (c2sp.org/tlog-witness).

`Cosigner` talks to one witness. `WitnessQuorum` talks to all the witnesses of a trust file.

Asking a witness must never change it. That needs care, because the only request that every witness has is
`add-checkpoint`, and some (such as Omniwitness) accept a log's first checkpoint whatever else the request
says. A verifier that sent the ledger's own checkpoint could so plant the very thing that it is checking.
`Cosigner.statements` explains what is sent instead.
"""

import logging
import os
import re
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from functools import partial
from hashlib import sha256
from queue import Empty, SimpleQueue
from threading import Thread

from arcaeon_instrument._internal.proof.http import Answer, Connection, Unavailable
from arcaeon_instrument._internal.proof.ledger_tree import LedgerTree
from arcaeon_instrument._internal.proof.notes import (
    BadNote,
    Checkpoint,
    Consistency,
    Key,
    Note,
    Signature,
    parse_signatures,
    time_of,
)
from arcaeon_instrument._internal.proof.trust import TrustFile
from arcaeon_instrument._internal.proof.witnesses import (
    Ahead,
    Offer,
    OpenCheckpoints,
    Statement,
    stored_notes,
    stored_origin,
)
from arcaeon_instrument.errors import InvalidInputError, WitnessError, WitnessRefusedError

_MOST_ATTEMPTS = 8
_GRACE_SECONDS = 1.0  # Once a quorum has cosigned, each other witness gets this long to answer.

logger = logging.getLogger("arcaeon_instrument")


class UnknownOrigin(WitnessError):
    """The witness has not been given the key of this ledger."""


class Cosigner:
    """One C2SP witness, with its name in messages and the key with which it must cosign."""

    def __init__(self, name: str, connection: Connection, key: Key) -> None:
        self._name = name
        self._connection = connection
        self._key = key
        self._sizes: dict[str, int] = {}  # This is the size that it last held for each origin.

    def cosign(self, offer: Offer) -> Signature:
        """Send a checkpoint with its consistency proof, and return the verified cosignature."""
        origin, size, _ = offer.checkpoint
        for _ in range(_MOST_ATTEMPTS):
            old = self._sizes.get(origin, 0)
            if old > size:
                self._sizes.pop(origin, None)  # The next attempt asks the witness for its size again.
                raise Ahead(old)
            proof = offer.with_tree(partial(LedgerTree.consistency, old=old)) if 0 < old < size else []
            answer = self._add_checkpoint(Consistency(old, proof, offer.note))
            if answer.status == 200:
                self._sizes[origin] = size
                return self._cosignature_in(answer, offer.note)
            held = _size_in(answer)
            if held is None or held == old:
                raise _refusal(answer, offer)
            self._sizes[origin] = held
        raise WitnessError("other publishers keep overtaking this one")

    def statements(self, ledger: str, checkpoints: OpenCheckpoints) -> list[Statement]:
        """Return what the witness holds of one ledger now, without changing the witness.

        1. Find a checkpoint that this witness has cosigned. It may serve one. If it has no such route,
           the ledger may have stored one. If there is none, no request is safe and nothing can be learnt.
        2. Ask for its present size with `_present_size`. A served checkpoint may be up to an hour old, and
           a stored one is the holder's choice.
        3. If the cosigned checkpoint has that size, it is what the witness holds. If the ledger has no
           checkpoint of that size, the ledger has been cut or rewritten. Otherwise the root is unknown.
        """
        say = partial(Statement, self._name, ledger)
        origin = stored_origin(checkpoints)
        if origin is None:
            return []
        answer = self._get_checkpoint(origin)
        served = self._served_note(answer, origin)
        note = self._stored_note(origin, checkpoints) if _lacks_the_route(answer) else served
        if note is None:
            return [say(0, unchecked="serves no cosigned checkpoint of it, and has no other safe way to ask")]
        try:
            size = self._present_size(note, is_served=served is not None)
        except WitnessError as error:
            if served is None:
                raise
            # The served checkpoint may still show a break, so it is not thrown away.
            return [self._vouching(ledger, note), say(0, unchecked=f"did not give its present size: {error}")]

        statement = self._vouching(ledger, note)
        if size > statement.size:  # A publisher may have moved the witness on since step 1.
            served = served and self._served_note(self._get_checkpoint(origin), origin)
            for each in filter(None, (served, self._stored_note(origin, checkpoints))):
                if Checkpoint.in_note(each).size >= size:
                    return [statement, self._vouching(ledger, each)]
        if size == statement.size:
            return [statement]
        if size < statement.size:
            return [statement, say(0, unchecked=f"has forgotten rows: it now holds only {size:,}")]
        if any(Checkpoint.in_note(each).size == size for each in stored_notes(checkpoints)):
            reason = f"holds {size:,} rows, but its cosignature on them is not here; `pin` fetches it"
            return [statement, say(0, unchecked=reason)]
        return [say(size, objection=f"saw a checkpoint of {size:,} rows, which is gone")]

    def _get_checkpoint(self, origin: str) -> Answer:
        answer = self._connection.request("GET", f"/{sha256(origin.encode()).hexdigest()}/checkpoint")
        if answer.status not in (200, 404) and not _lacks_the_route(answer):
            raise answer.unexpected()
        return answer

    def _served_note(self, answer: Answer, origin: str) -> Note | None:
        """Return the checkpoint in an answer, if this witness has cosigned it for this origin."""
        try:
            note = Note.parse(answer.text)
        except BadNote:
            return None
        return note if answer.status == 200 and self._has_cosigned(note, origin) else None

    def _stored_note(self, origin: str, checkpoints: OpenCheckpoints) -> Note | None:
        """Return the ledger's most recently stored checkpoint that this witness cosigned, if any."""
        return next((note for note in stored_notes(checkpoints) if self._has_cosigned(note, origin)), None)

    def _has_cosigned(self, note: Note, origin: str) -> bool:
        try:
            return Checkpoint.in_note(note).origin == origin and bool(self._key.signature_on(note))
        except BadNote:
            return False

    def _present_size(self, cosigned: Note, *, is_served: bool) -> int:
        """Return the size that the witness holds, from a request that it has to refuse.

        The witness has cosigned this note, so it is not a log's first checkpoint. The request claims an old
        size of 1, with a proof that is false for any tree. The witness answers 409 with its real size or,
        if that is 1, rejects the proof with 422.
        """
        origin, size, _ = Checkpoint.in_note(cosigned)
        # Cosignatures are left out, since witnesses limit the size of a request.
        log_signatures = tuple(each for each in cosigned.signatures if each.name == origin)
        answer = self._add_checkpoint(Consistency(1, [bytes(32)], Note(cosigned.text, log_signatures)))
        held = _size_in(answer)
        if held is not None:
            return held
        if answer.status == 422 and size == 1:
            return 1
        if is_served and answer.status in (404, 405, 501):
            return size  # This URL is only for monitors, so the served checkpoint is all that there is.
        if answer.status in (200, 403, 404):
            return 0  # The witness has lost or dropped this log.
        raise answer.unexpected()

    def _vouching(self, ledger: str, cosigned: Note) -> Statement:
        _, size, root = Checkpoint.in_note(cosigned)
        cosignature = self._key.signature_on(cosigned)
        return Statement(self._name, ledger, size, root, time=time_of(cosignature) if cosignature else None)

    def _add_checkpoint(self, request: Consistency) -> Answer:
        return self._connection.request("POST", "/add-checkpoint", content=str(request).encode())

    def _cosignature_in(self, answer: Answer, note: Note) -> Signature:
        try:
            signature = self._key.signature_on(Note(note.text, parse_signatures(answer.text)))
        except BadNote as error:
            raise WitnessError(f"its answer is not a cosignature: {error}") from None
        if signature is None:
            raise WitnessError(f"it did not sign with the key {self._key.name}+{self._key.id.hex()}")
        return signature


def _lacks_the_route(answer: Answer) -> bool:
    """Return whether an answer says that the witness does not serve checkpoints at all.

    Any other 404 means that it holds no checkpoint of the log, perhaps because it has lost its state. It
    might then accept one, so it is sent nothing. The text is that of Go's router, which litewitness uses.
    """
    return answer.status in (405, 501) or answer == (404, b"404 page not found\n")


def _size_in(answer: Answer) -> int | None:
    """Return the size in a "409 Conflict" answer, or None for any other answer."""
    if answer.status == 409 and re.fullmatch(rb"[0-9]{1,18}\n", answer.body):
        return int(answer.body)
    return None


def _refusal(answer: Answer, offer: Offer) -> Exception:
    """Return the error that explains why the witness did not cosign."""
    if answer.status == 404:
        origin = offer.checkpoint.origin
        return UnknownOrigin(f"it does not know {origin}; give its operator the line from `key`")
    if answer.status == 403:
        return WitnessRefusedError(
            f"the checkpoint of {offer.name} is signed by a key that it does not know; "
            "give its operator the line from `key`"
        )
    if answer.status in (409, 422):
        return WitnessRefusedError(f"the checkpoint of {offer.name} contradicts what it saw")
    return answer.unexpected()


class WitnessQuorum:
    """The C2SP witnesses that have URLs in a trust file.

    Publishing succeeds when the file's quorum has cosigned and no witness has objected.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.label = os.fspath(path)
        self.trust = TrustFile.read(path)
        self._members = {
            name: Cosigner(name, Connection(url), key)
            for name, (key, url) in self.trust.witnesses.items()
            if url
        }
        if not self.trust.is_met_by(self._members):
            raise InvalidInputError(f"the trust file {self.label} needs a quorum of witnesses that have URLs")

    def publish(self, offer: Offer) -> list[Signature]:
        signatures: dict[str, Signature] = {}
        failures: dict[str, WitnessError] = {}
        objections = []
        for name, result in self._cosign_in_parallel(offer, signatures):
            if isinstance(result, Signature):
                signatures[name] = result
            elif isinstance(result, WitnessRefusedError):
                objections.append(f"{name}: {result}")
            elif isinstance(result, WitnessError):
                failures[name] = result
            else:
                raise result
        if objections:
            raise WitnessRefusedError("; ".join(objections))
        self._require_quorum(signatures, failures)
        return list(signatures.values())

    def statements(self, ledgers: Mapping[str, OpenCheckpoints]) -> list[Statement]:
        statements: list[Statement] = []
        failures: dict[str, WitnessError] = {}
        for ledger, checkpoints in ledgers.items():
            said: list[Statement] = []
            for name, member in self._members.items():
                try:
                    if name not in failures:  # A witness that failed once is not waited for again.
                        said += member.statements(ledger, checkpoints)
                except WitnessError as error:
                    failures[name] = error
                if name in failures:
                    said.append(Statement(name, ledger, 0, unchecked=f"could not be asked: {failures[name]}"))
            # What some members could not tell does not matter if the others make a quorum.
            doubtful = {each.by for each in said if each.unchecked}
            is_settled = self.trust.is_met_by({each.by for each in said} - doubtful)
            statements += [each for each in said if not (each.unchecked and is_settled)]
        if all(each.unchecked for each in statements):
            self._require_quorum(self._members.keys() - failures.keys(), failures)
        return statements

    def _cosign_in_parallel(
        self, offer: Offer, cosigned: Container[str]
    ) -> Iterator[tuple[str, Signature | Exception]]:
        """Ask every member at once, and yield each name and result as it comes.

        The caller adds names to `cosigned`. Once those make a quorum, a member that hangs is given up.
        """
        results: SimpleQueue[tuple[str, Signature | Exception]] = SimpleQueue()

        def ask(name: str) -> None:
            try:
                results.put((name, self._members[name].cosign(offer)))
            except Exception as error:
                results.put((name, error))

        for name in self._members:
            try:
                Thread(target=ask, args=[name], name="arcaeon-cosign", daemon=True).start()
            except RuntimeError:  # No thread can start while the interpreter shuts down.
                ask(name)
        with suppress(Empty):
            for _ in self._members:
                yield results.get(timeout=_GRACE_SECONDS if self.trust.is_met_by(cosigned) else None)

    def _require_quorum(self, answered: Container[str], failures: dict[str, WitnessError]) -> None:
        causes = "; ".join(f"{name}: {error}" for name, error in sorted(failures.items()))
        if not self.trust.is_met_by(answered):
            down = {name for name, error in failures.items() if isinstance(error, Unavailable)}
            kind = WitnessError if self.trust.is_met_by(self._members.keys() - down) else Unavailable
            raise kind(f"too few witnesses answered ({causes})")
        if failures:
            logger.info("The quorum of %s was met without %s", self.label, causes)
