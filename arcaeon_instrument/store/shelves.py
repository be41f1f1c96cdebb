"""FORWARDING."""

from arcaeon_instrument.store.folder.store import FolderKeyValues as FolderShelf  # noqa: F401

__all__ = ["FolderShelf"]
