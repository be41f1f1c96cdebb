"""A forked child inherits locks that are held and threads that are gone. Their owners start afresh."""

import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def after_fork(self) -> None: ...


_owners: weakref.WeakSet[ForkAware] = weakref.WeakSet()
depth = 0  # how many forks lie between the first process and this one


def reset_after_fork(owner: ForkAware) -> None:
    """Have `owner.after_fork()` called in every child, for as long as `owner` lives."""
    _owners.add(owner)


def _reset_all() -> None:
    global depth
    depth += 1
    for owner in list(_owners):
        owner.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
