"""FORWARDING."""

from arcaeon_instrument.cli.admin import key as key  # noqa: F401
from arcaeon_instrument.cli.admin import pin as pin  # noqa: F401
from arcaeon_instrument.cli.admin import retire as retire  # noqa: F401
from arcaeon_instrument.cli.admin import rotate as rotate  # noqa: F401

__all__ = ["key", "pin", "retire", "rotate"]
