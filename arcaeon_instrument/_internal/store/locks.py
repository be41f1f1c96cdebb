"""Exclusive locks between processes, on files. The operating system releases a lock when its holder dies."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.store.files import SHARED_FILE, open_or_create
from arcaeon_instrument._internal.store.protocol import WouldBlock

TIMEOUT_SECONDS = 30.0

if sys.platform == "win32":
    from filelock import lock_descriptor, unlock_descriptor

    def unlocker(fd: int) -> Callable[[], object]:
        return partial(unlock_descriptor, fd)

    def _try_lock(fd: int, shared: bool) -> bool:
        return lock_descriptor(fd, blocking=False)

else:
    import fcntl

    def unlocker(fd: int) -> Callable[[], object]:
        """Return a function that unlocks a file. Get it before locking, and call it in a `finally` block.

        It is made of C code alone. An interrupt could stop a Python function before its first line.
        """
        return partial(fcntl.flock, fd, fcntl.LOCK_UN)

    def _try_lock(fd: int, shared: bool) -> bool:
        try:
            fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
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
    """Open a lock file, and create it if it is missing."""
    try:
        return open_or_create(path, os.O_RDWR, SHARED_FILE)  # NFS locks only a file that is open for writing.
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS) or not path.exists():
            raise
    return os.open(path, os.O_RDONLY)  # That is enough on a local disk, so users can share a ledger's lock.


def acquire(
    fd: int, what: Path, *, wait: bool = True, seconds: float | None = None, shared: bool = False
) -> None:
    """Lock an open file. `what` names it in the error if the wait times out.

    A file that is open only for reading has to take a `shared` lock. That still excludes every writer.
    """
    if _try_lock(fd, shared):
        return
    if not wait:
        raise WouldBlock
    seconds = seconds or TIMEOUT_SECONDS
    deadline = time.monotonic() + seconds
    pause = 0.00005
    while not _try_lock(fd, shared):
        if time.monotonic() > deadline:
            raise TimeoutError(f"another writer has kept {what} locked for {seconds:g} s")
        time.sleep(pause)
        pause = min(pause * 2, 0.002)


def is_held(path: Path) -> bool:
    """Return whether a writer has this file locked."""
    with path.open("rb") as file:
        unlock = unlocker(file.fileno())
        try:
            return not _try_lock(file.fileno(), True)
        finally:
            unlock()


@contextmanager
def holding(fd: int, what: Path, seconds: float | None = None, *, shared: bool = False) -> Iterator[None]:
    """Hold the lock on an open file."""
    # After an interrupt, the `finally` block can run when `fd` is already closed, or means another file.
    own = os.dup(fd)
    unlock = unlocker(own)
    try:
        acquire(own, what, seconds=seconds, shared=shared)
        yield
    finally:
        unlock()  # Closing the file is not enough, because a forked child may share the descriptor.
        os.close(own)


@contextmanager
def holding_ledger(fd: int, what: Path, *, shared: bool = False) -> Iterator[None]:
    """Hold a lock on the ledger file itself, which also excludes writers that use a hard link to it.

    On Windows this does nothing, because such a lock would shut out readers.
    """
    with nullcontext() if sys.platform == "win32" else holding(fd, what, shared=shared):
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
