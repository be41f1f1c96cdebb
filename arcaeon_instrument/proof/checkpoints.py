"""C2SP checkpoints (c2sp.org/tlog-checkpoint), and the proofs that travel with one."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.proof.notes import BadNote, Note, from_base64, to_base64

_NUMBER = "(0|[1-9][0-9]{0,17})"
_CHECKPOINT = re.compile(rf"([^\n]+)\n{_NUMBER}\n([^\n]+)\n(?:[^\n]+\n)*")
_HASHES = r"((?:[^\n]+\n){0,63})\n(.*)"
_REQUEST = re.compile(rf"old {_NUMBER}\n{_HASHES}", re.DOTALL)
_PROOF_HEADER = "c2sp.org/tlog-proof@v1"
_PROOF = re.compile(rf"{re.escape(_PROOF_HEADER)}\n(?:extra [^\n]*\n)?index {_NUMBER}\n{_HASHES}", re.DOTALL)
_ORIGIN = re.compile(r"arcaeon/([0-9a-f]{32})/([^/@]+)/([1-9][0-9]{0,8})")


class Origin(NamedTuple):
    """What a checkpoint says that it is a checkpoint of."""

    store: str
    ledger: LedgerName

    def __str__(self) -> str:
        return f"arcaeon/{self.store}/{self.ledger.namespace}/{self.ledger.generation}"

    @staticmethod
    def parse(text: str) -> "Origin | None":
        found = _ORIGIN.fullmatch(text)
        return (
            Origin(found[1], LedgerName(found[2], int(found[3])))
            if found and LedgerName.parse(found[2])
            else None
        )

    @staticmethod
    def of(opening: Row | None) -> "Origin | None":
        match opening:
            case {"op": "ledger.open", "store": store, "namespace": namespace, "generation": generation}:
                return Origin.parse(f"arcaeon/{store}/{namespace}/{generation}")
        return None


class Checkpoint(NamedTuple):
    origin: str
    size: int
    root: bytes

    def __str__(self) -> str:
        return f"{self.origin}\n{self.size}\n{to_base64(self.root)}\n"

    @staticmethod
    def in_note(note: Note | str) -> "Checkpoint":
        """Unchecked: see `Key.signature_on`."""
        return Checkpoint.parse((Note.parse(note) if isinstance(note, str) else note).text)

    @staticmethod
    def parse(text: str) -> "Checkpoint":
        if not (found := _CHECKPOINT.fullmatch(text)):
            raise BadNote("it is not a checkpoint")
        return Checkpoint(found[1], int(found[2]), _hash(found[3]))


class Consistency(NamedTuple):
    """The body of `add-checkpoint` (c2sp.org/tlog-witness)."""

    old: int
    proof: list[bytes]
    note: Note

    def __str__(self) -> str:
        return f"old {self.old}\n{_lines(self.proof)}\n{self.note}"

    @staticmethod
    def parse(text: str) -> "Consistency":
        return Consistency(*_number_hashes_note(_REQUEST, text, "an add-checkpoint request"))


class Inclusion(NamedTuple):
    """A `.tlog-proof` (c2sp.org/tlog-proof)."""

    position: int
    proof: list[bytes]
    note: Note

    def __str__(self) -> str:
        return f"{_PROOF_HEADER}\nindex {self.position}\n{_lines(self.proof)}\n{self.note}"

    @staticmethod
    def parse(text: str) -> "Inclusion":
        return Inclusion(*_number_hashes_note(_PROOF, text, "an inclusion proof"))


def _number_hashes_note(pattern: re.Pattern[str], text: str, what: str) -> tuple[int, list[bytes], Note]:
    if not (found := pattern.fullmatch(text)):
        raise BadNote(f"it is not {what}")
    return int(found[1]), [_hash(line) for line in found[2].split("\n")[:-1]], Note.parse(found[3])


def _lines(hashes: Iterable[bytes]) -> str:
    return "".join(f"{to_base64(each)}\n" for each in hashes)


def _hash(text: str) -> bytes:
    if len(data := from_base64(text)) != 32:
        raise BadNote("a hash has 32 bytes")
    return data
