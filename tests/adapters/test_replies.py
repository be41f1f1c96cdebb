"""Reading a model's reply from its bytes. tests/frameworks does the same through the real clients."""

import json

import pytest
from helpers import fields_of_calls, rows
from providers import FOUND, QUERY, amazon_message, anthropic_reply, bedrock_reply, openai_reply

from arcaeon_instrument._internal.adapters import replies
from arcaeon_instrument._internal.adapters.replies import Reply


def read(recorder, content_type, body):
    reply = Reply(recorder, "toolkit", content_type)
    parts = [body[at : at + 7] for at in range(0, len(body), 7)]
    assert list(reply.follow(parts)) == parts


def as_events(events):
    return "".join(f"data: {json.dumps(each)}\r\n\r\n" for each in events).encode()


@pytest.mark.parametrize(("layout", "events"), [(openai_reply, 2), (anthropic_reply, 5)])
def test_a_stream_that_breaks_off_leaves_its_call_unfinished(store, recorder, layout, events):
    read(recorder, "text/event-stream", as_events(layout("Done.")[1][:events]))
    assert fields_of_calls(store, "tool", "status") == [("web_search", "unfinished")]


def test_bedrocks_binary_stream(store, recorder):
    body = b"".join(amazon_message(*each) for each in bedrock_reply("Done.")[1])
    read(recorder, "application/vnd.amazon.eventstream", body)
    assert fields_of_calls(store, "arguments", "result") == [(QUERY, [{"text": FOUND}])]


def test_a_reply_in_the_background_is_recorded_when_it_is_complete(store, recorder):
    whole, _ = openai_reply("Done.")
    for status in ("queued", "in_progress", "completed"):
        read(recorder, "application/json", json.dumps(whole | {"status": status}).encode())
    assert fields_of_calls(store, "tool", "status") == [("web_search", "ok")]


SEARCH = {"id": "g1", "toolType": "GOOGLE_SEARCH_WEB"}
GROUNDED = {"groundingMetadata": {"webSearchQueries": ["rules"], "groundingChunks": [{"web": {}}]}}
UNREAD_PAGE = {"retrievedUrl": FOUND, "urlRetrievalStatus": "URL_RETRIEVAL_STATUS_ERROR"}


@pytest.mark.parametrize(
    ("candidate", "call"),
    [
        (GROUNDED, ("google_search", "ok")),
        (
            GROUNDED | {"content": {"parts": [{"toolCall": SEARCH}, {"toolResponse": SEARCH}]}},
            ("google_search_web", "ok"),
        ),
        ({"groundingMetadata": {"groundingChunks": [{"maps": {"uri": FOUND}}]}}, ("google_maps", "ok")),
        ({"urlContextMetadata": {"urlMetadata": [UNREAD_PAGE]}}, ("url_context", "error")),
    ],
)
def test_each_of_geminis_tools_is_one_call(store, recorder, candidate, call):
    read(recorder, "text/event-stream", as_events([{"candidates": [candidate]}]))
    assert fields_of_calls(store, "tool", "status") == [call]


@pytest.mark.parametrize("body", [b"<html>", b"[1]", b'{"output": [null]}', b"[" * 100_000])
def test_a_body_that_is_no_reply_passes_unchanged(store, recorder, body):
    read(recorder, "application/json", body)
    assert not store.exists() or fields_of_calls(store, "tool") == []


def test_a_stream_without_its_content_type_is_read(store, recorder):
    read(recorder, "", as_events(anthropic_reply("Done.")[1]))
    assert fields_of_calls(store, "tool", "status") == [("web_search", "ok")]


def test_a_reply_that_comes_again_is_no_new_call(store, recorder):
    body = json.dumps(anthropic_reply("Done.")[0]).replace("srvtoolu_1", "srvtoolu_01WYG3ziw53XMcoyKL4XcZmE")
    for _ in range(2):
        read(recorder, "application/json", body.encode())
    assert fields_of_calls(store, "tool", "status") == [("web_search", "ok")]


def test_an_endless_body_is_not_kept_and_leaves_a_gap(store, recorder, monkeypatch):
    monkeypatch.setattr(replies, "MOST_UNREAD_BYTES", 100)
    with pytest.warns(UserWarning, match="not read"):
        read(recorder, "application/json", json.dumps(anthropic_reply("Done.")[0]).encode())
    assert [row["op"] for row in rows(store) if row["op"] in ("gap", "tool.start")] == ["gap"]


@pytest.mark.parametrize(
    ("path", "body", "is_to_a_model"),
    [
        ("/v1/messages", b'{"model": "m", "messages": []}', True),
        ("/model/m/invoke", b'{"anthropic_version": "1", "messages": []}', True),
        ("/v1/models/m:streamGenerateContent", b'{"contents": []}', True),
        ("/v1/responses/", b'{"prompt": {"id": "p"}, "input": []}', True),
        ("/v1/messages", b'{"messages": []}', False),
        ("/v1/messages", b"model=m&messages=1", False),
        ("/v1/messages", b"[" * 100_000, False),
        ("/v1/messages", b'{"a":' + b"[" * 100_000, False),
        ("/forms/7/responses", b'{"prompt": "Why?", "answer": "So."}', False),
        ("/chain/invoke", b'{"input": {}}', False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_request_to_a_model_is_known_by_its_path_and_its_fields(path, body, is_to_a_model):
    assert replies.asks_a_model("POST", path, lambda: body) == is_to_a_model
