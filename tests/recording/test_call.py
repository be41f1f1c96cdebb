"""`recorder.call` and the other methods on which adapters are built."""

import asyncio
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import pytest
from helpers import Disk, calls, ledger_of, only_call, outline, run_python, stored_bytes, verdict
from langgraph.errors import GraphInterrupt
from opentelemetry.sdk.trace import TracerProvider
from pydantic import BaseModel, SecretStr

from arcaeon_instrument import (
    DeniedError,
    InvalidInputError,
    LedgerSpanProcessor,
    Outcome,
    Recorder,
    RecordingError,
    authority,
    context,
    declare_framework,
    find_runs,
    record_tool,
)
from arcaeon_instrument._internal.adapters.mcp.server import RecordingOptions, ServerState
from arcaeon_instrument._internal.adapters.mcp.session import McpSession
from arcaeon_instrument._internal.recording import events, rows


@pytest.fixture(autouse=True)
def own_declarations(monkeypatch):
    """Keep what a test declares from reaching other tests."""
    for name in ("_statuses", "_injected_types", "_denials"):
        monkeypatch.setattr(events, name, getattr(events, name).copy())
    yield
    events.is_injected_type.cache_clear()


@pytest.fixture
def denying(store):
    Path("policy.toml").write_text('version = "1"')
    return Recorder("billing", store=store, policy="policy.toml")


def fields(store, *names):
    return [tuple(call[name] for name in names) for call in calls(store)]


def in_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def test_a_block_records_everything_that_it_was_told(store, recorder):
    schema = {"type": "object", "properties": {"cents": {"type": "integer"}}}
    details = {"tool_call_id": "c1", "model": "m", "conversation": "chat", "notes": {"server": "shop"}}
    metadata = {"arcaeon_subject": 812, "arcaeon_principal": "agent://7", "other": "unread"}
    with recorder.call(
        "refund", {"cents": 5}, via="kit", schema=schema, metadata=metadata, **details
    ) as call:
        call.result = None
        call.artifact = {"receipt": 1}
    wanted = {"call": call.id, "via": "kit", "status": "ok", "subject": "812", "artifact": {"receipt": 1}}
    assert only_call(store).items() >= (wanted | details).items()
    assert only_call(store)["authority"] == authority("agent://7", tool_schema=schema)
    assert b"unread" not in stored_bytes(store)
    assert verdict(store)


def test_an_async_block_is_cancelled_with_its_task(store, recorder):
    async def wait():
        async with recorder.call("wait", {}, via="kit"):
            asyncio.current_task().cancel()
            await asyncio.sleep(10)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(wait())
    assert outline(store) == [("wait", "cancelled")]


ENDINGS = {
    "ok": (lambda call: call.succeed(7), {"result": 7}),
    "error": (lambda call: call.fail("declined"), {"error": "declined"}),
    "cancelled": (lambda call: call.cancel(), {}),
    "paused": (lambda call: call.pause("Sure?"), {"result": "Sure?"}),
    "not_run": (lambda call: call.skip("refused", "Too many."), {"reason": "refused", "error": "Too many."}),
}


@pytest.mark.parametrize("status", ENDINGS)
@pytest.mark.parametrize("is_started", [True, False])
def test_each_ending_counts_once_from_any_thread(store, recorder, status, is_started):
    end, wanted = ENDINGS[status]
    call = recorder.call("refund", {}, via="kit")
    if is_started:
        asyncio.run(call.start_async())
    in_another_thread(end, call)
    call.succeed("too late")
    found = only_call(store)
    assert found.items() >= {"status": status, **wanted}.items()
    has_run_unwatched = not is_started and status in ("ok", "error", "cancelled")
    assert (found["observed"] == "after") == has_run_unwatched
    assert (found["reason"] == "proposed") == (status == "paused" and not is_started)


def test_an_ending_inside_the_block_wins_over_leaving_it(store, recorder):
    with recorder.call("refund", {}, via="kit") as call:
        call.fail("the host swallowed an error")
    assert outline(store) == [("refund", "error")]


def test_a_call_cannot_be_used_for_a_second_execution(store, recorder):
    call = recorder.call("refund", {}, via="kit").start()
    with pytest.raises(RecordingError, match="used already"):
        call.start()
    with call:
        call.result = 1
    with pytest.raises(RecordingError, match="used already"), call:
        pytest.fail("it ran")
    assert fields(store, "status", "result") == [("ok", 1)]


