"""The adapter for servers on the `mcp` SDK. It records the tools that this process serves.

A call of an `MCPServer` is recorded where its tool is known, which is inside the user's middleware. A call
of a low-level `Server` is recorded around its handler. `fastmcp_servers` does the first of these for FastMCP.
"""

import sys
from functools import partial
from importlib import import_module
from inspect import getclosurevars
from typing import Any

import mcp.server
from mcp.types import CallToolResult, TextContent
from pydantic import ValidationError

from arcaeon_instrument._internal.adapters.hooks import Adapter, Intercepted, never_raises, report_blind_spot
from arcaeon_instrument._internal.adapters.invocations import ToolRequest
from arcaeon_instrument._internal.adapters.wrapping import ToolHook, end_as_invalid
from arcaeon_instrument._internal.ledger.canonical import error_text
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.dedup import innermost_function

VIA = "mcp-server"

adapter = Adapter()

# Release 1 is still required by several agent frameworks. Its `MCPServer` is named `FastMCP`.
_IS_RELEASE_1 = hasattr(mcp.server, "FastMCP")
_SERVER = "mcp.server.fastmcp" if _IS_RELEASE_1 else "mcp.server.mcpserver"
_ToolError = import_module(f"{_SERVER}.exceptions").ToolError
_UNRECORDED_IN_RELEASE_1 = (
    "The tool calls of a low-level server on release 1 of the mcp package are not recorded, unless "
    "@record_tool is on its tools. Install mcp 2, or run the server behind `arcaeon-instrument proxy`."
)

# A `tools/call` handler from one of these packages leads to a hook that knows more about the tool.
recorded_further_in = {"mcp"}


class ServedCall(ToolHook):
    """A call whose result is a tool result of MCP."""

    via = VIA

    def finish(self, call: Call, value: Any) -> Any:
        fields = _fields_of(value)
        if fields.get("resultType") == "input_required":
            call.pause(fields.get("inputRequests"))
        elif fields.get("isError"):
            call.fail(_content_of(fields))
        else:
            call.succeed(_content_of(fields))
        return value


def _fields_of(result: Any) -> dict[str, Any]:
    """Return a tool's result as the client gets it."""
    if isinstance(result, tuple):
        result = result[0]  # Release 1 gives the content, and then the same as structured content.
    if isinstance(result, list):
        return {"content": [_fields_of(block) for block in result]}
    if hasattr(result, "model_dump"):
        return dict(result.model_dump(by_alias=True, exclude_none=True))
    return result if isinstance(result, dict) else {"structuredContent": result}


def _content_of(fields: dict[str, Any]) -> Any:
    """Return the result without the protocol's wrappers. Structured content says more than text."""
    blocks = fields.get("content") or []
    structured = fields.get("structuredContent")
    if not all(block.get("type") == "text" for block in blocks):
        return fields
    if isinstance(structured, dict) and structured.keys() == {"result"}:
        return structured["result"]
    return "\n".join(block["text"] for block in blocks) if structured is None else structured


class _ManagedCall(ServedCall):
    def describe(self) -> Call | None:
        name = self.hooked["name"]
        tool = self.hooked.instance.get_tool(name)
        if self.is_inner_layer_of(sys.intern(name), tool and tool.fn):
            return None  # The application's own handler has passed the request on to this server.
        if tool is None:
            self.new_call(name, self.hooked["arguments"], tool_exists=False).skip("unknown_tool")
            return None
        return self.new_call(name, self.hooked["arguments"], function=tool.fn, schema=tool.parameters)

    def refuse(self, refusal: Exception) -> Any:
        raise _ToolError(str(refusal)) from refusal

    def finish(self, call: Call, value: Any) -> Any:
        if self.hooked["convert_result"]:
            return super().finish(call, value)
        return ToolHook.finish(self, call, value)

    def fail(self, call: Call, error: BaseException) -> None:
        cause = error.__cause__ if isinstance(error, _ToolError) else None
        if not _IS_RELEASE_1 and type(error) is _ToolError and isinstance(cause, ValidationError):
            end_as_invalid(call, error)
        else:
            call.fail(cause or error)  # The SDK hides the tool's own error from the client.


