"""What an adapter tells the recorder: about one call, about a tool's schema, and about its framework.

A call starts with a `Request` and ends with an `Outcome`. Frameworks also use exceptions for things that are
not failures, and pass objects to tools that are not arguments. The recorder knows no framework, so each
adapter announces these with `declare_framework`.
"""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple, get_args

import msgspec

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.interrupts import reraise
from arcaeon_instrument._internal.ledger.canonical import error_text
from arcaeon_instrument._internal.ledger.entries import Status, schema_hash
from arcaeon_instrument._internal.recording.blocks import Block
from arcaeon_instrument._internal.recording.scope import EMPTY, Scope
from arcaeon_instrument.errors import DeniedError, InvalidInputError

ABSENT: Any = object()  # This means "not given". None cannot, because a tool can return None.
VIA_SPANS = "otel"  # This is the `via` of calls that were seen through OpenTelemetry spans.

_STATUSES = frozenset(get_args(Status))
_CODE = re.compile(r"[a-z0-9][a-z0-9._-]{0,39}")
_NOT_FOR_NOTES = frozenset(
    {"arguments", "tool", "tool_call_id", "model", "conversation", "approver"}
    | {"provider", "host_run_id", "on_behalf_of", "attributes"}
    | {"result", "error", "artifact", "attachments"}
)


class Resumption(NamedTuple):
    """What a call takes over from the paused call that it continues."""

    call: str  # This is the id of the paused call.
    scope: Scope
    is_reviewed: bool  # This is false if the question was about another call, or has not been answered.
    approver: str | None  # This is who decided, if the decision was recorded in this process.


class Request(msgspec.Struct):
    """Everything that one observer knows about a call when it starts."""

    tool: str
    via: str
    arguments: Any = ABSENT
    schema_hash: str | None = None
    scope: Scope = EMPTY  # The values from the host's metadata or span attributes.
    ambient: Block | None = None  # The block in which the call started, if that is not the current one.
    block: Block | None = None  # The block of the invocation that the host says the call belongs to.
    tool_call_id: object = None
    model: object = None
    provider: object = None  # Who serves the model, such as "openai".
    host_run_id: object = None  # The host's own id for the call, by which its tracing finds it.
    conversation: object = None
    injected: dict[str, Any] | None = None  # These are never stored, and are masked where they are quoted.
    secret_names: frozenset[str] = frozenset()
    accepted_names: frozenset[str] | None = None
    run: Any = None  # The `Run` that the host says the call belongs to.
    tool_exists: bool = True  # If False, a model made the name up, so the name is stored as content.
    is_a_tool: bool = True  # A bare question to a person is recorded like a call, but no policy applies.
    observed_after: bool = False
    at_ns: int | None = None
    trace_id: int = 0
    span_id: int = 0
    pseudonyms: tuple[str, ...] = ()  # The subjects' pseudonyms, for when their ids are not known.
    resumes: Resumption | None = None
    notes: dict[str, Any] | None = None  # More values for the envelope.
    policy: dict[str, Any] | None = None  # The recorder's verdict, in the form that a row has.
    function: Any = None  # The function that will run, or an iterable of such functions.
    wrapper: object = None  # The decorator that reports the call, if a decorator does.


class Outcome(msgspec.Struct):
    """How a call ended.

    `status` is `ok`, `error`, `cancelled`, `paused`, `denied` or `not_run`. `result`, `error`, `artifact` and
    `notes` are masked and stored as private content. `reason` goes into the row, where nothing can be erased,
    so it has to be a fixed code such as `unknown_tool`. `duration_ns` replaces the measured duration.
    """

    status: Status
    result: Any = ABSENT
    error: Any = ABSENT
    artifact: Any = None
    reason: str | None = None
    duration_ns: int | None = None
    notes: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.status not in _STATUSES:
            raise InvalidInputError(f"status is {self.status!r}; use one of: {', '.join(sorted(_STATUSES))}")
        if self.reason is not None:
            checked_code("reason", self.reason)


