"""The layout of an archive, and the format of a segment.

stores/STORE/ledgers/NAMESPACE/GENERATION/NUMBER.gz   the segments of a ledger
stores/STORE/seals/COLLECTION/NAME/SHA256             day seals, their openings, anchors and index
witness/                                              see `proof.witnesses.bucket`

A segment continues its ledger from where the one before it ended. It holds rows together with their content
and checkpoints, so one request stores all of them or none. Its name depends only on its number, so of two
archivers that race, one stores it and the other goes on from there.
"""

import gzip
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from io import BytesIO
from typing import NamedTuple

import msgspec

from arcaeon_instrument._internal.ledger.canonical import MAX_ROW_BYTES
from arcaeon_instrument._internal.ledger.chain import GENESIS
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.proof.notes import Origin
from arcaeon_instrument._internal.store.bucket import COUNTDOWN, countdown, counted_down
from arcaeon_instrument._internal.store.rules import SEAL_NAMES

STORES = "stores/"
# A store remembers each archive of it in this collection, so that `retire` can look there.
ARCHIVES = "archives"

FULL_SEGMENT_BYTES = 16 << 20  # A segment is stored as soon as its lines have this many bytes.
# After that there can still be one row, and its envelope in base64.
MOST_SEGMENT_BYTES = FULL_SEGMENT_BYTES + 3 * MAX_ROW_BYTES

# Each line of a segment starts with one of these. An envelope follows its row.
ROW, ENVELOPE, CHECKPOINT = b"r ", b"e ", b"c "

_FIRST_LINE = b"arcaeon segment 1"
_COMPRESSION_LEVEL = 4
_SEGMENT_NAME = re.compile(rf"{STORES}([^/]+)/ledgers/([^/]+)/([^/]+)/({COUNTDOWN})\.gz")
_SEAL_NAME = re.compile(rf"{STORES}[^/]+/seals/([^/]+)/([^/]+)/([0-9a-f]{{64}})")


class Position(msgspec.Struct, frozen=True):
    """Where a segment ends. It is kept in the object's metadata, and only archivers use it."""

    rows: int = 0
    length: int = 0  # This many bytes of the ledger are archived.
    checkpoints: int = 0  # This many bytes of its checkpoints are archived.
    chain: str = GENESIS

    def as_metadata(self) -> dict[str, str]:
        return {field: str(value) for field, value in msgspec.structs.asdict(self).items()}

    @staticmethod
    def in_metadata(metadata: dict[str, str]) -> "Position | None":
        counts = [metadata.get(field, "") for field in ("rows", "length", "checkpoints")]
        chain = metadata.get("chain", "")
        if all(re.fullmatch("[0-9]{1,15}", count) for count in counts) and chain.isalnum():
            rows, length, checkpoints = map(int, counts)
            return Position(rows, length, checkpoints, chain)
        return None


class SealFile(NamedTuple):
    """One state of a seal's file. The index and the anchors change, so the digest is in the name."""

    collection: str
    name: str
    digest: str

    def name_in(self, store: str) -> str:
        return f"{seals_folder(store)}{self.collection}/{self.name}/{self.digest}"

    @staticmethod
    def parse(name: str) -> "SealFile | None":
        found = _SEAL_NAME.fullmatch(name)
        if found and found[1] in SEAL_NAMES and re.fullmatch(SEAL_NAMES[found[1]], found[2]):
            return SealFile(found[1], found[2], found[3])
        return None


def seals_folder(store: str) -> str:
    return f"{STORES}{store}/seals/"


def ledgers_folder(store: str) -> str:
    return f"{STORES}{store}/ledgers/"


def segments_folder(origin: Origin) -> str:
    namespace, generation = origin.ledger
    return f"{ledgers_folder(origin.store)}{namespace}/{generation}/"


def segment_name(origin: Origin, number: int) -> str:
    return f"{segments_folder(origin)}{countdown(number)}.gz"


def parse_segment_name(name: str) -> tuple[LedgerName, int] | None:
    """Return the ledger and the number that a name gives, or None if it is not the name of a segment."""
    found = _SEGMENT_NAME.fullmatch(name)
    origin = found and Origin.parse(f"arcaeon/{found[1]}/{found[2]}/{found[3]}")
    return (origin.ledger, counted_down(found[4])) if found and origin else None


def pack(lines: Iterable[bytes]) -> bytes:
    return gzip.compress(b"\n".join([_FIRST_LINE, *lines, b""]), _COMPRESSION_LEVEL, mtime=0)


def unpack(data: bytes) -> list[bytes] | None:
    """Return a segment's lines, or None if these bytes are not a whole segment."""
    with suppress(OSError, EOFError, zlib.error), gzip.open(BytesIO(data)) as file:
        text = file.read(MOST_SEGMENT_BYTES + 1)
        if len(text) <= MOST_SEGMENT_BYTES and text.startswith(_FIRST_LINE + b"\n") and text.endswith(b"\n"):
            return text.split(b"\n")[1:-1]
    return None
