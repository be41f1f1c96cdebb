"""FORWARDING."""

from arcaeon_instrument.verify.results import LedgerReport, combined

__all__ = ["combined", "LedgerReport"]
