"""A namespace's content, which is one file of envelopes for each day: reading it, erasing it, and retiring
it.

Rows find their envelopes by offset, so nothing here moves an envelope. One that has to go is overwritten with
spaces, or removed with its whole day.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

from arcaeon_instrument._internal.ledger.canonical import MAX_ROW_BYTES, Row
from arcaeon_instrument._internal.ledger.entries import Place, place_of_envelope
from arcaeon_instrument._internal.ledger.lines import split_lines
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.store.files import (
    is_file,
    names_in,
    read_range,
    sync_file,
    sync_folder,
    write_all,
)
from arcaeon_instrument._internal.store.folder.layout import Layout
from arcaeon_instrument._internal.store.folder.recovery import discard_journals, replay
from arcaeon_instrument._internal.store.ledger_file import snapshot_of
from arcaeon_instrument._internal.store.protocol import StoredLine
from arcaeon_instrument._internal.store.queries import end_of_whole_rows, rows_with
from arcaeon_instrument._internal.store.rules import retired_content

_INTACT_IN_A_ROW = 32  # The search for lost envelopes stops after this many consecutive intact ones.
_MOST_GENERATIONS = 10_000
_READ_AHEAD_BYTES = 1 << 15

_BLANKS = bytes(byte if byte == ord("\n") else ord(" ") for byte in range(256))


class DayFiles:
    """Reads a namespace's envelopes. It keeps one file open, because rows come a day at a time."""

    def __init__(self, layout: Layout, namespace: str) -> None:
        self._layout = layout
        self._namespace = namespace
        self._day = ""
        self._file: BinaryIO | None = None
        self._read: set[Path] = set()
        self._searched_to: dict[LedgerName, int] = {}

    def read(self, place: Place) -> bytes | None:
        day, offset, length, _ = place
        file = self._file if day == self._day else self._open(day)
        if file is None or length > MAX_ROW_BYTES or offset >> 48:
            return None
        file.seek(offset)
        found = file.read(length)
        # A power cut leaves a file short, or with zeros where blocks were never written.
        return found if len(found) == length and 0 not in found else None

    def new_erasures(self) -> Iterator[Row]:
        newest = self._layout.newest(self._namespace)
        for generation in range(newest.generation if newest else 0, 0, -1)[:_MOST_GENERATIONS]:
            name = LedgerName(self._namespace, generation)
            with suppress(FileNotFoundError), snapshot_of(self._layout.ledger(name)) as snapshot:
                start = self._searched_to.get(name, 0)
                self._searched_to[name] = end_of_whole_rows(snapshot)
                marked = rows_with(b'"op": "erased"', snapshot, start, self._searched_to[name])
                yield from (row for row in marked if row.get("op") == "erased")

    def lost_in_a_crash(self, rows_backward: Iterable[Row]) -> list[str]:
        """Return the digests of the newest envelopes whose rows reached the disk without them."""
        lost: list[str] = []
        intact = 0
        for row in rows_backward:
            if intact == _INTACT_IN_A_ROW or (row.get("op") == "recovered" and "lost" in row):
                break
            if place := place_of_envelope(row):
                if self._open(place.day) is None:
                    break  # A day's file is durable before any row names it, so no crash removed this one.
                if self.read(place) is None:
                    lost.append(place.digest)
                    intact = 0
                else:
                    intact += 1
        return lost[::-1]

    def sync_those_read(self) -> None:
        for path in self._read:
            with suppress(FileNotFoundError), path.open("r+b") as file:
                sync_file(file.fileno())

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._day, self._file = "", None

    def _open(self, day: str) -> BinaryIO | None:
        if day != self._day:
            self.close()
            path = self._layout.day(self._namespace, day)
            self._file = path.open("rb", _READ_AHEAD_BYTES) if is_file(path) else None
            self._day = day
            self._read.add(path)
        return self._file


