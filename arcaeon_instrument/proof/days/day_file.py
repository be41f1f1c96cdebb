"""FORWARDING."""

from arcaeon_instrument.proof.day_files import chain_hash, days_on

__all__ = ["days_on", "chain_hash"]
