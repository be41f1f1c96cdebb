"""The connections that this process has to one database: at most four, shared by all of its stores.

A thread borrows a connection for one statement, and waits its turn if all are in use. Three kinds of work
keep a connection for longer, and need another one meanwhile: a transaction under a lock, another such
transaction inside it, and a search that is read page by page. The process runs only one of each at a time, so
the fourth connection is always about to become free.
"""

import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psycopg
from psycopg import generators
from psycopg.adapt import Transformer

from arcaeon_instrument._internal.forks import reset_after_fork

MOST_CONNECTIONS = 4

_POLL_SECONDS = 0.05
_BINARY = psycopg.pq.Format.BINARY


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """A connection on which a commit fails unless the synchronous standby has confirmed it.

    If the wait for the standby is cancelled, the server reports success and only adds a warning.
    """

    _transformer: psycopg.abc.Transformer
    _warnings: list[str]

    @staticmethod
    def open(settings: dict[str, Any]) -> "Connection":
        connection = Connection.connect(autocommit=True, prepare_threshold=None, **settings)
        connection._transformer = Transformer()
        connection._warnings = warnings = list[str]()

        def note(notice: psycopg.errors.Diagnostic) -> None:
            if notice.source_function == "SyncRepWaitForLSN":  # The message itself may be translated.
                warnings.append(str(notice.message_primary))

        connection.add_notice_handler(note)
        return connection

    def call(self, statement: bytes, values: list[bytes | None]) -> tuple[Any, ...]:
        """Run a statement whose values are in PostgreSQL's binary format, and return its one row.

        This goes around psycopg's cursors and adapters, which took a third of the client's time in an append.
        """
        self.pgconn.send_query_params(statement, values, None, [_BINARY] * len(values), _BINARY)
        results = self.wait(generators.execute(self.pgconn))
        for result in results:
            if result.status != psycopg.pq.ExecStatus.TUPLES_OK:
                raise psycopg.errors.error_from_result(result)
        self._transformer.set_pgresult(results[0])
        row: tuple[Any, ...] = self._transformer.load_row(0, tuple)
        self._transformer.set_pgresult(None)
        return row

    def wait(self, *arguments: Any, **options: Any) -> Any:
        result = super().wait(*arguments, **options)
        if self._warnings:
            raise psycopg.OperationalError(self._warnings.pop())
        return result


class Lease:
    """The right to use one connection, which is cut at `deadline`."""

    connection: Connection | None = None
    deadline = float("inf")


class Pool:
    """Lends connections. Threads may share it, and a forked child opens its own."""

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        """Forget the parent's connections. psycopg closes only those that its own process opened."""
        self._idle: list[Connection] = []
        # These are weak, so that an exception from a signal handler cannot lose a place in the pool for good.
        self._leases: set[weakref.ref[Lease]] = set()
        self._queue = threading.RLock()
        self._returned = threading.Lock()  # This is released to wake the first thread in the queue.
        self._watching = threading.Lock()
        self.writers: weakref.WeakSet[object] = weakref.WeakSet()  # These are open, and will write again.
        self.transaction_turn = threading.RLock()
        self.cursor_turn = threading.Lock()
        self.search_turn = threading.RLock()

    def lend(self, wait_seconds: float) -> Lease | None:
        """Return a lease, with an idle connection if there is one. Return None after `wait_seconds`."""
        deadline = time.monotonic() + wait_seconds
        lease = Lease()
        with self._queue:
            while len(self._leases) >= MOST_CONNECTIONS:
                if time.monotonic() > deadline:
                    return None
                self._returned.acquire(timeout=_POLL_SECONDS)
            self._leases.add(weakref.ref(lease, self._leases.discard))
        if self._watching.acquire(blocking=False):
            with suppress(RuntimeError):  # No thread can start while the interpreter shuts down.
                threading.Thread(
                    target=_watch, args=[weakref.ref(self)], name="arcaeon-database", daemon=True
                ).start()
        with suppress(IndexError):
            lease.connection = self._idle.pop()
        return lease

    def give_back(self, lease: Lease) -> None:
        lease.deadline = float("inf")
        if connection := lease.connection:
            is_clean = connection.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE
            if is_clean and len(self._idle) < MOST_CONNECTIONS:
                self._idle.append(connection)
            else:
                connection.close()
        self._leases.discard(weakref.ref(lease))
        with suppress(RuntimeError):  # Nobody has waited since the last time.
            self._returned.release()

    def close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def close_if_unused(self) -> None:
        """Close the idle connections unless a writer is open. A server allows only so many."""
        if not self.writers:
            self.close_idle()

    def cut_overdue(self) -> None:
        """Shut down the socket of each connection that is past its deadline, which wakes its thread."""
        for reference in self._leases.copy():
            lease = reference()
            if lease and lease.connection and time.monotonic() > lease.deadline:
                with (
                    suppress(OSError, psycopg.Error),
                    socket.socket(fileno=socket.dup(lease.connection.fileno())) as twin,
                ):
                    twin.shutdown(socket.SHUT_RDWR)


_pools: weakref.WeakValueDictionary[tuple[object, ...], Pool] = weakref.WeakValueDictionary()


def pool_for(url: str) -> Pool:
    """Return this process's pool for a URL. libpq takes what the URL leaves out from the environment."""
    defaults = sorted(item for item in os.environ.items() if item[0].startswith("PG"))
    return _pools.setdefault((url, *defaults), Pool())


def _watch(reference: Callable[[], Pool | None]) -> None:
    """Enforce a pool's deadlines, for as long as anything else refers to it."""
    while pool := reference():
        pool.cut_overdue()
        del pool
        time.sleep(0.25)