def stored_lines(layout: Layout, namespace: str, days: Collection[str] | None) -> Iterator[StoredLine]:
    """Yield every line of a namespace's content, with its place."""
    # The sizes are read under the lock, because a write that is under way may be rolled back and its place
    # reused.
    with layout.writing(namespace):
        paths = [path for path in layout.days(namespace) if days is None or path.stem in days]
        sizes = {path: path.stat().st_size for path in paths}
    for path, size in sizes.items():
        with suppress(FileNotFoundError), path.open("r+b") as file:
            sync_file(file.fileno())  # Otherwise a power cut could give these places to other content.
            day, offset = path.stem, 0
            for lines in split_lines(read_range(file.fileno(), 0, size)):
                for line in lines:
                    yield StoredLine(day, offset, line)
                    offset += len(line) + 1


def erase(layout: Layout, namespace: str, places: Sequence[Place], days: Collection[str]) -> None:
    """Overwrite these envelopes, and remove these days. The journals go first, because they hold copies."""
    if newest := layout.newest(namespace):
        with layout.writing(namespace):
            replay(layout, newest)
            discard_journals(layout, namespace)
    for day, of_day in groupby(places, lambda place: place.day):
        with suppress(FileNotFoundError), layout.day(namespace, day).open("r+b", buffering=0) as file:
            size = file.seek(0, 2)
            for place in of_day:
                file.seek(place.offset)
                write_all(file.fileno(), b" " * min(place.length, size - place.offset))
            sync_file(file.fileno())
    for day in days:
        layout.keep_day_end(namespace, day)
        layout.day(namespace, day).unlink(missing_ok=True)
    if days:
        sync_folder(layout.content / namespace)


def erase_journals(layout: Layout) -> None:
    """Replay and remove every journal. A torn one may hold content that is in no day's file."""
    for namespace in layout.journaled():
        if newest := layout.newest(namespace):
            with layout.writing(namespace):
                if replay(layout, newest):
                    discard_journals(layout, namespace)


def erase_fragments(layout: Layout, marks: Collection[bytes]) -> None:
    """Remove the torn pieces that contain one of `marks`.

    Our own rows hold no content, but another program may have written to the ledger.
    """
    for name in names_in(layout.torn):
        fragment = (layout.torn / name).read_bytes()
        if any(mark in fragment for mark in marks):
            (layout.torn / name).unlink()
            sync_folder(layout.torn)


def remove_through(layout: Layout, last: LedgerName, unsure_from: str | None) -> None:
    """Remove the generations up to `last`, with their content. After a crash, this can be run again."""
    names = [name for name in layout.listed() if name.namespace == last.namespace]
    with layout.writing(last.namespace):  # Under this lock, every envelope so far has its row.
        replay(layout, layout.newest(last.namespace) or last)
        discard_journals(layout, last.namespace)
        sizes = {path.stem: path.stat().st_size for path in layout.days(last.namespace)}
    blank_to, days = retired_content(
        lambda name: snapshot_of(layout.ledger(name)), names, last, sizes, unsure_from
    )
    old = [name for name in names if name <= last]
    for name in old:
        checkpoints = layout.checkpoints(name)
        lock = checkpoints.with_name(f"{checkpoints.name}.lock")
        for path in (layout.ledger(name), checkpoints, lock, layout.tree_cache(name)):
            path.unlink(missing_ok=True)
    sync_folder(layout.ledgers)
    for day, end in blank_to.items():
        _blank(layout.day(last.namespace, day), end)
    for day in days:
        layout.day(last.namespace, day).unlink()


def _blank(path: Path, end: int) -> None:
    """Overwrite a file with spaces up to `end`, and keep its line ends."""
    with path.open("r+b", buffering=0) as file:
        at = 0
        for chunk in read_range(file.fileno(), 0, end):
            file.seek(at)
            write_all(file.fileno(), chunk.translate(_BLANKS))
            at += len(chunk)
        sync_file(file.fileno())
