"""Publishing to each kind of witness, and asking it."""

import json
import os
import shutil
import time
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
import tampering
from helpers import (
    checkpoints_of,
    cli,
    ledger_of,
    record,
    reports,
    respond,
    stored_bytes,
    verdict,
    web_server,
)
from witnesses import LenientWitness, Litewitness, WitnessProcess

from arcaeon_instrument import Ledger, WitnessError, WitnessStore
from arcaeon_instrument._internal.cli.main import commands
from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.proof.http import Connection
from arcaeon_instrument._internal.proof.notes import COSIGNER, Key
from arcaeon_instrument._internal.proof.trust import TrustFile
from arcaeon_instrument._internal.proof.witnesses.publishing import publish, witnesses_named
from arcaeon_instrument._internal.store.opening import open_store


def command(*arguments):
    """Run a command in this process, and return its exit status."""
    return commands.main(list(map(str, arguments)), standalone_mode=False) or 0


def write_trust_file(*witnesses, quorum="any"):
    """Write trust.txt, with the store's keys and these witnesses, each given as a key and a URL."""
    names = [f"w{number}" for number in range(len(witnesses))]
    lines = [f"witness {name} {vkey} {url}" for name, (vkey, url) in zip(names, witnesses, strict=True)]
    logs = [line for line in cli("key").stdout.splitlines() if line.startswith("log ")]
    Path("trust.txt").write_text(
        "\n".join([*logs, *lines, f"group some {quorum} {' '.join(names)}", "quorum some"])
    )


def refuses_a_fork(store, namespace, status_after_tampering):
    for _ in range(2):
        record(store, 150, namespace)
        assert cli("pin", "--witness", "trust.txt").returncode == 0
    asked = cli("verify", "--witness", "trust.txt", "--require", "witnessed")
    assert asked.returncode == 0 and "asked just now" in asked.stdout and "not ruled out" not in asked.stdout
    offline = cli("verify", "--trust", "trust.txt", "--require", "witnessed")
    assert offline.returncode == 0
    assert "stored cosignatures" in offline.stdout and "not ruled out" in offline.stdout

    # A cut that leaves an earlier cosignature shows at every witness.
    shutil.copytree(store, "whole")
    lines = checkpoints_of(store, namespace).read_bytes().splitlines(keepends=True)[:-2]
    checkpoints_of(store, namespace).write_bytes(b"".join(lines))
    os.truncate(ledger_of(store, namespace), json.loads(lines[-1])["length"])
    assert cli("verify", "--witness", "trust.txt").returncode == 1
    shutil.copytree("whole", store, dirs_exist_ok=True)

    tampering.remint_and_resign(store, namespace)
    assert verdict(store, trust=TrustFile.read("trust.txt")).verified_scope == "bounded_unwitnessed"
    for more in (0, 5):
        record(store, more, namespace)
        assert "contradicts what it saw" in cli("pin", "--witness", "trust.txt").stderr
        assert cli("verify", "--witness", "trust.txt").returncode == status_after_tampering
    tampering.cut_both(store, namespace)
    assert cli("verify", "--witness", "trust.txt").returncode == status_after_tampering


@pytest.mark.extended
def test_litewitness_cosigns_our_checkpoints_and_refuses_a_fork(store, tmp_path):
    record(store)
    with Litewitness(tmp_path) as lite:
        lite.enrol(cli("key").stdout.split()[1])
        public, url = lite.start()
        write_trust_file((Key("example.com/lite", COSIGNER, b64decode(public)[-32:]), url))
        # It serves no checkpoints, so it cannot be asked safely once the stored cosignatures are gone.
        refuses_a_fork(store, "billing", status_after_tampering=3)


def test_our_server_does_the_same_for_a_plain_c2sp_client(store, witness, namespace):
    record(store, 1, namespace)
    write_trust_file((witness.vkey, witness.url))
    assert "does not know" in cli("pin", "--witness", "trust.txt").stderr
    cli("pin", "--witness", witness.url)
    refuses_a_fork(store, namespace, status_after_tampering=1)


