"""The hash of a LangChain tool's argument schema: the one that the model is shown."""

from typing import Any

from arcaeon_instrument.ledger.authority import schema_hash

_MOST_CACHED = 4096
_hashes: dict[tuple[object, ...], str | None] = {}


def hash_of_tool_schema(tool: Any) -> str | None:
    """None if the tool has no schema that JSON can express."""
    if isinstance(tool.args_schema, dict):  # it may be changed in place
        return _compute(tool)
    key = (tool.args_schema, type(tool), tool.name, tool.description)
    if (hashed := _hashes.get(key, "")) != "":
        return hashed
    if len(_hashes) >= _MOST_CACHED:
        _hashes.clear()
    hashed = _hashes[key] = _compute(tool)
    return hashed


def _compute(tool: Any) -> str | None:
    try:
        schema = tool.tool_call_schema
        if not isinstance(schema, dict):
            schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema.schema()
        return schema_hash(schema)
    except Exception:
        return None
