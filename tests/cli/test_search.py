import csv
import io
import json
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from datetime import UTC, date, datetime

import pytest
from helpers import calls, cli, ledger_of, record

from arcaeon_instrument import (
    DamagedLedgerError,
    InvalidInputError,
    Recorder,
    context,
    find_runs,
    record_tool,
)
from arcaeon_instrument._internal.search import finder
from arcaeon_instrument._internal.search.filters import Filter, _read, window
from arcaeon_instrument._internal.store.opening import open_store

FORMULA = "=cmd|' /c calc'!A1;+1\x1b[2J\nnext"


@pytest.fixture
def filled(store, monkeypatch):
    moment = [datetime(2026, 8, 25, 22, 30, tzinfo=UTC).timestamp()]
    with monkeypatch.context() as patch, Recorder("billing", store=store) as recorder:
        patch.setattr(time, "time_ns", lambda: int(moment.append(moment[-1] + 1) or moment[-1]) * 10**9)
        find = record_tool(lambda text: text, recorder=recorder, name="find")
        with recorder.run("nightly") as run, context(subject="x", principal="agent://a"):
            record_tool(lambda: find("Straße 9"), recorder=recorder, name="outer")()
            run.add_usage(tokens=12)
        moment.append(moment[-1] + 86_400)
        with context(subject="y", namespace="other"), suppress(ZeroDivisionError):
            find(FORMULA)
            record_tool(lambda: 1 / 0, recorder=recorder, name="split")()
    return run.id


@pytest.mark.parametrize(
    ("filters", "tools"),
    [
        ({"subject": "x", "on": "25 Aug 2026"}, "outer find"),
        ({"subject": "x", "on": date(2026, 8, 26)}, ""),
        ({"on": "2026-08-26", "tz": "Europe/Berlin"}, "outer find"),
        ({"since": "2026-08-26"}, "find split"),
        ({"until": "2026-08-25"}, "outer find"),
        ({"namespace": "other", "tool": "find"}, "find"),
        ({"status": "error"}, "split"),
        ({"status": "unfinished"}, ""),
        ({"principal": "agent://a"}, "outer find"),
        ({"text": "STRASSE"}, "outer find"),
        ({"text": "%"}, ""),
    ],
)
def test_filters(store, filled, filters, tools):
    assert [call["tool"] for call in calls(store, **filters)] == tools.split()


def test_runs_and_their_trees(store, filled):
    assert len(calls(store, run=filled[:8])) == 2
    assert [(run["agent"], run["tokens"], run["tool_calls"]) for run in find_runs(store, subject="x")] == [
        ("nightly", 12, 2)
    ]
    assert not list(find_runs(store, subject="y")) and "nightly  ok" in cli("runs").stdout
    assert (
        "Started (Europe/Berlin)" in (table := cli("log", "--tz", "Europe/Berlin").stdout)
        and "08-26 00:30" in table
    )
    tree = cli("show", filled[:6]).stdout
    assert "\n└─ outer (" in tree and "\n   └─ find (" in tree and "arguments: text=Straße 9" in tree
    assert json.loads(cli("show", calls(store)[3]["call"], "--json").stdout)["calls"][0]["tool"] == "split"


def test_recorded_text_is_no_formula_and_no_escape(filled):
    text = cli("log", "--csv", "--subject", "y").stdout
    assert next(csv.DictReader(io.StringIO(text)))["result"] == "'=cmd|' /c calc'!A1;'+1\\x1b[2J\\nnext"
    assert (
        "\x1b"
        not in text + cli("show", json.loads(cli("log", "--json").stdout.splitlines()[2])["call"]).stdout
    )


@pytest.mark.parametrize(
    ("typed", "start"),
    [
        *(
            (each, "2026-08-25T00:00")
            for each in ("Aug 25", "August 25th, 2026", "the 25th", "25.8.2026", "25/08/2026")
        ),
        *((each, "2026-08-25T00:00") for each in ("yesterday", "last Tuesday", "2026/8/25", "20260825")),
        *(
            (each, "2026-08-25T14:00")
            for each in ("yesterday at 2pm", "2026-08-25 14:00 UTC", "2026-08-25T16:00+02:00", "22h")
        ),
        ("Wednesday", "2026-08-26T00:00"),
        ("last Wednesday", "2026-08-19T00:00"),
        ("30 mins", "2026-08-26T11:30"),
        ("2 days ago", "2026-08-24T12:00"),
        ("9:30", "2026-08-26T09:30"),
        ("Dec 31", "2025-12-31T00:00"),
    ],
)
def test_times_as_people_type_them(typed, start):
    read = _read(typed, datetime(2026, 8, 26, 12, tzinfo=UTC))
    assert window(None, read, None, None)["since"].startswith(start)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [("01/02/2026", "day or month first"), *((each, "not a time") for each in ("Feb 30", "", "500ms"))],
)
def test_a_time_that_cannot_be_read_is_named(typed, cause):
    with pytest.raises(InvalidInputError, match=cause):
        window(typed, None, None, None)


@pytest.mark.parametrize(
    "edit", ["DELETE FROM entries WHERE tool = 'find'", "UPDATE entries SET subject = NULL", None]
)
def test_a_tampered_index_changes_no_answer(store, filled, edit):
    before = calls(store, subject="x")
    with closing(sqlite3.connect(store / "cache/index.sqlite")) as index, index:
        index.execute(edit) if edit else (store / "cache/index.sqlite").write_bytes(b"junk" * 999)
    assert calls(store, subject="x") == before != []


@pytest.mark.parametrize("indexed_first", [True, False])
def test_a_row_that_was_edited_out_of_a_search_is_noticed(store, filled, indexed_first):
    record(store, 300)
    if indexed_first:
        calls(store)
    alias = json.loads(ledger_of(store).read_bytes().splitlines()[2])["subject"].encode()
    ledger_of(store).write_bytes(ledger_of(store).read_bytes().replace(alias, b"0" * 64))
    with pytest.raises(DamagedLedgerError):
        calls(store, subject="x")


def test_a_copy_with_no_room_for_an_index(store, filled):
    shutil.rmtree(store / "cache", ignore_errors=True)
    (store / "cache").touch()
    assert len(calls(store)) == 4


def test_following_a_live_ledger(store):
    record(store)
    command = [sys.executable, "-m", "arcaeon_instrument", "log", "--json", "--follow"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as following:
        try:
            seen = [json.loads(following.stdout.readline())]
            record(store, 2, "later")
            seen += (json.loads(following.stdout.readline()) for _ in range(2))
        finally:
            following.kill()
    assert [(call["namespace"], call["result"]) for call in seen] == [
        ("billing", 0),
        ("later", 0),
        ("later", 1),
    ]


def test_following_shows_a_call_that_does_not_end(store, recorder, monkeypatch):
    monkeypatch.setattr(finder, "UNFINISHED_SECONDS", 0.05)
    record(store)
    slow = recorder.call("slow", via="test")

    def start_after_the_first_listing(_):
        if slow.id is None:
            slow.start()

    following = finder.follow_calls(open_store(store), Filter(tool=("slow",)), start_after_the_first_listing)
    assert next(following)["status"] == "unfinished"
    slow.succeed()
    assert next(following)["status"] == "ok"
