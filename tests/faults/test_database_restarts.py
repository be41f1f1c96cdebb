"""No call is lost or doubled while the database server is killed again and again."""

import os
import shutil
import signal
import time
from contextlib import ExitStack

import pytest
from databases import PASSWORD, Server, sql
from helpers import eventually, start_python, verdict

from arcaeon_instrument import find_calls
from arcaeon_instrument._internal.ledger.encryption import ContentKey
from arcaeon_instrument._internal.store.opening import open_store

WAITING_OR_DONE = """
    SELECT count(*) FILTER (WHERE wait_event = 'SyncRep') > 0 OR count(*) = 1
    FROM pg_stat_activity WHERE backend_type = 'client backend'
"""
ROWS = "SELECT count(*) FROM arcaeon.entries"
WRITER = """
    import sys
    from concurrent.futures import ThreadPoolExecutor
    from arcaeon_instrument import Recorder, context, record_tool

    with Recorder("n0") as recorder, ThreadPoolExecutor(4) as pool:
        tool = record_tool(abs, recorder=recorder)
        def call(number):
            with context(namespace=f"n{number % 3}"):
                tool(number)
        list(pool.map(call, range(int(sys.argv[1]), int(sys.argv[2]), 8)))
"""


class Restarting:
    """One server, which is started again each time that it is killed."""

    def __init__(self, stack):
        self.server = stack.enter_context(Server())
        self.url = self.server.url()

    def fail(self):
        self.server.kill()
        self.server.start()


class BehindPooler(Restarting):
    def __init__(self, stack):
        super().__init__(stack)
        self.url = stack.enter_context(self.server.pooled(self.url))


class FailingOver:
    """A primary and its synchronous standby. Each failover makes a new standby on the port that is free."""

    def __init__(self, stack):
        self._stack = stack
        self.server = stack.enter_context(Server())
        self.server.require_standby()
        self._standby = stack.enter_context(Server(standby_of=self.server))
        hosts = f"127.0.0.1:{self._standby.port},127.0.0.1:{self.server.port}"
        self.url = f"postgresql://owner:{PASSWORD}@{hosts}/postgres?target_session_attrs=read-write"

    def fail(self):
        # The standby is cut off first, so that the primary dies with rows that only it has.
        senders = "SELECT pid FROM pg_stat_replication WHERE sync_state = 'sync'"
        eventually(lambda: sql(self.server.url(), senders), 60)
        ((sender,),) = sql(self.server.url(), senders)
        os.kill(sender, signal.SIGSTOP)
        eventually(lambda: sql(self.server.url(), WAITING_OR_DONE) == [(True,)], 60)
        failed, self.server = self.server, self._standby
        failed.kill()
        shutil.rmtree(failed.folder / "data")
        assert sql(self.server.url(), "SELECT pg_promote()") == [(True,)]
        self._standby = Server(standby_of=self.server)
        self._standby.port = failed.port
        self._stack.enter_context(self._standby)


@pytest.mark.extended
@pytest.mark.parametrize("kind", [Restarting, BehindPooler, FailingOver])
def test_eight_processes_lose_and_double_nothing_while_the_server_is_killed(kind, scale, monkeypatch):
    total, kills = scale((1000, 2), (100_000, 10))
    key = ContentKey()
    with ExitStack() as stack:
        database = kind(stack)
        monkeypatch.setenv("ARCAEON_STORE", database.url)
        monkeypatch.setenv("ARCAEON_SIGNING_KEY", "a" * 64)
        monkeypatch.setenv("ARCAEON_CONTENT_KEY", key.as_text())
        monkeypatch.setenv("ARCAEON_DATABASE_WAIT_SECONDS", "120")
        open_store().create()
        open_store().keyring().set_public_keys([key.public])
        writers = [stack.enter_context(start_python(WRITER, first, total)) for first in range(8)]
        for writer in writers:
            stack.callback(writer.kill)
        for kill in range(1, kills + 1):
            while sql(database.server.url(), ROWS)[0][0] < 2 * total * kill / (kills + 1):
                assert any(each.poll() is None for each in writers), writers[0].communicate()
                time.sleep(scale(0.02, 0.5))
            database.fail()
        for writer in writers:
            said = writer.communicate()[1]
            assert writer.returncode == 0, said
        assert sorted(call["result"] for call in find_calls(database.url)) == list(range(total))
        assert [name.generation for name in open_store().ledgers()] == [1, 1, 1]
        assert verdict(database.url, strict=True, require=["complete"])
