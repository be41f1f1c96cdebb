"""FORWARDING."""

from arcaeon_instrument.proof.sealing import seal

__all__ = ["seal"]
