"""The shared parts of the adapters whose frameworks run agents and tools both with and without asyncio.

`AgentRun` goes around the function that runs an agent, and `ToolHook` around the one that runs a tool. With
them, an adapter is written once for both forms of each function.
"""

import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from inspect import isasyncgen, iscoroutine, isgenerator
from traceback import walk_tb
from typing import Any, ClassVar, Self

from arcaeon_instrument._internal.adapters.hooks import REFUSALS, Intercepted, logger, never_raises
from arcaeon_instrument._internal.adapters.invocations import Invocation, ToolRequest
from arcaeon_instrument._internal.interrupts import reraise
from arcaeon_instrument._internal.ledger.canonical import error_text
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.dedup import (
    Announcement,
    announcement,
    are_equal,
    innermost_function,
)
from arcaeon_instrument._internal.recording.execution import enclosing

_current_hook: ContextVar["ToolHook | None"] = ContextVar("arcaeon_tool_hook", default=None)


class AgentRun(Invocation):
    """An invocation by a wrapped method of an agent, which may give a result, a coroutine or a stream."""

    def __init__(self, hooked: Intercepted, via: str, **details: Any) -> None:
        agent = hooked.instance
        super().__init__(
            hooked.recorder, via, getattr(agent, "name", None) or type(agent).__name__, **details
        )
        self._around = enclosing()
        self._is_exhausted = False
        self._expected: list[tuple[str, Any, object]] = []

    @classmethod
    def find(cls, via: str) -> Self | None:
        found = Invocation.current(via)
        return found if isinstance(found, cls) else None

    def announce(self, span_names: Iterable[str]) -> None:
        """Say that the adapter records the calls for which spans with these names start in this run."""
        self._values = {**self._values, announcement: Announcement(list(span_names))}

    def look_at(self, output: Any) -> None:
        """Take note of the agent's result, or of an item that it streams. A subclass may override this."""

    # The run

    @contextmanager
    def step(self) -> Iterator[None]:
        """Make the run current. An exception from the agent ends the run."""
        with self.inside():
            try:
                yield
            except (StopIteration, StopAsyncIteration):
                self._is_exhausted = True
                raise
            except BaseException as error:
                self.end(error)
                raise

    def close(self) -> None:
        """End the run of a stream. It was cancelled unless the stream was read to its end."""
        self.end(None if self._is_exhausted else GeneratorExit())

    def around(self, invoke: Callable[[], Any]) -> Any:
        """Call `invoke` as this invocation. If it gives a coroutine or a generator, follow that."""
        with self.step():
            output = invoke()
        return self.end_with(output)

    def end_with(self, output: Any) -> Any:
        """Return `output`, or a wrapper that ends the run with it if it is a coroutine or a generator."""
        wrapper: Any
        if iscoroutine(output):
            wrapper = self._await(output)
        elif isgenerator(output):
            wrapper = self._iterate(output)
        elif isasyncgen(output):
            wrapper = self._iterate_async(output)
        else:
            never_raises(self.look_at)(output)
            self.end(None)
            return output
        weakref.finalize(wrapper, self.close).atexit = False  # It may be dropped before its first step.
        return wrapper

    async def _await(self, coroutine: Awaitable[Any]) -> Any:
        with self.step():
            output = await coroutine
        return self.end_with(output)

    def _iterate(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        advance: Callable[[], Any] = generator.__next__
        while True:
            try:
                with self.step():
                    item = advance()
            except StopIteration as stop:
                self.end(None)
                return stop.value
            never_raises(self.look_at)(item)
            try:
                advance = partial(generator.send, (yield item))
            except GeneratorExit:
                with self.step():
                    generator.close()
                    raise
            except BaseException as error:
                advance = partial(generator.throw, error)

    async def _iterate_async(self, generator: AsyncGenerator[Any, Any]) -> AsyncGenerator[Any, Any]:
        advance: Callable[[], Awaitable[Any]] = generator.__anext__
        while True:
            try:
                with self.step():
                    item = await advance()
            except StopAsyncIteration:
                self.end(None)
                return
            never_raises(self.look_at)(item)
            try:
                advance = partial(generator.asend, (yield item))
            except GeneratorExit:
                with self.step():
                    await generator.aclose()
                    raise
            except BaseException as error:
                advance = partial(generator.athrow, error)

    # The model's replies

    @never_raises
    def count_usage(self, usage: Any, model: object, provider: object = None, cost: Any = None) -> None:
        """Count one reply of the model. `usage` is a mapping or an object, in any provider's layout."""
        if enclosing() is not self._around:
            return  # A model that a tool calls is not the agent's model. Its span is counted, if it has one.
        given = _first(usage, "input_tokens", "prompt_tokens", "input_token_count", "prompt_token_count")
        read = _first(usage, "cache_read_input_tokens", "cache_read_tokens", "cache_read_input_token_count")
        written = _first(
            usage, "cache_creation_input_tokens", "cache_write_tokens", "cache_creation_input_token_count"
        )
        if _first(usage, "input_tokens") is not None:
            # Anthropic leaves these out of `input_tokens`.
            given += _first(usage, "cache_read_input_tokens") or 0
            given += _first(usage, "cache_creation_input_tokens") or 0
        self.count_reply(
            model,
            provider,
            input_tokens=given,
            output_tokens=_first(
                usage, "output_tokens", "completion_tokens", "output_token_count", "candidates_token_count"
            ),
            cache_read_tokens=read or _first(_first(usage, "prompt_tokens_details"), "cached_tokens"),
            cache_write_tokens=written,
            cost=cost,
        )

    def expect(self, requests: Iterable[tuple[str, Any, object]]) -> None:
        """Remember the name, arguments and id of each request, for a framework that runs them without ids."""
        self._expected = list(requests)

    def take_id(self, name: str, arguments: Any) -> object:
        """Return the id of an expected request, and forget that request."""
        # Two equal requests differ only in the identity of their arguments.
        for request in sorted(self._expected, key=lambda each: each[1] is not arguments):
            if request[0] == name and are_equal(request[1] or {}, arguments):
                self._expected = [each for each in self._expected if each is not request]
                return request[2]
        return None


def _first(values: Any, *names: str) -> Any:
    """Return the first of these keys or attributes that `values` has."""
    for name in names:
        found = values.get(name) if isinstance(values, Mapping) else getattr(values, name, None)
        if found is not None:
            return found
    return None


class ToolHook:
    """One execution of a tool, seen from around a function of the framework.

    A subclass translates the function's arguments and its result. `run` or `run_async` is the wrapper.
    """

    via: ClassVar[str]

    def __init__(self, hooked: Intercepted) -> None:
        self.hooked = hooked
        self.call: Call | None = None
        self.inner: object = None  # The next hook inside this one that sees this tool records nothing.

    def describe(self) -> Call | None:
        """Return the call, or None to let the function pass unrecorded. If this raises, no tool runs."""
        raise NotImplementedError

    def proceed(self) -> Any:
        return self.hooked.proceed()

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
            return self.proceed()
        has_started = False
        try:
            with call:
                has_started = True
                with self._running(call), self.spans():
                    value = self.proceed()
                return self._finish(call, value)
        except REFUSALS as refusal:
            if has_started:
                raise  # This is about another call, inside the tool.
            return self.refuse(refusal)

    async def execute_async(self) -> Any:
        call = self.call = self.describe()
        if call is None:
            return await self.proceed()
        has_started = False
        try:
            async with call:
                has_started = True
                with self._running(call), self.spans():
                    value = await self.proceed()
                return self._finish(call, value)
        except REFUSALS as refusal:
            if has_started:
                raise
            return self.refuse(refusal)

    @contextmanager
    def _running(self, call: Call) -> Iterator[None]:
        outer = _current_hook.get()
        _current_hook.set(self)
        try:
            yield
        except BaseException as error:
            never_raises(self.fail)(call, error)
            raise
        finally:
            _current_hook.set(outer)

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
