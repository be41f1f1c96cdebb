"""Connections to the database: a small pool, retries during an outage, timeouts, and error messages.

No connection keeps any state between transactions, so a transaction pooler such as PgBouncer can be used.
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
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from arcaeon_instrument._internal.forks import reset_after_fork
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError, StoreUnavailableError

WAIT_VARIABLE = "ARCAEON_DATABASE_WAIT_SECONDS"


_MOST_IDLE = 4
_CONNECT_SECONDS = 2
_RETRY_SECONDS = 1.0  # Once an outage has outlasted the wait, attempts are this far apart.
_LONGEST_STATEMENT_SECONDS = 60
_LONGEST_LOCK_SECONDS = 3600
_MALFORMED = "the database URL is malformed; in a password, write @ as %40, / as %2F and % as %25"
_TEMPORARY = (psycopg.OperationalError, psycopg.InterfaceError, errors.IdleInTransactionSessionTimeout)


Connection = psycopg.Connection[tuple[Any, ...]]
T = TypeVar("T")


class NoSchema(InvalidInputError):
    """Nothing has been written to this database yet."""


class NotPermitted(InvalidInputError):
    """The role of this database user does not allow the request."""


class _TemporaryFailure(StoreUnavailableError):
    """The request failed in a way that is worth another try."""


class Database:
    """The connections to one database. Threads may share it, and a forked child opens its own."""

    def __init__(self, url: str) -> None:
        try:
            self._settings: dict[str, Any] = {"connect_timeout": _CONNECT_SECONDS, **conninfo_to_dict(url)}
        except (psycopg.Error, ValueError):  # The original message would quote the password.
            raise InvalidInputError(_MALFORMED) from None
        given = self._settings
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
        self._down_since: float | None = None
        self._last_failure = (0.0, "")
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        """Forget the parent's connections. psycopg closes only those that its own process opened."""
        self._idle: list[Connection] = []
        self._deadlines: dict[Connection, float] = {}
        self._watching = threading.Lock()

    def rows(self, query: str, *values: object, quickly: bool = False) -> list[tuple[Any, ...]]:
        """Run a statement that is safe to send twice, and return its rows.

        With `quickly`, it gets only `wait_seconds`. That is for statements that a tool call waits for.
        """

        def fetch(connection: Connection) -> list[tuple[Any, ...]]:
            cursor = connection.execute(query.encode(), values, binary=True)
            return cursor.fetchall() if cursor.description else []

        return self.retrying(fetch, seconds=None if quickly else _LONGEST_STATEMENT_SECONDS)

    def retrying(self, work: Callable[[Connection], T], *, seconds: float | None = None) -> T:
        """Call `work` with a connection, and try again until an outage has lasted `wait_seconds`.

        During a longer outage each caller tries at most once, so that they do not all wait again.
        """
        while True:
            began = time.monotonic()
            try:
                if self._is_given_up_on(began) and began - self._last_failure[0] < _RETRY_SECONDS:
                    raise StoreUnavailableError(self._last_failure[1])
                with self.connection(seconds or self.wait_seconds) as connection:
                    result = work(connection)
            except _TemporaryFailure as lost:
                # A failure from long ago belongs to an earlier outage.
                if self._down_since is None or began - self._last_failure[0] > 6 * self.wait_seconds:
                    self._down_since = began
                self._last_failure = (time.monotonic(), str(lost))
                if self._is_given_up_on(time.monotonic()):
                    raise StoreUnavailableError(str(lost)) from None
                time.sleep(0.05)
            else:
                self._down_since = None
                return result

    @contextmanager
    def connection(self, seconds: float = _LONGEST_STATEMENT_SECONDS) -> Iterator[Connection]:
        """Lend a connection. It is cut after `seconds`, because a server that has frozen never says so."""
        connection = None
        try:
            connection = self._take()
            self._deadlines[connection] = time.monotonic() + seconds
            yield connection
        except psycopg.Error as error:
            raise self._explained(error, is_connected=connection is not None) from None
        finally:
            if connection:
                self._give_back(connection)

    @contextmanager
    def unhurried(self, connection: Connection) -> Iterator[None]:
        """Suspend a connection's deadline, for the time that a reader takes between pages."""
        del self._deadlines[connection]
        try:
            yield
        finally:
            self._deadlines[connection] = time.monotonic() + _LONGEST_STATEMENT_SECONDS

    @contextmanager
    def locked(self, what: str, idle_seconds: int) -> Iterator[Connection]:
        """Run a transaction with the lock `what`. A client loses it after `idle_seconds` of silence."""
        self.rows("SELECT")  # This waits out an outage, and discards a connection that has died.
        with self.connection() as connection:
            # During a COPY or a long answer the session is not idle, so only TCP can tell that the client has
            # gone.
            lock = (
                f"SET LOCAL tcp_user_timeout = {idle_seconds * 1000}; SET LOCAL tcp_keepalives_idle = 10; "
                "SET LOCAL tcp_keepalives_interval = 5; SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))"
            )
            begin(connection, idle_seconds, 30, lock, f"arcaeon {what}")
            self._deadlines[connection] = time.monotonic() + _LONGEST_LOCK_SECONDS
            yield connection
            connection.execute("COMMIT")

    def _is_given_up_on(self, now: float) -> bool:
        return self._down_since is not None and now - self._down_since >= self.wait_seconds

    def _take(self) -> Connection:
        with suppress(IndexError):
            return self._idle.pop()
        if self._watching.acquire(blocking=False):
            with suppress(RuntimeError):  # No thread can start while the interpreter shuts down.
                threading.Thread(
                    target=_watch, args=[weakref.ref(self)], name="arcaeon-database", daemon=True
                ).start()
        settings = {**self._settings, "client_encoding": "UTF8"}
        connection = psycopg.connect(autocommit=True, prepare_threshold=None, **settings)
        if (encoding := connection.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            connection.close()
            raise InvalidInputError(f"{self.location} is in {encoding}; create it with ENCODING 'UTF8'")
        return connection

    def _give_back(self, connection: Connection) -> None:
        self._deadlines.pop(connection, None)
        is_clean = connection.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE
        if is_clean and len(self._idle) < _MOST_IDLE:
            self._idle.append(connection)
        else:
            connection.close()

    def close_idle(self) -> None:
        """Close the idle connections now. A server allows only so many, and collection may come late."""
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def cut_overdue(self) -> None:
        """Shut down the socket of each connection that is past its deadline, which wakes its thread."""
        for connection, deadline in list(self._deadlines.items()):
            if time.monotonic() > deadline:
                with (
                    suppress(OSError, psycopg.Error),
                    socket.socket(fileno=socket.dup(connection.fileno())) as twin,
                ):
                    twin.shutdown(socket.SHUT_RDWR)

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
            return NotPermitted(f"{message}; this needs another of the roles that `database roles` makes")
        if isinstance(error, errors.InvalidName | errors.InvalidParameterValue):
            return InvalidInputError(message)
        is_refused = not is_connected and any(
            words in said for words in ("authentication", "does not exist", "password")
        )
        is_lost = isinstance(error, _TEMPORARY) and not isinstance(error, errors.ObjectNotInPrerequisiteState)
        return _TemporaryFailure(message) if is_lost and not is_refused else StoreUnavailableError(message)


def begin(
    connection: Connection, idle_seconds: float, lock_seconds: float, first: str, *values: object
) -> tuple[Any, ...]:
    """Start a transaction and run its first query, in one round trip. Return that query's row."""
    opening = (
        f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = {lock_seconds * 1000:.0f}; "
        f"SET LOCAL idle_in_transaction_session_timeout = {idle_seconds * 1000:.0f}; "
    )
    return in_one_message(connection, opening + first, *values)[0]


def in_one_message(connection: Connection, statements: str, *values: object) -> list[tuple[Any, ...]]:
    """Send several statements as one message, and return the rows of the last.

    A statement with separate parameters takes several messages, and the server cannot time out a client that
    stalls between those.
    """
    cursor = psycopg.ClientCursor(connection).execute(statements.encode(), values)
    while cursor.nextset():
        pass
    return cursor.fetchall()


def _watch(reference: Callable[[], Database | None]) -> None:
    """Enforce a database's deadlines, for as long as anything else refers to it."""
    while database := reference():
        database.cut_overdue()
        del database
        time.sleep(0.25)
