"""`WitnessExporter`: when it publishes, and how it behaves when a witness fails."""

import threading
import time
from pathlib import Path

import pytest
from databases import Server
from helpers import eventually, record, reports, respond, rows, run_python, stored_bytes, verdict, web_server
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from readings import reading
from witnesses import LenientWitness

from arcaeon_instrument import (
    HostedWitness,
    LedgerSpanProcessor,
    Recorder,
    WitnessExporter,
    WitnessStore,
    context,
    record_tool,
)
from arcaeon_instrument._internal.cli.main import commands
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.proof.notes import COSIGNER, Signer
from arcaeon_instrument._internal.proof.trust import TrustFile
from arcaeon_instrument._internal.store.opening import open_store

NEVER = 10**6


@pytest.fixture
def pins():
    return WitnessStore("pins.jsonl")


@pytest.fixture
def exporting(recorder):
    """Return a function that starts an exporter, which is shut down after the test."""
    started = []

    def start(*given, **options):
        started.append(WitnessExporter(recorder, *given, **options))
        return started[-1]

    yield start
    for exporter in started:
        exporter.shutdown()


def pinned(pins, name="billing"):
    return (pins.latest(name) or {}).get("rows", 0)


@pytest.fixture
def lenient():
    """A C2SP witness, which trust.txt lists."""
    with LenientWitness() as witness:
        Path("trust.txt").write_text(f"witness a {witness.vkey} {witness.url}\nquorum a\n")
        yield witness


def test_it_publishes_the_rows_of_any_writer_on_its_clock(store, recorder, pins, exporting):
    exporter = exporting(pins, every_seconds=0.02)
    assert exporter.force_flush() and not store.exists()
    record_tool(id, recorder=recorder)(1)
    eventually(lambda: pinned(pins) == 4)
    run_python("import arcaeon_instrument as ai; ai.record_tool(id, recorder=ai.Recorder('billing'))(1)")
    eventually(lambda: pinned(pins) == 6)


def test_an_idle_ledger_causes_no_request_and_no_write(store, recorder, pins, lenient, exporting):
    record_tool(id, recorder=recorder)(1)
    first = exporting([pins, "trust.txt"], every_seconds=0.01)
    assert first.force_flush()
    stored = stored_bytes(store / "ledgers"), pins.path.read_bytes()
    # A second exporter stands for another process or a restart. It asks each witness once.
    second = exporting([pins, "trust.txt"], every_seconds=0.01)
    assert second.force_flush()
    lenient.requests.clear()
    time.sleep(0.1)
    assert all(exporter.force_flush() for exporter in (first, second) * 5)
    assert (stored_bytes(store / "ledgers"), pins.path.read_bytes()) == stored
    assert not lenient.requests


@pytest.mark.extended
def test_on_postgres_too_an_idle_ledger_stays_as_it_is_and_new_rows_are_found(lenient, monkeypatch):
    monkeypatch.setenv("ARCAEON_SIGNING_KEY", "a" * 64)
    monkeypatch.setenv("ARCAEON_SUBJECT_KEY", "b" * 64)
    with Server() as server:
        url = server.new_database()
        record(url)

        def cosigned_records():
            with open_store(url).checkpoints(LedgerName("billing")) as snapshot:
                return b"".join(snapshot.chunks()).count(b'"cosigned"')

        recorders = [Recorder("billing", store=url) for _ in range(3)]
        exporters = [WitnessExporter(each, "trust.txt", every_seconds=0.05) for each in recorders]
        assert all(exporter.force_flush() for exporter in exporters) and cosigned_records() == 1
        lenient.requests.clear()
        assert all(exporter.force_flush() for exporter in exporters) and not lenient.requests
        record(url)
        eventually(lambda: [size for size, _ in lenient.held.values()] == [6])
        for exporter in exporters:
            exporter.shutdown()
        assert verdict(url, trust=TrustFile.read("trust.txt"), require={"witnessed"})


