"""The MCP proxy over streamable HTTP. It stands before one remote server, at the same path.

`HttpProxy` decides who is asking, and shows a request's body to an `McpSession`, which records its calls.
An `Exchange` then carries the request upstream, and shows the answer to the session before the client
gets it. Only the body is judged. The headers that repeat parts of it are passed on unread.
"""

import asyncio
import ipaddress
import logging
import re
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass
from weakref import WeakValueDictionary

import aiohttp
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Send
from starlette.types import Scope as AsgiScope

from arcaeon_instrument._internal.adapters.mcp.messages import error_frame
from arcaeon_instrument._internal.adapters.mcp.server import MOST_WAITING, RecordingOptions, ServerState
from arcaeon_instrument._internal.adapters.mcp.session import NOT_FORWARDED, McpSession, Refused
from arcaeon_instrument._internal.adapters.otel.values import has_more_parts
from arcaeon_instrument._internal.adapters.receiver.intake import Sender
from arcaeon_instrument._internal.adapters.receiver.otlp import MAX_JSON_PARTS
from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.recording.events import Outcome
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.recording.scope import EMPTY, Scope
from arcaeon_instrument._internal.servers import Refusal
from arcaeon_instrument._internal.servers.exchange import Exchange
from arcaeon_instrument._internal.servers.http import Shares, body_of, media_type_of, refused
from arcaeon_instrument._internal.servers.keys import authenticate
from arcaeon_instrument.errors import ArcaeonError

JSON = "application/json"
MAX_REQUEST_BYTES = 64 << 20
MOST_CONNECTIONS = 4096
MOST_REQUESTS_EACH = 1024
BODY_SECONDS = 120

_CONNECT_SECONDS = 30
_REUSE_SECONDS = 2  # Servers often close an idle connection after 5 s, and a call is never sent twice.
_FORWARDED = re.compile(r"accept|mcp-.*|last-event-id|user-agent|traceparent|tracestate")
_OF_ONE_CONNECTION = frozenset(
    {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "host", "expect", "date"}
    | {"content-length", "content-encoding", "accept-encoding", "proxy-authorization", "proxy-authenticate"}
)
_OF_THE_UPSTREAMS_LOGIN = frozenset({"set-cookie", "www-authenticate"})

logger = logging.getLogger("arcaeon_instrument")


class Upstream(NamedTuple):
    url: str
    headers: dict[str, str]  # These hold the credential. Their names are in lower case.
    timeout: float | None  # This limits each wait for more of an answer.
    # As with arcaeon-adapter, clients may send the upstream's credential, and may use the path "/".
    is_transparent: bool


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


