"""Taking in spans that ran elsewhere, so that none is lost and none is recorded twice.

`Intake.parse` masks spans. `Intake.receive` then puts each on disk: as rows if its trace is ready, and
otherwise in the store's inbox, where `Intake.sweep` finds it when its time is due. `import` and
`ReplayedSpans` know when they have all their spans, so they use `save` and `finish` instead.

In the inbox, a trace is named "NAMESPACE served TRACE_ID" or "NAMESPACE imported TRACE_ID".
"""

import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import msgspec

from arcaeon_instrument._internal.adapters.otel.spans import ParsedSpan, Span, parse_span
from arcaeon_instrument._internal.adapters.otel.tree import Node, build_tree
from arcaeon_instrument._internal.adapters.otel.vocabularies import CALL_ROLES
from arcaeon_instrument._internal.adapters.receiver.otlp import Batch
from arcaeon_instrument._internal.adapters.receiver.trace import (
    ROOT_SECONDS,
    PendingTrace,
    is_spent,
    split_repeats,
)
from arcaeon_instrument._internal.forks import cached_property, reset_after_fork
from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.entries import Entry
from arcaeon_instrument._internal.ledger.names import any_matches
from arcaeon_instrument._internal.reading import pseudonym_in
from arcaeon_instrument._internal.recording.background import stragglers
from arcaeon_instrument._internal.recording.options import MAX_LABEL_CHARACTERS
from arcaeon_instrument._internal.recording.received import (
    ReceivedRows,
    Recorded,
    mask_values,
    prepare_store,
    storable_subjects,
)
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.recording.rows import is_plain_id, row_label
from arcaeon_instrument._internal.recording.scope import (
    EMPTY,
    PRIVATE_FIELDS,
    Scope,
    scope_in_span,
)
from arcaeon_instrument._internal.store.protocol import Inbox, PendingSpans, RecordedState, Store
from arcaeon_instrument.errors import ArcaeonError

MAX_WAITING_BYTES = 512 << 20
SPANS_PER_SAVE = 1000
_TRACES_PER_TRANSACTION = 200
_SAVED_SECONDS = 3600.0  # If whoever saved a trace does not finish it in this time, a sweep does.

SpansByTrace = dict[str, list[ParsedSpan]]  # The key is the trace's name in the inbox.

_encode_spans = msgspec.json.Encoder().encode
_decode_current_spans = msgspec.json.Decoder(list[ParsedSpan]).decode

logger = logging.getLogger("arcaeon_instrument")


class InboxFull(ArcaeonError):
    def __init__(self) -> None:
        super().__init__(
            f"{MAX_WAITING_BYTES >> 20} MiB of spans are waiting for their roots; send these later"
        )


class Sender(NamedTuple):
    """This says whose spans these are. Only a bearer key gives a `principal`, and it overrules the spans."""

    namespace: str
    principal: str | None = None

    @property
    def prefix(self) -> str:
        """Return the start of its traces' names. It omits the key, so that senders can share a trace."""
        return f"{self.namespace} {'served' if self.principal else 'imported'} "


