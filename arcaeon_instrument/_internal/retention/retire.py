"""Removing old generations for retention, and saying so in the ledger."""

from contextlib import closing

from arcaeon_instrument._internal.holds import StoreRules, refuse_to_retire
from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.entries import Entry
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.proof.anchors import Anchors
from arcaeon_instrument._internal.proof.sealing import seal
from arcaeon_instrument._internal.proof.signing import CheckpointSigner, newest_record
from arcaeon_instrument._internal.reading import ledgers_of, opening_of
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument._internal.verify.store import Verifier
from arcaeon_instrument.errors import InvalidInputError


class Retirement:
    """Works out what retiring every generation through `last` means. Only `carry_out` changes anything."""

    def __init__(self, store: Store, last: LedgerName) -> None:
        self._store, self._last = store, last
        newest = ledgers_of(store, last.namespace)[-1]
        if last >= newest:
            raise InvalidInputError(
                f"{newest} is the generation in use; `rotate` first, and retire earlier ones"
            )
        refuse_to_retire(store, last)
        reports = Verifier(namespaces=[last.namespace]).store(store)
        named = [(name, report) for report in reports if (name := LedgerName.parse(report.name))]
        # This has each generation that is still to be retired, and whether it is broken.
        self.generations = {
            name: report.verdict.ok is False
            for name, report in named
            if name <= last and "retired" not in report.bounds
        }
        self._later_are_whole = all(report.verdict for name, report in named if name > last)

    def carry_out(self, by: str) -> None:
        """Writes and signs the `retired` rows, and only then removes the generations."""
        store, last = self._store, self._last
        # Sealing comes first, so that their runs get into a day file while the rows are still here.
        seal(store)
        Anchors().bring_up_to_date(store)
        with store.sealing(), closing(store.writer(last.namespace)) as writer:
            refuse_to_retire(store, last)  # A hold may have been placed meanwhile, but not during this block.
            notary = CheckpointSigner(store, writer)
            notary.require_key()
            if self.generations:
                # The period is said again, because its row may be among those that go.
                period = StoreRules(store).of(last.namespace).restated_period()
                rows = [*period, *(self._row(name) | {"by": by} for name in self.generations)]
                writer.append(list(map(Entry, rows)))
            notary.checkpoint()
        # If a later generation has lost rows, content from its time may be its own, so that is kept.
        next_began = str(opening_of(store, last.next()).get("ts", ""))[:10]
        store.remove_through(last, unsure_from=None if self._later_are_whole else next_began)

    def _row(self, name: LedgerName) -> Row:
        record = newest_record(self._store, name)
        return {
            "op": "retired",
            "generation": name.generation,
            "checkpoint": record and record.checkpoint,
            "broken": self.generations[name],
        }
