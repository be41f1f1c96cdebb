"""No call is lost or doubled while the database server is killed again and again."""

import time

import pytest
from databases import Server, sql
from helpers import eventually, start_python, verdict

from arcaeon_instrument import find_calls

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


@pytest.mark.extended
def test_eight_processes_lose_and_double_nothing_while_the_server_is_killed(scale, monkeypatch):
    total, kills = scale((4000, 3), (100_000, 10))
    with Server() as server:
        for name, value in {
            "STORE": server.url(),
            "SIGNING_KEY": "a" * 64,
            "DATABASE_WAIT_SECONDS": "60",
        }.items():
            monkeypatch.setenv(f"ARCAEON_{name}", value)
        writers = [start_python(WRITER, first, total) for first in range(8)]
        eventually(lambda: sql(server.url(), "SELECT to_regclass('arcaeon.entries')")[0][0], 60)
        for kill in range(1, kills + 1):
            while sql(server.url(), "SELECT count(*) FROM arcaeon.entries")[0][0] < 2 * total * kill / (
                kills + 1
            ):
                assert any(each.poll() is None for each in writers), writers[0].communicate()
                time.sleep(0.1)
            server.kill()
            server.start()
        assert [(each.communicate()[1][-500:], each.returncode)[1] for each in writers] == [0] * 8
        assert sorted(call["result"] for call in find_calls(server.url())) == list(range(total))
        assert verdict(server.url(), strict=True, require=["complete"])
