"""FORWARDING."""

from arcaeon_instrument.ledger.chain import Head as Head  # noqa: F401
from arcaeon_instrument.ledger.chain import VerifyResult as VerifyResult  # noqa: F401
from arcaeon_instrument.ledger.chain import scope as scope  # noqa: F401
from arcaeon_instrument.ledger.chain import unreadable as unreadable  # noqa: F401

__all__ = ["Head", "VerifyResult", "scope", "unreadable"]
