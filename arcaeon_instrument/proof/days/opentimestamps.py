"""FORWARDING."""

from arcaeon_instrument.proof.anchors import bitcoin_attestations as attestations  # noqa: F401
from arcaeon_instrument.proof.anchors import confirmed_by_header as confirmed  # noqa: F401

__all__ = ["attestations", "confirmed"]
