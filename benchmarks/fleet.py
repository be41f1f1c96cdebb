"""Many processes on one database: agents that share a namespace, and receivers that share the inbox."""

import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path

import httpx
from receiving import request_of_spans
from timing import report

from arcaeon_instrument._internal.store.postgres.schema import script

_PROJECT = Path(__file__).parent.parent
sys.path.append(str(_PROJECT / "tests"))
from databases import Relay, Server, new_user, sql, unpack_release  # noqa: E402

_PROCESSES = 8
_CALLS = 80  # Each process makes this many in a round.
_ROUNDS = 5
_DELAY_SECONDS = 0.002
_SERVE = [sys.executable, "-m", "arcaeon_instrument", "serve"]

_AGENT = """
import functools, sys
from arcaeon_instrument import Recorder, record_tool

@functools.cache
def tool_for(url, namespace):
    return record_tool(lambda invoice: "refunded", recorder=Recorder(namespace, store=url), name="refund")

for line in sys.stdin:
    url, namespace, calls = line.split()
    tool = tool_for(url, namespace)
    for number in range(int(calls)):
        tool(f"INV-{number}")
    print(flush=True)
"""

Agents = list[subprocess.Popen[bytes]]


@contextmanager
def _agents(source: Path, environment: dict[str, str]) -> Iterator[Agents]:
    """Start processes that run the package in the folder `source`."""
    with ExitStack() as stack:
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": source, "env": environment}
        command = [sys.executable, "-c", _AGENT]
        yield [
            stack.enter_context(subprocess.Popen(command, bufsize=0, **options)) for _ in range(_PROCESSES)
        ]


def _calls_a_second(agents: Agents, url: str, namespace: str, calls: int) -> float:
    started = time.perf_counter()
    for number, agent in enumerate(agents):
        agent.stdin.write(f"{url} {namespace.format(number)} {calls}\n".encode())
    for agent in agents:
        if not agent.stdout.readline():
            raise RuntimeError("an agent has failed")
    return calls * len(agents) / (time.perf_counter() - started)


def _compare_agents(server: Server, folder: Path) -> None:
    url = server.new_database()
    subprocess.run([*_SERVE[:-1], "database", "create", "--store", url], check=True, capture_output=True)
    sql(url, script("roles"))
    without_key = {name: value for name, value in os.environ.items() if name != "ARCAEON_SIGNING_KEY"}
    with (
        Relay(server, url, _DELAY_SECONDS) as relay,
        _agents(_PROJECT, without_key) as new,
        _agents(unpack_release(folder / "0.3.1"), without_key) as old,
    ):
        contenders = {
            "one namespace": (new, url, "shared"),
            "a namespace each": (new, url, "own{}"),
            "one namespace, 2 ms of delay": (new, relay.url, "shared"),
            "a namespace each, 2 ms of delay": (new, relay.url, "own{}"),
            "one namespace, in the agent's role": (new, new_user(server, url, "agent"), "shared"),
            "one namespace, release 0.3.1": (old, server.new_database(), "shared"),
        }
        for contender in contenders.values():
            _calls_a_second(*contender, 10)  # This only warms up.
        rates = defaultdict(list)
        for _ in range(_ROUNDS):
            for name, contender in contenders.items():
                rates[name].append(_calls_a_second(*contender, _CALLS))
    for name, samples in rates.items():
        print(f"  8 processes, {name}: {statistics.median(samples):,.0f} calls a second")
    for what, first, second, least in (
        ("one namespace / a namespace each", "one namespace", "a namespace each", 0.8),
        (
            "the same with 2 ms of delay",
            "one namespace, 2 ms of delay",
            "a namespace each, 2 ms of delay",
            0.8,
        ),
        ("one namespace, now / 0.3.1", "one namespace", "one namespace, release 0.3.1", 2.5),
    ):
        ratio = statistics.median(a / b for a, b in zip(rates[first], rates[second], strict=True))
        report(what, ratio, f"at least {least}", ratio >= least)


def _compare_receivers(url: str) -> None:
    key = subprocess.check_output([*_SERVE, "add-key", "bench", "--store", url], text=True).strip()
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/x-protobuf"}
    with ExitStack() as stack:
        addresses = []
        for _ in range(2):
            command = [*_SERVE, "--store", url, "--port", "0"]
            receiver = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(receiver.terminate)
            addresses.append(receiver.stdout.readline().split()[-1] + "/v1/traces")
        client = stack.enter_context(httpx.Client(headers=headers, trust_env=False, timeout=120))
        senders = stack.enter_context(ThreadPoolExecutor(4))

        def send(address: str, body: bytes) -> None:
            client.post(address, content=body).raise_for_status()

        rates = defaultdict(list)
        for count in (2, 1, 2, 1, 2, 1, 2):
            bodies, calls = zip(*(request_of_spans(in_runs=False) for _ in range(12)), strict=True)
            started = time.perf_counter()
            list(senders.map(send, cycle(addresses[:count]), bodies))
            rates[count].append(sum(calls) / (time.perf_counter() - started))
    one = statistics.median(rates[1])
    two = statistics.median(rates[2][1:])  # The first round only warms up.
    print(f"  one receiver: {one:,.0f} calls a second; two receivers: {two:,.0f}")
    report("two receivers / one", two / one, "over 1", two > one)


def run(folder: Path) -> None:
    os.environ.update(ARCAEON_SIGNING_KEY="a" * 64, ARCAEON_SUBJECT_KEY="b" * 64, XDG_CACHE_HOME=str(folder))
    with Server() as server:
        _compare_agents(server, folder)
        _compare_receivers(server.new_database())
