"""A program that seeds `random` sends different spans with the same ids."""

import json
import time

import pytest
from helpers import calls, cli, stored_bytes
from traces import run_records

from arcaeon_instrument._internal.adapters.otel.spans import Span
from arcaeon_instrument._internal.adapters.receiver.intake import Intake, Sender

BEGAN_NS = 1_790_000_000 * 10**9


def span(span_id, parent_id, name, attributes, ms, lasting):
    start = BEGAN_NS + round(ms * 10**6)
    return Span(7, span_id, parent_id, name, "x", attributes, start, start + round(lasting * 10**6))


def root(ms, subject):
    attributes = {"gen_ai.operation.name": "invoke_agent", "arcaeon.subject": subject}
    return span(1, 0, "invoke_agent a", attributes, ms, 100)


def tool(ms, span_id, whose, **more):
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "refund", **more}
    attributes["gen_ai.tool.call.arguments"] = json.dumps({"whose": whose})
    return span(span_id, 1, "execute_tool refund", attributes, ms, 2)


def inner(ms, span_id, parent_id):
    attributes = {"mcp.method.name": "tools/call", "gen_ai.tool.name": "refund"}
    return span(span_id, parent_id, "tools/call refund", attributes, ms, 1)


ANN = [root(0, "ann"), tool(10, 2, "ann")]
BOB = [root(200, "bob"), tool(210, 2, "bob")]
OVERLAPPING = [root(5, "bob"), tool(15, 2, "bob")]
# Each case has the batches that are sent, and the number of calls that each run must end up with.
CASES = {
    "overlapping": ([ANN + OVERLAPPING], [1, 1]),
    "overlapping, in turn": ([ANN, OVERLAPPING], [1, 1]),
    "a call before its root": ([ANN, BOB[1:], BOB[:1]], [1, 1]),
    "an earlier call again": ([ANN, BOB, ANN[1:]], [1, 1]),
    "a copy through a float": ([ANN, BOB, [BOB[0], tool(209.9999, 2, "bob")]], [1, 1]),
    "an inner span with an earlier call's id": (
        [[*ANN, tool(20, 3, "ann")], [*BOB, inner(210.5, 3, 2)]],
        [1, 2],
    ),
    "a server whose clock is behind": ([[*ANN, inner(7, 3, 2)], [inner(207, 3, 2), *BOB]], [1, 1]),
    "a tool that seeds, and such a server": ([[*ANN, tool(30, 2, "ann"), inner(27, 9, 2)]], [2]),
    "a tool that seeds": ([[*ANN, tool(20, 2, "ann"), tool(30, 2, "ann"), tool(40, 1, "ann")]], [4]),
    "many": (
        [[each for n in range(9) for each in (root(n * 200, "ann"), tool(n * 200 + 1, 2, "ann"))]],
        [1] * 9,
    ),
}


def receive(recorder, batches):
    intake = Intake(recorder)
    for batch in batches:
        intake.receive(intake.parse(Sender("billing"), batch))
    return intake


def wait_out(intake):
    while intake.sweep(time.time() + 70):
        pass


@pytest.mark.parametrize(("batches", "calls_in_runs"), CASES.values(), ids=CASES)
def test_each_call_is_recorded_once_under_its_own_subject_and_run(store, recorder, batches, calls_in_runs):
    wait_out(receive(recorder, batches))
    found = calls(store)
    assert [call["subject"] for call in found] == [call["arguments"]["whose"] for call in found]
    assert len(found) == sum(calls_in_runs)
    assert sorted(run["tool_calls"] for run in run_records(store)) == calls_in_runs


def test_the_run_of_a_call_that_fits_no_root_is_ended(store, recorder):
    intake = receive(recorder, [[*ANN, tool(20, 2, "ann"), tool(140, 5, "ann")]])
    wait_out(intake)
    intake.sweep(time.time() + 90_000)
    assert sorted((run["status"], run["tool_calls"]) for run in run_records(store)) == [
        ("abandoned", 1),
        ("ok", 2),
    ]


def test_erasure_leaves_a_waiting_span_that_also_concerns_a_held_subject(store, recorder):
    waiting = [
        tool(10, 2, "of-both", **{"arcaeon.subject": ["ann", "bob"]}),
        tool(20, 2, "of-robert", **{"arcaeon.subject": "bob"}),
    ]
    intake = receive(recorder, [waiting])
    assert cli("hold", "add", "--subject", "ann", "--reason", "case 1").returncode == 0
    partly = cli("erase", "--subject", "bob", "--reason", "asked")
    assert partly.returncode == 3 and "waiting spans that stay" in partly.stdout
    wait_out(intake)
    assert b"of-both" in stored_bytes(store)
    assert b"of-robert" not in stored_bytes(store)


def test_erasure_tells_waiting_spans_apart(store, recorder):
    waiting = [
        tool(10, 2, "of-annabel", **{"arcaeon.subject": "ann"}),
        tool(20, 2, "of-robert", **{"arcaeon.subject": "bob"}),
    ]
    intake = receive(recorder, [waiting])
    assert cli("erase", "--subject", "ann", "--reason", "asked").returncode == 0
    wait_out(intake)
    assert len(calls(store)) == 2
    assert b"of-annabel" not in stored_bytes(store)
    assert b"of-robert" in stored_bytes(store)
