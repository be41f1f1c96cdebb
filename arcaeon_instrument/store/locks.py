"""Exclusive locks between processes. The system releases them when their holder dies."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import lock_descriptor, unlock_descriptor

from arcaeon_instrument.store.files import SHARED_FILE
from arcaeon_instrument.store.protocol import WouldBlock

TIMEOUT_SECONDS = 30.0

# A lock on the ledger itself also holds across hard links and a deleted lock file.
# On Windows it would shut out readers.
LOCK_LEDGER_ITSELF = sys.platform != "win32"

release = unlock_descriptor


def lock_path(ledger: Path) -> Path:
    """The file that Arcaeon's writers lock too."""
    return Path(os.path.realpath(ledger) + ".lock")


def open_lock(path: Path) -> int:
    # Locking needs no write access, so the users who share a ledger can share its lock.
    return os.open(path, os.O_RDONLY | os.O_CREAT, SHARED_FILE)


def acquire(fd: int, what: Path, *, wait: bool = True) -> None:
    if lock_descriptor(fd, blocking=False):
        return
    if not wait:
        raise WouldBlock
    deadline = time.monotonic() + TIMEOUT_SECONDS
    pause = 0.00005
    while not lock_descriptor(fd, blocking=False):
        if time.monotonic() > deadline:
            raise TimeoutError(f"another writer has kept {what} locked for {TIMEOUT_SECONDS:g} s")
        time.sleep(pause)
        pause = min(pause * 2, 0.002)


@contextmanager
def holding(fd: int, what: Path) -> Iterator[None]:
    try:
        acquire(fd, what)
        yield
    finally:
        release(fd)  # closing is not enough: a forked child may share the descriptor


@contextmanager
def locked(path: Path) -> Iterator[None]:
    fd = open_lock(path)
    try:
        with holding(fd, path):
            yield
    finally:
        os.close(fd)
