"""The feed delivers every row at least once, says which row proves each event, and leaks nothing."""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

import jsonschema_rs
import pytest
from google.protobuf import json_format
from helpers import cli, command, eventually, ledger_of, record, respond, run_python, start_python, web_server
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from arcaeon_instrument import (
    DeniedError,
    FeedExporter,
    Ledger,
    Recorder,
    VerificationExporter,
    context,
    record_tool,
)

POLICY = 'version = "9"\n[[allow]]\nname = "payments"\nprincipals = "*"\ntools = "pay"'
PRIVATE = ("customer-812", "clerk-31", "duty-manager", "iban-of-812", "T-9", "made_up", "because-812")


@pytest.fixture
def guarded(store):
    Path("policy.toml").write_text(POLICY)
    with Recorder("billing", store=store, policy="policy.toml") as recorder:
        yield recorder


@pytest.fixture
def filled(store, guarded):
    values = {"subject": "customer-812", "on_behalf_of": "clerk-31", "attributes": {"ticket": "T-9"}}
    with guarded.run("shop"), context(**values):
        proposal = guarded.call("pay", {"to": "iban-of-812"}, via="test", model="small-1", provider="acme")
        proposal.pause()
        guarded.decide(proposal, "approved", approver="duty-manager")
        guarded.call("pay", {"to": "iban-of-812"}, via="test", resumes=proposal.paused).succeed("iban-of-812")
        with suppress(DeniedError):
            guarded.call("made_up", {}, via="test", tool_exists=False).start()
    guarded.internal.note_blind_spot("hooks_moved", once_for="test")
    guarded.close()
    Ledger(ledger_of(store)).append({"op": "note", "tool": "iban-of-812", "subject": "customer-812"})
    assert command("erase", "--subject", "customer-812", "--reason", "because-812") == 0


def printed(*options):
    return list(map(json.loads, command("feed", "--to", "-", "--once", *options, output=True).splitlines()))


def lines_of(store):
    return {
        (path.stem, number): line
        for path in (store / "ledgers").glob("*.jsonl")
        for number, line in enumerate(path.read_bytes().splitlines(), 1)
    }


def assert_proved_by_every_row(events, store):
    proofs = {(event["ledger"], event["row"]): event["leaf_hash"] for event in events}
    assert proofs == {place: sha256(b"\0" + line).hexdigest() for place, line in lines_of(store).items()}
    assert len({event["id"] for event in events}) == len(proofs)


def test_each_row_is_one_event_with_no_content(filled, store):
    events = printed()
    assert_proved_by_every_row(events, store)
    kinds = [event["type"] for event in events if event["type"] not in ("key", "ledger_open", "policy")]
    assert " ".join(kinds) == "run_start start end decision start end start denial run_end gap other erasure"
    denial = next(event for event in events if event["type"] == "denial")
    assert (denial["principal"], denial["policy_verdict"]) == ("agent://billing", "denied")
    assert len(denial["pseudonyms"]) == 1
    assert [each for each in PRIVATE if each in json.dumps(events)] == []


def test_a_position_belongs_to_its_name_and_ids_are_stable(store):
    record(store, 2)
    first = printed("--name", "siem")
    assert printed("--name", "siem") == []
    record(store, 1, "second")
    assert command("rotate", "billing") == 0
    record(store, 1)
    both = first + printed("--name", "siem")
    assert_proved_by_every_row(both, store)
    assert sorted(map(json.dumps, both)) == sorted(map(json.dumps, printed("--name", "another")))


def test_an_end_keeps_its_principal_across_a_restart_and_a_dead_call_appears(store, recorder):
    call = recorder.call("pay", {}, via="test").start()
    dying = """
        import os
        from arcaeon_instrument import Recorder, record_tool
        record_tool(lambda: os._exit(9), recorder=Recorder("billing"), name="die")()
    """
    run_python(dying, status=9)
    assert [event["tool"] for event in printed() if event["type"] == "start"] == ["pay", "die"]
    call.succeed()
    (end,) = (event for event in printed() if event["type"] == "end")
    assert (end["principal"], end["via"], end["status"]) == ("agent://billing", "test", "ok")


