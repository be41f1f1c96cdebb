"""FORWARDING."""

from arcaeon_instrument.proof.witnesses.pins import WitnessStore as WitnessStore  # noqa: F401

__all__ = ["WitnessStore"]
