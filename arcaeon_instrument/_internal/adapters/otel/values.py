"""Recovering a call's real arguments and result from span attributes.

Attributes hold text, so frameworks encode a value, hide it behind a placeholder, or cut it short.
`decode` undoes the encoding. Many frameworks also wrap the value in an object of their own, which
`unwrap_arguments` and `unwrap_result` remove. A wrapper is recognised by its whole shape, so that a
tool's own value is not mistaken for one.
"""

import ast
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from arcaeon_instrument._internal.adapters.otel.vocabularies import PLACEHOLDERS

_MAX_REPR_CHARACTERS = 100_000  # Python's parser needs a hundred times a literal's size in memory.
_MAX_PARTS_IN_A_VALUE = 1_000_000
_SCAN_BYTES = 1 << 20
_MAX_MESSAGE_DEPTH = 6
_LONGEST_PLACEHOLDER = max(map(len, PLACEHOLDERS))
_UNREADABLE = (ValueError, RecursionError, msgspec.MsgspecError)

_PYTHON_CALL_KEYS = {"args", "kwargs", "sanitize_inputs_outputs"}
_TEXT_BLOCK_KEYS = {"type", "text", "id", "annotations", "meta", "_meta"}
_MCP_RESULT_KEYS = {"content", "meta", "_meta", "structuredContent", "isError", "resultType"}
_MCP_RESULT_KEYS |= {"structured_content", "is_error", "result_type"}
_OTHER_BLOCK_TYPES = ("image", "audio", "resource", "resource_link")

_decode_json = msgspec.json.Decoder().decode


class Absent(NamedTuple):
    """This stands in for a value that the span does not really hold."""

    reason: str


HIDDEN = Absent("hidden")
CUT = Absent("cut")


class WrapperInfo(msgspec.Struct):
    """This collects what a call's wrappers say besides the values in them."""

    tool_call_id: Any = None
    failed: bool = False
    came_over_mcp: bool = False


def decode(value: Any, *, always_json: bool = False, may_be_repr: bool = False) -> Any:
    """Return the object or list that an attribute spells, or `HIDDEN` or `CUT`, or else the attribute.

    With `always_json`, numbers and quoted strings are parsed too. With `may_be_repr`, so are Python literals.
    """
    if type(value) is not str:
        return list(value) if type(value) is tuple else value
    if len(value) <= _LONGEST_PLACEHOLDER and value in PLACEHOLDERS:  # Looking a text up reads all of it.
        return HIDDEN
    if not (always_json or value.lstrip()[:1] in ("{", "[")):
        return value
    if len(value) > _MAX_PARTS_IN_A_VALUE and has_more_parts(
        value.encode(errors="replace"), _MAX_PARTS_IN_A_VALUE
    ):
        return value
    try:
        return _decode_json(value)
    except _UNREADABLE as error:
        if "truncated" in str(error) and value[:1] in ("{", "[", '"'):
            return CUT
    if may_be_repr and value.startswith(("{'", "['", "[{'")) and len(value) <= _MAX_REPR_CHARACTERS:
        with suppress(SyntaxError, TypeError, MemoryError, *_UNREADABLE):
            return ast.literal_eval(value)
    return value


def has_more_parts(text: bytes, most: int) -> bool:
    """Say whether JSON has more than `most` commas and opening brackets outside its strings.

    Each of these costs up to a hundred bytes once it is parsed, so this is asked first.
    """
    if len(text) <= most or _count_parts(text) <= most:
        return False
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    parts = quotes = 0
    for start in range(0, len(text), _SCAN_BYTES):
        pieces = text[start : start + _SCAN_BYTES].split(b'"')
        parts += _count_parts(b"".join(pieces[quotes % 2 :: 2]))
        quotes += len(pieces) - 1
        if parts > most:
            return True
    return False


def _count_parts(text: bytes) -> int:
    return text.count(b",") + text.count(b"{") + text.count(b"[")


def parse_if_json(value: Any) -> Any:
    """Decode text that is known to be whole, such as the text inside a wrapper."""
    parsed = decode(value)
    return value if isinstance(parsed, Absent) else parsed


def member(value: Any, key: str) -> Any:
    """Return `value[key]`, or None if `value` is not a dict or lacks the key."""
    return value.get(key) if type(value) is dict else None


def parameter_names(schema: Any) -> list[str]:
    """Return the parameters of a JSON Schema. Some frameworks give only the schema's `properties`."""
    properties = schema.get("properties", schema) if type(schema) is dict else None
    if type(properties) is not dict or properties.get("type") == "object":
        return []
    return list(properties)


