"""What is known about each framework without importing it.

`@record_tool` can sit on a tool of any framework, whether or not that framework's adapter is in use. So the
declarations of all frameworks are here, by name, and every adapter loads them.
"""

import re
import sys
from collections.abc import Iterator
from typing import Any

from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.interrupts import reraise
from arcaeon_instrument._internal.recording.events import NO_SCHEMA, Schema, declare_framework, schema_from

declare_framework(
    "langchain",
    pauses=["langgraph.GraphInterrupt", "langgraph.GraphDrained"],
    returns=["langgraph.ParentCommand"],
    injected=[
        "langchain_core.InjectedToolArg",
        "langchain_core._DirectlyInjectedToolArg",
        "langchain_core.RunnableConfig",
        "langchain_core.BaseCallbackManager",
        "langchain_core.BaseRunManager",
        "langgraph.Runtime",
        "langgraph.ToolRuntime",
    ],
    # By default, this is the only error after which LangGraph lets an agent carry on.
    denial="langgraph.prebuilt.tool_node.ToolInvocationError",
)
declare_framework(
    "pydantic-ai",
    pauses=["pydantic_ai.ApprovalRequired", "pydantic_ai.CallDeferred"],
    injected=["pydantic_ai.RunContext"],
)
declare_framework("openai-agents", injected=["agents.RunContextWrapper"])
declare_framework("google-adk", injected=["google.ToolContext", "google.CallbackContext"])
declare_framework("strands", pauses=["strands.InterruptException"], injected=["strands.ToolContext"])
declare_framework("mcp", injected=["mcp.Context", "fastmcp.Context"])
declare_framework(
    "llama-index",
    pauses=["workflows.WaitingForEvent"],
    cancellations=["workflows.WorkflowCancelledByUser"],
    injected=["workflows.Context"],
)
declare_framework(
    "agent-framework",
    pauses=["agent_framework.UserInputRequiredException"],
    injected=["agent_framework.FunctionInvocationContext"],
)
declare_framework(
    "agno",
    cancellations=["agno.RunCancelledException"],
    injected=["agno.RunContext", "agno.Agent", "agno.Team", "agno.FunctionCall"],
)
declare_framework("haystack", injected=["haystack.State"])

# An annotation stays text if its name was imported only for type checkers, and then its module is unknown.
# These names are distinctive enough to mean an injected parameter by themselves.
INJECTED_IN_TEXT = re.compile(r"\b(?:Injected\w*|ToolRuntime|RunnableConfig|RunContext\w*|ToolContext)\b")


class LangChainTool:
    """A LangChain tool or a class of tools: an object that holds the functions which do the work.

    Iterating gives everything by which another observer may know the tool, for `recorder.call(function=)`.
    """

    __slots__ = ("tool",)

    def __init__(self, tool: Any) -> None:
        self.tool = tool

    @staticmethod
    def recognises(value: object) -> bool:
        module = sys.modules.get("langchain_core.tools.base")  # Until this is imported, nothing is a tool.
        kind = value if isinstance(value, type) else type(value)
        return getattr(module, "BaseTool", None) in kind.__mro__

    def function_attributes(self) -> list[str]:
        """Return the names of the attributes that hold the application's own code."""
        if not isinstance(self.tool, type):
            functions = [name for name in ("func", "coroutine") if getattr(self.tool, name, None)]
            if functions:
                return functions
        methods = {name: getattr(self.tool, name, None) for name in ("_run", "_arun")}
        return [
            name
            for name, method in methods.items()
            if method and not str(getattr(method, "__module__", "")).startswith("langchain_core.")
        ]

    def __iter__(self) -> Iterator[Any]:
        yield self.tool
        for name in self.function_attributes():
            yield getattr(self.tool, name)

    @property
    def name(self) -> str:
        name: str = self.tool.name
        return name

    @property
    def schema(self) -> Schema:
        """The schema that the model is shown. LangChain builds it anew each time, which is slow."""
        tool = self.tool
        if isinstance(tool.args_schema, dict):  # It may be changed in place, so it cannot be a key.
            return self._read_schema()
        key = (tool.args_schema, type(tool), tool.name, tool.description)
        schema = _langchain_schemas.get(key)
        if schema is None:
            schema = _langchain_schemas[key] = self._read_schema()
        return schema

    def _read_schema(self) -> Schema:
        try:
            return schema_from(self.tool.tool_call_schema)
        except Exception as error:
            reraise(error)
            return NO_SCHEMA


_langchain_schemas: BoundedDict[tuple[object, ...], Schema] = BoundedDict(4096)

# `@record_tool` wraps the functions inside an object that one of these recognises.
TOOL_OBJECTS = (LangChainTool,)
