"""The two entry points that `opentelemetry-instrument` loads. Their options come from the environment."""

import sys
from collections.abc import Sequence

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from arcaeon_instrument._internal.adapters.otel.exporter import LedgerSpanExporter
from arcaeon_instrument._internal.install import instrument, uninstrument
from arcaeon_instrument._internal.recording.recorder import Recorder, installed_recorder
from arcaeon_instrument.errors import ArcaeonError


def _instrumented() -> Recorder:
    """Return the process's recorder, after calling `instrument()` if nothing has done so yet."""
    try:
        return installed_recorder() or instrument()
    except ArcaeonError as error:
        # The launcher would swallow an exception, and start the agent unrecorded.
        sys.stderr.write(f"arcaeon-instrument: the agent was not started: {error}\n")
        raise SystemExit(1) from None


class Instrumentor:
    """The launcher runs this for every program, whichever exporters are named."""

    def instrument(self, **_: object) -> None:
        _instrumented()

    def uninstrument(self, **_: object) -> None:
        uninstrument()


class Exporter(SpanExporter):
    """This is `OTEL_TRACES_EXPORTER=arcaeon`. An exporter alone loses calls, so it also instruments."""

    def __init__(self, **_: object) -> None:
        self._exporter = LedgerSpanExporter(_instrumented())

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        if installed_recorder() is not self._exporter.recorder:
            return SpanExportResult.SUCCESS  # The program has since chosen another recorder, or none.
        return self._exporter.export(spans)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._exporter.force_flush(timeout_millis)

    def shutdown(self) -> None:
        self._exporter.shutdown()
