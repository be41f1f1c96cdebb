"""The Merkle tree over a ledger's rows, at a cost that does not grow with the ledger.

Each row is one leaf. `LedgerTree` computes roots and proofs as of one checkpoint. To avoid rereading the
whole ledger, it keeps the hashes of each block of 256 rows in a `BlockCache` file. The cache is never
trusted: every result is checked against the signed root, and `with_tree` starts again from the ledger
itself if a check fails.
"""

import os
import re
from binascii import unhexlify
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, TypeVar

from arcaeon_instrument._internal.interrupts import suppress
from arcaeon_instrument._internal.ledger.chain import GENESIS, ChainWalk
from arcaeon_instrument._internal.ledger.lines import Unterminated, is_torn, row_in, split_lines, without_bom
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.proof import merkle
from arcaeon_instrument._internal.proof.notes import Checkpoint
from arcaeon_instrument._internal.store.files import (
    BINARY,
    PRIVATE_FILE,
    open_or_create,
    read_at,
    sync_file,
    write_all,
)
from arcaeon_instrument._internal.store.protocol import Snapshot, Store
from arcaeon_instrument.errors import DamagedLedgerError

BLOCK_LEVEL = 8
BLOCK_ROWS = 1 << BLOCK_LEVEL

_CALL = re.compile(rb'"(?:call|op": "run\.end", .*?, "run)": "([0-9a-f]{8})')
_CALLS_BYTES = 4 * BLOCK_ROWS
_FIXED_BYTES = 8 + _CALLS_BYTES
_BLOCKS_PER_SEARCH = 4096
_MOST_HASHED_BLOCKS = 64

T = TypeVar("T")


def leaves_in(lines: list[bytes], *, at_start: bool) -> list[bytes]:
    """Return the entry that each line adds to the tree: its bytes without a line end or byte order mark.

    A blank or torn line is no leaf, so its entry is empty. `at_start` says that the lines begin the file.
    """
    entries = [b"" if line.isspace() else line.removesuffix(b"\r") for line in lines]
    if at_start and lines:
        first = without_bom(entries[0])
        entries[0] = first if first.strip() else b""
    if lines and isinstance(lines[-1], Unterminated) and is_torn(entries[-1]):
        entries[-1] = b""
    return entries


class Block(NamedTuple):
    """What the cache keeps about 256 consecutive rows.

    `end` is the ledger's byte offset after the last of them. `calls` holds the first four bytes of the id
    of each call that they mention, and of each run that ends in them. `nodes` holds the block's own root,
    and then the root of each larger subtree that the block completes.
    """

    end: int
    calls: bytes
    nodes: list[bytes]

    def packed(self) -> bytes:
        return self.end.to_bytes(8) + self.calls.ljust(_CALLS_BYTES, b"\0") + b"".join(self.nodes)


def _calls_in(entries: list[bytes]) -> bytes:
    prefixes = dict.fromkeys(_CALL.findall(b"\n".join(entries)))
    return unhexlify(b"".join(prefixes))[:_CALLS_BYTES]


def _offset(block: int) -> int:
    """Return where a block's record starts in the cache file."""
    earlier_nodes = 2 * block - block.bit_count()
    return block * _FIXED_BYTES + 32 * earlier_nodes


