"""The proof of one call and the proof of one run, and how each is checked offline.

A call's proof is its rows, each with an inclusion proof under a signed checkpoint. A run's proof is
RunVouch's, which leads to a day file, and ours also holds the run's end row under a signed checkpoint. The
check covers all that RunVouch's own script checks, and also what that script skips.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from arcaeon_instrument._internal.ledger.canonical import Row, UnreadableJSON, digest_bytes, parse
from arcaeon_instrument._internal.ledger.entries import place_of_envelope
from arcaeon_instrument._internal.ledger.lines import is_wide_text, row_in, without_bom
from arcaeon_instrument._internal.ledger.runs import holds_its_leaf, leaf_of
from arcaeon_instrument._internal.proof.day_files import (
    NOTHING_BEFORE,
    ON_TIME_SECONDS,
    Day,
    Step,
    chain_hash,
    climb,
    day_after,
    day_of,
    days_on,
    require_anchors_extra,
    seconds_after,
)
from arcaeon_instrument._internal.proof.merkle import check_inclusion, leaf_hash
from arcaeon_instrument._internal.proof.notes import LOG, BadNote, Checkpoint, Inclusion, Key, Note
from arcaeon_instrument._internal.proof.trust import TrustFile
from arcaeon_instrument._internal.store.protocol import KeyValueStore
from arcaeon_instrument._internal.verify.results import Check
from arcaeon_instrument.errors import InvalidInputError

T = TypeVar("T")

UNKNOWN_KEY = Check(None, "whose key that is: it came with the proof, so give --trust")


class ProvenRow(msgspec.Struct, omit_defaults=True):
    row: str  # This is the row's line, which is its leaf in the ledger's tree.
    proof: str  # This is the text of a C2SP `.tlog-proof`.
    vkey: str
    envelope: str | None = None


class CallProof(msgspec.Struct):
    format: Literal["arcaeon-call-proof/1"]
    call: str
    rows: list[ProvenRow]


class RunProof(msgspec.Struct):
    run_id: str
    record: dict[str, Any] | None
    leaf_hash: str
    stored_leaf_hash: str
    date: str
    merkle_path: list[Step] = []
    root: str | None = None
    sealed: bool = False
    chain_hash: str | None = None
    prev: str | None = None
    ots_status: str | None = None
    verify_url: str | None = None
    ots_url: str | None = None
    inclusion: ProvenRow | None = None  # RunVouch's own proofs lack this field.


class DayFile(NamedTuple):
    """A day file that came with a proof, and the folder that may hold earlier days and anchors."""

    data: bytes
    folder: KeyValueStore


class AnchorTrust(NamedTuple):
    """What the user trusts for timestamps: Bitcoin block headers, and root certificates in PEM."""

    headers: Sequence[bytes] = ()
    roots: bytes | None = None


def read_proof(data: bytes, shape: type[T]) -> T:
    if is_wide_text(data):
        raise InvalidInputError("the proof is UTF-16 or UTF-32; save it as UTF-8, as `prove --out` does")
    try:
        return msgspec.convert(parse(without_bom(data)), shape)
    except (UnreadableJSON, UnicodeEncodeError, msgspec.ValidationError) as error:
        raise InvalidInputError(f"this is not a proof from `prove`: {error.__cause__ or error}") from None


def encoded(text: str) -> bytes:
    """Returns the bytes of a row or an envelope that came as JSON text, which may hold a lone surrogate."""
    return text.encode("utf-8", "surrogatepass")


def check_call_proof(proof: CallProof, trust: TrustFile | None) -> list[Check]:
    rows = [row_in(encoded(each.row)) or {} for each in proof.rows]
    checks: list[Check] = []
    for proven, row in zip(proof.rows, rows, strict=True):
        checks += _check_row(proven, row, trust)
    is_one_call = bool(rows) and all(row.get("call") == proof.call for row in rows)
    checks.append(Check(is_one_call, f"the rows are of the call {proof.call}"))
    ops = [row.get("op") for row in rows]
    if "tool.start" not in ops or "tool.end" not in ops:
        checks.append(
            Check(None, "the call's start or end is absent: it is unfinished, or a row was left out")
        )
    return list(dict.fromkeys(checks))


def _check_row(proven: ProvenRow, row: Row, trust: TrustFile | None) -> Iterator[Check]:
    try:
        position, path, note = Inclusion.parse(proven.proof)
        origin, size, root = Checkpoint.in_note(note)
        what = " ".join(str(row[field]) for field in ("op", "tool", "status", "ts") if field in row)
        is_included = check_inclusion(position, size, leaf_hash(encoded(proven.row)), path, root)
        yield Check(is_included, f"row {position + 1:,} of {size:,} in {origin} is: {what}")
        yield from check_signer(note, origin, proven.vkey, trust)
        if trust and trust.needs_witnesses:
            names = trust.cosigners_of(note)
            who = ", ".join(names) or "none did"
            yield Check(trust.is_met_by(names), f"a quorum of witnesses cosigned it ({who})")
    except BadNote as error:
        yield Check(False, f"the checkpoint and its proof are sound ({error})")
    if proven.envelope is not None:
        yield Check(binds(row, proven.envelope), f"the content of {row.get('op')} is what its row binds")


def binds(row: Row, envelope: str) -> bool:
    place = place_of_envelope(row)
    return place is not None and place.digest == digest_bytes(encoded(envelope))


def check_signer(note: Note, origin: str, vkey: str, trust: TrustFile | None) -> Iterator[Check]:
    """Checks a checkpoint's signature with the trusted keys or, if there are none, with the key beside it."""
    if trust and trust.logs:
        is_signed = any(key.signature_on(note) for key in trust.logs.get(origin, ()))
        yield Check(is_signed, "the checkpoint is signed by a key in the trust file")
    else:
        key = Key.parse(vkey)
        is_signed = (key.name, key.kind) == (origin, LOG) and bool(key.signature_on(note))
        yield Check(is_signed, f"the checkpoint is signed by {key}")
        yield UNKNOWN_KEY


