"""The rows of calls and runs that were received."""

from arcaeon_instrument.adapters.spans.notes import Note
from arcaeon_instrument.adapters.spans.tree import SpanCall
from arcaeon_instrument.ledger.entries import Entry
from arcaeon_instrument.ledger.runs import Ending, Event, RunSoFar, Usage, seconds
from arcaeon_instrument.recording.recorder import Recorder
from arcaeon_instrument.recording.runs import Run, start_row
from arcaeon_instrument.recording.scope import EMPTY, Scope
from arcaeon_instrument.store.protocol import Receipt


class ReceivedRun(Run):
    def __init__(self, run_id: str, namespace: str, agent: str, began_ns: int, top: Note | None) -> None:
        super().__init__(run_id)
        self.namespace, self.agent, self.began_ns = namespace, agent, began_ns
        self.top = top  # the span that says how it ended
        self.usage, self.last_ns = Usage(), began_ns
        self.call_ids: list[str] = []

    def start(self) -> Entry:
        return Entry(start_row(self.id, self.began_ns, self.agent, "otel"))

    def end(self, own: Receipt, calls: dict[str, Receipt]) -> Entry:
        """Its record is made of what the ledgers hold, which may have been written before a crash."""
        if self.models_at_work or self.top is None:
            self.usage.add(None, None)
        so_far = RunSoFar(self.id, str(own.name), "otel", seconds(own.at), 0, usage=self.usage)
        so_far.events = {
            call: Event(
                str(each.name), each.digest and each.digest[-64:], each.status == "ok", seconds(each.at)
            )
            for call, each in calls.items()
        }
        ending = Ending(self.top.status if self.top else "abandoned", self.last_ns // 1000 / 1e6)
        return Entry({"op": "run.end", "run": self.id}, late=lambda store: so_far.end_fields(store, ending))


def call_entries(
    recorder: Recorder,
    own_namespace: str,
    call: SpanCall,
    trace_id: int,
    call_id: str,
    parent: str | None,
    run: Run | None,
) -> tuple[str, list[Entry]]:
    """Its namespace, its start and its end."""
    request, outcome = call.request(trace_id), call.outcome()
    request.observed_after = True
    scope, pseudonym, approver = EMPTY, None, None
    for node in (*call.nodes, *call.first.ancestors()):
        note = node.note
        pseudonym = pseudonym or (None if scope.subject else note.pseudonym)
        approver = approver or note.values.get("approver")
        scope = scope.over(note.scope)
    namespace = scope.namespace or own_namespace
    scope = Scope(None if pseudonym else scope.subject, namespace, scope.principal, approver)
    request.pseudonym = pseudonym
    recorder.judge(request, scope, is_masked=True)
    rows = recorder.rows_of_masked(call_id, run)
    entries = [
        rows.start(request, scope, namespace, parent, call.first.note.start_ns),
        rows.end(outcome, outcome.duration_ns or 0, {}),
    ]
    return namespace, entries
