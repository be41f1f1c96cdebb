"""Running an application in a process of its own, and checking what it leaves when it stops."""

import json
import os
import socket
import subprocess
import sys
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

from helpers import NO_TELEMETRY, command, eventually


def write_module(name, code):
    Path(f"{name}.py").write_text(textwrap.dedent(code))


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def running(*arguments, python=sys.executable, **variables):
    """Run Python with these arguments. Its output goes to the file `log`."""
    environment = os.environ | NO_TELEMETRY | variables
    with open("log", "w") as log:
        process = subprocess.Popen(
            [python, *map(str, arguments)], env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.wait()
        print(Path("log").read_text())


def get(port, path="/"):
    with urlopen(f"http://127.0.0.1:{port}{path}", timeout=60) as response:
        return response.read().decode()


def wait_for_port(process, port):
    def is_open():
        assert process.poll() is None
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    eventually(is_open, 120)


def stop(process):
    process.terminate()
    return process.wait(60)


def assert_signed_and_published(witness="pins.jsonl"):
    """Check the default store without signing anything, against the pins in the file `witness`."""
    (ledger,) = json.loads(command("verify", "--json", output=True))["ledgers"]
    assert ledger["signed_through"] == ledger["rows"]
    newest_pin = json.loads(Path(witness).read_text().splitlines()[-1])
    assert newest_pin["rows"] == ledger["rows"]
