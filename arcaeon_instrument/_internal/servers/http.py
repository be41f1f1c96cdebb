"""What the HTTP servers share: running under uvicorn, reading a bounded body, and refusing a request."""

import asyncio
import socket

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from arcaeon_instrument._internal.servers import Refusal

MOST_CONNECTIONS = 512
_SHUTDOWN_SECONDS = 10


def run_server(app: Starlette, listener: socket.socket) -> None:
    """Serve the application on a listening socket until the process is told to stop."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        limit_concurrency=MOST_CONNECTIONS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        server_header=False,
    )
    uvicorn.Server(config).run([listener])


async def body_of(request: Request, most_bytes: int, seconds: float) -> bytes:
    """Return a request's body. Raises `Refusal` if it is too long, or if it arrives too slowly."""
    body = bytearray()
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most_bytes:
                    raise Refusal(413, f"a request may have at most {most_bytes:,} bytes")
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, "the request did not arrive whole in time") from None
    return bytes(body)


def refused(refusal: Refusal, body: bytes, media_type: str) -> Response:
    """Return the response for a refusal, with the headers that its status calls for."""
    headers = {"Content-Type": media_type, "X-Content-Type-Options": "nosniff"}
    if refusal.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if refusal.status in (408, 413):
        headers["Connection"] = "close"
    if refusal.status == 503:
        headers["Retry-After"] = "1"
    return Response(body, refusal.status, headers)
