"""These tests give spans to the receiver's intake directly, so that they can move its clock."""

import copy
import json
import shutil
import time

import pytest
from helpers import API_KEY, DATA, Disk, calls, cli, ledger_of, only_call, outline, stored_bytes, verdict
from traces import SPANS, assert_as_expected, joined, made, run_records

from arcaeon_instrument import Recorder
from arcaeon_instrument._internal.adapters.receiver import intake as intake_module
from arcaeon_instrument._internal.adapters.receiver.intake import InboxFull, Intake, Sender
from arcaeon_instrument._internal.adapters.receiver.otlp import decode_json
from arcaeon_instrument._internal.store.protocol import PendingSpans
from arcaeon_instrument.errors import LedgerWriteError

ROOT = made(1, name="invoke_agent a", start=0, end=500)
MODEL = made(2, 1, gen_ai__operation__name="chat", gen_ai__usage__input_tokens=10)


def tool(span_id, **attributes):
    return made(span_id, 1, name="execute_tool t", **attributes)


def run_outlines(store):
    return [(record["status"], record["tokens"], record["tool_calls"]) for record in run_records(store)]


def send(intake, *documents):
    spans = decode_json(json.dumps(joined(documents))).spans
    intake.receive(intake.parse(Sender("billing", "agent://7"), spans))


@pytest.fixture
def intake(recorder):
    return Intake(recorder)


@pytest.fixture
def wait(monkeypatch):
    """Return a function that moves the receiver's clock forward, and sweeps the inbox."""

    def wait(intake, seconds):
        now = time.time() + seconds
        monkeypatch.setattr(time, "time", lambda: now)
        while intake.sweep(now):
            pass

    return wait


def test_a_run_that_outlasts_the_minute_is_still_one_run(store, intake, wait):
    send(intake, MODEL, tool(3))
    wait(intake, 59)
    assert not calls(store)
    wait(intake, 2)
    assert outline(store) == [("t", "ok")]
    intake = Intake(Recorder("billing", store=store))  # The receiver has restarted.
    send(intake, tool(4), tool(3), MODEL)
    wait(intake, 3600)
    assert (len(calls(store)), run_records(store)) == (2, [])
    send(intake, ROOT, tool(5))
    wait(intake, 3)
    assert run_outlines(store) == [("ok", 10, 3)]


def test_a_root_that_never_comes_leaves_an_abandoned_run_and_an_empty_inbox(store, recorder, intake, wait):
    send(intake, MODEL, tool(3))
    wait(intake, 61)
    wait(intake, 86_400)
    assert run_outlines(store) == [("abandoned", None, 1)]
    with recorder.store.inbox() as inbox:
        assert not inbox.traces("", "", 1)


def test_a_call_that_comes_after_its_run_has_ended_is_recorded_outside_it(store, intake, wait):
    send(intake, ROOT, tool(3))
    assert outline(store) == [("t", "ok")]
    wait(intake, 3)
    send(intake, tool(4))
    assert [bool(call["run"]) for call in calls(store)] == [True, False]
    assert len(run_records(store)) == 1


def test_a_run_that_has_only_a_chain_and_its_tools_is_ended(store, intake, wait):
    send(intake, made(1, openinference__span__kind="CHAIN"), tool(3))
    assert run_outlines(store) == []
    wait(intake, 3)
    assert run_outlines(store) == [("ok", None, 1)]


def test_spans_keep_their_content_when_a_failed_write_is_repeated(store, intake, monkeypatch):
    document = joined([ROOT, tool(3, gen_ai__tool__call__arguments='{"cents": 5}')])
    arrived = intake.parse(Sender("billing"), decode_json(json.dumps(document)).spans)
    disk = Disk(monkeypatch)
    disk.full = True
    with pytest.raises((OSError, LedgerWriteError)):
        intake.receive(arrived)
    disk.full = False
    intake.receive(arrived)
    assert only_call(store)["arguments"] == {"cents": 5}


def test_what_release_0_3_1_left_in_the_inbox_is_recorded_under_the_same_ids(store, recorder, intake):
    saved = json.loads((DATA / "inbox-0.3.1.json").read_bytes())
    with recorder.store.inbox() as inbox:
        inbox.add([PendingSpans(*row[:-1], json.dumps(row[-1]).encode()) for row in saved["inbox"]])
    while intake.sweep(saved["inbox"][0][1] + 60):
        pass
    call = only_call(store)
    assert {name: call[name] for name in saved["call"]} == saved["call"]
    assert run_outlines(store) == [("ok", 10, 1)]


def test_a_lost_span_in_the_middle_does_not_split_the_run(store, intake, wait):
    send(intake, ROOT, MODEL, made(4, 3, name="execute_tool t"))
    wait(intake, 61)
    assert [(each["tokens"], each["tool_calls"]) for each in run_records(store)] == [(10, 1)]


