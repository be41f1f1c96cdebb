"""One execution of a tool, and its record in each ledger.

Several observers may see the same `Execution`, and several recorders may write it. It has one `Record` for
each ledger. The record writes the start row before the tool runs, and the end row afterwards.
"""

import os
import sys
import time
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, cast

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.interrupts import is_interrupt
from arcaeon_instrument._internal.ledger.entries import Entry
from arcaeon_instrument._internal.recording.background import in_asyncio, waiters
from arcaeon_instrument._internal.recording.blocks import Block, finders, pending_change
from arcaeon_instrument._internal.recording.events import ABSENT, Outcome, Request
from arcaeon_instrument._internal.recording.rows import Rows, StartRow
from arcaeon_instrument._internal.recording.scope import EMPTY, Scope
from arcaeon_instrument._internal.recording.writer import RetryingWriter
from arcaeon_instrument._internal.store.protocol import WouldBlock
from arcaeon_instrument.errors import RecordingError

if TYPE_CHECKING:
    from arcaeon_instrument._internal.recording.late import WrittenCall


class Execution:
    """One run of a tool, however many observers see it. Its `id` is the call's id in every ledger."""

    run: Any = None
    scope = EMPTY  # These are the call's own values.
    block: Block | None = None  # This gives values to the code inside the call.
    ambient = EMPTY  # These were the values of the context in which the call started.
    start: StartRow | None = None  # This is the start row in the first ledger, if it has private values.
    paused_inside = False  # If this call pauses too, the question is about the inner call.
    owner: object = None  # The `Call` whose outcome counts. A span decides only if there is none.
    ended_ns = 0

    # `dedup` recognises the execution by these.
    observers: tuple[object, ...] = ()  # Spans are not listed here.
    functions: tuple[Any, ...] = ()  # This holds each observer's `Request.function`.
    is_in_function = False  # A decorator has seen the tool's own function start.
    arguments: Any = None
    tool_call_id: object = None
    taken_by: dict[str, object]  # Only a detached call has this. The key is a later observer's `via`.
    span_id = 0  # The first span that describes the execution.
    span_ns = 0  # The latest start of such a span, by the span's own clock.

    def __init__(self, tool: str, via: str, parent: "Execution | None") -> None:
        self.id = os.urandom(16).hex()
        self.tool = tool
        self.via = via
        self.parent = parent
        self.parent_id: str | None = parent.id if parent else None
        self.began_ns = time.time_ns()
        # The key is a writer's destination. Once the call is over, only the keys are kept.
        self.records: dict[tuple[str, str], Record | None] = {}
        self.attachments: list[Any] = []

    def end(self, outcome: Outcome) -> None:
        """Write the end row in each ledger. Only the first end counts. This raises only an interrupt."""
        if self.ended_ns:
            return
        records = [record for record in self.records.values() if record]
        self.ended_ns = time.time_ns()
        try:
            self.records = dict.fromkeys(self.records)
            for record in records:
                record.end(outcome)
        except BaseException:  # The tool has run, so an interrupt must not cost the call its end.
            for record in records:
                record.end(outcome)
            raise
        # The execution may be remembered for a long time, so it lets go of its values and secrets.
        self.attachments = []
        self.functions = ()
        self.arguments = self.tool_call_id = self.owner = self.start = None


current_execution: ContextVar[Execution | None] = ContextVar("arcaeon_execution", default=None)

# A span processor cannot set a context variable. So for a call that only a span shows, this maps the id of
# each open span inside the call to its execution.
by_span: dict[int, Execution] = {}


def still_running(execution: Execution | None) -> Execution | None:
    """Return `execution`, or else its nearest ancestor that has not ended."""
    while execution and execution.ended_ns:
        execution = execution.parent
    return execution


def _block_of_current_call() -> Block | None:
    execution = still_running(current_execution.get())
    return execution.block if execution else None


finders.append(_block_of_current_call)


def current_span() -> Any:
    """Return the current span, or None. Until the program has imported OpenTelemetry, there is none."""
    trace: Any = sys.modules.get("opentelemetry.trace")
    if (no_span := getattr(trace, "INVALID_SPAN", None)) is None:  # It may also be only half imported.
        return None
    span = trace.get_current_span()
    return None if span is no_span else span


def enclosing(span_id: int | None = None) -> Execution | None:
    """Return the innermost running call around the current code, or around the span `span_id`."""
    if change := pending_change.get():
        change()
    found = still_running(current_execution.get())
    if by_span:
        if span_id is None:
            span = current_span()
            span_id = 0 if span is None else span.get_span_context().span_id
        spanned = still_running(by_span.get(span_id))
        if spanned and (found is None or spanned.began_ns > found.began_ns):
            return spanned
    return found


