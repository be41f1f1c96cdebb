"""Appending to a single ledger file through the Arcaeon API."""

import fcntl
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import Disk, start_python

from arcaeon_instrument import Ledger, LedgerWriteError, digest_bytes
from arcaeon_instrument._internal.store import locks


@pytest.fixture
def ledger(tmp_path):
    ledger = Ledger(tmp_path / "new" / "log.jsonl")
    ledger.append({"n": 0})
    return ledger


def test_number_keys_verify(ledger):
    ledger.append({"by_size": {2: "a", 10: "b"}})
    assert ledger.verify()


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"x": float("nan")}, "NaN"),
        ({"chain": "mine"}, "'chain'"),
        ({"x": {1: "a", "1": "b"}}, "duplicate key"),
        ({"x": "\ud800"}, "surrogate"),
        ({"x": object()}, "not JSON"),
        ([1], "JSON object"),
    ],
)
def test_what_could_not_verify_is_refused_by_name(ledger, record, message):
    with pytest.raises(ValueError, match=message):
        ledger.append(record)
    assert ledger.verify().rows == 1


@pytest.mark.parametrize("fragment", [b'{"n": 1, "note": "caf\xc3', b"\0" * 100])
def test_a_torn_tail_is_kept_and_named(ledger, fragment):
    with ledger.path.open("ab") as file:
        file.write(fragment)
    ledger.append({"n": 1})
    _, recovered, _ = ledger
    assert ledger.verify(strict=True)
    assert (recovered["op"], recovered["digest"]) == ("recovered", digest_bytes(fragment))
    assert [path.read_bytes() for path in ledger.path.parent.glob("*.torn-*")] == [fragment]


def test_a_whole_row_with_no_line_end_is_kept(ledger):
    ledger.path.write_bytes(b"\xef\xbb\xbf" + ledger.path.read_bytes().rstrip())
    ledger.append({"n": 1})
    assert ledger.verify().ok and ledger.verify().rows == 2


@pytest.mark.parametrize("fault", ["full", "syncs_fail"])
def test_a_failed_append_is_an_error_and_is_rolled_back(ledger, monkeypatch, fault):
    before = ledger.path.read_bytes()
    disk = Disk(monkeypatch)
    setattr(disk, fault, True)
    with pytest.raises(LedgerWriteError):
        ledger.append({"n": 1})
    assert ledger.path.read_bytes() == before


def test_a_busy_lock_is_an_error_also_through_a_symlink(ledger, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "TIMEOUT_SECONDS", 0.05)
    os.symlink(ledger.path, tmp_path / "alias.jsonl")
    with open(f"{ledger.path}.lock") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(LedgerWriteError, match="locked"):
            Ledger(tmp_path / "alias.jsonl").append({"n": 1})
    assert ledger.verify().rows == 1


def test_threads_processes_and_arcaeon_share_a_file_and_readers_see_no_false_red(ledger):
    code = "from {} import Ledger; [Ledger('new/log.jsonl').append(dict(x='y' * 9000)) for _ in range(60)]"
    packages = ("arcaeon_instrument", "arcaeon.record.ledger")
    writers = [start_python(code.format(package)) for package in packages]
    with ThreadPoolExecutor(4) as pool:
        appends = [pool.submit(ledger.append, {"n": n}) for n in range(60)]
        heads = []
        while any(writer.poll() is None for writer in writers):
            heads.append(ledger.head())
    assert all(append.result() for append in appends)
    assert [writer.communicate()[1] for writer in writers] == ["", ""]
    chains = [row["chain"] for row in ledger]
    assert ledger.verify().ok and len(chains) == 181
    assert heads and all(head.ok and chains[head.rows - 1] == head.chain for head in heads)
