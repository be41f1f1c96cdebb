"""FORWARDING."""

from arcaeon_instrument.adapters.otel.processor import open_nodes as nodes

__all__ = ["nodes"]
