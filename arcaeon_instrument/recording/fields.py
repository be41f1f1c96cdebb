"""The fields that a class declares: a named tuple, a dataclass, or a model of attrs, msgspec or Pydantic."""

import dataclasses
from typing import Any

from arcaeon_instrument.recording.masking.text import marker


def declared_fields(value: Any) -> list[tuple[str, Any]] | None:
    """None for any other value. A field that its class keeps out of `repr` is kept out here."""
    kind = type(value)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return list(zip(kind._fields, value, strict=True))
    if dataclasses.is_dataclass(kind):
        shown = {field.name: field.repr for field in dataclasses.fields(kind)}
    elif hasattr(kind, "__attrs_attrs__"):
        shown = {field.name: field.repr for field in kind.__attrs_attrs__}
    elif hasattr(kind, "__struct_fields__"):
        shown = dict.fromkeys(kind.__struct_fields__, True)
    elif hasattr(kind, "__pydantic_fields_set__"):
        shown = {name: field.repr for name, field in kind.model_fields.items()}
        shown |= dict.fromkeys(value.__pydantic_extra__ or (), True)
    else:
        return None
    return [(name, getattr(value, name, None) if show else marker("hidden")) for name, show in shown.items()]
