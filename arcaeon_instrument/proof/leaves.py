"""FORWARDING."""

from arcaeon_instrument.proof.ledger_tree import leaves_in as leaves_in  # noqa: F401

__all__ = ["leaves_in"]
