"""A store's day seals: their own soundness, and what they say that each ledger held."""

from collections import defaultdict
from hashlib import sha256

import msgspec

from arcaeon_instrument.audit.evidence import Claim
from arcaeon_instrument.audit.report import LedgerReport
from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.ledger.verdict import VerifyResult
from arcaeon_instrument.proof.checkpoints import Checkpoint, Origin
from arcaeon_instrument.proof.days.day_file import Day, Opening, day_after, days_on, ledgers_root
from arcaeon_instrument.proof.days.index import read_index
from arcaeon_instrument.store.protocol import Store

DAYS = "days/"


class Seals:
    """Read before any row, so that the ledgers can only be ahead of them."""

    def __init__(self, store: Store, *, strict: bool) -> None:
        self.claims: dict[LedgerName, list[Claim]] = defaultdict(list)
        self.report: LedgerReport | None = None
        index = read_index(store.shelf("days"))  # first, since it is written last
        opened = days_on(store.shelf("openings"))
        sealed = days_on(store.shelf("days"))
        if not (index or sealed or opened[1:]):  # one day's openings are written just before its file
            return
        self.report = report = LedgerReport(DAYS, VerifyResult(ok=True))
        before, runs, unopened = None, 0, False
        for number, date in enumerate(sealed):
            try:
                day = Day.parse(data := store.shelf("days").read(f"{date}.json") or b"")
                runs += day.n_runs
                failed = [what for holds, what in day.checks() if not holds]
                in_order = day.date == date and (not number or day_after(sealed[number - 1]) == date)
                if not (in_order and day.prev_file and day.follows(before)):
                    failed.append("day file follows the one before")
                if date in index and index[date].sha256 != sha256(data).hexdigest():
                    failed.append("day file is the one that the index lists")
                before = data
                if (openings := store.shelf("openings").read(f"{date}.json")) is None:
                    unopened = True
                elif not self._open(day, openings):
                    failed.append("ledgers_root is that of the day's checkpoints")
                report.faults += (f"{date} fails a check: {what}" for what in failed)
            except (InvalidInputError, msgspec.MsgspecError, UnicodeError) as error:
                report.faults.append(f"{date}: {error}")
        report.faults += (
            f"{date} is in the index, but its file is missing" for date in sorted({*index} - {*sealed})
        )
        if unopened:
            report.leave_unchecked("openings_missing", strict=strict)
        if len(set(opened) - set(sealed)) > 1:
            report.leave_unchecked("days_missing", strict=strict)
        if sealed:
            report.notes.append(f"Sealed from {sealed[0]} through {sealed[-1]}. Runs: {runs:,}.")
            report.notes.append("Anchors are not checked here; `verify-anchor` does that.")

    def _open(self, day: Day, data: bytes) -> bool:
        openings = msgspec.json.decode(data, type=list[Opening])
        if ledgers_root(openings) != day.ledgers_root:
            return False
        for opening in openings:
            named, size, root = Checkpoint.parse(opening.checkpoint)
            if origin := Origin.parse(named):
                claims = self.claims[origin.ledger]
                if not claims or (claims[-1].size, claims[-1].root) != (size, root):  # else it was idle
                    claims.append(Claim(size, root, f"the seal of {day.date}"))
        return True
