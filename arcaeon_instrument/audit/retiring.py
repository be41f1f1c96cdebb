"""FORWARDING."""

from arcaeon_instrument.retention.retire import Retirement

__all__ = ["Retirement"]
