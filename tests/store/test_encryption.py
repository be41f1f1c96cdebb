"""Content in a folder is encrypted, readers need the content key, and an erasure reaches copies."""

import asyncio
import json
import os
import shutil
import threading
from pathlib import Path

import pytest
from days import earlier
from helpers import (
    calls,
    cli,
    command,
    content_of,
    keyring_of,
    raw_bytes,
    reports,
    restored,
    rows,
    stored_bytes,
    verdict,
)
from traces import Receiver, made

from arcaeon_instrument import InvalidInputError, Recorder, RecordingError, context, record_tool
from arcaeon_instrument._internal.adapters.claude_code import take_event
from arcaeon_instrument._internal.ledger.encryption import ContentKey
from arcaeon_instrument._internal.reading import content_reader
from arcaeon_instrument._internal.recording.events import Outcome
from arcaeon_instrument._internal.retention.erase import Selection, carry_out, plans_for
from arcaeon_instrument._internal.store.opening import open_store

MARKER = "MARKER-7f3a"


def note(recorder, subject, text=MARKER):
    with context(subject=subject):
        record_tool(lambda text: text, recorder=recorder, name="note")(text)


def note_each(store, *subjects):
    with Recorder("billing", store=store) as recorder:
        for subject in subjects:
            note(recorder, subject, f"{MARKER} of {subject}")


def erase(*options):
    return json.loads(command("erase", *options, "--reason", "asked", "--json", output=True))


def states(store):
    return [call["content"] for call in calls(store)]


def keys_in(store):
    keyring = open_store(store).keyring()
    return [key for day in keyring.days("billing") for key in keyring.keys("billing", day)]


@pytest.fixture
def key_outside(store):
    assert command("content-key", "new", "--out", "content.key") == 0
    return Path("content.key").absolute()


# Writing


def test_no_byte_of_a_store_shows_content(store):
    async def ask():
        async with recorder.call("approve", {"text": MARKER}, via="test") as call:
            call.result = MARKER

    with Recorder("billing", store=store) as recorder:
        with context(on_behalf_of=f"{MARKER}-user", attributes={"ticket": MARKER}):
            for number in range(40):  # This is enough for a journal, and for several batches of keys.
                note(recorder, f"{MARKER}-{number}")
            asyncio.run(ask())
        assert len(calls(store, subject=f"{MARKER}-39")) == 1  # This also builds the search index.
        assert list(store.glob("private/journal/billing/*"))
        assert MARKER.encode() not in raw_bytes(store)
    assert stored_bytes(store).count(MARKER.encode()) > 160


@pytest.mark.extended
def test_no_byte_shows_the_spans_in_the_inbox_and_a_supplied_key_stays_out_of_the_store(
    store, key_outside, monkeypatch
):
    monkeypatch.setenv("ARCAEON_INBOX_KEY", "i" * 64)
    with Receiver(store) as receiver:
        receiver.post(
            made(2, 1, name="execute_tool t", arcaeon__subject="x", gen_ai__tool__call__result=MARKER)
        )
    assert MARKER.encode() not in raw_bytes(store)
    assert MARKER.encode() in stored_bytes(store / "private" / "spool")
    assert not (store / "private" / "inbox.key").exists()
    with monkeypatch.context() as patch:
        patch.delenv("ARCAEON_INBOX_KEY")
        assert "set ARCAEON_INBOX_KEY" in cli("erase", "--subject", "x", "--reason", "asked").stderr
    with Receiver(store) as receiver:
        receiver.post(made(1))
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", str(key_outside))
    assert [call["result"] for call in calls(store)] == [MARKER]


