"""A scripted model on loopback that has run a tool of its own, in each provider's layout, streamed or not."""

import json
import struct
import zlib
from contextlib import contextmanager

from helpers import calls, respond, web_server

QUERY = {"query": "refund rules"}
FOUND = "https://example.com/rules"
TOKENS = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}


def openai_reply(text):
    action = {"type": "search", **QUERY, "sources": [{"type": "url", "url": FOUND}]}
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": action}
    content = [{"type": "output_text", "text": text, "annotations": []}]
    said = {"type": "message", "id": "m1", "role": "assistant", "status": "completed", "content": content}
    details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    whole = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "status": "completed"}
    whole |= {"output": [search, said], "usage": TOKENS | details}
    place = {"output_index": 1, "content_index": 0, "item_id": "m1"}
    return whole, [
        {"type": "response.created", "response": whole | {"status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": search | {"status": "searching"}},
        {"type": "response.output_item.done", "output_index": 0, "item": search},
        {"type": "response.output_item.added", "output_index": 1, "item": said | {"content": []}},
        {"type": "response.output_text.delta", **place, "delta": text},
        {"type": "response.completed", "response": whole},
    ]


def anthropic_reply(text):
    use = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": QUERY}
    page = {"type": "web_search_result", "url": FOUND, "title": "Rules", "encrypted_content": "x"}
    result = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": [page]}
    whole = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "usage": TOKENS}
    arguments = json.dumps(QUERY)
    fragments = [
        {"type": "input_json_delta", "partial_json": each} for each in (arguments[:5], arguments[5:])
    ]
    blocks = [
        (use | {"input": {}}, fragments),
        (result, []),
        ({"type": "text", "text": ""}, [{"type": "text_delta", "text": text}]),
    ]
    events = [{"type": "message_start", "message": whole | {"content": []}}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": TOKENS})
    content = [use, result, {"type": "text", "text": text}]
    return whole | {"content": content, "stop_reason": "end_turn"}, [*events, {"type": "message_stop"}]


def gemini_reply(text):
    def chunk(*parts, **beside):
        candidate = {"content": {"role": "model", "parts": parts}, **beside}
        return {"candidates": [candidate], "modelVersion": "m", "usageMetadata": {"promptTokenCount": 100}}

    code = {"executableCode": {"language": "PYTHON", "code": f"print(look_up({QUERY['query']!r}))"}}
    result = {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": FOUND}}
    said = {"text": text}
    whole = chunk(code, result, said, finishReason="STOP")
    return whole, [chunk(code), chunk(result), chunk(said, finishReason="STOP")]


def interaction(text):
    asked = {"type": "google_search_call", "id": "g1", "arguments": {"queries": [QUERY["query"]]}}
    result = {"type": "google_search_result", "call_id": "g1", "result": [{"search_suggestions": FOUND}]}
    said = {"type": "model_output", "content": [{"type": "text", "text": text}]}
    whole = {"id": "i1", "model": "m", "status": "completed"}
    return whole | {"steps": [asked, result, said]}, [
        {"event_type": "step.start", "index": 0, "step": asked | {"arguments": {}}},
        {"event_type": "step.delta", "index": 0, "delta": asked},
        {"event_type": "step.start", "index": 1, "step": result},
        {"event_type": "step.start", "index": 2, "step": said | {"content": []}},
        {"event_type": "step.delta", "index": 2, "delta": said["content"][0]},
        {"event_type": "interaction.completed", "interaction": whole},
    ]


def bedrock_reply(text):
    use = {"toolUseId": "t1", "name": "nova_grounding", "type": "server_tool_use"}
    result = {"toolUseId": "t1", "type": "nova_grounding_result", "status": "success"}
    content = [
        {"toolUse": use | {"input": QUERY}},
        {"toolResult": result | {"content": [{"text": FOUND}]}},
        {"text": text},
    ]
    counts = {
        "usage": {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110},
        "metrics": {"latencyMs": 1},
    }
    whole = {"output": {"message": {"role": "assistant", "content": content}}, "stopReason": "end_turn"}
    blocks = [
        ({"toolUse": use}, {"toolUse": {"input": json.dumps(QUERY)}}),
        ({"toolResult": result}, {"toolResult": [{"text": FOUND}]}),
        ({}, {"text": text}),
    ]
    events = [("messageStart", {"role": "assistant"})]
    for index, (start, delta) in enumerate(blocks):
        place = {"contentBlockIndex": index}
        events += [("contentBlockStart", place | {"start": start})] if start else []
        events += [("contentBlockDelta", place | {"delta": delta}), ("contentBlockStop", place)]
    return whole | counts, [*events, ("messageStop", {"stopReason": "end_turn"}), ("metadata", counts)]


def chat_completion(text):
    cited = {
        "type": "url_citation",
        "url_citation": {"url": FOUND, "title": "", "start_index": 0, "end_index": 1},
    }
    said = {"role": "assistant", "content": text, "annotations": [cited]}
    choice = {"index": 0, "finish_reason": "stop", "message": said}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    return {"id": "c1", "object": "chat.completion", "model": "m", "choices": [choice], "usage": usage}, []


def amazon_message(kind, payload):
    fields = {":event-type": kind, ":message-type": "event", ":content-type": "application/json"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    body = json.dumps(payload).encode()
    message = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message += struct.pack(">I", zlib.crc32(message)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


_LAYOUTS = {
    "responses": openai_reply,
    "messages": anthropic_reply,
    "generatecontent": gemini_reply,
    "interactions": interaction,
    "converse": bedrock_reply,
    "completions": chat_completion,
}


@contextmanager
def provider(text="Done."):
    """Yield the model's URL. Whatever it is asked, it has looked `QUERY` up, and answers with `text`."""

    def answer(request):
        asked = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        path = request.path.lower()
        whole, events = next(layout for word, layout in _LAYOUTS.items() if word in path)(text)
        if "converse-stream" in path:
            body, kind = (
                b"".join(amazon_message(*each) for each in events),
                "application/vnd.amazon.eventstream",
            )
        elif asked.get("stream") or "stream" in path:
            names = (each.get("type") or each.get("event_type") for each in events)
            lines = (
                f"event: {name}\n" * bool(name) + f"data: {json.dumps(each)}\n\n"
                for name, each in zip(names, events, strict=True)
            )
            body, kind = "".join(lines).encode(), "text/event-stream"
        else:
            body, kind = json.dumps(whole).encode(), "application/json"
        respond(request, body, headers={"Content-Type": kind})

    with web_server(answer) as url:
        yield url


def check_the_providers_call(store, via, tool="web_search", *, is_in_a_run=True):
    """Check that the provider's tool is the only call, and has all of its values."""
    (call,) = calls(store)
    assert (call["tool"], call["via"], call["status"], call["model"]) == (tool, via, "ok", "m")
    assert QUERY["query"] in str(call["arguments"])
    assert FOUND in str((call["arguments"], call["result"]))
    assert bool(call["run"]) == is_in_a_run
    return call
