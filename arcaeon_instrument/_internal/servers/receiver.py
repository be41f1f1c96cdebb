"""The OTLP receiver, `POST /v1/traces`, which keeps the ledgers and their keys out of the agent's reach.

`_TracesEndpoint` checks a request's key and size, and decodes its spans. It hands them to `WriteQueue`,
and answers once they are on disk. Every answer is in the encoding of its request.

An exporter sends a request again after a 503, but after no other refusal. So whatever may pass by itself gets
a 503, and every other refusal of a known sender leaves a `gap` row.
"""

import asyncio
import gzip
import io
import logging
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial

import msgspec
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceResponse,
)
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from arcaeon_instrument._internal.adapters.receiver.intake import InboxFull, Intake, Sender, SpansByTrace
from arcaeon_instrument._internal.adapters.receiver.otlp import TooLarge, decode_json, decode_protobuf
from arcaeon_instrument._internal.adapters.receiver.trace import QUIET_SECONDS
from arcaeon_instrument._internal.servers import Refusal
from arcaeon_instrument._internal.servers.http import Shares, body_of, media_type_of, refused
from arcaeon_instrument._internal.servers.keys import authenticate
from arcaeon_instrument._internal.store.batching import Batcher
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError

JSON = "application/json"
PROTOBUF = "application/x-protobuf"
BODY_SECONDS = 120
MOST_REQUESTS_EACH = 128
_SMALL_BYTES = 1 << 20
_OTHER_SIGNALS = ("/v1/logs", "/v1/metrics", "/v1development/profiles")
_REJECTION = "a span needs a trace id of 16 bytes, a span id of 8, and fields that can be read"
_SWEEP_SECONDS = 0.25
_MAX_WRITE_THREADS = 64  # One of them writes, and the others hold the requests that share the next write.

logger = logging.getLogger("arcaeon_instrument")


def receiver_app(intake: Intake, most_bytes: int, on_exit: Callable[[], object]) -> Starlette:
    """Return the ASGI application. It calls `on_exit` after its last write.

    `most_bytes` limits a request both before and after decompression.
    """
    queue = WriteQueue(intake)
    endpoint = _TracesEndpoint(intake, queue, most_bytes)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        queue.start()
        try:
            yield
        finally:
            # This cannot wait until the server returns, since the server ends the process with a signal.
            queue.close()
            on_exit()

    return Starlette(routes=[Route("/{path:path}", endpoint.post, methods=["POST"])], lifespan=lifespan)


