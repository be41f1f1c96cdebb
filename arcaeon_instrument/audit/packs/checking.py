"""Checking a pack, offline. In this order:

1. each row, against a checkpoint, and each envelope, against its row;
2. who signed and cosigned those checkpoints;
3. the seals and their anchors;
4. if the ledgers came whole, that no call of the subject was left out;
5. that the report shows this same evidence.
"""

import zlib
from collections.abc import Iterator
from typing import BinaryIO
from zipfile import BadZipFile, ZipFile

import msgspec

from arcaeon_instrument.audit.anchor_check import AnchorTrust, check_anchors
from arcaeon_instrument.audit.envelopes import parsed
from arcaeon_instrument.audit.packs.archive import EVIDENCE, REPORT
from arcaeon_instrument.audit.packs.completeness import check_completeness
from arcaeon_instrument.audit.packs.excerpt import Excerpt, LedgerExcerpt, RowsProof, Seal
from arcaeon_instrument.audit.packs.gathering import MAX_EXCERPT_BYTES
from arcaeon_instrument.audit.packs.proving import checkpoint_of, leaves_under
from arcaeon_instrument.audit.packs.rendering import companions, page_digest, rendered
from arcaeon_instrument.audit.proof_check import Check, check_signer
from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.digests import digest_bytes
from arcaeon_instrument.ledger.entries import erased_by, place_of_envelope
from arcaeon_instrument.ledger.lines import row_in
from arcaeon_instrument.proof import tree
from arcaeon_instrument.proof.checkpoints import Origin
from arcaeon_instrument.proof.days.day_file import Day, Opening, day_after
from arcaeon_instrument.proof.notes import Note, from_base64
from arcaeon_instrument.proof.trust import Policy

_MAX_MEMBER_BYTES = 2 * MAX_EXCERPT_BYTES
_OF_A_CALL = ("tool.start", "tool.end", "decision")


