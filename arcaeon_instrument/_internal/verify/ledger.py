"""The one check of a single ledger, in a store or outside one.

Some rows excuse a fault: `erased` and `recovered` rows excuse absent content, and a `retired` row excuses an
absent generation. Anyone who can write to the store can add such a row. So it counts only if it was itself
checked to the standard that the user asked for, which `LedgerCheck.doubt_about` decides. An excuse may lie in
a later generation, so this module only collects those, and `verify.store` settles them.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from arcaeon_instrument._internal.holds import OPS_THAT_KEEP
from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.chain import ChainWalk, VerifyResult, unreadable
from arcaeon_instrument._internal.ledger.entries import Place, place_of_envelope
from arcaeon_instrument._internal.ledger.lines import split_lines
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.ledger.runs import holds_its_leaf
from arcaeon_instrument._internal.proof.notes import Origin
from arcaeon_instrument._internal.proof.witnesses.pins import PinCheck
from arcaeon_instrument._internal.reading import MISSING_LEDGER, ContentReader, content_reader, erasure_keys
from arcaeon_instrument._internal.store.ledger_file import snapshot_of
from arcaeon_instrument._internal.store.protocol import Snapshot, Store
from arcaeon_instrument._internal.verify.results import Findings, LedgerReport, UnfinishedCall
from arcaeon_instrument._internal.verify.signatures import Evidence, RootCheck, judge_signatures
from arcaeon_instrument._internal.verify.witnesses import (
    Opener,
    judge_witnessing,
    needs_witnesses,
    rows_after_sightings,
)

# This is far more envelopes than a power cut can take.
_MOST_MISSING_REMEMBERED = 200_000
_FIELDS_OF_A_SEAL_ROW = {"op", "date", "sha256", "ts", "chain"}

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


@dataclass(slots=True)
class AbsentContent:
    """The envelopes that are gone and that one key of an `erased` row claims, by their rows' lines."""

    first_line: int
    last_line: int
    count: int = 0


