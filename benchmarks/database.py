"""PostgreSQL on loopback: the speed of one process and of `verify`, and the bytes that a call takes."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
from timing import interleaved, report, whole_process

from arcaeon_instrument import Recorder, context, record_tool
from arcaeon_instrument._internal.ledger.encryption import ContentKey
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.store.postgres.schema import script

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from databases import PASSWORD, Server, sql

_SIZES = """
    SELECT relname, pg_table_size(oid) FROM pg_class
    WHERE relnamespace = 'arcaeon'::regnamespace ORDER BY 2 DESC
"""


def _threads(count: int, calls: int) -> float:
    """Return the calls a second of `count` threads in this process."""

    def work(_: int) -> None:
        with context(subject="customer-812"):
            for number in range(calls // count):
                tool(f"INV-{number}", number)

    with Recorder("billing") as recorder, ThreadPoolExecutor(count) as pool:
        tool = record_tool(lambda invoice, cents: "refunded", recorder=recorder, name="refund")
        started = time.perf_counter()
        list(pool.map(work, range(count)))
        return calls / (time.perf_counter() - started)


def _print_sizes(url: str) -> None:
    ((calls,),) = sql(url, "SELECT count(*) FROM arcaeon.entries WHERE op = 'tool.start'")
    sizes = sql(url, _SIZES)
    parts = ", ".join(f"{name} {size / calls:,.0f}" for name, size in sizes if size > 2 * calls)
    print(f"  a small call takes {sum(size for _, size in sizes) / calls:,.0f} bytes: {parts}")


def run(folder: Path) -> None:
    with Server() as server:
        url = server.new_database()
        os.environ.update(ARCAEON_STORE=url, ARCAEON_SIGNING_KEY="a" * 64, ARCAEON_SUBJECT_KEY="b" * 64)
        os.environ["XDG_CACHE_HOME"] = str(folder)
        with psycopg.connect(server.new_database(), autocommit=True) as plain:
            plain.execute("CREATE TABLE log (id bigserial PRIMARY KEY, line text)")
            insert = {"plain": lambda: plain.execute("INSERT INTO log (line) VALUES (%s)", ["x" * 750])}
            theirs = 1e6 / interleaved(insert, 300)["plain"]
        print(f"  one client, one row in a commit: {theirs:,.0f} rows a second")
        print(f"  ours, one thread: {_threads(1, 2000):,.0f} calls a second")
        for calls in (8000, 40_000):
            ours = _threads(32, calls)
            seconds, megabytes = whole_process("-m", "arcaeon_instrument", "verify")
            print(
                f"  ours, 32 threads: {ours:,.0f} calls a second; verify: {seconds:.1f} s, {megabytes:.0f} MB"
            )
        report("rows a second, ours / plain", 2 * ours / theirs, "at least 2", 2 * ours / theirs >= 2)
        _print_sizes(url)

        encrypted = server.new_database()
        open_store(encrypted).create()
        open_store(encrypted).keyring().set_public_keys([ContentKey().public])
        os.environ["ARCAEON_STORE"] = encrypted
        print(f"  encrypted, one thread: {_threads(1, 2000):,.0f} calls a second")
        print(f"  encrypted, 32 threads: {_threads(32, 8000):,.0f} calls a second")
        _print_sizes(encrypted)

        # The database checks each row of a user in the agent's role. That user has no signing key.
        sql(url, script("roles"))
        sql(url, f"CREATE USER agent PASSWORD '{PASSWORD}' IN ROLE arcaeon_agent")
        os.environ["ARCAEON_STORE"] = server.url(url.rpartition("/")[2], "agent")
        del os.environ["ARCAEON_SIGNING_KEY"]
        print(f"  in the agent's role, one thread: {_threads(1, 2000):,.0f} calls a second")
        print(f"  in the agent's role, 32 threads: {_threads(32, 8000):,.0f} calls a second")
