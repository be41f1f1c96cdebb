"""Recording the whole process with one call."""

import os
import threading
from collections.abc import Iterable
from contextlib import suppress

from arcaeon_instrument.capture.langchain.handler import LedgerCallbackHandler
from arcaeon_instrument.capture.langchain.hook import everywhere
from arcaeon_instrument.capture.otel.processor import LedgerSpanProcessor
from arcaeon_instrument.capture.otel.provider import global_processor
from arcaeon_instrument.errors import LedgerWriteError
from arcaeon_instrument.recording.default import default_namespace, install_default
from arcaeon_instrument.recording.masking.rules import Rule
from arcaeon_instrument.recording.options import Durability, OnFailure
from arcaeon_instrument.recording.recorder import Recorder

_switching = threading.RLock()


def instrument(
    namespace: str | None = None,
    *,
    store: str | os.PathLike[str] | None = None,
    principal: str | None = None,
    capability_version: str | None = None,
    time_source: str | None = None,
    durability: Durability | None = None,
    on_failure: OnFailure | None = None,
    content: bool | None = None,
    redact: Rule | Iterable[Rule] | None = None,
) -> Recorder:
    """Record every LangChain tool call, `execute_tool` span and `@record_tool` call in this process.

    The options are `Recorder`'s. Calling it again replaces the recorder; no call is recorded twice.
    """
    recorder = Recorder(
        default_namespace() if namespace is None else namespace,
        store=store,
        principal=principal,
        capability_version=capability_version,
        time_source=time_source,
        durability=durability,
        on_failure=on_failure,
        content=content,
        redact=redact,
    )
    _switch_to(recorder)
    return recorder


def uninstrument() -> None:
    """Undo `instrument()`. Calls that are under way still get their end rows."""
    _switch_to(None)


def _switch_to(recorder: Recorder | None) -> None:
    with _switching:
        previous = install_default(recorder)
        everywhere.handler = LedgerCallbackHandler(recorder) if recorder else None
        global_processor.use(LedgerSpanProcessor(recorder) if recorder else None)
    if previous:
        with suppress(LedgerWriteError):  # it has said so, and keeps trying
            previous.close()
