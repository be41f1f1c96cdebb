"""FORWARDING."""

from arcaeon_instrument.servers import Refusal as Refusal  # noqa: F401

__all__ = ["Refusal"]
