"""What the adapters of agent frameworks share: their hook points, and the steps that most of them take.

An adapter's module makes one `Adapter`, named `adapter`, and declares its hook points with it. Importing the
module checks them, and raises if a release of the framework has moved one. `attaching` does the rest.
"""

import inspect
import logging
import pkgutil
import re
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import msgspec
import wrapt

from arcaeon_instrument._internal.interrupts import reraise
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument.errors import DeniedError, RecordingError

P = ParamSpec("P")
T = TypeVar("T")
Wrapper = TypeVar("Wrapper", bound=Callable[["Intercepted"], Any])
Listener = Callable[[Recorder | None], None]

REFUSALS = (DeniedError, RecordingError)  # Starting a call raises these. The model gets their text.

logger = logging.getLogger("arcaeon_instrument")


class Intercepted:
    """One call of a framework's function that an adapter wraps. Index it to read or replace an argument."""

    __slots__ = ("_args", "_kwargs", "_positions", "instance", "original", "recorder")

    def __init__(
        self,
        recorder: Recorder,
        original: Callable[..., Any],
        instance: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        positions: dict[str, int],
    ) -> None:
        self.recorder = recorder
        self.instance = instance  # This is a method's `self`.
        self.original: Any = original
        self._args = args
        self._kwargs = kwargs
        self._positions = positions

    @property
    def given(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional arguments and the keywords, for a function that takes any."""
        return self._args, self._kwargs

    def __getitem__(self, name: str) -> Any:
        """Return the argument `name`, or None if the caller left it out."""
        at = self._positions.get(name, len(self._args))
        return self._args[at] if at < len(self._args) else self._kwargs.get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        at = self._positions.get(name, len(self._args))
        if at < len(self._args):
            self._args = (*self._args[:at], value, *self._args[at + 1 :])
        else:
            self._kwargs = {**self._kwargs, name: value}

    def proceed(self) -> Any:
        """Call the framework's function, and return what it returns."""
        return self.original(*self._args, **self._kwargs)


class Adapter:
    """The hook points of one framework. `recorder` is None while the adapter is detached."""

    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        self.shortcoming: str | None = None  # Something has moved, but the adapter still attaches.
        self._patches: list[_Patch] = []
        self._listeners: list[Listener] = []

    def wrap(self, target: str, *parameters: str) -> Callable[[Wrapper], Wrapper]:
        """Have the decorated function called in place of `target`, such as `"toolkit.agent:Agent.run"`.

        `parameters` names the arguments that the function reads or replaces. `target` has to have them.
        """

        def declare(wrapper: Wrapper) -> Wrapper:
            module, _, path = target.partition(":")
            owner, _, name = path.rpartition(".")
            self.wrap_attribute(pkgutil.resolve_name(f"{module}:{owner}"), name, wrapper, parameters)
            return wrapper

        return declare

    def wrap_attribute(
        self, owner: Any, name: str, wrapper: Callable[[Intercepted], Any], parameters: tuple[str, ...] = ()
    ) -> None:
        """Do what `wrap` does for a class or a module that is at hand, also while the adapter is attached."""
        patch = _Patch(self, owner, name, parameters, wrapper)
        self._patches.append(patch)
        if self.recorder:
            patch.apply()

    def on_switch(self, listener: Listener) -> Listener:
        """Have the decorated function called with each new recorder, and with None on detaching.

        Use it for a hook that the framework offers for the whole process.
        """
        self._listeners.append(listener)
        return listener

    def switch_to(self, recorder: Recorder | None) -> None:
        if recorder is self.recorder:
            return
        self.recorder = recorder
        for patch in self._patches:
            if recorder:
                patch.apply()
            else:
                patch.remove()
        for listener in self._listeners:
            listener(recorder)


class _Patch:
    """A function of a framework, and the wrapper that takes its place while the adapter is attached."""

    def __init__(
        self,
        adapter: Adapter,
        owner: Any,
        name: str,
        parameters: tuple[str, ...],
        wrapper: Callable[[Intercepted], Any],
    ) -> None:
        self._owner = owner
        self._name = name
        self._adapter = adapter
        self._wrapper = wrapper
        self._applied: Any = None
        self._replaced: Any = None  # This stays None if the owner only inherits the function.
        found = list(inspect.signature(getattr(self._owner, self._name)).parameters.values())
        if missing := set(parameters) - {parameter.name for parameter in found}:
            raise AttributeError(f"{owner.__name__}.{name} has no parameter {min(missing)!r}")
        is_unbound = not isinstance(self._current(), staticmethod | classmethod)
        if isinstance(owner, type) and is_unbound:
            del found[:1]
        positional = (each.name for each in found if each.kind <= each.POSITIONAL_OR_KEYWORD)
        self._positions = {name: at for at, name in enumerate(positional)}

    def apply(self) -> None:
        if self._applied is None:
            self._replaced = vars(self._owner).get(self._name)
            self._applied = wrapt.FunctionWrapper(self._current(), self._intercept)
            setattr(self._owner, self._name, self._applied)

    def remove(self) -> None:
        """Put the original back. If another library has wrapped ours since, ours stays and does nothing."""
        if self._applied is None or self._current() is not self._applied:
            return
        self._applied = None
        if self._replaced is None:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._replaced)

    def _current(self) -> Any:
        return inspect.getattr_static(self._owner, self._name)

    def _intercept(self, original: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self._adapter.recorder
        if recorder is None:
            return original(*args, **kwargs)
        return self._wrapper(Intercepted(recorder, original, instance, args, kwargs, self._positions))


def require(target: str, *attributes: str) -> None:
    """Raise unless the class or module `target` has these attributes or declared fields."""
    found = pkgutil.resolve_name(target)
    declared = {name for base in getattr(found, "__mro__", ()) for name in inspect.get_annotations(base)}
    for name in attributes:
        if name not in declared and not hasattr(found, name):
            raise AttributeError(f"{target} has no attribute {name!r}")


def require_in_code(target: str, *names: str) -> None:
    """Raise unless the function `target` uses these names, as variables or as attributes."""
    function = inspect.unwrap(pkgutil.resolve_name(target))
    package = re.split("[.:]", target)[0]
    if getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] != package:
        return  # Another library has replaced the function, and hides the original.
    code = function.__code__
    if missing := set(names).difference(code.co_varnames, code.co_cellvars, code.co_names):
        raise AttributeError(f"{target} no longer uses {min(missing)!r}")


def report_blind_spot(recorder: Recorder, reason: str, message: str, *, is_enforced: bool = False) -> None:
    """Write a `gap` row and warn that calls pass unrecorded. Each recorder does this once for a message.

    `reason` is a fixed code. `is_enforced` says that a policy can still stop these calls.
    """
    core = recorder.internal
    if core.note_blind_spot(reason, once_for=message):
        if core.has_policy and not is_enforced:
            message += " The policy is not being enforced for these calls."
        warnings.warn(message, stacklevel=2)


# Steps that most adapters take


def never_raises(hook: Callable[P, T]) -> Callable[P, T | None]:
    """Log the errors of a hook that only observes, so that they cannot reach the application."""

    @wraps(hook)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return hook(*args, **kwargs)
        except Exception as error:
            reraise(error)
            logger.exception("The ledger's adapter failed in %s", hook.__name__)
            return None

    return guarded


def parsed_arguments(given: Any) -> Any:
    """Return the arguments that a model sent as JSON text. Text that is not JSON is returned as it is."""
    if not isinstance(given, str):
        return {} if given is None else given
    try:
        return msgspec.json.decode(given or "{}")
    except (ValueError, RecursionError):
        return given
