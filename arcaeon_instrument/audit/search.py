"""FORWARDING."""

from arcaeon_instrument.search.finder import searching

__all__ = ["searching"]
