"""`ToolHook`, which goes around the function of a framework that runs a tool.

With it, an adapter is written once for the forms of that function with and without asyncio.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from traceback import walk_tb
from typing import Any, ClassVar

from arcaeon_instrument._internal.adapters.hooks import REFUSALS, Intercepted, logger, never_raises
from arcaeon_instrument._internal.adapters.invocations import ToolRequest
from arcaeon_instrument._internal.interrupts import reraise
from arcaeon_instrument._internal.ledger.canonical import error_text
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.dedup import (
    innermost_function,
)

_current_hook: ContextVar["ToolHook | None"] = ContextVar("arcaeon_tool_hook", default=None)


class ToolHook:
    """One execution of a tool, seen from around a function of the framework.

    A subclass translates the function's arguments and its result. `run` or `run_async` is the wrapper.
    """

    via: ClassVar[str]

    def __init__(self, hooked: Intercepted, work: Callable[[], Any] | None = None) -> None:
        """`work` runs the tool. By default that is the hooked function."""
        self.hooked = hooked
        self.work = work or hooked.proceed
        self.call: Call | None = None
        self.inner: object = None  # The next hook inside this one that sees this tool records nothing.

    def describe(self) -> Call | None:
        """Return the call, or None to let the function pass unrecorded. If this raises, no tool runs."""
        raise NotImplementedError

    def spans(self) -> AbstractContextManager[object]:
        """Return an `Announcement` of the spans inside the call that show it under another name."""
        return nullcontext()

    def refuse(self, refusal: Exception) -> Any:
        """Return or raise what tells the model that the tool must not run."""
        raise refusal

    def finish(self, call: Call, value: Any) -> Any:
        """End the call with what the function returned. Return what the framework gets."""
        call.succeed(value)
        return value

    def fail(self, call: Call, error: BaseException) -> None:
        call.fail(error)

    def new_call(self, tool: str, arguments: Any, tool_call_id: object = None, **details: Any) -> Call:
        """Return the call for the request that is waiting for `tool`, or else for a request of its own."""
        request = ToolRequest.waiting(self.via)
        if request is None or request.details["tool"] != tool:
            request = ToolRequest(self.hooked.recorder, self.via, tool, arguments, tool_call_id)
        return request.new_call(arguments=arguments, **details)

    def is_inner_layer_of(self, tool: object, function: object = None) -> "ToolHook | None":
        """Return the hook that is recording this execution of `tool` already, one level above this one.

        Otherwise this hook is the outer layer, and the next hook below it that sees `tool` will find it.
        Give `function` if the outer layer cannot know which function will run.
        """
        self.inner = tool
        outer = _current_hook.get()
        if outer is None or outer.inner is not tool:
            return None
        outer.inner = None  # A further call of this tool from inside itself is a new call.
        if outer.call and function:
            outer.call.execution.functions += (function,)
        return outer

    @classmethod
    def run(cls, hooked: Intercepted) -> Any:
        return cls(hooked).execute()

    @classmethod
    async def run_async(cls, hooked: Intercepted) -> Any:
        return await cls(hooked).execute_async()

    def execute(self) -> Any:
        call = self.call = self.describe()
        if call is None:
            return self.work()
        has_started = False
        try:
            with call:
                has_started = True
                with self, self.spans():
                    value = self.work()
                return self._finish(call, value)
        except REFUSALS as refusal:
            if has_started:
                raise  # This is about another call, inside the tool.
            return self.refuse(refusal)

    async def execute_async(self) -> Any:
        call = self.call = self.describe()
        if call is None:
            return await self.work()
        has_started = False
        try:
            async with call:
                has_started = True
                with self, self.spans():
                    value = await self.work()
                return self._finish(call, value)
        except REFUSALS as refusal:
            if has_started:
                raise
            return self.refuse(refusal)

    def __enter__(self) -> None:
        self._outer = _current_hook.get()
        _current_hook.set(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _current_hook.set(self._outer)
        if error is not None and self.call:
            never_raises(self.fail)(self.call, error)

    def _finish(self, call: Call, value: Any) -> Any:
        try:
            return self.finish(call, value)
        except Exception as error:
            reraise(error)
            logger.exception("The ledger's adapter could not read the result of %s", call.request.tool)
            call.result = value
            return value


def end_as_invalid(call: Call, error: BaseException) -> None:
    """End a call that raised the framework's error for invalid arguments.

    The tool's own code can raise that error too. The tool did run then, and the traceback shows it.
    """
    code = getattr(innermost_function(call.request.function), "__code__", None)
    tracebacks = (each.__traceback__ for each in (error, error.__cause__) if each)
    if code is None or any(frame.f_code is code for each in tracebacks for frame, _ in walk_tb(each)):
        call.fail(error)
    else:
        call.skip("invalid_arguments", error_text(error))


def named_arguments(names: Iterable[str], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return all arguments by name. `names` are the tool's parameters, and a surplus value gets a number."""
    unused = iter(names)
    return {**{next(unused, str(at)): value for at, value in enumerate(args)}, **kwargs}
