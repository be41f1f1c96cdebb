"""What the layers above may ask of a store."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.checkpoint_records import CheckpointRecord
from arcaeon_instrument.ledger.entries import Entry, Place
from arcaeon_instrument.ledger.names import LedgerName


class WouldBlock(Exception):
    """An append would have to wait, and the caller cannot. Nothing was written."""


class Settled(NamedTuple):
    """A ledger whose first `length` bytes are whole rows that are on disk, with their content."""

    name: LedgerName
    store: str
    length: int


class Writer(Protocol):
    """Appends to one namespace. Threads may share it."""

    is_remote: bool  # every append waits for the network

    def append(self, entries: Sequence[Entry], *, wait: bool = True) -> int:
        """Write all of the entries or none, so that they outlive this process. Gives a mark for `sync`."""

    def sync(self, mark: int | None = None) -> None:
        """Return once that append, or every one so far, is on disk. Concurrent callers share the work."""

    def close(self) -> None:
        """Sync, and release what is open. A later append opens it again."""

    def settle(self) -> Settled:
        """Recover from any crash, and sync the rows of every writer."""

    def abandon(self, damaged: Settled) -> None:
        """Go on in a new generation, unless that has happened already."""

    def rotate(self, sign: Callable[[Settled], object]) -> Settled:
        """Close the generation, have it signed, and open the next. Gives the closed one."""


class CheckpointLog(Protocol):
    """A ledger's checkpoints, which nobody else adds to while this is held."""

    def newest(self) -> CheckpointRecord | None: ...

    def append(self, record: CheckpointRecord) -> None: ...


class Snapshot(Protocol):
    """A ledger as it was at one moment, however it grows afterwards."""

    @property
    def size(self) -> int: ...

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]: ...

    def lines_backward(self) -> Iterator[bytes]: ...


class Content(Protocol):
    """A namespace's envelopes."""

    def read(self, place: Place) -> bytes | None:
        """The bytes at that place, unchecked. None if nothing is left there."""

    def new_erasures(self) -> Iterator[Row]:
        """The namespace's `erased` rows, unchecked, that this has not given before."""


class StoredLine(NamedTuple):
    """A line of a day's content: an envelope, a blank, or a torn piece."""

    day: str
    offset: int
    line: bytes


class Query(NamedTuple):
    namespace: str | None = None
    subject: str | None = None  # a pseudonym
    run: str | None = None
    tool: str | None = None
    status: str | None = None
    principal: str | None = None
    since: str | None = None
    until: str | None = None
    ends_until: str | None = None  # the same bound for an end row, which comes later than its call's time


class FoundRow(NamedTuple):
    name: LedgerName
    line: int
    text: bytes
    is_sound: bool


class Index(Protocol):
    """Finds rows, through the table that `queries` describes."""

    def select(self, statement: tuple[str, list[Any]]) -> Iterator[list[tuple[str, ...]]]:
        """A page at a time."""

    def rows(self, column: Literal["id", "op"], values: Collection[str]) -> list[FoundRow]: ...

    def breaks(self) -> dict[LedgerName, str]:
        """Those that were met in making it."""


class Shelf(Protocol):
    """Small named files, each written whole or not at all."""

    def names(self) -> list[str]: ...

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, data: bytes) -> None: ...

    def remove(self, name: str) -> None: ...


ShelfName = Literal["days", "openings", "spool", "access", "hooks", "pauses", "policies", "erasures"]


class Parcel(NamedTuple):
    """Some of a trace's spans, masked, waiting for the rest."""

    trace: str
    due: float  # when the trace is to be looked at again
    is_rooted: bool
    held: int  # the bytes of content that is in no ledger yet
    notes: bytes


class Receipt(NamedTuple):
    """What the ledgers hold of a call or a run."""

    run: str | None
    name: str | None  # of the tool or the agent
    at: str
    digest: str | None  # of its start's envelope
    status: str | None  # None until it has ended


class Inbox(Protocol):
    """Whoever holds this is the only one taking spans in. Its changes last together, as it is released."""

    def add(self, parcels: Sequence[Parcel]) -> None: ...

    def rooted(self, traces: Collection[str]) -> set[str]: ...

    def take(self, traces: Collection[str]) -> list[Parcel]:
        """Give these traces' parcels, and remove them."""

    def due(self, now: float, most: int) -> list[str]: ...

    def traces(self, prefix: str, after: str, most: int) -> list[str]:
        """In order of name."""

    def held(self) -> int: ...

    def receipts(self, namespaces: Collection[str], ids: Collection[str]) -> dict[str, Receipt]:
        """For those of `ids` whose start is on disk."""


