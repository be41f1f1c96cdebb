"""FORWARDING."""

from arcaeon_instrument.policy.rules import judge_recorded as judge_recorded

__all__ = ["judge_recorded"]
