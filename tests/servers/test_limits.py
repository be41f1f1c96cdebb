"""No sender can starve another, fill a server's memory, or lose spans without a trace."""

import json
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest
from helpers import calls, rows, start_python
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from traces import Receiver, joined, made

from arcaeon_instrument._internal.adapters.otel.values import decode, has_more_parts
from arcaeon_instrument._internal.adapters.receiver import intake as intake_module
from arcaeon_instrument._internal.adapters.receiver import otlp
from arcaeon_instrument._internal.adapters.receiver.intake import InboxFull, Intake, Sender
from arcaeon_instrument._internal.servers import Refusal
from arcaeon_instrument._internal.servers.http import GUARANTEED_BYTES, Shares
from arcaeon_instrument._internal.servers.keys import add_key
from arcaeon_instrument._internal.store.opening import open_store

JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def receiver(tmp_path_factory):
    with Receiver(tmp_path_factory.mktemp("limits") / "store", "--max-request-bytes", "100000") as server:
        yield server


def gaps(receiver):
    return [row["reason"] for row in rows(receiver.store) if row["op"] == "gap"]


@pytest.mark.parametrize(
    ("status", "body", "headers"),
    [
        (400, b"{", JSON),
        (413, b" " * 5_000_000, JSON),
        (415, b"{}", {"Content-Type": "text/plain"}),
        (200, json.dumps(made(0)).encode(), JSON),
    ],
    ids=["invalid", "too long", "wrong type", "span without an id"],
)
def test_data_that_is_refused_for_good_leaves_a_gap(receiver, status, body, headers):
    before = gaps(receiver)
    assert receiver.post(content=body, headers=headers).status_code == status
    assert gaps(receiver) == [*before, "spans_refused"]


def test_a_stranger_and_another_signal_leave_no_gap(receiver):
    before = gaps(receiver)
    assert receiver.post(content=b"{", key="ark_wrong").status_code == 401
    headers = {"Authorization": f"Bearer {receiver.key}"}
    assert receiver.client.post(receiver.url.replace("traces", "logs"), headers=headers).status_code == 404
    assert gaps(receiver) == before


def test_many_uploads_of_unknown_length_are_taken_at_once(receiver):
    key = add_key(open_store(receiver.store), "chunked", None)
    all_have_begun = threading.Barrier(8)

    def chunks(number):
        yield b" "
        all_have_begun.wait(30)
        yield json.dumps(made(1, trace=number + 1, name="execute_tool a")).encode()

    with ThreadPoolExecutor(8) as senders:
        answers = senders.map(lambda n: receiver.post(content=chunks(n), key=key, headers=JSON), range(8))
        assert [answer.status_code for answer in answers] == [200] * 8
    assert len(calls(receiver.store, namespace="chunked")) == 8


@pytest.mark.parametrize(
    ("value", "is_kept"),
    [
        ('{"intValue": 1e+21}', True),
        ('{"intValue": "many"}', True),
        ('{"doubleValue": NaN}', True),
        ('{"doubleValue": "Infinity"}', True),
        ('{"doubleValue": 1e999}', False),
        ('{"stringValue": 5}', True),
        ('{"stringValue": "\\ud83d"}', True),
        ('{"stringValue": "\xff"}', True),
        ('{"bytesValue": "?"}', True),
        ('{"arrayValue": {"values": [null]}}', True),
        ('{"arrayValue": 5}', False),
        ('"bare"', False),
    ],
)
def test_an_odd_value_costs_at_most_its_own_span(recorder, store, value, is_kept):
    odd = made(1, name="execute_tool odd", gen_ai__tool__call__result="ODD")
    odd["resourceSpans"][0]["resource"] = {"attributes": [{"key": "a", "value": {"stringValue": "ODD"}}]}
    text = json.dumps(joined([odd, made(2, name="execute_tool plain")]))
    batch = otlp.decode_json(text.replace('{"stringValue": "ODD"}', value).encode("latin-1"))
    intake = Intake(recorder)
    intake.receive(intake.parse(Sender("billing", "agent://7"), batch.spans))
    assert sorted(call["tool"] for call in calls(store)) == (["odd", "plain"] if is_kept else ["plain"])
    assert batch.rejected == (0 if is_kept else 1)


def test_repairing_half_a_character_changes_nothing_else():
    text = "\ud83d, \U0001f600, \ude00, \\ud83d, " + '{"doubleValue": NaN}'
    (span,) = otlp.decode_json(json.dumps(made(1, text=text))).spans
    assert span.attributes["text"] == "?, \U0001f600, ?, \\ud83d, " + '{"doubleValue": NaN}'


