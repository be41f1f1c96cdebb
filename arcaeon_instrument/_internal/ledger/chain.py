"""The hash chain: making rows, and checking them.

Each row's `chain` value commits to that row's body and to every row before it. `seal` makes a row.
`ChainWalk` checks a ledger, and is the only place where a verdict on a chain is made. A broken line can be
explained by a later row, called a declaration. The ledger then verifies within a stated scope, but never in
full.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import chain as concatenate
from itertools import islice, repeat
from typing import Any

import msgspec

from arcaeon_instrument._internal.forks import cached_property
from arcaeon_instrument._internal.ledger import canonical
from arcaeon_instrument._internal.ledger.canonical import MAX_DEPTH, MAX_ROW_BYTES, Row
from arcaeon_instrument._internal.ledger.clock import now_to_the_second
from arcaeon_instrument._internal.ledger.lines import (
    Unterminated,
    has_cr_line_ends,
    is_torn,
    is_wide_text,
    split_lines,
    stripped,
    without_bom,
)
from arcaeon_instrument.errors import InvalidInputError, InvalidTypeError, UnverifiedLedgerError

GENESIS = "genesis"

DECLARATION_OP = "chain_break_declared"

_BACKSLASH, _BRACKET = b"\\["  # The operator `in` is much faster with a number on its left.
_CHAIN_BYTES = len(', "chain": ""') + 32
_BEFORE_CHAIN = slice(-_CHAIN_BYTES - len("}"))
_SHALLOW_BYTES = 5 * MAX_DEPTH  # Each nested object takes at least the five bytes of {"":}.
_decode = msgspec.json.Decoder(dict, float_hook=canonical.plain_float).decode
_NOT_PLAIN = (ValueError, RecursionError, msgspec.MsgspecError)


def link(previous: str, body: bytes) -> str:
    """Return the next chain value: the first 128 bits of SHA-256 over the previous value and this body."""
    return sha256(previous.encode("utf-8", "surrogatepass") + body).hexdigest()[:32]


def seal(previous: str, body: bytes) -> tuple[bytes, str]:
    """Return the line to append, which is `body` with `chain` as its last key, and that chain value."""
    chain = link(previous, body)
    return body[:-1] + f', "chain": "{chain}"}}\n'.encode(), chain


def unsealed(row: Row) -> bytes:
    """Return the body of a row that was read from a ledger."""
    return canonical.chain_body({key: value for key, value in row.items() if key != "chain"})


def body_of_record(record: Mapping[Any, Any]) -> bytes:
    """Return the body of a caller's record. Refuse a record that would not verify when it is read back."""
    if "chain" in record:
        raise InvalidInputError("the key 'chain' belongs to the ledger; give yours another name")
    try:
        # The record is read back before its keys are sorted, because 10 sorts after 2 but "10" before "2".
        body = canonical.chain_body(canonical.parse(_as_json(record)))
    except canonical.UnreadableJSON as error:
        raise InvalidInputError(f"the record cannot be a row: {error}") from None
    if len(body) + _CHAIN_BYTES > canonical.MAX_ROW_BYTES:
        raise InvalidInputError("the record is too long for a row; bind it as an artefact")
    return body


def _as_json(record: Mapping[Any, Any]) -> bytes:
    try:
        return json.dumps(record, ensure_ascii=False, allow_nan=False).encode()
    except TypeError as error:
        raise InvalidTypeError(f"the record is not JSON: {error}") from None
    except UnicodeEncodeError:
        raise InvalidInputError("the record holds a lone surrogate, which UTF-8 cannot store") from None
    except RecursionError:
        raise InvalidInputError(f"the record is nested deeper than {canonical.MAX_DEPTH} levels") from None
    except ValueError as error:
        cause = "NaN and Infinity are not JSON" if "float" in str(error) else error
        raise InvalidInputError(f"the record cannot be a row: {cause}") from None


@dataclass
class VerifyResult:
    """The verdict on a chain.

    `ok` is True if every row was checked, and False if there is a break. It is None if there is no break, but
    only `verified_scope` was checked.
    """

    ok: bool | None
    rows: int = 0
    chained: int = 0
    prechain: int = 0
    first_break: str | None = None
    breaks: int = 0
    verified_scope: str = "full"
    declared_breaks: int = 0
    declared: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.ok is True


