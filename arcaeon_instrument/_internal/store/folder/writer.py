"""Appending to a namespace in a folder.

`FolderWriter` is what threads share. It batches their appends and their syncs, and opens and closes files as
needed. An `Appender` holds the open files of one generation and one day. Other processes may write to the
same files, so for each append it takes the namespace's lock and checks that the files are as it left them.
"""

import errno
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import islice
from typing import TypeVar

from arcaeon_instrument._internal.forks import reset_after_fork
from arcaeon_instrument._internal.interrupts import suppress
from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.entries import Entry, encode_entries, place_of_envelope, tell_written
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.store import locks
from arcaeon_instrument._internal.store.batching import Batcher
from arcaeon_instrument._internal.store.files import (
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    AppendFile,
    make_folder,
    most_descriptors,
)
from arcaeon_instrument._internal.store.folder.content import DayFiles
from arcaeon_instrument._internal.store.folder.journal import Journal, Syncer
from arcaeon_instrument._internal.store.folder.keyring import KeyWriter, end_line
from arcaeon_instrument._internal.store.folder.layout import Layout
from arcaeon_instrument._internal.store.folder.recovery import (
    Damage,
    discard_journals,
    first_holed_row,
    open_newest,
    replay,
)
from arcaeon_instrument._internal.store.ledger_file import Closed, NotUTF8, rows_backward
from arcaeon_instrument._internal.store.protocol import Settled, WouldBlock
from arcaeon_instrument.errors import LedgerWriteError

MOST_OPEN_WRITERS = 48
_DESCRIPTORS_PER_WRITER = 5
_ATTEMPTS = 5

_LARGEST_BATCH = 32
_LOST_PER_ROW = 1000
_ROWS_SEARCHED_FOR_CONTENT = 1000


T = TypeVar("T")


_open_writers: dict["FolderWriter", None] = {}  # The one that was opened first comes first.


class FolderWriter:
    """The writer of one namespace. It counts its appends, and that count is the mark that `sync` takes."""

    is_remote = False

    def __init__(self, layout: Layout, namespace: str) -> None:
        self._layout = layout
        self._namespace = namespace
        self._appender: Appender | None = None
        # The batcher also keeps all other uses of the appender apart, except for syncs.
        self._batcher: Batcher[Sequence[Entry]] = Batcher(self._write, limit=_LARGEST_BATCH)
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        # A signal handler or a finalizer may record while its thread holds this lock, so it is re-entrant.
        self._sync_lock = threading.RLock()
        self._appended = self._synced = 0
        self._drop_files()

    def append(self, entries: Sequence[Entry], *, wait: bool = True) -> int:
        if wait:
            self._batcher.submit(entries)
        else:
            self._batcher.run_alone(self._write, [entries], False, wait=False)
        return self._appended

    def sync(self, mark: int | None = None) -> None:
        needed = self._appended if mark is None else mark
        if self._synced < needed:
            with self._sync_lock:
                if self._synced < needed:
                    self._sync_files()

    def settle(self) -> Settled:
        settled: Settled = self._batcher.run_alone(self._with_files, Appender.settle)
        self.sync()
        return settled

    def abandon(self, damaged: Settled) -> None:
        def reopen() -> None:
            self._close_files()
            self._with_files(Appender.settle, damage=Damage(damaged.name, damaged.store))

        self._batcher.run_alone(reopen)

    def rotate(self, sign: Callable[[Settled], object]) -> Settled:
        closed: Settled = self._batcher.run_alone(self._with_files, Appender.end_generation, (sign,))
        self.settle()
        return closed

    def close(self, *, wait: bool = True) -> None:
        """Close the files.

        They stay open if this thread is in an append, or if another is and `wait` is false.
        """
        with suppress(WouldBlock):
            self._batcher.run_alone(self._close_files, wait=wait)

    def _write(self, batch: Sequence[Sequence[Entry]], wait: bool = True) -> None:
        unwritten = [entry for entries in batch for entry in entries if not entry.is_stored]
        if unwritten:
            self._with_files(Appender.append, (unwritten, wait), wait)
        else:
            self._appended += 1  # An interrupted append wrote them, and may not have counted them for a sync.

    def _with_files(
        self,
        action: Callable[..., T],
        arguments: tuple[object, ...] = (),
        wait: bool = True,
        damage: Damage | None = None,
    ) -> T:
        """Call a method of the appender, and count that as an append.

        Open the files again if they are outdated.
        """
        for _ in range(_ATTEMPTS):
            try:
                result = action(self._appender or self._open(damage, wait), *arguments)
            except Outdated as outdated:
                if not wait:
                    raise WouldBlock from None
                damage = outdated.damage
                self._close_files()
            except OSError as error:
                if not (error.errno in (errno.EMFILE, errno.ENFILE) and _close_idle_writers(0)):
                    raise
            else:
                self._appended += 1
                return result
        raise LedgerWriteError(f"the files of {self._namespace!r} in {self._layout.root} keep changing")

    def _open(self, damage: Damage | None, wait: bool) -> "Appender":
        if not wait:
            raise WouldBlock
        _close_idle_writers(_most_open_writers() - 1)
        self._appender = Appender(self._layout, self._namespace, damage)
        _open_writers[self] = None
        return self._appender

    def _sync_files(self) -> None:
        appended = self._appended
        if self._appender:
            self._appender.sync()
        self._synced = appended

    def _close_files(self) -> None:
        with self._sync_lock:
            if self._synced < self._appended:
                self._sync_files()
            if self._appender:
                self._appender.finish()
            self._drop_files()

    def _drop_files(self) -> None:
        appender, self._appender = self._appender, None
        _open_writers.pop(self, None)
        if appender:
            appender.close()


