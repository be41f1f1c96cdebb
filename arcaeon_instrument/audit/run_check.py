"""Checking a run's proof, offline: all that RunVouch's script checks, and what that skips."""

from collections.abc import Iterator
from typing import NamedTuple

from arcaeon_instrument.audit.anchor_check import AnchorTrust, check_anchors
from arcaeon_instrument.audit.proof_check import Check, check_row
from arcaeon_instrument.audit.run_proofs import RunProof
from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.lines import row_in
from arcaeon_instrument.ledger.runs import holds_its_leaf, leaf_of
from arcaeon_instrument.proof.days.day_file import NOTHING_BEFORE, Day, chain_hash, climb, day_after, days_on
from arcaeon_instrument.proof.days.gathering import day_of
from arcaeon_instrument.proof.trust import Policy
from arcaeon_instrument.store.protocol import Shelf


class DayGiven(NamedTuple):
    data: bytes
    beside: Shelf  # where earlier days and anchors may be


def check_run(
    proof: RunProof, day: DayGiven | None, trust: Policy | None, anchors: AnchorTrust
) -> list[Check]:
    try:
        leaf = proof.leaf_hash if proof.record is None else leaf_of(proof.record)
    except ValueError:
        return [Check(False, "the record is JSON that can be hashed")]
    checks = list(_record(proof, leaf))
    signed = list(_signed(proof, leaf, trust))
    anchored: list[Check] = []
    if proof.sealed:
        root = climb(leaf, proof.merkle_path)
        checks.append(
            Check(root == proof.root, "merkle path leads to the root" + _computed(root, proof.root))
        )
        linked = chain_hash(str(proof.prev), proof.date, str(proof.root)) == proof.chain_hash
        checks.append(Check(linked, "chain hash follows from prev, date and root"))
    if day:
        checks += _day(proof, leaf, day)
        ots, tsr = (day.beside.read(f"{Day.parse(day.data).date}.{kind}") for kind in ("ots", "tsr"))
        anchored += check_anchors(day.data, ots, tsr, anchors)
        if proof.ots_url and not any(
            "OpenTimestamps" in each.what or "Bitcoin" in each.what for each in anchored
        ):
            anchored.append(Check(None, "the OpenTimestamps anchor: put its .ots beside the day file"))
    elif proof.sealed:
        checks.append(Check(None, "the day file, the days before it, and its anchors: give DAY_FILE"))
    if any(each.ok for each in anchored):
        signed = [each for each in signed if each.ok is not None]  # the anchor vouches for it, whoever signed
    elif not signed:
        signed = [
            Check(None, "who vouches for this: it has no signed checkpoint, and no anchor was verified")
        ]
    return [*checks, *signed, *anchored]


def _computed(found: str, expected: str | None) -> str:
    return "" if found == expected else f"  computed {found}"


def _record(proof: RunProof, leaf: str) -> Iterator[Check]:
    if proof.record is None:
        yield Check(None, "the record: it has been purged, so only its leaf is proved")
    else:
        yield Check(
            leaf == proof.leaf_hash, "leaf hash matches the record" + _computed(leaf, proof.leaf_hash)
        )
        yield Check(proof.record.get("run_id") == proof.run_id, f"the record is of the run {proof.run_id}")
    yield Check(leaf == proof.stored_leaf_hash, "leaf hash is the one stored when the run ended")
    if (ended := _ended_on(proof)) is not None:
        late = f"the run ended on {ended}, and was sealed LATE, on {proof.date}"
        yield (
            Check(True, late)
            if proof.sealed and "" < ended < proof.date and proof.inclusion
            else Check(ended == proof.date, f"the run ended on {proof.date}")
        )


def _ended_on(proof: RunProof) -> str | None:
    try:
        return None if proof.record is None else day_of(proof.record["ended"])
    except (KeyError, TypeError, ValueError, OverflowError, OSError):
        return ""


def _signed(proof: RunProof, leaf: str, trust: Policy | None) -> Iterator[Check]:
    if proof.inclusion:
        row = row_in(proof.inclusion.row.encode("utf-8", "surrogatepass")) or {}
        yield Check(
            row.get("op") == "run.end" and holds_its_leaf(row) and row["leaf"] == leaf,
            "the ledger's row holds this record",
        )
        yield from check_row(proof.inclusion, row, trust)
    elif trust:
        yield Check(False, "the proof has a signed checkpoint for the trust policy to judge")


def _day(proof: RunProof, leaf: str, given: DayGiven) -> Iterator[Check]:
    day = Day.parse(given.data)
    listed = next((each for each in day.leaves if (each.run_id, each.leaf) == (proof.run_id, leaf)), None)
    yield Check(listed is not None, "day file lists this run with this leaf")
    if listed and (ended := _ended_on(proof)) is not None:
        yield Check(
            ended < day.date if listed.late else ended == day.date,
            "day file is of the run's day, or marks it as late",
        )
    if proof.sealed:
        same = (day.date, day.root, day.prev, day.chain_hash) == (
            proof.date,
            proof.root,
            proof.prev,
            proof.chain_hash,
        )
        yield Check(same, "day file has the proof's date, root, prev and chain hash")
    yield from (Check(*each) for each in day.checks())
    yield _chain_of_days(day, given.beside)


def _chain_of_days(day: Day, beside: Shelf) -> Check:
    for date in reversed([date for date in days_on(beside) if date < day.date]):
        data = beside.read(f"{date}.json") or b""
        try:
            earlier = Day.parse(data)
            if day.prev_file and day_after(earlier.date) != day.date:
                break  # ours are sealed every day, so one is absent
            if not (day.follows(data) and all(holds for holds, _ in earlier.checks())):
                return Check(False, f"the chain of days holds between {date} and {day.date}")
        except InvalidInputError as error:
            return Check(False, f"the chain of days holds at {date}: {error}")
        day = earlier
    if day.prev == NOTHING_BEFORE:
        return Check(day.follows(None), f"the chain of days holds, back to the first on {day.date}")
    return Check(None, f"the days before {day.date}: put their files beside the day file")
