"""The inside of a `Recorder`: choosing a call's scope and ledger, applying the policy, making its record.

Nothing here is public. `Call` is built on `prepare` and `observe`. The span adapters use `observe` directly,
and the exporters use `writers`.
"""

import logging
import os
import time
from collections.abc import Callable
from typing import Any

import msgspec

from arcaeon_instrument._internal.interrupts import reraise, suppress
from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.entries import UNKNOWN_TOOL, Entry
from arcaeon_instrument._internal.ledger.names import checked_namespace
from arcaeon_instrument._internal.masking import Copier, Masker, Rules, envelope_data
from arcaeon_instrument._internal.policy.rules import UNKNOWN, CallPolicy, Verdict, judge_recorded
from arcaeon_instrument._internal.recording import workers
from arcaeon_instrument._internal.recording.background import may_block
from arcaeon_instrument._internal.recording.blocks import ROOT, DoubtfulBlock, current_block, warn_once
from arcaeon_instrument._internal.recording.dedup import span_matcher
from arcaeon_instrument._internal.recording.events import ABSENT, VIA_SPANS, Outcome, Request, denial_type
from arcaeon_instrument._internal.recording.execution import Execution, Record, refuse
from arcaeon_instrument._internal.recording.late import WrittenCall, late_values
from arcaeon_instrument._internal.recording.options import Options
from arcaeon_instrument._internal.recording.rows import MaskedRows, Rows, may_keep, row_label
from arcaeon_instrument._internal.recording.runs import OwnRun, Run, innermost_run
from arcaeon_instrument._internal.recording.scope import EMPTY, Scope
from arcaeon_instrument._internal.recording.writer import RetryingWriter
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError, LedgerWriteError, RecordingError

logger = logging.getLogger("arcaeon_instrument")


