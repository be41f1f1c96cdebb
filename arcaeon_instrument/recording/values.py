"""A JSON copy of any Python value. It never raises, runs no iterator and changes nothing."""

import base64
import dataclasses
import datetime
import enum
import math
import numbers
import os
import uuid
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Set, ValuesView
from typing import Any

from arcaeon_instrument.recording.masking.text import marker

MAX_NESTING = 100
MAX_VALUES = 5_000_000
MAX_CHARACTERS = 256 << 20

CARD_SIZED = range(2 * 10**12, 7 * 10**18)

_TOO_LARGE = "<not recorded: too large>"
_CHARACTERS_PER_VALUE = MAX_CHARACTERS // MAX_VALUES
_LARGEST_INTEGER = 10**400  # JSON readers refuse much longer ones
_SHOWN_AS_TEXT = (numbers.Number, uuid.UUID, datetime.timedelta)


def storable(text: str) -> str:
    """With any lone surrogate spelled out, since UTF-8 has no bytes for one."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def type_name(value: object) -> str:
    return storable(type(value).__name__)


def error_text(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:
        message = "<its message cannot be printed>"
    return f"{type_name(error)}: {message}" if message else type_name(error)


class Copier:
    """Makes one copy. `mask_binary` cleans bytes, which could not be searched once in base64."""

    __slots__ = ("_ancestors", "_inside_object", "_leave_out", "_mask_binary", "_room", "secrets", "texts")

    def __init__(
        self,
        mask_binary: Callable[[bytes], bytes],
        *,
        most_values: int = MAX_VALUES,
        leave_out: Container[str] = (),
    ) -> None:
        self._leave_out = leave_out
        self._mask_binary = mask_binary
        self._ancestors: set[int] = set()
        self._inside_object = False
        self.secrets: list[str] = []  # those that came in a type made for them
        self.texts: set[str] = set()  # all that could hold a secret: keys, strings and long numbers
        # Shared references let a small value unfold into a vast one.
        self._room = most_values

    @property
    def is_full(self) -> bool:
        return self._room < 0

    def copy_each(self, values: dict[str, Any]) -> dict[str, Any]:
        copies = {}
        for name, value in values.items():
            self._room = MAX_VALUES  # so that one vast value does not crowd out the next
            copies[name] = self.copy(value)
        return copies

    def copy(self, value: Any) -> Any:
        self._room -= 1
        kind = type(value)
        if kind is str:
            self._room -= len(value) // _CHARACTERS_PER_VALUE
            if self._room < 0:
                return _TOO_LARGE
            self.texts.add(text := value if value.isascii() else storable(value))
            return text
        if kind is int:
            if value in CARD_SIZED:
                self.texts.add(str(value))
            return value if -_LARGEST_INTEGER < value < _LARGEST_INTEGER else self.copy(hex(value))
        if kind is float:
            return (
                value
                if math.isfinite(value)
                else repr(value).replace("inf", "Infinity").replace("nan", "NaN")
            )
        if value is None or kind is bool:
            return value
        ancestors, identity = self._ancestors, id(value)
        if identity in ancestors:
            return "<cycle>"
        if len(ancestors) >= MAX_NESTING:
            return "<not recorded: nested too deeply>"
        ancestors.add(identity)
        try:
            if kind is dict:
                return self._members(list(value.items()))
            return self._items(value) if kind is list else self._other(value)
        except Exception:
            return f"<{type_name(value)} that cannot be printed>"
        finally:
            ancestors.discard(identity)

    def _items(self, values: Iterable[Any]) -> list[Any]:
        items: list[Any] = []
        for value in values:
            if self._room < 0:
                return [*items, _TOO_LARGE]
            items.append(self.copy(value))
        return items

    def _members(self, pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        texts = self.texts
        for key, value in pairs:
            if self._room < 0:
                return {**members, "...": _TOO_LARGE}
            name = key if type(key) is str and len(key) < 100 and key.isascii() else self._name(key)
            if name in members:
                name = distinct(name, members)
            texts.add(name)
            if name in self._leave_out:
                continue
            # The commonest members need no call of their own.
            kind = type(value)
            if kind is str and len(value) < _CHARACTERS_PER_VALUE and value.isascii():
                texts.add(value)
            elif kind is not int or not -(10**9) < value < 10**9:
                members[name] = self.copy(value)
                continue
            members[name] = value
            self._room -= 1
        return members

    def _name(self, key: Any) -> str:
        name = self.copy(key.decode("utf-8", "backslashreplace") if type(key) is bytes else key)
        return str(name)

    def _other(self, value: Any) -> Any:
        kind: Any = type(value)
        if isinstance(value, enum.Enum):
            return self.copy(value.value)
        if hasattr(kind, "get_secret_value"):
            self.secrets += [storable(secret)] if type(secret := value.get_secret_value()) is str else []
            return marker("secret")
        for base, exact in ((str, str.__str__), (int, int.__int__), (float, float.__float__)):
            if issubclass(kind, base):
                return self.copy(exact(value))
        if isinstance(value, bytes | bytearray | memoryview):
            return self._binary(bytes(value))
        if (fields := _declared_fields(value)) is not None:
            return self._members(fields)
        if isinstance(value, Mapping):
            return self._members(value.items())
        if isinstance(value, list | tuple | deque | Set | ValuesView):
            return self._items(value)
        if isinstance(value, datetime.date | datetime.time):
            return self.copy(value.isoformat())
        if kind.__module__ == "numpy" and hasattr(kind, "tolist"):
            return self.copy(value.tolist()) if value.size <= self._room else _TOO_LARGE
        if isinstance(value, os.PathLike):
            return self.copy(os.fsdecode(value))
        if isinstance(value, _SHOWN_AS_TEXT):
            return self.copy(str(value))
        if isinstance(value, BaseException):
            return self.copy(error_text(value))
        if isinstance(value, Iterator):
            return f"<{type_name(value)}>"
        return self._attributes(value) if kind.__repr__ is object.__repr__ else self.copy(repr(value))

    def _binary(self, data: bytes) -> Any:
        try:
            return {"bytes": len(data), "text": self.copy(data.decode())}
        except UnicodeDecodeError:
            if len(data) // _CHARACTERS_PER_VALUE > self._room:
                return _TOO_LARGE
            return {
                "bytes": len(data),
                "base64": self.copy(base64.b64encode(self._mask_binary(data)).decode()),
            }

    def _attributes(self, value: object) -> Any:
        """Public ones, one object deep: further down are clients and connections, not data."""
        public = [item for item in getattr(value, "__dict__", {}).items() if not item[0].startswith("_")]
        if self._inside_object or not public:
            return f"<{type_name(value)}>"
        self._inside_object = True
        try:
            return self._members(public)
        finally:
            self._inside_object = False


def distinct(name: str, taken: Mapping[str, Any]) -> str:
    """For keys that differ but are spelled alike, such as 1 and "1"."""
    while name in taken:
        name = f"{name} ({len(taken) + 1})"
    return name


def _declared_fields(value: Any) -> list[tuple[str, Any]] | None:
    """The fields of a model or a record. One that its class keeps out of `repr` is kept out here."""
    kind = type(value)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return list(zip(kind._fields, value, strict=True))
    if dataclasses.is_dataclass(kind):
        shown = {field.name: field.repr for field in dataclasses.fields(kind)}
    elif hasattr(kind, "__attrs_attrs__"):
        shown = {field.name: field.repr for field in kind.__attrs_attrs__}
    elif hasattr(kind, "__struct_fields__"):
        shown = dict.fromkeys(kind.__struct_fields__, True)
    elif hasattr(kind, "__pydantic_fields_set__"):
        shown = {name: field.repr for name, field in kind.model_fields.items()}
        shown |= dict.fromkeys(value.__pydantic_extra__ or (), True)
    else:
        return None
    return [(name, getattr(value, name, None) if show else marker("hidden")) for name, show in shown.items()]
