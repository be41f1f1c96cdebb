"""Each adapter and each integration, with its real framework in its environment, and a scripted model."""

import json
import os
import subprocess
from collections import defaultdict
from xml.etree import ElementTree

import pytest
from helpers import NO_TELEMETRY, PROJECT, only_call, respond, verdict, web_server
from traces import Receiver, run_records

from arcaeon_instrument.testing import FEATURES, AdapterConformance

pytestmark = pytest.mark.extended

ARGUMENTS = {"invoice": "INV-1042"}

# The key names a module of tests/frameworks. The values are its row in the README, and the package tried.
ADAPTERS = {
    "langchain": ("LangChain, LangGraph", "langchain"),
    "openai_agents": ("OpenAI Agents SDK", "openai-agents"),
    "pydantic_ai": ("Pydantic AI", "pydantic-ai-slim"),
    "crewai": ("CrewAI", "crewai"),
    "google_adk": ("Google ADK", "google-adk"),
    "strands": ("Strands Agents", "strands-agents"),
    "claude_agent_sdk": ("Claude Agent SDK", "claude-agent-sdk"),
    "llama_index": ("LlamaIndex", "llama-index-core"),
    "agent_framework": ("Microsoft Agent Framework", "agent-framework-core"),
    "smolagents": ("smolagents", "smolagents"),
    "agno": ("Agno", "agno"),
    "dspy": ("DSPy", "dspy"),
    "haystack": ("Haystack", "haystack-ai"),
    "anthropic": ("Anthropic's tool runner", "anthropic"),
    "mcp": ("Servers on `mcp` 2", "mcp"),
    "mcp_1": ("`FastMCP` servers of `mcp` 1", "mcp"),
    "fastmcp": ("FastMCP servers", "fastmcp"),
}
COLUMNS = {
    "Stops a tool": {"stopping", "denial_reasons"},
    "Call id, schema": {"call_ids", "schemas"},
    "`context()`": {"context"},
    "Runs, tokens": {"runs", "tokens"},
    "Approvals": {"approvals"},
    "Parallel calls": {"parallel"},
}
IN_EVERY_ROW = {"nesting", "unknown_tools"}  # The README says this in a sentence.
STOPPING = "test_a_denied_tool_does_not_run"


def python_for(framework):
    environment = "older" if framework in ("crewai", "mcp_1", "strands") else "main"
    return PROJECT / "build" / "frameworks" / environment / "bin" / "python"


def run_python_for(framework, *arguments):
    # The options of this run, such as `-m extended`, are not meant for a run inside it.
    variables = os.environ | NO_TELEMETRY | {"PYTEST_ADDOPTS": "", "FAIL_ON_SKIP": "1", "HOME": os.getcwd()}
    command = [python_for(framework), *arguments]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def features_shown_in(report):
    """Return the features that every class of conformance tests has shown, and those that any test has."""
    by_class = defaultdict(set)
    partly = set()
    for case in ElementTree.parse(report).iter("testcase"):
        name = case.get("name").partition("[")[0]
        feature = (
            "stopping" if name == STOPPING else getattr(vars(AdapterConformance).get(name), "feature", None)
        )
        if feature and ".Test" in case.get("classname"):
            by_class[case.get("classname")].add(feature)
        partly |= {each.get("value") for each in case.iter("property") if each.get("name") == "partly"}
    return set.intersection(*by_class.values()), partly.union(*by_class.values())


def table_in_the_readme():
    text = (PROJECT / "README.md").read_text()
    return text[text.index("| Framework |") :].partition("\n\n")[0].splitlines()


def row_of(*cells):
    return f"| {' | '.join(cells)} |"


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_the_adapter_passes_its_tests_and_the_readme_says_what_they_show(adapter, tmp_path):
    tests = [PROJECT / "tests" / "frameworks" / f"test_{adapter}.py"]
    if adapter == "langchain":
        tests = [PROJECT / "tests" / "adapters" / "test_conformance.py", "-k", "TestLangChain"]
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp=inner", "--junitxml=report.xml"]
    run_python_for(adapter, "-m", "pytest", *options, *tests)

    title, package = ADAPTERS[adapter]
    version = run_python_for(adapter, "-c", f"import importlib.metadata as m; print(m.version({package!r}))")
    fully, partly = features_shown_in(tmp_path / "report.xml")
    marks = [
        "yes" if needed <= fully else "partly" if needed & partly else "no" for needed in COLUMNS.values()
    ]
    assert fully >= IN_EVERY_ROW
    rows = [row for row in table_in_the_readme() if row.startswith(f"| {title} |")]
    assert rows == [row_of(title, version.strip(), *marks)]


def test_the_readmes_table_has_every_adapter_and_every_feature():
    header, _, *rows = table_in_the_readme()
    modules = {path.stem.removeprefix("test_") for path in PROJECT.glob("tests/frameworks/test_*.py")}
    assert header == row_of("Framework", "Version tried", *COLUMNS)
    assert len(rows) == len(ADAPTERS)
    assert ADAPTERS.keys() == modules | {"langchain"}
    assert IN_EVERY_ROW.union(*COLUMNS.values()) == {"stopping", *FEATURES}


# These first imports are from deep inside each package, as a program's often are.
IMPORTED_AFTERWARDS = """
import warnings
from arcaeon_instrument import instrument
from arcaeon_instrument._internal.adapters.attaching import framework_states

instrument("billing")
warnings.filterwarnings("error", ".*are not recorded")
import {modules}
print(*(state.title for state in framework_states() if state.state != "attached"))
"""


@pytest.mark.parametrize(
    ("framework", "modules"),
    [
        ("crewai", "crewai.tools, strands.tools, mcp.server.fastmcp, langchain_core.tools"),
        (
            "fastmcp",
            "fastmcp.server.middleware, llama_index.core.tools, agent_framework.exceptions, agno.tools, "
            "smolagents.tools, dspy.predict, haystack.tools, anthropic.types, langchain_core.tools, "
            "agents.tool, pydantic_ai.tools, google.adk.tools, claude_agent_sdk.types",
        ),
    ],
    ids=["older", "main"],
)
def test_every_framework_is_attached_when_it_is_imported_afterwards(framework, modules):
    assert run_python_for(framework, "-c", IMPORTED_AFTERWARDS.format(modules=modules)) == "\n"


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