class RecorderCore:
    """A recorder's settings and writers. `namespace` is for calls whose scope names no other."""

    def __init__(
        self, namespace: str, store: Store, options: Options, rules: Rules, policy: CallPolicy | None
    ) -> None:
        self.namespace = namespace
        self.store = store
        self.before_flush: list[Callable[[], None]] = []  # Observers that hold calls back add to this.
        self.fails_closed = options.fails_closed
        self._options = options
        self._rules = rules
        self._policy = policy
        self._enforcer = PolicyEnforcer(policy, rules) if policy else None
        self.has_policy = policy is not None
        self.keeps_content = options.content
        self._has_reported_lack = False
        self._blind_spots: dict[str, object] = {}
        self._writers: dict[str, RetryingWriter] = {}
        workers.install()
        if not self._writer(namespace).signs:
            logger.warning("ARCAEON_SIGNING_KEY is not set, so another host has to sign these rows")

    def with_store(self, store: Store) -> "RecorderCore":
        """Return a core that has the same settings, and writes to another store."""
        return RecorderCore(self.namespace, store, *self.settings)

    @property
    def settings(self) -> tuple[Options, Rules, CallPolicy | None]:
        return self._options, self._rules, self._policy

    # Calls

    def prepare(self, execution: Execution, request: Request) -> Record | None:
        """Judge a call that can be stopped. Return its record, unless there is nothing left to admit.

        Raises `DeniedError` or `RecordingError` if the tool must not run. The call is then over.
        """
        try:
            scope = _scope_of(execution, request)
            verdict = self.judge(request, scope) if self._enforcer else None
        except Exception as error:
            reraise(error)
            raise refuse(execution, error) from error  # Without a verdict the tool never runs.
        try:
            record, is_new = self._record_for(execution, request, scope, can_refuse=self.fails_closed)
        except Exception as error:
            reraise(error)
            if self.fails_closed:
                raise refuse(execution, error) from error
            self._writer(self.namespace).note_gap("write_failed", error)
            record, is_new = None, True
        if self._options.require and (missing := scope.lacks(self._options.require)):
            raise _refuse_without(missing, execution, record if is_new else None)
        if self._enforcer and verdict:
            self._enforcer.enforce(verdict, execution, request, record, is_new=is_new)
        return record if is_new or (record and record.is_only_observed) else None

    def observe(self, execution: Execution, request: Request, outcome: Outcome | None = None) -> None:
        """Record a call that cannot be stopped: its start or, with `outcome`, all of it. Never raises."""
        try:
            scope = _scope_of(execution, request)
            if request.is_a_tool:
                self.judge(request, scope)
            if self._options.require and execution.owner is None:
                self._report_if_lacking(scope)
            record, is_new = self._record_for(execution, request, scope, can_refuse=False)
            if record and is_new:
                record.write_without_waiting(outcome)
        except Exception as error:
            reraise(error)
            self._writer(self.namespace).note_gap("write_failed", error)

    def _report_if_lacking(self, scope: Scope) -> None:
        if (missing := scope.lacks(self._options.require)) and not self._has_reported_lack:
            self._has_reported_lack = True
            logger.warning(
                "A call has no %s, which require= asks for. Only a span shows it, so it cannot be refused.",
                missing,
            )

    def reopen(self, execution: Execution, request: Request) -> None:
        """Make the record of a call whose start another process wrote, so that this one can end it."""
        record, _ = self._record_for(execution, request, _scope_of(execution, request), can_refuse=False)
        if record:
            record.skip_start()

    def judge(self, request: Request, scope: Scope, *, is_masked: bool = False) -> Verdict | None:
        """Return the policy's verdict, and put it in `request` for the row. Return None without a policy."""
        request.policy = None
        if self._enforcer is None:
            return None
        writer = self.writer_for(scope.namespace)
        self._enforcer.record_policy(writer)
        principal = self._options.principal_in(scope.principal, writer.namespace)
        verdict = self._enforcer.judge(principal, request, is_masked=is_masked)
        request.policy = self._enforcer.as_row_field(verdict)
        return verdict

    def would_deny(self, request: Request, scope: Scope) -> bool:
        """Say whether the policy stops such a call. The call is not recorded."""
        verdict = self.judge(request, scope)
        return bool(verdict and verdict.verdict != "allowed" and self._enforcer and self._enforcer.enforces)

    def _record_for(
        self, execution: Execution, request: Request, scope: Scope, *, can_refuse: bool
    ) -> tuple[Record | None, bool]:
        """Return the execution's record in this recorder's ledger, and whether it was made just now.

        The record is None if the call is already over there.
        """
        namespace = scope.namespace or self.namespace
        try:
            writer = self._writers.get(namespace) or self._writer(namespace)
        except InvalidInputError as error:
            if can_refuse:
                raise
            logger.error("Recording a call of %s in %r instead: %s", request.tool, self.namespace, error)
            writer = self._writer(self.namespace)
        if writer.destination in execution.records:
            record = execution.records[writer.destination]
            if record:
                if record.in_spans and (subjects := record.in_spans.scope.subjects):
                    scope = scope._replace(subjects=subjects)  # A call keeps the first subjects that it gets.
                record.learn(request, scope)
                if record.in_spans:
                    late_values.note_end_row(record.in_spans, scope, request.conversation)
            return record, False
        rows = Rows(execution.id, self._options, self._rules, execution.run, self.store.location)
        is_in_a_span = bool(request.span_id and span_matcher.wanted)
        # A key for each call takes time and space, so only a program with late subjects pays for it.
        rows.may_get_a_subject = is_in_a_span and late_values.has_seen_a_late_subject
        record = Record(execution, request, scope, rows, writer, self.fails_closed)
        if is_in_a_span:
            record.in_spans = WrittenCall(
                execution.id,
                writer.namespace,
                time.time_ns(),
                scope,
                request.conversation,
                self._write_context,
            )
            late_values.add(request.trace_id, request.span_id, record.in_spans)
        if rows.start_row and not execution.records:
            execution.start = rows.start_row
            _offer_as_example(execution)
        execution.records[writer.destination] = record
        return record, True

    def _write_context(self, call: WrittenCall) -> None:
        rows = Rows(call.id, self._options, self._rules, None, self.store.location)
        rows.may_get_a_subject = late_values.has_seen_a_late_subject
        self._writer(call.namespace).write_or_hold([rows.context(call.scope, call.conversation)])

    # Runs, values and gaps

    @may_block
    def open_run(self, agent: str, source: str, namespace: str | None, began_ns: int = 0) -> OwnRun:
        """Start a run, as a child of the current run if there is one."""
        writer = self.writer_for(namespace)
        began_ns = began_ns or time.time_ns()
        return OwnRun(writer, row_label(agent), source, self.encode, innermost_run(), began_ns)

    def encode(self, values: dict[str, Any]) -> bytes:
        """Return the data of an envelope with these values, masked and within the size limit."""
        return envelope_data(values, Masker(self._rules), content=self._options.content)

    def rows_of_masked(self, call: str, run: Run | None) -> Rows:
        """Return a maker of rows for a call whose values have already been through `encode`."""
        return MaskedRows(call, self._options, self._rules, run, self.store.location)

    def may_keep(self, subject: str) -> bool:
        return may_keep(subject, self._options, self._rules)

    def note_blind_spot(self, reason: str, *, once_for: str) -> bool:
        """Write a `gap` row which says that, from now on, an unknown number of calls goes unrecorded.

        Return False, and write nothing, if the cause `once_for` has been noted before.
        """
        token = object()
        if self._blind_spots.setdefault(once_for, token) is not token:
            return False
        gap = {"op": "gap", "calls": None, "since": clock.now(), "until": None, "reason": reason}
        self._writer(self.namespace).write_or_hold([Entry(gap)])
        return True

    # Writers

    @property
    def writers(self) -> list[RetryingWriter]:
        """One for each namespace that has been used. The recorder's own comes first."""
        return list(self._writers.values())

    @property
    def is_behind(self) -> bool:
        """Whether rows are waiting for a store that refused them."""
        return any(writer.is_behind for writer in self.writers)

    def writer_for(self, namespace: str | None) -> RetryingWriter:
        """Return the writer of `namespace`, or the recorder's own if that is not a valid name."""
        try:
            return self._writer(namespace or self.namespace)
        except InvalidInputError:
            return self._writer(self.namespace)

    def flush(self, *, close: bool = False) -> None:
        """Flush every writer, even if one fails. Raise `LedgerWriteError` for the first failure."""
        failures: list[tuple[str, Exception]] = []
        for release in self.before_flush:
            try:
                release()
            except Exception as error:
                reraise(error)
                failures.append((self.namespace, error))
        for writer in self.writers:
            try:
                if close:
                    writer.close()
                else:
                    writer.flush_and_sign()
            except Exception as error:
                reraise(error)
                failures.append((writer.namespace, error))
        if failures:
            namespace, cause = failures[0]
            raise LedgerWriteError(f"rows of {namespace!r} are not on disk yet: {cause}") from cause

    def _writer(self, namespace: str) -> RetryingWriter:
        return self._writers.get(namespace) or self._new_writer(namespace)

    @may_block
    def _new_writer(self, namespace: str) -> RetryingWriter:
        self.store.check_spelling(checked_namespace(namespace))
        writer = RetryingWriter(self.store, namespace, durable=self._options.durable)
        return self._writers.setdefault(namespace, writer)


