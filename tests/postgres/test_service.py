"""The example service, deployed as its manifests say, records what its own log says that it ran."""

import itertools
import json
import os
import socket
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psycopg
import pytest
import yaml
from databases import PASSWORD, sql
from helpers import PROJECT, calls, cli, command, eventually

from arcaeon_instrument import find_runs, verify_store

pytestmark = pytest.mark.extended

SERVICE = PROJECT / "examples/service"
DEPLOYMENT = yaml.safe_load((SERVICE / "deployment.yaml").read_text())["spec"]["template"]["spec"]
CRON_JOB, _ = yaml.safe_load_all((SERVICE / "signing-job.yaml").read_text())
(APP,) = DEPLOYMENT["containers"]
(SIGNER,) = CRON_JOB["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]

# The test locks these two orders in the service's database, so that a tool waits for as long as it likes.
ABANDONED, IN_FLIGHT = 99, 100


def environment_of(container, secrets):
    """Return the variables that Kubernetes would give to a container of the manifests."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("ARCAEON_")}
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
    for each in container["env"]:
        if reference := each.get("valueFrom", {}).get("secretKeyRef"):
            variables[each["name"]] = secrets[reference["name"]][reference["key"]]
    return variables


@pytest.fixture
def secrets(server, url, witness):
    def user_with(role):
        name = f"u{os.urandom(4).hex()}"
        sql(url, f"CREATE USER {name} PASSWORD '{PASSWORD}' IN ROLE {role}")
        return server.url(url.rpartition("/")[2], name)

    command("database", "create")
    sql(url, command("database", "roles", output=True))
    return {
        "support": {"database-url": server.new_database()},
        "audit-agent": {
            "store": user_with("arcaeon_agent"),
            "subject-key": os.environ["ARCAEON_SUBJECT_KEY"],
        },
        "audit-signer": {
            "store": user_with("arcaeon_signer"),
            "signing-key": os.environ["ARCAEON_SIGNING_KEY"],
            "witness-url": witness.url,
            "witness-key": witness.key,
        },
    }


class Replica:
    """One gunicorn with its workers. All replicas append to the same two log files."""

    def __init__(self, release, environment):
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            open("ran", "a") as out,
            open("said", "a") as err,
        ):
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            self.process = subprocess.Popen(
                [sys.executable, "-m", "gunicorn", "--bind", f"fd://{listener.fileno()}"],
                cwd=SERVICE,
                env=environment | {"RELEASE": release},
                pass_fds=[listener.fileno()],
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def wait_until_ready(self):
        workers = set()

        def all_have_answered():
            answer = httpx.get(self.url + APP["readinessProbe"]["httpGet"]["path"], timeout=60)
            workers.add(answer.raise_for_status().json()["worker"])
            return len(workers) == 2

        eventually(all_have_answered, 90)

    def refuses_connections(self):
        try:
            socket.create_connection(("127.0.0.1", httpx.URL(self.url).port)).close()
        except ConnectionError:
            return True
        return False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, 9)
        self.process.wait()


class Customers:
    """Sends requests, and remembers whose each ticket is."""

    def __init__(self):
        self.client = httpx.Client(timeout=60, limits=httpx.Limits(max_keepalive_connections=0))
        self.owners = {}
        self._numbers = itertools.count()

    def new_ticket(self):
        number = next(self._numbers)
        ticket, tenant, customer = f"T-{number}", ("acme", "globex")[number % 2], f"customer-{number % 7}"
        self.owners[ticket] = (tenant, customer)
        return ticket, {"x-tenant": tenant, "x-customer": customer}

    def ask(self, replica, text, path=""):
        ticket, headers = self.new_ticket()
        answer = self.client.post(
            f"{replica.url}/tickets/{ticket}{path}", json={"text": text}, headers=headers
        )
        return ticket, answer.raise_for_status().text

    def decide(self, replica, ticket, employee, *, approved):
        headers = {"x-tenant": self.owners[ticket][0], "x-employee": employee}
        where = f"{replica.url}/tickets/{ticket}/decision"
        self.client.post(where, json={"approved": approved}, headers=headers).raise_for_status()

    def keep_asking(self, replica, stop):
        requests = [("Where is order 7?", ""), ("Where is order 8?", "/stream"), ("Where is order 404?", "")]
        while True:
            for text, path in requests:
                self.ask(replica, text, path)
            if stop.is_set():
                return


def own_log():
    whole_lines = Path("ran").read_text().split("\n")[:-1]
    return [json.loads(line) for line in whole_lines]


def wait_for_tracking(order, event):
    wanted = {"tool": "track_parcel", "order": order, "event": event}
    eventually(lambda: any(wanted.items() <= line.items() for line in own_log()), 60)


@contextmanager
def locked(database, order):
    with psycopg.connect(database) as connection:
        connection.execute("SELECT FROM orders WHERE id = %s FOR UPDATE", [order])
        yield


@contextmanager
def traffic(customers, replica):
    stop = threading.Event()
    with ThreadPoolExecutor() as threads:
        senders = [threads.submit(customers.keep_asking, replica, stop) for _ in range(2)]
        try:
            yield
        finally:
            stop.set()
        for sender in senders:
            sender.result()


def sign(secrets):
    subprocess.run(SIGNER["command"], env=environment_of(SIGNER, secrets), check=True, timeout=120)


def test_the_ledger_agrees_with_the_services_own_log_across_a_rolling_restart(url, secrets, witness):
    environment, database = environment_of(APP, secrets), secrets["support"]["database-url"]
    subprocess.run([sys.executable, "agent.py"], cwd=SERVICE, env=environment, check=True, timeout=120)
    customers = Customers()
    with ExitStack() as stack:
        stack.callback(lambda: print(Path("said").read_text()))  # pytest shows this if the test fails.
        stack.enter_context(customers.client)
        threads = stack.enter_context(ThreadPoolExecutor())

        # 1. The old release serves. Two refunds wait for a person, and one client leaves during a tool.
        old = stack.enter_context(Replica("1", environment))
        old.wait_until_ready()
        with traffic(customers, old):
            approved, answer = customers.ask(old, "Refund order 1.")
            assert "waiting for approval" in answer
            rejected, _ = customers.ask(old, "Refund order 2.")
            abandoned, headers = customers.new_ticket()
            with locked(database, ABANDONED):
                request = {"json": {"text": f"Where is order {ABANDONED}?"}, "headers": headers}
                with customers.client.stream("POST", f"{old.url}/tickets/{abandoned}/stream", **request):
                    wait_for_tracking(ABANDONED, "started")
                wait_for_tracking(ABANDONED, "cancelled")
            sign(secrets)

        # 2. The new release starts. The old one is told to stop while one of its tools is still running.
        new = stack.enter_context(Replica("2", environment))
        new.wait_until_ready()
        with traffic(customers, new):
            with locked(database, IN_FLIGHT):
                in_flight = threads.submit(customers.ask, old, f"Where is order {IN_FLIGHT}?")
                wait_for_tracking(IN_FLIGHT, "started")
                old.process.terminate()
                eventually(old.refuses_connections, 60)
            assert "the depot" in in_flight.result()[1]
            assert old.process.wait(60) == 0

            # 3. The refunds are decided in the new release, by requests that name no customer.
            customers.decide(new, approved, "employee-31", approved=True)
            customers.decide(new, rejected, "employee-32", approved=False)
        new.process.terminate()
        assert new.process.wait(60) == 0

    # Every tool that ran is in its tenant's ledger once, with its customer and with how it ended.
    recorded = calls(url)
    ended = [line for line in own_log() if line["event"] != "started"]
    assert len(own_log()) == 2 * len(ended)
    assert {line["event"] for line in ended} == {"ok", "error", "cancelled"}
    ran = Counter(
        (f"{e['tenant']}/{e['ticket']}", *customers.owners[e["ticket"]], e["tool"], e["order"], e["event"])
        for e in ended
    )
    executed = [call for call in recorded if call["status"] not in ("paused", "not_run")]
    assert ran == Counter(
        (c["conversation"], c["namespace"], c["subject"], c["tool"], c["arguments"]["order"], c["status"])
        for c in executed
    )
    assert {call["agent_version"] for call in executed} == {"1", "2"}

    # The sub-agent's calls are under the calls that asked it, and each request is one run.
    by_id = {call["call"]: call for call in recorded}
    parents = {by_id[call["parent"]]["tool"] for call in recorded if call["tool"] == "track_parcel"}
    assert parents == {"ask_shipping"}
    runs = Counter(run["status"] for run in find_runs(url))
    assert runs == {"ok": len(customers.owners) - 1, "paused": 2, "cancelled": 1}

    # Only the approved refund was paid, and each decision names the employee who made it.
    assert sql(database, "SELECT id FROM orders WHERE refunded") == [(1,)]
    decisions = {
        (call["tool"], call["arguments"]["order"], call["decision"]["verdict"], call["decision"]["approver"])
        for call in recorded
        if call["decision"]
    }
    assert decisions == {("refund", 1, "approved", "employee-31"), ("refund", 2, "rejected", "employee-32")}

    # After the next signing job, an auditor finds every row signed and witnessed.
    sign(secrets)
    Path("trust").write_text(cli("key", "--witness", witness.url).stdout)
    verdict = verify_store(url, trust="trust", witness=witness.url, require="signed,witnessed,complete")
    assert verdict, verdict
    assert "Traceback" not in Path("said").read_text()
