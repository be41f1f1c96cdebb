"""Records every tool call of an AI agent in a tamper-evident ledger.

Each name is imported on first use, so that verifying a ledger loads no framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from arcaeon_instrument._internal.adapters.decorator import record_tool as record_tool
    from arcaeon_instrument._internal.adapters.langchain.handler import (
        LedgerCallbackHandler as LedgerCallbackHandler,
    )
    from arcaeon_instrument._internal.adapters.otel.exporter import LedgerSpanExporter as LedgerSpanExporter
    from arcaeon_instrument._internal.adapters.otel.processor import (
        LedgerSpanProcessor as LedgerSpanProcessor,
    )
    from arcaeon_instrument._internal.exporters.archiving import ArchiveExporter as ArchiveExporter
    from arcaeon_instrument._internal.exporters.feed import FeedExporter as FeedExporter
    from arcaeon_instrument._internal.exporters.standard import SealExporter as SealExporter
    from arcaeon_instrument._internal.exporters.verification import Break as Break
    from arcaeon_instrument._internal.exporters.verification import (
        VerificationExporter as VerificationExporter,
    )
    from arcaeon_instrument._internal.exporters.witnessing import WitnessExporter as WitnessExporter
    from arcaeon_instrument._internal.install import instrument as instrument
    from arcaeon_instrument._internal.install import uninstrument as uninstrument
    from arcaeon_instrument._internal.ledger.canonical import (
        SUPPORTED_RECIPE_VERSIONS as SUPPORTED_RECIPE_VERSIONS,
    )
    from arcaeon_instrument._internal.ledger.canonical import digest_bytes as digest_bytes
    from arcaeon_instrument._internal.ledger.canonical import digest_json as digest_json
    from arcaeon_instrument._internal.ledger.chain import Head as Head
    from arcaeon_instrument._internal.ledger.chain import VerifyResult as VerifyResult
    from arcaeon_instrument._internal.ledger.entries import authority as authority
    from arcaeon_instrument._internal.proof.witnesses.clients import HostedWitness as HostedWitness
    from arcaeon_instrument._internal.proof.witnesses.clients import WitnessQuorum as WitnessQuorum
    from arcaeon_instrument._internal.proof.witnesses.pins import WitnessStore as WitnessStore
    from arcaeon_instrument._internal.proof.witnesses.pins import WitnessVerdict as WitnessVerdict
    from arcaeon_instrument._internal.proof.witnesses.pins import publish_head as publish_head
    from arcaeon_instrument._internal.proof.witnesses.pins import (
        verify_against_witness as verify_against_witness,
    )
    from arcaeon_instrument._internal.recording.artefacts import bind_artefact as bind_artefact
    from arcaeon_instrument._internal.recording.artefacts import verify_artefact as verify_artefact
    from arcaeon_instrument._internal.recording.call import Call as Call
    from arcaeon_instrument._internal.recording.call import RunHandle as RunHandle
    from arcaeon_instrument._internal.recording.call import attach as attach
    from arcaeon_instrument._internal.recording.context import ContextMiddleware as ContextMiddleware
    from arcaeon_instrument._internal.recording.context import context as context
    from arcaeon_instrument._internal.recording.events import Outcome as Outcome
    from arcaeon_instrument._internal.recording.events import declare_framework as declare_framework
    from arcaeon_instrument._internal.recording.notes import PausedCall as PausedCall
    from arcaeon_instrument._internal.recording.recorder import Recorder as Recorder
    from arcaeon_instrument._internal.search.finder import find_calls as find_calls
    from arcaeon_instrument._internal.search.finder import find_runs as find_runs
    from arcaeon_instrument._internal.search.records import RecordedCall as RecordedCall
    from arcaeon_instrument._internal.search.records import RecordedRun as RecordedRun
    from arcaeon_instrument._internal.store.ledger_file import Ledger as Ledger
    from arcaeon_instrument._internal.store.ledger_file import declare_break as declare_break
    from arcaeon_instrument._internal.store.ledger_file import verify_file as verify_file
    from arcaeon_instrument._internal.verifying import StoreVerdict as StoreVerdict
    from arcaeon_instrument._internal.verifying import verify_store as verify_store
    from arcaeon_instrument.errors import ArcaeonError as ArcaeonError
    from arcaeon_instrument.errors import BucketError as BucketError
    from arcaeon_instrument.errors import DamagedLedgerError as DamagedLedgerError
    from arcaeon_instrument.errors import DeniedError as DeniedError
    from arcaeon_instrument.errors import FetchError as FetchError
    from arcaeon_instrument.errors import InvalidInputError as InvalidInputError
    from arcaeon_instrument.errors import LedgerWriteError as LedgerWriteError
    from arcaeon_instrument.errors import RecordingError as RecordingError
    from arcaeon_instrument.errors import StoreUnavailableError as StoreUnavailableError
    from arcaeon_instrument.errors import UnverifiedLedgerError as UnverifiedLedgerError
    from arcaeon_instrument.errors import WitnessError as WitnessError
    from arcaeon_instrument.errors import WitnessRefusedError as WitnessRefusedError

_EXPORTS = {
    "_internal.search.finder": ("find_calls", "find_runs"),
    "_internal.search.records": ("RecordedCall", "RecordedRun"),
    "_internal.adapters.decorator": ("record_tool",),
    "_internal.adapters.langchain.handler": ("LedgerCallbackHandler",),
    "_internal.adapters.otel.exporter": ("LedgerSpanExporter",),
    "_internal.adapters.otel.processor": ("LedgerSpanProcessor",),
    "errors": (
        "ArcaeonError",
        "BucketError",
        "DamagedLedgerError",
        "DeniedError",
        "FetchError",
        "InvalidInputError",
        "LedgerWriteError",
        "RecordingError",
        "StoreUnavailableError",
        "UnverifiedLedgerError",
        "WitnessError",
        "WitnessRefusedError",
    ),
    "_internal.exporters.archiving": ("ArchiveExporter",),
    "_internal.exporters.feed": ("FeedExporter",),
    "_internal.exporters.standard": ("SealExporter",),
    "_internal.exporters.verification": ("Break", "VerificationExporter"),
    "_internal.exporters.witnessing": ("WitnessExporter",),
    "_internal.proof.witnesses.pins": (
        "WitnessVerdict",
        "publish_head",
        "verify_against_witness",
        "WitnessStore",
    ),
    "_internal.proof.witnesses.clients": ("HostedWitness", "WitnessQuorum"),
    "_internal.install": ("instrument", "uninstrument"),
    "_internal.ledger.entries": ("authority",),
    "_internal.ledger.canonical": ("SUPPORTED_RECIPE_VERSIONS", "digest_bytes", "digest_json"),
    "_internal.ledger.chain": ("Head", "VerifyResult"),
    "_internal.recording.artefacts": ("bind_artefact", "verify_artefact"),
    "_internal.recording.call": ("Call", "RunHandle", "attach"),
    "_internal.recording.events": ("Outcome", "declare_framework"),
    "_internal.recording.notes": ("PausedCall",),
    "_internal.recording.recorder": ("Recorder",),
    "_internal.recording.context": ("ContextMiddleware", "context"),
    "_internal.store.ledger_file": ("Ledger", "declare_break", "verify_file"),
    "_internal.verifying": ("StoreVerdict", "verify_store"),
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        return value

    def __dir__():
        return __all__
