"""The threads that work for all recorders, and what they still have to do when the program exits.

Three `DelayedJobs` threads do the work that nobody waits for. The `waiters` pool waits for the disk on behalf
of event loops. Each thread starts when it is first needed.
"""

import atexit
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from arcaeon_instrument._internal.forks import reset_after_fork

SYNC_DELAY_SECONDS = 0.04  # An end row is promised on disk within 100 ms. The sync gets most of that time.
CHECKPOINT_DELAY_SECONDS = 5.0
STRAGGLER_SECONDS = 6.0  # This is longer than a batch span processor waits.

Job = Callable[[], None]


def start_thread(job: Job, name: str) -> bool:
    """Run `job` in a daemon thread. Return False if Python is shutting down, or has no thread to spare."""
    try:
        threading.Thread(target=job, name=name, daemon=True).start()
    except RuntimeError:
        return False
    return True


def in_asyncio() -> bool:
    """Return whether this thread is running an asyncio event loop, without importing asyncio."""
    try:
        sys.modules["asyncio"].get_running_loop()
    except (KeyError, AttributeError, RuntimeError):  # Another thread may be in the middle of importing it.
        return False
    return True


class DelayedJobs:
    """Runs each job once after a delay, however often it is requested until then. A job must not raise."""

    def __init__(self, name: str, delay: float) -> None:
        self._name = name
        self.delay = delay
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._due: dict[Job, None] = {}
        self._wake = threading.Event()
        self._has_thread = threading.Lock()  # Whoever starts the thread takes this, and keeps it.
        self._working = threading.RLock()
        self.is_finished = False

    def run(self, job: Job) -> None:
        """Schedule `job`. If there can be no thread, run it now."""
        if job in self._due:
            return
        self._due[job] = None
        if self.is_finished or not self._ensure_thread():
            self._run_due()
        elif not self._wake.is_set():
            self._wake.set()

    def cancel(self, job: Job) -> None:
        self._due.pop(job, None)

    def finish(self) -> None:
        """Wait for the running job, and run the others. Jobs that come later run without a delay."""
        self.is_finished = True
        self._run_due()

    def _ensure_thread(self) -> bool:
        if not self._has_thread.acquire(blocking=False):
            return True
        # The children of `multiprocessing` skip atexit. If that module is only half imported, then this
        # process is not one of them.
        multiprocessing = sys.modules.get("multiprocessing.util")
        if multiprocessing and hasattr(multiprocessing, "Finalize"):
            multiprocessing.Finalize(None, _exit, exitpriority=0)
        if start_thread(self._loop, f"arcaeon-{self._name}"):
            return True
        self._has_thread.release()
        return False

    def _loop(self) -> None:
        while self._wake.wait():
            time.sleep(self.delay)
            self._wake.clear()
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
last_writes: set[Job] = set()  # At exit, these write the rows that are still held.
exits: set[Job] = set()  # At exit, these run once every row is signed.


@atexit.register
def _exit() -> None:
    stragglers.finish()
    syncs.finish()
    while last_writes:
        job = last_writes.pop()
        job()
    checkpoints.finish()
    while exits:
        job = exits.pop()
        job()
