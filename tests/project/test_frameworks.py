"""Each adapter and each integration, with its real framework in its environment, and a scripted model."""

import json
import os
import subprocess

import pytest
from helpers import NO_TELEMETRY, PROJECT, only_call, respond, verdict, web_server
from traces import Receiver, run_records

pytestmark = pytest.mark.extended

ARGUMENTS = {"invoice": "INV-1042"}

# These are pytest's arguments for the tests of each adapter.
ADAPTERS = {path.stem.removeprefix("test_"): [path] for path in PROJECT.glob("tests/frameworks/test_*.py")}
ADAPTERS["langchain"] = [PROJECT / "tests" / "adapters" / "test_conformance.py", "-k", "TestLangChain"]


def python_for(framework):
    environment = "older" if framework in ("crewai", "mcp_1", "strands") else "main"
    return PROJECT / "build" / "frameworks" / environment / "bin" / "python"


@pytest.mark.parametrize("adapter", sorted(ADAPTERS))
def test_the_adapter_passes_its_tests(adapter, tmp_path):
    command = [python_for(adapter), "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += ["--basetemp", tmp_path / "inner", *ADAPTERS[adapter]]
    # The options of this run, such as `-m extended`, are not meant for that one.
    variables = os.environ | {"PYTEST_ADDOPTS": "", "FAIL_ON_SKIP": "1"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr


def scripted_model(request):
    """Asks for the refund, and then says that it is done, in OpenAI's layout or in Gemini's."""
    body = request.rfile.read(int(request.headers["Content-Length"]))
    is_done = b"is refunded" in body
    if "generateContent" in request.path:
        part = {"text": "Done."} if is_done else {"functionCall": {"name": "refund", "args": ARGUMENTS}}
        reply = {
            "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
            "usageMetadata": {"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110},
        }
        return respond(request, json.dumps(reply).encode(), headers={"Content-Type": "application/json"})
    call = {
        "index": 0,
        "id": "c1",
        "type": "function",
        "function": {"name": "refund", "arguments": json.dumps(ARGUMENTS)},
    }
    message = {"role": "assistant", **({"content": "Done."} if is_done else {"tool_calls": [call]})}
    choice = {"index": 0, "finish_reason": "stop" if is_done else "tool_calls"}
    reply = {"id": f"r{is_done}", "created": 1, "model": "m", "object": "chat.completion"}
    usage = {"usage": {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}}
    if json.loads(body).get("stream"):
        chunks = [{**reply, "choices": [{**choice, "delta": message}]}, {**reply, "choices": [], **usage}]
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
        return respond(request, events.encode(), headers={"Content-Type": "text/event-stream"})
    whole = {**reply, "choices": [{**choice, "message": message}], **usage}
    return respond(request, json.dumps(whole).encode(), headers={"Content-Type": "application/json"})


def run_agent(framework, model, **variables):
    with web_server(scripted_model) as url:
        offline = NO_TELEMETRY | {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}
        offline |= {"GOOGLE_GEMINI_BASE_URL": url, "GOOGLE_API_KEY": "none"}
        offline |= {"HTTPS_PROXY": url, "https_proxy": url}  # A vendor's upload ends at the scripted model.
        offline |= {"OPENAI_AGENTS_DISABLE_TRACING": "0"}  # Its program replaces the upload of traces.
        python = python_for(framework)
        program = PROJECT / "integrations" / framework / "agent.py"
        done = subprocess.run(
            [python, program, model], env=os.environ | offline | variables, capture_output=True, text=True
        )
    assert "Done." in done.stdout and "Traceback" not in done.stderr, done.stderr


def assert_recorded(store):
    call = only_call(store)
    assert (call["tool"], call["arguments"], call["status"], call["subject"]) == (
        "refund",
        ARGUMENTS,
        "ok",
        "customer-812",
    )
    assert call["result"] in ("INV-1042 is refunded", {"result": "INV-1042 is refunded"})
    assert [(each["run_id"], each["tokens"], each["tool_calls"]) for each in run_records(store)] == [
        (call["run"], 220, 1)
    ]
    assert verdict(store)


@pytest.mark.parametrize(
    ("framework", "model"),
    [
        ("pydantic-ai", "openai-chat:m"),
        ("openai-agents", "m"),
        ("strands", "m"),
        ("google-adk", "gemini-2.5-flash"),
    ],
)
def test_in_the_agents_process(store, framework, model):
    run_agent(framework, model, OTEL_TRACES_SAMPLER="always_off")
    assert_recorded(store)
    assert only_call(store)["observed"] is None


def test_langgraph_through_the_receiver(store):
    with Receiver(store) as receiver:
        run_agent(
            "langgraph",
            "openai:m",
            OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=receiver.url,
            OTEL_EXPORTER_OTLP_HEADERS=f"Authorization=Bearer%20{receiver.key}",
        )
    assert_recorded(store)
