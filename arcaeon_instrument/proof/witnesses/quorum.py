"""FORWARDING."""

from arcaeon_instrument.proof.witnesses.c2sp import WitnessQuorum as WitnessQuorum  # noqa: F401

__all__ = ["WitnessQuorum"]
