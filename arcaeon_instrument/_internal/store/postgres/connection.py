"""Talking to the database: a pool of connections, retries during an outage, timeouts and error messages.

No connection keeps any state between transactions, so a transaction pooler such as PgBouncer can be used.

A process has at most four connections to one database, shared by all of its stores. A thread borrows one for
a statement, and waits its turn if all are in use. Three kinds of work keep a connection for longer, and need
another one meanwhile: a transaction under a lock, another such transaction inside it, and a search that is
read page by page. The process runs only one of each at a time, so the fourth is always about to become free.
"""

import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import psycopg
from psycopg import errors, generators
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict

from arcaeon_instrument._internal.forks import reset_after_fork
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError, StoreUnavailableError

MOST_CONNECTIONS = 4

_POLL_SECONDS = 0.05
_BINARY = psycopg.pq.Format.BINARY

WAIT_VARIABLE = "ARCAEON_DATABASE_WAIT_SECONDS"

# A row can be read a moment before it is durable. A statement that selects this expression is answered only
# once all that it has read is durable. A standby has only rows that are.
AWAIT_DURABLE = """CASE WHEN NOT pg_is_in_recovery() THEN
    CASE WHEN current_setting('synchronous_commit') = 'off'
        THEN set_config('synchronous_commit', 'on', true) ELSE '' END
    || pg_logical_emit_message(true, 'arcaeon', '')::text
END"""

_CONNECT_SECONDS = 2
_RETRY_SECONDS = 1.0  # Once an outage has outlasted the wait, attempts are this far apart.
_LONGEST_STATEMENT_SECONDS = 60
_LOCK_WAIT_SECONDS = 30
_LONGEST_LOCK_SECONDS = 3600
_PAGE = 500
_MALFORMED = "the database URL is malformed; in a password, write @ as %40, / as %2F and % as %25"
_TEMPORARY = (psycopg.OperationalError, psycopg.InterfaceError, errors.IdleInTransactionSessionTimeout)

Rows = list[tuple[Any, ...]]
T = TypeVar("T")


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


class NoSchema(InvalidInputError):
    """Nothing has been written to this database yet."""


class NotPermitted(InvalidInputError):
    """The role of this database user does not allow the request."""


class Blocked(StoreUnavailableError):
    """The server answers, but it cannot do this now, because another client holds a lock."""


class _ReadOnly(Blocked):
    """The server has become a standby, or has always been one."""


class _Unreachable(StoreUnavailableError):
    """The server did not answer, or the connection was lost."""


class Outage:
    """Remembers for how long something has been failing, so that callers do not all wait it out again."""

    def __init__(self, wait_seconds: float) -> None:
        self._wait_seconds = wait_seconds
        self._since: float | None = None
        self._last_failure = (0.0, "")

    def check(self, now: float) -> None:
        """Raise if the outage has outlasted the wait, and the last attempt has only just failed."""
        if self._is_too_long(now) and now - self._last_failure[0] < _RETRY_SECONDS:
            raise StoreUnavailableError(self._last_failure[1])

    def note(self, began: float, failure: Exception) -> None:
        """Note that an attempt has failed. Pause for the next one, or raise if the wait is over."""
        # A failure from long ago belongs to an earlier outage.
        if self._since is None or began - self._last_failure[0] > 6 * self._wait_seconds:
            self._since = began
        self._last_failure = (time.monotonic(), str(failure))
        if self._is_too_long(time.monotonic()):
            raise StoreUnavailableError(str(failure)) from None
        time.sleep(0.05)

    def end(self) -> None:
        self._since = None

    def _is_too_long(self, now: float) -> bool:
        since = self._since
        return since is not None and now - since >= self._wait_seconds


