"""What the layers above may ask of a store.

A store has six small roles, which are at the end of this module. Code should ask for the narrowest role that
it needs. `StoreReader` is all that verification needs, so a read-only archive can implement it alone.
`Store` is all six together, as `open_store` returns them. The objects that the roles hand out come first.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.encryption import ContentKey, WrappedKey
from arcaeon_instrument._internal.ledger.entries import Entry, Place
from arcaeon_instrument._internal.ledger.lines import CheckpointRecord
from arcaeon_instrument._internal.ledger.names import LedgerName


class WouldBlock(Exception):
    """An append would have to wait, and the caller cannot. Nothing was written."""


class Overtaken(Exception):
    """Another signer has added a checkpoint since this one read them. Nothing was written."""


class Identity(NamedTuple):
    """What tells one store from another."""

    store: str
    subject_key: str | None  # This is the key's fingerprint, and never the key.


class Snapshot(Protocol):
    """A file of lines as it was at one moment, however it grows afterwards."""

    @property
    def size(self) -> int: ...

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """Yield the bytes from `start` to `end`. A chunk may end in the middle of a line."""

    def lines_backward(self) -> Iterator[bytes]:
        """Yield whatever follows the last LF, which is usually empty, and then each line from the last."""


class Content(Protocol):
    """The envelopes of one namespace."""

    def read(self, place: Place) -> bytes | None:
        """Return the line at that place, not decrypted and not checked, or None if nothing is left there."""

    def new_erasures(self) -> Iterator[Row]:
        """Yield the namespace's `erased` rows that have not been yielded before. They are not checked."""


class KeyringReader(Protocol):
    """The wrapped data keys, by namespace and day. Reading them needs no secret."""

    def public_keys(self) -> list[str]:
        """Return the public content key, and then any older ones that a rotation has yet to replace.

        The list is empty if the store does not encrypt.
        """

    def namespaces(self) -> list[str]: ...

    def days(self, namespace: str) -> list[str]: ...

    def keys(self, namespace: str, day: str) -> list[WrappedKey]: ...

    def find(self, namespace: str, day: str, key_id: str) -> WrappedKey | None:
        """Return one key, in order to unwrap it. Its `subjects` may be left out."""


class Keyring(KeyringReader, Protocol):
    """A keyring that can be changed. Each change is durable, and can be repeated."""

    @property
    def private_key_file(self) -> Path | None:
        """The place of the private content key in a store that can keep one. The file may be absent."""

    def set_public_keys(self, public_keys: Sequence[str], *, replacing: Sequence[str] = ()) -> None:
        """Return once no writer can add a data key that is wrapped to any but the first of these.

        Refuse unless the store has exactly the keys `replacing`.
        """

    def give_up_private_key(self) -> None:
        """Remove the store's own private key, and never make another."""

    def add(self, namespace: str, day: str, keys: Sequence[WrappedKey]) -> None:
        """Store the keys of an archive's copies. Refuse them unless they are wrapped to the current key."""

    def close(self, namespace: str, day: str, ids: Collection[str]) -> None:
        """Return once no writer can store another envelope under these keys."""

    def destroy(self, namespace: str, day: str, ids: Collection[str] | None) -> None:
        """Remove these keys, or all keys of the day."""

    def update(self, namespace: str, day: str, keys: Sequence[WrappedKey]) -> None:
        """Replace the wrapped form of these keys. A key that has been destroyed stays destroyed."""


class Settled(NamedTuple):
    """A ledger whose first `length` bytes are whole rows that are on disk, together with their content."""

    name: LedgerName
    store: str
    length: int