class Record:
    """An execution's two rows in one ledger.

    An observer that can stop the tool writes the start with `admit` or `admit_async`. Any other observer
    uses `write_without_waiting`. `Execution.end` writes the end.
    """

    policies: tuple[str, ...] = ()  # The digests of those that had a chance to stop the call.
    # The spans around the call may add to the values that this has.
    in_spans: "WrittenCall | None" = None
    is_only_observed = False  # The start was written by an observer that does not wait for the disk.

    def __init__(
        self,
        execution: Execution,
        request: Request,
        scope: Scope,
        rows: Rows,
        writer: RetryingWriter,
        fails_closed: bool,
    ) -> None:
        self._execution = execution
        self._rows = rows
        self._writer = writer
        self._fails_closed = fails_closed
        self._forks = forks.depth
        self._lacks_arguments = request.arguments is ABSENT
        self._lacks_id = request.tool_call_id is None
        self._lacks_provider = request.provider is None
        self._scope = scope
        self._lacks_conversation = request.conversation is None
        self._late: dict[str, Any] = {}  # The values that became known after the start row was made.
        self._state = "new"  # It is "open" once the start is written, and then "over".
        self._mark: int | None = None
        at_ns = request.at_ns or time.time_ns()
        self._start = [rows.start(request, scope, writer.namespace, execution.parent_id, at_ns)]
        self._started_ns = time.perf_counter_ns()

    def admit(self) -> None:
        """Return once the start is as durable as the options ask. If this raises, the tool must not run."""
        try:
            if self._state == "new":
                self._write_start(wait=True)
            if self._state == "open":
                if self._mark is None:
                    self._writer.flush()  # The start was written without waiting, so it may still be held.
                elif self._writer.durable:
                    self._writer.sync(self._mark)
        except BaseException as error:
            if is_interrupt(error):
                self._end_as_abandoned()
                raise
            self._handle_failed_start(cast(Exception, error))
        self._started_ns = time.perf_counter_ns()

    async def admit_async(self) -> None:
        """Do what `admit` does, without blocking the event loop."""
        if self._state == "new":
            try:
                self._write_start(wait=False)
            except WouldBlock:
                pass
            except BaseException as error:
                if is_interrupt(error):
                    self._end_as_abandoned()
                    raise
                self._handle_failed_start(cast(Exception, error))
                return
            else:
                if not self._writer.durable or (in_asyncio() and await self._try_shared_sync()):
                    return
        waiting = waiters.submit(self.admit) if in_asyncio() else None
        if waiting is None:
            self.admit()
            return
        import asyncio  # A program without an event loop is spared this import.

        try:
            await asyncio.wrap_future(waiting)
        except asyncio.CancelledError:
            waiting.add_done_callback(lambda _: self._end_as_abandoned())
            raise

    def write_without_waiting(self, outcome: Outcome | None = None) -> None:
        """Write the start or, with `outcome`, the whole call. This never raises."""
        self.is_only_observed = True
        if outcome is None:
            self._state = "open" if self._writer.write_or_hold(self._start) else "over"
        else:
            self._state = "over"
            end = self._rows.end(outcome, outcome.duration_ns or 0, {})
            self._writer.write_or_hold([*self._start, end])

    def skip_start(self) -> None:
        """Take the start row as written, because another process wrote it."""
        self._state = "open"
        self._start = []

    def add_verdict(self, policy: dict[str, Any]) -> None:
        """Put a verdict in the end row, because it came after the start row was made."""
        self._rows.late_policy = policy

    def learn(self, request: Request, scope: Scope) -> None:
        """Keep for the end row what a second observer knows and the first one did not."""
        self._rows.hide(request)
        self._rows.set_subjects(scope.subjects)
        if self._lacks_arguments and request.arguments is not ABSENT:
            self._lacks_arguments = False
            self._late["arguments"] = self._rows.copy(request.arguments)
        if self._lacks_id and request.tool_call_id is not None:
            self._lacks_id = False
            self._late["tool_call_id"] = self._rows.copy(request.tool_call_id)
        if self._lacks_conversation and request.conversation is not None:
            self._lacks_conversation = False
            self._late["conversation"] = self._rows.copy(request.conversation)
        # A span may get its attributes after it has started.
        if scope is not self._scope:
            for name in ("on_behalf_of", "attributes"):
                if getattr(scope, name) != getattr(self._scope, name):
                    self._late[name] = getattr(scope, name)
        if self._lacks_provider and request.provider is not None:
            self._lacks_provider = False
            self._late["provider"] = self._rows.copy(request.provider)

    def end(self, outcome: Outcome) -> None:
        state, self._state = self._state, "over"
        if state == "new" and self._start[0].is_stored:  # An interrupt came just after the write.
            state = "open"
        # If the tool forked, the child leaves the end row to its parent.
        if state == "open" and self._forks == forks.depth:
            end = None
            try:
                end = [self._end_row(outcome)]
                self._writer.write_or_hold(end)
            except BaseException:  # This is an interrupt. The writer skips the row if it already has it.
                self._writer.write_or_hold(end or [self._end_row(outcome)])
                raise

    def _end_row(self, outcome: Outcome) -> Entry:
        duration_ns = outcome.duration_ns or time.perf_counter_ns() - self._started_ns
        if self._execution.attachments:
            self._late["attachments"] = self._execution.attachments
        return self._rows.end(outcome, duration_ns, self._late)

    def _write_start(self, *, wait: bool) -> None:
        self._mark = self._writer.write(self._start, wait=wait)
        self._state = "open"
        self._start = []

    async def _try_shared_sync(self) -> bool:
        try:
            await self._writer.sync_async()
        except BaseException as error:
            if not is_interrupt(error):
                return False  # `admit` then tries for this call alone, and handles the error.
            self._end_as_abandoned()
            raise
        self._started_ns = time.perf_counter_ns()
        return True

    def _end_as_abandoned(self) -> None:
        """Record that the caller gave up before the tool could run."""
        self._execution.end(Outcome("not_run", reason="cancelled"))

    def _handle_failed_start(self, error: Exception) -> None:
        if self._fails_closed:
            raise refuse(self._execution, error) from error
        if self._state == "new":
            self._state = "over"
            self._writer.note_gap("write_failed", error)
        else:
            self._writer.sync_soon()


def refuse(execution: Execution, error: Exception) -> RecordingError:
    """End a call whose start could not be recorded. Return the error that stops its tool."""
    execution.end(Outcome("not_run", reason="not_recorded"))
    cause = str(error) or "this thread was interrupted while writing to the same ledger"
    return RecordingError(f"{execution.tool} did not run, because the call could not be recorded: {cause}")
