"""The one place where a call becomes rows."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from arcaeon_instrument.errors import InvalidInputError, InvalidTypeError, LedgerWriteError
from arcaeon_instrument.ledger import clock
from arcaeon_instrument.ledger.entries import Entry, Subject
from arcaeon_instrument.ledger.names import checked_namespace
from arcaeon_instrument.masking import Masker, Rule, Rules, envelope_data
from arcaeon_instrument.policy.policy import Verdict
from arcaeon_instrument.recording.call import Call, refusal
from arcaeon_instrument.recording.channel import Channel
from arcaeon_instrument.recording.events import Outcome, Request, outcome_of
from arcaeon_instrument.recording.execution import Execution, Record
from arcaeon_instrument.recording.gate import gate_for
from arcaeon_instrument.recording.options import (
    Durability,
    OnFailure,
    checked_label,
    from_environment,
    resolve_options,
)
from arcaeon_instrument.recording.prices import PriceTable, read_prices
from arcaeon_instrument.recording.rows import MaskedRows, Rows, may_keep, row_label
from arcaeon_instrument.recording.runs import OwnRun, Run, current_run, innermost_run
from arcaeon_instrument.recording.scope import EMPTY, Scope, current_scope
from arcaeon_instrument.store.opening import open_store

logger = logging.getLogger("arcaeon_instrument")


class Recorder:
    """Appends tool calls to the ledger `namespace`. Threads, tasks and forks may share one.

    An option that is left out comes from its environment variable, such as `ARCAEON_STORE`.
    """

    def __init__(
        self,
        namespace: str,
        *,
        store: str | os.PathLike[str] | None = None,
        principal: str | None = None,
        capability_version: str | None = None,
        time_source: str | None = None,
        durability: Durability | None = None,
        on_failure: OnFailure | None = None,
        content: bool | None = None,
        redact: Rule | Iterable[Rule] | None = None,
        prices: PriceTable | None = None,
        policy: str | os.PathLike[str] | None = None,
    ) -> None:
        self.namespace = checked_namespace(namespace)
        self._gate = gate_for(from_environment("policy") if policy is None else policy)
        if self._gate:
            capability_version = self._gate.policy.version
        self._options = resolve_options(
            principal, capability_version, time_source, durability, on_failure, content
        )
        if redact is None:
            redact = [name.strip() for name in (from_environment("redact") or "").split(",") if name.strip()]
        self._rules = Rules(redact)
        self.prices = read_prices(from_environment("prices") if prices is None else prices)
        self.store = open_store(store)
        self.store.check_keys()
        self._channels: dict[str, Channel] = {}
        self.before_flush: list[Callable[[], None]] = []  # for observers that hold calls back
        if not self._channel(namespace).signs:
            logger.warning("ARCAEON_SIGNING_KEY is not set, so another host has to sign these rows")

    @contextmanager
    def run(self, agent: str) -> Iterator[OwnRun]:
        """Make the calls and model usage inside the block one run, whose record can be proved."""
        run = self.open_run(checked_label("agent", agent), "python", current_scope().namespace)
        token = current_run.set(run)
        try:
            yield run
        except BaseException as error:
            if isinstance(error, SystemExit) and not error.code:
                run.end("ok")
            run.end(outcome_of(error).status, error_type=type(error).__name__)
            raise
        finally:
            run.end("ok")
            with suppress(ValueError):  # a generator may be closed from another context than its own
                current_run.reset(token)

    def flush(self) -> None:
        """Return once every row so far is on disk and signed. Raises `LedgerWriteError` if not on disk."""
        self._on_every_channel(Channel.flush_and_sign)

    def close(self) -> None:
        """Flush, and release the files. A later call opens them again, so it is not lost."""
        self._on_every_channel(Channel.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Recorder({self.namespace!r}, store={self.store.location!r})"

    def __deepcopy__(self, memo: object) -> Self:
        return self  # frameworks copy their tools and configuration

    # For observers and exporters.

    @property
    def channels(self) -> list[Channel]:
        return list(self._channels.values())

    @property
    def fails_closed(self) -> bool:
        return self._options.fails_closed

    def open_run(self, agent: str, source: str, namespace: str | None, began_ns: int = 0) -> OwnRun:
        channel = self.channel_for(namespace)
        return OwnRun(
            channel, row_label(agent), source, self.encode, innermost_run(), began_ns or time.time_ns()
        )

    def channel_for(self, namespace: str | None) -> Channel:
        """This recorder's own, if that cannot be a namespace."""
        try:
            return self._channel(namespace or self.namespace)
        except InvalidInputError:
            return self._channel(self.namespace)

    def encode(self, values: dict[str, Any]) -> bytes:
        """An envelope's data: masked, and within the size limit."""
        return envelope_data(values, Masker(self._rules), content=self._options.content)

    def rows_of_masked(self, call: str, run: Run | None) -> Rows:
        """For a call whose values have been through `encode` already."""
        return MaskedRows(call, self._options, self._rules, run, self.store.location)

    def may_keep(self, subject: str) -> bool:
        return may_keep(subject, self._options, self._rules)

    def note_blind_spot(self, reason: str) -> None:
        """From now on, an unknown number of calls goes unrecorded."""
        gap = {"op": "gap", "calls": None, "since": clock.now(), "until": None, "reason": reason}
        self._channel(self.namespace).write_or_hold([Entry(gap)])

    @property
    def is_behind(self) -> bool:
        """Whether rows are waiting for a store that refused them."""
        return any(channel.is_behind for channel in self.channels)

    def before(self, execution: Execution, request: Request) -> Record | None:
        """The call to admit before the tool runs. None if another observer has admitted it already.

        Raises `DeniedError`, once that is recorded, if the policy stops the tool.
        """
        scope = self._scope(execution, request)
        verdict = self.judge(request, scope)
        try:
            record, is_new = self._record(execution, request, scope, can_refuse=self._options.fails_closed)
        except Exception as error:
            if self._options.fails_closed:
                execution.end(Outcome("not_run", reason="not_recorded"))
                raise refusal(request.tool, error) from error
            self._channel(self.namespace).note_gap("write_failed", error)
            record, is_new = None, True
        if self._gate and verdict:
            self._gate.enforce(verdict, execution, request.tool, record, is_new=is_new)
        return record if is_new or execution.via == "otel" else None

    def observe(
        self,
        execution: Execution,
        request: Request,
        outcome: Outcome | None = None,
        *,
        is_a_tool: bool = True,
    ) -> None:
        """Record a call that cannot be stopped: its start or, with `outcome`, all of it. Never raises."""
        try:
            scope = self._scope(execution, request)
            if is_a_tool:
                self.judge(request, scope)
            record, is_new = self._record(execution, request, scope, can_refuse=False)
            if is_new and isinstance(record, Call):
                record.note(outcome)
        except Exception as error:
            self._channel(self.namespace).note_gap("write_failed", error)

    def decide(
        self, call: str, verdict: str, values: dict[str, Any], scope: Scope, pseudonym: str | None
    ) -> None:
        """Record what a person answered to a paused call. Never raises."""
        data = self.encode({**values, "approver": scope.approver} if scope.approver else values)
        subject = Subject(pseudonym, keep_id=False, is_pseudonym=True) if pseudonym else None
        entry = Entry(
            {"op": "decision", "call": call, "verdict": verdict}, data, subject, os.urandom(16).hex()
        )
        self.channel_for(scope.namespace).write_or_hold([entry])

    def carry_on(self, execution: Execution, request: Request) -> None:
        """Take up a call whose start another process wrote, so that it can be ended."""
        record, _ = self._record(execution, request, self._scope(execution, request), can_refuse=False)
        if isinstance(record, Call):
            record.carry_on()

    def judge(self, request: Request, scope: Scope, *, is_masked: bool = False) -> Verdict | None:
        """Also puts the verdict in the request, for its row."""
        request.policy = None
        if self._gate is None:
            return None
        channel = self.channel_for(scope.namespace)
        self._gate.announce(channel)
        principal = self._options.principal_in(scope.principal, channel.namespace)
        verdict = self._gate.judge(principal, request, is_masked=is_masked)
        request.policy = self._gate.block(verdict)
        return verdict

    def _record(
        self, execution: Execution, request: Request, scope: Scope, *, can_refuse: bool
    ) -> tuple[Record, bool]:
        try:
            channel = self._channel(scope.namespace or self.namespace)
        except InvalidInputError as error:
            if can_refuse:
                raise
            logger.error("Recording a call of %s in %r instead: %s", request.tool, self.namespace, error)
            channel = self._channel(self.namespace)
        for record in execution.records:
            if record.destination == channel.destination:
                record.learn(request, scope)
                return record, False
        rows = Rows(execution.id, self._options, self._rules, execution.run, self.store.location)
        call = Call(execution, request, scope, rows, channel, self._options.fails_closed)
        execution.records.append(call)
        return call, True

    @staticmethod
    def _scope(execution: Execution, request: Request) -> Scope:
        if execution.records:
            # The first observer chose the ledger. A later one may add to its scope, but not move it.
            added = execution.scope.over(request.scope)
            return added._replace(namespace=execution.scope.namespace)
        declared, ambient = execution.sources = (request.scope, request.ambient or current_scope())
        if parent := execution.parent:
            # What was set inside the enclosing call overrides it. What was only inherited does not.
            declared, ambient = declared.without(parent.sources[0]), ambient.without(parent.sources[1])
        if declared is not EMPTY or ambient is not EMPTY:
            execution.scope = declared.over(ambient).over(execution.scope)
        return execution.scope

    def _channel(self, namespace: str) -> Channel:
        if channel := self._channels.get(namespace):
            return channel
        self.store.check_spelling(checked_namespace(namespace))
        return self._channels.setdefault(
            namespace, Channel(self.store, namespace, durable=self._options.durable)
        )

    def _on_every_channel(self, action: Callable[[Channel], None]) -> None:
        failure = None
        for release in self.before_flush:
            try:
                release()
            except Exception as error:
                failure = failure or (self.namespace, error)
        for channel in self.channels:
            try:
                action(channel)
            except Exception as error:
                failure = failure or (channel.namespace, error)
        if failure:
            namespace, cause = failure
            raise LedgerWriteError(f"rows of {namespace!r} are not on disk yet: {cause}") from cause


def checked_recorder(recorder: object) -> Recorder:
    if not isinstance(recorder, Recorder):
        raise InvalidTypeError(f'expected a Recorder, such as Recorder("billing"), not {recorder!r:.80}')
    return recorder
