"""`doctor` finds each weakness of a set-up that was sound before, and changes nothing."""

import json
import shutil
import time
from pathlib import Path

import pytest
from helpers import cli, command, ledger_of, raw_bytes, record

from arcaeon_instrument._internal import doctor
from arcaeon_instrument._internal.adapters import attaching
from arcaeon_instrument._internal.ledger import clock

POLICY = 'version = "7"\nmode = "{}"\n[[allow]]\nprincipals = "*"\ntools = "*"\n'
ROOT = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"


@pytest.fixture
def sound(store, namespace, witness, monkeypatch):
    """This is a store on a real disk, with keys from outside, a policy, and a witness that is up to date."""
    Path("mounts").write_text(ROOT)
    Path("policy.toml").write_text(POLICY.format("enforce"))
    monkeypatch.setattr(doctor, "MOUNTS", Path("mounts"))
    monkeypatch.setattr(doctor, "CONTAINER_FILES", ())
    monkeypatch.setattr(doctor, "CONTAINER_VARIABLES", ("KUBERNETES_SERVICE_HOST",))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(doctor, "_is_on_this_machine", lambda _: False)  # Tests have no other machine.
    monkeypatch.setattr(attaching, "FRAMEWORKS", attaching.FRAMEWORKS[:1])
    monkeypatch.setenv("ARCAEON_SIGNING_KEY", "a" * 64)
    monkeypatch.setenv("ARCAEON_SUBJECT_KEY", "b" * 64)
    monkeypatch.setenv("ARCAEON_NAMESPACE", namespace)
    monkeypatch.setenv("ARCAEON_WITNESS", witness.url)
    monkeypatch.setenv("ARCAEON_POLICY", "policy.toml")
    assert command("content-key", "new", "--out", "content.key") == 0
    record(store, namespace=namespace)
    assert command("pin") == 0


def report():
    return json.loads(command("doctor", "--json", output=True))


def problems():
    """Return the text of each finding that is not good, by its level and check. Each needs a next step."""
    found = [each for each in report()["findings"] if each["level"] in ("weak", "failed")]
    assert all(each["next_step"] for each in found)
    return {(each["level"], each["check"]): each["text"] for each in found}


def test_a_sound_set_up_exits_with_0_and_is_left_as_it_was(sound, store):
    before = raw_bytes(store)
    assert command("doctor") == 0
    assert raw_bytes(store) == before
    assert report()["exposed_to"] == [threat for threat, topics in doctor.THREATS.items() if topics == ()]


def test_the_defaults_work_with_weaknesses_and_no_store_is_made(store):
    done = cli("doctor")
    protected, _, exposed = done.stdout.partition("Protected against")[2].partition("Not protected against")
    assert done.returncode == 3
    assert "Next: Run `witness`" in done.stdout
    assert "does not rebuild the hash chain" in protected
    assert "cuts a ledger short" in exposed
    assert not store.exists()


@pytest.mark.parametrize(
    ("variable", "value", "code", "check", "words"),
    [
        ("ARCAEON_WITNES", "x", 3, "Settings", "ARCAEON_WITNES is not a setting"),
        ("ARCAEON_ON_FAILURE", "continue", 3, "Settings", "even if its call cannot be recorded"),
        ("ARCAEON_DURABILITY", "os", 3, "Settings", "power cut"),
        ("ARCAEON_STORE", "", 1, "Settings", "ARCAEON_STORE is empty"),
        ("ARCAEON_POLICY", "absent.toml", 1, "Settings", "cannot be read"),
        ("ARCAEON_WITNESS_EVERY_SECONDS", "1m", 1, "Settings", "a number above zero"),
        ("ARCAEON_STORE", "policy.toml/store", 1, "Store", "Calls cannot be recorded"),
        ("KUBERNETES_SERVICE_HOST", "set", 3, "Disk", "container's own disk"),
        ("ARCAEON_SIGNING_KEY", "", 3, "Signing", "kept in the store"),
        ("ARCAEON_SIGNING_KEY", "c" * 64, 3, "Signing", "another key"),
        ("ARCAEON_SUBJECT_KEY", "c" * 64, 1, "Subject key", "another subject key"),
        ("ARCAEON_SIGNING_KEY", "b" * 64, 3, "Subject key", "also the signing key"),
        ("ARCAEON_WITNESS", "", 3, "Witness", "No witness"),
        ("ARCAEON_WITNESS_KEY", "revoked", 3, "Witness", "could not be asked"),
    ],
)
def test_one_wrong_variable_is_found(sound, monkeypatch, variable, value, code, check, words):
    monkeypatch.setenv(variable, value)
    assert command("doctor") == code
    assert words in problems()["failed" if code == 1 else "weak", check]


