"""Copying any value as plain JSON. A copy never raises, changes nothing, and runs no iterator or query.

`Copier.copy` handles one value of any type. Large values are mostly long lists of plain JSON, which
`_copy_plain` copies in C with the same result. The functions after it keep a copy within the size limit, and
read other libraries' objects.
"""

import base64
import dataclasses
import datetime
import enum
import marshal
import math
import numbers
import os
import uuid
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from itertools import chain, filterfalse, islice
from types import NoneType
from typing import Any

from msgspec.json import encode

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.interrupts import reraise
from arcaeon_instrument._internal.ledger import canonical
from arcaeon_instrument._internal.ledger.canonical import JSON_C14N, RAW_BYTES, storable, type_name
from arcaeon_instrument._internal.masking import lazy
from arcaeon_instrument._internal.masking.text import marker

MAX_VALUE_BYTES = 1 << 20
KEPT_START_BYTES = 64 << 10
MAX_NESTING = 100
MAX_VALUES = 5_000_000
MAX_CHARACTERS = 256 << 20

CARD_SIZED = range(2 * 10**12, 7 * 10**18)

TOO_LARGE = "<not recorded: too large>"
_CHARACTERS_PER_VALUE = MAX_CHARACTERS // MAX_VALUES
_LARGEST_INTEGER = 10**400  # JSON readers refuse integers that are much longer.
_SMALLEST_INTEGER = -_LARGEST_INTEGER
_LONGEST_KEY = 100
_MOST_FIELDS = 200
_FEWEST_IN_A_TABLE = 8
_TO_CHECK: tuple[Any, ...] = (str, int, float, dict, list)
_PLAIN = {*_TO_CHECK, bool, NoneType}
_SHOWN_AS_TEXT = (numbers.Number, uuid.UUID, datetime.timedelta)
_DATABASE_ROWS = ("sqlite3.Row", "asyncpg.Record")  # They are known by name, so that no library is imported.


