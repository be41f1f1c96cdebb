"""FORWARDING."""

from arcaeon_instrument.packs.prove import prove_call

__all__ = ["prove_call"]