def test_an_after_hook_does_not_change_a_denial(store, denying):
    call = denying.call("refund", {}, via="kit")
    with pytest.raises(DeniedError):
        call.start()
    call.succeed("the host's refusal text")
    assert outline(store) == [("refund", "denied")]


def test_a_call_that_could_not_be_stopped_is_judged_and_keeps_its_status(store, denying):
    denying.call("web_search", {}, via="kit").end(Outcome("ok", "hit", duration_ns=5_000_000))
    call = only_call(store)
    assert (call["status"], call["policy"]["verdict"], call["duration_us"]) == ("ok", "denied", 5000)


def test_an_observed_call_is_unfinished_until_its_result_comes(store, denying):
    call = denying.call("web_search", {}, via="kit", remote=True).observe()
    assert outline(store) == [("web_search", "unfinished")]
    call.succeed("hit")
    assert (only_call(store)["result"], only_call(store)["policy"]["verdict"]) == ("hit", "denied")


def test_a_decorator_stops_a_call_that_an_adapter_only_observes(store, recorder, denying, monkeypatch):
    call = denying.call("refund", {}, via="kit").observe()
    with pytest.raises(DeniedError):
        record_tool(lambda: pytest.fail("it ran"), recorder=denying, name="refund")()
    call.succeed()
    disk = Disk(monkeypatch)
    disk.full = True
    call = recorder.call("refund", {}, via="kit").observe()
    with pytest.raises(RecordingError):
        record_tool(lambda: pytest.fail("it ran"), recorder=recorder, name="refund")()
    call.succeed()
    disk.full = False
    recorder.flush()
    assert fields(store, "status") == [("denied",), ("not_run",)]


@pytest.mark.parametrize("via", ["", "My Framework", "x" * 41, "otel", None, ["kit"]])
def test_a_label_that_cannot_go_into_a_row_is_refused(recorder, via):
    with pytest.raises(InvalidInputError, match="via"):
        recorder.call("refund", {}, via=via)


def test_a_wrong_status_reason_verdict_or_note_is_refused(recorder):
    with pytest.raises(InvalidInputError, match="status"):
        Outcome("success")
    with pytest.raises(InvalidInputError, match="reason"):
        recorder.call("refund", {}, via="kit").skip("Ann said no")
    with pytest.raises(InvalidInputError, match="verdict"):
        recorder.decide(None, "yes")
    with pytest.raises(InvalidInputError, match="'arguments'"):
        recorder.call("refund", {"cents": 500}, via="kit", notes={"arguments": {"cents": 5}})


def test_odd_values_from_a_model_are_recorded_and_never_raise(store, recorder):
    with recorder.call({"name": "Zebedee"}, '{"cut": ', via="kit", schema=object(), tool_call_id=["x"]):
        pass
    assert fields(store, "arguments", "status") == [('{"cut": ', "ok")]
    assert "Zebedee" not in ledger_of(store).read_text()


# Schemas and injected values


def test_a_model_class_is_a_schema_and_declares_secrets(store, recorder):
    class Unlock(BaseModel):
        word: SecretStr

    with recorder.call("unlock", {"word": "Zq7hunterX2"}, via="kit", schema=Unlock):
        pass
    assert only_call(store)["authority"] == authority(
        "agent://billing", tool_schema=Unlock.model_json_schema()
    )
    assert b"Zq7hunter" not in stored_bytes(store)


def test_a_schema_that_is_changed_in_place_gets_a_new_hash(store, recorder):
    schema = {"properties": {"a": {}}}
    recorder.call("add", {}, via="kit", schema=schema).succeed()
    schema["properties"]["b"] = {}
    recorder.call("add", {}, via="kit", schema=schema).succeed()
    assert len({call["authority"]["tool_schema_hash"] for call in calls(store)}) == 2


@pytest.mark.parametrize(
    ("more", "accepted"),
    [
        ({}, {"a"}),
        ({"additionalProperties": False}, {"a"}),
        ({"additionalProperties": {}}, None),
        ({"patternProperties": {"^x": {}}}, None),
        ({"allOf": [{"properties": {"b": {}}}]}, None),
    ],
)
def test_the_names_that_a_schema_accepts(recorder, more, accepted):
    call = recorder.call("add", {}, via="kit", schema={"properties": {"a": {}}, **more})
    assert call.request.accepted_names == accepted


