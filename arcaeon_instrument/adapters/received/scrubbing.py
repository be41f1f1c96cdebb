"""FORWARDING."""

from arcaeon_instrument.adapters.receiver.intake import erase_from_inbox as scrub_inbox

__all__ = ["scrub_inbox"]
