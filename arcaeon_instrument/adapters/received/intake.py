"""Taking spans in. When `take` returns, each is on disk: as rows, or masked in the inbox."""

import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from itertools import islice

import msgspec

from arcaeon_instrument.adapters.received.repeats import executions_in
from arcaeon_instrument.adapters.received.sender import Sender, masked_note
from arcaeon_instrument.adapters.received.trace import ROOT_SECONDS, Trace, is_spent
from arcaeon_instrument.adapters.spans.notes import Note, Span
from arcaeon_instrument.errors import ArcaeonError
from arcaeon_instrument.ledger.entries import Entry
from arcaeon_instrument.recording.recorder import Recorder
from arcaeon_instrument.store.protocol import Inbox, Parcel

MAX_HELD_BYTES = 512 << 20
_TRACES_AT_ONCE = 200

Arrivals = dict[str, list[Note]]  # by the name of their trace

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(list[Note]).decode


class Overloaded(ArcaeonError):
    def __init__(self) -> None:
        super().__init__(f"{MAX_HELD_BYTES >> 20} MiB of spans are waiting for their roots; send these later")


class Intake:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.calls = self.runs = 0  # newly recorded
        with closing(recorder.store.writer(recorder.namespace)) as writer:
            writer.settle()  # makes the store and its keys, which masking needs

    def read(self, sender: Sender, spans: Iterable[Span]) -> Arrivals:
        """Touches no file, so any thread may do it."""
        now, prefix = time.time(), sender.prefix
        by_id: dict[int, list[Note]] = defaultdict(list)
        for span in sorted(spans, key=lambda span: span.start_ns):  # a model's request before its call
            by_id[span.trace_id].append(masked_note(span, sender, self.recorder, now))
        return {f"{prefix}{trace_id:032x}": notes for trace_id, notes in by_id.items()}

    def take(self, arrivals: Arrivals, *, only_keep: bool = False) -> None:
        """With `only_keep`, nothing is recorded before `finish`."""
        now = time.time()
        with self.recorder.store.inbox() as inbox:
            rooted = (
                set()
                if only_keep
                else inbox.rooted(arrivals)
                | {name for name, notes in arrivals.items() if any(note.is_top for note in notes)}
            )
            if waiting := [name for name in arrivals if name not in rooted]:
                if not only_keep and inbox.held() > MAX_HELD_BYTES:
                    raise Overloaded
                due = now + ROOT_SECONDS * (60 if only_keep else 1)
                inbox.add([_parcel(name, arrivals[name], due, is_rooted=False) for name in waiting])
            if rooted:
                self._advance(inbox, {name: arrivals[name] for name in rooted}, now, is_final=False)

    def sweep(self, now: float) -> bool:
        """Deal with some of the traces that are due by `now`. False if none is."""
        with self.recorder.store.inbox() as inbox:
            if due := inbox.due(now, _TRACES_AT_ONCE):
                self._advance(inbox, {name: [] for name in due}, now, is_final=False)
        return bool(due)

    def finish(self, sender: Sender) -> None:
        """Record all that a sender has given, without waiting for more."""
        names = [""]
        while names:
            with self.recorder.store.inbox() as inbox:
                if names := inbox.traces(sender.prefix, names[-1], _TRACES_AT_ONCE):
                    self._advance(inbox, {name: [] for name in names}, time.time(), is_final=True)

    def finish_traces(self, names: Iterable[str]) -> None:
        """`finish`, for these alone."""
        left = iter(names)
        while some := list(islice(left, _TRACES_AT_ONCE)):
            with self.recorder.store.inbox() as inbox:
                self._advance(inbox, {name: [] for name in some}, time.time(), is_final=True)

    def _advance(self, inbox: Inbox, arrivals: Arrivals, now: float, *, is_final: bool) -> None:
        kept: Arrivals = defaultdict(list)
        for parcel in inbox.take(arrivals):
            notes = _decode(parcel.notes)
            if arrivals[parcel.trace] or not is_spent(notes, parcel.due, now):
                kept[parcel.trace] += notes
        # The newest copy of a span counts, since an older one may have given up its content.
        executions = {
            name: executions_in(whole) for name, notes in arrivals.items() if (whole := kept[name] + notes)
        }
        for name, (*earlier, _) in executions.items():
            if earlier:
                self._record_in_turn(inbox, [Trace(name, notes, now, is_final=True) for notes in earlier])
        traces = [Trace(name, each[-1], now, is_final=is_final) for name, each in executions.items()]
        self._record(inbox, traces)
        inbox.add(
            [
                _parcel(trace.name, [node.note for node in trace.nodes], trace.due, is_rooted=trace.is_rooted)
                for trace in traces
                if not trace.is_over
            ]
        )

    def _record_in_turn(self, inbox: Inbox, executions: list[Trace]) -> None:
        """They share one run for spans without a root. Any that may open it, or end it, goes alone."""
        rooted = [each for each in executions if not each.has_loose_spans]
        turns = [*([each] for each in executions if each.has_loose_spans), rooted[:1], rooted[1:]]
        for turn in filter(None, turns):
            self._record(inbox, turn)

    def _record(self, inbox: Inbox, traces: list[Trace]) -> None:
        namespaces = {namespace for trace in traces for namespace in trace.namespaces}
        receipts = inbox.receipts(namespaces, [each for trace in traces for each in trace.ids])
        claimed: set[str] = set()
        if renamed := [trace for trace in traces if trace.avoid_taken_ids(receipts, claimed)]:
            receipts |= inbox.receipts(namespaces, [each for trace in renamed for each in trace.ids])
        written = self._write(each for trace in traces for each in trace.starts(self.recorder, receipts))
        if ending := [(trace, runs) for trace in traces if (runs := trace.runs_to_end(receipts))]:
            if written:
                receipts = inbox.receipts(namespaces, [each for trace, _ in ending for each in trace.ids])
            self._write(
                (run.namespace, [run.end(receipts[run.id], trace.recorded_calls(run, receipts))])
                for trace, runs in ending
                for run in runs
            )
        for trace in traces:
            trace.release()

    def _write(self, rows: Iterable[tuple[str, list[Entry]]]) -> bool:
        by_namespace: dict[str, list[Entry]] = defaultdict(list)
        for namespace, entries in rows:
            by_namespace[namespace] += entries
        for namespace, entries in by_namespace.items():
            channel = self.recorder.channel_for(namespace)
            channel.sync(channel.write(entries))
            ops = [entry.row["op"] for entry in entries]
            self.calls, self.runs = self.calls + ops.count("tool.end"), self.runs + ops.count("run.end")
        return bool(by_namespace)


def _parcel(name: str, notes: list[Note], due: float, *, is_rooted: bool) -> Parcel:
    encoded = _encode(notes)
    holds = not all(note.was_overdue for note in notes) and not is_rooted
    return Parcel(name, due, is_rooted, len(encoded) if holds else 0, encoded)
