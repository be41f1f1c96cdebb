"""`@record_tool`, which records the calls of a plain function.

An `_Observer` turns each invocation into a `recorder.call`. `_Parameters` reads the function's signature, to
name the arguments, to leave out what a framework injects, and to derive a schema.
"""

import inspect
import pickle
import sys
import typing
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, Self, TypeVar, overload
from weakref import WeakSet

import wrapt

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.adapters.frameworks import INJECTED_IN_TEXT, TOOL_OBJECTS
from arcaeon_instrument._internal.forks import cached_property
from arcaeon_instrument._internal.interrupts import reraise, suppress
from arcaeon_instrument._internal.recording.call import LAZY_TYPES, Call
from arcaeon_instrument._internal.recording.dedup import innermost_function, span_matcher
from arcaeon_instrument._internal.recording.events import Schema, is_injected_type, schema_from
from arcaeon_instrument._internal.recording.recorder import Recorder, checked_recorder, default_recorder
from arcaeon_instrument.errors import InvalidTypeError

T = TypeVar("T")
Args = tuple[Any, ...]
Keywords = dict[str, Any]

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VARIABLE = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@overload
def record_tool(tool: T, /, *, recorder: Recorder | None = None, name: str | None = None) -> T: ...
@overload
def record_tool(*, recorder: Recorder | None = None, name: str | None = None) -> Callable[[T], T]: ...
def record_tool(tool: Any = None, /, *, recorder: Recorder | None = None, name: str | None = None) -> Any:
    """Record every call of a function, method, coroutine or generator. It goes under or over `@tool`.

    Without `recorder`, it uses the one from `instrument()`, or else makes one from the environment.
    """
    if recorder is not None:
        checked_recorder(recorder)
    if tool is None:
        return partial(record_tool, recorder=recorder, name=name)
    for kind in TOOL_OBJECTS:
        if kind.recognises(tool):
            _wrap_functions_of(kind(tool), recorder, name)
            return tool
    if isinstance(tool, type) or not (callable(tool) or isinstance(tool, classmethod)):
        raise InvalidTypeError(
            f"@record_tool takes a function, not {tool!r:.60}; put it under a framework's own decorator, "
            "and pass options by keyword"
        )
    return _Recorded(tool, _Observer(tool, recorder, name).wrapper())


def _wrap_functions_of(holder: Any, recorder: Recorder | None, name: str | None) -> None:
    """Record a framework's tool object in place. Agents call its methods, so a wrapper would never run."""
    tool = holder.tool
    is_class = isinstance(tool, type)
    for attribute in holder.function_attributes():
        function = getattr(tool, attribute)
        observer = _Observer(function, recorder, name if is_class else name or holder.name, holder)
        recorded = _Recorded(function, observer.wrapper())
        if is_class:
            setattr(tool, attribute, recorded)
        else:
            object.__setattr__(tool, attribute, recorded)  # A Pydantic model would accept only its fields.


