"""Exclusive locks between processes, on files. The operating system releases a lock when its holder dies."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.store.files import SHARED_FILE
from arcaeon_instrument._internal.store.protocol import WouldBlock

TIMEOUT_SECONDS = 30.0

if sys.platform == "win32":
    from filelock import lock_descriptor, unlock_descriptor

    release = unlock_descriptor

    def _try_lock(fd: int) -> bool:
        return lock_descriptor(fd, blocking=False)

else:
    import fcntl

    def release(fd: int) -> None:
        fcntl.flock(fd, fcntl.LOCK_UN)

    def _try_lock(fd: int) -> bool:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


def lock_path(ledger: Path) -> Path:
    """Return the file that locks a ledger. Arcaeon's writers lock the same file.

    The generations of a namespace share their content, so they also share one lock.
    """
    real = Path(os.path.realpath(ledger))
    is_in_a_store = real.parent.name == "ledgers" and real.suffix == ".jsonl"
    name = LedgerName.parse(real.stem) if is_in_a_store else None
    return real.with_name(f"{name.namespace if name else real.stem}{real.suffix}.lock")


def open_lock(path: Path) -> int:
    # Locking needs no write access, so users who share a ledger can share its lock.
    return os.open(path, os.O_RDONLY | os.O_CREAT, SHARED_FILE)


def acquire(fd: int, what: Path, *, wait: bool = True, seconds: float | None = None) -> None:
    """Lock an open file. `what` names it in the error if the wait times out."""
    if _try_lock(fd):
        return
    if not wait:
        raise WouldBlock
    seconds = seconds or TIMEOUT_SECONDS
    deadline = time.monotonic() + seconds
    pause = 0.00005
    while not _try_lock(fd):
        if time.monotonic() > deadline:
            raise TimeoutError(f"another writer has kept {what} locked for {seconds:g} s")
        time.sleep(pause)
        pause = min(pause * 2, 0.002)


@contextmanager
def holding(fd: int, what: Path, seconds: float | None = None) -> Iterator[None]:
    """Hold the lock on an open file."""
    try:
        acquire(fd, what, seconds=seconds)
        yield
    finally:
        release(fd)  # Closing the file is not enough, because a forked child may share the descriptor.


@contextmanager
def holding_ledger(fd: int, what: Path) -> Iterator[None]:
    """Hold a lock on the ledger file itself, which also excludes writers that use a hard link to it.

    On Windows this does nothing, because such a lock would shut out readers.
    """
    with nullcontext() if sys.platform == "win32" else holding(fd, what):
        yield


@contextmanager
def locked(path: Path, *, seconds: float | None = None) -> Iterator[None]:
    """Hold the lock on a path, and create the file if it is missing."""
    fd = open_lock(path)
    try:
        with holding(fd, path, seconds):
            yield
    finally:
        os.close(fd)