def _scope_of(execution: Execution, request: Request) -> Scope:
    """Return the call's scope. The first observer's is also kept in `execution`, for nested calls."""
    if execution.block:
        # The first observer chose the ledger and the approver. A later one may only add to the rest.
        first = execution.scope
        if request.scope is EMPTY:
            return first
        added = request.scope.without(execution.block.declared)
        return first.over(added)._replace(namespace=first.namespace, approver=first.approver)
    parent = execution.parent
    around = current_block(parent.block if parent else None, request.block, ambient=request.ambient)
    if type(around) is DoubtfulBlock:
        warn_once(
            "A generator has a `with context(...)` block, and a call was made in a thread or a callback that "
            "either the generator or its reader may have started. So the call did not get those values. Put "
            "@context(...) on the generator's function instead, or use ContextMiddleware."
        )
    block = execution.block = around.fix(request.scope)
    ambient = request.ambient or (current_block() if request.block or parent else around)
    if ambient is not ROOT:
        execution.ambient = ambient.scope
    if resumes := request.resumes:
        block.resume(resumes.scope)
    scope = block.pinned = block.scope
    if resumes:
        scope = scope._replace(approver=resumes.approver or (scope.approver if resumes.is_reviewed else None))
    elif scope.approver:
        scope = scope._replace(approver=block.approver_of_calls)
    execution.scope = scope
    return scope