def protobuf_with(*names, attributes=0):
    request = ExportTraceServiceRequest()
    spans = request.resource_spans.add().scope_spans.add().spans
    for name in names:
        span = spans.add(trace_id=b"t" * 16, span_id=b"s" * 8, name=name)
        for _ in range(attributes):
            span.attributes.add()
    return request.SerializeToString()


def test_text_that_is_not_utf8_costs_one_span_of_a_protobuf_request():
    batch = otlp.decode_protobuf(protobuf_with("odd!", "plain").replace(b"odd!", b"odd\xff"))
    assert ([span.name for span in batch.spans], batch.rejected) == (["plain"], 1)


@pytest.mark.parametrize(
    "body",
    [b"\x0a\x00" * 200_000, protobuf_with("a", attributes=200_000), protobuf_with(*"a" * 200, attributes=10)],
    ids=["resources", "one span", "many spans"],
)
def test_protobuf_with_too_many_parts_is_refused(monkeypatch, body):
    monkeypatch.setattr(otlp, "MAX_VALUES", 1000)
    with pytest.raises(otlp.TooLarge):
        otlp.decode_protobuf(body)


def test_json_with_millions_of_parts_is_not_parsed():
    parts = b"{}," * 3_000_000 + b"{}"
    text = f"[{parts.decode()}]"
    tracemalloc.start()
    with pytest.raises(otlp.TooLarge):
        otlp.decode_json(b'{"resourceSpans": [%s]}' % parts)
    assert decode(text) is text
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * len(parts)


def test_brackets_inside_strings_are_not_counted_as_parts():
    text = json.dumps(["\\", '"{[,' * 400_000, "\\"]).encode()
    assert (has_more_parts(text, 2), has_more_parts(text, 3)) == (True, False)


def test_a_full_inbox_still_takes_the_spans_of_a_namespace_that_did_not_fill_it(recorder, monkeypatch):
    monkeypatch.setattr(intake_module, "MAX_WAITING_BYTES", 10)
    intake = Intake(recorder)

    def send(namespace, span_id):
        spans = otlp.decode_json(json.dumps(made(span_id, 99))).spans
        intake.receive(intake.parse(Sender(namespace, "agent://7"), spans))

    send("flood", 1)
    with pytest.raises(InboxFull):
        send("flood", 2)
    send("quiet", 1)


def test_senders_who_use_up_their_shares_leave_room_for_another():
    shares = Shares(requests_each=1, largest_body=GUARANTEED_BYTES)
    with shares.request_of("a") as count_a, shares.request_of("b") as count_b:
        count_a(2 * GUARANTEED_BYTES)
        count_b(2 * GUARANTEED_BYTES)
        with pytest.raises(Refusal), shares.request_of("a"):
            pass
        with shares.request_of("c") as count_c:
            count_c(GUARANTEED_BYTES)
            with pytest.raises(Refusal):
                count_c(1)
    with shares.request_of("c") as count_c:
        count_c(2 * GUARANTEED_BYTES)


SERVER = """
    import socket, sys
    from starlette.applications import Starlette
    from starlette.responses import Response
    from starlette.routing import Route
    from arcaeon_instrument._internal.servers import Refusal, http

    async def echo(request):
        try:
            return Response(await http.body_of(request, 100, 600))
        except Refusal as refusal:
            return http.refused(refusal, b"", "text/plain")

    http.SILENT_SECONDS = float(sys.argv[1])
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    http.run_server(Starlette(routes=[Route("/", echo, methods=["POST"])]), listener, most_connections=8)
"""
STALLS = [b"", b"POST / HTTP/1.1\r\nHost", b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nhalf"]


@contextmanager
def stalled_connections(silent_seconds, beginnings):
    with start_python(SERVER, silent_seconds) as server, ExitStack() as stack:
        stack.callback(server.kill)
        address = ("127.0.0.1", int(server.stdout.readline()))
        connections = [stack.enter_context(socket.create_connection(address, 60)) for _ in beginnings]
        for connection, beginning in zip(connections, beginnings, strict=True):
            with suppress(ConnectionError):  # The server may have dropped it already.
                connection.sendall(beginning)
        yield address, connections


def test_silent_connections_are_closed():
    with stalled_connections(0.2, STALLS) as (_, connections):
        answers = [connection.makefile("rb").read() for connection in connections]
    assert [answer[:12] for answer in answers] == [b"", b"", b"HTTP/1.1 408"]


def test_a_new_client_is_served_when_stalled_ones_have_every_connection():
    with stalled_connections(600, STALLS * 8) as (address, _):
        answer = httpx.post(f"http://{address[0]}:{address[1]}", content=b"hi", trust_env=False, timeout=60)
    assert answer.text == "hi"
