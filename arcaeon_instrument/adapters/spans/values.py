"""FORWARDING."""

from arcaeon_instrument.adapters.otel.values import parse_if_json as json_in

__all__ = ["json_in"]
