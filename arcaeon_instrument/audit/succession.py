"""FORWARDING."""

from arcaeon_instrument.reading import opening_of

__all__ = ["opening_of"]