def test_idle_time_does_not_age_the_cosignature(recorder, pins, exporting, monkeypatch):
    reader = InMemoryMetricReader()
    exporter = exporting(pins, meter_provider=MeterProvider([reader], shutdown_on_exit=False))
    record_tool(id, recorder=recorder)(1)
    assert exporter.force_flush()
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 3600)
    assert exporter.force_flush() and reading(reader, "arcaeon.cosignature_age") < 60


def test_a_witness_that_asks_for_a_pause_gets_it_for_every_namespace(recorder, lenient, exporting, caplog):
    lenient.refusal = 429, {"Retry-After": 3600}
    for tenant in range(3):
        with context(namespace=f"tenant-{tenant}"):
            record_tool(id, recorder=recorder)(1)
    exporter = exporting("trust.txt", every_seconds=0.01)
    assert not any(exporter.force_flush() for _ in range(5))
    assert len(lenient.requests) == caplog.text.count("answered 429") == 1


def test_a_second_store_hears_of_the_first_with_its_first_row(store, witness, namespace, caplog):
    record("first", 1, namespace)
    commands.main(["pin", "--store", "first", "--witness", witness.url], standalone_mode=False)
    with Recorder(namespace, store=store) as recorder:
        exporter = WitnessExporter(recorder, witness.url, every_seconds=NEVER)
        record_tool(id, recorder=recorder)(1)
        eventually(lambda: exporter.export([]) is SpanExportResult.FAILURE)
        assert "under another store" in caplog.text and "a namespace of its own" in caplog.text
        assert verdict("first", witnesses=[HostedWitness(witness.url)])
        commands.main(["pin", "--take-over", "--witness", witness.url], standalone_mode=False)
        assert exporter.force_flush()
        exporter.shutdown()


def test_at_exit_it_stops_after_the_exporters_that_may_add_rows(store, pins):
    code = """
        from arcaeon_instrument import Recorder, WitnessExporter, record_tool
        from arcaeon_instrument._internal.exporters.periodic import PeriodicExporter

        class Late(PeriodicExporter):
            def shutdown(self):
                record_tool(id, recorder=recorder)(1)

        recorder = Recorder("billing")
        WitnessExporter(recorder, "pins.jsonl")
        for _ in range(10):
            Late(recorder)._start([], 1)
    """
    run_python(code)
    assert pinned(pins) == len(rows(store)) == 22


def test_it_publishes_after_so_many_rows_and_at_shutdown(store, recorder, pins, exporting):
    exporter = exporting(pins, every_seconds=NEVER, every_rows=10)
    tool = record_tool(id, recorder=recorder)
    tool(1)
    assert exporter.force_flush() and pinned(pins) == 4
    for number in range(5):
        tool(number)
    eventually(lambda: pinned(pins) == 14)
    with context(namespace="tenant"):
        tool(1)
    tool(1)
    exporter.shutdown()
    assert (pinned(pins), pinned(pins, "tenant")) == (16, 4) and not exporter.force_flush()


def test_the_last_rows_of_a_rotated_generation_are_published(store, recorder, pins, exporting):
    exporter = exporting(pins, every_seconds=NEVER)
    record_tool(id, recorder=recorder)(1)
    commands.main(["rotate"], standalone_mode=False)
    assert exporter.force_flush() and verdict(store, witnesses=[pins], require={"witnessed"})


def test_inside_a_batch_span_processor(store, witness, namespace):
    recorder = Recorder(namespace, store=store)
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(LedgerSpanProcessor(recorder))
    provider.add_span_processor(BatchSpanProcessor(WitnessExporter(recorder, witness.url)))
    provider.get_tracer("test").start_span("execute_tool search").end()
    provider.shutdown()
    assert verdict(store, witnesses=[HostedWitness(witness.url)], require={"witnessed"}).rows == 4


