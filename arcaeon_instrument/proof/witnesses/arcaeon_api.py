"""FORWARDING."""

from arcaeon_instrument.proof.witnesses.pins import WitnessVerdict as WitnessVerdict  # noqa: F401
from arcaeon_instrument.proof.witnesses.pins import publish_head as publish_head  # noqa: F401
from arcaeon_instrument.proof.witnesses.pins import verify_against_witness as verify_against_witness  # noqa: F401

__all__ = ["WitnessVerdict", "publish_head", "verify_against_witness"]
