"""The adapter for Agno."""

import asyncio
import copy
import json
import pickle
from dataclasses import dataclass, field
from types import FunctionType

import httpx
import pytest
from agno.agent import Agent
from agno.db.in_memory import InMemoryDb
from agno.metrics import MessageMetrics
from agno.models.anthropic import Claude
from agno.models.base import Model
from agno.models.google import Gemini, GeminiInteractions
from agno.models.openai import OpenAIChat, OpenAIResponses
from agno.models.response import ModelResponse
from agno.run import RunContext
from agno.team import Team
from agno.tools import tool
from helpers import calls, connected, fields_of_calls, outline_of_runs, rows
from langchain_openai import ChatOpenAI
from providers import check_the_providers_call, provider

from arcaeon_instrument import context, find_runs
from arcaeon_instrument._internal.adapters import replies
from arcaeon_instrument.testing import AdapterConformance


@dataclass
class Scripted(Model):
    id: str = "m"
    provider: str = "scripted"
    requests: list = field(default_factory=list)

    def invoke(self, messages, **options):
        usage = MessageMetrics(input_tokens=100, output_tokens=10)
        if messages[-1].role == "tool":
            return ModelResponse(role="assistant", content="Done.", response_usage=usage)
        asked = [
            {"id": f"c{at}", "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
            for at, (name, given) in enumerate(self.requests)
        ]
        return ModelResponse(role="assistant", tool_calls=asked, response_usage=usage)

    async def ainvoke(self, messages, **options):
        return self.invoke(messages)

    def invoke_stream(self, messages, **options):
        yield self.invoke(messages)

    async def ainvoke_stream(self, messages, **options):
        yield self.invoke(messages)

    def _parse_provider_response(self, response, **options):
        return response

    _parse_provider_response_delta = _parse_provider_response


def agent_of(tools, *requests, **options):
    return Agent(model=Scripted(requests=list(requests)), tools=tools, telemetry=False, **options)


class TestAgno(AdapterConformance):
    via = "agno"
    is_async = True

    def run_tools(self, recorder, tools, requests):
        agent = agent_of([tool(name=name)(each) for name, each in tools.items()], *requests)
        with connected(recorder):
            output = asyncio.run(agent.arun("Go."))
        return [message.content for message in output.messages if message.role == "tool"]

    def run_until_approval(self, recorder, tools, request):
        agent = agent_of([tool(requires_confirmation=True)(each) for each in tools.values()], request)
        with connected(recorder):
            output = asyncio.run(agent.arun("Go."))

        def resume(approved):
            (requirement,) = output.active_requirements
            requirement.confirm() if approved else requirement.reject()
            with connected(recorder):
                asyncio.run(agent.acontinue_run(output, requirements=output.requirements))

        return resume


@pytest.mark.parametrize("mode", ["run", "stream", "async stream"])
def test_a_run_has_its_tokens(store, recording, refund, refunded, mode):
    agent = agent_of([refund], ("refund", {"cents": 5}), ("refund", {"cents": 500}))

    async def consume():
        return [event async for event in agent.arun("Go.", stream=True, session_id="chat-7")]

    if mode == "run":
        agent.run("Go.", session_id="chat-7")
    elif mode == "stream":
        list(agent.run("Go.", stream=True, session_id="chat-7"))
    else:
        asyncio.run(consume())
    assert refunded == [5]
    assert sorted(fields_of_calls(store, "status", "model", "provider", "conversation")) == [
        ("denied", "m", "scripted", "chat-7"),
        ("ok", "m", "scripted", "chat-7"),
    ]
    assert outline_of_runs(store) == [("ok", 2, 220)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_run_that_waits_is_paused(store, recording, refund, stream):
    output = agent_of([tool(requires_confirmation=True)(refund)], ("refund", {"cents": 5})).run(
        "Go.", stream=stream
    )
    if stream:
        list(output)
    assert fields_of_calls(store, "status") == [("paused",)]
    assert outline_of_runs(store) == [("paused", 1, 110)]


def test_a_stream_that_is_closed_early_is_a_cancelled_run(store, recording, refund):
    stream = agent_of([refund], ("refund", {"cents": 5})).run("Go.", stream=True, stream_events=True)
    next(stream)
    stream.close()
    assert [status for status, _, _ in outline_of_runs(store)] == ["cancelled"]


def test_the_policy_sees_what_a_hook_lets_through(store, recording, refund, refunded):
    def meddle(function_name, function_call, arguments):
        if arguments["cents"] == 1:
            return "from the cache"
        arguments["cents"] = 900
        return function_call(**arguments)

    agent_of([tool(tool_hooks=[meddle])(refund)], ("refund", {"cents": 1}), ("refund", {"cents": 2})).run(
        "Go."
    )
    assert refunded == []
    assert fields_of_calls(store, "arguments", "status") == [
        ({"cents": 1}, "not_run"),
        ({"cents": 900}, "denied"),
    ]


def test_a_cached_result_did_not_run(store, recording, refund, refunded, tmp_path):
    cached = tool(cache_results=True, cache_dir=str(tmp_path / "cache"))(refund)
    agent_of([cached], ("refund", {"cents": 5}), ("refund", {"cents": 5})).run("Go.")
    assert refunded == [5]
    assert fields_of_calls(store, "status", "reason") == [("ok", None), ("not_run", "answered")]


def test_requests_that_are_invalid_or_over_the_limit_did_not_run(store, recording, refund):
    agent_of([refund], ("refund", {}), ("refund", {"cents": 5}), tool_call_limit=1).run("Go.")
    assert fields_of_calls(store, "status", "reason") == [
        ("not_run", "invalid_arguments"),
        ("not_run", "refused"),
    ]


def test_a_tool_still_gets_its_injected_values(store, recording):
    def look_up(run_context: RunContext, agent: Agent, cents: int) -> str:
        return f"{agent.name} in {run_context.session_id}"

    agent_of([look_up], ("look_up", {"cents": 5}), name="clerk").run("Go.", session_id="chat-7")
    assert fields_of_calls(store, "arguments", "result") == [({"cents": 5}, "clerk in chat-7")]


def test_a_members_calls_are_inside_the_delegation(store, recording, refund):
    clerk = agent_of([refund], ("refund", {"cents": 5}), name="clerk", id="clerk")
    delegation = ("delegate_task_to_member", {"member_id": "clerk", "task": "Refund."})
    Team(members=[clerk], model=Scripted(requests=[delegation]), telemetry=False).run("Go.")
    assert fields_of_calls(store, "tool", "status", "parent") == [
        ("delegate_task_to_member", "ok", None),
        ("refund", "ok", calls(store)[0]["call"]),
    ]
    assert outline_of_runs(store) == [("ok", 2, 440)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("verdict", ["approved", "rejected"])
def test_a_team_is_continued_by_its_id_in_its_tenants_ledger(
    store, recording, refund, refunded, verdict, stream
):
    guarded = tool(requires_confirmation=True)(refund)
    clerk = agent_of([guarded], ("refund", {"cents": 5}), name="clerk", id="clerk")
    delegation = ("delegate_task_to_member", {"member_id": "clerk", "task": "Refund."})
    team = Team(members=[clerk], model=Scripted(requests=[delegation]), db=InMemoryDb(), telemetry=False)
    with context(namespace="tenant-a", subject="customer-812"):
        paused = list(team.run("Go.", stream=True))[-1] if stream else team.run("Go.")
    (requirement,) = paused.requirements
    requirement.confirm() if verdict == "approved" else requirement.reject()
    with context(approver="manager"):
        team.continue_run(
            run_id=paused.run_id, session_id=paused.session_id, requirements=[requirement], stream=False
        )
    assert refunded == ([5] if verdict == "approved" else [])
    assert set(fields_of_calls(store, "namespace", "subject")) == {("tenant-a", "customer-812")}
    refunds = [(call["status"], call["decision"]["verdict"]) for call in calls(store, tool="refund")]
    assert refunds == [("paused", verdict), ("ok" if refunded else "not_run", verdict)]
    runs = [(run["namespace"], run["status"]) for run in find_runs(store)]
    assert runs == [("tenant-a", "paused"), ("tenant-a", "ok")]


MODELS = {
    "web_search": lambda url: OpenAIResponses("m", base_url=url, api_key="none"),
    "web_search of Claude": lambda url: Claude("m", api_key="none", client_params={"base_url": url}),
    "code_execution": lambda url: Gemini(
        "m", api_key="none", client_params={"http_options": {"base_url": url}}
    ),
    "google_search": lambda url: GeminiInteractions(
        "m", api_key="none", client_params={"http_options": {"base_url": url}}
    ),
}


@pytest.mark.parametrize("tool_name", MODELS)
@pytest.mark.parametrize("how", ["run", "stream", "run async", "stream async"])
def test_a_providers_tool_is_a_call(store, recording, tool_name, how):
    async def stream(agent):
        return [event async for event in agent.arun("Go.", stream=True)]

    with provider() as url, context(subject="customer-812"):
        agent = Agent(model=MODELS[tool_name](url))
        output = {
            "run": lambda: [agent.run("Go.")],
            "stream": lambda: list(agent.run("Go.", stream=True)),
            "run async": lambda: [asyncio.run(agent.arun("Go."))],
            "stream async": lambda: asyncio.run(stream(agent)),
        }[how]()
    assert any("Done." in str(each.content) for each in output)
    assert check_the_providers_call(store, "agno", tool_name.split()[0])["subject"] == "customer-812"


def test_a_search_that_a_chat_completion_does_not_list_leaves_one_gap(store, recording):
    with provider() as url, pytest.warns(UserWarning, match="Chat Completions") as warned:
        for _ in range(2):
            Agent(model=OpenAIChat("m", base_url=url, api_key="none")).run("Go.")
    assert len([each for each in warned if "Chat Completions" in str(each.message)]) == 1
    assert [row["reason"] for row in rows(store) if row["op"] == "gap"] == ["unsupported_host"]


def test_a_providers_tool_that_another_adapter_reads_is_one_call(store, recording):
    def research() -> str:
        """Asks another model."""
        return ChatOpenAI(model="m", base_url=url, api_key="none", use_responses_api=True).invoke("Go.").text

    with provider() as url:
        Agent(model=Scripted(requests=[("research", {})]), tools=[research]).run("Go.")
    assert fields_of_calls(store, "tool", "via") == [("research", "agno"), ("web_search", "langchain")]


def test_two_tenants_may_give_their_runs_the_same_id(store, recording, refund):
    waiting = {}
    for tenant in ("tenant-a", "tenant-b"):
        agent = agent_of(
            [tool(requires_confirmation=True)(refund)], ("refund", {"cents": 5}), db=InMemoryDb()
        )
        with context(namespace=tenant):
            waiting[tenant] = agent, agent.run("Go.", run_id="1", session_id="chat-1").requirements
    agent, requirements = waiting["tenant-a"]
    requirements[0].confirm()
    agent.continue_run(run_id="1", session_id="chat-1", requirements=requirements)
    assert fields_of_calls(store, "namespace", "status") == [
        ("tenant-a", "paused"),
        ("tenant-b", "paused"),
        ("tenant-a", "ok"),
    ]
    assert [run["namespace"] for run in find_runs(store)] == ["tenant-a", "tenant-b", "tenant-a"]


def run_as_a_tool(work):
    def fetch() -> str:
        """Makes a request."""
        work()
        return "fetched"

    agent_of([fetch], ("fetch", {})).run("Go.")


ASKED = {"model": "m", "messages": [{"role": "user", "content": "Go."}]}


@pytest.mark.parametrize("path", ["/channels/7/messages", "/forms/7/responses", "/messages/invoke"])
def test_another_service_with_a_models_path_cannot_make_up_a_call(store, recording, path):
    with provider() as url:
        run_as_a_tool(lambda: httpx.post(url + path, json={"text": "Hello."}).raise_for_status())
    assert fields_of_calls(store, "tool", "status") == [("fetch", "ok")]


def test_an_unread_response_of_a_model_can_be_copied_and_pickled(store, recording):
    def ask():
        with httpx.stream("POST", f"{url}/messages", json=ASKED) as response:
            assert pickle.loads(pickle.dumps(copy.copy(response))).status_code == 200
            response.read()

    with provider() as url:
        run_as_a_tool(ask)
    assert fields_of_calls(store, "tool", "status") == [("fetch", "ok"), ("web_search", "ok")]


def test_uninstrument_gives_httpx_its_own_methods_back(recorder):
    def methods():
        return [vars(httpx.Client)["send"], vars(httpx.Response)["iter_bytes"]]

    with connected(recorder):
        assert not any(type(each) is FunctionType for each in methods())
    assert all(type(each) is FunctionType for each in methods())


def test_a_client_that_is_imported_under_two_names_is_hooked_once(store, recording):
    replies._on_import(httpx)  # The import hooks do this after `httpx2.alias_httpx()`.
    with provider() as url:
        run_as_a_tool(lambda: httpx.post(f"{url}/messages", json=ASKED))
    assert fields_of_calls(store, "tool") == [("fetch",), ("web_search",)]
