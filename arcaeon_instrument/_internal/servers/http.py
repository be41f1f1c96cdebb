"""What the HTTP servers share: running under uvicorn, and limits so that no client starves another."""

import asyncio
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from arcaeon_instrument._internal.servers import Refusal

MOST_CONNECTIONS = 512
SILENT_SECONDS = 10.0  # A client has this long to send a request's headers, and each next part of its body.
UNREAD_SECONDS = 60.0  # A client that reads nothing of its answer for this long is dropped.
GUARANTEED_BYTES = 4 << 20  # A sender may always have this much in flight, whatever the others do.
_SHUTDOWN_SECONDS = 10


def run_server(
    app: ASGIApp,
    listener: socket.socket,
    *,
    most_connections: int = MOST_CONNECTIONS,
    on_stop: Callable[[], None] = lambda: None,
) -> None:
    """Serve the application on a listening socket until the process is told to stop.

    `on_stop` is then called, before the server waits for the requests that are under way.
    """

    class Connection(_Connection):
        limit = most_connections

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            on_stop()
            await super().shutdown(sockets)

    _allow_more_open_files()
    config = uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        proxy_headers=False,
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        server_header=False,
    )
    Server(config).run([listener])


def _allow_more_open_files() -> None:
    """Raise the limit on open files, which is often 1,024, so that connections cannot use them all up."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 10_240)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class _Connection(H11Protocol):
    """This is a connection that its client cannot keep by saying or reading nothing.

    Uvicorn has no time limit for a first request, and refuses everyone once its connections are used up. Here
    a new connection takes the place of the one whose client has kept the server waiting longest.
    """

    limit: int

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._waiting_since = self._last_read = time.monotonic()
        self._unsent_bytes = 0
        self._is_dropped = False
        self._timer = self.loop.call_later(SILENT_SECONDS, self._check)
        if len(self.connections) > self.limit:
            others: Any = self.connections
            waiting = [each for each in others if each._waits_for_client and not each._is_dropped]
            min(waiting, key=lambda each: each._waiting_since)._drop()

    def data_received(self, data: bytes) -> None:
        if self._has_request:  # Headers that come byte by byte do not win more time.
            self._waiting_since = time.monotonic()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._waiting_since = time.monotonic()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def _waits_for_client(self) -> bool:
        return not self._has_request or self.cycle.more_body or self.flow.write_paused

    def _check(self) -> None:
        now = time.monotonic()
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes != self._unsent_bytes or not unsent_bytes:
            self._last_read = now
        self._unsent_bytes = unsent_bytes
        is_silent = not (self._has_request or unsent_bytes) and now - self._waiting_since >= SILENT_SECONDS
        if is_silent or now - self._last_read >= UNREAD_SECONDS:
            self._drop()
        else:
            self._timer = self.loop.call_later(SILENT_SECONDS / 5, self._check)

    def _drop(self) -> None:
        self._is_dropped = True
        self.transport.abort()


class Shares:
    """This divides a server's connections and memory among its senders.

    Bytes count as they arrive, so a request that announces much and sends little holds nothing back. One
    sender may hold two of the largest bodies, and all senders together four.
    """

    def __init__(self, *, requests_each: int, largest_body: int) -> None:
        self._requests_each = requests_each
        self._largest_body = largest_body
        self._requests: Counter[Hashable] = Counter()
        self._bytes: Counter[Hashable] = Counter()
        self._all_bytes = 0

    @contextmanager
    def request_of(self, sender: Hashable) -> Iterator[Callable[[int], None]]:
        """Count a request until the block ends. Yield the function that counts its bytes."""
        held = 0

        def count(size: int) -> None:
            nonlocal held
            held += size
            self._bytes[sender] += size
            self._all_bytes += size
            own = self._bytes[sender]
            is_over = own > 2 * self._largest_body or self._all_bytes > 4 * self._largest_body
            if is_over and own > GUARANTEED_BYTES:
                raise Refusal(503, "too much data is being handled; send this request later")

        if self._requests[sender] >= self._requests_each:
            raise Refusal(503, f"one sender may have at most {self._requests_each} requests under way")
        self._requests[sender] += 1
        try:
            yield count
        finally:
            self._requests[sender] -= 1
            self._bytes[sender] -= held
            self._all_bytes -= held


async def body_of(
    request: Request, most_bytes: int, seconds: float, count: Callable[[int], None] = lambda size: None
) -> bytes:
    """Return a request's body. Raises `Refusal` if it is too long, or if it arrives too slowly."""
    too_long = f"a request may have at most {most_bytes:,} bytes"
    if int(request.headers.get("content-length") or 0) > most_bytes:
        raise Refusal(413, too_long)
    body = bytearray()
    clock = asyncio.get_running_loop().time
    deadline = clock() + seconds
    try:
        async with asyncio.timeout(min(seconds, SILENT_SECONDS)) as timeout:
            async for chunk in request.stream():
                body += chunk
                if len(body) > most_bytes:
                    raise Refusal(413, too_long)
                count(len(chunk))
                timeout.reschedule(min(deadline, clock() + SILENT_SECONDS))
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, "the request did not arrive whole in time") from None
    return bytes(body)


def media_type_of(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def refused(refusal: Refusal, body: bytes, media_type: str) -> Response:
    """Return the response for a refusal, with the headers that its status calls for.

    After a 413 the connection stays open, since many clients read nothing until they have sent everything.
    """
    headers = {"Content-Type": media_type, "X-Content-Type-Options": "nosniff"}
    if refusal.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if refusal.status == 408:
        headers["Connection"] = "close"
    if refusal.status == 503:
        headers["Retry-After"] = "1"
    return Response(body, refusal.status, headers)
