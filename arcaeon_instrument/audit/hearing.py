"""Asking witnesses, and sorting what they say by ledger."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from arcaeon_instrument.audit.evidence import Evidence
from arcaeon_instrument.audit.ledger_check import Opener
from arcaeon_instrument.errors import WitnessError
from arcaeon_instrument.ledger.checkpoint_records import records_in
from arcaeon_instrument.proof.checkpoints import Checkpoint
from arcaeon_instrument.proof.notes import BadNote, Note
from arcaeon_instrument.proof.trust import Policy
from arcaeon_instrument.proof.witnesses.protocol import BrokenWitness, Statement, Witness


class _Heard(NamedTuple):
    label: str
    policy: Policy | None
    by_ledger: dict[str, list[Statement]]
    failure: OSError | None


class Hearing:
    def __init__(self, witnesses: Sequence[Witness], ledgers: dict[str, Opener]) -> None:
        """`ledgers` opens each one's checkpoints."""
        self._ledgers = ledgers
        namespaces = defaultdict(list)
        for name in ledgers:
            namespaces[name.partition("@")[0]].append(name)
        self._heard = [self._ask(witness, namespaces) for witness in witnesses]

    def require_answers(self) -> None:
        for heard in self._heard:
            if heard.failure:
                raise WitnessError(f"the witness {heard.label} could not be asked: {heard.failure}")

    def statements(self) -> list[Statement]:
        return [said for heard in self._heard for each in heard.by_ledger.values() for said in each]

    def saw_it_grow_after(self, ledger: str, moment: float) -> bool:
        for heard in self._heard:
            # A C2SP witness tells only of the present, so not of when it first saw those rows.
            said = [] if heard.policy else heard.by_ledger.get(ledger, [])
            for store in {each.store for each in said}:
                before = max(
                    (s.size for s in said if s.store == store and (s.time or 0) <= moment), default=0
                )
                if any(each.size > before for each in said if each.store == store):
                    return True
        return False

    def tell(
        self, evidence: Evidence, ledger: str, store: str | None, counts: Callable[[Statement], bool]
    ) -> None:
        for heard in self._heard:
            if isinstance(heard.failure, BrokenWitness):
                evidence.faults.append(f"the witness {heard.label} cannot be trusted: {heard.failure}")
            elif heard.failure:
                if "witness_unavailable" not in evidence.bounds:
                    evidence.bounds.append("witness_unavailable")
                evidence.notes.append(f"The witness {heard.label} could not be asked: {heard.failure}.")
            else:
                said = list(filter(counts, heard.by_ledger.get(ledger, ())))
                evidence.hear([each for each in said if each.store in (None, store)], heard.policy)
                if other := next((each for each in said[::-1] if each.store not in (None, store)), None):
                    evidence.faults.append(
                        f"replaced: {other.by} saw {other.size:,} rows of it in the store {other.store}"
                    )

    def _ask(self, witness: Witness, namespaces: dict[str, list[str]]) -> _Heard:
        by_ledger = defaultdict(list)
        try:
            for said in witness.ask(namespaces, self._held):
                by_ledger[said.ledger].append(said)
        except OSError as error:
            return _Heard(witness.label, None, {}, error)
        return _Heard(witness.label, getattr(witness, "policy", None), by_ledger, None)

    def _held(self, ledger: str, size: int | None) -> Note | None:
        with suppress(OSError, BadNote), self._ledgers[ledger]() as snapshot:
            for record in records_in(snapshot.lines_backward()):
                note = Note.parse(record.checkpoint)
                if not record.cosigned and size in (None, Checkpoint.in_note(note).size):
                    return note
        return None
