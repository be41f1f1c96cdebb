"""The one check of a single ledger, in a store or outside one.

Some rows excuse a fault: `erased` and `recovered` rows excuse absent content, and a `retired` row excuses an
absent generation. Anyone who can write to the store can add such a row. So it counts only if it was itself
checked to the standard that the user asked for, which `LedgerCheck.doubt_about` decides. An excuse may lie in
a later generation, so this module only collects those, and `verify.store` settles them.
"""

from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.chain import ChainWalk, VerifyResult, unreadable
from arcaeon_instrument._internal.ledger.lines import row_in, split_lines
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.proof.notes import Origin
from arcaeon_instrument._internal.proof.witnesses.pins import PinCheck
from arcaeon_instrument._internal.reading import MISSING_LEDGER, ContentReader, content_reader
from arcaeon_instrument._internal.store.ledger_file import snapshot_of
from arcaeon_instrument._internal.store.protocol import Snapshot, Store
from arcaeon_instrument._internal.verify.results import LedgerReport
from arcaeon_instrument._internal.verify.rows import (
    Block,
    BlockChecker,
    RowCheck,
    SoundBlock,
    blocks_of,
    chain_claimed_by,
    is_a_seal_row,
    next_line_start,
)
from arcaeon_instrument._internal.verify.signatures import Evidence, RootCheck, judge_signatures
from arcaeon_instrument._internal.verify.witnesses import (
    Opener,
    judge_witnessing,
    needs_witnesses,
    rows_after_sightings,
)

# A smaller ledger is checked before workers would have started.
_SMALLEST_FOR_WORKERS = 4 << 20

Doubt = Literal["unsigned", "unwitnessed"]


def no_content() -> AbstractContextManager[ContentReader]:
    return nullcontext(ContentReader(None))


class Source(NamedTuple):
    """Says where a ledger, its checkpoints and its content are read from."""

    label: str
    ledger: Opener
    checkpoints: Opener
    content: Callable[[], AbstractContextManager[ContentReader]] = no_content
    name: LedgerName | None = None  # A file outside a store has no such name.

    @staticmethod
    def in_store(store: Store, name: LedgerName) -> "Source":
        return Source(
            str(name),
            partial(store.snapshot, name),
            partial(store.checkpoints, name),
            partial(content_reader, store, name.namespace),
            name,
        )

    @staticmethod
    def at(path: Path) -> "Source":
        checkpoints = path.with_suffix(".checkpoints")
        return Source(str(path), partial(snapshot_of, path), partial(snapshot_of, checkpoints))


