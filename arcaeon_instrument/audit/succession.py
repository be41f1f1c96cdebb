"""What the generations of a namespace say about each other."""

import time
from contextlib import suppress

from arcaeon_instrument.audit.custody import seconds_at
from arcaeon_instrument.audit.evidence import Claim, Evidence
from arcaeon_instrument.audit.report import LedgerReport
from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.proof.checkpoints import Checkpoint
from arcaeon_instrument.proof.notes import BadNote
from arcaeon_instrument.store.protocol import Store
from arcaeon_instrument.store.snapshots import first_row

_ROTATION_SECONDS = 2


def opening_of(store: Store, name: LedgerName) -> Row:
    with suppress(OSError), store.snapshot(name) as snapshot:
        row = first_row(snapshot) or {}
        return row if row.get("op") == "ledger.open" else {}
    return {}


def exists(store: Store, name: LedgerName) -> bool:
    try:
        with store.snapshot(name):
            return True
    except FileNotFoundError:
        return False


def appears(store: Store, name: LedgerName) -> bool:
    """A rotation that is under way opens its next generation within moments."""
    deadline = time.monotonic() + _ROTATION_SECONDS
    while not (found := exists(store, name)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return found


def hear_successor(evidence: Evidence, name: LedgerName, opening: Row) -> None:
    """Its first row holds the last checkpoint before it, which survives a cut of that one's own file."""
    if isinstance(previous := opening.get("previous"), str):
        with suppress(BadNote):
            _, size, root = Checkpoint.in_note(previous)
            evidence.claims.append(Claim(size, root, str(name.next())))


def ended_before(since: float, name: LedgerName, openings: dict[LedgerName, Row]) -> bool:
    later = (row for other, row in openings.items() if other.namespace == name.namespace and other > name)
    return any(opened and opened <= since for opened in (seconds_at(row.get("ts")) for row in later))


def reconcile(reports: dict[LedgerName, LedgerReport], *, strict: bool) -> None:
    """Settles what only a later generation can: retirements, ends of calls, and damage that a writer saw."""
    retired: dict[str, int] = {}
    for name, report in sorted(reports.items(), reverse=True):
        found = report.findings
        if report.is_missing and name.generation <= retired.get(name.namespace, 0):
            report.faults.clear()
            report.leave_unchecked("retired", strict=strict)
            continue
        signed = (
            number for line, number in found.retirements.items() if line <= report.custody.signed_through
        )
        retired[name.namespace] = max([retired.get(name.namespace, 0), *signed])
        earlier = reports.get(LedgerName(name.namespace, name.generation - 1))
        if earlier:
            for call in found.ends_of_earlier:
                if not earlier.findings.unfinished.pop(call, None):  # it began earlier still
                    earlier.findings.ends_of_earlier.add(call)
            note_damage_seen(earlier, found.opening, strict=strict)


def note_damage_seen(report: LedgerReport, successor: Row, *, strict: bool) -> None:
    if successor.get("reason") in ("damaged", "missing") and report.verdict.ok:
        report.leave_unchecked("damage_seen", strict=strict)
