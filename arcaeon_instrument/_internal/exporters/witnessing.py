"""Publishing a recorder's ledgers to witnesses while it runs.

`WitnessExporter` has one `_Publisher`, on its own thread, for each witness. A publisher sends a ledger only
when it has changed, so an idle ledger causes no request and no write. It learns of this process's rows from
a counter in memory, and of other processes' rows by polling the sizes of all the ledgers in one call.
"""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from opentelemetry.metrics import MeterProvider
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult

from arcaeon_instrument._internal.exporters.periodic import (
    PeriodicExporter,
    WitnessLag,
    metrics_for,
    positive,
)
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.proof.http import Unavailable
from arcaeon_instrument._internal.proof.witnesses import Witness
from arcaeon_instrument._internal.proof.witnesses.publishing import Named, publish, witnesses_named
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.recording.writer import RetryingWriter
from arcaeon_instrument.errors import ArcaeonError, DamagedLedgerError, InvalidInputError

_TICK_SECONDS = 0.1
_RETRY_SECONDS = 5.0

# These are shares of `every_seconds`. A new row waits for at most the rest after the last publishing, and
# then for the next poll. That leaves some time for the publishing itself.
_POLL_SHARE = 1 / 6
_REST_SHARE = 3 / 4

logger = logging.getLogger("arcaeon_instrument")


