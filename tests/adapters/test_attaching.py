"""`instrument()` attaches an adapter when its framework is imported, and says so if it cannot."""

import json
import subprocess
import sys
import warnings
from importlib import import_module

import pytest

from arcaeon_instrument import find_calls, instrument, uninstrument
from arcaeon_instrument._internal import adapters
from arcaeon_instrument._internal.adapters import attaching

FRAMEWORK = """
IS_TOOLKIT = True

class Agent:
    def run_tool(self, name, cents=0):
        return f"{name} {cents}"
"""
ADAPTER = """
from arcaeon_instrument._internal.adapters.hooks import Adapter

adapter = Adapter()

@adapter.wrap("toolkit:Agent.run_tool", "name", "cents")
def run_tool(hooked):
    hooked["cents"] = hooked["cents"] or 1
    with hooked.recorder.call(hooked["name"], {"cents": hooked["cents"]}, via="toolkit") as call:
        call.result = hooked.proceed()
    return call.result
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Register a small framework and its adapter. Return the framework's file, which is not imported yet."""
    (tmp_path / "toolkit.py").write_text(FRAMEWORK)
    (tmp_path / "toolkit_adapter.py").write_text(ADAPTER)
    framework = attaching.Framework("Toolkit", "toolkit-ai", "toolkit", "toolkit_adapter", "IS_TOOLKIT")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(adapters, "__path__", [*adapters.__path__, str(tmp_path)])
    monkeypatch.setattr(attaching, "FRAMEWORKS", (framework,))
    monkeypatch.setattr(attaching, "_attacher", attaching._Attacher())
    yield tmp_path / "toolkit.py"
    uninstrument()
    sys.modules.pop("toolkit", None)
    sys.modules.pop(f"{adapters.__name__}.toolkit_adapter", None)


def gap_reasons(store):
    path = store / "ledgers" / "billing.jsonl"
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [row["reason"] for row in rows if row["op"] == "gap"]


@pytest.mark.parametrize("is_imported_first", [True, False])
def test_the_order_of_the_import_does_not_matter(source, store, is_imported_first):
    if is_imported_first:
        import_module("toolkit")
    instrument("billing", store=store)
    agent = import_module("toolkit").Agent()
    replies = [agent.run_tool("a", 5), agent.run_tool(cents=6, name="b"), type(agent).run_tool(agent, "c", 0)]
    assert replies == ["a 5", "b 6", "c 1"]
    assert [(call["tool"], call["arguments"]["cents"]) for call in find_calls(store)] == [
        ("a", 5),
        ("b", 6),
        ("c", 1),
    ]
    assert [state.state for state in attaching.framework_states()] == ["attached"]


def test_uninstrument_puts_the_original_back(source, store):
    agent_class = import_module("toolkit").Agent
    original = vars(agent_class)["run_tool"]
    instrument("billing", store=store)
    uninstrument()
    assert vars(agent_class)["run_tool"] is original
    assert [state.state for state in attaching.framework_states()] == ["ready"]


def test_a_later_wrapper_of_another_library_stays(source, store):
    agent_class = import_module("toolkit").Agent
    instrument("billing", store=store)
    ours = agent_class.run_tool
    agent_class.run_tool = lambda *arguments: ours(*arguments).upper()
    uninstrument()
    assert agent_class().run_tool("unrecorded", 1) == "UNRECORDED 1"
    instrument("billing", store=store)
    assert agent_class().run_tool("recorded", 1) == "RECORDED 1"
    assert [call["tool"] for call in find_calls(store)] == ["recorded"]


@pytest.mark.parametrize(("old", "new"), [("run_tool", "call_tool"), ("cents", "amount")])
def test_a_moved_hook_point_gives_a_gap_and_one_warning(source, store, tmp_path, old, new):
    source.write_text(FRAMEWORK.replace(old, new))
    policy = tmp_path / "policy.toml"
    policy.write_text('version = "1"\n[[allow]]\nprincipals = "*"\ntools = "search"\n')
    instrument("billing", store=store, policy=policy)
    with pytest.warns(UserWarning, match=f"Toolkit are not recorded.*{old}.*not being enforced") as caught:
        import_module("toolkit")
    assert len(caught) == 1
    assert gap_reasons(store) == ["hooks_moved"]
    (state,) = attaching.framework_states()
    assert state.state == "unsupported"
    assert old in state.problem


def test_a_package_with_other_uses_is_reported_only_when_it_runs_tools(source, store, monkeypatch):
    source.write_text(FRAMEWORK.replace("run_tool", "call_tool"))
    framework = attaching.FRAMEWORKS[0]._replace(entry="toolkit:Agent.call_tool")
    monkeypatch.setattr(attaching, "FRAMEWORKS", (framework,))
    instrument("billing", store=store)
    with warnings.catch_warnings(action="error"):
        agent = import_module("toolkit").Agent()
    assert gap_reasons(store) == []
    with pytest.warns(UserWarning, match="Toolkit are not recorded"):
        assert agent.call_tool("refund", 5) == "refund 5"
    assert gap_reasons(store) == ["hooks_moved"]


def test_the_programs_own_module_of_the_same_name_is_left_alone(source, store):
    source.write_text("OWN = True")
    instrument("billing", store=store)
    with warnings.catch_warnings(action="error"):
        import_module("toolkit")
    assert gap_reasons(store) == []
    assert attaching.framework_states() == []


def test_langchain_is_attached_only_once_the_program_imports_it(store):
    program = f"""
import sys
import arcaeon_instrument
arcaeon_instrument.instrument("billing", store={str(store)!r})
assert "langchain_core" not in sys.modules
from arcaeon_instrument import LedgerCallbackHandler
from langchain_core.tools import Tool
Tool("echo", lambda text: text, "Echoes.").invoke("hello")
"""
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program], check=True)
    assert [(call["tool"], call["via"]) for call in find_calls(store)] == [("echo", "langchain")]
