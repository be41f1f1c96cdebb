"""Publishing to witnesses: from the URL or path that a user names, to a stored cosignature."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.lines import CheckpointRecord, records_in
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.proof.notes import BadNote, Note, Signature
from arcaeon_instrument._internal.proof.signing import newest_record
from arcaeon_instrument._internal.proof.witnesses import TWO_STORES_ADVICE, Ahead, Offer, Witness
from arcaeon_instrument._internal.proof.witnesses.bucket import BucketWitness
from arcaeon_instrument._internal.proof.witnesses.clients import HostedWitness, WitnessQuorum
from arcaeon_instrument._internal.proof.witnesses.pins import WitnessStore
from arcaeon_instrument._internal.store.bucket import Bucket
from arcaeon_instrument._internal.store.protocol import Overtaken, Store
from arcaeon_instrument.errors import InvalidInputError, InvalidTypeError, WitnessError, WitnessRefusedError

# A user names a witness by the URL of a server or a bucket, the path of a pin or trust file, or an object.
Named = str | os.PathLike[str] | Witness

_MOST_ATTEMPTS = 8


def witnesses_named(named: Named | Iterable[Named]) -> list[Witness]:
    """Return the witness for one name, or for each of several. Nothing is sent to them yet."""
    if isinstance(named, Iterable) and not isinstance(named, str):
        return [_witness_named(each) for each in named]
    return [_witness_named(named)]


def _witness_named(named: object) -> Witness:
    if isinstance(named, WitnessStore | HostedWitness | WitnessQuorum | BucketWitness):
        return named
    if not isinstance(named, str | os.PathLike):
        kinds = "a URL, a path, or this package's WitnessStore, HostedWitness or WitnessQuorum"
        raise InvalidTypeError(f"a witness is {kinds}, not {type(named).__module__}.{type(named).__name__}")
    if isinstance(named, str) and named.startswith("s3://"):
        return BucketWitness(Bucket(named))
    if isinstance(named, str) and re.match(r"\w\w+://", named):
        return HostedWitness(named)
    path = Path(named).expanduser()
    if path.suffix == ".jsonl":
        return WitnessStore(path)
    if not path.is_file():
        raise InvalidInputError(
            f"{path} is not a witness: name an http(s):// or s3:// URL, a pin file ending in .jsonl, "
            "or a trust file"
        )
    return WitnessQuorum(path)


def publish(store: Store, name: LedgerName, witness: Witness, *, take_over: bool = False) -> int:
    """Show a ledger's newest checkpoint to a witness, and store the cosignatures that are new.

    Returns the number of rows that the witness has now seen, which is 0 if the ledger has no checkpoint.
    """
    witnessed_size = 0
    for _ in range(_MOST_ATTEMPTS):
        record = newest_record(store, name)
        if record is None:
            return 0
        offer = Offer(store, name, Note.parse(record.checkpoint), record.vkey, take_over)
        size = offer.checkpoint.size
        if size < witnessed_size:
            raise WitnessRefusedError(
                f"{name} has been cut: it has {size:,} signed rows, and the witness saw {witnessed_size:,}. "
                + TWO_STORES_ADVICE
            )
        try:
            cosignatures = witness.publish(offer)
        except Ahead as ahead:
            # If another process has published more rows, the store has that checkpoint by now.
            witnessed_size = ahead.size
            continue
        if cosignatures:
            _store_cosignatures(offer, record, cosignatures)
        return size
    raise WitnessError("other publishers keep overtaking this one")


def _store_cosignatures(offer: Offer, signed: CheckpointRecord, cosignatures: list[Signature]) -> None:
    """Add a cosigned copy of a checkpoint, unless one with the same witnesses is there already.

    A later cosignature on the same rows proves nothing more, and storing it would make an idle ledger grow.
    The check is made while the checkpoints are open, so that it also holds between processes.
    """
    note = Note(offer.note.text, (*offer.note.signatures, *cosignatures))
    cosigned = msgspec.structs.replace(signed, ts=clock.now(), checkpoint=str(note), cosigned=True)
    while True:
        with suppress(Overtaken), offer.store.signing(offer.name) as log:
            if not _is_stored(offer, signed, note):
                log.append(cosigned)
            return


def _is_stored(offer: Offer, signed: CheckpointRecord, note: Note) -> bool:
    """Return whether one stored record has this note's text and a signature from each of its signers."""
    with offer.store.checkpoints(offer.name) as snapshot:
        for record in records_in(snapshot.lines_backward()):
            if record == signed:
                break  # Cosigned copies come only after the checkpoint itself.
            with suppress(BadNote):
                stored = Note.parse(record.checkpoint)
                if stored.text == note.text and _signers(note) <= _signers(stored):
                    return True
    return False


def _signers(note: Note) -> set[tuple[str, bytes]]:
    return {(each.name, each.key_id) for each in note.signatures}
