"""One trace, as far as it has arrived: which rows it calls for now, and when to look again.

Every id comes from the trace's and a span's, so that a row which a ledger has already is never written again.
"""

from collections.abc import Iterator
from hashlib import blake2b

from arcaeon_instrument.adapters.received.entries import ReceivedRun, call_entries
from arcaeon_instrument.adapters.received.repeats import is_of_another
from arcaeon_instrument.adapters.spans.notes import CALLS, MCP, Note
from arcaeon_instrument.adapters.spans.tree import Node, SpanCall, call_of, in_tree_order, tally
from arcaeon_instrument.ledger.entries import Entry
from arcaeon_instrument.recording.recorder import Recorder
from arcaeon_instrument.recording.scope import inherit
from arcaeon_instrument.store.protocol import Receipt

ROOT_SECONDS = 60.0  # how long calls wait for their trace's root
QUIET_SECONDS = 2.0  # how long after its last span a run stays open, as spans may come in any order
ABANDON_SECONDS = 86_400.0
REMEMBER_SECONDS = 900.0  # senders have given up their retries by then
MAX_TRACE_SPANS = 200_000
_INNER_SECONDS = 10.0  # an MCP span's parent ends just after it, and is at most a batch behind
_OF_THE_CALL = ("arguments", "result", "error", "absent", "model", "tool_call_id")

Receipts = dict[str, Receipt]


def is_spent(notes: list[Note], due: float, now: float) -> bool:
    """Whether a trace was kept only in case more of it came, and that time is over."""
    return due <= now and due == max(note.received for note in notes) + REMEMBER_SECONDS


