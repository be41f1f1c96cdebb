"""What an adapter remembers while an agent works: the `Invocation`, and each `ToolRequest` of its model.

A framework's hooks lie at several depths. An outer one sees every request, also those that never reach a
tool. An inner one sees the tool run. Context variables lead from the inner hook to the outer one's state.
"""

from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self, TypeVar

from arcaeon_instrument._internal.ledger.canonical import error_text
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.dedup import Announcement, announcement
from arcaeon_instrument._internal.recording.events import ABSENT
from arcaeon_instrument._internal.recording.execution import enclosing
from arcaeon_instrument._internal.recording.notes import PausedCall, save_pauses
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.recording.runs import current_run
from arcaeon_instrument._internal.recording.workers import carried

T = TypeVar("T")
Values = Mapping[ContextVar[Any], Any]

_RANDOM_ID_LENGTH = 20  # The ids of the large providers are random, and longer than this.

_invocation: ContextVar["Invocation | None"] = ContextVar("arcaeon_invocation", default=None)
carried.extend([_invocation, announcement])  # A framework may run its tools in a thread pool.


def is_random(request_id: object) -> bool:
    """Return whether an id is unique by itself. Some models number their requests from 0 in each chat."""
    return len(str(request_id)) >= _RANDOM_ID_LENGTH


def _set(values: Values) -> Values:
    """Set context variables, and return their earlier values. Unlike tokens, these work in any context."""
    earlier = {variable: variable.get() for variable in values}
    for variable, value in values.items():
        variable.set(value)
    return earlier


