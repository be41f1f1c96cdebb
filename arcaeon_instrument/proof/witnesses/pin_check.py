"""Holding a ledger against every pin of it, during the walk of its chain."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from arcaeon_instrument.ledger.walk import ChainWalk
from arcaeon_instrument.proof.witnesses.protocol import Statement


class Unmet(NamedTuple):
    verdict: Literal["truncated", "rewritten"]
    pin: Statement
    detail: str


class PinCheck:
    """Call `meet` whenever the walk's row count reaches `due`."""

    def __init__(self, pins: Iterable[Statement]) -> None:
        self._waiting = sorted((pin for pin in pins if pin.size > 0), key=lambda pin: pin.size, reverse=True)
        self._rewritten: Statement | None = None
        self.due = self._waiting[-1].size if self._waiting else 0

    def meet(self, walk: ChainWalk) -> None:
        while self._waiting and self._waiting[-1].size == self.due:
            pin = self._waiting.pop()
            # Past a break, declared or not, the chain value is only the row's own claim.
            if pin.chain != walk.chain or walk.last_break:
                self._rewritten = self._rewritten or pin
        self.due = self._waiting[-1].size if self._waiting else 0

    def unmet(self, rows: int) -> Unmet | None:
        if self._waiting:
            pin = self._waiting[0]
            return Unmet("truncated", pin, f"truncated: it has {rows:,} rows, but {pin.by} saw {pin.size:,}")
        if seen := self._rewritten:
            return Unmet(
                "rewritten", seen, f"rewritten: rows 1 to {seen.size:,} are not those that {seen.by} saw"
            )
        return None
