"""RunVouch's day: a Merkle tree over hex strings, and a chain from each day to the next."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, timedelta
from hashlib import sha256
from typing import Literal

import msgspec

from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.canonical import c14n
from arcaeon_instrument.ledger.lines import without_bom
from arcaeon_instrument.proof import tree
from arcaeon_instrument.store.protocol import Shelf

NOTHING_BEFORE = "0" * 64
SPEC = (
    "leaf = sha256(canonical JSON of a run's record); node = sha256(left hex + right hex), "
    "an odd node pairing with itself; chain_hash = sha256(prev:date:root); "
    "prev_file = sha256(the day file before); "
    "ledgers_root = RFC 6962 root over each ledger's salted checkpoint"
)
_DAY_FILE = re.compile(r"([0-9]{4}-[0-9]{2}-[0-9]{2})\.json")

Step = tuple[str, Literal["left", "right"]]  # a sibling, and its side


def hashed(text: str) -> str:
    return sha256(text.encode("utf-8", "surrogatepass")).hexdigest()


def _levels(leaves: list[str]) -> Iterator[list[str]]:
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
    *below, _ = _levels(leaves)
    return [
        (level[(index >> height) ^ 1], "left" if (index >> height) & 1 else "right")
        for height, level in enumerate(below)
    ]


def climb(leaf: str, path: Iterable[Step]) -> str:
    for sibling, side in path:
        leaf = hashed(sibling + leaf if side == "left" else leaf + sibling)
    return leaf


def chain_hash(prev: str, day: str, root: str) -> str:
    return hashed(f"{prev}:{day}:{root}")


def day_after(day: str) -> str:
    return (date.fromisoformat(day) + timedelta(days=1)).isoformat()


class Leaf(msgspec.Struct, omit_defaults=True):
    run_id: str
    leaf: str
    late: bool = False  # it ended on a day that was sealed already


class Opening(msgspec.Struct):
    """A ledger's checkpoint as a day sealed it. The salt keeps the day file from showing even that."""

    salt: str
    checkpoint: str

    @property
    def leaf(self) -> bytes:
        return tree.leaf_hash(f"{self.salt}\n{self.checkpoint}".encode())


def ledgers_root(openings: Sequence[Opening]) -> str:
    return tree.root_of([each.leaf for each in openings]).hex()


class Day(msgspec.Struct, omit_defaults=True):
    date: str
    root: str
    prev: str
    chain_hash: str
    n_runs: int
    leaves: list[Leaf]
    spec: str
    prev_file: str | None = None  # RunVouch's own days lack these two
    ledgers_root: str | None = None

    @staticmethod
    def sealing(day: str, leaves: Iterable[Leaf], before: bytes | None, openings: Sequence[Opening]) -> "Day":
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
        """The root alone cannot tell [a, b, c] from [a, b, c, c], and the chain hash leaves the count out."""
        leaves, ids = [each.leaf for each in self.leaves], [each.run_id for each in self.leaves]
        yield root_of(leaves) == self.root, "day file root recomputed from its leaves"
        yield chain_hash(self.prev, self.date, self.root) == self.chain_hash, "chain hash of the day"
        yield self.n_runs == len(leaves), "day file counts its runs truly"
        yield (
            len(set(leaves)) == len(leaves) and ids == sorted(set(ids)),
            "day file is in order, with no run or leaf twice",
        )

    def follows(self, before: bytes | None) -> bool:
        if before is None:
            return self.prev == NOTHING_BEFORE and self.prev_file in (None, NOTHING_BEFORE)
        earlier = Day.parse(before)
        same_bytes = self.prev_file is None or self.prev_file == sha256(before).hexdigest()
        return same_bytes and self.prev == earlier.chain_hash and earlier.date < self.date


def days_on(shelf: Shelf) -> list[str]:
    return [found[1] for name in shelf.names() if (found := _DAY_FILE.fullmatch(name))]