def test_the_decorator_and_the_proxy_tell_the_masker_what_a_tool_accepts(recorder, monkeypatch):
    accepted = []
    real = rows.envelope_data

    def watched(values, masker, **options):
        if "arguments" in values:
            accepted.append(masker.accepted)
        return real(values, masker, **options)

    monkeypatch.setattr(rows, "envelope_data", watched)
    with pytest.raises(TypeError):
        record_tool(lambda command, *rest: None, recorder=recorder)("ls", password="ls")
    record_tool(lambda command, **more: None, recorder=recorder)("ls", password="ls")

    session = McpSession(ServerState(recorder, RecordingOptions(address="shop")))
    listing = {"tools": [{"name": "run", "inputSchema": {"properties": {"command": {}}}}]}
    session.from_client(b'{"id": 1, "method": "tools/list"}')
    session.from_server(json.dumps({"id": 1, "result": listing}).encode())
    session.from_client(b'{"id": 2, "method": "tools/call", "params": {"name": "run"}}')
    assert accepted == [{"command", "rest"}, None, {"command"}]


def test_injected_values_are_left_out_and_masked_where_they_come_back(store, recorder):
    arguments = {"order": "A", "handle": "h4ndle-77"}
    with recorder.call("fetch", arguments, via="kit", injected={"handle": "h4ndle-77"}) as call:
        call.result = "fetched with h4ndle-77"
    assert fields(store, "arguments", "result") == [({"order": "A"}, "fetched with [masked:injected]")]
    assert "handle" in arguments


# Declarations


def exception_from(module, name, base=Exception):
    return type(name, (base,), {"__module__": module})


def status_after(store, recorder, kind):
    @record_tool(recorder=recorder)
    def fail():
        raise kind("why")

    with pytest.raises(kind):
        fail()
    return calls(store)[-1]["status"]


@pytest.mark.parametrize(
    ("module", "name", "status"),
    [
        ("pydantic_ai.exceptions", "ApprovalRequired", "paused"),
        ("pydantic_ai", "CallDeferred", "paused"),
        ("trio", "Cancelled", "cancelled"),
        ("shop.errors", "ApprovalRequired", "error"),
        ("pydantic_ai_extras", "ApprovalRequired", "error"),
        ("shop.errors", "Cancelled", "error"),
        ("shop.errors", "CancelledError", "error"),
        ("shop.errors", "GraphInterrupt", "error"),
    ],
)
def test_an_exception_is_a_frameworks_only_if_its_module_is(store, recorder, module, name, status):
    assert status_after(store, recorder, exception_from(module, name)) == status


def test_declared_exceptions_match_by_class_by_name_and_as_base_classes(store, recorder):
    stop = exception_from("kit", "Stop")
    declare_framework("kit", cancellations=[stop], returns="kit.Handoff")
    kinds = [stop, exception_from("kit", "Stop"), exception_from("kit.flow", "Handoff")]
    kinds.append(exception_from("shop", "Ask", GraphInterrupt))
    assert [status_after(store, recorder, kind) for kind in kinds] == ["cancelled", "error", "ok", "paused"]


@pytest.mark.parametrize("option", ["pauses", "cancellations", "returns", "injected", "denial"])
def test_a_bare_name_is_refused(option):
    with pytest.raises(InvalidInputError, match="bare name"):
        declare_framework("kit", **{option: "Wait" if option == "denial" else ["Wait"]})


def test_a_type_that_is_declared_late_is_injected_from_then_on(store, recorder):
    class Session: ...

    tool = record_tool(lambda session: None, recorder=recorder)
    tool(Session())
    declare_framework("kit", injected=[Session])
    tool(Session())
    assert [list(call["arguments"]) for call in calls(store)] == [["session"], []]


def test_a_denial_is_the_error_that_the_calls_framework_understands(store, recorder, denying):
    class ToolFailed(Exception): ...

    declare_framework("kit", denial=ToolFailed)
    with pytest.raises(ToolFailed, match="no rule allows") as raised:
        denying.call("refund", {}, via="kit").start()
    assert isinstance(raised.value, DeniedError)
    with pytest.raises(ToolFailed), recorder.call("refund", {}, via="kit"):
        record_tool(lambda: pytest.fail("it ran"), recorder=denying, name="refund")()
    assert outline(store) == [("refund", "denied")] * 2


