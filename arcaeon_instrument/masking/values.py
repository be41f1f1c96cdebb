"""A JSON copy of any Python value. It never raises, runs no iterator and changes nothing."""

import base64
import datetime
import enum
import math
import numbers
import os
import uuid
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Set, ValuesView
from itertools import chain, islice
from operator import setitem
from types import NoneType
from typing import Any

from arcaeon_instrument.ledger.texts import error_text, storable, type_name
from arcaeon_instrument.masking.fields import declared_fields, frame_fields
from arcaeon_instrument.masking.text import marker

MAX_NESTING = 100
MAX_VALUES = 5_000_000
MAX_CHARACTERS = 256 << 20

CARD_SIZED = range(2 * 10**12, 7 * 10**18)

_TOO_LARGE = "<not recorded: too large>"
_CHARACTERS_PER_VALUE = MAX_CHARACTERS // MAX_VALUES
_LARGEST_INTEGER = 10**400  # JSON readers refuse much longer ones
_SMALLEST_INTEGER = -_LARGEST_INTEGER
_LONGEST_KEY = 100
_FEWEST_IN_A_TABLE, _FEWEST_IN_A_COLUMN = 8, 32
_SHOWN_AS_TEXT = (numbers.Number, uuid.UUID, datetime.timedelta)


class _Tangled(Exception):
    """A table's row has turned up inside the table. Only a copy row by row can tell if that is a cycle."""


