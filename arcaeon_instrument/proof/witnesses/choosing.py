"""FORWARDING."""

from arcaeon_instrument.proof.witnesses.publishing import Named as Named  # noqa: F401
from arcaeon_instrument.proof.witnesses.publishing import witnesses_named as witnesses_named  # noqa: F401

__all__ = ["Named", "witnesses_named"]
