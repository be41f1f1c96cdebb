"""Cutting a ledger's bytes into lines. Only LF ends one."""

import codecs
from collections.abc import Iterable, Iterator

from arcaeon_instrument.ledger import canonical

SECTOR = 512
_WIDE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


class Unterminated(bytes):
    """A last line with no LF after it."""


def split_lines(chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Batches of lines, without their LF. A line past the limit is cut short, but stays past it."""
    pieces: list[bytes] = []
    held = 0
    for chunk in chunks:
        *lines, rest = chunk.split(b"\n")
        if lines:
            lines[0] = b"".join([*pieces, lines[0]])
            pieces, held = [], 0
            yield lines
        if held <= canonical.MAX_ROW_BYTES:
            pieces.append(rest)
            held += len(rest)
    if held:
        yield [Unterminated(b"".join(pieces))]


def without_bom(line: bytes) -> bytes:
    return type(line)(line.removeprefix(codecs.BOM_UTF8))


def stripped(line: bytes) -> bytes:
    """Without white space at either end, by Python's Unicode rule, as Arcaeon has it."""
    return line.decode("utf-8", "surrogateescape").strip().encode("utf-8", "surrogateescape")


def is_wide_text(first_line: bytes) -> bool:
    """Whether a file starts as UTF-16 or UTF-32 does."""
    return first_line.startswith(_WIDE_BOMS) or first_line[:4] in (b'{\0"\0', b'\0{\0"')


def has_cr_line_ends(line: bytes) -> bool:
    """Whether this is several rows, in a file that was saved with CR alone between them."""
    return b"}\r{" in line


def is_torn(fragment: bytes) -> bool:
    """Whether the bytes after the last LF are what a crash leaves: the start of a row, or zeros."""
    if len(fragment) > canonical.MAX_ROW_BYTES:
        return False
    if not fragment.startswith((b"{", b"\0")) or has_cr_line_ends(fragment):
        return False
    try:
        canonical.parse(fragment)
    except canonical.UnreadableJSON as error:
        return not isinstance(error, canonical.DuplicateKey)
    return False


def has_hole(line: bytes, offset: int) -> bool:
    """Whether a line's first zeros are an unwritten sector, or the rest of one that ended with a line."""
    zero = line.find(0)
    into_sector = (offset + zero) % SECTOR
    return zero >= 0 and not (zero and into_sector) and line.startswith(bytes(SECTOR - into_sector), zero)


def row_in(line: bytes) -> canonical.Row | None:
    """A line as the verifier would read it, unchecked."""
    try:
        value = canonical.parse(without_bom(line))
    except canonical.DuplicateKey as error:
        value = error.value
    except canonical.UnreadableJSON:
        return None
    return value if isinstance(value, dict) else None
