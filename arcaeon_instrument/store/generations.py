"""Finding the ledger that a namespace writes to, and starting the next one if that is unfit."""

import math
from itertools import islice
from typing import NamedTuple

from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger import clock
from arcaeon_instrument.ledger.canonical import Row, plain_body
from arcaeon_instrument.ledger.chain import GENESIS, seal
from arcaeon_instrument.ledger.checkpoint_records import TAIL_BYTES, tail_digest
from arcaeon_instrument.ledger.entries import FORMAT, opening_row
from arcaeon_instrument.ledger.lines import row_in
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.ledger.subjects import key_fingerprint
from arcaeon_instrument.store import locks
from arcaeon_instrument.store.chainfile import ChainFile
from arcaeon_instrument.store.checkpoint_file import newest_checkpoint
from arcaeon_instrument.store.files import SHARED_FILE, write_whole
from arcaeon_instrument.store.holes import first_holed_row
from arcaeon_instrument.store.layout import Keys, Layout
from arcaeon_instrument.store.snapshots import first_row, snapshot_of


class OpenLedger(NamedTuple):
    name: LedgerName
    identity: Keys
    chain_file: ChainFile


class Damage(NamedTuple):
    """What a writer saw of a ledger that it had open."""

    name: LedgerName
    store: str
    shortest: float = math.inf  # it is sound only at this size or more


def open_newest(layout: Layout, namespace: str, damage: Damage | None) -> OpenLedger:
    layout.make_folders()
    with locks.locked(layout.lock):
        identity = layout.identity()
        name = layout.newest(namespace)
        if name is None:
            name = LedgerName(namespace)
            _create(layout, name, identity, {})
        elif reason := _why_unfit(layout, name, identity, damage):
            last = newest_checkpoint(layout.checkpoints(name))
            name = name.next()
            _create(layout, name, identity, {"previous": last and last.checkpoint, "reason": reason})
        layout.mark(name)
        return OpenLedger(name, identity, ChainFile(layout.ledger(name), layout.keep_torn, closable=True))


def _why_unfit(layout: Layout, name: LedgerName, identity: Keys, damage: Damage | None) -> str | None:
    """This comes before any recovery, which must never touch checkpointed bytes."""
    signed = newest_checkpoint(layout.checkpoints(name))  # first, since the ledger only grows past it
    try:
        with snapshot_of(layout.ledger(name)) as ledger:
            first, size = first_row(ledger), ledger.size
            last = next(filter(None, map(row_in, islice(ledger.lines_backward(), 3))), {})
            end = signed.length if signed else 0
            signed_tail = b"".join(ledger.chunks(max(0, end - TAIL_BYTES), end))
    except FileNotFoundError:
        return "missing"
    if first is None or (signed and signed.tail != tail_digest(signed_tail)):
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
    if last.get("op") == "ledger.close" and not first_holed_row(layout, name):
        return "rotated"
    if damage and (damage.name, damage.store) == (name, identity.store) and size < damage.shortest:
        return "damaged"
    return None if layout.checkpoints(name).exists() else "damaged"


def _create(layout: Layout, name: LedgerName, identity: Keys, succession: Row) -> None:
    row = {
        **opening_row(name, identity.store, key_fingerprint(identity.subject_key), succession),
        "ts": clock.now(),
    }
    layout.checkpoints(name).touch()
    write_whole(layout.ledger(name), seal(GENESIS, plain_body(row))[0], SHARED_FILE)
