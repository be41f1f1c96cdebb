"""Working out the declaration that explains a broken line."""

from collections.abc import Callable, Iterable
from itertools import chain as concatenate
from itertools import islice

from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.canonical import MAX_ROW_BYTES
from arcaeon_instrument.ledger.chain import GENESIS, link, unsealed
from arcaeon_instrument.ledger.declarations import Declaration, line_digest
from arcaeon_instrument.ledger.lines import split_lines, without_bom
from arcaeon_instrument.ledger.walk import ChainWalk


def declaration_for(
    read: Callable[[], Iterable[bytes]], number: int, why: str, resume_prev: str | None
) -> Declaration:
    """Refuses a line that is missing or sound, and a `resume_prev` that would break the next row."""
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
    digest = line_digest(without_bom(orphan) if number == 1 else orphan)
    if isinstance(row.get("chain"), str):
        return Declaration(number, digest, why, resume_prev)

    # We go on from the last chained row, and Arcaeon from genesis. The next row shows who wrote it.
    later = (row for line in lines for row in walk.over([line]) if isinstance(row.get("chain"), str))
    following = next(later, None)
    fitting = [
        start
        for start in (resume_prev or before, before, GENESIS)
        if (link(start, unsealed(following)) == following["chain"] if following else start == before)
    ]
    if resume_prev and fitting and resume_prev not in fitting:
        raise InvalidInputError(f"the chain resumes from {fitting[0]} after line {number}, not {resume_prev}")
    return Declaration(number, digest, why, resume_prev or next(iter(fitting), before))
