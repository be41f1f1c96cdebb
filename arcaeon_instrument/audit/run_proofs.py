"""Proving one run to a stranger: RunVouch's proof, and the run's row under a signed checkpoint."""

from typing import Any

import msgspec

from arcaeon_instrument.audit.call_proofs import NotSigned, ProvenRow, proven_rows
from arcaeon_instrument.ledger.lines import row_in
from arcaeon_instrument.ledger.runs import leaf_of
from arcaeon_instrument.proof.days.day_file import Day, Step, days_on, prove_leaf
from arcaeon_instrument.proof.days.gathering import day_of
from arcaeon_instrument.proof.days.index import read_index
from arcaeon_instrument.store.protocol import Store


class RunProof(msgspec.Struct):
    run_id: str
    record: dict[str, Any] | None
    leaf_hash: str
    stored_leaf_hash: str
    date: str
    merkle_path: list[Step] = []
    root: str | None = None
    sealed: bool = False
    chain_hash: str | None = None
    prev: str | None = None
    ots_status: str | None = None
    verify_url: str | None = None
    ots_url: str | None = None
    inclusion: ProvenRow | None = None  # ours alone


def prove_run(store: Store, run: str, *, namespace: str | None = None, base_url: str = "days") -> RunProof:
    """`run` is a run's id, or eight or more digits of its start."""
    _, proven = proven_rows(store, "run", run, namespace)
    # A run that was abandoned may still end by itself. Its first end is the one that is sealed.
    row = row_in(proven[0].row.encode()) or {}
    try:
        record = row["record"]
        proof = RunProof(
            row["run"], record, leaf_of(record), row["leaf"], day_of(record["ended"]), inclusion=proven[0]
        )
    except (KeyError, TypeError, ValueError, OverflowError):
        raise NotSigned(f"the end row of {run} holds no record") from None
    shelf = store.shelf("days")
    for date in (date for date in days_on(shelf) if date >= proof.date):
        if f'"{proof.run_id}"'.encode() in (data := shelf.read(f"{date}.json") or b""):
            day = Day.parse(data)
            index = [each.run_id for each in day.leaves].index(proof.run_id)
            proof.merkle_path = prove_leaf(index, [each.leaf for each in day.leaves])
            proof.date, proof.root, proof.chain_hash, proof.prev = date, day.root, day.chain_hash, day.prev
            proof.sealed, proof.verify_url = True, f"{base_url.rstrip('/')}/{date}.json"
            if (listed := read_index(shelf).get(date)) and listed.ots:
                proof.ots_status = listed.ots.status
                proof.ots_url = (
                    None if listed.ots.status == "missing" else proof.verify_url.removesuffix("json") + "ots"
                )
            break
    return proof
