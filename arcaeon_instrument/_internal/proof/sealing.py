"""Sealing days: writing the file of each finished UTC day, once, and noting that in the ledgers.

A sealed day never changes, so a process with a wrong clock could do lasting harm here. No process can tell
that its own clock is wrong. `_days_to_seal` therefore limits how far one can run ahead, and goes on sealing
new runs if one has.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from hashlib import sha256

import msgspec

from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.entries import Entry
from arcaeon_instrument._internal.ledger.lines import row_in, split_lines
from arcaeon_instrument._internal.ledger.names import LedgerName, newest_of_each
from arcaeon_instrument._internal.ledger.runs import Ending, RunSoFar, holds_its_leaf, seconds
from arcaeon_instrument._internal.proof.day_files import (
    Day,
    Leaf,
    Opening,
    day_after,
    day_of,
    days_on,
    read_index,
)
from arcaeon_instrument._internal.proof.ledger_tree import with_tree
from arcaeon_instrument._internal.proof.notes import Checkpoint
from arcaeon_instrument._internal.proof.signing import CheckpointSigner, has_unsigned_rows, newest_record
from arcaeon_instrument._internal.store.protocol import Snapshot, Store
from arcaeon_instrument._internal.store.queries import first_row, run_rows
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError, StoreUnavailableError

# More empty days than this, with no activity after them, look like a clock that has jumped forward.
MOST_EMPTY_DAYS = 7
# A store's first day file is for at most this many days before its last activity. Without the limit, one
# process whose clock said 1970 would cause some 20,000 empty day files.
_LONGEST_FIRST_STRETCH_DAYS = 1000
_STATE_FILE = "seal.json"

logger = logging.getLogger("arcaeon_instrument")


@dataclass
class Sealed:
    """What one call of `seal` did."""

    days: list[Day] = field(default_factory=list)
    written_off: dict[str, str] = field(default_factory=dict)  # This has the new status of each such run.
    still_open: list[RunSoFar] = field(default_factory=list)


def seal(store: Store, abandon: Collection[str] = ()) -> Sealed:
    """Seals every day that is due. `abandon` names open runs to write off even if their owner is alive."""
    store.require_original()
    with store.sealing():
        # 1. Read the date first, so that every row of an earlier day is among those signed in step 3.
        today = clock.now()[:10]
        state, result = _State.load(store), Sealed()
        # 2. Find the dead processes before reading rows, so that the rows hold every end that they wrote.
        dead_owners = store.owners().gone()
        # 3. Sign the new rows, and read the runs in them.
        checkpoints, unread = _read_new_rows(store, state)
        # 4. End the runs that will never end by themselves.
        if unknown := set(abandon) - set(state.open_runs):
            raise InvalidInputError(
                f"no open run has the id {unknown.pop()}; `seal` lists those that are open"
            )
        for run in state.open_runs.values():
            # If a namespace could not be read, the run's end may be among the unread rows.
            if run.owner in dead_owners and run.namespace not in unread:
                result.written_off[run.run] = "killed"
            elif run.run in abandon:
                result.written_off[run.run] = "abandoned"
        if result.written_off:
            _write_off(store, state, result.written_off)
            checkpoints, _ = _read_new_rows(store, state)
        # 5. Write the day files.
        result.days = _write_days(store, state, _days_to_seal(store, state, today), today, checkpoints)
        state.save(store)
        # 6. Note the newest day in the ledgers, so that removing the day files does not go unnoticed.
        if _note_in_ledgers(store, state, today, skip=unread):
            state.save(store)
        store.owners().forget(dead_owners - {run.owner for run in state.open_runs.values()})
        result.still_open = list(state.open_runs.values())
        return result


def first_open_day(store: Store) -> str | None:
    """Returns the first day that is not sealed, or None for a store with no ledger."""
    if sealed := days_on(store.key_values("days")):
        return day_after(sealed[-1])
    opened = []
    for name in store.ledgers():
        with suppress(OSError), store.snapshot(name) as snapshot:
            opened += _days_of([first_row(snapshot)])
    return min(opened, default=None)


class _State(msgspec.Struct):
    """What the sealer remembers, so that it reads each row once.

    It may be lost, because the ledgers and the day files give it again.
    """

    sealed_through: str = ""
    read_to: dict[str, int] = {}  # This has the bytes read of each ledger.
    open_runs: dict[str, RunSoFar] = {}
    waiting: dict[str, tuple[str, str]] = {}  # This has the leaf and day of each run that is to be sealed.
    written_off: set[str] = set()  # A second end of one of these runs makes no second leaf.
    active_days: set[str] = set()  # These days have rows, and are still to be sealed.
    noted: dict[str, str] = {}  # This has the date in each namespace's newest `sealed` row.

    @staticmethod
    def load(store: Store) -> "_State":
        with suppress(ValueError, msgspec.MsgspecError):
            return msgspec.json.decode(store.key_values("spool").read(_STATE_FILE) or b"", type=_State)
        return _State()

    def save(self, store: Store) -> None:
        store.key_values("spool").write(_STATE_FILE, msgspec.json.encode(self))

    def read(self, store: Store, lengths: dict[LedgerName, int]) -> None:
        """Takes in the rows of each ledger that it has not read yet, up to that length."""
        too_early: list[Row] = []  # A call may be in a ledger that is read before the ledger of its run.
        for name, length in lengths.items():
            start = self.read_to.get(str(name), 0)
            if start >= length:
                continue
            with store.snapshot(name) as snapshot:
                for row in run_rows(snapshot, start, length):
                    if not self._take(row, name.namespace):
                        too_early.append(row)
                first_lines = next(split_lines(snapshot.chunks(start, length)), [])
                self.active_days.update(_days_of(map(row_in, first_lines[:2])))
                self.active_days.update(_days_of([_last_activity(snapshot)]))
            self.read_to[str(name)] = length
        for row in too_early:
            self._take(row, "")

    def drop_sealed(self, store: Store) -> None:
        """Forgets the runs that are in a day file, which after a crash may be newer than this state."""
        days = store.key_values("days")
        sealed = days_on(days)
        if lost := {self.sealed_through, *read_index(days)} - {"", *sealed}:
            raise InvalidInputError(
                f"days/{max(lost)}.json is missing; restore it, since a sealed day never changes"
            )
        for day in sealed:
            if day > self.sealed_through:
                for each in Day.parse(days.read(f"{day}.json") or b"").leaves:
                    self.waiting.pop(each.run_id, None)
                    self.open_runs.pop(each.run_id, None)
                self.sealed_through = day

    def _take(self, row: Row, namespace: str) -> bool:
        """Returns False for a row of a run whose start has not been read."""
        run, op = row["run"], row.get("op")
        # A row that lacks our fields was appended by something else, and belongs to no run of ours.
        with suppress(KeyError, TypeError, ValueError, OverflowError, OSError):
            if op == "run.start":
                if run not in self.waiting and isinstance(row.get("owner"), str | None):
                    self.open_runs.setdefault(run, RunSoFar.opened_by(row, namespace))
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
        return True


def _days_of(rows: Iterable[Row | None]) -> list[str]:
    """Returns the days on which these rows were written. The sealer's own rows are not activity."""
    days = []
    for row in rows:
        if row and row.get("op") != "sealed":
            with suppress(KeyError, TypeError, ValueError, OverflowError, OSError):
                days.append(day_of(seconds(row["ts"])))
    return days


