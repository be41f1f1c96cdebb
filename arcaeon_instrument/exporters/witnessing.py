"""Publishing checkpoints to witnesses."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from opentelemetry.metrics import MeterProvider
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult

from arcaeon_instrument.errors import ArcaeonError, DamagedLedgerError, InvalidInputError
from arcaeon_instrument.exporters.metrics import metrics_for
from arcaeon_instrument.exporters.periodic import PeriodicExporter, positive
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.proof.witnesses.choosing import Named, witnesses_named
from arcaeon_instrument.proof.witnesses.protocol import Witness
from arcaeon_instrument.proof.witnesses.publishing import publish
from arcaeon_instrument.recording.channel import Channel
from arcaeon_instrument.recording.recorder import Recorder

_TICK_SECONDS = 0.1
_RETRY_SECONDS = 5.0

logger = logging.getLogger("arcaeon_instrument")


@dataclass
class _Standing:
    """Of one namespace with one witness."""

    answered: float = field(default_factory=time.monotonic)
    due: float = 0
    rows_then: int = 0  # how many rows this process had written when the witness last answered
    generation: int = 0
    failure: str | None = None


class WitnessExporter(PeriodicExporter):
    """Publishes each ledger every `every_seconds`, after `every_rows` new rows, and at shutdown."""

    def __init__(
        self,
        recorder: Recorder,
        witness: Named | Iterable[Named],
        *,
        every_seconds: float | None = None,
        every_rows: int | None = None,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        self._every_seconds = positive("witness_every_seconds", every_seconds, 60)
        self._every_rows = positive("witness_every_rows", every_rows, 1000)
        super().__init__(recorder)
        witnesses = witnesses_named(witness)
        if not witnesses:
            raise InvalidInputError("a WitnessExporter needs a witness")
        self._standings: dict[tuple[Channel, Witness], _Standing] = {}
        metrics_for(meter_provider).publishers.add(self)
        self._start(
            [partial(self._work, each) for each in witnesses], min(_TICK_SECONDS, self._every_seconds)
        )

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        """Never waits for a witness. It fails while the last attempt to publish has."""
        failing = any(standing.failure for standing in list(self._standings.values()))
        return SpanExportResult.FAILURE if failing else SpanExportResult.SUCCESS

    def standing(self) -> Iterator[tuple[str, str, int, float]]:
        if self._stopping:
            return
        for (channel, witness), standing in list(self._standings.items()):
            unwitnessed = channel.rows_written - standing.rows_then
            yield channel.namespace, witness.label, unwitnessed, time.monotonic() - standing.answered

    def _work(self, witness: Witness, forced: bool) -> bool:
        is_well = True
        for channel in self.recorder.channels:
            standing = self._standings.setdefault((channel, witness), _Standing())
            fresh = 0 if standing.failure else channel.rows_written - standing.rows_then
            is_first = fresh and not standing.generation
            if forced or is_first or fresh >= self._every_rows or time.monotonic() >= standing.due:
                self._attempt(channel, witness, standing)
            is_well = is_well and not standing.failure
        return is_well

    def _attempt(self, channel: Channel, witness: Witness, standing: _Standing) -> None:
        started, rows = time.monotonic(), channel.rows_written
        try:
            if self.recorder.store.newest(channel.namespace):
                self._publish(channel.checkpoint().name, witness, standing)
        except (ArcaeonError, OSError) as error:
            if str(error) != standing.failure:
                level = logging.WARNING if isinstance(error, OSError) else logging.ERROR
                logger.log(level, "%r was not published to %s: %s", channel.namespace, witness.label, error)
            standing.failure = str(error)
            standing.due = time.monotonic() + min(_RETRY_SECONDS, self._every_seconds)
        else:
            standing.failure, standing.rows_then, standing.answered = None, rows, time.monotonic()
            standing.due = started + self._every_seconds - self._tick_seconds

    def _publish(self, name: LedgerName, witness: Witness, standing: _Standing) -> None:
        publish(self.recorder.store, name, witness)
        for ended in range(standing.generation or max(1, name.generation - 1), name.generation):
            # Its last rows too, if it is still sound. `verify` reports it if not.
            with suppress(DamagedLedgerError, FileNotFoundError, ValueError):
                publish(self.recorder.store, LedgerName(name.namespace, ended), witness)
        standing.generation = name.generation