class Writer(Protocol):
    """Appends to one namespace. Threads may share it."""

    is_remote: bool  # If this is true, every append waits for the network.

    def append(self, entries: Sequence[Entry], *, wait: bool = True) -> int:
        """Write all of the entries or none, so that they outlive this process. Return a mark for `sync`.

        An entry that has been stored already is skipped. Without `wait`, raise `WouldBlock` rather than wait.
        """

    def sync(self, mark: int | None = None) -> None:
        """Return once that append, or every append so far, is on disk. Concurrent callers share the work."""

    def close(self) -> None:
        """Sync, and release everything that is open. A later append opens it again."""

    def settle(self) -> Settled:
        """Recover from any crash, sync the rows of every writer, and return where the ledger ends."""

    def abandon(self, damaged: Settled) -> None:
        """Leave a damaged ledger for a new generation, unless that has happened already."""

    def rotate(self, sign: Callable[[Settled], object]) -> Settled:
        """Close the generation, call `sign` on it, and open the next. Return the closed one."""


class CheckpointLog(Protocol):
    """A ledger's checkpoints, as they were when this was opened."""

    def newest(self) -> CheckpointRecord | None:
        """Return the newest record that is not a cosigned copy of an earlier one."""

    def append(self, record: CheckpointRecord) -> None:
        """Add a record. A store that does not lock out other signers may raise `Overtaken`."""


class KeyValueReader(Protocol):
    """One collection of small named values."""

    def names(self) -> list[str]: ...

    def read(self, name: str) -> bytes | None: ...


class KeyValueStore(KeyValueReader, Protocol):
    """A collection that can be changed. Each value is written durably, and whole or not at all."""

    def write(self, name: str, data: bytes) -> None: ...

    def remove(self, name: str) -> None: ...


class Query(NamedTuple):
    """The conditions of a search. Each lists the patterns that match, and an empty one allows any value."""

    namespaces: Sequence[str] = ()
    subjects: Sequence[str] = ()  # These are pseudonyms.
    runs: Sequence[str] = ()
    tools: Sequence[str] = ()
    statuses: Sequence[str] = ()
    principals: Sequence[str] = ()
    since: str | None = None
    until: str | None = None
    ends_until: str | None = None  # This is `until` for an end row, which is later than its call's time.


class FoundRow(NamedTuple):
    """A row that an index has found. `is_sound` is false if the row has been altered."""

    name: LedgerName
    line: int
    text: bytes
    is_sound: bool


class Index(Protocol):
    """Finds rows. It runs the statements of the module `queries`."""

    def select(self, statement: tuple[str, list[Any]]) -> Iterator[list[tuple[Any, ...]]]:
        """Yield the statement's results, a page at a time."""

    def rows(self, column: Literal["id", "op"], values: Collection[str]) -> list[FoundRow]:
        """Return the rows that have one of these values in that column."""

    def breaks(self) -> dict[LedgerName, str]:
        """Return the first break of each ledger, if one was met while the index was built."""


class PendingSpans(NamedTuple):
    """Some of a trace's spans, already masked, that wait in the inbox for the rest of the trace."""

    trace: str
    due: float  # The trace is to be looked at again at this time.
    is_rooted: bool  # This is true if the trace's root span has arrived.
    held: int  # This many bytes of content are in no ledger yet.
    notes: bytes  # These are the spans, in the receiver's own encoding.


class RecordedState(NamedTuple):
    """What the ledgers already hold of a call or a run."""

    run: str | None
    name: str | None  # This names the tool or the agent.
    at: str
    digest: str | None  # This is the digest of the start's envelope.
    status: str | None  # This is None until the call or run has ended.
    has_subject: bool
    namespace: str


class Inbox(Protocol):
    """Spans that have been acknowledged but not yet recorded.

    Only one thread at a time holds a trace. It gets its traces by naming them to `rooted` or `take`, or from
    `due`. Its changes become durable together, when it releases the inbox, and it may not see them before.
    """

    def add(self, spans: Sequence[PendingSpans]) -> None: ...

    def rooted(self, traces: Collection[str]) -> set[str]:
        """Return those of these traces whose root span has arrived."""

    def take(self, traces: Collection[str]) -> list[PendingSpans]:
        """Remove the spans of these traces, and return them."""

    def due(self, now: float, most: int) -> list[str]:
        """Return the traces that have been due longest. A trace may appear more than once."""

    def traces(self, prefix: str, after: str, most: int) -> list[str]:
        """Return the traces that start with `prefix` and come after `after`, in order."""

    def held(self) -> int:
        """Return how many bytes of content are waiting."""

    def recorded(self, namespaces: Collection[str], ids: Collection[str]) -> dict[str, RecordedState]:
        """Return the state of each of `ids` whose start is on disk."""


