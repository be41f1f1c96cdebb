"""FORWARDING."""

from arcaeon_instrument.search.times import seconds_in, span_of, zone_named

__all__ = ["seconds_in", "span_of", "zone_named"]