class LedgerCheck:
    """Checks one ledger against its evidence. `report` is complete once `steps` has been run to its end."""

    def __init__(
        self,
        source: Source,
        evidence: Evidence,
        *,
        strict: bool = False,
        require: Collection[str] = (),
        workers: int = 1,
    ) -> None:
        self._source, self._evidence, self._workers = source, evidence, workers
        self._strict, self._require = strict, require
        self.report = LedgerReport(
            source.label, VerifyResult(ok=None), faults=evidence.faults, notes=evidence.notes
        )
        self.rows = RowCheck()
        self.bytes_done = self.bytes_in_all = 0
        self.first_fault: str | None = None  # This is set as soon as the pass meets a fault.

    def steps(self) -> Iterator[int]:
        """Does the check piece by piece, and yields the work of each piece in bytes."""
        source, report = self._source, self.report
        try:
            # 1. Check the signature of each checkpoint. This comes before any row is read, so that a live
            #    writer can only be ahead of the checkpoints.
            has_checkpoints = yield from self._read_checkpoints(self._evidence)
            # 2. In one pass over the rows, check the chain, every claimed root, every pin, and the content.
            with source.ledger() as snapshot, source.content() as content:
                written_at = yield from self._check_rows(snapshot, content)
            # 3. Decide who signed the rows, and who witnessed them.
            judge_signatures(self._evidence, report.findings.opening, report.attestation)
            judge_witnessing(self._evidence, written_at, report.attestation)
            # 4. Decide whether absent content is accounted for.
            self._judge_content()
            for bound in self._evidence.bounds:
                self.leave_unchecked(bound)
            # 5. In a store, check that this is the ledger which the store made under this name.
            if source.name:
                self._judge_name(source.name, has_checkpoints)
        except OSError as error:
            if source.name and isinstance(error, FileNotFoundError):
                report.faults.insert(0, MISSING_LEDGER)
            else:
                report.chain = unreadable(error)
        self.first_fault = report.verdict.first_break

    def doubt_about(self, number: int) -> Doubt | None:
        """Says how the row of this number falls short of the standard that the user asked for, if it does."""
        evidence, attestation = self._evidence, self.report.attestation
        needs_trusted_key = bool(evidence.trust and evidence.trust.logs)
        if needs_trusted_key and attestation.key_is != "given":
            return "unsigned"
        if (needs_trusted_key or "signed" in self._require) and number > attestation.signed_through:
            return "unsigned"
        if (
            needs_witnesses(evidence) or "witnessed" in self._require
        ) and number > attestation.witnessed_through:
            return "unwitnessed"
        return None

    def leave_unchecked(self, bound: str, fault: str | None = None) -> None:
        self.report.leave_unchecked(bound, strict=self._strict, fault=fault)

    def report_missing_content(self) -> None:
        first = self.report.findings.first_missing
        self.leave_unchecked("content_missing", f"line {first}: its content is missing")

    def _read_checkpoints(self, evidence: Evidence) -> Generator[int, None, bool]:
        """Returns whether the ledger has a file of checkpoints."""
        with suppress(FileNotFoundError, NotADirectoryError), self._source.checkpoints() as snapshot:
            yield from evidence.read_checkpoints(snapshot)
            return True
        return False

    def _check_rows(
        self, snapshot: Snapshot, content: ContentReader
    ) -> Generator[int, None, dict[int, object]]:
        """Returns the times of the rows that had to wait for a witness."""
        evidence, report = self._evidence, self.report
        walk = ChainWalk(snapshot.chunks, strict=self._strict)
        roots, pins = RootCheck(evidence.claims), PinCheck(evidence.pins)
        sizes = [claim.size for claim in evidence.claims] + [pin.size for pin in evidence.pins]
        rows = self.rows = RowCheck(sorted(sizes))
        report.findings = rows.findings
        self.bytes_in_all = snapshot.size
        timed, written_at = rows_after_sightings(evidence), dict[int, object]()

        def stop_at(row: Row, number: int) -> None:
            if number == pins.due:
                pins.meet(walk)
            if number in timed:
                _note_time(row, number, timed, written_at)

        def progress(work: int) -> int:
            self.first_fault = walk.first_break or roots.mismatch or rows.alteration
            self.bytes_done += work
            return work

        for (start, end, chain_before), sound in self._blocks(snapshot, walk, bool(pins.due or timed)):
            # A worker has numbered the rows by their lines, and took the chain value before them on trust.
            if sound and chain_before == walk.chain and rows.number == walk.line:
                for number, line in enumerate(sound.lines, rows.number + 1):
                    if number == pins.due or number in timed:
                        walk.accept_through(number, chain_claimed_by(line))
                        stop_at(row_in(line) or {}, number)
                rows.add(sound.rows)
                walk.accept_through(rows.number, sound.chain)
                roots.take_hashes(sound.leaf_hashes)
                yield progress(end - start)
                continue
            for lines in split_lines(snapshot.chunks(start, end)):
                for row in walk.over(lines):
                    rows.take(row, walk.line, content)
                    if rows.number == pins.due or rows.number in timed:
                        stop_at(row, rows.number)
                roots.take(lines)
                yield progress(sum(map(len, lines)) + len(lines))
        rows.finish()
        report.chain, report.bounds = walk.result(), walk.bounds()
        report.faults += roots.faults()
        if unmet := pins.unmet(rows.number):
            report.faults.append(unmet.detail)
        if rows.alteration:
            report.faults.append(rows.alteration)
        return written_at

    def _blocks(
        self, snapshot: Snapshot, walk: ChainWalk, needs_lines: bool
    ) -> Iterator[tuple[Block, SoundBlock | None]]:
        """Yields the ledger's blocks in order, with what a worker has found in them, if one has."""
        if self._workers == 1 or snapshot.size < _SMALLEST_FOR_WORKERS:
            yield Block(0, snapshot.size, walk.chain), None
            return
        from arcaeon_instrument._internal.parallel import in_workers  # It is slow to import.

        # The workers need the opening row, so the first line is always checked here.
        second_line = next_line_start(snapshot, 0)
        yield Block(0, second_line, walk.chain), None
        opening, needs_tree = self.rows.findings.opening, bool(self._evidence.claims)
        check = BlockChecker(snapshot, self._source.content, opening, needs_tree, needs_lines)
        yield from in_workers(check, blocks_of(snapshot, second_line, walk.chain), self._workers)

    def _judge_content(self) -> None:
        content = self.report.findings.content
        if content["missing"]:
            self.report_missing_content()
        if content["lost"] and self._strict:
            self.report.faults.append("content was lost in a crash")
        elif content["lost"] and (doubt := self.doubt_about(self.rows.last_recovery)):
            self.leave_unchecked(f"recovery_{doubt}")

    def _judge_name(self, name: LedgerName, has_checkpoints: bool) -> None:
        report = self.report
        origin = Origin.of(report.findings.opening)
        if report.chain.verified_scope == "empty":
            report.faults.insert(0, "the ledger has been emptied")
        elif origin and origin.ledger != name:
            report.faults.insert(0, f"line 1: this file holds the ledger {origin.ledger}")
        elif not origin and has_checkpoints:
            report.faults.append("line 1: this is not the ledger that the store made under that name")
        elif not has_checkpoints or self._has_lost_checkpoints(origin):
            self.leave_unchecked("checkpoints_missing")
        elif not report.attestation.signed_by:
            self.leave_unchecked("unsigned")

    def _has_lost_checkpoints(self, origin: Origin | None) -> bool:
        if self._has_a_checkpoint_before_each_key_row(self._evidence, origin):
            return False
        # A live writer may have added the checkpoint since step 1, so read them once more.
        again = Evidence()
        for _ in self._read_checkpoints(again):
            pass
        return not self._has_a_checkpoint_before_each_key_row(again, origin)

    def _has_a_checkpoint_before_each_key_row(self, evidence: Evidence, origin: Origin | None) -> bool:
        """A `key` row is written after that key's first checkpoint, so it shows that there was one."""
        first_signed = {str(key): size for key, size in evidence.first_signed.items()}
        own = {vkey: number for vkey, number in self.rows.key_rows.items() if vkey.startswith(f"{origin}+")}
        return all(first_signed.get(vkey, number) < number for vkey, number in own.items())


def _note_time(row: Row, number: int, timed: set[int], written_at: dict[int, object]) -> None:
    """Keeps the time of a row that followed a witnessing, under the number of the first such row.

    A `sealed` row does not wait for a witness, so the next row after it is timed in its place.
    """
    if is_a_seal_row(row):
        timed.add(number + 1)
        return
    while number in timed and number not in written_at:
        written_at[number] = row.get("ts")
        number -= 1
