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

import buckets
import httpx
import psycopg
import pytest
import yaml
from databases import new_user, sql
from helpers import PROJECT, calls, cli, command, eventually
from witnesses import WitnessProcess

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
def witness(tmp_path, monkeypatch):
    """Each test needs a witness of its own, because their stores have the same namespaces."""
    with WitnessProcess(tmp_path / "witness") as server:
        monkeypatch.setenv("ARCAEON_WITNESS_KEY", server.key)
        yield server


@pytest.fixture
def secrets(server, url, witness, monkeypatch):
    command("database", "create")
    sql(url, command("database", "roles", output=True))
    command("content-key", "new", "--out", "content.key")
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", "content.key")  # The test reads. The manifests do not get this.
    return {
        "support": {"database-url": server.new_database()},
        "audit-agent": {
            "store": new_user(server, url, "agent"),
            "subject-key": os.environ["ARCAEON_SUBJECT_KEY"],
            "content-public-key": command("content-key", "show", output=True).strip(),
        },
        "audit-signer": {
            "store": new_user(server, url, "signer"),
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


def executions_in_own_log(customers):
    ended = [line for line in own_log() if line["event"] != "started"]
    assert len(own_log()) == 2 * len(ended)
    return Counter(
        (f"{e['tenant']}/{e['ticket']}", *customers.owners[e["ticket"]], e["tool"], e["order"], e["event"])
        for e in ended
    )


def executions_in(recorded):
    return Counter(
        (c["conversation"], c["namespace"], c["subject"], c["tool"], c["arguments"]["order"], c["status"])
        for c in recorded
        if c["status"] not in ("paused", "not_run")
    )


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


@pytest.fixture
def environment(secrets):
    """The service's variables. Its own tables have been made."""
    variables = environment_of(APP, secrets)
    subprocess.run([sys.executable, "agent.py"], cwd=SERVICE, env=variables, check=True, timeout=120)
    return variables


@pytest.fixture
def archive(monkeypatch):
    if not buckets.program():
        pytest.skip("needs SeaweedFS: run `make test-all` with micromamba installed")
    with buckets.S3Server() as s3:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in s3.environment.items():
            monkeypatch.setenv(name, value)
        yield f"s3://{s3.new_bucket(default_days=1)}/support"


def test_the_ledger_agrees_with_the_services_own_log_across_a_restart(url, secrets, environment, witness):
    database = secrets["support"]["database-url"]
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
    assert {line["event"] for line in own_log()} == {"started", "ok", "error", "cancelled"}
    assert executions_in(recorded) == executions_in_own_log(customers)
    assert {call["agent_version"] for call in recorded if call["status"] == "ok"} == {"1", "2"}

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


def test_a_year_in_miniature(server, url, secrets, environment, witness, archive):
    eraser, archiver = (("--store", new_user(server, url, role)) for role in ("eraser", "auditor"))
    customers, erased, held = Customers(), "customer-0", "customer-2"
    with Replica("1", environment) as service, customers.client:
        service.wait_until_ready()

        # 1. Record. One refund waits for a person until after the database has been lost.
        customers.ask(service, "Where is order 7?")
        customers.ask(service, "Where is order 404?")
        waiting, _ = customers.ask(service, "Refund order 1.")
        assert command("retention", "--at-least", "184d", *eraser) == command("rotate") == 0
        for _ in range(5):
            customers.ask(service, "Where is order 8?")
        sign(secrets)

        # 2. Feed. The SIEM gets every call, and no customer's id.
        fed = command("feed", "--to", "-", "--once", "--store", secrets["audit-agent"]["store"], output=True)
        assert sum(json.loads(line)["type"] == "start" for line in fed.splitlines()) == len(calls(url))
        assert "customer-" not in fed

        # 3. Archive, hold and erase. The archive has the content before it is erased.
        assert command("archive", "--to", archive, *archiver) == 0
        assert command("hold", "add", "--subject", held, "--reason", "a dispute", *eraser) == 0
        erase = ("erase", "--all-namespaces", "--reason", "a request", *eraser, "--subject")
        assert (command(*erase, held), command(*erase, erased)) == (1, 0)
        retire = ("retire", "globex", "--through", 1, "--archive", archive)
        assert command(*retire) == 1
        assert command("retention", "--at-least", "0d", "--shorten", "--namespace", "globex", *eraser) == 0
        assert command(*retire) == 0
        sign(secrets)
        assert command("archive", "--to", archive, *archiver) == 0
        tables = [f"--table=arcaeon.{name}" for name in ("keyring", "public_keys", "shelf_pauses")]
        subprocess.run(["pg_dump", "--data-only", *tables, "--file=keyring.sql", url], check=True)
        Path("trust").write_text(command("key", "--witness", witness.url, output=True))
        service.process.terminate()
        assert service.process.wait(60) == 0

    # 4. Lose the store, and restore it as the manual says.
    sql(url, "DROP SCHEMA arcaeon CASCADE")
    assert command("verify", "--witness", witness.url) == 1
    keys = server.new_database()
    assert command("database", "create", "--store", keys) == 0
    load = ["-c", "TRUNCATE arcaeon.public_keys", "-f", "keyring.sql"]
    subprocess.run(["psql", "-v", "ON_ERROR_STOP=1", keys, *load], check=True, capture_output=True)
    assert command("restore", "--from", archive, "--out", "back", "--keyring", keys, "--trust", "trust") == 0
    assert command("export", "--store", "back", "--out", url) == 0
    sql(url, command("database", "roles", output=True))
    assert command("rotate", "--witness", witness.url) == 0
    assert command(*erase, held) == 1

    # 5. The service goes on, and the refund that was waiting is still its customer's.
    customers.client = httpx.Client(timeout=60)
    with Replica("2", environment) as service, customers.client:
        service.wait_until_ready()
        customers.decide(service, waiting, "employee-31", approved=True)
        service.process.terminate()
        assert service.process.wait(60) == 0
    sign(secrets)
    ran, recorded = executions_in_own_log(customers), calls(url)
    of_erased = Counter({each: times for each, times in ran.items() if erased in each})
    assert executions_in(call for call in recorded if call["content"] == "intact") == ran - of_erased
    assert sum(call["content"] == "erased" for call in recorded) == of_erased.total() > 0

    # 6. Answer an auditor.
    Path("trust").write_text(command("key", "--witness", witness.url, output=True))
    verdict = verify_store(url, trust="trust", witness=witness.url, require="signed,witnessed,complete")
    assert verdict, verdict
    said = command("pack", "--subject", held, "--complete", "--out", "evidence.zip", output=True)
    assert said == "evidence.zip: 3 calls from acme, acme@2, acme@3.\n"
    assert command("verify-proof", "evidence.zip", "--complete", "--trust", "trust") == 0
    assert "Traceback" not in Path("said").read_text()
