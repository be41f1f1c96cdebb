"""Attributes hold text, so frameworks encode their values, hide them behind placeholders, or cut them."""

import ast
from typing import Any, NamedTuple

import msgspec

PLACEHOLDERS = frozenset(
    {"__REDACTED__", "<not specified>", "<not serializable>", "<elided>", "[REDACTED]", "<redacted>"}
)
_LONGEST_REPR = 100_000  # Python's parser needs a hundred times a literal's size
_UNREADABLE = (ValueError, RecursionError, msgspec.MsgspecError)

_decode = msgspec.json.Decoder().decode


class Absent(NamedTuple):
    reason: str


HIDDEN, CUT = Absent("hidden"), Absent("cut")


def decoded(value: Any, *, always_json: bool = False, may_be_repr: bool = False) -> Any:
    """An object or a list where the text spells one. Other text stays text, unless `always_json`."""
    if type(value) is not str:
        return list(value) if type(value) is tuple else value
    if value in PLACEHOLDERS:
        return HIDDEN
    if not (always_json or value.lstrip()[:1] in ("{", "[")):
        return value
    try:
        return _decode(value)
    except _UNREADABLE as error:
        if "truncated" in str(error) and value[:1] in ("{", "[", '"'):
            return CUT
    if may_be_repr and value.startswith(("{'", "['", "[{'")) and len(value) <= _LONGEST_REPR:
        try:
            return ast.literal_eval(value)
        except (SyntaxError, TypeError, MemoryError, *_UNREADABLE):
            pass
    return value


def json_in(value: Any) -> Any:
    """For text inside a wrapper, which no limit can have cut."""
    parsed = decoded(value)
    return value if isinstance(parsed, Absent) else parsed
