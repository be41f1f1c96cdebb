"""FORWARDING."""

from arcaeon_instrument.cli.record import run as run

__all__ = ["run"]
