"""Witnesses: parties that remember what a ledger looked like, where its holder cannot change that.

This module defines what every kind of witness does. A publisher shows it an `Offer`, and a verifier asks
it for `Statement`s. The other modules are:

- `pins`: Arcaeon's pins, the pin file, and the Arcaeon-compatible functions;
- `clients`: the clients for any C2SP witness, a quorum of them, our own server, and Arcaeon's pin API;
- `bucket`: a bucket with Object Lock;
- `publishing`: choosing a witness from what the user named, and publishing a ledger to it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple, Protocol, TypeVar

from arcaeon_instrument._internal.ledger.lines import records_in
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.proof.ledger_tree import LedgerTree, with_tree
from arcaeon_instrument._internal.proof.notes import BadNote, Checkpoint, Note, Signature
from arcaeon_instrument._internal.proof.trust import TrustFile
from arcaeon_instrument._internal.store.protocol import Snapshot, Store
from arcaeon_instrument.errors import WitnessError

T = TypeVar("T")

# A function of this type opens a snapshot of one ledger's checkpoint records.
OpenCheckpoints = Callable[[], AbstractContextManager[Snapshot]]

TWO_STORES_ADVICE = (
    "If two stores use this namespace, as two containers with their own disks do, "
    "give each a namespace of its own or let them share one store"
)


class Offer(NamedTuple):
    """A signed checkpoint to publish, with the store from which proofs about it can be made.

    With `takes_over`, the store may take a namespace that the witness knows under another store.
    """

    store: Store
    name: LedgerName
    note: Note
    vkey: str
    takes_over: bool = False

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint.in_note(self.note)

    def with_tree(self, use: Callable[[LedgerTree], T]) -> T:
        return with_tree(self.store, self.name, self.checkpoint, use)


class Statement(NamedTuple):
    """The witness `by` says that a ledger had `size` rows, with this Merkle root or this chain value.

    `store` is the id of the store that published it, and `time` is when the witness saw it, where these are
    known. Four kinds of statement vouch for nothing, and hold a phrase that can follow the witness's name:

    - With `objection`, the witness contradicts the ledger. That is a break.
    - With `unchecked`, what the witness holds could not be learnt. The ledger is then not fully verified.
    - With `warning`, somebody has tried to change the witness. The verdict does not depend on that.
    - With `remark`, the reader learns what the witness's word rests on.
    """

    by: str
    ledger: str
    size: int
    root: bytes | None = None
    chain: str | None = None
    store: str | None = None
    time: float | None = None
    objection: str | None = None
    unchecked: str | None = None
    warning: str | None = None
    remark: str | None = None


class Ahead(Exception):
    """The witness has seen more rows than were offered: from another process, or before a cut."""

    def __init__(self, size: int) -> None:
        self.size = size


class BrokenWitness(WitnessError):
    """The witness's own record has been tampered with."""


class Witness(Protocol):
    """What publishers and verifiers need from a witness."""

    @property
    def label(self) -> str:
        """The name of the witness in messages."""

    @property
    def trust(self) -> TrustFile | None:
        """The trust file that says which members make a quorum, or None for a single witness."""

    def publish(self, offer: Offer) -> list[Signature]:
        """Show the witness a checkpoint, and return its cosignatures if it makes any.

        Publishing the same checkpoint again must not make the witness store more.
        """

    def statements(self, ledgers: Mapping[str, OpenCheckpoints]) -> list[Statement]:
        """Return what the witness has seen of these ledgers, and of any others that it can list.

        This must never change the witness.
        """


def stored_notes(open_checkpoints: OpenCheckpoints) -> Iterator[Note]:
    """Yield a ledger's stored checkpoints, newest first. Their signatures are not checked.

    What cannot be read is passed over here, because the verifier reports it.
    """
    with suppress(OSError), open_checkpoints() as snapshot:
        for record in records_in(snapshot.lines_backward()):
            try:
                note = Note.parse(record.checkpoint)
                Checkpoint.in_note(note)
            except BadNote:
                continue
            yield note


def stored_origin(open_checkpoints: OpenCheckpoints) -> str | None:
    """Return the origin in a ledger's newest checkpoint, or None if it has no checkpoint."""
    for note in stored_notes(open_checkpoints):
        return Checkpoint.in_note(note).origin
    return None
