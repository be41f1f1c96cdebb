"""The adapter for FastMCP servers. A call is recorded inside the user's middleware, around all the rest."""

from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from fastmcp.exceptions import DisabledError, NotFoundError, ToolError, ValidationError
from fastmcp.server.providers.fastmcp_provider import FastMCPProviderTool
from fastmcp.server.server import _message_version
from fastmcp.tools.base import InputRequiredToolResult, ToolResult

from arcaeon_instrument._internal.adapters import mcp_servers
from arcaeon_instrument._internal.adapters.hooks import Adapter, Intercepted
from arcaeon_instrument._internal.adapters.wrapping import end_as_invalid
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.dedup import Announcement

adapter = Adapter()


class _Lookup(NamedTuple):
    asked: tuple[Any, str, Any]  # These are a server, a tool's name and its version.
    found: list[Any]  # This is empty until the server has answered with a tool, or with None.


_lookup: ContextVar[_Lookup | None] = ContextVar("arcaeon_fastmcp_lookup", default=None)


class _ServerCall(mcp_servers.ServedCall):
    def __init__(self, hooked: Intercepted, handle: Any, message: Any, tool: Any) -> None:
        super().__init__(hooked, self._proceed)
        self._handle = handle
        self._message = message
        self._tool = tool

    def describe(self) -> Call | None:
        tool = self._tool
        function = getattr(tool, "fn", None)
        # The parent of a mounted server records the call, under the name that the client used.
        outer = self.is_inner_layer_of(self.hooked.instance, function)
        (outer or self).inner = tool._server if isinstance(tool, FastMCPProviderTool) else None
        if outer:
            return None
        return self.new_call(
            self._message.name,
            self._message.arguments or {},
            function=function,
            schema=getattr(tool, "parameters", None),
            tool_exists=tool is not None,
        )

    async def _proceed(self) -> Any:
        if not isinstance(self._tool, FastMCPProviderTool):
            return await self._handle()
        # Each level of mounting has its own spans, also the levels that record no call.
        inner_name = self._tool._original_name
        with Announcement([inner_name, f"delegate {inner_name}"]):
            return await self._handle()

    def refuse(self, refusal: Exception) -> Any:
        raise ToolError(str(refusal)) from refusal

    def finish(self, call: Call, value: Any) -> Any:
        if isinstance(value, InputRequiredToolResult):
            super().finish(call, value.input_required)
        elif isinstance(value, ToolResult):
            blocks = [block.model_dump(by_alias=True, exclude_none=True) for block in value.content]
            fields = {"content": blocks, "structuredContent": value.structured_content}
            super().finish(call, {**fields, "isError": value.is_error})
        else:
            call.succeed(value)  # An extension answered, as it does with the handle of a background task.
        return value

    def fail(self, call: Call, error: BaseException) -> None:
        if self._tool is None and isinstance(error, NotFoundError | DisabledError):
            call.skip("unknown_tool", str(error))
        elif isinstance(error, ValidationError):
            end_as_invalid(call, error)
        else:
            call.fail((isinstance(error, ToolError) and error.__cause__) or error)


@adapter.wrap("fastmcp.server.server:FastMCP._compose_tool_call_interceptors")
def _add_middleware(hooked: Intercepted) -> Any:
    return partial(_serve, hooked, hooked.proceed())


async def _serve(hooked: Intercepted, call_next: Any, context: Any) -> Any:
    server, message = hooked.instance, context.message
    lookup = _Lookup((server, message.name, _message_version(message.meta, None)), [])
    token = _lookup.set(lookup)
    try:
        tool = await server.get_tool(*lookup.asked[1:])
        return await _ServerCall(hooked, partial(call_next, context), message, tool).execute_async()
    finally:
        _lookup.reset(token)


@adapter.wrap("fastmcp.server.server:FastMCP.get_tool", "name", "version")
async def _get_tool(hooked: Intercepted) -> Any:
    """Give the server's own look-up the answer to ours, so that the user's `auth` checks do not run again."""
    lookup = _lookup.get()
    if lookup is None or lookup.asked != (hooked.instance, hooked["name"], hooked["version"]):
        return await hooked.proceed()
    if lookup.found:
        _lookup.set(None)
    else:
        lookup.found.append(await hooked.proceed())
    return lookup.found[0]


with suppress(ImportError):  # FastMCP can be installed without its client.
    from fastmcp.client.transports import FastMCPTransport

    @adapter.wrap("fastmcp.client:Client.call_tool_mcp", "name")
    async def _around_client(hooked: Intercepted) -> Any:
        """If the server is in this process, it records the call better than the client's span would."""
        if not isinstance(hooked.instance.transport, FastMCPTransport):
            return await hooked.proceed()
        with Announcement([hooked["name"]]):
            return await hooked.proceed()


mcp_servers.recorded_further_in.add("fastmcp")  # This comes last, so that it is left out if a check fails.
