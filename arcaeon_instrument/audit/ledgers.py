"""FORWARDING."""

from arcaeon_instrument.reading import ledgers_of, recovered_ledgers

__all__ = ["ledgers_of", "recovered_ledgers"]
