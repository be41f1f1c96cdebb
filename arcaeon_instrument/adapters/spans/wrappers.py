"""FORWARDING."""

from arcaeon_instrument.adapters.otel.values import WrapperInfo as Found
from arcaeon_instrument.adapters.otel.values import unwrap_result as result_in

__all__ = ["Found", "result_in"]
