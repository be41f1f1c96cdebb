"""These tests need the packages of `tests/frameworks/environments/hosts.txt`.

`make test-all` runs them through `tests/hosts/test_environment.py`. This runs them directly::

    build/frameworks/hosts/bin/python -m pytest tests/hosts/environment
"""

import pytest
from helpers import NO_TELEMETRY

HOST_SWITCHES = {
    "DD_CRASHTRACKING_ENABLED": "false",
    "DD_INSTRUMENTATION_TELEMETRY_ENABLED": "false",
    "DD_REMOTE_CONFIGURATION_ENABLED": "false",
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
}

# Each program of these tests loads this first, in case a vendor has renamed a switch.
ONLY_LOOPBACK = """
import sys

def refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1", b"localhost", b"127.0.0.1"):
        with open("other-hosts", "a") as file:
            print(host, file=file)
        raise OSError(f"the tests may not contact {host}")

sys.addaudithook(refuse_other_hosts)
"""


@pytest.fixture(autouse=True)
def offline(clean_process, monkeypatch, tmp_path):
    for name, value in (NO_TELEMETRY | HOST_SWITCHES).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(ONLY_LOOPBACK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setenv("HOME", str(tmp_path))
    yield
    tried = tmp_path / "other-hosts"
    assert not tried.exists(), tried.read_text()