class _TracesEndpoint:
    def __init__(self, intake: Intake, queue: "WriteQueue", most_bytes: int) -> None:
        self._intake = intake
        self._queue = queue
        self._most_bytes = most_bytes
        self._shares = Shares(requests_each=MOST_REQUESTS_EACH, largest_body=most_bytes)
        self._turns: dict[Sender, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._large_requests = asyncio.Semaphore(2)

    async def post(self, request: Request) -> Response:
        media_type = media_type_of(request.headers.get("content-type", ""))
        answer_type = JSON if media_type == JSON else PROTOBUF
        try:
            rejected = await self._receive_or_note_gap(request, media_type)
        except Refusal as refusal:
            return _error_response(refusal, answer_type)
        except InboxFull as error:
            return _error_response(Refusal(503, str(error)), answer_type)
        except (ArcaeonError, OSError):
            # The store's own errors name its paths, which the sender must not learn.
            return _error_response(Refusal(503, "the store cannot be written to now"), answer_type)
        return _success_response(rejected, answer_type)

    async def _receive_or_note_gap(self, request: Request, media_type: str) -> int:
        if request.scope["path"] in _OTHER_SIGNALS:
            raise Refusal(404, "only traces are received here")
        store = self._intake.recorder.store
        sender = await run_in_threadpool(authenticate, store, request.headers.get("authorization", ""))
        with self._shares.request_of(sender) as count_bytes:
            try:
                rejected = await self._receive(request, sender, media_type, count_bytes)
            except Refusal as refusal:
                if refusal.status in (408, 503):
                    raise Refusal(503, refusal.message) from None
                await run_in_threadpool(self._intake.note_refusal, sender, refusal.message)
                raise
            except (ArcaeonError, OSError):
                raise
            except Exception as error:
                logger.exception("A request could not be handled")
                await run_in_threadpool(self._intake.note_refusal, sender, type(error).__name__)
                raise Refusal(500, "the receiver could not handle this request") from None
            if rejected:
                await run_in_threadpool(
                    self._intake.note_refusal, sender, f"{rejected} rejected: {_REJECTION}"
                )
        return rejected

    async def _receive(
        self, request: Request, sender: Sender, media_type: str, count_bytes: Callable[[int], None]
    ) -> int:
        """Return once the request's spans are on disk, with the number that were rejected."""
        encoding = request.headers.get("content-encoding", "").strip().lower()
        if request.scope["path"].strip("/") != "v1/traces":
            raise Refusal(404, "traces are received at /v1/traces")
        if media_type not in (JSON, PROTOBUF):
            raise Refusal(415, f"Content-Type must be {PROTOBUF} or {JSON}")
        if encoding not in ("", "identity", "gzip"):
            raise Refusal(415, "the only compression that is accepted is gzip")
        body = await body_of(request, self._most_bytes, BODY_SECONDS, count_bytes)
        decode = partial(self._decode, sender, body, media_type, encoding)
        # A sender's requests are decoded one at a time, so that its queue is not another sender's too.
        async with self._turns[sender]:
            try:
                arrived, rejected = await run_in_threadpool(decode, min(_SMALL_BYTES, self._most_bytes))
            except _TooLong:
                # A large request keeps its turn until it is written, since it fills the memory until then.
                async with self._large_requests:
                    arrived, rejected = await run_in_threadpool(decode, self._most_bytes)
                    await self._queue.write(arrived)
                return rejected
        await self._queue.write(arrived)
        return rejected

    def _decode(
        self, sender: Sender, body: bytes, media_type: str, encoding: str, most_bytes: int
    ) -> tuple[SpansByTrace, int]:
        """Return a request's spans, and the number of those that cannot be used."""
        if encoding == "gzip":
            try:
                body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(most_bytes + 1)
            except (OSError, EOFError, zlib.error):
                raise Refusal(400, "the body is not gzip, or is cut short") from None
        if len(body) > most_bytes:
            raise _TooLong(413, f"a request may have at most {most_bytes:,} bytes once decompressed")
        try:
            batch = decode_json(body) if media_type == JSON else decode_protobuf(body)
        except InvalidInputError as error:
            raise Refusal(413 if isinstance(error, TooLarge) else 400, str(error)) from None
        arrived = self._intake.parse(sender, batch.spans)
        return arrived, batch.rejected + len(batch.spans) - sum(map(len, arrived.values()))


class _TooLong(Refusal):
    pass


class WriteQueue:
    """This lets concurrent requests share one write and one sync, and sweeps the inbox between writes."""

    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._threads = ThreadPoolExecutor(_MAX_WRITE_THREADS, thread_name_prefix="arcaeon-intake")
        self._batcher = Batcher(self._write_together, run_in_thread=self._threads.submit)
        self._last_failure = ""
        self._is_closing = threading.Event()
        self._sweeper = threading.Thread(target=self._sweep_regularly, name="arcaeon-sweep")

    def start(self) -> None:
        self._sweeper.start()

    async def write(self, arrived: SpansByTrace) -> None:
        if not arrived:
            return
        try:
            await self._batcher.submit_async(arrived)
        except InboxFull:
            # Another sender's spans may have shared that write, and only its share may be used up.
            await run_in_threadpool(self._batcher.run_alone, self._intake.receive, arrived)

    def close(self) -> None:
        """End the runs whose roots have come. The other traces stay in the inbox until the next start."""
        self._is_closing.set()
        self._sweeper.join()
        self._threads.shutdown()
        self._sweep(QUIET_SECONDS)

    def _write_together(self, requests: Sequence[SpansByTrace]) -> None:
        together: SpansByTrace = defaultdict(list)
        for arrived in requests:
            for name, spans in arrived.items():
                together[name] += spans
        try:
            self._intake.receive(together)
        except Exception as error:
            self._log_once(error)
            raise

    def _sweep_regularly(self) -> None:
        while not self._is_closing.is_set():
            self._batcher.run_alone(self._sweep)
            self._is_closing.wait(_SWEEP_SECONDS)

    def _sweep(self, seconds_ahead: float = 0) -> None:
        """Advance every trace that is due. Writes wait meanwhile, so that senders cannot outrun it."""
        until = time.time() + seconds_ahead
        try:
            while self._intake.sweep(until):
                pass
        except Exception as error:
            self._log_once(error)

    def _log_once(self, error: Exception) -> None:
        if str(error) != self._last_failure:
            is_bug = not isinstance(error, OSError | ArcaeonError)
            logger.error("Spans cannot be recorded now: %s", error, exc_info=error if is_bug else None)
        self._last_failure = str(error)


def _success_response(rejected: int, media_type: str) -> Response:
    if media_type == JSON:
        partial_success = {"rejectedSpans": str(rejected), "errorMessage": _REJECTION}
        body = msgspec.json.encode({"partialSuccess": partial_success} if rejected else {})
    else:
        success = ExportTracePartialSuccess(rejected_spans=rejected, error_message=_REJECTION)
        body = ExportTraceServiceResponse(partial_success=success if rejected else None).SerializeToString()
    return Response(body, media_type=media_type)


def _error_response(refusal: Refusal, media_type: str) -> Response:
    """Return the refusal as a `google.rpc.Status`."""
    message = refusal.message.encode(errors="replace").decode()
    if media_type == JSON:
        body = msgspec.json.encode({"message": message})
    else:
        # A partial success has its message in the same field as a status, which saves a dependency.
        body = ExportTracePartialSuccess(error_message=message).SerializeToString()
    return refused(refusal, body, media_type)