class Database:
    """One store's way to its database. Threads may share it."""

    def __init__(self, url: str) -> None:
        try:
            given = conninfo_to_dict(url)
        except (psycopg.Error, ValueError):  # The original message would quote the password.
            raise InvalidInputError(_MALFORMED) from None
        # A password with a bare "@" or "/" spills into the parts that messages show.
        if any("@" in str(given.get(part, "")) for part in ("host", "port", "dbname")):
            raise InvalidInputError(_MALFORMED)
        if not str(given.get("port", 0)).replace(",", "0").isdecimal():
            raise InvalidInputError(_MALFORMED)
        port = f":{given['port']}" if "port" in given else ""
        self.location = f"postgresql://{given.get('host', '')}{port}/{given.get('dbname', '')}"
        try:
            self.wait_seconds = max(1.0, float(os.environ.get(WAIT_VARIABLE) or 10))
        except ValueError:
            raise InvalidInputError(f"{WAIT_VARIABLE} is a number of seconds") from None
        self._settings: dict[str, Any] = {
            "connect_timeout": _CONNECT_SECONDS,
            **given,
            "client_encoding": "UTF8",
        }
        self._outage = Outage(self.wait_seconds)
        self.pool = pool_for(url)
        weakref.finalize(self, self.pool.close_if_unused).atexit = False

    def rows(self, query: str, *values: object, quickly: bool = False) -> Rows:
        """Run a statement that is safe to send twice, and return its rows.

        With `quickly`, it gets only `wait_seconds`. That is for statements that a tool call waits for.
        """

        def fetch(connection: Connection) -> Rows:
            cursor = connection.execute(query.encode(), values, binary=True)
            return cursor.fetchall() if cursor.description else []

        if quickly:
            return self.retrying(fetch, blockage=Outage(self.wait_seconds))
        return self.retrying(fetch, seconds=_LONGEST_STATEMENT_SECONDS)

    def distinct(self, following: str, *values: object) -> list[str]:
        """Return a column's values, by asking the primary key for the one that follows each."""
        found = [""]
        while value := self.rows(following, *values, found[-1])[0][0]:
            found.append(value)
        return found[1:]

    def locking(self, statements: str, *values: object) -> Rows:
        """Do what `rows` does, for statements that take a lock which other clients need."""
        return self.retrying(lambda connection: in_one_message(connection, statements, *values))

    def retrying(
        self, work: Callable[[Connection], T], *, seconds: float | None = None, blockage: Outage | None = None
    ) -> T:
        """Call `work` with a connection, and try again until an outage has lasted `wait_seconds`.

        A lock or a read-only server stops only some work, so it does not count as an outage of the database.
        It is waited out as `blockage`. Without that, `work` gets one more try, on a new connection.
        """
        was_blocked = False
        while True:
            began = time.monotonic()
            self._outage.check(began)
            if blockage:
                blockage.check(began)
            try:
                with self._lease(seconds or self.wait_seconds) as (connection, _):
                    result = work(connection)
            except _Unreachable as failure:
                self._outage.note(began, failure)
            except Blocked as failure:
                self._outage.end()
                if blockage:
                    blockage.note(began, failure)
                elif was_blocked:
                    raise
                was_blocked = True
            else:
                self._outage.end()
                if blockage:
                    blockage.end()
                return result

    @contextmanager
    def connection(self, seconds: float) -> Iterator[Connection]:
        """Lend a connection. It is cut after `seconds`, because a server that has frozen never says so."""
        with self._lease(seconds) as (connection, _):
            yield connection

    @contextmanager
    def transaction(self, lock: str, idle_seconds: int) -> Iterator[Connection]:
        """Run a transaction that starts with the statement `lock`, and allows `idle_seconds` of silence."""
        # During a COPY or a long answer the session is not idle, so only TCP can tell that the client has
        # gone.
        opening = f"""
            BEGIN ISOLATION LEVEL READ COMMITTED;
            SET LOCAL lock_timeout = {_LOCK_WAIT_SECONDS * 1000};
            SET LOCAL idle_in_transaction_session_timeout = {idle_seconds * 1000};
            SET LOCAL tcp_user_timeout = {idle_seconds * 1000};
            SET LOCAL tcp_keepalives_idle = 10;
            SET LOCAL tcp_keepalives_interval = 5;
            {lock}
        """
        with self.pool.transaction_turn:
            self.rows("SELECT")  # This waits out an outage, and discards a connection that has died.
            with self._lease(_LONGEST_STATEMENT_SECONDS) as (connection, lease):
                connection.execute(opening.encode())
                lease.deadline = time.monotonic() + _LONGEST_LOCK_SECONDS
                yield connection
                connection.execute("COMMIT")

    def pages(self, query: str, *values: object) -> Iterator[Rows]:
        """Yield a query's rows, a page at a time.

        A reader may pause for any length of time, so only one at a time may keep a connection for that. The
        others get their rows at once.
        """
        cursor_turn = self.pool.cursor_turn
        if cursor_turn.acquire(blocking=False):
            try:
                yield from self._pages_from_cursor(query, values)
            finally:
                cursor_turn.release()
        else:
            with self.pool.search_turn:
                rows = self.rows(query, *values)
            yield from (rows[at : at + _PAGE] for at in range(0, len(rows), _PAGE))

    def _pages_from_cursor(self, query: str, values: tuple[object, ...]) -> Iterator[Rows]:
        with (
            self._lease(_LONGEST_STATEMENT_SECONDS) as (connection, lease),
            connection.transaction(),
            connection.cursor("found") as cursor,
        ):
            cursor.execute(query.encode(), values)
            while page := cursor.fetchmany(_PAGE):
                lease.deadline = float("inf")
                try:
                    yield page
                finally:
                    lease.deadline = time.monotonic() + _LONGEST_STATEMENT_SECONDS

    @contextmanager
    def _lease(self, seconds: float) -> Iterator[tuple[Connection, Lease]]:
        lease = self.pool.lend(min(seconds, self.wait_seconds))
        if lease is None:
            raise _Unreachable(f"{self.location}: all connections of this process are waiting for the server")
        try:
            lease.connection = connection = lease.connection or self._connect()
            lease.deadline = time.monotonic() + seconds
            yield connection, lease
        except psycopg.Error as error:
            explained = self._explained(error, is_connected=lease.connection is not None)
            if lease.connection and (lease.connection.broken or isinstance(explained, _ReadOnly)):
                # The other connections lead to the same server, and a new one may find its successor.
                lease.connection.close()
                self.pool.close_idle()
            raise explained from None
        finally:
            self.pool.give_back(lease)

    def _connect(self) -> Connection:
        connection = Connection.open(self._settings)
        if (encoding := connection.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            connection.close()
            raise InvalidInputError(f"{self.location} is in {encoding}; create it with ENCODING 'UTF8'")
        return connection

    def _explained(self, error: psycopg.Error, *, is_connected: bool) -> ArcaeonError:
        """Return our own error for one of psycopg's, with no password and no content in its message."""
        # Only the first line is used, because the others may quote a row.
        said = (error.diag.message_primary or str(error)).partition("\n")[0]
        if password := self._settings.get("password"):
            said = said.replace(f":{password}", ":***")
        message = f"{self.location}: {said}"
        if isinstance(error, errors.UndefinedTable | errors.InvalidSchemaName):
            return NoSchema(f"there are no ledgers in {self.location}")
        if isinstance(error, errors.InsufficientPrivilege):
            hint = error.diag.message_hint or "this needs another of the roles that `database roles` makes"
            return NotPermitted(f"{message}; {hint}")
        if isinstance(error, errors.InvalidName | errors.InvalidParameterValue):
            return InvalidInputError(message)
        if isinstance(error, errors.ReadOnlySqlTransaction):
            return _ReadOnly(message)
        if isinstance(error, errors.LockNotAvailable):
            return Blocked(message)
        is_refused = not is_connected and any(
            words in said for words in ("authentication", "does not exist", "password")
        )
        is_lost = isinstance(error, _TEMPORARY) and not isinstance(error, errors.ObjectNotInPrerequisiteState)
        return _Unreachable(message) if is_lost and not is_refused else StoreUnavailableError(message)


def in_one_message(connection: Connection, statements: str, *values: object) -> Rows:
    """Run statements as one transaction that the server can finish alone, and return the rows of the last.

    A statement with separate parameters takes several messages, and a client that stalled between those would
    keep its locks. The database's default isolation level may be one at which the statements would miss what
    was committed while they waited for a lock.
    """
    message = f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {statements}"
    cursor = psycopg.ClientCursor(connection).execute(message.encode(), values)
    while cursor.nextset():
        pass
    return cursor.fetchall() if cursor.description else []
