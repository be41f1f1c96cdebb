"""The demo's agent. `instrument` and `context` are all that it takes to record it."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool

from arcaeon_instrument.demo.billing import EXPIRED_CARD, billing_tools
from arcaeon_instrument.demo.script import ScriptedModel, asks
from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.install import instrument, uninstrument
from arcaeon_instrument.recording.scope import context

_REQUESTS = {
    "customer-812": (
        "I am customer-812 and was billed twice. Check the gateway settings, and refund the second invoice.",
        [
            asks(("list_invoices", {"customer": "customer-812"}), ("read_gateway_settings", {})),
            asks(("refund", {"invoice": "INV-1042", "reason": "billed twice"})),
            AIMessage("I have refunded INV-1042."),
        ],
    ),
    "customer-377": (
        f"Please pay INV-2207 with my card, {EXPIRED_CARD}.",
        [
            asks(("charge_card", {"invoice": "INV-2207", "card_number": EXPIRED_CARD})),
            AIMessage("Your card was declined, so INV-2207 is still open."),
        ],
    ),
}


def framework() -> str:
    if find_spec("langchain"):
        return "LangChain's create_agent"
    return "a plain tool loop (with `langchain` installed, on its create_agent)"


@contextmanager
def recording(folder: Path) -> Iterator[None]:
    store = folder / "agent-audit"
    instrument("billing", store=store, principal="agent://billing-7", capability_version="v3", content=True)
    try:
        yield
    finally:
        uninstrument()


def work(folder: Path, real_model: str | None) -> Iterator[str]:
    with recording(folder):
        for customer, (request, script) in _REQUESTS.items():
            model = real_model or ScriptedModel(replies=script)
            with context(subject=customer):
                answer = serve(model, billing_tools(folder), request)
            yield f"{customer}: {answer}"


def serve(model: ScriptedModel | str, tools: list[BaseTool], request: str) -> str:
    if not find_spec("langchain"):
        if isinstance(model, str):
            raise InvalidInputError("a real model needs LangChain: pip install langchain")
        return _tool_loop(model, tools, request)
    from langchain.agents import create_agent

    try:
        state = create_agent(model, tools).invoke({"messages": [HumanMessage(request)]})
    except Exception as error:
        if not isinstance(model, str):
            raise
        raise InvalidInputError(f"the model {model} could not be used: {error}") from error
    return str(state["messages"][-1].text)


def _tool_loop(model: ScriptedModel, tools: list[BaseTool], request: str) -> str:
    by_name = {tool.name: tool for tool in tools}
    run_tool: Any = RunnableLambda(lambda call: by_name[call["name"]].invoke(call))
    messages: list[BaseMessage] = [HumanMessage(request)]
    while (reply := model.invoke(messages)).tool_calls:
        messages += [reply, *run_tool.batch(reply.tool_calls)]
    return str(reply.text)
