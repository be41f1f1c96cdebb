"""What every store has to do, through the interfaces that users have."""

import asyncio
import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from copy import copy
from pathlib import Path
from types import SimpleNamespace

import pytest
from days import earlier, record_runs
from helpers import PROJECT, calls, cli, command, outline, record, reports, start_python, verdict
from traces import Receiver, assert_as_expected, single_spans

from arcaeon_instrument import (
    ArcaeonError,
    Recorder,
    context,
    find_runs,
    instrument,
    record_tool,
    uninstrument,
)
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.store.protocol import StoreReader
from arcaeon_instrument._internal.verify.store import Verifier

BILLING = LedgerName("billing")


@pytest.fixture(
    params=["folder", *(pytest.param(each, marks=pytest.mark.extended) for each in ("database", "pooler"))]
)
def store(request, tmp_path, keys, monkeypatch):
    with ExitStack() as stack:
        location = str(tmp_path / "store") if request.param == "folder" else request.getfixturevalue("url")
        if request.param == "pooler":
            location = stack.enter_context(request.getfixturevalue("server").pooled(location))
        monkeypatch.setenv("ARCAEON_STORE", location)
        yield location


def ran(*arguments, code=0, **options):
    done = cli(*arguments, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def test_an_empty_store_is_no_verified_one(store):
    assert "no ledgers" in cli("verify").stderr and open_store(store).newest("billing") is None


def test_a_call_is_found_and_erased_by_any_of_its_subjects(store):
    with Recorder("billing", store=store) as recorder:
        for tool, subjects in (("split", ["a", "b", "c"]), ("pay", ["b"]), ("move", ["c", "a"])):
            with context(subject=subjects):
                record_tool(lambda: 1, recorder=recorder, name=tool)()

    def tools(**wanted):
        return [call["tool"] for call in calls(store, **wanted)]

    assert tools(subject="c") == ["split", "move"]
    assert tools(subject=["b", "a"], status=["ok", "unfinished"]) == ["split", "pay", "move"]
    assert tools(subject="a", tool="m*", since="1h", namespace="bill*") == ["move"]
    ran("erase", "--subject", "c", "--reason", "asked")
    assert [call["content"] for call in calls(store)] == ["erased", "intact", "erased"]
    assert verdict(store)


def test_workers_list_and_verify_what_one_process_does(store, monkeypatch):
    record(store, 1200)
    monkeypatch.setattr("arcaeon_instrument._internal.cli.search._PAGES_BEFORE_WORKERS", 0)
    monkeypatch.setattr("arcaeon_instrument._internal.cli.search.usable_cores", lambda: 2)
    monkeypatch.setattr("arcaeon_instrument._internal.verify.ledger._SMALLEST_FOR_WORKERS", 0)
    listed = command("log", "--full", output=True).splitlines()
    assert list(map(json.loads, listed)) == calls(store) and len(listed) == 1200
    alone, shared = (Verifier(workers=each).store(open_store(store)) for each in (1, 2))
    assert [each.as_json() for each in shared] == [each.as_json() for each in alone]


def test_any_stretch_of_a_ledger_reads_the_same(store):
    record(store, 900)
    with open_store(store).snapshot(BILLING) as snapshot:
        record(store)
        whole = b"".join(snapshot.chunks())
        rng = random.Random(1)
        assert len(whole) == snapshot.size > 1 << 20
        assert [line for line in snapshot.lines_backward() if line] == whole.splitlines()[::-1]
        for start, end in [sorted(rng.choices(range(len(whole) + 9), k=2)) for _ in range(20)] + [
            (5, 5),
            (5, 6),
        ]:
            assert b"".join(snapshot.chunks(start, end)) == whole[start:end]


def test_the_newest_sizes_are_those_of_the_ledgers_in_use(store):
    opened = open_store(store)
    assert opened.newest_sizes(["billing"]) == {}
    for namespace in ("billing", "support", "other"):
        record(store, namespace=namespace)
    ran("rotate", "billing")
    sizes = opened.newest_sizes(["billing", "support", "absent"])
    assert sorted(map(str, sizes)) == ["billing@2", "support"]
    for name, size in sizes.items():
        with opened.snapshot(name) as snapshot:
            assert snapshot.size == size


def test_any_collection_of_key_values_can_be_used_and_is_copied(store):
    record(store)
    opened = open_store(store)
    for collection in ("pauses", "my_adapter", "another"):
        values = opened.key_values(collection)
        assert values.names() == [] and values.read("a") is None
        for name, data in (("a", b"old"), ("b", b"\0"), ("a", collection.encode())):
            values.write(name, data)
        values.remove("b")
    ran("export", "--out", "copy")
    for place in (store, "copy"):
        for collection in ("pauses", "my_adapter", "another"):
            values = open_store(place).key_values(collection)
            assert values.names() == ["a"] and values.read("a") == collection.encode()
    for collection in ("", "../up", "a'b", "Capital", "owners"):
        with pytest.raises(ValueError, match="cannot name a collection"):
            opened.key_values(collection)


def test_the_verifier_needs_only_the_read_only_role(store):
    record_runs(store, days_ago=2)
    ran("seal")
    ran("rotate", "billing")
    opened = open_store(store)
    members = [name for name in vars(StoreReader) if not name.startswith("_")]
    reader = SimpleNamespace(**{name: getattr(opened, name) for name in members})
    verdicts = [report.verdict.ok for report in Verifier(strict=True).store(reader)]
    assert verdicts == [True] * 3


def test_a_slow_clock_does_not_write_where_an_erased_day_was(store):
    with earlier(40):
        record(store)
    record(store, 510)  # A folder's writer looks for the day's end only in the last thousand rows.
    ran("erase", "--older-than", "30d", "--reason", "retention")
    ran("export", "--out", "before")
    for place in (store, "before"):
        with earlier(40):
            record(place)
    ran("export", "--out", "after")
    for place in (store, "before", "after"):
        (report,) = reports(place)
        assert report.verdict.ok is True
        assert +report.findings.content == {"erased": 2, "intact": 1023}


def test_threads_tasks_forks_and_processes_make_one_chain(store):
    code = "from arcaeon_instrument import *; t = record_tool(abs, recorder=Recorder('billing'))"
    others = [start_python(f"{code}; [t(n) for n in range(100)]") for _ in range(2)]

    async def wait(number):
        return number

    async def tasks():
        await asyncio.gather(*map(record_tool(wait, recorder=recorder), range(100)))

    with Recorder("billing") as recorder, ThreadPoolExecutor(8) as pool:
        tool = record_tool(abs, recorder=recorder)
        list(pool.map(tool, range(100)))
        asyncio.run(tasks())
        child = os.fork()
        if not child:
            os._exit(tool(0))
        assert os.waitpid(child, 0)[1] == 0 and [each.communicate()[1] for each in others] == ["", ""]
    assert len(calls(store, status="ok")) == 401 and verdict(store, require=["complete"])


def test_names_and_keys_that_do_not_fit_are_refused(store, monkeypatch):
    record(store)
    with pytest.raises(ArcaeonError, match="only in case"):
        record(store, namespace="Billing")
    monkeypatch.setenv("ARCAEON_SUBJECT_KEY", "c" * 64)
    with pytest.raises(ArcaeonError, match="another subject key"):
        record(store)


def test_odd_text_is_kept(store):
    with Recorder("billing") as recorder, context(subject="ü\0'%s"):
        record_tool(lambda text: text, recorder=recorder, name="a\0\\u0000'%")("\0\n\\")
    assert [call["result"] for call in calls(store, subject="ü\0'%s", tool="a\0\\u0000'%")] == ["\0\n\\"]


def test_policy_decisions_search_packs_and_erasure(store):
    subprocess.run([sys.executable, PROJECT / "examples/spending_limit.py"], check=True, capture_output=True)
    assert "edited by duty-manager" in ran(
        "log", "--subject", "customer-812", "--on", "today", "--status", "ok"
    )
    assert "1 allowed" in ran("verify", "--replay") and "└─ credit" in ran(
        "show", next(find_runs(store))["run"]
    )
    Path("keys").write_text(ran("key"))
    ran("pack", "--subject", "customer-7", "--complete", "--out", "p.zip")
    ran("verify-proof", "p.zip", "--complete", "--trust", "keys")
    ran("erase", "--subject", "customer-7", "--reason", "asked")
    assert not any(
        b"9999" in each.line.partition(b'"data"')[2] for each in open_store(store).stored_lines("billing")
    )
    assert [call["content"] for call in calls(store)].count("erased") == 2 and verdict(store, strict=True)


def test_runs_seals_proofs_retention_and_generations(store):
    (run,) = record_runs(store, days_ago=3)
    ran("run", "job", "--", sys.executable, "-c", "import arcaeon_instrument as a; a.record_tool(abs)(1)")
    assert [each["tool_calls"] for each in find_runs(store)] == [1, 1]
    ran("seal")
    ran("prove", run, "--verify")
    assert len(json.loads(ran("erase", "--older-than", "2d", "--reason", "age", "--json"))["days"]) == 1
    with Recorder("billing") as recorder:
        tool = record_tool(abs, recorder=recorder)
        tool(1)
        ran("rotate", "billing")
        tool(2)
    assert "billing@2" in ran("verify") and "chain" in ran("head", "--json")
    ran("retire", "billing", "--through", 1)
    assert "retired" in ran("verify", code=3) and [
        call["result"] for call in calls(store, namespace="billing")
    ] == [2]


def test_the_exporters_and_a_witness(store, witness, namespace):
    instrument(namespace, witness=witness.url)
    record_tool(abs)(1)
    uninstrument()
    assert "asked just now" in ran(
        "verify", "--witness", witness.url, "--namespace", namespace, "--require", "witnessed"
    )


def test_a_hook(store):
    for name in ("PreToolUse", "PostToolUse"):
        ran(
            "hook",
            stdin=json.dumps({"hook_event_name": name, "tool_name": "Read", "tool_use_id": "1"}).encode(),
        )
    assert outline(store) == [("Read", "ok")]


def test_two_receivers_share_a_trace_that_is_sent_to_both(store):
    name = "openai_agents_over_mcp.json"
    documents = single_spans(name) * 2
    random.Random(2).shuffle(documents)
    first = Receiver(store)
    second = copy(first)
    with first, second, ThreadPoolExecutor(2) as pool:
        sent = pool.map(
            lambda at: (first, second)[at % 2].post(documents[at]).status_code, range(len(documents))
        )
        assert set(sent) == {200}
    ran("export", "--out", "copy")
    assert_as_expected("copy", name)
    assert not any(report.faults for report in reports(store))
