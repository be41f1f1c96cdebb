"""Reading a model's reply as it arrives, for the frameworks that drop the provider's tools from it.

Nearly every client of a model, such as `openai`, `anthropic` and LiteLLM, sends its requests with httpx. So
one hook there sees the replies of them all, in the provider's own layout. `google-genai`, `botocore` and DSPy
have other transports, and get a hook each. Only the requests of a framework that has called `watch` are read.
"""

import base64
import sys
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, suppress
from contextvars import copy_context
from functools import partial
from inspect import isawaitable
from types import FrameType, ModuleType
from typing import Any

import msgspec
import wrapt

from arcaeon_instrument._internal.adapters.hooks import Adapter, Intercepted, never_raises, report_blind_spot
from arcaeon_instrument._internal.adapters.invocations import Invocation, ToolRequest, is_random
from arcaeon_instrument._internal.adapters.provider_tools import Step, google_steps, record_steps, steps_in
from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.recording.recorder import Recorder

MOST_UNREAD_BYTES = 64 << 20  # This limits a whole reply, or one event of a stream.

# The model requests that come from these modules are read by another hook, which knows more about them.
_READ_ELSEWHERE = (
    *("langchain_core.", "pydantic_ai.", "agent_framework", "google.adk.", "anthropic.lib.tools."),
    *("agents.models.", "agents.extensions.models."),
)
# Other services have such paths too, and anybody may have written what they return. So a request is to a
# model only if its path ends like that of an API, and its body has one of that API's sets of fields.
_FIELDS_BY_PATH = {
    "/responses": ({"model"}, {"prompt", "input"}, {"prompt", "stream"}),
    "/messages": ({"model", "messages"},),
    "/chat/completions": ({"messages"},),
    "/interactions": ({"model", "input"}, {"agent", "input"}),
    "/converse": ({"messages"}, {"promptVariables"}),
    "/converse-stream": ({"messages"}, {"promptVariables"}),
    "generatecontent": ({"contents"},),
    "rawpredict": ({"anthropic_version", "messages"},),
    "/invoke": ({"anthropic_version", "messages"},),
    "/invoke-with-response-stream": ({"anthropic_version", "messages"},),
}
_PATHS = tuple(_FIELDS_BY_PATH)
_top_level = msgspec.json.Decoder(dict[str, msgspec.Raw])
_LAST_EVENTS = (
    *("message_stop", "interaction.completed"),
    *("response.completed", "response.failed", "response.incomplete"),
)
_CALLS_NOT_SHOWN = (
    "A model's provider has run tools, such as web search, that are not recorded, because a reply in the "
    "layout of Chat Completions does not list such calls. Use the provider's own API or its Responses API."
)
_TOO_LARGE = (
    f"A model's reply has a part of more than {MOST_UNREAD_BYTES >> 20} MiB, which is not read. "
    "Any tools that the provider ran for it may not be recorded."
)

_watched: dict[str, tuple[Adapter, str]] = {}  # The key is a framework's package, and the text is its `via`.
_clients: dict[str, Adapter | str] = {}  # The key is a client's module. A text says what has moved there.
_in_background: BoundedDict[str, None] = BoundedDict(10_000)  # The client will ask for these replies again.
# A cache can give a reply again, and a transport can pass it on from a second client. The key names a step.
_recorded: BoundedDict[tuple[object, ...], weakref.ref[Recorder]] = BoundedDict(10_000)


def asks_a_model(method: str, path: str, body: Callable[[], bytes | None]) -> bool:
    """Return whether an HTTP request is for a model's reply. `body` is called only if the path may be one."""
    path = path.rstrip("/")
    if method == "GET":
        return path.rpartition("/")[2] in _in_background
    path = path.lower()
    if method != "POST" or not path.endswith(_PATHS):
        return False
    try:
        given = _top_level.decode(body() or b"").keys()
    except (ValueError, RuntimeError, msgspec.DecodeError):  # It is not JSON, too deep, or a stream.
        return False
    return any(given >= each for end in _PATHS if path.endswith(end) for each in _FIELDS_BY_PATH[end])


