"""Finding the ledger that a namespace writes to, and starting the next one if that is unfit."""

from typing import NamedTuple

from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger import clock
from arcaeon_instrument.ledger.canonical import Row, plain_body
from arcaeon_instrument.ledger.chain import GENESIS, seal
from arcaeon_instrument.ledger.entries import FORMAT
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.ledger.subjects import key_fingerprint
from arcaeon_instrument.store import locks
from arcaeon_instrument.store.chainfile import ChainFile
from arcaeon_instrument.store.files import SHARED_FILE, write_whole
from arcaeon_instrument.store.layout import Identity, Layout


class OpenLedger(NamedTuple):
    name: LedgerName
    identity: Identity
    chain_file: ChainFile


class Damage(NamedTuple):
    """What a writer saw of a ledger that it had open."""

    name: LedgerName
    store: str
    shortest: int | None  # it is sound only at this size or more; None if it is unfit at any size


def open_newest(layout: Layout, namespace: str, damage: Damage | None) -> OpenLedger:
    layout.make_folders()
    with locks.locked(layout.lock):
        identity = layout.identity()
        name = layout.newest(namespace)
        if name is None:
            name = LedgerName(namespace)
            _create(layout, name, identity, {})
        elif reason := _why_unfit(layout, name, identity, damage):
            name = name.next()
            _create(layout, name, identity, {"previous": None, "reason": reason})
        layout.mark(name)
        return OpenLedger(name, identity, ChainFile(layout.ledger(name), layout.keep_torn))


def _why_unfit(layout: Layout, name: LedgerName, identity: Identity, damage: Damage | None) -> str | None:
    try:
        ledger = ChainFile(layout.ledger(name), layout.keep_torn)
    except FileNotFoundError:
        return "missing"
    try:
        first, size = ledger.first_row(), ledger.file.size
    finally:
        ledger.close()
    if first is None:
        return "damaged"
    if (first.get("op"), first.get("store"), first.get("namespace")) != (
        "ledger.open",
        identity.store,
        name[0],
    ):
        return "foreign"
    if isinstance(first.get("format"), int) and first["format"] > FORMAT:
        raise InvalidInputError(
            f"{layout.ledger(name)} is in format {first['format']}; upgrade to write to it"
        )
    seen_here = damage and (damage.name, damage.store) == (name, identity.store)
    return "damaged" if damage and seen_here and (damage.shortest is None or size < damage.shortest) else None


def _create(layout: Layout, name: LedgerName, identity: Identity, succession: Row) -> None:
    row = {
        "op": "ledger.open",
        "ts": clock.now(),
        "format": FORMAT,
        "store": identity.store,
        "namespace": name.namespace,
        "generation": name.generation,
        "subject_key": key_fingerprint(identity.subject_key),
        **succession,
    }
    write_whole(layout.ledger(name), seal(GENESIS, plain_body(row))[0], SHARED_FILE)
