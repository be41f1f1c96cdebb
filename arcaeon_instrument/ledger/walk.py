"""Checking a chain: the one place where its verdict is made."""

from binascii import hexlify
from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256

import msgspec

from arcaeon_instrument.forks import cached_property
from arcaeon_instrument.ledger import canonical
from arcaeon_instrument.ledger.canonical import MAX_DEPTH, MAX_ROW_BYTES, Row
from arcaeon_instrument.ledger.chain import GENESIS, link, unsealed
from arcaeon_instrument.ledger.clock import now_to_the_second
from arcaeon_instrument.ledger.declarations import Declaration, find_declarations, line_digest
from arcaeon_instrument.ledger.lines import (
    Unterminated,
    has_cr_line_ends,
    is_torn,
    is_wide_text,
    split_lines,
    stripped,
    without_bom,
)
from arcaeon_instrument.ledger.shapes import SEAL_BYTES, Shapes, is_plain
from arcaeon_instrument.ledger.verdict import Head, VerifyResult, scope

_BACKSLASH, _BRACKET = b"\\["  # `in` is several times as fast with a number on its left
_decode = msgspec.json.Decoder(dict, float_hook=canonical.plain_float).decode


class ChainWalk:
    """Walks a ledger from its first line, in flat memory, and keeps the verdict so far.

    `read` gives the ledger's bytes. It is called a second time only if the walk needs the declarations.
    """

    def __init__(self, read: Callable[[], Iterable[bytes]], *, strict: bool = False) -> None:
        self._read = read
        self._strict = strict
        self._result = VerifyResult(ok=None)
        self._shapes = Shapes()
        self._torn = False
        self._wide = False
        self.line = 0  # the number of the last line walked
        self.chain = GENESIS  # what the next row has to link from
        self.last_break = 0  # the number of the last line with a break, declared or not

    def __iter__(self) -> Iterator[Row]:
        """Every line that is a JSON object. While a row is held, `line` and `chain` describe it."""
        for lines in split_lines(self._read()):
            yield from self.over(lines)

    def over(self, lines: list[bytes]) -> Iterator[Row]:
        """Walk these next lines."""
        result, plain_body = self._result, canonical.plain_body
        for line in lines:
            self.line += 1
            # A sound row takes this short way. It can only accept; `_judge` decides all the others.
            try:
                if len(line) > MAX_ROW_BYTES:
                    raise ValueError
                row = _decode(line)
                claimed = row.pop("chain")
                body = plain_body(row)
                colons = line.count(b":")
                sound = (
                    claimed == sha256(self.chain.encode() + body).hexdigest()[:32]
                    # A repeated key takes a colon out of the body. Only an escaped colon could put one back.
                    and colons == body.count(b":") + 1
                    and (_BACKSLASH not in line or b"\\u003" not in line)
                    and ((colons < MAX_DEPTH and _BRACKET not in line) or not canonical.too_deep(line))
                )
            except (ValueError, KeyError, RecursionError, msgspec.MsgspecError):
                sound = False
            if sound:
                self.chain = row["chain"] = claimed
                result.rows += 1
                result.chained += 1
                yield row
            elif (judged := self._judge(line)) is not None:
                yield judged

    @property
    def first_break(self) -> str | None:
        return self._result.first_break

    def finish(self) -> VerifyResult:
        """Walk the whole ledger and give the verdict."""
        for lines in split_lines(self._read()):
            self.check(lines)
        return self.result()

    def check(self, lines: list[bytes]) -> int:
        """Walk these next lines, and give only the number of rows."""
        before, left = self._result.rows, iter(lines)
        are_plain = max(map(len, lines)) <= MAX_ROW_BYTES and is_plain(b"".join(lines))
        while (line := self._past_known_shapes(left, are_plain=are_plain)) is not None:
            for row in self.over([line]):
                if self.last_break != self.line and "chain" in row and is_plain(line):
                    self._shapes.learn(line, row)
        return self._result.rows - before

    def _past_known_shapes(self, lines: Iterator[bytes], *, are_plain: bool) -> bytes | None:
        """A shorter way still, since nobody wants the rows. Gives the first line that it cannot accept."""
        shapes, chain = self._shapes, self.chain.encode("utf-8", "surrogatepass")
        rows, other, last = 0, None, shapes.last
        for line in lines:
            if are_plain or (len(line) <= MAX_ROW_BYTES and is_plain(line)):
                shape = last.next if last.next.fits(line) else shapes.other_after(last, line)
                claimed = line[-34:-2]
                if shape and hexlify(sha256(chain + line[:-SEAL_BYTES] + b"}").digest()[:16]) == claimed:
                    chain, rows, last = claimed, rows + 1, shape
                    continue
            other = line
            break
        shapes.last = last
        if rows:
            self.chain, self.line = chain.decode(), self.line + rows
            self._result.rows += rows
            self._result.chained += rows
        return other

    def result(self) -> VerifyResult:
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
        """What the walk passed over without checking it."""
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
            # Going on from the claimed value keeps one edit from breaking every later row.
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
        """A break on a line with no chain value. If declared, the walk resumes where that says."""
        if declared := self._break(line, reason):
            self.chain = declared.resume_prev or resume

    def _break(self, line: bytes, reason: str) -> Declaration | None:
        declared = None
        if not self._strict and len(line) <= MAX_ROW_BYTES and self._declarations:
            declared = self._declarations.get((self.line, line_digest(line)))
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
        return find_declarations(self._read())
