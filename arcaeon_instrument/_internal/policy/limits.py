"""The limits that an `allow` rule sets on a call's arguments.

Limits are written as JSON Schema, which is too forgiving for a policy. So a misspelt keyword is refused here,
and each limit also requires the type that it applies to. This module is separate from `rules` because its
validator is slow to import.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import jsonschema_rs

from arcaeon_instrument.errors import InvalidInputError

# JSON Schema lets "9999" pass a `maximum`, and the tool would then read it as a number.
_IMPLIED_TYPES = {
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "minContains"}
    | {"maxContains", "unevaluatedItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"}
    | {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "unevaluatedProperties"},
}
# The value of these keywords is one schema.
_HOLD_ONE = {"items", "contains", "additionalProperties", "propertyNames", "then", "else"}
_HOLD_ONE |= {"unevaluatedItems", "unevaluatedProperties"}
# The value of these is a list or a mapping of schemas.
_HOLD_MANY = {"properties", "patternProperties", "dependentSchemas", "$defs"}
_HOLD_MANY |= {"prefixItems", "allOf", "anyOf", "oneOf"}
_CONDITIONS = {"not", "if"}
_OTHERS = {"type", "enum", "const", "$ref", "$comment", "title", "description", "default", "examples"}
_KEYWORDS = _OTHERS.union(_HOLD_ONE, _HOLD_MANY, _CONDITIONS, *_IMPLIED_TYPES.values())
_PUNCTUATION = re.compile(r"[ -/:-@\[-^`{-~]")


class Limits:
    """A compiled schema. `place` names the rule in error messages."""

    def __init__(self, schema: dict[str, Any], place: str) -> None:
        self._schema = _strict(schema, place, implies_type=True)
        try:
            self._validator = jsonschema_rs.Draft202012Validator(
                self._schema,
                validate_formats=True,
                ignore_unknown_formats=False,
                retriever=_fetch_nothing,
                pattern_options=jsonschema_rs.RegexOptions(),  # This engine matches any text in linear time.
            )
        except jsonschema_rs.ValidationError as error:
            raise InvalidInputError(f"{_joined(place, error.instance_path)}: {error.message}") from None
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise InvalidInputError(f"{place}: this is not JSON Schema: {error}") from None
        self.are_met_by: Callable[[Any], bool] = self._validator.is_valid

    def breaches(self, arguments: Any) -> Iterator[tuple[str, Any]]:
        """Yield a description of each broken limit, which quotes no argument, and the value at fault."""
        for error in self._validator.iter_errors(arguments):
            if error.schema_path[-4:-3] == ["allOf"] and error.schema_path[-2:] == ["propertyNames", "not"]:
                where = _joined("arguments", error.instance_path)
                yield f"{where} has a name that differs from a limited one only in its case", error.instance
                continue
            limit = _found_at(self._schema, error.schema_path)
            shown = f" {limit!r:.80}" if limit is not None and type(limit) is not dict else ""
            keyword = error.schema_path[-1] if error.schema_path else "schema"
            yield (
                f"{_joined('arguments', error.instance_path)} breaks the limit `{keyword}`{shown}",
                error.instance,
            )


def _strict(schema: Any, place: str, *, implies_type: bool) -> Any:
    """Return `schema` with the types that its limits imply. Refuse a keyword that it would ignore."""
    if type(schema) is not dict:
        return schema
    if unknown := schema.keys() - _KEYWORDS:
        raise InvalidInputError(
            f"{place}: `{min(unknown)}` is not a JSON Schema keyword; an argument goes under `properties`"
        )
    strict = dict(schema)
    for key, inner in schema.items():
        at = f"{place}.{key}"
        if key in _HOLD_ONE or key in _CONDITIONS:
            # A type inside `not` or `if` could let more calls through. It goes into `allOf` below instead.
            strict[key] = _strict(inner, at, implies_type=implies_type and key in _HOLD_ONE)
        elif key in _HOLD_MANY and type(inner) is dict:
            strict[key] = {
                n: _strict(each, f"{at}.{n}", implies_type=implies_type) for n, each in inner.items()
            }
        elif key in _HOLD_MANY and type(inner) is list:
            strict[key] = [_strict(each, at, implies_type=implies_type) for each in inner]
    conditions = [_types_in(schema[key]) for key in _CONDITIONS if key in schema]
    if implies_type and type(named := schema.get("properties")) is dict and named:
        conditions.append(_no_other_spelling(list(named)))
    if conditions:
        others = strict.get("allOf")
        strict["allOf"] = [*others, *conditions] if type(others) is list else conditions
    return {**_implied_type(schema), **strict} if implies_type else strict


def _no_other_spelling(names: list[str]) -> dict[str, Any]:
    """Return a schema that refuses a name which differs from one of `names` only in its case.

    Servers in Go and .NET take `Cents` for `cents`, so that name would get around the limit.
    """
    spellings = "|".join(_PUNCTUATION.sub(lambda found: f"\\x{ord(found[0]):02x}", name) for name in names)
    return {"propertyNames": {"not": {"pattern": f"(?i)^(?:{spellings})$", "not": {"enum": names}}}}


def _implied_type(schema: dict[str, Any]) -> dict[str, Any]:
    implied = [kind for kind, keywords in _IMPLIED_TYPES.items() if not keywords.isdisjoint(schema)]
    return {"type": implied[0] if len(implied) == 1 else implied} if implied else {}


def _types_in(condition: Any) -> dict[str, Any]:
    """Return a schema that requires the types to which the limits in `condition` apply."""
    if type(condition) is not dict:
        return {}
    named = condition.get("properties")
    if type(named) is not dict:
        return _implied_type(condition)
    types = {name: _types_in(each) for name, each in named.items()}
    return {**_implied_type(condition), "properties": types, "allOf": [_no_other_spelling(list(named))]}


def _found_at(schema: Any, path: list[str | int]) -> Any:
    """Return the part of `schema` at `path`, or None if the path goes through a `$ref`."""
    for step in path:
        if type(schema) is list:
            schema = schema[int(step)]
        else:
            schema = schema.get(step) if type(schema) is dict else None
    return schema


def _joined(place: str, path: list[str | int]) -> str:
    return ".".join([place, *map(str, path)])


def _fetch_nothing(uri: str) -> Any:
    raise ValueError("a policy cannot refer to other documents")