def checked_code(option: str, value: str) -> str:
    """Return `value` if it is a short, fixed label that is safe to put in a row."""
    if not (isinstance(value, str) and _CODE.fullmatch(value)):
        raise InvalidInputError(
            f"{option} is {value!r:.60}; use 1 to 40 lower-case letters, digits, '.', '_' or '-'"
        )
    return value


def checked_notes(notes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `notes`. Refuse a name under which a call's own values are stored."""
    if reserved := _NOT_FOR_NOTES.intersection(notes):
        raise InvalidInputError(f"a note cannot be named {min(reserved)!r}; choose another name")
    return dict(notes)


# Schemas


class Schema(NamedTuple):
    """What the recorder needs from the JSON Schema of a tool's arguments."""

    hash: str | None = None  # This is None if the schema is unknown, or is not JSON.
    first_parameter: str | None = None
    secret_names: frozenset[str] = frozenset()  # These are declared as passwords, as `SecretStr` is.
    accepted_names: frozenset[str] | None = None  # This is None if the tool may take any argument.


NO_SCHEMA = Schema()

# With any of these keywords, a tool can take arguments that `properties` does not list.
_MORE_PROPERTIES = frozenset({"patternProperties", "allOf", "anyOf", "oneOf", "$ref", "then", "else"})
_schemas: BoundedDict[object, Schema] = BoundedDict(1024)
_LARGEST_CACHED_BYTES = 32 << 10


def schema_from(source: Any) -> Schema:
    """Summarise a JSON Schema or a Pydantic model class. Anything else gives `NO_SCHEMA`."""
    try:
        # A dictionary can be changed in place, so its content is the key. Encoding is cheaper than hashing.
        key = source if isinstance(source, type) else msgspec.json.encode(source)
        schema = _schemas.get(key)
        if schema is None:
            schema = _summarise(source)
            if isinstance(key, type) or len(key) <= _LARGEST_CACHED_BYTES:
                _schemas[key] = schema
    except Exception as error:
        reraise(error)
        return NO_SCHEMA
    return schema


def _summarise(schema: Any) -> Schema:
    if isinstance(schema, type):
        model: Any = schema
        with forks.postponed():  # Pydantic imports modules as it works.
            schema = model.model_json_schema() if hasattr(model, "model_json_schema") else model.schema()
    names = list(schema.get("properties", ()))
    takes_others = schema.get("additionalProperties", False) is not False
    is_closed = names and not takes_others and _MORE_PROPERTIES.isdisjoint(schema)
    return Schema(
        hash=schema_hash(schema),
        first_parameter=names[0] if names else None,
        secret_names=frozenset(_password_names(schema, "")),
        accepted_names=frozenset(names) if is_closed else None,
    )


def _password_names(part: Any, name: str) -> Iterator[str]:
    """Yield the names of the properties, at any depth, whose format is `password`."""
    if isinstance(part, list):
        for each in part:
            yield from _password_names(each, name)
    elif isinstance(part, dict):
        if part.get("format") == "password":
            yield name
        for key, inner in part.items():
            if key == "properties" and isinstance(inner, dict):
                for member, described in inner.items():
                    yield from _password_names(described, member)
            else:
                yield from _password_names(inner, name)


# Frameworks

TypeName = type | str  # A class, or its name with its module in front.

_statuses: dict[TypeName, Status] = {
    "builtins.GeneratorExit": "cancelled",
    "builtins.KeyboardInterrupt": "cancelled",
    "asyncio.CancelledError": "cancelled",
    "concurrent.futures.CancelledError": "cancelled",
    "trio.Cancelled": "cancelled",
}
_injected_types: set[TypeName] = set()
_denials: dict[str, TypeName] = {}  # The key is the framework's `via`.


def declare_framework(
    via: str,
    *,
    pauses: Iterable[TypeName] = (),
    cancellations: Iterable[TypeName] = (),
    returns: Iterable[TypeName] = (),
    injected: Iterable[TypeName] = (),
    denial: TypeName | None = None,
) -> None:
    """Tell every recorder in this process what a framework's exceptions and types mean.

    Give each as a class, or as text such as `"toolkit.NeedsApproval"` so that the framework need not be
    imported. The text matches a class of that name in that module or below it. Subclasses match too.

    Args:
        via: The label that the framework's adapter passes to `recorder.call`.
        pauses: Exceptions with which a tool waits for a person. The call is `paused`.
        cancellations: Exceptions with which the caller stops waiting. The call is `cancelled`.
        returns: Exceptions with which a tool delivers a result. The call is `ok`.
        injected: Types of objects that the framework passes to tools. They are never stored as arguments.
        denial: An exception that the framework reports to the model before it carries on. A `DeniedError`
            is made an instance of it. As text, it needs a module from which it can be imported.
    """
    checked_code("via", via)
    meanings: list[tuple[Iterable[TypeName], Status]] = [
        (pauses, "paused"),
        (cancellations, "cancelled"),
        (returns, "ok"),
    ]
    statuses = {name: status for names, status in meanings for name in _checked_types(names)}
    injected_types = _checked_types(injected)
    if denial is not None:
        _denials[via] = _checked_types([denial])[0]
    _statuses.update(statuses)
    _injected_types.update(injected_types)
    is_injected_type.cache_clear()


def _checked_types(names: Iterable[TypeName]) -> list[TypeName]:
    listed: list[TypeName] = [names] if isinstance(names, str | type) else list(names)
    for name in listed:
        is_qualified = isinstance(name, str) and "." in name.strip(".")
        if not (is_qualified or isinstance(name, type)):
            raise InvalidInputError(
                f"{name!r:.80} is not a class or a name with its module, such as 'toolkit.NeedsApproval'; "
                "a bare name would also match the application's own classes"
            )
    return listed


def _names_of(kind: type) -> Iterator[TypeName]:
    """Yield every way in which `kind` or a base class could have been declared, the most specific first."""
    for base in kind.__mro__:
        yield base
        module = str(getattr(base, "__module__", ""))
        while module:
            yield f"{module}.{base.__name__}"
            module = module.rpartition(".")[0]


def outcome_of(error: BaseException) -> Outcome:
    """Return the outcome of a call that raised `error`."""
    declared = [_statuses[name] for name in _names_of(type(error)) if name in _statuses]
    status: Status = declared[0] if declared else "error"
    if status in ("ok", "paused"):
        return Outcome(status, result=error.args[0] if error.args else None)
    return Outcome(status, error=error_text(error))


@lru_cache(maxsize=1024)
def is_injected_type(kind: type) -> bool:
    return not _injected_types.isdisjoint(_names_of(kind))


def without_injected(
    arguments: dict[str, Any], injected: Mapping[str, Any] | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split off the arguments that `injected` names or that have an injected type. Return both parts."""
    hidden = dict(injected) if injected else {}
    for name, value in arguments.items():
        kind: type = type(value)  # A proxy object may refuse to give its `__class__`.
        if is_injected_type(kind):
            hidden[name] = value
    if hidden:
        arguments = {name: value for name, value in arguments.items() if name not in hidden}
    return arguments, hidden


def denial_type(via: str) -> type[DeniedError]:
    """Return the kind of `DeniedError` after which the framework `via` lets its agent carry on.

    A decorator does not know its framework. So if `via` declares no denial, this uses the first declared
    framework that the program has imported.
    """
    for declared in [_denials[via]] if via in _denials else list(_denials.values()):
        base: Any = declared
        if isinstance(declared, str):
            module, _, name = declared.rpartition(".")
            base = getattr(sys.modules.get(module), name, None)
        if base is not None:
            return _denied_error_with(base)
    return DeniedError


@cache
def _denied_error_with(base: type) -> type[DeniedError]:
    with suppress(TypeError):  # Some classes cannot be combined with another.
        return type("DeniedError", (DeniedError, base), {})
    return DeniedError
