"""The exporters that `instrument()`, the proxy and the receiver run, and the one of them that seals days."""

import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from opentelemetry.sdk.trace.export import SpanExporter

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.exporters.periodic import PeriodicExporter, positive
from arcaeon_instrument._internal.exporters.verification import Break, VerificationExporter
from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.proof.anchors import Anchors
from arcaeon_instrument._internal.recording.options import from_environment
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument.errors import ArcaeonError

if TYPE_CHECKING:
    from arcaeon_instrument._internal.proof.witnesses.publishing import Named

_UPKEEP_SECONDS = 3600


def start_exporters(
    recorder: Recorder,
    witness: "Named | Iterable[Named] | None" = None,
    on_break: Callable[[Break], object] | None = None,
    calendars: str | Iterable[str] | None = None,
    tsa: str | None = None,
) -> list[SpanExporter]:
    """Start the exporters, and return them in the order in which to shut them down.

    Publishing comes last, because the other two may add rows when they stop.
    """
    if witness is None:
        witness = (from_environment("witness") or "").split()
    witnesses = []
    if witness != []:
        with forks.postponed():  # A program without a witness is spared these imports.
            from arcaeon_instrument._internal.exporters.witnessing import WitnessExporter
            from arcaeon_instrument._internal.proof.witnesses.publishing import witnesses_named

        witnesses = witnesses_named(witness)
    exporters: list[SpanExporter] = [
        VerificationExporter(recorder, on_break=on_break),
        SealExporter(recorder, calendars=calendars, tsa=tsa),
    ]
    if witnesses:
        exporters.append(WitnessExporter(recorder, witnesses))
    return exporters


class SealExporter(PeriodicExporter):
    """Seals finished days, and finishes erasures. Each hour it writes off killed runs and retries anchors."""

    def __init__(
        self,
        recorder: Recorder,
        *,
        calendars: str | Iterable[str] | None = None,
        tsa: str | None = None,
        every_seconds: float | None = None,
    ) -> None:
        super().__init__(recorder)
        named = (from_environment("calendars") or "") if calendars is None else calendars
        self._anchors = Anchors(
            named.split() if isinstance(named, str) else named, tsa or from_environment("tsa")
        )
        self._upkeep_due = time.monotonic() + _UPKEEP_SECONDS
        self._has_ledgers = False
        self._done_for = ""  # On this date, nothing is left to seal.
        self._start([self._work], positive("seal_every_seconds", every_seconds, 60))

    def _work(self, forced: bool) -> bool:
        store = self.recorder.store
        if not (store.makes_keys or store.signing_seed()):
            return True  # Sealing is left to a host that has the key.
        try:
            self._has_ledgers = self._has_ledgers or bool(store.ledgers())
            if not self._has_ledgers:
                return True
            with forks.postponed():  # These imports are late so that `instrument()` does not wait for them.
                from arcaeon_instrument._internal.proof.sealing import first_open_day, seal
                from arcaeon_instrument._internal.retention.erase import finish_erasures

            finish_erasures(store)
            today = clock.now()[:10]
            is_upkeep = (forced and not self._stopping) or time.monotonic() >= self._upkeep_due
            if self._done_for == today and not is_upkeep:
                return not self._failures
            first = first_open_day(store)
            if first is None:
                return not self._failures
            # An open day after today means that some clock was wrong, and `seal` has work to do then too.
            if is_upkeep or first != today:
                self._upkeep_due = time.monotonic() + _UPKEEP_SECONDS
                seal(store)
                self._note_failures(f"Sealing {store.location}", self._anchors.bring_up_to_date(store)[1])
            self._done_for = today
        except (ArcaeonError, OSError) as error:
            self._note_failures(f"Sealing {store.location}", [str(error)])
        return not self._failures
