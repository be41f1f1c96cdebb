"""`@record_tool`."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, Self, TypeVar, overload

import wrapt

from arcaeon_instrument.adapters.claims import claims
from arcaeon_instrument.adapters.decorator.bodies import Body
from arcaeon_instrument.adapters.decorator.parameters import Parameters
from arcaeon_instrument.adapters.schemas import schema_of
from arcaeon_instrument.adapters.starts import start_execution
from arcaeon_instrument.adapters.tallies import are_equal
from arcaeon_instrument.errors import InvalidTypeError
from arcaeon_instrument.recording.default import default_recorder
from arcaeon_instrument.recording.events import Request
from arcaeon_instrument.recording.execution import Execution, enclosing
from arcaeon_instrument.recording.recorder import Recorder, checked_recorder

T = TypeVar("T")
Args = tuple[Any, ...]
Keywords = dict[str, Any]

_TOOL_BODIES = ("func", "coroutine", "_run", "_arun")
_HOLDERS = (classmethod, staticmethod, MethodType)


@overload
def record_tool(tool: T, /, *, recorder: Recorder | None = None, name: str | None = None) -> T: ...
@overload
def record_tool(*, recorder: Recorder | None = None, name: str | None = None) -> Callable[[T], T]: ...
def record_tool(tool: Any = None, /, *, recorder: Recorder | None = None, name: str | None = None) -> Any:
    """Record every call of a function, method, coroutine or generator. It goes under or over `@tool`.

    Without `recorder` it uses the one from `instrument()`, or else makes one from the environment.
    """
    if recorder is not None:
        checked_recorder(recorder)
    if tool is None:
        return partial(record_tool, recorder=recorder, name=name)
    if _is_langchain_tool(tool):
        return _record_inside(tool, recorder, name)
    if isinstance(tool, type) or not (callable(tool) or isinstance(tool, classmethod)):
        raise InvalidTypeError(
            f"@record_tool takes a function, not {tool!r:.60}; put it under a framework's own decorator, "
            "and pass options by keyword"
        )
    return _Recorded(tool, _Observer(tool, recorder, name).wrapper())


class _Recorded(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """Copies and pickles as a function does, which wrapt's own wrapper refuses to."""

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.__qualname__


class _Observer:
    def __init__(self, function: Any, recorder: Recorder | None, name: str | None, tool: Any = None) -> None:
        self._function = function.__func__ if isinstance(function, _HOLDERS) else function
        self._innermost = _innermost(function)
        self._recorder = recorder
        self._given_name = name
        self._name = name or getattr(self._innermost, "__name__", None) or type(self._innermost).__name__
        self._tool = tool  # the LangChain tool, or its class, that the function is the body of
        self._parameters: dict[bool, Parameters] = {}
        claims.decorated.add(self._name)

    def wrapper(self) -> Callable[[Any, Any, Args, Keywords], Any]:
        """Each kind needs its own: a plain wrapper would return before the body has run."""

        def call(function: Any, instance: Any, args: Args, kwargs: Keywords) -> Any:
            return self._begin(instance, args, kwargs).call(function, args, kwargs)

        async def wait(function: Any, instance: Any, args: Args, kwargs: Keywords) -> Any:
            return await self._begin(instance, args, kwargs).wait(lambda: function(*args, **kwargs))

        def iterate(function: Any, instance: Any, args: Args, kwargs: Keywords) -> Any:
            generator = function(*args, **kwargs)  # none of its body runs yet
            return self._begin(instance, args, kwargs).iterate(generator)

        function = self._function
        if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
            return wait
        return (
            iterate if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function) else call
        )

    def _begin(self, instance: Any, args: Args, kwargs: Keywords) -> Body:
        is_bound = instance is not None
        parameters = self._parameters.get(is_bound)
        if parameters is None:
            parameters = self._parameters[is_bound] = Parameters(
                self._function, self._name, is_bound=is_bound
            )
        arguments, injected = parameters.split(args, kwargs)
        tool = instance if isinstance(self._tool, type) else self._tool
        if tool is None:
            request = Request(self._name, "decorator", arguments, parameters.schema_hash, injected=injected)
        else:
            name = self._given_name or tool.name
            request = Request(name, "decorator", arguments, schema_of(tool).hash, injected=injected)
        execution = enclosing()
        if execution is None or not self._is_body_of(execution, request, tool):
            execution = start_execution(request, execution)
        execution.observers.add(self)
        execution.target = execution.target or (self._innermost if tool is None else tool)
        return Body(execution, (self._recorder or default_recorder()).before(execution, request))

    def _is_body_of(self, execution: Execution, request: Request, tool: Any) -> bool:
        """Whether this invocation is the running call itself, as another observer saw it."""
        if self in execution.observers:
            return False  # a retry, or recursion
        target = execution.target
        if target is not None and (target is self._innermost or target is tool):
            return True
        if target is None:  # a span, or a handler that could not see its tool, gives only a name
            return execution.tool == request.tool
        if (
            execution.tool == request.tool
            and execution.via != "decorator"
            and not execution.observers
            and are_equal(execution.arguments, request.arguments)
        ):
            return True  # the tool only passes its call on
        bodies = (
            (getattr(target, attribute, None) for attribute in _TOOL_BODIES)
            if _is_langchain_tool(target)
            else ()
        )
        return any(body is not None and _innermost(body) is self._innermost for body in bodies)


def _innermost(function: Any) -> Any:
    """The function without its decorators and bindings."""
    for _ in range(50):
        if isinstance(function, partial):
            function = function.func
            continue
        inner = getattr(function, "__wrapped__", None) or getattr(function, "__func__", None)
        if inner is None:
            break
        function = inner
    return function


def _is_langchain_tool(value: Any) -> bool:
    tools = sys.modules.get("langchain_core.tools.base")  # until it is loaded, nothing is one
    return getattr(tools, "BaseTool", None) in (value if isinstance(value, type) else type(value)).__mro__


def _record_inside(tool: Any, recorder: Recorder | None, name: str | None) -> Any:
    """Agents call a tool's methods, never the tool, so the wrapper has to go around its body."""
    is_class = isinstance(tool, type)
    functions = [] if is_class else [each for each in ("func", "coroutine") if getattr(tool, each, None)]
    for attribute in functions or ("_run", "_arun"):
        body = getattr(tool, attribute)
        if functions or not body.__module__.startswith("langchain_core."):
            observer = _Observer(body, recorder, name if is_class else name or tool.name, tool)
            recorded = _Recorded(body, observer.wrapper())
            if is_class:
                setattr(tool, attribute, recorded)
            else:
                object.__setattr__(tool, attribute, recorded)  # past pydantic, which takes only its fields
    return tool
