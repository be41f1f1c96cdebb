"""FORWARDING."""

from arcaeon_instrument.proof.anchors import Anchors as Anchors  # noqa: F401

__all__ = ["Anchors"]
