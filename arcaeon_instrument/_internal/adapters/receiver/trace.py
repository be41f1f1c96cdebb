"""Deciding when the calls and runs of a partly received trace can be written.

Spans arrive in any order, and a trace's root usually comes last. A `PendingTrace` is built afresh from
all of a trace's spans whenever more arrive or its time is due. It keeps no state of its own, because
the ledgers say what has been written already. `Intake` takes it through four steps:

1. `avoid_taken_ids` gives a new id to a span that only shares its ids with a recorded one.
2. `add_ready_calls` adds the rows of the calls that need not wait any longer, and starts their runs.
3. `runs_to_end` returns the runs that are over, and sets `due`, the time to look at the trace again.
4. `release` drops the content that is now in a ledger.

A span is an orphan while no chain of parents leads from it to a top span. Orphans wait for a minute.
After that, their calls are written in the trace's fallback run. The spans above them may still come, and
what those say about the calls, such as their subject, is then added in `tool.context` rows.
"""

from arcaeon_instrument._internal.adapters.otel.spans import ParsedSpan
from arcaeon_instrument._internal.adapters.otel.tree import (
    SAME_START_NS,
    Node,
    SpanCall,
    build_tree,
    find_calls,
    token_usage,
)
from arcaeon_instrument._internal.adapters.otel.vocabularies import AGENT_ROLES, CALL_ROLES, MCP_ROLES
from arcaeon_instrument._internal.ledger.runs import seconds
from arcaeon_instrument._internal.recording.received import (
    ReceivedRows,
    ReceivedRun,
    Recorded,
    TraceIds,
    count_values,
)

ROOT_SECONDS = 60.0  # Calls wait this long for their trace's root.
QUIET_SECONDS = 2.0  # A run stays open this long after its last span has arrived.
ABANDON_SECONDS = 86_400.0  # A run with no root is abandoned after this long without a span.
REMEMBER_SECONDS = 900.0  # A finished trace is kept this long. Senders have stopped retrying by then.
MAX_TRACE_SPANS = 200_000
_MCP_PARENT_SECONDS = 10.0  # An MCP span's parent ends just after it, so it is at most one batch behind.
_CALL_CONTENT = ("arguments", "result", "error", "absent", "model", "tool_call_id")


