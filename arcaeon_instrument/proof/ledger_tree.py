"""A ledger's tree as of a checkpoint, at a cost that does not grow with the ledger."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import count
from typing import TypeVar

from arcaeon_instrument.errors import DamagedLedgerError
from arcaeon_instrument.ledger.chain import GENESIS
from arcaeon_instrument.ledger.lines import row_in, split_lines
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.ledger.walk import ChainWalk
from arcaeon_instrument.proof import tree
from arcaeon_instrument.proof.blocks import BLOCK_LEVEL, BLOCK_ROWS, Block, BlockCache, calls_in, save_blocks
from arcaeon_instrument.proof.checkpoints import Checkpoint
from arcaeon_instrument.proof.leaves import leaves_in
from arcaeon_instrument.store.protocol import Snapshot, Store

T = TypeVar("T")


def with_tree(
    store: Store, name: LedgerName, checkpoint: Checkpoint | None, use: Callable[["LedgerTree"], T]
) -> T:
    """Whatever comes from the cache is checked. If it fails, the ledger itself decides."""

    def attempt(cache: BlockCache) -> T:
        with closing(cache), store.snapshot(name) as snapshot:
            built = LedgerTree(name, snapshot, cache, checkpoint)
            result = use(built)
        if built.new_blocks:
            with suppress(OSError):  # a read-only copy works too, more slowly
                save_blocks(store.tree_cache(name, create=True), built.cached, built.new_blocks)
        return result

    if (cache := BlockCache(store.tree_cache(name))).count:
        with suppress(Mismatch):
            return attempt(cache)
    else:
        cache.close()
    return attempt(BlockCache(None))


class Mismatch(DamagedLedgerError):
    """The fault may be the cache's."""


class LedgerTree:
    def __init__(
        self, name: LedgerName, snapshot: Snapshot, cache: BlockCache, checkpoint: Checkpoint | None
    ) -> None:
        self._name, self.snapshot, self._cache = name, snapshot, cache
        size = checkpoint.size if checkpoint else 0
        # At least one row is read again, which ties the cached offset to the signed root.
        self.cached = max(0, min(cache.count, (size - 1) // BLOCK_ROWS))
        self.new_blocks: list[Block] = []
        self._open: list[bytes] = []  # the entries after the last whole block
        self._hashed: dict[int, list[bytes]] = {}
        self.size = self.cached * BLOCK_ROWS
        self.length = self._start_of(self.cached)
        self._last_entry = b""
        if checkpoint:
            for lines in split_lines(snapshot.chunks(self.length)):
                if self._add(lines, size):
                    break
            if (self.size, self.root()) != (size, checkpoint.root):
                raise Mismatch(f"{name} does not match its checkpoint of {size:,} rows")

    @property
    def chain(self) -> str:
        return str((row_in(self._last_entry) or {}).get("chain", GENESIS))

    def root(self) -> bytes:
        return tree.root_at(self.size, self._subtree)

    def extend(self, length: int) -> None:
        """Take in the rows up to that offset, if their chain holds."""
        walk = ChainWalk(tuple, strict=True)
        walk.line, walk.chain = self.size, self.chain
        for lines in split_lines(self.snapshot.chunks(self.length, length)):
            expected = self.size + walk.check(lines)
            self._add(lines, None)
            if walk.last_break or self.size != expected:
                raise DamagedLedgerError(f"{self._name} is broken at {walk.first_break or 'a blank line'}")
        if self.length < length:
            raise DamagedLedgerError(f"{self._name} has been cut")

    def inclusion(self, position: int) -> tuple[bytes, list[bytes]]:
        """A row's bytes, and the proof of them."""
        entry = self._entries(position // BLOCK_ROWS)[position % BLOCK_ROWS]
        proof = tree.prove_inclusion(position, self.size, self._subtree)
        if not tree.check_inclusion(position, self.size, tree.leaf_hash(entry), proof, self.root()):
            raise Mismatch(f"{self._name} has been altered near row {position + 1:,}")
        return entry, proof

    def inclusion_of(self, leaves: dict[int, bytes]) -> list[bytes]:
        """One proof for all of these leaf hashes, by position."""
        proof = tree.prove_many(sorted(leaves), self.size, self._subtree)
        if tree.root_of_many(leaves, self.size, proof) != self.root():
            raise Mismatch(f"rows of {self._name} differ from those that its checkpoint signed")
        return proof

    def consistency(self, old: int) -> list[bytes]:
        proof = tree.prove_consistency(old, self.size, self._subtree)
        if old and not tree.check_consistency(
            old, self.size, proof, tree.root_at(old, self._subtree), self.root()
        ):
            raise Mismatch(f"{self._name} has been altered near row {old:,}")
        return proof

    def positions_of(self, field: str, prefix: str) -> Iterator[int]:
        """Of the rows whose `call`, or ending `run`, starts with these eight or more hex digits."""
        start, text = bytes.fromhex(prefix[:8]), f'"{field}": "{prefix}'.encode()
        new = (number for number, block in zip(count(self.cached), self.new_blocks) if start in block.calls)
        for number in (*self._cache.mentioning(start, self.cached), *new, self.size // BLOCK_ROWS):
            yield from (
                number * BLOCK_ROWS + at for at, entry in enumerate(self._entries(number)) if text in entry
            )

    def _add(self, lines: list[bytes], most: int | None) -> bool:
        """Whether `most` leaves are reached."""
        for line, entry in zip(lines, leaves_in(lines, at_start=not self.length), strict=True):
            self.length += len(line) + 1
            if entry:
                self._last_entry = entry
                self._open.append(entry)
                self.size += 1
                if len(self._open) == BLOCK_ROWS:
                    self._close_block()
                if self.size == most:
                    return True
        return False

    def _close_block(self) -> None:
        number = self.size // BLOCK_ROWS - 1
        nodes = [tree.root_of(list(map(tree.leaf_hash, self._open)))]
        level = 0
        while (number >> level) & 1:  # it is a right half, so it completes the subtree above it
            nodes.append(tree.node_hash(self._block(number - (1 << level)).nodes[level], nodes[level]))
            level += 1
        self.new_blocks.append(Block(self.length, calls_in(self._open), nodes))
        self._open = []

    def _block(self, number: int) -> Block:
        return self._cache.block(number) if number < self.cached else self.new_blocks[number - self.cached]

    def _start_of(self, number: int) -> int:
        return min(self._block(number - 1).end, self.snapshot.size) if number else 0

    def _entries(self, number: int) -> list[bytes]:
        if number == self.size // BLOCK_ROWS:
            return self._open
        start = self._start_of(number)
        entries: list[bytes] = []
        for lines in split_lines(self.snapshot.chunks(start, self._start_of(number + 1))):
            entries += filter(None, leaves_in(lines, at_start=not (start or entries)))
            if len(entries) > BLOCK_ROWS:
                break
        if len(entries) != BLOCK_ROWS:
            raise Mismatch(f"{self._name} has been altered near row {number * BLOCK_ROWS + 1:,}")
        return entries

    def _subtree(self, level: int, index: int) -> bytes:
        if level >= BLOCK_LEVEL:
            return self._block(((index + 1) << (level - BLOCK_LEVEL)) - 1).nodes[level - BLOCK_LEVEL]
        number, first = divmod(index << level, BLOCK_ROWS)
        if len(self._hashed.get(number, ())) < first + (1 << level):
            if len(self._hashed) > 64:
                self._hashed.clear()
            self._hashed[number] = list(map(tree.leaf_hash, self._entries(number)))
        return tree.root_of(self._hashed[number][first : first + (1 << level)])
