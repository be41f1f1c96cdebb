"""Copying a call's values as JSON, with the secrets in them masked."""

from arcaeon_instrument.masking.masker import Masker, texts_in
from arcaeon_instrument.masking.payloads import envelope_data, fingerprint
from arcaeon_instrument.masking.rules import BUILT_IN, Rule, Rules
from arcaeon_instrument.masking.text import Found, marker, masked
from arcaeon_instrument.masking.values import Copier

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
