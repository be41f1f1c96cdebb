"""FORWARDING."""

from arcaeon_instrument.recording.writer import RetryingWriter as Channel

__all__ = ["Channel"]

# Tests patch this module's attributes, so it has to be the real module.
import sys

from arcaeon_instrument.recording import writer

vars(writer)["Channel"] = Channel
sys.modules[__name__] = writer
