"""`check()`, `instrument()` and `doctor` tell what a database would do with a call."""

import json
import logging
import os

import pytest
from databases import PASSWORD, Server, sql
from helpers import command, record

from arcaeon_instrument import Recorder, RecordingError, instrument
from arcaeon_instrument._internal import doctor

pytestmark = pytest.mark.extended


@pytest.fixture(autouse=True)
def without_frameworks(monkeypatch):
    monkeypatch.delitem(doctor.CHECKS, "Frameworks")


def user_with(role, server, url):
    name = f"u{os.urandom(4).hex()}"
    sql(url, f"CREATE USER {name} PASSWORD '{PASSWORD}'" + (f" IN ROLE {role}" if role else ""))
    return server.url(url.rpartition("/")[2], name)


def set_up(url):
    command("database", "create")
    sql(url, command("database", "roles", output=True))


def findings(url, level):
    found = json.loads(command("doctor", "--json", "--store", url, output=True))["findings"]
    return " ".join(each["text"] for each in found if each["level"] == level)


def test_checking_an_empty_database_leaves_it_empty(url):
    Recorder("billing").check()
    assert command("doctor") == 3
    assert not sql(url, "SELECT FROM pg_namespace WHERE nspname = 'arcaeon'")


def test_a_user_who_cannot_make_the_schema_is_told_who_can(server, url):
    with pytest.raises(RecordingError, match="database create"):
        Recorder("billing", store=user_with(None, server, url)).check()


def test_only_a_role_that_may_append_is_ready(server, url):
    set_up(url)
    agent = user_with("arcaeon_agent", server, url)
    record(url)
    Recorder("billing", store=agent).check()
    with pytest.raises(RecordingError, match="arcaeon_agent"):
        Recorder("billing", store=user_with("arcaeon_auditor", server, url)).check()
    assert "owns the ledgers" in findings(url, "weak")
    assert "owns the ledgers" not in findings(agent, "weak")
    assert not findings(agent, "failed")
    assert "agrees with the database" in findings(agent, "ok")


def test_a_read_only_database_is_not_ready(url):
    record(url)
    with pytest.raises(RecordingError, match="read-only"):
        Recorder("billing", store=f"{url}?options=-cdefault_transaction_read_only%3Don").check()


def test_a_wrong_password_is_reported_at_the_start_and_not_quoted(url, caplog):
    instrument("billing", store=url.replace(PASSWORD, "Wr0ng-one"))
    (error,) = [each.getMessage() for each in caplog.records if each.levelno == logging.ERROR]
    assert "password authentication failed" in error
    assert "Wr0ng-one" not in error


def test_a_host_with_another_subject_key_or_none_is_noticed(url, monkeypatch):
    record(url)
    monkeypatch.setenv("ARCAEON_SUBJECT_KEY", "c" * 64)
    assert "another subject key" in findings(url, "failed")
    monkeypatch.delenv("ARCAEON_SUBJECT_KEY")
    assert "no subject key" in findings(url, "weak")
    record(url, namespace="support")
    monkeypatch.setenv("ARCAEON_SUBJECT_KEY", "b" * 64)
    assert "support was begun by a host" in findings(url, "weak")


def test_a_signing_job_that_has_stopped_is_noticed(url, monkeypatch):
    record(url)
    monkeypatch.delenv("ARCAEON_SIGNING_KEY")
    record(url)
    assert "another host signs" in findings(url, "ok")
    assert "for a signature" not in findings(url, "weak")
    monkeypatch.setattr(doctor, "_OVERDUE_SECONDS", 0)
    assert "for a signature" in findings(url, "weak")


def test_readiness_follows_the_server_through_a_restart(keys):
    with Server() as server, Recorder("billing", store=server.url()) as recorder:
        record(server.url())
        recorder.check()
        server.kill()
        server.start()
        recorder.check()
        server.kill()
        with pytest.raises(RecordingError):
            recorder.check()
        assert command("doctor", "--store", server.url()) == 1
        server.start()
        recorder.check()
