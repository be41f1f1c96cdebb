import json
import shutil
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
from helpers import calls, cli, content_of, ledger_of, reports, rows, stored_bytes, verdict
from traces import Receiver, joined, made

from arcaeon_instrument import Ledger, Recorder, SealExporter, context, record_tool
from arcaeon_instrument._internal.ledger.chain import VerifyResult
from arcaeon_instrument._internal.reading import unfinished_erasures
from arcaeon_instrument._internal.retention.erase import Selection, carry_out, finish_erasures, plans_for
from arcaeon_instrument._internal.search.finder import searching
from arcaeon_instrument._internal.store.folder import index
from arcaeon_instrument._internal.store.folder.content import DayFiles
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.verify.results import LedgerReport

MARKER, SUBJECT = "MARKER-of-x", 'kunde "ü"'


def note(store, subject, text, namespace="billing"):
    with Recorder(namespace, store=store) as recorder, context(subject=subject):
        record_tool(lambda text: text, recorder=recorder, name="note")(text)


@pytest.fixture
def filled(store):
    for subject, text, namespace in (
        (SUBJECT, MARKER, "billing"),
        ("y", "kept", "billing"),
        (SUBJECT, MARKER, "other"),
    ):
        note(store, subject, text, namespace)


def erase(*options):
    done = cli("erase", *options, "--all-namespaces", "--reason", f"asked by {SUBJECT}", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def states(store):
    return {report.name: dict(+report.findings.content) for report in reports(store)}


def test_a_subject_is_in_no_byte_and_every_proof_holds(store, filled, tmp_path):
    first = calls(store)[0]["call"]
    cli("prove", "--call", first, "--out", "before.json")
    (tmp_path / "trust").write_text(cli("key").stdout)
    whole = content_of(store).read_bytes().splitlines()[0]
    # Crashes leave envelopes that have no row, that are cut short, or that begin with zeros.
    with content_of(store).open("ab") as file:
        file.write(
            whole.replace(first.encode(), b"f" * 32) + b"\n" + whole[:-2] + b"\n" + bytes(99) + whole[-40:]
        )
    before = stored_bytes(store)
    assert (
        erase("--subject", SUBJECT, "--dry-run")["namespaces"] == ["billing", "other"]
        and stored_bytes(store) == before
    )
    erase("--subject", SUBJECT)
    assert MARKER.encode() not in stored_bytes(store) and b"kunde" not in stored_bytes(store)
    assert [(call["result"], call["content"]) for call in calls(store)] == [
        (None, "erased"),
        ("kept", "intact"),
        (None, "erased"),
    ]
    assert verdict(store, strict=True, require=["complete"]) and states(store)["other"] == {
        "erased": 2,
        "intact": 1,
    }
    cli("prove", "--call", first, "--out", "after.json")
    assert [
        cli("verify-proof", f"{each}.json", "--trust", "trust").returncode for each in ("before", "after")
    ] == [0, 0]
    assert erase("--subject", SUBJECT)["envelopes"] == 0


def test_one_call_and_after_a_rotation(store, filled):
    cli("rotate", "billing")
    assert erase("--call", calls(store)[1]["call"][:8])["calls"] == 1
    assert [call["content"] for call in calls(store)] == ["intact", "erased", "intact"] and verdict(store)


@pytest.mark.parametrize(("filler", "state", "ok"), [(b" ", "missing", None), (b"x", "altered", False)])
def test_content_that_went_without_an_erased_row_is_not_called_erased(store, filled, filler, state, ok):
    erase("--subject", SUBJECT)
    line = content_of(store).read_bytes().splitlines()[2]
    content_of(store).write_bytes(content_of(store).read_bytes().replace(line, filler * len(line)))
    assert (states(store)["billing"], verdict(store).ok) == ({"erased": 2, state: 1, "intact": 2}, ok)


def test_old_days(store, monkeypatch):
    now = time.time_ns()
    for age, text in ((200, MARKER), (179, "kept"), (0, "kept")):
        monkeypatch.setattr(time, "time_ns", lambda age=age: now - age * 86_400 * 10**9)
        note(store, "x", text)
    monkeypatch.undo()
    assert len(erase("--older-than", "180d", "--store", store)["days"]) == 1
    assert MARKER.encode() not in stored_bytes(store) and verdict(store, strict=True)
    assert "not an age" in cli("erase", "--older-than", "6m", "--dry-run").stderr


def test_an_erasure_that_was_interrupted_is_finished_by_the_exporter(store, filled, monkeypatch):
    def half(namespace, places, days):
        real(namespace, [places[0]._replace(length=60)], days)
        raise KeyboardInterrupt

    real = (opened := open_store(store)).erase
    monkeypatch.setattr(opened, "erase", half)
    with pytest.raises(KeyboardInterrupt):
        carry_out(opened, plans_for(opened, Selection([SUBJECT])))
    assert (
        verdict(store).ok is None and "erasure_unfinished" in cli("verify", "--json", ledger_of(store)).stdout
    )
    SealExporter(Recorder("billing", store=store)).shutdown()
    assert MARKER.encode() not in stored_bytes(store) and verdict(store)


@pytest.mark.parametrize("has_content_key", [True, False])
def test_a_saved_plan_does_not_show_its_reason(store, has_content_key, monkeypatch):
    note(store, SUBJECT, MARKER)
    opened, key = open_store(store), store / "private" / "content.key"
    (plan,) = plans_for(opened, Selection([SUBJECT]))
    plan.reason = b'{"reason":"a private matter"}'
    with mock.patch.object(opened, "writer", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        carry_out(opened, [plan])
    ((_, saved),) = unfinished_erasures(opened)
    assert b"private matter" not in saved.reason
    key.rename(key if has_content_key else "content.key")
    finish_erasures(opened)
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", str(key if has_content_key else "content.key"))
    assert (b"a private matter" if has_content_key else b"was interrupted") in stored_bytes(store)
    assert MARKER.encode() not in stored_bytes(store) and verdict(store)


@pytest.mark.parametrize("option", ["--subject", "--call"])
@pytest.mark.parametrize("finished_for", ["x", "y"])
def test_a_keyless_erase_gives_its_reason_only_to_what_it_asks_for(store, option, finished_for):
    for subject in "xy":
        note(store, subject, MARKER)
    ids = {call["subject"]: call[option[2:]] for call in calls(store)}
    opened, key = open_store(store), store / "private" / "content.key"
    (plan,) = plans_for(opened, Selection(**{f"{option[2:]}s": [ids["x"]]}))
    plan.by = "first"
    with mock.patch.object(opened, "writer", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        carry_out(opened, [plan])
    key.rename("content.key")
    done = cli("erase", option, ids[finished_for], "--reason", "once more", "--by", "second")
    assert done.returncode == 0 and "It is finished now" in done.stderr
    Path("content.key").rename(key)
    with searching(open_store(store)) as search:
        erased = [
            (each.row["by"], each.envelope.data["reason"][:9]) for each in search.rows_with_op("erased")
        ]
    assert erased == [("first", "unknown: ")] * (finished_for == "y") + [("second", "once more")]
    assert calls(store)[0]["content"] == "erased" and verdict(store)


def test_the_table_shortens_the_pseudonym_of_an_erased_subject(store):
    for subject in "xy":
        note(store, subject, MARKER)
    erase("--subject", "x")
    headings, erased, kept = cli("log").stdout.splitlines()
    assert headings.index("Tool") == erased.index("note") == kept.index("note")
    assert erased.split()[3] == calls(store)[0]["subject"][:12]


def test_beside_a_live_writer_and_a_verifier(store, recorder):
    tool, stop, verdicts = (
        record_tool(lambda text: text, recorder=recorder, name="note"),
        threading.Event(),
        [],
    )

    def write():
        while not stop.wait(0.001):
            for subject, text in (("x", MARKER), ("y", "kept")):
                with context(subject=subject):
                    tool(text)

    def check():
        while not stop.is_set():
            verdicts.append(verdict(store))

    tool("first")
    threads = [threading.Thread(target=work) for work in (write, check)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(4):
            erase("--subject", "x")
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    erase("--subject", "x")
    assert {each.verified_scope for each in verdicts if each.ok is not False} <= {
        "full",
        "bounded_erasure_unfinished",
    }
    assert False not in [each.ok for each in verdicts] and MARKER.encode() not in stored_bytes(store)
    assert {call["result"] for call in calls(store, subject="y")} == {"kept"}


def test_a_search_looks_for_erasures_once_and_not_for_each_page(store, monkeypatch):
    for subject in "xxyx":
        note(store, subject, MARKER)
    opened = open_store(store)
    carry_out(opened, plans_for(opened, Selection(["x"])))
    monkeypatch.setattr(index, "_PAGE", 1)
    with mock.patch.object(
        DayFiles, "new_erasures", autospec=True, side_effect=DayFiles.new_erasures
    ) as looks:
        assert [call["content"] for call in calls(store)] == ["erased", "erased", "intact", "erased"]
    assert looks.call_count == 1


def test_two_unfinished_erasures_are_one_bound():
    report = LedgerReport("billing", VerifyResult(ok=True))
    for _ in range(2):
        report.leave_unchecked("erasure_unfinished", strict=False)
    assert report.verdict.verified_scope == "bounded_erasure_unfinished"


def test_the_inbox_of_a_running_receiver(store):
    def span(span_id, trace, subject, result):
        return made(
            span_id,
            1,
            trace=trace,
            name="execute_tool t",
            arcaeon__subject=subject,
            gen_ai__tool__call__result=result,
        )

    with Receiver(store) as receiver:
        receiver.post(
            joined([span(2, 1, SUBJECT, MARKER), span(3, 1, "y", "kept"), span(2, 2, SUBJECT, MARKER)])
        )
        receiver.post(made(1, trace=2))
        erase("--subject", SUBJECT)
        assert MARKER.encode() not in stored_bytes(store) and b"kunde" not in stored_bytes(store)
        receiver.post(made(1, trace=1))
    assert [call["result"] for call in calls(store, subject="y")] == ["kept"]
    assert [call["result"] for call in calls(store, subject=SUBJECT)] == [None, None]


def test_with_a_trusted_key_only_a_signed_erasure_passes(store):
    with Recorder("billing", store=store) as recorder, context(subject="customer-812"):
        record_tool(lambda: "a result", recorder=recorder)()
    Path("key.txt").write_text(cli("key").stdout)
    forged = shutil.copytree(store, "forged")
    bound = next(row["artefact"] for row in rows(store) if row["op"] == "tool.start")
    with content_of(forged).open("r+b") as file:
        file.write(b" " * bound["source_meta"]["content_length"])
    Ledger(ledger_of(forged)).append({"op": "erased", "digests": [bound["digest"]]})
    checked = cli("verify", forged, "--trust", "key.txt")
    assert checked.returncode == 3 and "not signed by the trusted key" in checked.stdout
    assert cli("erase", "--subject", "customer-812", "--reason", "asked").returncode == 0
    assert cli("verify", "--trust", "key.txt", "--strict").returncode == 0
