"""A folder store under concurrent writers, crashes and damage."""

import os
import shutil
import stat
import time

import pytest
from arcaeon.record.ledger import verify_file as their_verify
from helpers import (
    calls,
    content_of,
    envelopes,
    ledger_of,
    record,
    reports,
    rows,
    run_python,
    start_python,
    verdict,
)

from arcaeon_instrument import Ledger, Recorder, RecordingError, bind_artefact, context, record_tool


def test_a_store_is_made_by_its_first_row_and_keeps_content_private(store):
    Recorder("billing", store=store)
    assert not store.exists()
    record(store)
    assert stat.S_IMODE((store / "private").stat().st_mode) == 0o700
    assert stat.S_IMODE(content_of(store).stat().st_mode) == 0o600
    assert (store / "private" / ".gitignore").read_text() == "*\n"
    assert [row["op"] for row in rows(store)] == ["ledger.open", "tool.start", "tool.end", "key"]
    assert their_verify(ledger_of(store), strict=True).ok is True


@pytest.mark.parametrize("namespace", ["", "../up", "a/b", ".hidden", "a@2", "x" * 65, "é", "a\n", None])
def test_bad_namespaces_are_refused(store, namespace):
    with pytest.raises(ValueError, match="not a namespace"):
        Recorder(namespace, store=store)


def test_namespaces_that_differ_only_in_case_are_refused(store):
    record(store)
    with pytest.raises(ValueError, match="only in case"):
        Recorder("Billing", store=store)


def test_another_kind_of_url_is_refused_without_showing_its_password():
    with pytest.raises(ValueError, match="mysql://") as refusal:
        Recorder("billing", store="mysql://me:hunter2@db/audit")
    assert "hunter2" not in str(refusal.value)


def test_another_subject_key_is_refused(store, monkeypatch):
    record(store)
    monkeypatch.setenv("ARCAEON_SUBJECT_KEY", "k" * 32)
    with pytest.raises(RecordingError, match="another subject key"):
        record(store)
    monkeypatch.setenv("ARCAEON_SUBJECT_KEY", (store / "private" / "subject.key").read_text())
    record(store)
    assert len(calls(store)) == 2


def test_processes_and_forks_make_one_chain(store):
    code = """
        import multiprocessing, sys
        from concurrent.futures import ThreadPoolExecutor
        from arcaeon_instrument import Ledger, Recorder, record_tool

        tool = record_tool(lambda n: n, recorder=Recorder("billing", store=sys.argv[1]), name="count")
        work = lambda: [tool(n) for n in range(25)]
        with ThreadPoolExecutor(2) as pool:
            busy = [pool.submit(work) for _ in range(2)]
            children = [multiprocessing.get_context("fork").Process(target=work) for _ in range(2)]
            [child.start() for child in children]
            [child.join() for child in children]
            [future.result() for future in busy]
    """
    writers = [start_python(code, store) for _ in range(3)]
    while any(writer.poll() is None for writer in writers):
        assert not ledger_of(store).exists() or verdict(store).ok is True
    assert [writer.communicate()[1] for writer in writers] == [""] * 3
    assert verdict(store) and [call["status"] for call in calls(store)] == ["ok"] * 300


def test_many_namespaces_need_few_descriptors(store):
    code = """
        import resource, sys
        from arcaeon_instrument import Ledger, Recorder, context, record_tool

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        tool = record_tool(lambda: 1, recorder=Recorder("billing", store=sys.argv[1], durability="os"))
        for tenant in range(150):
            with context(namespace=f"tenant-{tenant}"):
                tool()
    """
    run_python(code, store)
    assert verdict(store) and len(calls(store)) == 150


def test_a_torn_row_and_a_torn_envelope_are_no_break(store):
    record(store)
    for path in (ledger_of(store), content_of(store)):
        with path.open("ab") as file:
            file.write(b'{"half": "a ro')
    assert verdict(store).ok is None
    record(store)
    assert verdict(store, strict=True) and len(calls(store)) == 2
    assert [path.read_bytes() for path in (store / "private" / "torn").iterdir()] == [b'{"half": "a ro']