class BlockCache:
    """Reads a cache file, which holds `count` blocks. A file that cannot be read counts as empty."""

    def __init__(self, path: Path | None) -> None:
        self._fd = -1
        self.count = 0
        with suppress(OSError):
            if path:
                self._fd = os.open(path, os.O_RDONLY | BINARY)
                size = os.fstat(self._fd).st_size
                self.count = bisect_right(range(size // _FIXED_BYTES + 1), size, key=_offset) - 1

    def block(self, number: int) -> Block:
        data = read_at(self._fd, _offset(number), _offset(number + 1) - _offset(number))
        nodes = [data[at : at + 32] for at in range(_FIXED_BYTES, len(data), 32)]
        return Block(int.from_bytes(data[:8]), data[8:_FIXED_BYTES], nodes)

    def mentioning(self, call: bytes, count: int) -> Iterator[int]:
        """Yield those of the first `count` blocks that may hold a call whose id starts with these bytes."""
        for first in range(0, count, _BLOCKS_PER_SEARCH):
            blocks = range(first, min(count, first + _BLOCKS_PER_SEARCH))
            base = _offset(first)
            data = read_at(self._fd, base, _offset(blocks.stop) - base)
            at = data.find(call)
            while at >= 0:
                number = first + bisect_right(blocks, base + at, key=_offset) - 1
                yield number
                at = data.find(call, _offset(number + 1) - base)

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)


def _save_blocks(path: Path, first: int, blocks: list[Block]) -> None:
    """Write blocks to a cache file. This needs no lock, because every process computes the same bytes."""
    fd = open_or_create(path, os.O_WRONLY, PRIVATE_FILE)
    try:
        # A shorter file was deleted and made again meanwhile, so writing to it would leave a hole.
        if os.fstat(fd).st_size >= _offset(first):
            os.lseek(fd, _offset(first), os.SEEK_SET)
            write_all(fd, b"".join(block.packed() for block in blocks))
            sync_file(fd)
    finally:
        os.close(fd)


class Mismatch(DamagedLedgerError):
    """A computed hash differs from the signed one. The fault is in the cache or in the ledger."""


class LedgerTree:
    """A ledger's tree as of a checkpoint, or an empty tree if there is none. Get one from `with_tree`.

    `size` is the number of rows in the tree, and `length` is the number of ledger bytes that they take.
    """

    def __init__(
        self, name: LedgerName, snapshot: Snapshot, cache: BlockCache, checkpoint: Checkpoint | None
    ) -> None:
        self._name = name
        self.snapshot = snapshot
        self._cache = cache
        size = checkpoint.size if checkpoint else 0
        # At least one row is read again, which ties the cached offset to the signed root.
        self.cached = max(0, min(cache.count, (size - 1) // BLOCK_ROWS))
        self.new_blocks: list[Block] = []
        self._open: list[bytes] = []  # These entries come after the last whole block.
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
        """The chain value of the tree's last row."""
        last_row = row_in(self._last_entry) or {}
        return str(last_row.get("chain", GENESIS))

    def root(self) -> bytes:
        return merkle.root_at(self.size, self._subtree)

    def extend(self, length: int) -> None:
        """Add the rows up to that byte offset. Raises `DamagedLedgerError` if their chain is broken."""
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
        """Return the bytes of the row at this zero-based position, and their inclusion proof."""
        entry = self._entries(position // BLOCK_ROWS)[position % BLOCK_ROWS]
        proof = merkle.prove_inclusion(position, self.size, self._subtree)
        if not merkle.check_inclusion(position, self.size, merkle.leaf_hash(entry), proof, self.root()):
            raise Mismatch(f"{self._name} has been altered near row {position + 1:,}")
        return entry, proof

    def inclusion_of(self, leaves: dict[int, bytes]) -> list[bytes]:
        """Return one proof for several leaves, which are given as a map from position to leaf hash."""
        proof = merkle.prove_many(sorted(leaves), self.size, self._subtree)
        if merkle.root_of_many(leaves, self.size, proof) != self.root():
            raise Mismatch(f"rows of {self._name} differ from those that its checkpoint signed")
        return proof

    def consistency(self, old: int) -> list[bytes]:
        """Return the proof that this tree extends the tree of its first `old` rows."""
        proof = merkle.prove_consistency(old, self.size, self._subtree)
        old_root = merkle.root_at(old, self._subtree)
        if old and not merkle.check_consistency(old, self.size, proof, old_root, self.root()):
            raise Mismatch(f"{self._name} has been altered near row {old:,}")
        return proof

    def positions_of(self, field: str, prefix: str) -> Iterator[int]:
        """Yield the positions of the rows whose `field` starts with these eight or more hex digits.

        The field is "call", or "run" to find a run's end row.
        """
        start = bytes.fromhex(prefix[:8])
        text = f'"{field}": "{prefix}'.encode()
        cached = self._cache.mentioning(start, self.cached)
        new = (number for number, block in enumerate(self.new_blocks, self.cached) if start in block.calls)
        unfinished = self.size // BLOCK_ROWS
        for number in (*cached, *new, unfinished):
            for at, entry in enumerate(self._entries(number)):
                if text in entry:
                    yield number * BLOCK_ROWS + at

    def _add(self, lines: list[bytes], most: int | None) -> bool:
        """Add lines as leaves. Stop and return True as soon as the tree has `most` leaves."""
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
        nodes = [merkle.root_of(list(map(merkle.leaf_hash, self._open)))]
        level = 0
        while (number >> level) & 1:  # A right half completes the subtree above it.
            left_half = self._block(number - (1 << level)).nodes[level]
            nodes.append(merkle.node_hash(left_half, nodes[level]))
            level += 1
        self.new_blocks.append(Block(self.length, _calls_in(self._open), nodes))
        self._open = []

    def _block(self, number: int) -> Block:
        return self._cache.block(number) if number < self.cached else self.new_blocks[number - self.cached]

    def _start_of(self, number: int) -> int:
        """Return the ledger's byte offset at which a block starts."""
        return min(self._block(number - 1).end, self.snapshot.size) if number else 0

    def _entries(self, number: int) -> list[bytes]:
        """Return the entries of a block, read from the ledger."""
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
        """Return the root of a complete subtree, as `merkle.Subtrees` describes."""
        if level >= BLOCK_LEVEL:
            height = level - BLOCK_LEVEL
            last_block = ((index + 1) << height) - 1
            return self._block(last_block).nodes[height]
        number, first = divmod(index << level, BLOCK_ROWS)
        if len(self._hashed.get(number, ())) < first + (1 << level):
            if len(self._hashed) > _MOST_HASHED_BLOCKS:
                self._hashed.clear()
            self._hashed[number] = list(map(merkle.leaf_hash, self._entries(number)))
        return merkle.root_of(self._hashed[number][first : first + (1 << level)])


def with_tree(
    store: Store, name: LedgerName, checkpoint: Checkpoint | None, use: Callable[["LedgerTree"], T]
) -> T:
    """Call `use` with the ledger's tree as of the checkpoint, and return its result.

    If a hash from the cache turns out to be wrong, `use` is called again with a tree that is built from the
    ledger alone. Raises `DamagedLedgerError` if the ledger itself does not match the checkpoint.
    """

    def attempt(cache: BlockCache) -> T:
        with closing(cache), store.snapshot(name) as snapshot:
            built = LedgerTree(name, snapshot, cache, checkpoint)
            result = use(built)
        if built.new_blocks:
            with suppress(OSError):  # A read-only store works without a cache, only more slowly.
                _save_blocks(store.tree_cache(name, create=True), built.cached, built.new_blocks)
        return result

    cache = BlockCache(store.tree_cache(name))
    if cache.count:
        with suppress(Mismatch):
            return attempt(cache)
    else:
        cache.close()
    return attempt(BlockCache(None))
