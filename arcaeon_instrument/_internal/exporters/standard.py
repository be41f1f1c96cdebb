"""The set of exporters that `instrument()`, the proxy and the receiver run beside their recorder."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from opentelemetry.sdk.trace.export import SpanExporter

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.exporters.sealing import SealExporter
from arcaeon_instrument._internal.exporters.verification import Break, VerificationExporter
from arcaeon_instrument._internal.recording.options import from_environment
from arcaeon_instrument._internal.recording.recorder import Recorder

if TYPE_CHECKING:
    from arcaeon_instrument._internal.proof.witnesses.publishing import Named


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
