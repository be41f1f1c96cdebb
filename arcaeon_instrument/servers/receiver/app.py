"""The receiver's HTTP interface."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from arcaeon_instrument.adapters.received.intake import Arrivals, Intake, Overloaded
from arcaeon_instrument.adapters.received.sender import Sender
from arcaeon_instrument.errors import ArcaeonError
from arcaeon_instrument.servers.http import body_of, refused
from arcaeon_instrument.servers.receiver import wire
from arcaeon_instrument.servers.receiver.desk import Desk
from arcaeon_instrument.servers.receiver.keys import sender_of
from arcaeon_instrument.servers.refusal import Refusal

BODY_SECONDS = 30
MAX_BYTES_IN_HAND = 128 << 20
_LIKELY_COMPRESSION = 20


class _Traces:
    def __init__(self, intake: Intake) -> None:
        self._intake, self.desk = intake, Desk(intake)
        self._in_hand = 0
        self._reading = asyncio.Semaphore(2)  # more threads would only add memory

    async def post(self, request: Request) -> Response:
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        answer_type = wire.JSON if media_type == wire.JSON else wire.PROTOBUF
        try:
            rejected = await self._take(request, media_type)
        except Refusal as refusal:
            return refused(refusal, wire.status(refusal.message, answer_type), answer_type)
        except (ArcaeonError, OSError) as error:
            # A store's own errors name its paths, which are not the sender's business.
            why = str(error) if isinstance(error, Overloaded) else "the store cannot be written to now"
            return refused(Refusal(503, why), wire.status(why, answer_type), answer_type)
        return Response(wire.success(rejected, answer_type), media_type=answer_type)

    async def _take(self, request: Request, media_type: str) -> int:
        headers = request.headers
        sender = await run_in_threadpool(
            sender_of, self._intake.recorder.store, headers.get("authorization", "")
        )
        if media_type not in (wire.JSON, wire.PROTOBUF):
            raise Refusal(415, f"Content-Type is {wire.PROTOBUF} or {wire.JSON}")
        encoding = headers.get("content-encoding", "").strip().lower()
        size = int(headers.get("content-length") or wire.MAX_BODY_BYTES // 8)
        if size > wire.MAX_BODY_BYTES:
            raise Refusal(413, f"a request has at most {wire.MAX_BODY_BYTES:,} bytes")
        size = min(wire.MAX_BODY_BYTES, size * (_LIKELY_COMPRESSION if encoding == "gzip" else 1))
        if self._in_hand + size > MAX_BYTES_IN_HAND:
            raise Refusal(503, "too many requests are in hand; send this one later")
        self._in_hand += size
        try:
            body = await body_of(request, wire.MAX_BODY_BYTES, BODY_SECONDS)
            async with self._reading:
                arrivals, rejected = await run_in_threadpool(self._read, sender, body, media_type, encoding)
            if arrivals:
                await asyncio.wrap_future(self.desk.submit(arrivals))
        finally:
            self._in_hand -= size
        return rejected

    def _read(self, sender: Sender, body: bytes, media_type: str, encoding: str) -> tuple[Arrivals, int]:
        batch = wire.batch_in(body, media_type, encoding)
        return self._intake.read(sender, batch.spans), batch.rejected


def receiver_app(intake: Intake, on_exit: Callable[[], object]) -> Starlette:
    traces = _Traces(intake)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        try:
            yield
        finally:  # here, since the server ends the process with the signal that stopped it
            traces.desk.close()
            on_exit()

    return Starlette(routes=[Route("/v1/traces", traces.post, methods=["POST"])], lifespan=lifespan)