@pytest.mark.parametrize(
    ("mounts", "words"),
    [
        ("1 0 0:9 / / rw shared:1 - overlay overlay rw", "container's own disk"),
        ("2 1 0:9 / {store} rw - tmpfs tmpfs rw", "in memory"),
        ("2 1 8:1 /pods/7/volumes/kubernetes.io~empty-dir/a {store} rw - ext4 /dev/sda1 rw", "emptyDir"),
        ("1 0 0:9 / / rw - overlay overlay rw\n2 1 8:2 / {store} rw - ext4 /dev/sdb rw", None),
        ("2 1 0:9 / {store}-other rw - tmpfs tmpfs rw", None),
    ],
)
def test_the_disk_under_the_store_is_judged(sound, store, mounts, words):
    Path("mounts").write_text(ROOT + mounts.format(store=store))
    found = problems()
    assert words in found["weak", "Disk"] if words else not found


@pytest.mark.parametrize("place", ["server", "pin file"])
def test_a_witness_on_this_machine_protects_against_nobody(witness, monkeypatch, place):
    monkeypatch.setenv("ARCAEON_WITNESS", witness.url if place == "server" else "pins.jsonl")
    assert "is on this machine" in problems()["weak", "Witness"]
    assert not any("cuts a ledger" in threat for threat in report()["protected_against"])


def test_rows_that_the_witness_has_not_seen_count_only_once_they_are_overdue(
    sound, store, namespace, monkeypatch
):
    record(store, namespace=namespace)
    assert not problems()
    monkeypatch.setattr(doctor, "_OVERDUE_SECONDS", 0)
    assert "have waited" in problems()["weak", "Witness"]
    command("pin")
    assert not problems()


@pytest.mark.parametrize("later", ["rows", "a generation"])
def test_a_store_that_is_older_than_what_the_witness_saw_fails(sound, store, namespace, later):
    shutil.copytree(store, "backup")
    record(store, namespace=namespace) if later == "rows" else command("rotate")
    command("pin")
    shutil.rmtree(store)
    shutil.copytree("backup", store)
    assert "that are not here" in problems()["failed", "Witness"]
    assert report()["protected_against"] == []


def test_a_second_replica_with_a_store_of_its_own_is_noticed(sound, namespace, monkeypatch):
    monkeypatch.setenv("ARCAEON_STORE", "other-replica")
    record("other-replica", namespace=namespace)
    assert "from another store" in problems()["weak", "Witness"]


def test_a_missing_ledger_fails(sound, store, namespace):
    ledger_of(store, namespace).unlink()
    assert "are missing" in problems()["failed", "Store"]


def test_a_row_from_the_future_shows_a_wrong_clock(sound, store, namespace, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(clock, "now", lambda: clock.timestamp(time.time_ns() + 3600 * 10**9))
        record(store, namespace=namespace)
    assert "behind the newest row" in problems()["weak", "Clock"]


def test_the_clock_is_compared_with_the_witness(sound, witness, monkeypatch):
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + 300)
    assert f"ahead of {witness.url}" in problems()["weak", "Clock"]


def test_a_policy_that_only_observes_is_a_weakness(sound):
    Path("policy.toml").write_text(POLICY.format("observe"))
    assert "stops no call" in problems()["weak", "Policy"]


def test_a_framework_that_we_cannot_attach_to_fails(sound, monkeypatch):
    moved = attaching.FRAMEWORKS[0]._replace(adapter="moved")
    monkeypatch.setattr(attaching, "FRAMEWORKS", (moved,))
    assert "cannot be recorded" in problems()["failed", "Frameworks"]


def test_it_says_who_can_read_the_content(sound, monkeypatch):
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", "content.key")
    assert "This host has the private key" in problems()["weak", "Content key"]
    assert command("content-key", "rotate", "--out", "next.key") == 0
    assert "not this store's key" in problems()["weak", "Content key"]
    monkeypatch.delenv("ARCAEON_CONTENT_KEY")
    monkeypatch.setenv("ARCAEON_STORE", "another")
    assert "kept in the store" in problems()["weak", "Content key"]


def test_it_says_what_to_back_up(sound, store):
    advice = " ".join(each["text"] for each in report()["findings"] if each["check"] == "Backups")
    assert f"copy {store / 'private' / 'keyring'} to another place" in advice
    assert "the private content key" in advice
