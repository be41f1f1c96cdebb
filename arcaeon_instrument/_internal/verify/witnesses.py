"""Asking witnesses about a store, and judging how far they vouch for each ledger."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import NamedTuple

from arcaeon_instrument._internal.proof.trust import TrustFile
from arcaeon_instrument._internal.proof.witnesses import BrokenWitness, Statement, Witness
from arcaeon_instrument._internal.store.protocol import Snapshot
from arcaeon_instrument._internal.verify.results import Attestation
from arcaeon_instrument._internal.verify.signatures import Claim, Evidence, Sighting, WitnessHistory
from arcaeon_instrument.errors import WitnessError

Opener = Callable[[], AbstractContextManager[Snapshot]]


def seconds_at(timestamp: object) -> float | None:
    """Returns a row's time as Unix seconds, or None if it is not a time."""
    try:
        return datetime.fromisoformat(str(timestamp)).timestamp()
    except (ValueError, OverflowError):
        return None


class _Answer(NamedTuple):
    label: str
    trust: TrustFile | None
    by_ledger: dict[str, list[Statement]]
    failure: OSError | None = None


class WitnessAnswers:
    """Asks each witness once, and hands out what it said about each ledger."""

    def __init__(self, witnesses: Sequence[Witness], checkpoints: dict[str, Opener]) -> None:
        """`checkpoints` maps the name of each ledger to a function that opens its checkpoints."""
        self._answers = [_ask(witness, checkpoints) for witness in witnesses]

    def require_answers(self) -> None:
        for answer in self._answers:
            if answer.failure:
                raise WitnessError(f"the witness {answer.label} could not be asked: {answer.failure}")

    def statements(self) -> list[Statement]:
        each_ledger = (said for answer in self._answers for said in answer.by_ledger.values())
        return [each for said in each_ledger for each in said if not (each.unchecked or _is_aside(each))]

    def saw_growth_after(self, ledger: str, moment: float) -> bool:
        """Says whether a witness saw the ledger with more rows after that moment than before it."""
        for answer in self._answers:
            # A C2SP witness keeps only its newest checkpoint, so it cannot say when it first saw a row.
            said = [] if answer.trust else answer.by_ledger.get(ledger, [])
            for store in {each.store for each in said}:
                of_store = [each for each in said if each.store == store]
                before = max((each.size for each in of_store if (each.time or 0) <= moment), default=0)
                if any(each.size > before for each in of_store):
                    return True
        return False

    def add_to(
        self, evidence: Evidence, ledger: str, store: str | None, is_relevant: Callable[[Statement], bool]
    ) -> None:
        """Adds what each witness said about the ledger. `store` is the id that the ledger itself gives."""
        for answer in self._answers:
            if isinstance(answer.failure, BrokenWitness):
                evidence.faults.append(f"the witness {answer.label} cannot be trusted: {answer.failure}")
            elif answer.failure:
                evidence.bounds.append("witness_unavailable")
                evidence.notes.append(f"The witness {answer.label} could not be asked: {answer.failure}.")
            else:
                said = list(filter(is_relevant, answer.by_ledger.get(ledger, ())))
                _add_history(evidence, [each for each in said if each.store in (None, store)], answer.trust)
                _add_other_stores(evidence, said, store)


def _ask(witness: Witness, checkpoints: dict[str, Opener]) -> _Answer:
    by_ledger = defaultdict(list)
    try:
        for statement in witness.statements(checkpoints):
            by_ledger[statement.ledger].append(statement)
    except OSError as error:
        return _Answer(witness.label, None, {}, error)
    return _Answer(witness.label, witness.trust, by_ledger)


def _is_aside(statement: Statement) -> bool:
    return bool(statement.warning or statement.remark)


def _add_history(evidence: Evidence, statements: list[Statement], trust: TrustFile | None) -> None:
    history = WitnessHistory(trust, is_live=True)
    evidence.histories.append(history)
    for said in statements:
        if said.objection:
            evidence.faults.append(f"{said.by} {said.objection}")
        elif said.unchecked:
            evidence.bounds.append("witness_unavailable")
            evidence.notes.append(f"{said.by} {said.unchecked}.")
        elif _is_aside(said):
            evidence.notes.append(
                f"{'Warning: ' if said.warning else ''}{said.by} {said.warning or said.remark}."
            )
        else:
            history.sightings.append(Sighting(said.by, said.size, said.time))
            if said.root is None:
                evidence.pins.append(said)
            else:
                evidence.add_claim(Claim(said.size, said.root, said.by))


