"""Closing each finished UTC day. Whoever holds the sealing lock does it, and it is done once."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import dataclass, field

import msgspec

from arcaeon_instrument.errors import ArcaeonError, InvalidInputError
from arcaeon_instrument.ledger import clock
from arcaeon_instrument.ledger.entries import Entry
from arcaeon_instrument.ledger.names import newest_of_each
from arcaeon_instrument.ledger.runs import Ending, RunSoFar, seconds
from arcaeon_instrument.proof.checkpoints import Checkpoint
from arcaeon_instrument.proof.days.day_file import Day, Leaf, Opening, day_after, days_on
from arcaeon_instrument.proof.days.gathering import Gathered, day_of
from arcaeon_instrument.proof.ledger_tree import with_tree
from arcaeon_instrument.proof.notary import Notary, has_unsigned_rows, newest_record
from arcaeon_instrument.store.protocol import Store
from arcaeon_instrument.store.snapshots import first_row

logger = logging.getLogger("arcaeon_instrument")


@dataclass
class Sealed:
    days: list[Day] = field(default_factory=list)
    written_off: dict[str, str] = field(default_factory=dict)  # each run's new status
    still_open: list[RunSoFar] = field(default_factory=list)


def first_open_day(store: Store) -> str | None:
    if sealed := days_on(store.shelf("days")):
        return day_after(sealed[-1])
    opened = []
    for name in store.ledgers():
        with suppress(OSError, KeyError, TypeError, ValueError), store.snapshot(name) as snapshot:
            opened.append(day_of(seconds((first_row(snapshot) or {})["ts"])))
    return min(opened, default=None)


def seal(store: Store, abandon: Collection[str] = ()) -> Sealed:
    store.require_original()
    with store.sealing():
        today = clock.now()[:10]  # first: every row of an earlier day is then about to be signed
        gathered, result = Gathered.load(store), Sealed()
        gone = store.owners().gone()  # before the rows, which then hold every end that they wrote
        checkpoints, unread = _gather(store, gathered)
        if unknown := set(abandon) - set(gathered.open_runs):
            raise InvalidInputError(
                f"no open run has the id {unknown.pop()}; `seal` lists those that are open"
            )
        for run in gathered.open_runs.values():
            if run.owner in gone and run.namespace not in unread:  # else its end may be among the unread rows
                result.written_off[run.run] = "killed"
            elif run.run in abandon:
                result.written_off[run.run] = "abandoned"
        if result.written_off:
            _write_off(store, gathered, result.written_off)
            checkpoints, _ = _gather(store, gathered)
        if (first := first_open_day(store)) and first < today:
            result.days = _seal_days(store, gathered, first, today, checkpoints)
        gathered.save(store)
        store.owners().forget(gone - {run.owner for run in gathered.open_runs.values()})
        result.still_open = list(gathered.open_runs.values())
        return result


def _gather(store: Store, gathered: Gathered) -> tuple[list[Checkpoint], set[str]]:
    """Only signed rows are sealed, so each namespace is signed first. Also gives those with unread rows."""
    for name in newest_of_each(store.ledgers()):
        if has_unsigned_rows(store, name):
            with closing(store.writer(name.namespace)) as writer:
                Notary(store, writer).checkpoint()
    checkpoints, lengths, unread = [], {}, set()
    for name in store.ledgers():
        try:
            if record := newest_record(store, name):
                checkpoints.append(signed := Checkpoint.in_note(record.checkpoint))
                if gathered.read_to.get(str(name)) != record.length:
                    lengths[name] = with_tree(store, name, signed, lambda tree: tree.length)
        except (ArcaeonError, FileNotFoundError) as error:
            unread.add(name.namespace)
            logger.warning("Runs in %s that are not sealed yet cannot be: %s", name, error)
    gathered.read(store, lengths)
    gathered.drop_sealed(store)
    return checkpoints, unread


def _write_off(store: Store, gathered: Gathered, statuses: dict[str, str]) -> None:
    """Such a run ends when it was last heard of. What it used after its last row is unknown."""
    for run_id, status in statuses.items():
        run = gathered.open_runs[run_id]
        run.usage.add(None, None)
        with closing(store.writer(run.namespace)) as writer:
            Notary(store, writer).require_key()
            fields = run.end_fields(writer.settle().store, Ending(status, run.last_seen))
            writer.append([Entry({"op": "run.end", "run": run_id, **fields})])


def _seal_days(
    store: Store, gathered: Gathered, day: str, today: str, checkpoints: list[Checkpoint]
) -> list[Day]:
    shelf, sealed = store.shelf("days"), []
    before = shelf.read(f"{gathered.sealed_through}.json") if gathered.sealed_through else None
    by_day = defaultdict(list)
    for run, (leaf, ended) in gathered.waiting.items():
        by_day[max(ended, day)].append(Leaf(run, leaf, late=ended < day))
    while day < today:
        openings = [Opening(os.urandom(16).hex(), str(checkpoint)) for checkpoint in checkpoints]
        store.shelf("openings").write(f"{day}.json", msgspec.json.encode(openings) + b"\n")
        sealed.append(Day.sealing(day, by_day[day], before, openings))
        shelf.write(f"{day}.json", before := sealed[-1].encoded())
        for each in by_day[day]:
            del gathered.waiting[each.run_id]
        gathered.sealed_through, day = day, day_after(day)
    return sealed
