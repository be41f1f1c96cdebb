"""What both proxies record of a conversation. The frames go straight to the session that they share."""

import json

import pytest
from helpers import calls, only_call, rows, verdict

from arcaeon_instrument._internal.adapters.mcp import session as session_module
from arcaeon_instrument._internal.adapters.mcp.server import RecordingOptions, ServerState
from arcaeon_instrument._internal.adapters.mcp.session import McpSession

DONE = {"content": [{"type": "text", "text": "done"}]}
TASK = {"task": {"taskId": "t1", "status": "working"}}
YES = {"action": "accept", "content": {"confirm": True}}


class Wire:
    def __init__(self, recorder, **options):
        self.session = McpSession(ServerState(recorder, RecordingOptions(address="shop", **options)))

    def client(self, **message):
        self.session.from_client(json.dumps(message).encode())

    def server(self, **message):
        self.session.from_server(json.dumps(message).encode())

    def ask(self, method, result, **params):
        self.client(id=1, method=method, params=params)
        self.server(id=1, result=result)


@pytest.fixture
def wire(recorder):
    return Wire(recorder)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (YES, "approved"),
        ({"action": "accept"}, "approved"),
        ({"action": "accept", "content": {"confirm": False}}, "answered"),
        ({"action": "decline"}, "rejected"),
        ({"action": "cancel"}, "answered"),
    ],
)
def test_an_answer_to_a_question_is_a_decision(store, wire, answer, expected):
    wire.client(id=1, method="tools/call", params={"name": "refund"})
    wire.server(id=1, method="elicitation/create", params={"message": "Sure?"})
    wire.client(id=1, result=answer)
    wire.server(id=1, result=DONE)
    call = only_call(store)
    assert (call["status"], call["decision"]["verdict"]) == ("ok", expected)
    assert call["decision"]["response"] == answer


def test_a_question_that_two_calls_could_have_asked_is_put_with_neither(store, wire):
    wire.client(id=1, method="tools/call", params={"name": "refund"})
    wire.client(id=2, method="tools/call", params={"name": "wipe"})
    wire.server(id="q", method="elicitation/create", params={"message": "Sure?"})
    wire.client(id="q", result=YES)
    refund, wipe, question = calls(store)
    assert (refund["decision"], wipe["decision"]) == (None, None)
    assert (question["arguments"], question["decision"]["verdict"]) == ({"message": "Sure?"}, "approved")


def test_answers_in_repeated_calls_go_to_the_calls_that_asked(store, wire):
    for cents in (1, 2):
        wire.ask("tools/call", {"resultType": "input_required"}, name="refund", arguments={"cents": cents})
    for cents, answer in ((1, YES), (2, {"action": "decline"})):
        wire.ask("tools/call", DONE, name="refund", arguments={"cents": cents}, inputResponses={"q": answer})
    first, second, first_again, second_again = calls(store)
    assert (first["decision"]["verdict"], second["decision"]["verdict"]) == ("approved", "rejected")
    assert (first_again["resumes"], second_again["resumes"]) == (first["call"], second["call"])


def test_an_answer_to_a_question_that_another_proxy_saw_is_kept(store, wire):
    wire.ask("tools/call", DONE, name="refund", requestState="s", inputResponses={"q": YES})
    assert only_call(store)["decision"]["verdict"] == "approved"


def test_a_models_answer_is_no_decision(store, wire):
    wire.ask("tools/call", DONE, name="refund", inputResponses={"q": {"role": "assistant", "content": {}}})
    assert only_call(store)["decision"] is None


def test_a_task_is_decided_and_ended_after_a_restart(store, recorder, wire):
    wire.ask("tools/call", TASK, name="slow", _meta={"arcaeon.subject": "customer-1"})
    restarted = Wire(recorder)
    restarted.ask("tasks/update", {}, taskId="t1", inputResponses={"q": YES})
    for _ in range(2):
        restarted.ask("tasks/get", {"status": "completed", "result": DONE}, taskId="t1")
    call = only_call(store)
    assert (call["tool"], call["result"], call["decision"]["verdict"]) == ("slow", "done", "approved")
    start, end = (row for row in rows(store) if row["op"].startswith("tool."))
    assert (end["subject"], end["tool"]) == (start["subject"], "slow")
    assert verdict(store, require=["complete"])


def test_a_task_that_two_proxies_see_ends_once(store, recorder):
    proxies = [Wire(recorder, is_remote=True) for _ in range(2)]
    proxies[0].ask("tools/call", TASK, name="slow")
    for proxy in reversed(proxies):
        proxy.ask("tasks/result", DONE, taskId="t1")
    assert [row["op"] for row in rows(store)].count("tool.end") == 1


@pytest.mark.parametrize(("is_fetched", "error"), [(True, "card expired"), (False, "it failed")])
def test_a_failed_task_has_its_own_error_if_that_is_fetched(store, wire, monkeypatch, is_fetched, error):
    wire.ask("tools/call", TASK, name="slow")
    wire.ask("tasks/get", {"status": "failed", "statusMessage": "it failed"}, taskId="t1")
    if is_fetched:
        wire.client(id=2, method="tasks/result", params={"taskId": "t1"})
        wire.server(id=2, error={"code": 1, "message": "card expired"})
    monkeypatch.setattr(session_module, "ERROR_FETCH_SECONDS", 0)
    wire.ask("ping", {})
    assert (only_call(store)["status"], only_call(store)["error"]) == ("error", error)


def test_a_name_counts_as_made_up_only_against_a_whole_and_current_list(store, wire):
    wire.ask("tools/list", {"tools": [{"name": "a"}], "nextCursor": "2"})
    wire.ask("tools/call", DONE, name="on_a_later_page")
    wire.ask("tools/list", {"tools": [{"name": "b"}]}, cursor="2")
    wire.ask("tools/call", DONE, name="made_up")
    wire.server(method="notifications/tools/list_changed")
    wire.ask("tools/call", DONE, name="new")
    named = [row["tool"] for row in rows(store) if row["op"] == "tool.start"]
    assert named == ["on_a_later_page", "<unknown>", "new"]
