"""`VerificationExporter`: checking new rows at once, and old rows on a budget."""

import pytest
import tampering
from helpers import Disk, alter_envelope, checkpoints_of, eventually, ledger_of, record, reports
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from readings import reading

from arcaeon_instrument import Recorder, VerificationExporter, context, instrument, record_tool
from arcaeon_instrument._internal.cli.main import commands

NEVER = 10**6


@pytest.fixture
def breaks():
    return []


@pytest.fixture
def reader():
    return InMemoryMetricReader()


@pytest.fixture
def watching(breaks, reader):
    """Return a function that starts an exporter, which is shut down after the test."""
    started = []
    provider = MeterProvider([reader], shutdown_on_exit=False)

    def watch(recorder, **options):
        options = {"every_seconds": NEVER, "on_break": breaks.append, "meter_provider": provider, **options}
        started.append(VerificationExporter(recorder, **options))
        return started[-1]

    yield watch
    for exporter in started:
        exporter.shutdown()


DAMAGE = {
    "chain mismatch": lambda store: tampering.rewrite(
        ledger_of(store), lambda lines: lines[:-1] + tampering.edited(lines[-1:])
    ),
    "truncated": lambda store: tampering.rewrite(ledger_of(store), lambda lines: lines[:1]),
    "missing": lambda store: ledger_of(store).unlink(),
    "altered": lambda store: alter_envelope(store, b"22222", b"33333"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_new_rows_are_checked_on_export(store, recorder, watching, breaks, reader, damage, caplog):
    exporter = watching(recorder)
    tool = record_tool(lambda n: n, recorder=recorder)
    tool(1)
    assert exporter.export([]) is SpanExportResult.SUCCESS and reading(reader, "arcaeon.rows") == 3
    tool(22222)
    DAMAGE[damage](store)
    assert exporter.export([]) is exporter.export([]) is SpanExportResult.FAILURE
    ((ledger, reason),) = breaks
    assert ledger == "billing" and damage in reason and reason in caplog.text
    tool(3)
    recorder.flush()
    assert not checkpoints_of(store).read_bytes() and reports(store)[1].findings.calls == 1
    assert reading(reader, "arcaeon.breaks") == 1


@pytest.mark.parametrize("remint", [False, True])
def test_old_rows_are_rechecked_on_a_budget_and_nothing_more_is_signed(
    store, recorder, watching, breaks, remint
):
    record(store, 900)
    exporter = watching(recorder, budget_bytes=200_000)
    assert exporter.force_flush()

    def change(lines):
        lines = lines[:1400] + tampering.edited(lines[1400:])
        return tampering.reminted(lines) if remint else lines

    tampering.rewrite(ledger_of(store), change)
    signed = checkpoints_of(store).read_bytes()
    rounds = [exporter.force_flush() for _ in range(8)]
    assert rounds[:2] == [True] * 2 and not rounds[-1] and len(breaks) == 1
    record_tool(id, recorder=recorder)(1)
    recorder.flush()
    assert checkpoints_of(store).read_bytes() == signed
    assert [report.verdict.ok for report in reports(store)] == [False, True]


def test_idle_ledgers_are_not_opened_but_a_change_by_another_writer_is_checked(
    store, recorder, watching, reader, monkeypatch
):
    exporter = watching(recorder)
    record_tool(id, recorder=recorder)(1)
    recorder.flush()
    exporter.export([])
    with monkeypatch.context() as patch:
        patch.setattr(type(recorder.store), "snapshot", lambda *_: pytest.fail("a ledger was opened"))
        assert exporter.export([]) is SpanExportResult.SUCCESS
    record(store)
    assert exporter.export([]) is SpanExportResult.SUCCESS and reading(reader, "arcaeon.rows") == 6


def test_the_recheck_reaches_a_tenant_that_came_later(store, recorder, watching, breaks):
    exporter = watching(recorder)
    tool = record_tool(id, recorder=recorder)
    tool(1)
    assert exporter.force_flush()
    with context(namespace="later"):
        tool(2)
    recorder.flush()
    assert exporter.force_flush()
    tampering.rewrite(ledger_of(store, "later"), tampering.edited)
    assert not exporter.force_flush() and [found.ledger for found in breaks] == ["later"]


def test_rotating_and_retiring_are_no_breaks_and_gaps_are_counted(
    store, watching, breaks, reader, monkeypatch
):
    with Recorder("billing", store=store, on_failure="continue") as recorder:
        exporter = watching(recorder)
        tool = record_tool(id, recorder=recorder)
        tool(1)
        disk = Disk(monkeypatch)
        disk.full = True
        tool(2)
        disk.full = False
        recorder.flush()
        for command in (["rotate"], ["retire", "billing", "--through", "1"], ["rotate"]):
            assert exporter.force_flush()
            commands.main(command, standalone_mode=False)
        assert exporter.force_flush() and not breaks and reading(reader, "arcaeon.gaps") == 1


def test_inside_a_batch_span_processor(store, recorder, watching, breaks):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(watching(recorder)))
    with provider.get_tracer("test").start_as_current_span("request"):
        record_tool(id, recorder=recorder)(1)
        tampering.rewrite(ledger_of(store), tampering.edited)
    provider.force_flush()
    assert [found.reason for found in breaks] == ["line 3: chain mismatch"]
    provider.shutdown()


def test_instrument_checks_on_its_own_clock_and_outlives_a_callback_that_raises(store, monkeypatch, breaks):
    monkeypatch.setenv("ARCAEON_VERIFY_EVERY_SECONDS", "0.01")

    def note_and_raise(found):
        breaks.append(found.ledger)
        raise RuntimeError("the callback failed")

    instrument("billing", store=store, on_break=note_and_raise)
    for count, name in enumerate(("billing", "billing@2"), 1):
        record_tool(id)(1)
        with ledger_of(store, name).open("r+b") as file:
            file.seek(file.read().index(b'"ok"'))
            file.write(b'"no"')
        eventually(lambda count=count: len(breaks) == count)
    assert breaks == ["billing", "billing@2"]
