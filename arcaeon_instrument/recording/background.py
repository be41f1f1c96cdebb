"""Work off the caller's thread: syncs that nobody waits for, and those that an event loop must not."""

import atexit
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from arcaeon_instrument.forks import reset_after_fork

SYNC_DELAY_SECONDS = 0.04  # leaves most of the promised 100 ms to the sync itself

Job = Callable[[], None]


def start_thread(job: Job, name: str) -> bool:
    """False while the interpreter shuts down, or when the system has no thread to spare."""
    try:
        threading.Thread(target=job, name=name, daemon=True).start()
    except RuntimeError:
        return False
    return True


class _Background:
    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)
        atexit.register(self._finish)

    def after_fork(self) -> None:
        self._due: dict[Job, None] = {}
        self._last_chances: dict[Job, None] = {}
        self._wake = threading.Event()
        self._first = threading.Lock()  # taken once, by whoever starts the thread
        self._finished = False
        self._pool = ThreadPoolExecutor(8, thread_name_prefix="arcaeon-sync")

    def soon(self, job: Job) -> None:
        """Run `job` once shortly, however often it is asked for until then. It must not raise."""
        if job not in self._due:
            self._due[job] = None
            if self._finished or not self._started():
                self._run_due()
            elif not self._wake.is_set():
                self._wake.set()

    def at_exit(self, job: Job) -> None:
        self._last_chances[job] = None
        self._started()

    def not_at_exit(self, job: Job) -> None:
        self._last_chances.pop(job, None)

    def submit(self, job: Job) -> Future[None] | None:
        try:
            return self._pool.submit(job)
        except RuntimeError:  # the interpreter is shutting down
            return None

    def _started(self) -> bool:
        if self._first.acquire(blocking=False):
            if multiprocessing := sys.modules.get("multiprocessing.util"):
                multiprocessing.Finalize(None, self._finish, exitpriority=0)  # its children skip atexit
            if not start_thread(self._loop, "arcaeon-flush"):
                self._first.release()
                return False
        return True

    def _loop(self) -> None:
        while self._wake.wait():
            time.sleep(SYNC_DELAY_SECONDS)
            self._wake.clear()
            self._run_due()

    def _run_due(self) -> None:
        for job in list(self._due):
            with suppress(KeyError):  # another thread took it
                del self._due[job]
                job()

    def _finish(self) -> None:
        self._finished = True
        self._run_due()
        while self._last_chances:
            self._last_chances.popitem()[0]()


background = _Background()