def test_ocsf_events_fit_the_published_schema(filled):
    events = printed("--format", "ocsf")
    metadata = events[0]["metadata"]
    schemas = OcsfJsonSchemaEmbedded(get_ocsf_schema(version=metadata["version"]))
    schema = schemas.get_class_schema(class_name="api_activity", profiles=metadata["profiles"])
    validator = jsonschema_rs.validator_for(schema)
    assert [str(error) for event in events for error in validator.iter_errors(event)] == []
    assert not validator.is_valid({**events[0], "tool": "pay"})
    assert {event["type_uid"] - event["activity_id"] for event in events} == {6003 * 100}
    (denial,) = (event for event in events if event["activity_name"] == "denial")
    assert (denial["action_id"], denial["status_id"], denial["actor"]["app_name"]) == (
        2,
        2,
        "agent://billing",
    )
    assert {"name": "small-1", "ai_provider": "acme"} in [event.get("ai_model") for event in events]


@contextmanager
def receiver(status_for=lambda body: 200):
    taken = []

    def answer(request):
        body = request.rfile.read(int(request.headers["Content-Length"]))
        status = status_for(body)
        if status == 200:
            taken.append((request.path, request.headers, body))
        respond(request, b"{}", status)

    with web_server(answer) as url:
        yield url, taken


def test_otlp_logs_are_read_by_the_official_parser(filled, store, monkeypatch):
    monkeypatch.setenv("ARCAEON_FEED_HEADERS", "Authorization=Bearer%20made-up, X-Team=audit")
    with receiver() as (url, taken):
        assert command("feed", "--to", f"{url}/otlp/v1/logs", "--once") == 0
    ((path, headers, body),) = taken
    assert (path, headers["Authorization"], headers["X-Team"]) == ("/otlp/v1/logs", "Bearer made-up", "audit")
    records = json_format.Parse(body, ExportLogsServiceRequest()).resource_logs[0].scope_logs[0].log_records
    assert_proved_by_every_row([json.loads(each.body.string_value) for each in records], store)
    assert [each.severity_text for each in records if each.event_name == "arcaeon.denial"] == ["WARN"]


def events_in(taken):
    return [json.loads(line) for _, _, body in taken for line in body.splitlines()]


@pytest.mark.parametrize("status", [302, 401, 500, 503])
def test_the_position_moves_only_after_delivery(store, status):
    record(store, 3)
    answers = [status]
    with receiver(lambda _: answers.pop() if answers else 200) as (url, taken):
        refused = cli("feed", "--to", f"{url}/in?token=made-up", "--once")
        assert refused.returncode == 1 and f"answered {status}" in refused.stderr
        assert "made-up" not in refused.stderr
        assert command("feed", "--to", f"{url}/in?token=made-up", "--once") == 0
    assert taken[0][0] == "/in?token=made-up"
    assert_proved_by_every_row(events_in(taken), store)


def test_a_batch_that_is_too_large_is_split(store):
    record(store, 8)
    with receiver(lambda body: 413 if len(body) > 2000 else 200) as (url, taken):
        assert command("feed", "--to", url, "--once") == 0
    assert_proved_by_every_row(events_in(taken), store)


def cut(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:2]))


def with_a_forged_row(path):
    path.write_bytes(path.read_bytes() + path.read_bytes().splitlines(keepends=True)[2])


@pytest.mark.parametrize("change", [cut, with_a_forged_row, Path.unlink])
def test_a_break_is_reported_once(store, change):
    record(store, 3)
    printed()
    change(ledger_of(store))
    done = cli("feed", "--to", "-", "--once")
    breaks = [event for event in map(json.loads, done.stdout.splitlines()) if event["type"] == "break"]
    assert done.returncode == 1 and "billing" in [event["ledger"] for event in breaks]
    assert [event for event in printed() if event["ledger"] == "billing"] == []


