"""Reading a model's reply from its bytes. tests/frameworks does the same through the real clients."""

import json

import pytest
from helpers import fields_of_calls
from providers import FOUND, QUERY, amazon_message, anthropic_reply, bedrock_reply, openai_reply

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
