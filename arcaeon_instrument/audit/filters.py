"""FORWARDING."""

from arcaeon_instrument.search.filters import Filter, window

__all__ = ["Filter", "window"]
