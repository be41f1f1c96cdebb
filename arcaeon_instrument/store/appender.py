"""Appending rows and their envelopes to one generation of a namespace."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from itertools import islice

from arcaeon_instrument.ledger import clock
from arcaeon_instrument.ledger.entries import Entry, encode_entries, place_of_envelope, tell_written
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.store import locks
from arcaeon_instrument.store.chainfile import Closed, NotUTF8, rows_backward
from arcaeon_instrument.store.checkpoint_file import newest_checkpoint
from arcaeon_instrument.store.content import DayFiles
from arcaeon_instrument.store.files import (
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    AppendFile,
    make_folder,
    read_at,
)
from arcaeon_instrument.store.generations import Damage, open_newest
from arcaeon_instrument.store.holes import first_holed_row
from arcaeon_instrument.store.journal import Journal, discard, replay
from arcaeon_instrument.store.layout import Layout
from arcaeon_instrument.store.protocol import Settled
from arcaeon_instrument.store.syncing import Syncer

_LOST_PER_ROW = 1000
_ROWS_SEARCHED_FOR_CONTENT = 1000


class Outdated(Exception):
    """The open files are no longer the ones to write to. Nothing was written."""

    def __init__(self, damage: Damage | None = None) -> None:
        self.damage = damage


class Appender:
    """Holds one ledger and one day's content open. One thread at a time may append."""

    def __init__(self, layout: Layout, namespace: str, damage: Damage | None) -> None:
        self._layout = layout
        self._name, self._identity, self._ledger = open_newest(layout, namespace, damage)
        self._successor = layout.ledger(self._name.next())
        self._content: AppendFile | None = None
        self._day = ""
        self._syncer = Syncer(self._sync_files, lambda: Journal(layout, self._name, self._day))
        self.sync = self._syncer.sync

    def append(self, entries: Sequence[Entry], wait: bool) -> None:
        ledger = self._ledger
        try:
            locks.acquire(ledger.lock_fd, ledger.file.path, wait=wait)
            ts, content = clock.now(), self._content
            # Looking a path up is dear. If the files were moved, an end belongs with its start anyway.
            if entries[0].row["op"] == "tool.end":
                size, content_size = (
                    ledger.file.size_if_kept(),
                    content and os.lseek(content.fd, 0, os.SEEK_END),
                )
            else:
                size, content_size = ledger.file.size_now(), content and content.size_if_kept()
            known_size, chain = ledger.tip
            if not (content and content_size == content.size and size == known_size == ledger.file.size):
                chain, content = self._catch_up(size, ts)
            if not ts.startswith(self._day):
                raise Outdated
            self._write(entries, content, chain, ts)
        finally:
            locks.release(ledger.lock_fd)

    def settle(self) -> Settled:
        """The caller syncs afterwards, with the lock released."""
        with locks.holding(self._ledger.lock_fd, self._ledger.file.path):
            ts = clock.now()
            self._catch_up(self._ledger.file.size_now(), ts)
            if not ts.startswith(self._day):
                raise Outdated  # other writers may be in a new day's file
            return self._settled()

    def end_generation(self, sign: Callable[[Settled], object]) -> Settled:
        """Under the lock throughout, so that the next generation can name this one's last checkpoint."""
        with locks.holding(self._ledger.lock_fd, self._ledger.file.path):
            ts = clock.now()
            chain, content = self._catch_up(self._ledger.file.size_now(), ts)
            self._write([Entry({"op": "ledger.close"})], content, chain, ts)
            self._ledger.tip = (0, "")  # so that this writer too reads the closing row before it appends
            self._syncer.interrupted()
            self._sync_files()
            sign(closed := self._settled())
            return closed

    def _settled(self) -> Settled:
        return Settled(self._name, self._identity.store, self._ledger.file.size)

    def finish(self) -> None:
        """Leave nothing that only the journal has."""
        self._syncer.finish()

    def _sync_files(self) -> None:
        """A power cut in between may keep a row and lose its envelope. The next writer says so."""
        self._ledger.file.start_sync()
        if self._content:
            self._content.sync()
        self._ledger.file.sync()

    def close(self) -> None:
        self._syncer.close()
        self._ledger.close()
        if self._content:
            self._content.close()

    def _catch_up(self, size: int | None, ts: str) -> tuple[str, AppendFile]:
        """Someone else has been at the files, or this is the first append. Check everything."""
        ledger, content, replayed_whole = self._ledger, self._content, True
        self._syncer.interrupted(is_alone=size == ledger.tip[0])
        if content is None and size is not None:
            replayed_whole, size = replay(self._layout, self._name), ledger.file.size_now()
        if size is None or size < ledger.tip[0] or not ledger.is_in_place() or self._successor.exists():
            raise Outdated(Damage(self._name, self._identity.store, ledger.tip[0]))
        try:
            if content is None and (holed := first_holed_row(self._layout, self._name)):
                ledger.set_aside_from(holed, size)
                size = ledger.file.size
            chain = ledger.chain_at(size)
        except NotUTF8:
            raise Outdated(Damage(self._name, self._identity.store)) from None
        except Closed:
            raise Outdated from None
        if content is None:
            chain, content = self._open_content(chain, ts)
            if not replayed_whole:
                self._write_off_journals(content, chain, ts)
            return ledger.tip[1], content
        content_size = content.size_now()
        if content_size is None or content_size < content.size:
            raise Outdated
        content.size = content_size
        _end_line(content)
        return chain, content

    def _write_off_journals(self, content: AppendFile, chain: str, ts: str) -> None:
        gap = {"op": "gap", "calls": None, "since": None, "until": ts, "reason": "journal_overwritten"}
        try:
            self._write([Entry(gap)], content, chain, ts)
            self._sync_files()
            discard(self._layout, self._name.namespace)
        except BaseException:
            self._content = None  # so that the next append starts from the replay again
            content.close()
            raise

    def _write(self, entries: Sequence[Entry], content: AppendFile, chain: str, ts: str) -> None:
        offset = content.size
        rows, envelopes, chain = encode_entries(
            entries,
            chain=chain,
            ts=ts,
            offset=offset,
            subject_key=self._identity.subject_key,
            store=self._identity.store,
        )
        before = self._ledger.file.size
        content.append(envelopes)
        try:
            self._ledger.append(rows, chain)
            self._syncer.appended(before, rows, offset, envelopes)
            for entry in entries:
                entry.is_stored = True
        except BaseException:
            self._syncer.interrupted()
            if (size := os.fstat(self._ledger.file.fd).st_size) == before:  # else a row binds the envelopes
                content.roll_back(offset)
            for entry in entries:
                entry.is_stored = size == before + len(rows)
            raise
        if len(entries) > 1 or entries[0].written:
            tell_written(entries, rows)

    def _open_content(self, chain: str, ts: str) -> tuple[str, AppendFile]:
        """Open the day's file, and first name any content that a crash took."""
        namespace, day = self._name.namespace, ts[:10]
        signed = newest_checkpoint(self._layout.checkpoints(self._name))
        unsigned = rows_backward(self._ledger.file.fd, self._ledger.file.size, signed.length if signed else 0)
        with closing(DayFiles(self._layout, namespace)) as files:
            lost = files.lost_in_a_crash(unsigned)
            files.sync_those_read()  # an idle writer may have left an earlier day unsynced
        path = self._layout.day(namespace, day)
        make_folder(path.parent, PRIVATE_FOLDER)
        content = AppendFile(path, create_mode=PRIVATE_FILE)
        try:
            if not content.size:
                self._layout.sync_way_to_content(namespace)
            bound = self._end_of_bound_content(day)
            gone = content.size < bound
            if lost or gone:
                batches = [lost[at : at + _LOST_PER_ROW] for at in range(0, len(lost) or 1, _LOST_PER_ROW)]
                reason = "content_lost" if lost else "content_missing"
                entries = [Entry({"op": "recovered", "reason": reason, "lost": batch}) for batch in batches]
                rows, _, chain = encode_entries(
                    entries, chain=chain, ts=ts, offset=0, subject_key=None, store=""
                )
                self._ledger.append(rows, chain)
            if gone:
                content.resize(bound)  # new envelopes must not land where older rows point
            _end_line(content)
        except BaseException:
            content.close()
            raise
        self._content, self._day = content, day
        return chain, content

    def _end_of_bound_content(self, day: str) -> int:
        """Where the day's last envelope ends, according to the rows of this generation or an earlier one."""
        for generation in range(self._name.generation, 0, -1):
            path = self._layout.ledger(LedgerName(self._name.namespace, generation))
            with suppress(OSError), path.open("rb") as file:
                rows = rows_backward(file.fileno(), os.fstat(file.fileno()).st_size)
                for place in map(place_of_envelope, islice(rows, _ROWS_SEARCHED_FOR_CONTENT)):
                    if place and place.day <= day:
                        end = place.offset + place.length
                        return end if place.day == day and not end >> 40 else 0
        return 0


def _end_line(content: AppendFile) -> None:
    """Keep a torn envelope from running into the next one."""
    if content.size and read_at(content.fd, content.size - 1, 1) != b"\n":
        content.append(b"\n")
