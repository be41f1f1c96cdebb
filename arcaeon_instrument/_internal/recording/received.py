"""Writing calls and runs that took place in another process, or earlier.

Such a call may be reported many times, in parts, and across restarts. Its id is therefore derived from
its trace and its span (`TraceIds`), so that the ledgers can say whether they have it already. Its values
may have to wait on disk, so they are masked as they arrive (`mask_values`, `storable_subjects`), and
`ReceivedRows` later writes them as they are.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import closing
from hashlib import blake2b
from typing import Any

import msgspec

from arcaeon_instrument._internal.ledger.entries import Entry, Status, pseudonym
from arcaeon_instrument._internal.ledger.runs import Ending, Event, RunSoFar, Usage, seconds
from arcaeon_instrument._internal.recording.events import VIA_SPANS, Outcome, Request
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.recording.runs import Run, start_row
from arcaeon_instrument._internal.store.protocol import RecordedState

Recorded = Mapping[str, RecordedState]  # This is what the ledgers hold of some calls and runs, by id.

_decode_values = msgspec.json.Decoder(dict[str, Any]).decode


def prepare_store(recorder: Recorder) -> None:
    """Create the recorder's store and its keys if they are missing. Pseudonyms need the subject key."""
    with closing(recorder.store.writer(recorder.namespace)) as writer:
        writer.settle()


def mask_values(recorder: Recorder, values: dict[str, Any]) -> dict[str, Any]:
    """Return the values as an envelope would hold them: masked, and within the size limit."""
    return _decode_values(recorder.internal.encode(values))


def storable_subjects(
    recorder: Recorder, subjects: tuple[str, ...]
) -> tuple[tuple[str, ...] | None, tuple[str, ...]]:
    """Return `(subjects, ())` if all of their ids may be stored, and otherwise `(None, pseudonyms)`."""
    if all(map(recorder.internal.may_keep, subjects)):
        return subjects, ()
    key = recorder.store.subject_key()
    return None, tuple(pseudonym(key, each) for each in subjects) if key else ()


def count_values(request: Request) -> int:
    """Return how many values a call has from its spans. Spans that come later can only add to them."""
    scope = request.scope
    single = (scope.subjects or request.pseudonyms, scope.on_behalf_of, request.conversation)
    return sum(map(bool, single)) + len(scope.attributes or ())


class TraceIds:
    """This derives the ids of one trace's calls and runs. Stores hold these ids, so they must not change."""

    def __init__(self, namespace: str, trace_id: int) -> None:
        self._prefix = f"{namespace}\n{trace_id}\n"

    def run_id(self, span_id: int) -> str:
        return self._hash(span_id)

    def call_id(self, span_id: int, start_ns: int) -> str:
        """Return an id that ends with the start's second, reversed, to keep new calls on few index pages."""
        second = start_ns // 10**9 & 0xFFFFFFFF
        return self._hash(span_id)[:24] + f"{second:08x}"[::-1]

    def repeat_id(self, span_id: int, start_ns: int) -> str:
        """Return the id for a call or a run whose usual id belongs to another span with the same span id."""
        return self._hash(f"{span_id} {start_ns // 1000}")

    def _hash(self, key: int | str) -> str:
        return blake2b(f"{self._prefix}{key}".encode(), digest_size=16).hexdigest()


class ReceivedRun(Run):
    """This is a run that took place elsewhere. Its `status` is None while nothing says how it ended."""

    def __init__(self, run_id: str, namespace: str, agent: str, began_ns: int, status: Status | None) -> None:
        super().__init__(run_id)
        self.namespace = namespace
        self.agent = agent
        self.status = status
        self.began_ns = self.ended_ns = began_ns
        self.usage = Usage()
        self.call_ids: list[str] = []


class ReceivedRows:
    """This collects rows, and then writes them with one sync for each namespace."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._entries: dict[str, list[Entry]] = defaultdict(list)  # The key is the namespace.
        self._ended: Counter[str] = Counter()

    def start_run(self, run: ReceivedRun) -> None:
        self._entries[run.namespace].append(Entry(start_row(run.id, run.began_ns, run.agent, VIA_SPANS)))

    def add_call(
        self,
        call_id: str,
        request: Request,
        outcome: Outcome,
        *,
        parent: str | None,
        run: Run | None,
        has_start: bool,
        may_get_a_subject: bool,
    ) -> None:
        """Add a call whose values are masked already, and whose scope names its namespace.

        `has_start` says that the ledger has the call's start row, because a crash cut an earlier write short.
        """
        scope = request.scope
        assert scope.namespace and request.at_ns
        request.observed_after = True
        self._recorder.internal.judge(request, scope, is_masked=True)
        rows = self._recorder.internal.rows_of_masked(call_id, run)
        rows.may_get_a_subject = may_get_a_subject
        start = rows.start(request, scope, scope.namespace, parent, request.at_ns)
        end = rows.end(outcome, outcome.duration_ns or 0, {})
        self._entries[scope.namespace] += [end] if has_start else [start, end]
        self._ended["calls"] += 1

    def add_context(self, call_id: str, request: Request, state: RecordedState, known: int | None) -> None:
        """Add what later spans say about a recorded call, if it is news. `known` is from `count_values`."""
        has_subject = request.scope.subjects or request.pseudonyms
        # Without the subject key, no row shows a subject.
        lacks_subject = has_subject and not state.has_subject and self._recorder.store.subject_key()
        if lacks_subject or (known is not None and count_values(request) > known):
            rows = self._recorder.internal.rows_of_masked(call_id, None)
            rows.may_get_a_subject = True
            entry = rows.context(request.scope, request.conversation, request.pseudonyms)
            self._entries[state.namespace].append(entry)

    def end_run(self, run: ReceivedRun, recorded: Recorded) -> None:
        """Add a run's end. Its record comes from the ledgers, since its calls may predate a restart."""
        if run.models_at_work or run.status is None:
            run.usage.add(None, None)  # Some tokens were not counted, so the total is unknown.
        start = recorded[run.id]
        so_far = RunSoFar(run.id, str(start.name), VIA_SPANS, seconds(start.at), 0, usage=run.usage)
        for call_id in run.call_ids:
            call = recorded[call_id]
            if call.run == run.id:
                input_hash = call.digest and call.digest[-64:]
                so_far.events[call_id] = Event(
                    str(call.name), input_hash, call.status == "ok", seconds(call.at)
                )
        ending = Ending(run.status or "abandoned", run.ended_ns // 1000 / 1e6)
        entry = Entry({"op": "run.end", "run": run.id}, late=lambda store: so_far.end_fields(store, ending))
        self._entries[run.namespace].append(entry)
        self._ended["runs"] += 1

    def write(self) -> Counter[str]:
        """Return once the rows are on disk, with the numbers of "calls" and "runs" that they end."""
        for namespace, entries in self._entries.items():
            writer = self._recorder.internal.writer_for(namespace)
            writer.sync(writer.write(entries))
        return self._ended

    def __bool__(self) -> bool:
        return bool(self._entries)
