"""The exporters' OpenTelemetry metrics. Each has the attribute `arcaeon.namespace`."""

import weakref
from collections.abc import Iterator
from functools import lru_cache
from typing import Protocol

from opentelemetry.metrics import MeterProvider, Observation, get_meter


class Publisher(Protocol):
    def standing(self) -> Iterator[tuple[str, str, int, float]]:
        """For each namespace and witness: the rows that it has not seen, and the seconds of silence."""


class Metrics:
    def __init__(self, provider: MeterProvider | None) -> None:
        meter = get_meter("arcaeon_instrument", meter_provider=provider)
        self.rows = meter.create_counter("arcaeon.rows", "{row}", "New rows that were checked")
        self.breaks = meter.create_counter("arcaeon.breaks", "{ledger}", "Ledgers that were found broken")
        self.gaps = meter.create_counter("arcaeon.gaps", "{call}", "Calls that went unrecorded")
        # A meter keeps only the first callback of a name, so one serves every exporter.
        self.publishers: weakref.WeakSet[Publisher] = weakref.WeakSet()
        meter.create_observable_gauge(
            "arcaeon.unwitnessed_rows",
            [lambda _: self._observe(0)],
            "{row}",
            "Rows that the witness has not seen",
        )
        meter.create_observable_gauge(
            "arcaeon.cosignature_age",
            [lambda _: self._observe(1)],
            "s",
            "Time since the witness last answered",
        )

    def _observe(self, which: int) -> list[Observation]:
        return [
            Observation(values[which], {**about(namespace), "arcaeon.witness": witness})
            for publisher in list(self.publishers)
            for namespace, witness, *values in publisher.standing()
        ]


metrics_for = lru_cache(maxsize=32)(Metrics)


def about(namespace: str) -> dict[str, str]:
    return {"arcaeon.namespace": namespace}
