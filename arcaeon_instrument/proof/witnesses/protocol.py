"""FORWARDING."""

from arcaeon_instrument.proof.witnesses import BrokenWitness as BrokenWitness  # noqa: F401
from arcaeon_instrument.proof.witnesses import Statement as Statement  # noqa: F401
from arcaeon_instrument.proof.witnesses import Witness as Witness  # noqa: F401

__all__ = ["BrokenWitness", "Statement", "Witness"]
