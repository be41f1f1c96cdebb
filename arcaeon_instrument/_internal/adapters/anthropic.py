"""The adapter for the tool runners of the `anthropic` package."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from anthropic.lib.tools import ToolError
from anthropic.lib.tools._toolsets._runnable import toolset_result_block
from anthropic.types.beta import BetaMessage

from arcaeon_instrument._internal.adapters.hooks import Adapter, Intercepted, never_raises, require
from arcaeon_instrument._internal.adapters.invocations import Invocation, ToolRequest
from arcaeon_instrument._internal.adapters.provider_tools import record_steps, steps_in
from arcaeon_instrument._internal.adapters.wrapping import ToolHook
from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.dedup import Announcement

VIA = "anthropic"

adapter = Adapter()

_RUNNERS = "anthropic.lib.tools._beta_runner"
_SESSIONS = "anthropic.lib.tools._beta_session_runner"

require(f"{_RUNNERS}:BaseToolRunner", "_runnable_tools", "_toolsets_by_family")
require("anthropic.types.beta:BetaToolUseBlock", "id", "name", "input", "toolset_name")


class _RunnerRun(Invocation):
    """The loop of one runner. The application can also run its tools between the loop's steps."""

    def __init__(self, hooked: Intercepted) -> None:
        super().__init__(hooked.recorder, VIA, hooked.instance)
        self.provider = "anthropic"
        self.asked: list[Any] = []  # These are the requests of the turn that is being answered.
        self.recorded: set[str] = set()
        self._last_reply: object = None

    @staticmethod
    def of(hooked: Intercepted) -> "_RunnerRun | None":
        """Return None for a runner that was made before `instrument()`."""
        return getattr(hooked.instance, "_arcaeon_run", None)

    def look_at(self, output: Any) -> None:
        if not isinstance(output, BetaMessage) or output is self._last_reply:
            return
        self._last_reply = output
        self.count_usage(output.usage, output.model, self.provider)
        blocks = (block.to_dict(warnings=False) for block in output.content if "_tool_" in block.type)
        record_steps(self.recorder, VIA, steps_in(blocks), invocation=self)


@adapter.wrap(f"{_RUNNERS}:BaseSyncToolRunner.__run__")
@adapter.wrap(f"{_RUNNERS}:BaseAsyncToolRunner.__run__")
def _around_run(hooked: Intercepted) -> Any:
    invocation = hooked.instance._arcaeon_run = _RunnerRun(hooked)
    return invocation.around(hooked.proceed)


@adapter.wrap(f"{_RUNNERS}:BaseToolRunner._hand_over_messages", "reply")
def _on_reply(hooked: Intercepted) -> Any:
    if invocation := _RunnerRun.of(hooked):
        never_raises(invocation.look_at)(hooked["reply"])  # A streamed reply is whole only here.
    return hooked.proceed()


# Calls


def _request_of(hooked: Intercepted, asked: Any) -> ToolRequest:
    notes = {"toolset": asked.toolset_name} if asked.toolset_name else None
    invocation = _RunnerRun.of(hooked)
    if invocation:
        invocation.recorded.add(asked.id)
    return ToolRequest(
        hooked.recorder, VIA, asked.name, asked.input, asked.id, invocation=invocation, notes=notes
    )


def _details_of(tool: object) -> dict[str, Any]:
    return {"function": getattr(tool, "func", None), "schema": getattr(tool, "input_schema", None)}


@adapter.wrap(f"{_RUNNERS}:BaseToolRunner._tool_use_span", "tool_use")
@contextmanager
def _announce(hooked: Intercepted) -> Iterator[Any]:
    asked = hooked["tool_use"]
    with Announcement([asked.name]), hooked.proceed() as span:
        yield span


class _RunnerCall(ToolHook):
    via = VIA

    def describe(self) -> Call | None:
        asked = self.hooked["tool_use"]
        if asked.toolset_name and asked.toolset_name not in self.hooked.instance._toolsets_by_family:
            return None
        return _request_of(self.hooked, asked).new_call(**_details_of(self.hooked["tool"]))

    def refuse(self, refusal: Exception) -> Any:
        asked = self.hooked["tool_use"]
        if asked.toolset_name:
            return toolset_result_block(asked, str(refusal), is_error=True)
        return {"type": "tool_result", "tool_use_id": asked.id, "content": str(refusal), "is_error": True}

    def finish(self, call: Call, value: Any) -> Any:
        if value.get("is_error"):
            call.fail(value.get("content"))
        else:
            call.succeed(value.get("content"))
        return value


for _runner, _wrapper in (("Sync", _RunnerCall.run), ("Async", _RunnerCall.run_async)):
    adapter.wrap(f"{_RUNNERS}:Base{_runner}ToolRunner._run_tool", "tool", "tool_use")(_wrapper)
    adapter.wrap(f"{_RUNNERS}:Base{_runner}ToolRunner._run_toolset_member", "tool_use")(_wrapper)


class _SessionCall(ToolHook):
    """A tool that this process runs for a session of a managed agent."""

    via = VIA

    def describe(self) -> Call:
        tool = self.hooked["tool"]
        return self.new_call(tool.name, self.hooked["input"], provider="anthropic", **_details_of(tool))

    def refuse(self, refusal: Exception) -> Any:
        raise ToolError(str(refusal)) from refusal


@adapter.wrap(f"{_SESSIONS}:SessionRun._execute", "call", "conversation_id")
async def _around_session_request(hooked: Intercepted) -> Any:
    asked = hooked["call"]
    with ToolRequest(
        hooked.recorder, VIA, asked.name, asked.input, asked.id, conversation=hooked["conversation_id"]
    ):
        return await hooked.proceed()


adapter.wrap(f"{_SESSIONS}:run_runnable_tool", "tool", "input")(_SessionCall.run_async)


# Requests that reach no tool


@adapter.wrap(f"{_RUNNERS}:BaseToolRunner._calls_to_answer")
def _note_requests(hooked: Intercepted) -> Any:
    asked = hooked.proceed()
    if invocation := _RunnerRun.of(hooked):
        invocation.asked = asked
    return asked


@adapter.wrap(f"{_RUNNERS}:BaseSyncToolRunner._generate_tool_call_response")
def _answer_turn(hooked: Intercepted) -> Any:
    answer = hooked.proceed()
    _skip_the_rest(hooked, answer)
    return answer


@adapter.wrap(f"{_RUNNERS}:BaseAsyncToolRunner._generate_tool_call_response")
async def _answer_turn_async(hooked: Intercepted) -> Any:
    answer = await hooked.proceed()
    _skip_the_rest(hooked, answer)
    return answer


@never_raises
def _skip_the_rest(hooked: Intercepted, answer: Any) -> None:
    invocation = _RunnerRun.of(hooked)
    if invocation is None or answer is None:
        return
    for asked, told in zip(invocation.asked, answer["content"], strict=True):
        if asked.id not in invocation.recorded:
            runner = hooked.instance
            is_known = (
                asked.toolset_name in runner._toolsets_by_family or asked.name in runner._runnable_tools()
            )
            _request_of(hooked, asked).skip("refused" if is_known else "unknown_tool", told["content"])
