"""The first and last stages of masking a text: searching it, normalising it, and replacing its secrets.

`Marks` finds every place that deserves a closer look in one pass. A `View` is the text without something
that hides its layout: colour codes, escapes, line numbers or one side of a diff. The other stages read plain
text only, and the view moves what they find back to the original. `masked` then puts in the markers.
"""

import re
import sys
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, AnyStr, NamedTuple, TypeVar, cast

from arcaeon_instrument._internal import forks

T = TypeVar("T")
_MOST_SLOW_STEPS = 20_000_000  # A step compares one mark with one byte.

Places = dict[bytes, list[int]]  # For each mark that a text has, these are the offsets at which it starts.
Edit = tuple[int, int, bytes]  # These are the start and end of a part of a text, and what replaces it.


class Found(NamedTuple):
    start: int
    end: int
    kind: str
    quote: bytes = b""  # This goes around the marker where a bare one would spoil the JSON that holds it.


class Runnable(Found):
    """A find that is one value in a file or a header, but that a shell would run as a command."""


def marker(kind: str) -> str:
    return f"[masked:{kind}]"


def masked(text: bytes, finds: Iterable[Found]) -> bytes:
    """Return the text with a marker in the place of each find. Finds that overlap share one marker."""
    pieces: list[bytes] = []
    done = 0
    for start, end, kind, quote in sorted(finds, key=lambda found: (found.start, -found.end)):
        if start >= done:
            pieces += (text[done:start], quote, marker(kind).encode(), quote)
        done = max(done, end)
    return b"".join([*pieces, text[done:]])


class _LazyPattern:
    def __init__(self, source: str | bytes) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, method := getattr(re.compile(self._source), name))
        return method


def pattern(source: AnyStr) -> re.Pattern[AnyStr]:
    """Return a pattern that is compiled at its first use, because a hook's process needs few of them."""
    return cast("re.Pattern[AnyStr]", _LazyPattern(source))


class TooMuchWork(Exception):
    """A value has more marks or secrets than its `Budget` allows."""


