"""Real LangChain agents that run on a scripted model, and tools for them."""

import asyncio

from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import ToolException, tool

from arcaeon_instrument.demo.script import ScriptedModel, asks

__all__ = ["HELLO", "MODES", "add", "agent", "asks", "declining", "drive"]

HELLO = {"messages": [("user", "hello")]}
MODES = ["invoke", "ainvoke", "stream", "astream", "astream_events"]


@tool
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


def declining():
    """Return a tool whose error LangChain handles."""

    @tool
    def charge(cents: int) -> str:
        """Charges."""
        raise ToolException("declined")

    charge.handle_tool_error = True
    return charge


def agent(tools, *replies, **options):
    return create_agent(ScriptedModel(replies=[*replies, AIMessage("done")]), tools, **options)


def drive(runnable, mode="invoke", value=HELLO, config=None):
    """Run `runnable` to its end in one of the `MODES`."""

    async def collect():
        return [piece async for piece in getattr(runnable, mode)(value, config)]

    match mode:
        case "invoke":
            return runnable.invoke(value, config)
        case "ainvoke":
            return asyncio.run(runnable.ainvoke(value, config))
        case "stream":
            return list(runnable.stream(value, config, stream_mode="messages"))
    return asyncio.run(collect())