def unreadable(error: OSError) -> VerifyResult:
    """Return the verdict on a ledger that could not be read."""
    return VerifyResult(ok=False, first_break=f"unreadable: {error}", breaks=1)


def scope(bounds: list[str]) -> str:
    """Return the `verified_scope` of a verdict that leaves these things unchecked."""
    return "bounded_" + "+".join(bounds) if bounds else "full"


@dataclass(frozen=True)
class Head:
    """A ledger's newest chain value and its number of rows, both from the same reading."""

    chain: str
    rows: int
    as_of: str
    ok: bool | None = True
    first_break: str | None = None

    def as_pin(self) -> str:
        """Return one line to publish where you cannot change it later."""
        self.require_unbroken()
        return f"arcaeon-ledger head chain={self.chain} rows={self.rows} as_of={self.as_of}"

    def require_unbroken(self) -> None:
        if self.ok is False:
            raise UnverifiedLedgerError(
                f"a broken ledger cannot be pinned ({self.first_break}); restore it, or declare the break"
            )


@dataclass(frozen=True)
class Declaration:
    """A statement that names a broken line, fixes its bytes by their digest, and says why it is broken."""

    line: int
    digest: str
    why: str
    resume_prev: str | None = None

    def as_record(self) -> Row:
        record = {
            "op": DECLARATION_OP,
            "orphan_line": self.line,
            "orphan_sha256": self.digest,
            "why": self.why,
        }
        return record if self.resume_prev is None else {**record, "resume_prev": self.resume_prev}


