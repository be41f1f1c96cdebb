"""Proving an excerpt's rows: under the newest checkpoint, the newest cosigned one, and the days' seals."""

from collections.abc import Iterator
from operator import methodcaller

import msgspec

from arcaeon_instrument.audit.call_proofs import newest_cosigned
from arcaeon_instrument.audit.packs.excerpt import ExcerptRow, RowsProof, Seal
from arcaeon_instrument.errors import DamagedLedgerError
from arcaeon_instrument.ledger.checkpoint_records import CheckpointRecord
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.proof import tree
from arcaeon_instrument.proof.checkpoints import Checkpoint
from arcaeon_instrument.proof.days.day_file import Opening, days_on
from arcaeon_instrument.proof.ledger_tree import with_tree
from arcaeon_instrument.proof.notes import to_base64
from arcaeon_instrument.store.protocol import Store


def proofs_for(
    store: Store, name: LedgerName, newest: CheckpointRecord, rows: list[ExcerptRow], times: dict[int, str]
) -> list[RowsProof]:
    """The newest checkpoint's comes first."""
    signed, records = Checkpoint.in_note(newest.checkpoint), [newest]
    if cosigned := newest_cosigned(store, name, 0):
        size = Checkpoint.in_note(cosigned.checkpoint).size
        if size == signed.size:
            records = [cosigned]
        elif size < signed.size:
            records = [newest, cosigned]
    proofs = [RowsProof(record.checkpoint, [], vkey=record.vkey) for record in records]
    proofs += _sealed(
        store, signed.origin, [(row.position, times[row.position][:10]) for row in rows if row.position]
    )
    for proof in proofs:
        checkpoint = checkpoint_of(proof)
        leaves = leaves_under(proof, checkpoint, rows)
        hashes = with_tree(store, name, checkpoint, methodcaller("inclusion_of", leaves))
        proof.hashes = list(map(to_base64, hashes))
    return proofs


def checkpoint_of(proof: RowsProof) -> Checkpoint:
    return Checkpoint.parse(proof.checkpoint) if proof.seal else Checkpoint.in_note(proof.checkpoint)


def leaves_under(proof: RowsProof, checkpoint: Checkpoint, rows: list[ExcerptRow]) -> dict[int, bytes]:
    return {
        row.position: tree.leaf_hash(row.row.encode("utf-8", "surrogatepass"))
        for row in rows
        if proof.first <= row.position < checkpoint.size
    }


def _sealed(store: Store, origin: str, written: list[tuple[int, str]]) -> Iterator[RowsProof]:
    """Each row under the first day that sealed it."""
    shelf, sealed = store.shelf("openings"), set(days_on(store.shelf("days")))
    for date in days_on(shelf):
        if not written or date < written[0][1] or date not in sealed:
            continue
        try:
            openings = msgspec.json.decode(shelf.read(f"{date}.json") or b"", type=list[Opening])
        except (ValueError, msgspec.MsgspecError) as error:
            raise DamagedLedgerError(f"the seal of {date} is damaged: {error}") from None
        for position, opening in enumerate(openings):
            if opening.checkpoint.startswith(f"{origin}\n"):
                size = Checkpoint.parse(opening.checkpoint).size
                if size > written[0][0]:
                    seal = Seal(date, opening.salt, position, len(openings), _path(position, openings))
                    yield RowsProof(opening.checkpoint, [], written[0][0], seal=seal)
                    written = [each for each in written if each[0] >= size]
                break


def _path(position: int, openings: list[Opening]) -> list[str]:
    leaves = [each.leaf for each in openings]
    path = tree.prove_many(
        [position], len(leaves), lambda level, at: tree.root_of(leaves[at << level : (at + 1) << level])
    )
    return list(map(to_base64, path))
