"""Attaching each framework's adapter when that framework is imported, before `instrument()` or after it.

No framework is imported for a program that does not import it. If a release has moved an adapter's hook
points, the adapter stays detached, the ledger gets a `gap` row, and the user gets a warning.
"""

import sys
import threading
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Literal, NamedTuple

import wrapt

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.adapters.hooks import Adapter, Intercepted, report_blind_spot
from arcaeon_instrument._internal.recording.recorder import Recorder

if TYPE_CHECKING:
    from importlib.metadata import Distribution


class Framework(NamedTuple):
    title: str
    distribution: str  # This is the name that pip knows.
    package: str  # The adapter attaches once this has been imported.
    adapter: str  # This is a module beside this one.
    marker: str = ""  # An attribute of `package` that a program's own module of the same name would lack.
    # Most programs that import some packages run no tools with them. If the adapter cannot attach to such a
    # package, that is reported only once the program calls this function.
    entry: str = ""


FRAMEWORKS = (
    Framework("LangChain", "langchain-core", "langchain_core", "langchain.handler"),
    Framework("OpenAI Agents SDK", "openai-agents", "agents", "openai_agents", "RunContextWrapper"),
    Framework("Pydantic AI", "pydantic-ai-slim", "pydantic_ai", "pydantic_ai"),
    Framework("CrewAI", "crewai", "crewai", "crewai"),
    Framework("Google ADK", "google-adk", "google.adk", "google_adk"),
    Framework("Strands Agents", "strands-agents", "strands", "strands", "Agent"),
    Framework("Claude Agent SDK", "claude-agent-sdk", "claude_agent_sdk", "claude_agent_sdk"),
    Framework("LlamaIndex", "llama-index-core", "llama_index.core", "llama_index"),
    Framework("Microsoft Agent Framework", "agent-framework-core", "agent_framework", "agent_framework"),
    Framework("MCP servers", "mcp", "mcp", "mcp_servers", marker="ClientSession"),
    Framework("FastMCP servers", "fastmcp", "fastmcp.server", "fastmcp_servers"),
    Framework("smolagents", "smolagents", "smolagents", "smolagents"),
    Framework("Agno", "agno", "agno", "agno"),
    Framework("DSPy", "dspy", "dspy", "dspy"),
    Framework("Haystack", "haystack-ai", "haystack", "haystack", marker="Pipeline"),
    Framework(
        "Anthropic's tool runner",
        "anthropic",
        "anthropic",
        "anthropic",
        entry="anthropic.lib.tools._beta_runner:BaseToolRunner.__init__",
    ),
)


class FrameworkState(NamedTuple):
    """What `doctor` shows of one framework.

    `attached` means that its calls are being recorded. `ready` means that its hook points have been checked,
    and `unchecked` that it has not been imported. With `unsupported`, `problem` says what has moved.
    """

    title: str
    distribution: str
    version: str | None
    state: Literal["attached", "ready", "unchecked", "unsupported"]
    problem: str | None


class _Attacher:
    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        self.adapters: dict[Framework, Adapter] = {}
        self.problems: dict[Framework, str] = {}
        self._watched: set[Framework] = set()
        self.after_fork()
        forks.reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # Nothing is imported under this lock, since imports have their own.

    def switch_to(self, recorder: Recorder | None) -> None:
        self.recorder = recorder
        for framework in FRAMEWORKS:
            if framework in self._watched:
                self._update(framework)
            elif recorder:
                self._watched.add(framework)
                wrapt.register_post_import_hook(partial(self._on_import, framework), framework.package)

    def load(self, framework: Framework) -> None:
        """Import the adapter, which checks its hook points."""
        if framework in self.adapters or framework in self.problems:
            return
        try:
            with forks.postponed():
                self.adapters[framework] = import_module(f"{__package__}.{framework.adapter}").adapter
        except Exception as error:
            self.problems[framework] = f"{type(error).__name__}: {error}"

    def _on_import(self, framework: Framework, _: ModuleType) -> None:
        self._update(framework)

    def _update(self, framework: Framework) -> None:
        package = sys.modules.get(framework.package)
        if self.recorder and package and not _is_namesake(framework, package):
            self.load(framework)
        with self._lock:
            recorder = self.recorder
            if adapter := self.adapters.get(framework):
                adapter.switch_to(recorder)
        if recorder and (problem := self.problems.get(framework)):
            release = f"{framework.distribution} {_version_of(framework) or '(unknown version)'}"
            message = (
                f"The tool calls of {framework.title} are not recorded, unless a span or @record_tool shows "
                f"them. arcaeon-instrument cannot attach to {release} ({problem}). "
                "Install versions of the two that work together."
            )
            if not self._report_on_entry(framework, message):
                report_blind_spot(recorder, "hooks_moved", message)

    def _report_on_entry(self, framework: Framework, message: str) -> bool:
        """Have `message` reported when the framework's entry is called. Return False if it has none."""
        if framework in self.adapters:
            return True
        watcher = Adapter()

        def report(hooked: Intercepted) -> object:
            report_blind_spot(hooked.recorder, "hooks_moved", message)
            return hooked.proceed()

        try:
            watcher.wrap(framework.entry)(report)
        except (ImportError, AttributeError, ValueError):
            return False
        with self._lock:
            self.adapters.setdefault(framework, watcher).switch_to(self.recorder)
        return True


_attacher = _Attacher()


def attach_adapters(recorder: Recorder | None) -> None:
    """Send the calls of every framework to `recorder`, now or once it is imported. None detaches them."""
    _attacher.switch_to(recorder)


def framework_states(*, check: bool = False) -> list[FrameworkState]:
    """Return the state of each installed framework. `check` imports them all, which can take seconds."""
    states = []
    for framework in FRAMEWORKS:
        version = _version_of(framework)
        if check and version:
            _attacher.load(framework)
        adapter = _attacher.adapters.get(framework)
        problem = adapter.shortcoming if adapter else _attacher.problems.get(framework)
        described = partial(FrameworkState, framework.title, framework.distribution, version)
        if problem:
            states.append(described("unsupported", problem))
        elif adapter:
            states.append(described("attached" if adapter.recorder else "ready", None))
        elif version:
            states.append(described("unchecked", None))
    return states


def _distribution_of(framework: Framework) -> "Distribution | None":
    with forks.postponed():
        from importlib import metadata  # This import is slow, and most programs never get here.

    try:
        return metadata.distribution(framework.distribution)
    except metadata.PackageNotFoundError:
        return None


def _version_of(framework: Framework) -> str | None:
    distribution = _distribution_of(framework)
    return distribution.version if distribution else None


def _is_namesake(framework: Framework, package: ModuleType) -> bool:
    """Return whether `package` is the program's own module, which only has the framework's name."""
    if not framework.marker or hasattr(package, framework.marker):
        return False
    # A release may have dropped the marker. The package is then still where pip has put it.
    if distribution := _distribution_of(framework):
        folder = distribution.locate_file(package.__name__.replace(".", "/"))
        return Path(str(folder)) != Path(getattr(package, "__file__", None) or "").parent
    return True
