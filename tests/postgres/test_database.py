"""What only the PostgreSQL store has: roles, moving in and out, and faults of the network and the server."""

import gc
import json
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
from arcaeon.record.ledger import verify_file
from databases import PASSWORD, Server, sql
from days import record_runs
from helpers import DATA, calls, cli, eventually, ledger_of, record, reports, verdict

from arcaeon_instrument import Recorder, RecordingError, context, record_tool
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.store.queries import COLUMNS

pytestmark = pytest.mark.extended

FORGE = "INSERT INTO arcaeon.entries (namespace, generation, start, line, text, op) SELECT 'billing',"


def evidence_in(folder):
    files = [*folder.glob("ledgers/**/*"), *folder.glob("days/*"), *folder.glob("private/content/*/*")]
    return {
        path.relative_to(folder): path.read_bytes()
        for path in files
        if path.is_file() and path.suffix != ".lock"
    }


def test_a_folder_moves_in_and_out_byte_for_byte_and_goes_on(url, store, monkeypatch):
    record_runs(store, 3, days_ago=2)
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", str(store / "private" / "content.key"))
    for command in (["rotate"], ["seal"], ["erase", "--call", calls(store)[0]["call"], "--reason", "x"]):
        assert cli(*command, "--store", store).returncode == 0
    assert (
        cli("export", "--store", store, "--out", url).returncode
        == cli("export", "--out", "back").returncode
        == 0
    )
    assert evidence_in(Path("back")) == evidence_in(store) and verify_file(ledger_of("back")).ok
    for place in (url, "back"):
        record(place)
        assert verdict(place, strict=True) and len(calls(place)) == 4
    assert "already" in cli("export", "--store", store, "--out", url).stderr


def test_the_stored_sample_moves_in(url, monkeypatch):
    monkeypatch.delenv("ARCAEON_SUBJECT_KEY")
    sample = shutil.copytree(DATA / "format-1" / "agent-audit", "sample")
    assert cli("export", "--store", sample, "--out", url).returncode == 0
    assert calls(url) == calls(sample) and verdict(url) == verdict(sample)


@pytest.mark.parametrize("schema", [1, 2])
def test_a_stored_database_opens_whole_and_goes_on(url, schema, monkeypatch):
    sample = DATA / f"postgres-{schema}"
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", str(DATA / "postgres-2" / "content-key.txt"))
    sql(url, (sample / "dump.sql").read_text("utf-8"))
    then = [json.loads(line) for line in (sample / "calls.jsonl").read_text("utf-8").splitlines()]
    assert all(now.items() >= call.items() for now, call in zip(calls(url), then, strict=True))
    record(url)
    assert cli("seal").returncode == 0 and cli("export", "--out", "copy").returncode == 0
    for store in (url, "copy"):
        assert cli("verify", "--store", store, "--trust", sample / "policy.txt").returncode == 0


def test_the_sample_of_the_newest_schema_has_todays_functions(url, server):
    """A function that changes after a release needs a migration, and so a new schema with a new sample."""

    def functions(database):
        found = sql(
            database, "SELECT proname, prosrc FROM pg_proc WHERE pronamespace = 'arcaeon'::regnamespace"
        )
        return {name: source.split() for name, source in found}  # The dump has no blank lines.

    stored = server.new_database()
    sql(stored, (DATA / "postgres-2" / "dump.sql").read_text("utf-8"))
    record(url)
    assert functions(stored) == functions(url) != {}


@pytest.mark.parametrize(
    ("edit", "ok"),
    [
        (
            "UPDATE arcaeon.entries SET text = overlay(text PLACING '1' FROM 29) WHERE line = 2",
            False,
        ),
        ("DELETE FROM arcaeon.entries WHERE line = 3", False),
        ("DELETE FROM arcaeon.entries WHERE line > 5", False),
        ("DELETE FROM arcaeon.entries", False),
        ("UPDATE arcaeon.content SET text = overlay(text PLACING 'x' FROM 12) WHERE start = 0", False),
        ("DELETE FROM arcaeon.content WHERE start = 0", None),
        ("DELETE FROM arcaeon.checkpoints", None),
        (f"{FORGE} 1, -100000, 0, '{{\"op\":\"erased\"}}', 'erased'", False),
        (f"{FORGE} 1, max(start + length(text) + 1) - 6, 0, '{{}}', 'erased' FROM arcaeon.entries", False),
    ],
)
def test_an_administrators_edit_is_caught_and_does_not_stop_the_agent(url, edit, ok):
    record(url, 3)
    sql(url, edit)
    assert verdict(url).ok is ok
    record(url)
    assert verdict(url).ok is ok


@pytest.mark.parametrize("generation", [0, 7])
def test_an_erasure_outside_the_ledgers_excuses_nothing(url, generation):
    record(url)
    sql(url, "UPDATE arcaeon.content SET text = convert_to(repeat(' ', length(text)), 'UTF8')")
    erased = json.dumps({"op": "erased", "days": sql(url, "SELECT day FROM arcaeon.content")[0]})
    sql(url, f"{FORGE} {generation}, 0, 1, '{erased}', 'erased'")
    assert verdict(url).ok is None