class RunOwners(Protocol):
    """Tracks the processes that start runs, so that a killed run can be told from a slow one."""

    def own(self) -> tuple[str, int | None]:
        """Return this process's name, and the descriptor (if any) by which a child keeps that name alive."""

    def gone(self) -> set[str]:
        """Return the names of the processes that are known to have ended."""

    def forget(self, owners: set[str]) -> None: ...


class StoredLine(NamedTuple):
    """One line of a day's content. It is an envelope, an erased one, or a torn piece."""

    day: str
    offset: int
    line: bytes


class KeyringCopy(NamedTuple):
    """A store's keyring. `private_keys` has only the content key that the store itself keeps, if any."""

    keys: Iterator[tuple[str, str, WrappedKey]]  # Each has a namespace and a day, and they are in that order.
    public_keys: list[str]
    private_keys: list[ContentKey]


class Copy(NamedTuple):
    """Everything that a store holds, apart from its subject key, signing key, caches and inbox.

    The source may still be written to. Read the parts in the order of these fields, so that each part is at
    least as new as the parts that vouch for it.
    """

    identity: Identity
    ledgers: list[LedgerName]
    key_values: Iterator[tuple[str, str, bytes]]  # Each has a collection, a name and a value.
    checkpoints: Iterator[tuple[LedgerName, Iterable[bytes]]]
    rows: Iterator[tuple[LedgerName, Iterable[bytes]]]
    content: Iterator[tuple[str, StoredLine]]
    keyring: KeyringCopy


class StoreReader(Protocol):
    """Reads ledgers, checkpoints, content and day seals. No method changes the store."""

    @property
    def location(self) -> str:
        """Name the store in messages. Two stores with the same location are the same store."""

    def ledgers(self) -> list[LedgerName]:
        """Return every ledger that the store has, or is known to have had."""

    def newest(self, namespace: str) -> LedgerName | None:
        """Return the ledger that a namespace writes to, even if its rows have been removed."""

    def snapshot(self, name: LedgerName) -> AbstractContextManager[Snapshot]:
        """Open a ledger's rows. Raise `FileNotFoundError` if the ledger is missing."""

    def checkpoints(self, name: LedgerName) -> AbstractContextManager[Snapshot]:
        """Open a ledger's checkpoint records. This may raise `FileNotFoundError` if there are none."""

    def content(self, namespace: str) -> AbstractContextManager[Content | None]:
        """Open a namespace's envelopes. The value is None if this reader has not been given the content."""

    def content_days(self, namespace: str) -> list[str]:
        """Return the days on which a namespace has content, in order."""

    def keyring(self) -> KeyringReader: ...

    def content_keys(self) -> list[ContentKey]:
        """Return the private content keys that this host has. They may be the wrong ones."""

    def key_values(self, collection: str) -> KeyValueReader: ...

    def subject_key(self) -> bytes | None:
        """Return the key from which pseudonyms are made, if this host has it. Refuse another store's key."""

    def unrecognised(self) -> list[str]:
        """Describe everything that lies among the store's records, but that no listing includes."""

    def index_fault(self, name: LedgerName) -> str | None:
        """Describe the first row that the store's own search data misrepresents, if there is one."""

    def needs_recovery(self, name: LedgerName) -> bool:
        """Return whether a power cut left the ledger's end incomplete. The next writer repairs that."""

    def intact_part(self, name: LedgerName) -> AbstractContextManager[Snapshot]:
        """Open a ledger that needs recovery, up to the first row that the power cut spoiled."""


