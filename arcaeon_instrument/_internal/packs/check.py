"""Checking an excerpt, and the pack around it, offline.

`verify_proof.py` and the page's `check.js` repeat parts of this logic, because they have to stand alone. A
test runs all three on the same forgeries.
"""

import zlib
from collections.abc import Iterator
from lzma import LZMAError
from typing import BinaryIO
from zipfile import BadZipFile, ZipFile

import msgspec

from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.entries import (
    erased_by,
    parse_envelope,
    place_of_envelope,
    pseudonyms_of,
)
from arcaeon_instrument._internal.ledger.lines import row_in
from arcaeon_instrument._internal.ledger.names import LedgerName, any_matches
from arcaeon_instrument._internal.packs.completeness import CompletenessCheck
from arcaeon_instrument._internal.packs.excerpt import (
    EVIDENCE,
    MAX_EXCERPT_BYTES,
    OPS_OF_A_CALL,
    REPORT,
    Excerpt,
    LedgerExcerpt,
    RowPlace,
    RowsProof,
    Seal,
    companions,
    page_digest,
    rendered,
)
from arcaeon_instrument._internal.proof import merkle
from arcaeon_instrument._internal.proof.day_files import Day, Opening, day_after
from arcaeon_instrument._internal.proof.notes import Note, Origin, from_base64
from arcaeon_instrument._internal.proof.trust import TrustFile
from arcaeon_instrument._internal.search.filters import as_patterns
from arcaeon_instrument._internal.search.records import earlier_calls
from arcaeon_instrument._internal.verify.proofs import (
    AnchorTrust,
    binds,
    check_anchors,
    check_signer,
    encoded,
)
from arcaeon_instrument._internal.verify.results import Check
from arcaeon_instrument.errors import InvalidInputError

NO_CALLS = Check(None, "the pack has calls: 0")

_MAX_MEMBER_BYTES = 2 * MAX_EXCERPT_BYTES
# A damaged zip file raises one of the first group, and damaged evidence one of the second.
_BAD_ZIP = (BadZipFile, zlib.error, LZMAError, OSError, EOFError, RuntimeError)
_BAD_EVIDENCE = (ValueError, OverflowError, msgspec.MsgspecError)


