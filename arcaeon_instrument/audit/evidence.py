"""All that is claimed about a ledger before its rows are read: by its checkpoints, and by its witnesses."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain as concatenate
from typing import NamedTuple

from arcaeon_instrument.ledger.checkpoint_records import is_holed_record, parse_record
from arcaeon_instrument.ledger.lines import Unterminated, split_lines, without_bom
from arcaeon_instrument.proof.checkpoints import Checkpoint
from arcaeon_instrument.proof.notes import LOG, BadNote, Key, Note
from arcaeon_instrument.proof.trust import Policy
from arcaeon_instrument.proof.witnesses.protocol import Statement
from arcaeon_instrument.store.protocol import Snapshot

_COST_OF_A_SIGNATURE = 8000  # as many bytes of rows take as long to check


class Claim(NamedTuple):
    """That the tree of this many rows has this root."""

    size: int
    root: bytes
    by: str


class Sighting(NamedTuple):
    witness: str
    size: int
    time: float | None


@dataclass
class Testimony:
    """What one witness, or the members of one policy, saw."""

    policy: Policy | None
    live: bool  # asked just now, so nothing newer is being held back
    sightings: list[Sighting] = field(default_factory=list)


@dataclass
class Evidence:
    trust: Policy | None = None
    claims: list[Claim] = field(default_factory=list)
    pins: list[Statement] = field(default_factory=list)
    testimonies: list[Testimony] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    bounds: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    keys: dict[Key, int] = field(default_factory=dict)  # each signer, and the most rows that it signed
    first_signed: dict[Key, int] = field(default_factory=dict)
    signed_sizes: list[int] = field(default_factory=list)
    unchecked_cosigners: set[str] = field(default_factory=set)

    written_at: dict[int, object] = field(default_factory=dict)  # the `ts` of each row after a witnessed one

    def rows_after_sightings(self) -> set[int]:
        return {sighting.size + 1 for testimony in self.testimonies for sighting in testimony.sightings}

    def hear(self, statements: list[Statement], policy: Policy | None) -> None:
        testimony = Testimony(policy, live=True)
        self.testimonies.append(testimony)
        for said in statements:
            if said.objection:
                self.faults.append(f"{said.by} {said.objection}")
                continue
            testimony.sightings.append(Sighting(said.by, said.size, said.time))
            if said.root is None:
                self.pins.append(said)
            else:
                self._claim(Claim(said.size, said.root, said.by))

    def read_checkpoints(self, snapshot: Snapshot) -> Iterator[int]:
        """Yields the work done, so that a caller can spread it out."""
        kept = Testimony(self.trust, live=False)
        self.testimonies.append(kept)
        damaged, end = False, 0
        for number, line in enumerate(concatenate.from_iterable(split_lines(snapshot.chunks())), 1):
            record, start, end = parse_record(line), end, end + len(line) + 1
            is_torn = isinstance(line, Unterminated) or (
                end == snapshot.size and is_holed_record(line, start)
            )
            try:
                if record:
                    self._take(Note.parse(record.checkpoint), Key.parse(record.vkey), kept)
                elif without_bom(line).strip() and not is_torn:
                    raise BadNote("it is not a record")
            except BadNote as error:
                if not damaged:
                    self.faults.append(f"line {number} of its checkpoints is damaged: {error}")
                damaged = True
            yield _COST_OF_A_SIGNATURE
        self.signed_sizes.sort()

    def _take(self, note: Note, key: Key, kept: Testimony) -> None:
        origin, size, root = Checkpoint.in_note(note)
        if (key.name, key.kind) != (origin, LOG) or not key.signature_on(note):
            raise BadNote("it is not signed by the key beside it")
        cosigners = self.trust.cosigners_of(note) if self.trust else {}
        self._claim(Claim(size, root, "its checkpoint"))
        self.signed_sizes.append(size)
        self.keys[key] = max(size, self.keys.pop(key, 0))  # the newest signer comes last
        self.first_signed.setdefault(key, size)
        kept.sightings += (Sighting(name, size, seconds) for name, seconds in cosigners.items())
        if not cosigners:
            self.unchecked_cosigners.update(each.name for each in note.signatures if each.name != origin)

    def _claim(self, claim: Claim) -> None:
        if claim not in self.claims[-1:]:
            self.claims.append(claim)
