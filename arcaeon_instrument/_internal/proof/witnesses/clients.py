"""The clients for witness servers, which follow the C2SP witness protocol (c2sp.org/tlog-witness).

`Cosigner` talks to one witness. `WitnessQuorum` talks to all the witnesses of a trust file.

`HostedWitness` talks to a server that is named by its URL. There are two kinds, and `GET /api/witness` tells
them apart. Ours cosigns checkpoints, and also keeps the history of all that it has seen. The other kind has
only Arcaeon's pin API, which gives just the newest pin of each ledger.

Asking a witness must never change it. That needs care, because the only request that every witness has is
`add-checkpoint`, and some (such as Omniwitness) accept a log's first checkpoint whatever else the request
says. A verifier that sent the ledger's own checkpoint could so plant the very thing that it is checking.
`Cosigner.statements` explains what is sent instead.
"""

import logging
import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from hashlib import sha256
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

import msgspec

from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.chain import Head
from arcaeon_instrument._internal.ledger.names import LedgerName, newest_of_each
from arcaeon_instrument._internal.proof.http import TIMEOUT_SECONDS, Answer, Connection, Unavailable
from arcaeon_instrument._internal.proof.ledger_tree import LedgerTree
from arcaeon_instrument._internal.proof.notes import (
    BadNote,
    Checkpoint,
    Consistency,
    Key,
    Note,
    Origin,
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
    pins,
    stored_notes,
    stored_origin,
)
from arcaeon_instrument._internal.store.rules import key_setting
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


class _SeenCheckpoint(msgspec.Struct):
    origin: str
    size: int
    root: bytes
    time: int


class _Page(msgspec.Struct):
    """One page of any of the server's lists."""

    pins: list[dict[str, Any]] = []
    checkpoints: list[_SeenCheckpoint] = []
    namespaces: list[str] = []
    next: int | str | None = None


class HostedWitness:
    """A witness server. `key` is a bearer key, which defaults to `ARCAEON_WITNESS_KEY`."""

    trust = None

    def __init__(self, url: str, key: str | None = None, *, timeout: float = TIMEOUT_SECONDS) -> None:
        bearer_key = (key or key_setting("ARCAEON_WITNESS_KEY")).strip()
        self._connection = Connection(url, bearer_key, timeout)
        self.label = self._connection.url
        self._key: Key | None = None
        self._cosigner: Cosigner | None = None

    @property
    def clock_offset(self) -> float | None:
        """How many seconds this machine's clock was ahead of the server's, at its last answer."""
        return self._connection.clock_offset

    def cosigning_key(self) -> Key | None:
        """Return the server's public key, or None if it takes only pins."""
        if self._key is None:
            answer = self._connection.request("GET", "/api/witness")
            if answer.status >= 500:
                raise answer.unexpected()
            try:
                self._key = Key.parse(str(answer.json().get("vkey"))) if answer.status == 200 else None
            except (BadNote, WitnessError):
                return None
        return self._key

    def keeps_history(self) -> bool:
        return self.cosigning_key() is not None

    def record(self, namespace: str, head: Head, *, received_at: str | None = None) -> Row:
        """Pin a head, and return the pin. `received_at` is not sent, because the server uses its own time."""
        head.require_unbroken()
        body = {"namespace": namespace, "rows": head.rows, "chain": head.chain}
        pin = _pin_in(self._connection.request("POST", "/api/pin", json=body))
        if (pin["rows"], pin["chain"]) != (head.rows, head.chain):
            raise WitnessError("it acknowledged another pin than the one that it was sent")
        return {"namespace": namespace, **pin}

    def latest(self, namespace: str) -> Row | None:
        """Return the newest pin, or None if there is none."""
        answer = self._connection.request("GET", "/api/latest", params={"ns": namespace})
        return None if answer.status == 404 else _pin_in(answer)

    def history(self, namespace: str) -> list[Row]:
        """Return every pin, oldest first. A server that keeps no history gives only the newest."""
        if not self.keeps_history():
            latest = self.latest(namespace)
            return [latest] if latest else []
        return [pin for pin in self._pins(namespace.partition("@")[0]) if pin["namespace"] == namespace]

    def publish(self, offer: Offer) -> list[Signature]:
        key = self.cosigning_key()
        if key is None:
            pins.publish_pin(offer, self.latest, self.record)
            return []
        self._cosigner = self._cosigner or Cosigner(self.label, self._connection, key)
        try:
            return [self._cosigner.cosign(offer)]
        except UnknownOrigin:
            enrolment = {"vkey": offer.vkey, "take_over": offer.takes_over}
            _require_accepted(self._connection.request("POST", "/api/enrol", json=enrolment))
            return [self._cosigner.cosign(offer)]

    def statements(self, ledgers: Mapping[str, OpenCheckpoints]) -> list[Statement]:
        if not self.keeps_history():
            return list(self._newest_pins(ledgers))
        namespaces = {name.partition("@")[0] for name in ledgers}
        # The store's id also finds the namespaces that have been removed from the store.
        origins = (Origin.parse(stored_origin(checkpoints) or "") for checkpoints in ledgers.values())
        for store in {origin.store for origin in origins if origin}:
            for page in self._pages("namespaces", store=store):
                namespaces.update(page.namespaces)
        return [statement for namespace in sorted(namespaces) for statement in self._history_of(namespace)]

    def _newest_pins(self, ledgers: Iterable[str]) -> Iterator[Statement]:
        # Such a server cannot list its ledgers, so a removed generation shows only when asked for by name.
        newest = newest_of_each(filter(None, map(LedgerName.parse, ledgers)))
        for name in (*ledgers, *(str(each.next()) for each in newest)):
            if pin := self.latest(name):
                yield pins.statement_of(pin, self.label, name)

    def _history_of(self, namespace: str) -> Iterator[Statement]:
        """Yield a namespace's pins and then its checkpoints, each in the order that the server saw them."""
        for pin in self._pins(namespace):
            yield pins.statement_of(pin, self.label, pin["namespace"])
        for page in self._pages("checkpoints", ns=namespace):
            for seen in page.checkpoints:
                if origin := Origin.parse(seen.origin):
                    ledger = str(origin.ledger)
                    yield Statement(
                        self.label, ledger, seen.size, seen.root, store=origin.store, time=seen.time
                    )

    def _pins(self, namespace: str) -> list[Row]:
        """Return the pins of all of a namespace's generations, after checking the chain that they share."""
        held = [pin for page in self._pages("history", ns=namespace) for pin in page.pins]
        pins.require_chained(enumerate(held, 1))
        return held

    def _pages(self, what: str, **query: Any) -> Iterator[_Page]:
        while True:
            answer = self._connection.request("GET", f"/api/{what}", params=query)
            _require_accepted(answer)
            page: _Page = answer.json(_Page)
            yield page
            if page.next in (None, query.get("after")):
                return
            query["after"] = page.next


def _require_accepted(answer: Answer) -> None:
    if answer.status == 409:
        raise WitnessRefusedError(f"it refused: {answer.text[:600].strip()}")
    if answer.status not in (200, 201):
        raise answer.unexpected()


def _pin_in(answer: Answer) -> Row:
    _require_accepted(answer)
    body = answer.json()
    pin: Row = body.get("pin", body)
    if not pins.is_pin(pin):
        raise WitnessError("its answer holds no pin")
    return pin