@pytest.fixture
def lenient(store):
    """A lenient witness, which trust.txt lists, beside a store with one call."""
    record(store)
    with LenientWitness() as witness:
        write_trust_file((witness.vkey, witness.url))
        yield witness


@pytest.mark.parametrize("get_status", [None, 405, 500])
def test_asking_does_not_plant_a_checkpoint(lenient, get_status):
    lenient.get_status = get_status
    assert [command("verify", "--witness", "trust.txt") for _ in range(2)] == [3, 3]
    if get_status != 500:
        assert command("rotate", "--witness", "trust.txt") == 0
    assert not lenient.held and set(lenient.requests) == {"GET"}


def test_asking_does_not_restore_what_a_witness_has_lost(lenient):
    assert command("pin", "--witness", "trust.txt") == 0
    lenient.held.clear()
    assert command("verify", "--witness", "trust.txt") == 3
    assert not lenient.held


@pytest.mark.parametrize("get_status", [None, 405])
def test_asking_does_not_move_a_witness_on(store, lenient, get_status):
    lenient.get_status = get_status
    assert command("pin", "--witness", "trust.txt") == 0
    before = dict(lenient.held)
    record(store, 2)
    (report,) = reports(store, witnesses=witnesses_named("trust.txt"))
    assert report.verdict.ok and report.attestation.truncation_ruled_out_through == 4
    assert lenient.held == before


def test_a_served_checkpoint_that_is_stale_hides_no_cut(store, lenient):
    command("pin", "--witness", "trust.txt")
    lenient.stale = dict(lenient.held)
    shutil.copytree(store, "early")
    record(store, 2)
    command("pin", "--witness", "trust.txt")
    assert command("verify", "--witness", "trust.txt", "--require", "witnessed") == 0
    assert command("verify", "early", "--witness", "trust.txt") == 1


def test_a_size_alone_does_not_vouch_for_rows(store, lenient):
    """The holder rewrites the rows after the first cosignature, and keeps their number."""
    lenient.get_status = 405
    command("pin", "--witness", "trust.txt")
    shutil.copytree(store, "fork")
    record(store, 2)
    record("fork", 2)
    command("pin", "--witness", "trust.txt")
    assert command("verify", "--witness", "trust.txt") == 0
    assert command("verify", "fork", "--witness", "trust.txt") == 3


def test_a_served_checkpoint_counts_only_with_the_listed_key(store, lenient):
    command("pin", "--witness", "trust.txt")
    write_trust_file((LenientWitness().vkey, lenient.url))
    assert command("verify", "--witness", "trust.txt") == 3


def test_asking_changes_neither_our_server_nor_a_pin_file(store, tmp_path, monkeypatch):
    with WitnessProcess(tmp_path / "outside" / "witness") as server:
        monkeypatch.setenv("ARCAEON_WITNESS_KEY", server.key)
        pins = tmp_path / "outside" / "pins.jsonl"
        record(store)
        assert command("pin", "--witness", server.url, "--witness", pins) == 0
        record(store)
        record(store, namespace="unpublished")
        write_trust_file((server.vkey, server.url))
        before = held_by(server), pins.read_bytes()
        assert [command("verify", "--witness", each) for each in (server.url, pins, "trust.txt")] == [3, 3, 3]
        assert (held_by(server), pins.read_bytes()) == before


def held_by(server):
    """Return the bytes of our server's database, with its write-ahead log."""
    return [(server.folder / name).read_bytes() for name in ("witness.db", "witness.db-wal")]


def test_publishing_again_stores_nothing_anywhere(store, lenient, tmp_path, monkeypatch):
    with WitnessProcess(tmp_path / "witness") as server:
        monkeypatch.setenv("ARCAEON_WITNESS_KEY", server.key)
        names = [server.url, "pins.jsonl", "trust.txt"]

        def publish_to(name):
            """Each call has a store and a client of its own, as another process would."""
            return publish(open_store(store), LedgerName("billing"), *witnesses_named(name))

        def publish_concurrently():
            with ThreadPoolExecutor(6) as pool:
                assert set(pool.map(publish_to, sorted(names * 6))) == {4}
            return stored_bytes(store / "ledgers"), held_by(server), Path("pins.jsonl").read_bytes()

        first = publish_concurrently()
        assert checkpoints_of(store).read_text().count('"cosigned"') == 2
        assert len(WitnessStore("pins.jsonl").history("billing")) == 1
        assert publish_concurrently() == first


