"""A forked child inherits locks that are held and threads that are gone. Their owners start afresh."""

import codecs
import logging  # noqa: F401 (so that a fork takes its lock after ours: importing a module may need it)
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")

_LONGEST_WAIT_SECONDS = 10  # in case the import is waiting for the thread that forks


class ForkAware(Protocol):
    def after_fork(self) -> None: ...


_owners: weakref.WeakSet[ForkAware] = weakref.WeakSet()
depth = 0  # how many forks lie between the first process and this one
_forking = threading.RLock()
_importing: list[int] = []  # threads


def reset_after_fork(owner: ForkAware) -> None:
    """Have `owner.after_fork()` called in every child, for as long as `owner` lives."""
    _owners.add(owner)


@contextmanager
def postponed() -> Iterator[None]:
    """For any import after set-up. A child would wait for ever for one that another thread had begun."""
    thread, importing = threading.get_ident(), _importing
    with nullcontext() if thread in importing else _forking:
        importing.append(thread)
    try:
        yield
    finally:
        importing.remove(thread)


class cached_property(Generic[T]):
    """Before Python 3.12, the standard one has a lock, which a child could inherit held."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, _: type | None = None) -> T:
        if instance is None:
            raise AttributeError(self._compute.__name__)
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


def _wait_for_imports() -> None:
    _forking.acquire()  # no new one begins
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while set(_importing) - {threading.get_ident()} and time.monotonic() < deadline:
        time.sleep(0.001)


def _let_imports_go_on() -> None:
    with suppress(RuntimeError):  # an interrupt came before it was taken
        _forking.release()


def _reset_all() -> None:
    global depth, _forking, _importing
    depth, _forking, _importing = depth + 1, threading.RLock(), []
    for owner in list(_owners):
        owner.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_imports, after_in_parent=_let_imports_go_on, after_in_child=_reset_all
    )
    for _name in ("ascii", "latin-1", "utf-8-sig"):  # the first use of each is an import too
        codecs.lookup(_name)
