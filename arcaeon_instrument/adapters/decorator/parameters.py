"""A function's parameters: which are the tool's arguments, and which its host injects."""

import inspect
import re
import sys
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from arcaeon_instrument import forks
from arcaeon_instrument.forks import cached_property
from arcaeon_instrument.ledger.authority import schema_hash

# By package and class name, so that no framework has to be imported.
_INJECTED_TYPES = {
    "langchain_core": {
        *("InjectedToolArg", "_DirectlyInjectedToolArg", "RunnableConfig"),
        *("BaseCallbackManager", "BaseRunManager"),
    },
    "langgraph": {"Runtime", "ToolRuntime"},
    "pydantic_ai": {"RunContext"},
    "agents": {"RunContextWrapper"},
    "google": {"ToolContext", "CallbackContext"},
    "strands": {"ToolContext"},
    "mcp": {"Context"},
    "fastmcp": {"Context"},
    "workflows": {"Context"},
}
_INJECTED_IN_TEXT = re.compile(r"\b(?:Injected\w*|ToolRuntime|RunnableConfig|RunContext\w*|ToolContext)\b")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VARIABLE = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Parameters:
    def __init__(self, function: Callable[..., Any], name: str, *, is_bound: bool) -> None:
        self._name = name
        try:
            declared = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # some built-ins have no signature
            declared = []
        if is_bound and declared and declared[0].kind in _POSITIONAL:
            del declared[0]
        module = sys.modules.get(getattr(function, "__module__", None) or "")
        names = getattr(inspect.unwrap(function), "__globals__", None) or getattr(module, "__dict__", {})
        self._declared = [each.replace(annotation=_resolved(each.annotation, names)) for each in declared]
        self._positional = [each.name for each in declared if each.kind in _POSITIONAL]
        self._rest = next((each.name for each in declared if each.kind is each.VAR_POSITIONAL), "args")
        self._injected = {each.name for each in self._declared if _is_injected(each.annotation)}
        is_in_a_class = getattr(function, "__qualname__", "").split(".")[-2:-1] not in ([], ["<locals>"])
        if is_in_a_class and not is_bound and declared and declared[0].name in ("self", "cls"):
            self._injected.add(declared[0].name)  # a method, under a decorator that does its own binding

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments by name, as they were passed, and the injected values."""
        arguments = dict(zip(self._positional, args, strict=False))
        if len(args) > len(self._positional):
            arguments[self._rest] = args[len(self._positional) :]
        arguments.update(kwargs)
        hidden = [
            name for name, value in arguments.items() if name in self._injected or _is_host_value(value)
        ]
        injected = {name: arguments.pop(name) for name in hidden}
        injected.pop("tool_call_id", None)
        return arguments, injected

    @cached_property
    def schema_hash(self) -> str:
        """Over the JSON Schema of the arguments. A type that has none stands as its name."""
        own = [
            each for each in self._declared if each.name not in self._injected and each.kind not in _VARIABLE
        ]
        schema = {
            "title": self._name,
            "type": "object",
            "properties": {each.name: _schema_of(each.annotation) for each in own},
            "required": [each.name for each in own if each.default is each.empty],
        }
        return schema_hash(schema)


def _resolved(annotation: Any, names: dict[str, Any]) -> Any:
    """One at a time, so that a name imported only for type checkers spoils no other parameter."""
    if not isinstance(annotation, str):
        return annotation
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    try:
        return typing.get_type_hints(holder, names, include_extras=True)["value"]
    except Exception:
        return annotation


def _is_injected(annotation: Any) -> bool:
    if isinstance(annotation, str):
        return bool(_INJECTED_IN_TEXT.search(annotation))
    kind = typing.get_origin(annotation) or annotation
    if _is_host_type(kind if isinstance(kind, type) else type(kind)):
        return True
    return kind is not typing.Literal and any(map(_is_injected, _type_arguments(annotation)))


def _type_arguments(annotation: Any) -> list[Any]:
    """Text among them is a description."""
    return [part for part in typing.get_args(annotation) if not isinstance(part, str)]


def _is_host_value(value: object) -> bool:
    kind: type = type(value)  # not `__class__`, which a proxy may refuse
    return _is_host_type(kind)


@lru_cache(maxsize=1024)
def _is_host_type(kind: type) -> bool:
    return any(
        base.__name__ in _INJECTED_TYPES.get(base.__module__.partition(".")[0], ()) for base in kind.__mro__
    )


def _schema_of(annotation: Any) -> Any:
    if annotation is inspect.Parameter.empty:
        return {}
    with forks.postponed():
        from pydantic import TypeAdapter  # slow to import, and it imports more as it goes
        from pydantic.json_schema import GenerateJsonSchema

        class Quietly(GenerateJsonSchema):  # `catch_warnings` is not safe among threads
            def emit_warning(self, *_: Any, **__: Any) -> None: ...

        with suppress(Exception):
            return TypeAdapter(annotation).json_schema(schema_generator=Quietly)
    return {"title": annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")}
