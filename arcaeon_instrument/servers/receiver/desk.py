"""The one thread that writes. Requests that arrive while it is busy share its next sync."""

import logging
import queue
import threading
import time
from collections import defaultdict
from concurrent.futures import Future
from contextlib import suppress

from arcaeon_instrument.adapters.received.intake import Arrivals, Intake
from arcaeon_instrument.adapters.received.trace import QUIET_SECONDS
from arcaeon_instrument.errors import ArcaeonError

_SWEEP_SECONDS = 0.25

_Job = tuple[Arrivals, Future[None]]

logger = logging.getLogger("arcaeon_instrument")


class Desk:
    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._failure = ""
        self._thread = threading.Thread(target=self._work, name="arcaeon-intake")
        self._thread.start()

    def submit(self, arrivals: Arrivals) -> Future[None]:
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()  # a sender that leaves cannot take its spans back
        self._jobs.put((arrivals, done))
        return done

    def close(self) -> None:
        """End the runs whose roots have come. The rest waits in the inbox for the next start."""
        self._jobs.put(None)
        self._thread.join()
        self._sweep(QUIET_SECONDS)

    def _work(self) -> None:
        swept = 0.0
        while True:
            if time.monotonic() - swept > _SWEEP_SECONDS:
                self._sweep()
                swept = time.monotonic()
            jobs = []
            with suppress(queue.Empty):
                jobs.append(self._jobs.get(timeout=_SWEEP_SECONDS))
                while True:
                    jobs.append(self._jobs.get_nowait())
            if real := [job for job in jobs if job]:
                self._take(real)
            if None in jobs:
                return

    def _take(self, jobs: list[_Job]) -> None:
        together: Arrivals = defaultdict(list)
        for arrivals, _ in jobs:
            for trace, notes in arrivals.items():
                together[trace] += notes
        try:
            self._intake.take(together)
        except Exception as error:
            self._report(error)
            for _, done in jobs:
                done.set_exception(error)
        else:
            for _, done in jobs:
                done.set_result(None)

    def _sweep(self, ahead: float = 0) -> None:
        """All that was due when it began, so that senders cannot run ahead of it."""
        until = time.time() + ahead
        try:
            while self._intake.sweep(until):
                pass
        except Exception as error:
            self._report(error)

    def _report(self, error: Exception) -> None:
        if str(error) != self._failure:
            is_bug = not isinstance(error, OSError | ArcaeonError)
            logger.error("Spans cannot be recorded now: %s", error, exc_info=error if is_bug else None)
        self._failure = str(error)