class Intake:
    """This records received spans with a recorder. Any number of processes may do so in one store."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.written: Counter[str] = Counter()  # This counts the new "calls" and "runs".
        self.unreadable_spans = 0
        self._lately_added: dict[str, tuple[float, float]] = {}  # A namespace's waiting bytes, and the time.
        prepare_store(recorder)

    def parse(self, sender: Sender, spans: Iterable[Span]) -> SpansByTrace:
        """Return the readable spans, parsed and masked. This writes nothing, so any thread may do it."""
        now = time.time()
        by_trace_id: dict[int, list[ParsedSpan]] = defaultdict(list)
        # A model's span is parsed before the calls that it asked for, since it may name their arguments.
        for span in sorted(spans, key=lambda span: span.start_ns):
            try:
                parsed = self._parse_and_mask(span, sender)
            except Exception as error:  # Its message could quote the span's content.
                logger.error("The span %016x cannot be read: %s", span.span_id, type(error).__name__)
                self.unreadable_spans += 1
                continue
            parsed.received_at = now
            by_trace_id[span.trace_id].append(parsed)
        prefix = sender.prefix
        return {f"{prefix}{trace_id:032x}": parsed for trace_id, parsed in by_trace_id.items()}

    def receive(self, arrived: SpansByTrace) -> None:
        """Return once every span is on disk, as rows or in the inbox. After an error, it may be repeated."""
        now = time.time()
        with self.recorder.store.inbox() as inbox:
            rooted = inbox.rooted(arrived)
            rooted |= {name for name, spans in arrived.items() if any(span.is_top for span in spans)}
            if waiting := [name for name in arrived if name not in rooted]:
                self._add_waiting(inbox, {name: arrived[name] for name in waiting}, now)
            if rooted:
                self._advance(inbox, {name: arrived[name] for name in rooted}, now)

    def note_refusal(self, sender: Sender, why: str) -> None:
        """Log that a sender's data is lost for good, and return once a `gap` row says so."""
        logger.error("Spans for %r were refused, so calls may be missing: %r", sender.namespace, why[:300])
        gap = {"op": "gap", "calls": None, "since": None, "until": clock.now(), "reason": "spans_refused"}
        writer = self.recorder.internal.writer_for(sender.namespace)
        writer.sync(writer.write([Entry(gap)]))

    def sweep(self, now: float) -> bool:
        """Advance some of the traces that are due by `now`, and say whether there were any."""
        with self.recorder.store.inbox() as inbox:
            if names := inbox.due(now, _TRACES_PER_TRANSACTION):
                self._advance(inbox, {name: [] for name in names}, now)
        return bool(names)

    def save(self, sender: Sender, spans: Iterable[Span]) -> list[str]:
        """Put spans in the inbox without recording anything yet. Return their traces' names, for `finish`."""
        arrived = self.parse(sender, spans)
        due = time.time() + _SAVED_SECONDS
        with self.recorder.store.inbox() as inbox:
            inbox.add([_pack(name, parsed, due) for name, parsed in arrived.items()])
        return list(arrived)

    def finish(self, names: Iterable[str]) -> None:
        """Record these traces as they stand, without waiting for more spans."""
        for some in _in_chunks(names):
            with self.recorder.store.inbox() as inbox:
                self._advance(inbox, {name: [] for name in some}, time.time(), is_final=True)

    def _add_waiting(self, inbox: Inbox, arrived: SpansByTrace, now: float) -> None:
        """Store spans whose roots have not come. A full inbox refuses only the namespaces that filled it."""
        added: dict[str, float] = {}
        for namespace in {name.partition(" ")[0] for name in arrived}:
            size, then = self._lately_added.get(namespace, (0, now))
            added[namespace] = size * 0.5 ** (max(0, now - then) / ROOT_SECONDS)  # Old spans have left.
        if max(added.values()) > MAX_WAITING_BYTES / 32 and inbox.held() > MAX_WAITING_BYTES:
            raise InboxFull
        packed = [_pack(name, spans, now + ROOT_SECONDS) for name, spans in arrived.items()]
        inbox.add(packed)
        for pending in packed:
            added[pending.trace.partition(" ")[0]] += len(pending.notes)
        self._lately_added |= {namespace: (size, now) for namespace, size in added.items()}

    def _parse_and_mask(self, span: Span, sender: Sender) -> ParsedSpan:
        """Parse a span, and leave nothing in it that a row or an envelope could not hold."""
        parsed = parse_span(span, self.recorder.prices)
        parsed.is_top = span.parent_is_remote if span.parent_id else True
        if parsed.name:
            parsed.name = _label(parsed.name)
        if parsed.role != "other":
            parsed.service = _label(str(span.resource.get("service.name", "")))
        if parsed.schemas:
            parsed.schemas = {_label(name): digest for name, digest in parsed.schemas.items()}
        if parsed.tool_call_id and not is_plain_id(parsed.tool_call_id):
            parsed.values["tool_call_id"] = parsed.tool_call_id
            parsed.tool_call_id = None

        scope = parsed.scope.over(scope_in_span(span.resource))
        if sender.principal and (scope is not EMPTY or parsed.role in CALL_ROLES):
            principal = sender.principal if parsed.role in CALL_ROLES else None
            scope = scope._replace(namespace=None, principal=principal)
        if scope is not EMPTY:
            subjects = scope.subjects
            if subjects:
                subjects, parsed.pseudonyms = storable_subjects(self.recorder, subjects)
            parsed.values |= {name: value for name in PRIVATE_FIELDS if (value := getattr(scope, name))}
            namespace = scope.namespace and self.recorder.internal.writer_for(scope.namespace).namespace
            principal, version = (each and row_label(each) for each in (scope.principal, scope.agent_version))
            parsed.scope = Scope(subjects, namespace, principal, agent_version=version)

        if parsed.values:
            parsed.values = mask_values(self.recorder, parsed.values)
        return parsed

    def _advance(self, inbox: Inbox, arrived: SpansByTrace, now: float, *, is_final: bool = False) -> None:
        """Join new spans to their traces in the inbox, record what is ready, and put the traces back."""
        stored: SpansByTrace = defaultdict(list)
        for pending in inbox.take(arrived):
            spans = _decode_spans(pending.notes)
            if arrived[pending.trace] or not is_spent(spans, pending.due, now):
                stored[pending.trace] += spans
        traces = []
        for name, new_spans in arrived.items():
            # The new spans come last, so that they replace stored copies that have dropped their content.
            if spans := stored[name] + new_spans:
                *earlier, newest = split_repeats(spans)
                if earlier:
                    self._record_earlier(
                        inbox, [PendingTrace(name, each, now, is_final=True) for each in earlier]
                    )
                traces.append(PendingTrace(name, newest, now, is_final=is_final))
        self._record(inbox, traces)
        kept = (trace for trace in traces if not trace.can_be_forgotten)
        inbox.add([_pack(trace.name, trace.spans, trace.due, is_rooted=trace.is_rooted) for trace in kept])

    def _record_earlier(self, inbox: Inbox, traces: list[PendingTrace]) -> None:
        """Record traces that had the same id as a newer one.

        They share one fallback run. So each trace that may start it is written alone, and so is the first
        one that may end it.
        """
        for trace in traces:
            if trace.has_orphans:
                self._record(inbox, [trace])
        rooted = [trace for trace in traces if not trace.has_orphans]
        for group in (rooted[:1], rooted[1:]):
            if group:
                self._record(inbox, group)

    def _record(self, inbox: Inbox, traces: list[PendingTrace]) -> None:
        """Take traces through the steps that the module `trace` describes, with shared lookups and syncs."""
        look_up = partial(_look_up, inbox)
        recorded = look_up(traces)
        claimed: set[str] = set()
        if renamed := [trace for trace in traces if trace.avoid_taken_ids(recorded, claimed)]:
            recorded = {**recorded, **look_up(renamed)}

        call_rows = ReceivedRows(self.recorder)
        for trace in traces:
            trace.add_ready_calls(call_rows, recorded)
        self.written += call_rows.write()

        ending = {trace: runs for trace in traces if (runs := trace.runs_to_end())}
        if ending and call_rows:
            recorded = look_up(ending)  # A run's record has to include the calls that were just written.
        run_rows = ReceivedRows(self.recorder)
        for run in chain.from_iterable(ending.values()):
            run_rows.end_run(run, recorded)
        self.written += run_rows.write()

        for trace in traces:
            trace.release()


