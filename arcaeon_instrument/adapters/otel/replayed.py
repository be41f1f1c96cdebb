"""Traces that ran elsewhere or earlier, and are given to a processor finished: in any order, or twice."""

import logging
import threading
from collections.abc import Callable

from opentelemetry.sdk.trace import ReadableSpan

from arcaeon_instrument.adapters.otel.sdk_spans import view
from arcaeon_instrument.adapters.received.intake import Intake
from arcaeon_instrument.adapters.received.otlp import Batch
from arcaeon_instrument.adapters.received.sender import Sender
from arcaeon_instrument.errors import ArcaeonError
from arcaeon_instrument.forks import cached_property, reset_after_fork
from arcaeon_instrument.recording.background import stragglers
from arcaeon_instrument.recording.recorder import Recorder

_SPANS_AT_ONCE = 2000

logger = logging.getLogger("arcaeon_instrument")


class ReplayedSpans:
    """They go the way of `import`, and are recorded at a flush or once no more have come for a while."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._sender = recorder, Sender(recorder.namespace)
        recorder.before_flush.append(self._record_all)
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._batch = Batch()
        self._kept: set[str] = set()  # the traces in the inbox
        self._is_arriving = False

    def take(self, span: ReadableSpan) -> None:
        seen = view(span)
        seen.resource = span.resource.attributes
        with self._lock:
            self._batch.add(seen)
            self._is_arriving = True
            if len(self._batch.spans) % _SPANS_AT_ONCE == 0:
                self._quietly(self._keep)
        stragglers.run(self._release_if_quiet)

    def _release_if_quiet(self) -> None:
        was_arriving, self._is_arriving = self._is_arriving, False
        if was_arriving or not (self._quietly(self._record_all) or stragglers.is_finished):
            stragglers.run(self._release_if_quiet)

    def _keep(self) -> None:
        if self._batch.spans:
            arrivals = self._intake.read(self._sender, self._batch.spans)
            self._intake.take(arrivals, only_keep=True)
            self._batch = Batch()
            self._kept.update(arrivals)

    def _record_all(self) -> None:
        """If the store refuses them, they stay for the next try."""
        with self._lock:
            self._is_arriving = False
            self._keep()
            if self._kept:
                self._intake.finish_traces(self._kept)
                self._kept = set()

    @staticmethod
    def _quietly(step: Callable[[], None]) -> bool:
        try:
            step()
        except (ArcaeonError, OSError) as error:
            logger.error("Replayed spans cannot be recorded now: %s", error)
            return False
        return True

    @cached_property
    def _intake(self) -> Intake:
        return Intake(self._recorder)