def test_an_ml_dsa_witness_is_checked_online_and_offline(store):
    record(store)
    with LenientWitness(mldsa=True) as witness:
        write_trust_file((witness.vkey, witness.url))
        assert command("pin", "--witness", "trust.txt") == 0
        assert command("verify", "--witness", "trust.txt", "--require", "witnessed") == 0
    assert command("verify", "--trust", "trust.txt", "--require", "witnessed") == 0


@pytest.mark.parametrize(
    ("status", "retry_after", "pause"),
    [
        (429, "3600", 3600),
        (503, "120", 120),
        (429, lambda: formatdate(time.time() + 600, usegmt=True), 600),
        (429, lambda: time.asctime(time.gmtime(time.time() + 600)), 600),
        (429, None, 60),
        (429, "soon", 60),
        (429, "9" * 400, 86_400),
    ],
    ids=["seconds", "503", "date", "old date format", "absent", "malformed", "huge"],
)
def test_nothing_is_sent_until_retry_after_has_passed(monkeypatch, status, retry_after, pause):
    with LenientWitness() as witness:
        value = retry_after() if callable(retry_after) else retry_after
        witness.refusal = status, {"Retry-After": value} if value else {}
        connection = Connection(witness.url)
        monotonic = time.monotonic
        for later, requests in ((0, 1), (pause - 10, 1), (pause + 10, 2)):
            monkeypatch.setattr(time, "monotonic", lambda later=later: monotonic() + later)
            with pytest.raises(WitnessError, match=f"answered {status}"):
                connection.request("GET", "/")
            assert len(witness.requests) == requests


def test_a_second_store_is_told_at_once_and_does_not_harm_the_first(store, witness, namespace):
    for folder in (store, "second"):
        record(folder, 1, namespace)
    assert command("pin", "--witness", witness.url, "--witness", "pins.jsonl") == 0
    for where in (witness.url, "pins.jsonl"):
        refused = cli("pin", "--store", "second", "--witness", where)
        assert refused.returncode == 1 and "a namespace of its own" in refused.stderr
        assert command("verify", "--witness", where) == 0
        assert command("verify", "second", "--witness", where) == 1
    command("rotate")
    assert command("pin", "--witness", witness.url) == 0


def test_a_store_that_takes_over_is_witnessed_and_still_called_replaced(store, witness, namespace):
    record(store, 1, namespace)
    command("pin", "--witness", witness.url)
    store.rename("earlier")
    record(store, 1, namespace)
    assert "--take-over" in cli("pin", "--witness", witness.url).stderr
    assert command("pin", "--witness", witness.url, "--take-over") == 0
    command("rotate")
    assert command("pin", "--witness", witness.url) == 0
    assert "replaced" in verdict(store, witnesses=witnesses_named(witness.url)).first_break
    assert command("verify", "earlier", "--witness", witness.url) != 0


def test_a_quorum_outlasts_one_witness_and_not_two(store, witness, namespace, tmp_path, monkeypatch):
    record(store, 1, namespace)
    cli("pin", "--witness", witness.url)
    with WitnessProcess(tmp_path / "second") as second:
        monkeypatch.setenv("ARCAEON_WITNESS_KEY", second.key)
        cli("pin", "--witness", second.url)
        with web_server(lambda request: respond(request, b"down", 503)) as down:
            members = (witness.vkey, witness.url), (second.vkey, down)
            write_trust_file(*members, quorum="1")
            assert cli("pin", "--witness", "trust.txt").returncode == 0
            assert cli("verify", "--witness", "trust.txt").returncode == 0
            write_trust_file(*members, quorum="all")
            assert "too few witnesses" in cli("pin", "--witness", "trust.txt").stderr
            assert cli("verify", "--witness", "trust.txt").returncode == 3


