import logging
import os
import shutil

import pytest
from hypothesis import settings
from witnesses import WitnessProcess

from arcaeon_instrument import Recorder, uninstrument
from arcaeon_instrument._internal.recording import background
from arcaeon_instrument._internal.recording.late import late_values

# In this process, checkpoints come when a test asks for them. The clock has a test of its own.
background.checkpoints.delay = 3600

# These need other environments. `project/test_frameworks.py` and `hosts/test_environment.py` run them there.
collect_ignore = ["frameworks", "hosts/environment"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def clean_process(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("ARCAEON_", "OTEL_", "LANGSMITH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.setattr(late_values, "has_seen_a_late_subject", False)
    monkeypatch.chdir(tmp_path)
    yield
    uninstrument()


@pytest.fixture(autouse=True)
def no_swallowed_bugs(caplog):
    """Observers log their own exceptions so as not to stop the agent. In a test, one is a failure."""
    yield
    records = caplog.get_records("call")
    bugs = [
        r for r in records if r.name == "arcaeon_instrument" and r.exc_info and r.levelno >= logging.ERROR
    ]
    assert not bugs, logging.Formatter().format(bugs[0])


@pytest.fixture(autouse=True)
def no_browser_in_quick_tests(request, monkeypatch):
    """CI has browsers, so it would not otherwise notice a quick test that fails on a fresh machine."""
    if request.node.get_closest_marker("extended"):
        return
    which = shutil.which

    def which_except_browsers(name, *args, **kwargs):
        if name in ("chromium", "firefox", "firefox-esr"):
            pytest.fail(f"This test needs {name}, so mark it as `extended`.")
        return which(name, *args, **kwargs)

    monkeypatch.setattr(shutil, "which", which_except_browsers)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "agent-audit"


@pytest.fixture
def recorder(store):
    with Recorder("billing", store=store) as recorder:
        yield recorder


@pytest.fixture(scope="session")
def witness_server(tmp_path_factory):
    """Start one real witness process for all tests. Each test uses namespaces of its own there."""
    with WitnessProcess(tmp_path_factory.mktemp("witness")) as server:
        yield server


@pytest.fixture
def namespace():
    return f"n{os.urandom(4).hex()}"


@pytest.fixture
def witness(witness_server, monkeypatch):
    monkeypatch.setenv("ARCAEON_WITNESS_KEY", witness_server.key)
    return witness_server


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("FAIL_ON_SKIP"):
        report.outcome = "failed"
        report.longrepr = f"nothing may be skipped here: {report.longrepr}"
    return report