def check_run_proof(
    proof: RunProof, day: DayFile | None, trust: TrustFile | None, anchors: AnchorTrust
) -> list[Check]:
    # 1. Hash the record. A proof whose record has been purged holds only that hash.
    try:
        leaf = proof.leaf_hash if proof.record is None else leaf_of(proof.record)
    except ValueError:
        return [Check(False, "the record is JSON that can be hashed")]
    checks = list(_check_record(proof, leaf))
    # 2. Follow the Merkle path to the day's root and chain hash.
    if proof.sealed:
        root = climb(leaf, proof.merkle_path)
        checks.append(_equal(root, proof.root, "merkle path leads to the root"))
        is_linked = chain_hash(str(proof.prev), proof.date, str(proof.root)) == proof.chain_hash
        checks.append(Check(is_linked, "chain hash follows from prev, date and root"))
    # 3. Check the day file, the days before it, and its anchors.
    anchored: list[Check] = []
    if day:
        checks += _check_day(proof, leaf, day)
        date = Day.parse(day.data).date
        ots, tsr = day.folder.read(f"{date}.ots"), day.folder.read(f"{date}.tsr")
        anchored += check_anchors(day.data, ots, tsr, anchors)
        if proof.ots_url and ots is None and not anchors.headers:
            anchored.append(Check(None, "the OpenTimestamps anchor: put its .ots beside the day file"))
    elif proof.sealed:
        checks.append(Check(None, "the day file, the days before it, and its anchors: give DAY_FILE"))
    # 4. Anyone can make up hashes, so a trusted key or a verified anchor has to vouch for them.
    signed = list(_check_signed_row(proof, leaf, trust))
    if any(each.ok for each in anchored):
        signed = [each for each in signed if each != UNKNOWN_KEY]
    elif not signed:
        signed = [
            Check(None, "who vouches for this: it has no signed checkpoint, and no anchor was verified")
        ]
    return [*checks, *signed, *anchored]


def _equal(computed: str, expected: str | None, what: str) -> Check:
    return Check(True, what) if computed == expected else Check(False, f"{what}  computed {computed}")


def _check_record(proof: RunProof, leaf: str) -> Iterator[Check]:
    if proof.record is None:
        yield Check(None, "the record: it has been purged, so only its leaf is proved")
    else:
        yield _equal(leaf, proof.leaf_hash, "leaf hash matches the record")
        yield Check(proof.record.get("run_id") == proof.run_id, f"the record is of the run {proof.run_id}")
    yield Check(leaf == proof.stored_leaf_hash, "leaf hash is the one stored when the run ended")
    ended = _ended_on(proof)
    if ended is None:
        return
    if proof.sealed and proof.inclusion and ended and ended < proof.date:
        yield Check(True, f"the run ended on {ended}, and was sealed LATE, on {proof.date}")
    else:
        yield Check(ended == proof.date, f"the run ended on {proof.date}")


def _ended_on(proof: RunProof) -> str | None:
    """Returns the run's last day, None if its record was purged, or "" if the record gives no such time."""
    try:
        return None if proof.record is None else day_of(proof.record["ended"])
    except (KeyError, TypeError, ValueError, OverflowError, OSError):
        return ""


