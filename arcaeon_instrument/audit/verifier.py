"""The one verifier. For each ledger it checks, in one pass:

1. that the file is there, and is the ledger that its name says;
2. the chain, row by row;
3. each envelope that it is given, against the digest in its row.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from arcaeon_instrument.audit.findings import Findings
from arcaeon_instrument.audit.report import LedgerReport
from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.ledger.verdict import VerifyResult, unreadable
from arcaeon_instrument.ledger.walk import ChainWalk
from arcaeon_instrument.store.folder import open_store, store_around
from arcaeon_instrument.store.protocol import Content, Snapshot, Store
from arcaeon_instrument.store.snapshots import snapshot_of

Progress = Callable[[str, int, int], None]  # a ledger, the bytes read, and the bytes in all


def ledgers_of(store: Store) -> list[LedgerName]:
    if names := store.ledgers():
        return names
    raise InvalidInputError(f"there are no ledgers in {store.location}; name a store with --store")


@dataclass
class Verifier:
    strict: bool = False
    progress: Progress | None = None

    def path(self, path: Path) -> list[LedgerReport]:
        """A store's folder, its `ledgers` folder, or one ledger file."""
        if not path.is_dir():
            return [self.file(path)]
        is_inner = path.resolve().name == "ledgers" and not (path / "ledgers").is_dir()
        return self.store(open_store(path.resolve().parent if is_inner else path))

    def store(self, store: Store) -> list[LedgerReport]:
        reports: list[LedgerReport] = []
        for name in ledgers_of(store):
            reports.append(report := self._in_store(store, name, str(name)))
            for earlier in reports[-name.generation : -1] if report.findings.ends_of_earlier else ():
                for call in report.findings.ends_of_earlier:
                    earlier.findings.unfinished.pop(call, None)
        return reports

    def file(self, path: Path) -> LedgerReport:
        """A file that is in its place in a store is checked with the store's other evidence."""
        if (around := store_around(path)) and path.is_file():
            report = self._in_store(*around, str(path))
            if _opened_as(report.findings) == around[1]:
                return report
        try:
            with snapshot_of(path) as snapshot:
                return self._walk(str(path), snapshot, None)
        except OSError as error:
            return LedgerReport(str(path), unreadable(error))

    def _in_store(self, store: Store, name: LedgerName, label: str) -> LedgerReport:
        try:
            with ExitStack() as stack:
                snapshot = stack.enter_context(store.snapshot(name))
                report = self._walk(label, snapshot, stack.enter_context(store.content(name.namespace)))
        except FileNotFoundError:
            return LedgerReport(label, VerifyResult(ok=None), faults=["the ledger's file is missing"])
        except OSError as error:
            return LedgerReport(label, unreadable(error))
        if report.chain.verified_scope == "empty":
            report.faults.append("the ledger has been emptied")
        elif (opened_as := _opened_as(report.findings)) not in (None, name):
            report.faults.insert(0, f"line 1: this file holds the ledger {opened_as}")
        return report

    def _walk(self, label: str, snapshot: Snapshot, content: Content | None) -> LedgerReport:
        walk = ChainWalk(lambda: self._watched(label, snapshot), strict=self.strict)
        findings = Findings()
        for row in walk:
            findings.take(row, walk.line, content)
        report = LedgerReport(label, walk.result(), findings, bounds=walk.bounds())
        if findings.first_altered:
            report.faults.append(f"line {findings.first_altered}: its content has been altered")
        if findings.content["missing"] and self.strict:
            report.faults.append(f"line {findings.first_missing}: its content is missing")
        elif findings.content["missing"]:
            report.bounds.append("content_missing")
        return report

    def _watched(self, label: str, snapshot: Snapshot) -> Iterator[bytes]:
        done = 0
        for chunk in snapshot.chunks():
            yield chunk
            done += len(chunk)
            if self.progress:
                self.progress(label, done, snapshot.size)


def _opened_as(findings: Findings) -> LedgerName | None:
    match findings.opening:
        case {"namespace": str(namespace), "generation": int(generation)}:
            return LedgerName(namespace, generation)
    return None
