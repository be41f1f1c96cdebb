"""Any C2SP witnesses, as a trust policy lists them."""

import logging
import os
from collections.abc import Container, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread

from arcaeon_instrument.errors import InvalidInputError, WitnessError, WitnessRefusedError
from arcaeon_instrument.proof.notes import Signature
from arcaeon_instrument.proof.trust import Policy
from arcaeon_instrument.proof.witnesses.c2sp import Cosigner
from arcaeon_instrument.proof.witnesses.connection import Connection
from arcaeon_instrument.proof.witnesses.protocol import Held, Offer, Statement

_GRACE_SECONDS = 1.0

logger = logging.getLogger("arcaeon_instrument")


class WitnessQuorum:
    """Publishing succeeds when the policy's quorum has cosigned, and no witness has objected."""

    def __init__(self, policy: str | os.PathLike[str]) -> None:
        self.label = os.fspath(policy)
        self.policy = Policy.read(policy)
        self._members = {
            name: Cosigner(Connection(url), key) for name, (key, url) in self.policy.witnesses.items() if url
        }
        if not self.policy.is_met_by(self._members):
            raise InvalidInputError(f"{self.label} needs a quorum of witnesses that have URLs")

    def publish(self, offer: Offer) -> list[Signature]:
        signatures: dict[str, Signature] = {}
        failures, objections = [], []
        for name, answer in self._answers(offer, signatures):
            if isinstance(answer, Signature):
                signatures[name] = answer
            elif isinstance(answer, WitnessRefusedError):
                objections.append(f"{name}: {answer}")
            elif isinstance(answer, WitnessError):
                failures.append(f"{name}: {answer}")
            else:
                raise answer
        if objections:
            raise WitnessRefusedError("; ".join(objections))
        self._require_quorum(list(signatures), failures)
        return list(signatures.values())

    def ask(self, namespaces: dict[str, list[str]], held: Held) -> list[Statement]:
        statements: list[Statement] = []
        answered, failures = [], []
        for name, member in self._members.items():
            try:
                for ledger in (ledger for ledgers in namespaces.values() for ledger in ledgers):
                    statements += filter(None, [member.statement(name, ledger, held)])
                answered.append(name)
            except WitnessError as error:
                failures.append(f"{name}: {error}")
        if not any(statement.objection for statement in statements):
            self._require_quorum(answered, failures)
        return statements

    def _answers(self, offer: Offer, cosigned: Container[str]) -> Iterator[tuple[str, Signature | Exception]]:
        """All are asked at once. Once a quorum has cosigned, one that hangs is not waited for."""
        answers: SimpleQueue[tuple[str, Signature | Exception]] = SimpleQueue()

        def ask(name: str) -> None:
            try:
                answers.put((name, self._members[name].cosign(offer)))
            except Exception as error:
                answers.put((name, error))

        for name in self._members:
            try:
                Thread(target=ask, args=[name], name="arcaeon-cosign", daemon=True).start()
            except RuntimeError:  # the interpreter is shutting down
                ask(name)
        with suppress(Empty):
            for _ in self._members:
                yield answers.get(timeout=_GRACE_SECONDS if self.policy.is_met_by(cosigned) else None)

    def _require_quorum(self, names: list[str], failures: list[str]) -> None:
        if not self.policy.is_met_by(names):
            raise WitnessError(f"too few witnesses answered ({'; '.join(failures)})")
        if failures:
            logger.info("The quorum of %s was met without %s", self.label, "; ".join(failures))
