"""Removing whole generations, with their content."""

from pathlib import Path

from arcaeon_instrument.ledger import clock
from arcaeon_instrument.ledger.entries import place_of_envelope
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.ledger.walk import ChainWalk
from arcaeon_instrument.store import locks
from arcaeon_instrument.store.files import read_range, sync_file, sync_folder, write_all
from arcaeon_instrument.store.layout import Layout
from arcaeon_instrument.store.snapshots import snapshot_of

_BLANKS = bytes(byte if byte == ord("\n") else ord(" ") for byte in range(256))


def remove_through(layout: Layout, last: LedgerName) -> None:
    """Their content is all that comes before later generations', so this can run again after a crash."""
    names = [name for name in layout.listed() if name.namespace == last.namespace]
    with locks.locked(locks.lock_path(layout.ledger(last))):  # so that every envelope so far has its row
        today = clock.now()[:10]
        old_bytes = {path.stem: path.stat().st_size for path in layout.days(last.namespace)}
    still_bound = _first_offsets(layout, [name for name in names if name > last])
    for name in (name for name in names if name <= last):
        checkpoints = layout.checkpoints(name)
        lock = checkpoints.with_name(f"{checkpoints.name}.lock")
        for path in (layout.ledger(name), checkpoints, lock, layout.tree_cache(name)):
            path.unlink(missing_ok=True)
    sync_folder(layout.ledgers)
    for day, size in old_bytes.items():
        if day in still_bound or day >= today:
            _blank(layout.day(last.namespace, day), min(size, still_bound.get(day, size)))
        else:
            layout.day(last.namespace, day).unlink()


def _first_offsets(layout: Layout, names: list[LedgerName]) -> dict[str, int]:
    """For each day, where these ledgers' content begins."""
    first: dict[str, int] = {}
    for name in names:
        with snapshot_of(layout.ledger(name)) as snapshot:
            for place in filter(None, map(place_of_envelope, ChainWalk(snapshot.chunks, strict=True))):
                first[place.day] = min(place.offset, first.get(place.day, place.offset))
    return first


def _blank(path: Path, end: int) -> None:
    with path.open("r+b", buffering=0) as file:
        at = 0
        for chunk in read_range(file.fileno(), 0, end):
            file.seek(at)
            write_all(file.fileno(), chunk.translate(_BLANKS))
            at += len(chunk)
        sync_file(file.fileno())
