"""Archiving and restoring, against a real server that enforces locks."""

import gzip
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import tampering
from botocore.exceptions import ClientError
from databases import Server
from days import date, earlier, record_runs
from helpers import (
    DATA,
    calls,
    cli,
    command,
    content_of,
    eventually,
    ledger_of,
    raw_bytes,
    record,
    rows,
    run_python,
    start_python,
    stored_bytes,
)
from opentelemetry.sdk.trace import TracerProvider

from arcaeon_instrument import (
    ArchiveExporter,
    BucketError,
    LedgerSpanProcessor,
    Recorder,
    context,
    record_tool,
    verify_store,
)
from arcaeon_instrument._internal.archive import segments, upload
from arcaeon_instrument._internal.archive.upload import Archiver
from arcaeon_instrument._internal.ledger.canonical import chain_body
from arcaeon_instrument._internal.ledger.chain import seal
from arcaeon_instrument._internal.ledger.encryption import clear_header
from arcaeon_instrument._internal.retention.erase import Selection, carry_out, plans_for
from arcaeon_instrument._internal.store.bucket import Bucket
from arcaeon_instrument._internal.store.opening import open_store

pytestmark = pytest.mark.extended


def archive(url, *options):
    return command("archive", "--to", url, "--lock-for", "1d", *options)


def archived(url, *options):
    return json.loads(command("archive", "--to", url, "--lock-for", "1d", "--json", *options, output=True))


def restore(url, *options, out="restored"):
    return json.loads(command("restore", "--from", url, "--out", out, "--json", *options, output=True))


def record_for(store, *people, namespace="billing"):
    with Recorder(namespace, store=store) as recorder:
        tool = record_tool(lambda note: note, recorder=recorder, name="write")
        for person in people:
            with context(subject=person):
                tool(f"the secret of {person}")


def erase(person, *options):
    assert command("erase", "--subject", person, "--reason", "asked", *options) == 0


def notes_in(store):
    return [call["result"] for call in calls(store) if call["result"]]


def everything_in(s3, url):
    bodies = map(s3.read, s3.versions(url))
    return b"".join(gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body for body in bodies)


def vandalise(s3, url):
    """Do all that the writer's credentials allow: write over every object, and delete it both ways."""
    for version in s3.versions(url):
        name = {"Bucket": version["Bucket"], "Key": version["Key"]}
        s3.client.put_object(**name, Body=segments.pack([]))
        s3.client.delete_object(**name)
        s3.client.put_object(**name, Body=b"garbage")
        s3.client.delete_object(**name)
        with pytest.raises(ClientError):
            s3.client.delete_object(**version)


AGENT = """
    import select, sys
    from arcaeon_instrument import ArchiveExporter, Recorder, context, record_tool

    recorder = Recorder("billing", store=sys.argv[1])
    exporter = ArchiveExporter(recorder, sys.argv[2], lock_for="7y", every_seconds=0.2)
    tool = record_tool(lambda note: note, recorder=recorder, name="write")
    number = 0
    while not select.select([sys.stdin], [], [], 0.01)[0]:
        number += 1
        person = ("ann", "bob", "cy")[number % 3]
        with context(subject=person):
            print(tool(f"note {number} of {person}."), flush=True)
    assert exporter.force_flush()
"""