def _last_activity(snapshot: Snapshot) -> Row | None:
    rows = filter(None, map(row_in, snapshot.lines_backward()))
    return next((row for row in rows if row.get("op") not in ("sealed", "key")), None)


def _read_new_rows(store: Store, state: _State) -> tuple[list[Checkpoint], set[str]]:
    """Returns every ledger's checkpoint, and the namespaces that could not be read.

    Only signed rows are sealed, so each namespace is signed first.
    """
    checkpoints, lengths, unread = [], {}, set()
    for name in newest_of_each(store.ledgers()):
        if has_unsigned_rows(store, name):
            try:
                with closing(store.writer(name.namespace)) as writer:
                    CheckpointSigner(store, writer).checkpoint()
            except StoreUnavailableError as error:  # One tenant who holds a lock must not stop all sealing.
                unread.add(name.namespace)
                logger.warning("The newest rows of %s could not be signed: %s", name, error)
    for name in store.ledgers():
        try:
            if record := newest_record(store, name):
                signed = Checkpoint.in_note(record.checkpoint)
                checkpoints.append(signed)
                if state.read_to.get(str(name)) != record.length:
                    lengths[name] = with_tree(store, name, signed, lambda tree: tree.length)
        except (ArcaeonError, FileNotFoundError) as error:
            unread.add(name.namespace)
            logger.warning("The newest runs in %s cannot be sealed: %s", name, error)
    state.read(store, lengths)
    state.drop_sealed(store)
    return checkpoints, unread


