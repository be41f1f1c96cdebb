"""`Call` and `RunHandle`: the objects through which an adapter records a tool call and an agent's run."""

import copy
import sys
import time
import warnings
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Self, TypeVar

from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.recording import dedup
from arcaeon_instrument._internal.recording.artefacts import bind_artefact
from arcaeon_instrument._internal.recording.blocks import Block, Entered, current_block
from arcaeon_instrument._internal.recording.core import RecorderCore
from arcaeon_instrument._internal.recording.events import ABSENT, Outcome, Request, outcome_of
from arcaeon_instrument._internal.recording.execution import Execution, Record, current_execution, enclosing
from arcaeon_instrument._internal.recording.notes import (
    PausedCall,
    paused_invocation,
    paused_with,
    resumption_of,
    save_pauses,
    scope_of,
)
from arcaeon_instrument._internal.recording.options import Price
from arcaeon_instrument._internal.recording.rows import Yielded, is_plain_id
from arcaeon_instrument._internal.recording.runs import OwnRun, Run, amount, is_count
from arcaeon_instrument._internal.recording.scope import EMPTY
from arcaeon_instrument.errors import InvalidInputError, InvalidTypeError, RecordingError

T = TypeVar("T")

LAZY_TYPES = (CoroutineType, GeneratorType, AsyncGeneratorType)  # `Call.follow` takes these.

_NEW = "new"
_STARTED = "started"  # `start` has returned.
_RUNNING = "running"  # The tool is inside the `with` block.
_FOLLOWING = "following"  # A generator or coroutine will end the call, and has not begun.
_ITERATING = "iterating"
_OVER = "over"


