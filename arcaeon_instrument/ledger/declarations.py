"""Declared breaks: a row that names a damaged line, fixes its bytes, and says why."""

from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256

from arcaeon_instrument.ledger import canonical
from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.lines import split_lines, stripped, without_bom

OP = "chain_break_declared"


@dataclass(frozen=True)
class Declaration:
    line: int
    digest: str
    why: str
    resume_prev: str | None = None

    def as_record(self) -> Row:
        record = {"op": OP, "orphan_line": self.line, "orphan_sha256": self.digest, "why": self.why}
        return record if self.resume_prev is None else {**record, "resume_prev": self.resume_prev}


def line_digest(line: bytes) -> str:
    return sha256(stripped(line)).hexdigest()


def find_declarations(chunks: Iterable[bytes]) -> dict[tuple[int, str], Declaration]:
    """A ledger's declarations, by the line and digest that they name. The last of each wins."""
    marker = OP.encode()
    found = (_read(line) for lines in split_lines(chunks) for line in lines if marker in line)
    return {(declared.line, declared.digest): declared for declared in found if declared}


def _read(line: bytes) -> Declaration | None:
    try:
        row = canonical.parse(without_bom(line))
    except canonical.UnreadableJSON:
        return None
    match row:
        case {"chain": str(), "orphan_line": int(number), "orphan_sha256": str(digest), "why": str(why)}:
            if row.get("op") == OP and why.strip():
                resume = row.get("resume_prev")
                return Declaration(number, digest, why, resume if isinstance(resume, str) else None)
    return None
