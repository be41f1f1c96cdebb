"""What the layers above may ask of a store."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from arcaeon_instrument.ledger.entries import Entry, Place
from arcaeon_instrument.ledger.names import LedgerName


class WouldBlock(Exception):
    """An append would have to wait, and the caller cannot. Nothing was written."""


class Writer(Protocol):
    """Appends to one namespace. Threads may share it."""

    def append(self, entries: Sequence[Entry], *, wait: bool = True) -> int:
        """Write all of the entries or none, so that they outlive this process. Gives a mark for `sync`."""

    def sync(self, mark: int | None = None) -> None:
        """Return once that append, or every one so far, is on disk. Concurrent callers share the work."""

    def close(self) -> None:
        """Sync, and release what is open. A later append opens it again."""


class Snapshot(Protocol):
    """A ledger as it was at one moment, however it grows afterwards."""

    @property
    def size(self) -> int: ...

    def chunks(self) -> Iterator[bytes]: ...


class Content(Protocol):
    """A namespace's envelopes."""

    def read(self, place: Place) -> bytes | None:
        """The bytes at that place, unchecked. None if nothing is left there."""


class Store(Protocol):
    @property
    def location(self) -> str:
        """Names the store in messages. Two stores with one location are the same store."""

    def check_spelling(self, namespace: str) -> None:
        """Refuse a namespace that differs only in case from one that exists."""

    def writer(self, namespace: str) -> Writer: ...

    def ledgers(self) -> list[LedgerName]:
        """Every ledger that the store has, or is known to have had."""

    def snapshot(self, name: LedgerName) -> AbstractContextManager[Snapshot]: ...

    def content(self, namespace: str) -> AbstractContextManager[Content | None]:
        """None if this copy of the store came without its private part."""

    def subject_key(self) -> bytes | None: ...