@pytest.mark.parametrize("zeros", [False, True])
def test_content_that_a_power_cut_took_is_named_once(store, zeros):
    record(store)
    run_python(
        "import os, arcaeon_instrument as a; a.instrument('billing'); a.record_tool(id)(1); os._exit(0)"
    )
    last = rows(store)[-1]["artefact"]["digest"]
    content_of(store).write_bytes(content_of(store).read_bytes()[:-20] + b"\0" * 20 * zeros)
    assert verdict(store).verified_scope == "bounded_content_missing"
    record(store)
    record(store)
    (report,) = reports(store)
    assert report.verdict.ok is True and report.findings.content["lost"] == 1
    assert [row["lost"] for row in rows(store) if row["op"] == "recovered"] == [[last]]
    assert verdict(store, strict=True).ok is False


def test_no_crash_excuses_the_loss_of_signed_content(store):
    record(store, 3)
    digests = [row["artefact"]["digest"] for row in rows(store) if "artefact" in row]
    content_of(store).write_bytes(b"")
    record(store)
    Ledger(ledger_of(store)).append({"op": "recovered", "reason": "content_lost", "lost": digests})
    assert verdict(store).verified_scope == "bounded_content_missing"


def test_deleted_content_is_missing_and_never_taken_for_altered_or_lost(store):
    record(store, 2)
    content_of(store).unlink()
    record(store)
    record(store)
    (report,) = reports(store)
    assert report.verdict.ok is None and +report.findings.content == {"missing": 4, "intact": 4}


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    "damage",
    [
        os.unlink,
        lambda path: path.rename("moved"),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_text(path.read_text(), "utf-16"),
    ],
)
def test_a_lost_ledger_stays_reported_while_the_agent_goes_on(store, damage, live):
    with Recorder("billing", store=store) as recorder:
        tool = record_tool(lambda: 1, recorder=recorder)
        tool()
        if not live:
            recorder.close()
        damage(ledger_of(store))
        tool()
    old, new = reports(store)
    assert (old.verdict.ok, new.name, new.verdict.ok, new.findings.calls) == (False, "billing@2", True, 1)


def test_an_edited_row_never_stops_the_agent(store):
    record(store)
    ledger_of(store).write_bytes(ledger_of(store).read_bytes().replace(b'"ok"', b'"error"'))
    record(store)
    old, new = reports(store)
    assert (old.verdict.first_break, new.verdict.ok, new.findings.calls) == (
        "line 3: chain mismatch",
        True,
        1,
    )


def test_a_store_deleted_under_a_writer_is_made_again(store, recorder):
    tool = record_tool(lambda: 1, recorder=recorder)
    tool()
    shutil.rmtree(store)
    tool()
    assert verdict(store) and len(calls(store)) == 1


def test_a_clone_without_its_private_part_goes_on_in_a_new_generation(store):
    record(store)
    shutil.rmtree(store / "private")
    assert verdict(store)
    record(store)
    old, new = reports(store)
    assert (+old.findings.content, new.verdict.ok) == ({"missing": 2}, True)


def test_content_follows_the_day_also_when_the_clock_jumps_back(store, recorder, monkeypatch):
    tool = record_tool(lambda: 1, recorder=recorder)
    for day in (20_000, 20_001, 20_000):
        monkeypatch.setattr(time, "time_ns", lambda day=day: day * 86_400 * 10**9)
        with context(subject="c-1"):
            tool()
    assert len(list(content_of(store).parent.iterdir())) == 2
    assert verdict(store, strict=True) and len(calls(store, subject="c-1", on="2024-10-04")) == 2


def test_a_row_binds_its_envelope_as_an_arcaeon_artefact(store):
    record(store)
    bound = rows(store)[1]["artefact"]
    envelope = envelopes(store)[0]
    line = content_of(store).read_bytes().split(b"\n")[0]
    where = {"kind": "envelope", "day": bound["bound_at"][:10], "offset": 0, "content_length": len(line)}
    assert bound == {**bind_artefact(envelope), "bound_at": rows(store)[1]["ts"], "source_meta": where}
