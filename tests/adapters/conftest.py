import pytest

from arcaeon_instrument import instrument
from arcaeon_instrument.adapters import live_spans, tallies
from arcaeon_instrument.adapters.claims import claims
from arcaeon_instrument.adapters.langchain import chains, running
from arcaeon_instrument.adapters.otel.live import nodes
from arcaeon_instrument.recording.execution import by_span


@pytest.fixture
def instrumented(store):
    return instrument("billing", store=store)


@pytest.fixture(autouse=True)
def nothing_is_left_behind(monkeypatch):
    monkeypatch.setattr(claims, "decorated", set())  # or another test's function could share a span's name
    yield
    tables = (chains.chains, running._running, by_span, tallies._expecting, live_spans.live_spans, nodes)
    left = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    assert left == [{}] * len(tables)
