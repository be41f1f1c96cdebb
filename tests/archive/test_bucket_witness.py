"""A locked bucket as the witness."""

import json
import shutil
from datetime import UTC, datetime, timedelta

import pytest
import tampering
from helpers import cli, command, eventually, record, rows

from arcaeon_instrument import instrument, record_tool, uninstrument, verify_store
from arcaeon_instrument._internal.store import bucket

pytestmark = pytest.mark.extended


@pytest.fixture
def where(url):
    return f"{url}?lock-for=1d"


@pytest.mark.parametrize("tamper", tampering.MATRIX)
def test_tampering_is_a_break(store, where, tamper):
    tampering.require_a_break(store, "billing", tamper, where)


def test_a_namespace_that_was_removed_whole_is_a_break(store, where):
    record(store, 1, "billing")
    record(store, 1, "support")
    assert command("pin", "--witness", where) == 0
    tampering.drop(store, "support")
    shutil.rmtree(store / "private" / "content" / "support")
    assert command("verify") == 0 and command("verify", "--witness", where) == 1
    assert command("verify", "--witness", where, "--namespace", "billing") == 0


@pytest.mark.parametrize("tamper", ["cut ledger and checkpoints", "re-mint and re-sign", "remake the store"])
def test_deleting_and_overwriting_hides_nothing(store, s3, where, tamper):
    for _ in range(2):
        record(store, 2)
        assert command("pin", "--witness", where) == 0
    for version in s3.versions(where):
        s3.client.put_object(Bucket=version["Bucket"], Key=version["Key"], Body=b"other")
        s3.client.delete_object(Bucket=version["Bucket"], Key=version["Key"])
    printed = command("verify", "--witness", where, output=True)
    assert "billing: verified." in printed and "delete marker" in printed and "contradicting" in printed
    assert "delete marker" in command("doctor", "--witness", where, output=True)
    tampering.MATRIX[tamper](store, "billing", where)
    assert command("verify", "--witness", where) == 1


def test_a_delete_marker_alone_vouches_for_nothing(store, s3, url, where):
    record(store)
    assert command("pin", "--witness", where) == 0
    shutil.rmtree(store)
    record(store)
    assert command("pin", "--witness", f"{url}-2?lock-for=1d") == 0
    (version,) = s3.versions(f"{url}-2")
    s3.client.delete_object(Bucket=version["Bucket"], Key=version["Key"].replace("-2/", "/", 1))
    assert "replaced" in verify_store(store, witness=where).first_break


def test_two_witnessings_that_contradict_each_other_are_a_break(store, s3, where):
    record(store)
    assert command("pin", "--witness", where) == 0
    (version,) = s3.versions(where)
    s3.client.put_object(Bucket=version["Bucket"], Key=version["Key"][:-64] + "f" * 64, Body=b"")
    assert "rewritten" in verify_store(store, witness=where).first_break


def test_a_listing_gives_many_witnessings_and_is_read_to_its_end(store, s3, where, requests, monkeypatch):
    for _ in range(12):
        record(store)
        assert command("pin", "--witness", where) == 0
    assert command("pin", "--witness", where) == 0 and len(s3.versions(where)) == 12
    requests.clear()
    assert verify_store(store, witness=where).ledgers[0]["witnessed_through"] == len(rows(store))
    assert requests == ["get_object_lock_configuration", "list_object_versions", "head_object"]

    oldest = s3.versions(where)[-1]
    for _ in range(6):
        s3.client.put_object(Bucket=oldest["Bucket"], Key=oldest["Key"], Body=b"other")
        s3.client.delete_object(Bucket=oldest["Bucket"], Key=oldest["Key"])
    monkeypatch.setattr(bucket, "_PAGE", 5)
    listed = list(bucket.Bucket(where).objects("witness/", first_page=1))
    assert [len(each.versions) for each in listed] == [1] * 11 + [7]
    assert listed[-1].versions[0].id == oldest["VersionId"]


def test_instrument_publishes_to_a_bucket_with_a_default_retention(store, s3):
    where = f"s3://{s3.new_bucket(default_days=2)}/billing"
    instrument("billing", store=store, witness=where)
    record_tool(abs)(-1)
    eventually(lambda: s3.versions(where))
    uninstrument()
    printed = command("verify", "--witness", where, output=True)
    assert "billing: verified." in printed and "in compliance mode" in printed and "its provider" in printed


def test_nothing_is_published_without_a_lock(store, s3, url):
    record(store)
    plain = f"s3://{s3.new_bucket(locked=False)}?lock-for=1d"
    assert "lock-for" in cli("pin", "--witness", url).stderr and command("pin", "--witness", plain) == 1
    assert not s3.versions(url) and not s3.versions(plain)
    assert "no default retention" in command("doctor", "--witness", url, output=True)
    assert command("doctor", "--witness", plain) == 1


def test_a_record_without_a_live_lock_does_not_rule_out_a_cut(store, s3, url):
    record(store)
    assert command("archive", "--to", url, "--without-lock") == 0
    assert verify_store(store, witness=url).verified_scope == "bounded_witness_unavailable"
    (version,) = s3.versions(f"{url}/witness/")
    brief = {"Mode": "COMPLIANCE", "RetainUntilDate": datetime.now(UTC) + timedelta(seconds=3)}
    s3.client.put_object_retention(**version, Retention=brief)
    eventually(lambda: "may be gone" in json.dumps(verify_store(store, witness=url).ledgers))
    assert command("verify", "--witness", url) == 3


def test_governance_mode_is_named_as_the_weaker_one(store, where):
    record(store)
    where += "&lock-mode=governance"
    assert command("pin", "--witness", where) == 0
    assert "bypass governance" in command("verify", "--witness", where, output=True)
    printed = command("doctor", "--witness", where, output=True)
    assert "governance locks" in printed and "is on this machine" in printed
