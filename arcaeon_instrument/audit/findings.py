"""What a ledger's rows say beyond their chain: unfinished calls, gaps, crashes, and their content."""

from bisect import bisect_left
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from arcaeon_instrument.audit.envelopes import Envelopes, checked
from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.entries import place_of_envelope
from arcaeon_instrument.ledger.runs import holds_its_leaf

_MOST_MISSING_REMEMBERED = 200_000  # far more than a power cut takes


@dataclass
class Unfinished:
    call: str
    tool: str
    line: int


@dataclass
class Findings:
    signed_sizes: list[int] = field(default_factory=list)  # of the checkpoints, in order
    keys: dict[str, int] = field(default_factory=dict)  # the first line of each `key` row
    retirements: dict[int, int] = field(default_factory=dict)  # by line: the generation that it retires
    closed_at: int = 0
    false_leaf: int = 0
    last_line: int = 0
    retired_broken: list[int] = field(default_factory=list)
    opening: Row = field(default_factory=dict)  # the `ledger.open` row
    calls: int = 0
    unfinished: dict[str, Unfinished] = field(default_factory=dict)
    gaps: int = 0
    calls_in_gaps: int = 0
    has_open_gap: bool = False  # one of an unknown number of calls
    torn_tails: int = 0
    erasures: int = 0
    last_erasure: int = 0  # its line
    content: Counter[str] = field(default_factory=Counter)  # envelopes by state, "lost" included
    first_altered: int | None = None
    ends_of_earlier: set[str] = field(default_factory=set)  # calls that began in an earlier generation
    _missing: OrderedDict[str, int] = field(default_factory=OrderedDict)

    @property
    def first_missing(self) -> int | None:
        return next(iter(self._missing.values()), None)

    @property
    def alteration(self) -> str | None:
        if self.false_leaf:
            return f"line {self.false_leaf}: a run's record does not match its leaf"
        if 0 < self.closed_at < self.last_line:
            return f"line {self.closed_at + 1}: it was added after the ledger had ended"
        return f"line {self.first_altered}: its content has been altered" if self.first_altered else None

    def take(self, row: Row, line: int, content: Envelopes | None) -> None:
        self.last_line = line
        op, call = row.get("op"), row.get("call")
        if op == "tool.start" and type(call) is str:
            self.calls += 1
            self.unfinished[call] = Unfinished(call, str(row.get("tool")), line)
        elif op == "tool.end" and type(call) is str:
            if not self.unfinished.pop(call, None) and self.opening.get("generation", 1) != 1:
                self.ends_of_earlier.add(call)
        elif op == "gap":
            self.gaps += 1
            self.has_open_gap |= row.get("calls") is None
            self.calls_in_gaps += calls if type(calls := row.get("calls")) is int else 0
        elif op == "erased":
            self.erasures, self.last_erasure = self.erasures + 1, line
        elif op == "recovered":
            self._recovered(row, line)
        elif op == "ledger.close" and self.opening:
            self.closed_at = self.closed_at or line
        elif op == "run.end" and self.opening and not holds_its_leaf(row):
            self.false_leaf = self.false_leaf or line
        elif op == "key":
            self.keys.setdefault(str(row.get("vkey")), line)
        elif op == "retired" and type(generation := row.get("generation")) is int:
            self.retirements[line] = generation
            if row.get("broken"):
                self.retired_broken.append(generation)
        elif op == "ledger.open" and line == 1:
            self.opening = row
        if "artefact" in row and (place := place_of_envelope(row)):
            state = checked(content, place)[0]
            self.content[state] += 1
            if state == "altered":
                self.first_altered = self.first_altered or line
            elif state == "missing":
                self._missing[place.digest] = line
                if len(self._missing) > _MOST_MISSING_REMEMBERED:
                    self._missing.popitem(last=False)

    def _recovered(self, row: Row, line: int) -> None:
        # Content is on disk before it is signed, so no crash excuses the loss of any that was.
        earlier = bisect_left(self.signed_sizes, line)
        signed = self.signed_sizes[earlier - 1] if earlier else 0
        self.torn_tails += row.get("reason") == "torn_tail"
        for digest in lost if isinstance(lost := row.get("lost"), list) else ():
            if self._missing.get(str(digest), 0) > signed:
                del self._missing[digest]
                self.content.update({"missing": -1, "lost": 1})
