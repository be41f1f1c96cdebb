"""FORWARDING."""

from arcaeon_instrument.recording.options import Price as Price
from arcaeon_instrument.recording.options import PriceTable as PriceTable
from arcaeon_instrument.recording.options import read_prices as read_prices

__all__ = ["Price", "PriceTable", "read_prices"]