def test_a_key_serves_one_set_of_subjects_and_one_day(store, recorder):
    with earlier(1):
        note(recorder, "a")
    for subject in ("a", "b", ["a", "b"], ["b", "a"], None, "a"):
        note(recorder, subject)
    lines = [
        line for day in sorted(store.glob("private/content/*/*")) for line in day.read_text().splitlines()
    ]
    used = [json.loads(line)["key"] for line in lines]
    assert used[::2] == used[1::2]
    assert [used.index(key) // 2 for key in used[::2]] == [0, 1, 2, 3, 3, 5, 1]
    assert len({json.loads(line)["encrypted"][:16] for line in lines}) == len(lines)  # These are the nonces.


def test_an_event_loop_never_syncs_a_key(recorder, monkeypatch):
    @record_tool(recorder=recorder)
    async def tool():
        pass

    async def serve():
        for number in range(8):
            with context(subject=f"customer-{number}"):
                await tool()

    syncing, real = set(), os.fdatasync
    monkeypatch.setattr(os, "fdatasync", lambda fd: (syncing.add(threading.current_thread()), real(fd)))
    asyncio.run(serve())
    assert syncing
    assert threading.main_thread() not in syncing


def test_a_writer_notices_that_its_keys_were_deleted(store, recorder):
    note(recorder, "a")
    shutil.rmtree(keyring_of(store))
    note(recorder, "a")
    assert states(store) == ["missing", "intact"]


# Agents that cannot read


def test_without_the_private_key_everything_works_but_reading(store, key_outside, monkeypatch):
    note_each(store, "a", "b")
    assert key_outside.read_bytes().strip() not in raw_bytes(store)
    assert b"x25519-private" not in raw_bytes(store)
    assert key_outside.stat().st_mode & 0o777 == 0o600
    assert command("pin", "--witness", "pins.jsonl") == 0
    listed = cli("log")
    assert listed.returncode == 0
    assert listed.stdout.count("content encrypted") == 2
    assert "ARCAEON_CONTENT_KEY is not set" in listed.stderr
    assert "4 envelopes not checked, since the content is encrypted" in command("verify", output=True)
    assert command("verify") == 0
    assert command("verify", "--require", "complete") == 1
    assert "lacks arguments and results" in cli("pack", "--out", "pack.zip").stderr
    assert erase("--subject", "a")["keys"] == 1
    assert states(store) == ["erased", "encrypted"]
    for given in (str(key_outside), key_outside.read_text()):
        monkeypatch.setenv("ARCAEON_CONTENT_KEY", given)
        assert [call["result"] for call in calls(store)] == [None, f"{MARKER} of b"]
        assert verdict(store, strict=True, require=["complete"])


def test_an_agent_without_the_private_key_resumes_a_pause(store, key_outside, monkeypatch):
    with Recorder("billing", store=store) as recorder, context(subject=MARKER, on_behalf_of=f"{MARKER}-user"):
        recorder.call("refund", {"text": MARKER}, via="test", pause_key=MARKER).start().end(Outcome("paused"))
    with Recorder("billing", store=store) as recorder:
        paused = recorder.find_pause(MARKER)
        recorder.decide(paused, "approved", approver=f"{MARKER}-manager")
        recorder.call("refund", {"text": MARKER}, via="test", resumes=paused).start().succeed()
    assert list(store.glob("private/spool/pauses/*"))
    assert MARKER.encode() not in raw_bytes(store)
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", str(key_outside))
    _, resumed = calls(store, subject=MARKER)
    assert (resumed["subject"], resumed["on_behalf_of"]) == (MARKER, f"{MARKER}-user")
    assert erase("--subject", MARKER)["under_shared_keys"] == 0
    assert MARKER.encode() not in stored_bytes(store)


def test_a_hooks_note_shows_no_content_and_confirms_no_guess(tmp_path):
    event = {"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {"command": MARKER}}
    names = set()
    for store in (tmp_path / "one", tmp_path / "another"):
        with Recorder("billing", store=store) as recorder:
            take_event(
                json.dumps(event).encode(), recorder.namespace, recorder.store.location, lambda: recorder
            )
        assert MARKER.encode() not in raw_bytes(store)
        names.update(path.name for path in store.glob("private/spool/hooks/*"))
    assert len(names) == 2  # The name stands for the arguments, and depends on each store's subject key.


def test_the_stores_own_key_is_replaced_with_its_content_kept(store, recorder, monkeypatch):
    note(recorder, "a")
    own = (store / "private" / "content.key").read_text()
    with content_reader(open_store(store), "billing") as running:
        assert running.read_bound_by(rows(store)[1])[0] == "intact"
        assert command("content-key", "new", "--out", "content.key") == 0
        note(recorder, "a")
        assert running.read_bound_by(rows(store)[-1])[0] == "encrypted"
    assert b"x25519-private" not in raw_bytes(store)
    assert states(store) == ["encrypted"] * 2
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", "content.key")
    assert states(store) == ["intact"] * 2
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", own)
    with pytest.raises(InvalidInputError, match="wrong content key"):
        calls(store)


@pytest.mark.parametrize(
    ("given", "said"),
    [(ContentKey().as_text(), "wrong content key"), ("typo.key", "nor the path of a file")],
    ids=["another", "a typo"],
)
def test_a_wrong_key_is_named_and_never_called_altered(store, monkeypatch, given, said):
    note_each(store, "a")
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", given)
    note_each(store, "a")  # A writer does not need it.
    for name in ("verify", "log"):
        done = cli(name)
        assert done.returncode == 1
        assert said in done.stderr
        assert not any(word in done.stdout + done.stderr for word in ("altered", "roken", "BROKEN", given))


def test_a_writer_refuses_a_public_key_that_it_does_not_expect(store, key_outside, recorder, monkeypatch):
    monkeypatch.setenv("ARCAEON_CONTENT_PUBLIC_KEY", command("content-key", "show", output=True))
    note(recorder, "a")
    swapped = ContentKey().public
    (keyring_of(store) / "content.pub").write_text(swapped)
    with pytest.raises(RecordingError, match="ARCAEON_CONTENT_PUBLIC_KEY names another"):
        note(recorder, "b")
    with pytest.raises(RecordingError, match="ARCAEON_CONTENT_PUBLIC_KEY names another"):
        recorder.check()
    assert swapped not in {key.wrapped_to for key in keys_in(store)}


def test_a_new_store_takes_the_expected_key_and_makes_none(store, monkeypatch):
    key = ContentKey()
    monkeypatch.setenv("ARCAEON_CONTENT_PUBLIC_KEY", key.public)
    note_each(store, "a")
    assert b"x25519-private" not in raw_bytes(store)
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", key.as_text())
    assert states(store) == ["intact"]


def test_a_store_that_lost_its_keyring_does_not_make_a_private_key(store, key_outside):
    note_each(store, "a")
    shutil.rmtree(keyring_of(store))
    with pytest.raises(RecordingError, match="restore the keyring"):
        note_each(store, "b")
    assert b"x25519-private" not in raw_bytes(store)


# Lost and changed keys


@pytest.mark.parametrize("has_key", [True, False])
def test_a_data_key_that_no_erasure_explains_is_missing_content(store, key_outside, monkeypatch, has_key):
    note_each(store, "a", "b")
    (file,) = keyring_of(store).glob("keys/billing/*")
    file.write_text(file.read_text().partition("\n")[2])
    if has_key:
        monkeypatch.setenv("ARCAEON_CONTENT_KEY", str(key_outside))
    assert states(store) == ["missing", "intact" if has_key else "encrypted"]
    assert command("verify") == 3


def test_no_change_to_a_stored_line_or_its_key_passes(store):
    note_each(store, "a")
    (keys,) = keyring_of(store).glob("keys/billing/*")
    for file, start in ((content_of(store), 0), (keys, keys.read_bytes().index(b'"wrapped_to"'))):
        whole = file.read_bytes()
        for at in range(start, whole.index(b"\n"), 5):
            if whole[at + 1 : at + 2] != b"=":  # Base64 leaves some bits of this character unused.
                file.write_bytes(whole[:at] + (b"1" if whole[at] == ord("0") else b"0") + whole[at + 1 :])
                assert verdict(store).ok is not True, (file, at)
        file.write_bytes(whole)
    assert verdict(store).ok is True


# Erasure


def test_a_backup_with_todays_keyring_shows_everyone_but_the_erased_subject(store):
    note_each(store, "a", "b", ["a", "c"], "c", None)
    note_each(store, "a")
    backup = shutil.copytree(store, "backup")
    erased = erase("--subject", "a")
    assert (erased["keys"], erased["under_shared_keys"], erased["unencrypted"]) == (3, 0, 0)
    assert len(rows(store)[-1]["keys"]) == 3
    assert states(backup) == ["intact"] * 6
    assert states(restored(backup, store)) == ["missing", "intact", "missing", "intact", "intact", "missing"]
    shutil.copytree(store / "ledgers", "backup/ledgers", dirs_exist_ok=True)
    assert states(backup) == ["erased", "intact", "erased", "intact", "intact", "erased"]


def test_erasing_a_call_says_when_its_copies_stay_readable(store):
    note_each(store, "a", "a")
    backup = shutil.copytree(store, "backup")
    first, second = (call["call"] for call in calls(store))
    said = command("erase", "--call", first, "--reason", "asked", output=True)
    assert "Copies of 2 envelopes, such as backups, stay readable" in said
    assert states(restored(backup, store)) == ["intact", "intact"]
    assert "stay readable" not in command("erase", "--call", second, "--reason", "asked", output=True)
    assert states(restored(backup, store)) == ["missing", "missing"]


def test_old_days_lose_their_keys(store):
    with earlier(9):
        note_each(store, "a")
    note_each(store, "a")
    backup = shutil.copytree(store, "backup")
    erase("--older-than", "5d")
    assert states(restored(backup, store)) == ["missing", "intact"]


def test_a_subjects_keys_go_even_after_its_generation_was_retired(store):
    note_each(store, "a", "b", "c")
    (file,) = keyring_of(store).glob("keys/billing/*")
    *lines, _ = file.read_text().splitlines(keepends=True)
    file.write_text("".join(lines))  # A power cut took the line that gave a spare key to "c".
    backup = shutil.copytree(store, "backup")
    assert command("rotate") == command("retire", "billing", "--through", 1) == 0
    assert states(restored(backup, store)) == ["intact"] * 3
    assert erase("--subject", "a", "--subject", "c")["keys"] == 2
    assert states(restored(backup, store)) == ["missing", "intact", "missing"]


@pytest.mark.parametrize("has_hard_link", [False, True])
def test_a_writer_that_has_the_key_cached_loses_nothing(store, recorder, has_hard_link):
    note(recorder, "a", "before the search")
    if has_hard_link:
        shutil.copytree(store, "linked", copy_function=os.link)
    opened = open_store(store)
    plans = plans_for(opened, Selection(["a"]))
    note(recorder, "a", "after the search")
    (plan,) = carry_out(opened, plans)
    note(recorder, "a", "after the erasure")
    assert len(plan.places) == 4
    assert [call["result"] for call in calls(store)] == [None, None, "after the erasure"]
    assert verdict(store, strict=True, require=["complete"])


def test_a_key_stays_if_another_call_has_used_it_since_the_search(store, recorder):
    note(recorder, "a")
    opened = open_store(store)
    plans = plans_for(opened, Selection(calls=[calls(store)[0]["call"]]))
    assert plans[0].keys
    note(recorder, "a")
    (plan,) = carry_out(opened, plans)
    assert (plan.keys, plan.under_shared_keys) == ({}, 2)
    assert states(store) == ["erased", "intact"]


# Rotation


def test_rotation_makes_old_copies_of_the_keyring_useless(store, key_outside, recorder, monkeypatch):
    for subject in "abcde":
        note(recorder, subject)
    backup = shutil.copytree(store, "backup")
    erase("--subject", "a")
    assert "ARCAEON_CONTENT_KEY" in cli("content-key", "rotate", "--out", "next.key").stderr
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", str(key_outside))
    assert command("content-key", "rotate", "--out", "next.key") == 0
    for subject in "bf":
        note(recorder, subject)
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", "next.key")
    assert key_outside.read_text() not in Path("next.key").read_text()
    assert states(store) == ["erased"] + ["intact"] * 6
    with pytest.raises(InvalidInputError, match="wrong content key"):
        calls(backup)
    assert states(restored(backup, store)) == ["missing"] + ["intact"] * 4


def test_a_folder_rotates_its_own_key_beside_writers_and_readers(store, recorder):
    def write():
        while not stop.wait(0.002):
            note(recorder, os.urandom(4).hex())

    def read():
        while not stop.wait(0.002):
            seen.update(+reports(store)[0].findings.content)

    stop, seen = threading.Event(), set()
    note(recorder, "a")
    threads = [threading.Thread(target=work) for work in (write, read)]
    for thread in threads:
        thread.start()
    try:
        codes = [command("content-key", "rotate") for _ in range(5)]
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert codes == [0] * 5
    assert seen | set(states(store)) == {"intact"}
    assert len((store / "private" / "content.key").read_text().split()) == 1


def test_writers_can_be_told_the_next_key_first(store, key_outside, recorder, monkeypatch):
    current = command("content-key", "show", output=True).strip()
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", str(key_outside))
    said = command("content-key", "rotate", "--out", "next.key", "--prepare", output=True)
    following = next(word for word in said.split() if word.startswith("x25519:"))
    monkeypatch.setenv("ARCAEON_CONTENT_PUBLIC_KEY", f"{current},{following}")
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", "next.key")
    note(recorder, "a")
    assert states(store) == ["intact"]
    assert command("content-key", "rotate", "--out", "next.key") == 0
    note(recorder, "b")
    assert command("content-key", "show", output=True).strip() == following
    assert states(store) == ["intact"] * 2


def test_no_key_file_is_overwritten_or_brought_back(store, key_outside, monkeypatch):
    Path("notes.txt").write_text("mine")
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", str(key_outside))
    assert command("content-key", "rotate", "--out", "next.key") == 0
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", "next.key")
    before = raw_bytes(".")
    for out in ("notes.txt", "next.key", key_outside):
        assert command("content-key", "rotate", "--out", out) == 1
    assert command("content-key", "new", "--out", "third.key") == 1
    assert "outside the store" in cli("content-key", "rotate", "--out", store / "key").stderr
    assert raw_bytes(".") == before


def test_the_key_is_not_moved_onto_itself_when_private_is_a_link(store, tmp_path):
    note_each(store, "a")
    volume = shutil.move(store / "private", tmp_path / "volume")
    (store / "private").symlink_to(volume)
    assert "outside the store" in cli("content-key", "new", "--out", volume / "content.key").stderr
    assert [call["content"] for call in calls(store)] == ["intact"]


def test_rotating_a_copy_of_a_store_leaves_the_key_that_both_link_to(store, monkeypatch):
    note_each(store, "ann")
    link, kept = store / "private" / "content.key", Path("secrets/content.key").absolute()
    kept.parent.mkdir()
    link.rename(kept)
    link.symlink_to(kept)
    copy = shutil.copytree(store, "copy", symlinks=True)
    assert "with --out" in cli("content-key", "rotate", "--store", copy).stderr
    assert command("content-key", "rotate", "--store", copy, "--out", "next.key") == 0
    assert [call["content"] for call in calls(store)] == ["intact"]
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", "next.key")
    assert [call["content"] for call in calls(copy)] == ["intact"]


def test_after_a_lost_key_new_content_is_readable_and_the_old_is_missing(store, key_outside, monkeypatch):
    note_each(store, "a")
    key_outside.unlink()
    assert command("content-key", "new", "--out", "next.key", "--old-key-is-lost") == 0
    note_each(store, "b")
    monkeypatch.setenv("ARCAEON_CONTENT_KEY", "next.key")
    assert states(store) == ["missing", "intact"]


def test_an_exported_folder_reads_as_the_original_does(store):
    note_each(store, "a")
    assert command("export", "--out", "copy") == 0
    assert states("copy") == ["intact"]
    assert command("content-key", "new", "--out", "content.key") == 0
    assert command("export", "--out", "locked") == 0
    assert states("locked") == ["encrypted"]
