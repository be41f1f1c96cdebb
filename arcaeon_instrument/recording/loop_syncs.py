"""Syncs for tasks on an event loop: all that are waiting share one trip to another thread."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from arcaeon_instrument.recording.background import waiters

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

_Key = tuple["AbstractEventLoop", Callable[[], None]]

_gathering: dict[_Key, list["Future[bool]"]] = {}


def synced(sync: Callable[[], None]) -> "Future[bool]":
    """Says whether a `sync` that began after this call succeeded."""
    import asyncio  # the program has by now, and one that has no loop is spared it

    loop = asyncio.get_running_loop()
    if (key := (loop, sync)) not in _gathering:
        _gathering[key] = []
        loop.call_soon(_start, key)
    _gathering[key].append(done := loop.create_future())
    return done


def _start(key: _Key) -> None:
    (loop, sync), waiting = key, _gathering.pop(key)

    def tell(succeeded: bool) -> None:
        for each in waiting:
            if not each.done():
                each.set_result(succeeded)

    def work() -> None:
        succeeded = False
        with suppress(Exception):  # each caller then tries for itself, and meets the error
            sync()
            succeeded = True
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(tell, succeeded)

    if waiters.submit(work) is None:
        tell(False)
