"""A machine that can lose power, or fail a chosen file system call."""

import builtins
import errno
import io
import os
import re
import stat
import threading
from pathlib import Path

from helpers import calls, raw_bytes, reports, rows

from arcaeon_instrument import Recorder, context, record_tool
from arcaeon_instrument._internal.recording import background
from arcaeon_instrument._internal.store import files


class Agent:
    """An agent that notes each effect of its tool. The ledger has to account for every one."""

    def __init__(self, store, effects=None, **options):
        self.recorder = Recorder("billing", store=store, **options)
        self.effects = [] if effects is None else effects
        self._tool = record_tool(
            lambda effect, padding: self.effects.append(effect), recorder=self.recorder, name="act"
        )

    def act(self, times=1, padding=0):
        for _ in range(times):
            self._tool(f"effect-{os.urandom(6).hex()}", "x " * (padding // 2))

    def act_for(self, subject):
        """A new subject needs a new data key."""
        with context(subject=subject):
            self.act()


def recorded(store):
    return [call["arguments"]["effect"] for call in calls(store) if "effect" in (call["arguments"] or ())]


def keyless(store):
    """Return the data keys that some envelope names, even a torn one, and that the keyring lacks."""
    private = Path(store) / "private"
    envelopes = raw_bytes(private / "content") + raw_bytes(private / "journal")
    named = re.findall(rb'\{"key":"([0-9a-f]{32})"', envelopes)
    files = private.glob("keyring/keys/*/*.jsonl")
    whole_line = rb'(?m)^\{"id":"([0-9a-f]{32})"[^\0\n]*\}\n'
    return set(named) - {key for file in files for key in re.findall(whole_line, file.read_bytes())}


def assert_sound(store, effects, *, may_have_a_hole=False):
    """Let a writer recover the store. Then check that each effect has one record, all in one generation."""
    agent = Agent(store)
    agent.act()
    agent.recorder.close()
    found = recorded(store)
    assert not {*effects, *agent.effects} - set(found) and len(found) == len(set(found))
    ledger, *others = reports(store)
    assert [report.name for report in others if report.name.startswith("billing")] == []
    assert all(report.verdict.ok is True for report in (ledger, *others)), (ledger, others)
    gaps = {row["reason"] for row in rows(store) if row["op"] == "gap"}
    assert gaps <= ({"rows_torn"} if may_have_a_hole else set())


class Power:
    """Remembers which bytes and names have been synced under `root`. It switches background syncs off."""

    def __init__(self, monkeypatch, root):
        self.root = Path(root)
        self.root.mkdir(exist_ok=True)
        self.before_sync = lambda: None
        self.synced = []
        self._lock = threading.RLock()
        self._kept = {}  # For each inode, this has a file's bytes or a folder's names.
        self._open = {}  # Files stay open, so that no inode number is used twice.
        monkeypatch.setattr(os, "fdatasync", self._sync)
        monkeypatch.setattr(os, "fsync", self._sync)
        monkeypatch.setattr(background.syncs, "run", lambda job: None)

    def cut(self, target, rng=None):
        """Copy what a restart would find. With `rng`, that includes a random part of what was not synced."""
        with self._lock:
            self._restore(self._hold(self.root), Path(target), rng)
        return Path(target)

    def close(self):
        while self._open:
            os.close(self._open.popitem()[1])

    def _sync(self, fd):
        path = Path(os.readlink(f"/proc/self/fd/{fd}"))
        if path.is_relative_to(self.root):
            with self._lock:
                self.before_sync()
                inode = self._hold(f"/proc/self/fd/{fd}")
                self._kept[inode] = self._now(inode)
                self.synced.append(path)

    def _hold(self, path):
        inode = os.stat(path).st_ino
        if inode not in self._open:
            self._open[inode] = os.open(path, os.O_RDONLY)
        return inode

    def _now(self, inode):
        path = Path(f"/proc/self/fd/{self._open[inode]}")
        if stat.S_ISDIR(os.fstat(self._open[inode]).st_mode):
            return {name: self._hold(path / name) for name in sorted(os.listdir(path))}
        return path.read_bytes()

    def _restore(self, inode, target, rng):
        now = self._now(inode)
        kept = self._kept.get(inode, type(now)())
        if isinstance(now, dict):
            target.mkdir()
            for name, child in (rng.choice([kept, now]) if rng else kept).items():
                self._restore(child, target / name, rng)
        else:
            target.write_bytes(_partly_written(kept, now, rng) if rng else kept)


def _partly_written(kept, now, rng):
    if len(now) > len(kept) and now.startswith(kept):
        some = now[: rng.choice([len(kept), rng.randint(len(kept), len(now)), len(now)])]
        if rng.random() < 0.3:  # A later sector may reach the disk without an earlier one.
            start = rng.randrange(len(kept), len(now))
            start, end = max(len(kept), start - start % 512), start - start % 512 + 512
            some = now[:start] + bytes(len(now[start:end])) + now[end:]
        return some.ljust(rng.choice([0, len(now)]), b"\0")  # The size may reach the disk before the data.
    if len(now) == len(kept) and now != kept:
        return b"".join(rng.choice([kept, now])[at : at + 512] for at in range(0, len(now), 512))
    return rng.choice([kept, now])


class Failing:
    """Makes this thread's file system call number `at` fail. With `lasting`, all later ones fail too."""

    ALL = (
        *("open", "write", "pwrite", "pread", "fdatasync", "fsync", "ftruncate", "replace", "unlink"),
        *("mkdir", "chmod", "listdir", "stat", "fstat", "lseek", "posix_fadvise"),
    )

    def __init__(self, monkeypatch, at, *, names=ALL, code=errno.EIO, lasting=False):
        monkeypatch.setattr(files, "statx", None)  # A failed `statx` only falls back on `stat`.
        self._context = monkeypatch.context()
        self._at, self._names, self._code, self._lasting = at, names, code, lasting
        self.count, self.failed = 0, None

    def __enter__(self):
        patch = self._context.__enter__()
        self._thread = threading.get_ident()
        for name in self._names:
            patch.setattr(os, name, self._wrap(name, getattr(os, name)))
        if "open" in self._names:
            for module in (io, builtins):
                patch.setattr(module, "open", self._wrap("open", module.open))
        return self

    def __exit__(self, *raised):
        self._context.__exit__(*raised)

    def _wrap(self, name, real):
        def call(*arguments, **options):
            if threading.get_ident() == self._thread:
                self.count += 1
                if self.count == self._at or (self._lasting and self.count > self._at):
                    self.failed = self.failed or f"call {self._at}: {name}({arguments[0]})"
                    if name in ("write", "pwrite"):
                        real(arguments[0], arguments[1][: len(arguments[1]) // 2], *arguments[2:])
                    raise OSError(self._code, os.strerror(self._code))
            return real(*arguments, **options)

        return call