class ReplayedSpans:
    """This buffers finished spans that are passed to a processor, in any order or twice, and imports them.

    They are recorded at a flush, at exit, or once none has come for a while. If the store refuses them,
    they stay for the next try.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        recorder.internal.before_flush.append(self._record_all)
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._batch = Batch()
        self._saved_traces: set[str] = set()
        self._has_new_spans = False

    @cached_property
    def _intake(self) -> Intake:
        return Intake(self._recorder)

    def add(self, span: Span) -> None:
        with self._lock:
            self._batch.add(span)
            self._has_new_spans = True
            if len(self._batch.spans) % SPANS_PER_SAVE == 0:
                self._attempt(self._save)
        stragglers.run(self._record_if_quiet)

    def _record_if_quiet(self) -> None:
        had_new_spans, self._has_new_spans = self._has_new_spans, False
        if had_new_spans:
            stragglers.run(self._record_if_quiet)
        elif not self._attempt(self._record_all) and not stragglers.is_finished:
            stragglers.run(self._record_if_quiet)  # At exit, there is no later time to try again.

    def _save(self) -> None:
        if self._batch.spans:
            sender = Sender(self._recorder.namespace)
            self._saved_traces.update(self._intake.save(sender, self._batch.spans))
            self._batch = Batch()
            if self._intake.unreadable_spans:
                self._intake.note_refusal(sender, "a replayed span cannot be read")
                self._intake.unreadable_spans = 0

    def _record_all(self) -> None:
        with self._lock:
            self._has_new_spans = False
            self._save()
            if self._saved_traces:
                self._intake.finish(self._saved_traces)
                self._saved_traces = set()

    @staticmethod
    def _attempt(step: Callable[[], None]) -> bool:
        try:
            step()
        except (ArcaeonError, OSError) as error:
            logger.error("Replayed spans cannot be recorded now: %s", error)
            return False
        return True


def traces_in_inbox(store: Store, prefix: str) -> Iterator[str]:
    """Yield the names of the traces that start with `prefix`. The inbox is not held while this is paused."""
    names = [""]
    while names:
        with store.inbox() as inbox:
            names = inbox.traces(prefix, names[-1], _TRACES_PER_TRANSACTION)
        yield from names


def namespaces_in_inbox(store: Store, subjects: Iterable[str], patterns: Sequence[str]) -> set[str]:
    """Return each namespace, of those that match, for which spans of these subjects are waiting."""
    alias_of = partial(pseudonym_in, store)
    wanted = set(map(alias_of, subjects))
    found = set()
    for names in _in_chunks(traces_in_inbox(store, "")):
        with store.inbox() as inbox:
            waiting = inbox.take(names)
            inbox.add(waiting)
        for pending in waiting:
            spans = _decode_spans(pending.notes)
            if any(wanted.intersection(_pseudonyms_of(span, alias_of)) for span in spans):
                found.add(pending.trace.partition(" ")[0])
    return {namespace for namespace in found if any_matches(patterns or ["*"], namespace)}


def _look_up(inbox: Inbox, traces: Iterable[PendingTrace]) -> Recorded:
    """Return what the ledgers have of these traces. For a bearer key, only its own namespace counts."""
    by_sender: dict[tuple[str, str], list[PendingTrace]] = defaultdict(list)
    for trace in traces:
        namespace, source, _ = trace.name.split()
        by_sender[namespace, source].append(trace)
    recorded: dict[str, RecordedState] = {}
    for (namespace, source), own in by_sender.items():
        namespaces = {each for trace in own for each in trace.namespaces}
        found = inbox.recorded(namespaces, list(chain.from_iterable(trace.ids for trace in own)))
        is_free = source == "imported"  # An earlier import may have had a span that named another namespace.
        recorded |= {key: state for key, state in found.items() if is_free or state.namespace == namespace}
    return recorded


def _pseudonyms_of(span: ParsedSpan, alias_of: Callable[[str], str]) -> tuple[str, ...]:
    return tuple(map(alias_of, span.scope.subjects or ())) or span.pseudonyms


def erase_from_inbox(
    store: Store, subjects: Iterable[str], namespace: str, held: Collection[str]
) -> Iterator[str]:
    """Erase subjects from the spans that are waiting. Their calls are still recorded, without content.

    `held` has the pseudonyms of the subjects on legal hold. Yield a sentence about what has to stay.
    """
    alias_of = partial(pseudonym_in, store)
    erased = set(map(alias_of, subjects))
    staying = going_on = 0
    for names in _in_chunks(traces_in_inbox(store, f"{namespace} ")):
        with store.inbox() as inbox:
            stored = [(pending, _decode_spans(pending.notes)) for pending in inbox.take(names)]
            by_trace: SpansByTrace = defaultdict(list)
            for pending, spans in stored:
                by_trace[pending.trace] += spans
            rooted = {pending.trace for pending, _ in stored if pending.is_rooted}
            for name, spans in by_trace.items():
                if not any(erased.intersection(_pseudonyms_of(span, alias_of)) for span in spans):
                    continue
                staying += _erase_from_trace(spans, erased, held, alias_of)
                # Calls that were written early get the subject of a newer span only when that one is due.
                going_on += name not in rooted and {span.was_overdue for span in spans} == {True, False}
            inbox.add([pending._replace(notes=_encode_spans(spans)) for pending, spans in stored])
    if staying:
        yield f"{namespace}: waiting spans that stay, because of a legal hold: {staying:,}."
    if going_on:
        yield (
            f"{namespace}: long runs that are still going on, whose earlier calls may not have their subject "
            f"yet: {going_on:,}. Erase again once they have ended."
        )


def _erase_from_trace(
    spans: list[ParsedSpan], erased: set[str], held: Collection[str], alias_of: Callable[[str], str]
) -> int:
    """In a trace that names an erased subject, erase all content that is not known to be others' alone.

    What may be a held subject's stays too. Return the number of such spans.
    """
    pseudonyms = partial(_pseudonyms_of, alias_of=alias_of)
    everyone = {alias for span in spans for alias in pseudonyms(span)}
    of_others, on_hold = set(), set()
    for node in build_tree([Node(span) for span in spans]):
        named = (pseudonyms(each.span) for each in (node, *node.ancestors()))
        nearest = next(filter(None, named), None)
        if nearest and erased.isdisjoint(nearest):
            of_others.add((node.span.span_id, node.span.start_ns))
        elif any(alias in held for alias in nearest or everyone):
            on_hold.add((node.span.span_id, node.span.start_ns))
    staying = of_others | on_hold
    for span in spans:
        if (span.span_id, span.start_ns) in staying:
            continue
        span.values = (
            {"absent": {"arguments": "erased", "result": "erased"}} if span.role in CALL_ROLES else {}
        )
        if span.scope.subjects:
            span.pseudonyms = pseudonyms(span)
            span.scope = span.scope._replace(subjects=None)
    return len(on_hold)


def _decode_spans(stored: bytes) -> list[ParsedSpan]:
    """Read spans from the inbox. In stored format 1, a subject and a pseudonym are strings and not lists."""
    try:
        return _decode_current_spans(stored)
    except msgspec.ValidationError:
        spans = msgspec.json.decode(stored, type=list[dict[str, Any]])
    for span in spans:
        match span:
            case {"scope": [str(subject), *others]}:
                span["scope"] = [[subject], *others]
            case {"pseudonym": str(alias)}:
                span["pseudonym"] = [alias]
    return msgspec.convert(spans, list[ParsedSpan])


def _label(text: str) -> str:
    return row_label(text[: 8 * MAX_LABEL_CHARACTERS])  # Its cache would keep a huge text in memory.


def _pack(name: str, spans: list[ParsedSpan], due: float, *, is_rooted: bool = False) -> PendingSpans:
    """Encode spans for the inbox. They count towards its limit only while they wait for their root."""
    encoded = _encode_spans(spans)
    is_waiting = not is_rooted and not all(span.was_overdue for span in spans)
    return PendingSpans(name, due, is_rooted, len(encoded) if is_waiting else 0, encoded)


def _in_chunks(names: Iterable[str]) -> Iterator[list[str]]:
    remaining = iter(names)
    while chunk := list(islice(remaining, _TRACES_PER_TRANSACTION)):
        yield chunk