def _add_other_stores(evidence: Evidence, statements: list[Statement], store: str | None) -> None:
    """Reports any other store that published a ledger of this name. The statements are oldest first."""
    of_a_store = [each for each in statements if each.store]
    others = [each for each in of_a_store if each.store != store]
    if not others:
        return
    seen = f"{others[-1].by} saw {others[-1].size:,} rows of it in the store {others[-1].store}"
    if of_a_store[0].store == store:
        evidence.bounds.append("published_by_a_later_store")
        evidence.notes.append(f"{seen}.")
    else:
        evidence.faults.append(
            f"replaced: {seen}; either this store was made again, or two stores use one namespace"
        )


def rows_after_sightings(evidence: Evidence) -> set[int]:
    """Returns the numbers of the rows whose times `judge_witnessing` needs."""
    return {1} | {each.size + 1 for history in evidence.histories for each in history.sightings}


def needs_witnesses(evidence: Evidence) -> bool:
    """Says whether the user named a witness, or a trust file with a quorum."""
    was_asked = any(history.is_live for history in evidence.histories)
    return was_asked or bool(evidence.trust and evidence.trust.needs_witnesses)


def judge_witnessing(evidence: Evidence, written_at: Mapping[int, object], attestation: Attestation) -> None:
    """Says how far the witnesses vouch for the ledger, and adds a bound if one that was named does not.

    `written_at` has the `ts` of each row that `rows_after_sightings` names and that needs a witness.
    """
    is_unknown_to_one = False
    for history in evidence.histories:
        sizes: dict[str, float] = {}
        for witness, size, _ in history.sightings:
            sizes[witness] = max(size, sizes.get(witness, 0))
        through = int(_size_with_quorum(history, sizes))
        if not through:
            is_unknown_to_one |= history.is_live
            continue
        attestation.witnesses = sorted({*attestation.witnesses, *sizes})
        attestation.witnessed_through = max(attestation.witnessed_through, through)
        if history.is_live:
            attestation.truncation_ruled_out_through = max(attestation.truncation_ruled_out_through, through)
    attestation.longest_gap_seconds = _longest_wait(evidence, written_at, attestation)
    if needs_witnesses(evidence) and not attestation.witnessed_through:
        evidence.bounds.append("unwitnessed")
    elif is_unknown_to_one:
        evidence.bounds.append("unknown_to_a_witness")


def _longest_wait(evidence: Evidence, written_at: Mapping[int, object], found: Attestation) -> float | None:
    """Returns the longest time that a row waited for a witness, or is still waiting."""
    if not found.witnessed_through:
        return None
    # A witness that was asked knows more than the cosignatures that the store chose to keep. A C2SP witness
    # is the exception, because it tells only of its newest checkpoint.
    live = [each for each in evidence.histories if each.is_live and not each.trust and each.sightings]
    histories = live or [each for each in evidence.histories if not each.is_live]
    waits = [wait for history in histories for wait in _waits(history, written_at)]
    if found.truncation_ruled_out_through:
        waiting_since = seconds_at(written_at.get(found.truncation_ruled_out_through + 1))
        if waiting_since:
            waits.append(time.time() - waiting_since)
    return round(max([0, *waits]), 3)


def _waits(history: WitnessHistory, written_at: Mapping[int, object]) -> Iterator[float]:
    """Yields, for each time that a quorum covered new rows, how long the oldest of them had waited."""
    sizes: dict[str, float] = {}
    covered = 0
    in_order = sorted((at, witness, size) for witness, size, at in history.sightings if at)
    for moment, witness, size in in_order:
        sizes[witness] = max(size, sizes.get(witness, 0))
        reached = int(_size_with_quorum(history, sizes))
        if reached > covered:
            yield moment - (seconds_at(written_at.get(covered + 1)) or moment)
            covered = reached


def _size_with_quorum(history: WitnessHistory, sizes: dict[str, float]) -> float:
    if history.trust and history.trust.needs_witnesses:
        return history.trust.reached(sizes)
    return max(sizes.values(), default=0)
