"""FORWARDING."""

from arcaeon_instrument.proof.signing import CheckpointSigner as Notary  # noqa: F401
from arcaeon_instrument.proof.signing import has_unsigned_rows as has_unsigned_rows  # noqa: F401
from arcaeon_instrument.proof.signing import newest_record as newest_record  # noqa: F401
from arcaeon_instrument.proof.signing import sign_if_possible as sign_if_possible  # noqa: F401
from arcaeon_instrument.proof.signing import signer_for as signer_for  # noqa: F401

__all__ = ["Notary", "has_unsigned_rows", "newest_record", "sign_if_possible", "signer_for"]
