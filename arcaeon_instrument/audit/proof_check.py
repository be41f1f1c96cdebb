"""FORWARDING."""

from arcaeon_instrument.verify.proofs import check_call_proof as check_proof

__all__ = ["check_proof"]
