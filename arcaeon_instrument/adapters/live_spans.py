"""FORWARDING."""

from arcaeon_instrument.recording.dedup import MOST_LIVE_SPANS as MOST_LIVE_SPANS
from arcaeon_instrument.recording.dedup import LiveSpan as LiveSpan
from arcaeon_instrument.recording.dedup import inherited as inherited
from arcaeon_instrument.recording.dedup import live_spans as live_spans
from arcaeon_instrument.recording.dedup import note_start as note_start

__all__ = ["MOST_LIVE_SPANS", "LiveSpan", "inherited", "live_spans", "note_start"]
