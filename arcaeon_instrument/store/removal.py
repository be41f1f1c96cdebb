"""Removing whole generations, with their content."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby

from arcaeon_instrument.ledger.entries import Place, place_of_envelope
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.ledger.walk import ChainWalk
from arcaeon_instrument.store import locks
from arcaeon_instrument.store.files import sync_file, sync_folder
from arcaeon_instrument.store.layout import Layout
from arcaeon_instrument.store.snapshots import snapshot_of


def remove_through(layout: Layout, last: LedgerName, today: str) -> None:
    """Ledgers go last, so that running this again after a crash finds whatever is left."""
    names = [name for name in layout.listed() if name.namespace == last.namespace]
    old = [name for name in names if name <= last]
    kept_from: dict[str, int] = {}  # for each day, where the content of later generations begins
    for place in _places(layout, (name for name in names if name > last)):
        kept_from[place.day] = min(place.offset, kept_from.get(place.day, place.offset))
    for day, places in groupby(_places(layout, old), key=lambda place: place.day):
        if day in kept_from or day >= today:
            # A damaged row may point anywhere, so nothing that a later generation binds is touched.
            limit = kept_from.get(day)
            _blank(layout, last, day, (p for p in places if limit is None or p.offset + p.length <= limit))
    for path in layout.days(last.namespace):
        if path.stem not in kept_from and path.stem < today:
            path.unlink()
    for name in old:
        checkpoints = layout.checkpoints(name)
        for path in (layout.tree_cache(name), checkpoints, checkpoints.with_name(f"{checkpoints.name}.lock")):
            path.unlink(missing_ok=True)
        layout.ledger(name).unlink(missing_ok=True)
    sync_folder(layout.ledgers)


def _places(layout: Layout, names: Iterable[LedgerName]) -> Iterator[Place]:
    for name in names:
        with suppress(FileNotFoundError), snapshot_of(layout.ledger(name)) as snapshot:
            yield from filter(None, map(place_of_envelope, ChainWalk(snapshot.chunks, strict=True)))


def _blank(layout: Layout, name: LedgerName, day: str, places: Iterable[Place]) -> None:
    with suppress(FileNotFoundError), layout.day(name.namespace, day).open("r+b") as file:
        with locks.locked(locks.lock_path(layout.ledger(name))):
            size = file.seek(0, 2)
        for place in places:
            if place.offset + place.length <= size:
                file.seek(place.offset)
                file.write(b" " * place.length)
        file.flush()
        sync_file(file.fileno())