def _most_open_writers() -> int:
    """Return how many writers may be open. They leave most descriptors to the application."""
    return max(2, min(MOST_OPEN_WRITERS, most_descriptors() // 4 // _DESCRIPTORS_PER_WRITER))


def _close_idle_writers(keep: int) -> bool:
    """Close the oldest idle writers until only `keep` are open. Return whether any was closed."""
    before = list(_open_writers)
    for writer in before:
        if len(_open_writers) <= keep:
            break
        with suppress(OSError):  # That writer stays open, and its own next sync reports the fault.
            writer.close(wait=False)
    return any(writer not in _open_writers for writer in before)


class Outdated(Exception):
    """The open files are no longer the ones to write to. Nothing was written."""

    def __init__(self, damage: Damage | None = None) -> None:
        self.damage = damage


class Appender:
    """Holds one ledger, and one day's content and keys, open. One thread at a time may append."""

    def __init__(self, layout: Layout, namespace: str, damage: Damage | None) -> None:
        self._layout = layout
        self._name, self._keys, self._ledger = open_newest(layout, namespace, damage)
        self._successor = layout.ledger(self._name.next())
        self._content: AppendFile | None = None
        self._day = ""
        self._data_keys = KeyWriter(layout, namespace)
        self._syncer = Syncer(self._sync_files, lambda: Journal(layout, self._name, self._day))
        self.sync = self._syncer.sync

    def append(self, entries: Sequence[Entry], wait: bool) -> None:
        ledger = self._ledger
        try:
            locks.acquire(ledger.lock_fd, ledger.file.path, wait=wait)
            ts, content = clock.now(), self._content
            # End rows skip the path lookup, which is slow. If the files were moved, an end belongs with its
            # start anyway.
            is_end = entries[0].row["op"] == "tool.end"
            if is_end:
                size = ledger.file.size_if_kept()
                content_size = content and os.lseek(content.fd, 0, os.SEEK_END)
            else:
                size = ledger.file.size_now()
                content_size = content and content.size_if_kept()
            known_size, chain = ledger.tip
            if not (content and content_size == content.size and size == known_size == ledger.file.size):
                chain, content = self._catch_up(size, ts)
            if not (ts.startswith(self._day) and self._data_keys.is_current(quickly=is_end)):
                raise Outdated
            self._data_keys.may_wait = wait
            self._write(entries, content, chain, ts)
        finally:
            ledger.unlock()

    def settle(self) -> Settled:
        """Recover if need be, and return where the ledger ends. The caller syncs once the lock is free."""
        with locks.holding(self._ledger.lock_fd, self._ledger.file.path):
            ts = clock.now()
            self._catch_up(self._ledger.file.size_now(), ts)
            if not ts.startswith(self._day):
                raise Outdated  # Other writers may have moved on to a new day's file.
            return self._settled()

    def end_generation(self, sign: Callable[[Settled], object]) -> Settled:
        """Write the closing row, and have it signed.

        The lock is held throughout, so that the next generation's first row can repeat this last checkpoint.
        """
        with locks.holding(self._ledger.lock_fd, self._ledger.file.path):
            ts = clock.now()
            chain, content = self._catch_up(self._ledger.file.size_now(), ts)
            self._write([Entry({"op": "ledger.close"})], content, chain, ts)
            # This makes the next append read the closing row, as any other writer's does.
            self._ledger.tip = (0, "")
            self._syncer.interrupted()
            self._sync_files()
            closed = self._settled()
            sign(closed)
            return closed

    def _settled(self) -> Settled:
        return Settled(self._name, self._keys.store, self._ledger.file.size)

    def finish(self) -> None:
        """Make sure that nothing is only in the journal."""
        self._syncer.finish()

    def _sync_files(self) -> None:
        """Sync both files. If a power cut in between loses an envelope, the next writer records that."""
        self._ledger.file.start_sync()
        if self._content:
            self._content.sync()
        self._ledger.file.sync()

    def close(self) -> None:
        self._syncer.close()
        self._ledger.close()
        self._data_keys.close()
        if self._content:
            self._content.close()

    def _catch_up(self, size: int | None, ts: str) -> tuple[str, AppendFile]:
        """Check and repair the files, before the first append or after someone else has changed them.

        Return the chain value to link from, and the day's content. Raise `Outdated` if other files are
        needed.
        """
        ledger, content = self._ledger, self._content
        replayed_whole = True
        self._syncer.interrupted(is_alone=size == ledger.tip[0])
        if content is None and size is not None:
            replayed_whole = replay(self._layout, self._name)
            size = ledger.file.size_now()
        if size is None or size < ledger.tip[0] or not ledger.is_in_place() or self._successor.exists():
            raise Outdated(Damage(self._name, self._keys.store, ledger.tip[0]))
        try:
            if content is None and (holed := first_holed_row(self._layout, self._name)):
                ledger.set_aside_from(holed, size)
                size = ledger.file.size
            chain = ledger.chain_at(size)
        except NotUTF8:
            raise Outdated(Damage(self._name, self._keys.store)) from None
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
        end_line(content)
        return chain, content

    def _write_off_journals(self, content: AppendFile, chain: str, ts: str) -> None:
        """Record a gap for the journaled calls that could not be put back, and remove the journals."""
        gap = {"op": "gap", "calls": None, "since": None, "until": ts, "reason": "journal_overwritten"}
        try:
            self._write([Entry(gap)], content, chain, ts)
            self._sync_files()
            discard_journals(self._layout, self._name.namespace)
        except BaseException:
            self._content = None  # The next append then starts from the replay again.
            content.close()
            raise

    def _write(self, entries: Sequence[Entry], content: AppendFile, chain: str, ts: str) -> None:
        """Append the envelopes and then the rows.

        After a failure, `is_stored` says whether the rows were written.
        """
        offset = content.size
        rows, envelopes, chain = encode_entries(
            entries,
            chain=chain,
            ts=ts,
            offset=offset,
            subject_key=self._keys.subject_key,
            store=self._keys.store,
            encrypter=self._data_keys.encrypter,
        )
        before = self._ledger.file.size
        content.append(envelopes)
        try:
            self._ledger.append(rows, chain)
            self._syncer.appended(before, rows, offset, envelopes)
            for entry in entries:
                entry.is_stored = True
            if len(entries) > 1 or entries[0].written:
                tell_written(entries, rows)
        except BaseException:
            self._syncer.interrupted()
            size = os.fstat(self._ledger.file.fd).st_size
            if size == before:  # Otherwise a row may bind the envelopes, so they have to stay.
                content.roll_back(offset)
            for entry in entries:
                entry.is_stored = size == before + len(rows)
            if entries[0].is_stored:
                tell_written(entries, rows)  # A run must count these rows. Hearing of one twice does no harm.
            raise

    def _open_content(self, chain: str, ts: str) -> tuple[str, AppendFile]:
        """Open the day's content. First record any envelopes that a crash or a deletion took."""
        namespace, day = self._name.namespace, ts[:10]
        signed = self._layout.newest_checkpoint(self._name)
        unsigned = rows_backward(self._ledger.file.fd, self._ledger.file.size, signed.length if signed else 0)
        with closing(DayFiles(self._layout, namespace)) as files:
            lost = files.lost_in_a_crash(unsigned)
            files.sync_those_read()  # An idle writer may have left an earlier day unsynced.
        path = self._layout.day(namespace, day)
        make_folder(path.parent, PRIVATE_FOLDER)
        content = AppendFile(path, create_mode=PRIVATE_FILE)
        try:
            if not content.size:
                self._layout.sync_way_to_content(namespace)
            bound = max(self._end_of_bound_content(day), self._layout.day_end(namespace, day))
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
                content.resize(bound)  # New envelopes must not land where older rows point.
            end_line(content)
        except BaseException:
            content.close()
            raise
        self._content, self._day = content, day
        return chain, content

    def _end_of_bound_content(self, day: str) -> int:
        """Return where the day's last envelope ends, according to this generation or an earlier one."""
        for generation in range(self._name.generation, 0, -1):
            path = self._layout.ledger(LedgerName(self._name.namespace, generation))
            with suppress(OSError), path.open("rb") as file:
                rows = rows_backward(file.fileno(), os.fstat(file.fileno()).st_size)
                for place in map(place_of_envelope, islice(rows, _ROWS_SEARCHED_FOR_CONTENT)):
                    if place and place.day <= day:
                        end = place.offset + place.length
                        is_plausible = end < 1 << 40
                        return end if place.day == day and is_plausible else 0
        return 0
