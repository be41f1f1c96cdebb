"""Per-request values: whom calls concern, who makes and approves them, and where they are recorded."""

import enum
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import reduce
from typing import Any, NamedTuple
from uuid import UUID

from arcaeon_instrument.ledger.names import checked_namespace
from arcaeon_instrument.ledger.texts import storable
from arcaeon_instrument.recording.options import MAX_LABEL_CHARACTERS, checked_label


class Scope(NamedTuple):
    subject: str | None = None
    namespace: str | None = None
    principal: str | None = None
    approver: str | None = None

    def over(self, outer: "Scope") -> "Scope":
        """These values, with `outer`'s wherever these have none."""
        if outer is EMPTY or outer is self:
            return self
        if self is EMPTY:
            return outer
        return Scope(*(own or inherited for own, inherited in zip(self, outer, strict=True)))

    def without(self, other: "Scope") -> "Scope":
        """Only the values that differ from `other`'s."""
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
        None if subject is None else checked_label("subject", _id_text(subject)),
        None if namespace is None else checked_namespace(namespace),
        None if principal is None else checked_label("principal", principal),
        None if approver is None else checked_label("approver", approver),
    )
    token = _scope.set(scope.over(_scope.get()))
    try:
        yield
    finally:
        with suppress(ValueError):  # a generator may be closed from another context than its own
            _scope.reset(token)


def inherit(scope: Scope, outer: Iterable[Scope]) -> Scope:
    """`outer` are those around it, the innermost first."""
    return reduce(Scope.over, outer, scope)


def scope_in(values: Mapping[str, Any] | None, keys: tuple[str, ...]) -> Scope:
    """The scope that a host's metadata or attributes carry."""
    if not values or values.keys().isdisjoint(keys):
        return EMPTY
    found = (values.get(key) for key in keys)
    return Scope(*(None if v is None else storable(str(_id_text(v)))[:MAX_LABEL_CHARACTERS] for v in found))


def _id_text(value: object) -> object:
    value = value.value if isinstance(value, enum.Enum) else value
    return str(value) if isinstance(value, int | UUID) else value
