"""Checking what a ledger's rows say, and the content that they bind.

A long ledger is checked in blocks, by worker processes. A worker can only confirm that a block is sound. Any
block about which there is more to say is checked again in the ordinary way, so that a verdict never depends
on the number of workers.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from arcaeon_instrument._internal.forks import cached_property
from arcaeon_instrument._internal.holds import OPS_THAT_KEEP
from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.chain import ChainWalk
from arcaeon_instrument._internal.ledger.entries import Place, place_of_envelope
from arcaeon_instrument._internal.ledger.lines import row_in, split_lines
from arcaeon_instrument._internal.ledger.runs import holds_its_leaf
from arcaeon_instrument._internal.reading import ContentReader, erasure_keys
from arcaeon_instrument._internal.store.protocol import Snapshot
from arcaeon_instrument._internal.verify.results import Findings, UnfinishedCall
from arcaeon_instrument._internal.verify.signatures import leaf_hashes

# This is far more envelopes than a power cut can take.
_MOST_MISSING_REMEMBERED = 200_000
_FIELDS_OF_A_SEAL_ROW = {"op", "date", "sha256", "ts", "chain"}
_BLOCK_BYTES = 2 << 20
_PROBE_BYTES = 1 << 13  # The end of a line is looked for in steps of this size.
# `RowCheck` has something to note about rows with these ops, and the order in which it sees them matters.
_NOTABLE_OPS = (*OPS_THAT_KEEP, "gap", "erased", "recovered", "retired", "key", "ledger.open", "ledger.close")


def is_a_seal_row(row: Row) -> bool:
    return row.get("op") == "sealed" and row.keys() == _FIELDS_OF_A_SEAL_ROW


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
        self.ends_of_earlier_calls: set[str] = set()  # These calls began in an earlier generation or block.
        # The next four are the excuses, and the absent content that relies on an erasure.
        self.erasures: dict[str, tuple[int, int]] = {}  # This has the number and line of each key's last row.
        self.retirements: dict[int, Row] = {}  # This has the `retired` rows, by their numbers.
        self.last_recovery = 0
        self.claimed_as_erased: dict[str, AbsentContent] = {}
        # These are the holds, periods and removals, each with its line.
        self.retention_rows: list[tuple[int, Row]] = []
        # In a block, this has the number of each notable row, and the row. `add` takes them in order.
        self._notable: list[tuple[int, Row]] | None = None
        self._durable_sizes = durable_sizes
        self._last_line = self._false_leaf = self._first_altered = 0
        self._missing: OrderedDict[str, tuple[int, int]] = OrderedDict()

    @staticmethod
    def of_a_block(opening: Row) -> "RowCheck":
        """Returns a check of some later rows, which counts them from 1. `add` joins it to the rows before."""
        check = RowCheck()
        check.findings.opening, check._notable = opening, []
        return check

    @property
    def can_be_added(self) -> bool:
        """Says whether this block's rows can be judged without knowing the rows before them."""
        has_recovery = any(row["op"] == "recovered" for _, row in self._notable or ())
        return not (self.alteration or self._missing or has_recovery)

    def add(self, block: "RowCheck") -> None:
        """Does what taking each of the block's rows would have done. Its lines are not blank."""
        found, more, before = self.findings, block.findings, self.number
        for call in block.ends_of_earlier_calls:
            self._take_end(call)
        for call, started in more.unfinished.items():
            found.unfinished[call] = UnfinishedCall(call, started.tool, before + started.line)
        found.calls += more.calls
        found.content.update(more.content)
        is_all_seals = more.trailing_seal_rows == block.number
        found.trailing_seal_rows = more.trailing_seal_rows + is_all_seals * found.trailing_seal_rows
        self.sealed_days |= block.sealed_days
        for key, absent in block.claimed_as_erased.items():
            earlier = self.claimed_as_erased.setdefault(key, AbsentContent(before + absent.first_line, 0))
            earlier.last_line = before + absent.last_line
            earlier.count += absent.count
        for number, row in block._notable or ():
            self.number = before + number
            self._take_notable(row["op"], row, self.number)
        self.number = self._last_line = before + block.number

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
        if op == "sealed" and is_a_seal_row(row):
            found.trailing_seal_rows += 1
            self.sealed_days.add((str(row["date"]), str(row["sha256"])))
            return
        found.trailing_seal_rows = 0
        if op == "tool.start" and type(call) is str:
            found.calls += 1
            found.unfinished[call] = UnfinishedCall(call, str(row.get("tool")), line)
        elif op == "tool.end" and type(call) is str:
            self._take_end(call)
        elif op in _NOTABLE_OPS:
            if self._notable is None:
                self._take_notable(op, row, line)
            else:
                self._notable.append((self.number, row))
        # A plain Arcaeon ledger has no opening row, and may use this op for something else.
        elif op == "run.end" and found.opening and not holds_its_leaf(row):
            self._false_leaf = self._false_leaf or line
        if "artefact" in row and (place := place_of_envelope(row)):
            state = content.read(place, row)[0]
            found.content[state] += 1
            if state != "intact":
                self._take_absent(state, place, line, content)

    def finish(self) -> None:
        if self._missing:
            _, self.findings.first_missing = next(iter(self._missing.values()))

    def _take_end(self, call: str) -> None:
        found = self.findings
        if not found.unfinished.pop(call, None):
            has_earlier_rows = self._notable is not None or found.opening.get("generation", 1) != 1
            if has_earlier_rows:
                self.ends_of_earlier_calls.add(call)

    def _take_notable(self, op: object, row: Row, line: int) -> None:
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
            self.retirements[self.number] = row
            if row.get("broken"):
                found.retired_broken.append(row["generation"])
        elif op == "key":
            self.key_rows.setdefault(str(row.get("vkey")), self.number)
        elif op == "ledger.open" and line == 1:
            found.opening = row
        # A plain Arcaeon ledger has no opening row, and may use this op for something else.
        elif op == "ledger.close" and found.opening:
            self.closed_at = self.closed_at or line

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