def test_a_store_survives_its_deletion_and_the_writers_credentials(store, s3, url, monkeypatch):
    record_runs(store, days_ago=2)
    assert command("seal") == 0
    agent = start_python(AGENT, store, url, stdin=-1)
    try:
        for _ in range(3):
            written = ledger_of(store).stat().st_size
            eventually(lambda at=written: ledger_of(store).stat().st_size > at + 9000, 60)
            assert archive(url) == 0
        assert command("rotate") == 0
        eventually(lambda: ledger_of(store, "billing@2").stat().st_size > 9000, 60)
    finally:
        out, complaints = agent.communicate("stop")
    assert (agent.returncode, complaints) == (0, "")
    notes = out.splitlines()
    erase("bob")
    assert archive(url) == 0
    ledgers = {path.name: path.read_bytes() for path in (store / "ledgers").glob("*.jsonl")}
    seals = raw_bytes(store / "days")
    secrets = [path.read_bytes().strip() for path in (store / "private").glob("*.key")]
    secrets += [
        json.loads(line)["wrapped"].encode() for line in raw_bytes(store / "private/keyring/keys").split()
    ]
    shutil.copytree(store / "private" / "keyring", "keyring")
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", (store / "private" / "content.key").read_text())
    uploaded = everything_in(s3, url)
    assert len(secrets) > 3 and not any(each in uploaded for each in (*secrets, b" of ann", b'"data":'))

    shutil.rmtree(store)
    vandalise(s3, url)
    done = cli("restore", "--from", url, "--out", "restored", "--keyring", "keyring")

    assert done.returncode == 0, done.stdout + done.stderr
    assert "delete marker" in done.stderr and "contradicting version" in done.stderr
    assert {path.name: path.read_bytes() for path in Path("restored/ledgers").glob("*.jsonl")} == ledgers
    assert raw_bytes("restored/days") == seals
    assert [each for each in notes_in("restored") if isinstance(each, str)] == [
        note for note in notes if "bob" not in note
    ]
    assert any("bob" in note for note in notes) and b"of bob" not in stored_bytes("restored")
    checked = cli("verify", "restored", "--witness", url, "--require", "witnessed,complete")
    assert checked.returncode == 0 and "delete marker" in checked.stdout


def test_an_old_keyring_does_not_bring_back_what_was_erased(store, url):
    record_for(store, "ann", "bob", ["ann", "cy"])
    assert archive(url) == 0
    shutil.copytree(store, "old")
    erase("bob")
    assert command("erase", "--call", calls(store)[0]["call"], "--reason", "a mistake") == 0
    assert archive(url) == 0
    result = restore(url, "--keyring", "old")
    assert result["erased"] == result["ledgers"][0]["content"]["erased"] == 4
    assert notes_in("restored") == ["the secret of ['ann', 'cy']"]
    assert len(raw_bytes("restored/private/keyring/keys").splitlines()) == 1


def test_the_notes_about_pauses_come_back_with_the_keyring_of_a_whole_store(store, url):
    record(store)
    open_store(store).key_values("pauses").write("waiting", b"[]")
    assert command("archive", "--to", url, "--lock-for", "1d") == 0
    for part in ("private/keyring", "private/spool/pauses"):
        shutil.copytree(store / part, Path("backup", part))
    shutil.copy(store / "private/content.key", "backup/private")
    restore = ("restore", "--from", url, "--keyring", "backup", "--out")
    assert command(*restore, "whole") == command(*restore, "part", "--namespace", "billing") == 0
    assert [open_store(each).key_values("pauses").names() for each in ("whole", "part")] == [["waiting"], []]


def test_days_that_were_swept_stay_erased(store, url):
    with earlier(9):
        record_for(store, "ann")
    record_for(store, "bob")
    assert archive(url) == 0
    shutil.copytree(store, "old")
    assert command("erase", "--older-than", "5d", "--reason", "age") == 0
    assert archive(url) == 0
    assert restore(url, "--keyring", "old")["erased"] == 2 and notes_in("restored") == ["the secret of bob"]
    assert restore(url, "--keyring", store, out="current")["ok"]


def test_without_the_keyring_it_verifies_and_the_keyring_can_be_added_later(store, url, monkeypatch):
    record_for(store, "ann")
    assert archive(url) == 0
    result = restore(url)
    assert result["ok"] and result["ledgers"][0]["content"]["encrypted"] == 2 and not notes_in("restored")
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", str(store / "private" / "content.key"))
    assert command("verify", "restored") == 3
    shutil.copytree(store / "private" / "keyring", "restored/private/keyring")
    assert command("verify", "restored") == 0 and notes_in("restored") == ["the secret of ann"]


