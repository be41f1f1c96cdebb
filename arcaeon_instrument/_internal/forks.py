"""Keeping the package usable in a forked child.

A child inherits locks that other threads were holding, but not those threads. So objects with locks or
threads register with `reset_after_fork`. An import holds a lock too, so a fork waits for those inside
`postponed`.

The same objects need new locks if gevent patches the process after they were made (`renew_locks`).
"""

import _thread
import codecs
import logging  # noqa: F401 (An import may need its lock, so a fork has to take that lock after ours.)
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")

_LONGEST_WAIT_SECONDS = 10  # The import may itself be waiting for the thread that forks.


class ForkAware(Protocol):
    def after_fork(self) -> None: ...


_owners: weakref.WeakSet[ForkAware] = weakref.WeakSet()
depth = 0  # This counts the forks between the first process and this one.
_forking = threading.RLock()
_importing: dict[object, int] = {}  # This has the thread of each `postponed` block that is under way.
get_ident = threading.get_ident  # The locks are for threads as this function tells them apart.
_NativeRLock = _thread.RLock


def reset_after_fork(owner: ForkAware) -> None:
    """Have `owner.after_fork()` called in every child, for as long as `owner` lives."""
    _owners.add(owner)


def renew_locks() -> None:
    """Replace the locks that were made before gevent patched `threading`. Call this once `get_ident` differs.

    To a native lock, all the greenlets of a thread are one owner, so it would let them in together.
    """
    global get_ident
    for owner in list(_owners):
        for name, lock in list(vars(owner).items()):
            if type(lock) is _NativeRLock:
                with lock:  # A native thread may be using it.
                    setattr(owner, name, threading.RLock())
    get_ident = threading.get_ident


@contextmanager
def postponed() -> Iterator[None]:
    """Make forks wait until the block ends. Put it around every import that happens after set-up.

    A child would wait for ever for an import that another thread had begun.
    """
    block, thread = object(), threading.get_ident()
    try:
        with nullcontext() if thread in _importing.values() else _forking:
            _importing[block] = thread
        yield
    finally:
        _importing.pop(block, None)  # It is absent after an early interrupt, and in a forked child.


class cached_property(Generic[T]):
    """A cached property with no lock. Before Python 3.12, a child could inherit the standard one locked."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, _: type | None = None) -> T:
        if instance is None:
            raise AttributeError(self._compute.__name__)
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


def _wait_for_imports() -> None:
    _forking.acquire()  # This keeps new imports from beginning.
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while set(_importing.values()) - {threading.get_ident()} and time.monotonic() < deadline:
        time.sleep(0.001)


def _let_imports_go_on() -> None:
    with suppress(RuntimeError):  # An interrupt came before the lock was taken.
        _forking.release()


def _reset_all() -> None:
    global depth, _forking, _importing
    depth += 1
    _forking = threading.RLock()
    _importing = {}
    for owner in list(_owners):
        owner.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_imports, after_in_parent=_let_imports_go_on, after_in_child=_reset_all
    )
    for _name in ("ascii", "latin-1", "utf-8-sig"):  # The first use of a codec is an import too.
        codecs.lookup(_name)
