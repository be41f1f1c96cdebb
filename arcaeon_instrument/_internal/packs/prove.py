"""Making the proof of one call or one run, for someone who has no other row."""

import re
from itertools import islice
from typing import Literal, NamedTuple

from arcaeon_instrument._internal.ledger.entries import place_of_envelope
from arcaeon_instrument._internal.ledger.lines import CheckpointRecord, records_in, row_in
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.ledger.runs import leaf_of
from arcaeon_instrument._internal.proof.day_files import Day, day_of, days_on, prove_leaf, read_index
from arcaeon_instrument._internal.proof.ledger_tree import LedgerTree, with_tree
from arcaeon_instrument._internal.proof.notes import Checkpoint, Inclusion, Note
from arcaeon_instrument._internal.proof.signing import newest_record
from arcaeon_instrument._internal.reading import NO_CONTENT_KEY, Namespaces, content_reader, ledgers_of
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument._internal.verify.proofs import CallProof, ProvenRow, RunProof
from arcaeon_instrument.errors import DamagedLedgerError, InvalidInputError

_RECORDS_SEARCHED_FOR_COSIGNATURES = 200


class NotSigned(InvalidInputError):
    """No checkpoint covers a row with that id."""


class _Included(NamedTuple):
    position: int
    line: bytes
    path: list[bytes]


def prove_call(store: Store, call: str, *, namespace: Namespaces = None, content: bool = False) -> CallProof:
    """`call` is a call's id, or at least its first eight digits."""
    whole_id, rows = _proven_rows(store, "call", call, namespace, content=content)
    return CallProof("arcaeon-call-proof/1", whole_id, rows)


def prove_run(store: Store, run: str, *, namespace: Namespaces = None, base_url: str = "days") -> RunProof:
    """`run` is a run's id, or at least its first eight digits."""
    # A run that was abandoned may still end by itself. Its first end is the one that is sealed.
    _, (end, *_) = _proven_rows(store, "run", run, namespace)
    row = row_in(end.row.encode()) or {}
    try:
        record = row["record"]
        proof = RunProof(
            row["run"], record, leaf_of(record), row["leaf"], day_of(record["ended"]), inclusion=end
        )
    except (KeyError, TypeError, ValueError, OverflowError):
        raise NotSigned(f"the end row of {run} holds no record") from None
    _add_seal(store, proof, base_url.rstrip("/"))
    return proof


def _add_seal(store: Store, proof: RunProof, base_url: str) -> None:
    """Completes the proof from the day file that lists its run, if the run has been sealed."""
    days = store.key_values("days")
    for date in days_on(days):
        data = (days.read(f"{date}.json") or b"") if date >= proof.date else b""
        if f'"{proof.run_id}"'.encode() not in data:
            continue
        day = Day.parse(data)
        index = [each.run_id for each in day.leaves].index(proof.run_id)
        proof.merkle_path = prove_leaf(index, [each.leaf for each in day.leaves])
        proof.date, proof.root, proof.chain_hash, proof.prev = date, day.root, day.chain_hash, day.prev
        proof.sealed, proof.verify_url = True, f"{base_url}/{date}.json"
        listed = read_index(days).get(date)
        if listed and listed.ots:
            proof.ots_status = listed.ots.status
            proof.ots_url = None if listed.ots.status == "missing" else f"{base_url}/{date}.ots"
        return


def _proven_rows(
    store: Store, field: Literal["call", "run"], prefix: str, namespace: Namespaces, *, content: bool = False
) -> tuple[str, list[ProvenRow]]:
    """Returns the whole id, with the rows of that call or the end rows of that run."""
    prefix = prefix.strip().lower()
    if not re.fullmatch("[0-9a-f]{8,32}", prefix):
        raise InvalidInputError(f"a {field}'s id is 8 to 32 hex digits, as `log --json` shows it")
    proven: list[ProvenRow] = []
    damage = ""
    for name in ledgers_of(store, namespace):
        try:
            proven += _proven_in_ledger(store, name, field, prefix, content)
        except (DamagedLedgerError, FileNotFoundError) as error:
            damage = f", and {error}"  # The search goes on, because the rows may be in a sound ledger.
    ids = {str((row_in(each.row.encode()) or {}).get(field)) for each in proven}
    if len(ids) > 1:
        raise InvalidInputError(f"several {field}s start with {prefix}: {', '.join(sorted(ids))}")
    if not ids and field == "call":
        raise NotSigned(f"no signed row is of the call {prefix}{damage}")
    if not ids:
        raise NotSigned(f"no signed row ends the run {prefix} (`seal` ends killed runs){damage}")
    return ids.pop(), proven


def _proven_in_ledger(
    store: Store, name: LedgerName, field: str, prefix: str, content: bool
) -> list[ProvenRow]:
    def find(tree: LedgerTree) -> list[_Included]:
        found = []
        for position in sorted(set(tree.positions_of(field, prefix))):
            included = _Included(position, *tree.inclusion(position))
            row = row_in(included.line) or {}
            if str(row.get(field)).startswith(prefix) and (field == "call" or row.get("op") == "run.end"):
                found.append(included)
        return found

    record = newest_record(store, name)
    found = with_tree(store, name, Checkpoint.in_note(record.checkpoint), find) if record else []
    if not record or not found:
        return []
    # An older checkpoint that witnesses have cosigned is worth more than a newer one that they have not.
    if cosigned := newest_cosigned(store, name, found[-1].position):
        record, found = cosigned, with_tree(store, name, Checkpoint.in_note(cosigned.checkpoint), find)
    note, proven = Note.parse(record.checkpoint), []
    with content_reader(store, name.namespace) as reader:
        for position, line, path in found:
            proven.append(ProvenRow(line.decode(), str(Inclusion(position, path, note)), record.vkey))
            if content and (place := place_of_envelope(row_in(line) or {})):
                state, envelope = reader.read(place)
                if state == "encrypted":
                    raise InvalidInputError(f"{NO_CONTENT_KEY}; set it, or leave out --content")
                if state != "intact":
                    raise InvalidInputError(
                        f"the call's content is {state.replace('_', ' ')}; leave out --content"
                    )
                proven[-1].envelope = envelope.decode()
    return proven


def newest_cosigned(store: Store, name: LedgerName, position: int) -> CheckpointRecord | None:
    """Returns the newest cosigned checkpoint, if it is recent and covers the row at this position."""
    with store.checkpoints(name) as snapshot:
        records = islice(records_in(snapshot.lines_backward()), _RECORDS_SEARCHED_FOR_COSIGNATURES)
        newest = next((record for record in records if record.cosigned), None)
    return newest if newest and Checkpoint.in_note(newest.checkpoint).size > position else None
