"""Work off the caller's thread: what nobody waits for, and what an event loop must not."""

import atexit
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from arcaeon_instrument.forks import reset_after_fork

SYNC_DELAY_SECONDS = 0.04  # leaves most of the promised 100 ms to the sync itself
CHECKPOINT_DELAY_SECONDS = 5.0
STRAGGLER_SECONDS = 6.0  # longer than a batch span processor waits

Job = Callable[[], None]


def start_thread(job: Job, name: str) -> bool:
    """False while the interpreter shuts down, or when the system has no thread to spare."""
    try:
        threading.Thread(target=job, name=name, daemon=True).start()
    except RuntimeError:
        return False
    return True


def in_asyncio() -> bool:
    try:
        sys.modules["asyncio"].get_running_loop()  # a program that has no loop is spared the import
    except (KeyError, AttributeError, RuntimeError):  # another thread may be half way through importing it
        return False
    return True


class Later:
    """Runs each job once after a delay, however often it is asked for until then. A job must not raise."""

    def __init__(self, name: str, delay: float) -> None:
        self._name, self.delay = name, delay
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._due: dict[Job, None] = {}
        self._wake = threading.Event()
        self._first = threading.Lock()  # taken once, by whoever starts the thread
        self._working = threading.RLock()
        self.is_finished = False

    def run(self, job: Job) -> None:
        if job not in self._due:
            self._due[job] = None
            if self.is_finished or not self._started():
                self._run_due()
            elif not self._wake.is_set():
                self._wake.set()

    def cancel(self, job: Job) -> None:
        self._due.pop(job, None)

    def finish(self) -> None:
        """Wait for the job in hand and do the rest. Any later one is done at once."""
        self.is_finished = True
        self._run_due()

    def _started(self) -> bool:
        if self._first.acquire(blocking=False):
            # Its children skip atexit. While it is still being imported, this is not one of them.
            multiprocessing = sys.modules.get("multiprocessing.util")
            if multiprocessing and hasattr(multiprocessing, "Finalize"):
                multiprocessing.Finalize(None, _exit, exitpriority=0)
            if not start_thread(self._loop, f"arcaeon-{self._name}"):
                self._first.release()
                return False
        return True

    def _loop(self) -> None:
        while self._wake.wait():
            time.sleep(self.delay)
            self._wake.clear()
            self._run_due()

    def _run_due(self) -> None:
        with self._working:
            for job in list(self._due):
                with suppress(KeyError):  # it was cancelled
                    del self._due[job]
                    job()


class _Waiters:
    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._pool = ThreadPoolExecutor(32, thread_name_prefix="arcaeon-wait")

    def submit(self, job: Job) -> Future[None] | None:
        try:
            return self._pool.submit(job)
        except RuntimeError:  # the interpreter is shutting down
            return None


syncs = Later("sync", SYNC_DELAY_SECONDS)
checkpoints = Later("checkpoint", CHECKPOINT_DELAY_SECONDS)
stragglers = Later("stragglers", STRAGGLER_SECONDS)
waiters = _Waiters()
last_writes: set[Job] = set()  # at exit: for rows that are still held
exits: set[Job] = set()  # at exit, once all is signed


@atexit.register
def _exit() -> None:
    stragglers.finish()
    syncs.finish()
    while last_writes:
        last_writes.pop()()
    checkpoints.finish()
    while exits:
        exits.pop()()