def test_instrument_publishes_from_forks_and_at_exit(store, witness, namespace):
    code = """
        import multiprocessing, os, sys, time
        from arcaeon_instrument import HostedWitness, context, instrument, record_tool

        namespace, url = sys.argv[1:]
        instrument(namespace, witness=url)
        tool = record_tool(id)

        def work(number):
            with context(namespace=f"{namespace}-{number}"):
                tool(1)
                time.sleep(0.3)
                tool(2)

        tool(0)
        children = [multiprocessing.get_context("fork").Process(target=work, args=[n]) for n in range(3)]
        for child in children:
            child.start()
        for child in children:
            child.join()
        tool(3)
    """
    run_python(code, namespace, witness.url)
    found = reports(store, witnesses=[HostedWitness(witness.url)], require={"witnessed"})
    assert [(report.verdict.ok, report.findings.calls) for report in found] == [(True, 2)] * 4


def test_a_witness_that_hangs_holds_up_no_call_and_is_caught_up_with_later(
    store, recorder, exporting, monkeypatch
):
    monkeypatch.setattr("arcaeon_instrument._internal.exporters.periodic.SHUTDOWN_SECONDS", 0.05)
    asked = threading.Event()
    released = threading.Event()
    reader = InMemoryMetricReader()
    tool = record_tool(id, recorder=recorder)

    def hang(request):
        asked.set()
        released.wait(30)
        respond(request, b"", 503)

    with web_server(hang) as url:
        exporter = exporting(
            url, every_seconds=0.01, meter_provider=MeterProvider([reader], shutdown_on_exit=False)
        )
        tool(0)
        assert asked.wait(20)
        for number in range(4):
            tool(number)
        recorder.flush()
        assert exporter.export([]) is SpanExportResult.SUCCESS and not exporter.force_flush(10)
        assert reports(store)[0].attestation.signed_through == len(rows(store))
        assert reading(reader, "arcaeon.unwitnessed_rows") == 10
        assert reading(reader, "arcaeon.cosignature_age") > 0
        released.set()
        eventually(lambda: exporter.export([]) is SpanExportResult.FAILURE)
        exporter.shutdown()


def test_it_recovers_when_the_witness_does(store, recorder, exporting, tmp_path):
    (tmp_path / "mount").touch()
    exporter = exporting(tmp_path / "mount" / "pins.jsonl", every_seconds=0.02)
    record_tool(id, recorder=recorder)(1)
    assert not exporter.force_flush()
    (tmp_path / "mount").unlink()
    eventually(lambda: pinned(WitnessStore(tmp_path / "mount" / "pins.jsonl")) == 4)


@pytest.mark.parametrize(
    "options",
    [{"witness": []}, {"witness": 7}, {"witness": "ftp://x"}, {"witness": "a.jsonl", "every_rows": 0}],
)
def test_wrong_settings_are_refused_at_once(recorder, options):
    with pytest.raises(ValueError, match="witness"):
        WitnessExporter(recorder, **options)


def test_a_witness_that_hangs_starves_no_other(store, witness, namespace, pins, monkeypatch):
    monkeypatch.setattr("arcaeon_instrument._internal.proof.witnesses.clients._GRACE_SECONDS", 0)
    recorder = Recorder(namespace, store=store)
    released = threading.Event()

    def hang(request):
        released.wait(30)
        respond(request, b"", 503)

    record(store, 1, namespace)
    commands.main(["pin", "--witness", witness.url], standalone_mode=False)
    with web_server(hang) as hung:
        stranger = Signer("hung", COSIGNER, bytes(32)).key
        members = f"witness a {stranger} {hung}\nwitness b {witness.vkey} {witness.url}\n"
        Path("trust.txt").write_text(f"{members}group g any a b\nquorum g\n")
        record_tool(id, recorder=recorder)(1)
        exporter = WitnessExporter(recorder, [HostedWitness(hung, timeout=60), "trust.txt", pins])
        trust = TrustFile.read("trust.txt")
        eventually(
            lambda: (
                pinned(pins, namespace) == reports(store, trust=trust)[0].attestation.witnessed_through == 6
            ),
            8,
        )
        released.set()
        exporter.shutdown()