class HttpProxy:
    """This is the ASGI application. It calls `on_exit` after its last request."""

    def __init__(
        self,
        recorder: Recorder,
        options: RecordingOptions,
        upstream: Upstream,
        *,
        requires_key: bool,
        on_exit: Callable[[], object],
    ) -> None:
        self._recorder = recorder
        self._options = options
        self._upstream = upstream
        self._requires_key = requires_key
        self._on_exit = on_exit
        self._path = unquote(urlsplit(upstream.url).path).rstrip("/")
        self._credentials = _credentials_of(upstream)
        self._shares = Shares(requests_each=MOST_REQUESTS_EACH, largest_body=MAX_REQUEST_BYTES)
        self._servers: dict[Sender | None, ServerState] = {}
        # A session is kept only while one of its exchanges is, since clients seldom say that they are done.
        self._sessions: WeakValueDictionary[tuple[Sender | None, str], McpSession] = WeakValueDictionary()
        self._session_owners: BoundedDict[str, Sender | None] = BoundedDict(MOST_WAITING)
        self._resumable: BoundedDict[tuple[object, ...], Exchange] = BoundedDict(MOST_WAITING)
        self._under_way: set[Exchange] = set()

    async def __call__(self, scope: AsgiScope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await receive()
            async with self._running():
                await send({"type": "lifespan.startup.complete"})
                await receive()
            await send({"type": "lifespan.shutdown.complete"})
            return
        try:
            await self._serve(Request(scope, receive), send)
        except Refusal as refusal:
            body = error_frame([None], NOT_FORWARDED, refusal.message)
            await refused(refusal, body, JSON)(scope, receive, send)
        except Refused as stopped:
            status = 400 if stopped.is_malformed or not stopped.answer else 200
            await Response(stopped.answer, status, media_type=JSON)(scope, receive, send)

    def end_idle_streams(self) -> None:
        """End the streams on which no call waits. They would otherwise keep the proxy from stopping."""
        for exchange in self._under_way:
            if not exchange.has_open_calls:
                exchange.stop()

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        # A thread waits for the disk for each new call, and those that wait together share one sync.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(64, "arcaeon-proxy"))
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_REUSE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS, sock_read=self._upstream.timeout),
            proxy=_proxy_for(self._upstream.url),
        )
        async with self._client:
            yield
        for server in self._servers.values():
            server.tasks.end_failed()
        self._on_exit()

    async def _serve(self, request: Request, send: Send) -> None:
        sender = await self._sender_of(request)
        path = request.scope["path"].rstrip("/")
        if path != self._path and (path or not self._upstream.is_transparent):
            raise Refusal(404, "there is no MCP server at this path")
        if request.method not in ("POST", "GET", "DELETE"):
            raise Refusal(405, "the method must be POST, GET or DELETE")
        session_id = request.headers.get("mcp-session-id", "")
        if self._session_owners.get(session_id, sender) != sender:
            raise Refusal(404, "there is no such session")  # The upstream cannot tell the senders apart.
        headers = self._headers_for_upstream(request, has_key=sender is not None)
        with self._shares.request_of(sender) as count_bytes:
            body = None
            if request.method == "POST":
                body = await _json_body_of(request, count_bytes)
                session = self._session_of(sender, session_id)
                requests = await asyncio.to_thread(session.from_client, body, self._secrets_in(request))
                exchange = Exchange(session, requests, self._resumable, (sender, session_id))
            else:
                exchange = self._exchange_for_stream(sender, session_id, request.headers.get("last-event-id"))
            self._under_way.add(exchange)
            try:
                forwarded = self._forward(exchange, sender, request.method, headers, body, send)
                await exchange.run(forwarded, request.receive)
            finally:
                self._under_way.discard(exchange)
        if not exchange.has_answered:
            raise Refusal(503, "the request was ended before the upstream server answered")
        await send({"type": "http.response.body", "body": exchange.last_bytes})

    async def _sender_of(self, request: Request) -> Sender | None:
        """Return whose bearer key the request has, or None for a local client without one."""
        headers = request.headers
        # Without these two checks, any web page could reach a proxy on loopback through the user's browser.
        if "origin" in headers and not _names_loopback(headers["origin"]):
            raise Refusal(403, "requests from web pages of other hosts are refused")
        authorization = headers.get("authorization", "")
        if self._requires_key or authorization[7:].lstrip().startswith("ark_"):
            try:
                return await asyncio.to_thread(authenticate, self._recorder.store, authorization)
            except (ArcaeonError, OSError):
                raise Refusal(503, "the store cannot be read now") from None
        if not _names_loopback(f"//{headers.get('host', '')}"):
            raise Refusal(
                421, "without a bearer key, the Host header must name this machine's loopback address"
            )
        return None

    def _secrets_in(self, request: Request) -> dict[str, str] | None:
        if given := request.headers.get("authorization", "").rpartition(" ")[2]:
            return {**self._credentials, "client": given}
        return self._credentials or None

    def _headers_for_upstream(self, request: Request, *, has_key: bool) -> dict[str, str]:
        upstream = self._upstream
        given = reversed(request.headers.items())  # Of a repeated header, the proxy has read the first.
        if upstream.is_transparent:
            withheld = _OF_ONE_CONNECTION | {"origin"} | ({"authorization"} if has_key else set())
            headers = {name: value for name, value in given if name not in withheld}
        else:
            headers = {name: value for name, value in given if _FORWARDED.fullmatch(name)}
        if request.method == "POST":
            headers["content-type"] = JSON  # With the client's `charset`, a server could read other text.
        return headers | {"accept-encoding": "identity"} | upstream.headers

    def _session_of(self, sender: Sender | None, session_id: str) -> McpSession:
        if sender not in self._servers:
            scope = Scope(namespace=sender.namespace, principal=sender.principal) if sender else EMPTY
            self._servers[sender] = ServerState(self._recorder, self._options, scope)
        session = self._sessions.get((sender, session_id))
        if session is None:
            session = McpSession(self._servers[sender], is_http=True, session_id=session_id)
            if session_id:  # Without an id, nothing shows which requests are of the same client.
                self._sessions[sender, session_id] = session
        return session

    def _exchange_for_stream(self, sender: Sender | None, session_id: str, event_id: str | None) -> Exchange:
        """Return the exchange of a GET or a DELETE. If it resumes a stream, it takes over its requests."""
        owner = (sender, session_id)
        if earlier := self._resumable.get((*owner, event_id)):
            return earlier.hand_over()
        session = self._session_of(sender, session_id)
        return Exchange(session, None if event_id else [], self._resumable, owner)

    async def _forward(
        self,
        exchange: Exchange,
        sender: Sender | None,
        method: str,
        headers: dict[str, str],
        body: bytes | None,
        send: Send,
    ) -> None:
        try:
            async with self._client.request(
                method, self._upstream.url, headers=headers, data=body, allow_redirects=False
            ) as answer:
                if 300 <= answer.status < 400:
                    # A client that followed it would go around the proxy.
                    exchange.end_unanswered(f"the server answered with HTTP status {answer.status}")
                    raise Refusal(502, "the upstream server redirects; give the proxy its final URL")
                if given_id := answer.headers.get("mcp-session-id"):
                    self._session_owners.setdefault(given_id, sender)
                withheld = _OF_ONE_CONNECTION
                if not self._upstream.is_transparent:
                    withheld |= _OF_THE_UPSTREAMS_LOGIN
                passed = [
                    each for each in answer.raw_headers if each[0].decode("latin-1").lower() not in withheld
                ]
                await exchange.relay(answer, passed, send)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            # Only the type is shown, since the message may have the upstream's URL with a key in it.
            cause = type(error).__name__
            logger.warning("A request to the upstream server failed: %s", cause)
            if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
                exchange.end_calls(Outcome("not_run", error=cause, reason="unreachable"))
            else:
                exchange.end_unanswered(f"the connection to the server failed before it answered: {cause}")
            if not exchange.has_answered:
                raise Refusal(502, f"the upstream server did not answer: {cause}") from None


