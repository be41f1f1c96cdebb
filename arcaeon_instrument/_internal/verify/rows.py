"""Checking what a ledger's rows say, and the content that they bind.

A long ledger is checked in blocks, by worker processes. A worker can only confirm that a block is sound. Any
block about which there is more to say is checked again in the ordinary way, so that a verdict never depends
on the number of workers.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from arcaeon_instrument._internal.holds import OPS_THAT_KEEP
from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.chain import ChainWalk
from arcaeon_instrument._internal.ledger.entries import Place, place_of_envelope
from arcaeon_instrument._internal.ledger.lines import row_in
from arcaeon_instrument._internal.ledger.runs import holds_its_leaf
from arcaeon_instrument._internal.reading import ContentReader, erasure_keys
from arcaeon_instrument._internal.verify.results import Findings, UnfinishedCall
from arcaeon_instrument._internal.verify.signatures import leaf_hashes

# This is far more envelopes than a power cut can take.
_MOST_MISSING_REMEMBERED = 200_000
_FIELDS_OF_A_SEAL_ROW = {"op", "date", "sha256", "ts", "chain"}
_BLOCK_BYTES = 1 << 20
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
    def of_a_block(opening: Row, rows_before: int) -> "RowCheck":
        """Returns a check of some later rows, which `add` joins to the check of the rows before them."""
        check = RowCheck()
        check.findings.opening, check.number, check._notable = opening, rows_before, []
        return check

    @property
    def can_be_added(self) -> bool:
        """Says whether this block's rows can be judged without knowing the rows before them."""
        has_recovery = any(row["op"] == "recovered" for _, row in self._notable or ())
        return not (self.alteration or self._missing or has_recovery)

    def add(self, block: "RowCheck") -> None:
        """Does what taking each of the block's rows would have done. Its lines are not blank."""
        found, more = self.findings, block.findings
        for call in block.ends_of_earlier_calls:
            self._take_end(call)
        found.unfinished |= more.unfinished
        found.calls += more.calls
        found.content.update(more.content)
        is_all_seals = more.trailing_seal_rows == block.number - self.number
        found.trailing_seal_rows = more.trailing_seal_rows + is_all_seals * found.trailing_seal_rows
        self.sealed_days |= block.sealed_days
        for key, absent in block.claimed_as_erased.items():
            earlier = self.claimed_as_erased.setdefault(key, AbsentContent(absent.first_line, 0))
            earlier.last_line = absent.last_line
            earlier.count += absent.count
        for number, row in block._notable or ():
            self.number = number
            self._take_notable(row["op"], row, number)
        self.number = self._last_line = block.number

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
    """Some lines of a ledger, with the number of lines and the chain value before them."""

    lines: list[bytes]
    lines_before: int
    chain_before: str


class SoundBlock(NamedTuple):
    """What a worker found in a block whose lines are all sound rows."""

    rows: RowCheck
    leaf_hashes: list[bytes]


def blocks_of(batches: Iterable[list[bytes]], lines_before: int, chain: str) -> Iterator[Block]:
    """Joins batches of lines into blocks. A block's chain value is only what the line before it claims."""
    lines: list[bytes] = []
    size = 0
    for batch in batches:
        lines += batch
        size += sum(map(len, batch))
        if size >= _BLOCK_BYTES:
            yield Block(lines, lines_before, chain)
            lines_before += len(lines)
            chain = chain_claimed_by(lines[-1])
            lines, size = [], 0
    if lines:
        yield Block(lines, lines_before, chain)


def chain_claimed_by(line: bytes) -> str:
    return str((row_in(line) or {}).get("chain"))


class BlockChecker:
    """Checks blocks in a worker, which keeps the ledger's content open until it exits."""

    def __init__(
        self, content: Callable[[], AbstractContextManager[ContentReader]], opening: Row, *, needs_tree: bool
    ) -> None:
        self._open_content, self._opening, self._needs_tree = content, opening, needs_tree
        self._content: ContentReader | None = None
        self._stack = ExitStack()

    def __call__(self, block: Block) -> SoundBlock | None:
        content = self._content = self._content or self._stack.enter_context(self._open_content())
        walk = ChainWalk(tuple, strict=True)
        walk.line, walk.chain = block.lines_before, block.chain_before
        rows = RowCheck.of_a_block(self._opening, block.lines_before)
        for row in walk.over(block.lines):
            rows.take(row, walk.line, content)
        if walk.first_break or rows.number != walk.line or not rows.can_be_added:
            return None
        return SoundBlock(rows, leaf_hashes(block.lines, at_start=False) if self._needs_tree else [])
