"""The conformance kit: pytest tests of the promises that every adapter has to keep.

Subclass `AdapterConformance` in a test module, and tell it how to make your framework run some tools::

    from arcaeon_instrument.testing import AdapterConformance

    class TestToolkit(AdapterConformance):
        via = "toolkit"
        lacks = ("approvals",)

        def run_tools(self, recorder, tools, requests):
            agent = toolkit.Agent(ScriptedModel(requests), tools, hooks=LedgerHooks(recorder))
            return agent.run().tool_replies

This is the only module of the package that imports pytest.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import pytest
from opentelemetry.sdk.trace import TracerProvider

from arcaeon_instrument import (
    InvalidInputError,
    LedgerSpanProcessor,
    Recorder,
    attach,
    context,
    find_calls,
    find_runs,
    record_tool,
    verify_file,
)
from arcaeon_instrument._internal.reading import folder_holds
from arcaeon_instrument._internal.recording.background import in_asyncio
from arcaeon_instrument._internal.recording.writer import RetryingWriter
from arcaeon_instrument._internal.store.opening import open_store

__all__ = ["FEATURES", "AdapterConformance"]

Tool = Callable[..., Any]
ModelRequest = tuple[str, dict[str, Any]]  # This is a tool's name and its arguments.
Test = TypeVar("Test", bound=Callable[..., None])

# Not every framework can offer these. An adapter names those that it cannot in `lacks`.
FEATURES = {
    "approvals": "A person's approval step is recorded as a pause and a decision.",
    "call_ids": "Each call has the id that the model gave to its request.",
    "context": "The values of a `context()` around the agent reach its calls.",
    "denial_reasons": "The model is told why a call was denied, and the agent carries on.",
    "nesting": "A call inside a tool names that tool as its parent, and `attach()` works there.",
    "parallel": "The requests of one turn can run at the same time.",
    "runs": "Each invocation of the agent is a run.",
    "schemas": "Each call has the hash of its tool's schema.",
    "tokens": "A run has the tokens of its model's replies, counted once.",
    "unknown_tools": "A request for a tool that does not exist is recorded.",
}

_NAMESPACE = "conformance"
_WAIT_SECONDS = 20
_API_KEY = "sk-proj-" + "Zx81kQ7mPw3Lr9Tb5Vn2Yc6Hd4Jf0GsA"  # It is split so that no scanner reports a leak.
_POLICY = """
version = "1"
[[allow]]
principals = "*"
tools = "refund"
arguments.properties.cents.maximum = 100
"""
_KILLED_PROGRAM = """
import json, runpy, sys
file, name, store, path = sys.argv[1:]
sys.path[:0] = json.loads(path)
runpy.run_path(file)[name]()._die_inside_a_tool(store)
"""


def _needs(feature: str) -> Callable[[Test], Test]:
    def mark(test: Test) -> Test:
        vars(test)["feature"] = feature
        return test

    return mark


class _Disk:
    """Watches every recorder's writes and syncs, and makes them fail on demand."""

    def __init__(self, monkeypatch: pytest.MonkeyPatch) -> None:
        self.failing: str | None = None  # Set this to "writes" or "syncs".
        self.is_synced = False
        self.has_blocked_a_loop = False
        append, sync, sync_async = RetryingWriter._append, RetryingWriter.sync, RetryingWriter.sync_async

        def watched_append(*arguments: Any) -> int:
            self._raise_if("writes")
            self.is_synced = False
            return append(*arguments)

        def watched_sync(*arguments: Any) -> None:
            self._raise_if("syncs")
            self.has_blocked_a_loop |= in_asyncio()
            sync(*arguments)
            self.is_synced = True

        async def watched_sync_async(*arguments: Any) -> None:
            self._raise_if("syncs")
            await sync_async(*arguments)
            self.is_synced = True

        monkeypatch.setattr(RetryingWriter, "_append", watched_append)
        monkeypatch.setattr(RetryingWriter, "sync", watched_sync)
        monkeypatch.setattr(RetryingWriter, "sync_async", watched_sync_async)

    def _raise_if(self, operation: str) -> None:
        if self.failing == operation:
            raise OSError(f"the conformance kit makes all {operation} fail")