# Once


def test_the_same_adapter_inside_a_call_makes_a_new_call_and_another_adapter_does_not(store, recorder):
    with recorder.call("refund", {"cents": 5}, via="kit") as outer:
        with recorder.call("refund", {"cents": 5}, via="server", tool_call_id="c1") as same:
            same.result = "inner"
        with recorder.call("refund", {"cents": 5}, via="kit"):
            pass
        with recorder.call("refund", {"cents": 6}, via="other"):
            pass
        outer.result = "outer"
    assert same.id == outer.id
    assert fields(store, "via", "parent", "result", "tool_call_id") == [
        ("kit", None, "outer", "c1"),
        ("kit", outer.id, None, None),
        ("other", outer.id, None, None),
    ]


def test_one_adapter_can_serve_two_recorders(store, recorder):
    first = recorder.call("refund", {}, via="kit").start()
    second = Recorder("mirror", store=store).call("refund", {}, via="kit", same_as=first).start()
    second.succeed(7)
    assert sorted(fields(store, "namespace", "call", "result")) == [
        ("billing", first.id, 7),
        ("mirror", first.id, 7),
    ]


def test_a_detached_call_never_hides_another_execution(store, recorder):
    refund = record_tool(lambda cents: cents, recorder=recorder, name="refund")
    call = recorder.call("refund", {"cents": 5}, via="kit", function=refund).start()
    refund(9999)
    with context(subject="someone else"):
        refund(5)
    in_another_thread(refund, 5)  # Only this one is the call's own execution.
    refund(5)
    call.succeed(5)
    refund(5)
    assert fields(store, "via", "parent") == [("kit", None)] + [("decorator", None)] * 4


def test_a_remote_call_is_never_merged_with_a_local_one(store, recorder):
    call = recorder.call("refund", {}, via="kit", remote=True).start()
    record_tool(lambda: 1, recorder=recorder, name="refund")()
    call.succeed()
    assert fields(store, "via") == [("kit",), ("decorator",)]


def test_many_detached_calls_in_any_order_are_each_recorded_once(store, recorder):
    rng = random.Random(18)
    refund = record_tool(lambda cents: cents, recorder=recorder, name="inner_name")
    amounts = [rng.randrange(8) for _ in range(100)]
    started = [recorder.call("refund", {"cents": n}, via="kit", function=refund).start() for n in amounts]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(refund, rng.sample(amounts, len(amounts))))
        list(pool.map(lambda call, cents: call.succeed(cents), started, amounts))
    assert fields(store, "tool", "result", "parent") == [("refund", cents, None) for cents in amounts]


def test_an_explicit_parent_passes_on_its_subject(store, recorder):
    outer = recorder.call("delegate", {}, via="kit", metadata={"arcaeon_subject": "c-1"}).start()
    in_another_thread(lambda: recorder.call("refund", {}, via="kit", parent=outer).start().succeed())
    outer.succeed()
    assert fields(store, "parent", "subject") == [(None, "c-1"), (outer.id, "c-1")]


def test_a_span_around_a_call_that_never_ran_does_not_make_it_ok(store, recorder):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(LedgerSpanProcessor(recorder))
    with provider.get_tracer("test").start_as_current_span("execute_tool payout"):
        recorder.call("payout", {}, via="kit").skip("rejected")
    assert outline(store) == [("payout", "not_run")]


def test_a_followed_generator_outlives_the_block(store, recorder):
    with recorder.call("pages", {}, via="kit") as call:
        pages = call.follow(page for page in (1, 2))
        assert next(pages) == 1
    assert outline(store) == [("pages", "unfinished")]
    assert list(pages) == [2]
    assert only_call(store)["result"] == [1, 2]


def test_a_generator_does_not_run_if_its_call_ended_before_its_start_was_written(recorder):
    call = recorder.call("pages", {}, via="kit")
    pages = call.follow(pytest.fail("it ran") for _ in range(1))
    call.cancel()
    with pytest.raises(RecordingError):
        next(pages)


# Pauses


