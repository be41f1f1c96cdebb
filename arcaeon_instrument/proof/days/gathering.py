"""What the sealer remembers between seals, so that it reads each row once."""

from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.ledger.runs import RunSoFar, holds_its_leaf
from arcaeon_instrument.proof.days.day_file import Day, days_on
from arcaeon_instrument.proof.days.index import read_index
from arcaeon_instrument.store.protocol import Store
from arcaeon_instrument.store.run_rows import run_rows

STATE = "seal.json"


def day_of(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).date().isoformat()


class Gathered(msgspec.Struct):
    """It can be lost: the ledgers and the day files give it again."""

    sealed_through: str = ""
    read_to: dict[str, int] = {}
    open_runs: dict[str, RunSoFar] = {}
    waiting: dict[str, tuple[str, str]] = {}  # ended and not sealed: each run's leaf and day
    written_off: set[str] = set()  # a second end of one of these makes no second leaf

    @staticmethod
    def load(store: Store) -> "Gathered":
        with suppress(ValueError, msgspec.MsgspecError):
            return msgspec.json.decode(store.shelf("spool").read(STATE) or b"", type=Gathered)
        return Gathered()

    def save(self, store: Store) -> None:
        store.shelf("spool").write(STATE, msgspec.json.encode(self))

    def read(self, store: Store, lengths: dict[LedgerName, int]) -> None:
        """Take in each ledger up to that length."""
        strays: list[Row] = []  # a call may be in a ledger that is read before its run's
        for name, length in lengths.items():
            if (start := self.read_to.get(str(name), 0)) < length:
                with store.snapshot(name) as snapshot:
                    strays += (
                        row
                        for row in run_rows(snapshot, start, length)
                        if not self._take(row, name.namespace)
                    )
                self.read_to[str(name)] = length
        for row in strays:
            self._take(row, "")

    def drop_sealed(self, store: Store) -> None:
        """After a crash, day files may be ahead of this. They are never behind it, unless one was removed."""
        shelf, sealed = store.shelf("days"), days_on(store.shelf("days"))
        if lost := {self.sealed_through, *read_index(shelf)} - {"", *sealed}:
            raise InvalidInputError(
                f"days/{max(lost)}.json is missing; restore it, since a sealed day never changes"
            )
        for day in sealed:
            if day > self.sealed_through:
                for each in Day.parse(shelf.read(f"{day}.json") or b"").leaves:
                    self.waiting.pop(each.run_id, None)
                    self.open_runs.pop(each.run_id, None)
                self.sealed_through = day

    def _take(self, row: Row, namespace: str) -> bool:
        run, op = row["run"], row.get("op")
        try:
            if op == "run.start":
                if run not in self.waiting:
                    self.open_runs[run] = RunSoFar.opened_by(row, namespace)
            elif op == "run.end":
                if holds_its_leaf(row) and run not in self.written_off:
                    self.open_runs.pop(run, None)
                    self.waiting.setdefault(run, (row["leaf"], day_of(row["record"]["ended"])))
                    if row["record"]["status"] in ("killed", "abandoned"):
                        self.written_off.add(run)
            elif run in self.open_runs:
                self.open_runs[run].take(row)
            else:
                return run in self.waiting
        except (KeyError, TypeError, ValueError, OverflowError, OSError):
            pass  # not one of our rows
        return True
