"""Taking arguments and results out of what frameworks wrap them in.

A wrapper is known by its whole shape, so that a tool's own value is not mistaken for one.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from arcaeon_instrument.adapters.spans.values import json_in

_PYTHON_CALL = {"args", "kwargs", "sanitize_inputs_outputs"}
_MCP_RESULT = {"content", "structuredContent", "structured_content", "isError", "is_error", "meta", "_meta"}
_MCP_RESULT |= {"resultType", "result_type"}
_TEXT_BLOCK = {"type", "text", "id", "annotations", "meta", "_meta"}
_DEEPEST_MESSAGE = 6


class Found(msgspec.Struct):
    """What the wrappers say besides their values."""

    tool_call_id: Any = None
    failed: bool = False
    came_over_mcp: bool = False


def arguments_in(value: Any, schema: Any, found: Found) -> Any:
    if type(value) is not dict:
        return value
    keys = value.keys()
    if "input_str" in keys and keys >= {"kwargs", "tags"}:  # a LangChain callback's keywords
        found.tool_call_id = _member(value["kwargs"], "tool_call_id")
        return value["input_str"] if value.get("inputs") is None else value["inputs"]
    if keys and keys <= _PYTHON_CALL and ("kwargs" in keys or schema):
        names, positional, keywords = (
            parameter_names(schema),
            value.get("args") or [],
            value.get("kwargs", {}),
        )
        if not keys.isdisjoint(names) or type(positional) is not list or type(keywords) is not dict:
            return value
        if len(positional) <= len(names):
            return {**dict(zip(names, positional, strict=False)), **keywords}
        return {"args": positional, **keywords}
    if len(keys) == 2 and keys == {"tool_name", "arguments"}:
        return value["arguments"]
    if value.get("type") == "tool_call" and keys == {"type", "name", "args", "id"}:
        found.tool_call_id = value["id"]
        return value["args"]
    return value


def parameter_names(schema: Any) -> list[str]:
    """From a JSON Schema, or from only its `properties`."""
    if type(schema) is not dict:
        return []
    return (
        list(named)
        if type(named := schema.get("properties", schema)) is dict and named.get("type") != "object"
        else []
    )


def result_in(value: Any, found: Found, *, bare_blocks: bool) -> Any:
    """With `bare_blocks`, content blocks have no `type`, as in Bedrock's layout."""
    if type(value) is list:
        return _in_blocks(value, found, bare_blocks)
    if type(value) is not dict:
        return value
    keys = value.keys()
    if "output" in keys and len(keys) == 2 and _member(value.get("kwargs"), "name") is not None:
        return result_in(value["output"], found, bare_blocks=False)  # a LangChain callback's keywords
    if message := _tool_message(value):
        found.tool_call_id = found.tool_call_id or message["tool_call_id"]
        found.failed |= message.get("status") == "error"
        content = message["content"]
        return _in_blocks(content, found, False) if type(content) is list else json_in(content)
    if "raw_output" in keys and "tool_name" in keys:
        found.failed |= value.get("is_error") is True
        return result_in(value["raw_output"], found, bare_blocks=False)
    if type(value.get("content")) is list and keys <= _MCP_RESULT and _are_blocks(value["content"]):
        found.failed |= (value.get("isError") or value.get("is_error")) is True
        return _in_blocks(value["content"], found, False)
    if "update" in keys and "goto" in keys:  # a LangGraph command
        found.failed |= any(each.get("status") == "error" for each in _messages(value, _DEEPEST_MESSAGE))
    return _in_blocks([value], found, False) if _is_text_block(value) else value


def _in_blocks(blocks: list[Any], found: Found, bare: bool) -> Any:
    if len(blocks) == 1 and bare and type(blocks[0]) is dict and blocks[0].keys() in ({"text"}, {"json"}):
        return json_in(next(iter(blocks[0].values())))
    is_one_text = len(blocks) == 1 and _is_text_block(blocks[0])
    if is_one_text or (blocks and _are_blocks(blocks)):
        found.came_over_mcp = True
    return json_in(blocks[0]["text"]) if is_one_text else blocks


def _are_blocks(items: list[Any]) -> bool:
    return all(
        _is_text_block(each) or _member(each, "type") in ("image", "audio", "resource", "resource_link")
        for each in items
    )


def _is_text_block(value: Any) -> bool:
    return _member(value, "type") == "text" and type(value.get("text")) is str and value.keys() <= _TEXT_BLOCK


def _tool_message(value: dict[str, Any]) -> dict[str, Any] | None:
    """LangChain's `ToolMessage`, in any of its serialisations."""
    for fields in (value.get("data"), value.get("kwargs"), value):
        if _member(fields, "type") == "tool" and fields and fields.keys() >= {"tool_call_id", "content"}:
            return dict(fields)
    return None


def _messages(value: Any, depth: int) -> Iterator[dict[str, Any]]:
    if type(value) is dict and (message := _tool_message(value)):
        yield message
    elif depth and type(value) in (dict, list):
        for member in value.values() if type(value) is dict else value:
            yield from _messages(member, depth - 1)


def _member(value: Any, key: str) -> Any:
    return value.get(key) if type(value) is dict else None