def test_format_1_is_encrypted_on_the_way_and_an_erasure_destroys_those_keys(store, s3, url, tmp_path):
    shutil.copytree(DATA / "format-1", tmp_path, dirs_exist_ok=True)
    before = raw_bytes(store / "private")
    assert archived(url, "--dry-run")["envelopes"] and raw_bytes(store / "private") == before
    assert archive(url) == 0
    assert b"customer-812" in before and b"customer-812" not in everything_in(s3, url)
    result = restore(url, "--keyring", store)
    assert [each["verified_scope"] for each in result["ledgers"]] == [
        "bounded_retired",
        "full",
        "full",
        "full",
    ]
    assert calls("restored") == calls(store) and raw_bytes("restored/days") == raw_bytes(store / "days")

    erase(
        "customer-812"
    )  # The archive does not hear of this, so only the loss of the keys can hide the content.
    assert restore(url, "--keyring", store, out="later")["left_out"]
    assert b"customer-812" in stored_bytes("restored") and b"customer-812" not in stored_bytes("later")


@pytest.mark.parametrize("erased", ["before the keys are stored", "after that, with an earlier plan"])
def test_an_erasure_beside_the_archiver_leaves_no_key_to_format_1(
    store, s3, url, tmp_path, monkeypatch, erased
):
    shutil.copytree(DATA / "format-1", tmp_path, dirs_exist_ok=True)
    opened = open_store(store)
    plans = plans_for(opened, Selection(["customer-812"]))
    places = {place.digest.rpartition(":")[2] for plan in plans for place in plan.places}
    encrypt = upload._LateEncrypter.encrypt

    def encrypt_and_erase(self, row, place, envelope):
        line = encrypt(self, row, place, envelope)
        if plans and clear_header(line).digest in places:
            carry_out(opened, [plans.pop() for _ in range(len(plans))])
        return line

    if erased.startswith("before"):
        monkeypatch.setattr(upload._LateEncrypter, "encrypt", encrypt_and_erase)
    assert archive(url) == 0
    carry_out(opened, plans)

    headers = [clear_header(line.removeprefix(b"e ")) for line in everything_in(s3, url).splitlines()]
    keys = raw_bytes(store / "private" / "keyring")
    readable = {header.digest for header in headers if header and header.key.encode() in keys}
    assert places and readable and readable.isdisjoint(places)


def test_a_database_is_archived_like_a_folder(s3, url, monkeypatch):
    monkeypatch.setenv("ARCAEON_SIGNING_KEY", "a" * 64)
    monkeypatch.setenv("ARCAEON_SUBJECT_KEY", "b" * 64)
    with Server() as server:
        database = server.new_database()
        monkeypatch.setenv("ARCAEON_STORE", database)
        record_for(database, "ann", "bob")
        assert archive(url) == 1 and not s3.versions(url)
        assert command("content-key", "new", "--out", "content.key") == 0
        monkeypatch.setenv("ARCAEON_CONTENT_KEY", "content.key")
        record_for(database, "bob", "cy")
        assert command("rotate") == 0 and archive(url) == 0
        assert b"the secret" not in everything_in(s3, url)
        assert command("retire", "billing", "--through", 1) == 0
        assert command("verify", "--witness", url) == 3 and archive(url) == 0
        assert command("verify", "--witness", url) == 0
        assert restore(url, "--keyring", database)["ok"]
        assert notes_in("restored") == [f"the secret of {each}" for each in ("ann", "bob", "bob", "cy")]
        erase("bob")
        assert command("verify") == 0 and archive(url) == 0
        assert restore(url, "--keyring", database, out="later")["erased"] == 4
        assert notes_in("later") == ["the secret of ann", "the secret of cy"]


def test_a_lock_is_never_chosen_for_the_user(store, s3, url):
    record(store)
    plain = f"s3://{s3.new_bucket(locked=False)}"
    assert "no Object Lock" in cli("archive", "--to", plain, "--lock-for", "7y").stderr
    assert "--lock-for" in cli("archive", "--to", url).stderr
    planned = archived(url, "--dry-run")
    assert planned["rows"] == len(rows(store)) and not s3.versions(url) and not s3.versions(plain)
    assert archived(url)["bytes"] == planned["bytes"]
    assert command("archive", "--to", plain, "--without-lock") == 0
    assert restore(plain)["ok"] and command("verify", "--witness", plain) == 3