def unwrap_arguments(value: Any, schema: Any, info: WrapperInfo) -> Any:
    """Return the arguments inside a framework's wrapper, or `value` itself if it is not one."""
    if type(value) is not dict:
        return value
    keys = value.keys()
    if "input_str" in keys and keys >= {"kwargs", "tags"}:  # These are a LangChain callback's keywords.
        info.tool_call_id = member(value["kwargs"], "tool_call_id")
        return value["input_str"] if value.get("inputs") is None else value["inputs"]
    if keys and keys <= _PYTHON_CALL_KEYS and ("kwargs" in keys or schema):
        return _unwrap_python_call(value, parameter_names(schema))
    if len(keys) == 2 and keys == {"tool_name", "arguments"}:
        return value["arguments"]
    if value.get("type") == "tool_call" and keys == {"type", "name", "args", "id"}:
        info.tool_call_id = value["id"]
        return value["args"]
    return value


def _unwrap_python_call(call: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Merge `args` and `kwargs` into named arguments, unless the tool's own parameters have those names."""
    positional = call.get("args") or []
    keywords = call.get("kwargs", {})
    if not call.keys().isdisjoint(names) or type(positional) is not list or type(keywords) is not dict:
        return call
    if len(positional) > len(names):
        return {"args": positional, **keywords}
    return {**dict(zip(names, positional, strict=False)), **keywords}


def unwrap_result(value: Any, info: WrapperInfo | None = None, *, bare_blocks: bool = False) -> Any:
    """Return the result inside a framework's wrapper, or `value` itself if it is not one.

    With `bare_blocks`, a content block need not have a `type`, as in Bedrock's layout.
    """
    info = info or WrapperInfo()
    if type(value) is list:
        if bare_blocks and len(value) == 1 and _is_bare_block(value[0]):
            return parse_if_json(*value[0].values())
        return _unwrap_blocks(value, info)
    if type(value) is not dict:
        return value
    keys = value.keys()
    if "output" in keys and len(keys) == 2 and member(value.get("kwargs"), "name") is not None:
        return unwrap_result(value["output"], info)  # These are a LangChain callback's keywords.
    if message := _tool_message(value):
        info.tool_call_id = info.tool_call_id or message["tool_call_id"]
        info.failed |= message.get("status") == "error"
        content = message["content"]
        return _unwrap_blocks(content, info) if type(content) is list else parse_if_json(content)
    if "raw_output" in keys and "tool_name" in keys:  # This is LlamaIndex's `ToolOutput`.
        info.failed |= value.get("is_error") is True
        return unwrap_result(value["raw_output"], info)
    if type(value.get("content")) is list and keys <= _MCP_RESULT_KEYS and _are_blocks(value["content"]):
        info.failed |= (value.get("isError") or value.get("is_error")) is True
        return _unwrap_blocks(value["content"], info)
    if "update" in keys and "goto" in keys:  # This is a LangGraph `Command`.
        messages = _tool_messages_in(value, _MAX_MESSAGE_DEPTH)
        info.failed |= any(each.get("status") == "error" for each in messages)
    return _unwrap_blocks([value], info) if _is_text_block(value) else value


def _unwrap_blocks(blocks: list[Any], info: WrapperInfo) -> Any:
    """Return the content of a single MCP text block. Any other list is returned as it is."""
    if not (blocks and _are_blocks(blocks)):
        return blocks
    info.came_over_mcp = True
    if len(blocks) == 1 and _is_text_block(blocks[0]):
        return parse_if_json(blocks[0]["text"])
    return blocks


def _are_blocks(items: list[Any]) -> bool:
    return all(_is_text_block(item) or member(item, "type") in _OTHER_BLOCK_TYPES for item in items)


def _is_text_block(value: Any) -> bool:
    is_text = member(value, "type") == "text"
    return is_text and type(value.get("text")) is str and value.keys() <= _TEXT_BLOCK_KEYS


def _is_bare_block(value: Any) -> bool:
    return type(value) is dict and value.keys() in ({"text"}, {"json"})


def _tool_message(value: Any) -> dict[str, Any] | None:
    """Return the fields of a LangChain `ToolMessage` in any of its serialised forms, or else None."""
    for fields in (member(value, "data"), member(value, "kwargs"), value):
        if member(fields, "type") == "tool" and fields.keys() >= {"tool_call_id", "content"}:
            return dict(fields)
    return None


def _tool_messages_in(value: Any, depth: int) -> Iterator[dict[str, Any]]:
    if message := _tool_message(value):
        yield message
    elif depth and type(value) in (dict, list):
        for inner in value.values() if type(value) is dict else value:
            yield from _tool_messages_in(inner, depth - 1)
