"""Removing old generations for retention, and saying so in the ledger."""

from collections.abc import Sequence
from contextlib import closing

from arcaeon_instrument._internal.archive.download import what_archive_lacks
from arcaeon_instrument._internal.archive.segments import ARCHIVES
from arcaeon_instrument._internal.holds import StoreRules, refuse_to_retire
from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.entries import Entry
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.proof.anchors import Anchors
from arcaeon_instrument._internal.proof.notes import Origin
from arcaeon_instrument._internal.proof.sealing import seal
from arcaeon_instrument._internal.proof.signing import CheckpointSigner, newest_record
from arcaeon_instrument._internal.reading import ledgers_of, opening_of
from arcaeon_instrument._internal.retention.retired_content import RetiredContent
from arcaeon_instrument._internal.store.bucket import Bucket
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument._internal.verify.store import Verifier
from arcaeon_instrument.errors import BucketError, InvalidInputError


class Retirement:
    """Works out what retiring every generation through `last` means. Only `carry_out` changes anything.

    If the store has archives, each generation has to be whole in one of them. `archives` are their URLs, and
    by default those that archivers have noted in the store.
    """

    def __init__(self, store: Store, last: LedgerName, archives: Sequence[str] | None = None) -> None:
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
        buckets = list(map(Bucket, _noted_archives(store) if archives is None else archives))
        # This has the URL of each generation's archive.
        self.archived_in = {
            name: url for name in self.generations if buckets and (url := self._find_copy(name, buckets))
        }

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
            RetiredContent(store, last.namespace).add_through(last)
            if self.generations:
                restated = StoreRules(store).rows_to_restate(last.namespace)
                rows = [*restated, *(self._row(name) | {"by": by} for name in self.generations)]
                writer.append(list(map(Entry, rows)))
            notary.checkpoint()
        # If a later generation has lost rows, content from its time may be its own, so that is kept.
        next_began = str(opening_of(store, last.next()).get("ts", ""))[:10]
        store.remove_through(last, unsure_from=None if self._later_are_whole else next_began)

    def _row(self, name: LedgerName) -> Row:
        record = newest_record(self._store, name)
        row = {
            "op": "retired",
            "generation": name.generation,
            "checkpoint": record and record.checkpoint,
            "broken": self.generations[name],
        }
        return row | {"archive": self.archived_in[name]} if name in self.archived_in else row

    def _find_copy(self, name: LedgerName, buckets: list[Bucket]) -> str | None:
        """Returns the first archive that has all of a generation. Only a broken one may have none."""
        origin = Origin.of(opening_of(self._store, name))
        reasons = []
        for bucket in buckets:
            try:
                lacking = what_archive_lacks(bucket, self._store, origin) if origin else "some of its rows"
            except BucketError as error:
                reasons.append(str(error))
                continue
            if lacking is None:
                return bucket.url
            reasons.append(f"{bucket.url} lacks {lacking}")
        if self.generations[name]:
            return None
        raise InvalidInputError(
            f"{name} is not known to be archived ({'; '.join(reasons)}). Run `archive` first, or give "
            "--without-archive to delete it all the same"
        )


def _noted_archives(store: Store) -> list[str]:
    notes = store.key_values(ARCHIVES)
    urls = (notes.read(name) for name in notes.names() if not name.startswith("."))
    return [url.decode(errors="replace") for url in urls if url]