@pytest.mark.parametrize(
    ("options", "mode", "days"),
    [([], "COMPLIANCE", 3), (["--lock-for", "7y", "--lock-mode", "governance"], "GOVERNANCE", 7 * 366)],
)
def test_every_object_gets_the_lock_that_was_chosen(store, s3, options, mode, days):
    url = f"s3://{s3.new_bucket(default_days=3)}"
    record_runs(store, days_ago=1)
    assert command("seal") == 0 and command("archive", "--to", url, *options) == 0
    locks = [s3.client.get_object_retention(**each)["Retention"] for each in s3.versions(url)]
    due = datetime.now(UTC) + timedelta(days)
    assert len(locks) == 5 and {lock["Mode"] for lock in locks} == {mode}
    assert all(abs(lock["RetainUntilDate"] - due) < timedelta(minutes=5) for lock in locks)


@pytest.mark.parametrize("is_stored", [False, True])
def test_it_resumes_after_each_request_that_fails(store, url, monkeypatch, is_stored):
    monkeypatch.setattr(segments, "FULL_SEGMENT_BYTES", 4000)
    record_runs(store, 3, days_ago=1)
    assert command("seal") == 0
    add, attempts = Bucket.add, []

    def failing_every_other_time(self, *arguments):
        attempts.append(arguments[0])
        if is_stored or len(attempts) % 2:
            add(self, *arguments)
        if is_stored or not len(attempts) % 2:
            raise BucketError("the connection was lost")
        return True

    with monkeypatch.context() as patched:
        patched.setattr(Bucket, "add", failing_every_other_time)
        eventually(lambda: archive(url) == 0, 120)
    assert len(set(attempts)) > 6
    result = restore(url, "--keyring", store)
    assert result["ok"] and not result["disturbances"] and calls("restored") == calls(store)


def test_archivers_that_race_store_each_row_once(store, s3, url, monkeypatch):
    monkeypatch.setattr(segments, "FULL_SEGMENT_BYTES", 6000)
    record(store, 20)
    archivers = [Archiver(open_store(store), Bucket(url, lock_for="1d")) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(Archiver.archive, archivers))
    assert sum(each.rows for each in results) == len(rows(store)) and not any(
        each.failures for each in results
    )
    assert len({each["Key"] for each in s3.versions(url)}) == len(s3.versions(url))
    assert restore(url, "--keyring", store)["ok"] and calls("restored") == calls(store)


def test_cost_follows_the_new_rows(store, url, requests, recorder):
    tool = record_tool(id, recorder=recorder)
    exporter = ArchiveExporter(recorder, url, lock_for="1d")
    counts = []
    for _ in range(3):
        tool(1)
        requests.clear()
        assert exporter.force_flush()
        counts.append(len(requests))
    requests.clear()
    assert exporter.force_flush() and not requests and counts[1:] == [5, 5]
    exporter.shutdown()


def test_a_program_that_ends_at_once_is_archived(store, url):
    code = """
        import sys
        from arcaeon_instrument import ArchiveExporter, Recorder, record_tool

        recorder = Recorder("billing", store=sys.argv[1])
        ArchiveExporter(recorder, sys.argv[2], lock_for="1d")
        record_tool(abs, recorder=recorder)(-1)

        # A loaded machine may need longer for the last round than a program usually waits.
        from arcaeon_instrument._internal.exporters import periodic
        periodic.SHUTDOWN_SECONDS = 100
    """
    run_python(code, store, url)
    assert restore(url, "--keyring", store)["ok"] and calls("restored") == calls(store)


def test_an_agent_goes_on_while_its_bucket_refuses(s3, recorder, caplog):
    exporter = ArchiveExporter(recorder, "s3://no-such-bucket", lock_for="1d")
    tool = record_tool(abs, recorder=recorder)
    assert tool(-1) == 1 and not exporter.force_flush() and tool(-2) == 2
    assert "Archiving to s3://no-such-bucket" in caplog.text
    exporter.shutdown()


