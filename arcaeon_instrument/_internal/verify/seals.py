"""Checking a store's day seals, and collecting what they say that each ledger held."""

from collections import defaultdict
from collections.abc import Iterable
from hashlib import sha256

import msgspec

from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.chain import VerifyResult
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.proof.day_files import (
    Day,
    Opening,
    day_after,
    days_on,
    ledgers_root,
    read_index,
)
from arcaeon_instrument._internal.proof.notes import Checkpoint, Origin
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument._internal.verify.results import DAYS, LedgerReport
from arcaeon_instrument._internal.verify.signatures import Claim
from arcaeon_instrument.errors import InvalidInputError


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
