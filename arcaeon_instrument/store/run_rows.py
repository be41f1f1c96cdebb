"""FORWARDING."""

from arcaeon_instrument.store.queries import end_of_whole_rows as end_of_whole_rows  # noqa: F401
from arcaeon_instrument.store.queries import rows_with as rows_with  # noqa: F401
from arcaeon_instrument.store.queries import run_rows as run_rows  # noqa: F401

__all__ = ["end_of_whole_rows", "rows_with", "run_rows"]
