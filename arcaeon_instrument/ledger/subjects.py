"""FORWARDING."""

from arcaeon_instrument.ledger.entries import key_fingerprint as key_fingerprint  # noqa: F401
from arcaeon_instrument.ledger.entries import opened as opened  # noqa: F401
from arcaeon_instrument.ledger.entries import opening as opening  # noqa: F401
from arcaeon_instrument.ledger.entries import pseudonym as pseudonym  # noqa: F401

__all__ = ["key_fingerprint", "opened", "opening", "pseudonym"]
