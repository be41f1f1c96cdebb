"""FORWARDING."""

from arcaeon_instrument.policy.rules import UNKNOWN as UNKNOWN
from arcaeon_instrument.policy.rules import CallPolicy as CallPolicy
from arcaeon_instrument.policy.rules import Verdict as Verdict

__all__ = ["UNKNOWN", "CallPolicy", "Verdict"]
