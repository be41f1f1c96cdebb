"""FORWARDING."""

from arcaeon_instrument.proof.notes import Checkpoint as Checkpoint  # noqa: F401
from arcaeon_instrument.proof.notes import Consistency as Consistency  # noqa: F401
from arcaeon_instrument.proof.notes import Inclusion as Inclusion  # noqa: F401
from arcaeon_instrument.proof.notes import Origin as Origin  # noqa: F401

__all__ = ["Checkpoint", "Consistency", "Inclusion", "Origin"]