class Block(NamedTuple):
    """The offsets of some whole lines of a ledger, and the chain value that the line before them claims."""

    start: int
    end: int
    chain_before: str


class SoundBlock(NamedTuple):
    """What a worker found in a block whose lines are all sound rows."""

    rows: RowCheck
    chain: str
    leaf_hashes: list[bytes]
    lines: list[bytes]  # These are given only if a witness has something to say about single rows.


def blocks_of(snapshot: Snapshot, start: int, chain: str) -> Iterator[Block]:
    """Divides the rest of a ledger into blocks. It reads only the last line of each."""
    while start < snapshot.size:
        last_line = next_line_start(snapshot, start + _BLOCK_BYTES)
        end = next_line_start(snapshot, last_line)
        yield Block(start, end, chain)
        start, chain = end, chain_claimed_by(next(split_lines(snapshot.chunks(last_line, end)), [b""])[0])


def next_line_start(snapshot: Snapshot, offset: int) -> int:
    """Returns the offset after the next LF, or the ledger's size if there is none."""
    for start in range(offset, snapshot.size, _PROBE_BYTES):
        if length := b"".join(snapshot.chunks(start, start + _PROBE_BYTES)).find(b"\n") + 1:
            return start + length
    return snapshot.size


def chain_claimed_by(line: bytes) -> str:
    return str((row_in(line) or {}).get("chain"))


@dataclass
class BlockChecker:
    """Reads and checks blocks in a worker, which keeps the ledger's content open until it exits."""

    snapshot: Snapshot
    open_content: Callable[[], AbstractContextManager[ContentReader]]
    opening: Row
    needs_tree: bool
    needs_lines: bool

    @cached_property
    def _content(self) -> ContentReader:
        self._stack = ExitStack()
        return self._stack.enter_context(self.open_content())

    def __call__(self, block: Block) -> SoundBlock | None:
        walk, rows, content = ChainWalk(tuple, strict=True), RowCheck.of_a_block(self.opening), self._content
        # The walk starts after line 1, because only a ledger's first line may have a byte order mark.
        walk.line, walk.chain = 1, block.chain_before
        sound_lines, hashes = [], []
        for lines in split_lines(self.snapshot.chunks(block.start, block.end)):
            for row in walk.over(lines):
                rows.take(row, walk.line - 1, content)
            if self.needs_tree:
                hashes += leaf_hashes(lines, at_start=False)
            if self.needs_lines:
                sound_lines += lines
        if walk.first_break or rows.number != walk.line - 1 or not rows.can_be_added:
            return None
        return SoundBlock(rows, walk.chain, hashes, sound_lines)
