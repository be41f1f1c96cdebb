"""One run of a tool, however many observers see it and however many ledgers record it."""

import os
import time
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Protocol

from opentelemetry.trace import get_current_span

from arcaeon_instrument.recording.events import Outcome, Request, Via
from arcaeon_instrument.recording.scope import EMPTY, Scope


class Record(Protocol):
    """An execution's call in one ledger."""

    destination: tuple[str, str]

    def end(self, outcome: Outcome) -> None: ...
    def learn(self, request: Request, scope: Scope) -> None: ...
    def admit(self) -> None: ...
    async def admit_async(self) -> None: ...


class Execution:
    __slots__ = (
        *("arguments", "attachments", "began_ns", "ended_ns", "id", "observers", "owner", "parent"),
        *("parent_id", "records", "run", "scope", "sources", "span_id", "span_ns", "target", "tool", "via"),
    )

    def __init__(self, tool: str, via: Via, parent: "Execution | None") -> None:
        self.id = os.urandom(16).hex()
        self.tool = tool
        self.via = via
        self.parent = parent
        self.parent_id: str | None = parent.id if parent else None
        self.scope: Scope = parent.scope if parent else EMPTY
        self.sources = (EMPTY, EMPTY)  # the scope that the host declared, and the one from `context()`
        self.owner: object = None  # the observer that will see how it ends
        self.began_ns = time.time_ns()
        self.ended_ns = 0
        self.records: list[Record] = []
        self.attachments: list[Any] = []
        # How later observers recognise it:
        self.observers: set[object] = set()  # each sees it once, so to see it again is to see a new one
        self.target: object = None  # the function or the tool object that is running
        self.arguments: Any = None
        self.run: Any = None
        self.span_id = 0  # the span that describes it
        self.span_ns = 0  # the latest start of such a span, by its own clock

    def end(self, outcome: Outcome) -> None:
        if not self.ended_ns:
            self.ended_ns = time.time_ns()
            for at, record in enumerate(self.records):
                self.records[at] = _ended(record.destination)
                record.end(outcome)
            self.attachments = []
            self.arguments = self.target = self.owner = None


class Ended:
    """All that is kept of a finished call: where it went. Its values and secrets are let go."""

    __slots__ = ("destination",)

    def __init__(self, destination: tuple[str, str]) -> None:
        self.destination = destination

    def end(self, outcome: Outcome) -> None: ...
    def learn(self, request: Request, scope: Scope) -> None: ...
    def admit(self) -> None: ...
    async def admit_async(self) -> None: ...


_ended = lru_cache(maxsize=256)(Ended)

current_execution: ContextVar[Execution | None] = ContextVar("arcaeon_execution", default=None)

# For each live span inside a call that only a span shows: that call. Spans cannot set context variables.
by_span: dict[int, Execution] = {}


def still_running(execution: Execution | None) -> Execution | None:
    while execution and execution.ended_ns:
        execution = execution.parent
    return execution


def enclosing(span_id: int | None = None) -> Execution | None:
    """The innermost running call around this code, or around that span."""
    found = still_running(current_execution.get())
    if by_span:
        span_id = get_current_span().get_span_context().span_id if span_id is None else span_id
        spanned = still_running(by_span.get(span_id))
        if spanned and (found is None or spanned.began_ns > found.began_ns):
            return spanned
    return found