@pytest.mark.parametrize("content", [True, False])
def test_the_inbox_is_masked(store, wait, content):
    intake = Intake(Recorder("billing", store=store, content=content))
    arguments = json.dumps({"password": "hunter22", "note": "plain words"})
    about = {"arcaeon__subject": "customer-812", "arcaeon__approver": API_KEY, "session__id": API_KEY}
    send(intake, tool(3, gen_ai__tool__call__arguments=arguments, gen_ai__tool__call__id=API_KEY, **about))
    for _ in range(2):
        kept = stored_bytes(store)
        assert b"hunter22" not in kept and API_KEY.encode() not in kept
        assert (b"plain words" in kept, b"customer-812" in kept) == (content, content)
        wait(intake, 61)
    assert len(calls(store, subject="customer-812")) == 1


def test_a_key_overrules_the_spans(store, recorder):
    send(Intake(recorder), ROOT, tool(3, arcaeon__namespace="other", arcaeon__principal="root"))
    call = only_call(store)
    assert call["namespace"] == "billing"
    assert call["authority"]["principal"] == "agent://7"


def test_a_full_inbox_refuses_only_what_would_add_to_it(store, intake, monkeypatch):
    monkeypatch.setattr(intake_module, "MAX_WAITING_BYTES", 10)
    send(intake, tool(3))
    with pytest.raises(InboxFull):
        send(intake, tool(4))
    send(intake, ROOT)
    assert len(calls(store)) == 1


@pytest.mark.parametrize("rows_kept", [1, 2, 3, 4, 5])
def test_a_write_that_a_crash_cut_short_is_completed(store, rows_kept):
    name = "pydantic_ai.json"
    cli("import", SPANS / name, "--namespace", "billing")
    lines = ledger_of(store).read_bytes().splitlines(keepends=True)
    ledger_of(store).write_bytes(b"".join(lines[:rows_kept]) + lines[rows_kept][:50])
    ledger_of(store).with_suffix(".checkpoints").write_bytes(b"")
    cli("import", SPANS / name, "--namespace", "billing")
    assert_as_expected(store, name)
    assert verdict(store)


@pytest.mark.parametrize(
    "damage", [shutil.rmtree, lambda cache: (cache / "receipts.sqlite").write_bytes(b"x" * 9999)]
)
def test_nothing_is_doubled_when_the_cache_is_lost(store, damage):
    cli("import", SPANS / "strands.json", "--namespace", "billing")
    damage(store / "cache")
    assert "0 new calls" in cli("import", SPANS / "strands.json", "--namespace", "billing").stdout
    assert_as_expected(store, "strands.json")


def test_import_names_a_bad_line_and_keeps_the_rest(store, tmp_path):
    cut = json.dumps(made(3, name="execute_tool b", gen_ai__tool__call__result="half \ud83d"))
    whole = json.dumps(made(1, name="execute_tool a"))
    path = tmp_path / "a.jsonl"
    path.write_text(f'\ufeff{whole}\r\n\r\n{{"cut\r\n{cut}')
    done = cli("import", path)
    assert done.returncode == 1
    assert "line 3: this is not OTLP/JSON" in done.stderr
    assert outline(store) == [("a", "ok"), ("b", "ok")]


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "empty"), ("{}".encode("utf-16"), "not UTF-8"), (b'{"name": "x"}', "resourceSpans")],
)
def test_import_names_why_a_file_is_unfit(tmp_path, data, cause):
    path = tmp_path / "a.json"
    path.write_bytes(data)
    done = cli("import", path)
    assert cause in done.stderr
    assert done.returncode == 1


def test_a_finished_trace_is_remembered_for_a_quarter_of_an_hour(store, recorder, intake, wait):
    def kept():
        with recorder.store.inbox() as inbox:
            return len(inbox.traces("", "", 10))

    send(intake, ROOT, MODEL, tool(3))
    wait(intake, 890)
    assert kept() == 1
    wait(intake, 11)
    assert (kept(), len(calls(store)), len(run_records(store))) == (0, 1, 1)


@pytest.mark.parametrize("apart_ms", [5, 5000])
@pytest.mark.parametrize("way", ["together", "in turn", "much later", "with no roots"])
def test_a_program_that_repeats_its_ids_has_each_run_recorded_once(store, recorder, wait, way, apart_ms):
    def execution(number):
        documents = copy.deepcopy([tool(3, gen_ai__tool__call__result=f"result {number}"), MODEL, ROOT])
        for document, (start, end) in zip(documents, [(2, 3), (1, 2), (0, 4)], strict=True):
            span = document["resourceSpans"][0]["scopeSpans"][0]["spans"][0]
            for key, ms in (("startTimeUnixNano", start), ("endTimeUnixNano", end)):
                span[key] = str(1_790_000_000 * 10**9 + (number * apart_ms + ms) * 10**6)
        return documents[:1] if way == "with no roots" else documents

    intake = Intake(recorder)
    for _ in range(2):
        if way == "together":
            send(intake, *execution(2), *execution(0), *execution(1))
        else:
            for number in range(3):
                send(intake, *execution(number))
                wait(intake, 1000 if way == "much later" else 0)
        wait(intake, 61)
        assert sorted(call["result"] for call in calls(store)) == ["result 0", "result 1", "result 2"]
        if way != "with no roots":
            assert [(each["tokens"], each["tool_calls"]) for each in run_records(store)] == [(10, 1)] * 3
