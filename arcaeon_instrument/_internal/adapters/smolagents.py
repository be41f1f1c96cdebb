"""The adapter for smolagents: its `ToolCallingAgent`, and a `CodeAgent` whose code runs in this process."""

from typing import Any

from smolagents import FinalAnswerTool, LocalPythonExecutor
from smolagents.agent_types import AgentText
from smolagents.utils import AgentToolCallError, AgentToolExecutionError

from arcaeon_instrument._internal.adapters import replies
from arcaeon_instrument._internal.adapters.hooks import Adapter, Intercepted, report_blind_spot, require
from arcaeon_instrument._internal.adapters.invocations import Invocation, ToolRequest
from arcaeon_instrument._internal.adapters.wrapping import ToolHook, named_arguments
from arcaeon_instrument._internal.recording.call import Call

VIA = "smolagents"

adapter = Adapter()
replies.watch(adapter, VIA, "smolagents")

require("smolagents:ToolCallingAgent", "_substitute_state_variables")


@adapter.wrap("smolagents:MultiStepAgent._run_stream")
def _around_run(hooked: Intercepted) -> Any:
    agent = hooked.instance
    if not isinstance(getattr(agent, "python_executor", None), LocalPythonExecutor | None):
        message = (
            "The tool calls of a smolagents CodeAgent are not recorded if its executor runs them in another "
            "process. Call instrument() there, or use the local executor."
        )
        report_blind_spot(hooked.recorder, "unsupported_host", message)
    invocation = Invocation(hooked.recorder, VIA, hooked.instance)
    invocation.model = getattr(agent.model, "model_id", None)
    invocation.announce([*agent.tools, *agent.managed_agents])
    return invocation.around(hooked.proceed)


@adapter.wrap("smolagents:MultiStepAgent._finalize_step", "memory_step")
def _count_reply(hooked: Intercepted) -> Any:
    invocation = Invocation.current(VIA)
    step = hooked["memory_step"]
    if invocation and hasattr(step, "token_usage"):
        invocation.count_usage(step.token_usage, invocation.model)
    return hooked.proceed()


@adapter.wrap("smolagents:ToolCallingAgent.process_tool_calls", "chat_message")
def _note_requests(hooked: Intercepted) -> Any:
    if invocation := Invocation.current(VIA):
        asked = hooked["chat_message"].tool_calls or ()
        invocation.expect((each.function.name, each.function.arguments, each.id) for each in asked)
    return hooked.proceed()


class _DirectCall(ToolHook):
    """A call from the code that a model wrote, or from the application's code."""

    via = VIA

    def describe(self) -> Call | None:
        args, kwargs = self.hooked.given
        tool = self.hooked.instance
        kwargs = {name: value for name, value in kwargs.items() if name != "sanitize_inputs_outputs"}
        inputs = getattr(tool, "inputs", None)
        if inputs is None:
            return None  # The application calls an agent that is nobody's tool.
        if len(args) == 1 and not kwargs and isinstance(args[0], dict) and args[0].keys() <= inputs.keys():
            return self.call_of(tool, tool.name, args[0])  # The tool takes this as its keywords.
        return self.call_of(tool, tool.name, named_arguments(inputs, args, kwargs))

    def call_of(self, tool: Any, name: str, arguments: Any, request_id: object = None) -> Call | None:
        # The final answer is the model's reply, unless the application has put code of its own there.
        is_reply = getattr(type(tool), "forward", None) is FinalAnswerTool.forward
        if is_reply or self.is_inner_layer_of(tool):
            return None
        return self.new_call(
            name,
            arguments,
            function=getattr(tool, "forward", None),
            schema={"type": "object", "properties": tool.inputs},
            tool_call_id=request_id,
        )

    def finish(self, call: Call, value: Any) -> Any:
        call.succeed(value.to_raw() if isinstance(value, AgentText) else value)
        return value


class _RequestedCall(_DirectCall):
    def describe(self) -> Call | None:
        agent = self.hooked.instance
        name = self.hooked["tool_name"]
        given = self.hooked["arguments"]
        invocation = Invocation.current(VIA)
        request_id = invocation and invocation.take_id(name, given)
        tool = agent.managed_agents.get(name) or agent.tools.get(name)
        if tool is None:
            ToolRequest(self.hooked.recorder, VIA, name, given, request_id).skip("unknown_tool")
            return None
        # An argument may name a variable. The policy has to see the value that the tool gets.
        given = agent._substitute_state_variables(given)
        arguments = given if isinstance(given, dict) else named_arguments(tool.inputs, (given,), {})
        return self.call_of(tool, name, arguments, request_id)

    def refuse(self, refusal: Exception) -> Any:
        if self.hooked["tool_name"] == "final_answer":
            raise AgentToolExecutionError(str(refusal), self.hooked.instance.logger) from refusal
        return str(refusal)  # After an exception, the model would not get the other results of its turn.

    def fail(self, call: Call, error: BaseException) -> None:
        if isinstance(error, AgentToolCallError):
            call.skip("invalid_arguments", str(error))
        else:
            call.fail((isinstance(error, AgentToolExecutionError) and error.__cause__) or error)


adapter.wrap("smolagents:ToolCallingAgent.execute_tool_call", "tool_name", "arguments")(_RequestedCall.run)
for _callable in ("Tool", "tools.PipelineTool", "MultiStepAgent"):
    adapter.wrap(f"smolagents:{_callable}.__call__")(_DirectCall.run)
