"""FORWARDING."""

from arcaeon_instrument.ledger.canonical import error_text as error_text  # noqa: F401
from arcaeon_instrument.ledger.canonical import storable as storable  # noqa: F401
from arcaeon_instrument.ledger.canonical import type_name as type_name  # noqa: F401

__all__ = ["error_text", "storable", "type_name"]
