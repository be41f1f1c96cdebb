"""Showing a ledger's newest checkpoint to a witness, and keeping the cosignatures."""

import msgspec

from arcaeon_instrument.errors import WitnessError, WitnessRefusedError
from arcaeon_instrument.ledger import clock
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.proof.notary import newest_record
from arcaeon_instrument.proof.notes import Note
from arcaeon_instrument.proof.witnesses.protocol import Ahead, Offer, Witness
from arcaeon_instrument.store.protocol import Store

_ATTEMPTS = 8


def publish(store: Store, name: LedgerName, witness: Witness) -> int:
    """Gives the number of rows that are now witnessed: 0 if the ledger has no checkpoint."""
    seen_there = 0
    for _ in range(_ATTEMPTS):
        record = newest_record(store, name)
        if record is None:
            return 0
        offer = Offer(store, name, Note.parse(record.checkpoint), record.vkey)
        if (size := offer.checkpoint.size) < seen_there:
            raise WitnessRefusedError(
                f"{name} has been cut: it has {size:,} signed rows, and had {seen_there:,}"
            )
        try:
            cosignatures = witness.publish(offer)
        except Ahead as ahead:
            seen_there = ahead.size  # if another process signed those rows, the store has that checkpoint now
            continue
        if cosignatures:
            note = Note(offer.note.text, (*offer.note.signatures, *cosignatures))
            with store.signing(name) as log:
                log.append(
                    msgspec.structs.replace(record, ts=clock.now(), checkpoint=str(note), cosigned=True)
                )
        return size
    raise WitnessError("other publishers keep overtaking this one")
