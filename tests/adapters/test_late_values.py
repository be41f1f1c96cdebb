"""A call belongs to the subject of a span around it, even if that span says so after the call was written."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from contextvars import copy_context
from pathlib import Path
from urllib.parse import urlsplit
from zipfile import ZipFile

import pytest
from databases import Server, new_user, sql
from helpers import PROJECT, calls, cli, command, restored, rows, stored_bytes, verdict
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.trace import NonRecordingSpan, SpanContext, use_span
from traces import joined, made

from arcaeon_instrument import (
    ArcaeonError,
    LedgerSpanExporter,
    LedgerSpanProcessor,
    Recorder,
    context,
    record_tool,
)
from arcaeon_instrument._internal.adapters.receiver.intake import Intake, Sender
from arcaeon_instrument._internal.adapters.receiver.otlp import decode_json
from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.entries import Entry, Subject
from arcaeon_instrument._internal.recording import late as late_module
from arcaeon_instrument._internal.recording.received import TraceIds
from arcaeon_instrument._internal.retention.erase import Selection, carry_out, plans_for
from arcaeon_instrument._internal.retention.retired_content import RetiredContent
from arcaeon_instrument._internal.store.opening import open_store

PIPELINES = {
    "processor": LedgerSpanProcessor,
    "simple": lambda recorder: SimpleSpanProcessor(LedgerSpanExporter(recorder)),
    "batch": lambda recorder: BatchSpanProcessor(LedgerSpanExporter(recorder)),
}
ANNA = {
    "arcaeon.subject": "anna",
    "arcaeon.on_behalf_of": "clerk-31",
    "arcaeon.attributes.ticket": "T-9",
    "gen_ai.conversation.id": "chat-5",
}


class Program:
    """This makes spans in this process."""

    def __init__(self, recorder, pipeline="processor"):
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(PIPELINES[pipeline](recorder))
        self.span = self.provider.get_tracer("test").start_as_current_span

    @contextmanager
    def tool(self, name, **more):
        given = {"gen_ai.tool.call.arguments": json.dumps({"iban": f"iban-in-{name}"}), **more}
        with self.span(f"execute_tool {name}", attributes=given) as span:
            yield span

    def request(self, tool, late):
        with self.span("POST /chat") as root:
            with self.span("invoke_agent a"), self.tool(tool):
                pass
            self.provider.force_flush()
            root.set_attributes(late)
        self.provider.force_flush()


class Remote:
    """This sends spans to a receiver's intake, and moves its clock."""

    def __init__(self, recorder, monkeypatch):
        self.recorder, self.monkeypatch, self.traces = recorder, monkeypatch, 0

    def send(self, *documents):
        intake = Intake(self.recorder)  # Nothing may depend on a receiver's memory.
        spans = decode_json(json.dumps(joined(documents))).spans
        intake.receive(intake.parse(Sender("billing", "agent://7"), spans))

    def wait(self, seconds):
        now = time.time() + seconds
        self.monkeypatch.setattr(time, "time", lambda: now)
        while Intake(self.recorder).sweep(now):
            pass

    def request(self, tool, late):
        self.traces += 1
        call = tool_span(tool, 2, 1, trace=self.traces)
        root = made(1, trace=self.traces, name="invoke_agent a", start=0, end=500, **late)
        self.send(call)
        self.wait(61)
        self.send(root)
        self.wait(3)
        self.send(call, root)


def tool_span(name, *ids, **more):
    arguments = json.dumps({"iban": f"iban-in-{name}"})
    return made(*ids, name=f"execute_tool {name}", gen_ai__tool__call__arguments=arguments, **more)


@pytest.fixture(params=["receiver", *PIPELINES])
def source(request, recorder, monkeypatch):
    return Remote(recorder, monkeypatch) if request.param == "receiver" else Program(recorder, request.param)


def whose(store, **wanted):
    return [(call["tool"], call["subject"]) for call in calls(store, **wanted)]


def erase(*options):
    return json.loads(command("erase", "--reason", "asked", "--json", *options, output=True))


