"""Databases that earlier releases made, and the migration from schema 1 under agents of release 0.3.1."""

import json
import subprocess
import sys
from contextlib import ExitStack

import psycopg
import pytest
from databases import PASSWORD, new_user, sql, unpack_release
from helpers import DATA, calls, cli, command, eventually, record, start_python, verdict
from psycopg.errors import InsufficientPrivilege

from arcaeon_instrument import Recorder, RecordingError, record_tool
from arcaeon_instrument._internal.ledger.encryption import ContentKey
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.store.postgres import schema

pytestmark = pytest.mark.extended

SAMPLE = DATA / "postgres-1"
INDEXES = "SELECT indexdef FROM pg_indexes WHERE schemaname = 'arcaeon' ORDER BY 1"

# This prints each number for which its tool ran, until a call is refused.
AGENT = """
    import itertools, sys, time
    from arcaeon_instrument import Recorder, RecordingError, record_tool

    def echo(number):
        print(number, flush=True)
        return number

    tool = record_tool(echo, recorder=Recorder(sys.argv[1], store=sys.argv[2]), name=f"echo{sys.argv[3]}")
    try:
        for number in itertools.count(int(sys.argv[3]), 10):
            tool(number)
            time.sleep(0.002)
    except RecordingError as error:
        print(error, file=sys.stderr)
"""


def stored_records(url):
    tables = ("ledgers", "entries", "content", "checkpoints", "shelf_days", "shelf_openings")
    return {table: sql(url, f"SELECT * FROM arcaeon.{table} AS t ORDER BY t::text") for table in tables}


def test_schema_1_migrates_with_its_records_and_its_grants(server, url, monkeypatch):
    sql(url, (SAMPLE / "dump.sql").read_text("utf-8"))
    sql(url, (SAMPLE / "roles.sql").read_text("utf-8"))
    agent = new_user(server, url, "agent")
    auditor = new_user(server, url, "auditor")
    records = stored_records(url)
    calls_before = calls(auditor)
    namespace = calls_before[0]["namespace"]
    verify = ("verify", "--store", auditor, "--trust", SAMPLE / "policy.txt")
    assert cli(*verify).returncode == 0

    with monkeypatch.context() as patch:
        patch.delenv("ARCAEON_SIGNING_KEY")
        recorder = Recorder(namespace, store=agent)
        tool = record_tool(abs, recorder=recorder)
        with pytest.raises(RecordingError, match=r"has schema 1.*`arcaeon-instrument database create` as"):
            tool(-1)
        for _ in range(2):
            assert cli("database", "create").returncode == 0
        assert stored_records(url) == records and calls(auditor) == calls_before
        assert cli(*verify).returncode == 0
        tool(-2)
        recorder.close()

    assert sql(url, "SELECT version, schema_version FROM arcaeon.store") == [(1, 2)]
    assert [call["result"] for call in calls(auditor, tool="abs")] == [2]
    sql(agent, "INSERT INTO arcaeon.key_values VALUES ('c', 'n', '')")
    assert sql(auditor, "SELECT name FROM arcaeon.key_values") == [("n",)]
    with pytest.raises(InsufficientPrivilege, match="permission denied for procedure"):
        sql(
            auditor,
            "CALL arcaeon.append_rows(NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)",
        )
    assert cli("seal").returncode == 0 and cli(*verify).returncode == 0


def test_a_superuser_who_migrates_leaves_everything_with_its_owner(server, url):
    database = url.rpartition("/")[2]
    sql(
        url,
        f"CREATE USER of_{database} PASSWORD '{PASSWORD}'; ALTER DATABASE {database} OWNER TO of_{database}",
    )
    sql(server.url(database, f"of_{database}"), (SAMPLE / "dump.sql").read_text("utf-8"))
    record(url)
    owners = (
        "SELECT DISTINCT proowner::regrole::text FROM pg_proc WHERE pronamespace = 'arcaeon'::regnamespace"
    )
    assert sql(url, owners) == [(f"of_{database}",)]
    assert sql(url, "SELECT schema_version FROM arcaeon.store") == [(2,)]


