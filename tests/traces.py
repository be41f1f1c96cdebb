"""Helpers for tests of spans: real frameworks' saved traces, the calls in each, and a real receiver."""

import json
import subprocess
import sys

import httpx
from helpers import DATA, calls, cli, rows
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import SpanKind, Status, StatusCode, set_span_in_context

from arcaeon_instrument._internal.adapters.receiver.otlp import decode_json

SPANS = DATA / "spans"
EXPECTED = json.loads((SPANS / "expected.json").read_bytes())["files"]
AT_START = json.loads((SPANS / "on_start.json").read_bytes())["files"]


def single_spans(name):
    """Return a saved trace as one OTLP/JSON document for each span."""
    return [
        {"resourceSpans": [{**resource, "scopeSpans": [{**scope, "spans": [span]}]}]}
        for resource in json.loads((SPANS / name).read_bytes())["resourceSpans"]
        for scope in resource["scopeSpans"]
        for span in scope["spans"]
    ]


def joined(documents):
    return {"resourceSpans": [each for document in documents for each in document["resourceSpans"]]}


def made(span_id, parent=0, *, trace=1, name="span", start=1, end=2, more=None, **attributes):
    """Return a document with one span. Times are seconds after a moment in 2026. `__` in a key is a dot."""
    span = {
        "traceId": f"{trace:032x}",
        "spanId": f"{span_id:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "flags": 256,
        "name": name,
        "startTimeUnixNano": str((1_790_000_000 + start) * 10**9),
        "endTimeUnixNano": str((1_790_000_000 + end) * 10**9),
        "attributes": [
            {
                "key": key.replace("__", "."),
                "value": {"intValue" if type(value) is int else "stringValue": value},
            }
            for key, value in attributes.items()
        ],
        **(more or {}),
    }
    return {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}


def replay(name, processor):
    """Run a saved trace through the real SDK.

    Each span starts with the attributes that its framework had set by then, and gets the others later.
    """
    spans = decode_json((SPANS / name).read_bytes()).spans

    class SavedIds(IdGenerator):
        def generate_span_id(self):
            return self.span.span_id

        def generate_trace_id(self):
            return self.span.trace_id

    ids = SavedIds()
    provider = TracerProvider(id_generator=ids, shutdown_on_exit=False)
    provider.add_span_processor(processor)

    def play(span, parent):
        ids.span = span
        early = AT_START[name].get(f"{span.span_id:016x}")
        if early:
            attributes = early["attributes"]
        elif any(framework in name for framework in ("langgraph", "adk", "strands")):
            attributes = {}  # These frameworks describe a span only after starting it.
        else:
            attributes = span.attributes
        live = provider.get_tracer(span.emitter).start_span(
            early["name"] if early else span.name,
            parent and set_span_in_context(parent),
            SpanKind.SERVER if span.is_server else SpanKind.INTERNAL,
            {key: span.attributes[key] for key in attributes},
            start_time=span.start_ns,
        )
        if not early and "openinference" not in name:
            live.set_attributes({key: value for key, value in span.attributes.items() if "usage" not in key})
        for child in children(span.span_id):
            play(child, live)
        live.set_attributes(span.attributes)
        for event in span.events:
            live.add_event(*event)
        if span.failed:
            live.set_status(Status(StatusCode.ERROR, span.message))
        live.end(span.end_ns)

    def children(parent):
        return sorted((span for span in spans if span.parent_id == parent), key=lambda span: span.start_ns)

    for root in children(0):
        play(root, None)
    provider.shutdown()


def run_records(store, namespace="billing"):
    return [row["record"] for row in rows(store, namespace) if row["op"] == "run.end"]


def assert_as_expected(store, name, namespace="billing", *, whole_traces=True):
    """Check a saved trace's calls. With `whole_traces`, also check their conversation and their run."""
    expected = EXPECTED[name]
    found = sorted(calls(store, namespace=namespace), key=lambda call: call["started"])
    assert len(found) == len(expected["tool_calls"])
    for call, wanted in zip(found, expected["tool_calls"], strict=True):
        same = ("arguments", "result", "status", "error", "trace_id")
        assert {key: call[key] for key in same} == {key: wanted[key] for key in same}
        assert (call["tool"], call["tool_call_id"]) == (wanted["name"], wanted["call_id"])
        assert call["parent"] is None
        assert call["span_id"] in (wanted["span_id"], *wanted.get("duplicate_span_ids", ()))
        assert wanted.get("error_output", call["error"]) in (call["output"], call["error"])
    if whole_traces:
        assert {call["conversation"] for call in found} == {expected["conversation_id"]}
        tokens = sum(expected["usage"].values()) if expected["usage"] else None
        records = run_records(store, namespace)
        expected_runs = [] if name == "mcp.json" else [(tokens, len(found))]  # That trace has no agent.
        assert [(each["tokens"], each["tool_calls"]) for each in records] == expected_runs
        assert {call["run"] for call in found} == {records[0]["run_id"] if records else None}


class Receiver:
    """This runs `serve` in a process of its own. It keeps its port when it is started again."""

    def __init__(self, store, *options):
        self.options = options
        self.store = store
        self.port = 0
        self.key = self.add_key("billing", "--principal", "agent://7")

    def add_key(self, *arguments):
        return cli("serve", "add-key", *arguments, "--store", self.store).stdout.strip()

    def start(self):
        command = ["-m", "arcaeon_instrument", "serve", "--store", self.store, "--port", str(self.port)]
        self.process = subprocess.Popen(
            [sys.executable, *command, *self.options], stdout=subprocess.PIPE, text=True
        )
        base = self.process.stdout.readline().split()[-1]
        self.url = f"{base}/v1/traces"
        self.port = int(base.rpartition(":")[2])
        self.client = httpx.Client(trust_env=False, timeout=60)
        return self

    def post(self, document=None, key=None, headers=None, **options):
        headers = {"Authorization": f"Bearer {key or self.key}", **(headers or {})}
        return self.client.post(self.url, json=document, headers=headers, **options)

    def stop(self, *_, kill=False):
        self.client.close()
        if kill:
            self.process.kill()
        else:
            self.process.terminate()
        self.process.communicate()

    __enter__ = start
    __exit__ = stop
