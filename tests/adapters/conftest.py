import pytest

from arcaeon_instrument import instrument
from arcaeon_instrument._internal.adapters.langchain import graphs, tools
from arcaeon_instrument._internal.adapters.otel.processor import open_nodes
from arcaeon_instrument._internal.recording import dedup
from arcaeon_instrument._internal.recording.execution import by_span


@pytest.fixture
def instrumented(store):
    return instrument("billing", store=store)


@pytest.fixture(autouse=True)
def nothing_is_left_behind(monkeypatch):
    """Fail a test after which an adapter still remembers a call, a chain or a span as running."""
    # A function that another test decorated could otherwise share its name with a span of this one.
    monkeypatch.setattr(dedup.span_matcher, "decorated", {})
    yield
    tables = [
        graphs.chains,
        graphs._nodes_with_requests,
        tools._running,
        by_span,
        dedup.live_spans,
        open_nodes,
    ]
    tables += dedup.detached.values()
    left = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    assert left == [{}] * len(tables)