def test_agents_of_the_last_release_write_through_the_migration_until_the_store_encrypts(
    server, url, tmp_path, monkeypatch
):
    release = unpack_release(tmp_path / "release")

    def old_cli(*arguments):
        old = [sys.executable, "-m", "arcaeon_instrument", *arguments]
        return subprocess.run(old, cwd=release, capture_output=True, text=True, timeout=120)

    def wait_for_calls_by_each():
        ((now,),) = sql(url, "SELECT coalesce(max(at), '') FROM arcaeon.entries")
        query = "SELECT count(DISTINCT tool) FROM arcaeon.entries WHERE at > %s AND tool LIKE 'echo%%'"
        eventually(lambda: sql(url, query, now) == [(4,)], 60)

    old_cli("database", "create").check_returncode()
    sql(url, old_cli("database", "roles").stdout)
    agent_url = new_user(server, url, "agent")
    with ExitStack() as stack:
        with monkeypatch.context() as patch:
            agents = [start_python(AGENT, "billing", url, 0, cwd=release)]
            patch.delenv("ARCAEON_SIGNING_KEY")
            for number, namespace in enumerate(("billing", "billing", "alone"), 1):
                agents.append(start_python(AGENT, namespace, agent_url, number, cwd=release))
        for agent in agents:
            stack.enter_context(agent)
            stack.callback(agent.kill)
        wait_for_calls_by_each()
        assert sql(url, "SELECT to_regclass('arcaeon.locks')") == [(None,)]

        # 1. The migration stops no agent, and both releases then write to one chain.
        assert command("database", "create") == 0
        with Recorder("billing") as recorder:
            for number in range(1, 20):
                record_tool(lambda number: number, recorder=recorder, name="new")(-10 * number)
        wait_for_calls_by_each()
        assert old_cli("verify").returncode in (0, 3)
        spans = tmp_path / "spans.json"
        span = {"traceId": "1" * 32, "spanId": "2" * 16, "name": "x"}
        spans.write_text(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}))
        assert "needs release 0.4.0" in old_cli("import", spans, "--namespace", "billing").stderr

        # 2. Once the store encrypts, the old release is refused before its tool runs.
        key = ContentKey()
        monkeypatch.setenv("ARCAEON_CONTENT_KEY", key.as_text())
        open_store(url).keyring().set_public_keys([key.public])
        ran = []
        for agent in agents:
            printed, said = agent.communicate(timeout=60)
            assert "this store encrypts its content" in said
            ran += map(int, printed.split())
        assert "upgrade" in old_cli("verify").stderr
    assert sorted(call["arguments"]["number"] for call in calls(url, tool="echo*")) == sorted(ran)
    assert command("seal") == 0
    assert verdict(url, strict=True)


def test_a_large_table_gets_its_indexes_after_the_migration(server, url, monkeypatch):
    fresh = server.new_database()
    record(fresh)
    sql(url, (SAMPLE / "dump.sql").read_text("utf-8"))
    monkeypatch.setattr(schema, "_MOST_BYTES_TO_INDEX_AT_ONCE", 0)
    subject = next(call["subject"] for call in calls(url) if call["subject"])
    found = calls(url, subject=subject)
    record(url, namespace="other")
    assert found and calls(url, subject=subject) == found
    assert sql(url, INDEXES) != sql(fresh, INDEXES)
    assert command("database", "create") == 0
    assert sql(url, INDEXES) == sql(fresh, INDEXES)


def test_a_migration_that_a_backup_is_in_the_way_of_gives_up_and_changes_nothing(url, monkeypatch):
    sql(url, (SAMPLE / "dump.sql").read_text("utf-8"))
    monkeypatch.setattr(schema, "_MIGRATION_ATTEMPTS", 1)
    with psycopg.connect(url) as backup, pytest.raises(RecordingError, match="a backup"):
        backup.execute("SELECT FROM arcaeon.ledgers")
        record(url)
    assert sql(url, "SELECT to_regclass('arcaeon.locks')") == [(None,)]
    record(url)
