"""The named fields of a model, a record, a database's row or a data frame."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from arcaeon_instrument.masking.text import marker

# By name, so that no library has to be imported.
_ROWS = ("sqlite3.Row", "asyncpg.Record")


def declared_fields(value: Any) -> list[tuple[str, Any]] | None:
    """None for any other value. A field that its class keeps out of `repr` is kept out here."""
    kind = type(value)
    if hasattr(kind, "_fields") and isinstance(value, Sequence):  # a named tuple, or SQLAlchemy's row
        return list(zip(value._fields, value, strict=True))  # type: ignore[attr-defined]
    if _library_class(kind) in _ROWS:
        return list(zip(value.keys(), value, strict=True))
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


def frame_fields(value: Any, most_cells: int) -> dict[str, Any] | None:
    """A data frame in full, since its `repr` leaves rows out. One that is too large keeps its first rows."""
    library, _, name = _library_class(type(value)).partition(".")
    if library not in ("pandas", "polars") or name not in ("DataFrame", "Series"):
        return None
    frame = value.to_frame() if name == "Series" else value
    kept = frame.head(most_cells // (frame.shape[1] + 2))
    if library == "polars":
        fields = {"columns": kept.columns, "data": kept.rows()}
    else:
        if any(level is not None for level in kept.index.names):  # as a column, it is masked by its name
            kept = kept.reset_index(allow_duplicates=True)
        rows = list(kept.itertuples(index=False, name=None))
        fields = {"index": kept.index.tolist(), "columns": kept.columns.tolist(), "data": rows}
    return {**fields, "rows_not_recorded": len(frame) - len(kept)} if len(kept) < len(frame) else fields


def _library_class(kind: type) -> str:
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