class ExcerptCheck:
    """Checks what an excerpt can show by itself. `notes` gets what a reader should know besides."""

    def __init__(self, excerpt: Excerpt, trust: TrustFile | None) -> None:
        self._excerpt, self._trust = excerpt, trust
        self.notes: list[str] = []
        self.ledgers: dict[LedgerName, LedgerExcerpt] = {}
        self.rows: dict[LedgerName, list[Row]] = {}

    def checks(self) -> Iterator[Check]:
        excerpt = self._excerpt
        # 1. The store was sound, and each ledger is here once, under a name that a ledger can have.
        yield from (Check(False, f"the store was sound: {broken}") for broken in excerpt.breaks)
        if excerpt.unrecognised:
            yield Check(None, f"things in the store that belong to no ledger: {excerpt.unrecognised:,}")
        for ledger in excerpt.ledgers:
            name = LedgerName.parse(ledger.name)
            if name is None or name in self.ledgers:
                yield Check(False, f"{ledger.name} is the name of a ledger, and is in the pack once")
                return
            self.ledgers[name] = ledger
            self.rows[name] = [row_in(encoded(each.row)) or {} for each in ledger.rows]
        every_row = [row for rows in self.rows.values() for row in rows]
        calls = {str(row.get("call")) for row in every_row if row.get("op") in OPS_OF_A_CALL}
        yield Check(True, f"the pack has calls: {len(calls):,}") if calls else NO_CALLS
        # 2. Each envelope is the one that its row binds, and each absent one was erased.
        erasures = self._erasures()
        for name in self.ledgers:
            yield from self._check_content(name, erasures)
        yield from self._check_subject(every_row)
        yield from self._check_links()
        # 3. Each row is under a checkpoint, signed and cosigned as the trust file asks. That includes the
        #    `erased` rows that step 2 relied on.
        stores: set[str] = set()
        for name in self.ledgers:
            yield from self._check_proofs(name, stores)
        if len(stores) > 1:
            yield Check(None, f"whether its ledgers belong together: they are of {len(stores)} stores")

    def _erasures(self) -> dict[tuple[str, str], RowPlace]:
        """Maps a namespace, and a digest or a day, to the place of the last row that erases it there."""
        found = {}
        for name in sorted(self.ledgers):
            for given, row in zip(self.ledgers[name].rows, self.rows[name], strict=True):
                for key in erased_by(row):
                    found[name.namespace, key] = (name, given.position)
        return found

    def _check_content(self, name: LedgerName, erasures: dict[tuple[str, str], RowPlace]) -> Iterator[Check]:
        rows = self.rows[name]
        intact = erased = withheld = 0
        for given, row in zip(self.ledgers[name].rows, rows, strict=True):
            if given.envelope is not None and binds(row, given.envelope):
                intact += 1
            elif given.envelope is not None:
                yield Check(False, f"{name}: the content of row {given.position + 1:,} is the original")
            elif row.get("op") in OPS_OF_A_CALL and (place := place_of_envelope(row)):
                here = (name, given.position)
                erasers = (erasures.get((name.namespace, key), here) for key in (place.digest, place.day))
                if max(erasers) > here:
                    erased += 1
                else:
                    withheld += 1
        if intact:
            yield Check(True, f"{name}: envelopes are what their rows bind: {intact:,}")
        if withheld:
            yield Check(None, f"{name}: envelopes that are absent, and not erased: {withheld:,}")
        if erased:
            self.notes.append(f"{name}: envelopes that were erased, as the ledger records: {erased:,}.")
        started = {str(row.get("call")) for row in rows if row.get("op") == "tool.start"}
        ended = {str(row.get("call")) for row in rows if row.get("op") == "tool.end"}
        if started - ended:
            self.notes.append(f"{name}: calls with no end here: {len(started - ended):,}.")
        if gaps := sum(row.get("op") == "gap" for row in rows):
            self.notes.append(f"{name}: gaps, in which calls went unrecorded: {gaps:,}.")

    def _check_subject(self, rows: list[Row]) -> Iterator[Check]:
        subjects = as_patterns(self._excerpt.filters.get("subject"))
        if not subjects:
            return
        # An envelope holds the pseudonym where a subject's id was not kept.
        pseudonyms = {alias for row in rows for alias in pseudonyms_of(row)}
        texts = (row.envelope for ledger in self.ledgers.values() for row in ledger.rows if row.envelope)
        for envelope in filter(None, (parse_envelope(encoded(text)) for text in texts)):
            named = envelope.subjects
            if named and not any(each in pseudonyms or any_matches(subjects, each) for each in named):
                yield Check(False, f"its calls concern {' or '.join(subjects)}, as it says")
                return

    def _check_links(self) -> Iterator[Check]:
        """A resumed call reads falsely without its pause, which holds the decision on it."""
        starts = [
            (name.namespace, row)
            for name, rows in self.rows.items()
            for row in rows
            if row.get("op") == "tool.start"
        ]
        here = {f"{namespace} {row.get('call')}" for namespace, row in starts}
        named = {f"{namespace} {each}" for namespace, row in starts for each in earlier_calls(row)}
        if not named.issuperset(self._excerpt.linked):
            yield Check(False, "only calls that others resume are kept off the report's list")
        pauses = {f"{namespace} {row['resumes']}" for namespace, row in starts if row.get("resumes")}
        if absent := pauses - here:
            yield Check(None, f"pauses that its calls resume, which are not in the pack: {len(absent):,}")

    def _check_proofs(self, name: LedgerName, stores: set[str]) -> Iterator[Check]:
        ledger, trust = self.ledgers[name], self._trust
        positions = [row.position for row in ledger.rows]
        if positions != sorted(set(positions)) or min(positions, default=-1) < 0:
            yield Check(False, f"{name}: its rows are in order, each once")
            return
        signed, witnessed = set[int](), set[int]()
        for proof in ledger.proofs:
            head, leaves = proof.head(), proof.leaves(ledger.rows)
            origin = Origin.parse(head.origin)
            root = merkle.root_of_many(leaves, head.size, list(map(from_base64, proof.hashes)))
            holds = origin is not None and origin.ledger == name and root == head.root
            where = f"the seal of {proof.seal.date}" if proof.seal else f"a checkpoint of {head.size:,} rows"
            yield Check(holds, f"{name}: rows are in {where}: {len(leaves):,}")
            if origin:
                stores.add(origin.store)
            if proof.seal:
                continue
            note = Note.parse(proof.checkpoint)
            yield from check_signer(note, head.origin, proof.vkey or "", trust)
            signed |= leaves.keys()
            if trust and trust.is_met_by(cosigners := trust.cosigners_of(note)):
                witnessed |= leaves.keys()
                yield Check(True, f"{name}: cosigned through row {head.size:,} by {', '.join(cosigners)}")
        if unsigned := len(positions) - len(signed):
            yield Check(None, f"{name}: rows that no checkpoint signs: {unsigned:,}")
        if not (trust and trust.needs_witnesses):
            self.notes.append(
                "No witness was checked, so whoever holds the signing key could have remade the ledger."
            )
        elif unwitnessed := len(positions) - len(witnessed):
            yield Check(None, f"{name}: rows that no quorum of witnesses cosigned: {unwitnessed:,}")


def check_pack(
    file: BinaryIO, trust: TrustFile | None, anchors: AnchorTrust, *, must_be_complete: bool
) -> tuple[list[Check], list[str]]:
    """Returns the checks of a pack, and notes for the reader."""
    try:
        with ZipFile(file) as pack:
            check = _PackCheck(pack, trust, anchors)
            checks = list(dict.fromkeys(check.checks(must_be_complete=must_be_complete)))
            return checks, list(dict.fromkeys(check.notes))
    except (*_BAD_ZIP, *_BAD_EVIDENCE) as error:
        return [Check(False, f"this is a whole pack from `pack`: {error}")], []