class ChainWalk:
    """Walks through a ledger from its first line, in constant memory, and keeps the verdict so far.

    `read` returns the ledger's bytes in chunks. It is called a second time only if the walk needs the
    declarations.
    """

    def __init__(self, read: Callable[[], Iterable[bytes]], *, strict: bool = False) -> None:
        self._read = read
        self._strict = strict
        self._result = VerifyResult(ok=None)
        self._torn = False
        self._wide = False
        self.line = 0  # This is the number of the last line that was walked.
        self.chain = GENESIS  # The next row has to link from this value.
        self.last_break = 0  # This is the number of the last broken line, whether or not it is declared.

    def __iter__(self) -> Iterator[Row]:
        """Yield every line that is a JSON object. `line` and `chain` describe the latest one."""
        for lines in split_lines(self._read()):
            yield from self.over(lines)

    def over(self, lines: list[bytes]) -> Iterator[Row]:
        """Walk through these next lines, and yield their rows."""
        result = self._result
        # The two fast paths only accept sound rows. `_judge` decides about every other line.
        sealed = _rows_if_sealed(lines, self.chain)
        for line, row in zip(lines, sealed or repeat(None), strict=False):
            self.line += 1
            if row := row or _row_if_sound(line, self.chain):
                self.chain = row["chain"]
                result.rows += 1
                result.chained += 1
                yield row
            elif (judged := self._judge(line)) is not None:
                yield judged

    def accept_through(self, line: int, chain: str) -> None:
        """Pass over the next lines, in which another walk from this point has found only sound rows."""
        self._result.rows += line - self.line
        self._result.chained += line - self.line
        self.line, self.chain = line, chain

    @property
    def first_break(self) -> str | None:
        return self._result.first_break

    def finish(self) -> VerifyResult:
        """Walk through the whole ledger, and return the verdict."""
        for lines in split_lines(self._read()):
            self.check(lines)
        return self.result()

    def check(self, lines: list[bytes]) -> int:
        """Walk through these next lines, and return how many rows they have."""
        return sum(1 for _ in self.over(lines))

    def result(self) -> VerifyResult:
        """Return the verdict on the lines so far."""
        result = self._result
        result.verified_scope = scope(self.bounds())
        if result.breaks:
            result.ok = False
        elif result.verified_scope != "full":
            result.ok = None
        elif not result.rows:
            return VerifyResult(ok=None, verified_scope="empty")
        else:
            result.ok = True
        if self._strict:
            result.declared = [
                f"line {declared.line}: declaration present, NOT honored (strict mode) ({declared.why})"
                for declared in sorted(self._declarations.values(), key=lambda declared: declared.line)
            ]
        return result

    def bounds(self) -> list[str]:
        """Return the names of what the walk passed over without checking it."""
        passed_over = {
            "prechain_skipped": self._result.prechain and not self._strict,
            "declared_break": self._result.declared_breaks,
            "torn_tail": self._torn,
        }
        return [name for name, happened in passed_over.items() if happened]

    def head(self) -> Head:
        result = self.result()
        ok = True if result.verified_scope == "empty" else result.ok
        return Head(self.chain, result.rows, now_to_the_second(), ok, result.first_break)

    def _judge(self, line: bytes) -> Row | None:
        """Check a line that the fast path did not accept. Return its row, if it has one."""
        if self.line == 1:
            self._wide = is_wide_text(line)
            line = without_bom(line)
        if len(line) <= MAX_ROW_BYTES and not stripped(line):
            return None
        if self._wide:
            self._count_break("not UTF-8 (the file is UTF-16 or UTF-32)")
            return None
        fault = None
        try:
            row = canonical.parse(line)
        except canonical.DuplicateKey as error:
            row, fault = error.value, str(error)
        except canonical.UnreadableJSON as error:
            if isinstance(line, Unterminated) and is_torn(line) and not self._strict:
                self._torn = True
            else:
                cause = " (rows end in CR alone; convert that to LF)" if has_cr_line_ends(line) else ""
                self._unlinked(line, f"{error}{cause}", resume=self.chain)
            return None
        if not isinstance(row, dict):
            self._unlinked(line, "not a JSON object", resume=self.chain)
            return None
        self._judge_row(line, row, fault)
        return row

    def _judge_row(self, line: bytes, row: Row, fault: str | None) -> None:
        result = self._result
        result.rows += 1
        claimed = row.get("chain")
        result.chained += claimed is not None
        if isinstance(claimed, str):
            if fault or claimed != link(self.chain, unsealed(row)):
                self._break(line, fault or "chain mismatch")
            # The walk continues from the claimed value, so that one edit does not break every later row.
            self.chain = claimed
        elif fault or claimed is not None:
            self._unlinked(line, fault or "non-string chain value", resume=self.chain)
        elif result.chained:
            self._unlinked(line, "unchained row after chain began", resume=GENESIS)
        else:
            result.prechain += 1
            if self._strict:
                self._count_break("unchained (prechain) row rejected in strict mode")

    def _unlinked(self, line: bytes, reason: str, *, resume: str) -> None:
        """Count a break on a line that has no chain value. A declaration says where the chain resumes."""
        if declared := self._break(line, reason):
            self.chain = declared.resume_prev or resume

    def _break(self, line: bytes, reason: str) -> Declaration | None:
        """Count a break on this line. If it has been declared, return the declaration."""
        declared = None
        if not self._strict and len(line) <= MAX_ROW_BYTES and self._declarations:
            declared = self._declarations.get((self.line, _line_digest(line)))
        if declared is None:
            self._count_break(reason)
        else:
            self.last_break = self.line
            self._result.declared_breaks += 1
            self._result.declared.append(f"line {self.line}: declared break ({declared.why})")
        return declared

    def _count_break(self, reason: str) -> None:
        self.last_break = self.line
        self._result.breaks += 1
        self._result.first_break = self._result.first_break or f"line {self.line}: {reason}"

    @cached_property
    def _declarations(self) -> dict[tuple[int, str], Declaration]:
        return _find_declarations(self._read())


def _rows_if_sealed(lines: list[bytes], chain: str) -> list[Row] | None:
    """Return the rows if every line is exactly what `seal` makes of a canonical body, linked from `chain`."""
    rows, chains, plain_rows, plain_bodies = [], [], [], []
    try:
        for line in lines:
            if (len(line) >= _SHALLOW_BYTES or _BRACKET in line) and _is_past_limits(line):
                return None
            body = line[_BEFORE_CHAIN] + b"}"
            chain = sha256(chain.encode() + body).hexdigest()[:32]
            if not line.endswith(f', "chain": "{chain}"}}'.encode()):
                return None
            try:
                row = _decode(body)
                plain_rows.append(row)
                plain_bodies.append(body)
            except _NOT_PLAIN:  # One such float, like a run's cost of 3e-06, must not slow the whole batch.
                row = canonical.parse(body)
                if canonical.chain_body(row) != body:
                    return None
            if not row or "chain" in row:
                return None
            rows.append(row)
            chains.append(chain)
        # Each body is one whole object, so the lists are equal only if each body is canonical.
        if canonical.plain_body(plain_rows) != b"[%b]" % b", ".join(plain_bodies):
            return None
    except _NOT_PLAIN:
        return None
    for row, claimed in zip(rows, chains, strict=True):
        row["chain"] = claimed
    return rows


