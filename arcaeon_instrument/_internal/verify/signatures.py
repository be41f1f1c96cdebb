"""The evidence about a ledger that comes from outside its rows, and the check of its signatures.

`Evidence` is gathered before any row is read: from the ledger's checkpoints, the next generation, the day
seals and the witnesses. A live writer can then only be ahead of it. `RootCheck` compares the rows with every
root that the evidence claims, and `judge_signatures` says whose key made the checkpoints. `SealCheck`
checks the day seals, and collects what they claim.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import chain as concatenate
from typing import NamedTuple

import msgspec

from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.chain import VerifyResult
from arcaeon_instrument._internal.ledger.lines import (
    Unterminated,
    is_holed_record,
    parse_record,
    split_lines,
    without_bom,
)
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.proof.day_files import (
    Day,
    Opening,
    day_after,
    days_on,
    ledgers_root,
    read_index,
)
from arcaeon_instrument._internal.proof.ledger_tree import leaves_in
from arcaeon_instrument._internal.proof.merkle import Frontier, leaf_hash
from arcaeon_instrument._internal.proof.notes import LOG, BadNote, Checkpoint, Key, Note, Origin
from arcaeon_instrument._internal.proof.trust import TrustFile
from arcaeon_instrument._internal.proof.witnesses import Statement
from arcaeon_instrument._internal.store.protocol import Snapshot, Store
from arcaeon_instrument._internal.verify.results import DAYS, Attestation, LedgerReport
from arcaeon_instrument.errors import InvalidInputError

# Checking one signature takes about as long as checking this many bytes of rows.
_COST_OF_A_SIGNATURE = 8000


class Claim(NamedTuple):
    """Says that the tree of the ledger's first `size` rows has this root."""

    size: int
    root: bytes
    by: str


class Sighting(NamedTuple):
    """Says that a witness saw the ledger with this many rows, at this time."""

    witness: str
    size: int
    time: float | None


@dataclass
class WitnessHistory:
    """What one witness saw of a ledger, or what the witnesses of one trust file saw."""

    trust: TrustFile | None
    is_live: bool  # A live history was asked for just now, so the store cannot have held back its end.
    sightings: list[Sighting] = field(default_factory=list)


@dataclass
class Evidence:
    """All that is claimed about one ledger before its rows are read."""

    trust: TrustFile | None = None
    claims: list[Claim] = field(default_factory=list)
    pins: list[Statement] = field(default_factory=list)
    histories: list[WitnessHistory] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    bounds: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # These hold, for each signer, the size of its largest checkpoint and of its first one.
    most_signed: dict[Key, int] = field(default_factory=dict)
    first_signed: dict[Key, int] = field(default_factory=dict)
    unchecked_cosigners: set[str] = field(default_factory=set)

    def add_claim(self, claim: Claim) -> None:
        if claim not in self.claims[-1:]:
            self.claims.append(claim)

    def add_successor(self, name: LedgerName, opening: Row) -> None:
        """Takes the ledger's last checkpoint from the first row of the next generation.

        That copy survives when someone cuts the ledger together with its own file of checkpoints.
        """
        previous = opening.get("previous")
        if isinstance(previous, str):
            with suppress(BadNote):
                _, size, root = Checkpoint.in_note(previous)
                self.add_claim(Claim(size, root, str(name.next())))

    def read_checkpoints(self, snapshot: Snapshot) -> Iterator[int]:
        """Checks and takes each checkpoint. Yields the work done, so that a caller can spread it out."""
        stored = WitnessHistory(self.trust, is_live=False)
        self.histories.append(stored)
        is_damaged, end = False, 0
        for number, line in enumerate(concatenate.from_iterable(split_lines(snapshot.chunks())), 1):
            start, end = end, end + len(line) + 1
            is_last = end == snapshot.size
            is_torn = isinstance(line, Unterminated) or (is_last and is_holed_record(line, start))
            try:
                if record := parse_record(line):
                    self._add_checkpoint(Note.parse(record.checkpoint), Key.parse(record.vkey), stored)
                elif without_bom(line).strip() and not is_torn:
                    raise BadNote("it is not a record")
            except BadNote as error:
                if not is_damaged:
                    self.faults.append(f"line {number} of its checkpoints is damaged: {error}")
                is_damaged = True
            yield _COST_OF_A_SIGNATURE

    def _add_checkpoint(self, note: Note, key: Key, stored: WitnessHistory) -> None:
        origin, size, root = Checkpoint.in_note(note)
        if (key.name, key.kind) != (origin, LOG) or not key.signature_on(note):
            raise BadNote("it is not signed by the key beside it")
        cosigners = self.trust.cosigners_of(note) if self.trust else {}
        self.add_claim(Claim(size, root, "its checkpoint"))
        # Removing the key and adding it again keeps the newest signer last.
        self.most_signed[key] = max(size, self.most_signed.pop(key, 0))
        self.first_signed.setdefault(key, size)
        stored.sightings += (Sighting(name, size, seconds) for name, seconds in cosigners.items())
        if not cosigners:
            self.unchecked_cosigners.update(each.name for each in note.signatures if each.name != origin)


