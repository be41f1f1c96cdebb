"""Anchors from services that behave as the real ones do: pools of calendars, and lax authorities."""

import re
import shutil
import ssl

import pytest
from days import authority, calendar, date, record_runs
from helpers import cli, respond, web_server
from hypothesis import given
from hypothesis import strategies as st
from rfc3161_client import decode_timestamp_response

from arcaeon_instrument._internal.proof import anchors
from arcaeon_instrument._internal.proof.http import Connection
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument.errors import InvalidInputError, WitnessError

needs_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")


@pytest.fixture
def update(store):
    """Seal two days. Return a function that anchors them, and gives their statuses and the failures."""
    record_runs(store, days_ago=2)
    cli("seal")

    def update(*calendars):
        index, failures = anchors.Anchors(calendars).bring_up_to_date(open_store(store))
        return [day.ots.status for day in index.values()], failures

    return update


def test_a_pools_stamp_is_upgraded_at_a_calendar_on_the_allow_list(update, monkeypatch):
    with calendar() as real, calendar(pool_of=[real.url]) as pool:
        monkeypatch.setattr(anchors, "PUBLIC_CALENDARS", re.compile(re.escape(real.url)))
        assert update(pool.url) == update(pool.url) == (["pending"] * 2, [])
        real.height = 800_000
        assert update(pool.url) == (["attested"] * 2, [])


def test_a_calendar_that_is_not_followed_is_named_and_never_asked(update):
    with calendar() as other, calendar(pool_of=[other.url]) as pool:
        other.height = 800_000
        for _ in range(2):
            statuses, (failure,) = update(pool.url)
            assert statuses == ["pending"] * 2 and f"{other.url}, which is not followed" in failure
        assert other.asked == 0
        assert update(pool.url, other.url) == (["attested"] * 2, [])


def test_one_followed_calendar_is_enough_and_the_other_gets_a_warning(update, caplog):
    with calendar() as other, calendar(pool_of=[other.url]) as pool, calendar() as named:
        assert update(pool.url, named.url) == (["pending"] * 2, [])
        assert caplog.text.count(f"{other.url}, which is not followed") == 1


def test_a_calendar_that_is_down_is_asked_once_in_a_round(update):
    with calendar() as service:
        update(service.url)
        service.up = False
        asked = service.asked
        assert update(service.url) == (["pending"] * 2, [])
        assert service.asked == asked + 1


@pytest.mark.parametrize(
    ("url", "is_followed"),
    [
        ("https://alice.btc.calendar.opentimestamps.org", True),
        ("https://finney.calendar.eternitywall.com", True),
        ("https://btc.calendar.catallaxy.com", True),
        ("http://alice.btc.calendar.opentimestamps.org", False),
        ("https://alice.btc.calendar.opentimestamps.org.example", False),
        ("https://alice.btc.calendar.opentimestamps.org:8443", False),
        ("https://other.example/a.calendar.opentimestamps.org", False),
        ("https://a.calendar-opentimestamps.org", False),
    ],
)
def test_the_allow_list_matches_whole_hosts(url, is_followed):
    assert bool(anchors.PUBLIC_CALENDARS.fullmatch(url)) is is_followed


def with_status(status):
    """Return a function that replaces a reply's status, which is "granted"."""
    return lambda reply: reply.replace(b"\x30\x03\x02\x01\x00", b"\x30\x03\x02\x01" + bytes([status]), 1)


@needs_openssl
@pytest.mark.parametrize("status", [0, 1], ids=["granted", "granted with modifications"])
def test_a_token_with_its_certificates_in_any_order_is_stored_as_it_came_and_verifies(
    store, tmp_path, status
):
    folder = tmp_path / "tsa"
    sent = []

    def alter(reply):
        certificates = [
            ssl.PEM_cert_to_DER_cert((folder / name).read_text()) for name in ("tsa.pem", "root.pem")
        ]
        start = min(map(reply.index, certificates))
        descending = b"".join(sorted(certificates, reverse=True))
        sent.append(with_status(status)(reply[:start] + descending + reply[start + len(descending) :]))
        return sent[-1]

    record_runs(store, days_ago=1)
    with authority(folder, alter=alter) as url:
        assert cli("seal", "--tsa", url).returncode == 0
    file = store / "days" / f"{date(1)}.json"
    assert [file.with_suffix(".tsr").read_bytes()] == sent
    with pytest.raises(ValueError, match="InvalidSetOrdering"):
        decode_timestamp_response(sent[0])
    assert cli("verify-anchor", file, "--tsa-root", folder / "root.pem").returncode == 0

    # The last bytes belong to the signature.
    file.with_suffix(".tsr").write_bytes(sent[0][:-1] + bytes([sent[0][-1] ^ 1]))
    assert cli("verify-anchor", file, "--tsa-root", folder / "root.pem").returncode == 1


@needs_openssl
def test_a_rejection_is_no_token(tmp_path):
    with (
        authority(tmp_path / "tsa", alter=with_status(2)) as url,
        pytest.raises(WitnessError, match="status is 02"),
    ):
        anchors.request_token(b"day", Connection(url))


@needs_openssl
def test_a_damaged_token_is_refused_or_gives_the_same_time(tmp_path):
    with authority(tmp_path / "tsa") as url:
        token = anchors.request_token(b"day", Connection(url))
    roots = (tmp_path / "tsa" / "root.pem").read_bytes()
    stamped_at = anchors.time_in_token(token, b"day", roots)

    @given(st.integers(0, 80), st.binary(max_size=3), st.integers(0, 3))
    def check(at, inserted, removed):
        try:
            seconds = anchors.time_in_token(token[:at] + inserted + token[at + removed :], b"day", roots)
        except InvalidInputError:
            return
        assert seconds == stamped_at

    check()


def test_an_answer_that_is_not_der_is_no_token():
    with (
        web_server(lambda request: respond(request, b"<html>")) as url,
        pytest.raises(WitnessError, match="DER"),
    ):
        anchors.request_token(b"day", Connection(url))
