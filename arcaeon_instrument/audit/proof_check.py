"""Checking a call's proof, offline."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import msgspec

from arcaeon_instrument.audit.call_proofs import CallProof, ProvenRow
from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.canonical import Row, UnreadableJSON, parse
from arcaeon_instrument.ledger.digests import digest_bytes
from arcaeon_instrument.ledger.entries import place_of_envelope
from arcaeon_instrument.ledger.lines import is_wide_text, row_in, without_bom
from arcaeon_instrument.proof.checkpoints import Checkpoint, Inclusion
from arcaeon_instrument.proof.notes import LOG, BadNote, Key, Note
from arcaeon_instrument.proof.tree import check_inclusion, leaf_hash
from arcaeon_instrument.proof.trust import Policy

T = TypeVar("T")


class Check(NamedTuple):
    ok: bool | None  # None if it could not be made
    what: str


def read_proof(data: bytes, shape: type[T]) -> T:
    if is_wide_text(data):
        raise InvalidInputError("the proof is UTF-16 or UTF-32; save it as UTF-8, as `prove --out` does")
    try:
        return msgspec.convert(parse(without_bom(data)), shape)
    except (UnreadableJSON, UnicodeEncodeError, msgspec.ValidationError) as error:
        raise InvalidInputError(f"this is not a proof from `prove`: {error.__cause__ or error}") from None


def check_proof(proof: CallProof, trust: Policy | None) -> list[Check]:
    rows = [row_in(_encoded(each.row)) or {} for each in proof.rows]
    checks = [
        check for proven, row in zip(proof.rows, rows, strict=True) for check in check_row(proven, row, trust)
    ]
    checks.append(
        Check(
            bool(rows) and all(row.get("call") == proof.call for row in rows),
            f"the rows are of the call {proof.call}",
        )
    )
    ops = [row.get("op") for row in rows]
    if "tool.start" not in ops or "tool.end" not in ops:
        checks.append(
            Check(None, "the call's start or end is absent: it is unfinished, or a row was left out")
        )
    return list(dict.fromkeys(checks))


def check_row(proven: ProvenRow, row: Row, trust: Policy | None) -> Iterator[Check]:
    try:
        position, path, note = Inclusion.parse(proven.proof)
        origin, size, root = Checkpoint.in_note(note)
        what = " ".join(str(row[field]) for field in ("op", "tool", "status", "ts") if field in row)
        included = check_inclusion(position, size, leaf_hash(_encoded(proven.row)), path, root)
        yield Check(included, f"row {position + 1:,} of {size:,} in {origin} is: {what}")
        yield from check_signer(note, origin, proven.vkey, trust)
        if trust and trust.needs_witnesses:
            names = trust.cosigners_of(note)
            yield Check(
                trust.is_met_by(names),
                f"a quorum of witnesses cosigned it ({', '.join(names) or 'none did'})",
            )
    except BadNote as error:
        yield Check(False, f"the checkpoint and its proof are sound ({error})")
    if proven.envelope is not None:
        place = place_of_envelope(row)
        bound = place is not None and place.digest == digest_bytes(_encoded(proven.envelope))
        yield Check(bound, f"the content of {row.get('op')} is what its row binds")


def check_signer(note: Note, origin: str, vkey: str, trust: Policy | None) -> Iterator[Check]:
    if trust and trust.logs:
        signed = any(key.signature_on(note) for key in trust.logs.get(origin, ()))
        yield Check(signed, "the checkpoint is signed by a key in the trust policy")
    else:
        key = Key.parse(vkey)
        yield Check(
            (key.name, key.kind) == (origin, LOG) and bool(key.signature_on(note)),
            f"the checkpoint is signed by {key}",
        )
        yield Check(None, "whose key that is: it came with the proof, so give --trust")


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
