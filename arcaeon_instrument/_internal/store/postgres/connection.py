"""Talking to the database: retries during an outage, timeouts, and error messages.

No connection keeps any state between transactions, so a transaction pooler such as PgBouncer can be used.
"""

import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from arcaeon_instrument._internal.store.postgres.pool import Connection, Lease, pool_for
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError, StoreUnavailableError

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
