"""The files of sealed days, in RunVouch's format, and the index that lists them.

A day file holds a Merkle tree over the runs that ended on one UTC day, and a hash that chains it to the day
before. RunVouch's tree hashes hex strings and pairs an odd last node with itself, so it is not the RFC 6962
tree that ledgers use. We add two fields: the digest of the file before, and a root over every ledger's
checkpoint. The index only describes the days. Only the day files and their anchors prove anything.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from hashlib import sha256
from importlib.util import find_spec
from typing import Literal

import msgspec

from arcaeon_instrument._internal.ledger.canonical import c14n
from arcaeon_instrument._internal.ledger.lines import without_bom
from arcaeon_instrument._internal.ledger.runs import seconds
from arcaeon_instrument._internal.proof import merkle
from arcaeon_instrument._internal.store.protocol import KeyValueStore
from arcaeon_instrument.errors import InvalidInputError

NOTHING_BEFORE = "0" * 64
SPEC = (
    "leaf = sha256(canonical JSON of a run's record); node = sha256(left hex + right hex), "
    "an odd node pairing with itself; chain_hash = sha256(prev:date:root); "
    "prev_file = sha256(the day file before); "
    "ledgers_root = RFC 6962 root over each ledger's salted checkpoint"
)
INDEX = "index.json"
ON_TIME_SECONDS = 86_400
_DAY_FILE = re.compile(r"([0-9]{4}-[0-9]{2}-[0-9]{2})\.json")

# A step of a Merkle path is a sibling's hash, and the side on which that sibling lies.
Step = tuple[str, Literal["left", "right"]]


def hashed(text: str) -> str:
    return sha256(text.encode("utf-8", "surrogatepass")).hexdigest()


def _levels(leaves: list[str]) -> Iterator[list[str]]:
    """Yields each level of the tree, from the leaves up to the root."""
    while len(leaves) > 1:
        if len(leaves) % 2:
            leaves = [*leaves, leaves[-1]]
        yield leaves
        leaves = [hashed(left + right) for left, right in zip(leaves[::2], leaves[1::2], strict=True)]
    yield leaves or [hashed("")]


def root_of(leaves: list[str]) -> str:
    *_, (root,) = _levels(leaves)
    return root


def prove_leaf(index: int, leaves: list[str]) -> list[Step]:
    """Returns the Merkle path from the leaf at this index to the root."""
    *below, _ = _levels(leaves)
    return [
        (level[(index >> height) ^ 1], "left" if (index >> height) & 1 else "right")
        for height, level in enumerate(below)
    ]


def climb(leaf: str, path: Iterable[Step]) -> str:
    """Returns the root that the path leads to from this leaf."""
    for sibling, side in path:
        leaf = hashed(sibling + leaf if side == "left" else leaf + sibling)
    return leaf


def chain_hash(prev: str, day: str, root: str) -> str:
    return hashed(f"{prev}:{day}:{root}")


def day_of(unix_seconds: float) -> str:
    return datetime.fromtimestamp(unix_seconds, UTC).date().isoformat()


def day_after(day: str, days: int = 1) -> str:
    return (date.fromisoformat(day) + timedelta(days=days)).isoformat()


class Leaf(msgspec.Struct, omit_defaults=True):
    run_id: str
    leaf: str
    late: bool = False  # A late run ended on a day that was sealed already.


class Opening(msgspec.Struct):
    """A ledger's checkpoint as a day sealed it. The salt keeps anyone from guessing it from the root."""

    salt: str
    checkpoint: str

    @property
    def leaf(self) -> bytes:
        return merkle.leaf_hash(f"{self.salt}\n{self.checkpoint}".encode())


def ledgers_root(openings: Sequence[Opening]) -> str:
    return merkle.root_of([each.leaf for each in openings]).hex()


