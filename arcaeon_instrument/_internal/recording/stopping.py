"""Signing and publishing the last rows when a process stops.

A normal exit runs `atexit` hooks, but many processes end in other ways:

- SIGTERM kills a process that has no handler for it. We install a handler that finishes our work, and then
  lets the signal kill the process.
- Servers such as uvicorn handle SIGTERM themselves. When they have stopped, they restore the default action
  and raise the signal again. So our handler stands in for the default action wherever the application sets
  that, and the application still sees `SIG_DFL` when it asks. Its own handlers are never touched.
- The workers of `multiprocessing` and Celery leave through `os._exit`. Each has a hook that comes before.
"""

import _thread
import atexit
import os
import signal
import sys
import threading
import time
from functools import wraps
from importlib import import_module
from types import FrameType
from typing import Any

from arcaeon_instrument._internal import interrupts
from arcaeon_instrument._internal.forks import reset_after_fork
from arcaeon_instrument._internal.recording.background import Job, checkpoints, stragglers, syncs

LONGEST_STOP_SECONDS = 8.0  # Docker kills a container 10 seconds after its SIGTERM.

_POLL_SECONDS = 0.005
# Code in these modules may hold a lock that signing needs.
_LOCKING_MODULES = tuple(
    f"arcaeon_instrument._internal.{name}"
    for name in ("store", "proof", "recording.writer", "recording.background")
)

last_writes: set[Job] = set()  # At exit, these write the rows that are still held.
exits: set[Job] = set()  # At exit, these run once every row is signed.

# The functions of `signal` call those of `_signal`, so replacing the latter also reaches a program that has
# already run `from signal import signal`.
_signal: Any = import_module("_signal")
_set_handler, _get_handler = _signal.signal, _signal.getsignal


@atexit.register
def finish(**_: object) -> None:
    """Write, sync, sign and publish all that is waiting. Later rows are synced and signed without delay."""
    stragglers.finish()
    syncs.finish()
    while last_writes:
        job = last_writes.pop()
        job()
    checkpoints.finish()
    while exits:
        job = exits.pop()
        job()


class _Stopper:
    """Has `finish` run before this process ends."""

    def __init__(self) -> None:
        self._handler = self._on_sigterm  # This is kept, so that it can be recognised by its identity.
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        """Give a child the default action back. Most children record nothing, and should die at once."""
        self.is_ready = False
        self.is_dying = False
        self._deadline = 0.0
        self._is_finished = False
        self._has_exit_hooks = False
        if _get_handler(signal.SIGTERM) is self._handler:
            _set_handler(signal.SIGTERM, _signal.SIG_DFL)

    def watch(self) -> None:
        """Stand in for SIGTERM's default action from now on."""
        if not _can_be_killed():
            return
        if _signal.signal is _set_handler:
            self._replace_signal_functions()
        if _has_default_action():
            with interrupts.suppress(ValueError):  # This is not the main thread.
                _set_handler(signal.SIGTERM, self._handler)

    def watch_before_a_row(self) -> None:
        """Prepare a process that may be a forked worker. A worker clears its exit hooks as it starts."""
        if not self._has_exit_hooks:
            # A module that is only half imported has not started this process.
            if finalize := getattr(sys.modules.get("multiprocessing.util"), "Finalize", None):
                finalize(None, finish, exitpriority=0)
            if shutdown := getattr(sys.modules.get("celery.signals"), "worker_process_shutdown", None):
                shutdown.connect(finish, weak=False)
            self.watch()  # Under gevent, any greenlet of the main thread can do this.
            self._has_exit_hooks = True
        if threading.get_ident() == threading.main_thread().ident:  # No other thread can set a handler.
            self.watch()
            self.is_ready = True

    def wait_for_death(self) -> None:
        """Hold a thread back that the signal would have killed by now. Its row could no longer be signed."""
        while time.monotonic() < self._deadline + 1:
            time.sleep(_POLL_SECONDS)

    def _replace_signal_functions(self) -> None:
        def as_seen(handler: Any) -> Any:
            return _signal.SIG_DFL if handler is self._handler else handler

        @wraps(_set_handler)
        def set_handler(number: int, handler: Any, /) -> Any:
            if number == signal.SIGTERM and handler == _signal.SIG_DFL and _can_be_killed():
                handler = self._handler
            return as_seen(_set_handler(number, handler))

        @wraps(_get_handler)
        def get_handler(number: int, /) -> Any:
            return as_seen(_get_handler(number))

        _signal.signal, _signal.getsignal = set_handler, get_handler

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        """Have another thread finish, and then die of the signal.

        The main thread waits here, so that the application does nothing more. If it cannot wait where it was
        interrupted, it goes on for a moment, and gets the signal again.
        """
        try:
            if not self._deadline:
                self._deadline = time.monotonic() + LONGEST_STOP_SECONDS
                _thread.start_new_thread(self._finish, ())  # `Thread.start` waits, which is not safe here.
            while not self._is_finished and time.monotonic() < self._deadline:
                if not _can_wait_in(frame):
                    _thread.start_new_thread(_signal_again, ())
                    return
                time.sleep(_POLL_SECONDS)
        except BaseException:
            pass  # No thread could be started, or another signal came. The process has to die all the same.
        _set_handler(number, _signal.SIG_DFL)
        os.kill(os.getpid(), number)

    def _finish(self) -> None:
        try:
            stragglers.finish()  # This writes rows, so it comes before the writers are held back.
            self.is_dying = True
            finish()
            checkpoints.finish()  # This waits for the signature of a row that was being written just then.
        finally:
            self._is_finished = True


def _can_be_killed() -> bool:
    """Return whether SIGTERM's default action ends this process. A container's first process ignores it."""
    return sys.platform != "win32" and os.getpid() != 1


def _has_default_action() -> bool:
    """Return whether SIGTERM has no handler. Python does not know of one that a C library has installed."""
    if _get_handler(signal.SIGTERM) != _signal.SIG_DFL:
        return False
    with interrupts.suppress(ImportError, AttributeError):
        import ctypes

        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)
        real_handler_of = prototype(("PyOS_getsig", ctypes.pythonapi))
        return real_handler_of(signal.SIGTERM) is None
    return True


def _can_wait_in(frame: FrameType | None) -> bool:
    """Return False if this code may hold one of our locks, or is gevent's hub, which must never wait."""
    while frame:
        if frame.f_globals.get("__name__", "").startswith((*_LOCKING_MODULES, "gevent.hub")):
            return False
        frame = frame.f_back
    return True


def _signal_again() -> None:
    time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


stopper = _Stopper()
