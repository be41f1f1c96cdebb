"""Encryption in the database's append: which envelopes and data keys it accepts."""

import json
import subprocess

import psycopg
import pytest
from databases import Relay, new_user, sql
from helpers import calls, cli, command, record, verdict

from arcaeon_instrument import Recorder, RecordingError, context, record_tool
from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.encryption import ContentKey, Encrypter, clear_header, new_data_key
from arcaeon_instrument._internal.ledger.entries import Entry, encode_entry
from arcaeon_instrument._internal.store.opening import open_store

pytestmark = pytest.mark.extended

MARKER = "planted-marker"
KEYS = "SELECT wrapped_to FROM arcaeon.keyring ORDER BY 1"


@pytest.fixture
def key(url, monkeypatch):
    made = ContentKey()
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", made.as_text())
    open_store(url).create()
    sql(url, cli("database", "roles").stdout)
    return made


def encrypt_to(url, *keys):
    keyring = open_store(url).keyring()
    keyring.set_public_keys([key.public for key in keys], replacing=keyring.public_keys())


def call(recorder, subject, text=MARKER):
    with context(subject=subject):
        record_tool(lambda text: text, recorder=recorder, name="echo")(text)


def test_a_running_agent_encrypts_from_the_moment_that_there_is_a_key(server, url, key, monkeypatch):
    monkeypatch.delenv("ARCAEON_SIGNING_KEY")
    with (
        Relay(server, new_user(server, url, "agent")) as relay,
        Recorder("billing", store=relay.url) as recorder,
    ):
        call(recorder, "ann", "in the clear")
        encrypt_to(url, key)
        call(recorder, "ann")
        before = relay.round_trips
        call(recorder, "bob")
        call(recorder, "ann")
        assert relay.round_trips - before == 4
    assert [each["result"] for each in calls(url)] == ["in the clear", MARKER, MARKER, MARKER]
    assert len(sql(url, KEYS)) == 2
    dump = subprocess.check_output([server.programs / "pg_dump", url], text=True)
    assert b"in the clear".hex() in dump
    assert MARKER.encode().hex() not in dump and MARKER not in dump


def test_a_writer_gives_up_a_key_that_was_erased(server, url, key):
    encrypt_to(url, key)
    eraser = new_user(server, url, "eraser")
    with Recorder("billing") as recorder:
        call(recorder, "ann")
        (old_key,) = sql(url, "SELECT id FROM arcaeon.keyring")
        assert cli("erase", "--subject", "ann", "--reason", "asked", "--store", eraser).returncode == 0
        call(recorder, "ann")
        sql(url, "UPDATE arcaeon.keyring SET is_closed = true")
        call(recorder, "ann")
    assert old_key not in sql(url, "SELECT id FROM arcaeon.keyring")
    assert len(sql(url, "SELECT 1 FROM arcaeon.keyring WHERE NOT is_closed")) == 1
    assert [each["content"] for each in calls(url)] == ["erased", "intact", "intact"]
    assert verdict(url, strict=True)


def test_a_new_key_is_wrapped_to_the_newest_public_key_unless_that_is_unexpected(url, key, monkeypatch):
    newer = ContentKey()
    encrypt_to(url, key)
    with Recorder("billing") as recorder:
        call(recorder, "ann")
        encrypt_to(url, newer, key)
        monkeypatch.setenv("ARCAEON_CONTENT_PUBLIC_KEY", key.public)
        for refused in (lambda: call(recorder, "bob"), recorder.check):
            with pytest.raises(RecordingError, match="names another"):
                refused()
        monkeypatch.setenv("ARCAEON_CONTENT_PUBLIC_KEY", newer.public)
        call(recorder, "bob")
    assert sql(url, KEYS) == sorted([(key.public,), (newer.public,)])


@pytest.mark.parametrize("how", ["answer lost", "late"])
def test_no_envelope_lacks_its_key_when_an_answer_never_came(server, url, key, how):
    encrypt_to(url, key)
    with Relay(server, url) as relay, Recorder("billing", store=relay.url) as recorder:
        relay.spoil(b'"wrapped_to"', how)
        call(recorder, "ann")
        assert not relay.fault
        if how == "late":
            relay.deliver_late()
    assert [(each["content"], each["result"]) for each in calls(url)] == [("intact", MARKER)]


def test_the_database_stores_no_envelope_that_lacks_a_key_of_its_own_namespace_and_day(server, url, key):
    encrypt_to(url, key)
    record(url)
    agent = new_user(server, url, "agent")
    ts = clock.now()
    made = new_data_key(key.public, [])
    entry = Entry({"op": "policy"}, b"{}", salt="0" * 32)
    body, line = encode_entry(entry, ts, 0, None, "", Encrypter(lambda *_: made))
    sound = {"id": made.stored.id, "subjects": [], "wrapped_to": key.public, "wrapped": ""}

    def append(body, line, new_key=None):
        query = "SELECT size FROM arcaeon.chain_rows('billing', 1, 1, %s, %s, %s, %s, NULL, NULL)"
        return sql(agent, query, ts[:10], [body], [line], new_key and json.dumps([new_key]))[0][0]

    for namespace, day in (("other", ts[:10]), ("billing", "2020-01-01")):
        sql(
            url,
            "INSERT INTO arcaeon.keyring VALUES (%s, %s, %s, NULL, '', '')",
            namespace,
            day,
            made.stored.id,
        )
    assert append(body, line) is None
    assert append(*encode_entry(entry, ts, 0, None, "", None)) is None
    for wrong in (
        {"wrapped_to": ContentKey().public},
        {"wrapped_to": None},
        {"id": "0" * 32},
        {"id": "../x"},
    ):
        assert append(body, line, sound | wrong) is None
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="does not bind"):
        append(body, line[:60] + b"z" + line[61:], sound)
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        sql(agent, "SELECT FROM arcaeon.keyring")
    assert len(sql(url, KEYS)) == 3
    assert append(body, line, sound)


def test_no_data_key_serves_two_generations(url, key):
    """An erasure cannot see a retired generation's envelopes, so it would take their key for unneeded."""
    encrypt_to(url, key)
    with Recorder("billing") as recorder:
        call(recorder, "ann")
        assert command("rotate") == 0
        for writer in recorder.internal.writers:
            writer.checkpoint()  # This is how a running agent usually learns of the new generation.
        call(recorder, "ann")
    (_, _, retired_line), *_ = open_store(url).stored_lines("billing")
    assert command("retire", "billing", "--through", 1) == 0
    assert command("erase", "--call", calls(url)[0]["call"], "--reason", "held a password") == 0
    assert (clear_header(retired_line).key,) in sql(url, "SELECT id FROM arcaeon.keyring")
