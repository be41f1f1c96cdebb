"""What an adapter remembers while an agent works: the `Invocation`, and each `ToolRequest` of its model.

A framework's hooks lie at several depths. An outer one sees every request, also those that never reach a
tool. An inner one sees the tool run. Context variables lead from the inner hook to the outer one's state.
"""

import re
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from inspect import isasyncgen, iscoroutine, isgenerator
from typing import Any, Self

from arcaeon_instrument._internal.adapters.hooks import never_raises
from arcaeon_instrument._internal.ledger.canonical import error_text
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.dedup import Announcement, announcement, are_equal
from arcaeon_instrument._internal.recording.events import ABSENT
from arcaeon_instrument._internal.recording.execution import enclosing
from arcaeon_instrument._internal.recording.notes import PausedCall, save_pauses
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.recording.runs import current_run
from arcaeon_instrument._internal.recording.workers import carried

Values = Mapping[ContextVar[Any], Any]

_WORDS_BY_VERDICT = {
    "approved": ("approve", "approved", "accept", "accepted", "yes", "y", "ok", "confirm", "allow", "true"),
    "rejected": ("reject", "rejected", "deny", "denied", "decline", "no", "n", "cancel", "ignore", "false"),
    "edited": ("edit", "edited", "update", "modify"),
}
_VERDICTS = {word: verdict for verdict, words in _WORDS_BY_VERDICT.items() for word in words}
VERDICT_KEYS = ("type", "action", "decision", "verdict", "approved", "approve")
_UUID = re.compile("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_LONG_WORD = re.compile("[A-Za-z0-9]{16,}")
_RUN_OF_A_KIND = re.compile("[A-Z]+|[a-z]+|[0-9]+")

_invocation: ContextVar["Invocation | None"] = ContextVar("arcaeon_invocation", default=None)
carried.extend([_invocation, announcement])  # A framework may run its tools in a thread pool.


def is_random(name: object, tool: str = "") -> bool:
    """Return whether an id is unique by itself, as those of the large providers are.

    Some models number their requests from 0 in each chat, as in `functions.refund:0`. An application may give
    two tenants' chats the same name. `tool` is the tool's name, which may be a part of the id.
    """
    text = str(name).replace(tool, "")
    is_jumbled = (len(_RUN_OF_A_KIND.findall(word)) > 4 for word in _LONG_WORD.findall(text))
    return any(is_jumbled) or bool(_UUID.search(text))


def set_variables(values: Values) -> Values:
    """Set context variables, and return their earlier values. Unlike tokens, these work in any context."""
    earlier = {variable: variable.get() for variable in values}
    for variable, value in values.items():
        variable.set(value)
    return earlier


class Invocation:
    """One invocation of an agent, and its run. Use it in a `with` block, or give the agent to `around`."""

    def __init__(
        self, recorder: Recorder, via: str, agent: object, *, conversation: object = None, **details: Any
    ) -> None:
        """`agent` is the framework's agent, or its name. `details` are keywords of `recorder.start_run`."""
        if not isinstance(agent, str | None):
            agent = getattr(agent, "name", None) or type(agent).__name__
        self.recorder = recorder
        self.via = via
        self.metadata = details.get("metadata")
        self.conversation = conversation
        self.model: object = None  # These two describe the newest reply.
        self.provider: object = None
        self.status: str | None = None  # Set this once the agent has answered, paused or given up.
        self.run = self.recorder.start_run(str(agent or "agent"), via=via, counts_usage=True, **details)
        self._values: Values = {_invocation: self, current_run: self.run.run, announcement: None}
        self._around = enclosing()
        self._is_exhausted = False
        self._resumable: list[Call] = []  # These calls since the newest reply have a `pause_key`.
        self._expected: list[tuple[str, Any, object]] = []

    @classmethod
    def current(cls, via: str) -> Self | None:
        found = _invocation.get()
        return found if isinstance(found, cls) and found.via == via else None

    def announce(self, span_names: Iterable[str]) -> None:
        """Say that the adapter records the calls for which spans with these names start in this run."""
        self._values = {**self._values, announcement: Announcement(list(span_names))}

    def look_at(self, output: Any) -> None:
        """Take note of the agent's result, or of an item that it streams. A subclass may override this."""

    def save_pause(self, key: str) -> None:
        """If a call is waiting for a person, let `find_pause(key)` give it to the run that continues."""
        if paused := next((call.paused for call in self._resumable if call.paused), None):
            save_pauses(self.recorder.internal, key, [paused])

    # The run

    def __enter__(self) -> Self:
        self._earlier = set_variables(self._values)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        set_variables(self._earlier)
        self.end(error)

    def end(self, error: BaseException | None) -> None:
        self._resumable = []
        # Many callers stop reading a stream once they have the answer, and that cancels nothing.
        if error is None or (isinstance(error, GeneratorExit) and self.status):
            self.run.end(self.status or "ok")
        else:
            self.run.fail(error)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Make this the current invocation for one step of its work. An exception ends the run."""
        earlier = set_variables(self._values)
        try:
            yield
        except (StopIteration, StopAsyncIteration):
            self._is_exhausted = True
            raise
        except BaseException as error:
            self.end(error)
            raise
        finally:
            self._values = set_variables(earlier)

    def close(self) -> None:
        """End the run of a stream. It was cancelled unless the stream was read to its end."""
        self.end(None if self._is_exhausted else GeneratorExit())

    def around(self, invoke: Callable[[], Any]) -> Any:
        """Call `invoke` as this invocation. If it gives a coroutine or a generator, follow that."""
        with self.step():
            output = invoke()
        return self.end_with(output)

    def end_with(self, output: Any) -> Any:
        """Return `output`, or a wrapper that ends the run with it if it is a coroutine or a generator."""
        wrapper: Any
        if iscoroutine(output):
            wrapper = self._await(output)
        elif isgenerator(output):
            wrapper = self._iterate(output)
        elif isasyncgen(output):
            wrapper = self._iterate_async(output)
        else:
            never_raises(self.look_at)(output)
            self.end(None)
            return output
        weakref.finalize(wrapper, self.close).atexit = False  # It may be dropped before its first step.
        return wrapper

    async def _await(self, coroutine: Awaitable[Any]) -> Any:
        with self.step():
            output = await coroutine
        return self.end_with(output)

    def _iterate(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        advance: Callable[[], Any] = generator.__next__
        while True:
            try:
                with self.step():
                    item = advance()
            except StopIteration as stop:
                self.end(None)
                return stop.value
            never_raises(self.look_at)(item)
            try:
                advance = partial(generator.send, (yield item))
            except GeneratorExit:
                with self.step():
                    generator.close()
                    raise
            except BaseException as error:
                advance = partial(generator.throw, error)

    async def _iterate_async(self, generator: AsyncGenerator[Any, Any]) -> AsyncGenerator[Any, Any]:
        advance: Callable[[], Awaitable[Any]] = generator.__anext__
        while True:
            try:
                with self.step():
                    item = await advance()
            except StopAsyncIteration:
                self.end(None)
                return
            never_raises(self.look_at)(item)
            try:
                advance = partial(generator.asend, (yield item))
            except GeneratorExit:
                with self.step():
                    await generator.aclose()
                    raise
            except BaseException as error:
                advance = partial(generator.athrow, error)

    # The model's replies

    def count_reply(self, model: object, provider: object = None, **usage: Any) -> None:
        """Note which model has replied, and count its tokens. `usage` has keywords of `add_usage`."""
        self.model, self.provider = model, provider
        self._resumable = []
        self.run.add_usage(model=str(model), **usage)

    @never_raises
    def count_usage(self, usage: Any, model: object, provider: object = None, cost: Any = None) -> None:
        """Count one reply of the model. `usage` is a mapping or an object, in any provider's layout."""
        if enclosing() is not self._around:
            return  # A model that a tool calls is not the agent's model. Its span is counted, if it has one.
        given = _first(usage, "input_tokens", "prompt_tokens", "input_token_count", "prompt_token_count")
        read = _first(usage, "cache_read_input_tokens", "cache_read_tokens", "cache_read_input_token_count")
        written = _first(
            usage, "cache_creation_input_tokens", "cache_write_tokens", "cache_creation_input_token_count"
        )
        if _first(usage, "input_tokens") is not None:
            # Anthropic leaves these out of `input_tokens`.
            given += _first(usage, "cache_read_input_tokens") or 0
            given += _first(usage, "cache_creation_input_tokens") or 0
        self.count_reply(
            model,
            provider,
            input_tokens=given,
            output_tokens=_first(
                usage, "output_tokens", "completion_tokens", "output_token_count", "candidates_token_count"
            ),
            cache_read_tokens=read or _first(_first(usage, "prompt_tokens_details"), "cached_tokens"),
            cache_write_tokens=written,
            cost=cost,
        )

    def expect(self, requests: Iterable[tuple[str, Any, object]]) -> None:
        """Remember the name, arguments and id of each request, for a framework that runs them without ids."""
        self._expected = list(requests)

    def take_id(self, name: str, arguments: Any) -> object:
        """Return the id of an expected request, and forget that request."""
        # Two equal requests differ only in the identity of their arguments.
        for request in sorted(self._expected, key=lambda each: each[1] is not arguments):
            if request[0] == name and are_equal(request[1] or {}, arguments):
                self._expected = [each for each in self._expected if each is not request]
                return request[2]
        return None


def _first(values: Any, *names: str) -> Any:
    """Return the first of these keys or attributes that `values` has."""
    for name in names:
        found = values.get(name) if isinstance(values, Mapping) else getattr(values, name, None)
        if found is not None:
            return found
    return None


class ToolRequest(Announcement):
    """A model's request for a tool, which becomes a call whether or not the tool runs.

    Inside its `with` block, the framework's own span for the request is not recorded as another call. So
    the adapter has to record the request there, with `new_call`. `details` are keywords of `recorder.call`.
    If the request can pause, they include a `pause_key`, which no other tenant's request may have.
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
        key: str = self.details["pause_key"]
        return key

    def set_pause_key(self, thread: object) -> None:
        """Name the request by its id. `thread` is a random name for the place where a short id is unique."""
        tool = str(self.details["tool"])
        place = "" if is_random(self.tool_call_id, tool) else f"/{thread}/{tool}/{self.details['arguments']}"
        self.details["pause_key"] = f"{self.via}/{self.tool_call_id}{place}"

    @classmethod
    def current(cls, via: str) -> Self | None:
        """Return the request that the current code serves, be it the framework's code or the tool's."""
        found = announcement.get()
        return found if isinstance(found, cls) and found.via == via else None

    @classmethod
    def waiting(cls, via: str) -> Self | None:
        """Return the request that the framework is serving, unless the current code is inside its tool."""
        found = cls.current(via)
        return found if found and found.inside is enclosing() else None

    def new_call(self, **changes: Any) -> Call:
        resumes, self.resumes = self.resumes, None
        details = self.details | changes
        self.call = self.recorder.call(
            via=self.via, tool_call_id=self.tool_call_id, resumes=resumes, **details
        )
        if self._invocation and "pause_key" in details:
            self._invocation._resumable.append(self.call)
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


def plain_verdict(answer: Any) -> str:
    """Return what a person's answer plainly says. An unclear or contradictory answer is just `answered`."""
    words = [answer[key] for key in VERDICT_KEYS if key in answer] if isinstance(answer, dict) else [answer]
    verdicts = {
        _VERDICTS.get(str(word).strip().lower(), "answered") if isinstance(word, str | bool) else "answered"
        for word in words
    }
    return verdicts.pop() if len(verdicts) == 1 else "answered"


def text_or_blocks(content: Any) -> Any:
    """Return the text of a result that is one block of text. Any other result is returned as it is."""
    match content:
        case [{"text": str(text)} as block] if block.keys() <= {"type", "text"}:
            return text
    return content