class PendingTrace:
    """This is a trace as far as it has arrived. With `is_final`, nothing waits for more spans."""

    def __init__(self, name: str, spans: list[ParsedSpan], now: float, *, is_final: bool) -> None:
        self.name = name
        self._namespace, _, hex_id = name.split()
        trace_id = int(hex_id, 16)
        self._nodes = build_tree([Node(span, trace_id) for span in spans])

        self._now = now
        self._last_arrival = max(span.received_at for span in spans)
        self._is_expired = now - self._last_arrival >= ABANDON_SECONDS or len(self._nodes) > MAX_TRACE_SPANS
        self._is_final = is_final or self._is_expired
        self._is_quiet = self._is_final or now - self._last_arrival >= QUIET_SECONDS
        self.due = self._last_arrival + REMEMBER_SECONDS

        self._orphans = self._find_orphans()
        arrivals = (node.span.received_at for node in self._orphans if not node.span.was_overdue)
        self._waiting_since = min(arrivals, default=0.0)
        self._is_overdue = self._is_final or now - self._waiting_since >= ROOT_SECONDS
        if self._orphans and self._is_overdue:
            self._adopt_orphans()

        self._calls = find_calls(self._nodes)
        self._agents = [
            node for node in self._nodes if node.span.role in AGENT_ROLES and node.agent() is node
        ]
        # A call has the id of its first span. Its inner spans have ids too, because one that arrived alone
        # may have been recorded as the call. An agent's span has the id of its run.
        self._derive = TraceIds(self._namespace, trace_id)
        self._ids = {node: self._derive.run_id(node.span.span_id) for node in self._agents}
        for call in self._calls:
            for node in call.nodes:
                self._ids[node] = self._derive.call_id(node.span.span_id, node.span.start_ns)
        self._fallback_id = self._derive.run_id(0)
        self._runs: dict[str, ReceivedRun] = {}
        self._recorded: Recorded = {}
        self._ready: list[SpanCall] = []

    @property
    def spans(self) -> list[ParsedSpan]:
        return [node.span for node in self._nodes]

    @property
    def ids(self) -> list[str]:
        """Return every id under which a ledger may have one of this trace's calls or runs."""
        return [self._fallback_id, *self._ids.values()]

    @property
    def namespaces(self) -> set[str]:
        return {self._namespace, *(node.span.scope.namespace or self._namespace for node in self._nodes)}

    @property
    def is_rooted(self) -> bool:
        return len(self._orphans) < len(self._nodes)

    @property
    def has_orphans(self) -> bool:
        return bool(self._orphans)

    @property
    def can_be_forgotten(self) -> bool:
        return self._is_expired or self.due <= self._now

    def avoid_taken_ids(self, recorded: Recorded, claimed: set[str]) -> bool:
        """Replace each id that belongs to another span, and say whether any was replaced.

        The other span is either in a ledger or in this same write. `claimed` collects that write's ids.
        """
        was_replaced = False
        # The earliest span keeps the usual id, in whatever order the spans arrived.
        for node in sorted(self._ids, key=lambda node: node.span.start_ns):
            span = node.span
            usual_id = self._ids[node]
            if state := recorded.get(usual_id):
                is_taken = bool(state.at) and abs(seconds(state.at) * 1e9 - span.start_ns) > SAME_START_NS
            elif node.call and node.call.first is not node:
                is_taken = False  # Nothing new is written under an inner span's id.
            else:
                is_taken = usual_id in claimed
                claimed.add(usual_id)
            if is_taken:
                self._ids[node] = self._derive.repeat_id(span.span_id, span.start_ns)
                was_replaced = True
        return was_replaced

    def add_ready_calls(self, rows: ReceivedRows, recorded: Recorded) -> None:
        """Add the rows that the ledgers lack: first the starts of runs, and then the calls."""
        self._recorded = recorded
        for call in self._calls:
            if len(call.nodes) > 1:
                known = (self._ids[node] for node in call.nodes if self._ids[node] in recorded)
                self._ids[call.first] = next(known, self._ids[call.first])
        self._ready = [call for call in self._calls if self._is_ready(call)]
        self._open_runs()
        for opened in self._runs.values():
            if opened.id not in recorded:
                rows.start_run(opened)
        names_a_subject = any(span.scope.subjects or span.pseudonyms for span in self.spans)
        for call in self._ready:
            call_id = self._ids[call.first]
            if state := recorded.get(call_id):
                written = call.first.span.values_written
                if written is not None or (names_a_subject and not state.has_subject):
                    rows.add_context(call_id, call.request(), state, written)
                if state.status:
                    continue
            request = call.request()
            if not request.scope.namespace:
                request.scope = request.scope._replace(namespace=self._namespace)
            outer = call.first.enclosing_call()
            run = self._run_of(call.first)
            rows.add_call(
                call_id,
                request,
                call.outcome(),
                parent=self._ids[outer.first] if outer else None,
                run=None if run and self._has_ended(run.id) else run,
                has_start=call_id in recorded,
                may_get_a_subject=call.first.span.was_overdue and not self._is_final,
            )

    def runs_to_end(self) -> list[ReceivedRun]:
        """Return the runs that are over, with their calls and usage. If anything has to wait, set `due`."""
        open_runs = [run for run in self._runs.values() if not self._has_ended(run.id)]
        if self._orphans and not self._is_overdue:
            self.due = self._waiting_since + ROOT_SECONDS
        elif len(self._ready) < len(self._calls):
            self.due = self._now + (_MCP_PARENT_SECONDS if self._is_quiet else QUIET_SECONDS)
        elif open_runs and not self._is_quiet:
            self.due = self._last_arrival + QUIET_SECONDS
        else:
            ending = [run for run in open_runs if run.status or self._is_expired]
            if len(ending) < len(open_runs):
                self.due = self._last_arrival + ABANDON_SECONDS
            if ending:
                self._add_up(ending)
            return ending
        return []

    def release(self) -> None:
        """Drop the content of the calls that were written, so that the inbox keeps only an outline."""
        for call in self._ready:
            if call.first.span.was_overdue:
                call.first.span.values_written = count_values(call.request())
            for node in call.nodes:
                values = node.span.values
                node.span.values = {name: values[name] for name in values if name not in _CALL_CONTENT}
        # These reference cycles would otherwise pile up until a full garbage collection.
        for node in self._nodes:
            node.call = node.uncounted_models = None

    def _has_ended(self, call_or_run_id: str) -> bool:
        state = self._recorded.get(call_or_run_id)
        return bool(state and state.status)

    def _find_orphans(self) -> dict[Node, Node]:
        """Return each orphan, with the highest span above it that has arrived."""
        orphans: dict[Node, Node] = {}
        for node in self._nodes:
            if node.parent in orphans:
                orphans[node] = orphans[node.parent]
            elif node.parent is None and not self._is_top(node.span):
                orphans[node] = node
        return orphans

    def _is_top(self, span: ParsedSpan) -> bool:
        if span.role in MCP_ROLES and span.parent_id:
            return False  # Its client's spans will come from another process.
        if span.is_top is None and span.role in AGENT_ROLES:
            # The sender does not say whether the parent is remote, so the span waits for it for a while.
            return self._is_final or (span.role == "agent" and self._now - span.received_at >= ROOT_SECONDS)
        return bool(span.is_top)

    def _adopt_orphans(self) -> None:
        """Assume that the spans in between were lost, and put orphans under the top span that was open."""
        tops = [node for node in self._nodes if node.parent is None and node not in self._orphans]
        for highest in set(self._orphans.values()):
            start_ns = highest.span.start_ns
            highest.parent = next(
                (top for top in tops if top.span.start_ns <= start_ns <= top.span.end_ns), None
            )
        for node, highest in list(self._orphans.items()):
            node.span.was_overdue = True
            if highest.parent:
                del self._orphans[node]

    def _is_ready(self, call: SpanCall) -> bool:
        span = call.first.span
        if self._is_final or self._ids[call.first] in self._recorded:
            return True
        if call.first in self._orphans:
            awaits_parent = span.role in MCP_ROLES and self._now - span.received_at < _MCP_PARENT_SECONDS
            return self._is_overdue and not awaits_parent
        # An MCP call has up to three spans, and only an inner one may say that it failed.
        may_lack_a_span = (span.came_over_mcp or span.role == "mcp_client") and len(call.nodes) < 3
        return self._is_quiet or not may_lack_a_span

    def _open_runs(self) -> None:
        """Open the run of each span that shows an agent at work: a new call, a model or an agent's own."""
        new_calls = {call.first for call in self._ready if self._ids[call.first] not in self._recorded}
        has_fallback = self._fallback_id in self._recorded
        for node in self._nodes:
            role = node.span.role
            if role in CALL_ROLES:
                shows_an_agent = node in new_calls and (role == "tool" or node not in self._orphans)
            else:
                shows_an_agent = role in ("model", "agent") and (
                    self._is_overdue or node not in self._orphans
                )
            if shows_an_agent or (has_fallback and self._fallback_id not in self._runs):
                self._run_of(node, may_open=True)
        for agent in self._agents:
            self._run_of(agent)  # This takes up a run that was started earlier, so that it can be ended.
        fallback = self._runs.get(self._fallback_id)
        if fallback and not self._orphans:  # The root has come at last, and says how the run ended.
            agents = [agent for agent in self._agents if self._run_of(agent) is fallback]
            tops = agents or [node for node in self._nodes if node.parent is None]
            fallback.status = max(tops, key=lambda node: node.span.end_ns).span.status

    def _run_of(self, node: Node, *, may_open: bool = False) -> ReceivedRun | None:
        """Return the run of a span's agent, or the fallback run if the trace needed that first."""
        agent = node.agent()
        run_id = self._ids.get(agent) if agent else None
        if run_id not in self._recorded and (node in self._orphans or self._fallback_id in self._recorded):
            run_id = self._fallback_id
            agent = None
        if run_id is None:
            return None
        if run_id not in self._runs and (may_open or run_id in self._recorded):
            self._runs[run_id] = self._agent_run(run_id, agent) if agent else self._fallback_run()
        return self._runs.get(run_id)

    def _agent_run(self, run_id: str, agent: Node) -> ReceivedRun:
        span = agent.span
        namespace = span.scope.over(agent.inherited_scope()).namespace or self._namespace
        return ReceivedRun(run_id, namespace, span.name or "agent", span.start_ns, span.status)

    def _fallback_run(self) -> ReceivedRun:
        """Return a run for the whole trace, named after the service of its earliest span that gives one."""
        spans = self.spans
        service = min(spans, key=lambda span: (not span.service, span.start_ns)).service
        began_ns = min(span.start_ns for span in spans)
        return ReceivedRun(self._fallback_id, self._namespace, service or "agent", began_ns, None)

    def _add_up(self, ending: list[ReceivedRun]) -> None:
        """Give these runs their end times, their calls and their usage."""
        runs = set(ending)
        for node in reversed(self._nodes):  # `token_usage` needs children before their parents.
            run = self._run_of(node)
            if run and run in runs:
                run.ended_ns = max(run.ended_ns, node.span.end_ns)
                if node.call and node.call.first is node:
                    run.call_ids.append(self._ids[node])
                if usage := token_usage(node, run.models_at_work):
                    run.usage.add(*usage)


def is_spent(spans: list[ParsedSpan], due: float, now: float) -> bool:
    """Say whether a trace was kept only in case more of it came, and that time is over."""
    return due <= now and due == max(span.received_at for span in spans) + REMEMBER_SECONDS


def split_repeats(spans: list[ParsedSpan]) -> list[list[ParsedSpan]]:
    """Split the spans of one trace id into the separate traces that they really are, the oldest first.

    A program that seeds `random` uses the same ids each time it runs. A new trace begins wherever the id
    of a span with no parent comes again.
    """
    if len({span.span_id for span in spans}) == len(spans):
        return [spans]
    traces: list[list[ParsedSpan]] = [[]]
    root_ids: set[int] = set()
    for node in build_tree([Node(span) for span in spans]):
        if node.parent is None:
            if node.span.span_id in root_ids:
                traces.append([])
                root_ids = set()
            root_ids.add(node.span.span_id)
        traces[-1].append(node.span)
    return traces