class PackCheck:
    def __init__(self, trust: Policy | None, anchors: AnchorTrust, *, must_be_complete: bool) -> None:
        self._trust, self._anchors, self._must_be_complete = trust, anchors, must_be_complete
        self.notes: list[str] = []
        self._days: dict[str, bytes] = {}

    def run(self, file: BinaryIO) -> list[Check]:
        try:
            with ZipFile(file) as self._pack:
                if len(set(names := self._pack.namelist())) < len(names):
                    raise InvalidInputError("it has two files of one name")
                excerpt = msgspec.json.decode(self._read(EVIDENCE) or b"", type=Excerpt)
                return list(dict.fromkeys(self._checks(excerpt)))
        except (
            BadZipFile,
            zlib.error,
            EOFError,
            RuntimeError,
            NotImplementedError,
            ValueError,
            msgspec.MsgspecError,
        ) as error:
            return [Check(False, f"this is a whole pack from `pack`: {error}")]

    def _checks(self, excerpt: Excerpt) -> Iterator[Check]:
        rows = {each.name: [row_in(row.row.encode()) or {} for row in each.rows] for each in excerpt.ledgers}
        erased = {name for some in rows.values() for row in some for name in erased_by(row)}
        calls = {row.get("call") for some in rows.values() for row in some if row.get("op") in _OF_A_CALL}
        yield from (Check(False, f"the store was sound: {broken}") for broken in excerpt.breaks)
        yield Check(True if calls else None, f"the pack has calls: {len(calls):,}")
        if len(rows) < len(excerpt.ledgers):
            yield Check(False, "each ledger is in the pack once")
        for ledger in excerpt.ledgers:
            yield from self._content(ledger, rows[ledger.name], erased)
            yield from self._proofs(ledger)
        named = {
            envelope.subject
            for each in excerpt.ledgers
            for row in each.rows
            if row.envelope and (envelope := parsed(row.envelope.encode()))
        }
        aliases = {row.get("subject") for some in rows.values() for row in some}
        if "subject" in excerpt.filters and named - aliases - {None, excerpt.filters["subject"]}:
            yield Check(False, f"its calls concern {excerpt.filters['subject']}, as it says")
        yield from self._chain_of_days()
        if excerpt.opening or self._must_be_complete:
            yield from check_completeness(self._pack, excerpt, self._trust, self.notes)
        else:
            self.notes.append(
                "It was made without --complete, so it does not show that no call was left out."
            )
        if excerpt.page == page_digest():
            yield Check(self._read(REPORT) == rendered(excerpt), f"{REPORT} shows this evidence and no other")
            same = all(self._read(name) == data for name, data in companions().items())
            yield Check(same, "the pack's README.md and verify_proof.py are as they were issued")
        else:
            yield Check(None, f"{REPORT}, README.md and verify_proof.py, which another release made")
        self.notes.append("It cannot show that a call was recorded truly, or that every call was recorded.")

    def _content(self, ledger: LedgerExcerpt, rows: list[Row], erased: set[str]) -> Iterator[Check]:
        intact = gone = withheld = 0
        for given, row in zip(ledger.rows, rows, strict=True):
            place = place_of_envelope(row)
            if given.envelope is not None:
                if place and place.digest == digest_bytes(given.envelope.encode()):
                    intact += 1
                else:
                    yield Check(
                        False, f"{ledger.name}: the content of row {given.position + 1:,} is the original"
                    )
            elif place and row.get("op") in _OF_A_CALL:
                if erased.isdisjoint((place.digest, place.day)):
                    withheld += 1
                else:
                    gone += 1
        if intact:
            yield Check(True, f"{ledger.name}: envelopes are what their rows bind: {intact:,}")
        if withheld:
            yield Check(None, f"{ledger.name}: envelopes that are absent, and not erased: {withheld:,}")
        if gone:
            self.notes.append(f"{ledger.name}: envelopes that were erased, as the ledger records: {gone:,}.")
        ended = {row.get("call") for row in rows if row.get("op") == "tool.end"}
        if unended := sum(row.get("op") == "tool.start" and row.get("call") not in ended for row in rows):
            self.notes.append(f"{ledger.name}: calls with no end here: {unended:,}.")
        if gaps := sum(row.get("op") == "gap" for row in rows):
            self.notes.append(f"{ledger.name}: gaps, in which calls went unrecorded: {gaps:,}.")

    def _proofs(self, ledger: LedgerExcerpt) -> Iterator[Check]:
        positions = [row.position for row in ledger.rows]
        if positions != sorted(set(positions)) or min(positions, default=-1) < 0:
            yield Check(False, f"{ledger.name}: its rows are in order, each once")
            return
        signed, witnessed = set[int](), set[int]()
        for proof in ledger.proofs:
            checkpoint = checkpoint_of(proof)
            origin, leaves = Origin.parse(checkpoint.origin), leaves_under(proof, checkpoint, ledger.rows)
            root = tree.root_of_many(leaves, checkpoint.size, list(map(from_base64, proof.hashes)))
            is_own = origin is not None and str(origin.ledger) == ledger.name
            where = (
                f"the seal of {proof.seal.date}"
                if proof.seal
                else f"a checkpoint of {checkpoint.size:,} rows"
            )
            yield Check(
                is_own and root == checkpoint.root, f"{ledger.name}: rows are in {where}: {len(leaves):,}"
            )
            if proof.seal:
                yield from self._seal(proof, proof.seal)
                continue
            note = Note.parse(proof.checkpoint)
            yield from check_signer(note, checkpoint.origin, proof.vkey or "", self._trust)
            signed |= leaves.keys()
            if self._trust and self._trust.is_met_by(names := self._trust.cosigners_of(note)):
                witnessed |= leaves.keys()
                yield Check(
                    True, f"{ledger.name}: cosigned through row {checkpoint.size:,} by {', '.join(names)}"
                )
        if unsigned := len(positions) - len(signed):
            yield Check(None, f"{ledger.name}: rows that no checkpoint signs: {unsigned:,}")
        if not (self._trust and self._trust.needs_witnesses):
            self.notes.append(
                "No witness was checked, so whoever holds the signing key could have remade the ledger."
            )
        elif unwitnessed := len(positions) - len(witnessed):
            yield Check(None, f"{ledger.name}: rows that no quorum of witnesses cosigned: {unwitnessed:,}")

    def _seal(self, proof: RowsProof, seal: Seal) -> Iterator[Check]:
        data = self._days[seal.date] = self._read(f"days/{seal.date}.json") or b""
        day, leaf = Day.parse(data), Opening(seal.salt, proof.checkpoint).leaf
        root = tree.root_of_many({seal.position: leaf}, seal.size, list(map(from_base64, seal.path)))
        holds = day.date == seal.date and root is not None and root.hex() == day.ledgers_root
        yield Check(
            holds and all(ok for ok, _ in day.checks()), f"the day file of {seal.date} holds that seal"
        )
        stamps = [self._read(f"days/{seal.date}.{kind}") for kind in ("ots", "tsr")]
        for anchor in check_anchors(data, stamps[0], stamps[1], self._anchors):
            if anchor.ok is None:  # an anchor adds to the signatures, and nothing above rests on it
                self.notes.append(f"Not checked for {seal.date}: {anchor.what}.")
            else:
                yield Check(anchor.ok, f"{seal.date}: {anchor.what}")

    def _chain_of_days(self) -> Iterator[Check]:
        for date, data in self._days.items():
            if following := self._days.get(day_after(date)):
                yield Check(Day.parse(following).follows(data), f"the day after {date} follows it")

    def _read(self, name: str) -> bytes | None:
        if name not in self._pack.NameToInfo:
            return None
        if self._pack.getinfo(name).file_size > _MAX_MEMBER_BYTES:
            raise InvalidInputError(f"{name} is larger than {_MAX_MEMBER_BYTES >> 20} MiB")
        return self._pack.read(name)
