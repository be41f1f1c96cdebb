"""A tool's argument schema: the one that the model is shown."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from arcaeon_instrument.ledger.authority import schema_hash

_MOST_CACHED = 4096


class Schema(NamedTuple):
    hash: str | None = None  # None if JSON cannot express it
    first_parameter: str | None = None
    secret_names: frozenset[str] = frozenset()  # those declared as passwords, as `SecretStr` is
    accepted_names: frozenset[str] | None = None  # None if the tool takes any argument


_schemas: dict[tuple[object, ...], Schema] = {}


def schema_of(tool: Any) -> Schema:
    if isinstance(tool.args_schema, dict):  # it may be changed in place
        return _read(tool)
    key = (tool.args_schema, type(tool), tool.name, tool.description)
    if (schema := _schemas.get(key)) is None:
        if len(_schemas) >= _MOST_CACHED:
            _schemas.clear()
        schema = _schemas[key] = _read(tool)
    return schema


def _read(tool: Any) -> Schema:
    try:
        schema = tool.tool_call_schema
        if not isinstance(schema, dict):
            schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema.schema()
    except Exception:
        return Schema()
    return schema_from(schema)


def schema_from(schema: Any) -> Schema:
    try:
        first = next(iter(schema.get("properties", ())), None)
        is_open = first is None or schema.get("additionalProperties", False) is not False
        accepted = None if is_open else frozenset(schema["properties"])
        return Schema(schema_hash(schema), first, frozenset(_passwords(schema, "")), accepted)
    except (AttributeError, TypeError, ValueError, RecursionError):
        return Schema()


def _passwords(part: Any, name: str) -> Iterator[str]:
    if isinstance(part, list):
        for each in part:
            yield from _passwords(each, name)
    elif isinstance(part, dict):
        if part.get("format") == "password":
            yield name
        for key, inner in part.items():
            if key == "properties" and isinstance(inner, dict):
                for member, described in inner.items():
                    yield from _passwords(described, member)
            elif isinstance(inner, dict | list):
                yield from _passwords(inner, name)