async def steps_inside(values: Values, stream: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
    """Yield the items of `stream`, with the context variables set only while it works on one."""
    try:
        while True:
            earlier = _set(values)
            try:
                item = await anext(stream)
            except StopAsyncIteration:
                return
            finally:
                values = _set(earlier)
            yield item
    finally:
        await stream.aclose()


class Invocation:
    """One invocation of an agent, and its run. Use it in a `with` block, or pass its stream to `follow`."""

    def __init__(
        self,
        recorder: Recorder,
        via: str,
        agent: object,
        *,
        metadata: Mapping[str, Any] | None = None,
        conversation: object = None,
        pause_key: str | None = None,
        is_resuming: bool = False,
        resumes: PausedCall | None = None,
    ) -> None:
        """`pause_key` names the conversation. An invocation that `is_resuming` it gets its earlier values.

        If the framework says which paused call is being answered, pass that as `resumes`.
        """
        self.recorder = recorder
        self.via = via
        self.metadata = metadata
        self.conversation = conversation
        self.model: object = None  # These two describe the newest reply.
        self.provider: object = None
        self.status: str | None = None  # Set this once the agent has answered, paused or given up.
        self.pause_key = pause_key
        self.newest_calls: list[Call] = []  # These are the calls since the newest reply.
        if resumes is None and pause_key and is_resuming:
            resumes = recorder.find_pause(pause_key)
        self.run = recorder.start_run(
            str(agent or "agent"), via=via, metadata=metadata, counts_usage=True, resumes=resumes
        )
        self._values: Values = {_invocation: self, current_run: self.run.run, announcement: None}

    @staticmethod
    def current(via: str) -> "Invocation | None":
        found = _invocation.get()
        return found if found and found.via == via else None

    def count_reply(self, model: object, provider: object = None, **usage: Any) -> None:
        """Note which model has replied, and count its tokens. `usage` has keywords of `add_usage`."""
        self.model, self.provider = model, provider
        self.newest_calls = []
        self.run.add_usage(model=str(model), **usage)

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Make this the current invocation for one step of its work, without ending it."""
        earlier = _set(self._values)
        try:
            yield
        finally:
            self._values = _set(earlier)

    def __enter__(self) -> Self:
        self._earlier = _set(self._values)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _set(self._earlier)
        self.end(error)

    async def follow(
        self, stream: AsyncGenerator[T, None], watch: Callable[["Invocation", T], object]
    ) -> AsyncGenerator[T, None]:
        """Yield the agent's events, show each to `watch` first, and end the run with the stream."""
        steps = steps_inside(self._values, stream)
        try:
            async for event in steps:
                watch(self, event)
                yield event
        except BaseException as error:
            await steps.aclose()
            # Many callers stop reading once they have the answer, and that cancels nothing.
            self.end(None if isinstance(error, GeneratorExit) and self.status else error)
            raise
        self.end(None)

    def end(self, error: BaseException | None) -> None:
        pauses = [call.paused for call in self.newest_calls if call.paused]
        if pauses and self.pause_key:
            save_pauses(self.recorder.internal, self.pause_key, pauses[:1])
        self.newest_calls = []
        if error is None:
            self.run.end(self.status or "ok")
        else:
            self.run.fail(error)


class ToolRequest(Announcement):
    """A model's request for a tool, which becomes a call whether or not the tool runs.

    Inside its `with` block, the framework's own span for the request is not recorded as another call. So
    the adapter has to record the request there, with `new_call`. `details` are keywords of `recorder.call`.
    """

    def __init__(
        self,
        recorder: Recorder,
        via: str,
        tool: str,
        arguments: Any,
        tool_call_id: object,
        *,
        invocation: Invocation | None = None,
        **details: Any,
    ) -> None:
        super().__init__([tool])
        self.recorder = recorder
        self.via = via
        self.tool_call_id = tool_call_id
        self.call: Call | None = None  # This is the newest. A framework that retries makes several.
        self.resumes: PausedCall | None = None
        self._invocation = invocation = invocation or Invocation.current(via)
        self.thread = invocation and invocation.conversation  # The request's id may be unique only in here.
        self.details: dict[str, Any] = {"tool": tool, "arguments": arguments}
        if invocation:
            self.details |= {
                "run": invocation.run,
                "metadata": invocation.metadata,
                "conversation": invocation.conversation,
                "model": invocation.model,
                "provider": invocation.provider,
            }
        self.details |= details

    @property
    def pause_key(self) -> str:
        key: str | None = self.details.get("pause_key")
        if key:
            return key
        key = f"{self.via}/{self.tool_call_id}"
        tool = str(self.details["tool"])
        if is_random(str(self.tool_call_id).replace(tool, "")):
            return key
        # Some models number their requests from 0 in every conversation, as in `functions.refund:0`.
        return f"{key}/{self.thread}/{tool}/{self.details['arguments']}"

    @staticmethod
    def current(via: str) -> "ToolRequest | None":
        """Return the request that the current code serves, be it the framework's code or the tool's."""
        found = announcement.get()
        return found if isinstance(found, ToolRequest) and found.via == via else None

    @staticmethod
    def waiting(via: str) -> "ToolRequest | None":
        """Return the request that the framework is serving, unless the current code is inside its tool."""
        found = ToolRequest.current(via)
        return found if found and found.inside is enclosing() else None

    def new_call(self, **changes: Any) -> Call:
        resumes, self.resumes = self.resumes, None
        details = {**self.details, "pause_key": self.pause_key, **changes}
        self.call = self.recorder.call(
            via=self.via, tool_call_id=self.tool_call_id, resumes=resumes, **details
        )
        if self._invocation and self._invocation.pause_key:
            self._invocation.newest_calls.append(self.call)
        return self.call

    def find_pause(self) -> None:
        """Make the next call the resumption of this request's pause."""
        self.resumes = self.recorder.find_pause(self.pause_key)

    def decide(self, verdict: str, **answer: Any) -> None:
        """Record a person's answer to this request's pause. `answer` has keywords of `recorder.decide`."""
        if self.resumes is None:
            self.find_pause()
        self.recorder.decide(self.resumes, verdict, **answer)

    def skip(self, reason: str, told: Any = ABSENT) -> None:
        """Record that the tool did not run, unless the request is already recorded."""
        if self.call is None:
            self.new_call(tool_exists=reason != "unknown_tool").skip(reason, told)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        if error is not None:
            self.stopped_by(error)

    def stopped_by(self, error: BaseException) -> None:
        """Record that `error`, such as one from the user's own hook, ended the work on this request."""
        if self.call:
            self.call.fail(error)
        elif isinstance(error, Exception):
            self.skip("stopped", error_text(error))
        else:
            self.skip("cancelled")


def text_or_blocks(content: Any) -> Any:
    """Return the text of a result that is one block of text. Any other result is returned as it is."""
    match content:
        case [{"text": str(text)} as block] if block.keys() <= {"type", "text"}:
            return text
    return content
