"""FORWARDING."""

from arcaeon_instrument.proof.witnesses.pins import PinCheck as PinCheck  # noqa: F401

__all__ = ["PinCheck"]
