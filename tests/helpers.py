"""What many tests need: reading a store back, real processes, and faults to inject."""

import asyncio
import errno
import json
import os
import shutil
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import StringIO
from pathlib import Path

from decryption import decrypted, reencrypted

from arcaeon_instrument import ArcaeonError, Recorder, find_calls, find_runs, record_tool
from arcaeon_instrument._internal.cli.main import commands
from arcaeon_instrument._internal.masking import BUILT_IN, Masker, envelope_data
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.verify.results import BOUNDS, combined
from arcaeon_instrument._internal.verify.store import Verifier

PROJECT = Path(__file__).parent.parent
DATA = PROJECT / "tests" / "data"
SHARED = Path(os.environ.get("SHARED_FOLDER") or PROJECT.parent / "shared")
API_KEY = "sk-proj-" + "Zx81kQ7mPw3Lr9Tb5Vn2Yc6Hd4Jf0GsA"

# These switch off each vendor's usage reports, update checks and searches for cloud credentials.
NO_TELEMETRY = {
    "AGENT_FRAMEWORK_USER_AGENT_DISABLED": "true",
    "AGNO_TELEMETRY": "false",
    "ANONYMIZED_TELEMETRY": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "HAYSTACK_TELEMETRY_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "NO_GCE_CHECK": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
ALLOW_SMALL_REFUNDS = """
version = "1"
[[allow]]
principals = "*"
tools = "refund"
arguments.properties.cents.maximum = 100
"""


def record(store, count=1, namespace="billing"):
    with Recorder(namespace, store=store) as recorder:
        tool = record_tool(lambda n: n, recorder=recorder, name="count")
        for number in range(count):
            tool(number)


def kept(value):
    return json.loads(envelope_data({"value": value}, Masker(BUILT_IN), content=True))["value"]


def calls(store, **wanted):
    return list(find_calls(store, **wanted))


def only_call(store):
    (call,) = calls(store)
    return call


def outline_of_runs(store):
    return [(run["status"], run["tool_calls"], run["tokens"]) for run in find_runs(store)]


def fields_of_calls(store, *fields, **wanted):
    return [tuple(call[field] for field in fields) for call in calls(store, **wanted)]


@contextmanager
def connected(recorder):
    """Do what `instrument()` does, but with a given recorder and only inside the block."""
    from arcaeon_instrument._internal.install import switch_to  # Most tests are spared this import.

    switch_to(recorder, [])
    try:
        yield
    finally:
        switch_to(None, [])


def check_a_cancellation(store, invoke):
    """Cancel an agent inside its tool. `invoke` gets the tool `ok_wait`, and returns a coroutine."""

    async def cancel():
        has_begun = asyncio.Event()

        async def ok_wait() -> str:
            """Waits for ever."""
            has_begun.set()
            return await asyncio.Future()

        task = asyncio.ensure_future(invoke(ok_wait))
        await asyncio.wait_for(has_begun.wait(), 60)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel())
    assert outline(store) == [("ok_wait", "cancelled")]
    assert [run["status"] for run in find_runs(store)] == ["cancelled"]


def outline(store):
    return sorted((call["tool"], call["status"]) for call in calls(store))


def ledger_of(store, name="billing"):
    return Path(store) / "ledgers" / f"{name}.jsonl"


def checkpoints_of(store, name="billing"):
    return ledger_of(store, name).with_suffix(".checkpoints")


def content_of(store, namespace="billing"):
    return max((Path(store) / "private" / "content" / namespace).iterdir())


def keyring_of(store):
    return Path(store) / "private" / "keyring"


def restored(backup, store):
    """Gives a backup the keyring that the store has now, and returns the backup."""
    shutil.rmtree(keyring_of(backup))
    shutil.copytree(keyring_of(store), keyring_of(backup))
    return backup


def rows(store, name="billing"):
    return [json.loads(line) for line in ledger_of(store, name).read_bytes().splitlines()]


