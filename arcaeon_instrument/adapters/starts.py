"""FORWARDING."""

from arcaeon_instrument.recording.dedup import start_execution as start_execution

__all__ = ["start_execution"]
