"""The adapter for DSPy. Its callbacks cannot stop a tool, because it ignores their errors."""

import sys
from contextlib import AbstractContextManager
from typing import Any

from arcaeon_instrument._internal.adapters import replies
from arcaeon_instrument._internal.adapters.hooks import Adapter, Intercepted, require, require_in_code
from arcaeon_instrument._internal.adapters.invocations import Invocation, ToolRequest
from arcaeon_instrument._internal.adapters.wrapping import ToolHook
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.dedup import Announcement

VIA = "dspy"

adapter = Adapter()
replies.watch(adapter, VIA, "dspy")

require("dspy:Tool", "func", "name", "args")
require("dspy.clients.call_result:CallResult", "usage", "cost", "cache_hit")
require("dspy._vendor.lm15.transports:TransportRequest", "method", "url", "body")
require_in_code("dspy._vendor.lm15.transports:TransportResponse.__iter__", "_chunks")


@adapter.wrap("dspy:ReAct.forward")
@adapter.wrap("dspy:ReAct.aforward")
def _around_run(hooked: Intercepted) -> Any:
    return Invocation(hooked.recorder, VIA, hooked.instance).around(hooked.proceed)


@adapter.wrap("dspy.clients.execution:finalize", "lm", "result")
def _count_reply(hooked: Intercepted) -> Any:
    invocation = Invocation.current(VIA)
    result = hooked["result"]
    if invocation:
        name = str(hooked["lm"].model)
        provider, model = name.split("/", 1) if "/" in name else (None, name)
        if result.cache_hit:
            invocation.count_usage({"input_tokens": 0, "output_tokens": 0}, model, provider, cost=0)
        else:
            invocation.count_usage(result.usage, model, provider, cost=result.cost)
    return hooked.proceed()


@adapter.wrap("dspy._vendor.lm15.transports:StdlibTransport.stream", "request")
@adapter.wrap("dspy._vendor.lm15.transports:StdlibAsyncTransport._do_stream", "request")
def _read_reply(hooked: Intercepted) -> Any:
    """DSPy has an HTTP client of its own."""

    def watch_body(response: Any) -> None:
        if reply := response.status < 300 and replies.Reply.expected(response.header("content-type") or ""):
            response._chunks = reply.follow(response._chunks)

    request = hooked["request"]
    if replies.asks_a_model(request.method, request.url.partition("?")[0], lambda: request.body):
        return replies.when_answered(hooked, watch_body)
    return hooked.proceed()


@adapter.wrap("dspy:ReAct._execute_tool_calls", "tool_calls")
def _around_turn(hooked: Intercepted) -> Any:
    with _announce(hooked):
        return hooked.proceed()


@adapter.wrap("dspy:ReAct._aexecute_tool_calls", "tool_calls")
async def _around_async_turn(hooked: Intercepted) -> Any:
    with _announce(hooked):
        return await hooked.proceed()


def _announce(hooked: Intercepted) -> Announcement:
    requests = [(each.name, each.args, each.id) for each in hooked["tool_calls"].tool_calls]
    for request in requests:
        if request[0] not in hooked.instance.tools:
            ToolRequest(hooked.recorder, VIA, *request).skip("unknown_tool")
    if invocation := Invocation.current(VIA):
        invocation.expect(requests)
    return Announcement([span for name, _, _ in requests for span in _span_names(name)])


def _span_names(tool: str) -> list[str]:
    return [tool, f"{tool}.__call__", f"{tool}.acall"]  # OpenInference adds the method's name.


class _ToolCall(ToolHook):
    """`ReAct` gives any exception to the model, so a refusal can simply be raised."""

    via = VIA

    def describe(self) -> Call | None:
        tool = self.hooked.instance
        # `submit` is how the model gives its reply.
        is_reply = getattr(tool.func, "__module__", None) == "dspy.predict.react"
        if is_reply or self.is_inner_layer_of(tool):
            return None
        arguments = self.hooked.given[1]
        invocation = Invocation.current(VIA)
        return self.call_of(
            tool, tool.name, arguments, invocation and invocation.take_id(tool.name, arguments)
        )

    def spans(self) -> AbstractContextManager[object]:
        return Announcement(_span_names(self.hooked.instance.name))

    def call_of(self, tool: Any, name: str, arguments: Any, request_id: object) -> Call:
        properties = getattr(tool, "args", None)
        return self.new_call(
            name,
            arguments,
            function=getattr(tool, "func", tool),
            schema=None if properties is None else _schema_of(tool),
            tool_call_id=request_id,
        )


def _schema_of(tool: Any) -> dict[str, Any]:
    takes_others = getattr(tool, "has_kwargs", True)
    return {"type": "object", "properties": tool.args, "additionalProperties": takes_others}


class _ExecutedRequest(_ToolCall):
    """`ToolCall.execute`, with which an application runs a request itself. It bypasses `Tool`."""

    def describe(self) -> Call | None:
        asked = self.hooked.instance
        if self.hooked["functions"] is None:
            self.hooked["functions"] = _variables_of_caller()
        offered = self.hooked["functions"]
        by_name = offered if isinstance(offered, dict) else {each.name: each for each in reversed(offered)}
        tool = by_name.get(asked.name)
        if tool is None:
            ToolRequest(self.hooked.recorder, VIA, asked.name, asked.args, asked.id).skip("unknown_tool")
            return None
        self.inner = tool if by_name is offered else None
        return self.call_of(tool, asked.name, asked.args or {}, asked.id)

    def fail(self, call: Call, error: BaseException) -> None:
        call.fail(error.__cause__ or error)


def _variables_of_caller() -> dict[str, Any]:
    """DSPy looks for the function among its caller's variables, and our wrapper would be that caller."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") in (__package__, "wrapt"):
        frame = frame.f_back
    return {**frame.f_globals, **frame.f_locals}


adapter.wrap("dspy:Tool.__call__")(_ToolCall.run)
adapter.wrap("dspy:Tool.acall")(_ToolCall.run_async)
adapter.wrap("dspy:ToolCalls.ToolCall.execute", "functions")(_ExecutedRequest.run)
