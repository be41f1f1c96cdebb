"""Many clients on one database: round trips, connections, locks, lost answers and durability."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pytest
from databases import Relay, Server, sql
from helpers import calls, cli, eventually, record, start_python, verdict

from arcaeon_instrument import (
    Recorder,
    RecordingError,
    StoreUnavailableError,
    context,
    find_calls,
    record_tool,
)
from arcaeon_instrument._internal.ledger.entries import Entry
from arcaeon_instrument._internal.ledger.lines import CheckpointRecord
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.store.postgres import connection
from arcaeon_instrument._internal.store.protocol import Overtaken, PendingSpans

pytestmark = pytest.mark.extended

BILLING = LedgerName("billing")
START, END = b'"op": "tool.start"', b'"op": "tool.end"'
NOTES = "SELECT count(*) FROM arcaeon.entries WHERE op = 'note'"
WAITING_FOR_STANDBY = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


@pytest.fixture
def unsigned(keys, monkeypatch):
    """Without the key, no thread talks to the database in the background."""
    monkeypatch.delenv("ARCAEON_SIGNING_KEY")


def results(url):
    return [call["result"] for call in calls(url, tool="abs")]


def pending(trace, due=0.0):
    return PendingSpans(f"billing served {trace}", due, False, 0, b"[]")


def test_a_row_takes_one_round_trip_whoever_wrote_last(server, url, unsigned):
    with Relay(server, url) as relay, Recorder("billing", store=relay.url) as recorder:
        tool = record_tool(abs, recorder=recorder)
        tool(0)
        before = relay.round_trips
        for number in range(5):
            record(url)
            tool(number)
        assert relay.round_trips - before == 10


def test_a_process_has_four_connections_for_all_of_its_tenants_recorders_and_searches(url):
    record(url, 600)
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    seen = set()

    async def work():
        seen.update(watcher.execute(f"SELECT pid {others} AND backend_type = 'client backend'"))

    async def tenant(number):
        with context(namespace=f"t{number}"):
            await record_tool(work, recorder=recorders[number % 5])()

    async def tenants():
        await asyncio.gather(*map(tenant, range(40)))

    with ExitStack() as stack:
        watcher = stack.enter_context(psycopg.connect(url, autocommit=True))
        eventually(lambda: not watcher.execute(f"SELECT {others}").rowcount)
        recorders = [stack.enter_context(Recorder("billing")) for _ in range(5)]
        searches = [find_calls(url, namespace="billing") for _ in range(5)]
        assert all(next(search) for search in searches)
        with open_store(url).sealing():
            asyncio.run(tenants())
            recorders[0].flush()
        assert [len(list(search)) for search in searches] == [599] * 5
    assert 2 < len(seen) <= 4
    assert len(calls(url, tool="work", status="ok")) == 40


@pytest.mark.parametrize("mark", [START, END, b"ledger.open"], ids=["start", "end", "opening"])
@pytest.mark.parametrize("how", ["answer lost", "late"])
def test_an_append_whose_answer_never_came_is_neither_lost_nor_doubled(server, url, mark, how):
    record(url, namespace="other")
    with Relay(server, url) as relay, Recorder("billing", store=relay.url) as recorder:
        relay.spoil(mark, how)
        with recorder.run("job"):
            record_tool(abs, recorder=recorder)(1)
        assert not relay.fault
        if how == "late":
            relay.deliver_late()
    assert sql(url, "SELECT count(*) FROM arcaeon.entries WHERE op LIKE 'tool%' AND tool = 'abs'") == [(2,)]
    assert b'"tool_calls": 1,' in sql(url, "SELECT text FROM arcaeon.entries WHERE op = 'run.end'")[0][0]
    assert results(url) == [1]
    assert verdict(url, require=["complete"])


def test_an_append_in_doubt_is_found_after_others_have_written_and_rotated(server, url, monkeypatch):
    record(url)
    entries = [Entry({"op": "note"}), Entry({"op": "note"}, b"{}", salt="0" * 32)]

    def interrupt(*_):
        raise KeyboardInterrupt

    with Relay(server, url) as relay, closing(open_store(relay.url).writer("billing")) as writer:
        relay.spoil(b'"op": "note"', "answer lost")
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(connection.Outage, "note", interrupt)
            writer.append(entries)
        record(url)
        assert cli("rotate", "billing").returncode == 0
        writer.append([*entries, Entry({"op": "note"})])
    query = "SELECT generation FROM arcaeon.entries WHERE op = 'note' ORDER BY 1"
    assert sql(url, query) == [(1,), (1,), (2,)]


def test_a_client_that_stalls_in_an_append_holds_no_lock(server, url, monkeypatch):
    record(url)
    monkeypatch.setenv("ARCAEON_DATABASE_WAIT_SECONDS", "3")
    with Relay(server, url) as relay, ThreadPoolExecutor() as pool:
        writer = open_store(relay.url).writer("billing")
        entries = [Entry({"op": "note"})]
        relay.spoil(b'"op": "note"', "stalled")
        stalled = pool.submit(writer.append, entries)
        eventually(lambda: sql(url, NOTES) == [(1,)])
        assert sql(url, "SELECT 1 FROM arcaeon.locks WHERE name = 'ledger billing' FOR UPDATE NOWAIT")
        assert isinstance(stalled.exception(), StoreUnavailableError)
        eventually(lambda: not pool.submit(writer.append, entries).exception())
    assert sql(url, NOTES) == [(1,)]


def test_locked_namespaces_stop_no_other_in_the_same_process(url, monkeypatch):
    monkeypatch.setenv("ARCAEON_DATABASE_WAIT_SECONDS", "4")
    locked = [f"locked{number}" for number in range(4)]
    with Recorder("billing") as recorder, psycopg.connect(url) as holder, ThreadPoolExecutor(4) as pool:

        def call(namespace):
            with context(namespace=namespace):
                return record_tool(abs, recorder=recorder)(-1)

        list(map(call, locked))
        holder.execute("SELECT FROM arcaeon.locks WHERE name LIKE 'ledger locked%' FOR UPDATE")
        blocked = [pool.submit(call, namespace) for namespace in locked]
        while not all(each.done() for each in blocked):
            assert call("billing") == 1
        assert all(isinstance(each.exception(), RecordingError) for each in blocked)
        assert call("billing") == 1
        holder.rollback()


def test_a_signer_holds_no_lock_and_adds_nothing_once_it_is_overtaken(url):
    record(url)
    with open_store(url).signing(BILLING) as log:
        record(url)
        with pytest.raises(Overtaken):
            log.append(CheckpointRecord("", "", "", 0, ""))
    assert verdict(url, strict=True)


def test_sealers_take_turns_also_with_those_of_schema_1(url):
    record(url)

    def seal():
        with open_store(url).sealing():
            pass

    waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event IN ('PgSleep', 'transactionid')"
    for lock in ("arcaeon.lock_sealing()", "pg_advisory_xact_lock(hashtextextended('arcaeon sealing', 0))"):
        with ThreadPoolExecutor() as pool, psycopg.connect(url) as other:
            other.execute(f"SELECT {lock}")
            sealed = pool.submit(seal)
            eventually(lambda: sql(url, waiting))
            assert not sealed.done()
        sealed.result()


def test_a_search_ends_when_the_server_falls_silent(server, url, monkeypatch):
    record(url)
    monkeypatch.setattr(connection, "_LONGEST_STATEMENT_SECONDS", 1)
    with Relay(server, url) as relay:
        relay.spoil(b"DECLARE", "stalled")
        with pytest.raises(StoreUnavailableError):
            calls(relay.url)


def test_receivers_work_on_different_traces_at_once_and_on_one_trace_in_turn(url):
    opened = open_store(url)
    with opened.inbox() as inbox:
        inbox.add([pending("a"), pending("b")])
    is_waiting = threading.Event()

    def take_due():
        with opened.inbox() as inbox:
            return inbox.take(inbox.due(1, 10))

    def take_a():
        with opened.inbox() as inbox:
            is_waiting.set()
            return inbox.take(["billing served a"])

    with ThreadPoolExecutor() as pool:
        with opened.inbox() as first:
            assert first.take(["billing served a"]) == [pending("a")]
            assert pool.submit(take_due).result() == [pending("b")]
            second = pool.submit(take_a)
            is_waiting.wait()
            (claimed,) = sql(url, "SELECT seen FROM arcaeon.claims")[0]
            outlived = "SELECT 1 FROM arcaeon.claims WHERE seen > %s + interval '3.2 s'"
            eventually(lambda: second.done() or sql(url, outlived, claimed))
            first.add([pending("a", due=7)])
        assert second.result() == [pending("a", due=7)]
    assert not sql(url, "SELECT 1 FROM arcaeon.claims UNION ALL SELECT 1 FROM arcaeon.parcels")


def test_a_frozen_receiver_holds_up_no_other_and_writes_nothing_when_it_wakes(url):
    opened = open_store(url)
    with opened.inbox() as inbox:
        inbox.add([pending("a"), pending("b")])
    code = """
        import os, signal
        from arcaeon_instrument import StoreUnavailableError
        from arcaeon_instrument._internal.ledger.entries import Entry
        from arcaeon_instrument._internal.store.opening import open_store

        store = open_store()
        with store.inbox() as inbox:
            inbox.add(inbox.take(["billing served a"]))
            print(flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)
            try:
                store.writer("billing").append([Entry({"op": "note"})])
            except StoreUnavailableError as error:
                print(error)
    """
    with start_python(code) as frozen:
        try:
            frozen.stdout.readline()
            for trace in "ba":
                with opened.inbox() as inbox:
                    assert inbox.take([pending(trace).trace]) == [pending(trace)]
                    opened.writer("billing").append([Entry({"op": "note"})])
        finally:
            frozen.send_signal(signal.SIGCONT)
        assert all("lost its claim" in said for said in frozen.communicate())
    assert sql(url, NOTES) == [(2,)]
    assert not sql(url, "SELECT 1 FROM arcaeon.parcels")


def test_every_table_can_be_published_and_commits_durably(url):
    record(url)
    tables = "SELECT relname FROM pg_class WHERE relnamespace = 'arcaeon'::regnamespace AND relkind = 'r'"
    primary_key = "SELECT FROM pg_index WHERE indrelid = pg_class.oid AND indisprimary"
    trigger = "SELECT FROM pg_trigger WHERE tgrelid = pg_class.oid AND tgname = 'commit_durably'"
    assert sql(url, f"{tables} AND NOT EXISTS ({primary_key})") == []
    assert sql(url, f"{tables} AND NOT EXISTS ({trigger}) ORDER BY 1") == [("claims",), ("locks",)]


def test_all_that_was_acknowledged_or_read_outlives_a_crash_whatever_the_server_is_set_to(keys):
    lazy = ("synchronous_commit = off", "wal_writer_delay = 10s", "wal_level = logical", "autovacuum = off")
    with Server(*lazy) as own:
        url = own.url()
        sql(url, "CREATE PUBLICATION everything FOR ALL TABLES")
        opened = open_store(url)

        def add_spans():
            with opened.inbox() as inbox:
                inbox.add([pending("a")])

        def append_without_waiting():
            call = "SELECT arcaeon.chain_rows('billing', 1, 1, '', %s::bytea[], '{}', %s, %s, %s)"
            sql(url, call, [b'{"op": "note"}'], None, None, None)

        steps = {
            "entries": lambda: opened.writer("billing").append([Entry({"op": "note"})]),
            "parcels": add_spans,
            "shelf_pauses": lambda: opened.key_values("pauses").write("a", b""),
            "entries AS settled": lambda: (append_without_waiting(), opened.writer("billing").settle()),
            "entries AS read": lambda: (append_without_waiting(), opened.snapshot(BILLING)),
        }
        for table, step in steps.items():
            step()
            count = sql(url, f"SELECT count(*) FROM arcaeon.{table}")
            own.kill()
            own.start()
            assert sql(url, f"SELECT count(*) FROM arcaeon.{table}") == count != [(0,)], table


def test_a_row_that_the_standby_lacks_is_not_acknowledged_when_the_wait_is_cancelled(keys, unsigned):
    with Server() as own, ThreadPoolExecutor() as pool:
        url = own.url()
        writer = open_store(url).writer("billing")
        writer.settle()
        own.require_standby()
        appended = pool.submit(writer.append, [Entry({"op": "note"})])
        eventually(lambda: sql(url, WAITING_FOR_STANDBY))
        (first,) = sql(url, WAITING_FOR_STANDBY)
        sql(url, "SELECT pg_cancel_backend(%s)", *first)
        eventually(lambda: appended.done() or sql(url, f"{WAITING_FOR_STANDBY} AND query LIKE '%withdraw%'"))
        assert not appended.done()
        sql(url, "ALTER SYSTEM RESET synchronous_standby_names")
        sql(url, "SELECT pg_reload_conf()")
        appended.result()
        assert sql(url, NOTES) == [(1,)]


def test_a_call_waits_for_a_server_that_has_become_read_only(keys, unsigned):
    with Server() as own, Recorder("billing", store=own.url()) as recorder, ThreadPoolExecutor() as pool:
        url = own.url()
        tool = record_tool(abs, recorder=recorder)
        tool(1)

        def set_read_only(value):
            sql(url, f"ALTER SYSTEM SET default_transaction_read_only = {value}")
            sql(url, "SELECT pg_reload_conf()")
            eventually(lambda: sql(url, "SHOW transaction_read_only") == [(value,)])

        set_read_only("on")
        call = pool.submit(tool, 2)
        eventually(lambda: sql(url, "SELECT sum(xact_rollback) FROM pg_stat_database")[0][0] > 2)
        assert results(url) == [1]
        set_read_only("off")
        assert call.result() == 2
        assert results(url) == [1, 2]
