"""A database user who is limited to some namespaces."""

from contextlib import closing, suppress

import psycopg
import pytest
from databases import new_user, sql
from days import record_runs
from helpers import calls, cli, command, record, verdict
from psycopg.errors import InsufficientPrivilege

from arcaeon_instrument import Recorder, RecordingError, record_tool
from arcaeon_instrument._internal.store.opening import open_store

pytestmark = pytest.mark.extended


def name_in(url):
    return url.partition("//")[2].partition(":")[0]


@pytest.fixture
def limited(server, url):
    """Return the URL of a user who is limited to `tenant_a*`, in a database that has two tenants."""
    record(url, namespace="tenant_a")
    record(url, namespace="tenant-b")
    sql(url, command("database", "roles", output=True))
    user = new_user(server, url, "agent")
    assert command("database", "limit", name_in(user), "tenant_a*") == 0
    return user


def test_it_appends_only_to_its_namespaces(url, limited, monkeypatch):
    monkeypatch.delenv("ARCAEON_SIGNING_KEY")
    with Recorder("tenant_a2", store=limited) as recorder, recorder.run("job"):
        recorder.check()
        record_tool(abs, recorder=recorder)(1)
    record(limited, namespace="tenant_a")
    as_its_role = f"{limited}?options=-crole%3Darcaeon_agent"
    for user in (limited, as_its_role):
        for namespace in ("tenant-b", "tenant-a", "Tenant_a3", "x-tenant_a"):
            with pytest.raises(RecordingError, match=r"may not use the namespace .*`database limit`"):
                record(user, namespace=namespace)
    with pytest.raises(RecordingError, match="database limit"):
        Recorder("tenant-b", store=limited).check()
    assert [call["namespace"] for call in calls(url)] == ["tenant_a", "tenant-b", "tenant_a2", "tenant_a"]


def test_it_reads_only_its_namespaces_and_other_users_read_all(server, url, limited):
    record_runs(url, days_ago=2, namespace="tenant-c")
    assert command("seal") == 0
    open_store(url).key_values("policies").write("tenant-b", b"x")
    open_store(url).key_values("pauses").write("tenant-b", b"x")
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'arcaeon'"
    for user in (limited, f"{limited}?options=-crole%3Darcaeon_agent"):
        with psycopg.connect(user, autocommit=True) as connection:
            for (table,) in sql(url, tables):
                with suppress(InsufficientPrivilege):
                    seen = repr(connection.execute(f"SELECT * FROM arcaeon.{table}").fetchall())
                    assert "tenant-b" not in seen and "tenant-c" not in seen, table
    assert [call["namespace"] for call in calls(limited)] == ["tenant_a"]
    done = cli("verify", "--store", limited)
    assert "1 verified, 1 in part, 0 broken" in done.stdout  # The day seals cover other namespaces too.
    for role in ("agent", "auditor"):
        assert len(calls(new_user(server, url, role, "2"))) == 3
    assert verdict(url, strict=True)


def test_it_can_hold_no_lock_that_another_tenant_needs(server, url, limited, monkeypatch):
    monkeypatch.setenv("ARCAEON_DATABASE_WAIT_SECONDS", "2")
    other = open_store(new_user(server, url, "agent", "2"))
    other.key_values("pauses").write("n", b"")
    tables = sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'arcaeon'")
    attempts = [
        *(f"LOCK arcaeon.{table} IN SHARE MODE" for (table,) in tables),
        *(f"SELECT FROM arcaeon.{table} FOR UPDATE" for (table,) in tables),
        *(f"SELECT arcaeon.lock('{name}')" for name in ("ledger tenant-b", "sealing", "inbox")),
        *(
            f"SELECT pg_advisory_lock(hashtextextended('arcaeon {name}', 0))"
            for name in ("ledger tenant-b", "signing tenant-b", "sealing", "inbox")
        ),
        "SELECT arcaeon.tip('tenant-b', '')",
        "SELECT arcaeon.withdraw('tenant-b', gen_random_uuid())",
        "SELECT arcaeon.lock_namespace('tenant-b')",
        "INSERT INTO arcaeon.shelf_policies VALUES ('tenant-b', '')",
    ]
    with closing(psycopg.connect(limited)) as hostile:
        hostile.execute("SELECT")
        for attempt in attempts:
            with suppress(InsufficientPrivilege), hostile.transaction():
                hostile.execute(attempt)
        record(url, namespace="tenant-b")
        other.key_values("pauses").write("n", b"changed")
        other.key_values("policies").write("tenant-b", b"")
        with open_store(url).inbox() as inbox:
            inbox.take(["tenant-b served a"])
        assert command("seal") == 0
        hostile.execute("SELECT")
    assert verdict(url, strict=True)


def test_it_cannot_stop_sealing_by_holding_its_own_lock(url, limited, monkeypatch):
    record_runs(url, days_ago=2, namespace="tenant-c")
    with monkeypatch.context() as patch:
        patch.delenv("ARCAEON_SIGNING_KEY")
        record(limited, namespace="tenant_a2")
    monkeypatch.setenv("ARCAEON_DATABASE_WAIT_SECONDS", "2")
    with closing(psycopg.connect(limited)) as hostile:
        hostile.execute("SELECT arcaeon.withdraw('tenant_a2', gen_random_uuid())")
        hostile.execute("SET idle_in_transaction_session_timeout = 0")
        assert command("seal") == 0
    assert open_store(url).key_values("days").names()


def test_users_with_the_same_limit_share_their_notes(server, url, limited):
    second = new_user(server, url, "agent", "2")
    open_store(limited).key_values("pauses").write("n", b"note")
    for patterns, found in ((["tenant_a*"], b"note"), (["tenant-b"], None)):
        command("database", "limit", name_in(second), *patterns)
        assert open_store(second).key_values("pauses").read("n") == found


def test_a_limit_is_shown_and_lifted_and_is_refused_where_it_would_not_hold(server, url, limited):
    name = name_in(limited)
    assert command("database", "limit", output=True) == f"{name} may use tenant_a*.\n"
    for user in ("owner", "nobody", "arcaeon_agent", name_in(new_user(server, url, "auditor"))):
        assert command("database", "limit", user, "a") == 1
    assert command("database", "limit", name, "a%") == 1
    assert command("database", "limit", name, "*", "--store", limited) == 1
    assert command("database", "limit", name, "*", output=True) == f"{name} may use every namespace.\n"
    assert len(calls(limited)) == 2
