"""A call's scope: whom it concerns, who makes and approves it, and which ledger records it.

These values belong to one request, not to the recorder. They come from `context()`, from a framework's
metadata, or from span attributes.
"""

import enum
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import reduce
from typing import Any, NamedTuple
from uuid import UUID

from arcaeon_instrument._internal.ledger.canonical import storable
from arcaeon_instrument._internal.ledger.names import checked_namespace
from arcaeon_instrument._internal.recording.options import MAX_LABEL_CHARACTERS, checked_label


class Scope(NamedTuple):
    subject: str | None = None
    namespace: str | None = None
    principal: str | None = None
    approver: str | None = None

    def over(self, outer: "Scope") -> "Scope":
        """Return this scope, with its missing values taken from `outer`."""
        if outer is EMPTY or outer is self:
            return self
        if self is EMPTY:
            return outer
        return Scope(*(own or inherited for own, inherited in zip(self, outer, strict=True)))

    def without(self, other: "Scope") -> "Scope":
        """Return only the values that differ from those of `other`."""
        return Scope(*(None if own == shared else own for own, shared in zip(self, other, strict=True)))


EMPTY = Scope()
METADATA_KEYS = tuple(f"arcaeon_{name}" for name in Scope._fields)
ATTRIBUTE_KEYS = tuple(f"arcaeon.{name}" for name in Scope._fields)

_scope: ContextVar[Scope] = ContextVar("arcaeon_scope", default=EMPTY)
current_scope = _scope.get


@contextmanager
def context(
    *,
    subject: str | int | UUID | None = None,
    namespace: str | None = None,
    principal: str | None = None,
    approver: str | None = None,
) -> Iterator[None]:
    """Apply these values to every call inside the block, in this thread and the tasks that it starts."""
    scope = Scope(
        None if subject is None else checked_label("subject", _id_as_text(subject)),
        None if namespace is None else checked_namespace(namespace),
        None if principal is None else checked_label("principal", principal),
        None if approver is None else checked_label("approver", approver),
    )
    token = _scope.set(scope.over(_scope.get()))
    try:
        yield
    finally:
        with suppress(ValueError):  # A generator may be closed from another context than its own.
            _scope.reset(token)


def inherit(scope: Scope, outer: Iterable[Scope]) -> Scope:
    """Fill in `scope` from the scopes around it. `outer` lists the innermost first."""
    return reduce(Scope.over, outer, scope)


def scope_in(values: Mapping[str, Any] | None, keys: tuple[str, ...]) -> Scope:
    """Read a scope from metadata (with `METADATA_KEYS`) or from span attributes (with `ATTRIBUTE_KEYS`)."""
    if not values or values.keys().isdisjoint(keys):
        return EMPTY
    return Scope(*(_as_label(values.get(key)) for key in keys))


def _as_label(value: object) -> str | None:
    if value is None:
        return None
    return storable(str(_id_as_text(value)))[:MAX_LABEL_CHARACTERS]


def _id_as_text(value: object) -> object:
    """Turn the usual kinds of id into text, and leave any other value as it is."""
    if isinstance(value, enum.Enum):
        value = value.value
    return str(value) if isinstance(value, int | UUID) else value