class RunOwners(Protocol):
    """Tells a run that was killed from one that is slow."""

    def own(self) -> tuple[str, int | None]:
        """This process's name, and any descriptor that keeps it alive in whoever inherits that."""

    def gone(self) -> set[str]: ...

    def forget(self, owners: set[str]) -> None: ...


class Identity(NamedTuple):
    store: str
    subject_key: str | None  # its fingerprint


class Copy(NamedTuple):
    """All that a store holds but its keys, caches and work in flight."""

    identity: Identity
    ledgers: list[LedgerName]
    shelved: Iterator[tuple[ShelfName, str, bytes]]
    checkpoints: Iterator[tuple[LedgerName, Iterable[bytes]]]
    rows: Iterator[tuple[LedgerName, Iterable[bytes]]]
    content: Iterator[tuple[str, StoredLine]]


class Store(Protocol):
    makes_keys: bool  # if not, only a host that is given a key has one
    address: str  # opens it again, and may hold a password

    def identity(self) -> Identity: ...

    def fill_from(self, copy: Copy) -> None:
        """Refuses unless this store is empty."""

    @property
    def location(self) -> str:
        """Names the store in messages. Two stores with one location are the same store."""

    def check_spelling(self, namespace: str) -> None:
        """Refuse a namespace that differs only in case from one that exists."""

    def check_keys(self) -> None:
        """Refuse a supplied key that cannot be used, before a call depends on it."""

    def writer(self, namespace: str) -> Writer: ...

    def ledgers(self) -> list[LedgerName]:
        """Every ledger that the store has, or is known to have had."""

    def unrecognised(self) -> list[str]:
        """Describe everything that lies among the store's records, but that no listing includes."""

    def index_fault(self, name: LedgerName) -> str | None: ...

    def newest_sizes(self, namespaces: Collection[str]) -> dict[LedgerName, int]: ...

    def newest(self, namespace: str) -> LedgerName | None: ...

    def snapshot(self, name: LedgerName) -> AbstractContextManager[Snapshot]: ...

    def checkpoints(self, name: LedgerName) -> AbstractContextManager[Snapshot]: ...

    def signing(self, name: LedgerName) -> AbstractContextManager[CheckpointLog]: ...

    def tree_cache(self, name: LedgerName, *, create: bool = False) -> Path:
        """A local file that may be absent, stale or false."""

    def remove_through(self, last: LedgerName, *, unsure_from: str | None) -> None:
        """Remove this generation and all before it, with their checkpoints and content.

        From the day `unsure_from`, later generations may have lost rows, so unbound content is kept.
        """

    def skip_past(self, lost: LedgerName) -> None:
        """Never use this generation or an earlier one again."""

    def is_unreplayed(self, name: LedgerName) -> bool:
        """Whether a power cut has left rows in a journal only, or with a hole. The next writer mends that."""

    def replayed_part(self, name: LedgerName) -> AbstractContextManager[Snapshot]:
        """The ledger, up to where such rows belong. A power cut can leave zeros in their place."""

    def require_original(self) -> None:
        """Refuse a copy that came without its private part. Writing would make it another store."""

    def content(self, namespace: str) -> AbstractContextManager[Content | None]:
        """None if this copy of the store came without its private part."""

    def content_days(self, namespace: str) -> list[str]: ...

    def stored_lines(self, namespace: str) -> Iterator[StoredLine]: ...

    def erase(self, namespace: str, places: Sequence[Place], days: Collection[str]) -> None: ...

    def erase_leftovers(self, marks: Collection[bytes]) -> None:
        """Clear what logs and spools may still hold of removed content, and fragments with these marks."""

    def index(self, names: list[LedgerName]) -> AbstractContextManager[Index]: ...

    def shelf(self, which: ShelfName) -> Shelf:
        """`days` can be published, `openings` goes with the ledgers, and the others are private."""

    def inbox(self) -> AbstractContextManager[Inbox]: ...

    def sealing(self) -> AbstractContextManager[None]: ...

    def owners(self) -> RunOwners: ...

    def subject_key(self) -> bytes | None: ...

    def signing_seed(self, *, create: bool = False) -> bytes | None: ...