class Copier:
    """Makes one copy. `mask_binary` cleans bytes, which could not be searched once in base64."""

    __slots__ = (
        "_ancestors",
        "_in_tables",
        "_inside_object",
        "_is_tangled",
        "_leave_out",
        "_mask_binary",
        "_room",
        "secrets",
        "texts",
    )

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
        self._in_tables: set[int] = set()  # the rows of the tables around, any of which may be an ancestor
        self._inside_object = self._is_tangled = False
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
            return value if _SMALLEST_INTEGER < value < _LARGEST_INTEGER else self.copy(hex(value))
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
        if identity in self._in_tables:
            raise _Tangled
        if len(ancestors) >= MAX_NESTING:
            return "<not recorded: nested too deeply>"
        ancestors.add(identity)
        try:
            if kind is dict:
                return self._members(value.copy().items())  # another thread may be changing it
            return self._items(value) if kind is list else self._other(value)
        except _Tangled:
            raise
        except Exception:
            return f"<{type_name(value)} that cannot be printed>"
        finally:
            ancestors.discard(identity)

    def _items(self, values: Iterable[Any]) -> list[Any]:
        items, is_cut = self._within_room(values)
        if len(items) < _FEWEST_IN_A_TABLE or not self._copy_table(items):
            self._copy_values([items], enumerate)
        if is_cut:
            self._room = -1
            items.append(_TOO_LARGE)
        return items

    def _members(self, pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
        kept, is_cut = self._within_room(pairs)
        members: dict[str, Any] = {}
        for key, value in kept:
            name = key if type(key) is str and len(key) < _LONGEST_KEY and key.isascii() else self._name(key)
            if name in members:
                name = distinct(name, members)
            if name not in self._leave_out:
                members[name] = value
        self.texts.update(members)
        self._copy_values([members], dict.items)
        if is_cut:
            self._room = -1
            members["..."] = _TOO_LARGE
        return members

    def _within_room(self, parts: Iterable[Any]) -> tuple[list[Any], bool]:
        """Also whether there were too many. Then few enough are kept to leave room for what is in them."""
        room = max(0, self._room)
        kept = list(islice(parts, room + 1))
        return (kept[: room // 16], True) if len(kept) > room else (kept, False)

    def _copy_table(self, rows: list[Any]) -> bool:
        """Large values are mostly many dicts or many lists, which can be checked all at once."""
        kind = type(rows[0])
        if (
            self._is_tangled
            or kind not in (dict, list)
            or _types_of(rows) != {kind}
            or sum(map(len, rows)) > self._room - len(rows)
        ):
            return False
        ids = set(map(id, rows))
        if len(self._ancestors) >= MAX_NESTING or ids & self._ancestors or ids & self._in_tables:
            return False
        copies: list[Any] = list(map(kind.copy, rows))
        if kind is dict:
            if set(map(type, chain.from_iterable(copies))) - {str}:
                return False
            names: set[str] = set(chain.from_iterable(copies))
            if not all(
                len(name) < _LONGEST_KEY and name.isascii() and name not in self._leave_out for name in names
            ):
                return False
            self.texts |= names
        room, self._room = self._room, self._room - len(rows)
        self._ancestors.add(id(copies))  # to count this level
        self._in_tables |= ids
        try:
            if len(copies) >= _FEWEST_IN_A_COLUMN and len(set(map(len, copies))) == 1:
                self._copy_columns(copies)
            else:
                self._copy_values(copies, dict.items if kind is dict else enumerate)
        except _Tangled:
            if self._in_tables != ids:
                raise  # the outermost table starts again
            self._room, self._is_tangled = room, True
            return False
        finally:
            self._ancestors.discard(id(copies))
            self._in_tables -= ids
        rows[:] = copies
        return True

    def _copy_columns(self, rows: list[Any]) -> None:
        """In rows that are copies already, and all as long. A column mostly holds one type."""
        width, are_dicts = len(rows[0]), type(rows[0]) is dict
        cells = list(chain.from_iterable(map(dict.values, rows) if are_dicts else rows))
        keys: list[Any] = []
        for at in range(width):
            if not self._takes_as_they_are(column := cells[at::width]):
                keys = keys or list(chain.from_iterable(rows if are_dicts else [range(width)] * len(rows)))
                copies = column if self._copy_table(column) else map(self.copy, column)
                deque(map(setitem, rows, keys[at::width], copies), maxlen=0)

    def _takes_as_they_are(self, values: list[Any]) -> bool:
        """Whether `copy` would change none of them. If so, they count as copied."""
        kinds, size = _types_of(values), len(values)
        if NoneType in kinds:
            kinds, values = kinds - {NoneType}, [value for value in values if value is not None]
        if kinds == {str}:
            size += sum(map(len, values)) // _CHARACTERS_PER_VALUE
            if size > self._room or not all(map(str.isascii, values)):
                return False
            self.texts.update(values)
        elif kinds == {int}:
            if not _SMALLEST_INTEGER < min(values) <= max(values) < CARD_SIZED.start:
                return False
        elif kinds - {bool} and not (kinds == {float} and all(map(math.isfinite, values))):
            return False
        self._room -= size
        return True

    def _copy_values(
        self, containers: list[Any], entries: Callable[[Any], Iterable[tuple[Any, Any]]]
    ) -> None:
        """In containers that are copies already. The commonest values need no call of their own."""
        self._room -= sum(map(len, containers))
        note_text, smallest_card = self.texts.add, CARD_SIZED.start
        inner: dict[type, list[Any]] = {dict: [], list: []} if len(containers) > 1 else {}
        for container in containers:
            for key, value in entries(container):
                kind = type(value)
                if kind is str:
                    if len(value) < _CHARACTERS_PER_VALUE and value.isascii():
                        note_text(value)
                        continue
                elif kind is int:
                    if _SMALLEST_INTEGER < value < smallest_card:
                        continue
                elif (kind is float and math.isfinite(value)) or value is None or kind is bool:
                    continue
                elif inner and (kind is dict or kind is list):
                    inner[kind] += (container, key, value)
                    continue
                self._room += 1
                container[key] = self.copy(value)
        for found in filter(None, inner.values()):
            holders, keys, values = found[::3], found[1::3], found[2::3]  # flat, which spares a tuple each
            self._room += len(values)
            copies = values if self._copy_table(values) else map(self.copy, values)
            for container, key, copy in zip(holders, keys, copies, strict=True):
                container[key] = copy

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
        if (fields := declared_fields(value)) is not None:
            return self._members(fields)
        if isinstance(value, Mapping):
            return self._members(value.items())
        if isinstance(value, list | tuple | deque | Set | ValuesView):
            return self._items(value)
        if isinstance(value, datetime.date | datetime.time):
            return self.copy(value.isoformat())
        if kind.__module__ == "numpy" and hasattr(kind, "tolist"):
            return self.copy(value.tolist()) if value.size <= self._room else _TOO_LARGE
        if (frame := frame_fields(value, max(0, self._room) // 2)) is not None:
            return self._members(frame.items())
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


def _types_of(values: list[Any]) -> set[type]:
    try:
        return set(map(type, values))
    except TypeError:  # a metaclass can make a class unhashable
        return {object}


def distinct(name: str, taken: Mapping[str, Any]) -> str:
    """For keys that differ but are spelled alike, such as 1 and "1"."""
    while name in taken:
        name = f"{name} ({len(taken) + 1})"
    return name
