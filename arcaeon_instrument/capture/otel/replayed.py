"""Traces that ran elsewhere or earlier, and are given to a processor finished: in any order, or twice."""

import logging
import threading
from functools import cached_property

from opentelemetry.sdk.trace import ReadableSpan

from arcaeon_instrument.capture.otel.sdk_spans import view
from arcaeon_instrument.capture.received.intake import Intake
from arcaeon_instrument.capture.received.otlp import Batch
from arcaeon_instrument.capture.received.sender import Sender
from arcaeon_instrument.errors import ArcaeonError
from arcaeon_instrument.forks import reset_after_fork
from arcaeon_instrument.recording.background import stragglers
from arcaeon_instrument.recording.recorder import Recorder

_SPANS_AT_ONCE = 2000

logger = logging.getLogger("arcaeon_instrument")


class ReplayedSpans:
    """They go the way of `import`, and are recorded at a flush or once no more have come for a while."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._sender = recorder, Sender(recorder.namespace)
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
                self._record(is_all=False)
        stragglers.run(self._release_if_quiet)

    def release(self) -> bool:
        """False if the store refused them. They are then kept for the next try."""
        with self._lock:
            self._is_arriving = False
            return self._record(is_all=True)

    def _release_if_quiet(self) -> None:
        was_arriving, self._is_arriving = self._is_arriving, False
        if was_arriving:
            stragglers.run(self._release_if_quiet)
        else:
            self.release()

    def _record(self, *, is_all: bool) -> bool:
        try:
            if self._batch.spans:
                self._intake.take(
                    arrivals := self._intake.read(self._sender, self._batch.spans), only_keep=True
                )
                self._batch = Batch()
                self._kept.update(arrivals)
            if is_all and self._kept:
                self._intake.finish_traces(self._kept)
                self._kept = set()
        except (ArcaeonError, OSError) as error:
            logger.error("Replayed spans cannot be recorded now: %s", error)
            return False
        return True

    @cached_property
    def _intake(self) -> Intake:
        return Intake(self._recorder)
