"""FORWARDING."""

from arcaeon_instrument.proof.merkle import EMPTY_ROOT as EMPTY_ROOT  # noqa: F401
from arcaeon_instrument.proof.merkle import Frontier as Frontier  # noqa: F401
from arcaeon_instrument.proof.merkle import Subtrees as Subtrees  # noqa: F401
from arcaeon_instrument.proof.merkle import check_consistency as check_consistency  # noqa: F401
from arcaeon_instrument.proof.merkle import check_inclusion as check_inclusion  # noqa: F401
from arcaeon_instrument.proof.merkle import leaf_hash as leaf_hash  # noqa: F401
from arcaeon_instrument.proof.merkle import node_hash as node_hash  # noqa: F401
from arcaeon_instrument.proof.merkle import prove_consistency as prove_consistency  # noqa: F401
from arcaeon_instrument.proof.merkle import prove_inclusion as prove_inclusion  # noqa: F401
from arcaeon_instrument.proof.merkle import prove_many as prove_many  # noqa: F401
from arcaeon_instrument.proof.merkle import root_at as root_at  # noqa: F401
from arcaeon_instrument.proof.merkle import root_of as root_of  # noqa: F401
from arcaeon_instrument.proof.merkle import root_of_many as root_of_many  # noqa: F401

__all__ = [
    "EMPTY_ROOT",
    "Frontier",
    "Subtrees",
    "check_consistency",
    "check_inclusion",
    "leaf_hash",
    "node_hash",
    "prove_consistency",
    "prove_inclusion",
    "prove_many",
    "root_at",
    "root_of",
    "root_of_many",
]
