"""The cache that spares rereading a ledger: a record for each block of 256 rows. It is never trusted."""

import os
import re
from binascii import unhexlify
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from arcaeon_instrument.store.files import BINARY, PRIVATE_FILE, read_at, sync_file, write_all

BLOCK_LEVEL = 8
BLOCK_ROWS = 1 << BLOCK_LEVEL

_CALL = re.compile(rb'"(?:call|op": "run\.end", .*?, "run)": "([0-9a-f]{8})')
_CALLS_BYTES = 4 * BLOCK_ROWS
_FIXED_BYTES = 8 + _CALLS_BYTES
_BLOCKS_PER_SEARCH = 4096


class Block(NamedTuple):
    end: int  # the offset after its last line
    calls: bytes  # the first four bytes of the id of each call, and of each run that ends, in it
    nodes: list[bytes]  # its own root, then that of each larger subtree that it completes

    def packed(self) -> bytes:
        return self.end.to_bytes(8) + self.calls.ljust(_CALLS_BYTES, b"\0") + b"".join(self.nodes)


def calls_in(entries: list[bytes]) -> bytes:
    return unhexlify(b"".join(dict.fromkeys(_CALL.findall(b"\n".join(entries)))))[:_CALLS_BYTES]


def _offset(block: int) -> int:
    """The blocks before it completed this many subtrees."""
    return block * _FIXED_BYTES + 32 * (2 * block - block.bit_count())


class BlockCache:
    def __init__(self, path: Path | None) -> None:
        self._fd, self.count = -1, 0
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
        """Those of the first `count` blocks that may hold a call whose id starts so."""
        for first in range(0, count, _BLOCKS_PER_SEARCH):
            blocks, base = range(first, min(count, first + _BLOCKS_PER_SEARCH)), _offset(first)
            data = read_at(self._fd, base, _offset(blocks.stop) - base)
            at = data.find(call)
            while at >= 0:
                number = first + bisect_right(blocks, base + at, key=_offset) - 1
                yield number
                at = data.find(call, _offset(number + 1) - base)

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)


def save_blocks(path: Path, first: int, blocks: list[Block]) -> None:
    """Signed blocks are the same whoever works them out, so writers need no lock."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | BINARY, PRIVATE_FILE)
    try:
        if os.fstat(fd).st_size >= _offset(first):  # else it was deleted meanwhile
            os.lseek(fd, _offset(first), os.SEEK_SET)
            write_all(fd, b"".join(block.packed() for block in blocks))
            sync_file(fd)
    finally:
        os.close(fd)
