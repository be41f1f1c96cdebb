"""Who signed a ledger and who witnessed it, given that its rows match every claim."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from arcaeon_instrument.audit.evidence import Evidence, Testimony
from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.proof.checkpoints import Origin


@dataclass
class Custody:
    signed_through: int = 0
    signed_by: str | None = None
    key_is: Literal["given", "found"] | None = None
    witnessed_through: int = 0
    witnesses: list[str] = field(default_factory=list)
    truncation_ruled_out_through: int = 0
    longest_gap_seconds: float | None = None
    unchecked_cosigners: list[str] = field(default_factory=list)


def judge_custody(evidence: Evidence, opening: Row) -> Custody:
    """Adds to the evidence's faults and bounds."""
    custody = Custody(unchecked_cosigners=sorted(evidence.unchecked_cosigners))
    origin = Origin.of(opening)
    if stranger := next((key for key in evidence.keys if key.name != str(origin)), None):
        evidence.faults.append(f"its checkpoints are those of another ledger, {stranger.name}")
    _judge_keys(evidence, custody, origin)
    # The witnesses that were asked know more than the cosignatures that the store chose to keep.
    for testimony in sorted(evidence.testimonies, key=lambda testimony: testimony.live):
        _judge_testimony(testimony, custody, {**evidence.written_at, 1: opening.get("ts")})
    expected = any(each.live for each in evidence.testimonies) or (
        evidence.trust and evidence.trust.needs_witnesses
    )
    if expected and not custody.witnessed_through:
        evidence.bounds.append("unwitnessed")
    elif any(each.live and not each.sightings for each in evidence.testimonies):
        evidence.bounds.append("unknown_to_a_witness")
    return custody


def seconds_at(timestamp: object) -> float | None:
    try:
        return datetime.fromisoformat(str(timestamp)).timestamp()
    except (ValueError, OverflowError):
        return None


def _judge_keys(evidence: Evidence, custody: Custody, origin: Origin | None) -> None:
    listed = evidence.trust.logs if evidence.trust else {}
    if not evidence.keys:
        if listed:
            evidence.bounds.append("unsigned")
        return
    newest = list(evidence.keys)[-1]
    trusted = [key for key in evidence.keys if key in listed.get(key.name, ())]
    signer = max(trusted, key=evidence.keys.__getitem__) if trusted else newest
    custody.signed_by, custody.signed_through = str(signer), evidence.keys[signer]
    custody.key_is = "given" if trusted else "found"
    if listed and not trusted:
        same_name = (
            other for other in map(Origin.parse, listed) if other and origin and other.ledger == origin.ledger
        )
        if any(same_name):
            evidence.faults.append(
                "it is signed by another key than the one that the trust policy gives for it"
            )
        else:
            evidence.bounds.append("key_not_in_policy")
    elif len(evidence.keys) > 1 and (not trusted or evidence.keys[signer] < max(evidence.keys.values())):
        evidence.bounds.append("key_changed")


def _judge_testimony(testimony: Testimony, custody: Custody, written_at: dict[int, object]) -> None:
    sizes: dict[str, float] = {}
    for witness, size, _ in testimony.sightings:
        sizes[witness] = max(size, sizes.get(witness, 0))
    through = int(_reached(testimony, sizes))
    if not through:
        return
    custody.witnesses = sorted({*custody.witnesses, *sizes})
    custody.witnessed_through = max(custody.witnessed_through, through)
    gaps = [custody.longest_gap_seconds or 0]
    if not (testimony.live and testimony.policy):  # a C2SP witness that is asked tells only of the present
        gaps = list(_gaps(testimony, written_at))
    if testimony.live:
        custody.truncation_ruled_out_through = max(custody.truncation_ruled_out_through, through)
        if waiting_since := seconds_at(written_at.get(through + 1)):
            gaps.append(time.time() - waiting_since)
    if gaps:
        custody.longest_gap_seconds = round(max(0, *gaps), 3)


def _gaps(testimony: Testimony, written_at: dict[int, object]) -> Iterator[float]:
    """Between one witnessing by a quorum and the next, and from a row's writing until one covers it."""
    times: dict[str, float] = {}
    sizes: dict[str, float] = {}
    last_time = last_size = 0.0
    for moment, witness, size in sorted(
        (at, witness, size) for witness, size, at in testimony.sightings if at
    ):
        times[witness], sizes[witness] = moment, max(size, sizes.get(witness, 0))
        if renewed := _reached(testimony, times):
            yield moment - (last_time or moment)
            last_time = renewed
        if (covered := _reached(testimony, sizes)) > last_size:
            yield moment - (seconds_at(written_at.get(int(last_size) + 1)) or moment)
            last_size = covered


def _reached(testimony: Testimony, by_witness: dict[str, float]) -> float:
    policy = testimony.policy
    return (
        policy.reached(by_witness)
        if policy and policy.needs_witnesses
        else max(by_witness.values(), default=0)
    )
