"""Adapters: each translates its host's events into `recorder.call`, and knows nothing of files or hashes."""

from arcaeon_instrument._internal.adapters import (
    frameworks as frameworks,  # Importing it declares the frameworks.
)
