"""`instrument()`, which connects one recorder to every adapter and exporter in the process."""

import logging
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter

from arcaeon_instrument._internal.adapters.attaching import attach_adapters
from arcaeon_instrument._internal.adapters.otel.processor import LedgerSpanProcessor
from arcaeon_instrument._internal.adapters.otel.provider import global_processor
from arcaeon_instrument._internal.exporters.standard import start_exporters
from arcaeon_instrument._internal.exporters.verification import Break
from arcaeon_instrument._internal.masking import Rule
from arcaeon_instrument._internal.recording import workers
from arcaeon_instrument._internal.recording.background import may_block
from arcaeon_instrument._internal.recording.options import (
    Durability,
    OnFailure,
    PriceTable,
    default_namespace,
)
from arcaeon_instrument._internal.recording.recorder import (
    Recorder,
    install_default,
    installed_recorder,
    portable,
)
from arcaeon_instrument.errors import ArcaeonError, LedgerWriteError

logger = logging.getLogger("arcaeon_instrument")

if TYPE_CHECKING:
    from arcaeon_instrument._internal.proof.witnesses.publishing import Named

_switching = threading.RLock()
_exporters: list[SpanExporter] = []


@may_block
def instrument(
    namespace: str | None = None,
    *,
    witness: "Named | Iterable[Named] | None" = None,
    on_break: Callable[[Break], object] | None = None,
    store: str | os.PathLike[str] | None = None,
    principal: str | None = None,
    capability_version: str | None = None,
    agent_version: str | None = None,
    time_source: str | None = None,
    durability: Durability | None = None,
    on_failure: OnFailure | None = None,
    content: bool | None = None,
    redact: Rule | Iterable[Rule] | None = None,
    prices: PriceTable | None = None,
    policy: str | os.PathLike[str] | None = None,
    require: str | Iterable[str] | None = None,
    calendars: str | Iterable[str] | None = None,
    tsa: str | None = None,
    tracer_provider: TracerProvider | None = None,
) -> Recorder:
    """Record every tool call in this process: those of agent frameworks, tool spans and `@record_tool`.

    It also verifies the ledgers as it goes, publishes them to `witness`, and seals each day, anchored
    at `calendars` and `tsa`. It watches `tracer_provider` as well as the global one. The other options
    are `Recorder`'s. Calling it again replaces the recorder; no call is recorded twice.
    """
    recorder = Recorder(
        default_namespace() if namespace is None else namespace,
        store=store,
        principal=principal,
        capability_version=capability_version,
        agent_version=agent_version,
        time_source=time_source,
        durability=durability,
        on_failure=on_failure,
        content=content,
        redact=redact,
        prices=prices,
        policy=policy,
        require=require,
    )
    _report_if_unwritable(recorder)
    switch_to(recorder, start_exporters(recorder, witness, on_break, calendars, tsa), tracer_provider)
    return recorder


def _report_if_unwritable(recorder: Recorder) -> None:
    """Log an error if the store would refuse a call. This does not raise, because the store may recover."""
    store = recorder.store
    try:
        store.check_writable(recorder.namespace, try_a_write=False)
    except (ArcaeonError, OSError) as error:
        effect = "tools are refused" if recorder.internal.fails_closed else "tools run unrecorded"
        logger.error(
            "Calls cannot be recorded in %s: %s. Until that is fixed, %s. Run `arcaeon-instrument doctor`.",
            store.location,
            error,
            effect,
        )
    except Exception:  # Some hosts raise an error of their own at any input or output in an event loop.
        logger.debug("The store could not be checked", exc_info=True)


def uninstrument() -> None:
    """Undo `instrument()`. Calls that are under way still get their end rows."""
    switch_to(None, [])


class _SetUpInChild:
    """Pickled for a spawned worker, this has it record as its parent does. The parent runs the exporters."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __reduce__(self) -> tuple[object, ...]:
        return _instrument_child, (portable(self._recorder),)


def _instrument_child(make_recorder: Callable[[], Recorder]) -> None:
    if installed_recorder() is None:  # The worker may have called `instrument()` as it imported the program.
        switch_to(make_recorder(), [])


def switch_to(recorder: Recorder | None, exporters: list[SpanExporter], provider: object = None) -> None:
    """Connect `recorder` to every adapter, and stop the recorder and the exporters that it replaces."""
    with _switching:
        previous = install_default(recorder)
        stopping = _exporters[:]
        _exporters[:] = exporters
        workers.set_up_for_children = _SetUpInChild(recorder) if recorder else None
        attach_adapters(recorder)
        global_processor.use(LedgerSpanProcessor(recorder) if recorder else None, provider)
    for exporter in stopping:
        exporter.shutdown()
    if previous:
        with suppress(LedgerWriteError):  # The recorder has logged the failure, and keeps trying.
            previous.close()
