"""Hosts whose files behave in other ways: NFS, few descriptors, an operator with sudo, a blocking guard."""

import asyncio
import errno
import fcntl
import os
import struct
import sys
from pathlib import Path

import pytest
from helpers import calls, command, ledger_of, outline, record, run_python, verdict

from arcaeon_instrument import Recorder, record_tool
from arcaeon_instrument._internal.store import files, locks
from arcaeon_instrument._internal.store.opening import open_store

OWNER = 65534


@pytest.fixture
def nfs_locks(monkeypatch):
    """Linux's NFS client turns `flock` into a lock of `fcntl`, which checks how the file was opened."""

    def flock(fd, operation):
        kinds = {fcntl.LOCK_UN: fcntl.F_UNLCK, fcntl.LOCK_EX: fcntl.F_WRLCK, fcntl.LOCK_SH: fcntl.F_RDLCK}
        kind = kinds[operation & ~fcntl.LOCK_NB]
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi", kind, 0, 0, 0, 0))

    monkeypatch.setattr(fcntl, "flock", flock)


def test_nfs_locks_serve_writers_readers_and_recovery(store, nfs_locks):
    crash = """
        import os
        from arcaeon_instrument import Recorder, record_tool

        recorder = Recorder("billing")
        with recorder.run("agent"):
            for number in range(40):
                record_tool(id, recorder=recorder)(number)
            os._exit(0)
    """
    run_python(crash)
    journals = store / "private" / "journal" / "billing"
    assert list(journals.iterdir())
    assert len(open_store(store).owners().gone()) == 1
    record(store)
    assert not list(journals.iterdir())
    assert len(calls(store)) == 41
    assert verdict(store)
    with locks.locked(locks.lock_path(ledger_of(store))):
        assert locks.is_held(locks.lock_path(ledger_of(store)))


@pytest.mark.parametrize("taken_by_the_application", [0, 95])
def test_many_tenants_with_few_descriptors(store, taken_by_the_application):
    code = """
        import os, resource, sys
        from arcaeon_instrument import Recorder, context, record_tool

        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        tool = record_tool(id, recorder=Recorder("billing", durability="os"))
        taken = [open(os.devnull) for _ in range(int(sys.argv[1]))]
        for number in range(40):
            with context(namespace=f"tenant{number}"):
                tool(number)
        if not taken:
            taken = [open(os.devnull) for _ in range(80)]
        del taken
    """
    run_python(code, taken_by_the_application)
    assert outline(store) == [("id", "ok")] * 40


@pytest.fixture
def as_root(monkeypatch):
    """Return the files that root would give to the owner. A user other than root can only pretend."""
    if os.geteuid() == 0:
        return lambda path: os.chown(path, OWNER, OWNER), lambda path: path.lstat().st_uid == OWNER
    given = set()
    real_stat, real_fstat = os.stat, os.fstat

    def with_owner(found):
        fields = list(found)
        fields[4] = OWNER if found.st_ino in given else 0
        times = {name: getattr(found, name) for name in dir(found) if name.endswith("_ns")}
        return os.stat_result(fields, times)

    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(os, "stat", lambda *args, **kwargs: with_owner(real_stat(*args, **kwargs)))
    monkeypatch.setattr(os, "fstat", lambda fd: with_owner(real_fstat(fd)))
    monkeypatch.setattr(os, "fchown", lambda fd, *_: given.add(real_fstat(fd).st_ino))
    return lambda path: given.add(real_stat(path).st_ino), lambda path: path.lstat().st_ino in given


def test_whatever_root_adds_to_a_store_belongs_to_its_owner(store, as_root):
    give, is_given = as_root
    store.mkdir()
    give(store)
    record(store, 20)
    for arguments in (
        ["log"],
        ["seal"],
        ["pin", "--witness", "pins.jsonl"],
        ["rotate", "billing"],
        ["erase", "--call", calls(store)[0]["call"], "--reason", "asked"],
    ):
        assert command(*arguments) == 0
    assert [path for path in store.rglob("*") if not is_given(path)] == []
    assert not is_given(Path("pins.jsonl"))


def test_root_keeps_a_new_store_and_what_the_owner_links_to(store, tmp_path, as_root):
    give, is_given = as_root
    give(tmp_path)
    record(store)
    assert not any(map(is_given, [store, *store.rglob("*")]))
    for path in [store, *store.rglob("*")]:
        give(path)
    roots = tmp_path / "roots"
    roots.mkdir()
    (roots / "secret").touch()
    (store / "private" / "folder").symlink_to(roots)
    (store / "private" / "link").symlink_to(roots / "secret")
    for name in ("folder/new", "link"):
        files.touch(store / "private" / name, 0o600)
    assert not any(map(is_given, roots.iterdir()))


def test_a_guard_against_blocking_stops_the_application_and_not_the_recorder(store, monkeypatch):
    def guard(real):
        def guarded(*arguments, **options):
            if asyncio._get_running_loop():
                raise RuntimeError("blocking call")
            return real(*arguments, **options)

        return guarded

    async def serve():
        with Recorder("billing", store=store) as recorder, recorder.run("agent"):
            await record_tool(asyncio.sleep, recorder=recorder)(0)
            with pytest.raises(RuntimeError, match="blocking call"):
                record_tool(os.mkdir, recorder=recorder, name="mkdir")("folder")
            recorder.call("refund", via="test", pause_key="key").pause()
            assert recorder.find_pause("key")

    for name in ("write", "mkdir", "open", "stat", "lseek"):
        monkeypatch.setattr(os, name, guard(getattr(os, name)))
    asyncio.run(serve())
    assert outline(store) == [("mkdir", "error"), ("refund", "paused"), ("sleep", "ok")]


def test_macos_falls_back_to_fsync_only_where_a_full_sync_is_not_offered(monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    synced = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    monkeypatch.setattr(os, "fsync", synced.append)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        code = errno.ENOTSUP
        files.sync_file(7)
        code = errno.EIO
        with pytest.raises(OSError):
            files.sync_file(8)
    assert synced == [7]
