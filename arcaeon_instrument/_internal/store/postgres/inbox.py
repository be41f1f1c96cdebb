"""The inbox that all receivers share.

Receivers work on different traces at the same time, and hold no lock while they do. A receiver claims the
traces that it is about to read, and renews that claim while it works. If it falls silent, a receiver that
needs one of its traces deletes the claim. Every append and every change to the inbox checks the claim, so the
first receiver cannot record a call a second time when it wakes up.
"""

import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import Any
from uuid import UUID, uuid4

from arcaeon_instrument._internal.store.postgres.connection import Database
from arcaeon_instrument._internal.store.postgres.writer import claims
from arcaeon_instrument._internal.store.protocol import PendingSpans, RecordedState
from arcaeon_instrument._internal.store.queries import recorded_in
from arcaeon_instrument.errors import ArcaeonError, StoreUnavailableError

_SILENCE = "interval '3 seconds'"  # After this long without a renewal, others may delete a claim.
_RENEWAL_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 30

_DUE = f"""
    SELECT trace FROM arcaeon.parcels WHERE due <= %s AND split_part(trace, ' ', -1) NOT IN (
        SELECT unnest(traces) FROM arcaeon.claims WHERE seen >= now() - {_SILENCE} AND id <> ALL (%s::uuid[])
    ) ORDER BY due LIMIT %s
"""
_CHANGE = (
    "CALL arcaeon.change_inbox("
    "%b::uuid[], %s::bigint[], %s::text[], %s::float8[], %s::boolean[], %s::bigint[], %b::bytea[])"
)


@contextmanager
def inbox_of(database: Database) -> Iterator["PostgresInbox"]:
    """Yield the inbox, and then store its changes."""
    inbox = PostgresInbox(database)
    token = claims.set(inbox.claims)
    try:
        yield inbox
        inbox.commit()
    except Exception:
        inbox.give_up()
        raise
    finally:
        inbox.is_over.set()
        claims.reset(token)


class PostgresInbox:
    """The inbox, for one piece of work. Its changes stay in memory until `commit`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.claims: list[UUID] = []
        self.is_over = threading.Event()
        self._claimed: set[str] = set()
        self._taken: set[int] = set()
        self._added: list[PendingSpans] = []

    def add(self, spans: Sequence[PendingSpans]) -> None:
        self._added += spans

    def rooted(self, traces: Collection[str]) -> set[str]:
        self._claim(traces)
        query = "SELECT trace FROM arcaeon.parcels WHERE trace = ANY(%s) AND is_rooted"
        return set(self._column(query, list(traces)))

    def take(self, traces: Collection[str]) -> list[PendingSpans]:
        self._claim(traces)
        query = "SELECT * FROM arcaeon.parcels WHERE trace = ANY(%s)"
        found = sorted(row for row in self._database.rows(query, list(traces)) if row[0] not in self._taken)
        self._taken.update(row[0] for row in found)
        return [PendingSpans._make(row[1:]) for row in found]

    def due(self, now: float, most: int) -> list[str]:
        """Leave out the traces that another receiver is working on."""
        while True:
            traces = self._column(_DUE, now, self.claims, most)
            if self._try_to_claim(traces):
                return traces
            time.sleep(0.01)

    def traces(self, prefix: str, after: str, most: int) -> list[str]:
        query = "SELECT DISTINCT trace FROM arcaeon.parcels WHERE trace > %s AND trace < %s"
        return self._column(f"{query} ORDER BY 1 LIMIT %s", max(prefix, after), f"{prefix}~", most)

    def held(self) -> int:
        return int(self._column("SELECT coalesce(sum(held), 0) FROM arcaeon.parcels WHERE held > 0")[0])

    def recorded(self, namespaces: Collection[str], ids: Collection[str]) -> dict[str, RecordedState]:
        """A row that is found here may not be durable yet, but it is once `commit` has returned."""
        # Another tenant's agent can write rows with these ids. So `namespaces` come last, and prevail.
        query = (
            "SELECT namespace, text FROM arcaeon.entries WHERE id = ANY(%s) "
            "ORDER BY namespace = ANY(%s), namespace, generation, start"
        )
        found = self._database.rows(query, list(ids), list(namespaces))
        states: dict[str, RecordedState] = {}
        for namespace, rows in groupby(found, lambda row: row[0]):
            starts, _ = recorded_in([text for _, text in rows])
            states |= {key: RecordedState._make((*values, namespace)) for key, values in starts.items()}
        return states

    def commit(self) -> None:
        if self.claims or self._added:
            columns = ([pending[at] for pending in self._added] for at in range(len(PendingSpans._fields)))
            self._database.rows(_CHANGE, self.claims, list(self._taken), *columns)

    def give_up(self) -> None:
        """End the claims now if that is possible, so that nobody has to wait for them to run out."""
        if self.claims:
            with suppress(ArcaeonError):
                self._database.locking("DELETE FROM arcaeon.claims WHERE id = ANY(%s)", self.claims)

    def _claim(self, traces: Collection[str]) -> None:
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while not self._try_to_claim(traces):
            if time.monotonic() > deadline:
                raise StoreUnavailableError("another receiver is still working on the same traces")
            time.sleep(0.01)

    def _try_to_claim(self, traces: Collection[str]) -> bool:
        # A trace's name ends in its id. Names with the same id can lead to the same calls.
        wanted = {trace.rpartition(" ")[2] for trace in traces} - self._claimed
        if not wanted:
            return True
        claim = uuid4()
        if not self._database.locking(f"SELECT arcaeon.claim(%s, %s, {_SILENCE})", claim, list(wanted))[0][0]:
            return False
        self.claims.append(claim)
        self._claimed |= wanted
        if len(self.claims) == 1:
            with suppress(RuntimeError):  # No thread can start while the interpreter shuts down.
                threading.Thread(target=self._renew, name="arcaeon-claim", daemon=True).start()
        return True

    def _renew(self) -> None:
        while not self.is_over.wait(_RENEWAL_SECONDS):
            with suppress(ArcaeonError):
                self._database.locking(
                    "UPDATE arcaeon.claims SET seen = now() WHERE id = ANY(%s)", self.claims
                )

    def _column(self, query: str, *values: object) -> list[Any]:
        return [row[0] for row in self._database.rows(query, *values)]
