"""A call's scope: whom it concerns, who makes it and for whom, who approves it, and which ledger records it.

These values belong to one request, not to the recorder. They come from `context()`, from a framework's
metadata, or from span attributes.
"""

import enum
import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple
from uuid import UUID

from arcaeon_instrument._internal.ledger.canonical import storable
from arcaeon_instrument._internal.ledger.names import checked_namespace
from arcaeon_instrument._internal.recording.options import MAX_LABEL_CHARACTERS, checked_label
from arcaeon_instrument.errors import InvalidTypeError

Id = str | int | UUID
Attributes = dict[str, str | int | float | bool]


class Scope(NamedTuple):
    """The receiver's inbox stores this as a JSON array, so a new field goes at the end."""

    subjects: tuple[str, ...] | None = None
    namespace: str | None = None
    principal: str | None = None
    approver: str | None = None
    on_behalf_of: str | None = None
    attributes: Attributes | None = None
    agent_version: str | None = None  # Only a host can give this, in place of the recorder's option.
    # These two are for a resumed run whose earlier values cannot be read here.
    pseudonyms: tuple[str, ...] | None = None  # These take the place of `subjects`.
    values_from: str | None = None  # This is the id of a call whose content has the missing values.

    def over(self, outer: "Scope") -> "Scope":
        """Return this scope, with its missing values and its missing attributes taken from `outer`."""
        if outer is EMPTY or outer is self:
            return self
        if self is EMPTY:
            return outer
        merged = Scope._make(own or inherited for own, inherited in zip(self, outer, strict=True))
        if merged.subjects and merged.pseudonyms:
            merged = merged._replace(subjects=self.subjects, pseudonyms=self.pseudonyms)
        if self.attributes and outer.attributes:
            return merged._replace(attributes=outer.attributes | self.attributes)
        return merged

    @property
    def is_private(self) -> bool:
        """Whether there are values that a pause's note cannot hold, because they are content."""
        return bool(self.subjects or self.on_behalf_of or self.attributes)

    def is_about(self, other: "Scope") -> bool:
        """Say whether both scopes are the same, apart from which agent acts and who approves."""
        return _about(self) == _about(other)

    def lacks(self, required: Iterable[str]) -> str | None:
        """Return the first of these keywords of `context()` that has no value."""
        given = {
            "subject": self.subjects or self.pseudonyms,
            "namespace": self.namespace,
            "on_behalf_of": self.on_behalf_of or self.values_from,
        }
        return next((name for name in required if not given[name]), None)

    def without(self, other: "Scope") -> "Scope":
        """Return only the values that differ from those of `other`."""
        return Scope._make(None if own == shared else own for own, shared in zip(self, other, strict=True))


EMPTY = Scope()
_about = attrgetter("subjects", "namespace", "on_behalf_of", "attributes", "pseudonyms", "values_from")
PRIVATE_FIELDS = ("approver", "on_behalf_of", "attributes")  # These are masked, and stored as content.
_KEYWORDS = ("subject", "namespace", "principal", "approver", "on_behalf_of", "attributes", "agent_version")
METADATA_KEYS = tuple(f"arcaeon_{name}" for name in _KEYWORDS)
_ATTRIBUTE_KEYS = tuple(f"arcaeon.{name}" for name in _KEYWORDS)
_ONE_ATTRIBUTE = "arcaeon.attributes."  # A span may give each attribute under this prefix.


def checked_scope(
    subject: object,
    namespace: str | None,
    principal: object,
    approver: object,
    on_behalf_of: object,
    attributes: object,
) -> Scope:
    """Return the scope for the arguments of `context()`, or raise if one of them cannot be stored."""
    return Scope(
        _subjects(checked_label("subject", _id_as_text(each)) for each in _one_or_several(subject)),
        None if namespace is None else checked_namespace(namespace),
        None if principal is None else checked_label("principal", principal),
        None if approver is None else checked_label("approver", approver),
        None if on_behalf_of is None else checked_label("on_behalf_of", _id_as_text(on_behalf_of)),
        None if attributes is None else _checked_attributes(attributes),
    )


def scope_in(values: Mapping[str, Any] | None, keys: tuple[str, ...]) -> Scope:
    """Read a scope from a host's metadata. `keys` has the name of each value there."""
    if not values or values.keys().isdisjoint(keys):
        return EMPTY
    subject, namespace, principal, approver, on_behalf_of, attributes, agent_version = map(values.get, keys)
    return Scope(
        _subjects(map(_as_label, _one_or_several(subject))),
        _as_label(namespace),
        _as_label(principal),
        _as_label(approver),
        _as_label(on_behalf_of),
        _as_attributes(attributes),
        _as_label(agent_version),
    )


def scope_in_span(attributes: Mapping[str, Any] | None) -> Scope:
    """Read a scope from the attributes of a span or of a resource."""
    if not attributes or "arcaeon." not in "".join(map(str, attributes)):
        return EMPTY
    single = {
        key.removeprefix(_ONE_ATTRIBUTE): value
        for key, value in attributes.items()
        if str(key).startswith(_ONE_ATTRIBUTE)
    }
    scope = scope_in(attributes, _ATTRIBUTE_KEYS)
    return Scope(attributes=_as_attributes(single)).over(scope) if single else scope


def _one_or_several(value: object) -> Iterable[object]:
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)  # The first subject must not depend on the order of a set.
    if isinstance(value, list | tuple):
        return value
    return () if value is None else (value,)


def _subjects(labels: Iterable[str | None]) -> tuple[str, ...] | None:
    return tuple(dict.fromkeys(filter(None, labels))) or None


def _checked_attributes(attributes: object) -> Attributes:
    if not isinstance(attributes, Mapping):
        raise InvalidTypeError(f"attributes must be a dictionary, not {type(attributes).__name__}")
    checked: Attributes = {}
    for key, value in attributes.items():
        name = checked_label("an attribute's name", key)
        if _is_a_number(value):
            checked[name] = value
        elif value is not None:
            checked[name] = checked_label(f"the attribute {name!r}", _id_as_text(value))
    return checked


def _as_attributes(given: object) -> Attributes | None:
    """Read attributes from a dictionary, or from its JSON, since a span's attribute cannot be one."""
    if isinstance(given, str) and len(given) <= 1 << 20:  # Parsed JSON can take 25 times its size in memory.
        with suppress(ValueError, RecursionError):
            given = json.loads(given)
    if not isinstance(given, Mapping):
        return None
    return {
        _as_label(key) or "": value if _is_a_number(value) else _as_label(value) or ""
        for key, value in given.items()
        if value is not None
    }


def _is_a_number(value: object) -> bool:
    return type(value) in (int, bool) or (type(value) is float and math.isfinite(value))


def _as_label(value: object) -> str | None:
    if value is None:
        return None
    return storable(str(_id_as_text(value)))[:MAX_LABEL_CHARACTERS]


def _id_as_text(value: object) -> object:
    """Turn the usual kinds of id into text, and leave any other value as it is."""
    if isinstance(value, enum.Enum):
        value = value.value
    return str(value) if isinstance(value, int | UUID) else value
