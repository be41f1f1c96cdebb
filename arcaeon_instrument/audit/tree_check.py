"""Holding a ledger's bytes against every root that is claimed for it, in one pass."""

from arcaeon_instrument.audit.evidence import Claim
from arcaeon_instrument.proof.leaves import leaves_in
from arcaeon_instrument.proof.tree import Frontier, leaf_hash


class TreeCheck:
    def __init__(self, claims: list[Claim]) -> None:
        self._waiting = sorted(claims, reverse=True)
        self._tree = Frontier()
        self._at_start = True
        self._met = 0  # the largest size whose claims all hold
        self.mismatch: str | None = None

    def take(self, lines: list[bytes]) -> None:
        if not self._waiting:
            return
        hashes = list(map(leaf_hash, filter(None, leaves_in(lines, at_start=self._at_start))))
        self._at_start = False
        while self._waiting and (needed := self._waiting[-1].size - self._tree.size) <= len(hashes):
            self._tree.extend(hashes[:needed])
            del hashes[:needed]
            size, root, by = self._waiting.pop()
            if root != self._tree.root():
                first = self._met + 1 if self._met < size else 1
                self.mismatch = (
                    self.mismatch or f"rewritten: rows {first:,} to {size:,} differ from what {by} holds"
                )
            elif not self._waiting or self._waiting[-1].size > size:
                self._met = size
        self._tree.extend(hashes)

    def faults(self) -> list[str]:
        """Once every line is taken."""
        found = [self.mismatch] if self.mismatch else []
        if self._waiting and (claim := self._waiting[0]).size > self._tree.size:
            found.append(f"truncated: it has {self._tree.size:,} rows, but {claim.by} holds {claim.size:,}")
        return found