class StoreWriter(Protocol):
    """Adds rows, checkpoints and day seals, and coordinates the processes that do so."""

    def check_spelling(self, namespace: str) -> None:
        """Refuse a namespace that differs only in case from one that exists."""

    def check_writable(self, namespace: str, *, try_a_write: bool) -> None:
        """Raise if an append would fail now. This adds nothing to the store, and waits out no outage.

        With `try_a_write`, a folder also writes and syncs a temporary file.
        """

    def require_original(self) -> None:
        """Refuse a copy that came without its private part, because writing would make it another store."""

    def writer(self, namespace: str) -> Writer: ...

    def newest_sizes(self, namespaces: Collection[str]) -> dict[LedgerName, int]:
        """Return the size of each namespace's newest ledger, if it has one. This is cheap enough to poll."""

    def signing(self, name: LedgerName) -> AbstractContextManager[CheckpointLog]:
        """Open a ledger's checkpoints, in order to add one. This does not hold up appends."""

    def sealing(self) -> AbstractContextManager[None]:
        """Take the lock under which days are sealed and erasures are carried out."""

    def inbox(self) -> AbstractContextManager[Inbox]:
        """Start a transaction on the inbox."""

    def owners(self) -> RunOwners: ...


class StoreKeys(Protocol):
    """Finds the secrets with which this host writes to the store."""

    makes_keys: bool  # If this is false, a host has only the keys that it is given.

    def check_keys(self) -> None:
        """Refuse a supplied key that cannot be used, before a call depends on it."""

    def signing_seed(self, *, create: bool = False) -> bytes | None:
        """Return the secret from which each ledger's signing key is derived."""


class StoreKeyValues(Protocol):
    """Keeps small values for the layers above, in collections that those layers name."""

    def key_values(self, collection: str) -> KeyValueStore:
        """Return a collection. Its name has lower-case letters, digits and underscores.

        Any name can be used without declaring it. The collection `days` can be published, and `openings`
        goes wherever the ledgers go. All others are private.
        """


class StoreSearch(Protocol):
    """Finds rows quickly. This may write to caches, but never to the records."""

    def index(self, names: list[LedgerName]) -> AbstractContextManager[Index]:
        """Open an index that is up to date with these ledgers."""

    def tree_cache(self, name: LedgerName, *, create: bool = False) -> Path:
        """Return the path of a local file for a ledger's tree hashes. It may be absent, stale or false."""


class StoreAdmin(Protocol):
    """Erases content, removes old generations, and copies a whole store."""

    address: str  # This opens the store again. It may hold a password.

    def identity(self) -> Identity: ...

    def keyring(self) -> Keyring: ...

    def stored_lines(self, namespace: str, days: Collection[str] | None = None) -> Iterator[StoredLine]:
        """Yield every line of a namespace's content, or of these days, including those that no row binds."""

    def erase(self, namespace: str, places: Sequence[Place], days: Collection[str]) -> None:
        """Overwrite these envelopes with spaces, and remove these whole days."""

    def erase_leftovers(self, marks: Collection[bytes]) -> None:
        """Clear any other copies of erased content, and the torn pieces that contain one of `marks`."""

    def remove_through(self, last: LedgerName, *, unsure_from: str | None) -> None:
        """Remove this generation and all before it, with their checkpoints and content.

        From the day `unsure_from`, later generations may have lost rows, so content that no row binds is
        kept.
        """

    def skip_past(self, lost: LedgerName) -> None:
        """Make sure that this generation, and every earlier one, is never used again."""

    def collections(self) -> list[str]:
        """Return the collections of key-value data that this user can read."""

    def fill_from(self, copy: Copy) -> None:
        """Become a copy of another store. Refuse unless this one is empty."""


class Store(StoreKeyValues, StoreAdmin, StoreReader, StoreWriter, StoreKeys, StoreSearch, Protocol):
    """A store in all of its roles."""
