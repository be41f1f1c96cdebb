"""Runs: the calls and the model usage of one job.

A run has a start row and an end row. The end row holds a summary of the calls, which can be proved without
showing them. `innermost_run` tells a new call which run it belongs to.
"""

import os
import re
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import msgspec

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.interrupts import reraise, suppress
from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.entries import Entry
from arcaeon_instrument._internal.ledger.runs import Ending, RunSoFar
from arcaeon_instrument._internal.recording.artefacts import bind_artefact
from arcaeon_instrument._internal.recording.blocks import Block, entered_block, finders
from arcaeon_instrument._internal.recording.events import outcome_of
from arcaeon_instrument._internal.recording.writer import RetryingWriter
from arcaeon_instrument.errors import InvalidInputError

RUN_VARIABLE = "ARCAEON_RUN"

EncodeData = Callable[[dict[str, Any]], bytes]


class Run:
    """A run that calls can be part of. This base class stands for a run that another process owns."""

    def __init__(self, run_id: str) -> None:
        self.id = run_id
        self.began_ns = 0
        self.is_over = False
        self.block: Block | None = None  # This holds the values that the run started with.
        self.models_at_work: set[object] = set()  # The model calls whose usage is not counted yet.
        # An adapter counts the tokens of the model calls directly inside these calls. None is the run itself.
        self.counted_inside: list[object] = []
        self.location: str | None = None  # The rows that go to this store are passed to `take`.

    def take(self, line: bytes) -> None:
        """Take note of a row of this run, once it is in the ledger."""

    def count_usage(self, writer: RetryingWriter, tokens: int | None, cost: float | None) -> None:
        """Count one model call. The owning process finds this row when it ends the run."""
        writer.write_or_hold([Entry({"op": "run.usage", "run": self.id, "tokens": tokens, "cost": cost})])


