"""An exporter with a clock of its own, so that it works with no spans and no pipeline."""

import logging
import math
import threading
from abc import abstractmethod

from opentelemetry.sdk.trace.export import SpanExporter

from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.forks import reset_after_fork
from arcaeon_instrument.recording.background import exits, start_thread
from arcaeon_instrument.recording.options import from_environment
from arcaeon_instrument.recording.recorder import Recorder, checked_recorder

SHUTDOWN_SECONDS = 5.0

logger = logging.getLogger("arcaeon_instrument")


def positive(option: str, given: float | None, default: float) -> float:
    """From its argument, else its environment variable, else the default."""
    value = given if given is not None else from_environment(option) or default
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise InvalidInputError(f"{option} is {value!r}; it has to be a number above zero")


class PeriodicExporter(SpanExporter):
    """All slow work is on its thread. Whoever waits for that does so for a bounded time."""

    def __init__(self, recorder: Recorder, tick_seconds: float) -> None:
        self.recorder = checked_recorder(recorder)
        self._tick_seconds = tick_seconds
        self._stopping = False

    def _start(self) -> None:
        self.after_fork()
        reset_after_fork(self)
        exits.add(self.shutdown)

    def after_fork(self) -> None:
        self._changed = threading.Condition()
        self._asked = self._answered = 0
        self._succeeded = True
        self._running = not self._stopping and start_thread(self._loop, f"arcaeon-{type(self).__name__}")

    @abstractmethod
    def _work(self, *, forced: bool) -> bool:
        """One round. Whether all is well."""

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        """Do a round now. False if it failed, or is not over in time."""
        return self._round(timeout_millis / 1000, last=False)

    def shutdown(self) -> None:
        exits.discard(self.shutdown)
        self._round(SHUTDOWN_SECONDS, last=True)

    def _round(self, seconds: float, *, last: bool) -> bool:
        with self._changed:
            if self._stopping or not self._running:
                return False
            self._stopping = last
            self._asked = asked = self._asked + 1
            self._changed.notify_all()
            return self._changed.wait_for(lambda: self._answered >= asked, seconds) and self._succeeded

    def _loop(self) -> None:
        last = False
        while not last:
            with self._changed:
                self._changed.wait_for(lambda: self._asked > self._answered, self._tick_seconds)
                asked, last = self._asked, self._stopping
            try:
                succeeded = self._work(forced=asked > self._answered)
            except Exception:
                succeeded = False
                logger.exception("%s failed, and will try again", type(self).__name__)
            with self._changed:
                self._answered, self._succeeded = asked, succeeded
                self._changed.notify_all()