class RowCheck:
    """Checks what each row says and the content that it binds. The chain is checked elsewhere.

    The rows of a ledger that has a checkpoint are its non-blank lines, so `number` counts those. Messages
    name the `line` instead, which is what a person finds in an editor.
    """

    def __init__(self, durable_sizes: Sequence[int] = ()) -> None:
        """`durable_sizes` are the sizes at which the ledger was signed or witnessed, in rising order."""
        self.findings = Findings()
        self.number = 0
        self.closed_at = 0
        self.key_rows: dict[str, int] = {}  # This has the number of the first `key` row for each key.
        self.sealed_days: set[tuple[str, str]] = set()  # This has the date and digest of each `sealed` row.
        self.ends_of_earlier_calls: set[str] = set()  # These calls began in an earlier generation.
        # The next four are the excuses, and the absent content that relies on an erasure.
        self.erasures: dict[str, tuple[int, int]] = {}  # This has the number and line of each key's last row.
        self.retirements: dict[int, int] = {}  # This maps a row's number to the generation that it retires.
        self.last_recovery = 0
        self.claimed_as_erased: dict[str, AbsentContent] = {}
        # These are the holds, periods and removals, each with its line.
        self.retention_rows: list[tuple[int, Row]] = []
        self._durable_sizes = durable_sizes
        self._last_line = self._false_leaf = self._first_altered = 0
        self._missing: OrderedDict[str, tuple[int, int]] = OrderedDict()

    @property
    def alteration(self) -> str | None:
        """Describes the first sign that a row or its content was changed, if there is any so far."""
        if self._false_leaf:
            return f"line {self._false_leaf}: a run's record does not match its leaf"
        if 0 < self.closed_at < self._last_line:
            return f"line {self.closed_at + 1}: it was added after the ledger had ended"
        if self._first_altered:
            return f"line {self._first_altered}: its content has been altered"
        return None

    def take(self, row: Row, line: int, content: ContentReader) -> None:
        self.number += 1
        self._last_line = line
        found = self.findings
        op, call = row.get("op"), row.get("call")
        if op == "sealed" and row.keys() == _FIELDS_OF_A_SEAL_ROW:
            found.trailing_seal_rows += 1
            self.sealed_days.add((str(row["date"]), str(row["sha256"])))
            return
        found.trailing_seal_rows = 0
        if op == "tool.start" and type(call) is str:
            found.calls += 1
            found.unfinished[call] = UnfinishedCall(call, str(row.get("tool")), line)
        elif op == "tool.end" and type(call) is str:
            if not found.unfinished.pop(call, None) and found.opening.get("generation", 1) != 1:
                self.ends_of_earlier_calls.add(call)
        else:
            self._take_other(op, row, line)
        if "artefact" in row and (place := place_of_envelope(row)):
            state = content.read(place)[0]
            found.content[state] += 1
            if state != "intact":
                self._take_absent(state, place, line, content)

    def finish(self) -> None:
        if self._missing:
            _, self.findings.first_missing = next(iter(self._missing.values()))

    def _take_other(self, op: object, row: Row, line: int) -> None:
        found = self.findings
        if op in (*OPS_THAT_KEEP, "erased", "retired"):
            self.retention_rows.append((line, row))
        if op == "gap":
            calls = row.get("calls")
            found.gaps += 1
            found.has_open_gap |= calls is None
            found.calls_in_gaps += calls if type(calls) is int else 0
        elif op == "erased":
            found.erasures += 1
            self.erasures.update(dict.fromkeys(erasure_keys(row), (self.number, line)))
        elif op == "recovered":
            self._take_recovery(row)
        elif op == "retired" and type(row.get("generation")) is int:
            self.retirements[self.number] = row["generation"]
            if row.get("broken"):
                found.retired_broken.append(row["generation"])
        elif op == "key":
            self.key_rows.setdefault(str(row.get("vkey")), self.number)
        elif op == "ledger.open" and line == 1:
            found.opening = row
        # A plain Arcaeon ledger has no opening row, and may use these two ops for something else.
        elif op == "ledger.close" and found.opening:
            self.closed_at = self.closed_at or line
        elif op == "run.end" and found.opening and not holds_its_leaf(row):
            self._false_leaf = self._false_leaf or line

    def _take_absent(self, state: str, place: Place, line: int, content: ContentReader) -> None:
        if state == "altered":
            self._first_altered = self._first_altered or line
        elif state == "missing":
            self._missing[place.digest] = (self.number, line)
            if len(self._missing) > _MOST_MISSING_REMEMBERED:
                self._missing.popitem(last=False)
        elif state == "erased":
            key = content.erasure_key_for(place) or ""
            absent = self.claimed_as_erased.setdefault(key, AbsentContent(line, line))
            absent.last_line = line
            absent.count += 1

    def _take_recovery(self, row: Row) -> None:
        self.findings.torn_tails += row.get("reason") == "torn_tail"
        # Content is on disk before its row is signed, so no crash excuses the loss of signed content.
        earlier = bisect_left(self._durable_sizes, self.number)
        durable_through = self._durable_sizes[earlier - 1] if earlier else 0
        lost = row.get("lost")
        for digest in map(str, lost) if isinstance(lost, list) else ():
            if digest in self._missing and self._missing[digest][0] > durable_through:
                del self._missing[digest]
                self.findings.content.update({"missing": -1, "lost": 1})
                self.last_recovery = self.number


class LedgerCheck:
    """Checks one ledger against its evidence. `report` is complete once `steps` has been run to its end."""

    def __init__(
        self, source: Source, evidence: Evidence, *, strict: bool = False, require: Collection[str] = ()
    ) -> None:
        self._source, self._evidence = source, evidence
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
        for lines in split_lines(snapshot.chunks()):
            for row in walk.over(lines):
                rows.take(row, walk.line, content)
                if rows.number == pins.due:
                    pins.meet(walk)
                if rows.number in timed:
                    _note_time(row, rows, timed, written_at)
            roots.take(lines)
            self.first_fault = walk.first_break or roots.mismatch or rows.alteration
            work = sum(map(len, lines)) + len(lines)
            self.bytes_done += work
            yield work
        rows.finish()
        report.chain, report.bounds = walk.result(), walk.bounds()
        report.faults += roots.faults()
        if unmet := pins.unmet(rows.number):
            report.faults.append(unmet.detail)
        if rows.alteration:
            report.faults.append(rows.alteration)
        return written_at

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


def _note_time(row: Row, rows: RowCheck, timed: set[int], written_at: dict[int, object]) -> None:
    """Keeps the time of a row that followed a witnessing, under the number of the first such row.

    A `sealed` row does not wait for a witness, so the next row after it is timed in its place.
    """
    if rows.findings.trailing_seal_rows:
        timed.add(rows.number + 1)
        return
    number = rows.number
    while number in timed and number not in written_at:
        written_at[number] = row.get("ts")
        number -= 1