class Copier:
    """Makes one copy. `mask_binary` cleans bytes, which could not be searched once in base64."""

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
        self._inside_model = self._inside_object = False
        self._tries_left = 16  # A list that turns out not to be plain has been read in vain.
        self.secrets: list[str] = []  # These came in a type made for secrets, such as `SecretStr`.
        self.texts: set[str] = set()  # These could hold a secret: keys, strings and long numbers.
        # The number of values is limited, because shared references let a small value unfold vastly.
        self._room = most_values

    @property
    def is_full(self) -> bool:
        return self._room < 0

    def copy_each(self, values: dict[str, Any]) -> dict[str, Any]:
        copies = {}
        for name, value in values.items():
            self._room = MAX_VALUES  # One vast value must not crowd out the next.
            copies[name] = self.copy(value)
        return copies

    def copy(self, value: Any) -> Any:
        self._room -= 1
        kind = type(value)
        if kind is str:
            self._room -= len(value) // _CHARACTERS_PER_VALUE
            if self._room < 0:
                return TOO_LARGE
            self.texts.add(text := value if value.isascii() else storable(value))
            return text
        if kind is int:
            if value in CARD_SIZED:
                self.texts.add(str(value))
            return value if _SMALLEST_INTEGER < value < _LARGEST_INTEGER else self.copy(hex(value))
        if kind is float:
            if math.isfinite(value):
                return value
            return repr(value).replace("inf", "Infinity").replace("nan", "NaN")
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
                return self._members(value.copy().items())  # Another thread may be changing it.
            return self._items(value) if kind is list else self._other(value)
        except Exception as error:
            reraise(error)
            return f"<{type_name(value)} that cannot be printed>"
        finally:
            ancestors.discard(identity)

    def _items(self, values: Iterable[Any]) -> list[Any]:
        items, is_cut = self._within_room(values)
        items = (len(items) >= _FEWEST_IN_A_TABLE and self._copy_plain(items)) or list(map(self.copy, items))
        if is_cut:
            self._room = -1
            items.append(TOO_LARGE)
        return items

    def _members(self, pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
        kept, is_cut = self._within_room(pairs)
        members: dict[str, Any] = {}
        for key, value in kept:
            name = key.decode("utf-8", "backslashreplace") if type(key) is bytes else key
            name = name if _is_plain_key(name) else str(self.copy(name))
            if name in members:
                name = distinct(name, members)
            if name not in self._leave_out:
                members[name] = self.copy(value)
        self.texts.update(members)
        if is_cut:
            self._room = -1
            members["..."] = TOO_LARGE
        return members

    def _within_room(self, parts: Iterable[Any]) -> tuple[list[Any], bool]:
        """Return the parts that fit, and whether some did not. A cut leaves room for the parts' content."""
        room = max(0, self._room)
        kept = list(islice(parts, room + 1))
        return (kept[: room // 16], True) if len(kept) > room else (kept, False)

    def _copy_plain(self, items: list[Any]) -> list[Any] | None:
        """Return a copy of a list if `copy` would change nothing in it, and otherwise None."""
        first = items[0].copy().values() if type(items[0]) is dict else items[:1]
        try:
            if not self._tries_left or not _PLAIN.issuperset(map(type, first)):
                return None
            # The copy is checked, and not the original, because another thread may be changing that.
            copy: list[Any] = marshal.loads(marshal.dumps(items))
            if self._takes_as_they_are(copy):
                return copy
        except (ValueError, TypeError) as error:  # The list holds an object of some other class.
            reraise(error)
        self._tries_left -= 1
        return None

    def _takes_as_they_are(self, level: list[Any]) -> bool:
        """Check values one level of nesting at a time. If they are plain JSON, they count as copied."""
        size, texts, seen, parents = len(level), set[str](), set[int](), list[Any]()
        for _ in range(len(self._ancestors), MAX_NESTING):
            if not (kinds := set(map(type, level))) <= _PLAIN:
                return False
            strings, integers, floats, dicts, lists = (
                [] if kind not in kinds else [value for value in level if type(value) is kind]
                for kind in _TO_CHECK
            )
            if containers := dicts + lists:
                if not seen.isdisjoint(ids := set(map(id, parents))):
                    return False  # This may be a cycle.
                seen |= ids
            size += sum(map(len, containers)) + sum(map(len, strings)) // _CHARACTERS_PER_VALUE
            least, most = (min(integers), max(integers)) if integers else (0, 0)
            if size > self._room or not _SMALLEST_INTEGER < least <= most < _LARGEST_INTEGER:
                return False
            keys = set().union(*dicts)
            if not (
                all(map(math.isfinite, floats))
                and all(_is_plain_key(key) and key not in self._leave_out for key in keys)
                and all(text is storable(text) for text in filterfalse(str.isascii, strings))
            ):
                return False
            texts.update(strings, keys)
            if most >= CARD_SIZED.start:
                texts.update(map(str, filter(CARD_SIZED.__contains__, integers)))
            if not containers:
                self._room -= size
                self.texts |= texts
                return True
            level, parents = [*chain.from_iterable(chain(map(dict.values, dicts), lists))], containers
        return False

    def _other(self, value: Any) -> Any:
        kind: Any = type(value)
        # This comes first, because even `isinstance` makes a lazy object load itself.
        if role := lazy.role_of(kind):
            return self._from_a_database(value, role)
        if isinstance(value, enum.Enum):
            return self.copy(value.value)
        if hasattr(kind, "get_secret_value"):
            if type(secret := value.get_secret_value()) is str:
                self.secrets.append(storable(secret))
            return marker("secret")
        for base, exact in ((str, str.__str__), (int, int.__int__), (float, float.__float__)):
            if issubclass(kind, base):
                return self.copy(exact(value))
        if isinstance(value, bytes | bytearray | memoryview):
            return self._binary(bytes(value))
        if (fields := _declared_fields(value)) is not None:
            return self._members(fields)
        has_own_iteration = isinstance(value, Mapping | Set) and not isinstance(value, dict | set | frozenset)
        if has_own_iteration and lazy.reaches(value, "source"):
            return f"<{type_name(value)}>"
        if isinstance(value, Mapping):
            return self._members(value.items())
        if isinstance(value, list | tuple | deque | Set | ValuesView):
            return self._items(value)
        if isinstance(value, datetime.date | datetime.time):
            return self.copy(value.isoformat())
        if kind.__module__ == "numpy" and hasattr(kind, "tolist"):
            return self.copy(value.tolist()) if value.size <= self._room else TOO_LARGE
        if (frame := _frame_fields(value, max(0, self._room) // 2)) is not None:
            return self._members(frame.items())
        if isinstance(value, os.PathLike):
            return self.copy(os.fsdecode(value))
        if isinstance(value, _SHOWN_AS_TEXT):
            return self.copy(str(value))
        if isinstance(value, BaseException):
            return self.copy(canonical.error_text(value))
        if isinstance(value, Iterator):
            return f"<{type_name(value)}>"
        if kind.__repr__ is object.__repr__:
            return self._attributes(value)
        # A `repr` is the application's own code, and may show what the object has not loaded yet.
        return f"<{type_name(value)}>" if lazy.reaches(value, "source", "model") else self.copy(repr(value))

    def _from_a_database(self, value: Any, role: lazy.Role) -> Any:
        """Copy what an ORM has already loaded. Relations are followed for one step only.

        A second step would lead from a customer to their shop, and on to the shop's other customers.
        """
        if role == "source":
            loaded = lazy.result_of(value)
            return f"<{type_name(value)}>" if loaded is None else self.copy(loaded)
        columns, relations = lazy.fields_of(value)
        hidden = {name for name, is_shown in (_declared_names(type(value)) or {}).items() if not is_shown}
        fields = columns if self._inside_model else columns | relations
        was_inside, self._inside_model = self._inside_model, True
        try:
            return self._members(
                (name, marker("hidden") if name in hidden else field) for name, field in fields.items()
            )
        finally:
            self._inside_model = was_inside

    def _binary(self, data: bytes) -> Any:
        try:
            return {"bytes": len(data), "text": self.copy(data.decode())}
        except UnicodeDecodeError:
            if len(data) // _CHARACTERS_PER_VALUE > self._room:
                return TOO_LARGE
            encoded = base64.b64encode(self._mask_binary(data)).decode()
            return {"bytes": len(data), "base64": self.copy(encoded)}

    def _attributes(self, value: object) -> Any:
        """Copy public attributes, one object deep. Further down are clients and connections, not data."""
        public = [item for item in getattr(value, "__dict__", {}).items() if not item[0].startswith("_")]
        if self._inside_object or not public:
            return f"<{type_name(value)}>"
        self._inside_object = True
        try:
            return self._members(public)
        finally:
            self._inside_object = False


def _is_plain_key(key: object) -> bool:
    return type(key) is str and len(key) < _LONGEST_KEY and key.isascii()


def distinct(name: str, taken: Mapping[str, Any]) -> str:
    """Return a name that is not taken, for keys that differ but are spelled alike, such as 1 and "1"."""
    while name in taken:
        name = f"{name} ({len(taken) + 1})"
    return name


def is_small_and_plain(members: dict[Any, Any], depth: int = 2) -> bool:
    """Return whether a dict is short ASCII JSON as it stands. Most arguments are, and need no copy."""
    if len(members) > 16:
        return False
    for key, value in members.items():
        kind = type(value)
        if kind is str:
            plain = len(value) < 2048 and value.isascii()
        elif kind is int:
            plain = -(10**12) < value < 10**12
        elif kind is dict:
            plain = depth > 1 and is_small_and_plain(value, depth - 1)
        else:
            plain = value is None or kind is bool
        if not (plain and type(key) is str and len(key) < 100 and key.isascii()):
            return False
    return True


def within_limit(value: Any) -> Any:
    excess = len(value.encode() if isinstance(value, str) else encode(value)) - MAX_VALUE_BYTES
    if excess <= 0:
        return value
    if isinstance(value, dict):
        # Cut the largest members alone, so that an amount beside a long attachment stays readable.
        members = dict(value)
        sizes = sorted(((len(encode(member)), name) for name, member in value.items()), reverse=True)
        room = min(KEPT_START_BYTES, MAX_VALUE_BYTES // (8 * len(value)))  # Escapes make a start longer.
        for size, name in sizes:
            if size > 2 * room + 200:
                members[name] = _cut(value[name], room)
                excess -= size - len(encode(members[name]))
                if excess <= 0:
                    return members
    return _cut(value)


def _cut(value: Any, room: int = KEPT_START_BYTES) -> dict[str, Any]:
    whole, named = fingerprint(value)
    return {"truncated": True, "start": whole[:room].decode("utf-8", "ignore"), **named}


def fingerprint(value: Any) -> tuple[bytes, dict[str, Any]]:
    """Return a value's bytes, with their size and digest. Text is UTF-8, so it compares with a file."""
    whole, recipe = (
        (value.encode(), RAW_BYTES) if isinstance(value, str) else (canonical.c14n(value), JSON_C14N)
    )
    return whole, {"size": len(whole), "digest": canonical.digest_bytes(whole).replace(RAW_BYTES, recipe)}


def shortened(value: Any, mask: Callable[[str], str]) -> Any:
    """Return the start of plain JSON that is over the size limit, with a note wherever something is cut."""
    if len(encode(value)) <= MAX_VALUE_BYTES:
        return value
    if not _is_a_record(value):
        return _start_of(value, 2 * KEPT_START_BYTES, mask)
    share = MAX_VALUE_BYTES // (len(value) + 1)  # No argument can take the room of another.
    large = (key for key in value if len(encode(value[key])) > share)
    return value | {key: _start_of(value[key], min(share // 2, 2 * KEPT_START_BYTES), mask) for key in large}


def _is_a_record(value: Any) -> bool:
    return type(value) is dict and len(value) <= _MOST_FIELDS and sum(map(len, value)) < KEPT_START_BYTES


def _start_of(value: Any, room: int, mask: Callable[[str], str]) -> Any:
    if type(value) is str and len(value) > room:
        # JSON has to stay JSON, because some of its secrets show only when it is parsed.
        if len(encode(parsed := _partial_json(value[: 8 * room]))) > 2 * room:
            return encode(_start_of(parsed, room, mask)).decode()
        # Half of a secret may not be recognised, so more is masked than is kept.
        text = mask(value[: room + (margin := max(4096, room // 4))])
        return f"{(text[:-margin] if len(value) > room + margin else text)[:room]}\n{TOO_LARGE}"
    if type(value) not in (dict, list):
        return value
    kept: dict[Any, Any] = {}
    for key, member in value.items() if type(value) is dict else enumerate(value):
        if room >= 0 and len(str(key)) <= 4096:  # A large member leaves room for the next ones.
            kept[key] = _start_of(member, max(room // 2, 4096), mask)
            room -= len(encode([key, kept[key]]))
        elif _is_a_record(value):  # A later field, such as `kind: Secret`, may label the earlier ones.
            kept[key] = member if len(encode(member)) < 1024 else TOO_LARGE
        else:
            kept["..."] = TOO_LARGE
            break
    return kept if type(value) is dict else list(kept.values())


def _partial_json(text: str) -> Any:
    with forks.postponed():
        from pydantic_core import from_json
    try:
        return from_json(text, allow_partial=True) if text.startswith(("{", "[")) else None
    except ValueError:
        return None


def texts_in(value: Any) -> Iterator[str]:
    """Yield the strings and integers among the values of plain JSON, as text."""
    if type(value) in (str, int):
        yield str(value)
    elif type(value) in (dict, list):
        for member in value.values() if type(value) is dict else value:
            yield from texts_in(member)


def _declared_fields(value: Any) -> list[tuple[str, Any]] | None:
    """Return the fields of a model, record or row, or else None. A field that `repr` hides is masked."""
    kind = type(value)
    if hasattr(kind, "_fields") and isinstance(value, Sequence):  # This includes SQLAlchemy's rows.
        return list(zip(value._fields, value, strict=True))  # type: ignore[attr-defined]
    if _library_class(kind) in _DATABASE_ROWS:
        return list(zip(value.keys(), value, strict=True))
    if (shown := _declared_names(kind)) is None:
        return None
    if hasattr(kind, "__pydantic_fields_set__"):
        shown |= dict.fromkeys(value.__pydantic_extra__ or (), True)
    return [(name, getattr(value, name, None) if show else marker("hidden")) for name, show in shown.items()]


def _declared_names(kind: Any) -> dict[str, bool] | None:
    """Return the names of a class's fields, each with whether `repr` shows it."""
    if dataclasses.is_dataclass(kind):
        return {field.name: field.repr for field in dataclasses.fields(kind)}
    if hasattr(kind, "__attrs_attrs__"):
        return {field.name: field.repr for field in kind.__attrs_attrs__}
    if hasattr(kind, "__struct_fields__"):
        return dict.fromkeys(kind.__struct_fields__, True)
    if hasattr(kind, "__pydantic_fields_set__"):
        return {name: field.repr for name, field in kind.model_fields.items()}
    return None


def _frame_fields(value: Any, most_cells: int) -> dict[str, Any] | None:
    """Return a data frame in full, since its `repr` leaves rows out. A vast one keeps its first rows."""
    library, _, name = _library_class(type(value)).partition(".")
    if library not in ("pandas", "polars") or name not in ("DataFrame", "Series"):
        return None
    frame = value.to_frame() if name == "Series" else value
    kept = frame.head(most_cells // (frame.shape[1] + 2))
    if library == "polars":
        fields = {"columns": kept.columns, "data": kept.rows()}
    else:
        if any(level is not None for level in kept.index.names):  # A column is masked by its name.
            kept = kept.reset_index(allow_duplicates=True)
        rows = list(kept.itertuples(index=False, name=None))
        fields = {"index": kept.index.tolist(), "columns": kept.columns.tolist(), "data": rows}
    return {**fields, "rows_not_recorded": len(frame) - len(kept)} if len(kept) < len(frame) else fields


def _library_class(kind: type) -> str:
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
