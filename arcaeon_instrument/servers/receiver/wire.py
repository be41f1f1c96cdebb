"""OTLP/HTTP's bodies: compression, the two encodings, and the answers in each."""

import gzip
import io
import zlib

import msgspec
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceResponse,
)

from arcaeon_instrument.adapters.received.otlp import Batch, TooManySpans
from arcaeon_instrument.adapters.received.otlp_json import spans_in_json
from arcaeon_instrument.adapters.received.otlp_protobuf import spans_in_protobuf
from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.servers.refusal import Refusal

JSON, PROTOBUF = "application/json", "application/x-protobuf"
MAX_BODY_BYTES = 32 << 20  # before and after decompression

_WITHOUT_IDS = "a span needs a trace id of 16 bytes and a span id of 8"


def batch_in(body: bytes, media_type: str, encoding: str) -> Batch:
    if encoding not in ("", "identity", "gzip"):
        raise Refusal(415, "the only compression is gzip")
    try:
        if encoding == "gzip":
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY_BYTES + 1)
        if len(body) > MAX_BODY_BYTES:
            raise Refusal(413, f"a request has at most {MAX_BODY_BYTES:,} bytes once decompressed")
        return spans_in_json(body) if media_type == JSON else spans_in_protobuf(body)
    except TooManySpans as error:
        raise Refusal(413, str(error)) from None
    except InvalidInputError as error:
        raise Refusal(400, str(error)) from None
    except (OSError, EOFError, zlib.error):
        raise Refusal(400, "the body is not gzip, or is cut short") from None


def success(rejected: int, media_type: str) -> bytes:
    if media_type == JSON:
        partial = {"partialSuccess": {"rejectedSpans": str(rejected), "errorMessage": _WITHOUT_IDS}}
        return msgspec.json.encode(partial if rejected else {})
    said = ExportTracePartialSuccess(rejected_spans=rejected, error_message=_WITHOUT_IDS)
    return bytes(ExportTraceServiceResponse(partial_success=said if rejected else None).SerializeToString())


def status(message: str, media_type: str) -> bytes:
    """A `google.rpc.Status`. On the wire, its message is the same field as a partial success's."""
    message = message.encode(errors="replace").decode()
    if media_type == JSON:
        return msgspec.json.encode({"message": message})
    return bytes(ExportTracePartialSuccess(error_message=message).SerializeToString())
