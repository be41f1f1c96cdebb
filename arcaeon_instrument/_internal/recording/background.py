"""The threads that work for all recorders.

Three `DelayedJobs` threads do the work that nobody waits for. The `waiters` pool waits for the disk on behalf
of event loops. Each thread starts when it is first needed.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import wraps
from types import BuiltinFunctionType
from typing import ParamSpec, TypeVar

from arcaeon_instrument._internal import interrupts
from arcaeon_instrument._internal.forks import reset_after_fork

SYNC_DELAY_SECONDS = 0.04  # An end row is promised on disk within 100 ms. The sync gets most of that time.
CHECKPOINT_DELAY_SECONDS = 5.0
STRAGGLER_SECONDS = 6.0  # This is longer than a batch span processor waits.

Job = Callable[[], None]
P = ParamSpec("P")
T = TypeVar("T")


def start_thread(job: Job, name: str) -> bool:
    """Run `job` in a daemon thread. Return False if Python is shutting down, or has no thread to spare."""

    def run() -> None:
        ident = threading.get_ident()
        try:
            job()
        finally:
            # If gevent has patched the process meanwhile, `threading` looks this thread up by its new id.
            if threading.get_ident() != ident:
                known = threading._active  # type: ignore[attr-defined]
                known[threading.get_ident()] = known.pop(ident, thread)

    thread = threading.Thread(target=run, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        interrupts.reraise(error)
        return False
    return True


def in_asyncio() -> bool:
    """Return whether this thread is running an asyncio event loop, without importing asyncio."""
    try:
        sys.modules["asyncio"].get_running_loop()
    except (KeyError, AttributeError, RuntimeError):  # Another thread may be in the middle of importing it.
        return False
    return True


def may_block(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a function that uses the store from an event loop on purpose.

    Such a use is either short, or has to be over before a plain function returns. `langgraph dev` replaces
    `os.write` and others with versions that raise while a loop is running. If that has been done, the loop
    is hidden from them during the function. The application's own code is still checked.
    """

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if type(os.write) is BuiltinFunctionType or not in_asyncio():
            return function(*args, **kwargs)
        asyncio = sys.modules["asyncio"]
        loop = asyncio.get_running_loop()
        try:
            asyncio._set_running_loop(None)
            return function(*args, **kwargs)
        finally:
            asyncio._set_running_loop(loop)

    return wrapper


class DelayedJobs:
    """Runs each job once after a delay, however often it is requested until then. A job must not raise."""

    def __init__(self, name: str, delay: float) -> None:
        self._name = name
        self.delay = delay
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._due: dict[Job, None] = {}
        # The thread sleeps on this lock. An interrupt could leave the inner lock of an `Event` held.
        self._wake: threading.Lock | None = None
        self._has_thread = threading.Lock()  # The first thread to start takes this, and keeps it.
        self._working = threading.RLock()
        self.is_finished = False

    def run(self, job: Job) -> None:
        """Schedule `job`. If there can be no thread, run it now."""
        self._due[job] = None
        wake = self._wake
        if self.is_finished or not (wake or start_thread(self._loop, f"arcaeon-{self._name}")):
            self._run_due()
        elif wake and wake.locked():
            with interrupts.suppress(RuntimeError):  # Another caller has just woken the thread.
                wake.release()

    def cancel(self, job: Job) -> None:
        self._due.pop(job, None)

    def finish(self) -> None:
        """Wait for the running job, and run the others. Jobs that come later run without a delay."""
        self.is_finished = True
        self._run_due()

    def _loop(self) -> None:
        if not self._has_thread.acquire(blocking=False):
            return
        wake = self._wake = threading.Lock()  # It is made here, so that it suits a greenlet if this is one.
        while wake.acquire():
            time.sleep(self.delay)
            wake.acquire(blocking=False)  # This round also serves those who asked during the delay.
            self._run_due()

    def _run_due(self) -> None:
        with self._working:
            for job in list(self._due):
                with suppress(KeyError):  # The job has been cancelled.
                    del self._due[job]
                    job()


class _WaitingThreads:
    """A thread pool that a forked child can use too."""

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._pool = ThreadPoolExecutor(32, thread_name_prefix="arcaeon-wait")

    def submit(self, job: Job) -> Future[None] | None:
        """Start `job`. Return None if Python is shutting down."""
        try:
            return self._pool.submit(job)
        except RuntimeError:
            return None


syncs = DelayedJobs("sync", SYNC_DELAY_SECONDS)
checkpoints = DelayedJobs("checkpoint", CHECKPOINT_DELAY_SECONDS)
stragglers = DelayedJobs("stragglers", STRAGGLER_SECONDS)  # This records spans whose parents did not arrive.
waiters = _WaitingThreads()