def _refuse_without(missing: str, execution: Execution, unwritten: Record | None) -> RecordingError:
    """End a call that lacks a required value. Return the error that stops its tool."""
    message = (
        f"{execution.tool} did not run, because the call has no {missing}, which require= asks for. "
        f"Make it inside `with context({missing}=...)`, or use ContextMiddleware."
    )
    if unwritten:
        unwritten.write_without_waiting()
    execution.end(Outcome("not_run", error=message, reason=f"no_{missing}"))
    return RecordingError(message)


def _offer_as_example(execution: Execution) -> None:
    """Let the invocations around a call remember its start, from which their values can be read back."""
    block = execution.block.outer if execution.block else None
    while block and block.example is None:
        if block.is_fixed and block.scope.is_about(execution.scope):
            block.example = execution.start
        elif block.is_invocation and block.first_call is None:
            block.first_call = (execution.scope, execution.start)
        block = block.outer


class PolicyEnforcer:
    """Applies a recorder's policy to its calls, and keeps a copy of the policy in each ledger."""

    def __init__(self, policy: CallPolicy, rules: Rules) -> None:
        self.policy = policy
        self._rules = rules
        self.enforces = policy.enforces
        self._recorded_on: dict[str, str] = {}  # For each namespace, the day of the last `policy` row.

    def judge(self, principal: str, request: Request, *, is_masked: bool) -> Verdict:
        tool, schema_hash = request.tool, request.schema_hash
        arguments = UNKNOWN if request.arguments is ABSENT else request.arguments
        if is_masked:
            return judge_recorded(self.policy, principal, tool, schema_hash, arguments)
        try:
            return self.policy.judge(principal, tool, schema_hash, arguments)
        except (ValueError, TypeError):
            # Some argument is not JSON. The limits then apply to the form in which it is recorded.
            return self.policy.judge(principal, tool, schema_hash, Copier(bytes).copy(arguments))

    def as_row_field(self, verdict: Verdict) -> Row:
        return {"digest": self.policy.digest, "rule": verdict.rule, "verdict": verdict.verdict}

    def enforce(
        self, verdict: Verdict, execution: Execution, request: Request, record: Record | None, *, is_new: bool
    ) -> None:
        """End the call as `denied` and raise `DeniedError`, unless the verdict is "allowed".

        Each policy decides once about a call, through the first observer that can stop it.
        """
        is_allowed = verdict.verdict == "allowed"
        if record:
            if self.policy.digest in record.policies:
                return
            is_first_policy = not record.policies
            record.policies += (self.policy.digest,)
            if not is_new and (is_first_policy or not is_allowed):
                record.add_verdict(self.as_row_field(verdict))
        if is_allowed or not self.policy.enforces:
            return
        rule = f" (rule {verdict.rule!r})" if verdict.rule else ""
        version = self.policy.version
        message = f"{request.tool} did not run: policy {version} denies it, since {verdict.why}{rule}."
        if record and is_new:
            record.write_without_waiting()
        execution.end(Outcome("denied", error=message))
        # The message is not logged, because it can quote the names of arguments, and a log cannot be erased.
        tool = row_label(request.tool) if request.tool_exists else UNKNOWN_TOOL
        logger.warning("Policy %s denied a call of %r%s. Its id is %s.", version, tool, rule, execution.id)
        # The outermost framework that has seen the call is the one that will catch the error.
        via = request.via if execution.via == VIA_SPANS else execution.via
        raise denial_type(via)(message, verdict.rule)

    @may_block
    def record_policy(self, writer: RetryingWriter) -> None:
        """Write the policy into the ledger once a day, so that erasing old days leaves it for newer calls."""
        namespace, store = writer.namespace, writer.store
        day = clock.now()[:10]
        if self._recorded_on.get(namespace) == day:
            return
        self._recorded_on[namespace] = day
        # A hook is a new process for every call, so the store also has to remember what was written.
        written = store.key_values("policies")

        def state() -> bytes:
            return f"{self.policy.digest} {day} {store.newest(namespace)}\n".encode()

        with suppress(OSError, ArcaeonError):
            if written.read(namespace) == state():
                return
        row = {"op": "policy", "digest": self.policy.digest}
        data = msgspec.json.encode({"text": Masker(self._rules).text(self.policy.text)})
        writer.write_or_hold([Entry(row, data, salt=os.urandom(16).hex())])
        with suppress(OSError, ArcaeonError):
            if not writer.is_behind:
                writer.flush()
                written.write(namespace, state())