class WitnessExporter(PeriodicExporter):
    """Publishes a ledger's new rows within `every_seconds`, after `every_rows` of them, and at shutdown."""

    _stops_last = True

    def __init__(
        self,
        recorder: Recorder,
        witness: Named | Iterable[Named],
        *,
        every_seconds: float | None = None,
        every_rows: int | None = None,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        seconds = positive("witness_every_seconds", every_seconds, 60)
        rows = positive("witness_every_rows", every_rows, 1000)
        super().__init__(recorder)
        self._publishers = [_Publisher(recorder, each, seconds, rows) for each in witnesses_named(witness)]
        if not self._publishers:
            raise InvalidInputError("a WitnessExporter needs a witness")
        metrics_for(meter_provider).publishers.add(self)
        self._start([each.do_round for each in self._publishers], min(_TICK_SECONDS, seconds * _POLL_SHARE))

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        """Report failure if the last attempt to publish failed. This never waits for a witness."""
        if any(publisher.failures for publisher in self._publishers):
            return SpanExportResult.FAILURE
        return SpanExportResult.SUCCESS

    def lags(self) -> Iterator[WitnessLag]:
        """Yield the values of the gauges."""
        if not self._stopping:
            for publisher in self._publishers:
                yield from publisher.lags()


@dataclass
class _Progress:
    """How far one namespace has been published to one witness. The times are monotonic."""

    published: tuple[LedgerName, int] | None = None  # The witness has seen this many bytes of this ledger.
    own_rows: int = 0  # This process had written this many rows by then.
    up_to_date_at: float = field(default_factory=time.monotonic)
    attempted_at: float = 0
    rests_until: float = 0


class _Publisher:
    """Decides which of a recorder's namespaces are due for one witness, and publishes them."""

    def __init__(self, recorder: Recorder, witness: Witness, every_seconds: float, every_rows: float) -> None:
        self._recorder = recorder
        self._witness = witness
        self._every_seconds = every_seconds
        self._every_rows = every_rows
        self._retry_seconds = min(_RETRY_SECONDS, every_seconds)
        self._progress: dict[str, _Progress] = {}
        self._own_rows = 0
        self._next_poll = 0.0
        # These are the last errors, by namespace. The key None stands for the whole witness or store.
        self.failures: dict[str | None, str] = {}

    def lags(self) -> Iterator[WitnessLag]:
        for writer in self._recorder.internal.writers:
            if progress := self._progress.get(writer.namespace):
                rows = writer.rows_written - progress.own_rows
                seconds = time.monotonic() - progress.up_to_date_at
                yield WitnessLag(writer.namespace, self._witness.label, rows, seconds)

    def do_round(self, forced: bool) -> bool:
        """Publish what is due, or with `forced` all that has changed. Return whether all is well."""
        writers = self._recorder.internal.writers
        own_rows = sum([writer.rows_written for writer in writers])
        polls = forced or time.monotonic() >= self._next_poll
        if not polls and (own_rows == self._own_rows or None in self.failures):
            return not self.failures
        self._own_rows = own_rows
        for writer in writers:
            if writer.namespace not in self._progress:
                self._progress[writer.namespace] = _Progress()
        try:
            due = {writer for writer in writers if self._has_enough_rows(writer)}
            if polls:
                self._next_poll = time.monotonic() + self._every_seconds * _POLL_SHARE
                due.update(self._poll(writers, forced))
            # The longest wait comes first, so that a namespace that always fails starves no other.
            for writer in sorted(due, key=lambda each: self._progress[each.namespace].attempted_at):
                self._attempt(writer)
        except (ArcaeonError, OSError) as error:
            self._note_failure(None, error)
            self._next_poll = time.monotonic() + self._retry_seconds
        else:
            self.failures.pop(None, None)
        return not self.failures

    def _has_enough_rows(self, writer: RetryingWriter) -> bool:
        """Return whether this process has written a namespace's first row, or `every_rows` new ones."""
        progress = self._progress[writer.namespace]
        needed = self._every_rows if progress.published else 1
        return writer.rows_written - progress.own_rows >= needed and writer.namespace not in self.failures

    def _poll(self, writers: list[RetryingWriter], forced: bool) -> Iterator[RetryingWriter]:
        """Yield the namespaces that any process has changed, and that have rested long enough."""
        now = time.monotonic()
        sizes = self._recorder.store.newest_sizes([writer.namespace for writer in writers])
        current = {name.namespace: (name, size) for name, size in sizes.items()}
        for writer in writers:
            progress = self._progress[writer.namespace]
            is_unchanged = current.get(writer.namespace) == progress.published
            if is_unchanged and writer.namespace not in self.failures:
                progress.up_to_date_at = now
            elif forced or now >= progress.rests_until:
                yield writer

    def _attempt(self, writer: RetryingWriter) -> None:
        """Sign and publish one namespace. Raises `Unavailable` if the witness can take no other either."""
        progress = self._progress[writer.namespace]
        started = progress.attempted_at = time.monotonic()
        own_rows = writer.rows_written
        rest = self._every_seconds * _REST_SHARE
        try:
            progress.published = self._publish(writer, progress)
        except Unavailable:
            progress.rests_until = 0
            raise
        except (ArcaeonError, OSError) as error:
            self._note_failure(writer.namespace, error)
            if not isinstance(error, ValueError):  # A refusal lasts until a person acts, so it can wait.
                rest = self._retry_seconds
                self._next_poll = min(self._next_poll, started + rest)
        else:
            self.failures.pop(writer.namespace, None)
            progress.own_rows = own_rows
            progress.up_to_date_at = started
        progress.rests_until = started + rest

    def _publish(self, writer: RetryingWriter, progress: _Progress) -> tuple[LedgerName, int] | None:
        """Return the ledger and the length that were published, or None if there is no ledger."""
        store = self._recorder.store
        if not store.newest(writer.namespace):
            return None
        signed = writer.checkpoint()
        publish(store, signed.name, self._witness)
        # A generation that has ended since the last time may have rows that the witness has not seen.
        newest = signed.name.generation
        first = progress.published[0].generation if progress.published else max(1, newest - 1)
        for generation in range(first, newest):
            # An ended generation cannot be repaired, and `verify` reports its damage.
            with suppress(DamagedLedgerError, FileNotFoundError, ValueError):
                publish(store, LedgerName(writer.namespace, generation), self._witness)
        return signed.name, signed.length

    def _note_failure(self, namespace: str | None, error: Exception) -> None:
        """Remember an error, and log it unless it is the same as last time."""
        if self.failures.get(namespace) != str(error):
            level = logging.WARNING if isinstance(error, OSError) else logging.ERROR
            what = "New rows were" if namespace is None else f"{namespace!r} was"
            logger.log(level, "%s not published to %s: %s", what, self._witness.label, error)
        self.failures[namespace] = str(error)
