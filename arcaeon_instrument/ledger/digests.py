"""FORWARDING."""

from arcaeon_instrument.ledger.canonical import JSON_C14N as JSON_C14N  # noqa: F401
from arcaeon_instrument.ledger.canonical import RAW_BYTES as RAW_BYTES  # noqa: F401
from arcaeon_instrument.ledger.canonical import SUPPORTED_RECIPE_VERSIONS as SUPPORTED_RECIPE_VERSIONS  # noqa: F401
from arcaeon_instrument.ledger.canonical import artefact as artefact  # noqa: F401
from arcaeon_instrument.ledger.canonical import check_artefact as check_artefact  # noqa: F401
from arcaeon_instrument.ledger.canonical import digest_bytes as digest_bytes  # noqa: F401
from arcaeon_instrument.ledger.canonical import digest_json as digest_json  # noqa: F401
from arcaeon_instrument.ledger.canonical import is_fingerprint as is_fingerprint  # noqa: F401

__all__ = ["JSON_C14N", "RAW_BYTES", "SUPPORTED_RECIPE_VERSIONS", "artefact", "check_artefact", "digest_bytes", "digest_json", "is_fingerprint"]