def three_requests(source):
    source.request("order", {"arcaeon.subject": "bo"})
    source.request("refund", ANNA)
    source.request("clean_up", {})


def test_a_call_is_found_and_erased_by_a_subject_that_came_late(store, source, tmp_path):
    three_requests(source)
    assert whose(store) == [("order", "bo"), ("refund", "anna"), ("clean_up", None)]
    (call,) = calls(store, subject="anna", until=calls(store)[1]["ended"])
    assert (call["on_behalf_of"], call["attributes"]) == ("clerk-31", {"ticket": "T-9"})
    assert (call["conversation"], call["notes"]) == ("chat-5", None)
    assert [row["op"] for row in rows(store)].count("tool.context") == 2

    backup = shutil.copytree(store, tmp_path / "backup")
    done = erase("--subject", "anna")
    assert (done["calls"], done["unfinished"], done["under_shared_keys"]) == (1, 0, 0)
    left = stored_bytes(store)
    assert [each in left for each in (b"iban-in-refund", b"clerk-31", b"iban-in-order")] == [
        False,
        False,
        True,
    ]
    assert [call["arguments"] is None for call in calls(restored(backup, store))] == [False, True, False]
    assert [call["content"] for call in calls(store, subject="anna")] == ["erased"]
    assert verdict(store).ok is True


def test_a_complete_pack_has_the_call_and_no_verifier_accepts_one_without_it(store, recorder, monkeypatch):
    remote = Remote(recorder, monkeypatch)
    three_requests(remote)
    with context(subject="anna"):
        record_tool(lambda: None, recorder=recorder, name="greet")()
    Path("keys").write_text(command("key", output=True))

    def exit_codes():
        assert command("pack", "--complete", "--subject", "anna", "--out", "pack.zip") == 0
        script = PROJECT / "arcaeon_instrument" / "verify_proof.py"
        alone = subprocess.run([sys.executable, script, "pack.zip"], capture_output=True)
        return command("verify-proof", "pack.zip", "--trust", "keys"), alone.returncode

    assert exit_codes() == (0, 0)
    monkeypatch.setattr(
        "arcaeon_instrument._internal.search.finder._concerns", lambda call, *_: call["tool"] == "greet"
    )
    assert exit_codes() == (1, 1)


def test_a_hold_covers_a_call_whose_subject_came_late(store, recorder):
    Program(recorder).request("refund", {"arcaeon.subject": ["anna", "bo"]})
    assert whose(store, subject="bo") == [("refund", "anna")]
    assert command("hold", "add", "--subject", "bo", "--reason", "case") == 0
    assert command("erase", "--subject", "anna", "--reason", "asked") == 3
    assert command("erase", "--call", calls(store)[0]["call"], "--reason", "asked") == 1
    assert calls(store)[0]["content"] == "intact"


def test_the_nearest_span_wins_and_a_reused_span_gives_each_call_its_own_subject(store, recorder):
    program = Program(recorder)
    decorated = {name: record_tool(lambda: None, recorder=recorder, name=name) for name in "abcde"}
    with program.span("session") as root:
        decorated["a"]()
        with program.span("step") as step:
            decorated["b"]()
            step.set_attribute("arcaeon.subject", "cy")
        with context(subject="di"):
            decorated["c"]()
        root.set_attribute("arcaeon.subject", "anna")
        decorated["d"]()
        root.set_attribute("arcaeon.subject", "bo")
        decorated["e"]()
    assert whose(store) == [("a", "anna"), ("b", "cy"), ("c", "di"), ("d", "anna"), ("e", "bo")]


def test_erase_names_a_call_without_a_subject_beside_one_that_got_it_late(store, recorder):
    program = Program(recorder)
    with recorder.run("agent"):
        program.request("refund", ANNA)
        program.request("clean_up", {})
    assert [each["tool"] for each in erase("--subject", "anna")["related_without_subject"]] == ["clean_up"]