class Call:
    """One execution of a tool. `recorder.call` makes it, and writes nothing yet. There are three uses.

    **Around the tool.** Entering the block starts the call, and leaving it ends the call. An exception from
    the tool is recorded, and passes through unchanged. `async with` does the same without blocking the loop::

        with recorder.call("refund", arguments, via="toolkit") as call:
            call.result = refund(**arguments)

    **From two hooks.** Call `start` in the before hook, and keep the object. In the after hook, which may run
    in any thread or task, call `succeed`, `fail`, `cancel`, `pause`, `skip` or `end`.

    **Afterwards.** Ending a call that was not started records all of it at once. Do that for a call that
    never ran, and for one that is already over. The policy judges it, but nothing is raised.

    Starting raises `DeniedError` or `RecordingError` if the tool must not run, and the call is then over.
    Ending never fails because of the store, and only the first end counts.
    """

    __slots__ = (
        *("_core", "_execution", "_is_detached", "_is_remote", "_leader", "_outer", "_parent"),
        *("_pause_key", "_record", "_resumes", "_state", "artifact", "paused", "request", "result"),
    )

    def __init__(
        self,
        core: RecorderCore,
        request: Request,
        parent: "Call | None",
        same_as: "Call | None",
        resumes: PausedCall | None,
        pause_key: str | None,
        is_remote: bool,
    ) -> None:
        self.result: Any = ABSENT  # Set this inside the `with` block.
        self.artifact: Any = None  # This is for output that the model does not see.
        self.paused: PausedCall | None = None  # This is set when the call ends as `paused`.
        self.request = request  # This is internal.
        self._core = core
        self._parent = parent
        self._leader = same_as
        self._resumes = resumes
        self._pause_key = pause_key
        self._is_remote = is_remote
        self._is_detached = False
        self._execution: Execution | None = None
        self._record: Record | None = None
        self._state = _NEW

    @property
    def id(self) -> str | None:
        """The call's id in the ledger. It is None until the call is started or ended."""
        return self._execution.id if self._execution else None

    def __repr__(self) -> str:
        return f"<Call of {self.request.tool!r} via {self.request.via}: {self._state}>"

    # Starting

    def start(self, *, inline: bool = False) -> Self:
        """Apply the policy, and return once the start is on disk. If this raises, the tool must not run.

        Pass `inline=True` only if this thread or task goes straight on to run this one tool. Calls inside the
        tool then name this call as their parent and inherit its subject, and `attach()` works there. They
        do so until the call is ended, so end it on every path, also if the host skips its after hook.
        """
        self._prepare()
        self._admit()
        if not self._is_remote:
            self._make_findable(inline)
        return self

    async def start_async(self, *, inline: bool = False) -> Self:
        """Do what `start` does, without blocking the event loop."""
        self._prepare()
        await self._admit_async()
        if not self._is_remote:
            self._make_findable(inline)
        return self

    def observe(self) -> Self:
        """Record the start of a call that cannot be stopped, such as one that the model's provider runs.

        The policy judges the call, but nothing is raised, and this does not wait for the disk.
        """
        if self._state is _NEW:
            self._core.observe(self._find_execution(will_run=True), self.request)
            self._state = _STARTED
            if not self._is_remote:
                self._make_findable(inline=False)
        return self

    def __enter__(self) -> Self:
        if self._state is not _STARTED:
            self._prepare()
            self._admit()
        return self._enter()

    async def __aenter__(self) -> Self:
        if self._state is not _STARTED:
            self._prepare()
            await self._admit_async()
        return self._enter()

    def _prepare(self) -> None:
        """Find the execution and judge it. The start row is made here, and written by `_admit`."""
        if self._state is not _NEW:
            raise self._used_already()
        self._state = _OVER  # It stays so if the next step raises.
        self._record = self._core.prepare(self._find_execution(will_run=True), self.request)
        self._state = _STARTED

    def _admit(self) -> None:
        record, self._record = self._record, None
        if record:
            if self._state is _OVER:
                raise self._used_already()
            try:
                record.admit()
            except BaseException:
                self._state = _OVER
                raise

    async def _admit_async(self) -> None:
        record, self._record = self._record, None
        if record:
            if self._state is _OVER:
                raise self._used_already()
            try:
                await record.admit_async()
            except BaseException:
                self._state = _OVER
                raise

    def _used_already(self) -> RecordingError:
        return RecordingError(
            f"{self.request.tool} did not run, because this Call has been used already; "
            "call `recorder.call` again for each execution"
        )

    def _enter(self) -> Self:
        self._state = _RUNNING
        self._outer = current_execution.get()
        current_execution.set(self._execution)
        return self

    def _make_findable(self, inline: bool) -> None:
        """Let the observers inside the tool find this call, so that they do not record it again."""
        if inline:
            current_execution.set(self._execution)
        elif not self._leader:
            self._is_detached = True
            dedup.add_detached(self.request.via, self.execution)

    def _find_execution(self, *, will_run: bool) -> Execution:
        request = self.request
        parent = None
        if self._parent:
            parent = self._parent._execution
        elif not self._is_remote:
            parent = enclosing()
        if self._leader and self._leader._execution:
            execution = self._leader._execution
        elif self._is_remote:
            execution = dedup.new_execution(request, parent)
            execution.arguments = None  # Nobody will compare them, and they may be large.
        elif will_run:
            execution = dedup.find_or_start(request, parent)
        else:
            execution = dedup.find_or_start_finished(request, parent)
        if execution.owner is None and not execution.ended_ns:
            execution.owner = self._leader or self
        if self._resumes and not request.resumes:
            request.resumes = resumption_of(self._core, self._resumes)
            request.model = request.model or self._resumes.model
            request.provider = request.provider or self._resumes.provider
            if not execution.block:
                self._resume_invocation(self._resumes)
        self._execution = execution
        return execution

    # Ending

    def succeed(self, result: Any = ABSENT) -> None:
        """Record that the tool returned `result`."""
        self.end(Outcome("ok", result, artifact=self.artifact))

    def fail(self, error: Any) -> None:
        """Record that the tool failed. `error` is an exception, or the host's text or value for it.

        An exception that was declared to mean a pause, a cancellation or a result is recorded as that.
        """
        if isinstance(error, BaseException):
            self.end(outcome_of(error))
        else:
            self.end(Outcome("error", error=error, artifact=self.artifact))

    def cancel(self) -> None:
        """Record that the caller stopped waiting for the tool."""
        self.end(Outcome("cancelled"))

    def pause(self, question: Any = ABSENT) -> None:
        """Record that the call is waiting for a person. `paused` is then set. A resumption is a new call."""
        self.end(Outcome("paused", question))

    def skip(self, reason: str, error: Any = ABSENT) -> None:
        """Record that the tool never ran. `error` is what the model was told.

        `reason` is a fixed code, such as `unknown_tool`, `invalid_arguments`, `rejected` or `refused`.
        """
        self.end(Outcome("not_run", error=error, reason=reason))

    def end(self, outcome: Outcome) -> None:
        """Record any outcome. The five methods above are short forms of this one."""
        state, self._state = self._state, _OVER
        if state is _OVER:
            return
        execution = self._record_whole_call(outcome) if state is _NEW else self.execution
        leader = self._leader or self
        if leader._is_detached:
            dedup.remove_detached(leader.request.via, execution)
        if outcome.status == "paused":
            self.paused = self.reference()
            if execution.parent:
                execution.parent.paused_inside = True
            if self._pause_key is not None:
                save_pauses(self._core, self._pause_key, [self.paused])
        # If an outer observer saw the execution first, then its outcome is the one that counts.
        if execution.owner is leader:
            execution.end(outcome)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        current_execution.set(self._outer)
        if error is not None:
            self.end(outcome_of(error))
        elif self._state is _RUNNING:
            self.end(Outcome("ok", self.result, artifact=self.artifact))

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def end_if_interrupted(self, error: BaseException) -> None:
        """End a call whose `with` statement raised. An interrupt may have kept `__exit__` from doing that.

        The call would otherwise stay current, and later calls would take their parent and subject from it.
        """
        execution = self._execution
        if execution and execution.owner is self and self._state is not _FOLLOWING:
            if self.result is not ABSENT:
                execution.end(Outcome("ok", self.result, artifact=self.artifact))
            elif hasattr(self, "_outer"):
                execution.end(outcome_of(error))
            elif type(error).__name__ != "CancelledError":  # Then a thread may still be writing the start.
                execution.end(Outcome("not_run", reason="cancelled"))

    def _record_whole_call(self, outcome: Outcome) -> Execution:
        request = self.request
        request.observed_after = outcome.status in ("ok", "error", "cancelled")
        if outcome.status == "paused" and outcome.reason is None:
            outcome.reason = "proposed"  # This tells readers that the tool has not begun.
        if outcome.duration_ns:
            request.at_ns = time.time_ns() - outcome.duration_ns
        execution = self._find_execution(will_run=False)
        self._core.observe(execution, request, outcome)
        return execution

    # Tools whose work comes after they have returned

    def follow(self, work: T) -> T:
        """Return a wrapper of a generator, an async generator or a coroutine, which ends the call with it.

        The call then lasts until the work is done, even if a `with` block is left before. A generator's
        result is the list of what it yielded. If the call has not started, the policy is applied now, and the
        start is written before the first step.
        """
        given: Any = work
        if type(given) not in LAZY_TYPES:
            raise InvalidTypeError(f"follow takes a generator or a coroutine, not {type(given).__name__}")
        if self._state not in (_STARTED, _RUNNING):
            self._prepare()
        self._state = _FOLLOWING
        wrapper: Any
        if type(given) is CoroutineType:
            wrapper = self._await(given)
        else:
            # An outer observer sees only that a generator was returned, so this one takes the call over.
            self.execution.owner = self._leader or self
            wrapper = self._iterate(given) if type(given) is GeneratorType else self._iterate_async(given)
        weakref.finalize(wrapper, self._end_if_never_begun).atexit = False
        followed: T = wrapper
        return followed

    def _end_if_never_begun(self) -> None:
        """End the call of work that was dropped before its first step, which runs none of its own code."""
        if self._state is _FOLLOWING:
            self.skip("never_iterated")

    async def _await(self, coroutine: Awaitable[Any]) -> Any:
        await self._admit_async()
        self._state = _STARTED
        with self:
            self.result = await coroutine
        return self.result

    def _iterate(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        self._admit()
        self._state = _ITERATING
        yielded = Yielded()
        step: Callable[[Any], Any] = generator.send
        sent: Any = None
        while True:
            # Only the generator's own code is inside the call. Its consumer runs between the steps.
            outer = current_execution.get()
            current_execution.set(self._execution)
            try:
                item = step(sent)
            except StopIteration as stop:
                self.end(_outcome_of_stream(yielded, _if_closing(sent), stop.value))
                return stop.value
            except BaseException as error:
                self.end(_outcome_of_stream(yielded, error))
                raise
            finally:
                current_execution.set(outer)
            yielded.add(item)
            try:
                sent = yield item
                step = generator.send
            except BaseException as error:
                step, sent = generator.throw, error

    async def _iterate_async(self, generator: AsyncGenerator[Any, Any]) -> AsyncGenerator[Any, Any]:
        await self._admit_async()
        self._state = _ITERATING
        yielded = Yielded()
        step: Callable[[Any], Awaitable[Any]] = generator.asend
        sent: Any = None
        while True:
            outer = current_execution.get()
            current_execution.set(self._execution)
            try:
                item = await step(sent)
            except StopAsyncIteration:
                self.end(_outcome_of_stream(yielded, _if_closing(sent)))
                return
            except BaseException as error:
                self.end(_outcome_of_stream(yielded, error))
                raise
            finally:
                current_execution.set(outer)
            yielded.add(item)
            try:
                sent = yield item
                step = generator.asend
            except BaseException as error:
                step, sent = generator.athrow, error

    # Internal

    @property
    def execution(self) -> Execution:
        if self._execution is None:
            raise InvalidInputError(f"this call of {self.request.tool} has not been started or ended yet")
        return self._execution

    def reference(self) -> PausedCall:
        """Return what a decision or a resumption needs to know of this call."""
        execution = self.execution
        paused = paused_with(execution.scope, execution.start, execution.id)
        paused.is_asked = not execution.paused_inside
        # A name that is not a plain id counts as content, and a note holds none.
        names = (self.request.model, self.request.provider)
        paused.model, paused.provider = (str(name) if is_plain_id(name) else None for name in names)
        invocation = self._invocation()
        if invocation and not invocation.scope.is_about(execution.scope):
            paused.run = paused_invocation(invocation)
        return paused

    def _invocation(self) -> Block | None:
        """Return the block of the agent's invocation that this call is a step of."""
        around = self.request.block or current_block()
        return next((block for block in around.outward() if block.is_invocation), None)

    def _resume_invocation(self, paused: PausedCall) -> None:
        """Give the rest of a resumed invocation the values that it had before the pause."""
        invocation = self._invocation()
        if invocation and not invocation.is_resumed:
            invocation.resume(scope_of(self._core, paused.run or paused))

    def reopen(self, call_id: str) -> None:
        """Continue the call `call_id`, which another process started, so that it can be ended here."""
        execution = self._find_execution(will_run=True)
        execution.id = call_id
        self._core.reopen(execution, self.request)
        self._state = _STARTED


def _if_closing(sent: object) -> GeneratorExit | None:
    """Return the `GeneratorExit` that a generator was sent. One that returns after that did not finish."""
    return sent if isinstance(sent, GeneratorExit) else None


def _outcome_of_stream(yielded: Yielded, error: BaseException | None, returned: Any = None) -> Outcome:
    outcome = Outcome("ok") if error is None else outcome_of(error)
    outcome.result = yielded.result()
    outcome.artifact = returned
    return outcome


def attach(artefact: Any) -> Row:
    """Bind an artefact, or any source that `bind_artefact` takes, to the running call. Use it in a tool."""
    is_bound = isinstance(artefact, Mapping) and {"digest", "recipe", "source_meta"} <= artefact.keys()
    bound = copy.deepcopy(dict(artefact)) if is_bound else bind_artefact(artefact)
    if execution := enclosing():
        execution.attachments.append(bound)
    else:
        warnings.warn("attach() was called outside a recorded tool call, so nothing was bound", stacklevel=2)
    return bound


class RunHandle:
    """One invocation of an agent, as `recorder.start_run` gives it.

    Inside a `with` block, calls join the run by themselves, and leaving the block ends it. From hooks, pass
    the handle to `recorder.call(run=)`, and call `end` or `fail`. If the invocation joined a run that was
    already open, ending the handle leaves that run open.
    """

    def __init__(
        self,
        core: RecorderCore,
        prices: Mapping[str, Price],
        run: Run,
        own: OwnRun | None,
        block: Block,
        counts_usage: bool,
    ) -> None:
        self.id = run.id
        self.run = run  # This and `block` are internal.
        self.block = block
        self._core = core
        self._prices = prices
        self._own = own
        self._counted_inside = [enclosing()] if counts_usage else []
        run.counted_inside += self._counted_inside

    def add_usage(
        self,
        *,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        model: str | None = None,
        cost: float | None = None,
        cache_read_tokens: int | None = None,
        cache_write_tokens: int | None = None,
    ) -> None:
        """Count one model call. Without `cost`, the recorder's price for `model` is used, if it has one.

        `input_tokens` includes the tokens that were read from the provider's cache or written to it.
        A value that is missing or is not a valid number makes the run's total unknown. This never raises.
        """
        tokens = None
        if is_count(input_tokens) and is_count(output_tokens):
            tokens = (input_tokens or 0) + (output_tokens or 0)
            if cost is None and (price := self._prices.get(str(model))):
                cached = {"cache_read": cache_read_tokens, "cache_creation": cache_write_tokens}
                details = {name: count for name, count in cached.items() if is_count(count)}
                counts = {"input_tokens": input_tokens, "output_tokens": output_tokens}
                cost = price.of({**counts, "input_token_details": details})
        self.run.count_usage(self._core.writer_for(None), tokens, amount(cost))

    def end(self, status: str = "ok") -> None:
        """End the run as `ok`, `error`, `cancelled` or `paused`. Only the first end counts."""
        if status not in ("ok", "error", "cancelled", "paused"):
            raise InvalidInputError(f"status is {status!r}; use ok, error, cancelled or paused")
        self._stop_counting()
        if self._own:
            self._own.end(status)

    def fail(self, error: BaseException) -> None:
        """End the run with the status that `error` means. Only the error's type is stored."""
        self._stop_counting()
        if self._own:
            self._own.end_after(error)

    def __enter__(self) -> Self:
        self._entered = Entered(Block(EMPTY, self.block, run=self.run), sys._getframe(1))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._entered.leave()
        self._stop_counting()
        if self._own:
            self._own.end_after(error)

    async def __aenter__(self) -> Self:
        self._entered = Entered(Block(EMPTY, self.block, run=self.run), sys._getframe(1))
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def _stop_counting(self) -> None:
        if self._counted_inside:
            self.run.counted_inside.remove(self._counted_inside.pop())
