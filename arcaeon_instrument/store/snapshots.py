"""FORWARDING."""

from arcaeon_instrument.store.ledger_file import FileSnapshot as FileSnapshot  # noqa: F401
from arcaeon_instrument.store.ledger_file import snapshot_of as snapshot_of  # noqa: F401
from arcaeon_instrument.store.queries import first_row as first_row  # noqa: F401

__all__ = ["FileSnapshot", "first_row", "snapshot_of"]