def leaf_hashes(lines: list[bytes], *, at_start: bool) -> list[bytes]:
    return list(map(leaf_hash, filter(None, leaves_in(lines, at_start=at_start))))


class RootCheck:
    """Compares a ledger's lines with every root that is claimed for it, in one pass."""

    def __init__(self, claims: list[Claim]) -> None:
        self._waiting = sorted(claims, reverse=True)
        self._tree = Frontier()
        self._at_start = True
        self._matched_through = 0
        self.mismatch: str | None = None

    def take(self, lines: list[bytes]) -> None:
        if self._waiting:
            self.take_hashes(leaf_hashes(lines, at_start=self._at_start))

    def take_hashes(self, hashes: list[bytes]) -> None:
        if not self._waiting:
            return
        self._at_start = False
        while self._waiting:
            needed = self._waiting[-1].size - self._tree.size
            if needed > len(hashes):
                break
            self._tree.extend(hashes[:needed])
            del hashes[:needed]
            self._compare(self._waiting.pop())
        self._tree.extend(hashes)

    def faults(self) -> list[str]:
        """Returns what is wrong, once every line has been taken."""
        found = [self.mismatch] if self.mismatch else []
        if self._waiting and self._waiting[0].size > self._tree.size:
            size, _, by = self._waiting[0]
            found.append(f"truncated: it has {self._tree.size:,} rows, but {by} holds {size:,}")
        return found

    def _compare(self, claim: Claim) -> None:
        size, root, by = claim
        if root == self._tree.root():
            if not self._waiting or self._waiting[-1].size > size:
                self._matched_through = size
        elif not self.mismatch:
            first = self._matched_through + 1 if self._matched_through < size else 1
            self.mismatch = f"rewritten: rows {first:,} to {size:,} differ from what {by} holds"


def judge_signatures(evidence: Evidence, opening: Row, attestation: Attestation) -> None:
    """Says who signed the ledger, and adds to the evidence's faults and bounds if that is the wrong key."""
    signers, origin = evidence.most_signed, Origin.of(opening)
    listed = evidence.trust.logs if evidence.trust else {}
    attestation.unchecked_cosigners = sorted(evidence.unchecked_cosigners)
    if not signers:
        if listed:
            evidence.bounds.append("unsigned")
        return
    if stranger := next((key for key in signers if key.name != str(origin)), None):
        evidence.faults.append(f"its checkpoints are those of another ledger, {stranger.name}")

    trusted = [key for key in signers if key in listed.get(key.name, ())]
    signer = max(trusted, key=signers.__getitem__) if trusted else list(signers)[-1]
    attestation.signed_by, attestation.signed_through = str(signer), signers[signer]
    attestation.key_is = "given" if trusted else "found"

    if listed and not trusted:
        listed_ledgers = {other.ledger for other in map(Origin.parse, listed) if other}
        if origin and origin.ledger in listed_ledgers:
            evidence.faults.append(
                "it is signed by another key than the one that the trust file gives for it"
            )
        else:
            evidence.bounds.append("key_not_in_policy")
    elif len(signers) > 1:
        # A trust file vouches for a change of key by listing the key that signed the most rows.
        is_vouched_for = trusted and signers[signer] == max(signers.values())
        if not is_vouched_for:
            evidence.bounds.append("key_changed")