class Budget:
    """Limits the marks, edits and finds of one value, and with them the time and memory that it takes."""

    def __init__(self, left: int = sys.maxsize - 1) -> None:
        self.left = left

    def spend(self, amount: int) -> None:
        self.left -= amount
        if self.left < 0:
            raise TooMuchWork

    def take(self, items: Iterable[T], cost: int = 1) -> list[T]:
        self.spend(cost * len(taken := list(islice(items, self.left // cost + 1))))
        return taken


class Marks:
    """Searches for many marks at once. A mark in `words` matches in any case, and one in `exact` does not.

    With `width`, the marks are regular expressions that all match that many bytes.

    Hyperscan takes about 10 ms to import and compile, which is more than a short process spends on all its
    texts. So the marks are searched one by one, until that has cost about as much.
    """

    def __init__(self, words: Iterable[bytes] = (), exact: Iterable[bytes] = (), width: int = 0) -> None:
        self._is_caseless = dict.fromkeys(exact, False) | dict.fromkeys(words, True)
        self._marks, self._width = list(self._is_caseless), width
        self._widths = [width or len(mark) for mark in self._marks]
        self._slow_steps = 0
        self._database: Any = None
        self._new_scratch: Any = None
        self._idle_scratch: list[Any] = []  # Each search that is under way needs scratch space of its own.

    def places_in(self, text: bytes, budget: Budget) -> Places:
        if self._database is None:
            self._slow_steps += len(self._marks) * (len(text) + 200) * (20 if self._width else 1)
            if self._slow_steps < _MOST_SLOW_STEPS or not self._compile():
                return self._one_by_one(text, budget)
        try:
            scratch = self._idle_scratch.pop()
        except IndexError:
            scratch = self._new_scratch(self._database)
        places: Places = defaultdict(list)
        marks, widths, left = self._marks, self._widths, budget.left

        def on_match(number: int, start: int, end: int, flags: int, context: object) -> bool:
            nonlocal left
            places[marks[number]].append(end - widths[number])
            left -= 1
            return left < 0  # This stops the search.

        try:
            self._database.scan(text, on_match, 0, None, scratch)
        finally:
            budget.spend(budget.left - left)
        self._idle_scratch.append(scratch)
        return places

    def _compile(self) -> bool:
        try:
            with forks.postponed():
                import hyperscan
        except ImportError:  # Nothing can be imported while the interpreter shuts down.
            return False
        flags = [hyperscan.HS_FLAG_CASELESS * each for each in self._is_caseless.values()]
        database = hyperscan.Database()
        database.compile(self._marks, [*range(len(flags))], flags=flags, literal=not self._width)
        self._new_scratch = hyperscan.Scratch
        self._database = self._database or database  # Scratch space belongs to the first thread's database.
        return True

    def _one_by_one(self, text: bytes, budget: Budget) -> Places:
        places, lowered = {}, text.lower()
        for mark, is_caseless in self._is_caseless.items():
            searched, wanted = (lowered, mark.lower()) if is_caseless else (text, mark)
            if self._width and (starts := [each.start() for each in re.finditer(b"(?=%b)" % mark, text)]):
                places[mark] = budget.take(starts)
            elif not self._width and searched.find(wanted) >= 0:
                places[mark] = budget.take(occurrences(searched, wanted))
        return places


def occurrences(text: bytes, part: bytes) -> Iterator[int]:
    at = -1
    while (at := text.find(part, at + 1)) >= 0:
        yield at


def starts_of(marks: Iterable[bytes], places: Places) -> list[int]:
    return sorted(chain.from_iterable(places[mark] for mark in places.keys() & marks))


def line_around(text: bytes, at: int, reach: int = 4096) -> tuple[int, int]:
    """Return where the line starts and ends, without its line end. It looks no further than `reach`."""
    earliest, latest = max(0, at - reach), min(len(text), at + reach)
    end = text.find(b"\n", at, latest)
    return text.rfind(b"\n", earliest, at) + 1 or earliest, latest if end < 0 else end


class View:
    """A text after some edits, which must be in order and must not overlap."""

    def __init__(self, text: bytes, edits: list[Edit]) -> None:
        self.edits = edits
        self._starts: list[int] = []  # This says where each edit's replacement starts in the view.
        pieces: list[bytes] = []
        done = size = 0
        for start, end, replacement in self.edits:
            pieces += (text[done:start], replacement)
            self._starts.append(size + start - done)
            done, size = end, self._starts[-1] + len(replacement)
        self.text = b"".join([*pieces, text[done:]]) if pieces else text

    def in_original(self, finds: Iterable[Found]) -> Iterable[Found]:
        """Move finds to the original text. What was removed at the edges of a find stays outside it."""
        source = self._source
        moved = (type(each)(source(each.start)[0], source(each.end - 1)[1], each.kind) for each in finds)
        return moved if self.edits else finds

    def _source(self, at: int) -> tuple[int, int]:
        """Return the part of the original that became this byte of the view."""
        if (number := bisect_right(self._starts, at) - 1) < 0:
            return at, at + 1
        start, end, replacement = self.edits[number]
        beyond = at - self._starts[number] - len(replacement)
        return (start, end) if beyond < 0 else (end + beyond, end + beyond + 1)


COLOUR_MARKS = (b"\x1b", b"\\u001b", b"\\x1b", b"\\033[", b"\\e[", b"^[[")
# These escapes can hide another mark from the search.
ESCAPE_MARKS = (*(b"\\u00%d" % digit for digit in range(8)), b":\\/\\/", b"FALSE\\t", b"TRUE\\t")
HUNK_MARK = b"@@ -"

_ESC = rb"(?:\x1b|\\{1,8}(?:u001[bB]|x1[bB]|033|e)|\^\[)"
_COLOUR = pattern(rb"%b(?:\[[0-9;:?]{0,40}+[A-Za-z]|\(B|\]8;[^\s\x07\x1b]{0,500}+(?:\x07|\x1b\\))" % _ESC)
# This skips plain text and literals without a backslash, and then takes one literal that has one.
_ESCAPED_LITERAL = pattern(
    rb"""(?x)(?: [^"'\\]++ | (?<=\w)(?<!\b[bfr])' | "[^"\\\n]*+(?:"|(?!\\)) | '[^'\\\n]*+(?:'|(?!\\)) )*+
    (?: "((?:[^"\\\n]++|\\.)*+)"? | '((?:[^'\\\n]++|\\.)*+)'? | (\\) | \Z )"""
)
_ESCAPE = pattern(rb"""\\(?:u00([2-7][0-9a-fA-F])|([nrt"'\\/]))""")
_CONTROLS = bytes.maketrans(b"nrt", b"\n\r\t")
# These are the margins of `cat -n`, editors, `grep -n` and `git blame`.
_MARGIN = pattern(
    rb"""(?x)\n[ ]{0,8}+(?=[^\s0-9]{0,200}+[0-9])  # Most lines fail here, which is quick.
    (?: [0-9]{1,7}+(?: \t | \xe2\x86\x92 | [ ]{0,2}(?:\||\xe2\x94\x82)[ ]? |:(?![0-9]{2}:)|-(?![0-9]{2}-))
      | (?=[\w@-]{0,80}+[./])
        (?: [\w@./-]{1,200}+:[0-9]{1,7}+: | (?:[\w@./-]{1,200}?\.\w++|[\w@./-]{1,200})-[0-9]{1,7}+- )
      | \^?[0-9a-f]{7,40}+[ ][^\n()]{0,200}+\([^\n()]{1,200}+(?<=[0-9])\)[ ] )"""
)
ROW_WITH_AN_ID = pattern(rb"(?m)^[0-9]++([\t|])[^\n]*?\S\1")  # Its id looks like a line number.
_DIFF_LINE = pattern(rb"\n([-+ \\])[^\n]*+")


def colour_codes(text: bytes) -> Iterator[Edit]:
    return ((*code.span(), b"") for code in _COLOUR.finditer(text))


def escaped_literals(text: bytes, marks: list[int]) -> Iterator[Edit]:
    """Keep only the string literals that have both an escape and a mark, and undo one level of escaping."""
    done = line_end = 0
    for at in marks:
        if at < line_end:
            continue
        line_start, line_end = line_around(text, at, len(text))
        read_to = line_start
        while text.find(b"\\", read_to, line_end) >= 0:
            if not (literal := _ESCAPED_LITERAL.match(text, read_to, line_end)) or not literal.lastindex:
                break
            start, end = literal.span(literal.lastindex)
            if literal[3] and read_to == line_start:  # The line may have lost its opening quote.
                start, end = read_to, line_end
            read_to = max(end, literal.end())
            if bisect_left(marks, start) < bisect_left(marks, end) and _ESCAPE.search(text, start, end):
                yield done, start, b"\n\n"
                for escape in _ESCAPE.finditer(text, start, end):
                    plain = bytes([int(escape[1], 16)]) if escape[1] else escape[2].translate(_CONTROLS)
                    yield *escape.span(), plain
                done = end
    if done:
        yield done, len(text), b""


def without_margins(text: bytes, marks: list[int], *, is_a_diff: bool) -> Iterator[Iterator[Edit]]:
    """Yield the edits that leave numbered lines without their numbers, and each side of a unified diff."""
    lines = {text.rfind(b"\n", max(0, at - 4096), at) + 1 for at in marks}
    if any(_MARGIN.match(b"\n" + text[start : start + 512]) for start in lines):
        yield _without_numbers(text)
    for other_side in (b"+\\", b"-\\") if is_a_diff else ():
        yield ((*line.span(0 if line[1] in other_side else 1), b"") for line in _DIFF_LINE.finditer(text))


def _without_numbers(text: bytes) -> Iterator[Edit]:
    done = 0
    # The pattern starts with a line end, so the first line is given one. That moves each offset on by one.
    for margin in _MARGIN.finditer(b"\n" + text):
        yield done, margin.end() - 1, b"\n" if margin.start() == done + 1 else b"\n\n"
        done = line_around(text, margin.end() - 1, len(text))[1]
    if done:
        yield done, len(text), b""
