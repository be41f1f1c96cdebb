"""The receiver's HTTP interface, which is `POST /v1/traces`.

`_TracesEndpoint` checks a request's key and size, and decodes its spans. It hands them to `WriteQueue`,
and answers once they are on disk. Every answer is in the encoding of its request.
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
from arcaeon_instrument._internal.adapters.receiver.otlp import TooManySpans, decode_json, decode_protobuf
from arcaeon_instrument._internal.adapters.receiver.trace import QUIET_SECONDS
from arcaeon_instrument._internal.servers import Refusal
from arcaeon_instrument._internal.servers.http import body_of, refused
from arcaeon_instrument._internal.servers.receiver.keys import authenticate
from arcaeon_instrument._internal.store.batching import Batcher
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError

JSON = "application/json"
PROTOBUF = "application/x-protobuf"
BODY_SECONDS = 30
MAX_BODY_BYTES = 32 << 20  # This applies both before and after decompression.
MAX_BYTES_IN_FLIGHT = 128 << 20
_LIKELY_COMPRESSION_RATIO = 20
_SWEEP_SECONDS = 0.25
_MAX_WRITE_THREADS = 64  # One of them writes, and the others hold the requests that share the next write.

logger = logging.getLogger("arcaeon_instrument")


def receiver_app(intake: Intake, on_exit: Callable[[], object]) -> Starlette:
    """Return the ASGI application. It calls `on_exit` after its last write."""
    queue = WriteQueue(intake)
    endpoint = _TracesEndpoint(intake, queue)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        queue.start()
        try:
            yield
        finally:
            # This cannot wait until the server returns, since the server ends the process with a signal.
            queue.close()
            on_exit()

    return Starlette(routes=[Route("/v1/traces", endpoint.post, methods=["POST"])], lifespan=lifespan)


class _TracesEndpoint:
    def __init__(self, intake: Intake, queue: "WriteQueue") -> None:
        self._intake = intake
        self._queue = queue
        self._bytes_in_flight = 0
        self._decoding = asyncio.Semaphore(2)  # More threads would only use more memory.

    async def post(self, request: Request) -> Response:
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        answer_type = JSON if media_type == JSON else PROTOBUF
        try:
            rejected = await self._receive(request, media_type)
        except Refusal as refusal:
            return _error_response(refusal, answer_type)
        except InboxFull as error:
            return _error_response(Refusal(503, str(error)), answer_type)
        except (ArcaeonError, OSError):
            # The store's own errors name its paths, which the sender must not learn.
            return _error_response(Refusal(503, "the store cannot be written to now"), answer_type)
        return _success_response(rejected, answer_type)

    async def _receive(self, request: Request, media_type: str) -> int:
        """Return once the request's spans are on disk, with the number that were rejected."""
        headers = request.headers
        store = self._intake.recorder.store
        sender = await run_in_threadpool(authenticate, store, headers.get("authorization", ""))
        if media_type not in (JSON, PROTOBUF):
            raise Refusal(415, f"Content-Type must be {PROTOBUF} or {JSON}")
        encoding = headers.get("content-encoding", "").strip().lower()
        size = int(headers.get("content-length") or MAX_BODY_BYTES // 8)
        if size > MAX_BODY_BYTES:
            raise Refusal(413, f"a request has at most {MAX_BODY_BYTES:,} bytes")
        if encoding == "gzip":
            size = min(MAX_BODY_BYTES, size * _LIKELY_COMPRESSION_RATIO)
        if self._bytes_in_flight + size > MAX_BYTES_IN_FLIGHT:
            raise Refusal(503, "too many requests are being handled; send this one later")
        self._bytes_in_flight += size
        try:
            body = await body_of(request, MAX_BODY_BYTES, BODY_SECONDS)
            async with self._decoding:
                arrived, rejected = await run_in_threadpool(self._decode, sender, body, media_type, encoding)
            if arrived:
                await self._queue.write(arrived)
        finally:
            self._bytes_in_flight -= size
        return rejected

    def _decode(
        self, sender: Sender, body: bytes, media_type: str, encoding: str
    ) -> tuple[SpansByTrace, int]:
        body = _decompress(body, encoding)
        try:
            batch = decode_json(body) if media_type == JSON else decode_protobuf(body)
        except InvalidInputError as error:
            raise Refusal(413 if isinstance(error, TooManySpans) else 400, str(error)) from None
        return self._intake.parse(sender, batch.spans), batch.rejected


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
        await self._batcher.submit_async(arrived)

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


def _decompress(body: bytes, encoding: str) -> bytes:
    if encoding in ("", "identity"):
        return body
    if encoding != "gzip":
        raise Refusal(415, "the only compression that is accepted is gzip")
    try:
        body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise Refusal(400, "the body is not gzip, or is cut short") from None
    if len(body) > MAX_BODY_BYTES:
        raise Refusal(413, f"a request has at most {MAX_BODY_BYTES:,} bytes once decompressed")
    return body


def _success_response(rejected: int, media_type: str) -> Response:
    message = "a span needs a trace id of 16 bytes and a span id of 8"
    if media_type == JSON:
        partial_success = {"rejectedSpans": str(rejected), "errorMessage": message}
        body = msgspec.json.encode({"partialSuccess": partial_success} if rejected else {})
    else:
        partial = ExportTracePartialSuccess(rejected_spans=rejected, error_message=message)
        body = ExportTraceServiceResponse(partial_success=partial if rejected else None).SerializeToString()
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