class _Recorded(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """A wrapper that can be copied and pickled as a function can, which wrapt's own wrapper refuses."""

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.__qualname__

    @property
    def __globals__(self) -> dict[str, Any]:
        # cloudpickle takes this for a plain function. It would send the code alone, to run unrecorded.
        if "cloudpickle" in sys._getframe(1).f_globals.get("__name__", ""):
            raise pickle.PicklingError(
                f"{self.__qualname__} has @record_tool, so it cannot be pickled by value. "
                "Define it in a module that the worker can import."
            )
        names: dict[str, Any] = self.__wrapped__.__globals__
        return names


class _Observer:
    """Reports the invocations of one function. `holder` is the tool object that the function is part of."""

    def __init__(
        self, function: Any, recorder: Recorder | None, name: str | None, holder: Any = None
    ) -> None:
        is_bound = isinstance(function, classmethod | staticmethod | MethodType)
        self._function = function.__func__ if is_bound else function
        self._innermost = innermost_function(function)
        self._recorder = recorder
        self._given_name = name
        self._name = name or getattr(self._innermost, "__name__", None) or type(self._innermost).__name__
        self._holder = holder
        self._parameters: dict[bool, _Parameters] = {}  # The key says whether the function is bound.
        span_matcher.decorated.setdefault(self._name, WeakSet()).add(self)

    @cached_property
    def hides_arguments(self) -> bool:
        """Whether some parameter is injected or secret, which a span of this tool would not know."""
        parameters = _Parameters(self._function, self._name, is_bound=False)
        schema = self._holder.schema if self._holder and not isinstance(self._holder.tool, type) else None
        return bool(parameters.injected or (schema or parameters.schema).secret_names)

    def wrapper(self) -> Callable[[Any, Any, Args, Keywords], Any]:
        """Return the wrapper for this kind of function. A plain one could return before the work has run."""

        def run(function: Any, instance: Any, args: Args, kwargs: Keywords) -> Any:
            call = self._describe(instance, args, kwargs)
            try:
                with call:
                    result = function(*args, **kwargs)
                    if type(result) in LAZY_TYPES:
                        return call.follow(result)
                    call.result = result
            except BaseException as error:
                call.end_if_interrupted(error)
                raise
            return result

        async def run_async(function: Any, instance: Any, args: Args, kwargs: Keywords) -> Any:
            call = self._describe(instance, args, kwargs)
            try:
                async with call:
                    call.result = await function(*args, **kwargs)
            except BaseException as error:
                call.end_if_interrupted(error)
                raise
            return call.result

        def iterate(function: Any, instance: Any, args: Args, kwargs: Keywords) -> Any:
            generator = function(*args, **kwargs)  # None of the generator's code runs yet.
            return self._describe(instance, args, kwargs).follow(generator)

        function = self._function
        if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
            return run_async
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            return iterate
        return run

    def _describe(self, instance: Any, args: Args, kwargs: Keywords) -> Call:
        is_bound = instance is not None
        parameters = self._parameters.get(is_bound)
        if parameters is None:
            parameters = _Parameters(self._function, self._name, is_bound=is_bound)
            self._parameters[is_bound] = parameters
        arguments, injected = parameters.split(args, kwargs)
        holder = self._holder
        function: Any
        if holder is None:
            name, schema, function = self._name, parameters.schema, self._innermost
        else:
            if isinstance(holder.tool, type):
                holder = type(holder)(instance)
            name = self._given_name or holder.name
            schema = holder.schema._replace(accepted_names=parameters.accepted_names)
            function = (holder.tool, self._innermost)
        recorder = self._recorder or default_recorder()
        call = recorder.call(
            name, arguments, via="decorator", function=function, schema=schema, injected=injected
        )
        call.request.wrapper = self
        return call


class _Parameters:
    """A function's parameters. Some are the tool's arguments, and the others are injected by its host."""

    def __init__(self, function: Callable[..., Any], name: str, *, is_bound: bool) -> None:
        self._name = name
        try:
            declared = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # Some built-in functions have no signature.
            declared = [inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD)]
        if is_bound and declared and declared[0].kind in _POSITIONAL:
            del declared[0]
        names = _globals_of(function)
        self._declared = [each.replace(annotation=_resolved(each.annotation, names)) for each in declared]
        self._positional = [each.name for each in declared if each.kind in _POSITIONAL]
        self._rest = next((each.name for each in declared if each.kind is each.VAR_POSITIONAL), "args")
        self.injected = [each.name for each in self._declared if _is_injected(each.annotation)]
        if not is_bound and declared and declared[0].name in ("self", "cls") and _is_in_a_class(function):
            self.injected.append(declared[0].name)  # Another decorator has bound this method by itself.
        takes_any = any(each.kind is each.VAR_KEYWORD for each in declared)
        self.accepted_names = None if takes_any else frozenset(each.name for each in declared)

    def split(self, args: Args, kwargs: Keywords) -> tuple[Keywords, Keywords]:
        """Return the arguments that were passed, by name, and separately the injected values."""
        arguments = dict(zip(self._positional, args, strict=False))
        if len(args) > len(self._positional):
            arguments[self._rest] = args[len(self._positional) :]
        arguments.update(kwargs)
        injected = {name: arguments.pop(name) for name in self.injected if name in arguments}
        injected.pop("tool_call_id", None)  # This is no secret, so it is not masked where it is quoted.
        return arguments, injected

    @cached_property
    def schema(self) -> Schema:
        """The schema that the signature implies. A type that has no JSON Schema is shown by its name."""
        own = [
            each for each in self._declared if each.name not in self.injected and each.kind not in _VARIABLE
        ]
        schema = {
            "title": self._name,
            "type": "object",
            "properties": {each.name: _json_schema_of(each.annotation) for each in own},
            "required": [each.name for each in own if each.default is each.empty],
        }
        return schema_from(schema)._replace(accepted_names=self.accepted_names)


def _globals_of(function: Callable[..., Any]) -> dict[str, Any]:
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    return getattr(inspect.unwrap(function), "__globals__", None) or getattr(module, "__dict__", {})


def _is_in_a_class(function: Callable[..., Any]) -> bool:
    *outer, _ = getattr(function, "__qualname__", "").split(".")
    return bool(outer) and outer[-1] != "<locals>"


def _resolved(annotation: Any, names: dict[str, Any]) -> Any:
    """Evaluate one annotation that is text, or leave it as text. A failure then affects no other one."""
    if not isinstance(annotation, str):
        return annotation
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    try:
        return typing.get_type_hints(holder, names, include_extras=True)["value"]
    except Exception as error:
        reraise(error)
        return annotation


def _is_injected(annotation: Any) -> bool:
    """Return whether an injected type appears anywhere in `annotation`."""
    if isinstance(annotation, str):
        return bool(INJECTED_IN_TEXT.search(annotation))
    kind = typing.get_origin(annotation) or annotation
    if is_injected_type(kind if isinstance(kind, type) else type(kind)):
        return True
    if kind is typing.Literal:
        return False
    # Text inside `Annotated` is a description, not a type.
    return any(_is_injected(part) for part in typing.get_args(annotation) if not isinstance(part, str))


def _json_schema_of(annotation: Any) -> Any:
    if annotation is inspect.Parameter.empty:
        return {}
    with forks.postponed():
        from pydantic import TypeAdapter  # Pydantic is slow to import, and imports more as it works.
        from pydantic.json_schema import GenerateJsonSchema

        class WithoutWarnings(GenerateJsonSchema):  # `warnings.catch_warnings` is not thread-safe.
            def emit_warning(self, *_: Any, **__: Any) -> None: ...

        with suppress(Exception):
            return TypeAdapter(annotation).json_schema(schema_generator=WithoutWarnings)
    return {"title": annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")}
