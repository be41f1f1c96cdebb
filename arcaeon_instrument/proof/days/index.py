"""FORWARDING."""

from arcaeon_instrument.proof.day_files import (
    ON_TIME_SECONDS,
    Anchor,
    Listed,
    listed_for,
    read_index,
    require_anchors_extra,
    seconds_after,
    write_index,
)

__all__ = [
    "ON_TIME_SECONDS",
    "Anchor",
    "Listed",
    "listed_for",
    "read_index",
    "require_anchors_extra",
    "seconds_after",
    "write_index",
]
