"""FORWARDING."""

from arcaeon_instrument.cli.record import proxy as proxy

__all__ = ["proxy"]
