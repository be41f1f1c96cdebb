"""FORWARDING."""

from arcaeon_instrument.recording.options import default_namespace as default_namespace
from arcaeon_instrument.recording.recorder import installed_recorder as installed_recorder

__all__ = ["default_namespace", "installed_recorder"]