class _Ledger:
    """A temporary store, with a recorder for it and ways to read it back."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.store = folder / "conformance-store"
        self._recorders: list[Recorder] = []

    def recorder(self, **options: Any) -> Recorder:
        self._recorders.append(Recorder(_NAMESPACE, store=self.store, **options))
        return self._recorders[-1]

    def recorder_with_policy(self) -> Recorder:
        """Return a recorder whose policy allows only refunds of up to 100 cents."""
        path = self.folder / "conformance-policy.toml"
        path.write_text(_POLICY)
        return self.recorder(policy=path)

    def calls(self, *fields: str, **filters: Any) -> list[tuple[Any, ...]]:
        """Return these fields of each call, oldest first."""
        found: list[Mapping[str, Any]] = list(find_calls(self.store, **filters))
        return [tuple(call[field] for field in fields) for call in found]

    def rows(self) -> list[dict[str, Any]]:
        lines = (self.store / "ledgers" / f"{_NAMESPACE}.jsonl").read_bytes().splitlines()
        return [json.loads(line) for line in lines]

    def holds(self, text: str) -> bool:
        return folder_holds(open_store(self.store), text.encode())

    def close(self) -> None:
        for recorder in self._recorders:
            recorder.close()


def _expect(got: Any, wanted: Any, promise: str) -> None:
    """Fail with the broken promise. Pytest explains a plain `assert` only in test modules."""
    __tracebackhide__ = True
    if got != wanted:
        raise AssertionError(f"{promise}\n  expected: {wanted!r}\n       got: {got!r}")


def _refund(ran: list[int]) -> Tool:
    """Return a tool that appends its argument to `ran`."""

    def refund(cents: int) -> str:
        """Refunds an amount."""
        ran.append(cents)
        return f"refunded {cents}"

    return refund


class AdapterConformance:
    """The tests of one adapter. A subclass must be at the top level of its module, and be named `Test...`.

    Attributes:
        via: The label with which the adapter records calls.
        is_async: Whether `run_tools` gets coroutine functions, and runs the agent in an event loop. Make a
            second subclass if the framework has both modes.
        lacks: The `FEATURES` that the framework cannot offer. Their tests are left out.
    """

    via: ClassVar[str]
    is_async: ClassVar[bool] = False
    lacks: ClassVar[Sequence[str]] = ()

    def __init_subclass__(cls) -> None:
        if unknown := set(cls.lacks) - FEATURES.keys():
            raise InvalidInputError(f"`lacks` has {min(unknown)!r}; use some of: {', '.join(FEATURES)}")
        for name, test in vars(AdapterConformance).items():
            feature = getattr(test, "feature", None)
            if feature in cls.lacks or (feature == "tokens" and "runs" in cls.lacks):
                setattr(cls, name, None)
            elif feature and getattr(cls, name) is None:
                setattr(cls, name, test)  # A parent class lacks the feature, but this one has it.

    def run_tools(
        self, recorder: Recorder, tools: Mapping[str, Tool], requests: Sequence[ModelRequest]
    ) -> Sequence[object]:
        """Run a real agent whose scripted model makes all `requests` in one turn, and then stops.

        Give the agent each function in `tools` under its key, and connect the adapter to `recorder` for this
        invocation only. Each of the model's two replies reports 100 input tokens and 10 output tokens.
        Return what the model was told for each request, in order. If the framework raises, let the exception
        through.
        """
        raise NotImplementedError("a subclass of AdapterConformance has to define run_tools")

    def run_until_approval(
        self, recorder: Recorder, tools: Mapping[str, Tool], request: ModelRequest
    ) -> Callable[[bool], object]:
        """Run an agent until it waits for a person to approve `request`.

        Return a function that resumes the agent, with True to approve or False to reject.
        """
        raise NotImplementedError('define run_until_approval, or add "approvals" to `lacks`')

    @pytest.fixture
    def ledger(self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[_Ledger]:
        for name in [name for name in os.environ if name.startswith("ARCAEON_")]:
            monkeypatch.delenv(name)
        ledger = _Ledger(tmp_path)
        yield ledger
        ledger.close()
        for path in ledger.store.glob("ledgers/*.jsonl"):
            if path.stat().st_size:
                _expect(verify_file(path).ok, True, "The ledger verifies after every test.")

    @pytest.fixture
    def disk(self, ledger: _Ledger, monkeypatch: pytest.MonkeyPatch) -> Iterator[_Disk]:
        disk = _Disk(monkeypatch)
        yield disk
        disk.failing = None

    def _in_own_mode(self, function: Tool) -> Tool:
        if not self.is_async:
            return function

        @wraps(function)
        async def awaited(*arguments: Any, **keywords: Any) -> Any:
            return await asyncio.to_thread(function, *arguments, **keywords)

        return awaited

    def _refunds(self, recorder: Recorder, tool: Tool, *amounts: int) -> list[str]:
        """Offer `tool` as `refund`, and request it for each amount. Return what the model was told."""
        requests = [("refund", {"cents": cents}) for cents in amounts]
        replies = self.run_tools(recorder, {"refund": self._in_own_mode(tool)}, requests)
        return [str(reply) for reply in replies]

    # What is recorded

    def test_a_call_has_its_name_arguments_and_result(self, ledger: _Ledger) -> None:
        (reply,) = self._refunds(ledger.recorder(), _refund([]), 5)
        _expect("refunded 5" in reply, True, "The model gets the tool's result.")
        _expect(
            ledger.calls("tool", "via", "arguments", "status", "result", "parent", "observed"),
            [("refund", self.via, {"cents": 5}, "ok", "refunded 5", None, None)],
            "A call is recorded once, as it happens, with its own values.",
        )

    def test_a_tool_that_raises_is_an_error(self, ledger: _Ledger) -> None:
        class ApprovalRequired(Exception):
            """The application's own error, which has the same name as a framework's."""

        def refund(cents: int) -> str:
            """Fails."""
            raise ApprovalRequired("the card was declined")

        with suppress(Exception):
            self._refunds(ledger.recorder(), refund, 5)
        found = [(status, "declined" in str(error)) for status, error in ledger.calls("status", "error")]
        _expect(found, [("error", True)], "A tool that raised is an error, with its message.")

    def test_secrets_are_not_stored(self, ledger: _Ledger) -> None:
        def log_in(user: str, password: str) -> str:
            """Logs in."""
            return f"{user} logged in with {password} and got {_API_KEY}"

        request = ("log_in", {"user": "ann", "password": "Zq7hunterX9"})
        (reply,) = self.run_tools(ledger.recorder(), {"log_in": self._in_own_mode(log_in)}, [request])
        ledger.close()
        _expect(_API_KEY in str(reply), True, "Masking changes only the record, not what the model gets.")
        stored = [ledger.holds(text) for text in ("logged in", "Zq7hunterX9", _API_KEY)]
        _expect(stored, [True, False, False], "The result is stored, without the password and the key.")

    @_needs("call_ids")
    def test_each_call_has_the_id_of_its_request(self, ledger: _Ledger) -> None:
        self._refunds(ledger.recorder(), _refund([]), 1, 2)
        ids = {request_id for (request_id,) in ledger.calls("tool_call_id") if request_id}
        _expect(len(ids), 2, "Two requests have two ids.")

    @_needs("schemas")
    def test_the_schema_hash_follows_the_schema(self, ledger: _Ledger) -> None:
        def refund(cents: int, note: str = "") -> str:
            """Refunds an amount."""
            return note

        for tool in (_refund([]), _refund([]), refund):
            self._refunds(ledger.recorder(), tool, 5)
        first, same, other = (block.get("tool_schema_hash") for (block,) in ledger.calls("authority"))
        _expect([first == same, first == other], [True, False], "The hash changes only with the schema.")

    @_needs("context")
    def test_a_call_gets_the_values_of_its_context(self, ledger: _Ledger) -> None:
        recorder = ledger.recorder()
        with context(subject="customer-812", namespace="tenant-a"):
            self._refunds(recorder, _refund([]), 1)
        self._refunds(recorder, _refund([]), 2)
        _expect(
            ledger.calls("subject", "namespace"),
            [("customer-812", "tenant-a"), (None, _NAMESPACE)],
            "A call has the subject and the ledger of its own request, and of no other.",
        )

    @_needs("runs")
    def test_each_invocation_is_a_run(self, ledger: _Ledger) -> None:
        recorder = ledger.recorder()
        self._refunds(recorder, _refund([]), 1, 2)
        self._refunds(recorder, _refund([]), 3)
        runs = [(run["source"], run["status"], run["tool_calls"]) for run in find_runs(ledger.store)]
        _expect(runs, [(self.via, "ok", 2), (self.via, "ok", 1)], "Each invocation is a run of its calls.")

    @_needs("tokens")
    def test_a_run_has_the_tokens_of_its_model(self, ledger: _Ledger) -> None:
        self._refunds(ledger.recorder(), _refund([]), 1)
        tokens = [run["tokens"] for run in find_runs(ledger.store)]
        _expect(tokens, [220], "The run has 100 input and 10 output tokens from each of two replies.")

    @_needs("unknown_tools")
    def test_an_unknown_tool_did_not_run(self, ledger: _Ledger) -> None:
        with suppress(Exception):
            self.run_tools(ledger.recorder(), {"refund": self._in_own_mode(_refund([]))}, [("mail_ann", {})])
        _expect(ledger.calls("tool", "status"), [("mail_ann", "not_run")], "The request is `not_run`.")
        _expect("mail_ann" in str(ledger.rows()), False, "A made-up name is content, and is in no row.")

    # No effect without a record

    def test_the_start_is_on_disk_before_the_tool_runs(self, ledger: _Ledger, disk: _Disk) -> None:
        seen = []

        def refund(cents: int) -> str:
            """Looks at the ledger."""
            seen.append((disk.is_synced, ledger.calls("tool", "arguments", "status")))
            return "done"

        self._refunds(ledger.recorder(), refund, 5)
        wanted = [(True, [("refund", {"cents": 5}, "unfinished")])]
        _expect(seen, wanted, "The start is written and synced before the tool runs.")
        if self.is_async:
            _expect(disk.has_blocked_a_loop, False, "The event loop does not wait for the disk.")

    @pytest.mark.parametrize("operation", ["writes", "syncs"])
    def test_no_tool_runs_if_the_store_fails(self, ledger: _Ledger, disk: _Disk, operation: str) -> None:
        ran: list[int] = []
        recorder = ledger.recorder()
        disk.failing = operation
        with suppress(Exception):
            self._refunds(recorder, _refund(ran), 1)
        _expect(ran, [], "A tool whose start cannot be recorded does not run.")
        disk.failing = None
        self._refunds(recorder, _refund(ran), 2)
        recorder.flush()
        executed = [call for call in ledger.calls("arguments", "status") if call[1] != "not_run"]
        _expect(executed, [({"cents": 2}, "ok")], "Only the call after the store's recovery has run.")

    def test_continue_runs_the_tool_and_leaves_a_gap(self, ledger: _Ledger, disk: _Disk) -> None:
        ran: list[int] = []
        recorder = ledger.recorder(on_failure="continue")
        disk.failing = "writes"
        self._refunds(recorder, _refund(ran), 5)
        disk.failing = None
        recorder.flush()
        gaps = [row["calls"] for row in ledger.rows() if row["op"] == "gap"]
        _expect((ran, gaps), ([5], [1]), 'With on_failure="continue", the tool runs and a gap row counts it.')

    def test_a_result_survives_a_store_that_fails_afterwards(self, ledger: _Ledger, disk: _Disk) -> None:
        def refund(cents: int) -> str:
            """Breaks the store."""
            disk.failing = "writes"
            return "done"

        recorder = ledger.recorder()
        (reply,) = self._refunds(recorder, refund, 5)
        _expect("done" in reply, True, "After the tool ran, the model gets its result.")
        disk.failing = None
        recorder.flush()
        _expect(ledger.calls("status", "result"), [("ok", "done")], "The end row is held and retried.")

    def test_a_tool_that_is_killed_is_unfinished(self, ledger: _Ledger) -> None:
        file = sys.modules[type(self).__module__].__file__
        arguments = [str(file), type(self).__name__, str(ledger.store), json.dumps(sys.path, default=str)]
        command = [sys.executable, "-c", _KILLED_PROGRAM, *arguments]
        child = subprocess.run(command, capture_output=True, text=True, timeout=10 * _WAIT_SECONDS)
        _expect(child.stdout.endswith("dying\n"), True, f"The child reaches the tool.\n{child.stderr}")
        wanted = [("refund", {"cents": 5}, "unfinished")]
        _expect(ledger.calls("tool", "arguments", "status"), wanted, "A kill leaves the call unfinished.")

    def _die_inside_a_tool(self, store: str) -> None:
        def refund(cents: int) -> str:
            """Kills its process."""
            os.write(1, b"dying\n")
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
            return "survived"

        self._refunds(Recorder(_NAMESPACE, store=store), refund, 5)

    # Policies and people

    def test_a_denied_tool_does_not_run(self, ledger: _Ledger) -> None:
        ran: list[int] = []
        recorder = ledger.recorder_with_policy()
        with suppress(Exception):
            self._refunds(recorder, _refund(ran), 500)
        self._refunds(recorder, _refund(ran), 50)
        _expect(ran, [50], "Only the call that the policy allows runs.")
        _expect(ledger.calls("status"), [("denied",), ("ok",)], "The denial is recorded once.")

    @_needs("denial_reasons")
    def test_the_model_is_told_why_a_call_was_denied(self, ledger: _Ledger) -> None:
        denied, allowed = self._refunds(ledger.recorder_with_policy(), _refund([]), 500, 50)
        _expect("`maximum` 100" in denied, True, f"The model gets the policy's reason, not {denied!r}.")
        _expect("refunded 50" in allowed, True, "The agent carries on after a denial.")

    @_needs("approvals")
    @pytest.mark.parametrize("verdict", ["approved", "rejected"])
    def test_an_approval_step_is_a_pause_and_a_decision(self, ledger: _Ledger, verdict: str) -> None:
        ran: list[int] = []
        tools = {"refund": self._in_own_mode(_refund(ran))}
        with context(subject="customer-812"):
            resume = self.run_until_approval(ledger.recorder(), tools, ("refund", {"cents": 5}))
        _expect(
            (ran, ledger.calls("status")), ([], [("paused",)]), "A call that waits for a person is paused."
        )
        with context(approver="manager"):
            resume(verdict == "approved")
        ((paused, decision),) = ledger.calls("call", "decision", status="paused")
        decided = decision and (decision["verdict"], decision["approver"])
        _expect(decided, (verdict, "manager"), "The paused call has the decision and its approver.")
        _expect(
            (ran, ledger.calls("status", "resumes", subject="customer-812")[1:]),
            ([5], [("ok", paused)]) if verdict == "approved" else ([], [("not_run", paused)]),
            "The resumption is a new call of the same subject, and is `ok` only if the tool ran.",
        )

    @_needs("approvals")
    def test_each_tenant_resumes_its_own_pause(self, ledger: _Ledger) -> None:
        tools = {"refund": self._in_own_mode(_refund([]))}
        recorder = ledger.recorder()
        waiting = {}
        for tenant in ("tenant-a", "tenant-b"):
            with context(namespace=tenant):
                waiting[tenant] = self.run_until_approval(recorder, tools, ("refund", {"cents": 5}))
        with context(approver="manager"):
            waiting["tenant-a"](True)
        _expect(
            ledger.calls("namespace", "status"),
            [("tenant-a", "paused"), ("tenant-b", "paused"), ("tenant-a", "ok")],
            "A resumed call is in its own tenant's ledger, even if another tenant has an equal request.",
        )
        if "runs" not in self.lacks:
            _expect(
                [(run["namespace"], run["status"]) for run in find_runs(ledger.store)],
                [("tenant-a", "paused"), ("tenant-b", "paused"), ("tenant-a", "ok")],
                "A resumed run is in its own tenant's ledger. Pass `resumes` to `start_run`.",
            )

    # Once

    def test_record_tool_on_the_function_adds_no_call(self, ledger: _Ledger) -> None:
        recorder = ledger.recorder_with_policy()
        # The policy would deny a call of this name, so a second verdict would show too.
        tool = record_tool(self._in_own_mode(_refund([])), recorder=recorder, name="another_name")
        self.run_tools(recorder, {"refund": tool}, [("refund", {"cents": 5})])
        wanted = [("refund", self.via, "ok")]
        _expect(ledger.calls("tool", "via", "status"), wanted, "One execution is one call, with one verdict.")

    def test_a_span_of_the_tool_adds_no_call(self, ledger: _Ledger) -> None:
        recorder = ledger.recorder()
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(LedgerSpanProcessor(recorder))

        def refund(cents: int) -> str:
            """Describes itself in a span."""
            attributes = {"gen_ai.tool.call.arguments": json.dumps({"cents": cents})}
            with provider.get_tracer("conformance").start_span("execute_tool refund", attributes=attributes):
                return "done"

        self._refunds(recorder, refund, 5)
        provider.shutdown()
        _expect(ledger.calls("via", "result"), [(self.via, "done")], "One execution is one call.")

    def test_equal_requests_are_separate_calls(self, ledger: _Ledger) -> None:
        ran: list[int] = []
        self._refunds(ledger.recorder(), _refund(ran), 5, 5)
        _expect(ledger.calls("status", "parent"), [("ok", None)] * len(ran), "Each execution is a call.")

    @_needs("parallel")
    def test_parallel_calls_keep_their_own_results(self, ledger: _Ledger) -> None:
        all_running = threading.Barrier(3)

        def refund(cents: int) -> str:
            """Waits for the others."""
            all_running.wait(_WAIT_SECONDS)
            return f"refunded {cents}"

        self._refunds(ledger.recorder(), refund, 1, 2, 3)
        _expect(
            sorted(ledger.calls("result", "arguments", "parent"), key=str),
            [(f"refunded {cents}", {"cents": cents}, None) for cents in (1, 2, 3)],
            "Calls that overlap have their own results, and none is the parent of another.",
        )

    @_needs("nesting")
    def test_a_call_inside_a_tool_is_its_child(self, ledger: _Ledger) -> None:
        recorder = ledger.recorder()
        namesake = record_tool(_refund([]), recorder=recorder)

        def refund(cents: int) -> str:
            """Calls another function that has the same name."""
            attach(b"receipt")
            return str(namesake(cents + 1))

        self._refunds(recorder, refund, 5)
        calls = ledger.calls("call", "parent", "attachments")
        found = [(parent, len(attachments or ())) for _, parent, attachments in calls]
        _expect(found, [(None, 1), (calls[0][0], 0)], "The tool has the attachment, and the inner call.")