def test_another_process_decides_and_resumes_in_the_tenants_ledger(store, recorder):
    declare_framework("kit", pauses=[TimeoutError])
    with (
        context(subject="customer-812", namespace="tenant-a"),
        suppress(TimeoutError),
        recorder.call("refund", {"cents": 500}, via="kit", pause_key="chat-7/c1") as call,
    ):
        raise TimeoutError("Sure?")
    code = """
        from arcaeon_instrument import Recorder

        recorder = Recorder("billing")
        assert recorder.find_pause("chat-8/c1") is None
        paused = recorder.find_pause("chat-7/c1")
        recorder.decide(paused, "edited", arguments={"cents": 50}, approver="manager")
        recorder.call("refund", {"cents": 50}, via="kit", resumes=paused).start().succeed()
    """
    run_python(code)
    paused, resumed = calls(store, namespace="tenant-a", subject="customer-812")
    assert (paused["result"], resumed["resumes"], resumed["status"]) == ("Sure?", call.id, "ok")
    decision = resumed["decision"]
    assert (decision["verdict"], decision["arguments"], decision["approver"]) == (
        "edited",
        {"cents": 50},
        "manager",
    )
    notes = stored_bytes(store / "private" / "spool")
    assert call.id.encode() in notes
    assert b"customer-812" not in notes


def test_a_decision_on_a_call_that_did_not_pause(store, recorder):
    call = recorder.call("refund", {}, via="kit", metadata={"arcaeon_subject": "c-1"}).start()
    with context(approver="manager"):
        recorder.decide(call, "rejected", response="no")
    call.skip("rejected")
    (found,) = calls(store, subject="c-1")
    assert (
        found["decision"].items() >= {"verdict": "rejected", "approver": "manager", "response": "no"}.items()
    )


def test_a_pause_note_that_cannot_be_read_is_absent(store, recorder):
    recorder.call("refund", {}, via="kit", pause_key="key").pause()
    (path,) = (store / "private" / "spool" / "pauses").iterdir()
    for damage in (b"{", b"7", b'[{"call": 7}]', b'["\xff"]', b"[" * 100_000):
        path.write_bytes(damage)
        assert recorder.find_pause("key") is None


def test_a_pause_that_release_0_3_saved_is_found(store, recorder):
    note = {"call": "ab" * 16, "link": "l", "namespace": None, "interrupt": "i", "position": None}
    path = store / "private" / "spool" / "pauses" / sha256(b"thread\ntask").hexdigest()[:32]
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps([{**note, "subject_ids": None, "subject": "cd" * 32}]))
    paused = recorder.find_pause("thread\ntask")
    assert (paused.call, paused.subject) == ("ab" * 16, "cd" * 32)


# Runs


def test_a_run_from_hooks_counts_its_calls_tokens_and_cost(store):
    recorder = Recorder("billing", store=store, prices={"m": {"input": 1, "output": 3}})
    run = recorder.start_run("support", via="kit")
    in_another_thread(lambda: recorder.call("refund", {}, via="kit", run=run).start().succeed())
    recorder.call("outside", {}, via="kit").succeed()
    run.add_usage(input_tokens=1_000_000, output_tokens=1_000_000, model="m")
    run.add_usage(input_tokens=1, output_tokens=1, cost=0.5)
    run.end("paused")
    (found,) = find_runs(store)
    wanted = {"source": "kit", "status": "paused", "tool_calls": 1, "tokens": 2_000_002, "cost": 4.5}
    assert found.items() >= wanted.items()


def test_a_run_is_also_an_async_context_manager(store, recorder):
    async def invoke():
        async with recorder.start_run("support", via="kit"), recorder.call("refund", {}, via="kit"):
            pass

    asyncio.run(invoke())
    assert [(run["status"], run["tool_calls"]) for run in find_runs(store)] == [("ok", 1)]


def test_an_invocation_inside_a_run_joins_it(store, recorder):
    with pytest.raises(KeyError), recorder.start_run("support", via="kit"):
        with recorder.start_run("helper", via="kit") as inner:
            inner.add_usage(input_tokens=2, output_tokens=3)
        recorder.call("refund", {}, via="kit").succeed()
        raise KeyError
    found = [(run["agent"], run["status"], run["tool_calls"], run["tokens"]) for run in find_runs(store)]
    assert found == [("support", "error", 1, 5)]