class Day(msgspec.Struct, omit_defaults=True):
    date: str
    root: str
    prev: str
    chain_hash: str
    n_runs: int
    leaves: list[Leaf]
    spec: str
    # RunVouch's own day files lack these two fields.
    prev_file: str | None = None
    ledgers_root: str | None = None

    @staticmethod
    def sealing(day: str, leaves: Iterable[Leaf], before: bytes | None, openings: Sequence[Opening]) -> "Day":
        """Returns the day that follows the file `before`, or the first day if that is None."""
        ordered = sorted(leaves, key=lambda leaf: leaf.run_id)
        root = root_of([each.leaf for each in ordered])
        prev = Day.parse(before).chain_hash if before else NOTHING_BEFORE
        prev_file = sha256(before).hexdigest() if before else NOTHING_BEFORE
        return Day(
            day,
            root,
            prev,
            chain_hash(prev, day, root),
            len(ordered),
            ordered,
            SPEC,
            prev_file,
            ledgers_root(openings),
        )

    @staticmethod
    def parse(data: bytes) -> "Day":
        try:
            day = msgspec.json.decode(without_bom(data), type=Day)
            day_after(day.date)
        except (ValueError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
            raise InvalidInputError(f"it is not a day file in UTF-8: {error}") from None
        return day

    def encoded(self) -> bytes:
        return c14n(msgspec.to_builtins(self)) + b"\n"

    def checks(self) -> Iterator[tuple[bool, str]]:
        """Yields each check of the file by itself, with whether it holds.

        The last two are needed because [a, b, c] and [a, b, c, c] have the same root, and because the chain
        hash does not cover the count.
        """
        leaves, ids = [each.leaf for each in self.leaves], [each.run_id for each in self.leaves]
        yield root_of(leaves) == self.root, "day file root recomputed from its leaves"
        yield chain_hash(self.prev, self.date, self.root) == self.chain_hash, "chain hash of the day"
        yield self.n_runs == len(leaves), "day file counts its runs truly"
        yield (
            len(set(leaves)) == len(leaves) and ids == sorted(set(ids)),
            "day file is in order, with no run or leaf twice",
        )

    def follows(self, before: bytes | None) -> bool:
        """Says whether this day chains to the file `before`, or is a first day if that is None."""
        if before is None:
            return self.prev == NOTHING_BEFORE and self.prev_file in (None, NOTHING_BEFORE)
        earlier = Day.parse(before)
        same_bytes = self.prev_file is None or self.prev_file == sha256(before).hexdigest()
        return same_bytes and self.prev == earlier.chain_hash and earlier.date < self.date


def days_on(shelf: KeyValueStore) -> list[str]:
    """Returns the dates of the day files that are there, oldest first."""
    return [found[1] for name in shelf.names() if (found := _DAY_FILE.fullmatch(name))]


def require_anchors_extra() -> None:
    if not (find_spec("opentimestamps") and find_spec("rfc3161_client")):
        raise InvalidInputError("anchors need an extra: pip install 'arcaeon-instrument[anchors]'")


def seconds_after(day: str, moment: float) -> float:
    """Returns how long after the end of the day this moment is."""
    return moment - seconds(f"{day_after(day)}T00:00Z")


class Anchor(msgspec.Struct):
    """What the index says about one timestamp of a day. The index has not verified it."""

    # An `attested` stamp names a Bitcoin block, and a `stamped` one holds an authority's token.
    status: Literal["missing", "pending", "attested", "stamped"] = "missing"
    at: str | None = None
    late: bool = False


class Listed(msgspec.Struct):
    """One day in the index."""

    date: str
    root: str
    chain_hash: str
    n_runs: int
    late_runs: int
    sha256: str
    # An anchor is None if nobody asked for one of that kind.
    ots: Anchor | None = None
    tsr: Anchor | None = None


class Index(msgspec.Struct):
    days: list[Listed]


def read_index(shelf: KeyValueStore) -> dict[str, Listed]:
    """Returns the index by date. One that is absent or damaged reads as empty, and is written again."""
    with suppress(ValueError, msgspec.MsgspecError):
        return {day.date: day for day in msgspec.json.decode(shelf.read(INDEX) or b"", type=Index).days}
    return {}


def write_index(shelf: KeyValueStore, index: dict[str, Listed]) -> None:
    encoded = msgspec.json.encode(Index(list(index.values()))) + b"\n"
    if index and encoded != shelf.read(INDEX):
        shelf.write(INDEX, encoded)


def listed_for(shelf: KeyValueStore, date: str) -> Listed:
    data = shelf.read(f"{date}.json") or b""
    day = Day.parse(data)
    late_runs = sum(each.late for each in day.leaves)
    return Listed(date, day.root, day.chain_hash, day.n_runs, late_runs, sha256(data).hexdigest())
