"""FORWARDING."""

from arcaeon_instrument.ledger.entries import authority as authority  # noqa: F401
from arcaeon_instrument.ledger.entries import authority_block as authority_block  # noqa: F401
from arcaeon_instrument.ledger.entries import schema_hash as schema_hash  # noqa: F401

__all__ = ["authority", "authority_block", "schema_hash"]
