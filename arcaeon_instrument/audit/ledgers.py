"""Which of a store's ledgers a command works on."""

from contextlib import closing

from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.store.protocol import Store


def ledgers_of(store: Store, namespace: str | None = None) -> list[LedgerName]:
    if not (names := store.ledgers()):
        raise InvalidInputError(f"there are no ledgers in {store.location}; name a store with --store")
    if not (names := [name for name in names if namespace in (None, name.namespace)]):
        raise InvalidInputError(f"{store.location} has no namespace {namespace!r}")
    return names


def recovered_ledgers(store: Store, namespace: str | None = None) -> list[LedgerName]:
    """For a command that has to see every call, and may write."""
    names = ledgers_of(store, namespace)
    for name in filter(store.is_unreplayed, names):
        with closing(store.writer(name.namespace)) as writer:
            writer.settle()
    return names