class _PackCheck:
    def __init__(self, pack: ZipFile, trust: TrustFile | None, anchors: AnchorTrust) -> None:
        self._pack, self._trust, self._anchors = pack, trust, anchors
        if len(set(pack.namelist())) < len(pack.namelist()):
            raise InvalidInputError("it has two files of one name")
        self._evidence = self._read(EVIDENCE) or b""
        self._excerpt = msgspec.json.decode(self._evidence, type=Excerpt)
        self._inner = ExcerptCheck(self._excerpt, trust)
        self.notes = self._inner.notes

    def checks(self, *, must_be_complete: bool) -> Iterator[Check]:
        inner = self._inner
        # Steps 1 to 3 are those of the excerpt.
        yield from inner.checks()
        # 4. The seals are in their day files, and those days' anchors hold.
        yield from self._check_seals()
        # 5. If the ledgers came whole, no call of the subject was left out.
        if self._excerpt.opening or must_be_complete:
            completeness = CompletenessCheck(self._pack, inner.ledgers, inner.rows, self._trust, self.notes)
            yield from completeness.checks(self._excerpt)
        else:
            self.notes.append(
                "It was made without --complete, so it may leave out a call, its end or a decision on it."
            )
        # 6. Every other file in the pack is the one that `pack` would write for this evidence.
        yield from self._check_other_files()
        self.notes.append("It cannot show that a call was recorded truly, or that every call was recorded.")

    def _check_seals(self) -> Iterator[Check]:
        days: dict[str, bytes] = {}
        for name, ledger in self._inner.ledgers.items():
            # The opening row is under no seal's proof, because it is not part of any call.
            unsealed = {row.position for row in ledger.rows if row.position}
            for proof in ledger.proofs:
                if proof.seal:
                    days[proof.seal.date] = self._read(f"days/{proof.seal.date}.json") or b""
                    yield from self._check_seal(proof, proof.seal, days[proof.seal.date])
                    unsealed -= proof.leaves(ledger.rows).keys()
            if unsealed and (self._anchors.headers or self._anchors.roots is not None):
                yield Check(None, f"{name}: rows that no anchored day covers: {len(unsealed):,}")
        for date, data in days.items():
            if following := days.get(day_after(date)):
                yield Check(Day.parse(following).follows(data), f"the day after {date} follows it")

    def _check_seal(self, proof: RowsProof, seal: Seal, data: bytes) -> Iterator[Check]:
        day, leaf = Day.parse(data), Opening(seal.salt, proof.checkpoint).leaf
        root = merkle.root_of_many({seal.position: leaf}, seal.size, list(map(from_base64, seal.path)))
        is_in_day = day.date == seal.date and root is not None and root.hex() == day.ledgers_root
        is_sound = all(holds for holds, _ in day.checks())
        yield Check(is_in_day and is_sound, f"the day file of {seal.date} holds that seal")
        ots, tsr = self._read(f"days/{seal.date}.ots"), self._read(f"days/{seal.date}.tsr")
        headers, roots = self._anchors
        for anchors, was_asked_for in (
            (check_anchors(data, ots, None, AnchorTrust(headers=headers)), bool(headers)),
            (check_anchors(data, None, tsr, AnchorTrust(roots=roots)), roots is not None),
        ):
            for anchor in anchors:
                # An anchor only adds to the signatures, so it limits the verdict only if it was asked for.
                if anchor.ok is None and not was_asked_for:
                    self.notes.append(f"Not checked for {seal.date}: {anchor.what}.")
                else:
                    yield Check(anchor.ok, f"{seal.date}: {anchor.what}")

    def _check_other_files(self) -> Iterator[Check]:
        excerpt, fixed = self._excerpt, companions()
        expected = {EVIDENCE, REPORT, *fixed, *excerpt.day_files()}
        expected |= {ledger.member for ledger in excerpt.ledgers if excerpt.opening}
        # A zip program adds an entry for each folder, which holds nothing.
        for name in sorted(set(self._pack.namelist()) - expected - {"days/", "ledgers/"}):
            yield Check(False, f"{name} is a file that belongs in the pack")
        if excerpt.page != page_digest():
            yield Check(None, f"{REPORT}, README.md and verify_proof.py, which another release made")
            return
        # Equal bytes rule out a field that this verifier would pass over, and a field that is given twice.
        yield Check(
            self._evidence == msgspec.json.encode(excerpt), f"{EVIDENCE} holds nothing that was not checked"
        )
        yield Check(self._read(REPORT) == rendered(excerpt), f"{REPORT} shows this evidence and no other")
        is_same = all(self._read(name) == data for name, data in fixed.items())
        yield Check(is_same, "the pack's README.md and verify_proof.py are as they were issued")

    def _read(self, name: str) -> bytes | None:
        if name not in self._pack.NameToInfo:
            return None
        if self._pack.getinfo(name).file_size > _MAX_MEMBER_BYTES:
            raise InvalidInputError(f"{name} is larger than {_MAX_MEMBER_BYTES >> 20} MiB")
        return self._pack.read(name)
