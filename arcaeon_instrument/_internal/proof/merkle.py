"""The Merkle tree of RFC 6962: its hashes, its roots, and how to make and check its proofs.

The functions that make proofs do not hold the leaves. They ask a `Subtrees` function for the hashes of
complete subtrees, so the caller decides where those come from. Section numbers refer to RFC 9162, which
is the revision of RFC 6962.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256

EMPTY_ROOT = sha256().digest()

# `subtree(level, index)` is the hash over the 2**level leaves from index * 2**level on.
Subtrees = Callable[[int, int], bytes]


def leaf_hash(entry: bytes) -> bytes:
    return sha256(b"\0" + entry).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()


class Frontier:
    """A growing tree that keeps only the roots of its complete subtrees, so it needs little memory."""

    def __init__(self) -> None:
        self.size = 0
        # The root at a level is valid only if `size` has a one bit at that level.
        self._peaks: dict[int, bytes] = {}

    def extend(self, hashes: list[bytes]) -> None:
        """Add these leaf hashes to the right of the tree."""
        level, before = 0, self.size
        self.size += len(hashes)
        while hashes:
            if before >> level & 1:
                hashes = [self._peaks[level], *hashes]
            self._peaks[level] = hashes[-1]
            hashes = list(map(node_hash, hashes[::2], hashes[1::2]))
            level += 1

    def root(self) -> bytes:
        return root_at(self.size, lambda level, _: self._peaks[level])


def root_of(hashes: list[bytes]) -> bytes:
    """Return the root of the tree that has these leaf hashes."""
    tree = Frontier()
    tree.extend(hashes)
    return tree.root()


def root_at(size: int, subtree: Subtrees) -> bytes:
    """Return the root of the tree of the first `size` leaves."""
    return _range_hash(0, size, subtree) if size else EMPTY_ROOT


def prove_inclusion(index: int, size: int, subtree: Subtrees) -> list[bytes]:
    """Return the sibling hashes on the way from a leaf up to the root (section 2.1.3.1)."""
    proof, start, end = [], 0, size
    while end - start > 1:
        middle = _split(start, end)
        if index < middle:
            proof.append(_range_hash(middle, end, subtree))
            end = middle
        else:
            proof.append(_range_hash(start, middle, subtree))
            start = middle
    return proof[::-1]


def check_inclusion(index: int, size: int, leaf: bytes, proof: Sequence[bytes], root: bytes) -> bool:
    """Return whether the proof shows that this leaf hash is at `index` in the tree (section 2.1.3.2)."""
    if not 0 <= index < size or len(leaf) != len(EMPTY_ROOT):
        return False
    climbed = _climb(index, size - 1, leaf, proof)
    return climbed is not None and climbed[1] == root


def prove_consistency(old: int, size: int, subtree: Subtrees) -> list[bytes]:
    """Return the proof that the tree of `size` leaves begins with the tree of `old` leaves.

    The proof is empty if `old` is 0 or equals `size` (section 2.1.4.1).
    """
    proof, start, end = [], 0, size
    while 0 < old < end:
        middle = _split(start, end)
        if old <= middle:
            proof.append(_range_hash(middle, end, subtree))
            end = middle
        else:
            proof.append(_range_hash(start, middle, subtree))
            start = middle
    if start:
        proof.append(_range_hash(start, end, subtree))
    return proof[::-1]


def check_consistency(old: int, size: int, proof: Sequence[bytes], old_root: bytes, root: bytes) -> bool:
    """Return whether the proof shows that the new tree begins with the old one (section 2.1.4.2).

    The result is False for an empty old tree, since no proof is defined for it.
    """
    if not 0 < old < size:
        return 0 < old == size and not proof and old_root == root
    if not proof:
        return False
    # If the old tree is a complete subtree, the proof leaves out its root.
    is_power_of_two = old & (old - 1) == 0
    first, *rest = [old_root, *proof] if is_power_of_two else proof
    index, last = old - 1, size - 1
    while index & 1:
        index, last = index >> 1, last >> 1
    return _climb(index, last, first, rest) == (old_root, root)


def _climb(index: int, last: int, start: bytes, siblings: Sequence[bytes]) -> tuple[bytes, bytes] | None:
    """Hash from `start` up to the root, and return two roots: with the left siblings only, and with all.

    The result is None if there are too few siblings or too many.
    """
    left = whole = start
    for sibling in siblings:
        if not last or len(sibling) != len(EMPTY_ROOT):
            return None
        if index & 1 or index == last:
            left, whole = node_hash(sibling, left), node_hash(sibling, whole)
            while index and not index & 1:
                index, last = index >> 1, last >> 1
        else:
            whole = node_hash(whole, sibling)
        index, last = index >> 1, last >> 1
    return None if last else (left, whole)


def _split(start: int, end: int) -> int:
    """Return where a range splits: after the largest power of two that is less than its length."""
    return start + (1 << ((end - start - 1).bit_length() - 1))


def _range_hash(start: int, end: int, subtree: Subtrees) -> bytes:
    """Return the root over the leaves from `start` up to, but not including, `end`."""
    count = end - start
    if count & (count - 1):
        middle = _split(start, end)
        return node_hash(_range_hash(start, middle, subtree), _range_hash(middle, end, subtree))
    return subtree(count.bit_length() - 1, start // count)


def prove_many(positions: Sequence[int], size: int, subtree: Subtrees) -> list[bytes]:
    """Return one proof for the leaves at these sorted positions.

    The proof lists, from left to right, the roots of the largest subtrees that hold none of those leaves.
    """
    hashes: list[bytes] = []

    def walk(start: int, end: int) -> None:
        if bisect_left(positions, start) == bisect_left(positions, end):
            hashes.append(_range_hash(start, end, subtree))
        elif end - start > 1:
            middle = _split(start, end)
            walk(start, middle)
            walk(middle, end)

    walk(0, size)
    return hashes


def root_of_many(leaves: Mapping[int, bytes], size: int, proof: Sequence[bytes]) -> bytes | None:
    """Return the root that a proof from `prove_many` leads to, or None if it does not fit these leaves."""
    positions = sorted(leaves)
    hashes = list(reversed(proof))

    def walk(start: int, end: int) -> bytes:
        if bisect_left(positions, start) == bisect_left(positions, end):
            return hashes.pop()
        if end - start == 1:
            return leaves[start]
        middle = _split(start, end)
        return node_hash(walk(start, middle), walk(middle, end))

    if not (
        0 < size < 1 << 63
        and all(0 <= at < size for at in positions)
        and all(len(each) == 32 for each in proof)
    ):
        return None
    try:
        root = walk(0, size)
    except IndexError:
        return None
    return None if hashes else root
