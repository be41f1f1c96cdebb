"""A tiny agent framework, for which `toy_adapter.py` is the adapter. It knows nothing of the ledger.

It has the traps of real frameworks. Tools run in parallel threads, a tool may receive an object that is not
an argument, some tools wait for a person, and an exception from a hook is logged and then ignored.
"""

import inspect
import logging
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import copy_context
from dataclasses import dataclass, field

logger = logging.getLogger("toy")


class Session:
    """A tool receives this if it has a parameter named `session`."""

    def __init__(self, login):
        self.login = login


class Stopped(Exception):
    """A tool raises this when the user has pressed the stop button."""


@dataclass
class Request:
    """What the model asked for. The agent adds the tool's function and schema, if there is such a tool."""

    name: str
    arguments: dict
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex}")
    function: object = None
    schema: dict | None = None


class Hooks:
    """Override any of these. The hooks of a request run in the same thread as its tool."""

    def around_run(self, agent, decided):
        return nullcontext()

    def before_tool(self, request):
        """Return a text to stop the tool. The model then gets that text."""

    def after_tool(self, request, result, error):
        """This is called for each tool that ran. `error` is its exception, or None."""

    def on_unknown_tool(self, request): ...

    def on_approval_needed(self, request): ...

    def on_decision(self, request, approved): ...


class Agent:
    def __init__(self, name, tools, hooks=None, needs_approval=(), session=None):
        self.name = name
        self.tools = tools
        self.hooks = hooks or Hooks()
        self.needs_approval = needs_approval
        self.session = session

    def run(self, requests, decisions=None):
        """Serve one turn of a model's requests, and return the answers. `decisions` maps ids to booleans."""
        with self.hooks.around_run(self, list(decisions or ())), ThreadPoolExecutor() as pool:
            jobs = [pool.submit(copy_context().run, self._serve, each, decisions or {}) for each in requests]
            return [job.result() for job in jobs]

    def _serve(self, request, decisions):
        request.function = self.tools.get(request.name)
        if request.function is None:
            self._notify("on_unknown_tool", request)
            return f"There is no tool {request.name}."
        parameters = inspect.signature(request.function).parameters
        request.schema = {"properties": {name: {} for name in parameters if name != "session"}}
        if "session" in parameters:
            request.arguments = {**request.arguments, "session": self.session}
        if request.name in self.needs_approval:
            if request.id not in decisions:
                self._notify("on_approval_needed", request)
                return "Waiting for approval."
            self._notify("on_decision", request, decisions[request.id])
            if not decisions[request.id]:
                return "A person rejected this."
        if refusal := self._notify("before_tool", request):
            return refusal
        try:
            result = request.function(**request.arguments)
        except Exception as error:
            self._notify("after_tool", request, None, error)
            return f"The tool failed: {error}"
        self._notify("after_tool", request, result, None)
        return str(result)

    def _notify(self, hook, *arguments):
        try:
            return getattr(self.hooks, hook)(*arguments)
        except Exception:
            logger.exception("The hook %s failed", hook)
