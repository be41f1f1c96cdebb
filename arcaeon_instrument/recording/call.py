"""One call on its way into one ledger."""

import time
from typing import Any

from arcaeon_instrument import forks
from arcaeon_instrument.errors import RecordingError
from arcaeon_instrument.recording.background import in_asyncio, waiters
from arcaeon_instrument.recording.channel import Channel
from arcaeon_instrument.recording.events import ABSENT, Outcome, Request
from arcaeon_instrument.recording.execution import Execution
from arcaeon_instrument.recording.loop_syncs import synced
from arcaeon_instrument.recording.rows import Rows
from arcaeon_instrument.recording.scope import Scope
from arcaeon_instrument.store.protocol import WouldBlock


class Call:
    """Write its start with `admit`, `admit_async` or `note`, then `end` it."""

    __slots__ = (
        *(
            "_channel",
            "_fails_closed",
            "_late",
            "_mark",
            "_forks",
            "_rows",
            "_start",
            "_started_ns",
            "_state",
        ),
        *("_lacks", "destination", "execution", "gates"),
    )

    def __init__(
        self,
        execution: Execution,
        request: Request,
        scope: Scope,
        rows: Rows,
        channel: Channel,
        fails_closed: bool,
    ) -> None:
        self.execution = execution
        self.destination = channel.destination
        self._lacks = _unknown_in(request)
        self.gates: tuple[object, ...] = ()  # the policies that have had their chance to stop it
        self._rows = rows
        self._channel = channel
        self._fails_closed = fails_closed
        self._forks = forks.depth
        self._late: dict[str, Any] = {}
        self._state = "new"  # then "open", then "over"
        self._mark: int | None = None
        at_ns = request.at_ns or time.time_ns()
        self._start = [rows.start(request, scope, channel.namespace, execution.parent_id, at_ns)]
        self._started_ns = time.perf_counter_ns()

    def admit(self) -> None:
        """Return once the start is as durable as was asked for. If this raises, the tool must not run."""
        try:
            if self._state == "new":
                self._write_start(wait=True)
            if self._state == "open":
                if self._mark is None:
                    self._channel.flush()  # another observer noted the start, and it may be held
                elif self._channel.durable:
                    self._channel.sync(self._mark)
        except Exception as error:
            self._failed(error)
        except BaseException:
            self.abandon()
            raise
        self._started_ns = time.perf_counter_ns()

    async def admit_async(self) -> None:
        """`admit`, with any waiting done off the event loop."""
        try:
            if self._state == "new":
                self._write_start(wait=False)
                if not self._channel.durable or (in_asyncio() and await self._shares_a_sync()):
                    return
        except WouldBlock:
            pass
        except Exception as error:
            self._failed(error)
            return
        waiting = waiters.submit(self.admit) if in_asyncio() else None
        if waiting is None:
            self.admit()
            return
        import asyncio

        try:
            await asyncio.wrap_future(waiting)
        except asyncio.CancelledError:
            waiting.add_done_callback(lambda _: self.abandon())
            raise

    async def _shares_a_sync(self) -> bool:
        try:
            succeeded = await synced(self._channel.sync_all)
        except BaseException:
            self.abandon()
            raise
        self._started_ns = time.perf_counter_ns()
        return succeeded

    def note(self, outcome: Outcome | None = None) -> None:
        """Write the start, or the whole call, for an observer that cannot stop the tool. Never raises."""
        if outcome is None:
            self._state = "open" if self._channel.write_or_hold(self._start) else "over"
        else:
            self._state = "over"
            self._channel.write_or_hold([*self._start, self._rows.end(outcome, outcome.duration_ns or 0, {})])

    def judged_again(self, policy: dict[str, Any]) -> None:
        self._rows.late_policy = policy

    def carry_on(self) -> None:
        """Another process wrote the start."""
        self._state, self._start = "open", []

    def learn(self, request: Request, scope: Scope) -> None:
        """Keep, for the end row, what a second observer knows and the first did not."""
        self._rows.hide(request.injected)
        self._rows.concerns(scope.subject)
        if self._lacks != (still_unknown := _unknown_in(request)):
            for name in self._lacks - still_unknown:
                self._late[name] = self._rows.copy(getattr(request, name))
            self._lacks &= still_unknown

    def end(self, outcome: Outcome) -> None:
        """Only the first end counts. Never raises."""
        state, self._state = self._state, "over"
        if state == "open" and self._forks == forks.depth:  # a forked child leaves it to its parent
            duration_ns = outcome.duration_ns or time.perf_counter_ns() - self._started_ns
            if self.execution.attachments:
                self._late["attachments"] = self.execution.attachments
            self._channel.write_or_hold([self._rows.end(outcome, duration_ns, self._late)])

    def abandon(self) -> None:
        """The caller gave up before the tool could run."""
        self.execution.end(Outcome("not_run", reason="cancelled"))

    def _write_start(self, *, wait: bool) -> None:
        self._mark = self._channel.write(self._start, wait=wait)
        self._state, self._start = "open", []

    def _failed(self, error: Exception) -> None:
        if self._fails_closed:
            self.execution.end(Outcome("not_run", reason="not_recorded"))
            raise refusal(self.execution.tool, error) from error
        if self._state == "new":
            self._state = "over"
            self._channel.note_gap("write_failed", error)
        else:
            self._channel.sync_soon()


def _unknown_in(request: Request) -> set[str]:
    unknown = {"arguments"} if request.arguments is ABSENT else set()
    if request.tool_call_id is None:
        unknown.add("tool_call_id")
    if request.conversation is None:
        unknown.add("conversation")
    return unknown


def refusal(tool: str, error: Exception) -> RecordingError:
    cause = str(error) or "this thread was interrupted while writing to the same ledger"
    return RecordingError(f"{tool} did not run, because the call could not be recorded: {cause}")