def test_only_the_first_late_subject_of_a_program_shares_a_key_and_erase_says_so(store, recorder):
    program = Program(recorder)
    with program.tool("clean_up"):
        pass
    for subject in ("anna", "bo"):
        with program.tool("refund") as span:
            span.set_attribute("arcaeon.subject", subject)
    assert "tool.context" not in [row["op"] for row in rows(store)]
    said = command("erase", "--subject", "anna", "--reason", "asked", output=True)
    assert "Copies of 1 envelope, such as backups, stay readable" in said
    assert erase("--subject", "bo")["under_shared_keys"] == 0


def test_a_namespace_that_comes_late_is_warned_of(store, recorder):
    with pytest.warns(UserWarning, match="arcaeon.namespace only after"):
        Program(recorder).request("refund", {"arcaeon.namespace": "shop", "arcaeon.subject": "anna"})
    assert whose(store, namespace="billing") == [("refund", "anna")]


def test_a_later_import_names_the_subject_in_the_ledger_that_has_the_call(store):
    root = made(1, name="invoke_agent a", start=0, end=5, arcaeon__subject="anna", arcaeon__namespace="shop")
    for document in (tool_span("refund", 2, 1), root, root):
        Path("spans.json").write_text(json.dumps(document))
        assert command("import", "spans.json", "--namespace", "billing") == 0
    assert whose(store, subject="anna") == [("refund", "anna")]
    assert [row["op"] for row in rows(store)].count("tool.context") == 1


def test_erase_says_when_the_subject_has_not_reached_the_calls_of_a_long_run(store, recorder, monkeypatch):
    remote = Remote(recorder, monkeypatch)
    remote.send(tool_span("refund", 3, 2))
    remote.wait(61)
    remote.send(made(2, 1, start=0, end=90, arcaeon__subject="anna"))
    done = cli("erase", "--subject", "anna", "--reason", "asked")
    assert (done.returncode, "Erase again" in done.stdout) == (3, True)
    remote.wait(61)
    assert erase("--subject", "anna")["calls"] == 1
    assert b"iban-in-refund" not in stored_bytes(store)


@pytest.mark.extended
def test_late_subjects_in_a_database(monkeypatch):
    monkeypatch.setenv("ARCAEON_SIGNING_KEY", "a" * 64)
    monkeypatch.setenv("ARCAEON_SUBJECT_KEY", "b" * 64)
    with Server() as server:
        url = server.new_database()
        monkeypatch.setenv("ARCAEON_STORE", url)
        assert command("content-key", "new", "--out", "content.key") == 0
        monkeypatch.setenv("ARCAEON_CONTENT_KEY", "content.key")
        sql(url, command("database", "roles", output=True))
        with Recorder("billing", store=new_user(server, url, "agent")) as agent:
            program = Program(agent)
            with program.tool("clean_up"):
                pass
            with program.tool("first") as span:
                span.set_attribute("arcaeon.subject", "cy")
            program.request("second", {"arcaeon.subject": ["di", "ed"]})
        with Recorder("billing", store=url) as receiver:
            three_requests(Remote(receiver, monkeypatch))
        assert whose(url, subject=["anna", "ed"]) == [("refund", "anna"), ("second", "di")]
        assert sql(url, "SELECT count(*) FROM arcaeon.entries WHERE op = 'tool.context'") == [(3,)]
        done = [erase("--subject", each) for each in ("cy", "ed", "anna")]
        assert [(each["calls"], each["under_shared_keys"]) for each in done] == [(1, 1), (1, 0), (1, 0)]
        assert verdict(url).ok is True


def retire(store, tmp_path):
    """Retires all the calls so far, and returns a backup that still has them."""
    assert command("rotate") == 0
    backup = shutil.copytree(store, tmp_path / "backup")
    assert command("retire", "billing", "--through", 1) == 0
    return backup


def test_erase_reaches_the_copies_of_a_retired_call_whose_subject_came_late(store, source, tmp_path):
    three_requests(source)
    backup = retire(store, tmp_path)
    assert erase("--subject", "anna")["under_shared_keys"] == 0
    assert [call["arguments"] is None for call in calls(restored(backup, store))] == [False, True, False]
    assert erase("--subject", "anna")["namespaces"] == []