def test_a_retirement_is_no_break(store):
    record(store, 1)
    printed()
    assert [command("rotate", "billing"), command("retire", "billing", "--through", 1)] == [0, 0]
    kinds = [event["type"] for event in printed()]
    assert "retirement" in kinds and "break" not in kinds


def test_a_stuck_destination_does_not_hold_up_the_agent(store, recorder):
    is_stuck, released = threading.Event(), threading.Event()

    def hang(_):
        is_stuck.set()
        released.wait(60)
        return 200

    tool = record_tool(lambda: 1, recorder=recorder, name="pay")
    with receiver(hang) as (url, taken):
        exporter = FeedExporter(recorder, url, every_seconds=0.01)
        tool()
        assert is_stuck.wait(30)
        for _ in range(20):
            tool()
        recorder.flush()
        assert taken == []
        released.set()
        assert exporter.force_flush()
        exporter.shutdown()
    assert_proved_by_every_row(events_in(taken), store)


SIEM = """
    import os, sys
    from http.server import BaseHTTPRequestHandler, HTTPServer

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            os.write(kept, self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    kept = os.open("received", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    server = HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
"""


@contextmanager
def killed_afterwards(process):
    with process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.extended
def test_killing_the_receiver_and_the_feed_in_mid_stream_loses_no_row(store):
    def received():
        return list(map(json.loads, Path("received").read_bytes().split(b"\n")[:-1]))

    def work_until_stopped():
        with Recorder("billing", store=store) as recorder:
            tool = record_tool(lambda: 1, recorder=recorder, name="pay")
            while not stopped.wait(0.005):
                tool()

    def wait_for_more():
        before = len(received())
        eventually(lambda: len(received()) > before, seconds=90)

    stopped = threading.Event()
    agent = threading.Thread(target=work_until_stopped, daemon=True)
    agent.start()
    with killed_afterwards(start_python(SIEM, 0)) as siem:
        port = siem.stdout.readline().strip()
        feed = [sys.executable, "-m", "arcaeon_instrument", "feed", "--to", f"http://127.0.0.1:{port}"]
        with killed_afterwards(subprocess.Popen(feed, stderr=subprocess.PIPE, text=True)) as feeding:
            wait_for_more()
            siem.kill()
            assert any("will keep trying" in line for line in feeding.stderr)
            with killed_afterwards(start_python(SIEM, port)):
                wait_for_more()
                feeding.kill()
                with killed_afterwards(subprocess.Popen(feed)):
                    wait_for_more()
                    stopped.set()
                    agent.join()
                    rows = len(lines_of(store))
                    eventually(lambda: max(event["row"] for event in received()) == rows, seconds=90)
    assert_proved_by_every_row(received(), store)


def test_calls_are_counted_by_tool_and_status_and_a_denial_is_logged(guarded, namespace, caplog):
    reader = InMemoryMetricReader()
    exporter = VerificationExporter(guarded, meter_provider=MeterProvider([reader]))
    with context(namespace=namespace, subject="customer-812"):
        for name in ("pay", "pay", "wipe"):
            with suppress(DeniedError):
                record_tool(lambda to: to, recorder=guarded, name=name)("iban-of-812")
    exporter.shutdown()
    metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    (points,) = (each.data.data_points for each in metrics if each.name == "arcaeon.calls")
    counted = {
        (point.attributes["gen_ai.tool.name"], point.attributes["arcaeon.status"]): point.value
        for point in points
        if point.attributes["arcaeon.namespace"] == namespace
    }
    assert counted == {("pay", "ok"): 2, ("wipe", "denied"): 1}
    (line,) = (each.getMessage() for each in caplog.records if "denied" in each.getMessage())
    assert line.startswith("Policy 9 denied a call of 'wipe'") and "812" not in line.partition("Its id")[0]
