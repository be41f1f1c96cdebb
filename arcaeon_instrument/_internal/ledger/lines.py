"""The lines of a ledger and of its file of checkpoints, and what a crash can do to them.

Only LF ends a line. A crash can leave a last line that is cut short, which is called torn. A power cut can
also keep a later sector of a file and lose an earlier one, which then reads as zeros and is called a hole.
"""

import codecs
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from io import BytesIO

import msgspec

from arcaeon_instrument._internal.ledger import canonical

SECTOR = 512

TAIL_BYTES = 256  # A checkpoint record has the digest of this many bytes from the end of its ledger.

_WIDE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)

_LONGEST_SIGNED = 1024
_LONGEST_COSIGNED = 128 << 10  # This allows for 32 witnesses with post-quantum signatures.
_END_OF_COSIGNED = b',"cosigned":true}'


class Unterminated(bytes):
    """A last line that has no LF after it."""


def split_lines(chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Yield batches of lines, without their LF.

    To bound memory, a line that is longer than a row may be is cut. What is left of it is still too long.
    """
    pieces: list[bytes] = []
    held = 0
    for chunk in chunks:
        # This is `chunk.split`, but finds the line ends with `memchr`, which is twice as fast for our rows.
        lines = [line[:-1] for line in BytesIO(chunk)]
        rest = chunk[chunk.rfind(b"\n") + 1 :]
        if rest:
            lines.pop()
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
    """Return the line without Unicode white space at either end, as Arcaeon strips it."""
    return line.decode("utf-8", "surrogateescape").strip().encode("utf-8", "surrogateescape")


def is_wide_text(first_line: bytes) -> bool:
    """Return whether a file starts as UTF-16 or UTF-32 does."""
    return first_line.startswith(_WIDE_BOMS) or first_line[:4] in (b'{\0"\0', b'\0{\0"')


def has_cr_line_ends(line: bytes) -> bool:
    """Return whether this is several rows, from a file that has only CR between them."""
    return b"}\r{" in line


def is_torn(fragment: bytes) -> bool:
    """Return whether the bytes after the last LF are what a crash leaves: part of a row, or zeros."""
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
    """Return whether the first zeros in a line, which starts at `offset`, are a sector that was not written.

    They have to fill a whole sector, or else run from the start of the line to the end of its sector.
    """
    zero = line.find(0)
    into_sector = (offset + zero) % SECTOR
    return zero >= 0 and not (zero and into_sector) and line.startswith(bytes(SECTOR - into_sector), zero)


def row_in(line: bytes) -> canonical.Row | None:
    """Return the row in a line as the verifier would read it, or None. Its chain is not checked."""
    try:
        value = canonical.parse(without_bom(line))
    except canonical.DuplicateKey as error:
        value = error.value
    except canonical.UnreadableJSON:
        return None
    return value if isinstance(value, dict) else None


def json_line(value: object, *, spaced: bool = True) -> str:
    """Return a line of JSON for output, with nothing that a terminal could obey or take for a line's end."""
    try:
        line = msgspec.json.encode(value)
        if line.isascii() and 0x7F not in line:
            return f"{(msgspec.json.format(line, indent=0) if spaced else line).decode()}\n"
    except ValueError:
        pass
    return f"{json.dumps(value, separators=None if spaced else (',', ':'))}\n"


class CheckpointRecord(msgspec.Struct, omit_defaults=True):
    """One line of a `.checkpoints` file.

    Only `checkpoint`, which is a signed note, is evidence. The other fields let a writer notice damage
    without building the Merkle tree.
    """

    ts: str
    checkpoint: str
    vkey: str
    length: int  # This is the ledger's size in bytes.
    tail: str  # This is the digest of the ledger's last `TAIL_BYTES`.
    cosigned: bool = False  # If true, this repeats an earlier checkpoint and adds witnesses' signatures.

    def line(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


_decode = msgspec.json.Decoder(CheckpointRecord).decode


def tail_digest(last_bytes: bytes) -> str:
    return sha256(last_bytes).hexdigest()[:32]


def parse_record(line: bytes) -> CheckpointRecord | None:
    """Return the record in a line, or None if the line is damaged."""
    with suppress(ValueError, RecursionError, msgspec.MsgspecError):
        return _decode(without_bom(line))
    return None


def is_holed_record(last_line: bytes, offset: int) -> bool:
    """Return whether the last line, which starts at `offset`, is one record that a power cut spoiled.

    Each record is synced before the next is written, so a power cut can spoil only one. A line that is too
    long for one record, or that shows parts of two, is damage.
    """
    surviving_end = last_line.rpartition(b"\0")[2][-len(_END_OF_COSIGNED) :]
    longest = _LONGEST_COSIGNED if _END_OF_COSIGNED.endswith(surviving_end) else _LONGEST_SIGNED
    is_one_record = len(last_line) <= longest and last_line.count(b'"vkey":') <= 1
    return is_one_record and has_hole(last_line, offset)


def records_in(lines: Iterable[bytes]) -> Iterator[CheckpointRecord]:
    """Yield the records, and skip every other line. The verifier reports those."""
    return (record for line in lines if (record := parse_record(line)))


def newest_signed(lines_backward: Iterable[bytes]) -> CheckpointRecord | None:
    """Return the newest record that is not a cosigned copy of an earlier one."""
    return next((record for record in records_in(lines_backward) if not record.cosigned), None)
