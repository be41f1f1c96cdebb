"""The commands that record another program: `hook`, `proxy` and `run`.

`hook` is a new process for every tool call, so the other two import their adapters only when they run.
"""

import os
import re
import sys
import threading
from contextlib import suppress
from pathlib import Path

import click

from arcaeon_instrument._internal.adapters.claude_code import MAX_EVENT_BYTES, take_event
from arcaeon_instrument._internal.cli.output import (
    BLOCKS_THE_TOOL,
    complain,
    policy_option,
    store_option,
    warn,
)
from arcaeon_instrument._internal.recording.options import default_namespace, from_environment
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.store.folder import store_around
from arcaeon_instrument._internal.store.opening import DEFAULT_STORE, chosen_location
from arcaeon_instrument.errors import InvalidInputError, LedgerWriteError, RecordingError

# These are a shell's exit codes.
_NOT_EXECUTABLE = 126
_NOT_FOUND = 127
_KILLED = 128  # The signal's number is added to this.


@click.command()
@store_option
@click.option("--namespace", help="Default: $ARCAEON_NAMESPACE, or `claude-code`.")
@click.option("--principal", help="Who makes the calls.")
@policy_option
@click.option(
    "--timeout",
    type=click.FloatRange(0, 3600, min_open=True),
    default=45,
    show_default=True,
    metavar="SECONDS",
    help="Stop the tool if the event is not recorded in this time.",
)
def hook(
    store: str | None, namespace: str | None, principal: str | None, policy: Path | None, timeout: float
) -> None:
    """Record the Claude Code hook event on standard input. Exit code 2 stops its tool."""
    # By default, Claude Code runs the tool when it has to end a slow hook. So the hook ends itself first.
    deadline = threading.Timer(timeout, _give_up, [timeout])
    deadline.daemon = True
    deadline.start()
    # A hook runs in whichever directory the agent last changed to, so the default store is the project's.
    in_project = os.path.join(os.environ.get("CLAUDE_PROJECT_DIR", ""), DEFAULT_STORE)
    recorder = Recorder(
        namespace or from_environment("namespace") or "claude-code",
        store=chosen_location(store, in_project),
        principal=principal,
        policy=policy,
    )
    take_event(recorder, sys.stdin.buffer.read(MAX_EVENT_BYTES + 1))


def _give_up(seconds: float) -> None:
    complain(f"the call could not be recorded within {seconds:g} s")
    sys.stderr.flush()
    os._exit(BLOCKS_THE_TOOL)  # The main thread may be stuck in the store.


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- SERVER COMMAND")
@store_option
@click.option("--namespace", help="Default: $ARCAEON_NAMESPACE, or `mcp`.")
@click.option("--principal", help="Who makes the calls.")
@policy_option
@click.option("--server", metavar="LABEL", help="Kept with each call.")
@click.option("--session", metavar="ID", help="Kept as each call's conversation.")
@click.option("--ledger", type=click.Path(path_type=Path), help="In place of --store and --namespace.")
@click.option("--raw", is_flag=True, help="With --ledger: keep masked values, not only their digests.")
@click.option(
    "--max-frame",
    type=click.IntRange(min=1),
    metavar="BYTES",
    help="Record a larger frame's call without its values.",
)
def proxy(
    command: tuple[str, ...],
    store: str | None,
    namespace: str | None,
    principal: str | None,
    policy: Path | None,
    server: str | None,
    session: str | None,
    ledger: Path | None,
    raw: bool,
    max_frame: int | None,
) -> int:
    """Stand between an MCP client and a stdio server, and record every tool call."""
    from arcaeon_instrument._internal.adapters.command import die_of
    from arcaeon_instrument._internal.adapters.mcp.messages import MAX_FRAME_BYTES
    from arcaeon_instrument._internal.adapters.mcp.session import McpSession
    from arcaeon_instrument._internal.adapters.mcp.stdio import StdioProxy

    content = True if raw else None
    if ledger:
        if store or namespace:
            raise InvalidInputError("give either --ledger, or --store and --namespace")
        store, namespace = _store_for(ledger.expanduser())
        content = raw
    recorder = Recorder(
        namespace or from_environment("namespace") or "mcp",
        store=store,
        principal=principal,
        policy=policy,
        content=content,
    )
    mcp_session = McpSession(recorder, server=server, session=session, max_frame=max_frame or MAX_FRAME_BYTES)
    try:
        relay = StdioProxy(mcp_session, command)
    except OSError as error:
        complain(f"the server could not be started: {error.strerror}")  # Its arguments may hold secrets.
        return _code_for_failed_start(error)
    # This slow import comes last, so that the server starts up at the same time.
    from arcaeon_instrument._internal.exporters.standard import start_exporters

    exporters = start_exporters(recorder)
    status = relay.wait()
    _close(recorder)
    for exporter in exporters:
        exporter.shutdown()
    if status < 0:
        die_of(-status)
    return _code_for_status(status)