class SealCheck:
    """Checks every day file when it is made. `report` is None for a store that has never sealed a day."""

    def __init__(self, store: Store, *, strict: bool) -> None:
        self._days, self._openings, self._strict = (
            store.key_values("days"),
            store.key_values("openings"),
            strict,
        )
        self.claims: dict[LedgerName, list[Claim]] = defaultdict(list)
        self.report: LedgerReport | None = None
        self._digests: dict[str, str] = {}
        self._check_days()

    def expect(self, sealed: Iterable[tuple[str, str]]) -> None:
        """Compares the day files with the dates and digests that a ledger's `sealed` rows give.

        Those rows are signed with the ledger, so they show that seals were removed or made again.
        """
        for date, digest in sorted(sealed):
            # A day may have been sealed since the files were checked.
            if date not in self._digests and date in days_on(self._days):
                self._digests[date] = sha256(self._days.read(f"{date}.json") or b"").hexdigest()
            if date not in self._digests:
                self._started_report().leave_unchecked("days_missing", strict=self._strict)
                return
            fault = f"{date} is not the day file that a ledger records as sealed"
            if self._digests[date] != digest and fault not in self._started_report().faults:
                self._started_report().faults.append(fault)

    def _started_report(self) -> LedgerReport:
        self.report = self.report or LedgerReport(DAYS, VerifyResult(ok=True))
        return self.report

    def _check_days(self) -> None:
        # A sealer writes a day's openings, then its file, then the index. The index is therefore read
        # first, and the openings of one day may be here without its file.
        index = read_index(self._days)
        opened, sealed = days_on(self._openings), days_on(self._days)
        if not (index or sealed or len(opened) > 1):
            return
        report = self._started_report()
        runs, previous_date, previous_file = 0, None, None
        for date in sealed:
            data = self._days.read(f"{date}.json") or b""
            self._digests[date] = sha256(data).hexdigest()
            try:
                day = Day.parse(data)
                runs += day.n_runs
                failed = [what for holds, what in day.checks() if not holds]
                is_next = day.date == date and (previous_date is None or day_after(previous_date) == date)
                if not (is_next and day.prev_file and day.follows(previous_file)):
                    failed.append("day file follows the one before")
                if date in index and index[date].sha256 != self._digests[date]:
                    failed.append("day file is the one that the index lists")
                previous_file = data
                if not self._take_openings(date, day):
                    failed.append("ledgers_root is that of the day's checkpoints")
                report.faults += (f"{date} fails a check: {what}" for what in failed)
            except (ValueError, RecursionError, msgspec.MsgspecError) as error:
                report.faults.append(f"{date}: {error}")
            previous_date = date
        for date in sorted(index.keys() - set(sealed)):
            report.faults.append(f"{date} is in the index, but its file is missing")
        if len(set(opened) - set(sealed)) > 1:
            report.leave_unchecked("days_missing", strict=self._strict)
        if sealed:
            report.notes.append(f"Sealed from {sealed[0]} through {sealed[-1]}. Runs: {runs:,}.")
            if sealed[-1] >= clock.now()[:10]:
                report.notes.append("Days that have not ended are sealed, so some machine's clock was wrong.")
            report.notes.append("Anchors are not checked here; `verify-anchor` does that.")

    def _take_openings(self, date: str, day: Day) -> bool:
        """Takes a claim from each checkpoint that the day sealed. Returns False if they are not the day's."""
        data = self._openings.read(f"{date}.json")
        if data is None:
            self._started_report().leave_unchecked("openings_missing", strict=self._strict)
            return True
        openings = msgspec.json.decode(data, type=list[Opening])
        if ledgers_root(openings) != day.ledgers_root:
            return False
        for opening in openings:
            named, size, root = Checkpoint.parse(opening.checkpoint)
            origin = Origin.parse(named)
            if origin is None:
                raise InvalidInputError(f"it seals a checkpoint of {named[:100]!r}, which names no ledger")
            claims = self.claims[origin.ledger]
            # An idle ledger has the same checkpoint day after day, and one claim is enough for those.
            if not claims or (claims[-1].size, claims[-1].root) != (size, root):
                claims.append(Claim(size, root, f"the seal of {day.date}"))
        return True