async def _json_body_of(request: Request, count_bytes: Callable[[int], None]) -> bytes:
    if media_type_of(request.headers.get("content-type", "")) != JSON:
        raise Refusal(415, f"Content-Type must be {JSON}")
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise Refusal(415, "a request must not be compressed")
    body = await body_of(request, MAX_REQUEST_BYTES, BODY_SECONDS, count_bytes)
    if len(body) > MAX_JSON_PARTS and await asyncio.to_thread(has_more_parts, body, MAX_JSON_PARTS):
        raise Refusal(413, f"a request has at most {MAX_JSON_PARTS:,} JSON objects, lists and commas")
    return body


@lru_cache(maxsize=16)
def _names_loopback(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False


def _credentials_of(upstream: Upstream) -> dict[str, str]:
    """Return the secrets that the upstream is sent, so that a result which quotes one is masked."""
    parts = urlsplit(upstream.url)
    secrets = [value.rpartition(" ")[2] for value in upstream.headers.values()]
    secrets += [unquote(parts.password or "")]
    secrets += [value for _, value in parse_qsl(parts.query) if len(value) >= 16]
    return {f"upstream {number}": secret for number, secret in enumerate(secrets) if secret}


def _proxy_for(url: str) -> str | None:
    """Return the forward proxy that the environment names for this URL. It is looked up only once."""
    parts = urlsplit(url)
    is_direct = is_loopback(parts.hostname) or proxy_bypass(parts.hostname or "")
    return None if is_direct else getproxies().get(parts.scheme)
