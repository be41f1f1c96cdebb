"""Copying a call's values as JSON, with the secrets in them masked. `masker.py` describes the stages."""

from arcaeon_instrument._internal.masking.masker import Masker, envelope_data
from arcaeon_instrument._internal.masking.names import BUILT_IN, Rule, Rules
from arcaeon_instrument._internal.masking.text import Found, marker, masked
from arcaeon_instrument._internal.masking.values import Copier, fingerprint, texts_in

__all__ = [
    "BUILT_IN",
    "Copier",
    "Found",
    "Masker",
    "Rule",
    "Rules",
    "envelope_data",
    "fingerprint",
    "marker",
    "masked",
    "texts_in",
]