def _store_for(ledger: Path) -> tuple[str, str]:
    """Return a store and a namespace for `--ledger`. A path outside any store becomes a link into one."""
    if around := store_around(ledger):
        store, name = around
        return store.location, name.namespace
    namespace = re.sub(r"[^A-Za-z0-9._-]", "-", ledger.stem).lstrip("._-")[:64] or "mcp"
    real = Path(DEFAULT_STORE, "ledgers", f"{namespace}.jsonl")
    with suppress(OSError):
        ledger.parent.mkdir(parents=True, exist_ok=True)
        ledger.symlink_to(real)
    if not (ledger.is_symlink() and Path(os.readlink(ledger)) == real):
        warn(f"{ledger} is left as it is; new calls go to {ledger.parent / real}")
    return str(ledger.parent / DEFAULT_STORE), namespace


@click.command()
@click.argument("agent")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option(
    "--evidence-file",
    "files",
    multiple=True,
    type=click.Path(path_type=Path, readable=False),
    help="The command has to write this.",
)
@click.option("--evidence-url", "urls", multiple=True, metavar="URL", help="This has to answer afterwards.")
@click.option("--cost", type=click.FloatRange(0, 1e12), help="What the whole run costs, if you know.")
@click.option("--namespace", help="Default: $ARCAEON_NAMESPACE, or default.")
@store_option
def run(
    agent: str,
    command: tuple[str, ...],
    files: tuple[Path, ...],
    urls: tuple[str, ...],
    cost: float | None,
    namespace: str | None,
    store: str | None,
) -> int:
    """Record `-- COMMAND` as a run of AGENT. The command line itself is never stored."""
    from arcaeon_instrument._internal.adapters.command import EvidenceFile, die_of, run_command

    if not all(url.lower().startswith(("http://", "https://")) and url.split() == [url] for url in urls):
        raise click.UsageError("--evidence-url takes an http:// or https:// URL, with no spaces")
    recorder = Recorder(namespace or default_namespace(), store=store)
    opened = recorder.internal.open_run(agent, "cron", None)
    opened.cost = cost
    try:
        opened.writer.flush()
    except Exception as error:
        if recorder.internal.fails_closed:
            opened.end("not_run")
            raise RecordingError(
                f"{agent} did not run, because the run could not be recorded: {error}"
            ) from error
    evidence = [EvidenceFile(path) for path in files]
    try:
        status = run_command(opened, command)
    except OSError as error:
        complain(f"the command could not be started: {error}")
        status = _code_for_failed_start(error)
    for file in evidence:
        if problem := file.add_to(opened):
            warn(f"the evidence {file.path} failed: {problem}")
    for number, url in enumerate(urls, 1):
        if not opened.add_evidence(url):
            warn(f"evidence URL {number} could not be read")
    code = _code_for_status(status)
    if status < 0:
        opened.end("killed", exit_code=code)
    else:
        opened.end("error" if status else "ok", exit_code=code)
    _close(recorder)
    if status < 0:
        die_of(-status)
    return code


def _close(recorder: Recorder) -> None:
    try:
        recorder.close()
    except LedgerWriteError as error:
        complain(str(error))


def _code_for_failed_start(error: OSError) -> int:
    return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE


def _code_for_status(status: int) -> int:
    """Return the exit code that a shell gives for a child's status, which is negative for a signal."""
    return status if status >= 0 else _KILLED - status
