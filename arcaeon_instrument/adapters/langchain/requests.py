"""What a LangChain tool or retriever was asked to do."""

from collections.abc import Mapping
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.callbacks.manager import BaseRunManager

from arcaeon_instrument.adapters.schemas import schema_of
from arcaeon_instrument.ledger.authority import schema_hash
from arcaeon_instrument.recording.events import Request
from arcaeon_instrument.recording.scope import METADATA_KEYS, scope_in

_RETRIEVER_SCHEMA = schema_hash({"type": "object", "properties": {"query": {"type": "string"}}})
_PLUMBING = (BaseCallbackManager, BaseRunManager, BaseCallbackHandler, type(None))


def request_for(
    name: str, arguments: Any, metadata: Mapping[str, Any] | None, tool_call_id: object
) -> Request:
    request = Request(name, "langchain", arguments, tool_call_id=tool_call_id)
    if metadata:
        request.scope = scope_in(metadata, METADATA_KEYS)
        request.conversation = metadata.get("thread_id")
    return request


def tool_request(name: str, text: str, details: Mapping[str, Any], variables: Mapping[str, Any]) -> Request:
    """`details` are the callback's keywords, and `variables` those of the tool's `run` frame."""
    inputs, given = details.get("inputs"), variables.get("tool_input")
    tool_call_id = details.get("tool_call_id") or variables.get("tool_call_id")
    request = request_for(name, text if inputs is None else inputs, details.get("metadata"), tool_call_id)
    if (tool := variables.get("self")) is not None:
        request.schema_hash, first_parameter, request.secret_names, request.accepted_names = schema_of(tool)
        if inputs is None and first_parameter:
            request.arguments = {first_parameter: text}  # named, so that a password is known for one
    if isinstance(given, dict) and inputs is not None and len(given) > len(inputs):
        removed = {
            key: value for key, value in given.items() if key not in inputs and value is not tool_call_id
        }
        # LangChain also removes ordinary arguments that happen to have the names of its own.
        ordinary = {
            key: removed.pop(key) for key in ("callbacks", "run_manager") if _is_data(removed.get(key))
        }
        request.arguments, request.injected = {**inputs, **ordinary}, removed
    return request


def retriever_request(query: Any, details: Mapping[str, Any], variables: Mapping[str, Any]) -> Request:
    arguments = {**variables.get("kwargs", {}), "query": query}
    arguments.pop("verbose", None)
    request = request_for(details.get("name") or "retriever", arguments, details.get("metadata"), None)
    request.schema_hash = _RETRIEVER_SCHEMA
    return request


def _is_data(value: object) -> bool:
    return not isinstance(value[0] if type(value) is list and value else value, _PLUMBING)
