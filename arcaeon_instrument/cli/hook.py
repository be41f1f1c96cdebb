"""FORWARDING."""

from arcaeon_instrument.cli.record import hook as hook

__all__ = ["hook"]
