"""FORWARDING."""

from arcaeon_instrument.cli.tables import arguments, moment, outcome, value

__all__ = ["arguments", "moment", "value", "outcome"]
