"""What a publisher and a verifier ask of any witness."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

from arcaeon_instrument.errors import WitnessError
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.proof.checkpoints import Checkpoint
from arcaeon_instrument.proof.ledger_tree import LedgerTree, with_tree
from arcaeon_instrument.proof.notes import Note, Signature
from arcaeon_instrument.store.protocol import Store

T = TypeVar("T")

# `held(ledger, size)` is the checkpoint of that size which a ledger has, or with None its newest.
Held = Callable[[str, int | None], Note | None]


class Offer(NamedTuple):
    """A signed checkpoint, with the means to prove things about it."""

    store: Store
    name: LedgerName
    note: Note
    vkey: str

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint.in_note(self.note)

    def with_tree(self, use: Callable[[LedgerTree], T]) -> T:
        return with_tree(self.store, self.name, self.checkpoint, use)


class Ahead(Exception):
    """The witness has seen more rows: from another process, or before the ledger was cut."""

    def __init__(self, size: int) -> None:
        self.size = size


class BrokenWitness(WitnessError):
    """The witness's own record has been tampered with."""


class Statement(NamedTuple):
    """A witness's word that a ledger had this many rows, with this root or this chain value."""

    by: str
    ledger: str
    size: int
    root: bytes | None = None
    chain: str | None = None
    store: str | None = None
    time: float | None = None
    objection: str | None = None  # it holds that the ledger's own checkpoint is false


class Witness(Protocol):
    @property
    def label(self) -> str:
        """Names it in messages."""

    def publish(self, offer: Offer) -> list[Signature]:
        """Gives the cosignatures, if it makes any."""

    def ask(self, namespaces: dict[str, list[str]], held: Held) -> list[Statement]:
        """All that it has seen of these namespaces, and of any others that it can list.

        Each comes with its ledgers' names.
        """
