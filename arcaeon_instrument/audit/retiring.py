"""Removing old generations for retention, and saying so in the ledger."""

from contextlib import closing

from arcaeon_instrument.audit.verifier import Verifier, ledgers_of
from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.entries import Entry
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.proof.notary import Notary, newest_record
from arcaeon_instrument.store.protocol import Store


def retirable(store: Store, last: LedgerName) -> dict[LedgerName, bool]:
    """The generations up to `last` that are not retired yet, and whether each is broken."""
    newest = ledgers_of(store, last.namespace)[-1]
    if last >= newest:
        raise InvalidInputError(
            f"{newest} is the generation in use; `rotate` first, and retire only earlier ones"
        )
    reports = Verifier(namespace=last.namespace).store(store)
    if any(report.is_missing and (LedgerName.parse(report.name) or last) > last for report in reports):
        raise InvalidInputError(
            f"a generation after {last} is missing, so its content cannot be told apart; retire it too"
        )
    named = ((LedgerName.parse(report.name), report) for report in reports if "retired" not in report.bounds)
    return {name: report.verdict.ok is False for name, report in named if name and name <= last}


def retire(store: Store, last: LedgerName, generations: dict[LedgerName, bool]) -> None:
    """The record is signed before anything is removed, and says which generations were broken."""
    rows = []
    for name, broken in generations.items():
        record = newest_record(store, name)
        checkpoint = record and record.checkpoint
        rows.append(
            {"op": "retired", "generation": name.generation, "checkpoint": checkpoint, "broken": broken}
        )
    with closing(store.writer(last.namespace)) as writer:
        notary = Notary(store, writer)
        notary.require_key()
        if rows:
            writer.append([Entry(row) for row in rows])
        notary.checkpoint()
    store.remove_through(last)