class Reply:
    """One reply of a model. It records the provider's tools as soon as it is complete, or is given up."""

    def __init__(self, recorder: Recorder, via: str, content_type: str = "") -> None:
        self._recorder = recorder
        self._via = via
        self._context = copy_context()  # Another task may read a stream, or the garbage collector close it.
        self._model: object = None
        self._blocks: dict[object, dict[str, Any]] = {}  # The key is a block's place in the reply.
        self._candidates: dict[object, dict[str, Any]] = {}  # Google has these in place of blocks.
        self._content_type = content_type
        self._unread = bytearray()
        self._is_too_large = False

    @staticmethod
    def expected(content_type: str = "") -> "Reply | None":
        """Return a reply for the request that the current code is making, if a watched framework makes it."""
        frame: FrameType | None = sys._getframe()
        while frame := frame and frame.f_back:
            module = str(frame.f_globals.get("__name__"))
            if module.startswith(_READ_ELSEWHERE):
                return None
            if found := _watched.get(module.partition(".")[0]):
                break
        else:  # The client or the tool runs in a thread or a task of its own.
            serving = (
                each
                for each in list(_watched.values())
                if Invocation.current(each[1]) or ToolRequest.current(each[1])
            )
            found = next(serving, None)
        recorder = found and found[0].recorder
        return Reply(recorder, found[1], content_type) if found and recorder else None

    # From bytes to events

    def follow(self, parts: Any, read: Callable[[Any], object] | None = None) -> Any:
        """Return an iterator like `parts`, which shows each part to `read` first, or else to `feed`."""
        follow = self._follow_async if hasattr(parts, "__aiter__") else self._follow
        return follow(parts, never_raises(read or self.feed))

    def _follow(self, parts: Any, show: Callable[[Any], object]) -> Iterator[Any]:
        try:
            for part in parts:
                show(part)
                yield part
        finally:
            self.close()

    async def _follow_async(self, parts: Any, show: Callable[[Any], object]) -> AsyncIterator[Any]:
        try:
            async with aclosing(parts):
                async for part in parts:
                    show(part)
                    yield part
        finally:
            self.close()

    def feed(self, data: bytes) -> None:
        if self._is_too_large:
            return
        unread = self._unread
        unread += data
        if "amazon.eventstream" in self._content_type:
            # A message has its length, its headers' length, a checksum, the headers, JSON and a checksum.
            while 16 <= (length := int.from_bytes(unread[:4])) <= len(unread):
                self.read_json(unread[12 + int.from_bytes(unread[4:8]) : length - 4])
                del unread[:length]
        elif "event-stream" in self._content_type and b"\n" in data:
            *lines, self._unread = unread.split(b"\n")
            self._read_lines(lines)
        if len(self._unread) > MOST_UNREAD_BYTES:
            self._unread, self._is_too_large = bytearray(), True
            report_blind_spot(self._recorder, "unsupported_host", _TOO_LARGE, is_enforced=True)

    def _read_lines(self, lines: list[bytearray]) -> None:
        for line in lines:
            if line.startswith(b"data:"):
                self.read_json(line[5:])

    def read_json(self, text: str | bytes | bytearray) -> None:
        with suppress(ValueError, RecursionError, msgspec.DecodeError):  # A stream may end with `[DONE]`.
            decoded = msgspec.json.decode(text)
            for event in decoded if isinstance(decoded, list) else [decoded]:
                self.read(event)

    # From events to blocks

    @never_raises
    def read(self, event: Any) -> None:
        """Read a whole reply, or one event of a stream."""
        if not isinstance(event, dict):
            return
        about = event.get("message") or event.get("response") or event.get("interaction") or event
        if isinstance(about, dict):
            self._model = about.get("model") or about.get("modelVersion") or self._model
        match event:
            # OpenAI's Responses, Anthropic's Messages, Google's Interactions and Bedrock's Converse
            case {"status": "queued" | "in_progress", "id": str(reply_id)}:
                _in_background[reply_id] = None
            case (
                {"output": list(blocks)}
                | {"role": "assistant", "content": list(blocks)}
                | {"steps": list(blocks)}
                | {"output": {"message": {"content": list(blocks)}}}
                | {"response": {"output": [_, *_] as blocks}}
            ):
                _in_background.pop(str(event.get("id")), None)
                self._blocks = dict(enumerate(blocks))
            # Their streams
            case (
                {"output_index": at, "item": dict(block)}
                | {"index": at, "content_block": dict(block)}
                | {"index": at, "step": dict(block)}
                | {"contentBlockIndex": at, "start": dict(block)}
            ):
                self._blocks[at] = {name: _own_copy(value) for name, value in block.items()}
            case {"index": at, "delta": dict(delta)} | {"contentBlockIndex": at, "delta": dict(delta)}:
                _extend(self._blocks.get(at, {}), delta)
            case {"bytes": str(wrapped)}:  # Bedrock wraps the events of Anthropic's layout.
                self.read_json(base64.b64decode(wrapped))
            case {"candidates": list(candidates)}:
                self._read_candidates(candidates)
            case {"choices": list()} if _shows_unlisted_calls(event):
                report_blind_spot(self._recorder, "unsupported_host", _CALLS_NOT_SHOWN, is_enforced=True)
        # Many clients stop reading at the last event, so the end of the body may come late or never.
        if (event.get("type") or event.get("event_type")) in _LAST_EVENTS or "stopReason" in event:
            self._record()

    def _read_candidates(self, candidates: list[dict[str, Any]]) -> None:
        for candidate in candidates:
            whole = self._candidates.setdefault(candidate.get("index", 0), {"content": {"parts": []}})
            parts = (candidate.get("content") or {}).get("parts") or ()
            whole["content"]["parts"] += [part for part in parts if "text" not in part]
            whole.update((name, value) for name, value in candidate.items() if value and name != "content")

    def close(self) -> None:
        rest, self._unread = self._unread, bytearray()
        if rest.startswith((b"data:", b"event:", b":")):  # Some gateways do not label a stream as one.
            self._read_lines(rest.split(b"\n"))
        elif rest:
            self.read_json(rest)
        self._record()

    @never_raises
    def _record(self) -> None:
        steps = list(steps_in(self._blocks.values()))
        for candidate in self._candidates.values():
            steps += google_steps(candidate)
        self._blocks, self._candidates = {}, {}
        if steps := [step for step in steps if self._is_new(step)]:
            known = {"model": self._model} if self._model else {}
            self._context.copy().run(record_steps, self._recorder, self._via, steps, **known)

    def _is_new(self, step: Step) -> bool:
        """Return False for a step that this recorder has had before. Only a random id can show that."""
        if not is_random(step.id):
            return True
        key = (step.id, step.outcome is None)
        earlier = _recorded.get(key)
        _recorded[key] = weakref.ref(self._recorder)
        return earlier is None or earlier() is not self._recorder


