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
from arcaeon_instrument._internal.adapters.invocations import ToolRequest, is_random, plain_verdict
from arcaeon_instrument._internal.adapters.wrapping import ToolHook, end_as_invalid
from arcaeon_instrument._internal.ledger.canonical import error_text
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.dedup import innermost_function
from arcaeon_instrument._internal.recording.notes import save_pauses
from arcaeon_instrument._internal.recording.recorder import Recorder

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


class _Request(ToolRequest):
    """A client's request. After a question, the client repeats it with the server's state and the answers."""

    def __init__(self, recorder: Recorder, context: Any) -> None:
        super().__init__(recorder, VIA, *_asked_in(context), context.request_id)
        self.span_names.append("tools/call")  # FastMCP names its span only once it has found the tool.
        self._params = context.params or {}

    def new_call(self, **changes: Any) -> Call:
        never_raises(self._note_answers)()  # By now the server's middleware has said who is answering.
        return super().new_call(**changes)

    def _note_answers(self) -> None:
        params, self._params = self._params, {}
        if state := params.get("requestState"):
            self.resumes = self.recorder.find_pause(f"{VIA}/{state}")
            answers = params.get("inputResponses") or {}
            # The other answers are from the client's model or from the client itself, and not from a person.
            if verdicts := {_verdict_of(each) for each in answers.values() if "action" in each}:
                verdict = verdicts.pop() if len(verdicts) == 1 else "answered"
                self.recorder.decide(self.resumes, verdict, response=answers)

    @never_raises
    def note_result(self, result: Any) -> None:
        if self.call is None:
            self._params = {}  # The server may have refused the state, and with it the answers.
            fields = _fields_of(result)
            call = self.new_call(tool_exists=False)  # Nothing has checked the name, so it is content.
            call.skip("refused" if fields.get("isError") else "answered", _content_of(fields))
        elif self.call.paused and is_random(state := _fields_of(result).get("requestState")):
            save_pauses(self.recorder.internal, f"{VIA}/{state}", [self.call.paused])


def _verdict_of(answer: dict[str, Any]) -> str:
    """To accept a form is only to send it, so what it says decides, unless it has no fields."""
    form = answer.get("content")
    if answer["action"] != "accept" or not form:
        return {"accept": "approved", "decline": "rejected"}.get(answer["action"], "answered")
    return plain_verdict(form)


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
        super().__init__(hooked, partial(handle, context))
        self._context = context

    def describe(self) -> Call:
        name, arguments = _asked_in(self._context)
        self.inner = sys.intern(name)
        return self.new_call(name, arguments, self._context.request_id)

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
    entry = hooked.instance.server.get_request_handler("tools/call")
    # The Claude Agent SDK's own adapter records its calls, under the names that the model used.
    if entry and _package_of(entry.handler) == "claude_agent_sdk":
        return hooked.proceed()
    hooked["inner"] = partial(_around_handler, hooked, hooked["inner"])
    return partial(_around_request, hooked, hooked.proceed())


def _package_that_serves(hooked: Intercepted, context: Any) -> str | None:
    """Return the package of the handler, if the message is a call of a tool."""
    if context.method != "tools/call" or context.request_id is None:
        return None
    entry = hooked.instance.server.get_request_handler(context.method)
    return _package_of(entry.handler) if entry else None


async def _around_request(hooked: Intercepted, call_next: Any, context: Any) -> Any:
    if _package_that_serves(hooked, context) is None:
        return await call_next(context)
    with _Request(hooked.recorder, context) as request:
        try:
            result = await call_next(context)
        except Exception as error:
            request.note_result({"isError": True, "structuredContent": error_text(error)})
            raise
        request.note_result(result)
    return result


async def _around_handler(hooked: Intercepted, call_next: Any, context: Any) -> Any:
    package = _package_that_serves(hooked, context)
    if package is None or package in recorded_further_in:
        return await call_next(context)
    return await _HandlerCall(hooked, call_next, context).execute_async()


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


async def _ask_during_call(hooked: Intercepted) -> Any:
    """Before the protocol of 2026, a tool asks its question without pausing, and waits for the answer."""
    answer = await hooked.proceed()
    request = ToolRequest.current(VIA)
    if request and request.call and request.call.id:
        fields = _fields_of(answer)
        hooked.recorder.decide(request.call, _verdict_of(fields), response=fields)
    return answer


if _IS_RELEASE_1:
    adapter.wrap("mcp.server.lowlevel:Server._handle_message", "message")(_serve_in_release_1)
else:
    adapter.wrap("mcp.server.runner:ServerRunner._compose_server_middleware", "inner")(_add_middleware)
    adapter.wrap("mcp.server.session:ServerSession.elicit_form")(_ask_during_call)