def reports(store, **options):
    """Verifies a store, and does not hold it against a ledger that its first checkpoint is still to come.

    Tests sign only when they ask to, so most of them read a ledger before that. The command's own verdict on
    such a ledger has its tests in `verify/test_false_verdicts.py`.
    """
    found = Verifier(**options).store(open_store(store))
    for report in [] if options.get("trust") else found:
        report.bounds[:] = [bound for bound in report.bounds if bound != "unsigned"]
        report.faults[:] = [fault for fault in report.faults if fault != BOUNDS["unsigned"]]
    return found


def verdict(store, **options):
    return combined(reports(store, **options))


def raw_bytes(folder):
    return b"".join(path.read_bytes() for path in sorted(Path(folder).rglob("*")) if path.is_file())


def stored_bytes(folder):
    """Returns every byte under a folder, followed by everything there that was encrypted, now in the clear.

    Use this to show that a secret was not stored. It fails on an envelope that it has no key for.
    """
    return raw_bytes(folder) + decrypted(folder)


def envelopes(store, namespace="billing"):
    """Returns the envelopes of a namespace's newest day, decrypted."""
    return decrypted(content_of(store, namespace)).splitlines()


def alter_envelope(store, old, new, namespace="billing"):
    """Changes text inside the encrypted envelopes, as someone who has their data keys could."""
    path = content_of(store, namespace)
    path.write_bytes(reencrypted(path, lambda envelope: envelope.replace(old, new)))


def cli(*arguments, stdin=None, **options):
    command = [sys.executable, "-m", "arcaeon_instrument", *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=120, **options)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    return done


def command(*arguments, output=False):
    """Runs a command in this process, which is quick. Returns its exit code, or else what it printed."""
    printed = StringIO()
    with redirect_stdout(printed), redirect_stderr(StringIO()):
        try:
            code = commands.main(list(map(str, arguments)), standalone_mode=False) or 0
        except ArcaeonError:
            code = 1
    return printed.getvalue() if output else code


def start_python(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def run_python(code, *arguments, status=0):
    process = start_python(code, *arguments)
    out, err = process.communicate(timeout=120)
    assert process.returncode == status, err
    return out


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


class Disk:
    """Watches the writes and syncs of files whose path contains `part`, and fails them on demand.

    It leaves the keyring alone. The tests in `faults` fail and cut that too.
    """

    def __init__(self, monkeypatch, part=".jsonl"):
        self.full = self.syncs_fail = False
        self.on_sync = lambda: None
        self.events = []
        real_write, real_sync = os.write, os.fdatasync

        def kind(fd):
            path = os.readlink(f"/proc/self/fd/{fd}")
            watched = part in path and path.startswith(os.getcwd()) and "/keyring/" not in path
            return watched and ("content" if "/content/" in path else "ledger")

        def write(fd, data):
            if kind(fd) and self.full:
                real_write(fd, data[: len(data) // 2])
                raise OSError(errno.ENOSPC, "No space left on device")
            if kind(fd):
                self.events.append(("write", kind(fd)))
            return real_write(fd, data)

        def sync(fd):
            if kind(fd):
                if self.syncs_fail:
                    raise OSError(errno.EIO, "Input/output error")
                self.on_sync()
                self.events.append(("sync", kind(fd)))
            real_sync(fd)

        monkeypatch.setattr(os, "write", write)
        monkeypatch.setattr(os, "fdatasync", sync)


@contextmanager
def web_server(answer):
    """Serves HTTP on loopback, and yields the base URL. `answer(request)` writes each response."""

    class Handler(BaseHTTPRequestHandler):
        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def respond(request, body, status=200, headers=None):
    request.send_response(status)
    for name, value in {"Content-Length": len(body), "Content-Type": "text/plain", **(headers or {})}.items():
        request.send_header(name, str(value))
    request.end_headers()
    request.wfile.write(body)
