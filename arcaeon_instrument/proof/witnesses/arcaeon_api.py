"""`publish_head` and `verify_against_witness`, for any store of pins."""

import inspect
from dataclasses import dataclass
from typing import Any, Literal

from arcaeon_instrument.errors import WitnessRefusedError
from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.verdict import unreadable
from arcaeon_instrument.ledger.walk import ChainWalk
from arcaeon_instrument.proof.witnesses.hosted import HostedWitness
from arcaeon_instrument.proof.witnesses.pin_check import PinCheck, Unmet
from arcaeon_instrument.proof.witnesses.pins import statement_of
from arcaeon_instrument.proof.witnesses.protocol import BrokenWitness, Statement
from arcaeon_instrument.store.ledger_file import Ledger
from arcaeon_instrument.store.snapshots import snapshot_of

Verdict = Literal["consistent", "truncated", "rewritten", "no_record", "witness_broken", "local_broken"]
Integrity = Literal["verified", "unestablished", "broken"]

_INTEGRITY: dict[bool | None, Integrity] = {True: "verified", None: "unestablished", False: "broken"}


@dataclass
class WitnessVerdict:
    """True only if `consistent`. `witness_self_integrity` says whether the pins' own chain was checked."""

    verdict: Verdict
    detail: str
    witness_rows: int | None = None
    witness_chain: str | None = None
    local_rows: int | None = None
    witness_self_integrity: Integrity = "unestablished"

    def __bool__(self) -> bool:
        return self.verdict == "consistent"


def publish_head(
    store: Any, namespace: str, ledger: Ledger, *, received_at: str | None = None, extra: Row | None = None
) -> Row:
    """Pin the ledger's head. Refused if the ledger is empty or broken, or contradicts an earlier pin."""
    pins = _pins(store, namespace)
    walk, unmet = _walked(ledger, pins) if ledger.path.exists() else (ChainWalk(tuple), None)
    head = walk.head()
    head.require_unbroken()
    if unmet:
        raise WitnessRefusedError(f"{namespace} was not pinned, since it has been {unmet.detail}")
    if walk.last_break:
        raise WitnessRefusedError(
            f"{namespace} was not pinned: no pin past its declared break could be checked"
        )
    if not head.rows:
        raise WitnessRefusedError(f"{namespace} was not pinned: an empty ledger's pin would match any ledger")
    takes_extra = extra and "extra" in inspect.signature(store.record).parameters
    pin: Row = store.record(
        namespace, head, received_at=received_at, **({"extra": extra} if takes_extra else {})
    )
    return pin


def verify_against_witness(store: Any, namespace: str, ledger: Ledger) -> WitnessVerdict:
    """Compare the ledger with every pin that the witness holds for it."""
    try:
        pins = _pins(store, namespace)  # before the rows, which can then only be newer
        own = store.verify() if hasattr(store, "verify") else {"ok": None}
        if isinstance(store, HostedWitness):
            own = {"ok": True if pins and store.keeps_history() else None}
    except BrokenWitness as error:
        pins, own = [], {"ok": False, "first_break": str(error)}
    result = WitnessVerdict("no_record", f"the witness holds no pin for {namespace!r}")
    result.witness_self_integrity = _INTEGRITY[own["ok"]]
    try:
        walk, unmet = _walked(ledger, pins)
        local = walk.result()
    except OSError as error:
        local, unmet = unreadable(error), None
    if local.ok is False:
        result.verdict = "local_broken"
        result.detail = f"the ledger fails its own chain ({local.first_break})"
    elif own["ok"] is False and (pins or not str(own["first_break"]).startswith("unreadable: [Errno 2]")):
        result.verdict = "witness_broken"
        result.detail = f"the witness fails its own check ({own['first_break']})"
    elif pins:
        pin = unmet.pin if unmet else max(pins, key=lambda pin: pin.size)
        result.witness_rows, result.witness_chain, result.local_rows = pin.size, pin.chain, local.rows
        result.verdict = unmet.verdict if unmet else "consistent"
        matches = (
            f"the ledger meets every pin through row {pin.size:,}, of {local.rows:,} ({local.verified_scope})"
        )
        result.detail = unmet.detail if unmet else matches
    return result


def _pins(store: Any, namespace: str) -> list[Statement]:
    if hasattr(store, "history"):
        held = store.history(namespace)
    else:
        held = [store.latest(namespace)] if hasattr(store, "latest") else []
    return [statement_of(pin, "the witness", namespace) for pin in held if pin and pin["rows"] > 0]


def _walked(ledger: Ledger, pins: list[Statement]) -> tuple[ChainWalk, Unmet | None]:
    check, rows = PinCheck(pins), 0
    with snapshot_of(ledger.path) as snapshot:
        walk = ChainWalk(snapshot.chunks)
        for rows, _ in enumerate(walk, 1):
            if rows == check.due:
                check.meet(walk)
    return walk, check.unmet(rows)
