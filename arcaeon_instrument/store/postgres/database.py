"""Connections. None keeps any state between transactions, so a transaction pooler can stand in between."""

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

from arcaeon_instrument.errors import ArcaeonError, InvalidInputError, StoreUnavailableError
from arcaeon_instrument.forks import reset_after_fork

WAIT_VARIABLE = "ARCAEON_DATABASE_WAIT_SECONDS"

_MOST_IDLE = 4
_CONNECT_SECONDS = 2
_RETRY_SECONDS = 1.0  # between attempts, once an outage has outlasted the wait
_LONGEST_STATEMENT_SECONDS, _LONGEST_TURN_SECONDS = 60, 3600
_MALFORMED = "the database URL is malformed; in a password, write @ as %40, / as %2F and % as %25"
_TEMPORARY = (psycopg.OperationalError, psycopg.InterfaceError, errors.IdleInTransactionSessionTimeout)

Connection = psycopg.Connection[tuple[Any, ...]]
T = TypeVar("T")


class NoSchema(InvalidInputError):
    """Nothing has been written to this database yet."""


class NotPermitted(InvalidInputError):
    """This database user's role does not allow it."""


class Database:
    def __init__(self, url: str) -> None:
        try:
            self._settings: dict[str, Any] = {"connect_timeout": _CONNECT_SECONDS, **conninfo_to_dict(url)}
        except (psycopg.Error, ValueError):  # its message would quote the password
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
        """The parent's connections are left alone: psycopg closes only those of its own process."""
        self._idle: list[Connection] = []
        self._deadlines: dict[Connection, float] = {}
        self._watching = threading.Lock()

    def rows(self, query: str, *values: object, quickly: bool = False) -> list[tuple[Any, ...]]:
        """For a statement that can be sent twice. `quickly` is for one that a call waits for."""

        def fetch(connection: Connection) -> list[tuple[Any, ...]]:
            cursor = connection.execute(query.encode(), values, binary=True)
            return cursor.fetchall() if cursor.description else []

        return self.retrying(fetch, seconds=None if quickly else _LONGEST_STATEMENT_SECONDS)

    def retrying(self, work: Callable[[Connection], T], *, seconds: float | None = None) -> T:
        """Waits out a short outage. In a longer one it tries once, so that callers do not each wait again."""
        while True:
            began = time.monotonic()
            try:
                if self._is_given_up_on(began) and began - self._last_failure[0] < _RETRY_SECONDS:
                    raise StoreUnavailableError(self._last_failure[1])
                with self.connection(seconds or self.wait_seconds) as connection:
                    result = work(connection)
            except _Lost as lost:
                # Old news of an outage says nothing about this one.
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
        """It is cut after `seconds`, since a server that has stopped answering never says so."""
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
        """For the time that a reader takes between pages."""
        del self._deadlines[connection]
        try:
            yield
        finally:
            self._deadlines[connection] = time.monotonic() + _LONGEST_STATEMENT_SECONDS

    @contextmanager
    def locked(self, what: str, idle_seconds: int) -> Iterator[Connection]:
        """A transaction with a lock, which a client that falls silent loses."""
        self.rows("SELECT")  # waits out an outage, and finds a connection that has died
        with self.connection() as connection:
            # During a COPY or a long answer it is not idle, so only TCP can tell that it has gone.
            lock = (
                f"SET LOCAL tcp_user_timeout = {idle_seconds * 1000}; SET LOCAL tcp_keepalives_idle = 10; "
                "SET LOCAL tcp_keepalives_interval = 5; SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))"
            )
            begin(connection, idle_seconds, 30, lock, f"arcaeon {what}")
            self._deadlines[connection] = time.monotonic() + _LONGEST_TURN_SECONDS
            yield connection
            connection.execute("COMMIT")

    def _is_given_up_on(self, now: float) -> bool:
        return self._down_since is not None and now - self._down_since >= self.wait_seconds

    def _take(self) -> Connection:
        with suppress(IndexError):
            return self._idle.pop()
        if self._watching.acquire(blocking=False):
            with suppress(RuntimeError):  # the interpreter is shutting down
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
        """Otherwise they last until this is collected, and a server allows only so many."""
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def cut_overdue(self) -> None:
        for connection, deadline in list(self._deadlines.items()):
            if time.monotonic() > deadline:
                with (
                    suppress(OSError, psycopg.Error),
                    socket.socket(fileno=socket.dup(connection.fileno())) as twin,
                ):
                    twin.shutdown(socket.SHUT_RDWR)

    def _explained(self, error: psycopg.Error, *, is_connected: bool) -> ArcaeonError:
        # Only the first line: the others may quote a row.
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
        return _Lost(message) if is_lost and not is_refused else StoreUnavailableError(message)


class _Lost(StoreUnavailableError):
    """Worth another try."""


def begin(
    connection: Connection, idle_seconds: float, lock_seconds: float, first: str, *values: object
) -> tuple[Any, ...]:
    """Start a transaction and run its first query, in one exchange. Gives that one's row."""
    opening = (
        f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = {lock_seconds * 1000:.0f}; "
        f"SET LOCAL idle_in_transaction_session_timeout = {idle_seconds * 1000:.0f}; "
    )
    return in_one_message(connection, opening + first, *values)[0]


def in_one_message(connection: Connection, statements: str, *values: object) -> list[tuple[Any, ...]]:
    """Gives the last one's rows. The server cannot time out a client that stalls between messages."""
    cursor = psycopg.ClientCursor(connection).execute(statements.encode(), values)
    while cursor.nextset():
        pass
    return cursor.fetchall()


def _watch(reference: Callable[[], Database | None]) -> None:
    while database := reference():
        database.cut_overdue()
        del database
        time.sleep(0.25)
