import json
import time
from base64 import b64decode
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
import tampering
from helpers import checkpoints_of, cli, ledger_of, record, reports, respond, verdict, web_server
from witnesses import Litewitness, WitnessProcess

from arcaeon_instrument import Ledger, WitnessStore
from arcaeon_instrument.cli.main import commands
from arcaeon_instrument.ledger import clock
from arcaeon_instrument.proof.notes import COSIGNER, Key
from arcaeon_instrument.proof.trust import Policy


def policy_with(*witnesses, quorum="any"):
    names = [f"w{number}" for number in range(len(witnesses))]
    lines = [f"witness {name} {vkey} {url}" for name, (vkey, url) in zip(names, witnesses, strict=True)]
    logs = [line for line in cli("key").stdout.splitlines() if line.startswith("log ")]
    Path("policy").write_text(
        "\n".join([*logs, *lines, f"group some {quorum} {' '.join(names)}", "quorum some"])
    )


def refuses_a_fork(store, namespace):
    for _ in range(2):
        record(store, 150, namespace)
        assert cli("pin", "--witness", "policy").returncode == 0
    asked = cli("verify", "--witness", "policy", "--require", "witnessed")
    assert asked.returncode == 0 and "asked just now" in asked.stdout and "not ruled out" not in asked.stdout
    offline = cli("verify", "--trust", "policy", "--require", "witnessed")
    assert (
        offline.returncode == 0
        and "stored cosignatures" in offline.stdout
        and "not ruled out" in offline.stdout
    )

    tampering.remint_and_resign(store, namespace)
    assert verdict(store, trust=Policy.read("policy")).verified_scope == "bounded_unwitnessed"
    for more in (0, 5):
        record(store, more, namespace)
        assert "contradicts what it saw" in cli("pin", "--witness", "policy").stderr
        assert cli("verify", "--witness", "policy").returncode == 1
    tampering.cut_both(store, namespace)
    assert cli("verify", "--witness", "policy").returncode == 1


@pytest.mark.extended
def test_litewitness_cosigns_our_checkpoints_and_refuses_a_fork(store, tmp_path):
    record(store)
    with Litewitness(tmp_path) as lite:
        lite.enrol(cli("key").stdout.split()[1])
        public, url = lite.start()
        policy_with((Key("example.com/lite", COSIGNER, b64decode(public)[-32:]), url))
        refuses_a_fork(store, "billing")


def test_our_server_does_the_same_for_a_plain_c2sp_client(store, witness, namespace):
    record(store, 1, namespace)
    policy_with((witness.vkey, witness.url))
    assert "does not know" in cli("pin", "--witness", "policy").stderr
    cli("pin", "--witness", witness.url)
    refuses_a_fork(store, namespace)


def test_a_quorum_outlasts_one_witness_and_not_two(store, witness, namespace, tmp_path, monkeypatch):
    record(store, 1, namespace)
    cli("pin", "--witness", witness.url)
    with WitnessProcess(tmp_path / "second") as second:
        monkeypatch.setenv("ARCAEON_WITNESS_KEY", second.key)
        cli("pin", "--witness", second.url)
        with web_server(lambda request: respond(request, b"down", 503)) as down:
            members = (witness.vkey, witness.url), (second.vkey, down)
            policy_with(*members, quorum="1")
            assert (
                cli("pin", "--witness", "policy").returncode
                == cli("verify", "--witness", "policy").returncode
                == 0
            )
            policy_with(*members, quorum="all")
            assert "too few witnesses" in cli("pin", "--witness", "policy").stderr
            assert cli("verify", "--witness", "policy").returncode == 3


def test_a_false_cosignature_is_a_break(store, witness, namespace):
    record(store, 1, namespace)
    cli("pin", "--witness", witness.url)
    Path("policy").write_text(cli("key", "--witness", witness.url).stdout)
    assert "were not checked" in cli("verify").stdout and verdict(store, trust=Policy.read("policy"))
    path = checkpoints_of(store, namespace)
    before, _, cosignature = path.read_text().rpartition(" ")
    path.write_text(f"{before} {cosignature[:30]}{'B' if cosignature[30] == 'A' else 'A'}{cosignature[31:]}")
    assert "is false" in verdict(store, trust=Policy.read("policy")).first_break


def test_a_server_with_pins_alone(store):
    pinned = {}

    def answer(request):
        if request.path == "/api/pin":
            pin = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
            pinned[pin["namespace"]] = pin
        else:
            pin = pinned.get(parse_qs(urlsplit(request.path).query).get("ns", [""])[0])
        respond(request, json.dumps({"pin": pin}).encode(), 200 if pin else 404)

    record(store, 2)
    with web_server(answer) as url:
        assert cli("verify", "--witness", url).returncode == 3
        assert cli("pin", "--witness", url).returncode == cli("verify", "--witness", url).returncode == 0
        tampering.remint_and_resign(store, "billing")
        assert (
            "rewritten" in cli("pin", "--witness", url).stderr
            and cli("verify", "--witness", url).returncode == 1
        )


def test_verify_reports_the_longest_gap_and_the_rows_since(store, monkeypatch):
    start = time.time_ns() // 10**9
    for seconds in (0, 60, 660, 720):
        monkeypatch.setattr(time, "time_ns", lambda seconds=seconds: (start + seconds) * 10**9)
        record(store)
        commands.main(["pin", "--witness", "pins.jsonl"], standalone_mode=False)
    record(store)
    assert reports(store, witnesses=[WitnessStore("pins.jsonl")])[0].custody.longest_gap_seconds == 600
    said = cli("verify", "--witness", "pins.jsonl").stdout
    assert "longest gap between witnessings was 0:10:00" in said and "Not witnessed yet: 2 rows" in said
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
    pins, start = WitnessStore("pins.jsonl"), int(time.time()) - 1000

    def at(seconds):
        monkeypatch.setattr(time, "time_ns", lambda: (start + seconds) * 10**9)

    at(0)
    record(store)
    stale = Ledger(ledger_of(store)).head()
    record(store)
    for seconds in (0, 100, 200):
        at(seconds)
        pins.record("billing", stale, received_at=clock.now())
    assert reports(store, witnesses=[pins])[0].custody.longest_gap_seconds >= 1000
    at(300)
    commands.main(["pin", "--witness", "pins.jsonl"], standalone_mode=False)
    assert reports(store, witnesses=[pins])[0].custody.longest_gap_seconds == 300
