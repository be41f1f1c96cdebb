"""Each module here tests one adapter against its real framework, in an environment of `environments/`.

`make test-all` runs them through `tests/project/test_frameworks.py`. This runs one of them directly::

    build/frameworks/main/bin/python -m pytest tests/frameworks/test_agno.py
"""

import atexit
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack

import pytest
from helpers import ALLOW_SMALL_REFUNDS, NO_TELEMETRY, PROJECT, connected

from arcaeon_instrument import Recorder

# Frameworks read these settings, and write into the home folder, while they are being imported.
os.environ.update(NO_TELEMETRY)
os.environ["HOME"] = tempfile.mkdtemp(prefix="frameworks-home-")
atexit.register(shutil.rmtree, os.environ["HOME"], ignore_errors=True)

# Our helper module `agents` must not hide the package of that name, which is the OpenAI Agents SDK.
sys.path.sort(key=lambda folder: folder == str(PROJECT / "tests"))

other_hosts = []


def refuse_other_hosts(event, arguments):
    """Stop a look-up or a connection before it leaves this machine, in case a switch has been renamed."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1", b"localhost", b"127.0.0.1"):
        other_hosts.append(host)
        raise OSError(f"the tests may not contact {host}")


sys.addaudithook(refuse_other_hosts)


@pytest.fixture(autouse=True)
def no_other_hosts():
    yield
    tried = other_hosts.copy()
    other_hosts.clear()
    assert not tried, "A framework tried to reach another host. Add its switch to NO_TELEMETRY."


@pytest.fixture
def recording(store, tmp_path):
    """Attach every adapter, with a policy that denies more than 100 cents."""
    (tmp_path / "policy.toml").write_text(ALLOW_SMALL_REFUNDS.replace('"refund"', '"*"'))
    recorder = Recorder("billing", store=store, policy=tmp_path / "policy.toml")
    with connected(recorder):
        yield recorder


@pytest.fixture
def refunded():
    """The application's own log of the amounts that `refund` sent."""
    return []


@pytest.fixture
def refund(refunded):
    def refund(cents: int) -> str:
        """Refunds an amount.

        Args:
            cents: The amount.
        """
        refunded.append(cents)
        return f"refunded {cents}"

    return refund


@pytest.fixture(autouse=True)
def report_partial_features(request):
    """Put each `partly` mark into the report, from which the README's table is checked."""
    for mark in request.node.iter_markers("partly"):
        request.node.user_properties.append(("partly", mark.args[0]))


@pytest.fixture(params=["traced first", "recorded first"])
def recording_and_tracing(request, recorder):
    """Return a function that attaches the adapters and the user's own instrumentor, in each order."""
    with ExitStack() as stack:

        def attach(instrumentor):
            if request.param == "recorded first":
                stack.enter_context(connected(recorder))
            instrumentor.instrument(skip_dep_check=True)
            stack.callback(instrumentor.uninstrument)
            if request.param == "traced first":
                stack.enter_context(connected(recorder))

        yield attach
