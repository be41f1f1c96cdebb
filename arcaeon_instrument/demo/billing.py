"""FORWARDING."""

from arcaeon_instrument.demo.agent import API_KEY as API_KEY
from arcaeon_instrument.demo.agent import open_shop as open_shop

__all__ = ["API_KEY", "open_shop"]
