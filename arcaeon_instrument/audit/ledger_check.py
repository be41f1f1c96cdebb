"""The one check of a ledger. In this order:

1. its checkpoints' signatures, before any row, so that a live writer can only be ahead of them;
2. in one pass over the rows: the chain, every claimed root, every pin, and each envelope that it is given;
3. who signed, and who witnessed.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from arcaeon_instrument.audit.custody import judge_custody
from arcaeon_instrument.audit.envelopes import Envelopes, envelopes_of
from arcaeon_instrument.audit.evidence import Evidence
from arcaeon_instrument.audit.findings import Findings
from arcaeon_instrument.audit.report import MISSING, LedgerReport
from arcaeon_instrument.audit.tree_check import TreeCheck
from arcaeon_instrument.ledger.lines import split_lines
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.ledger.verdict import VerifyResult, unreadable
from arcaeon_instrument.ledger.walk import ChainWalk
from arcaeon_instrument.proof.checkpoints import Origin
from arcaeon_instrument.proof.witnesses.pin_check import PinCheck
from arcaeon_instrument.store.protocol import Snapshot, Store
from arcaeon_instrument.store.snapshots import snapshot_of

Opener = Callable[[], AbstractContextManager[Snapshot]]


class Source(NamedTuple):
    label: str
    ledger: Opener
    checkpoints: Opener
    content: Callable[[], AbstractContextManager[Envelopes | None]] = nullcontext
    name: LedgerName | None = None  # if it is in a store

    @staticmethod
    def in_store(store: Store, name: LedgerName) -> "Source":
        content = partial(envelopes_of, store, name.namespace)
        return Source(
            str(name), partial(store.snapshot, name), partial(store.checkpoints, name), content, name
        )

    @staticmethod
    def at(path: Path) -> "Source":
        return Source(
            str(path), partial(snapshot_of, path), partial(snapshot_of, path.with_suffix(".checkpoints"))
        )


class LedgerCheck:
    def __init__(self, source: Source, evidence: Evidence, *, strict: bool = False) -> None:
        self._source, self._evidence, self._strict = source, evidence, strict
        self.report = LedgerReport(
            source.label, VerifyResult(ok=None), faults=evidence.faults, notes=evidence.notes
        )
        self.done = self.size = 0  # bytes of the ledger
        self.first_fault: str | None = None  # known as soon as the pass meets it

    def steps(self) -> Iterator[int]:
        """Yields the work done, in bytes. Afterwards `report` is complete."""
        try:
            has_checkpoints = yield from self._read_checkpoints(self._evidence)
            with self._source.ledger() as snapshot, self._source.content() as content:
                yield from self._pass_over(snapshot, content)
            if self._source.name:
                self._judge_place(self._source.name, has_checkpoints)
        except OSError as error:
            if self._source.name and isinstance(error, FileNotFoundError):
                self.report.faults.insert(0, MISSING)
            else:
                self.report.chain = unreadable(error)
        self.first_fault = self.report.verdict.first_break

    def _read_checkpoints(self, evidence: Evidence) -> Generator[int, None, bool]:
        with suppress(FileNotFoundError, NotADirectoryError), self._source.checkpoints() as snapshot:
            yield from evidence.read_checkpoints(snapshot)
            return True
        return False

    def _pass_over(self, snapshot: Snapshot, content: Envelopes | None) -> Iterator[int]:
        evidence, report = self._evidence, self.report
        walk = ChainWalk(snapshot.chunks, strict=self._strict)
        tree, pins = TreeCheck(evidence.claims), PinCheck(evidence.pins)
        findings = report.findings = Findings(evidence.signed_sizes)
        self.size, rows, timed = snapshot.size, 0, evidence.rows_after_sightings()
        for lines in split_lines(snapshot.chunks()):
            for row in walk.over(lines):
                findings.take(row, walk.line, content)
                rows += 1
                if rows == pins.due:
                    pins.meet(walk)
                if rows in timed:
                    evidence.written_at[rows] = row.get("ts")
            tree.take(lines)
            self.first_fault = walk.first_break or tree.mismatch or findings.alteration
            work = sum(map(len, lines)) + len(lines)
            self.done += work
            yield work
        report.chain, report.bounds = walk.result(), walk.bounds()
        report.faults += tree.faults()
        if unmet := pins.unmet(rows):
            report.faults.append(unmet.detail)
        if findings.alteration:
            report.faults.append(findings.alteration)
        if findings.content["missing"]:
            self._leave("content_missing", f"line {findings.first_missing}: its content is missing")
        if findings.content["lost"] and self._strict:
            report.faults.append("content was lost in a crash")
        report.custody = judge_custody(evidence, findings.opening)
        if report.custody.key_is == "given" and findings.last_erasure > report.custody.signed_through:
            self._leave("erasure_unsigned")  # anyone could have added that row, to excuse signed content
        for bound in evidence.bounds:
            self._leave(bound)

    def _judge_place(self, name: LedgerName, has_checkpoints: bool) -> None:
        report, origin = self.report, Origin.of(self.report.findings.opening)
        if report.chain.verified_scope == "empty":
            report.faults.insert(0, "the ledger has been emptied")
        elif origin and origin.ledger != name:
            report.faults.insert(0, f"line 1: this file holds the ledger {origin.ledger}")
        elif not origin and has_checkpoints:
            report.faults.append("line 1: this is not the ledger that the store made under that name")
        elif not has_checkpoints or self._has_lost_checkpoints(origin):
            self._leave("checkpoints_missing")

    def _has_lost_checkpoints(self, origin: Origin | None) -> bool:
        if self._signs_before_each_key_row(self._evidence, origin):
            return False
        again = Evidence()  # the checkpoint may have come since they were read
        for _ in self._read_checkpoints(again):
            pass
        return not self._signs_before_each_key_row(again, origin)

    def _signs_before_each_key_row(self, evidence: Evidence, origin: Origin | None) -> bool:
        """A `key` row is written after that key's first checkpoint."""
        signed = {str(key): size for key, size in evidence.first_signed.items()}
        keys = self.report.findings.keys.items()
        return all(signed.get(vkey, line) < line for vkey, line in keys if vkey.startswith(f"{origin}+"))

    def _leave(self, bound: str, fault: str | None = None) -> None:
        self.report.leave_unchecked(bound, strict=self._strict, fault=fault)
