"""`context()` and `ContextMiddleware`: how an application says whom its calls concern."""

import inspect
import sys
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Collection,
    Generator,
    Mapping,
    MutableMapping,
)
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar

from arcaeon_instrument._internal.recording import workers
from arcaeon_instrument._internal.recording.blocks import (
    Block,
    Entered,
    current_block,
    entered_block,
    place,
    reset_block,
    set_block,
    warn_once,
)
from arcaeon_instrument._internal.recording.scope import Id, Scope, checked_scope
from arcaeon_instrument.errors import InvalidTypeError

F = TypeVar("F")
Keywords = Mapping[str, Any]

_SEEN = "arcaeon.has_context"  # This is a key in the ASGI scope.
_before_request: ContextVar[Block | None] = ContextVar("arcaeon_before_request", default=None)


def context(
    *,
    subject: Id | Collection[Id] | None = None,
    namespace: str | None = None,
    principal: str | None = None,
    approver: str | None = None,
    on_behalf_of: Id | None = None,
    attributes: Mapping[str, Id | float] | None = None,
) -> "Context":
    """Apply these values to every call inside a `with` block, or inside a function that this decorates."""
    workers.install()
    return Context(checked_scope(subject, namespace, principal, approver, on_behalf_of, attributes))


class Context:
    """What `context()` returns. Any number of `with` blocks and functions may share it."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._entered: dict[Block, Entered] = {}

    def __enter__(self) -> None:
        block = self._new_block()
        self._entered[block] = Entered(block, sys._getframe(1))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        entered = self._entered.pop(entered_block(), None) or self._entered.popitem()[1]
        if not entered.leave() and not isinstance(error, GeneratorExit):
            warn_once(
                "context() was entered in one context and left in another, as happens in a FastAPI "
                "dependency that is written with `def`. Python cannot carry its values to the code in "
                "between, so those calls were recorded without them. Use ContextMiddleware instead."
            )

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def __call__(self, function: F) -> F:
        """Decorate a function of any kind. The wrapper is of the same kind, since frameworks look at that."""
        given: Any = function
        if isinstance(given, classmethod | staticmethod):
            given = type(given)(self(given.__func__))
            return given  # type: ignore[no-any-return]
        if isinstance(given, type) or not callable(given):
            raise InvalidTypeError(
                f"@context(...) takes a function, not {given!r:.60}; put it under a framework's own decorator"
            )

        def run(*args: Any, **kwargs: Any) -> Any:
            with _Steps(self._new_block()) as steps:
                return steps.follow(given(*args, **kwargs))

        async def run_async(*args: Any, **kwargs: Any) -> Any:
            with _Steps(self._new_block()) as steps:
                return steps.follow(await given(*args, **kwargs))

        def iterate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            return (yield from run(*args, **kwargs))

        wrapper: Any = run
        if inspect.iscoroutinefunction(given) or inspect.iscoroutinefunction(type(given).__call__):
            wrapper = run_async
        elif inspect.isgeneratorfunction(given):
            wrapper = iterate
        elif inspect.isasyncgenfunction(given):
            wrapper = _stepwise_async(
                lambda *args, **kwargs: (_Steps(self._new_block()), given(*args, **kwargs))
            )
        decorated: F = wraps(given)(wrapper)  # type: ignore[assignment]
        return decorated

    def _new_block(self) -> Block:
        block = Block(self._scope, current_block())
        block.place = place()
        return block


class _Steps:
    """Makes a block current while its function works, and not between the items that the function yields."""

    def __init__(self, block: Block) -> None:
        self._block = block

    def __enter__(self) -> "_Steps":
        self._token = set_block(self._block)
        return self

    def __exit__(self, *_: object) -> None:
        self._block = reset_block(self._token)

    def follow(self, result: Any) -> Any:
        """Return `result`, or a wrapper if it is a generator or a coroutine whose work is still to come."""
        if inspect.isgenerator(result):
            return self._iterate(result)
        if inspect.isasyncgen(result):
            return _stepwise_async(lambda: (self, result))()
        return self._await(result) if inspect.iscoroutine(result) else result

    async def _await(self, coroutine: Awaitable[Any]) -> Any:
        with self:
            return self.follow(await coroutine)

    def _iterate(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        step: Callable[[Any], Any] = generator.send
        sent: Any = None
        while True:
            try:
                with self:
                    item = step(sent)
            except StopIteration as stop:
                return stop.value
            try:
                step, sent = generator.send, (yield item)
            except BaseException as error:
                step, sent = generator.throw, error


def _stepwise_async(begin: Callable[..., tuple[_Steps, AsyncGenerator[Any, Any]]]) -> Callable[..., Any]:
    """Return an async generator function that stands for the generator which `begin` makes."""

    async def iterate(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        steps, generator = begin(*args, **kwargs)
        step: Callable[[Any], Awaitable[Any]] = generator.asend
        sent: Any = None
        while True:
            try:
                with steps:
                    item = await step(sent)
            except StopAsyncIteration:
                return
            try:
                step, sent = generator.asend, (yield item)
            except BaseException as error:
                step, sent = generator.athrow, error

    return iterate


class ContextMiddleware:
    """ASGI middleware that applies `context()` to each request, until its response has been sent.

    `resolve(scope)` returns the keywords of `context()`, or None for none. It may be async. If it raises, the
    application is not called.
    """

    def __init__(
        self,
        app: Callable[[Any, Any, Any], Awaitable[None]],
        resolve: Callable[[Any], Keywords | Awaitable[Keywords | None] | None],
    ) -> None:
        self.app = app
        self._resolve = resolve

    async def __call__(self, scope: MutableMapping[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] not in ("http", "websocket"):
            await self.app(scope, receive, send)
            return
        resolved = self._resolve(scope)
        keywords = await resolved if inspect.isawaitable(resolved) else resolved
        # A server may start a request in a copy of the context of an earlier one on the same connection.
        outer = current_block()
        if not scope.get(_SEEN):
            scope[_SEEN] = True
            outer = _before_request.get() or outer
        token = _before_request.set(_before_request.get() or outer)
        try:
            with _Steps(outer), context(**(keywords or {})):
                await self.app(scope, receive, send)
        finally:
            with suppress(ValueError):  # The garbage collector may close a request in another context.
                _before_request.reset(token)
