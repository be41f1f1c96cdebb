"""FORWARDING."""

from arcaeon_instrument.store.folder.journal import SYNCS_BEFORE_A_JOURNAL as SYNCS_BEFORE_A_JOURNAL  # noqa: F401

__all__ = ["SYNCS_BEFORE_A_JOURNAL"]