def _own_copy(value: Any) -> Any:
    """Copy what `_extend` may change, since `botocore` gives the same objects to the framework."""
    return dict(value) if isinstance(value, dict) else value


def _extend(block: dict[str, Any], delta: dict[str, Any]) -> None:
    """Add a fragment of a stream to its block."""
    match delta:
        case {"partial_json": str(text)}:
            block["partial_json"] = block.get("partial_json", "") + text
        case {"toolUse": {"input": str(text)}} if "toolUse" in block:
            block["toolUse"]["input"] = block["toolUse"].get("input", "") + text
        case {"toolResult": list(content)} if "toolResult" in block:
            block["toolResult"]["content"] = [*block["toolResult"].get("content", ()), *content]
        case {"type": kind} if kind == block.get("type"):
            block.update(delta)


def _shows_unlisted_calls(completion: Mapping[str, Any]) -> bool:
    """Return whether a chat completion has the traces of a search, or of another tool of the provider."""
    said = [choice.get("message") or choice.get("delta") or {} for choice in completion["choices"]]
    notes = (note for message in said for note in message.get("annotations") or ())
    counts = (completion.get("usage") or {}).get("server_tool_use") or {}
    return bool(
        completion.get("citations")
        or completion.get("search_results")
        or any(counts.values())
        or any(message.get("executed_tools") for message in said)
        or any(note.get("type") == "url_citation" for note in notes)
    )


# The clients


def when_answered(hooked: Intercepted, watch_body: Callable[[Any], Any]) -> Any:
    """Call a client's function, which may be async. Return its answer, or what `watch_body` has for it."""

    def watched(answer: Any) -> Any:
        replacement = never_raises(watch_body)(answer)
        return answer if replacement is None else replacement

    async def watched_later(answer: Any) -> Any:
        return watched(await answer)

    answer = hooked.proceed()
    return watched_later(answer) if isawaitable(answer) else watched(answer)