class OwnRun(Run):
    """A run of this process, as `recorder.run` gives it. Set `cost` or `output_bytes` if you know them."""

    def __init__(
        self,
        writer: RetryingWriter,
        agent: str,
        source: str,
        encode: EncodeData,
        parent: Run | None,
        began_ns: int,
    ) -> None:
        super().__init__(os.urandom(16).hex())
        self.began_ns = began_ns
        self.location = writer.store.location
        self.cost: float | None = None
        self.output_bytes: int | None = None
        self.paused = False
        self.writer = writer
        self._encode = encode
        self._forks = forks.depth
        self._parent = parent
        self._usage_lock = threading.RLock()
        self._evidence: dict[str, Row] = {}
        self._sources: dict[str, Any] = {}
        row = start_row(self.id, began_ns, agent, source)
        with suppress(OSError):  # Without an owner, `seal` cannot tell if the run was killed.
            row["owner"] = writer.store.owners().own()[0]
        if parent:
            row["parent"] = parent.id
        self.so_far = RunSoFar.opened_by(row, writer.namespace)
        open_runs[self] = None
        writer.write_or_hold([Entry(row)])

    def add_usage(self, *, tokens: int | None = None, cost: float | None = None) -> None:
        """Count a model call that no handler sees. Leaving `cost` out makes the run's cost unknown."""
        if tokens is not None and not is_count(tokens):
            raise InvalidInputError(f"tokens must be a whole number of 0 or more, not {tokens!r}")
        if cost is not None and amount(cost) is None:
            raise InvalidInputError(f"cost must be a number of 0 or more, not {cost!r}")
        self.count_usage(self.writer, tokens, amount(cost))

    def add_evidence(self, source: Any, *, ok: bool = True) -> bool:
        """Put the digest of a file, URL or value in the run's record. Return whether the check passed.

        A source that cannot be read counts as a failed check.
        """
        try:
            bound = bind_artefact(source)
        except (OSError, ValueError) as error:
            reraise(error)
            self.note_evidence(False, None, {"error": str(error)})
            return False
        self.note_evidence(ok, bound["digest"], bound)
        return ok

    def note_evidence(self, ok: bool, digest: str | None, details: Any) -> None:
        """Add a check to the record. `details` says what was checked, and is kept as private content."""
        name = f"check-{len(self._evidence) + 1}"
        self._evidence[name] = {"ok": bool(ok), "digest": digest}
        self._sources[name] = details

    def take(self, line: bytes) -> None:
        self.so_far.take(msgspec.json.decode(line))

    def count_usage(self, writer: RetryingWriter, tokens: int | None, cost: float | None) -> None:
        with self._usage_lock:
            self.so_far.usage.add(tokens, cost)

    def end(self, status: str, *, error_type: str | None = None, exit_code: int | None = None) -> None:
        """Write the end row. Only the first end counts. This never raises."""
        was_over, self.is_over = self.is_over, True
        open_runs.pop(self, None)
        if was_over or self._forks != forks.depth:
            return
        if self.models_at_work:
            self.count_usage(self.writer, None, None)  # An unfinished model call makes the cost unknown.
        tokens, cost = self.so_far.usage.totals()
        if self._parent and (self.so_far.usage.reports or self.cost is not None):
            self._parent.count_usage(self.writer, tokens, cost if self.cost is None else amount(self.cost))
        size = self.output_bytes if type(self.output_bytes) is int else None
        ended = time.time_ns() // 1000 / 1e6
        ending = Ending(status, ended, size, dict(self._evidence), exit_code, amount(self.cost))
        # The error's message is left out. It may quote secrets that only its own call could recognise.
        named = (("error", error_type), ("evidence", self._sources))
        private = {name: value for name, value in named if value}
        # The record is made as the row is written, after any calls that are still held.
        entry = Entry(
            {"op": "run.end", "run": self.id}, late=lambda store: self.so_far.end_fields(store, ending)
        )
        if private:
            entry.data = self._encode(private)
            entry.salt = os.urandom(16).hex()
        self.writer.write_or_hold([entry])

    def end_after(self, error: BaseException | None) -> None:
        """End the run with the status that `error` means, or as `ok` if there is none."""
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.end("ok")
        else:
            self.end(outcome_of(error).status, error_type=type(error).__name__)


class Step(NamedTuple):
    """A place in an invocation that an adapter keeps track of by itself. `recorder.call(run=)` takes it."""

    run: Run | None
    block: Block


def start_row(run: str, began_ns: int, agent: str, source: str) -> Row:
    return {"op": "run.start", "run": run, "at": clock.timestamp(began_ns), "agent": agent, "source": source}


def is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def amount(value: Any) -> float | None:
    """Return `value` as a sum of money, or None if it is not one."""
    if isinstance(value, bool | str):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number <= 1e15 else None


def _run_from_environment() -> Run | None:
    """Return the run of the `run AGENT -- COMMAND` that started this process, if one did."""
    run_id = os.environ.get(RUN_VARIABLE, "")
    return Run(run_id) if re.fullmatch("[0-9a-f]{32}", run_id) else None


open_runs: dict[Run, None] = {}
current_run: ContextVar[Run | None] = ContextVar("arcaeon_run", default=None)
host_runs: list[Callable[[], Run | None]] = []  # Each function returns the run that its framework is in.
counting_listeners: list[Callable[[], None]] = []  # Each is told when an adapter begins to count tokens.
_process_run = _run_from_environment()


def _block_of_current_run() -> Block | None:
    run = current_run.get()
    return run.block if run and not run.is_over else None


finders.append(_block_of_current_run)


def innermost_run(*known: Run | None) -> Run | None:
    """Return the newest open run among `known` and the runs around the current code."""
    if not open_runs:
        return _process_run
    candidates = (*known, current_run.get(), entered_block().run, *(find() for find in host_runs))
    still_open = (run for run in candidates if run and not run.is_over)
    return max(still_open, key=lambda run: run.began_ns, default=_process_run)
