"""The fixture `agent_ledger`, in a user's own pytest run."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

from helpers import PROJECT, calls

ENTRY_POINTS = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["entry-points"]
(PLUGIN,) = ENTRY_POINTS["pytest11"].values()

APPLICATION = """
from arcaeon_instrument import instrument, record_tool

recorder = instrument("billing", store="real", policy="policy.toml", witness="pins.jsonl")

@record_tool
def refund(cents): ...

@record_tool(recorder=recorder)
def delete_account(): ...
"""
TESTS_OF_THE_APPLICATION = """
import os, pytest
from app import delete_account, recorder, refund
from arcaeon_instrument import DeniedError, InvalidInputError, context, instrument

def test_calls_are_listed_and_the_policy_applies(agent_ledger):
    with context(subject="customer-812"), recorder.run("agent"):
        refund(500)
    with pytest.raises(DeniedError):
        delete_account()
    assert [call["status"] for call in agent_ledger.calls(namespace="billing")] == ["ok", "denied"]
    assert agent_ledger.calls(subject="customer-812")[0]["arguments"] == {"cents": 500}
    assert len(agent_ledger.runs()) == 1
    assert agent_ledger.calls(namespace="other") == []
    assert "ARCAEON_SIGNING_KEY" not in os.environ

def test_each_test_starts_empty(agent_ledger):
    assert agent_ledger.calls() == []
    with pytest.raises(InvalidInputError):
        agent_ledger.calls(tol="refund")

def test_the_test_may_instrument_by_itself(agent_ledger):
    instrument("support")
    refund(1)
    assert len(agent_ledger.calls(namespace="support")) == 1

def test_another_store_is_not_taken_for_no_calls(agent_ledger):
    instrument("support", store="elsewhere")
    with pytest.raises(pytest.fail.Exception, match="sees no calls"):
        agent_ledger.calls()

def test_without_the_fixture_the_application_is_as_it_was():
    refund(7)
"""
TESTS_WITHOUT_AN_APPLICATION = """
import sys

def test_the_plugin_has_loaded_nothing():
    ours = {name for name in sys.modules if name.startswith("arcaeon_instrument.")}
    assert ours == {"arcaeon_instrument._internal", "arcaeon_instrument._internal.pytest_plugin"}

def test_the_fixture_instruments_by_itself(agent_ledger):
    from arcaeon_instrument import record_tool
    record_tool(lambda: 3, name="count")()
    assert agent_ledger.calls(tool="count")[0]["result"] == 3
"""


def run_pytest(tests, **variables):
    Path("test_agent.py").write_text(tests)
    environment = os.environ | variables | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    command = [sys.executable, "-m", "pytest", "-q", "-p", PLUGIN, "--basetemp", "temporary"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout
    assert f"{tests.count('def test_')} passed" in done.stdout


def test_an_application_keeps_its_options_and_its_store_gets_none_of_the_calls():
    Path("app.py").write_text(APPLICATION)
    Path("policy.toml").write_text('version = 1\n[[allow]]\nprincipals = "*"\ntools = "refund"\n')
    run_pytest(TESTS_OF_THE_APPLICATION, ARCAEON_SIGNING_KEY="a" * 64)
    assert [call["arguments"] for call in calls("real")] == [{"cents": 7}]
    assert not Path("pins.jsonl").exists()


def test_it_costs_nothing_until_a_test_asks_for_it(store):
    run_pytest(TESTS_WITHOUT_AN_APPLICATION)
    assert not store.exists()