def test_a_quoted_url_is_a_url_and_a_prefixed_one_is_refused(url, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    record(f'"{url}"')
    assert len(calls(url)) == 1 and not list(tmp_path.glob("*postgres*"))
    for odd in (f"jdbc:{url}", f"ARCAEON_STORE={url}", f'"{url}'):
        result = cli("verify", "--store", odd)
        assert "starts with postgresql://" in result.stderr and PASSWORD not in result.stderr


def test_a_stricter_default_isolation_refuses_no_call(url):
    record(url)
    name = url.rpartition("/")[2]
    sql(url, f"ALTER DATABASE {name} SET default_transaction_isolation = 'serializable'")
    with Recorder("billing") as recorder, psycopg.connect(url) as other, ThreadPoolExecutor() as pool:
        tool = record_tool(abs, recorder=recorder)
        tool(1)
        other.execute("SELECT arcaeon.lock('ledger billing')")
        waiting = "SELECT 1 FROM pg_locks WHERE NOT granted"
        first = pool.submit(record, url)
        second = pool.submit(lambda: [tool(n) for n in range(20)])
        eventually(lambda: len(sql(url, waiting)) >= 2)
        other.commit()
        first.result()
        second.result()
    assert len(calls(url, status="ok")) == 23 and verdict(url)


def test_a_database_holds_any_text_or_is_refused(server, keys):
    for encoding in ("SQL_ASCII", "LATIN1"):
        sql(server.url(), f"CREATE DATABASE {encoding} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    url = server.url("sql_ascii")
    with Recorder("billing", store=url, principal="agent://中") as recorder:
        record_tool(abs, recorder=recorder)(1)
    assert len(calls(url, principal="agent://中")) == 1 and verdict(url)
    assert "ENCODING 'UTF8'" in cli("verify", "--store", server.url("latin1")).stderr


def test_each_role_can_do_its_job_and_no_more(server, url, monkeypatch):
    assert cli("database", "create").returncode == 0
    sql(url, cli("database", "roles").stdout)
    name = url.rpartition("/")[2]
    users = {}
    for role in ("agent", "signer", "auditor", "eraser"):
        sql(url, f"CREATE USER {role}_{name} PASSWORD '{PASSWORD}' IN ROLE arcaeon_{role}")
        users[role] = server.url(name, f"{role}_{name}")
    with monkeypatch.context() as keyless:
        keyless.delenv("ARCAEON_SIGNING_KEY")
        with Recorder("billing", store=users["agent"]) as recorder, recorder.run("job"), context(subject="x"):
            record_tool(abs, recorder=recorder)(-1)
        assert cli("erase", "--subject", "x", "--reason", "y", "--store", users["agent"]).returncode == 1
    assert [call["content"] for call in calls(users["agent"])] == ["not_given"] and verdict(users["agent"])
    forbidden = [
        "SELECT * FROM arcaeon.content",
        "DELETE FROM arcaeon.entries",
        "UPDATE arcaeon.entries SET op = ''",
    ]
    for statement in (
        *forbidden,
        "TRUNCATE arcaeon.checkpoints",
        "INSERT INTO arcaeon.ledgers VALUES ('a', 1)",
    ):
        for role in ("agent", "signer"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                sql(users[role], statement)
    assert cli("seal", "--store", users["signer"]).returncode == 0
    assert [call["result"] for call in calls(users["auditor"])] == [1] and reports(users["auditor"])[
        0
    ].attestation.signed_by
    assert cli("erase", "--subject", "x", "--reason", "y", "--store", users["eraser"]).returncode == 0
    assert [call["content"] for call in calls(users["auditor"])] == ["erased"]


def test_without_keys_it_records_and_says_what_is_missing(url, monkeypatch, caplog):
    for key in ("SIGNING", "SUBJECT"):
        monkeypatch.delenv(f"ARCAEON_{key}_KEY")
    with Recorder("billing") as recorder, context(subject="x"):
        record_tool(abs, recorder=recorder)(1)
    assert "ARCAEON_SIGNING_KEY" in caplog.text and "ARCAEON_SUBJECT_KEY" in caplog.text
    done = cli("verify")
    assert done.returncode == 3
    assert "no checkpoint signs it" in done.stdout and "ARCAEON_SUBJECT_KEY" in done.stdout
    assert sql(url, "SELECT subject_key FROM arcaeon.store") == [(None,)] and cli("key").returncode == 1


def test_no_message_has_the_password(server, url, monkeypatch):
    monkeypatch.setenv("ARCAEON_DATABASE_WAIT_SECONDS", "1")
    wrong = [
        server.url("absent"),
        server.url(user="nobody"),
        url.replace(PASSWORD, f"x@{PASSWORD}"),
        url.replace(PASSWORD, f"{PASSWORD}/x"),
        url.replace(PASSWORD, f"{PASSWORD}%zz"),
    ]
    commands = [["log", "--store", each] for each in (url, *wrong, f"dbname=a password={PASSWORD}")]
    for command in (*commands, ["verify", url], ["reconcile", url, "b"]):
        done = cli(*command)
        assert done.returncode == 1 and PASSWORD not in done.stdout + done.stderr
    assert PASSWORD not in repr(Recorder("billing"))


@pytest.mark.parametrize(
    "edit",
    [
        "DELETE FROM arcaeon.entries WHERE line = 1",
        "UPDATE arcaeon.entries SET start = start - 1 WHERE line = 2",
    ],
)
def test_false_offsets_do_not_make_workers_blame_another_line(url, edit, monkeypatch):
    record(url)
    monkeypatch.setattr("arcaeon_instrument._internal.verify.ledger._SMALLEST_FOR_WORKERS", 0)
    sql(url, edit)
    assert verdict(url).ok is False and verdict(url, workers=2) == verdict(url)


def test_two_rows_that_are_stored_as_one_are_found(url):
    record(url)
    (first,), (second,) = sql(url, "SELECT text FROM arcaeon.entries WHERE line IN (2, 3) ORDER BY line")
    cleared = ", ".join(f"{column} = NULL" for column in COLUMNS.split(", "))
    sql(url, f"UPDATE arcaeon.entries SET text = %s, {cleared} WHERE line = 2", first + b"\n" + second)
    sql(url, "DELETE FROM arcaeon.entries WHERE line = 3")
    sql(url, "UPDATE arcaeon.entries SET line = line - 1 WHERE line > 3")
    assert open_store(url).index_fault(LedgerName("billing")).startswith("line 2: ")
    assert verdict(url).ok is False


def test_a_newer_schema_is_refused(url):
    record(url)
    sql(url, "UPDATE arcaeon.store SET version = 3")
    assert "upgrade" in cli("verify").stderr


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_while_it_is_down_on_failure_decides(keys, monkeypatch, fault):
    monkeypatch.setenv("ARCAEON_DATABASE_WAIT_SECONDS", "1")
    with Server() as own:
        ran = []
        url = own.url()
        recorders = [Recorder(each, store=url, on_failure=each) for each in ("raise", "continue")]
        stopping, going_on = (record_tool(ran.append, recorder=each) for each in recorders)
        stopping(1)
        going_on(2)
        own.kill() if fault == "killed" else own.signal(signal.SIGSTOP)
        with pytest.raises(RecordingError):
            stopping(3)
        going_on(4)
        own.start() if fault == "killed" else own.signal(signal.SIGCONT)
        eventually(lambda: not recorders[1].internal.is_behind)
        time.sleep(1)
        stopping(5)
        for recorder in recorders:
            recorder.close()
        assert ran == [1, 2, 4, 5] and [report.findings.calls_in_gaps for report in reports(url)] == [1, 0]
        assert len(calls(url, status="ok")) == 3 and verdict(url)


def test_recorders_and_searches_that_are_over_keep_no_connection(url):
    others = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    gc.disable()
    try:
        for _ in range(3):
            with Recorder("billing", store=url) as recorder:
                record_tool(lambda: 1, recorder=recorder)()
            assert calls(url) and verdict(url)
        with psycopg.connect(url, autocommit=True) as connection:
            eventually(lambda: connection.execute(others).rowcount == 0)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "edit",
    [
        "INSERT INTO arcaeon.ledgers VALUES ('billing', 1000000000)",
        "INSERT INTO arcaeon.ledgers VALUES ('billing', 0)",
        "INSERT INTO arcaeon.ledgers VALUES ('billing@2', 1)",
        "UPDATE arcaeon.entries SET generation = 5 WHERE line = 3",
        "UPDATE arcaeon.entries SET namespace = 'a b' WHERE line = 3",
        "UPDATE arcaeon.checkpoints SET namespace = 'other'",
        "UPDATE arcaeon.content SET namespace = 'other'",
        "UPDATE arcaeon.content SET day = 'today' WHERE start = 0",
        "INSERT INTO arcaeon.shelf_days VALUES ('2020-1-1.json', '')",
    ],
)
def test_rows_that_belong_to_no_ledger_are_described(url, edit):
    assert open_store(url).unrecognised() == []
    record(url)
    assert open_store(url).unrecognised() == []
    sql(url, edit)
    (description,) = open_store(url).unrecognised()
    assert edit.partition("arcaeon.")[2].split()[0] in description


@pytest.mark.parametrize(
    "edit",
    [
        *(
            f"{column} = 'x'"
            for column in ("op", "id", "run", "at", "tool", "status", "subject", "principal")
        ),
        "op = NULL",
        "line = 9",
        "start = start + 1",
    ],
)
def test_a_search_column_that_disagrees_with_its_row_is_found(url, edit):
    record(url, 2)
    assert open_store(url).index_fault(LedgerName("billing")) is None
    sql(url, f"UPDATE arcaeon.entries SET {edit} WHERE line = 3")
    assert open_store(url).index_fault(LedgerName("billing")).startswith("line 3: ")