adapter.wrap(f"{_SERVER}.tools:ToolManager.call_tool", "name", "arguments", "convert_result")(
    _ManagedCall.run_async
)


class _HandlerCall(ServedCall):
    def __init__(self, hooked: Intercepted, handle: Any, context: Any) -> None:
        super().__init__(hooked)
        self._handle = handle
        self._context = context

    def describe(self) -> Call:
        name, arguments = _asked_in(self._context)
        self.inner = sys.intern(name)
        return self.new_call(name, arguments, self._context.request_id)

    def proceed(self) -> Any:
        return self._handle(self._context)

    def refuse(self, refusal: Exception) -> Any:
        told = TextContent(type="text", text=str(refusal))
        return CallToolResult.model_validate({"content": [told], "isError": True})


def _package_of(handler: object) -> str:
    return str(getattr(innermost_function(handler), "__module__", "")).partition(".")[0]


def _asked_in(context: Any) -> tuple[str, Any]:
    params = context.params or {}
    return str(params.get("name")), params.get("arguments") or {}


def _add_middleware(hooked: Intercepted) -> Any:
    """Put one function around the server's middleware, and another inside it."""
    hooked["inner"] = partial(_around_handler, hooked, hooked["inner"])
    return partial(_around_request, hooked, hooked.proceed())


def _package_that_serves(hooked: Intercepted, context: Any) -> str | None:
    """Return the package of the handler, if the message is a call that this adapter has to record."""
    if context.method != "tools/call" or context.request_id is None:
        return None
    entry = hooked.instance.server.get_request_handler(context.method)
    package = _package_of(entry.handler) if entry else None
    # The Claude Agent SDK's own adapter records its calls, under the names that the model used.
    return None if package == "claude_agent_sdk" else package


async def _around_request(hooked: Intercepted, call_next: Any, context: Any) -> Any:
    if _package_that_serves(hooked, context) is None:
        return await call_next(context)
    with ToolRequest(hooked.recorder, VIA, *_asked_in(context), context.request_id) as request:
        request.span_names.append("tools/call")  # FastMCP names its span only once it has found the tool.
        try:
            result = await call_next(context)
        except Exception as error:
            _skip_unless_called(request, {"isError": True, "structuredContent": error_text(error)})
            raise
        _skip_unless_called(request, result)
    return result


async def _around_handler(hooked: Intercepted, call_next: Any, context: Any) -> Any:
    package = _package_that_serves(hooked, context)
    if package is None or package in recorded_further_in:
        return await call_next(context)
    return await _HandlerCall(hooked, call_next, context).execute_async()


@never_raises
def _skip_unless_called(request: ToolRequest, result: Any) -> None:
    if request.call is None:
        fields = _fields_of(result)
        call = request.new_call(
            tool_exists=False
        )  # Nothing has checked the name, so it is stored as content.
        call.skip("refused" if fields.get("isError") else "answered", _content_of(fields))


async def _serve_in_release_1(hooked: Intercepted) -> Any:
    """Release 1 has no middleware, so only the calls of its `FastMCP` can be recorded."""
    asked: Any = getattr(getattr(hooked["message"], "request", None), "root", None)
    if getattr(asked, "method", None) != "tools/call":
        return await hooked.proceed()
    package = _package_of_decorated(hooked.instance.request_handlers.get(type(asked)))
    if package == "mcp":
        with ToolRequest(
            hooked.recorder, VIA, asked.params.name, asked.params.arguments, hooked["message"].request_id
        ):
            return await hooked.proceed()
    if package not in (None, "claude_agent_sdk"):
        report_blind_spot(hooked.recorder, "unsupported_host", _UNRECORDED_IN_RELEASE_1)
    return await hooked.proceed()


@never_raises
def _package_of_decorated(handler: Any) -> str | None:
    """Return the package of the function that `@server.call_tool()` has made into this handler."""
    return handler and _package_of(getclosurevars(handler).nonlocals.get("func", handler))


if _IS_RELEASE_1:
    adapter.wrap("mcp.server.lowlevel:Server._handle_message", "message")(_serve_in_release_1)
else:
    adapter.wrap("mcp.server.runner:ServerRunner._compose_server_middleware", "inner")(_add_middleware)
