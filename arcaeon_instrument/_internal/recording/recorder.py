"""`Recorder`, the public way to record calls, decisions and runs, and the process's default recorder."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.ledger.entries import Entry
from arcaeon_instrument._internal.ledger.names import checked_namespace
from arcaeon_instrument._internal.masking import Rule, Rules
from arcaeon_instrument._internal.policy.rules import CallPolicy
from arcaeon_instrument._internal.recording.background import may_block
from arcaeon_instrument._internal.recording.blocks import Block, Entered, current_block
from arcaeon_instrument._internal.recording.call import Call, RunHandle
from arcaeon_instrument._internal.recording.core import RecorderCore
from arcaeon_instrument._internal.recording.dedup import fix_invocation
from arcaeon_instrument._internal.recording.events import (
    ABSENT,
    VIA_SPANS,
    Request,
    Schema,
    checked_code,
    checked_notes,
    schema_from,
    without_injected,
)
from arcaeon_instrument._internal.recording.execution import enclosing
from arcaeon_instrument._internal.recording.notes import PausedCall, approvers, load_pauses, scope_of
from arcaeon_instrument._internal.recording.options import (
    Durability,
    OnFailure,
    Options,
    Price,
    PriceTable,
    checked_label,
    default_namespace,
    from_environment,
    read_prices,
    resolve_options,
    warn_of_unknown_variables,
)
from arcaeon_instrument._internal.recording.runs import OwnRun, Run, Step, counting_listeners, innermost_run
from arcaeon_instrument._internal.recording.scope import EMPTY, METADATA_KEYS, scope_in
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError, InvalidTypeError, RecordingError

_VERDICTS = ("approved", "rejected", "edited", "answered")
_known_labels: BoundedDict[str, None] = BoundedDict(256)  # These values of `via` have passed the check.

logger = logging.getLogger("arcaeon_instrument")


class Recorder:
    """Appends tool calls to the ledger `namespace`. Threads, tasks and forked processes may share one.

    An option that is left out comes from its environment variable, such as `ARCAEON_STORE`. The attributes
    `store`, `prices` and `internal` are for this package's own use, and may change in any release.
    """

    @may_block
    def __init__(
        self,
        namespace: str,
        *,
        store: str | os.PathLike[str] | None = None,
        principal: str | None = None,
        capability_version: str | None = None,
        agent_version: str | None = None,
        time_source: str | None = None,
        durability: Durability | None = None,
        on_failure: OnFailure | None = None,
        content: bool | None = None,
        redact: Rule | Iterable[Rule] | None = None,
        prices: PriceTable | None = None,
        policy: str | os.PathLike[str] | None = None,
        require: str | Iterable[str] | None = None,
    ) -> None:
        warn_of_unknown_variables()
        self.namespace = checked_namespace(namespace)
        policy_path = from_environment("policy") if policy is None else policy
        call_policy = None if policy_path is None else CallPolicy.read(policy_path)
        if call_policy:
            capability_version = call_policy.version
        options = resolve_options(
            principal,
            capability_version,
            agent_version,
            time_source,
            durability,
            on_failure,
            content,
            require,
        )
        if redact is None:
            redact = [name.strip() for name in (from_environment("redact") or "").split(",") if name.strip()]
        rules = Rules(redact)
        self.prices = read_prices(from_environment("prices") if prices is None else prices)
        self.store = open_store(store)
        self.store.check_keys()
        self.internal = RecorderCore(self.namespace, self.store, options, rules, call_policy)

    def call(
        self,
        tool: str,
        arguments: Any = ABSENT,
        *,
        via: str,
        function: Any = None,
        schema: Any = None,
        tool_call_id: object = None,
        injected: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        model: object = None,
        provider: object = None,
        host_run_id: object = None,
        conversation: object = None,
        notes: Mapping[str, Any] | None = None,
        tool_exists: bool = True,
        remote: bool = False,
        run: RunHandle | Run | Step | None = None,
        parent: Call | None = None,
        same_as: Call | None = None,
        pause_key: str | None = None,
        resumes: PausedCall | None = None,
    ) -> Call:
        """Describe one execution of a tool. The `Call` that is returned says how to start it and end it.

        Args:
            tool: The name that the model used.
            arguments: What the model sent, usually a dictionary. Leave it out if it is not known.
            via: A short lower-case label for the adapter, such as "toolkit". It is stored in the row.
            function: The Python function that will run, or a list of candidates. With it, `@record_tool` on
                that function is the same call, even if it sees another name or converted arguments.
            schema: The JSON Schema of the arguments, or a Pydantic model class. Its hash is stored, and an
                argument whose format is `password` is masked.
            tool_call_id: The id that the model gave to its request. It need not be unique.
            injected: The values that the host passes to the tool by itself, by name. They are left out of
                the arguments, and masked if the result or the error quotes them.
            metadata: The host's metadata. Each keyword of `context()` can be given here, with `arcaeon_`
                before its name, and then wins over `context()`. No other key is read.
            model: The name of the model that asked for the call.
            provider: Who serves that model, such as "openai".
            host_run_id: The id under which the host's own tracing shows this call.
            conversation: The id of the chat, thread or session.
            notes: More values for the call's private content, under names that this method does not use.
            tool_exists: Pass False if the model made the name up. It is then stored as erasable content.
            remote: Pass True if the tool runs in another process, so that no observer here can see it too.
                Such a call has a parent only if `parent` is given.
            run: The run from `start_run` or `run`, if the call is not inside its `with` block.
            parent: The call that this one is part of, if it is not made inside that call's context.
            same_as: Another recorder's `Call` for this execution, if one adapter serves several recorders.
            pause_key: A name for this call that is unique in the store, and that the host will know again
                after a pause. If the call pauses, `find_pause` finds it by this name in any process.
            resumes: The paused call that this one continues.
        """
        if type(via) is not str or via not in _known_labels:
            _check_via(via)
        if type(arguments) is dict and (injected or not remote):
            arguments, injected = without_injected(arguments, injected)
        request = Request(tool, via, arguments)
        request.function = function
        request.tool_exists = tool_exists
        if not isinstance(tool, str):
            request.tool = str(tool)
            request.tool_exists = False
        request.tool_call_id = tool_call_id
        request.model = model
        request.provider = provider
        request.host_run_id = host_run_id
        request.conversation = conversation
        if schema is not None:
            summary = schema if type(schema) is Schema else schema_from(schema)
            request.schema_hash, _, request.secret_names, request.accepted_names = summary
        if injected:
            request.injected = dict(injected)
        if metadata:
            request.scope = scope_in(metadata, METADATA_KEYS)
        if notes:
            request.notes = checked_notes(notes)
        if run:
            request.run = run if isinstance(run, Run) else run.run
            request.block = run.block
        return Call(self.internal, request, parent, same_as, resumes, pause_key, remote)

    def find_pause(self, pause_key: str) -> PausedCall | None:
        """Return the newest call that paused with this `pause_key`, in any process that uses the store."""
        pauses = load_pauses(self.internal, pause_key, PausedCall)
        return pauses[0] if pauses else None

    def decide(
        self,
        call: PausedCall | Call | None,
        verdict: str,
        *,
        response: Any = ABSENT,
        arguments: Any = ABSENT,
        tool: Any = ABSENT,
        approver: str | None = None,
    ) -> None:
        """Record what a person answered about a call. This never fails because of the store.

        Args:
            call: A paused call, or a started `Call` if the host asks without pausing. If it is None, as when
                `find_pause` found nothing, nothing is recorded.
            verdict: One of `approved`, `rejected`, `edited`, and `answered` for any other reply.
            response: The answer as the host received it.
            arguments: The new arguments, after an edit.
            tool: The new tool, after an edit that changed it.
            approver: Who decided. The default is the approver of the current `context()`.
        """
        if verdict not in _VERDICTS:
            raise InvalidInputError(f"verdict is {verdict!r}; use one of: {', '.join(_VERDICTS)}")
        if call is None:
            return
        paused = call.reference() if isinstance(call, Call) else call
        given = {"response": response, "arguments": arguments, "tool": tool}
        values = {name: value for name, value in given.items() if value is not ABSENT}
        of_context = current_block().take_approver()
        if approver := approver or of_context:
            values["approver"] = approver
        approvers[paused.call] = approver
        row = {"op": "decision", "call": paused.call, "verdict": verdict}
        entry = Entry(row, self.internal.encode(values), paused.subjects, os.urandom(16).hex())
        self.internal.writer_for(paused.namespace).write_or_hold([entry])

    @contextmanager
    def run(self, agent: str) -> Iterator[OwnRun]:
        """Make the calls and model usage inside the block one run, whose record can be proved."""
        block = fix_invocation(EMPTY)
        run = self.internal.open_run(checked_label("agent", agent), "python", block.scope.namespace)
        run.block = block
        entered = Entered(Block(EMPTY, block, run=run), sys._getframe())
        try:
            yield run
        except BaseException as error:
            run.end_after(error)
            raise
        finally:
            run.end("ok")
            entered.leave()

    def start_run(
        self,
        agent: str,
        *,
        via: str,
        metadata: Mapping[str, Any] | None = None,
        counts_usage: bool = False,
        resumes: PausedCall | None = None,
    ) -> RunHandle:
        """Record that a framework is invoking `agent`. This is `run` for adapters.

        The invocation gets a run of its own, unless it happens inside a run, as a sub-agent's does. It then
        joins that run. `via` and `metadata` are as for `call`. Pass `counts_usage=True` if you call
        `add_usage` for the agent's model calls, so that their spans are not counted too. If the invocation
        continues after a pause, `resumes` is any of its paused calls, and it gets back its earlier values.
        """
        _check_via(via)
        block = fix_invocation(scope_in(metadata, METADATA_KEYS))
        block.is_invocation = True
        if resumes:
            block.resume(scope_of(self.internal, resumes.run or resumes))
        for listener in counting_listeners if counts_usage else ():
            listener()
        execution = enclosing()
        if outer := innermost_run(execution.run if execution else None):
            return RunHandle(self.internal, self.prices, outer, None, block, counts_usage)
        run = self.internal.open_run(str(agent), via, block.scope.namespace)
        run.block = block
        return RunHandle(self.internal, self.prices, run, run, block, counts_usage)

    @may_block
    def check(self) -> None:
        """Raise `RecordingError` unless a call could be recorded now. This suits a readiness probe.

        It records no call, and does not create the store. It waits for the disk or the database.
        """
        try:
            self.store.check_writable(self.namespace, try_a_write=True)
            if self.store.newest(self.namespace):
                self.internal.writer_for(None).settle()
            for writer in self.internal.writers:
                if writer.is_behind:
                    writer.flush()
        except (ArcaeonError, OSError) as error:
            raise RecordingError(f"calls cannot be recorded in {self.store.location}: {error}") from error

    def flush(self) -> None:
        """Return once every row so far is on disk and signed. Raise `LedgerWriteError` if one is not."""
        self.internal.flush()

    def close(self) -> None:
        """Flush, and release the files. A later call opens them again, so it is not lost."""
        self.internal.flush(close=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Recorder({self.namespace!r}, store={self.store.location!r})"

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Frameworks copy their tools and their configuration.


def portable(recorder: Recorder) -> Callable[[], Recorder]:
    """Return a function that can be pickled, and that makes a recorder like this one in another process."""
    with forks.postponed():
        import pickle

    options, rules, policy = recorder.internal.settings
    try:
        pickled_rules = pickle.dumps(rules.added)
    except Exception as error:
        options, pickled_rules = _without_content(options, error), pickle.dumps(())
    where = (recorder.namespace, recorder.store.address)
    return partial(_rebuilt, *where, options, pickled_rules, policy.text if policy else None, recorder.prices)


def _rebuilt(
    namespace: str, address: str, options: Options, rules: bytes, policy: str | None, prices: dict[str, Price]
) -> Recorder:
    with forks.postponed():
        import pickle

    recorder = Recorder.__new__(Recorder)  # The environment and the policy's file may have changed since.
    recorder.namespace, recorder.prices, recorder.store = namespace, prices, open_store(address)
    call_policy = None if policy is None else CallPolicy(policy, "of the parent process")
    try:
        added = pickle.loads(rules)
    except Exception as error:  # A function under `if __name__ == "__main__"` exists only in the parent.
        options, added = _without_content(options, error), ()
    recorder.internal = RecorderCore(namespace, recorder.store, options, Rules(added), call_policy)
    return recorder


def _without_content(options: Options, error: Exception) -> Options:
    logger.warning(
        "A spawned worker will record no arguments and no results, because a function in redact= cannot "
        "be sent to it (%s). Define that function at the top level of a module.",
        error,
    )
    return options._replace(content=False)


def _check_via(via: str) -> None:
    if checked_code("via", via) == VIA_SPANS:
        raise InvalidInputError(f"via={VIA_SPANS!r} is reserved for calls that are read from spans")
    _known_labels[via] = None


def checked_recorder(recorder: object) -> Recorder:
    if not isinstance(recorder, Recorder):
        raise InvalidTypeError(f'expected a Recorder, such as Recorder("billing"), not {recorder!r:.80}')
    return recorder


_installed: Recorder | None = None
_from_environment: dict[tuple[str, str | None], Recorder] = {}  # The key is a namespace and a store.


@contextmanager
def redirected(recorder: Recorder, location: os.PathLike[str]) -> Iterator[None]:
    """Make `recorder` write to another store inside the block. The application may hold a reference to it."""
    before = recorder.store, recorder.internal
    recorder.store = open_store(location)
    recorder.internal = recorder.internal.with_store(recorder.store)
    try:
        yield
    finally:
        recorder.store, recorder.internal = before


def install_default(recorder: Recorder | None) -> Recorder | None:
    """Make `recorder` the default. Return the one that it replaces."""
    global _installed
    previous, _installed = _installed, recorder
    _from_environment.clear()
    return previous


def installed_recorder() -> Recorder | None:
    return _installed


def default_recorder() -> Recorder:
    """Return the recorder from `instrument()`, or else one that is set up from the environment."""
    if _installed:
        return _installed
    namespace = default_namespace()
    key = (namespace, from_environment("store"))
    return _from_environment.get(key) or _from_environment.setdefault(key, Recorder(namespace))
