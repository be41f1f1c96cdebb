"""FORWARDING."""

from arcaeon_instrument.ledger.chain import ChainWalk as ChainWalk  # noqa: F401

__all__ = ["ChainWalk"]