def _write_off(store: Store, state: _State, statuses: dict[str, str]) -> None:
    """Ends each run at the time of its last row. What it used after that row is unknown."""
    for run_id, status in statuses.items():
        run = state.open_runs[run_id]
        run.usage.add(None, None)
        with closing(store.writer(run.namespace)) as writer:
            CheckpointSigner(store, writer).require_key()
            fields = run.end_fields(writer.settle().store, Ending(status, run.last_seen))
            writer.append([Entry({"op": "run.end", "run": run_id, **fields})])


def _days_to_seal(store: Store, state: _State, today: str) -> list[str]:
    first, yesterday = first_open_day(store), day_after(today, -1)
    if first is None:
        return []
    active = {day for day in (*state.active_days, *(day for _, day in state.waiting.values())) if day < today}
    if not state.sealed_through:
        # The ledgers' first rows may have come from a wrong clock, so the days with rows decide too.
        newest = today if today in state.active_days else max(active, default=today)
        earliest = day_after(newest, -_LONGEST_FIRST_STRETCH_DAYS)
        first = min(day for day in (first, today, *active) if day >= earliest)
    if first > today:
        # Days that have not come yet are sealed already, so some clock was wrong. New runs go into the next
        # open day, marked as late. That happens only every second day, so that the calendar catches up.
        return [first] if min(active, default=today) < yesterday else []

    last_active = max(active, default=day_after(first, -1))
    last = yesterday
    if yesterday > day_after(max(last_active, day_after(first, -1)), MOST_EMPTY_DAYS):
        # This clock may be far ahead. The empty days are sealed later, together with the next active one.
        last = last_active
    days = []
    while first <= last:
        days.append(first)
        first = day_after(first)
    return days


def _write_days(
    store: Store, state: _State, days: list[str], today: str, checkpoints: list[Checkpoint]
) -> list[Day]:
    if not days:
        return []
    files = store.key_values("days")
    previous_file = files.read(f"{state.sealed_through}.json") if state.sealed_through else None
    leaves = defaultdict(list)
    for run, (leaf, ended) in state.waiting.items():
        leaves[max(ended, days[0])].append(Leaf(run, leaf, late=ended < days[0]))
    sealed = []
    for date in days:
        openings = [Opening(os.urandom(16).hex(), str(checkpoint)) for checkpoint in checkpoints]
        store.key_values("openings").write(f"{date}.json", msgspec.json.encode(openings) + b"\n")
        day = Day.sealing(date, leaves[date], previous_file, openings)
        previous_file = day.encoded()
        files.write(f"{date}.json", previous_file)
        for each in day.leaves:
            del state.waiting[each.run_id]
        state.sealed_through = date
        sealed.append(day)
    state.active_days = {day for day in state.active_days if day >= today}
    return sealed


def _note_in_ledgers(store: Store, state: _State, today: str, skip: Collection[str]) -> bool:
    """Appends and signs a `sealed` row in each ledger that has been active since its last one.

    An idle ledger gets none, so it does not grow. Returns whether any row was written.
    """
    date, has_written = state.sealed_through, False
    if not date:
        return False
    digest = sha256(store.key_values("days").read(f"{date}.json") or b"").hexdigest()
    for name in newest_of_each(store.ledgers()):
        noted = state.noted.get(name.namespace, "")
        if noted >= date or name.namespace in skip:
            continue
        try:
            with store.snapshot(name) as snapshot:
                last_active = max(_days_of([_last_activity(snapshot)]), default="")
            # A row that a wrong clock dated in the future must not count as new activity day after day.
            if last_active <= noted or (noted and last_active > today):
                continue
            with closing(store.writer(name.namespace)) as writer:
                notary = CheckpointSigner(store, writer)
                notary.require_key()
                writer.append([Entry({"op": "sealed", "date": date, "sha256": digest})])
                notary.checkpoint()
        except (ArcaeonError, OSError) as error:
            logger.warning("The seal of %s could not be noted in %s: %s", date, name, error)
            continue
        state.noted[name.namespace] = date
        has_written = True
    return has_written