@pytest.mark.parametrize("tamper", [tampering.cut_both, tampering.remint_and_resign, tampering.remint])
def test_a_changed_ledger_is_not_archived_over_the_original(store, s3, url, tamper):
    for _ in range(2):
        record(store, 2)
        assert archive(url) == 0
    original, versions = ledger_of(store).read_bytes(), s3.versions(url)
    tamper(store, "billing")
    assert archive(url) == 1 and s3.versions(url) == versions
    assert restore(url)["ok"] and ledger_of("restored").read_bytes() == original


def test_names_and_rows_that_were_planted_are_reported_and_not_restored(store, s3, url):
    record_for(store, "ann")
    assert archive(url) == 0
    Path("trust.txt").write_text(command("key", output=True))
    bucket = Bucket(url, lock_for="1d")
    first = next(bucket.objects(segments.STORES)).name
    digests = [row["artefact"]["digest"] for row in rows(store) if "artefact" in row]
    forged, _ = seal(rows(store)[-1]["chain"], chain_body({"op": "erased", "digests": digests, "ts": "2999"}))
    bucket.add(first.replace("9.gz", "8.gz"), segments.pack([segments.ROW + forged.strip()]))
    bucket.add(first.replace("9.gz", "7.gz"), b"garbage")
    bucket.add(first.replace("/billing/", "/%2e%2e/"), b"garbage")
    bucket.add(f"{first.partition('/ledgers/')[0]}/seals/days/2020-01-01.json/{'0' * 64}", b"garbage")

    assert archive(url) == 1
    assert restore(url, "--keyring", store, out="wary")["ok"] is None and not notes_in("wary")
    result = restore(url, "--keyring", store, "--trust", "trust.txt")
    assert result["ok"] is None and len(result["left_out"]) == 3 and "%2e" in result["disturbances"][0]
    assert verify_store("restored", trust="trust.txt") and calls("restored") == calls(store)


def test_some_namespaces_and_times(store, url):
    for days_ago in (6, 4, 2):
        with earlier(days_ago):
            record_for(store, f"day-{days_ago}")
            record_for(store, "other", namespace="support")
            assert command("seal") == 0
        with earlier(days_ago - 1):
            assert command("rotate") == 0
    assert command("seal") == 0 and archive(url) == 0

    def restored(*options):
        shutil.rmtree("restored", ignore_errors=True)
        result = restore(url, "--keyring", store, "--namespace", "billing", *options)
        assert result["ok"], result
        return [note.removeprefix("the secret of ") for note in notes_in("restored")]

    assert restored() == ["day-6", "day-4", "day-2"]
    assert restored("--since", date(4)) == ["day-4", "day-2"]
    assert command("verify", "restored", "--namespace", "billing") == 1
    assert restored("--since", date(4), "--until", date(3)) == ["day-4"]
    assert restore(url, "--until", date(5), out="early")["ok"] and command("verify", "early") == 0
    erase("day-6")
    assert archive(url) == 0
    assert "day-6" not in restored("--until", date(5))
    assert command("restore", "--from", url, "--out", "none", "--namespace", "typo") == 1


def retire_two_generations(store, url):
    record_for(store, "ann", "bob", "cy")
    assert command("rotate") == 0 and archive(url) == 0
    erase("cy")
    assert command("rotate") == 0
    assert "is not known to be archived" in cli("retire", "billing", "--through", 2).stderr
    assert archive(url) == 0 and command("retire", "billing", "--through", 2) == 0
    assert not ledger_of(store).exists()


