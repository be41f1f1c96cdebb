"""FORWARDING."""

from arcaeon_instrument.retention.erase import Selection, carry_out, finish_erasures, plans_for

__all__ = ["Selection", "carry_out", "finish_erasures", "plans_for"]
