"""FORWARDING."""

from arcaeon_instrument.adapters.mcp.session import McpSession as Seam

__all__ = ["Seam"]
