"""Reading the objects of database libraries without making them run a query.

A *model* stands for one row, and loads a missing column or relation when it is asked for it. A *source* is a
query, a lazy proxy, a session or a connection. Both are known by the names of their classes, so that no
library is imported, and both are read only through their `__dict__`.
"""

import gc
from collections import deque
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any, Literal

Role = Literal["model", "source"]

_MODELS = frozenset(
    {
        "django.db.models.base.Model",
        "mongoengine.base.document.BaseDocument",
        "peewee.Model",
        "tortoise.models.Model",
    }
)
# A class is a source if its name, or that of a base class, starts with one of these.
_SOURCES = (
    *("django.db.backends.", "django.db.models.manager.", "django.db.models.query."),
    *("django.utils.functional.LazyObject", "werkzeug.local.LocalProxy", "lazy_object_proxy."),
    *("mongoengine.queryset.", "peewee.BaseQuery", "peewee.CursorWrapper", "peewee.Database"),
    *("pony.orm.core.", "tortoise.queryset.", "tortoise.fields.relational."),
    *("sqlalchemy.engine.base.", "sqlalchemy.ext.associationproxy.", "sqlalchemy.orm.query."),
    *("sqlalchemy.orm.session.", "sqlalchemy.orm.writeonly.", "sqlalchemy.orm.scoping."),
    *("sqlite3.Connection", "sqlite3.Cursor", "psycopg.Connection", "psycopg2.extensions.connection"),
    *("pymongo.", "redis.client."),
)
_PLAIN = (str, bytes, int, float, bool, type(None))
_NOT_DATA = (type, ModuleType, FunctionType)
_MOST_STEPS = 4
_MOST_OBJECTS = 300


def role_of(kind: type) -> Role | None:
    """Return what a class of a database library is for. Return None for any other class."""
    try:
        return _role_of(kind)
    except TypeError:  # A metaclass can make a class unhashable.
        return _role_of.__wrapped__(kind)


@lru_cache(maxsize=1024)
def _role_of(kind: type) -> Role | None:
    names = [f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__]
    if "_sa_class_manager" in vars(kind) or not _MODELS.isdisjoint(names):
        return "model"
    is_data = issubclass(kind, BaseException | dict | list | tuple)
    return "source" if not is_data and any(name.startswith(_SOURCES) for name in names) else None


def fields_of(model: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the columns and the relations that a model has loaded."""
    own = _dict_of(model)
    found = {name: value for name, value in own.items() if not name.startswith("_")}
    # peewee and MongoEngine keep the values apart, and Django keeps the relations apart.
    for name in ("__data__", "__rel__", "_prefetched_objects_cache"):
        found |= own.get(name) or {}
    if "_data" in dir(type(model)):
        found |= getattr(model, "_data", {})
    found |= _dict_of(own.get("_state")).get("fields_cache", {})
    relations = {name: value for name, value in found.items() if _is_a_relation(value)}
    keys = own.get("__data__") or {}  # peewee has a foreign key and its row under one name.
    return {name: value for name, value in found.items() if name not in relations} | keys, relations


def result_of(source: object) -> Any:
    """Return what a query or a lazy proxy of Django has already loaded, or None."""
    own = _dict_of(source)
    loaded = own.get("_result_cache", own.get("_wrapped"))
    return None if type(loaded) is object else loaded  # A bare object marks a proxy that is still empty.


def reaches(value: object, *roles: Role) -> bool:
    """Return whether `value` holds an object with one of these roles, within a few steps."""
    waiting = deque([(value, 0)])
    for _ in range(_MOST_OBJECTS):
        if not waiting:
            break
        holder, steps = waiting.popleft()
        for held in gc.get_referents(holder)[:_MOST_OBJECTS]:
            kind = type(held)
            if kind in _PLAIN or issubclass(kind, _NOT_DATA):
                continue
            if (role := role_of(kind)) in roles:
                return True
            if role is None and steps < _MOST_STEPS:
                waiting.append((held, steps + 1))
    return False


def _is_a_relation(value: object) -> bool:
    members: Any = value
    if issubclass(type(value), dict):
        value = next(iter(dict.values(members)), None)
    elif issubclass(type(value), list | set | tuple):
        value = next(iter(members), None)
    return role_of(type(value)) is not None


def _dict_of(value: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}