def _check_signed_row(proof: RunProof, leaf: str, trust: TrustFile | None) -> Iterator[Check]:
    if proof.inclusion:
        row = row_in(encoded(proof.inclusion.row)) or {}
        holds_record = row.get("op") == "run.end" and holds_its_leaf(row) and row["leaf"] == leaf
        yield Check(holds_record and row["run"] == proof.run_id, "the ledger's row holds this record")
        yield from _check_row(proof.inclusion, row, trust)
    elif trust:
        yield Check(False, "the proof has a signed checkpoint for the trust file to judge")


def _check_day(proof: RunProof, leaf: str, given: DayFile) -> Iterator[Check]:
    day = Day.parse(given.data)
    listed = next((each for each in day.leaves if (each.run_id, each.leaf) == (proof.run_id, leaf)), None)
    yield Check(listed is not None, "day file lists this run with this leaf")
    ended = _ended_on(proof)
    if listed and ended is not None:
        is_right_day = ended < day.date if listed.late else ended == day.date
        yield Check(is_right_day, "day file is of the run's day, or marks it as late")
    if proof.sealed:
        fields = ("date", "root", "prev", "chain_hash")
        is_same = all(getattr(day, field) == getattr(proof, field) for field in fields)
        yield Check(is_same, "day file has the proof's date, root, prev and chain hash")
    yield from (Check(*each) for each in day.checks())
    yield _check_earlier_days(day, given.folder)


def _check_earlier_days(day: Day, folder: KeyValueStore) -> Check:
    for date in reversed([date for date in days_on(folder) if date < day.date]):
        data = folder.read(f"{date}.json") or b""
        try:
            earlier = Day.parse(data)
            if day.prev_file and day_after(earlier.date) != day.date:
                break  # We seal every day, so a file between these two was not given.
            if not (day.follows(data) and all(holds for holds, _ in earlier.checks())):
                return Check(False, f"the chain of days holds between {date} and {day.date}")
        except InvalidInputError as error:
            return Check(False, f"the chain of days holds at {date}: {error}")
        day = earlier
    if day.prev == NOTHING_BEFORE:
        return Check(day.follows(None), f"the chain of days holds, back to the first on {day.date}")
    return Check(None, f"the days before {day.date}: put their files beside the day file")


def check_anchors(data: bytes, ots: bytes | None, tsr: bytes | None, trust: AnchorTrust) -> Iterator[Check]:
    """Checks the timestamps of a file. One has to be there if the user gave a header or a root for it."""
    for name, stamp, check, is_expected in (
        ("OpenTimestamps", ots, _check_bitcoin_anchor, bool(trust.headers)),
        ("RFC 3161", tsr, _check_authority_anchor, trust.roots is not None),
    ):
        if stamp is None:
            if is_expected:
                yield Check(False, f"there is an {name} anchor")
            continue
        try:
            require_anchors_extra()
        except InvalidInputError as error:
            yield Check(None, f"the {name} anchor: {error}")
            continue
        try:
            yield check(stamp, data, trust)
        except InvalidInputError as error:
            yield Check(False, f"the {name} anchor is sound: {error}")


def _check_bitcoin_anchor(stamp: bytes, data: bytes, trust: AnchorTrust) -> Check:
    from arcaeon_instrument._internal.proof import anchors

    attested = anchors.bitcoin_attestations(stamp, data)
    if not attested:
        return Check(None, "the OpenTimestamps anchor is pending, which proves nothing yet")
    height = attested[0].height
    if not trust.headers:
        return Check(None, f"the OpenTimestamps anchor: give --block-header of Bitcoin block {height}")
    for claim in attested:
        for header in trust.headers:
            if confirmed := anchors.confirmed_by_header(claim, header):
                block, moment = confirmed
                return Check(
                    True, f"anchored in Bitcoin block {claim.height} ({block}), {_when(moment, data)}"
                )
    return Check(False, f"a header that was given is that of the attested Bitcoin block, {height}")


def _check_authority_anchor(stamp: bytes, data: bytes, trust: AnchorTrust) -> Check:
    from arcaeon_instrument._internal.proof import anchors

    moment = anchors.time_in_token(stamp, data, trust.roots)
    if trust.roots is None:
        return Check(None, "the RFC 3161 anchor's signature: give --tsa-root")
    return Check(True, f"anchored by the timestamp authority, {_when(moment, data)}")


def _when(moment: float, data: bytes) -> str:
    """Describes the time of an anchor and, if the file is a day file, whether the anchor is late."""
    said = f"at {datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S} UTC"
    with suppress(InvalidInputError):
        delay = seconds_after(Day.parse(data).date, moment)
        if delay > ON_TIME_SECONDS:
            return f"{said}; LATE, {delay / 86_400:.1f} days after the day ended"
    return said