def test_a_false_cosignature_is_a_break(store, witness, namespace):
    record(store, 1, namespace)
    cli("pin", "--witness", witness.url)
    Path("trust.txt").write_text(cli("key", "--witness", witness.url).stdout)
    assert "were not checked" in cli("verify").stdout and verdict(store, trust=TrustFile.read("trust.txt"))
    path = checkpoints_of(store, namespace)
    before, _, cosignature = path.read_text().rpartition(" ")
    path.write_text(f"{before} {cosignature[:30]}{'B' if cosignature[30] == 'A' else 'A'}{cosignature[31:]}")
    assert "is false" in verdict(store, trust=TrustFile.read("trust.txt")).first_break


def test_a_server_with_pins_alone(store):
    pinned = {}
    posts = []

    def answer(request):
        if request.path == "/api/pin":
            pin = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
            pinned[pin["namespace"]] = pin
            posts.append(pin)
        else:
            pin = pinned.get(parse_qs(urlsplit(request.path).query).get("ns", [""])[0])
        respond(request, json.dumps({"pin": pin}).encode(), 200 if pin else 404)

    record(store, 2)
    with web_server(answer) as url:
        assert cli("verify", "--witness", url).returncode == 3
        assert not posts
        assert [command(each, "--witness", url) for each in ("pin", "pin", "verify")] == [0, 0, 0]
        assert len(posts) == 1
        tampering.remint_and_resign(store, "billing")
        assert "rewritten" in cli("pin", "--witness", url).stderr
        assert cli("verify", "--witness", url).returncode == 1


def test_verify_reports_the_longest_wait_of_a_row_and_not_idle_time(store, monkeypatch):
    start = time.time_ns() // 10**9

    def at(seconds):
        monkeypatch.setattr(time, "time_ns", lambda: (start + seconds) * 10**9)

    for written, witnessed in ((0, 60), (5000, 5600), (9000, 9001)):
        at(written)
        record(store)
        at(witnessed)
        command("pin", "--witness", "pins.jsonl")
    record(store)
    assert reports(store, witnesses=[WitnessStore("pins.jsonl")])[0].attestation.longest_gap_seconds == 600
    said = cli("verify", "--witness", "pins.jsonl").stdout
    assert "a row waited for a witness was 0:10:00" in said and "Not witnessed yet: 2 rows" in said
    assert cli("verify", "--witness", "pins.jsonl", "--require", "witnessed").returncode == 1


def test_a_witness_that_cannot_be_asked_is_never_a_green(store, witness, namespace, monkeypatch):
    record(store, 1, namespace)
    cli("pin", "--witness", witness.url, "--witness", "pins.jsonl")
    monkeypatch.delenv("ARCAEON_WITNESS_KEY")
    done = cli("verify", "--witness", witness.url)
    assert done.returncode == 3 and "ARCAEON_WITNESS_KEY" in done.stdout
    assert cli("verify", "--witness", "absent.jsonl").returncode == 3
    Path("pins.jsonl").write_text(Path("pins.jsonl").read_text().replace('"rows": 4', '"rows": 3'))
    assert cli("verify", "--witness", "pins.jsonl").returncode == 1
    assert "is not a witness" in cli("pin", "--witness", "witness.example.com").stderr


def test_a_gap_lasts_until_a_witnessing_covers_the_rows(store, monkeypatch):
    pins = WitnessStore("pins.jsonl")
    start = int(time.time()) - 1000

    def at(seconds):
        monkeypatch.setattr(time, "time_ns", lambda: (start + seconds) * 10**9)

    at(0)
    record(store)
    stale = Ledger(ledger_of(store)).head()
    record(store)
    for seconds in (0, 100, 200):
        at(seconds)
        pins.record("billing", stale, received_at=clock.now())
    assert reports(store, witnesses=[pins])[0].attestation.longest_gap_seconds >= 1000
    at(300)
    command("pin", "--witness", "pins.jsonl")
    assert reports(store, witnesses=[pins])[0].attestation.longest_gap_seconds == 300