class Trace:
    def __init__(self, name: str, notes: list[Note], now: float, *, is_final: bool) -> None:
        """With `is_final`, no more spans are expected soon."""
        self.name, self.now = name, now
        self._namespace, _, trace_id = name.split()
        self._trace_id = int(trace_id, 16)
        self._seed = f"{self._namespace}\n{self._trace_id}\n"
        self.nodes = in_tree_order(notes)
        self._last = max(note.received for note in notes)
        self._is_expired = now - self._last >= ABANDON_SECONDS or len(self.nodes) > MAX_TRACE_SPANS
        self._is_final = is_final or self._is_expired
        self._is_quiet = self._is_final or now - self._last >= QUIET_SECONDS
        self._loose: dict[Node, Node] = {}  # each span with no way up to a top, and the highest above it
        self._connect()
        self._calls: dict[SpanCall, str] = {}
        self._agents: dict[Node, str] = {}
        for node in self.nodes:
            if node.note.schemas:
                node.share_schemas()
            if node.note.role in CALLS and (call := call_of(node)).first is node:
                self._calls[call] = self._call_id(node.note)
            elif node.note.role in ("agent", "step") and node.agent() is node:
                self._agents[node] = self._id(node.note.span_id)
        self._inner = {node: self._call_id(node.note) for call in self._calls for node in call.nodes[1:]}
        self._whole = self._id(0)  # the run of a trace whose root did not come in time
        self._runs: dict[str, ReceivedRun] = {}
        self.due = self._last + REMEMBER_SECONDS

    @property
    def ids(self) -> list[str]:
        return [self._whole, *self._agents.values(), *self._calls.values(), *self._inner.values()]

    @property
    def namespaces(self) -> set[str]:
        return {
            self._namespace,
            *(node.note.scope.namespace or self._namespace for node in self.nodes),
        }

    @property
    def is_rooted(self) -> bool:
        return len(self._loose) < len(self.nodes)

    @property
    def has_loose_spans(self) -> bool:
        return bool(self._loose)

    @property
    def is_over(self) -> bool:
        """Whether it can be forgotten."""
        return self._is_expired or self.due <= self.now

    def avoid_taken_ids(self, receipts: Receipts, claimed: set[str]) -> bool:
        """True if any had to change, since another span has it: in a ledger, or in this same write."""

        def is_taken(own: str, note: Note) -> bool:
            if own in receipts:
                return is_of_another(receipts[own], note)
            was_claimed = own in claimed
            claimed.add(own)
            return was_claimed

        # The earliest has the first claim, in whatever order they came.
        by_start = sorted(self._calls, key=lambda call: call.first.note.start_ns)
        calls = [call for call in by_start if is_taken(self._calls[call], call.first.note)]
        agents = [node for node, own in self._agents.items() if is_taken(own, node.note)]
        inner = [node for node, own in self._inner.items() if is_of_another(receipts.get(own), node.note)]
        self._calls.update((call, self._own_id(call.first.note)) for call in calls)
        self._agents.update((node, self._own_id(node.note)) for node in agents)
        self._inner.update((node, self._own_id(node.note)) for node in inner)
        return bool(calls or agents or inner)

    def starts(self, recorder: Recorder, receipts: Receipts) -> Iterator[tuple[str, list[Entry]]]:
        """By namespace: the rows of the calls that need wait no longer, after the starts of their runs."""
        for node, inner_id in self._inner.items():
            if node.call and inner_id in receipts and self._calls[node.call] not in receipts:
                self._calls[node.call] = inner_id  # a server's span came alone, long before the others
        ready = [call for call in self._calls if self._is_ready(call, receipts)]
        self._is_waiting = len(ready) < len(self._calls)
        self._find_runs(ready, receipts)
        yield from ((new.namespace, [new.start()]) for new in self._runs.values() if new.id not in receipts)
        for call in ready:
            known = receipts.get(call_id := self._calls[call])
            if not (known and known.status):
                outer, run = call.first.enclosing_call(), self._run_of(call.first, receipts)
                has_ended = run and run.id in receipts and receipts[run.id].status
                namespace, entries = call_entries(
                    recorder,
                    self._namespace,
                    call,
                    self._trace_id,
                    call_id,
                    self._calls.get(outer) if outer else None,
                    None if has_ended else run,
                )
                yield namespace, entries[1:] if known else entries
            for node in call.nodes:
                note = node.note
                note.values = {name: value for name, value in note.values.items() if name not in _OF_THE_CALL}

    def runs_to_end(self, receipts: Receipts) -> list[ReceivedRun]:
        """Call this after `starts`."""
        open_runs = [
            run for run in self._runs.values() if not (run.id in receipts and receipts[run.id].status)
        ]
        if self._loose and not self._is_overdue:
            self.due = self._waiting_since + ROOT_SECONDS
        elif self._is_waiting:
            self.due = self.now + (_INNER_SECONDS if self._is_quiet else QUIET_SECONDS)
        elif open_runs and not self._is_quiet:
            self.due = self._last + QUIET_SECONDS
        else:
            ending = [run for run in open_runs if run.top or self._is_expired]
            if len(ending) < len(open_runs):
                self.due = self._last + ABANDON_SECONDS
            return self._with_usage(ending, receipts) if ending else []
        return []

    def recorded_calls(self, run: ReceivedRun, receipts: Receipts) -> dict[str, Receipt]:
        return {call_id: receipts[call_id] for call_id in run.call_ids if receipts[call_id].run == run.id}

    def release(self) -> None:
        """Undo its cycles, which would otherwise pile up until a full collection."""
        for node in self.nodes:
            node.call = node.silent = None

    def _own_id(self, note: Note) -> str:
        return self._id(f"{note.span_id} {note.start_ns // 1000}")

    def _id(self, span_id: int | str) -> str:
        return blake2b(f"{self._seed}{span_id}".encode(), digest_size=16).hexdigest()

    def _call_id(self, note: Note) -> str:
        """It ends with its second, backwards, which keeps an index of new calls on few pages."""
        return self._id(note.span_id)[:24] + f"{note.start_ns // 10**9 & 0xFFFFFFFF:08x}"[::-1]

    def _connect(self) -> None:
        tops = []
        for node in self.nodes:
            if node.parent is None and self._is_top(node.note):
                tops.append(node)
            elif node.parent is None:
                self._loose[node] = node
            elif node.parent in self._loose:
                self._loose[node] = self._loose[node.parent]
        fresh = [node.note.received for node in self._loose if not node.note.was_overdue]
        self._waiting_since = min(fresh, default=0.0)
        self._is_overdue = self._is_final or self.now - self._waiting_since >= ROOT_SECONDS
        if not (self._loose and self._is_overdue):
            return
        # A span between them and the top was lost.
        for highest in set(self._loose.values()):
            own = highest.note
            highest.parent = next(
                (top for top in tops if top.note.start_ns <= own.start_ns <= top.note.end_ns), None
            )
        for node, highest in list(self._loose.items()):
            node.note.was_overdue = True
            if highest.parent:
                del self._loose[node]

    def _is_top(self, note: Note) -> bool:
        if note.role in MCP and note.parent_id:
            return False  # its client's spans come from another process
        if note.is_top is None and note.role in ("agent", "step"):
            return self._is_final or (note.role == "agent" and self.now - note.received >= ROOT_SECONDS)
        return bool(note.is_top)

    def _is_ready(self, call: SpanCall, receipts: Receipts) -> bool:
        note = call.first.note
        if self._is_final or self._calls[call] in receipts:
            return True
        if call.first in self._loose:
            return self._is_overdue and (note.role not in MCP or self.now - note.received >= _INNER_SECONDS)
        # Only the spans inside such a call may say that it failed, or which span stands for it.
        may_lack_inner = (note.came_over_mcp or note.role == "mcp_client") and len(call.nodes) < 3
        return self._is_quiet or not may_lack_inner

    def _find_runs(self, ready: list[SpanCall], receipts: Receipts) -> None:
        unrecorded = {call.first for call in ready if self._calls[call] not in receipts}
        for node in self.nodes:
            role = node.note.role
            if role in CALLS:
                shows_an_agent = node in unrecorded and (role == "tool" or node not in self._loose)
            else:
                shows_an_agent = role in ("model", "agent") and (self._is_overdue or node not in self._loose)
            if shows_an_agent or (self._whole in receipts and self._whole not in self._runs):
                self._run_of(node, receipts, may_open=True)
        if whole := self._runs.get(self._whole):
            tops = [agent for agent in self._agents if self._run_of(agent, receipts) is whole] or [
                node for node in self.nodes if node.parent is None
            ]
            if self.is_rooted and not self._loose:
                whole.top = max(tops, key=lambda node: node.note.end_ns).note

    def _run_of(self, node: Node, receipts: Receipts, *, may_open: bool = False) -> ReceivedRun | None:
        agent = node.agent()
        run_id = self._agents.get(agent) if agent else None
        if run_id not in receipts and (node in self._loose or self._whole in receipts):
            run_id, agent = self._whole, None
        if run_id and run_id not in self._runs and (may_open or run_id in receipts):
            self._runs[run_id] = self._new_run(run_id, agent)
        return self._runs.get(run_id or "")

    def _new_run(self, run_id: str, agent: Node | None) -> ReceivedRun:
        if agent:
            note = agent.note
            namespace = inherit(note.scope, (outer.note.scope for outer in agent.ancestors())).namespace
            return ReceivedRun(
                run_id, namespace or self._namespace, note.name or "agent", note.start_ns, note
            )
        first = min((node.note for node in self.nodes), key=lambda note: (not note.service, note.start_ns))
        began_ns = min(node.note.start_ns for node in self.nodes)
        return ReceivedRun(run_id, self._namespace, first.service or "agent", began_ns, None)

    def _with_usage(self, ending: list[ReceivedRun], receipts: Receipts) -> list[ReceivedRun]:
        ids = {run.id for run in ending}
        for node in reversed(self.nodes):  # children first, as they ended
            if (run := self._run_of(node, receipts)) and run.id in ids:
                run.last_ns = max(run.last_ns, node.note.end_ns)
                if node.call and node.call.first is node:
                    run.call_ids.append(self._calls[node.call])
                if usage := tally(node, run.models_at_work):
                    run.usage.add(*usage)
        return ending
