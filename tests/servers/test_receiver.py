"""These tests run `serve` as a real process, and send it spans over loopback."""

import base64
import gzip
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.protobuf.json_format import ParseDict
from google.rpc.status_pb2 import Status
from helpers import calls, cli, eventually, ledger_of, start_python, verdict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from traces import EXPECTED, Receiver, assert_as_expected, joined, made, run_records, single_spans

from arcaeon_instrument._internal.adapters.receiver.otlp import decode_json, decode_protobuf
from arcaeon_instrument._internal.servers.keys import add_key
from arcaeon_instrument._internal.store.opening import open_store

JSON = {"Content-Type": "application/json"}
PROTOBUF = {"Content-Type": "application/x-protobuf"}
GZIP = {"Content-Encoding": "gzip"}


@pytest.fixture(scope="module")
def receiver(tmp_path_factory):
    with Receiver(tmp_path_factory.mktemp("served") / "store") as server:
        yield server


@pytest.mark.parametrize("spans_in_a_request", [1, 4, 100])
def test_every_trace_shuffled_split_and_sent_twice(store, spans_in_a_request):
    with Receiver(store) as receiver:
        for name in EXPECTED:
            key = add_key(open_store(store), name, None)
            documents = single_spans(name) * 2
            random.Random(name).shuffle(documents)
            for at in range(0, len(documents), spans_in_a_request):
                answer = receiver.post(joined(documents[at : at + spans_in_a_request]), key)
                assert (answer.status_code, answer.json()) == (200, {})
    for name in EXPECTED:
        assert_as_expected(store, name, name)
        span_ids = [call["span_id"] for call in calls(store, namespace=name)]
        assert sorted(span_ids) == sorted(call["span_id"] for call in EXPECTED[name]["tool_calls"])
    assert verdict(store)


@pytest.mark.parametrize("name", EXPECTED)
def test_protobuf_gives_the_same_spans_as_json(name):
    documents = single_spans(name)
    expected = decode_json(json.dumps(joined(documents))).spans
    for document in documents:
        span = document["resourceSpans"][0]["scopeSpans"][0]["spans"][0]
        for key in ("traceId", "spanId", "parentSpanId"):  # Protobuf's JSON parser reads ids as base64.
            span[key] = base64.b64encode(bytes.fromhex(span.get(key, ""))).decode()
    request = ParseDict(joined(documents), ExportTraceServiceRequest())
    assert len(expected) == len(documents)
    assert decode_protobuf(request.SerializeToString()).spans == expected


def test_many_senders_at_once_have_each_call_written_before_their_answer(store):
    def send(number):
        answer = receiver.post(made(1, trace=number % 60 + 1, name="execute_tool a"))
        assert answer.status_code == 200
        assert f"{number % 60 + 1:032x}" in ledger_of(store).read_text()

    with Receiver(store) as receiver, ThreadPoolExecutor(20) as senders:
        list(senders.map(send, range(120)))
    assert len(calls(store)) == 60


AGENT = """
    import sys
    from opentelemetry.exporter.otlp.proto.http import Compression
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    headers = {"Authorization": f"Bearer {sys.argv[2]}"}
    exporter = OTLPSpanExporter(sys.argv[1], headers=headers, timeout=60, compression=Compression.Gzip)
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=9999, max_export_batch_size=7))
    tracer = provider.get_tracer("agent")
    for run in range(300):
        with tracer.start_as_current_span("invoke_agent billing"):
            for step in range(5):
                with tracer.start_as_current_span("execute_tool pay") as span:
                    span.set_attribute("gen_ai.tool.call.result", run * 5 + step)
    provider.force_flush(100_000)
"""


@pytest.mark.extended
def test_the_stock_exporter_loses_and_doubles_nothing_when_the_receiver_is_killed(store):
    with Receiver(store) as receiver:
        agent = start_python(AGENT, receiver.url, receiver.key)
        for size in (100_000, 900_000):
            eventually(lambda size=size: ledger_of(store).stat().st_size > size, 60)
            receiver.stop(kill=True)
            assert agent.poll() is None
            receiver.start()
        agent.communicate(timeout=100)
    assert sorted(call["result"] for call in calls(store)) == list(range(1500))
    assert [each["tool_calls"] for each in run_records(store)] == [5] * 300
    assert verdict(store, require=["complete"])


@pytest.mark.parametrize(
    ("status", "body", "headers"),
    [
        (400, b"{", JSON),
        (400, b'{"resourceSpans": 1}', JSON),
        (400, b'{"x":' + b"[" * 100_000, JSON),
        (400, b"\xff\xff", PROTOBUF),
        (400, b"plain", PROTOBUF | GZIP),
        (400, gzip.compress(b"{}" * 99)[:-9], JSON | GZIP),
        (413, gzip.compress(bytes(65 << 20)), PROTOBUF | GZIP),
        (413, b'{"resourceSpans": [{"scopeSpans": [{"spans": [' + b"{}," * 100_000 + b"{}]}]}]}", JSON),
        (415, b"{}", {"Content-Type": "text/plain"}),
        (415, b"{}", JSON | {"Content-Encoding": "br"}),
        (401, b"{}", JSON | {"Authorization": "Bearer ark_../../x"}),
    ],
    ids=lambda value: value if type(value) is int else "",
)
def test_a_bad_request_gets_a_status_in_its_own_encoding(receiver, status, body, headers):
    answer = receiver.post(content=body, headers=headers)
    is_json = headers["Content-Type"] == "application/json"
    message = answer.json()["message"] if is_json else Status.FromString(answer.content).message
    assert answer.status_code == status
    assert message


def test_spans_without_ids_are_a_partial_success(receiver):
    document = joined([made(0, name="execute_tool a"), made(1, name="execute_tool b")])
    answer = receiver.post(content=gzip.compress(json.dumps(document).encode()), headers=JSON | GZIP)
    assert answer.json()["partialSuccess"]["rejectedSpans"] == "1"
    assert [(call["tool"], call["authority"]["principal"]) for call in calls(receiver.store)] == [
        ("b", "agent://7")
    ]


def test_a_revoked_key_stops_at_once(receiver):
    key = receiver.add_key("other")
    assert receiver.post({}, key).status_code == 200
    assert key.split("_")[1] in cli("serve", "--store", receiver.store, "keys").stdout
    cli("serve", "revoke", key.split("_")[1], "--store", receiver.store)
    assert receiver.post({}, key).status_code == 401


def test_what_cannot_be_written_is_not_acknowledged(store):
    with Receiver(store) as receiver:
        blocked = store / "private" / "inbox.lock"
        blocked.unlink(missing_ok=True)
        blocked.symlink_to(store / "nowhere" / "lock")
        answer = receiver.post(made(1, name="execute_tool a"))
        assert (answer.status_code, answer.headers["Retry-After"]) == (503, "1")
        blocked.unlink()
        assert receiver.post(made(1, name="execute_tool a")).status_code == 200
    assert len(calls(store)) == 1


def test_it_does_not_start_without_a_key():
    assert "serve add-key" in cli("serve", "--port", 0).stderr