def test_erase_keeps_and_mentions_a_key_that_retired_calls_of_others_need(store, recorder, tmp_path):
    program = Program(recorder)
    with program.tool("clean_up"):
        pass
    with program.tool("refund") as span:
        span.set_attribute("arcaeon.subject", "anna")
    backup = retire(store, tmp_path)
    assert erase("--subject", "anna")["under_shared_keys"] == 1
    assert calls(restored(backup, store))[0]["content"] == "intact"


def test_a_hold_keeps_the_key_of_a_retired_call_whose_subject_came_late(
    store, recorder, monkeypatch, tmp_path
):
    Remote(recorder, monkeypatch).request("refund", {"arcaeon.subject": "bo"})
    Program(recorder).request("order", {"arcaeon.subject": ["anna", "cy"]})
    backup = retire(store, tmp_path)
    assert command("hold", "add", "--subject", "cy", "--namespace", "billing", "--reason", "case") == 0
    assert command("erase", "--subject", "anna", "--reason", "asked") == 3
    assert [call["content"] for call in calls(restored(backup, store))] == ["intact", "intact"]


def test_an_erasure_before_a_call_got_its_subject_breaks_no_hold(store, recorder, monkeypatch):
    remote = Remote(recorder, monkeypatch)
    remote.send(tool_span("refund", 2, 1))
    remote.wait(61)
    assert command("hold", "add", "--subject", "anna", "--namespace", "billing", "--reason", "case") == 0
    assert erase("--call", calls(store)[0]["call"])["calls"] == 1
    remote.send(made(1, start=0, end=90, arcaeon__subject="anna"))
    assert whose(store) == [("refund", "anna")]
    assert verdict(store).ok is True


def test_an_erasure_after_a_call_got_its_subject_breaks_the_hold(store, recorder):
    Program(recorder).request("refund", ANNA)
    assert command("hold", "add", "--subject", "anna", "--reason", "case") == 0
    start = next(row for row in rows(store) if row["op"] == "tool.start")
    append(recorder, Entry({"op": "erased", "by": "someone", "digests": [start["artefact"]["digest"]]}))
    assert "broke the legal hold" in command("verify", output=True)


def test_a_running_call_keeps_the_first_subject_that_it_gets(store, recorder):
    program = Program(recorder)
    with program.tool("outer") as span:
        span.set_attribute("arcaeon.subject", "anna")
        record_tool(lambda: None, recorder=recorder, name="inner")()
        span.set_attribute("arcaeon.subject", "bo")
    assert whose(store) == whose(store, subject="anna") == [("outer", "anna"), ("inner", "anna")]
    assert whose(store, subject="bo") == []


def append(recorder, entry):
    writer = recorder.internal.writer_for(recorder.namespace)
    writer.sync(writer.write([entry]))


@pytest.mark.parametrize("op", ["tool.context", "tool.end"])
def test_a_row_that_names_a_second_person_neither_moves_nor_discloses_a_call(store, recorder, op):
    program = Program(recorder)
    with program.tool("order", **{"arcaeon.subject": "anna"}):
        pass
    program.request("refund", ANNA)
    for call in calls(store):
        row = {"op": op, "call": call["call"], "tool": call["tool"], "status": "ok"}
        append(recorder, Entry(row, b"{}", [Subject("bo", True)], "0" * 32))
    assert whose(store) == [("order", "anna"), ("refund", "anna")]
    command("pack", "--complete", "--subject", "bo", "--out", "pack.zip")
    assert b"iban-in" not in ZipFile("pack.zip").read("evidence.json")
    assert command("verify-proof", "pack.zip") != 0


