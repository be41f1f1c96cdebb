"""Proving one call to someone who has no other row."""

import re
from itertools import islice
from typing import Literal, NamedTuple

import msgspec

from arcaeon_instrument.audit.envelopes import checked, envelopes_of
from arcaeon_instrument.audit.ledgers import ledgers_of
from arcaeon_instrument.errors import DamagedLedgerError, InvalidInputError
from arcaeon_instrument.ledger.checkpoint_records import CheckpointRecord, records_in
from arcaeon_instrument.ledger.entries import place_of_envelope
from arcaeon_instrument.ledger.lines import row_in
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.proof.checkpoints import Checkpoint, Inclusion
from arcaeon_instrument.proof.ledger_tree import LedgerTree, with_tree
from arcaeon_instrument.proof.notary import newest_record
from arcaeon_instrument.proof.notes import Note
from arcaeon_instrument.store.protocol import Store

_RECORDS_SEARCHED_FOR_COSIGNATURES = 200


class ProvenRow(msgspec.Struct, omit_defaults=True):
    row: str  # the leaf
    proof: str  # a `.tlog-proof`
    vkey: str
    envelope: str | None = None


class CallProof(msgspec.Struct):
    format: Literal["arcaeon-call-proof/1"]
    call: str
    rows: list[ProvenRow]


class NotSigned(InvalidInputError):
    """No checkpoint covers such a call."""


class _Found(NamedTuple):
    position: int
    entry: bytes
    proof: list[bytes]


def prove_call(store: Store, call: str, *, namespace: str | None = None, content: bool = False) -> CallProof:
    """`call` is a call's id, or eight or more digits of its start."""
    return CallProof("arcaeon-call-proof/1", *proven_rows(store, "call", call, namespace, content=content))


def proven_rows(
    store: Store, field: Literal["call", "run"], prefix: str, namespace: str | None, *, content: bool = False
) -> tuple[str, list[ProvenRow]]:
    """The whole id, and a call's rows or a run's end."""
    if not re.fullmatch("[0-9a-f]{8,32}", prefix := prefix.strip().lower()):
        raise InvalidInputError(f"a {field}'s id is 8 to 32 hex digits, as `log --json` shows it")
    proven: list[ProvenRow] = []
    damage = None
    for name in ledgers_of(store, namespace):
        try:
            proven += _in_ledger(store, name, field, prefix, content)
        except (DamagedLedgerError, FileNotFoundError) as error:
            damage = error  # the call may be in a sound ledger
    ids = {str((row_in(each.row.encode()) or {}).get(field)) for each in proven}
    if len(ids) > 1:
        raise InvalidInputError(f"several {field}s start with {prefix}: {', '.join(sorted(ids))}")
    if not ids:
        wanted = (
            f"is of the call {prefix}"
            if field == "call"
            else f"ends the run {prefix} (`seal` ends killed runs)"
        )
        raise NotSigned(f"no signed row {wanted}" + (f", and {damage}" if damage else ""))
    return ids.pop(), proven


def _in_ledger(store: Store, name: LedgerName, field: str, prefix: str, content: bool) -> list[ProvenRow]:
    def find(tree: LedgerTree) -> list[_Found]:
        found = (
            _Found(position, *tree.inclusion(position))
            for position in sorted({*tree.positions_of(field, prefix)})
        )
        rows = ((each, row_in(each.entry) or {}) for each in found)
        return [
            each
            for each, row in rows
            if str(row.get(field)).startswith(prefix) and (field == "call" or row.get("op") == "run.end")
        ]

    record = newest_record(store, name)
    found = with_tree(store, name, Checkpoint.in_note(record.checkpoint), find) if record else []
    if not record or not found:
        return []
    # An older checkpoint that witnesses have cosigned is worth more than a newer one that they have not.
    if cosigned := newest_cosigned(store, name, found[-1].position):
        record, found = cosigned, with_tree(store, name, Checkpoint.in_note(cosigned.checkpoint), find)
    note, proven = Note.parse(record.checkpoint), []
    with envelopes_of(store, name.namespace) as envelopes:
        for position, entry, proof in found:
            proven.append(ProvenRow(entry.decode(), str(Inclusion(position, proof, note)), record.vkey))
            if content and (place := place_of_envelope(row_in(entry) or {})):
                state, envelope = checked(envelopes, place)
                if state != "intact":
                    raise InvalidInputError(
                        f"the call's content is {state.replace('_', ' ')}; leave out --content"
                    )
                proven[-1].envelope = envelope.decode()
    return proven


def newest_cosigned(store: Store, name: LedgerName, position: int) -> CheckpointRecord | None:
    with store.checkpoints(name) as snapshot:
        records = islice(records_in(snapshot.lines_backward()), _RECORDS_SEARCHED_FOR_COSIGNATURES)
        newest = next((record for record in records if record.cosigned), None)
    return newest if newest and Checkpoint.in_note(newest.checkpoint).size > position else None
