"""FORWARDING."""

from arcaeon_instrument.recording.dedup import MOST_MATCHES as MOST_CLAIMS
from arcaeon_instrument.recording.dedup import span_matcher as claims

__all__ = ["MOST_CLAIMS", "claims"]
