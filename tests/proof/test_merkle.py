"""The Merkle tree, compared with a direct transcription of RFC 6962's definition."""

from hashlib import sha256

from hypothesis import given
from hypothesis import strategies as st

from arcaeon_instrument._internal.proof import merkle

LEAVES = [merkle.leaf_hash(b"%d" % number) for number in range(70)]


def by_definition(leaves):
    if len(leaves) <= 1:
        return leaves[0] if leaves else sha256().digest()
    split = max(power for power in (1, 2, 4, 8, 16, 32, 64) if power < len(leaves))
    return sha256(b"\1" + by_definition(leaves[:split]) + by_definition(leaves[split:])).digest()


def subtree(level, index):
    return by_definition(LEAVES[index << level : index + 1 << level])


def spoiled(proof):
    """Yield the proof with one hash added, removed or replaced."""
    yield [*proof, LEAVES[0]]
    for at in range(len(proof)):
        yield proof[:at] + proof[at + 1 :]
        yield [*proof[:at], bytes(32), *proof[at + 1 :]]


@given(st.lists(st.integers(0, 9), max_size=7))
def test_a_frontier_has_the_defined_root_however_it_is_fed(steps):
    frontier = merkle.Frontier()
    for step in steps:
        frontier.extend(LEAVES[frontier.size : frontier.size + step])
        assert frontier.root() == by_definition(LEAVES[: frontier.size])


def test_every_proof_holds_and_no_spoiled_one_does():
    for size in range(1, 35):
        root = by_definition(LEAVES[:size])
        for index in range(size):
            proof = merkle.prove_inclusion(index, size, subtree)
            assert merkle.check_inclusion(index, size, LEAVES[index], proof, root)
            assert not merkle.check_inclusion(index ^ 1, size, LEAVES[index], proof, root)
            assert not any(
                merkle.check_inclusion(index, size, LEAVES[index], bad, root) for bad in spoiled(proof)
            )
            old = index + 1
            old_root = by_definition(LEAVES[:old])
            proof = merkle.prove_consistency(old, size, subtree)
            assert merkle.check_consistency(old, size, proof, old_root, root)
            assert not merkle.check_consistency(old, size, proof, bytes(32), root)
            assert not any(merkle.check_consistency(old, size, bad, old_root, root) for bad in spoiled(proof))
