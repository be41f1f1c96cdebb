"""FORWARDING."""

from arcaeon_instrument.verify.store import Verifier

__all__ = ["Verifier"]
