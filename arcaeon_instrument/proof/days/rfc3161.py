"""FORWARDING."""

from arcaeon_instrument.proof.anchors import time_in_token as time_in  # noqa: F401

__all__ = ["time_in"]