def _row_if_sound(line: bytes, chain: str) -> Row | None:
    """Return the row if it links from `chain`. Its keys may have any order, as they do in Arcaeon's rows."""
    if (len(line) >= _SHALLOW_BYTES or _BRACKET in line) and _is_past_limits(line):
        return None
    try:
        row: Row = _decode(line)
        claimed = row.pop("chain")
        body = canonical.plain_body(row)
        if claimed != sha256(chain.encode() + body).hexdigest()[:32]:
            return None
    except (KeyError, *_NOT_PLAIN):
        return None
    # A repeated key leaves the body a colon short. Only an escaped colon could hide that.
    if line.count(b":") != body.count(b":") + 1 or (_BACKSLASH in line and b"\\u003" in line):
        return None
    row["chain"] = claimed
    return row


def _is_past_limits(line: bytes) -> bool:
    return len(line) > MAX_ROW_BYTES or canonical.too_deep(line)


def _line_digest(line: bytes) -> str:
    return sha256(stripped(line)).hexdigest()


def _find_declarations(chunks: Iterable[bytes]) -> dict[tuple[int, str], Declaration]:
    """Return a ledger's declarations, by the line and digest that they name. The last of each counts."""
    marker = DECLARATION_OP.encode()
    found = (_declaration_in(line) for lines in split_lines(chunks) for line in lines if marker in line)
    return {(declared.line, declared.digest): declared for declared in found if declared}


def _declaration_in(line: bytes) -> Declaration | None:
    try:
        row = canonical.parse(without_bom(line))
    except canonical.UnreadableJSON:
        return None
    match row:
        case {"chain": str(), "orphan_line": int(number), "orphan_sha256": str(digest), "why": str(why)}:
            if row.get("op") == DECLARATION_OP and why.strip():
                resume = row.get("resume_prev")
                return Declaration(number, digest, why, resume if isinstance(resume, str) else None)
    return None


def declaration_for(
    read: Callable[[], Iterable[bytes]], number: int, why: str, resume_prev: str | None
) -> Declaration:
    """Return the declaration that explains line `number`.

    Refuse a line that is missing or sound, and a `resume_prev` that would break the next row.
    """
    if not isinstance(why, str) or not why.strip():
        raise InvalidInputError("say why the line is broken: a declaration needs a reason")
    if not isinstance(number, int) or number < 1:
        raise InvalidInputError(f"line {number!r} is not in the ledger; lines count from 1")
    walk = ChainWalk(read)
    lines = concatenate.from_iterable(split_lines(read()))
    for line in islice(lines, number - 1):
        next(walk.over([line]), None)
    before = walk.chain
    orphan = next(lines, None)
    if orphan is None:
        raise InvalidInputError(f"line {number} is not in the ledger, which has {walk.line} lines")
    if len(orphan) > MAX_ROW_BYTES:
        raise InvalidInputError(f"line {number} is longer than a row may be, so it cannot be declared")
    row = next(walk.over([orphan]), {})
    if walk.last_break != number:
        if "torn_tail" in walk.bounds():
            raise InvalidInputError(
                f"line {number} is a torn last line and needs no declaration; the next append sets it aside"
            )
        raise InvalidInputError(f"line {number} is not broken, so there is nothing to declare")
    digest = _line_digest(without_bom(orphan) if number == 1 else orphan)
    if isinstance(row.get("chain"), str):
        return Declaration(number, digest, why, resume_prev)

    # After an unchained line, our writer links from the last chained row, but Arcaeon's links from genesis.
    # The next chained row shows which of them happened.
    later = (row for line in lines for row in walk.over([line]) if isinstance(row.get("chain"), str))
    following = next(later, None)
    fitting = [before]
    if following:
        starts = (resume_prev or before, before, GENESIS)
        fitting = [start for start in starts if link(start, unsealed(following)) == following["chain"]]
    if resume_prev and fitting and resume_prev not in fitting:
        raise InvalidInputError(f"the chain resumes from {fitting[0]} after line {number}, not {resume_prev}")
    return Declaration(number, digest, why, resume_prev or next(iter(fitting), before))
