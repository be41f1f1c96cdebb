"""The lines of a `.checkpoints` file."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import sha256

import msgspec

from arcaeon_instrument.ledger.lines import has_hole, without_bom

TAIL_BYTES = 256
_LONGEST_SIGNED = 1024
_LONGEST_COSIGNED = 128 << 10  # This allows for 32 witnesses with post-quantum signatures.
_END_OF_COSIGNED = b',"cosigned":true}'


class CheckpointRecord(msgspec.Struct, omit_defaults=True):
    """Only `checkpoint`, a signed note, is evidence. The rest lets a writer see damage without the tree."""

    ts: str
    checkpoint: str
    vkey: str
    length: int  # of the ledger, in bytes
    tail: str  # the digest of its last bytes
    cosigned: bool = False  # an earlier checkpoint again, with witnesses' signatures

    def line(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


_decode = msgspec.json.Decoder(CheckpointRecord).decode


def tail_digest(last_bytes: bytes) -> str:
    return sha256(last_bytes).hexdigest()[:32]


def parse_record(line: bytes) -> CheckpointRecord | None:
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
    """Passes over what is not a record. The verifier reports that."""
    return (record for line in lines if (record := parse_record(line)))


def newest_signed(lines_backward: Iterable[bytes]) -> CheckpointRecord | None:
    return next((record for record in records_in(lines_backward) if not record.cosigned), None)