def test_retired_generations_are_verified_in_the_archive(store, s3, url):
    retire_two_generations(store, url)
    assert [row["archive"] for row in rows(store, "billing@3") if row["op"] == "retired"] == [url, url]
    result = verify_store(store, require="complete")
    assert result and [each["ledger"] for each in result.ledgers] == ["billing", "billing@2", "billing@3"]
    assert (result.ledgers[0]["content"]["intact"], result.ledgers[0]["content"]["erased"]) == (4, 2)
    assert command("verify", "--no-archives") == 3
    # The row that names the archive has to meet the standard that was asked for.
    assert command("verify", "--witness", url) == 3
    assert archive(url) == 0 and command("verify", "--witness", url) == 0

    shutil.copytree(store, "old")
    erase("bob")
    vandalise(s3, url)
    result = verify_store(store)
    assert result and result.ledgers[0]["content"]["erased"] == 4 and "delete marker" in str(result.ledgers)
    assert archive(url) == 0
    assert restore(url, "--keyring", "old")["erased"] == 4 and notes_in("restored") == ["the secret of ann"]
    assert restore(url, "--keyring", store, out="current")["ok"]

    shutil.rmtree(store / "private" / "keyring" / "keys")
    assert verify_store(store).ledgers[0]["content"]["missing"] == 2


def test_a_trust_file_that_is_printed_after_a_retirement_covers_the_archive(store, url):
    for _ in range(2):
        record(store)
        assert command("rotate") == 0
    assert command("archive", "--to", url, "--lock-for", "1d") == 0
    assert command("retire", "billing", "--through", 2) == 0
    Path("trust").write_text(command("key", output=True))
    assert command("verify", "--trust", "trust", "--require", "signed") == 0
    assert command("restore", "--from", url, "--out", "back", "--keyring", store, "--trust", "trust") == 0
    assert len(calls("back")) == 2


def test_an_archive_that_has_lost_rows_never_verifies(store, s3):
    url = f"s3://{s3.new_bucket()}"
    record(store)
    assert command("archive", "--to", url, "--without-lock") == 0 and command("rotate") == 0
    assert command("archive", "--to", url, "--without-lock") == 0
    assert command("retire", "billing", "--through", 1) == 0 and command("verify") == 0
    last, first = [each for each in s3.versions(url) if "/ledgers/billing/1/" in each["Key"]]
    s3.client.delete_object(**last)
    assert command("verify") == 1
    s3.client.delete_object(**first)
    assert command("verify") == 3


def test_an_archive_that_cannot_be_asked_leaves_a_generation_unchecked(store, url, monkeypatch):
    retire_two_generations(store, url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up-and-wrong")
    done = cli("verify")
    assert done.returncode == 3 and "could not be fetched" in done.stdout
    assert command("rotate") == 0 and command("retire", "billing", "--through", 3) == 1
    assert command("retire", "billing", "--through", 3, "--without-archive") == 0


def test_a_destroyed_key_does_not_excuse_the_content_of_someone_else(store):
    record_for(store, "ann", "bob")
    erase("bob")
    (destroyed,) = next(row["keys"] for row in rows(store) if row["op"] == "erased")
    path = content_of(store)
    path.write_bytes(b'{"key":"' + destroyed.encode() + path.read_bytes()[40:])
    assert verify_store(store).ledgers[0]["content"]["missing"] == 1


def test_erase_reaches_an_archived_call_that_got_its_subject_late(store, url):
    with Recorder("billing", store=store) as recorder:
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(LedgerSpanProcessor(recorder))
        tool = record_tool(lambda note: note, recorder=recorder, name="write")
        tool("the secret of nobody")
        for person in ("ann", "bob", "cy"):  # Only the first shares a key with the call above.
            with provider.get_tracer("test").start_as_current_span("request") as root:
                tool(f"the secret of {person}")
                root.set_attribute("arcaeon.subject", person)
    assert command("rotate") == archive(url) == command("retire", "billing", "--through", 1) == 0
    shutil.copytree(store, "old")
    erase("ann")
    erase("bob")
    assert command("verify") == archive(url) == 0
    assert restore(url, "--keyring", "old")["erased"] == 6
    assert restore(url, "--keyring", store, out="current")["ok"]
    assert notes_in("restored") == notes_in("current") == ["the secret of nobody", "the secret of cy"]
