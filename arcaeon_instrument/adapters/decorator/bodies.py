"""Running a tool's body inside its call: a function, a coroutine, or a generator of either kind."""

import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from arcaeon_instrument.recording.events import Outcome, outcome_of
from arcaeon_instrument.recording.execution import Execution, Record, current_execution
from arcaeon_instrument.recording.streams import Yielded


class Body:
    """One decorated invocation. As a context manager it makes the call current, and ends it on an error."""

    __slots__ = ("_execution", "_outer", "_record", "_waiting")

    def __init__(self, execution: Execution, record: Record | None) -> None:
        self._execution = execution
        self._record = record
        if execution.owner is None:
            execution.owner = self

    def __enter__(self) -> None:
        self._outer = current_execution.get()
        current_execution.set(self._execution)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        current_execution.set(self._outer)
        if error is not None:
            self._end(outcome_of(error))

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._admit()
        with self:
            result = function(*args, **kwargs)
        if type(result) is CoroutineType:
            return self._later(self.wait(lambda: result))
        if type(result) in (GeneratorType, AsyncGeneratorType):
            return self.iterate(result)
        self._end(Outcome("ok", result))
        return result

    async def wait(self, start: Callable[[], Awaitable[Any]]) -> Any:
        await self._admit_async()
        with self:
            result = await start()
        self._end(Outcome("ok", result))
        return result

    def iterate(self, generator: Any) -> Any:
        """Its body runs after its caller has returned, so the call is this one's to end."""
        self._execution.owner = self
        return self._later(
            self._steps(generator) if type(generator) is GeneratorType else self._async_steps(generator)
        )

    def _later(self, work: Any) -> Any:
        self._waiting = True
        weakref.finalize(work, self._dropped).atexit = False
        return work

    def _dropped(self) -> None:
        """Work that is dropped before its first step never runs its own clean-up."""
        if self._waiting:
            self._end(Outcome("not_run", reason="never_iterated"))

    def _steps(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        self._admit()
        yielded = Yielded()
        step: Callable[[Any], Any] = generator.send
        sent: Any = None
        while True:
            outer = current_execution.get()
            current_execution.set(self._execution)
            try:
                item = step(sent)
            except StopIteration as stop:
                self._end(_stream_outcome(_closing(sent), yielded, stop.value))
                return stop.value
            except BaseException as error:
                self._end(_stream_outcome(error, yielded))
                raise
            finally:
                current_execution.set(outer)
            yielded.add(item)
            try:
                step, sent = generator.send, (yield item)
            except BaseException as error:
                step, sent = generator.throw, error

    async def _async_steps(self, generator: AsyncGenerator[Any, Any]) -> AsyncGenerator[Any, Any]:
        await self._admit_async()
        yielded = Yielded()
        step: Callable[[Any], Awaitable[Any]] = generator.asend
        sent: Any = None
        while True:
            outer = current_execution.get()
            current_execution.set(self._execution)
            try:
                item = await step(sent)
            except StopAsyncIteration:
                self._end(_stream_outcome(_closing(sent), yielded))
                return
            except BaseException as error:
                self._end(_stream_outcome(error, yielded))
                raise
            finally:
                current_execution.set(outer)
            yielded.add(item)
            try:
                step, sent = generator.asend, (yield item)
            except BaseException as error:
                step, sent = generator.athrow, error

    def _admit(self) -> None:
        record, self._record, self._waiting = self._record, None, False
        if record:
            record.admit()

    async def _admit_async(self) -> None:
        record, self._record, self._waiting = self._record, None, False
        if record:
            await record.admit_async()

    def _end(self, outcome: Outcome) -> None:
        if self._execution.owner is self:
            self._execution.end(outcome)


def _closing(sent: object) -> GeneratorExit | None:
    """A generator that returns because it is being closed did not finish."""
    return sent if isinstance(sent, GeneratorExit) else None


def _stream_outcome(error: BaseException | None, yielded: Yielded, returned: Any = None) -> Outcome:
    outcome = Outcome("ok") if error is None else outcome_of(error)
    outcome.result, outcome.artifact = yielded.result(), returned
    return outcome