@pytest.mark.extended
def test_the_receiver_ignores_another_tenants_rows_with_the_ids_of_its_calls(monkeypatch):
    monkeypatch.setenv("ARCAEON_SIGNING_KEY", "a" * 64)
    monkeypatch.setenv("ARCAEON_SUBJECT_KEY", "b" * 64)
    with Server() as server:
        url = server.new_database()
        with Recorder("billing", store=url) as receiver, Recorder("shop", store=url) as other:
            for trace in (1, 2):
                call = TraceIds("billing", trace).call_id(2, 1_790_000_001 * 10**9)
                append(other, Entry({"op": "tool.start", "call": call, "via": "otel", "tool": "decoy"}))
                append(other, Entry({"op": "tool.end", "call": call, "status": "ok", "tool": "decoy"}))
            three_requests(Remote(receiver, monkeypatch))
        assert whose(url, namespace="billing") == [("order", "bo"), ("refund", "anna"), ("clean_up", None)]
        assert whose(url, namespace="shop") == [("decoy", None)] * 2


def test_a_task_that_outlives_its_span_gets_the_subject_of_the_open_parent(store, recorder):
    program = Program(recorder)
    with program.span("request") as root:
        with program.span("start a task"):
            task = copy_context()
        task.run(record_tool(lambda: None, recorder=recorder, name="notify"))
        root.set_attribute("arcaeon.subject", "anna")
    assert whose(store) == [("notify", "anna")]


def test_spans_whose_end_is_never_seen_neither_pile_up_nor_displace_an_open_one(store, recorder, monkeypatch):
    monkeypatch.setattr(late_module, "MOST_WAITING", 20)
    tool = record_tool(lambda: None, recorder=recorder, name="look")
    with Program(recorder).span("request") as root:
        tool()
        for number in range(1, 11):
            with use_span(NonRecordingSpan(SpanContext(number, number, is_remote=True))):
                for _ in range(5):
                    tool()
        assert sum(map(len, late_module.late_values._waiting.values())) <= 20
        root.set_attribute("arcaeon.subject", "anna")
    assert whose(store, subject="anna") == [("look", "anna")]


def test_a_sweep_drops_the_note_about_a_retired_call(store, recorder, monkeypatch):
    Remote(recorder, monkeypatch).request("refund", ANNA)
    assert command("rotate") == command("retire", "billing", "--through", 1) == 0
    opened = open_store(store)
    (day,) = RetiredContent(opened, "billing").days()
    monkeypatch.setattr(clock, "now", lambda: "2999-01-01T00:00:00.000000Z")
    carry_out(opened, plans_for(opened, Selection(before_day="2999-01-01")))
    assert opened.keyring().keys("billing", day) == RetiredContent(opened, "billing").days() == []


@pytest.mark.extended
def test_limited_users_of_a_database_and_late_subjects(monkeypatch):
    monkeypatch.setenv("ARCAEON_SIGNING_KEY", "a" * 64)
    monkeypatch.setenv("ARCAEON_SUBJECT_KEY", "b" * 64)
    with Server() as server:
        url = server.new_database()
        monkeypatch.setenv("ARCAEON_STORE", url)
        assert command("content-key", "new", "--out", "content.key") == 0
        monkeypatch.setenv("ARCAEON_CONTENT_KEY", "content.key")
        sql(url, command("database", "roles", output=True))
        user = new_user(server, url, "agent")
        assert command("database", "limit", urlsplit(user).username, "shop") == 0
        with Recorder("billing", store=url) as receiver:
            three_requests(Remote(receiver, monkeypatch))
        row = {"op": "tool.context", "call": calls(url)[2]["call"]}
        with Recorder("shop", store=user) as agent:
            append(agent, Entry(row, b"{}", [Subject("cy", True)], "0" * 32))
        with pytest.raises(ArcaeonError, match="billing"), Recorder("billing", store=user) as agent:
            append(agent, Entry(row, b"{}", [Subject("cy", True)], "0" * 32))
        assert (whose(url, subject="cy"), whose(url)[2]) == ([], ("clean_up", None))

        assert command("rotate", "billing") == command("retire", "billing", "--through", 1) == 0
        # One key is the call's own, and the other is that of its context row.
        assert erase("--subject", "anna", "--store", new_user(server, url, "eraser"))["keys"] == 2
