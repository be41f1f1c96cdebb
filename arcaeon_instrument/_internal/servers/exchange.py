"""One request of the HTTP proxy to its upstream server: passing the answer on, and resuming its stream.

The two eras of the protocol differ in what a lost connection means. Up to revision 2025-11-25 the tool
goes on, and its result may come on a later GET. From 2026-07-28, closing the connection cancels the call.
"""

import asyncio
from codecs import BOM_UTF8
from collections import deque
from collections.abc import AsyncIterable, Coroutine, Iterator
from contextlib import suppress

import aiohttp
from starlette.types import Message, Receive, Send

from arcaeon_instrument._internal.adapters.mcp.messages import MAX_FRAME_BYTES
from arcaeon_instrument._internal.adapters.mcp.session import McpSession, Waiting
from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.recording.events import Outcome
from arcaeon_instrument._internal.servers.http import media_type_of

ABANDONED_SECONDS = 3600  # The proxy waits this long for the result of a call whose client has left.
_INLINE_BYTES = 64 << 10  # A longer reply is recorded on another thread, so that other streams go on.
_MOST_EVENT_IDS = 1000


class Exchange:
    """This is one request to the upstream server, and its answer.

    `requests` are those whose replies may come in it. None stands for all of the session's.
    """

    def __init__(
        self,
        session: McpSession,
        requests: list[Waiting] | None,
        resumable: "BoundedDict[tuple[object, ...], Exchange]",
        owner: tuple[object, ...],
    ) -> None:
        self.has_answered = False  # The client has been sent the status line.
        self.last_bytes = b""  # These are sent once everything is recorded.
        self._session = session
        self._requests = requests
        self._resumable = resumable
        self._owner = owner
        self._event_ids: deque[str] = deque()
        self._deadline: asyncio.Timeout | None = None
        self._is_handed_over = False
        self._has_lost_client = False

    @property
    def has_open_calls(self) -> bool:
        """Whether a reply is still to come that ends a call, or the task of one."""
        open_requests = (each for each in self._requests or () if not each.is_answered)
        return any(each.call or each.method == "tasks/result" for each in open_requests)

    async def run(self, forwarding: Coroutine[None, None, None], receive: Receive) -> None:
        """Wait until the answer has been passed on, or until it is of no more use to anyone."""
        watcher = asyncio.create_task(self._notice_leaving(receive))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as self._deadline:
                    await forwarding
        finally:
            self._deadline = None
            watcher.cancel()
            if not (self._is_handed_over or (self._event_ids and self.has_open_calls)):
                self._forget()

    async def _notice_leaving(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._has_lost_client = True
        if self._is_handed_over or not self.has_open_calls:
            self.stop()
        elif any(each.is_sessionless for each in self._requests or ()):
            self.end_calls(Outcome("cancelled", error="the client closed the connection"))
            self.stop()
        else:
            self.stop(ABANDONED_SECONDS)

    def stop(self, after_seconds: float = 0) -> None:
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(asyncio.get_running_loop().time() + after_seconds)

    def hand_over(self) -> "Exchange":
        """Return the exchange that resumes this one's stream. Servers allow one connection for a stream."""
        self._is_handed_over = True
        self.stop()
        later = Exchange(self._session, self._requests, self._resumable, self._owner)
        for event_id in self._event_ids:
            later._remember(event_id)
        return later

    def end_calls(self, outcome: Outcome) -> None:
        """End the calls that wait for this answer, unless their results may come on a resumed stream."""
        if not self._event_ids or outcome.status == "cancelled":
            self._session.end_all(outcome, self._requests or ())

    def end_unanswered(self, why: str) -> None:
        self.end_calls(Outcome("error", error=why, reason="unanswered"))

    async def relay(
        self, answer: aiohttp.ClientResponse, headers: list[tuple[bytes, bytes]], send: Send
    ) -> None:
        """Pass the answer on, except for `last_bytes`. The session sees each message first."""
        chunks = answer.content.iter_any()
        start = {"type": "http.response.start", "status": answer.status, "headers": headers}
        if media_type_of(answer.headers.get("content-type", "")) == "text/event-stream":
            await self._send_start(start, send)
            await self._relay_events(chunks, send)
        else:
            held = bytearray()
            async for chunk in chunks:
                held += chunk
                if len(held) > MAX_FRAME_BYTES:
                    await self._relay_unread(start, bytes(held), chunks, send)
                    return
            self.last_bytes = bytes(held)
            await self._show(self.last_bytes)
            if answer.status != 204:
                headers.append((b"content-length", b"%d" % len(held)))
            await self._send_start(start, send)
        if answer.status >= 400:
            self.end_unanswered(f"the server answered with HTTP status {answer.status}")

    async def _relay_events(self, chunks: AsyncIterable[bytes], send: Send) -> None:
        events = EventParser()
        async for chunk in chunks:
            for event_id, data in events.feed(chunk):
                if event_id and self.has_open_calls:
                    self._remember(event_id)
                if data:
                    await self._show(data)
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            if self._has_lost_client and not self.has_open_calls:
                return
        if not events.has_skipped:  # Otherwise nobody knows whether the calls were answered.
            self.end_unanswered("the server ended its stream before it answered")

    async def _relay_unread(
        self, start: Message, held: bytes, rest: AsyncIterable[bytes], send: Send
    ) -> None:
        """Pass on an answer that is too long to read. Its calls stay unfinished."""
        self._session.end_all(None, self._requests or ())
        await self._send_start(start, send)
        await send({"type": "http.response.body", "body": held, "more_body": True})
        async for chunk in rest:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def _send_start(self, start: Message, send: Send) -> None:
        await send(start)
        self.has_answered = True

    async def _show(self, frame: bytes) -> None:
        if len(frame) > _INLINE_BYTES or b'"taskId"' in frame:  # A task's note has to reach the disk.
            await asyncio.to_thread(self._session.from_server, frame, self._requests)
        elif frame:
            self._session.from_server(frame, self._requests)

    def _remember(self, event_id: str) -> None:
        """Keep an event's id, since a client may ask for the rest of the stream from there."""
        self._event_ids.append(event_id)
        self._resumable[(*self._owner, event_id)] = self
        if len(self._event_ids) > _MOST_EVENT_IDS:
            self._resumable.pop((*self._owner, self._event_ids.popleft()), None)

    def _forget(self) -> None:
        for event_id in self._event_ids:
            if self._resumable.get(key := (*self._owner, event_id)) is self:
                del self._resumable[key]
        self._session.end_all(None, self._requests or ())


class EventParser:
    """This finds the events in a stream of server-sent events. One over `MAX_FRAME_BYTES` is skipped."""

    def __init__(self) -> None:
        self.has_skipped = False
        self._line = bytearray()
        self._is_first_line = True
        self._ended_with_cr = False
        self._start_event()

    def _start_event(self) -> None:
        self._id = ""
        self._data: list[bytes] = []
        self._is_message = True
        self._size = 0

    def feed(self, chunk: bytes) -> Iterator[tuple[str, bytes]]:
        """Yield the id and the data of each event that ends in this chunk. Either may be empty."""
        lines = chunk.removeprefix(b"\n" if self._ended_with_cr else b"").splitlines(keepends=True)
        self._ended_with_cr = chunk.endswith(b"\r")
        for piece in lines:
            self._size += len(piece)
            self._line += piece
            if self._size > MAX_FRAME_BYTES:
                self.has_skipped = True
                self._is_message = False
                self._data = []
                del self._line[8:]
            if piece.endswith((b"\n", b"\r")):
                line = bytes(self._line.rstrip(b"\r\n"))
                self._line.clear()
                if line:
                    self._take_field(line)
                else:
                    yield self._id, b"\n".join(self._data) if self._is_message else b""
                    self._start_event()
                self._is_first_line = False

    def _take_field(self, line: bytes) -> None:
        name, _, value = (line.removeprefix(BOM_UTF8) if self._is_first_line else line).partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            self._data.append(value)
        elif name == b"id":
            self._id = value.decode("latin-1")  # The header that brings it back is decoded in the same way.
        elif name == b"event":
            self._is_message = value in (b"", b"message")
        elif not name and not self._data:
            self._size = 0  # A stream may consist of comments for days.
