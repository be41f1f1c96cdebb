"""FORWARDING."""

from arcaeon_instrument.store.rules import SIGNING_KEY_VARIABLE as SIGNING_KEY_VARIABLE  # noqa: F401
from arcaeon_instrument.store.rules import SUBJECT_KEY_VARIABLE as SUBJECT_KEY_VARIABLE  # noqa: F401
from arcaeon_instrument.store.rules import find_key as find_key  # noqa: F401

__all__ = ["SIGNING_KEY_VARIABLE", "SUBJECT_KEY_VARIABLE", "find_key"]
