"""The spans that are under way in this process, and their runs. Every processor shares them."""

import sys
from collections import OrderedDict
from typing import Any

from opentelemetry.trace import get_current_span

from arcaeon_instrument.adapters.claims import MOST_CLAIMS, claims
from arcaeon_instrument.adapters.live_spans import MOST_LIVE_SPANS, inherited, note_start
from arcaeon_instrument.adapters.otel.sdk_spans import attributes_of, value_limit, view
from arcaeon_instrument.adapters.spans.fields import is_undecided
from arcaeon_instrument.adapters.spans.reading import read
from arcaeon_instrument.adapters.spans.tree import Node, SpanCall, tally
from arcaeon_instrument.recording.execution import by_span, enclosing
from arcaeon_instrument.recording.recorder import Recorder
from arcaeon_instrument.recording.runs import OwnRun, Run, host_runs, innermost_run, open_runs


class LiveNode(Node):
    """A span, and how things stood when it started."""

    __slots__ = (
        *("_attributes", "handling", "inside", "is_counted_elsewhere", "is_undecided", "limit", "live"),
        *("own_run", "recorder", "run", "trace_id", "waiting"),
    )

    def __init__(self, span: Any, recorder: Recorder) -> None:
        self.recorder, self.limit = recorder, value_limit(span)
        seen = view(span, self.limit)
        parent = nodes.get(seen.parent_id)
        super().__init__(read(seen, recorder.prices), parent)
        self.trace_id, self._attributes = seen.trace_id, len(seen.attributes)
        self.is_undecided = is_undecided(seen) and "openinference.span.kind" not in seen.attributes
        self.live = note_start(span, seen.parent_id)
        self.inside, self.handling = enclosing(seen.parent_id), sys.exception()
        self.waiting: SpanCall | None = None  # a finished call that this span may yet turn out to describe
        self.own_run: OwnRun | None = None
        self.run: Run | None = innermost_run(
            parent.run if parent else None, self.inside.run if self.inside else None
        )
        self.is_counted_elsewhere = _has_model_at_work(self.run)
        if self.note.schemas:
            self.share_schemas()
        claims.ran_here(seen.trace_id)
        nodes[seen.span_id] = self
        if len(nodes) > MOST_LIVE_SPANS:
            by_span.pop(nodes.popitem(last=False)[0], None)

    def outer(self) -> list["LiveNode"]:
        return list(self.ancestors())  # type: ignore[arg-type]

    def catch_up(self) -> None:
        """Many frameworks describe a span only after starting it."""
        span = self.live.span
        if not self.note.end_ns and len(attributes_of(span)) != self._attributes:
            self.reread(span)

    def reread(self, span: Any) -> None:
        seen = view(span, self.limit)
        voice, self.note = self.note.voice, read(seen, self.recorder.prices)
        self.note.voice, self._attributes = voice or self.note.voice, len(seen.attributes)
        if self.note.schemas:
            self.share_schemas()

    def join_run(self) -> Run | None:
        """An agent's run is opened by the first call or model inside it, which shows that it is an agent."""
        outer = self.outer()
        for node in outer:
            node.catch_up()
        self.run = innermost_run(self.run, *(node.run for node in outer))
        agent = self.agent()
        if isinstance(agent, LiveNode):
            is_under_way = agent is self or not agent.note.end_ns
            if (
                self.run is None
                and is_under_way
                and (agent.note.span_id, agent.note.start_ns) not in _ended_agents
            ):
                ambient = agent.live.ambient
                namespace = inherited(agent.live, ambient).over(ambient).namespace
                self.run = agent.own_run = self.recorder.open_run(
                    agent.note.name or "agent", "otel", namespace, agent.note.start_ns
                )
            agent.run = agent.run or self.run
        return self.run

    def end_run(self) -> None:
        """Count this span's tokens, and end the run if it is the agent's."""
        note = self.note
        is_idle_agent = note.role == "agent" and self.run is None and self.agent() is self
        if (note.usage or note.role == "model" or is_idle_agent) and (run := self.join_run()):
            if self.is_counted_elsewhere or _has_model_at_work(run):
                for node in self.ancestors():
                    node.is_covered = True
            elif usage := tally(self, run.models_at_work):
                run.count_usage(self.recorder.channels[0], *usage)
        if self.own_run:
            self.own_run.end(note.status, error_type=note.values.get("error_type"))
            _ended_agents[note.span_id, note.start_ns] = None
            if len(_ended_agents) > MOST_CLAIMS:
                _ended_agents.popitem(last=False)


def _has_model_at_work(run: Run | None) -> bool:
    """Whether a callback handler is watching a model call, and so will count its tokens."""
    return bool(run and any(not isinstance(each, Node) for each in list(run.models_at_work)))


def _run_of_current_span() -> Run | None:
    node = nodes.get(get_current_span().get_span_context().span_id) if nodes and open_runs else None
    return next((each.run for each in (node, *node.outer()) if each.run), None) if node else None


nodes: OrderedDict[int, LiveNode] = OrderedDict()
_ended_agents: OrderedDict[tuple[int, int], None] = OrderedDict()  # a span that is played again is no new run
host_runs.append(_run_of_current_span)
