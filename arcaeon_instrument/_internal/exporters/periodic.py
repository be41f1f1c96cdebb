"""What the exporters share: their background threads, their numeric options and their metrics.

A `PeriodicExporter` has threads of its own, so it works even when there are no spans and no pipeline.
"""

import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

from opentelemetry.metrics import MeterProvider, Observation, get_meter
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from arcaeon_instrument._internal.forks import reset_after_fork
from arcaeon_instrument._internal.recording.background import start_thread
from arcaeon_instrument._internal.recording.options import from_environment
from arcaeon_instrument._internal.recording.recorder import Recorder, checked_recorder
from arcaeon_instrument._internal.recording.stopping import exits
from arcaeon_instrument._internal.recording.writer import call_counts
from arcaeon_instrument.errors import InvalidInputError, StoreUnavailableError

SHUTDOWN_SECONDS = 5.0

# A function of this type does one round of work, and returns whether all is well. Its argument says whether
# the round was forced by `force_flush` or `shutdown`.
Work = Callable[[bool], bool]

logger = logging.getLogger("arcaeon_instrument")


def positive(option: str, given: float | None, default: float) -> float:
    """Return an option's value: the given one, or else its environment variable's, or else the default."""
    value = given if given is not None else from_environment(option) or default
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise InvalidInputError(f"{option} is {value!r}; it has to be a number above zero")


class _Worker:
    """A thread that does a round of work on every tick, and also on request."""

    def __init__(self, work: Work, tick_seconds: float) -> None:
        self._work = work
        self._tick_seconds = tick_seconds
        self._changed = threading.Condition()
        self._requested = 0  # Requests are numbered, so that each caller can wait for its own.
        self._completed = 0
        self._succeeded = True
        self._stopping = False
        if not start_thread(self._loop, "arcaeon-exporter"):
            self._stopping = True

    def request_round(self, *, last: bool) -> int:
        """Ask for a forced round. Return the number to give to `wait`, or 0 if the thread has stopped."""
        with self._changed:
            if self._stopping:
                return 0
            self._stopping = last
            self._requested += 1
            self._changed.notify_all()
            return self._requested

    def wait(self, request: int, deadline: float) -> bool:
        """Return whether the requested round succeeded before the deadline."""
        with self._changed:
            done = self._changed.wait_for(lambda: self._completed >= request, deadline - time.monotonic())
            return bool(request) and done and self._succeeded

    def _loop(self) -> None:
        last = False
        while not last:
            with self._changed:
                self._changed.wait_for(lambda: self._requested > self._completed, self._tick_seconds)
                request = self._requested
                last = self._stopping
            succeeded = self._do_round(forced=request > self._completed)
            with self._changed:
                self._completed = request
                self._succeeded = succeeded
                self._changed.notify_all()

    def _do_round(self, *, forced: bool) -> bool:
        try:
            return self._work(forced)
        except StoreUnavailableError as error:
            logger.warning("An exporter will try again: %s", error)
        except Exception:
            logger.exception("An exporter failed, and will try again")
        return False


class PeriodicExporter(SpanExporter):
    """An exporter whose work runs on background threads. A caller waits for them only for a bounded time.

    A subclass calls `_start` at the end of its `__init__`.
    """

    # An exporter that sets this stops after the others at exit, so that it sees their last rows.
    _stops_last = False

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = checked_recorder(recorder)
        self._stopping = False
        self._failures: list[str] = []

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        """Return at once, with a failure if the last round failed. The spans are not used."""
        return SpanExportResult.FAILURE if self._failures else SpanExportResult.SUCCESS

    def _note_failures(self, work: str, failures: list[str], level: int = logging.ERROR) -> bool:
        """Keep a round's failures, and log them unless they are the same as before. Return True if none."""
        if failures and failures != self._failures:
            logger.log(level, "%s: %s", work, "; ".join(failures))
        self._failures = failures
        return not failures

    def _start(self, works: list[Work], tick_seconds: float) -> None:
        """Start one thread for each piece of work, so that a slow one does not hold up the others."""
        self._works = works
        self._tick_seconds = tick_seconds
        self.after_fork()
        reset_after_fork(self)
        _running.add(self)
        exits.add(_shut_down_all)

    def after_fork(self) -> None:
        self._workers = [] if self._stopping else [_Worker(work, self._tick_seconds) for work in self._works]

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        """Do a round now. Return False if it failed, or if it was not over in time."""
        return not self._stopping and self._force_round(timeout_millis / 1000)

    def shutdown(self) -> None:
        """Do a last round, waiting at most `SHUTDOWN_SECONDS` for it, and stop the threads."""
        _running.discard(self)
        self._stopping = True
        self._force_round(SHUTDOWN_SECONDS)

    def _force_round(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        requests = [(worker, worker.request_round(last=self._stopping)) for worker in self._workers]
        results = [worker.wait(request, deadline) for worker, request in requests]
        return all(results)


_running: set[PeriodicExporter] = set()


def _shut_down_all() -> None:
    for exporter in sorted(_running, key=lambda each: each._stops_last):
        exporter.shutdown()


class WitnessLag(NamedTuple):
    """How far one witness is behind one namespace."""

    namespace: str
    witness: str
    rows: int
    seconds: float


class ReportsLag(Protocol):
    def lags(self) -> Iterator[WitnessLag]: ...


class Metrics:
    """The exporters' OpenTelemetry instruments. Every measurement has the attribute `arcaeon.namespace`."""

    def __init__(self, provider: MeterProvider | None) -> None:
        meter = get_meter("arcaeon_instrument", meter_provider=provider)
        self.rows = meter.create_counter("arcaeon.rows", "{row}", "New rows that were checked")
        self.breaks = meter.create_counter("arcaeon.breaks", "{ledger}", "Ledgers that were found broken")
        self.gaps = meter.create_counter("arcaeon.gaps", "{call}", "Calls that went unrecorded")
        meter.create_observable_counter("arcaeon.calls", [_observe_calls], "{call}", "Calls that have ended")
        # A meter keeps only the first callback for a name, so each callback serves every exporter.
        self.publishers: weakref.WeakSet[ReportsLag] = weakref.WeakSet()
        meter.create_observable_gauge(
            "arcaeon.unwitnessed_rows",
            [lambda _: self._observe(lambda lag: lag.rows)],
            "{row}",
            "Rows that the witness has not seen",
        )
        meter.create_observable_gauge(
            "arcaeon.cosignature_age",
            [lambda _: self._observe(lambda lag: lag.seconds)],
            "s",
            "Time since the witness was last known to have seen every row",
        )

    def _observe(self, value_of: Callable[[WitnessLag], float]) -> list[Observation]:
        return [
            Observation(value_of(lag), {**metric_attributes(lag.namespace), "arcaeon.witness": lag.witness})
            for publisher in list(self.publishers)
            for lag in publisher.lags()
        ]


def _observe_calls(_: object) -> list[Observation]:
    return [
        Observation(
            count, {**metric_attributes(namespace), "gen_ai.tool.name": tool, "arcaeon.status": status}
        )
        for (namespace, tool, status), count in call_counts.ended.copy().items()
    ]


metrics_for = lru_cache(maxsize=32)(Metrics)


def metric_attributes(namespace: str) -> dict[str, str]:
    return {"arcaeon.namespace": namespace}
