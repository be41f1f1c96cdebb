"""A database with a content key: what its dumps show, erasing, and rotating the key."""

import json
import subprocess
import threading
from pathlib import Path

import pytest
from databases import new_user, sql
from helpers import calls, cli, command, verdict
from traces import Receiver, made

from arcaeon_instrument import InvalidInputError, Recorder, RecordingError, context, record_tool
from arcaeon_instrument._internal.ledger.encryption import ContentKey
from arcaeon_instrument._internal.retention.erase import Selection, carry_out, plans_for
from arcaeon_instrument._internal.store.opening import open_store

pytestmark = pytest.mark.extended

MARKER = "MARKER-7f3a"
# These are the options of docs/operations.md.
RECORDS = ("--exclude-table-data=arcaeon.keyring", "--exclude-table-data=arcaeon.parcels")
KEYRING = ("--data-only", "--table=arcaeon.keyring", "--table=arcaeon.public_keys")


@pytest.fixture
def users(server, url):
    """Gives the database a content key, and returns a URL for each role."""
    assert command("content-key", "new", "--out", "content.key") == 0
    sql(url, command("database", "roles", output=True))
    return {role: new_user(server, url, role) for role in ("agent", "signer", "auditor", "eraser")}


@pytest.fixture
def agent(users):
    with Recorder("billing", store=users["agent"]) as recorder:
        yield recorder


def note(recorder, subject, text=MARKER):
    with context(subject=subject):
        record_tool(lambda text: text, recorder=recorder, name="note")(text)


def erase(store, *options):
    return json.loads(
        command("erase", *options, "--store", store, "--reason", "asked", "--json", output=True)
    )


def states(store):
    return [call["content"] for call in calls(store)]


def dump(server, url, *options):
    return subprocess.run(
        [server.programs / "pg_dump", *options, url], capture_output=True, check=True
    ).stdout


def shows(data, text):
    return text.encode() in data or text.encode().hex().encode() in data


def test_no_dump_and_no_log_shows_content(server, url, users, agent, monkeypatch):
    marker = f"{MARKER}-in-{url.rpartition('/')[2]}"
    note(agent, f"{marker}-subject", marker)
    with Receiver(users["signer"]) as receiver:
        receiver.post(made(2, 1, name="execute_tool t", gen_ai__tool__call__result=marker))
        assert sql(url, "SELECT count(*) FROM arcaeon.parcels") == [(1,)]
        assert not shows(dump(server, url), marker)
        receiver.post(made(1))
    assert not shows(dump(server, url), marker)
    assert not any(shows(file.read_bytes(), marker) for file in server.folder.glob("data/pg_wal/0*"))
    assert not shows(dump(server, url), Path("content.key").read_text().strip()[-64:])
    assert states(users["auditor"]) == ["encrypted"] * 2
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", "content.key")
    assert [call["result"] for call in calls(users["auditor"])] == [marker] * 2


def test_a_running_agent_encrypts_from_the_moment_that_there_is_a_key(server, url, monkeypatch):
    with Recorder("billing", store=url) as recorder:
        note(recorder, "a", "from-before")
        assert "stays unencrypted" in cli("content-key", "new", "--out", "content.key").stderr
        note(recorder, "a", "from-after")
    assert shows(dump(server, url), "from-before")
    assert not shows(dump(server, url), "from-after")
    erased = erase(url, "--subject", "a")
    assert (erased["keys"], erased["unencrypted"]) == (1, 2)
    assert not shows(dump(server, url), "from-before")
    assert verdict(url, strict=True)


def test_a_backup_with_todays_keyring_shows_everyone_but_the_erased_subject(
    server, url, users, agent, monkeypatch
):
    for subject in ("a", "b", ["a", "c"], "c"):
        note(agent, subject)
    backup = dump(server, url, *RECORDS)
    assert erase(users["eraser"], "--subject", "a")["keys"] == 2
    restored = server.new_database()
    emptying = b"TRUNCATE arcaeon.keyring, arcaeon.public_keys;\n"
    for script in (backup, emptying + dump(server, url, *KEYRING)):
        psql = [server.programs / "psql", "--set=ON_ERROR_STOP=1", restored]
        subprocess.run(psql, input=script, capture_output=True, check=True)
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", "content.key")
    assert states(restored) == ["missing", "intact", "missing", "intact"]
    assert states(url) == ["erased", "intact", "erased", "intact"]


def test_a_writer_that_has_the_key_cached_loses_nothing(url, users, agent, monkeypatch):
    note(agent, "a", "before the search")
    eraser = open_store(users["eraser"])
    plans = plans_for(eraser, Selection(["a"]))
    note(agent, "a", "after the search")
    carry_out(eraser, plans)
    note(agent, "a", "after the erasure")
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", "content.key")
    assert [call["result"] for call in calls(url)] == [None, None, "after the erasure"]
    assert verdict(url, require=["complete"])


def test_erasing_and_rotating_beside_busy_writers(url, users, monkeypatch):
    def write(name):
        with Recorder("billing", store=users["agent"]) as recorder:
            while not stop.wait(0.002):
                for subject in ("a", f"{name}-{len(written)}"):
                    note(recorder, subject)
                written.append(name)

    stop, written = threading.Event(), []
    with Recorder("billing", store=users["agent"]) as recorder:
        note(recorder, "a")
    writers = [threading.Thread(target=write, args=[name]) for name in "xy"]
    for thread in writers:
        thread.start()
    try:
        monkeypatch.setenv("ARCAEON_CONTENT_KEY", "content.key")
        for number in range(4):
            erase(users["eraser"], "--subject", "a")
            assert command("content-key", "rotate", "--out", f"{number}.key") == 0
            monkeypatch.setenv("ARCAEON_CONTENT_KEY", f"{number}.key")
    finally:
        stop.set()
        for thread in writers:
            thread.join()
    assert set(states(url)) == {"intact", "erased"}
    others = [call["content"] for call in calls(url) if str(call["subject"])[:2] in ("x-", "y-")]
    assert others == ["intact"] * len(written)
    assert verdict(url, require=["complete"])
    assert len(sql(url, "SELECT DISTINCT wrapped_to FROM arcaeon.keyring")) == 1


@pytest.mark.parametrize("swapped", [True, False], ids=["swapped", "removed"])
def test_a_writer_refuses_a_public_key_that_it_does_not_expect(server, url, agent, monkeypatch, swapped):
    monkeypatch.setenv("ARCAEON_CONTENT_PUBLIC_KEY", command("content-key", "show", output=True))
    note(agent, "a")
    sql(url, "UPDATE arcaeon.public_keys SET keys = %s", [ContentKey().public] if swapped else [])
    with pytest.raises(RecordingError, match="ARCAEON_CONTENT_PUBLIC_KEY names another"):
        note(agent, "b")
    assert len(calls(url)) == 1


def test_calls_of_a_host_without_the_subject_key_are_erased_with_the_content_key(url, users, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("ARCAEON_SUBJECT_KEY")
        with Recorder("billing", store=users["agent"]) as recorder:
            for subject in "ab":
                note(recorder, subject)
    with pytest.raises(InvalidInputError, match="set ARCAEON_CONTENT_KEY"):
        plans_for(open_store(url), Selection(["a"]))
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", "content.key")
    assert erase(url, "--subject", "a")["keys"] == 1
    assert states(url) == ["erased", "intact"]
