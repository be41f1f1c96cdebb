"""FORWARDING."""

from arcaeon_instrument.adapters.claude_code import take_event as take_event

__all__ = ["take_event"]