def _hook_httpx(client: Adapter, module: str) -> None:
    # Nothing is put on a response itself, because the application may copy or pickle it.
    unread: weakref.WeakKeyDictionary[Any, Reply] = weakref.WeakKeyDictionary()

    @never_raises
    def is_read(request: Any) -> bool:
        path = request.url.path
        return asks_a_model(request.method, path, lambda: request.content) and not (
            # This is a method such as `:generateContent`, which `_hook_google` reads.
            ":" in path and "google-genai-sdk" in request.headers.get("x-goog-api-client", "")
        )

    def watch_body(response: Any) -> None:
        reply = response.is_success and Reply.expected(response.headers.get("content-type", ""))
        if reply and hasattr(response, "_content"):
            reply.feed(response.content)
            reply.close()
        elif reply:
            unread[response] = reply

    @client.wrap(f"{module}:Client.send", "request")
    @client.wrap(f"{module}:AsyncClient.send", "request")
    def send(hooked: Intercepted) -> Any:
        return when_answered(hooked, watch_body) if is_read(hooked["request"]) else hooked.proceed()

    # Every way to read a decoded body, such as `read` or `iter_lines`, goes through these two methods.
    @client.wrap(f"{module}:Response.iter_bytes")
    @client.wrap(f"{module}:Response.aiter_bytes")
    def read_body(hooked: Intercepted) -> Any:
        parts = hooked.proceed()
        reply = unread.pop(hooked.instance, None) if unread else None
        return reply.follow(parts) if reply else parts


def _hook_google(client: Adapter, module: str) -> None:
    def request(hooked: Intercepted) -> Any:
        is_read = str(hooked["path"]).partition("?")[0].lower().endswith("generatecontent")
        reply = Reply.expected() if is_read else None
        return when_answered(hooked, partial(watch_body, reply)) if reply else hooked.proceed()

    def watch_body(reply: Reply, answer: Any) -> Any:
        if not hasattr(answer, "body"):
            return reply.follow(answer, lambda part: reply.read_json(part.body or ""))
        reply.read_json(answer.body or "")
        reply.close()
        return None

    for method in ("request", "request_streamed", "async_request", "async_request_streamed"):
        client.wrap(f"{module}:BaseApiClient.{method}", "path")(request)


class _BedrockStream(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, events: Any, reply: Reply) -> None:
        super().__init__(events)
        self._self_reply = reply

    def __iter__(self) -> Any:
        reply = self._self_reply
        return reply.follow(self.__wrapped__, lambda event: reply.read(next(iter(event.values()), None)))


def _hook_botocore(client: Adapter, module: str) -> None:
    @client.wrap(f"{module}:BaseClient._make_api_call", "operation_name", "api_params")
    def call(hooked: Intercepted) -> Any:
        answer = hooked.proceed()
        if hooked["operation_name"] in ("Converse", "ConverseStream") and (reply := Reply.expected()):
            reply.read({**answer, "model": hooked["api_params"].get("modelId")})
            if "stream" in answer:
                answer["stream"] = _BedrockStream(answer["stream"], reply)
        return answer


_HOOKS = {
    "httpx": _hook_httpx,
    "httpx2": _hook_httpx,
    "google.genai._api_client": _hook_google,
    "botocore.client": _hook_botocore,
}


def watch(adapter: Adapter, via: str, package: str) -> None:
    """Record the provider's tools in every reply to a request that the code of `package` makes."""

    @adapter.on_switch
    def switch(_: Recorder | None) -> None:
        _watched[package] = (adapter, via)
        _switch_clients()


def _on_import(module: ModuleType) -> None:
    if module.__name__ in _clients:
        return  # A program can make `httpx` another name for `httpx2`.
    client = Adapter()
    try:
        _HOOKS[module.__name__](client, module.__name__)
    except (ImportError, AttributeError, ValueError) as error:
        _clients[module.__name__] = str(error)
    else:
        _clients[module.__name__] = client
    _switch_clients()


def _switch_clients() -> None:
    """Keep the clients' hooks on for as long as the adapter of any watched framework is attached."""
    recorder = next((each.recorder for each, _ in list(_watched.values()) if each.recorder), None)
    for module, client in list(_clients.items()):
        if isinstance(client, Adapter):
            client.switch_to(recorder)
        elif recorder:
            message = (
                "The tools that a model's provider runs may not be recorded, because arcaeon-instrument "
                f"cannot attach to {module} ({client}). Install versions of the two that work together."
            )
            report_blind_spot(recorder, "hooks_moved", message, is_enforced=True)


for _module in _HOOKS:
    wrapt.register_post_import_hook(_on_import, _module)
